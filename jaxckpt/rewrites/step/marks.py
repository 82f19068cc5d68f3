"""Marks where a step's backward pass starts and ends, and finds those places in its trace.

A traced step is one flat list of operations, in which nothing tells the two passes and the update
apart. A `checkpoint_name` is an identity that shows in the trace. One on the loss's cotangent marks
the start of the backward pass, and one on each gradient marks its end.
"""

import collections
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
from jax.ad_checkpoint import checkpoint_name

from jaxckpt.ir import params
from jaxckpt.ir.flow import downstream
from jaxckpt.ir.program import Node, Program
from jaxckpt.ir.splice import leading_to
from jaxckpt.types import PyTree, Value

_COTANGENT, _GRADIENT = "jaxckpt.seed", "jaxckpt.gradient."


class MarkedStep(NamedTuple):
    """The trace of a whole step, with the marks of this module in it.

    Attributes:
        aliases: Maps the position of a result to that of the argument whose memory it takes.
    """

    program: Program
    aliases: Mapping[int, int]


def mark_cotangent(cotangent: Value) -> Value:
    """Marks a cotangent with which the backward pass starts."""
    return checkpoint_name(cotangent, _COTANGENT)


@jax.custom_vjp
def _mark_cotangent(loss: Value) -> Value:
    return loss


_mark_cotangent.defvjp(lambda loss: (loss, None), lambda _, cotangent: (mark_cotangent(cotangent),))


def with_marked_cotangent(
    objective: Callable[..., tuple[Value, Any]],
) -> Callable[..., tuple[Value, Any]]:
    """Wraps `objective` so that the cotangent of its first result, the loss, is marked."""

    def marked(*args: PyTree) -> tuple[Value, Any]:
        loss, extras = objective(*args)
        return _mark_cotangent(loss), extras

    return marked


def mark_gradients(grads: PyTree) -> Any:
    """Marks each leaf of `grads` as the whole gradient of the weight at the same position."""
    leaves, treedef = jax.tree.flatten(grads)
    marked = [checkpoint_name(g, f"{_GRADIENT}{i}") for i, g in enumerate(leaves)]
    return jax.tree.unflatten(treedef, marked)


def first_cotangents(program: Program) -> list[int]:
    """Returns the marked cotangents, with which the backward pass starts."""
    return [node.outputs[0] for node in program.nodes if params.given_name(node) == _COTANGENT]


def backward_values(program: Program) -> set[int]:
    """Returns the values of the backward pass and the update: all that follow from a cotangent."""
    return downstream(program.nodes, first_cotangents(program))


def leaf_marked_by(node: Node) -> int | None:
    """Returns the position of the weight whose gradient `node` marks, or None for other nodes."""
    name = params.given_name(node)
    return int(name.removeprefix(_GRADIENT)) if name.startswith(_GRADIENT) else None


def gradients_in(program: Program) -> dict[int, int]:
    """Maps each value that is marked as a whole gradient to the position of its weight."""
    found = ((node, leaf_marked_by(node)) for node in program.nodes)
    return {node.outputs[0]: leaf for node, leaf in found if leaf is not None}


def read_by_gradients(program: Program) -> set[int]:
    """Returns the positions of the step's arguments that its marked gradients depend on."""
    read = {v for node in leading_to(program.nodes, gradients_in(program)) for v in node.inputs}
    return {i for i, v in enumerate(program.inputs) if v in read}


def infer_aliases(program: Program) -> dict[int, int]:
    """Maps each output to an unclaimed input of its shape and dtype that it depends on.

    Both go by position. A dependence through a gradient or a scalar does not count, since that
    would link every new weight to all of the old ones. A new weight also depends on its moments, so
    the outputs with the fewest such inputs choose first, and take optimizer state before weights.
    """
    marks = gradients_in(program)

    def form(v: int) -> object:
        return program.shape(v), getattr(program.avals[v], "dtype", None)

    # Sets of arguments are held as the bits of an integer, as a deep model has thousands in each.
    sources = {v: 1 << i for i, v in enumerate(program.inputs)}
    free: dict[object, int] = collections.defaultdict(int)
    for v, bit in sources.items():
        free[form(v)] |= bit
    for node in program.nodes:
        found = functools.reduce(operator.or_, (sources.get(v, 0) for v in node.inputs), 0)
        sources |= {v: found for v in node.outputs if v not in marks and program.shape(v)}
    aliases: dict[int, int] = {}
    weights = sum(1 << i for i in read_by_gradients(program))
    counts = [(sources.get(v, 0) & free[form(v)]).bit_count() for v in program.outputs]
    for i, v in sorted(enumerate(program.outputs), key=lambda x: (counts[x[0]], x[1])):
        if alike := sources.get(v, 0) & free[form(v)]:
            alike = alike & ~weights or alike
            aliases[i] = (alike & -alike).bit_length() - 1  # The lowest bit that is set.
            free[form(v)] ^= 1 << aliases[i]
    return aliases
