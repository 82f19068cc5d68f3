"""Defines `RematPlan`, which reports what a strategy decided for one call and prints as tables."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence

from rich.console import Group
from rich.jupyter import JupyterMixin
from rich.table import Table
from rich.text import Text

from jaxckpt.ir.schedule import RematSchedule
from jaxckpt.sizes import format_size
from jaxckpt.text import render, simple_table


@dataclasses.dataclass(frozen=True)
class Tensor:
    """A value of the forward pass, named by the module and the operation that make it.

    `count` is the number of layers that make one like it.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    nbytes: int
    count: int = 1

    def __str__(self) -> str:
        return f"{self.name} ({self.dtype}{list(self.shape)}, {format_size(self.nbytes)})"


@dataclasses.dataclass(frozen=True)
class Segment:
    """A part of the call that stands under one `jax.checkpoint`.

    Attributes:
        layers: The paths of the layers that it overlaps.
        part: The modules that it covers, if it is less than a layer or outside all layers.
        kept: The tensors that it keeps besides its inputs.
        policy: The name of the policy that decides what else it keeps.
        inner: The segments that are checkpointed again while it is recomputed.
    """

    layers: tuple[str, ...]
    part: str = ""
    kept: tuple[Tensor, ...] = ()
    policy: str | None = None
    inner: tuple[Segment, ...] = ()


@dataclasses.dataclass(frozen=True)
class RematPlan(JupyterMixin):
    """A report of what is recomputed in one call, with the estimated memory and time.

    Attributes:
        layers: The paths of the layers, in the order they run.
        segments: The parts of the call that are recomputed.
        peak_bytes: The estimated peak of activations over the forward and backward pass.
        recompute_flops: The FLOPs that are computed more than once.
        plain_peak_bytes: The estimated peak with nothing recomputed.
        extra_time: The estimated rise in the time of both passes; 0.1 is a tenth.
        largest: The largest activations, the largest first. One that recurs in each layer is listed
            once, under the first layer's name.
    """

    layers: tuple[str, ...]
    segments: tuple[Segment, ...]
    peak_bytes: int
    recompute_flops: int
    plain_peak_bytes: int
    extra_time: float
    largest: tuple[Tensor, ...]
    _schedule: RematSchedule = dataclasses.field(repr=False, compare=False)

    def __rich__(self) -> Group:
        headline = (
            f"Activations, estimated: {format_size(self.peak_bytes)}, from "
            f"{format_size(self.plain_peak_bytes)}, for {self.extra_time:.0%} more time "
            f"({self.recompute_flops:.2g} FLOPs recomputed)."
        )
        advice = tiling_advice(self.largest, self.peak_bytes)
        tables = (tensor_table(self), segment_table(self))
        return Group(Text(headline), *tables, *([Text(advice)] if advice else []))

    def __str__(self) -> str:
        return render(self)


def sets_the_minimum(nbytes: int, peak_bytes: int) -> bool:
    """Returns whether a tensor of `nbytes` is so large that it decides a peak of `peak_bytes`.

    One operation needs a tensor, its gradient and a copy or two at once. A tensor of a sixth of the
    peak therefore accounts for half of it or more, whatever is recomputed.
    """
    return 6 * nbytes >= peak_bytes


def tiling_advice(largest: Sequence[Tensor], peak_bytes: int) -> str:
    """Returns advice to tile the first of the `largest` tensors if it decides the peak, or ""."""
    if not largest or not sets_the_minimum(largest[0].nbytes, peak_bytes):
        return ""
    return (
        f"One tensor sets the minimum: {largest[0]}. If its rows are independent, compute it with "
        "jaxckpt.tiled."
    )


def tensor_table(plan: RematPlan) -> Table:
    """Returns a table of the plan's largest activations."""
    table = simple_table("Largest tensors", "Shape", "Size", "Count", right=(2, 3))
    for x in plan.largest:
        cells = (x.name, f"{x.dtype}{list(x.shape)}", format_size(x.nbytes), str(x.count))
        table.add_row(*map(Text, cells))
    return table


def segment_table(plan: RematPlan) -> Group | Table | Text:
    """Returns a table of the plan's segments, with a note on the layers that are in none."""
    if not plan.segments:
        return Text("Nothing is recomputed.")
    table = simple_table("Recomputed", "Segments", "Keeps, besides the input", right=(1,))
    for row in _rows(plan.segments, 0):
        table.add_row(*map(Text, row))
    touched = {path for segment in plan.segments for path in segment.layers}
    if others := [path for path in plan.layers if path not in touched]:
        return Group(table, Text(f"Nothing is recomputed in {folded(others)}."))
    return table


def _rows(segments: Sequence[Segment], depth: int) -> Iterator[tuple[str, str, str]]:
    """Yields one row for each kind of segment, with the layers in which it recurs."""
    alike: dict[object, list[Segment]] = {}
    for segment in segments:
        key = (segment.part, len(segment.layers), segment.kept, segment.policy, bool(segment.inner))
        alike.setdefault(key, []).append(segment)
    for group in alike.values():
        first = group[0]
        layers = folded(list(dict.fromkeys(path for s in group for path in s.layers)))
        name = ": ".join(filter(None, (layers, first.part))) or "the whole call"
        if len(first.layers) > 1:
            name += f", {len(first.layers)} layers each" if len(group) > 1 else " together"
        kept = ", ".join(dict.fromkeys(tensor.name for tensor in first.kept))
        if kept:
            kept += f" ({format_size(sum(tensor.nbytes for tensor in first.kept))})"
        indent = "  " * depth + "within: " if depth else ""
        yield indent + name, str(len(group)), kept or first.policy or "nothing"
        yield from _rows([inner for s in group for inner in s.inner], depth + 1)


def folded(paths: Sequence[str]) -> str:
    """Joins paths, and folds numbered runs: `blocks/0, blocks/1, blocks/2` gives `blocks/0-2`.

    The middle of a long list is left out.
    """

    # A number less its position in the list is constant along a run.
    def run(item: tuple[int, str]) -> tuple[str, int, str]:
        match = re.fullmatch(r"(.*?)(\d+)(/\D*|)", item[1])
        return (match[1], int(match[2]) - item[0], match[3]) if match else (item[1], item[0], "")

    parts = []
    for (stem, _, end), same in itertools.groupby(enumerate(paths), run):
        first, *others = (path for _, path in same)
        if others:
            first = f"{first.removesuffix(end)}-{others[-1].removeprefix(stem)}"
        parts.append(first)
    return ", ".join(parts if len(parts) <= 6 else [*parts[:4], "...", parts[-1]])
