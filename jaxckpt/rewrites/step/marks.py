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


def infer_aliases(program: Program) -> dict[int, int]:
    """Maps each output to an unclaimed input of its shape and dtype that it depends on.

    Both go by position. A new weight also depends on its moments, so the outputs with the fewest
    such inputs choose first, and take an input that the gradients do not read if they can.
    """
    weights, (_, alike) = _read_by_gradients(program), _sources(program)
    aliases, taken = {}, 0
    for i in sorted(range(len(alike)), key=lambda i: (alike[i].bit_count(), program.outputs[i])):
        if free := alike[i] & ~taken:
            free = free & ~weights or free
            aliases[i] = (free & -free).bit_length() - 1  # The lowest bit that is set.
            taken |= 1 << aliases[i]
    return aliases


def optimizer_state_in(step: MarkedStep) -> set[int]:
    """Returns the positions of the inputs that are clearly the optimizer's state.

    Such an input is replaced by one output, and goes into a new weight but into no gradient. One
    that also goes into a like output which replaces nothing is left out, as either may be its own.
    """
    weights, (sources, alike) = _read_by_gradients(step.program), _sources(step.program)
    used = unclear = 0
    for i, j in ((i, step.aliases.get(i)) for i in range(len(sources))):
        if j is None:
            unclear |= alike[i]
        elif weights >> j & 1:
            used |= sources[i]
    return {j for j in step.aliases.values() if (used & ~weights & ~unclear) >> j & 1}


# Below, a set of inputs is the bits of an integer, as a deep model has thousands in each.


def _read_by_gradients(program: Program) -> int:
    """Returns the inputs that the marked gradients depend on."""
    read = {v for node in leading_to(program.nodes, gradients_in(program)) for v in node.inputs}
    return sum(1 << i for i, v in enumerate(program.inputs) if v in read)


def _sources(program: Program) -> tuple[list[int], list[int]]:
    """Returns the inputs that each output depends on, and of those the ones of its shape and dtype.

    A dependence through a gradient or a scalar does not count, since that would link every new
    weight to all of the old ones.
    """
    marks = gradients_in(program)

    def form(v: int) -> object:
        return program.shape(v), getattr(program.avals[v], "dtype", None)

    sources = {v: 1 << i for i, v in enumerate(program.inputs)}
    by_form: dict[object, int] = collections.defaultdict(int)
    for v, bit in sources.items():
        by_form[form(v)] |= bit
    for node in program.nodes:
        found = functools.reduce(operator.or_, (sources.get(v, 0) for v in node.inputs), 0)
        sources |= {v: found for v in node.outputs if v not in marks and program.shape(v)}
    every = [sources.get(v, 0) for v in program.outputs]
    return every, [bits & by_form[form(v)] for bits, v in zip(every, program.outputs, strict=True)]
