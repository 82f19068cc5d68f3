"""Loops over the tiles of an axis, and joins the tiles' parts into whole results.

Tiles of a batch's rows and tiles of a region inside a loss both run here. Tiles of full size share
one compiled loop, and a shorter last one follows it. Each result has a running total, and the
result's state says how a part joins it: a mapped part is pasted in, and a reduced one is combined.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxckpt.ir import params
from jaxckpt.ir.axes.states import SUM, Mapped, Reduced, State
from jaxckpt.ir.axes.tiles import Tile
from jaxckpt.ir.derivatives import zeros_of
from jaxckpt.types import Aval, PyTree, Value

T = TypeVar("T")
# Arrays by their position among a program's inputs or results.
ByPosition = dict[int, Value]
_JOINS = {"max": jnp.maximum, "min": jnp.minimum, "or": jnp.bitwise_or, "and": jnp.bitwise_and}
_REDUCERS: dict[str, Callable[..., Value]] = {
    "sum": lax.reduce_sum,
    "max": lax.reduce_max,
    "min": lax.reduce_min,
    "or": lax.reduce_or,
    "and": lax.reduce_and,
}


def over_tiles(
    first: Tile, step: Callable[..., T], totals: T, *operands: PyTree, in_loss: bool = False
) -> T:
    """Runs `totals = step(tile, totals, *operands)` for `first` and each tile after it.

    Args:
        in_loss: Whether the loop is part of a loss, which may run the same tiles in both passes.
            The loop is then named for the cost model, and the last tile waits behind a barrier.
    """
    count, rest = divmod(first.length, first.size)
    stride = first.size // first.shards

    def full_tile(index: Value, totals: T) -> T:
        return step(dataclasses.replace(first, start=index * stride), totals, *operands)

    totals = (repeat if in_loss else _counted)(count, full_tile, totals)
    if not rest:
        return totals
    if in_loss:  # XLA would keep this tile's values from the forward pass for the backward pass.
        totals, operands = lax.optimization_barrier((totals, operands))
    return step(
        Tile(first.length, rest, first.shards, jnp.int32(count * stride)), totals, *operands
    )


def repeat(count: int, step: Callable[[Value, PyTree], PyTree], carry: PyTree) -> PyTree:
    """Runs a `fori_loop` under the name by which the cost model knows a loop over tiles."""
    with jax.named_scope(params.tile_scope()):
        return _counted(count, step, carry)


def _counted(count: int, step: Callable[[Value, PyTree], PyTree], carry: PyTree) -> PyTree:
    """Runs a `fori_loop` whose index is an int32."""

    def body(index: Value, carry: PyTree) -> PyTree:
        # Under `jax_enable_x64`, JAX counts in int64 whatever the type of constant bounds.
        return step(index if index.dtype == np.int32 else index.astype(np.int32), carry)

    return lax.fori_loop(np.int32(0), np.int32(count), body, carry)


def wide(dtype: np.dtype) -> np.dtype:
    """Returns the dtype in which terms of `dtype` are added: float32 for any narrower float."""
    is_narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return np.dtype(np.float32) if is_narrow else dtype


def zero_after(arrays: Sequence[Value]) -> Value:
    """Returns a scalar zero that waits for `arrays`.

    Buffers of constant zeros depend on nothing, so XLA may fill those of all layers up front.
    """
    return lax.optimization_barrier((np.False_, arrays))[0]


def zeros(aval: Aval, dtype: np.dtype, zero: Value) -> Value:
    """Returns zeros of `dtype` in the shape of `aval`, which wait for a `zero_after`."""
    return zeros_of(aval.update(dtype=dtype, weak_type=False)) + zero.astype(dtype)


def empty_total(aval: Aval, state: State, zero: Value = None) -> Value:
    """Returns a result's total before any tile. With a `zero_after`, it is filled no sooner."""
    dtype = wide(aval.dtype) if isinstance(state, Reduced) else aval.dtype
    return zeros_of(aval.update(dtype=dtype)) if zero is None else zeros(aval, dtype, zero)


def joined(tile: Tile, total: Value, part: Value, state: State, first: Value = 0) -> Value:
    """Returns `total` with one more tile's `part`. The tile that runs first starts at `first`."""
    if state is None:  # Every tile gives the whole value.
        return part
    if not jax.typeof(total).weak_type:  # A result that is weakly typed stays so.
        part = lax.convert_element_type(part, total.dtype)
    if isinstance(state, Mapped):
        return tile.paste(total, part, state)
    if isinstance(state, Reduced) and state != SUM:  # The initial zeros must not count.
        return jnp.where(tile.start == first, part, _JOINS[state.how](total, part))
    return total + part


def all_joined(
    tile: Tile,
    totals: ByPosition,
    parts: Sequence[Value] | ByPosition,
    states: Sequence[State],
    first: Value = 0,
) -> ByPosition:
    """Joins each of `totals` with the part at its position, by the state at that position."""
    return {i: joined(tile, total, parts[i], states[i], first) for i, total in totals.items()}


def reduced(parts: Value, state: Reduced, dims: tuple[int, ...]) -> Value:
    """Combines the parts of a reduced result that are stacked along `dims`, in their own dtype."""
    return _REDUCERS[state.how](parts, dims)


def cotangent_share(tile: Tile, cotangent: Value, state: State) -> Value:
    """Returns a tile's share of the cotangent of a whole result.

    Each tile gets all of a sum's. Only the first gets that of a value which every tile makes.
    """
    return cotangent if isinstance(state, Reduced) else tile.cut(cotangent, state or SUM)


def vjp_at(
    fn: Callable[[list[Value]], list[Value]],
    args: Sequence[Value],
    inputs: Iterable[int],
    outputs: Iterable[int],
) -> tuple[list[Value], Callable[[list[Value]], ByPosition]]:
    """Runs `fn(args)`, and differentiates the results at `outputs` for the arguments at `inputs`.

    Returns:
        All results, and a pullback from the cotangents of `outputs` to the gradients of `inputs`.
    """

    def chosen(given: ByPosition) -> tuple[list[Value], list[Value]]:
        results = fn([given.get(i, x) for i, x in enumerate(args)])
        return [results[i] for i in outputs], results

    _, pullback, results = jax.vjp(chosen, {i: args[i] for i in inputs}, has_aux=True)
    return results, lambda cotangents: pullback(cotangents)[0]
