"""Compiles a plain function or a plan's step for its buffers alone, with no autotuner."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import jax
from flax.errors import TraceContextError
from jax.sharding import PartitionSpec

from jaxckpt.buffers.memory import StepMemory
from jaxckpt.buffers.reading import read_buffers
from jaxckpt.buffers.sources import keeping_sources, may_be_stale
from jaxckpt.devices.exhaustion import needed_bytes
from jaxckpt.devices.placement import Placement
from jaxckpt.errors import ConfigError
from jaxckpt.fallbacks import first_that_works
from jaxckpt.ir.versions import drops_arguments
from jaxckpt.jitting import tracing
from jaxckpt.jitting.arguments import hidden
from jaxckpt.jitting.jit import jit
from jaxckpt.jitting.request import Request, traced_by
from jaxckpt.models.marks import marking
from jaxckpt.planning.compile import compile_step
from jaxckpt.problem.executable import Executable
from jaxckpt.problem.plan import Plan
from jaxckpt.problem.xla_options import compiler_options
from jaxckpt.profiling.argument_names import with_argument_names
from jaxckpt.profiling.functions import BareCall
from jaxckpt.sizes import format_size


def measure_call(call: BareCall, target: str | None) -> tuple[StepMemory, Placement]:
    """Compiles a function with its modules marked, and returns its buffers and its devices."""

    @functools.wraps(call.fn, updated=())
    def marked(*args: Any, **kwargs: Any) -> Any:
        with marking((args, kwargs)):
            return call.fn(*args, **kwargs)

    # This plans nothing. It describes the arguments by their shapes, on the target's devices.
    described = jit(marked, memory=None, target=target, **call.options)
    arguments = (
        described._static.on_others(hidden, call.arguments) if call.hides else call.arguments
    )
    requests = described._requests_for(arguments, is_nnx=call.is_nnx, hides=call.hides)
    ways = [functools.partial(lambda x: _measured(x()), x) for x in requests]
    try:
        with _compiling():
            return first_that_works(ways)
    except TraceContextError as error:
        raise ConfigError(
            f"{tracing.name_of(call.fn)} changes an NNX object that is not among its arguments, as "
            "under nnx.cached_partial. Give profile the function itself, and then those objects."
        ) from error


def measure_plan(executable: Executable) -> StepMemory:
    """Reads a planned step's buffers. It is compiled again if it may have another run's lines."""
    if not may_be_stale():
        return _of_step(executable)
    with _compiling():
        again = compile_step(executable.plans, to_run=False)
        if again.peak > executable.peak and again.plan.step.placement.device.platform == "cpu":
            again = compile_step(executable.plans, to_run=False, respell=False)
        return _of_step(again)


def measure_unplanned(executable: Executable) -> StepMemory:
    """Reads the buffers of the same step with nothing done to it."""
    with _compiling():
        plain = [Plan.empty(x.step, x.gradient) for x in executable.plans]
        return _of_step(compile_step(plain, to_run=False))


@contextlib.contextmanager
def _compiling() -> Iterator[None]:
    with jax.core.eval_context(), keeping_sources(in_cache_key=True), warnings.catch_warnings():
        # The report shows which arguments are overwritten.
        warnings.filterwarnings("ignore", "Some donated buffers were not usable")
        yield


def _measured(request: Request) -> tuple[StepMemory, Placement]:
    placement, extra = request.context.placement, dict[str, Any]()
    platform, options = placement.device.platform, request.compiler_options
    if platform != "cpu":
        attached = placement.attached
        options = compiler_options(platform, attached=attached, autotune=False, overrides=options)
    if placement.target and not request.context.arrays and "out_shardings" not in request.options:
        extra["out_shardings"] = placement.sharding(PartitionSpec())  # Nothing else names it.
    with request.call_context():
        traced = traced_by(request.plain_jit(tracing.Census(), **extra), request.arguments)
        if drops_arguments(traced):  # An unused argument is on the device all the same.
            jitted = request.plain_jit(tracing.Census(), keep_unused=True, **extra)
            traced = traced_by(jitted, request.arguments)
        try:
            compiled = traced.lower().compile(options)
        except jax.errors.JaxRuntimeError as error:
            if (needed := needed_bytes(str(error), 0)) is None:
                raise
            raise _refused(needed) from error
    memory = _required(read_buffers(compiled), placement)
    return with_argument_names(memory, request, traced), placement


def _of_step(measured: Executable) -> StepMemory:
    if measured.compiled is None:
        raise _refused(measured.peak)
    step = measured.plan.step
    memory = _required(read_buffers(measured.compiled), step.placement)
    request = getattr(step, "request", None)
    return with_argument_names(memory, request, measured.traced) if request else memory


def _required(memory: StepMemory | None, placement: Placement) -> StepMemory:
    if memory is None:
        raise ConfigError(
            f"The compiler for {placement.device.device_kind} does not hand out its buffers. The "
            'same lines hold most of the memory on a GPU, so profile with target="h100".'
        )
    return memory


def _refused(needed: int) -> ConfigError:
    return ConfigError(
        f"The compiler refuses a step of {format_size(needed)} or more for this device, and so "
        'has no buffers. Profile it with target="h100", whose compiler takes any size.'
    )
