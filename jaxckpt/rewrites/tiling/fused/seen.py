"""Converts a batch's mask, at run time, between a square array and the forms that kernels take."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxckpt.ir.axes.loop import repeat
from jaxckpt.ir.axes.states import Mapped
from jaxckpt.ir.axes.tiles import Tile
from jaxckpt.rewrites.tiling.block_order import TiledAxis
from jaxckpt.rewrites.tiling.fused.problem import BatchMask
from jaxckpt.rewrites.tiling.masks.bands import Band
from jaxckpt.types import Value

# The entries of a mask that are looked at in one go. A GPU fuses them away, and a CPU may not.
_ENTRIES_AT_ONCE = 2**26


def runs_of(
    shown: Callable[[Tile], tuple[Value, Value]], like: Value, keys: int, shards: int = 1
) -> tuple[Value, Value, Value]:
    """Returns each query's first key, the one after its last, and whether it sees all between.

    Args:
        shown: For a tile of queries, returns their `[batch, queries, keys]` of the mask, and
            whether that is valid.
        like: Zeros of `[batch, queries]`.
        shards: The number of devices among which the queries are divided.
    """
    batch, length = len(like), like.shape[1] // shards
    queries = TiledAxis(length, min(max(_ENTRIES_AT_ONCE // (batch * keys), 1), length))

    def step(index: Value, carry: list[Value]) -> list[Value]:
        tile = Tile(shards * length, shards * queries.size, shards, queries.tile(index).start)
        mask, is_valid = shown(tile)
        places = lax.broadcasted_iota(np.int32, mask.shape, 2)
        start = jnp.where(mask, places, keys).min(axis=2)
        end = jnp.where(mask, places + 1, 0).max(axis=2)
        is_run = is_valid & (mask.sum(axis=2, dtype=np.int32) == jnp.maximum(end - start, 0))
        zeros = tile.cut(like, Mapped(1))  # A mask may be the same for all rows.
        parts = zip(carry, (start, end, is_run), strict=True)
        return [tile.paste(whole, zeros + part, Mapped(1)) for whole, part in parts]

    start, end, is_run = repeat(queries.count, step, [like] * 3)
    return start, end, jnp.all(is_run == 1)


def with_blind(
    seen: BatchMask, band: Band, like: Value, keys: int, rows: Value = None
) -> BatchMask:
    """Returns `seen` with the queries marked that see no key.

    Args:
        like: Zeros of `[batch, queries]`, sharded as the batch is.
        keys: The number of keys.
        rows: False for the queries that the mask hides as a whole, or None.
    """
    places = like + jnp.arange(like.shape[1], dtype=np.int32)
    start, end = band.ranges(places, keys)
    if seen.dense is not None:
        parts = [seen.dense, band.shown(places, keys)]
        if seen.keys is not None:
            parts.append(seen.keys[:, None])
        sees = functools.reduce(jnp.logical_and, parts).any(axis=2)
    else:
        if seen.start is not None:
            start, end = jnp.maximum(start, seen.start), jnp.minimum(end, seen.end)
        if seen.keys is not None:
            before = jnp.pad(jnp.cumsum(seen.keys, axis=1, dtype=np.int32), ((0, 0), (1, 0)))
            start, end = (jnp.take_along_axis(before, x, axis=1, mode="clip") for x in (start, end))
        sees = start < end
    return seen._replace(blind=~sees if rows is None else ~(sees & rows))


def as_array(seen: BatchMask, band: Band, queries: int, keys: int) -> Value:
    """Returns the whole mask as `[batch or 1, queries, keys]`."""
    mask, places = band.shown(jnp.arange(queries), keys)[None], jnp.arange(keys)
    if seen.start is not None:
        mask &= (places >= seen.start[..., None]) & (places < seen.end[..., None])
    if seen.keys is not None:
        mask &= seen.keys[:, None]
    return mask if seen.dense is None else mask & seen.dense
