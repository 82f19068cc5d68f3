"""Prints what a subcommand found, as text or as JSON.

A checkpoint may come from anyone, so its keys and strings are escaped before a terminal sees them.
"""

import dataclasses
import enum
import json
import sys
from collections.abc import Collection, Sequence
from typing import Any, TextIO

from jaxckpt.storage.format import binary


class Exit(enum.IntEnum):
    """An exit code of the command."""

    OK = 0
    DIFFERENT = 1
    FAILED = 2  # Also argparse's code for a wrong argument.
    DAMAGED = 3


@dataclasses.dataclass(frozen=True)
class Report:
    """The outcome of a subcommand.

    Attributes:
        data: What `--json` prints.
        lines: What is printed otherwise.
        code: The exit code.
        problems: Lines for standard error.
    """

    data: dict[str, Any]
    lines: Sequence[str]
    code: Exit = Exit.OK
    problems: Sequence[str] = ()


def emit(report: Report, *, as_json: bool) -> None:
    """Prints the report to standard output, and its problems to standard error."""
    _write(sys.stdout, _json_lines(report.data) if as_json else report.lines)
    _write(sys.stderr, [f"jaxckpt: {problem}" for problem in report.problems])


def table(
    header: Sequence[str], rows: Sequence[Sequence[str]], right: Collection[int]
) -> list[str]:
    """Returns the lines of a table, with the columns numbered in `right` aligned to the right.

    A row is never wrapped, so that `grep` finds all of it.
    """
    cells = [[_printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    pads = [str.rjust if column in right else str.ljust for column in range(len(header))]
    return [
        "  ".join(pad(c, width) for pad, c, width in zip(pads, row, widths, strict=True)).rstrip()
        for row in cells
    ]


def number(value: float) -> str:
    """Formats a float with six significant digits, and an integer in full."""
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def path_text(path: Sequence[str | int]) -> str:
    """Joins the keys of a path in a tree with slashes. The root is "."."""
    return "/".join(map(str, path)) or "."


def _write(stream: TextIO, lines: Sequence[str]) -> None:
    """Writes `lines`, escaping what is not printable or not in the stream's encoding."""
    encoding = stream.encoding or "utf-8"
    for line in lines:
        stream.write(_printable(line).encode(encoding, "backslashreplace").decode(encoding) + "\n")
    stream.flush()


def _printable(text: str) -> str:
    """Spells out what a terminal would obey: escapes, line breaks and changes of direction."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _json_lines(data: dict[str, Any]) -> list[str]:
    """Formats `data` as JSON, with NaN, infinity and bytes as strings, as in the manifest."""
    text = json.dumps(data, default=binary.as_text)
    finite = json.loads(text, parse_constant=lambda name: str(float(name)))
    return json.dumps(finite, indent=2).splitlines()
