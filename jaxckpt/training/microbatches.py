"""Runs the loss itself on smaller batches, as a caller asks for with `microbatch_size=`.

Unlike tiles of rows, that works on any loss, but it can change the result. So the planner never
chooses it, and the caller is warned if the loss is not a weighted mean over independent rows.
"""

import functools
from collections.abc import Callable

import jax

from jaxckpt.accumulation.modes import WeightedMean
from jaxckpt.accumulation.objective import Objective, Summary
from jaxckpt.accumulation.pinned import reason_for_change, warn_of_change
from jaxckpt.ir.evaluate import run
from jaxckpt.ir.program import Program
from jaxckpt.problem.gradient import Gradient
from jaxckpt.problem.replicas import Replicas
from jaxckpt.problem.splits import BatchSplit
from jaxckpt.training.spec import StepSpec


class PinnedMicrobatches(BatchSplit):
    """Splits a batch by tracing the loss for each size. `objective` is `WrittenStep.objective`."""

    def __init__(
        self,
        gradient: Gradient,
        spec: StepSpec,
        summary: Summary,
        objective: Callable[..., Objective],
    ) -> None:
        super().__init__(gradient)
        self._spec, self._summary, self._objective = spec, summary, objective
        self._warned = functools.cache(self._warn)
        if summary.statistics:
            name = summary.statistics[0]
            self.why_order_matters = f"the model updates statistics of the batch ({name})"
        elif not summary.weighted:
            self.why_order_matters = "the loss declares no weight"

    def why_result_changes(self, size: int) -> str:
        gradient, weighted = self.gradient, self._summary.weighted
        with gradient.placement.context():
            return reason_for_change(
                gradient.batch, size, WeightedMean(), weighted, gradient.traced
            )

    def note(self, size: int) -> str:
        return self._warned(size)

    def _warn(self, size: int) -> str:
        if reason := self.why_result_changes(size):
            remedy = (
                "For the whole batch's result, give a budget and leave the microbatch size open."
            )
            warn_of_change(size, reason, remedy)
        return reason and f"The result may not be the whole batch's, as {reason}."

    def _trace(self, rows: int) -> Program:
        replicas = self.replicas
        return self.gradient.traced(rows // replicas.count if replicas else rows, replicas)

    def _try_on(self, replicas: Replicas) -> str:
        if self.why_order_matters:
            return self.why_order_matters
        if not self._spec.axes.is_usual:
            return "batch_axis is given"
        program, like = self.gradient.traced(self.unit // replicas.count, replicas), self._spec.args
        objective = self._objective(lambda rows, args, sinks: run(program, args))
        trial = functools.partial(
            replicas.run, objective, like=like, microbatch_size=self.unit, summary=self._summary
        )
        with self.gradient.placement.context():
            jax.eval_shape(trial, like)
        return ""
