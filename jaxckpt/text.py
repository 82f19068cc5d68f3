"""Draws tables that fit 80 columns and stay plain in a log file."""

import io
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from rich import box
from rich.console import Console, ConsoleOptions
from rich.measure import Measurement
from rich.table import Table
from rich.text import Text

# A size stays on one line with its unit.
_WORD = re.compile(r"\s*\S+(?: (?:[KMGT]i)?B\b\S*)?\s*")
# The ways to part a word that is too long for a line, from the best: at the parts of a path, and
# then at those of a name.
_JOINTS = (r"[^/]*/|[^/]+", r"[^._\]]*[._\]]+|[^._\]]+", r".")


class Paragraph:
    """Text that wraps at spaces, and breaks a path that is longer than a line after a slash."""

    def __init__(self, text: str | Text) -> None:
        self._text = Text(text) if isinstance(text, str) else text

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        return Measurement.get(console, options, self._text)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        width = options.max_width
        for line in self._text.split(allow_blank=True):
            breaks, start, position = [], 0, 0
            for word in _WORD.findall(line.plain):
                for piece in _pieces(word, width):
                    if position > start and position + len(piece.rstrip()) - start > width:
                        breaks.append(start := position)
                    position += len(piece)
            for part in line.divide(breaks):
                part.rstrip()
                yield part


def _pieces(word: str, width: int, level: int = 0) -> list[str]:
    """Parts a word at its best joints, until each piece fits in `width` columns."""
    if len(word.rstrip()) <= width or level == len(_JOINTS):
        return [word]
    return [x for part in re.findall(_JOINTS[level], word) for x in _pieces(part, width, level + 1)]


class _ParagraphTable(Table):
    """A table whose cells of text are `Paragraph`s, and so are never read as markup."""

    def add_row(self, *cells: Any, **options: Any) -> None:
        wrapped = (Paragraph(x) if isinstance(x, str | Text) else x for x in cells)
        super().add_row(*wrapped, **options)


def simple_table(*headers: str, right: Collection[int] = ()) -> Table:
    """Returns an empty table without borders, whose columns at the indices `right` hold numbers."""
    table = _ParagraphTable(box=box.SIMPLE_HEAD, pad_edge=False)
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
