"""Makes the wide inputs of a scan inside it, so that checkpoints on its steps can shrink them."""

import dataclasses
from collections.abc import Sequence
from typing import Self

from jaxckpt.fallbacks import tolerate
from jaxckpt.ir.axes.analysis import UnfitRule
from jaxckpt.ir.program import Program
from jaxckpt.problem.gradient import Gradient, per_gradient
from jaxckpt.problem.options import Options
from jaxckpt.problem.plan import Decision, Plan
from jaxckpt.rewrites.scan_inputs import with_inputs_inside


@dataclasses.dataclass(frozen=True)
class ScanInputs(Decision):
    """Moves the elementwise work that feeds a scan into its body, if `inside`."""

    key, label = "scan_inputs", "Scans"
    inside: bool = False

    @classmethod
    def offer(cls, plan: Plan, options: Options) -> Sequence[Self]:
        if not options.planner_recomputes:
            return [cls()]
        program = plan.program(plan.size)
        with plan.context():
            applies = _rewritten(plan.gradient, program) is not program
        return [cls(), cls(inside=True)] if applies else [cls()]

    def rewrite_loss(self, plan: Plan, rows: int, program: Program) -> Program:
        return _rewritten(plan.gradient, program)

    def describe(self, plan: Plan) -> str:
        return "their wide inputs are made inside, a step at a time"


@per_gradient
def _rewritten(gradient: Gradient, program: Program) -> Program:
    try:
        return with_inputs_inside(program)
    except Exception as error:
        tolerate(error, "A scan's inputs cannot be made inside it.", (UnfitRule,))
        return program
