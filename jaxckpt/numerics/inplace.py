"""Alters an optimizer's new state where it is computed, so that the step can work in place.

Altering it afterwards leaves two versions: the one that is stored, and the one that the updates
read. XLA then keeps a copy of the whole old state, to compute the second after storing the first.
"""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jaxckpt.ir.evaluate import Values, run_node
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program, is_float, read


class UpdatedLeaf(NamedTuple):
    """A leaf of an optimizer's new state, with what the trace of the update shows about it.

    Attributes:
        position: Its index among the leaves of the state.
        value: Its new value.
        old: Its value before the update.
        decay: The factor by which its old value decayed, or None if that is not known.
        readers: The kinds of operation that read its old value, or a multiple of that.
        is_read: Whether the updates are computed from it. Inside a branch they are not.
    """

    position: int
    value: Any
    old: Any
    decay: Any
    readers: set[Op]
    is_read: bool


# Returns, for each leaf of a group, what is stored and what the update reads in its place.
Store = Callable[[list[UpdatedLeaf]], Sequence[tuple[Any, Any]]]


def update_and_store(
    update: Callable[[Any], tuple[Any, Any]],
    old: Sequence[Any],
    structure: Any,
    groups: Mapping[int, Sequence[int]],
    store: Store,
) -> tuple[Any, Any]:
    """Returns the updates and state from `update(state)`, with some leaves put through `store`.

    Args:
        update: Runs the optimizer.
        old: The leaves of its state.
        structure: The tree structure of its state.
        groups: Maps the position of each leaf to alter to those of all that are stored with it,
            its own included. `store` gets them as soon as the last one is computed.
    """

    def state_first(*leaves: Any) -> tuple[Any, Any]:
        updates, state = update(structure.unflatten(leaves))
        return structure.flatten_up_to(state), updates

    jaxpr, (_, like_updates) = jax.make_jaxpr(state_first, return_shape=True)(*old)
    program = read(jaxpr)
    values = Values(program, zip(program.inputs, old, strict=True))
    outputs = program.outputs[: len(old)]
    # A moment that is stored in a narrower type is complete before its last cast.
    casts = {n.outputs[0]: n.inputs[0] for n in program.nodes if _narrows(n, program)}
    complete = {i: casts.get(outputs[i], outputs[i]) for i in groups}
    position_of = {v: i for i, v in complete.items()}
    factors, readers = _factors(program), _readers(program)
    used = {v for node in program.nodes for v in node.inputs}
    stored: dict[int, Any] = {}

    def leaf(i: int) -> UpdatedLeaf:
        before, after = program.inputs[i], complete[i]
        owner, factor = factors.get(before, (None, -1))
        # Of a factor inside a branch, only a literal can be known out here.
        decay = values[factor] if owner is program else owner and owner.literals.get(factor)
        return UpdatedLeaf(i, values[after], old[i], decay, readers[before], is_read=after in used)

    def store_group(group: Sequence[int]) -> None:
        for i, (kept, seen) in zip(group, store([leaf(i) for i in group]), strict=True):
            stored[i], values[complete[i]] = kept, seen

    for node in program.nodes:
        run_node(node, values)
        for i in (position_of[v] for v in node.outputs if v in position_of):
            if i not in stored and all(complete[j] in values for j in groups[i]):
                store_group(groups[i])
    # No operation computes a leaf that is a constant, or that passes through unchanged.
    for i, group in groups.items():
        if i not in stored:
            store_group(group)
    state = [stored[i] if i in stored else values[v] for i, v in enumerate(outputs)]
    updates = [jax.numpy.asarray(values[v]) for v in program.outputs[len(old) :]]
    return jax.tree.unflatten(jax.tree.structure(like_updates), updates), structure.unflatten(state)


def _narrows(node: Node, program: Program) -> bool:
    if not node.is_a(Op.CAST):
        return False
    wide, narrow = (program.avals[v] for v in (*node.inputs, *node.outputs))
    return is_float(wide) and is_float(narrow) and wide.dtype.itemsize > narrow.dtype.itemsize


def _factors(program: Program) -> dict[int, tuple[Program, int]]:
    """Maps each array to the scalar that first multiplies it, and the program which holds that."""
    found: dict[int, tuple[Program, int]] = {}
    for node in reversed(program.nodes):
        if node.is_a(Op.MUL):
            pairs = (node.inputs, node.inputs[::-1])
            found |= {v: (program, by) for v, by in pairs if not program.avals[by].shape}
        elif node.is_a(Op.CAST) and node.outputs[0] in found:
            found[node.inputs[0]] = found[node.outputs[0]]
        for body in node.bodies if node.is_a(Op.COND) else ():
            inner = _factors(body)
            found |= {v: inner[w] for v, w in node.entering(body) if w in inner}
    return found


def _readers(program: Program) -> collections.defaultdict[int, set[Op]]:
    """Finds the kinds of operation that read each array, through casts, factors and branches."""
    found = collections.defaultdict[int, set[Op]](set)
    for node in reversed(program.nodes):
        kinds = found[node.outputs[0]] if node.is_a(Op.MUL, Op.CAST) else node.families
        for v in node.inputs:
            found[v] |= kinds
        for body in node.bodies if node.is_a(Op.COND) else ():
            inner = _readers(body)
            for v, w in node.entering(body):
                found[v] |= inner[w]
    return found
