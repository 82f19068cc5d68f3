"""Compiles a step under given plans, and reads its peak memory from the compiler.

This is the only place where a step is lowered, so it is the judge of every budget.
"""

import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import Any

import jax

from jaxckpt.buffers.sources import keeping_sources
from jaxckpt.devices import agreement
from jaxckpt.devices.exhaustion import is_out_of_memory, needed_bytes
from jaxckpt.devices.shardings import axes_of
from jaxckpt.ir import params, versions
from jaxckpt.ir.cpu_forms import has_max_pool, with_cpu_forms
from jaxckpt.ir.identity import digest
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Program, read
from jaxckpt.problem.executable import Executable
from jaxckpt.problem.plan import Plan
from jaxckpt.problem.step import Staged, StepEdit, constant_bytes
from jaxckpt.problem.xla_options import compiler_options
from jaxckpt.rewrites.step.marks import MarkedStep

_UNTUNED = (
    "XLA's autotuner ran out of memory, so the step has default kernels, which may be slower. To "
    "give it room, plan from abstract arrays before you make the real ones."
)


def compile_within(plans: Sequence[Plan], budget: int) -> Executable:
    """Works as `compile_step` does, and gives up a CPU's faster forms if only that meets `budget`.

    Those transpose a convolution's operands, which can take more memory. A budget of 0 is none.
    A step that does not fit keeps them, so that the peak of a miss does not depend on the budget.
    """
    fast = compile_step(plans)
    # At worst, each temporary has a transposed copy.
    at_best = (plans[0].fixed_memory.total + fast.peak) // 2
    if not (0 < budget < fast.peak and budget >= at_best and any(map(_needs_cpu_forms, plans))):
        return fast
    slow = compile_step(plans, respell=False)
    return slow if slow.peak <= budget else fast


def compile_step(plans: Sequence[Plan], *, to_run: bool = True, respell: bool = True) -> Executable:
    """Compiles the step with one plan for each gradient. Only the first may edit the step.

    A step that is not `to_run` is only measured, which one process of several can do alone.
    `respell` allows the forms of `ir/cpu_forms`.
    """
    main, step, placement = plans[0], plans[0].step, plans[0].step.placement
    options_for = functools.partial(
        compiler_options,
        placement.device.platform,
        attached=placement.attached,
        overrides=step.compiler_options,
    )
    options, untuned = options_for(autotune=to_run), options_for(autotune=False)
    staged = _staged(plans, options, respell)
    program = read(staged.traced.jaxpr)
    if to_run and agreement.spans_processes(placement):
        shardings = [axes_of(x) for gradient in step.gradients for x in gradient.inputs]
        donated = [x.donated for x in jax.tree.leaves(staged.traced.args_info)]
        text = repr((digest(program), shardings, donated, [plan.schedules for plan in plans]))
        agreement.gather(placement, re.sub(r" at 0x\w+", "", text))  # Policies print addresses.
    lasting = {**main.fixed_memory.uses, "closed-over arrays": constant_bytes(program, placement)}
    executable = Executable(
        plans=plans,
        call=staged.call,
        traced=staged.traced,
        compiled=None,
        peak=0,
        lasting=lasting | {"accumulator": main.accumulator_bytes},
        has_effects=any(node.prints or not node.repeatable for node in program.nodes),
        needs_real_data=any(
            node.is_a(Op.WHILE, Op.CALLBACK) and not params.loops_over_tiles(node)
            for node in program.walk()
        ),
    )
    try:
        try:
            executable = _measured(executable, staged)
        except jax.errors.JaxRuntimeError as error:
            if options == untuned or not is_out_of_memory(error):
                raise
            # The autotuner allocates operands at full size, and its error names just one of them.
            # Without it the compiler gives the whole peak, which the search needs for its next try.
            executable = _measured(executable, _staged(plans, untuned, respell), _UNTUNED)
    except jax.errors.JaxRuntimeError as error:
        peak = needed_bytes(str(error), sum(lasting.values()) + main.fixed_memory.unlisted)
        if peak is None:
            raise
        executable = dataclasses.replace(executable, peak=peak)
    if not to_run:
        return executable
    # Each host's compiler tunes for itself. The largest peak counts on all, and so does a refusal.
    peak = max(agreement.gather(placement, "peak", executable.peak))
    is_refused = any(agreement.gather(placement, "refusal", int(executable.compiled is None)))
    compiled = None if is_refused else executable.compiled
    return dataclasses.replace(executable, compiled=compiled, peak=peak)


def peak_of(compiled: jax.stages.Compiled) -> int:
    """Returns the arguments, results and temporaries on one device, less what is aliased.

    XLA's own `peak_memory_in_bytes` leaves out the temporaries on a CPU.
    """
    memory: Any = compiled.memory_analysis()
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + results + memory.temp_size_in_bytes


def _staged(plans: Sequence[Plan], options: dict[str, Any], respell: bool) -> Staged:
    """Traces the step under `jax.jit` with the plans applied, and with XLA's `options`."""
    main = plans[0]
    runners = [plan.runner() for plan in sorted(plans, key=lambda plan: plan.gradient.index)]
    edit = main.rewrite_step if any(runner.marked for runner in runners) else None
    if respell and any(map(_needs_cpu_forms, plans)):
        edit = functools.partial(_then_cpu_forms, edit)
    stage = functools.partial(
        main.step.stage, runners, edit, main.on_host, compiler_options=options
    )
    staged = stage()
    # An argument that the step does not read is on the device all the same, so it must be counted.
    return stage(keep_unused=True) if versions.drops_arguments(staged.traced) else staged


def _needs_cpu_forms(plan: Plan) -> bool:
    """Tells whether a plan for a CPU may loop over a convolution, or recompute a max pool."""
    loss = plan.gradient.program
    if plan.step.placement.device.platform != "cpu":
        return False
    loops = plan.split is not None or plan.program(plan.size) is not loss
    if loops and any(node.is_a(Op.CONVOLUTION) for node in loss.walk()):
        return True
    return (loops or any(plan.schedules.values())) and has_max_pool(loss)


def _then_cpu_forms(edit: StepEdit | None, step: MarkedStep) -> Program:
    return with_cpu_forms(edit(step) if edit else step.program)


def _measured(executable: Executable, staged: Staged, *notes: str) -> Executable:
    """Compiles the step, and fills the compiler's figures into `executable`."""
    with keeping_sources():  # The report names the user's line for each buffer.
        compiled, lasting = staged.compile(), dict(executable.lasting)
    memory: Any = compiled.memory_analysis()
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    peak = peak_of(compiled)
    peak += 0 if versions.constants_are_arguments() else lasting["closed-over arrays"]
    host = memory.host_argument_size_in_bytes + memory.host_output_size_in_bytes
    host -= memory.host_alias_size_in_bytes
    lasting["accumulator"] = min(lasting["accumulator"], memory.temp_size_in_bytes)
    if "results" in lasting:
        lasting["results"] = results
    return dataclasses.replace(
        executable,
        call=staged.call,
        traced=staged.traced,
        compiled=compiled,
        peak=peak,
        lasting=lasting,
        host_bytes=host + memory.host_temp_size_in_bytes,
        given_host_bytes=0 if executable.plan.on_host else host,
        notes=notes,
    )
