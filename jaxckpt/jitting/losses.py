"""Turns each loss that a user's step differentiates into the planner's kind of `Gradient`.

Such a loss is a bare program. Which of its inputs are the batch, and on an automatic mesh how they
are sharded, has to be guessed. A wrong guess costs memory or time, and never changes a result.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxckpt.devices.placement import Placement
from jaxckpt.devices.shardings import axes_of, spec_of
from jaxckpt.ir.axes import rules
from jaxckpt.ir.axes.states import Mapped
from jaxckpt.ir.meshes import run_without_types, typed_like, untyped
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Program, byte_size, is_ref, trace
from jaxckpt.ir.splice import leading_to
from jaxckpt.jitting.tracing import TracedLoss
from jaxckpt.problem.gradient import Gradient
from jaxckpt.problem.runner import Runner
from jaxckpt.recompute.rebuild import Recomputer
from jaxckpt.types import Aval, Value

Shape = tuple[int, ...]
T = TypeVar("T")
Evaluate = Callable[[Program, Sequence[Value]], Sequence[Value]]


@dataclasses.dataclass(frozen=True)
class StepContext:
    """What all gradients of one step share.

    Attributes:
        arrays: The step's abstract arguments, with their shardings.
        given_bytes: What the real arguments take of the device already.
        batch_axis: The axis that holds the batch's rows, or if the caller gave one for each
            argument, a list of each array's shape and its axis.
    """

    placement: Placement
    arrays: Sequence[jax.ShapeDtypeStruct]
    given_bytes: int
    precision: str | None
    lazy_reduction: bool
    batch_axis: int | Sequence[tuple[Shape, int | None]]

    def placed(self, aval: Aval, axis: int | None = None) -> jax.ShapeDtypeStruct:
        """Returns an abstract array for a traced value, whose rows lie along `axis` if it has any.

        On an automatic mesh a trace shows no sharding, so that of a like argument is taken.
        """
        spec, mesh = aval.sharding.spec, self.placement.mesh
        if mesh is not None and not mesh.explicit_axes and not any(spec):
            specs = [x.sharding.spec for x in self.arrays if x.shape == aval.shape]
            if axis is not None:
                rows = (x for x in self.arrays if x.shape[axis:][:1] == aval.shape[axis:][:1])
                specs += (spec_of([*[()] * axis, axes_of(x)[axis]]) for x in rows)
            spec = specs[0] if specs else PartitionSpec()
        return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=self.placement.sharding(spec))

    def possible_batch_axes(self, shape: Shape) -> list[int]:
        """Lists the axes that could hold the rows of a loss's input, by `batch_axis`."""
        if isinstance(axis := self.batch_axis, int):
            return [axis % len(shape)] if -len(shape) <= axis < len(shape) else []
        # An input with no argument's shape was computed in the step, as by slicing the tokens.
        alike = [(x, i) for x, i in axis if x == shape] or axis
        return [i for x, i in alike if i is not None and shape[i : i + 1] == (x[i],)]


class FlatLoss:
    """A traced loss with its inputs in the planner's order: trained, other, and the batch.

    A function that has no gradient gets a constant as its loss, so that it can run in tiles too.
    """

    def __init__(self, loss: TracedLoss, context: StepContext, index: int) -> None:
        self.loss, program = loss, loss.program
        axes = batch_axes_of(program, loss.trained, context)
        model = [*dict.fromkeys([*loss.trained, *range(len(program.inputs))])]
        model = [i for i in model if i not in axes]
        self._order, self._axes = [*model, *axes], axes
        self.gradient = Gradient(
            name=loss.name,
            trace=functools.partial(self._traced, lambda loss, args: Recomputer(loss)(args, ())),
            inputs=self._inputs(context),
            trained=len(loss.trained),
            weights=len(model),
            batch_axes=[axes.get(i) for i in self._order],
            placement=context.placement,
            precision=context.precision,
            lazy_reduction=context.lazy_reduction,
            index=index,
        )

    def on_automatic_mesh(self, context: StepContext) -> Gradient:
        """Returns the gradient in a context whose mesh has only automatic axes."""
        placement, gradient = context.placement, self.gradient
        tracer = functools.partial(self._traced, run_without_types)
        return dataclasses.replace(
            gradient,
            trace=tracer if placement.mesh != gradient.placement.mesh else gradient.trace,
            inputs=self._inputs(context),
            placement=placement,
        )

    def in_own_order(self, inputs: Sequence[T]) -> list[T]:
        """Puts an item for each of the gradient's inputs into the order of the traced loss's."""
        return [x for _, x in sorted(zip(self._order, inputs, strict=True), key=lambda x: x[0])]

    def run(self, runner: Runner, args: list[Value]) -> tuple[list[Value], list[Value]]:
        """Returns the traced loss's results and gradients, for its own arguments."""
        program, placement = self.loss.program, runner.gradient.placement
        inputs, skipped = [args[i] for i in self._order], 0 if self.loss.trained else 1
        if not (placement.user_mesh and placement.mesh):
            results, grads = runner(inputs)
            return results[skipped:], grads
        # The user's function goes on with the types that it expects. These casts would gather the
        # gradients, and are dropped with all other types when the whole step is rewritten.
        with jax.sharding.use_abstract_mesh(placement.mesh.abstract_mesh):
            results, grads = runner(list(map(untyped, inputs)))
        like = [program.avals[v] for v in program.outputs], map(jax.typeof, inputs)
        return list(map(typed_like, results[skipped:], like[0])), list(
            map(typed_like, grads, like[1])
        )

    def _inputs(self, context: StepContext) -> list[jax.ShapeDtypeStruct]:
        program = self.loss.program
        return [
            context.placed(program.avals[program.inputs[i]], self._axes.get(i)) for i in self._order
        ]

    def _traced(self, evaluate: Evaluate, inputs: Sequence[jax.ShapeDtypeStruct]) -> Program:
        return trace(functools.partial(self._reordered, evaluate), *inputs)

    def _reordered(self, evaluate: Evaluate, *inputs: Value) -> list[Value]:
        program, given = self.loss.program, dict(zip(self._order, inputs, strict=True))
        # A function that takes refs runs unplanned. This trace of it is only for estimates.
        args = [
            jax.new_ref(given[i]) if is_ref(program.avals[v]) else given[i]
            for i, v in enumerate(program.inputs)
        ]
        results = [jnp.asarray(x) for x in evaluate(program, args)]
        return results if self.loss.trained else [jnp.zeros(()), *results]


def batch_axes_of(program: Program, trained: Sequence[int], context: StepContext) -> dict[int, int]:
    """Maps the position of each input that looks like a part of the batch to its batch axis."""
    nodes = leading_to(program.nodes, program.outputs[:1] if trained else program.outputs)
    readers, weights = collections.defaultdict(list), {program.inputs[i] for i in trained}
    for node in nodes:
        for position, v in enumerate(node.inputs):
            readers[v].append((node, position))

    def keeps_rows(v: int, axis: int) -> Iterator[bool]:
        """Tells for each reader whether rows stay in front, as a frozen weight's axes do not."""
        for node, position in readers[v]:
            given = [Mapped(axis) if i == position else None for i in range(len(node.inputs))]
            if node.scan:
                yield axis > 0 or position < node.scan.consts + node.scan.carry
            elif node.bodies:
                yield True
            elif isinstance(
                sides := rules.forward(node, program, given, program.shape(v)[axis]), tuple
            ):
                kept = [s.dim for s in sides[1] if isinstance(s, Mapped) and s.dim <= axis]
                # Under `vmap`, a layer's `weight @ x` has the rows second.
                if node.is_a(Op.MATMUL) and not weights.isdisjoint(node.inputs):
                    kept = [s.dim for s in sides[1] if isinstance(s, Mapped)]
                is_view = kept and node.is_a(Op.VIEW, Op.CAST)
                yield from keeps_rows(node.outputs[0], kept[0]) if is_view else [bool(kept)]

    found = {
        i: (axis, program.shape(v)[axis])
        for i, v in enumerate(program.inputs)
        for axis in reversed(context.possible_batch_axes(program.shape(v)))
        if i not in trained and any(keeps_rows(v, axis))
    }
    found = {i: (axis, n) for i, (axis, n) in found.items() if n != 1}
    if context.placement.mesh is not None:
        # One row cannot be split, but it marks the inputs whose tokens can be sharded.
        found |= {
            i: (axis, 1)
            for i, v in enumerate(program.inputs)
            for axis in context.possible_batch_axes(program.shape(v))
            if i not in trained
            and v in readers
            and program.shape(v)[axis] == 1 < len(program.shape(v))
        }
    made = [program.avals[v] for node in nodes for v in node.outputs]
    depth = 1 + max((axis for axis, _ in found.values()), default=0)

    def bytes_with(length: int) -> int:
        return sum(byte_size(x) for x in made if length in getattr(x, "shape", ())[:depth])

    # Of several lengths, the batch's is the one that most of the activations have.
    length = max(sorted({n for _, n in found.values()}), key=bytes_with, default=None)
    return {i: axis for i, (axis, n) in found.items() if n == length}
