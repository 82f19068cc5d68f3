"""Marks where a step's backward pass starts and ends, and finds those places in its trace."""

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
from jaxckpt.types import PyTree, Value

_SEED, _GRADIENT = "jaxckpt.seed", "jaxckpt.gradient."


class MarkedStep(NamedTuple):
    """A marked step. `aliases` maps a result's place to that of the argument it replaces."""

    program: Program
    aliases: Mapping[int, int]


def as_seed(cotangent: Value) -> Value:
    """Marks a cotangent with which the backward pass starts."""
    return checkpoint_name(cotangent, _SEED)


@jax.custom_vjp
def _seeding(loss: Value) -> Value:
    return loss


_seeding.defvjp(lambda loss: (loss, None), lambda _, seed: (as_seed(seed),))


def with_seed(objective: Callable[..., tuple[Value, Any]]) -> Callable[..., tuple[Value, Any]]:
    """`objective`, with a mark on the cotangent of its first result."""

    def marked(*args: PyTree) -> tuple[Value, Any]:
        loss, extras = objective(*args)
        return _seeding(loss), extras

    return marked


def as_gradients(grads: PyTree) -> Any:
    leaves, form = jax.tree.flatten(grads)
    return jax.tree.unflatten(
        form, [checkpoint_name(g, f"{_GRADIENT}{i}") for i, g in enumerate(leaves)]
    )


def seeds_in(program: Program) -> list[int]:
    return [node.outputs[0] for node in program.nodes if params.given_name(node) == _SEED]


def after_the_seed(program: Program) -> set[int]:
    """The values of the backward pass and of the update."""
    return downstream(program.nodes, seeds_in(program))


def leaf_marked_by(node: Node) -> int | None:
    name = params.given_name(node)
    return int(name.removeprefix(_GRADIENT)) if name.startswith(_GRADIENT) else None


def gradients_in(program: Program) -> dict[int, int]:
    """The values that are whole gradients, each with the place of its leaf."""
    found = ((node, leaf_marked_by(node)) for node in program.nodes)
    return {node.outputs[0]: leaf for node, leaf in found if leaf is not None}


def infer_aliases(program: Program) -> dict[int, int]:
    """For each result of the update, the first free, like argument that it is made from."""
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
    for i, v in enumerate(program.outputs):
        if alike := sources.get(v, 0) & free[form(v)]:
            aliases[i] = (alike & -alike).bit_length() - 1
            free[form(v)] ^= 1 << aliases[i]
    return aliases
