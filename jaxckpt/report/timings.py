"""Holds the times that tuning measured, and writes them to a plan's JSON and to its report."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from rich.table import Table
from rich.text import Text

from jaxckpt.errors import ConfigError
from jaxckpt.sizes import format_size
from jaxckpt.text import simple_table


@dataclasses.dataclass(frozen=True)
class Timing:
    """One plan that was run.

    Attributes:
        plan: Its main decisions, in words.
        measured_seconds: The time of a step, from its `runs` in turn with the other plans.
        device: The kind of device that it ran on.
    """

    plan: str
    peak_bytes: int
    measured_seconds: float
    runs: int
    device: str


def timings_to_json(timings: Sequence[Timing]) -> dict[str, Any]:
    """Returns the entry of a plan's JSON that holds its timings, or no entry if it has none."""
    return {"timings": list(map(dataclasses.asdict, timings))} if timings else {}


def timings_from_json(data: Mapping[str, Any]) -> tuple[Timing, ...]:
    """Returns the timings in a stored plan's data, and raises if they were edited."""
    try:
        timings = tuple(Timing(**entry) for entry in data.get("timings", ()))
        is_sound = all(
            tuple(map(type, dataclasses.astuple(x))) == (str, int, float, int, str)
            and 0 < x.measured_seconds < math.inf
            for x in timings
        )
    except TypeError:
        is_sound = False
    if not is_sound:
        raise ConfigError('plan has "timings" that were edited. Delete that key, or plan again.')
    return timings


def timing_table(timings: Sequence[Timing]) -> Table:
    table = simple_table("Plans that were timed", "Peak", "Measured", "Runs", right=(1, 2, 3))
    for x in timings:
        cells = x.plan, format_size(x.peak_bytes), format_seconds(x.measured_seconds), str(x.runs)
        table.add_row(*map(Text, cells))
    return table


def format_seconds(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"
