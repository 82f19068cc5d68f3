"""Lays a plan out: whether it fits and what was done, then where the memory is, then notes."""

import math
from collections.abc import Iterator, Sequence

from rich.console import Group
from rich.table import Table
from rich.text import Text

from jaxckpt.report.memory import PeakMemory
from jaxckpt.report.timings import format_seconds, timing_table
from jaxckpt.report.train_plan import TrainPlan
from jaxckpt.sizes import format_size
from jaxckpt.text import Paragraph

# The groups of temporaries that get a row. `jaxckpt.profile` lists them all.
_ROWS = 4


def display(plan: TrainPlan, decisions: Sequence[tuple[str, str]], memory: PeakMemory) -> Group:
    """Lays out a report. `decisions` are labelled lines."""
    verdict = "The step has no budget."
    if plan.max_memory_bytes:
        verdict = f"The step fits its budget of {format_size(plan.max_memory_bytes)}."
    facts = Table.grid()
    facts.add_column(width=15, no_wrap=True)
    facts.add_column(overflow="fold")
    host = f"{format_size(plan.host_bytes)} for each device, offloaded" if plan.host_bytes else ""
    results = ("Host memory", host), ("Time", _time(plan)), ("At the peak", memory.by_use())
    for label, fact in (*_peaks(plan), *decisions, *results):
        if fact:
            facts.add_row(f"{label}:", Paragraph(fact))
    timings = timing_table(plan.timings) if plan.timings else None
    tables = memory.table(_ROWS, temporaries_only=True), timings
    notes = filter(None, (memory.caveat, *plan.notes))
    return Group(Text(verdict, style="bold"), facts, *filter(None, tables), *map(Paragraph, notes))


def _peaks(plan: TrainPlan) -> Iterator[tuple[str, str]]:
    devices = math.prod(plan.mesh.values())
    where = "each device" if devices > 1 else plan.device
    yield "Planned peak", f"{format_size(plan.peak_bytes)} on {where}, from the compiler"
    yield "Plain peak", f"{format_size(plan.plain_peak_bytes)} without a plan"
    if devices > 1:
        mesh = ", ".join(f"{name}={size}" for name, size in plan.mesh.items())
        yield "Devices", f"{devices} × {plan.device}, as {mesh}"
        kinds = ", ".join(f"{kind} {format_size(n)}" for kind, n in plan.sent_bytes.items())
        total = format_size(sum(plan.sent_bytes.values()))
        yield "Sent", f"{total} a step from each device: {kinds}" if kinds else "nothing"


def _time(plan: TrainPlan) -> str:
    if not plan.timings:
        return f"not measured; estimated at {1 + plan.extra_time:.2f} times the plain step's"
    best, count = plan.timings[0], len(plan.timings)
    rank = f", the fastest of {count} plans" if count > 1 else ""
    return f"{format_seconds(best.measured_seconds)} a step, measured on {best.device}{rank}"
