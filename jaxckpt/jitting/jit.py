"""`jit`: a step of the user's own, compiled to fit a budget for each shape that it meets."""

import contextlib
import dataclasses
import functools
import inspect
import json
import logging
import os
import types
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, cast

import jax
from jax.sharding import Mesh

from jaxckpt.config import MemoryConfig
from jaxckpt.devices.placement import checked_mesh
from jaxckpt.devices.shardings import axes_of, is_on_host
from jaxckpt.devices.targets import find_target
from jaxckpt.errors import BudgetError, ConfigError
from jaxckpt.jitting import arguments as parts
from jaxckpt.jitting import tracing
from jaxckpt.jitting.arguments import Arguments, ArgumentSet
from jaxckpt.jitting.calls import JitSettings, step_for
from jaxckpt.jitting.dispatch import TraceKey, TraceKeys, UnplannedCall, permitting
from jaxckpt.jitting.losses import Shape
from jaxckpt.jitting.request import Request
from jaxckpt.jitting.tracing import is_in_step
from jaxckpt.jitting.trial_runs import trial_runs
from jaxckpt.jitting.user_step import UserStep
from jaxckpt.planning import old_formats, stored
from jaxckpt.planning.budget import resolve_limits
from jaxckpt.planning.compile import compile_within
from jaxckpt.planning.planner import Planned, plan_step
from jaxckpt.planning.progress import reporting
from jaxckpt.planning.refusal import explained
from jaxckpt.planning.shapes import ShapeCache
from jaxckpt.planning.tuning import tuning_seconds
from jaxckpt.problem.executable import Executable
from jaxckpt.problem.layout import MeshLayout
from jaxckpt.problem.options import Options, pinned_strategy
from jaxckpt.recompute.strategies import CheckpointStrategy
from jaxckpt.report.train_plan import TrainPlan
from jaxckpt.rewrites.half.casting import half_type
from jaxckpt.types import PyTree, Value

# What these would set belongs to the user's own step.
_NOT_OURS = {
    "compress_state": "Wrap the optimizer in jaxckpt.compress_state",
    "use_memory_pool": "Choose what is overwritten with donate_argnums=",
}

logger = logging.getLogger("jaxckpt.planner")


def jit(
    fn: Callable[..., Any] | None = None,
    /,
    *,
    memory: MemoryConfig | int | float | str,
    target: str | None = None,
    mesh: Mesh | None = None,
    strategy: CheckpointStrategy | str | None = None,
    batch_axis: PyTree = 0,
    precision: str | None = None,
    plan: TrainPlan | str | os.PathLike[str] | None = None,
    tune: bool | float = False,
    **options: Any,
) -> Any:
    """Stands in for `jax.jit` and `nnx.jit`, and makes the whole function fit a memory budget.

    What gets planned is each `jaxckpt.grad` and `jaxckpt.value_and_grad` in it, or the function
    itself if it has none. The results are those of `jax.jit`, up to rounding, random draws too. It
    plans wherever `jax.jit` would compile, as on the first call with each new shape.

    Example:
        >>> import jax.numpy as jnp, jaxckpt
        >>> @jaxckpt.jit(memory="300KiB", donate_argnums=0)
        ... def train_step(w, x):
        ...     return w - 0.1 * jaxckpt.grad(lambda w: jnp.mean(jnp.tanh(x @ w) ** 2))(w)
        >>> w = train_step(jnp.ones((8, 512)), jnp.ones((256, 8)))
        >>> train_step.plan.peak_bytes <= 300 * 1024
        True

    Args:
        fn: The function. Without it, the result is a decorator.
        memory: A size, "auto" or a `MemoryConfig`. It covers the arguments and results too. With
            `max_host_bytes`, donated optimizer state may be moved to the host, and stay there.
        target: As for `make_train_step`. For hardware that is not attached, use `plan_for`.
        mesh: Devices over which the planner shards whatever the user has not, as it does on a
            `target` of several. Arguments are moved to the plan's `in_shardings`.
        strategy: What each gradient recomputes, in place of the planner's choice.
        batch_axis: The axis that holds the batch's rows. Like `jax.vmap`'s `in_axes`, it may be a
            tuple with an entry for each positional argument, and None for what has no rows.
        precision: "bfloat16" runs the matmuls of what is planned in that type.
        plan: An earlier plan, its JSON or a file, to apply to the first shapes without a search.
        tune: As for `make_train_step`, for each shape. Donated arguments are copied for it.
        **options: The arguments of `jax.jit`, such as `static_argnums` and `donate_argnums`.

    Returns:
        A function with `plan`, the `TrainPlan` of its latest call, and `plan_for(*args, **kwargs)`,
        which plans for arguments that may be abstract, and without `tune` runs nothing.

    Raises:
        BudgetError: On a call, if nothing fits. Its `minimum_bytes` is a budget that does work.
    """
    config = memory if isinstance(memory, MemoryConfig) else MemoryConfig(memory)
    for name, remedy in _NOT_OURS.items():
        if getattr(config, name) != getattr(MemoryConfig(), name):
            raise ConfigError(f"MemoryConfig's {name} does not apply to jaxckpt.jit. {remedy}.")
    precision = None if precision is None else half_type(precision).name
    if precision == "float16":
        raise ConfigError(
            'precision="float16" needs a loss scale that lasts from step to step, which '
            'jaxckpt.jit has no place for. Use "bfloat16", or make_train_step.'
        )
    known = [*list(inspect.signature(jax.jit).parameters)[1:], "graph", "graph_updates"]
    if unknown := sorted(options.keys() - known):
        raise ConfigError(
            f"jit has no argument {unknown[0]!r}. Of JAX's it takes {', '.join(known)}."
        )
    if mesh is not None and "in_shardings" in options:
        raise ConfigError(
            "in_shardings places every argument, which leaves mesh= nothing to shard. Leave one of "
            "them out. The planner keeps the shardings that the arrays themselves have."
        )
    settings = JitSettings(
        memory=config,
        target=target,
        mesh=checked_mesh(mesh, target),
        options=Options(strategy=pinned_strategy(config, strategy, plan=plan)),
        batch_axis=batch_axis,
        precision=precision,
        tune=tuning_seconds(tune, plan),
    )
    wrap = functools.partial(Jitted, settings=settings, given=stored.read(plan), options=options)
    return wrap if fn is None else wrap(fn)


class _PlannedCall(NamedTuple):
    """A planned step. `call` raises `UnplannedCall` for arguments that it was not planned for."""

    call: Callable[..., Any]
    plan: TrainPlan
    request: Request
    on_host: tuple[int, ...]
    compiled: jax.stages.Compiled | None


class Jitted:
    """A function under `jaxckpt.jit`, which plans itself for each new kind of argument."""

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
        self._step_for = functools.partial(
            step_for, fn, settings, self._options, self._compiler_options
        )
        self._entries = weakref.WeakKeyDictionary[TraceKey, dict[Hashable, _PlannedCall]]()
        self._plans: dict[Hashable, TrainPlan] = {}
        self._shapes = ShapeCache[_PlannedCall]()
        # The shapes and types of the state that some plan has moved to the host.
        self._offloaded: set[tuple[Shape, Any]] = set()
        # The shapes, types and places of the arrays that the planner has sharded, and its layout.
        self._sharded: set[Hashable] = set()
        self._layout: MeshLayout | None = None
        self._latest: _PlannedCall | None = None

    @property
    def plan(self) -> TrainPlan | None:
        """The plan of the latest call, or None before the first."""
        return self._latest.plan if self._latest else None

    @property
    def compiled(self) -> jax.stages.Compiled | None:
        """The executable of `plan`, to inspect."""
        return self._latest.compiled if self._latest else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_in_step.get():  # It is a part of another's plan.
            return self._fn(*args, **kwargs)
        entry = self._latest
        if self._shapes.varying:
            arguments = args, kwargs
            entry = self._shapes.guess(parts.by_key(arguments), self._static.among(arguments))
        if entry:
            try:
                result = entry.call(*args, **kwargs)
            except (
                UnplannedCall,
                TypeError,
            ):  # Both come before the step runs. A real TypeError recurs.
                pass
            else:
                self._latest = entry
                return result
        if jax.config.values["jax_disable_jit"]:
            # Results on an explicit mesh can be used only under it.
            with entry.request.call_context() if entry else contextlib.nullcontext():
                return self._fn(*args, **kwargs)
        _require_real(parts.arrays_in(self._static.blanked((args, kwargs))))
        if (name := self._settings.target) is not None and not (
            target := find_target(name)
        ).attached:
            raise ConfigError(
                f"The devices of {target.name} are not attached, so this cannot run. "
                "Use plan_for, and on that hardware give plan= the plan's to_json()."
            )
        entry = self._entry((args, kwargs))
        args, kwargs = entry.request.with_arrays_in_place((args, kwargs))
        if self._offloaded:
            args, kwargs = entry.request.with_state_in_place((args, kwargs), entry.on_host)
        with permitting():
            return entry.call(*args, **kwargs)

    def plan_for(self, *args: Any, **kwargs: Any) -> TrainPlan:
        """Plans and compiles for these arguments, which may be abstract, and leaves them alone."""
        return self._entry((args, kwargs)).plan

    def __get__(self, owner: object, _: object = None) -> Any:
        return self if owner is None else types.MethodType(self, owner)

    def _entry(self, arguments: Arguments) -> _PlannedCall:
        """Finds the step for these arguments by JAX's own rules, or else plans it."""
        fetched = self._as_on_device(arguments) if self._offloaded else arguments
        fetched = self._as_unsharded(fetched) if self._settings.mesh or self._sharded else fetched
        dynamic = self._static.blanked(fetched)
        hides = parts.holds_settings(dynamic)
        visible = self._static.on_others(parts.hidden, fetched) if hides else fetched
        is_nnx = tracing.holds_nnx(dynamic) or any(k.startswith("graph") for k in self._options)
        with jax.core.eval_context():
            entries = self._entries.setdefault(self._trace_keys.of(*visible, is_nnx=is_nnx), {})
            places = tuple(map(parts.place_of, parts.arrays_in(dynamic)))
            if places not in entries:
                try:
                    with explained(), reporting():
                        step = self._step_for(visible, is_nnx=is_nnx, hides=hides)
                except (TypeError, ValueError) as error:
                    # Another jitted step may have left state on the host that this one cannot read.
                    found = {(x.shape, x.dtype) for x in self._donated_on_host(fetched)}
                    if "memory_space" not in str(error) or found <= self._offloaded:
                        raise
                    self._offloaded |= found
                    return self._entry(arguments)
                entries[places] = self._planned(step, arguments)
        self._latest = entries[places]
        self._shapes.add(self._latest, parts.by_key(arguments), self._static.among(arguments))
        return self._latest

    def _planned(self, step: UserStep, arguments: Arguments) -> _PlannedCall:
        """Plans and compiles a step. Tuning, if asked for, runs on copies of `arguments`."""
        # A new trace of the same program, as after `jax.clear_caches`, needs no new search.
        report = self._plans.get((step.key, self._layout and self._layout.of_model))
        if not (report and (executable := _repeated(step, report))):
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
            executable, _, describe = self._with_state_kept(plan_with)
            report, self._given = describe(), None
        plan = executable.plan
        step = cast(UserStep, plan.step)
        self._plans[step.key, step.layout.of_model if step.request.wanted else None] = report
        state = [step.optimizer_state(plan.gradient)[i] for i in plan.on_host]
        self._offloaded.update((x.shape, x.dtype) for x in state)
        if step.request.wanted:
            self._note_layout(step)
        return _PlannedCall(
            executable.call, report, step.request, plan.on_host, executable.compiled
        )

    def _note_layout(self, step: UserStep) -> None:
        """Records what the planner has sharded, and forgets plans that want the state elsewhere."""
        self._sharded.update(map(_kind, step.request.wanted))
        self._sharded.difference_update(map(_kind, step.request.given))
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

    def _as_unsharded(self, arguments: Arguments) -> Arguments:
        """Puts abstract arrays with no sharding in place of those that the user has not sharded.

        A call then has the same key before and after the planner's shardings are applied.
        """
        mesh = self._settings.mesh

        def bare(x: Value) -> Value:
            sharding: Any = getattr(x, "sharding", None)
            is_named = isinstance(sharding, jax.sharding.NamedSharding) and any(sharding.spec)
            is_here = is_named and (mesh is None or sharding.mesh.shape == mesh.shape)
            if is_on_host(x) or (is_here and _kind(x) not in self._sharded):
                return x
            aval = jax.typeof(x)
            return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)

        return self._static.on_others(functools.partial(parts.mapped, bare), arguments)

    def _donated_on_host(self, arguments: Arguments) -> list[Value]:
        donate = ArgumentSet(self._options["donate_argnums"], self._options["donate_argnames"])
        return list(filter(is_on_host, parts.arrays_in([*donate.among(arguments).values()])))

    def _as_on_device(self, arguments: Arguments) -> Arguments:
        """Puts abstract arrays on the device in place of the state that a plan has offloaded.

        The user's function expects its state there, wherever an earlier call left it.
        """
        hosted = set(map(id, self._donated_on_host(arguments)))

        def fetched(x: Value) -> Value:
            if not (id(x) in hosted and (x.shape, x.dtype) in self._offloaded):
                return x
            sharding = x.sharding.with_memory_kind("device")
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

        return self._static.on_others(functools.partial(parts.mapped, fetched), arguments)


def _kind(x: Value) -> Hashable:
    return x.shape, x.dtype, axes_of(x)


def _repeated(step: UserStep, earlier: TrainPlan) -> Executable | None:
    """Compiles a step under the plan for an earlier trace of it, if that gives the same peak."""
    with contextlib.suppress(ConfigError):  # JSON cannot hold a policy of the user's own.
        if plans := stored.decode(json.loads(earlier.to_json()), step).plans:
            executable = compile_within(plans, earlier.peak_bytes)
            if executable.compiled and executable.peak == earlier.peak_bytes:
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
