"""Runs the optimizer inside the backward pass, so that all gradients never exist at once.

A backward scan stacks the gradients of all layers before any is used, which takes as much memory as
the weights. Updating each layer as its gradient appears avoids that. If the update needs a number
from all gradients, as global clipping does, a first backward pass computes only that number.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

from jaxckpt.accumulation.rows import describe_node
from jaxckpt.cost.estimates import forward_pass
from jaxckpt.devices.shardings import axes_of, tree_bytes
from jaxckpt.ir.flow import downstream
from jaxckpt.ir.program import Program, byte_size
from jaxckpt.problem.gradient import Gradient, per_gradient
from jaxckpt.problem.options import NOTICEABLE, Estimate, Options, Outcome, Shortfall, stored_int
from jaxckpt.problem.plan import Decision, Plan
from jaxckpt.problem.step import Step
from jaxckpt.problem.uses import Use
from jaxckpt.recompute.analysis import Analysis
from jaxckpt.rewrites.step import passes
from jaxckpt.rewrites.step.layers import FusedScans, fuse_into_scans
from jaxckpt.rewrites.step.marks import MarkedStep

# A step with two backward passes takes at least this many times as long.
_TWICE = 1.5
# Gradients below this share of the temporaries are not worth the trace of the whole step.
_SLIGHT = 0.1
_DESCRIPTIONS = (
    "",
    "inside the backward pass, a layer at a time",
    "inside a second backward pass; the first sums up the gradients",
)


@dataclasses.dataclass(frozen=True)
class FusedUpdate(Decision):
    """Runs the update inside the last of so many backward `passes`, or with 0 after it."""

    key, label, edits_step = "update", "Update", True
    passes: int = 0

    @classmethod
    def offer(cls, plan: Plan, options: Options) -> Sequence[Self]:
        # Microbatches need an accumulator of the gradients' size anyway.
        if plan.split or not (options.edit_step and options.recompute and _holds_gradients(plan)):
            return [cls()]
        return [cls(), cls(2 if plan.step.update_needs_all_gradients(plan.gradient) else 1)]

    def guess_seconds(self, plan: Plan, seconds: float) -> float:
        return seconds * _TWICE if self.passes == 2 else seconds

    def settle(
        self, plan: Plan, options: Options, least_without: Callable[[], int | None]
    ) -> Self | None:
        if tree_bytes(plan.gradient.params) < _SLIGHT * (least_without() or 0):
            return None
        count = fusion_of(plan.gradient, plan.step).passes
        return type(self)(count) if count else None

    def adjust_analysis(self, plan: Plan, rows: int, analysis: Analysis) -> Analysis:
        sinks = [analysis.program.inputs[i] for i in fusion_of(plan.gradient, plan.step).params]
        return dataclasses.replace(analysis, gradients="consumed", with_sinks=sinks)

    def estimate(self, plan: Plan, inner: Estimate) -> Estimate:
        seconds = inner.seconds
        if self.passes == 2:
            seconds += seconds - forward_pass(plan.plain_chain().stages).seconds
        peak = inner.peak + fusion_of(plan.gradient, plan.step).layer_bytes
        return inner._replace(peak=peak, seconds=seconds)

    def recomputed_flops(self, plan: Plan, inner: float) -> float:
        if self.passes < 2:
            return inner
        # The second backward pass costs two forward ones, and recomputes all that the first did.
        return 2 * (inner + forward_pass(plan.plain_chain().stages).flops)

    def rewrite_step(self, plan: Plan, step: MarkedStep) -> Program:
        program = step.program
        if self.passes == 2 and not passes.unrepeatable(program):
            program = passes.with_two_backward_passes(program)
        return _fused(plan.gradient, program, step).program

    @classmethod
    def decode(cls, plan: Plan, data: Any) -> Self:
        return cls(stored_int(data["passes"], 0, 0 if plan.split else 2))

    def describe(self, plan: Plan) -> str:
        return _DESCRIPTIONS[self.passes]

    def notes(self, plan: Plan, outcome: Outcome) -> list[str]:
        reason = fusion_of(plan.gradient, plan.step).reason if self.passes else ""
        return [reason and f"Some gradients are held whole, as {reason}."]

    def obstacles(self, plan: Plan, shortfall: Shortfall) -> list[str]:
        gradients = shortfall.uses[Use.GRADIENTS]
        matters = gradients > NOTICEABLE * shortfall.peak and _holds_gradients(plan)
        reason = fusion_of(plan.gradient, plan.step).reason if matters else ""
        return [reason and f"The update cannot run inside the backward pass, as {reason}."]


class UpdateFusion(NamedTuple):
    """How far a step's update can move into its backward pass.

    Attributes:
        passes: The backward passes that it takes, or 0 if it gains nothing.
        params: The positions of the stacked parameters whose whole gradient then never exists.
        layer_bytes: What the new weights and state of one layer take of a device.
        reason: Why some gradients are whole all the same, if any are.
    """

    passes: int = 0
    params: frozenset[int] = frozenset()
    layer_bytes: int = 0
    reason: str = ""


@per_gradient
def fusion_of(gradient: Gradient, step: Step) -> UpdateFusion:
    """Tries the rewrite on the unplanned step's trace, and so on the optimizer's own operations."""
    if (marked := step.marked(gradient)) is None:
        return UpdateFusion()
    with gradient.placement.context():
        program = passes.with_loops_opened(marked.program)
        numbers, waits = passes.gradient_summaries(program), passes.where_gradients_meet(program)
        once = FusedScans(program, set(), [], 0) if waits else _fused(gradient, program, marked)
        count, fused = int(bool(once.leaves)), once
        if numbers and (waits or once.reasons):
            if node := passes.unrepeatable(program):
                return UpdateFusion(reason=f"{describe_node(node)} must run once")
            if not (waits := passes.where_gradients_meet(program, numbers)):
                second = _fused(gradient, passes.with_two_backward_passes(program), marked)
                if passes.where_gradients_meet(program) or second.leaves > once.leaves:
                    count, fused = 2, second
    if waits:
        return UpdateFusion(
            reason=f"{describe_node(waits)} needs the gradients of several weights at once"
        )
    share = tree_bytes(gradient.params) / sum(map(byte_size, gradient.params))
    reason = next(iter(fused.reasons), "")
    return UpdateFusion(count, frozenset(fused.leaves), int(share * fused.layer_bytes), reason)


def _holds_gradients(plan: Plan) -> bool:
    """Tells whether the unplanned step keeps many weights' gradients waiting for the update."""
    step, gradient, program = plan.step, plan.gradient, plan.gradient.program
    trained = downstream(program.nodes, program.inputs[: gradient.trained])
    scans = any(node.scan and trained.intersection(node.inputs) for node in program.nodes)
    return not step.returns_gradients and (scans or step.update_needs_all_gradients(gradient))


def _fused(gradient: Gradient, program: Program, step: MarkedStep) -> FusedScans:
    """Moves the update into the backward scans, for weights whose layer axis is not sharded."""
    params = gradient.params
    return fuse_into_scans(program, step.aliases, lambda i, dim: not axes_of(params[i])[dim])
