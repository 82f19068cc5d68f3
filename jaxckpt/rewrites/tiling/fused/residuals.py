"""Runs the two passes of a kernel separately, though it only offers them as one `custom_vjp`.

Such a kernel saves its result and its log-sum-exp for the backward pass. Both are leaves of the
pullback that `jax.vjp` returns, so they can be taken out of it, and put into another one later.
"""

from collections.abc import Callable, Sequence

import jax

from jaxckpt.ir.flow import downstream
from jaxckpt.ir.program import trace
from jaxckpt.types import Value

Attend = Callable[..., Value]


def with_statistics(attend: Attend, *args: Value) -> tuple[Value, Value]:
    """Runs a kernel's forward pass, and returns its result and the log-sum-exp that it saves."""
    _, place = _saved_places(attend, args)
    result, pullback = jax.vjp(attend, *args)
    return result, jax.tree.leaves(pullback)[place]


def from_statistics(
    attend: Attend, args: Sequence[Value], result: Value, stats: Value, cotangent: Value
) -> tuple[Value, ...]:
    """Runs a kernel's backward pass from what `with_statistics` returned."""
    saved = dict(zip(_saved_places(attend, args), (result, stats), strict=True))
    # Nothing reads this forward pass once its results are replaced, so it is never compiled.
    leaves, form = jax.tree.flatten(jax.vjp(attend, *args)[1])
    leaves = [saved.get(i, x).reshape(x.shape) for i, x in enumerate(leaves)]
    return jax.tree.unflatten(form, leaves)(cotangent)


def _saved_places(attend: Attend, args: Sequence[Value]) -> tuple[int, int]:
    """Finds the result and the log-sum-exp among the leaves of a kernel's pullback."""
    program = trace(lambda *xs: jax.tree.leaves(jax.vjp(attend, *xs)), *args)
    result, *leaves = program.outputs
    # The log-sum-exp is the only other leaf that depends on both the queries and the keys.
    made = set.intersection(*(downstream(program.nodes, [v]) for v in program.inputs[:2]))
    others = [i for i, v in enumerate(leaves) if v in made and v != result]
    if leaves.count(result) != 1 or len(others) != 1:
        raise NotImplementedError("it saves other arrays than its result and its log-sum-exp")
    return leaves.index(result), others[0]
