"""Computes one gradient inside a step's trace, in the way that its plan says."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Self

import jax

from jaxckpt.accumulation.sinks import Sink
from jaxckpt.devices.shardings import axes_of, constrain_like
from jaxckpt.ir.program import Program
from jaxckpt.ir.schedule import RematSchedule
from jaxckpt.problem.gradient import Gradient
from jaxckpt.problem.row_tiles import RowTiles
from jaxckpt.problem.splits import BatchSplit
from jaxckpt.recompute.rebuild import Recomputer
from jaxckpt.rewrites.step.marks import mark_cotangent, mark_gradients, with_marked_cotangent
from jaxckpt.types import Value


@dataclasses.dataclass(frozen=True)
class Runner:
    """A gradient with its final programs, ready to be called in a trace.

    Attributes:
        size: The rows in a microbatch, on all devices together.
        split: How the batch is split, or None if it runs whole.
        programs: The loss for each number of rows that occurs. The last microbatch may be shorter.
        schedules: What is recomputed in each of those programs.
        marked: Whether to mark where the backward pass starts and ends, for `rewrites/step`.
    """

    gradient: Gradient
    size: int
    split: BatchSplit | None
    programs: Mapping[int, Program]
    schedules: Mapping[int, RematSchedule]
    marked: bool = False

    @classmethod
    def plain(cls, gradient: Gradient, *, marked: bool = False) -> Self:
        """Returns a runner that takes the whole batch at once and recomputes nothing."""
        length = gradient.length
        return cls(gradient, length, None, {length: gradient.program}, {length: ()}, marked)

    def __call__(self, args: list[Value], scale: Value = 1.0) -> tuple[list[Value], list[Value]]:
        """Returns the loss's outputs, and its gradients. Only tiles apply the loss `scale`."""
        trained = self.gradient.trained

        def run_tile(rows: int, args: list[Value], sinks: Sequence[Sink]) -> list[Value]:
            # The constraint on the parameters also holds their gradients.
            params = constrain_like(args[:trained], list(self.gradient.params))
            return self.forward(rows, [*params, *args[trained:]], sinks)

        def loss(params: list[Value]) -> tuple[Value, list[Value]]:
            results = self.forward(self.size, [*params, *args[trained:]])
            return results[0], results

        if isinstance(self.split, RowTiles):
            loop = self.split.loop(self.size, run_tile, self.stacked)
            loop = dataclasses.replace(loop, mark=mark_cotangent) if self.marked else loop
            results, grads = loop(args, scale)
        else:
            differentiate = jax.grad(
                with_marked_cotangent(loss) if self.marked else loss, has_aux=True
            )
            grads, results = differentiate(args[:trained])
        return results, mark_gradients(grads) if self.marked else grads

    def forward(self, rows: int, args: Sequence[Value], sinks: Sequence[Sink] = ()) -> list[Value]:
        """Runs the program for `rows` with its checkpoints, and returns its outputs and the sinks.

        There is a sink for each of the `stacked` parameters, or none at all.
        """
        program, is_cpu = self.programs[rows], self.gradient.placement.device.platform == "cpu"
        attached = {program.inputs[i]: sink for i, sink in zip(self.stacked, sinks, strict=False)}
        return Recomputer(program, eager=is_cpu)(args, self.schedules[rows], sinks=attached)

    @property
    def stacked(self) -> list[int]:
        """The parameters whose gradients a scan adds to the accumulator a layer at a time."""
        return stacked_params(self.gradient, self.programs.values())


def stacked_params(gradient: Gradient, programs: Iterable[Program]) -> list[int]:
    """Lists the parameters that the programs only scan over, along an axis that is not sharded."""
    programs = list(programs)
    pairs = enumerate(zip(gradient.params, gradient.reduction.accumulator, strict=True))
    return [
        i
        for i, (weight, total) in pairs
        if all(program.inputs[i] in program.only_scanned for program in programs)
        and axes_of(total) == axes_of(weight)
        and not axes_of(weight)[0]
    ]
