"""Draws the results of `benchmarks.budgets`."""

import math
import pathlib
from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, ScalarFormatter


def plot(results: Sequence[Any], path: pathlib.Path) -> None:
    columns = min(len(results), 3)
    rows = math.ceil(len(results) / columns)
    figure = Figure(figsize=(3.8 * max(columns, 2), 2.9 * rows + 0.4), layout="constrained")
    legend = {}
    for index, result in enumerate(results):
        axes = figure.add_subplot(rows, columns, index + 1)
        planned, tuned = ([row.points[who] for row in result.rows] for who in ("planned", "tuned"))
        for label, points, style in (
            ("baseline policy × microbatch", result.peers, {"fmt": ".", "color": "0.55"}),
            ("jaxckpt", planned, {"fmt": "o-", "color": "tab:blue", "markersize": 4}),
            ("jaxckpt, tuned", tuned, {"fmt": "x--", "color": "tab:orange", "markersize": 5}),
        ):
            peaks = [p.peak / 2**20 for p in points]
            times = [p.seconds / result.peers[0].seconds for p in points]
            (legend[label],) = axes.plot(peaks, times, style.pop("fmt"), **style)
        axes.set(title=result.name, xscale="log", xlabel="peak, MiB", ylabel="time ÷ plain step's")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 4, 5, 7)))
        axes.xaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
        axes.grid(alpha=0.25)
    figure.legend(legend.values(), legend.keys(), loc="outside upper center", ncols=3)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)
    print(f"The plot is in {path}.")
