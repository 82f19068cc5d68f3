"""Decides which blocks of attention run, and loops over them.

A GPU waits for the host in each iteration of a loop whose length it does not know, and on a mesh a
loop's condition may need a collective. So the blocks are listed before the loop starts, and where
the mask depends on no input, while planning.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxckpt.ir import params
from jaxckpt.ir.ahead import outside_any_trace
from jaxckpt.ir.axes.tiles import Tile
from jaxckpt.rewrites.tiling.loops import repeat, zero_after
from jaxckpt.rewrites.tiling.masks.bands import MAX_ENTRIES
from jaxckpt.rewrites.tiling.masks.visibility import Visibility
from jaxckpt.types import PyTree, Value


class Axis(NamedTuple):
    """Tiles of one size. Where that does not divide the length, the last overlaps its neighbour."""

    length: int
    size: int

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.ceil(self.length / self.size)

    def tile(self, index: Value) -> Tile:
        start = jnp.minimum(index * self.size, self.length - self.size).astype(np.int32)
        return Tile(self.length, self.size, 1, start)

    def without_overlap(self, x: Value, index: Value, dim: int, fill: float) -> Value:
        if self.length % self.size == 0:
            return x
        places = self.tile(index).start + lax.broadcasted_iota(np.int32, x.shape, dim)
        return jnp.where(places >= index * self.size, x, np.asarray(fill, x.dtype))

    def any_in_tiles(self, flags: Value) -> Value:
        """Returns whether each tile has a flag that is set, leaving out the last one's overlap."""
        padded = jnp.pad(flags, (0, self.count * self.size - self.length))
        return padded.reshape(self.count, self.size).any(axis=1)


def is_known_ahead(visibility: Visibility) -> bool:
    """Whether the blocks that run can be listed while planning."""
    is_small = math.prod(visibility.lengths) <= MAX_ENTRIES
    return not visibility.others or (visibility.is_static and is_small)


def live_blocks(
    visibility: Visibility, queries: Axis, keys: Axis, inputs: Sequence[Value]
) -> Value:
    """Returns, for each tile of queries and of keys, False only if the mask hides the whole block.

    It is a NumPy array if it is known ahead.
    """
    firsts = np.minimum(np.arange(queries.count) * queries.size, queries.length - queries.size)
    start, _ = visibility.band.ranges(firsts[:, None], keys.length)
    _, end = visibility.band.ranges(firsts[:, None] + queries.size - 1, keys.length)
    edges = np.arange(keys.count) * keys.size
    in_band = (edges < end) & (edges + keys.size > start)
    if not visibility.others:
        return in_band

    def row(inputs: Sequence[Value] | None, index: Value) -> Value:
        seen = jnp.ones(keys.length, bool)
        for factor in visibility.others:
            shown = factor.holds(factor.term.rows(queries.tile(index), inputs))
            seen &= shown.any(range(shown.ndim - 1))
        return keys.any_in_tiles(seen)

    indices = np.arange(queries.count, dtype=np.int32)
    if not is_known_ahead(visibility):
        with jax.named_scope(params.tile_scope()):
            return lax.map(functools.partial(row, inputs), indices) & in_band
    with outside_any_trace():
        rows = jax.jit(functools.partial(lax.map, functools.partial(row, None)))
        return np.asarray(rows(indices)) & in_band


class Sweep(NamedTuple):
    """The work on each block. `own` is the state of one tile of queries, and `shared` that of all.

    Attributes:
        enter: From a tile's index and `shared`, to what its blocks read and the first `own`.
        block: From that, the index of a tile of keys, `own` and `shared`, to the last two.
        leave: From the same without that index, to `shared` with `own` written into it. A later
            call for the same tile must overwrite what an earlier one wrote.
    """

    enter: Callable[[Value, PyTree], tuple[PyTree, PyTree]]
    block: Callable[[PyTree, Value, PyTree, PyTree], tuple[PyTree, PyTree]]
    leave: Callable[[PyTree, PyTree, PyTree], PyTree]

    def over(self, live: Value, shared: PyTree, expected: int = 1) -> PyTree:
        """Runs the `live` blocks. If they are not known ahead, `expected` is their likely count."""
        rows, columns = live.shape
        if isinstance(live, np.ndarray) and live.all():
            return self._over_all(rows, columns, shared)
        if isinstance(live, np.ndarray) and not live.any():
            return shared
        blocks: Value
        count: Value
        if isinstance(live, np.ndarray):
            blocks, count = np.flatnonzero(live).astype(np.int32), np.int32(live.sum())
        else:
            blocks = jnp.argsort(~live.ravel(), stable=True).astype(np.int32)  # Live ones first.
            count = live.sum(dtype=np.int32)

        # Rows have different numbers of blocks, so one loop runs them all. It enters and leaves a
        # row at each block, as a branch would also make a GPU wait for the host.
        def step(i: Value, carry: PyTree) -> PyTree:
            previous, own, shared = carry
            row, column = jnp.divmod(lax.dynamic_index_in_dim(blocks, i, keepdims=False), columns)
            given, fresh = self.enter(row, shared)
            own = jax.tree.map(functools.partial(jnp.where, row == previous), own, fresh)
            own, shared = self.block(given, column, own, shared)
            return row, own, self.leave(given, own, shared)

        zero = zero_after(jax.tree.leaves(shared))
        own = jax.tree.map(lambda x: x + zero.astype(x.dtype), self.enter(np.int32(0), shared)[1])
        first = np.int32(-1), own, shared
        with jax.named_scope(params.tile_scope(expected)):
            return lax.fori_loop(np.int32(0), count, step, first)[2]

    def _over_all(self, rows: int, columns: int, shared: PyTree) -> PyTree:
        def row(index: Value, shared: PyTree) -> PyTree:
            given, own = self.enter(index, shared)
            both = repeat(columns, lambda i, x: self.block(given, i, *x), (own, shared))
            return self.leave(given, *both)

        return repeat(rows, row, shared)
