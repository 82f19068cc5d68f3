"""`profile`: compiles any step, and reports the compiler's buffers."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxckpt import checks
from jaxckpt.config import MemoryConfig
from jaxckpt.devices.placement import Placement
from jaxckpt.devices.targets import find_target
from jaxckpt.errors import BudgetError, ConfigError
from jaxckpt.jitting.arguments import Arguments
from jaxckpt.jitting.jitted import Jitted
from jaxckpt.jitting.tracing import name_of
from jaxckpt.planning.budget import resolve_limits
from jaxckpt.planning.planner import plan_step
from jaxckpt.planning.shapes import shapes_of
from jaxckpt.problem.options import Options
from jaxckpt.profiling.functions import (
    BareCall,
    bare_call,
    plan_of,
    replanned,
    unbound,
    unplanned_call,
)
from jaxckpt.profiling.measuring import measure_call, measure_plan, measure_unplanned
from jaxckpt.profiling.report import Profile
from jaxckpt.report.train_plan import TrainPlan
from jaxckpt.training.train_step import TrainStep


def profile(
    fn: Callable[..., Any] | TrainPlan,
    /,
    *args: Any,
    target: str | None = None,
    minimum: bool = False,
    **kwargs: Any,
) -> Profile:
    """Shows which arrays and which lines hold the memory when a function is at its peak.

    The figures are the compiler's own buffers. The function is compiled and not run, so it need
    not fit its device, and that device need not be attached.

    Examples:
        >>> import jax, jax.numpy as jnp, jaxckpt
        >>> def nearest(x):
        ...     return jnp.sort(x @ x.T)[:, -2]
        >>> report = jaxckpt.profile(nearest, jax.ShapeDtypeStruct((100_000, 8), jnp.float32))
        >>> report.at_peak[0].shape, report.at_peak[0].source.function
        ((100000, 100000), 'nearest')

    Args:
        fn: A plain function or a model, whose arguments other than arrays are static. A function
            under `jax.jit`, `nnx.jit` or `eqx.filter_jit` keeps its donation, static arguments and
            shardings. One under `jaxckpt.jit` is planned, and shown before and after. So are a
            `TrainStep` and a `TrainPlan`, which need no arguments.
        *args: Its arguments, with real arrays or `jax.ShapeDtypeStruct`s.
        target: The hardware to compile for, such as "h100" or "h100-8". By default it is where the
            arguments are.
        minimum: Whether to find the least budget that the step can meet. That takes a search.
        **kwargs: Its keyword arguments. Bind a `target` or `minimum` with `functools.partial`.
    """
    checks.flag("minimum", minimum)
    if isinstance(fn, TrainStep | TrainPlan):
        plan = _checked_plan(fn, (args, kwargs), target)
        report = _of_plan(plan, "the training step")
        way = 'memory=jaxckpt.MemoryConfig("min")'  # `make_train_step` takes no bare string.
        return _with_minimum(report, functools.partial(_leanest, plan), way) if minimum else report
    if not callable(fn):
        raise ConfigError(
            f"profile takes a function and then its arguments, as in profile(step, state, batch), "
            f"but was given a {type(fn).__name__} first."
        )
    fn, arguments = unbound(fn, (args, kwargs))
    if isinstance(fn, Jitted):
        report, way = _of_jitted(fn, arguments, target), 'memory="min"'
    else:
        report = _of_call(bare_call(fn, arguments, target), target)
        way = 'jaxckpt.jit(..., memory="min", capture_grads=True)'
    leanest = functools.partial(plan_of, fn, arguments, target, max_memory_bytes="min")
    return _with_minimum(report, leanest, way) if minimum else report


def _of_call(call: BareCall, target: str | None) -> Profile:
    memory, placement = measure_call(call, target)
    return Profile(name_of(call.fn), *_described(placement), memory=memory)


def _of_plan(plan: TrainPlan, name: str) -> Profile:
    executable = plan._executable
    after, is_plain = measure_plan(executable), all(x.is_plain for x in executable.plans)
    return Profile(
        name,
        *_described(executable.plan.step.placement),
        memory=after,
        before=after if is_plain else measure_unplanned(executable),
        budget_bytes=plan.max_memory_bytes,
    )


def _of_jitted(fn: Jitted, arguments: Arguments, target: str | None) -> Profile:
    """Profiles a function under `jaxckpt.jit`, or its unplanned form if nothing fits its budget."""
    # Tuning runs the step, so a tuned plan is shown only if it exists already.
    planner = fn if not target and fn._known(arguments) else replanned(fn, target)
    try:
        report = _of_plan(planner.plan_for(*arguments[0], **arguments[1]), name_of(fn))
    except BudgetError as error:
        report = _of_call(unplanned_call(fn, arguments, target), planner._settings.target)
        note = "No plan meets the budget, so this is the step without one."
        return dataclasses.replace(report, notes=(note,), minimum_bytes=error.minimum_bytes)
    if planner is not fn and fn._settings.tune:
        return dataclasses.replace(report, notes=("A profile runs nothing, so nothing is tuned.",))
    return report


def _with_minimum(report: Profile, find: Callable[[], TrainPlan], way: str) -> Profile:
    """Adds the leanest plan to a report. `way` tells the user how to get that plan."""
    try:
        plan = find()
    except BudgetError as error:  # Even the leanest plan is more than the device has.
        return dataclasses.replace(report, minimum_bytes=error.minimum_bytes)
    return dataclasses.replace(
        report,
        minimum_bytes=plan.peak_bytes,
        leanest=measure_plan(plan._executable),
        notes=(*report.notes, *plan._executable.plan.step.notes),
        _way=way,
    )


def _leanest(plan: TrainPlan) -> TrainPlan:
    """Plans the same step for the least memory, with as much of the host's as it uses now."""
    step: Any = plan._executable.plan.step
    config = MemoryConfig("min", max_host_bytes=plan._executable.offloaded_bytes)
    with jax.core.eval_context():
        return plan_step(step, resolve_limits(step, config), Options(), _never_run).report()


def _never_run(step: object) -> Any:
    raise AssertionError("Only tuning runs a step.")


def _checked_plan(
    given: TrainStep | TrainPlan, arguments: Arguments, target: str | None
) -> TrainPlan:
    """Returns the plan, or raises if the caller asks for other shapes or devices than it has."""
    plan = given.plan if isinstance(given, TrainStep) else given
    executable, kind = plan._executable, type(given).__name__
    placement = executable.plan.step.placement
    if target is not None:
        devices = find_target(target).devices
        if (devices[0].device_kind, len(devices)) != (plan.device, placement.size(placement.axes)):
            raise ConfigError(
                f"This {kind} is compiled for {plan.device}. To profile it on other hardware, make "
                f"the step with target={target!r}."
            )
    if any(arguments) and shapes_of(arguments) != shapes_of(executable.traced.args_info):
        raise ConfigError(
            f"This {kind} is compiled for arguments of other shapes. Leave the arguments out to "
            "profile it as it is, or make the step for these."
        )
    return plan


def _described(placement: Placement) -> tuple[str, int, int]:
    """Returns the kind of device, their number, and the memory of one if that is known."""
    statistics = placement.device.memory_stats() if placement.attached else None
    size = (
        (statistics or {}).get("bytes_limit", 0) if placement.attached else placement.memory_limit()
    )
    return placement.device.device_kind, placement.size(placement.axes), size
