"""Runs regions with very large intermediates, such as attention and a loss's head, in tiles.

No remat schedule helps if a single tensor is too large. `rewrites/tiling` finds the regions around
such tensors, and rewrites each as a loop in which the tensor only ever exists a tile at a time.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

from jaxckpt.ir.program import Program
from jaxckpt.problem.options import Options, Outcome, Shortfall, StalePlan, require, stored_int
from jaxckpt.problem.plan import Decision, Plan
from jaxckpt.problem.uses import Use
from jaxckpt.recompute.analysis import Analysis
from jaxckpt.recompute.layers import ScopeTree
from jaxckpt.recompute.report import folded
from jaxckpt.rewrites.tiling.sites import TileableRegion, TileChoice, Tiling
from jaxckpt.transforms.remat import Remat
from jaxckpt.transforms.tiles.described import Tiled, advice_to_tile, described, untiled_notes
from jaxckpt.transforms.tiles.estimates import repeated_flops, stored_bytes
from jaxckpt.transforms.tiles.offers import TileOffers, offers_for
from jaxckpt.transforms.tiles.unfused import unfused_notes


@dataclasses.dataclass(frozen=True)
class Tiles(Decision):
    """Tiles the regions that `tilings` name, which has one entry for each of the plan's sizes.

    Attributes:
        cap: The limit on a tile's bytes from which the offer was made.
    """

    key, label = "tiles", "Tiled"
    tilings: tuple[Tiling, ...] = ()
    cap: float = dataclasses.field(default=0, compare=False, repr=False)

    @classmethod
    def offer(cls, plan: Plan, options: Options) -> Sequence[Self]:
        if not options.planner_recomputes:  # The backward pass recomputes each tile.
            return [cls()]
        offers = offers_for(plan, plan.size)
        return [cls(), *(cls((offers.within(cap).tiling,), cap) for cap in offers.caps)]

    def guess_seconds(self, plan: Plan, seconds: float) -> float:
        return seconds + self._offers(plan).within(self.cap).seconds

    def settle(self, plan: Plan, options: Options, least_without: Callable[[], int | None]) -> Self:
        return type(self)(tuple(offers_for(plan, n).within(self.cap).tiling for n in plan.sizes))

    def adjust_analysis(self, plan: Plan, rows: int, analysis: Analysis) -> Analysis:
        if not analysis.selectors:
            return analysis
        # The modules that the caller's `layers=` names may now lie inside tiles.
        remaining = list(filter(ScopeTree(analysis.program).has, analysis.selectors))
        return dataclasses.replace(analysis, selectors=remaining or None)

    def recomputed_flops(self, plan: Plan, inner: float) -> float:
        regions, hardware = self._offers(plan).regions, plan.gradient.placement.hardware
        return inner + sum(repeated_flops(regions[x.site], x, hardware) for x in self.tilings[0])

    def rewrite_loss(self, plan: Plan, rows: int, program: Program) -> Program:
        return offers_for(plan, rows).tiled(self.tilings[plan.sizes.index(rows)])

    def encode(self, plan: Plan) -> Any:
        # `declined` tells a kernel that lost the search from one that was missing on that machine.
        return [
            {"regions": tiling, "declined": self._offers(plan, rows).declined(tiling)}
            for rows, tiling in zip(plan.sizes, self.tilings, strict=True)
        ]

    @classmethod
    def decode(cls, plan: Plan, data: Any) -> Self:
        require(len(data) == len(plan.sizes))
        tilings = tuple(tuple(map(_decode_choice, entry["regions"])) for entry in data)
        for rows, tiling, entry in zip(plan.sizes, tilings, data, strict=True):
            offers = offers_for(plan, rows)
            if not offers.can_apply(tiling):
                raise StalePlan(
                    "plan has tiles that do not apply here: they need another device's kernel, "
                    "are from another release, or were edited."
                )
            if {*offers.declined(tiling)} - {*map(stored_int, entry["declined"])}:
                raise StalePlan("plan was made without a fused attention kernel that works here.")
        return cls(tilings)

    def least_bytes(self, plan: Plan) -> int:
        """Returns bytes that these tiles need under any remat schedule."""
        choices = self.tilings[0] if self.tilings else ()
        return max(
            (stored_bytes(self._offers(plan).regions[x.site], x) for x in choices), default=0
        )

    def regions(self, plan: Plan) -> list[Tiled]:
        """Describes each region of a full microbatch that runs in tiles."""
        choices = self.tilings[0] if self.tilings else ()
        return [described(self._offers(plan).regions[x.site], x) for x in choices]

    def describe(self, plan: Plan) -> str:
        paths: dict[str, dict[str, None]] = {}
        for region in self.regions(plan):
            paths.setdefault(region.method, {})[region.path] = None
        return "; ".join(f"{folded(list(names))} ({method})" for method, names in paths.items())

    def notes(self, plan: Plan, outcome: Outcome) -> list[str]:
        # With room for the plain step, what was done is for speed, and memory is of no concern.
        notes = []
        if outcome.is_tight:
            regions = self._open_regions(plan, outcome.options)
            activations = plan[Remat].summary(plan).peak_bytes
            notes += untiled_notes(regions, activations)
            notes.append(advice_to_tile(plan.analysis(), regions, activations))
        if outcome.options.planner_recomputes and plan.gradient.vendors.kernels:
            notes += unfused_notes(self._offers(plan), self.tilings[0] if self.tilings else ())
        return notes

    def remedies(self, plan: Plan, shortfall: Shortfall) -> list[str]:
        regions = self._open_regions(plan, shortfall.options)
        return [advice_to_tile(plan.analysis(), regions, shortfall.uses[Use.ACTIVATIONS])]

    def obstacles(self, plan: Plan, shortfall: Shortfall) -> list[str]:
        regions = self._open_regions(plan, shortfall.options)
        return untiled_notes(regions, shortfall.uses[Use.ACTIVATIONS])

    def _open_regions(self, plan: Plan, options: Options) -> Sequence[TileableRegion]:
        """Returns the regions that the planner was allowed to tile."""
        return self._offers(plan).regions if options.planner_recomputes else ()

    def _offers(self, plan: Plan, rows: int | None = None) -> TileOffers:
        return offers_for(plan.before(self), rows or plan.size)


def _decode_choice(item: Any) -> TileChoice:
    require(isinstance(item, list) and len(item) == 4 and isinstance(item[1], str))
    region, name, dim, sizes = item
    sizes = tuple(stored_int(n, 1) for n in sizes)
    return TileChoice(stored_int(region), name, stored_int(dim), sizes)
