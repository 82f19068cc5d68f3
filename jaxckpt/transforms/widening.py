"""Converts weights that are stored in 8 bits, or as integers, just where each is read.

Otherwise XLA may convert all layers' weights at the start of the step. The rewrite costs nothing,
so it is always taken where it applies.
"""

import dataclasses
from typing import Self

from jaxckpt.ir.program import Program
from jaxckpt.problem.gradient import Gradient, per_gradient
from jaxckpt.problem.options import Options
from jaxckpt.problem.plan import Decision, Plan
from jaxckpt.rewrites.widening import with_late_widening


@dataclasses.dataclass(frozen=True)
class LateWidening(Decision):
    """Widens each narrow weight beside its reader, if `late`."""

    key = "widening"
    late: bool = False

    @classmethod
    def default(cls, plan: Plan, options: Options) -> Self:
        program = plan.gradient.program
        with plan.gradient.placement.context():
            return cls(_widened(plan.gradient, program) is not program)

    def rewrite_loss(self, plan: Plan, rows: int, program: Program) -> Program:
        return _widened(plan.gradient, program)


@per_gradient
def _widened(gradient: Gradient, program: Program) -> Program:
    return with_late_widening(program, program.inputs[: gradient.weights])
