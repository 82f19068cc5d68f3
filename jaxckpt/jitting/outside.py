"""Brings work that lies outside a step's gradients within the planner's reach.

A loss that returns its logits, for the step to take an accuracy from, forces them to exist whole.
So the function is traced with one placeholder for each gradient, and what reads a large `aux`
moves into the loss, where it can run in the head's tiles. A large `aux` that nothing reads goes.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax

from jaxckpt.ir import opaque
from jaxckpt.ir.derivatives import zeros_of
from jaxckpt.ir.evaluate import run
from jaxckpt.ir.flow import downstream
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program, byte_size, trace
from jaxckpt.ir.splice import Edit, excerpt, leading_to, spliced
from jaxckpt.jitting import tracing
from jaxckpt.jitting.gradient_handler import GradientHandler
from jaxckpt.jitting.tracing import Handler, TracedLoss
from jaxckpt.recompute.rebuild import Recomputer
from jaxckpt.rewrites.tiling.graph import matmuls_in
from jaxckpt.rewrites.tiling.sites import SMALLEST
from jaxckpt.types import Value

_PREFIX = "jaxckpt.placeholder."


@dataclasses.dataclass
class PlaceholderHandler(GradientHandler):
    """Puts one operation in the place of each gradient, which gives results and gradients."""

    def differentiate(self, loss: TracedLoss, args: list[Value]) -> tuple[list[Value], list[Value]]:
        program, count = loss.program, len(loss.program.outputs)
        avals = [
            program.avals[v] for v in (*program.outputs, *(program.inputs[i] for i in loss.trained))
        ]
        with jax.named_scope(f"{_PREFIX}{len(self.losses)}"):
            found = opaque.call(lambda *_: list(map(zeros_of, avals)), args)
        self.losses.append(loss)
        return found[:count], found[count:]


class Outline(NamedTuple):
    """A step's `program` from a trace with a `PlaceholderHandler`, and that handler's `losses`."""

    program: Program
    losses: Sequence[TracedLoss]

    @property
    def placeholders(self) -> list[tuple[Node, TracedLoss]]:
        """Pairs each placeholder that lies in no loop or branch with its loss."""
        named = ((node, node.frames[-1].name) for node in self.program.nodes if node.frames)
        return [
            (node, self.losses[int(name.removeprefix(_PREFIX))])
            for node, name in named
            if node.is_a(Op.OUR_PASS) and name.startswith(_PREFIX)
        ]

    @property
    def can_shed_aux(self) -> bool:
        """Whether `expanded` is possible, and would keep some large `aux` from existing whole."""
        found = self.placeholders
        if len(found) != len(self.losses) or any(self._copies(node) for node, _ in found):
            return False
        if any(node.has_effects for loss in self.losses for node in loss.program.nodes):
            return False  # A placeholder has none, so they could change places with others.
        return any(self._moved(*pair) is not None for pair in found)

    @property
    def is_per_example(self) -> bool:
        """Whether its one gradient is mapped over so many examples that those are what is large."""
        if len(self.losses) != 1 or len(self.placeholders) != 1:
            return False
        ((node, loss),), avals = self.placeholders, self.losses[0].program.avals
        trained = [(node.inputs[i], loss.program.inputs[i]) for i in loss.trained]
        if any(self.program.shape(v) != loss.program.shape(own) for v, own in trained):
            return False  # An ensemble has weights for each copy, which are its results too.
        activations = sum(byte_size(avals[v]) for n in loss.program.nodes for v in n.outputs)
        gradients = sum(byte_size(avals[own]) for _, own in trained)
        return self._copies(node) * gradients > max(activations, gradients)

    def expanded(self, handler: Handler) -> Program:
        """Returns the program with `handler`'s gradients, and what reads `aux` in the losses."""
        return spliced(self.program, [self._edit(*pair, handler) for pair in self.placeholders])

    def _copies(self, node: Node) -> int:
        """Counts the examples over which `vmap` runs a gradient, or returns 0 if it is in none."""
        value = self.program.avals[node.outputs[0]]
        return value.size if value.shape else 0

    def _large(self, node: Node, loss: TracedLoss) -> list[int]:
        return [v for v in node.outputs[1 : len(loss.program.outputs)] if self._is_large(v)]

    def _is_large(self, v: int) -> bool:
        return byte_size(self.program.avals[v]) >= SMALLEST

    def _moved(self, node: Node, loss: TracedLoss) -> list[Node] | None:
        """Lists the nodes to move into a loss, or returns None if that would save little."""
        program, aux = self.program, self._large(node, loss)
        later = [n for n, _ in self.placeholders if n is not node]
        later = [n for n in later if program.nodes.index(n) > program.nodes.index(node)]
        # `precision=` would round a matmul that moved in.
        fixed = (n for n in program.nodes if n.has_effects or n in later or matmuls_in([n]))
        after = downstream(program.nodes, node.outputs)
        late = downstream(
            program.nodes,
            [
                *node.outputs[len(loss.program.outputs) :],
                *(v for n in fixed for v in n.outputs if v in after or n in later),
            ],
        )
        sizes = [byte_size(program.avals[v]) for v in aux]
        wide, readers = set(aux), []
        for other in program.nodes:
            if (
                not wide.isdisjoint(other.inputs)
                and late.isdisjoint(other.outputs)
                and not other.has_effects
            ):
                readers.append(other)
                wide.update(
                    v for v in other.outputs if 4 * byte_size(program.avals[v]) > min(sizes)
                )
        following = [n for n in program.nodes if n is not node and after.intersection(n.outputs)]
        moved = leading_to(following, [v for n in readers for v in n.outputs])
        leaving = self._leaving([*aux, *(v for n in moved for v in n.outputs)], moved)
        saves = 2 * sum(byte_size(program.avals[v]) for v in leaving) < sum(sizes)
        return moved if saves else None

    def _leaving(self, values: Sequence[int], moved: Sequence[Node]) -> list[int]:
        """Returns those of `values` that the step still reads once the nodes `moved` are gone."""
        staying = set(self.program.nodes).difference(moved)
        read = {*self.program.outputs, *(v for node in staying for v in node.inputs)}
        return [v for v in values if v in read]

    def _edit(self, node: Node, loss: TracedLoss, handler: Handler) -> Edit:
        count, moved = len(loss.program.outputs), self._moved(node, loss)
        results, grads = node.outputs[:count], node.outputs[count:]
        outputs, others = list(results), list[int]()
        if moved is not None:
            made = [*results[1:], *(v for n in moved for v in n.outputs)]
            outputs = [results[0], *self._leaving(made, moved)]
            part = excerpt(self.program, moved, outputs, first=results)
            others = list(part.operands[count:])
            both = functools.partial(_then, loss.program, part.program)
            avals = (self.program.avals[v] for v in (*node.inputs, *others))
            loss = loss._replace(program=trace(both, *avals))

        def differentiated(*args: Value) -> list[Value]:
            with tracing.handling(None):
                results, grads = handler.differentiate(loss, list(args))
            return [*results, *grads]

        return Edit([node], [*node.inputs, *others], [*outputs, *grads], differentiated)


def has_large_aux(loss: TracedLoss) -> bool:
    """Tells whether a loss returns an array that is worth tiling beside its value."""
    return any(byte_size(loss.program.avals[v]) >= SMALLEST for v in loss.program.outputs[1:])


def _then(loss: Program, after: Program, *args: Value) -> list[Value]:
    """Runs a loss, and then `after` on its results and the last `args`, with no gradient."""
    count = len(loss.inputs)
    results = Recomputer(loss)(args[:count], ())
    return [results[0], *run(after, [*jax.lax.stop_gradient(results), *args[count:]])[1:]]
