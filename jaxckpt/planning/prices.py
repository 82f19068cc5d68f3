"""The third stage: estimates the memory and time of a step's plans."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence

import jax

from jaxckpt.cost.chain import Gradients
from jaxckpt.cost.estimates import estimate_cost, forward_pass
from jaxckpt.cost.passes import Cost
from jaxckpt.ir.flow import downstream
from jaxckpt.ir.program import trace
from jaxckpt.planning.offers import repeated_flops
from jaxckpt.recompute.analysis import Analysis
from jaxckpt.recompute.layers import Outline, Selector
from jaxckpt.rewrites.step.passes import meeting
from jaxckpt.rewrites.tiling.sites import Tiling
from jaxckpt.training.build import Executable, temporaries_after_tiles
from jaxckpt.training.memory import ledger_of
from jaxckpt.training.plan import StepPlan
from jaxckpt.training.rewriting import Inside, survey
from jaxckpt.training.traces import Traces
from jaxckpt.types import PyTree

_SLIGHT = 1 / 4


class Prices:
    """`selectors` are the caller's `layers=`."""

    def __init__(self, traces: Traces, selectors: Sequence[Selector] | None = None) -> None:
        self.traces, self.spec, self.selectors = traces, traces.spec, selectors
        self.ledger = functools.cache(functools.partial(ledger_of, traces))
        self.analysis = functools.cache(self._analyse)
        self.chain = functools.lru_cache(1)(
            lambda rows, schedule: self.analysis(rows).chain(schedule)
        )
        self.plain_chain = functools.cache(lambda rows: self.analysis(rows).chain())
        # What does not depend on the variant is worked out once, by these.
        self.base, self.update_passes = self, 0

    def variant(self, tilings: Mapping[int, Tiling], update_passes: int = 0) -> "Prices":
        key = tuple(sorted((rows, tiling) for rows, tiling in tilings.items() if tiling))
        return self.base._variant(key, update_passes) if key or update_passes else self.base

    def of_plan(self, plan: StepPlan) -> "Prices":
        return self.variant(plan.tilings, plan.update_passes)

    @functools.cached_property
    def _variant(self) -> Callable[[tuple[tuple[int, Tiling], ...], int], "Prices"]:
        def make(tilings: tuple[tuple[int, Tiling], ...], update_passes: int) -> Prices:
            prices = Prices(self.traces.with_tilings(dict(tilings)), self.selectors)
            prices.base, prices.ledger, prices.update_passes = self, self.ledger, update_passes
            return prices

        return functools.cache(make)

    @functools.cached_property
    def inside(self) -> Inside:
        """How the whole batch's update can run inside its backward pass."""
        return survey(self.traces) if self.base is self else self.base.inside

    @property
    def holds_gradients(self) -> bool:
        """Whether the whole batch's plain step keeps many weights' gradients for the update."""
        program, count = (
            self.traces.untiled(self.spec.length),
            len(jax.tree.leaves(self.spec.params)),
        )
        trained = downstream(program.nodes, program.inputs[:count])
        loops = any(node.scan and trained.intersection(node.inputs) for node in program.nodes)
        return not self.spec.return_gradients and (loops or self.base.update_waits_for_all)

    def temporaries(self, size: int, peak: int) -> int:
        """Those of the step, if one microbatch of `size` has this peak."""
        if self.traces.phases and size < self.spec.length:
            peak = self.base._untiled[0] + max(peak, self.base._after_tiles)
        layer = self.inside.layer_bytes if self.update_passes else 0
        return peak + layer + self.ledger(size).accumulator

    def seconds(self, size: int, peak: int, seconds: float) -> float:
        """The time of all microbatches of `size`, if one has this peak and takes these seconds."""
        hardware, accumulator = self.spec.placement.hardware, self.ledger(size).accumulator
        count = math.ceil(self.spec.length / size)
        if count > 1:
            seconds += self.analysis(size).looping_seconds
        if self.update_passes == 2:
            seconds += seconds - self._forward_seconds
        once = 0.0
        if count > 1 and (phases := self.traces.phases):
            once = self.base._untiled[1].seconds
            seconds += forward_pass(self.plain_chain(size).stages).seconds * phases.takes_two_passes
        # Each microbatch reads its gradients and the accumulator, and writes the accumulator.
        adding = 3 * accumulator / hardware.bandwidth
        allocating = hardware.allocation_seconds(self.temporaries(size, peak))
        return self.spec.length / size * seconds + count * adding + allocating + once

    def flops(self, size: int, recomputed: float) -> float:
        """All that a step computes more than once, if a microbatch's recipe has so many FLOPs."""
        sites, tiling = self.traces.sites, self.traces.tilings.get(size, ())
        hardware, phases = self.spec.placement.hardware, self.traces.phases
        recomputed += sum(repeated_flops(sites(size)[c.site], c, hardware) for c in tiling)
        if self.update_passes == 2:
            recomputed = 2 * (recomputed + forward_pass(self.plain_chain(size).stages).flops)
        if phases and phases.takes_two_passes and size < self.spec.length:
            recomputed += forward_pass(self.plain_chain(size).stages).flops
        return self.spec.length / size * recomputed

    def breakdown(self, executable: Executable) -> dict[str, int]:
        """The compiled peak by use. What passes is divided by estimate."""
        uses, schedule = executable.ledger.by_use(), executable.plan.schedule
        passing = executable.peak - sum(uses.values())
        analysis = self.analysis(executable.plan.microbatch_size)
        counted, uncounted = (
            estimate_cost(a.chain(schedule), schedule).peak
            for a in (analysis, dataclasses.replace(analysis, gradients="results"))
        )
        activations = passing * uncounted // counted if uncounted < counted else passing
        gradients = uses["gradients"] + passing - activations
        return uses | {"gradients": gradients, "activations": activations}

    def tiles_save_little(self) -> bool:
        """Whether most of the memory lies after rows are mixed, as with batch statistics."""
        leanest = self.analysis(self.spec.length).front.peaks[0]
        return self._untiled[0] + self._untiled[1].peak > max(self.plain_peak / 2, leanest)

    def is_small_enough(self, size: int) -> bool:
        """Whether a tile of `size` is slight beside what follows it, so that less saves nothing."""
        return self.plain_peak * size / self.spec.length <= _SLIGHT * self._after_tiles

    @functools.cached_property
    def _forward_seconds(self) -> float:
        return forward_pass(self.plain_chain(self.spec.length).stages).seconds

    @functools.cached_property
    def plain_peak(self) -> int:
        return estimate_cost(self.plain_chain(self.spec.length), ()).peak

    @functools.cached_property
    def _after_tiles(self) -> int:
        """No plan changes this peak, and it may be the step's, so the compiler is asked."""
        if self._untiled[1].peak * self.spec.length <= _SLIGHT * self.plain_peak:
            return self._untiled[1].peak  # Even a tile of one row needs far more.
        measured = temporaries_after_tiles(self.traces)
        shards = self.traces.reduction.shards
        return self._untiled[1].peak if measured is None else measured // shards

    @functools.cached_property
    def _untiled(self) -> tuple[int, Cost]:
        """The bytes that pass between the phases, and the cost of what follows the tiles."""
        phases, shards = self.traces.phases, self.traces.reduction.shards
        assert phases is not None
        after, tiled = phases.after, phases.tiled.program
        needs_grad = [tiled.outputs[i] for i in phases.needs_grad]
        passed = (*phases.before.outputs, *tiled.outputs, *needs_grad)
        trained = after.inputs[: phases.rows.trained]
        with self.spec.placement.context():
            chain = Analysis(
                after, self.spec.placement.hardware, (), [*trained, *needs_grad]
            ).chain()
        cost = estimate_cost(chain, ())
        return sum(after.sizes[v] for v in passed) // shards, cost._replace(
            peak=cost.peak // shards
        )

    def _analyse(self, rows: int) -> Analysis:
        program, spec = self.traces.sharded(rows), self.spec
        trained = program.inputs[: len(jax.tree.leaves(spec.params))]
        gradients: Gradients = "consumed"
        with_sinks = []
        if rows < spec.length:
            with_sinks = [trained[i] for i in self.traces.stacked([rows])]
        elif self.update_passes:
            with_sinks = [trained[i] for i in self.inside.leaves]
        elif spec.return_gradients:
            gradients = "results"
        elif self.base.update_waits_for_all:
            gradients = "held"
        hardware, selectors = spec.placement.hardware, self.selectors
        if selectors and self.traces.tilings:  # The modules that they name may now lie in tiles.
            selectors = list(filter(Outline(program).has, selectors)) or None
        return Analysis(program, hardware, selectors, trained, gradients, with_sinks)

    @functools.cached_property
    def update_waits_for_all(self) -> bool:
        """Whether one weight's update reads the gradients of others, as global clipping does."""
        spec = self.spec
        if spec.whole:
            whole = spec.whole()
            return whole is None or meeting(whole.program) is not None

        def updated(*args: PyTree) -> list[jax.Array]:
            return jax.tree.leaves(spec.updater.rehearse(*args)[0])[-1:]

        with spec.placement.context():
            program = trace(updated, spec.params, spec.state.opt_state, spec.params)
        gradients = program.inputs[: len(jax.tree.leaves(spec.params))]
        return sum(v in program.last_use for v in gradients) > 1
