"""Groups like buffers, such as the same activation of each layer, and draws them as a table."""

import collections
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rich.table import Table
from rich.text import Text

from jaxckpt.buffers.memory import Buffer
from jaxckpt.buffers.names import Phase
from jaxckpt.buffers.sources import Source
from jaxckpt.sizes import format_size
from jaxckpt.text import simple_table

PADDING = "padding and fragmentation"
# What the other columns leave of 80 for the last.
_WIDTH = 44
# An argument's name and two attributes or indices, as in `opt_state[0].mu`, but no dict's keys.
_OUTER_PATH = re.compile(r"[^.\[]*(?:\.\w+|\[\d+\]){0,2}(?:\.(?:mu|nu)\b)?")
_KEY = re.compile(r"[^.\[/]+/?|[.\[/][^.\[/]*/?")


class BufferGroup(NamedTuple):
    """Buffers of one pass, line and kind of module, or of one part of an argument.

    `buffers` are largest first. `name` is their module or path, with * where their numbers differ.
    """

    buffers: tuple[Buffer, ...]
    name: str

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.buffers)

    @property
    def phase(self) -> Phase:
        return self.buffers[0].phase

    @property
    def source(self) -> Source | None:
        """The line of all the buffers, or None if they have several."""
        first = self.buffers[0].source
        return first if all(x.source == first for x in self.buffers) else None

    @property
    def contents(self) -> str:
        """Describes the arrays, as in "12 × float32[8,512] from tanh"."""
        first, count = self.buffers[0], len(self.buffers)
        if any((x.shape, x.dtype) != (first.shape, first.dtype) for x in self.buffers):
            return f"{count} arrays, up to {type_of(first)}"
        text = f"{count} × {type_of(first)}" if count > 1 else type_of(first)
        is_one = all(x.operation == first.operation for x in self.buffers)
        return f"{text} from {first.operation}" if is_one and first.is_temporary else text


def type_of(buffer: Buffer) -> str:
    """Writes a buffer's type as JAX does, such as `float32[8,512]`."""
    return f"{buffer.dtype}[{','.join(map(str, buffer.shape))}]"


def grouped(buffers: Iterable[Buffer]) -> list[BufferGroup]:
    """Puts like buffers together, and returns the groups, largest first."""
    alike = collections.defaultdict[object, list[tuple[Buffer, str]]](list)
    for x in sorted(buffers, key=lambda x: -x.nbytes):
        outer = _OUTER_PATH.match(x.name)
        name, line = (outer[0], None) if x.name and outer else (x.module, x.source)
        alike[x.phase, re.sub(r"\d+", "", name) if line else name, line].append((x, name))
    groups = []
    for pairs in alike.values():
        members, names = zip(*pairs, strict=True)
        name = members[0].name if len(members) == 1 else ""
        groups.append(BufferGroup(members, name or _starred(names)))
    return sorted(groups, key=lambda group: -group.nbytes)


def buffer_table(
    buffers: Iterable[Buffer], total: int, *, padding: int = 0, rows: int = 12
) -> Table:
    """Draws the largest `rows` groups with their shares of `total`, the rest, and the padding."""
    table = simple_table("Size", "Share", "Pass", "Buffers, module and line", right=(0, 1))
    table.columns[2].no_wrap = True

    def add(size: int, phase: str, *lines: str) -> None:
        text = Text("\n".join(filter(None, lines)))
        table.add_row(format_size(size), f"{size / max(total, 1):.0%}", phase, text)

    groups = grouped(buffers)
    for group in groups[:rows]:
        name, line = _fitted(group.name), _fitted(str(group.source or ""))
        if group.buffers[0].name:
            add(
                group.nbytes,
                group.phase,
                name,
                group.contents,
                line if group.phase == "result" else "",
            )
        else:
            where = [f"{name}  {line}".strip()] if len(name + line) + 2 <= _WIDTH else [name, line]
            add(group.nbytes, group.phase, group.contents, *where)
    if rest := [x for group in groups[rows:] for x in group.buffers]:
        add(sum(x.nbytes for x in rest), "", f"{len(rest)} more, in smaller groups")
    if padding:
        add(padding, "", PADDING)
    return table


def _starred(names: Sequence[str]) -> str:
    """Joins names that differ only in their numbers, with * for those that differ."""
    columns = zip(*(re.split(r"(\d+)", name) for name in set(names)), strict=False)
    return "".join(column[0] if len(set(column)) == 1 else "*" for column in columns)


def _fitted(path: str) -> str:
    """Drops a path's first parts until it fits its column, and spells out control characters."""
    keys = _KEY.findall("".join(c if c.isprintable() else ascii(c)[1:-1] for c in path))
    tails = ("…" * bool(i) + "".join(keys[i:]) for i in range(len(keys)))
    return next((tail for tail in tails if len(tail) <= _WIDTH), "".join(keys))
