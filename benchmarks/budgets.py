"""Time against memory: our plans, with and without `tune`, beside the best baseline.

python -m benchmarks.budgets [--models gpt,vit] [--rounds 8] [--plot FILE]
"""

import argparse
import dataclasses
import json
import pathlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

import jaxckpt
from benchmarks import peer
from benchmarks.models import BASELINES, CASES, Case, loss_of
from benchmarks.plot import plot
from benchmarks.timing import geometric_mean, in_turn, mib, print_setting, print_table, stepping

BUDGETS = 5
CUT = 0.7
# A baseline is a finalist if screening put it within this factor of the best, up to so many.
NEAR, FINALISTS = 1.1, 3
# One that is this much slower than another with less memory is screened no further.
HOPELESS = 1.3


@dataclasses.dataclass(eq=False)
class Point:
    """A compiled step. `activations` are its temporaries, less the accumulator if it has one."""

    name: str
    peak: int
    activations: int
    run: Callable[[], Any] | None
    plan: jaxckpt.TrainPlan | None = None
    seconds: float = float("nan")


@dataclasses.dataclass
class Row:
    """The "planned", "tuned" and "baseline" step at one budget, and their times."""

    budget: int
    points: dict[str, Point]
    seconds: dict[str, float]

    def ratio(self, who: str) -> float:
        return self.seconds[who] / self.seconds["baseline"]

    @property
    def noise(self) -> float | None:
        """How far the two of ours differ, if tuning kept the plan."""
        one, other = (json.loads(self.points[k].plan.to_json()) for k in ("planned", "tuned"))
        is_same = one == {key: value for key, value in other.items() if key != "timings"}
        return abs(self.ratio("tuned") / self.ratio("planned") - 1) if is_same else None


@dataclasses.dataclass
class Result:
    """`cut` is the time with 70% fewer activations and the batch whole, over the plain step's."""

    name: str
    peers: list[Point]
    rows: list[Row]
    cut: float | None


def point_of(name: str, compiled: Any, variables: Any, microbatches: int, *rest: Any) -> Point:
    accumulator = sum(x.nbytes for x in jax.tree.leaves(variables["params"])) * (microbatches > 1)
    temporaries = compiled.memory_analysis().temp_size_in_bytes
    return Point(name, peer.peak_of(compiled), temporaries - accumulator, *rest)


def peer_points(case: Case, initial: Any) -> list[Point]:
    points, variables = [], initial[0]
    for baseline, size in peer.settings(case, variables):
        state = peer.copy_for(case, baseline, initial)
        step = peer.compile_step(case, baseline, size, state)
        name, run = f"{baseline.name} ×{size}", stepping(step, state, case.batch())
        points.append(point_of(name, step, variables, case.batch_size // size, run))
    return points


def our_point(case: Case, variables: Any, budget: int, **options: Any) -> Point:
    memory, batch = jaxckpt.MemoryConfig(budget), case.batch()
    problem = (loss_of(case.model), peer.OPTIMIZER, variables, batch)
    step = jaxckpt.make_train_step(*problem, memory=memory, **options)
    plan, run = step.plan, stepping(step, step.init(variables, jax.random.key(0)), batch)
    size = plan.settings.max_batch_size
    name = f"{len(plan.remat.segments)} segments, {len(plan.tiled)} tiled ×{size}"
    return point_of(name, step.compiled, variables, plan.settings.gradient_accumulation, run, plan)


def screen(peers: Sequence[Point], rounds: int) -> None:
    """Sets their seconds."""
    for point, seconds in in_turn({p: p.run for p in peers}, 1).items():
        point.seconds = seconds

    def is_hopeful(point: Point) -> bool:
        return all(point.seconds < HOPELESS * p.seconds for p in peers if p.peak < point.peak)

    again = in_turn({p: p.run for p in peers if p is peers[0] or is_hopeful(p)}, rounds)
    drift = geometric_mean(seconds / point.seconds for point, seconds in again.items())
    for point, seconds in again.items():
        point.seconds = (point.seconds + rounds * seconds / drift) / (1 + rounds)


def row_at(case: Case, variables: Any, peers: Sequence[Point], budget: int, rounds: int) -> Row:
    points = {"planned": our_point(case, variables, budget)}
    points["tuned"] = our_point(case, variables, budget, tune=True)
    fitting = sorted((p for p in peers if p.peak <= budget), key=lambda p: p.seconds)
    finalists = [p for p in fitting[:FINALISTS] if p.seconds < NEAR * fitting[0].seconds]
    seconds = in_turn({p: p.run for p in (*points.values(), *finalists)}, rounds)
    best = min(finalists, key=seconds.__getitem__)
    for point in points.values():  # On the scale of the screening, for the plot.
        point.run, point.seconds = None, seconds[point] * best.seconds / seconds[best]
    points["baseline"] = best
    return Row(budget, points, {who: seconds[point] for who, point in points.items()})


def measure(name: str, rounds: int) -> Result:
    case = CASES[name]
    initial = peer.initial_state(case, BASELINES[0])
    peers, variables = peer_points(case, initial), initial[0]
    screen(peers, max(rounds // 4, 1))
    plain, lowest = peers[0], min(point.peak for point in peers)
    # Even steps in the logarithm of what a plan can change. Our state is a key and a count larger.
    resident = plain.peak - plain.activations
    rooms = np.geomspace(plain.activations, lowest - resident, BUDGETS)
    rows = [row_at(case, variables, peers, resident + int(r) + 1024, rounds) for r in rooms]
    try:
        budget = resident + int((1 - CUT) * plain.activations)
        lean = our_point(case, variables, budget, microbatch_size=case.batch_size)
        seconds = in_turn({p: p.run for p in (lean, plain)}, rounds)
        cut = seconds[lean] / seconds[plain]
    except jaxckpt.BudgetError:
        cut = None
    for point in peers:
        point.run = None  # Frees the state.
    return Result(name, peers, rows, cut)


def estimate_ratio(plan: jaxckpt.TrainPlan) -> float:
    uses = "activations", "gradients", "accumulator", "padding"
    temporaries = sum(plan.breakdown[use] for use in uses)
    return (plan.estimated_peak_bytes - plan.peak_bytes + temporaries) / temporaries


def print_rows(result: Result) -> None:
    header = [
        f"{result.name}, MiB",
        "best baseline",
        "ms",
        "planned",
        "÷ baseline",
        "tuned",
        "÷ baseline",
    ]
    rows = [
        [mib(row.budget), row.points["baseline"].name, f"{row.seconds['baseline'] * 1e3:.0f}"]
        + [x for who in ("planned", "tuned") for x in (row.points[who].name, row.ratio(who))]
        + [estimate_ratio(row.points["planned"].plan), row.points["planned"].plan.compiles]
        for row in result.rows
    ]
    print_table([*header, "estimate ÷ compiled", "compiles"], rows)


def print_summary(results: Sequence[Result]) -> None:
    def ratios(rows: Sequence[Row], who: str) -> list[Any]:
        found = [row.ratio(who) for row in rows]
        return [", ".join(f"{x:.2f}" for x in found), geometric_mean(found)]

    print_table(
        ["model", "planned ÷ baseline", "mean", "tuned ÷ baseline", "mean", "70% cut ÷ plain"],
        [
            [r.name, *ratios(r.rows, "planned"), *ratios(r.rows, "tuned"), r.cut or "no fit"]
            for r in results
        ],
    )
    rows = [row for result in results for row in result.rows]
    # A CPU runs the U-Net's plain microbatches ten times too slowly, which would flatter the mean.
    others = [row for result in results if result.name != "unet" for row in result.rows]
    for who in ("planned", "tuned"):
        mean = f"; geometric mean without the U-Net {ratios(others, who)[1]:.3f}" if others else ""
        print(f"{who}: at worst {max(row.ratio(who) for row in rows):.3f}{mean}")
    if noise := [row.noise for row in rows if row.noise is not None]:
        spread = f"median {np.median(noise):.1%}, at most {max(noise):.1%}"
        print(f"Two steps with the same plan differ by: {spread}, of {len(noise)} pairs")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", default=",".join(CASES), help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=8, help="timed steps of each finalist")
    parser.add_argument("--plot", type=pathlib.Path, default="runs/budgets.png")
    args = parser.parse_args()
    if unknown := set(args.models.split(",")) - CASES.keys():
        parser.error(f"no model {min(unknown)!r}; choose from {', '.join(CASES)}")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    print_setting()
    results = []
    for name in args.models.split(","):
        results.append(measure(name, args.rounds))
        print_rows(results[-1])
    print_summary(results)
    plot(results, args.plot)


if __name__ == "__main__":
    main()
