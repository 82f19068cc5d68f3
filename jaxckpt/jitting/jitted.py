"""`Jitted`, which finds or plans the compiled step for each call of a user's function."""

import contextlib
import dataclasses
import functools
import json
import logging
import types
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, cast

import jax

from jaxckpt.devices.targets import find_target
from jaxckpt.errors import BudgetError, ConfigError
from jaxckpt.fallbacks import first_that_works
from jaxckpt.jitting import arguments as parts
from jaxckpt.jitting import capture, tracing
from jaxckpt.jitting.arguments import Arguments, ArgumentSet
from jaxckpt.jitting.calls import JitSettings, requests_for, step_for
from jaxckpt.jitting.dispatch import TraceKey, TraceKeys, UnplannedCall, permitting
from jaxckpt.jitting.request import Request
from jaxckpt.jitting.stages import PlannedLowered, PlannedTraced, Stages
from jaxckpt.jitting.tracing import is_in_step
from jaxckpt.jitting.trial_runs import trial_runs
from jaxckpt.jitting.user_step import UserStep
from jaxckpt.jitting.warm_start import WarmStart
from jaxckpt.jitting.whereabouts import Whereabouts
from jaxckpt.planning import cache, old_formats, stored
from jaxckpt.planning.budget import resolve_limits
from jaxckpt.planning.compile import compile_within
from jaxckpt.planning.planner import Planned, plan_step
from jaxckpt.planning.progress import reporting
from jaxckpt.planning.refusal import explained
from jaxckpt.planning.shapes import ShapeCache
from jaxckpt.problem.executable import Executable
from jaxckpt.problem.layout import MeshLayout
from jaxckpt.problem.options import Options
from jaxckpt.report.train_plan import TrainPlan
from jaxckpt.types import Value

logger = logging.getLogger("jaxckpt.planner")


class _PlannedCall(NamedTuple):
    """A planned step. `call` raises `UnplannedCall` for arguments that it was not planned for."""

    call: Callable[..., Any]
    report: Callable[[], TrainPlan]
    request: Request
    on_host: tuple[int, ...]
    traced: jax.stages.Traced
    compiled: jax.stages.Compiled


class _CallKey(NamedTuple):
    """Equal for calls that share a trace, and whose arrays lie in the same places."""

    trace: TraceKey
    places: Hashable


class _Earlier(NamedTuple):
    """What is kept of a plan, to apply it to another trace of the same program."""

    report: Callable[[], TrainPlan]
    encode: Callable[[], str]
    peak: int


class Jitted:
    """A function under `jaxckpt.jit`, which plans itself for each new kind of argument."""

    _latest: _PlannedCall | None

    def __init__(
        self,
        fn: Callable[..., Any],
        settings: JitSettings,
        given: dict[str, Any] | None,
        options: dict[str, Any],
    ) -> None:
        if not callable(fn):
            raise ConfigError(f"jit takes a function, not {fn!r}.")
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._settings, self._given, self._options = fn, settings, given, dict(options)
        self._compiler_options = self._options.pop("compiler_options", None) or {}
        for kind in ("static", "donate"):
            keys = f"{kind}_argnums", f"{kind}_argnames"
            self._options.update(
                zip(keys, ArgumentSet.of(fn, *map(options.get, keys)), strict=True)
            )
        self._static = ArgumentSet(
            self._options["static_argnums"], self._options["static_argnames"]
        )
        self._trace_keys = TraceKeys(fn, self._options)
        self._requests_for = functools.partial(
            requests_for, fn, settings, self._options, self._compiler_options
        )
        self.clear_cache()
        donated = ArgumentSet(self._options["donate_argnums"], self._options["donate_argnames"])
        self._moved = Whereabouts(self._static, donated, settings.mesh)
        self._layout: MeshLayout | None = None

    @property
    def plan(self) -> TrainPlan | None:
        """The plan of the latest call, or None before the first."""
        if self._latest is None:
            return None
        try:
            return self._latest.report()
        except Exception as error:  # Only a step from the cache makes its report this late.
            raise ConfigError(
                f"{self._latest.request.name} came from the cache, so its plan is described by a "
                "new trace, and that failed. If the function or JAX's settings have changed since "
                "the call, as when a layer is unfrozen, read the plan before the change."
            ) from error

    @property
    def compiled(self) -> jax.stages.Compiled | None:
        """The executable of `plan`, to inspect."""
        return self._latest.compiled if self._latest else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_in_step.get():  # It is a part of another's plan.
            if not self._settings.capture_grads:
                return self._fn(*args, **kwargs)
            with capture.handling(tracing.current(), captures=True):
                return self._fn(*args, **kwargs)
        entry = self._latest
        if self._shapes.varying:
            arguments = args, kwargs
            entry = self._shapes.guess(parts.by_key(arguments), self._static.among(arguments))
        if entry:
            try:
                result = entry.call(*args, **kwargs)
            except (UnplannedCall, TypeError):
                # Both come before the step runs. A real TypeError recurs.
                pass
            else:
                self._latest = entry
                return result
        if jax.config.values["jax_disable_jit"]:
            # Results on an explicit mesh can be used only under it.
            with entry.request.call_context() if entry else contextlib.nullcontext():
                return self._fn(*args, **kwargs)
        return self._run(None, (args, kwargs))

    def plan_for(self, *args: Any, **kwargs: Any) -> TrainPlan:
        """Plans and compiles for these arguments, which may be abstract, and leaves them alone."""
        return self._entry((args, kwargs)).report()

    def trace(self, *args: Any, **kwargs: Any) -> PlannedTraced:
        """Plans for these arguments, which may be abstract, and returns the planned trace."""
        entry, statics = self._entry((args, kwargs)), self._static.among((args, kwargs))
        places = sorted(key for key in statics if isinstance(key, int))

        def lower() -> jax.stages.Lowered:
            with permitting(), entry.request.call_context():
                return entry.traced.lower()

        def call(*args: Any, **kwargs: Any) -> Any:
            given = list(args)
            for place in places:
                given.insert(place, None)
            names = dict.fromkeys(key for key in statics if isinstance(key, str))
            arguments = parts.replaced((tuple(given), kwargs | names), statics)
            with contextlib.suppress(UnplannedCall, TypeError):
                return entry.call(*arguments[0], **arguments[1])
            if self._known(arguments) is not entry:
                raise TypeError(
                    f"{entry.request.name} was compiled for arguments of other shapes, types or "
                    "shardings. Lower it again, or call the function itself."
                )
            return self._run(entry, arguments)

        return PlannedTraced(entry.traced, Stages(entry.traced, lower, entry.compiled, call))

    def lower(self, *args: Any, **kwargs: Any) -> PlannedLowered:
        """Plans for these arguments, which may be abstract, and returns the planned step's HLO."""
        return self.trace(*args, **kwargs).lower()

    def eval_shape(self, *args: Any, **kwargs: Any) -> Any:
        """Returns the shapes and types of the results, without planning."""

        def evaluated(describe: Callable[[], Request]) -> Any:
            request = describe()
            with request.call_context():
                jitted = request.plain_jit(tracing.Census())
                result = jitted.eval_shape(*request.arguments[0], **request.arguments[1])
            return parts.shown(result) if request.hides else result

        with jax.core.eval_context():
            _, requests = self._requests((args, kwargs))
            return first_that_works([functools.partial(evaluated, x) for x in requests])

    def clear_cache(self) -> None:
        """Forgets every plan and compiled step. Those in the cache on disk stay."""
        self._entries = weakref.WeakKeyDictionary[TraceKey, dict[Hashable, _PlannedCall]]()
        self._plans: dict[Hashable, _Earlier] = {}
        self._shapes = ShapeCache[_PlannedCall]()
        self._latest = None

    def _cache_size(self) -> int:
        """Counts the compiled steps. Tunix and others read this private method of `jax.jit`."""
        return sum(map(len, self._entries.values()))

    def __get__(self, owner: object, _: object = None) -> Any:
        return self if owner is None else types.MethodType(self, owner)

    def _run(self, entry: _PlannedCall | None, arguments: Arguments) -> Any:
        """Moves the arguments to where their step wants them, and calls it. It plans if need be."""
        _require_real(parts.arrays_in(self._static.blanked(arguments)))
        if (name := self._settings.target) is not None and not (
            target := find_target(name)
        ).attached:
            raise ConfigError(
                f"The devices of {target.name} are not attached, so this cannot run. "
                "Use plan_for, and on that hardware give plan= the plan's to_json()."
            )
        entry = entry or self._entry(arguments)
        args, kwargs = entry.request.with_arrays_in_place(arguments)
        if self._moved.offloaded:
            args, kwargs = entry.request.with_state_in_place((args, kwargs), entry.on_host)
        with permitting():
            return entry.call(*args, **kwargs)

    def _requests(self, arguments: Arguments) -> tuple[_CallKey, list[Callable[[], Request]]]:
        """Returns the key under which a call's step is kept, and the ways to trace that step."""
        fetched = self._moved.as_first_given(arguments)
        dynamic = self._static.blanked(fetched)
        hides = parts.holds_settings(dynamic)
        visible = self._static.on_others(parts.hidden, fetched) if hides else fetched
        is_nnx = tracing.holds_nnx(dynamic) or any(k.startswith("graph") for k in self._options)
        places = tuple(map(parts.place_of, parts.arrays_in(dynamic)))
        key = _CallKey(self._trace_keys.of(*visible, is_nnx=is_nnx), places)
        return key, self._requests_for(visible, is_nnx=is_nnx, hides=hides)

    def _known(self, arguments: Arguments) -> _PlannedCall | None:
        """Finds the step for these arguments by JAX's own rules, if it has been planned."""
        with jax.core.eval_context():
            key, _ = self._requests(arguments)
        return self._entries.get(key.trace, {}).get(key.places)

    def _entry(self, arguments: Arguments) -> _PlannedCall:
        """Finds the step for these arguments by JAX's own rules, or else plans it."""
        with jax.core.eval_context():
            key, requests = self._requests(arguments)
            entries = self._entries.setdefault(key.trace, {})
            if key.places not in entries:
                warm = self._warm_start(requests)
                if not (entry := warm and self._loaded(warm)):
                    if (step := self._traced(requests, arguments)) is None:
                        return self._entry(arguments)
                    entry = self._planned(step, arguments, warm)
                entries[key.places] = entry
        self._latest = entries[key.places]
        self._shapes.add(self._latest, parts.by_key(arguments), self._static.among(arguments))
        return self._latest

    def _traced(
        self, requests: list[Callable[[], Request]], arguments: Arguments
    ) -> UserStep | None:
        """Traces a call, or returns None after finding more of its state on the host."""
        try:
            with explained(), reporting():
                return step_for(requests)
        except (TypeError, ValueError) as error:
            # Another jitted step may have left state on the host that this one cannot read.
            hosted = self._moved.donated_on_host(arguments)
            if not ("memory_space" in str(error) and self._moved.note_offloaded(hosted)):
                raise
            return None

    def _warm_start(self, requests: list[Callable[[], Request]]) -> WarmStart | None:
        if self._given or self._moved.offloaded or self._settings.mesh or not cache.folder():
            return None
        return WarmStart.of(requests[0](), self._settings)

    def _loaded(self, warm: WarmStart) -> _PlannedCall | None:
        """Returns the step from the cache of programs. Its report is made only if it is read."""
        if (loaded := warm.load()) is None:
            return None

        @functools.cache
        def report() -> TrainPlan:
            with jax.core.eval_context(), explained():
                step = step_for([lambda: warm.request])
                given = stored.decode(json.loads(loaded.plan), step)
                runs = functools.partial(trial_runs, arguments=warm.request.arguments)
                plan = plan_step(step, warm.limits, self._settings.options, runs, given).report()
            return dataclasses.replace(plan, notes=(*plan.notes, cache.NOTE))

        return _PlannedCall(loaded.call, report, warm.request, (), loaded.traced, loaded.compiled)

    def _planned(
        self, step: UserStep, arguments: Arguments, warm: WarmStart | None
    ) -> _PlannedCall:
        """Plans and compiles a step. Tuning, if asked for, runs on copies of `arguments`."""
        # A new trace of the same program, as after `jax.clear_caches`, needs no new search.
        earlier = self._plans.get((step.key, self._layout and self._layout.of_model))
        if not (earlier and (executable := _repeated(step, earlier))):
            if self._latest:
                logger.info("%s is planned again, for other arguments", step.request.name)
            settings = self._settings
            with explained():
                given = old_formats.load(self._given, step) if self._given else None
                limits = resolve_limits(
                    step, settings.memory, given and given.limits, settings.tune
                )
            runs = functools.partial(trial_runs, arguments=arguments)
            plan_with = functools.partial(plan_step, step, limits, trial_runs=runs, given=given)
            planned, self._given = self._with_state_kept(plan_with), None
            executable = planned.executable
            earlier = _Earlier(planned.report, planned.encode, executable.peak)
            if not planned.is_cached:  # The report traces the function, which may change later.
                planned.report()
            if warm:
                warm.save(planned)
        plan = executable.plan
        step = cast(UserStep, plan.step)
        self._plans[step.key, step.layout.of_model if step.request.wanted else None] = earlier
        state = [step.optimizer_state(plan.gradient)[i] for i in plan.on_host]
        self._moved.note_offloaded(state)
        if step.request.wanted:
            self._note_layout(step)
        assert executable.compiled is not None
        stages = executable.traced, executable.compiled
        return _PlannedCall(executable.call, earlier.report, step.request, plan.on_host, *stages)

    def _note_layout(self, step: UserStep) -> None:
        """Records what the planner has sharded, and forgets plans that want the state elsewhere."""
        self._moved.note_sharded(step.request)
        if self._layout and self._layout.of_model != step.layout.of_model:
            self._shapes = ShapeCache()
            for entries in self._entries.values():
                entries.clear()
        self._layout = step.layout

    def _with_state_kept(self, plan_with: Callable[[Options], Planned]) -> Planned:
        """Plans with the state where the latest plan has it, unless nothing fits that way."""
        options = self._settings.options
        if self._layout:
            with contextlib.suppress(BudgetError):
                return plan_with(dataclasses.replace(options, model_layout=self._layout.of_model))
        return plan_with(options)


def _repeated(step: UserStep, earlier: _Earlier) -> Executable | None:
    """Compiles a step under the plan for an earlier trace of it, if that gives the same peak."""
    with contextlib.suppress(ConfigError):  # JSON cannot hold a policy of the user's own.
        if plans := stored.decode(json.loads(earlier.encode()), step).plans:
            executable = compile_within(plans, earlier.peak)
            if executable.compiled and executable.peak == earlier.peak:
                return executable
    return None


def _require_real(arrays: list[Value]) -> None:
    """Raises if a call's arrays are traced, abstract or already donated."""
    if any(isinstance(x, jax.core.Tracer) for x in arrays):
        raise UnplannedCall
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in arrays):
        raise ConfigError("A call needs real arrays. To plan from shapes alone, use plan_for.")
    if any(isinstance(x, jax.Array) and x.is_deleted() for x in arrays):
        raise ConfigError(
            "An argument was donated to an earlier call, and is used up. Go on from what that "
            "call returned."
        )
