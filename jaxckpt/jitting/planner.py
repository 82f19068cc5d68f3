"""Plans one call of a user's step, with the search and the rewrites of `make_train_step`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from jax.stages import Compiled

from jaxckpt.callers import warn
from jaxckpt.devices import agreement
from jaxckpt.errors import ConfigError
from jaxckpt.ir import params
from jaxckpt.ir.derivatives import open_rule_in
from jaxckpt.ir.evaluate import run
from jaxckpt.ir.identity import digest, fingerprint
from jaxckpt.ir.program import read
from jaxckpt.jitting import tracing
from jaxckpt.jitting.accounts import CallLedger, described
from jaxckpt.jitting.arguments import Arguments, place_of
from jaxckpt.jitting.joint import Joint
from jaxckpt.jitting.rehearsal import tuner_for
from jaxckpt.jitting.request import (
    Edit,
    Request,
    Tracer,
    has_changed,
    is_differentiated_again,
    plain_gradient,
)
from jaxckpt.jitting.sites import Site
from jaxckpt.jitting.tracing import Work
from jaxckpt.models.calls import Call
from jaxckpt.planning import stored
from jaxckpt.planning.budget import HostLimit, resolve_limits
from jaxckpt.planning.candidates import Candidates, splitting_of, within_host
from jaxckpt.planning.config import MemoryConfig
from jaxckpt.planning.make import read_plan, require_fit
from jaxckpt.planning.prices import Prices
from jaxckpt.planning.refusal import over_budget
from jaxckpt.planning.search import Candidate, Search
from jaxckpt.planning.train_plan import TrainPlan
from jaxckpt.planning.tuning import Choice, Tuner, chosen, replayed
from jaxckpt.recompute.strategies import Uniform
from jaxckpt.rewrites.step.marks import MarkedStep, infer_aliases
from jaxckpt.sizes import format_size
from jaxckpt.training.build import Conduct, Executable, described_alike, measured
from jaxckpt.training.memory import constant_bytes
from jaxckpt.training.plan import StepPlan
from jaxckpt.training.rewriting import rewritten
from jaxckpt.types import Value


class Planner:
    """Plans each jaxckpt gradient in a jitted step, or the whole function if it has none."""

    def __init__(self, request: Request, compiler_options: dict[str, Any]) -> None:
        traced = request.trace(tracer := Tracer())
        if node := next(filter(None, (open_rule_in(work.program) for work in tracer.works)), None):
            request = dataclasses.replace(request, is_plain=True)
            traced = request.trace(tracer := Tracer())
            tracer.decline(
                f"{request.name} runs as it is, since the custom derivative at {node.source} "
                "closes over a traced value. Pass that value to it as an argument."
            )
        self._request, self._options = request, compiler_options
        program, works = read(traced.jaxpr), tracer.works
        # Each later trace checks the losses, and this checks what lies around them.
        if not request.traces_alike():
            raise has_changed(request.name)
        if agreement.spans_processes(request.around.placement):
            agreement.gather(request.around.placement, digest(program))
        self.key = fingerprint(program), *map(place_of, request.around.arrays)
        constants = constant_bytes(program, request.around.placement)
        self._ledger = CallLedger.of(traced, request.around, constants)
        self._unplanned, self._notes, self._applies = plain_gradient(program), tracer.notes, True
        self._conduct = Conduct.of(program)
        if not works:
            whole = None if self._unplanned or self._notes else request.whole(tracer)
            if whole and tracing.open_values(whole.program):
                whole = None
                tracer.decline(
                    f"{request.name} runs as it is, since it takes a jax.Ref and has no "
                    "planned gradient. Close over the ref, or pass and return an array."
                )
            self._applies = whole is not None
            works = [Work(request.name, whole.program if whole else program, ())]
        if request.around.arithmetic.precision and not self._applies:
            raise ConfigError(f"precision= cannot apply. {' '.join(self._advice())}")
        # In a loop over tiles, JAX would drop custom rules from a second derivative, and add up its
        # terms in the weights' own precision.
        self._rewrites = self._applies and not is_differentiated_again(program)
        if self._applies and not self._rewrites:
            tracer.decline(
                "Nothing is tiled or recomputed, since a plain derivative is taken of a planned "
                "gradient. Take the outer one with jaxckpt.grad too."
            )
        self._sites = [
            Site(work, request.around, functools.cache(functools.partial(self._marked, i)))
            for i, work in enumerate(works)
        ]
        self._prices = [Prices(site.traces) for site in self._sites]
        # For each main site's plan that was compiled: the plans of all sites, and what runs them.
        self._plans: dict[int, Sequence[StepPlan]] = {}
        self._calls: dict[int, Callable[..., Any]] = {}

    def plan(
        self,
        memory: MemoryConfig,
        given: Any,
        limit: float,
        arguments: Arguments,
        progress: Callable[[str], None],
    ) -> tuple[Callable[..., Any], TrainPlan]:
        """Returns the step and its report. `given` is a stored plan's data, or None.

        With a `limit` in seconds, it is tuned on the `arguments`.
        """
        plans, own = self._decoded(given) if given else (None, MemoryConfig())
        traces = self._sites[0].traces
        # The arguments are the step's own, so there is no second budget without them.
        (resolved,), host, limit = resolve_limits(memory, own, limit, traces)
        budget, notes = resolved.size, [*resolved.notes, *host.notes]
        if plans:
            progress("Compiling the given plan")
            executable = self._built(plans)
            require_fit(executable, traces.spec, budget, host)
            choice = replayed(executable, given, self._request.around.placement)
        else:
            tuner = tuner_for(self._request, arguments, limit, self._call) if limit else None
            choice, more = self._searched(memory, budget, host, tuner, progress)
            executable, notes = choice.executable, notes + more
        sites = [
            (site.work.name, prices.of_plan(plan), plan)
            for site, prices, plan in zip(
                self._sites, self._prices, self._plans[id(executable.plan)], strict=True
            )
        ]
        may_tile = bool(budget and self._rewrites and not plans and not memory.checkpoint_interval)
        notes += self._advice()
        plan = described(sites, self._main, choice, budget, host.size, notes, may_tile)
        call = self._call(executable)
        self._calls.clear()  # The report keeps this object, which must not keep the losers' code.
        return call, dataclasses.replace(plan, _measure_plain=self._plain_peak)

    def repeat(self, earlier: TrainPlan) -> Callable[..., Any] | None:
        """Returns the step under a plan for an earlier trace, if it has the same peak again."""
        main, prices = self._main, self._prices
        try:
            plans, _ = self._decoded(read_plan(earlier))
        except ConfigError:
            plans = None
        executable = self._built(plans) if plans else None
        if executable and executable.compiled and executable.peak == earlier.peak_bytes:
            return self._call(executable)
        self._main, self._prices = main, prices
        return None

    def _call(self, executable: Executable) -> Callable[..., Any]:
        return self._calls[id(executable.compiled)]

    @functools.cached_property
    def _main(self) -> int:
        """The site that takes most memory."""
        if len(self._sites) == 1:
            return 0
        peaks = [prices.plain_peak for prices in self._prices]
        return peaks.index(max(peaks))

    def _searched(
        self,
        memory: MemoryConfig,
        budget: int,
        host: HostLimit,
        tuner: Tuner | None,
        progress: Callable[[str], None],
    ) -> tuple[Choice, list[str]]:
        strategy = Uniform(memory.checkpoint_interval) if memory.checkpoint_interval else None
        parts, notes = [], []
        for i, prices in enumerate(self._prices):
            splits = bool(budget) and self._rewrites
            prices, split, note = splitting_of(prices) if splits else (prices, False, "")
            self._prices[i], own = (
                prices,
                host.size if i == self._main and self._sites[i].work.trained else 0,
            )
            parts.append(
                Candidates(
                    prices, None, strategy, self._rewrites, split, own, i == self._main, on_host=()
                )
            )
            notes += [note] * bool(note and i == self._main)
        if not budget:
            progress("Compiling")
            executable = self._built([part.unsolved() for part in parts])
            require_fit(executable, self._sites[0].traces.spec, 0, host)
            return Choice(executable), notes

        def compiler(candidate: Candidate) -> Executable:
            return within_host(self._built(candidate.plan()), host.size)

        search = Search(Joint(parts, self._main, self._ledger.fixed), compiler, budget, progress)
        choice = chosen(search, tuner, progress)
        executable = choice.executable
        if not search.fits(executable):
            remedies = [*self._remedies(executable, notes), *filter(None, [host.shortfall])]
            raise over_budget(parts[self._main], executable, budget, "", remedies)
        return choice, notes

    def _built(self, plans: Sequence[StepPlan]) -> Executable:
        main, placement = plans[self._main], self._request.around.placement
        rewrites = bool(main.update_passes or main.offload.activations)
        triples = list(zip(self._sites, self._prices, plans, strict=True))
        agreement.gather(placement, described_alike(plans))
        runners = [
            (site.work, site.runner(prices.traces, plan, marked=rewrites and plan is main))
            for site, prices, plan in triples
        ]
        tracer, traces = Tracer(runners), self._sites[self._main].traces

        def without_gradients(call: Call) -> list[Value]:
            runner = tracer.runner_for(Work(runners[0][0].name, call.program, ()))
            assert runner is not None
            return runner(call.arrays)[0]

        def with_rewrites(call: Call) -> list[Value]:
            return run(
                rewritten(MarkedStep(call.program, infer_aliases(call.program)), traces, main),
                call.arrays,
            )

        is_whole = self._applies and not self._sites[0].work.trained
        edit = without_gradients if is_whole else with_rewrites if rewrites else None
        executable = self._measured(tracer, edit, main, to_run=True)
        self._plans[id(main)] = plans
        return executable

    def _measured(
        self, tracer: Tracer, edit: Edit | None, plan: StepPlan, *, to_run: bool
    ) -> Executable:
        def compiled(options: dict[str, Any]) -> Compiled:
            call, executable = self._request.compile(tracer, edit, options)
            if to_run:
                self._calls[id(executable)] = call
            return executable

        placement = self._request.around.placement
        own = self._prices[self._main].ledger(plan.microbatch_size)
        ledger = self._ledger.beside(own)
        executable = measured(compiled, plan, ledger, placement, to_run, self._options)
        return dataclasses.replace(
            executable, ledger=ledger.confirmed(executable), conduct=self._conduct
        )

    def _plain_peak(self) -> int:
        length = self._sites[self._main].traces.spec.length
        return self._measured(Tracer(), None, StepPlan.plain(length), to_run=False).peak

    def _marked(self, index: int) -> MarkedStep | None:
        """The plain step, with marks on one site's backward pass."""
        site = self._sites[index]
        if not site.work.trained:
            return None
        plain = StepPlan.plain(site.traces.spec.length, site.traces.rewrites)
        runner = site.runner(site.traces, plain, marked=True)
        return self._request.whole(
            Tracer([(s.work, runner if s is site else None) for s in self._sites])
        )

    def _decoded(self, data: Any) -> tuple[list[StepPlan] | None, MemoryConfig]:
        parts = data.get("gradients")
        if not isinstance(parts, list) or len(parts) != len(self._sites):
            raise ConfigError(
                "plan is not this function's under jaxckpt.jit. Leave plan= out to plan again."
            )
        try:
            found = [
                stored.decode(x, site.traces) for x, site in zip(parts, self._sites, strict=True)
            ]
        except ConfigError:
            if data.get("closure"):
                raise
            # 568b5b5 traced copies of a loss's arguments, which differs if two are one array.
            limits = stored.limits_of(parts[_checked_main(data, len(parts))])
            warn(
                "plan is from a release that traced the loss's arguments in another way, or for "
                "another model. Its budget applies, and the rest is planned again. Store the new "
                "plan to spare that."
            )
            return None, limits
        plans = [plan for _, _, plan, _ in found if plan]
        if len(plans) < len(found):
            return None, found[0][3]
        self._main = _checked_main(data, len(plans))
        self._prices = [Prices(traces) for traces, *_ in found]
        return plans, found[self._main][3]

    def _advice(self) -> list[str]:
        if self._notes or (node := self._unplanned) is None:
            return self._notes
        change = (
            f"The gradient through the {params.label(node)} at {node.source} is not planned, as a "
            "plain grad or value_and_grad takes it. Change that name to jaxckpt.grad or "
            "jaxckpt.value_and_grad. If an optimizer takes it, give it "
            "value_fn=jaxckpt.value_and_grad(loss).value."
        )
        return [change]

    def _remedies(self, leanest: Executable, notes: Sequence[str]) -> list[str]:
        remedies = [*self._advice(), *(note for note in notes if "is not split" in note)]
        if self._sites[0].work.trained and leanest.ledger.second_state >= leanest.ledger.parameters:
            size = format_size(leanest.ledger.second_state)
            remedies.append(
                f"donate_argnums= for the state that the step replaces: up to {size} less."
            )
        return remedies


def _checked_main(data: Any, count: int) -> int:
    if type(data.get("main")) is not int or not 0 <= data["main"] < count:
        raise ConfigError(stored.EDITED)
    return int(data["main"])
