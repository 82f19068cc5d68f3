"""`TrainPlan`, which tells a user where a step's memory goes, what was done to it, and why."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from rich.console import Group
from rich.jupyter import JupyterMixin

import jaxckpt
from jaxckpt.config import MemorySettings
from jaxckpt.problem.executable import Executable
from jaxckpt.recompute.report import RematPlan
from jaxckpt.report.chart import Chart
from jaxckpt.report.memory import PeakMemory
from jaxckpt.report.timings import Timing
from jaxckpt.text import render
from jaxckpt.transforms.tiles.described import Tiled


class _OnDemand(JupyterMixin):
    """Fills a field of the subclass when it is first read."""

    _measure_plain: Callable[[], int]
    _memory: Callable[[], PeakMemory]

    @functools.cached_property
    def breakdown(self) -> Mapping[str, int]:
        return dict(self._memory().uses)

    @functools.cached_property
    def plain_peak_bytes(self) -> int:
        return self._measure_plain()


@dataclasses.dataclass(frozen=True)
class TrainPlan(_OnDemand):
    """The plan of a compiled training step. It prints as a report.

    Attributes:
        peak_bytes: The step's peak on each device, from the compiler.
        max_memory_bytes: The budget, or 0 for none.
        settings: The microbatch size and the other main decisions.
        remat: What is recomputed in each microbatch. It prints as tables.
        breakdown: The bytes at the peak by use, which add up to `peak_bytes`. The arguments are
            "parameters", "optimizer state", "other model state", "batch" and "other arguments".
            Also held throughout are "results", "second copy of the state" and "closed-over arrays".
            The compiler's temporaries are "accumulator", "gradients" (of the weights, with the
            optimizer's work on them), "activations" (with their gradients) and the "padding"
            between buffers. They are read when this is first used, or the plan is first printed.
        estimated_peak_bytes: The estimate of `peak_bytes`, made without the compiler.
        plain_peak_bytes: The compiler's peak with no recomputation and no microbatches. That step
            is compiled when this is first read, or the plan is first printed.
        extra_time: The estimated rise in time over that plain step; 0.1 is a tenth.
        compiles: The number of steps that planning compiled.
        device: The kind of device that the step is compiled for.
        mesh: The size of each mesh axis. It is empty for one device.
        host_bytes: The host memory that each device uses besides, for what is offloaded.
        notes: Why the plan is as it is.
        tiled: The regions that run in tiles, such as attention and the loss's head. They print as
            a table.
        update_passes: 1 if each layer is updated inside the backward pass, 2 if inside a second
            one, and 0 if the update follows it.
        recompute_flops: The FLOPs that a step computes more than once on each device, in all its
            microbatches, tiles and passes. What a vendor's kernel repeats is not counted.
        timings: What `tune` measured, fastest first, which is this plan. It is empty without it.
        sent_bytes: What each device sends in one step, by kind of collective, from the compiler.
        in_shardings: Where the step wants each array, as a tuple with a pytree of shardings for
            each positional argument that is not static. Keyword arguments follow in one dict.
    """

    peak_bytes: int
    max_memory_bytes: int
    settings: MemorySettings
    remat: RematPlan
    breakdown: Mapping[str, int] = dataclasses.field(init=False, repr=False, compare=False)
    plain_peak_bytes: int = dataclasses.field(init=False, repr=False, compare=False)
    estimated_peak_bytes: int
    extra_time: float
    compiles: int
    device: str
    mesh: Mapping[str, int]
    host_bytes: int
    notes: tuple[str, ...]
    _executable: Executable = dataclasses.field(repr=False, compare=False)
    _chart: Chart = dataclasses.field(repr=False, compare=False)
    _measure_plain: Callable[[], int] = dataclasses.field(repr=False, compare=False)
    _memory: Callable[[], PeakMemory] = dataclasses.field(repr=False, compare=False)
    _encode: Callable[[], str] = dataclasses.field(repr=False, compare=False)
    _display: Callable[["TrainPlan"], Group] = dataclasses.field(repr=False, compare=False)
    tiled: tuple[Tiled, ...] = ()
    update_passes: int = 0
    recompute_flops: int = 0
    timings: tuple[Timing, ...] = ()
    sent_bytes: Mapping[str, int] = dataclasses.field(default_factory=dict)
    in_shardings: Any = dataclasses.field(default=(), repr=False, compare=False)

    def to_json(self) -> str:
        """Returns the plan's decisions, which `plan=` applies again without a search."""
        return self._encode()

    def plot(self, axes: Any = None) -> Any:
        """Draws memory through both passes against the budget, and returns the figure.

        It needs Matplotlib, the extra `[plot]`. `axes` is where to draw; by default a new figure.
        """
        count, budget = self.settings.gradient_accumulation, self.max_memory_bytes
        return self._chart.draw(axes, self._memory(), budget=budget, microbatches=count)

    def profile(self, *, minimum: bool = False) -> "jaxckpt.Profile":
        """Returns the step's buffers beside those of the unplanned step, as `profile` does."""
        return jaxckpt.profile(self, minimum=minimum)

    def __rich__(self) -> Group:
        return self._display(self)

    def __str__(self) -> str:
        return render(self)
