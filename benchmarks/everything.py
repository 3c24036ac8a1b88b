"""`commands`, `widths` and `functions` in one run."""

from benchmarks import commands, functions, widths
from benchmarks.timing import alone


def run():
    parts = widths.run(), alone(functions.run), (found := commands.run())
    cases = {
        name: case | {"unit": part["unit"]}
        for part in parts
        for name, case in part["cases"].items()
    }
    return {"peak_multiply_adds": found["peak_multiply_adds"], "cases": cases}
