"""What a subcommand returns, and printing it so that a checkpoint's text stays plain text."""

import dataclasses
import enum
import json
import math
import sys
from collections.abc import Collection, Sequence
from typing import Any, TextIO


class Exit(enum.IntEnum):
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
    lines = json.dumps(_finite(report.data), indent=2).splitlines() if as_json else report.lines
    _write(sys.stdout, lines)
    _write(sys.stderr, [f"jaxckpt: {problem}" for problem in report.problems])


def table(
    header: Sequence[str], rows: Sequence[Sequence[str]], right: Collection[int]
) -> list[str]:
    """Aligns columns, those in `right` to the right. A row stays one line, for `grep`'s sake."""
    cells = [[_printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    pads = [str.rjust if column in right else str.ljust for column in range(len(header))]
    return [
        "  ".join(pad(c, width) for pad, c, width in zip(pads, row, widths, strict=True)).rstrip()
        for row in cells
    ]


def number(value: float) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def path_text(path: Sequence[str | int]) -> str:
    return "/".join(map(str, path)) or "."


def _write(stream: TextIO, lines: Sequence[str]) -> None:
    encoding = stream.encoding or "utf-8"
    for line in lines:
        stream.write(_printable(line).encode(encoding, "backslashreplace").decode(encoding) + "\n")
    stream.flush()


def _printable(text: str) -> str:
    """Spells out what a terminal would obey: escapes, line breaks and changes of direction."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become the strings that the manifest uses."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
