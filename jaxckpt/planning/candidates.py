"""Combines the transforms' offers into the candidates that the search chooses from.

The offers form a tree. Its first level is the microbatch size. Below that are the variants: each
combination of the transforms that rewrite the loss, which needs its own trace and so is estimated
only on demand. The leaves add a remat schedule and whatever follows it, and are cheap.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

from jax import checkpoint_policies

from jaxckpt.errors import BudgetError
from jaxckpt.ir.schedule import RematSchedule
from jaxckpt.planning.search import Candidate, Variant, fastest_of, smallest_of
from jaxckpt.problem.options import Options
from jaxckpt.problem.plan import Decision, Plan
from jaxckpt.recompute.strategies import (
    CheckpointStrategy,
    EachCall,
    EachModule,
    SqrtStrategy,
    Uniform,
)
from jaxckpt.transforms import TRANSFORMS
from jaxckpt.transforms.batch import Batch
from jaxckpt.transforms.halos import HaloTiles
from jaxckpt.transforms.remat import Remat, front_points
from jaxckpt.transforms.tiles.transform import Tiles

# What people set by hand, under the names that the report gives them.
_BASELINES: dict[str, CheckpointStrategy | None] = {
    "nothing recomputed": None,
    "dots_saveable": Uniform(policy=checkpoint_policies.dots_saveable),
    "dots_with_no_batch_dims_saveable": Uniform(
        policy=checkpoint_policies.dots_with_no_batch_dims_saveable
    ),
    "every layer recomputed": Uniform(),
    "square-root segments": SqrtStrategy(),
}
# No budget that one of these meets is refused. The compiler's order of work can make them smaller
# than the solver's plans, which differ from them in where a checkpoint ends.
_GUARANTEED: dict[str, CheckpointStrategy | None] = {
    "nothing recomputed": None,
    "every layer recomputed": EachModule(),
    "every repeated call recomputed": EachCall(),
}


class Candidates:
    """The search space of one gradient. It traces and solves each size when it is first asked for.

    A step's gradients take their memory in turn. So each candidate is joined with the fastest one
    of every other gradient that needs no more, and its `plan` gives a list with its own first.

    Args:
        root: The gradient's empty plan.
        others: The search spaces of the step's other gradients.
    """

    def __init__(self, root: Plan, options: Options, others: Sequence["Candidates"] = ()) -> None:
        self.root, self.options, self._others = root, options, others
        self._batches = Batch.offer(root, options)
        self.sizes = [batch.size for batch in self._batches]
        self.is_measured = root.gradient.placement.hardware.is_measured
        self._offered, self._listed = functools.cache(self._offer), functools.cache(self._list)
        self.baselines = functools.cache(self._find_baselines)

    def of_size(self, size: int) -> list[Candidate]:
        return self._listed(size, 0)

    def variants(self, size: int) -> list[Variant]:
        if not (drafts := self._offered(size)[1:]):
            return []
        points = (
            front_points(self._variant(size, 0), self.options, size) if self.of_size(size) else []
        )
        rest = sum(min(c.seconds for c in x.of_size(x.sizes[0])) for x in self._others)
        found = []
        for number, draft in enumerate(drafts, 1):
            seconds = points[-1].seconds if points else 0.0
            for decision in reversed(draft.active):
                seconds = decision.guess_seconds(draft, seconds)
            listed = functools.partial(self._listed, size, number)
            found.append(Variant(seconds + rest, listed, draft[Tiles].least_bytes(draft)))
        return found

    def guaranteed(self, tried: Sequence[Candidate]) -> list[Candidate]:
        # Different schedules can have the same estimates, so the plans themselves are compared.
        known = [c.plan()[0].decisions for c in tried]
        found = self._by_hand(self.sizes[0], _GUARANTEED)
        return [c for c in found if c.plan()[0].decisions not in known]

    def every_layer(self, like: Candidate) -> list[Candidate]:
        plan = self._variant(like.size, like.variant)
        if not (self.options.planner_recomputes and plan.analysis().layers):
            return []
        # A loop over halo tiles spans many layers, and already keeps nothing but its inputs.
        if plan[HaloTiles].is_active:
            return []
        options = dataclasses.replace(self.options, strategy=Uniform())
        return self.completions(plan, options, like.variant)[:1]

    def completions(self, plan: Plan, options: Options, variant: int = 0) -> list[Candidate]:
        """Lists every way to finish a plan from its remat schedule on, by rising memory."""
        try:
            plans = _expanded(plan, TRANSFORMS[TRANSFORMS.index(Remat) :], options)
        except BudgetError:  # This is MemoryBased's own limit, which a smaller microbatch may meet.
            if plan.size <= self.sizes[-1]:
                raise
            return []
        candidates = [self._candidate(plan, options, variant) for plan in plans]
        candidates.sort(key=lambda c: c.estimate)
        return [self._joined(dataclasses.replace(c, index=i)) for i, c in enumerate(candidates)]

    def _start(self, size: int) -> Plan:
        # `Search.largest_size` also asks for sizes between those on offer.
        return self.root.then(dataclasses.replace(self._batches[0], size=size))

    def _offer(self, size: int) -> list[Plan]:
        """Lists the variants of one size before they are settled. The first has the defaults."""
        return _expanded(self._start(size), TRANSFORMS[1 : TRANSFORMS.index(Remat)], self.options)

    def _settled(self, size: int, variant: int) -> Plan | None:
        """Returns a variant's plan up to its remat schedule, or None if an offer is withdrawn."""
        if not variant:  # This one must not wait for the offers, which look for regions to tile.
            transforms = TRANSFORMS[1 : TRANSFORMS.index(Remat)]
            return with_defaults(self._start(size), transforms, self.options)
        drafts = [draft.active for draft in self._offered(size)]

        def least_without(decision: Decision) -> int | None:
            others = [x for x in drafts[variant] if x is not decision]
            found = self._listed(size, drafts.index(others)) if others in drafts else []
            return found[0].temporaries if found else None

        plan = self.root
        for offer in self._offered(size)[variant].decisions:
            without = functools.partial(least_without, offer)
            decision = offer.settle(plan, self.options, without) if offer.is_active else offer
            if decision is None:
                return None
            plan = plan.then(decision)
        return plan

    def _variant(self, size: int, variant: int) -> Plan:
        plan = self._settled(size, variant)
        assert plan is not None
        return plan

    def _list(self, size: int, variant: int) -> list[Candidate]:
        plan = self._settled(size, variant)
        return self.completions(plan, self.options, variant) if plan else []

    def _find_baselines(self, size: int) -> list[Candidate]:
        plan = self._variant(size, 0) if self.options.planner_recomputes else None
        has_layers = plan and all(plan.analysis(rows).layers for rows in plan.sizes)
        return self._by_hand(size, {k: x for k, x in _BASELINES.items() if has_layers or not x})

    def _by_hand(
        self, size: int, strategies: Mapping[str, CheckpointStrategy | None]
    ) -> list[Candidate]:
        """Lists the candidates of named strategies on the loss as it is, leaving out repeats."""
        if not self.options.planner_recomputes:
            return []
        plan, found = self._variant(size, 0), dict[RematSchedule, Candidate]()
        for name, strategy in strategies.items():
            options = Options(strategy=strategy, recompute=False, on_host=self.options.on_host)
            for c in self.completions(plan, options):
                found.setdefault(c.plan()[0].schedules[size], dataclasses.replace(c, baseline=name))
        return list(found.values())

    def _candidate(self, draft: Plan, options: Options, variant: int) -> Candidate:
        """Estimates a plan whose last offers are unsettled, and defers settling them."""

        def settled() -> list[Plan]:
            plan = draft.before(draft[Remat])
            for offer in draft.decisions[len(plan.decisions) :]:
                plan = plan.then(offer.settle(plan, options, lambda: None) or type(offer)())
            return [plan]

        estimate = draft.estimate()
        return Candidate(
            size=draft.size,
            index=0,
            fixed=draft.fixed_memory.total,
            temporaries=estimate.peak,
            seconds=estimate.seconds,
            plan=settled,
            variant=variant,
            host_bytes=estimate.host_bytes,
            flops=functools.cache(draft.recomputed_flops),
        )

    def _joined(self, own: Candidate) -> Candidate:
        """Adds to a candidate the best plan of each other gradient that needs no more memory."""
        chosen = [own]
        for other in self._others:
            fitting = fastest_of(other, lambda c: c.temporaries <= own.temporaries)
            chosen.append(fitting or smallest_of(other))
        return dataclasses.replace(
            own,
            temporaries=max(c.temporaries for c in chosen),
            seconds=sum(c.seconds for c in chosen),
            plan=lambda: [c.plan()[0] for c in chosen],
        )


def with_defaults(plan: Plan, transforms: Sequence[type[Decision]], options: Options) -> Plan:
    """Extends a plan with the decision that each transform takes without a search."""
    for transform in transforms:
        plan = plan.then(transform.default(plan, options))
    return plan


def _expanded(plan: Plan, transforms: Sequence[type[Decision]], options: Options) -> list[Plan]:
    """Extends a plan with every combination of the transforms' offers."""
    plans = [plan]
    for transform in transforms:
        plans = [plan.then(offer) for plan in plans for offer in transform.offer(plan, options)]
    return plans
