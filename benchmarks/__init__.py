"""Times rayexp beside its peers: `python -m benchmarks NAME`."""
