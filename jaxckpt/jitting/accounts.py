"""Where the memory of a user's own step goes, and its report."""

import collections
import dataclasses
import json
from collections.abc import Sequence
from typing import Any, Self

import jax

from jaxckpt.cost.estimates import estimate_cost
from jaxckpt.cost.ledger import Ledger
from jaxckpt.devices.shardings import tree_bytes
from jaxckpt.jitting.sites import Surroundings
from jaxckpt.planning import stored
from jaxckpt.planning.prices import Prices
from jaxckpt.planning.report import report
from jaxckpt.planning.tiled import tiled_in
from jaxckpt.planning.timings import as_data
from jaxckpt.planning.train_plan import TrainPlan
from jaxckpt.planning.tuning import Choice
from jaxckpt.training.build import Executable
from jaxckpt.training.plan import StepPlan


class CallLedger(Ledger):
    """`model_state` is all other arguments, and `second_state` the results that replace none."""

    @classmethod
    def of(cls, traced: jax.stages.Traced, around: Surroundings, constants: int) -> Self:
        placement = around.placement
        donated = collections.Counter(
            (x.shape, x.dtype) for x in jax.tree.leaves(traced.args_info) if x.donated
        )
        results = 0
        for aval in traced.jaxpr.out_avals:
            is_host = aval.memory_space == jax.memory.Space.Host and placement.has_host_memory
            if donated[aval.shape, aval.dtype]:
                donated[aval.shape, aval.dtype] -= 1
            elif not is_host:
                results += tree_bytes(around.placed(aval))
        arguments = tree_bytes(placement.resident(around.arrays))
        return cls(0, arguments, 0, results, constants, 0, 0, 0, 0)

    def beside(self, site: Ledger) -> Self:
        """With the main gradient's weights, batch and accumulator told apart."""
        parameters = min(site.parameters, self.model_state)
        batch = min(site.batch, self.model_state - parameters)
        others = self.model_state - parameters - batch
        return dataclasses.replace(
            self,
            parameters=parameters,
            batch=batch,
            model_state=others,
            accumulator=site.accumulator,
        )

    def confirmed(self, executable: Executable) -> Self:
        """With the compiler's figures for the results."""
        if executable.compiled is None:
            return self
        memory: Any = executable.compiled.memory_analysis()
        results = memory.output_size_in_bytes - memory.alias_size_in_bytes
        return dataclasses.replace(
            self, second_state=results, accumulator=executable.ledger.accumulator
        )

    def by_use(self) -> dict[str, int]:
        names = {"other model state": "other arguments", "second copy of the state": "results"}
        return {names.get(use, use): size for use, size in super().by_use().items()}


def described(
    sites: Sequence[tuple[str, Prices, StepPlan]],
    main: int,
    choice: Choice,
    budget: int,
    host: int,
    notes: list[str],
    may_tile: bool,
) -> TrainPlan:
    """Returns the main site's report, with a line on each other."""
    name, prices, plan = sites[main]
    others = [site for i, site in enumerate(sites) if i != main]
    lines = [f"The tables are for the gradient of {name}."] * bool(others)
    lines += (f"That of {site[0]} {_how(*site[1:])}." for site in others)
    own = report(prices, choice, budget, host, notes + lines, may_tile or bool(plan.tilings))

    def encode() -> str:
        parts = [json.loads(stored.encode(x, p.traces, budget, host)) for _, p, x in sites]
        data = {"jaxckpt_plan": stored.FORMAT_VERSION, "main": main, "gradients": parts}
        data["closure"] = True  # See `Closure`. Plans of 568b5b5 lack this key.
        return json.dumps(data | as_data(choice.timings))

    fixed = choice.executable.ledger.fixed - prices.ledger(plan.microbatch_size).fixed
    return dataclasses.replace(
        own,
        estimated_peak_bytes=own.estimated_peak_bytes + fixed,
        recompute_flops=own.recompute_flops + round(sum(_flops(*site[1:]) for site in others)),
        tiled=tuple(x for _, p, plan in sites for x in tiled_in(p, plan.microbatch_size)),
        _encode=encode,
    )


def _flops(prices: Prices, plan: StepPlan) -> float:
    size, schedule = plan.microbatch_size, plan.schedule
    return prices.flops(size, estimate_cost(prices.chain(size, schedule), schedule).flops)


def _how(prices: Prices, plan: StepPlan) -> str:
    rows = f"in tiles of {plan.microbatch_size} rows" if plan.tiled else "on its whole batch"
    return f"runs {rows}, and recomputes {'a part' if plan.schedule else 'nothing'}"
