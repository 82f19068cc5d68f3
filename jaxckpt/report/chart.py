"""Draws a step's memory through its forward and backward pass."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jaxckpt.cost.estimates import MemoryPoint
from jaxckpt.errors import ConfigError
from jaxckpt.report.memory import PeakMemory
from jaxckpt.sizes import format_size


@dataclasses.dataclass(frozen=True)
class Chart:
    """Estimates of the temporaries through the `forward` and the `backward` pass."""

    forward: Sequence[MemoryPoint]
    backward: Sequence[MemoryPoint]

    def draw(self, axes: Any, memory: PeakMemory, *, budget: int, microbatches: int) -> Any:
        """Draws the chart on Matplotlib `axes`, or on new ones, and returns the figure."""
        peak, lasting = memory.peak, memory.lasting
        axes = _new_axes() if axes is None else axes
        unit, name = (2**30, "GiB") if peak >= 2**31 else (2**20, "MiB")
        seconds, levels = zip(*self.forward, *self.backward, strict=True)
        shares = [s / (seconds[-1] or 1) for s in seconds]
        # The shape is an estimate, but its height is the compiler's.
        scale = (peak - sum(lasting.values())) / max(*levels, 1)
        bands = {use: [size] * len(shares) for use, size in lasting.items() if size > peak / 500}
        rest = sum(size for use, size in lasting.items() if use not in bands)
        bands["activations and passing gradients"] = [rest + scale * level for level in levels]
        heights = ([size / unit for size in band] for band in bands.values())
        axes.stackplot(shares, *heights, labels=list(bands), alpha=0.8)
        if budget:
            axes.axhline(
                budget / unit, color="black", ls="--", label=f"budget, {format_size(budget)}"
            )
        turn = shares[len(self.forward) - 1]
        axes.axvline(turn, color="0.3", lw=0.8, ls=":")
        axes.set_xticks([turn / 2, (turn + 1) / 2], ["forward", "backward"])
        axes.tick_params(axis="x", length=0)
        each = f" of each of {microbatches} microbatches" if microbatches > 1 else ""
        axes.set(
            title=f"Peak {format_size(peak)}, from the compiler",
            xlabel=f"estimated course{each}",
            ylabel=f"{name} on each device",
            xlim=(0, 1),
            ylim=(0, 1.06 * max(peak, budget) / unit),
        )
        axes.legend(loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False, reverse=True)
        return axes.figure


def _new_axes() -> Any:
    try:
        from matplotlib import pyplot
    except ImportError:
        raise ConfigError("plot needs Matplotlib. Run: pip install 'jaxckpt[plot]'") from None
    return pyplot.subplots(figsize=(9, 4), layout="constrained")[1]
