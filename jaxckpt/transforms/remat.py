"""Chooses which activations the backward pass recomputes in place of keeping them.

The solver in `recompute/` returns a whole front of schedules, from the smallest to the fastest, and
each is an offer. Most are never compiled, so a schedule is built only when the search asks for it.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from jaxckpt.cost.chain import Chain
from jaxckpt.cost.estimates import estimate_cost
from jaxckpt.errors import ConfigError
from jaxckpt.ir.identity import fingerprint
from jaxckpt.ir.schedule import RematSchedule
from jaxckpt.problem.gradient import Gradient, per_gradient
from jaxckpt.problem.options import Estimate, Options, Shortfall, StalePlan, require
from jaxckpt.problem.plan import Decision, Plan
from jaxckpt.problem.row_tiles import RowTiles
from jaxckpt.recompute.analysis import Analysis
from jaxckpt.recompute.choices import evenly_spaced
from jaxckpt.recompute.report import RematPlan, folded
from jaxckpt.recompute.strategies import CheckpointStrategy
from jaxckpt.recompute.summary import remat_plan_of
from jaxckpt.transforms.schedule_json import decode_schedule, encode_schedule
from jaxckpt.transforms.update import FusedUpdate

_MAX_SAMPLES = 8
_MAX_LOW_FLOP = 48


class Point(NamedTuple):
    """One schedule's estimated peak and time for a microbatch, with the rest computed on demand."""

    peak: int
    seconds: float
    schedule: Callable[[], RematSchedule]
    flops: Callable[[], float]

    @classmethod
    def of(cls, chain: Chain, schedule: RematSchedule) -> Self:
        cost = estimate_cost(chain, schedule)
        return cls(cost.peak, cost.seconds, lambda: schedule, lambda: cost.flops)


@dataclasses.dataclass(frozen=True)
class Remat(Decision):
    """Recomputes what `schedules` say, which has one entry for each of the plan's sizes.

    Attributes:
        offered: Stands in for `schedules` until the offer is settled.
        is_sample: Whether the offer is one of a few that are spread over the front. Later
            transforms whose estimates are costly combine only with those.
    """

    key, label, is_active, edits_loss = "remat", "Recomputed", True, False
    schedules: Mapping[int, RematSchedule] = dataclasses.field(default_factory=dict)
    offered: Point | None = dataclasses.field(default=None, repr=False)
    is_sample: bool = False

    @classmethod
    def default(cls, plan: Plan, options: Options) -> Self:
        strategy = options.strategy
        return cls(
            {n: strategy._schedule(plan.analysis(n)) if strategy else () for n in plan.sizes}
        )

    @classmethod
    def offer(cls, plan: Plan, options: Options) -> Sequence[Self]:
        points = front_points(plan, options, plan.size)
        samples = set(evenly_spaced(range(len(points)), _MAX_SAMPLES))
        offers = [cls(offered=x, is_sample=i in samples) for i, x in enumerate(points)]
        # Where no timing has confirmed the device's rates, the search may not recompute more FLOPs
        # than a baseline does. It then needs schedules that spare the matmuls.
        is_measured = plan.gradient.placement.hardware.is_measured
        if options.planner_recomputes and not is_measured and plan[FusedUpdate].passes < 2:
            front, chain = plan.analysis().low_flop_front, plan.plain_chain()
            picks = evenly_spaced(range(len(front)), _MAX_LOW_FLOP)
            offers += (cls(offered=Point.of(chain, front.schedule(i))) for i in picks)
        return offers

    def settle(self, plan: Plan, options: Options, least_without: Callable[[], int | None]) -> Self:
        chosen = self.point(plan)
        schedules = {plan.size: chosen.schedule()}
        for rows in plan.sizes[1:]:  # A shorter last microbatch may use as much as a full one.
            points = front_points(plan, options, rows)
            fitting = [point for point in points if point.peak <= chosen.peak] or points[:1]
            schedules[rows] = fitting[-1].schedule()
        return type(self)(schedules)

    def point(self, plan: Plan) -> Point:
        """Returns the schedule of a full microbatch, with its estimates."""
        return self.offered or _point(plan.gradient, plan.analysis(), self.schedules[plan.size])

    def chain(self, plan: Plan) -> Chain:
        """Returns the stages of a full microbatch, cut where the schedule's segments end."""
        return _chain(plan.gradient, plan.analysis(), self.point(plan).schedule())

    def summary(self, plan: Plan) -> RematPlan:
        """Returns what a full microbatch recomputes, in terms of the model's layers."""
        return _summary(plan.gradient, plan.analysis(), self.schedules[plan.size])

    def estimate(self, plan: Plan, inner: Estimate) -> Estimate:
        point = self.point(plan)
        return inner._replace(peak=inner.peak + point.peak, seconds=inner.seconds + point.seconds)

    def recomputed_flops(self, plan: Plan, inner: float) -> float:
        return inner + self.point(plan).flops()

    def plan_fields(self, plan: Plan) -> dict[str, Any]:
        return {"schedules": self.schedules}

    def encode(self, plan: Plan) -> Any:
        # A schedule numbers the nodes of the rewritten program, so it holds for that one alone.
        return [
            {"fingerprint": fingerprint(plan.program(rows)), "schedule": encode_schedule(schedule)}
            for rows, schedule in self.schedules.items()
        ]

    @classmethod
    def decode(cls, plan: Plan, data: Any) -> Self:
        require(len(data) == len(plan.sizes))
        schedules = {}
        for rows, entry in zip(plan.sizes, data, strict=True):
            if entry["fingerprint"] != fingerprint(plan.program(rows)):
                raise StalePlan(
                    "plan has tiles that do not apply here: they are from another release, or "
                    "were edited."
                )
            schedules[rows] = decode_schedule(entry["schedule"], plan.program(rows))
        return cls(schedules)

    def describe(self, plan: Plan) -> str:
        summary = self.summary(plan)
        touched = {path for segment in summary.segments for path in segment.layers}
        parts = []
        if layers := folded([path for path in summary.layers if path in touched]):
            is_partial = any(s.layers and (s.part or s.kept or s.policy) for s in summary.segments)
            parts.append(f"parts of {layers}" if is_partial else layers)
        if any(not segment.layers for segment in summary.segments):
            parts.append("some work outside the layers" if summary.layers else "parts of the loss")
        if not summary.segments:
            return "" if plan.recomputed_flops() else "nothing"
        return ", and ".join(parts)

    def remedies(self, plan: Plan, shortfall: Shortfall) -> list[str]:
        options = shortfall.options
        if options.planner_recomputes or not plan.step.is_rewritable:
            return []
        # Only `MemorySettings` ask for independent rows.
        pins = "settings=" if options.independent_rows else "strategy= and checkpoint_interval="
        return [f"Leave out {pins}, so that the planner can choose what to recompute and to tile."]


def front_points(plan: Plan, options: Options, rows: int) -> list[Point]:
    """Lists the allowed schedules for a microbatch of `rows`, from the smallest to the fastest."""
    analysis = plan.analysis(rows)
    if not options.planner_recomputes:
        try:
            return [_pinned_point(plan.gradient, analysis, options.strategy)]
        except ConfigError:  # A tile may have lost the layers that the strategy needs.
            if not isinstance(plan.split, RowTiles):
                raise
            return []
    front = analysis.front

    def flops(i: int) -> float:
        return estimate_cost(plan.plain_chain(rows), front.schedule(i)).flops

    costs = enumerate(zip(front.peaks.tolist(), front.seconds.tolist(), strict=True))
    return [
        Point(peak, seconds, functools.partial(front.schedule, i), functools.partial(flops, i))
        for i, (peak, seconds) in costs
    ]


def _pinned_point(
    gradient: Gradient, analysis: Analysis, strategy: CheckpointStrategy | None
) -> Point:
    return _point(gradient, analysis, strategy._schedule(analysis) if strategy else ())


@per_gradient
def _point(gradient: Gradient, analysis: Analysis, schedule: RematSchedule) -> Point:
    return Point.of(_chain(gradient, analysis, schedule), schedule)


@per_gradient
def _chain(gradient: Gradient, analysis: Analysis, schedule: RematSchedule) -> Chain:
    return analysis.chain(schedule)


@per_gradient
def _summary(gradient: Gradient, analysis: Analysis, schedule: RematSchedule) -> RematPlan:
    return remat_plan_of(analysis, schedule)
