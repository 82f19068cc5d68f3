"""Alters an optimizer's new state where it is computed, so that the step can work in place.

Altering it afterwards leaves two versions: the one that is stored, and the one that the updates
read. XLA then keeps a copy of the whole old state, to compute the second after storing the first.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxckpt.jaxprs import trace

Store = Callable[[int, Any], tuple[Any, Any]]


def update_and_store(
    update: Callable[[], tuple[Any, Any]], structure: Any, store: Store
) -> tuple[Any, Any]:
    """The updates and state from `update()`, with each of the state's leaves put through `store`.

    Args:
        update: Runs the optimizer.
        structure: The tree structure of its state.
        store: From a leaf's index and new value to what is stored, and what the rest of the
            optimizer's work reads in the value's place.
    """
    forms = []

    def flat() -> Sequence[Any]:
        updates, state = update()
        leaves, form = jax.tree.flatten(updates)
        forms.append(form)
        return [*structure.flatten_up_to(state), *leaves]

    program = trace(flat)
    count = structure.num_leaves
    index_of = {v: i for i, v in enumerate(program.outputs[:count])}
    values = program.literals | program.closed_over
    stored = {}
    for node in program.nodes:
        results = node.apply([values[v] for v in node.inputs])
        for v, result in zip(node.outputs, results, strict=True):
            values[v] = result
            if v in index_of:
                stored[index_of[v]], seen = store(index_of[v], result)
                if seen is not result:
                    values[v] = seen.astype(result.dtype)
    state = [
        stored[i] if i in stored else store(i, values[v])[0]
        for i, v in enumerate(program.outputs[:count])
    ]
    updates = [jax.numpy.asarray(values[v]) for v in program.outputs[count:]]
    return jax.tree.unflatten(forms[0], updates), structure.unflatten(state)
