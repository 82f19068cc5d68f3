"""Lays a plan out: whether it fits and what was done, then where the memory goes, then details."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence

from rich.console import Group
from rich.table import Table
from rich.text import Text

from jaxckpt.recompute.report import folded, segment_table, tensor_table
from jaxckpt.report.owners import Owner
from jaxckpt.report.timings import format_seconds, timing_table
from jaxckpt.report.train_plan import TrainPlan
from jaxckpt.sizes import format_size
from jaxckpt.text import simple_table
from jaxckpt.transforms.tiles.described import Tiled

# The share of the peak below which a module gets no row of its own.
_NOTICEABLE = 0.01


def display(
    plan: TrainPlan, decisions: Sequence[tuple[str, str]], owners: Mapping[str, Sequence[Owner]]
) -> Group:
    """Lays out a report. `decisions` are labelled lines, and `owners` divide each use of memory."""
    verdict = "The step has no budget."
    if plan.max_memory_bytes:
        verdict = f"The step fits its budget of {format_size(plan.max_memory_bytes)}."
    facts = Table.grid()
    facts.add_column(width=16, no_wrap=True)
    facts.add_column(overflow="fold")
    host = f"{format_size(plan.host_bytes)} for each device, offloaded" if plan.host_bytes else ""
    for label, fact in (*_peaks(plan), *decisions, ("Host memory", host), ("Time", _time(plan))):
        if fact:
            facts.add_row(f"{label}:", Text(fact))
    return Group(
        Text(verdict, style="bold"),
        facts,
        _memory_table(plan, owners),
        tensor_table(plan.remat),
        *([_tile_table(plan.tiled)] if plan.tiled else []),
        *([segment_table(plan.remat)] if plan.remat.segments else []),
        *([timing_table(plan.timings)] if plan.timings else []),
        *map(Text, plan.notes),
    )


def _peaks(plan: TrainPlan) -> Iterator[tuple[str, str]]:
    devices = math.prod(plan.mesh.values())
    where = "each device" if devices > 1 else plan.device
    yield "Planned peak", f"{format_size(plan.peak_bytes)} on {where}, from the compiler"
    yield (
        "Plain peak",
        f"{format_size(plan.plain_peak_bytes)}, from the compiler, unplanned",
    )
    if devices > 1:
        mesh = ", ".join(f"{name}={size}" for name, size in plan.mesh.items())
        yield "Devices", f"{devices} × {plan.device}, as {mesh}"
        kinds = ", ".join(f"{kind} {format_size(n)}" for kind, n in plan.sent_bytes.items())
        total = format_size(sum(plan.sent_bytes.values()))
        yield "Sent", f"{total} a step from each device: {kinds}" if kinds else "nothing"


def _tile_table(regions: Sequence[Tiled]) -> Table:
    table = simple_table(
        "Tiled, and how", "Largest tensor, its tile", "Saves", "Count", right=(2, 3)
    )
    alike: dict[Tiled, list[str]] = {}
    for region in regions:
        alike.setdefault(dataclasses.replace(region, path=""), []).append(region.path)
    for x, paths in alike.items():
        name = f"{folded(list(dict.fromkeys(paths)))}\n  {x.method}"
        shapes = f"{list(x.shape)}\n{list(x.tile) or 'on the chip'}"
        cells = (name, shapes, format_size(x.saved_bytes), str(x.count * len(paths)))
        table.add_row(*map(Text, cells))
    return table


def _time(plan: TrainPlan) -> str:
    if not plan.timings:
        return f"not measured; estimated at {1 + plan.extra_time:.2f} times the plain step's"
    best, count = plan.timings[0], len(plan.timings)
    rank = f", the fastest of {count} plans" if count > 1 else ""
    return f"{format_seconds(best.measured_seconds)} a step, measured on {best.device}{rank}"


def _memory_table(plan: TrainPlan, owners: Mapping[str, Sequence[Owner]]) -> Table:
    table = simple_table("Memory at the peak", "Size", "Share", right=(1, 2))

    def add(name: str, size: float) -> None:
        table.add_row(Text(name), format_size(int(size)), f"{size / plan.peak_bytes:.0%}")

    for use, size in sorted(plan.breakdown.items(), key=lambda item: -item[1]):
        if size:
            add(use, size)
        for name, share in owners.get(use, ()):
            if share * size >= _NOTICEABLE * plan.peak_bytes:
                add(f"  {name}{', estimated' if use == 'activations' else ''}", share * size)
    return table
