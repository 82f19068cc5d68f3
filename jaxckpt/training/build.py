"""The last stage: builds and compiles the step that a plan describes."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax

from jaxckpt.cost.ledger import Ledger
from jaxckpt.devices import agreement
from jaxckpt.devices.exhaustion import is_out_of_memory, needed_bytes
from jaxckpt.devices.placement import Placement
from jaxckpt.devices.shardings import axes_of
from jaxckpt.errors import ConfigError
from jaxckpt.ir import params, versions
from jaxckpt.ir.identity import digest
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Program, read
from jaxckpt.training.compiler import compiler_options
from jaxckpt.training.memory import constant_bytes, ledger_of
from jaxckpt.training.plan import StepPlan
from jaxckpt.training.rewriting import step_of
from jaxckpt.training.splitting import tile_traces
from jaxckpt.training.traces import Traces

# Compiles a step under the given XLA options.
Compiler = Callable[[dict[str, Any]], jax.stages.Compiled]
_UNTUNED = (
    "XLA's autotuner ran out of memory, so the step has default kernels, which may be slower. To "
    "give it room, plan from abstract arrays before you make the real ones."
)


class Conduct(NamedTuple):
    """What matters when a program is run for a trial.

    Attributes:
        has_effects: Whether it does more than give its results.
        needs_real_data: Whether made-up values could keep it from ending, or reach the user's code.
    """

    has_effects: bool = False
    needs_real_data: bool = False

    @classmethod
    def of(cls, program: Program) -> Self:
        return cls(
            any(node.prints or not node.repeatable for node in program.nodes),
            any(
                node.is_a(Op.WHILE, Op.CALLBACK) and not params.loops_over_tiles(node)
                for node in program.walk()
            ),
        )


@dataclasses.dataclass(frozen=True)
class Executable:
    """A compiled step.

    Attributes:
        compiled: None if the compiler ran out of memory. `peak` may then be only a lower bound.
        host_bytes: All that it keeps in the host's memory.
        given_host_bytes: The part of that which the user put there, as arguments and results.
        notes: What the report should say about how it was compiled.
    """

    plan: StepPlan
    compiled: jax.stages.Compiled | None
    peak: int
    ledger: Ledger
    host_bytes: int = 0
    conduct: Conduct = dataclasses.field(default_factory=Conduct)
    given_host_bytes: int = 0
    notes: tuple[str, ...] = ()

    @property
    def offloaded_bytes(self) -> int:
        """The host's memory that counts against `max_host_bytes`."""
        return self.host_bytes - self.given_host_bytes


def build(traces: Traces, plan: StepPlan, *, to_run: bool = True) -> Executable:
    """A step that is not `to_run` is only measured, which one process of several can do alone."""
    if plan.rewrites != traces.rewrites:
        traces = Traces(traces.spec, plan.rewrites)
    if plan.tiled and not traces.phases:
        traces = tile_traces(traces)
    traces, placement = traces.with_tilings(plan.tilings, plan.widens_late), traces.spec.placement
    lowered, program = _lower(traces, plan)
    if to_run and agreement.spans_processes(placement):
        spec = traces.spec
        shardings = [axes_of(x) for x in jax.tree.leaves((spec.state, spec.batch))]
        agreement.gather(
            placement, described_alike((plan, digest(program), shardings, spec.donate))
        )
    ledger = ledger_of(traces, plan.microbatch_size, plan.offload.state)
    ledger = dataclasses.replace(ledger, constants=constant_bytes(program, placement))
    executable = measured(lowered.compile, plan, ledger, placement, to_run, {})
    return dataclasses.replace(executable, conduct=Conduct.of(program))


def measured(
    compiler: Compiler,
    plan: StepPlan,
    ledger: Ledger,
    placement: Placement,
    to_run: bool,
    options: dict[str, Any],
) -> Executable:
    """Compiles a step under the user's `options`, and reads its memory."""
    try:
        executable = _compiled(compiler, plan, ledger, placement, to_run, options)
    except jax.errors.JaxRuntimeError as error:
        peak = needed_bytes(str(error), ledger.fixed)
        if peak is None:
            raise
        executable = Executable(plan, None, peak, ledger)
    if not to_run:
        return executable
    # Each host's compiler tunes for itself. The largest peak counts on all, and so does a refusal.
    peak = max(agreement.gather(placement, "peak", executable.peak))
    is_refused = any(agreement.gather(placement, "refusal", int(executable.compiled is None)))
    compiled = None if is_refused else executable.compiled
    return dataclasses.replace(executable, compiled=compiled, peak=peak)


def _compiled(
    compiler: Compiler,
    plan: StepPlan,
    ledger: Ledger,
    placement: Placement,
    to_run: bool,
    overrides: dict[str, Any],
) -> Executable:
    options_for = functools.partial(
        compiler_options,
        placement.device.platform,
        attached=placement.attached,
        overrides=overrides,
    )
    options, untuned = options_for(autotune=to_run), options_for(autotune=False)
    notes: tuple[str, ...] = ()
    try:
        compiled = compiler(options)
    except jax.errors.JaxRuntimeError as error:
        if options == untuned or not is_out_of_memory(error):
            raise
        # The autotuner allocates operands at full size, and its error names just one of them.
        # Without it the compiler gives the whole peak, which the search needs for its next guess.
        compiled, notes = compiler(untuned), (_UNTUNED,)
    memory: Any = compiled.memory_analysis()
    kept = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    kept += 0 if versions.constants_are_arguments() else ledger.constants
    host = memory.host_argument_size_in_bytes + memory.host_output_size_in_bytes
    host -= memory.host_alias_size_in_bytes
    accumulator = min(ledger.accumulator, memory.temp_size_in_bytes)
    return Executable(
        plan,
        compiled,
        peak=kept + memory.temp_size_in_bytes,
        ledger=dataclasses.replace(ledger, accumulator=accumulator),
        host_bytes=host + memory.host_temp_size_in_bytes,
        given_host_bytes=0 if plan.offload.state else host,
        notes=notes,
    )


def temporaries_after_tiles(traces: Traces) -> int | None:
    """What the part that runs whole needs on one device, or None if the compiler refuses it."""
    phases, placement = traces.phases, traces.spec.placement
    assert phases is not None
    if not all(node.repeatable for node in phases.after.nodes):
        return None  # An effect, such as a check of `checkify`, may need the step around it.
    avals = [phases.after.avals[v] for v in phases.after.inputs]
    args = [
        jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placement.sharding(x.sharding.spec))
        for x in avals
    ]
    with placement.context():
        lowered = jax.jit(phases.finish).lower(args, 1.0)
    options = compiler_options(
        placement.device.platform, attached=placement.attached, autotune=False
    )
    try:
        memory: Any = lowered.compile(options).memory_analysis()
    except jax.errors.JaxRuntimeError:
        return None
    return int(memory.temp_size_in_bytes)


def _lower(traces: Traces, plan: StepPlan) -> tuple[jax.stages.Lowered, Program]:
    spec = traces.spec
    state = spec.state_with(plan.offload.state)
    try:
        with spec.placement.context():
            jit = functools.partial(
                jax.jit,
                step_of(traces, plan),
                out_shardings=(jax.tree.map(lambda x: x.sharding, state), None),
                donate_argnums=(0,) if spec.donate else (),
            )
            traced = jit().trace(state, spec.batch)
            if versions.drops_arguments(traced):
                traced = jit(keep_unused=True).trace(state, spec.batch)
            return traced.lower(), read(traced.jaxpr)
    except ValueError as error:
        if "incompatible devices" not in str(error):
            raise
        raise ConfigError(
            "The loss names devices or holds arrays that the step is not compiled for. Give "
            "its constraints as bare PartitionSpecs, or on the mesh of the model and the batch."
        ) from error


def described_alike(decisions: object) -> str:
    """Returns text that is equal in processes which have made the same decisions."""
    return re.sub(r" at 0x\w+", "", repr(decisions))
