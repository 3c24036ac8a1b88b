"""A command's result on standard output: as indented text, a table or JSON."""

import json
from collections.abc import Mapping
from typing import Any


def print_result(result: Mapping[str, Any], as_json: bool, indent: str = "") -> None:
    if as_json:
        print(json.dumps(result, allow_nan=False))
        return
    for key, value in result.items():
        if isinstance(value, Mapping):
            print(f"{indent}{key}:")
            print_result(value, False, indent + "  ")
        elif key == "verdicts":
            for verdict in value:
                note = f". {verdict['note']}" if verdict.get("note") else ""
                print(f"{indent}[{verdict['outcome']}] {verdict['claim']}{note}")
        elif not (isinstance(value, list) and any(isinstance(v, Mapping) for v in value)):
            print(f"{indent}{key}: {_shown(value)}")


def print_table(rows: list[dict[str, Any]], *columns: str, form: str = ".3f") -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table(*columns, box=None)
    for values in ([row[name] for name in columns] for row in rows):
        texts = (f"{v:{form}}" if isinstance(v, float) else "-" if v is None else v for v in values)
        table.add_row(*map(str, texts))
    Console(width=120, markup=False).print(table)


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(_shown, value))
    return f"{value:.4g}" if isinstance(value, float) and value < 1000 else str(value)
