"""Applies the rewrites of a whole step: its update inside the backward pass, and offloading."""

from typing import Any, NamedTuple

import jax

from jaxckpt.devices.shardings import axes_of, tree_bytes
from jaxckpt.ir import params
from jaxckpt.ir.evaluate import run
from jaxckpt.ir.program import Program, byte_size, read
from jaxckpt.rewrites.step import host, passes
from jaxckpt.rewrites.step.layers import Moved, fuse_into_scans
from jaxckpt.rewrites.step.marks import MarkedStep
from jaxckpt.training.function import Step, step_function
from jaxckpt.training.plan import StepPlan
from jaxckpt.training.spec import StepSpec
from jaxckpt.training.traces import Traces


class Inside(NamedTuple):
    """How the update can run inside the backward pass.

    Attributes:
        passes: The backward passes that it takes, or 0 if it gains nothing.
        leaves: The stacked weights whose whole gradient then never exists.
        layer_bytes: What the new weights and state of one layer take of a device.
        obstacle: Why some gradients are whole all the same.
    """

    passes: int = 0
    leaves: frozenset[int] = frozenset()
    layer_bytes: int = 0
    obstacle: str = ""


def step_of(traces: Traces, plan: StepPlan) -> Step:
    """Call it in the placement's context."""
    if not (plan.update_passes or any(plan.offload)):
        return step_function(traces, plan)
    whole, form = _traced(traces, plan)
    program = rewritten(whole, traces, plan)

    def train_step(*args: Any) -> Any:
        return form.unflatten(run(program, jax.tree.leaves(args)))

    return train_step


def rewritten(whole: MarkedStep, traces: Traces, plan: StepPlan) -> Program:
    program = passes.with_loops_opened(whole.program)
    if limit := plan.offload.activations * traces.reduction.shards:
        program = host.with_residuals_on_host(program, limit)
    if plan.update_passes == 2 and not passes.unrepeatable(program):
        program = passes.twice(program)
    if plan.update_passes:
        program = _into_loops(traces.spec, program, whole).program
    return host.with_state_in_turn(program, whole.aliases) if plan.offload.state else program


def survey(traces: Traces) -> Inside:
    """Tries the rewrites on the plain step's trace, and so on the optimizer's own operations."""
    spec = traces.spec
    with spec.placement.context():
        plain = StepPlan.plain(spec.length, traces.rewrites)
        whole = spec.whole() if spec.whole else _traced(traces, plain)[0]
        if whole is None:
            return Inside()
        program = passes.with_loops_opened(whole.program)
        numbers, waits = passes.summaries(program), passes.meeting(program)
        once = Moved(program, set(), [], 0) if waits else _into_loops(spec, program, whole)
        count, moved = int(bool(once.leaves)), once
        if numbers and (waits or once.obstacles):
            if node := passes.unrepeatable(program):
                return Inside(obstacle=f"the {params.label(node)} at {node.source} must run once")
            if not (waits := passes.meeting(program, numbers)):
                second = _into_loops(spec, passes.twice(program), whole)
                if passes.meeting(program) or second.leaves > once.leaves:
                    count, moved = 2, second
    if waits:
        where = f"the {params.label(waits)} at {waits.source}"
        return Inside(obstacle=f"{where} needs the gradients of several weights at once")
    share = tree_bytes(spec.params) / sum(map(byte_size, jax.tree.leaves(spec.params)))
    obstacle = next(iter(moved.obstacles), "")
    return Inside(count, frozenset(moved.leaves), int(share * moved.layer_bytes), obstacle)


def _traced(traces: Traces, plan: StepPlan) -> tuple[MarkedStep, Any]:
    """The marked step, and the structure of its results."""
    spec, step = traces.spec, step_function(traces, plan, marked=True)
    state = spec.state_with(plan.offload.state)
    jaxpr, results = jax.make_jaxpr(step, return_shape=True)(state, spec.batch)
    aliases = {i: i for i in range(len(jax.tree.leaves(state)))}
    return MarkedStep(read(jaxpr), aliases), jax.tree.structure(results)


def _into_loops(spec: StepSpec, program: Program, whole: MarkedStep) -> Moved:
    weights = jax.tree.leaves(spec.params)
    return fuse_into_scans(
        program, whole.aliases, lambda leaf, dim: not axes_of(weights[leaf])[dim]
    )
