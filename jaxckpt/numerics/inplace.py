"""Alters an optimizer's new state where it is computed, so that the step can work in place.

Altering it afterwards leaves two versions: the one that is stored, and the one that the updates
read. XLA then keeps a copy of the whole old state, to compute the second after storing the first.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from jaxckpt.ir.evaluate import Values, evaluate
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program, is_float, trace
from jaxckpt.types import Value


class Leaf(NamedTuple):
    """A leaf of the new state.

    Attributes:
        decay: The factor by which its old value decayed, if that is known.
        is_read: Whether the updates are computed from it. Inside a branch they are not.
    """

    position: int
    value: Any
    decay: Any = None
    is_read: bool = False


# To what is stored, and what the rest of the optimizer's work reads in the value's place.
Store = Callable[[Leaf], tuple[Any, Any]]


def update_and_store(
    update: Callable[[Any], tuple[Any, Any]], old: Sequence[Any], structure: Any, store: Store
) -> tuple[Any, Any]:
    """The updates and state from `update(state)`, with each new leaf put through `store`.

    Args:
        update: Runs the optimizer.
        old: The leaves of its state.
        structure: The tree structure of its state.
    """
    forms = []

    def flat(*leaves: Any) -> Sequence[Any]:
        updates, state = update(structure.unflatten(leaves))
        results, form = jax.tree.flatten(updates)
        forms.append(form)
        return [*structure.flatten_up_to(state), *results]

    program = trace(flat, *old)
    values = Values(program, zip(program.inputs, old, strict=True))
    outputs, stored = program.outputs[: len(old)], {}
    # A moment that is stored in a narrower type is complete before its last cast.
    casts = {n.outputs[0]: n.inputs[0] for n in program.nodes if _narrows(n, program)}
    index_of = {casts.get(v, v): i for i, v in enumerate(outputs)}
    factors, read = _factors(program), {v for node in program.nodes for v in node.inputs}

    def seen(v: int, result: Value) -> Value:
        if (i := index_of.get(v)) is not None:
            owner, factor = factors.get(program.inputs[i], (None, -1))
            decay = values[factor] if owner is program else owner and owner.literals.get(factor)
            stored[i], result = store(Leaf(i, result, decay, v in read))
        return result

    evaluate(program, values, apply=lambda node, args: [*map(seen, node.outputs, node.apply(args))])
    state = [
        stored[i] if i in stored else store(Leaf(i, values[v]))[0] for i, v in enumerate(outputs)
    ]
    state = [
        jax.lax.convert_element_type(x, program.avals[v].dtype)
        if v in casts and isinstance(x, jax.Array)
        else x
        for x, v in zip(state, outputs, strict=True)
    ]
    updates = [jax.numpy.asarray(values[v]) for v in program.outputs[len(old) :]]
    return jax.tree.unflatten(forms[0], updates), structure.unflatten(state)


def _narrows(node: Node, program: Program) -> bool:
    if not node.is_a(Op.CAST):
        return False
    wide, narrow = (program.avals[v] for v in (*node.inputs, *node.outputs))
    return is_float(wide) and is_float(narrow) and wide.dtype.itemsize > narrow.dtype.itemsize


def _factors(program: Program) -> dict[int, tuple[Program, int]]:
    """The scalar by which each array is first multiplied, and the program that holds it."""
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
