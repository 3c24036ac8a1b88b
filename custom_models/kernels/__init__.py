"""The cells of `cells.py`, compiled by numba for CPUs: a batched step and a whole-sequence scan."""
