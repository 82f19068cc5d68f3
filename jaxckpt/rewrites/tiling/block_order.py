"""Decides which blocks of attention run, and loops over them.

A GPU waits for the host in each iteration of a loop whose length it does not know, and on a mesh a
loop's condition may need a collective. So the blocks are listed before the loop starts. If the mask
depends on no input, they are listed while planning.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxckpt.ir import params
from jaxckpt.ir.axes.loop import repeat, zero_after
from jaxckpt.ir.axes.tiles import Tile
from jaxckpt.rewrites.tiling.masks.bands import keys_shown, map_eagerly
from jaxckpt.rewrites.tiling.masks.terms import Inputs
from jaxckpt.rewrites.tiling.masks.visibility import Visibility
from jaxckpt.types import PyTree, Value


class TiledAxis(NamedTuple):
    """An axis of `length` positions, cut into tiles of `size`.

    If the size does not divide the length, the last tile is moved back to overlap its neighbour, so
    that all tiles have one shape.
    """

    length: int
    size: int

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.ceil(self.length / self.size)

    def tile(self, index: Value) -> Tile:
        start = jnp.minimum(index * self.size, self.length - self.size).astype(np.int32)
        return Tile(self.length, self.size, 1, start)

    def without_overlap(self, x: Value, index: Value, dim: int, fill: float) -> Value:
        """Puts `fill` where `x`, which is tile `index` along `dim`, overlaps the tile before."""
        if self.length % self.size == 0:
            return x
        places = self.tile(index).start + lax.broadcasted_iota(np.int32, x.shape, dim)
        return jnp.where(places >= index * self.size, x, np.asarray(fill, x.dtype))

    def any_in_tiles(self, flags: Value) -> Value:
        """Returns whether each tile has a flag that is set, leaving out the last one's overlap."""
        padded = jnp.pad(flags, (0, self.count * self.size - self.length))
        return padded.reshape(self.count, self.size).any(axis=1)


def live_blocks(
    visibility: Visibility, queries: TiledAxis, keys: TiledAxis, inputs: Inputs = None
) -> Value:
    """Returns a flag for each block, which is False only if the mask hides the whole block.

    `inputs` are those of the scores' program. Leave them out if `visibility.is_known_ahead`, and
    the result is then a NumPy array.
    """
    firsts = np.minimum(np.arange(queries.count) * queries.size, queries.length - queries.size)
    start, _ = visibility.band.ranges(firsts[:, None], keys.length)
    _, end = visibility.band.ranges(firsts[:, None] + queries.size - 1, keys.length)
    edges = np.arange(keys.count) * keys.size
    in_band = (edges < end) & (edges + keys.size > start)
    if not visibility.others:
        return in_band

    def row(index: Value) -> Value:
        return keys.any_in_tiles(keys_shown(visibility.others, queries.tile, index, inputs))

    indices = np.arange(queries.count, dtype=np.int32)
    if inputs is None:
        return map_eagerly(row, indices) & in_band
    with jax.named_scope(params.tile_scope()):
        return lax.map(row, indices) & in_band


class BlockRow(NamedTuple):
    """The work on the blocks of one tile of queries.

    Two states pass from block to block: the row's `own`, such as its running sum, and a `shared`
    one for all rows, such as the whole result.

    Attributes:
        initial: The `own` state before the first block.
        block: Takes the index of a tile of keys, `own` and `shared`, and returns the last two.
        finish: Takes `own` and `shared`, and returns `shared` with `own` written into it. A later
            call for the same row must overwrite what an earlier one wrote.
    """

    initial: PyTree
    block: Callable[[Value, PyTree, PyTree], tuple[PyTree, PyTree]]
    finish: Callable[[PyTree, PyTree], PyTree]


def sweep(
    start_row: Callable[[Value, PyTree], BlockRow], live: Value, shared: PyTree, expected: int = 1
) -> PyTree:
    """Runs the blocks that `live` marks, row by row, and returns the final shared state.

    Args:
        start_row: Takes the index of a tile of queries and the shared state.
        live: Booleans of `[tiles of queries, tiles of keys]`, in NumPy if known while planning.
        expected: The likely number of blocks, for cost estimates, if `live` is traced.
    """
    rows, columns = live.shape

    def whole_row(index: Value, shared: PyTree) -> PyTree:
        row = start_row(index, shared)
        return row.finish(*repeat(columns, lambda i, x: row.block(i, *x), (row.initial, shared)))

    if not isinstance(live, np.ndarray):
        blocks: Value = jnp.argsort(~live.ravel(), stable=True).astype(np.int32)  # Live ones first.
        count = live.sum(dtype=np.int32)
    elif live.all():
        return repeat(rows, whole_row, shared)
    elif not live.any():
        return shared
    else:
        blocks, count = np.flatnonzero(live).astype(np.int32), np.int32(live.sum())

    # Rows have different numbers of blocks, so one loop runs them all. It starts and finishes a
    # row at each block, as a branch would also make a GPU wait for the host.
    def step(i: Value, carry: PyTree) -> PyTree:
        previous, own, shared = carry
        index, column = jnp.divmod(lax.dynamic_index_in_dim(blocks, i, keepdims=False), columns)
        row = start_row(index, shared)
        own = jax.tree.map(functools.partial(jnp.where, index == previous), own, row.initial)
        own, shared = row.block(column, own, shared)
        return index, own, row.finish(own, shared)

    zero = zero_after(jax.tree.leaves(shared))
    own = jax.tree.map(lambda x: x + zero.astype(x.dtype), start_row(np.int32(0), shared).initial)
    with jax.named_scope(params.tile_scope(expected)):
        return lax.fori_loop(np.int32(0), count, step, (np.int32(-1), own, shared))[2]
