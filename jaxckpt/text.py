"""Draws tables that fit 80 columns and stay plain in a log file."""

import io
from collections.abc import Collection, Iterable
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table


def simple_table(*headers: str, right: Collection[int] = ()) -> Table:
    """Returns an empty table without borders, whose columns at the indices `right` hold numbers."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for i, header in enumerate(headers):
        numeric = i in right
        table.add_column(
            header, justify="right" if numeric else "left", overflow="fold", no_wrap=numeric
        )
    return table


def render(renderable: Any) -> str:
    """Returns anything that Rich can draw as text of 80 columns, with no colours."""
    file = io.StringIO()
    Console(file=file, width=80, color_system=None, force_jupyter=False).print(renderable)
    lines = file.getvalue().replace("─", "-").splitlines()
    return "\n".join(line.rstrip() for line in lines).strip("\n")


def quoted(names: Iterable[str]) -> str:
    """Joins names for a sentence, each in quotes."""
    return " and ".join(map(repr, names))
