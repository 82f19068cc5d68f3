"""Spares Tokamax's backward kernel the keys that lie outside a window or in other documents.

That kernel skips nothing but the causal half of the scores. But once each row's softmax statistics
are known, the gradient is a sum over blocks of queries and keys. So the kernel can be handed any
pieces that cover the visible pairs, and its results added up.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxckpt.rewrites.tiling.block_order import BlockRow, sweep
from jaxckpt.rewrites.tiling.fused.problem import MAX_BATCH, Operands, Problem
from jaxckpt.types import PyTree, Value

# The kernels' tiles are this long, so pieces that are a multiple of it need no padding.
_TILE = 128
# A window is spanned by about this many chunks. More would waste less work, but copy more keys.
_CHUNKS_IN_A_WINDOW = 8
# A block has at least this many keys, and enough tiles of keys in all heads to fill a card.
_SMALLEST_BLOCK, _TILES_IN_A_BLOCK = 2048, 128
# Pieces are slower than one call, so they must leave at most this share of its work.
_WORTH_IT = 0.7


class Queries(NamedTuple):
    """The backward kernel's arguments that have the shape `[batch, queries, ...]`.

    A query sees the keys from `start` to before `end`.
    """

    q: Value
    result: Value
    cotangent: Value
    stats: Sequence[Value]
    start: Value
    end: Value


class Keys(NamedTuple):
    """The backward kernel's arguments that have the shape `[batch, keys, ...]`.

    `shown` is False for padding, or None if there is none.
    """

    k: Value
    v: Value
    shown: Value


# Runs the backward kernel on one piece. The last argument is the causal flag.
Gradients = Callable[[Queries, Keys, bool], Operands]


@dataclasses.dataclass(frozen=True)
class Windows:
    """A split of windowed attention in which each chunk of queries becomes a row of the batch.

    Attributes:
        size: The number of queries or keys in a chunk.
        behind: How many chunks of keys a chunk of queries sees before its own.
        span: How many chunks of keys it sees in all.
    """

    problem: Problem
    size: int
    behind: int
    span: int

    @classmethod
    def of(cls, problem: Problem) -> Self | None:
        """Returns chunks for a window, if they spare the backward pass a good part of its work."""
        low, high = problem.band
        if low is None or high is None or problem.bias or problem.queries != problem.keys:
            return None
        size = _TILE * max(round((high - low) / (_TILE * _CHUNKS_IN_A_WINDOW)), 1)
        behind, ahead = -(low // size), -(-high // size)
        windows = cls(problem, size, behind, behind + 1 + ahead)
        whole = problem.keys / 2 if high == 0 else problem.keys
        is_worth_it = windows.span * size <= _WORTH_IT * whole
        return windows if is_worth_it and problem.batch * windows._count <= MAX_BATCH else None

    def backward(self, gradients: Gradients, queries: Queries, keys: Keys) -> Operands:
        """Returns the gradients, from one call of `gradients` on all chunks."""
        length, reach = self.problem.queries, self.span * self.size
        firsts = (jnp.arange(length, dtype=np.int32) // self.size - self.behind) * self.size
        start, end = ((x - firsts).clip(0, reach) for x in (queries.start, queries.end))
        # A query that fills up the last chunk sees no key, and has a sum that can be divided by.
        rows = jax.tree.map(self._split, queries._replace(start=start, end=end, stats=()))
        rows = rows._replace(stats=[self._split(x, fill=1) for x in queries.stats])
        dq, dk, dv, _ = gradients(rows, jax.tree.map(self._windows, keys), False)
        dq = dq.reshape(self.problem.batch, -1, *dq.shape[2:])[:, :length]
        return Operands(dq, self._summed(dk), self._summed(dv))

    @property
    def _count(self) -> int:
        return -(-self.problem.queries // self.size)

    def _split(self, x: Value, fill: int = 0) -> Value:
        """Pads an array of the queries to whole chunks, and makes each chunk a row."""
        return _chunked(self.size, _padded(x, 0, self._count * self.size - x.shape[1], fill))

    def _windows(self, x: Value) -> Value:
        """Copies, for each chunk of queries, the part of an array of the keys that it sees."""
        before, length = self.behind * self.size, (self._count + self.span - 1) * self.size
        x = _padded(x, before, length - before - x.shape[1])
        x = x.reshape(len(x), -1, self.size, *x.shape[2:])
        windows = jnp.concatenate([x[:, i : i + self._count] for i in range(self.span)], axis=2)
        return windows.reshape(-1, *windows.shape[2:])

    def _summed(self, gradient: Value) -> Value:
        """Adds up, in float32, what each key gets in the windows that hold it."""
        shape = self.problem.batch, self.problem.keys, *gradient.shape[2:]
        transposed = jax.linear_transpose(self._windows, jax.ShapeDtypeStruct(shape, np.float32))
        return transposed(gradient.astype(np.float32))[0].astype(gradient.dtype)


@dataclasses.dataclass(frozen=True)
class Documents:
    """A split of causal attention into blocks of `size`, without those that no document reaches.

    The blocks on the diagonal run as one batch, and the others that are needed run in a loop.
    """

    size: int

    @classmethod
    def of(cls, problem: Problem, is_trial: bool = False) -> Self | None:
        """Returns blocks for a mask with runs of keys, if the sequence is long enough for four.

        With `is_trial` the blocks are small, so that a short problem runs in them too.
        """
        least = max(_SMALLEST_BLOCK, _TILE * _TILES_IN_A_BLOCK // problem.heads)
        least = _TILE if is_trial else least
        sizes = range(-(-least // _TILE) * _TILE, min(2 * least, problem.keys // 4) + 1, _TILE)
        size = next((n for n in sizes if problem.keys % n == 0), 0)
        fits = size and problem.batch * problem.keys <= MAX_BATCH * size
        return cls(size) if fits and problem.pairs and not problem.bias else None

    def backward(self, gradients: Gradients, queries: Queries, keys: Keys) -> Operands:
        """Returns the gradients, in blocks if this batch's documents leave out enough of them."""
        batch, count = len(queries.q), queries.q.shape[1] // self.size
        places, first = jnp.arange(count), queries.start.reshape(batch, count, -1).min(axis=2)
        live = (places >= first[:, :, None] // self.size) & (places < places[:, None])
        is_sparse = live.sum() + batch * count / 2 <= _WORTH_IT * batch * count**2 / 2
        return lax.cond(
            is_sparse,
            lambda: self._in_blocks(gradients, queries, keys, live.reshape(-1, count)),
            lambda: gradients(queries, keys, True),
        )

    def _in_blocks(self, gradients: Gradients, whole: Queries, keys: Keys, live: Value) -> Operands:
        count, likes = live.shape[1], (whole.q, keys.k, keys.v)
        queries, keys = jax.tree.map(functools.partial(_chunked, self.size), (whole, keys))

        def from_block(queries: Queries, column: Value) -> Queries:
            """Counts the queries' first keys from the start of the block of keys `column`."""
            return queries._replace(start=(queries.start - column * self.size).clip(0, self.size))

        def block(row: Value, column: Value, dq: Value, totals: list[Value]) -> PyTree:
            place = row - row % count + column
            own = gradients(from_block(_chunk(row, queries), column), _chunk(place, keys), False)
            dk, dv = (
                lax.dynamic_update_slice_in_dim(total, _chunk(place, total) + part, place, 0)
                for total, part in zip(totals[1:], own[1:3], strict=True)
            )
            return dq + own.q, [totals[0], dk, dv]

        def finish(row: Value, dq: Value, totals: list[Value]) -> list[Value]:
            rounded = dq.astype(totals[0].dtype)
            return [lax.dynamic_update_slice_in_dim(totals[0], rounded, row, 0), *totals[1:]]

        def start_row(row: Value, totals: list[Value]) -> BlockRow:
            dq = _chunk(row, totals[0]).astype(np.float32)
            return BlockRow(dq, functools.partial(block, row), functools.partial(finish, row))

        diagonal = jnp.arange(len(live), dtype=np.int32)[:, None] % count
        dq, dk, dv, _ = gradients(from_block(queries, diagonal), keys, True)
        totals = [dq, dk.astype(np.float32), dv.astype(np.float32)]
        pairs = zip(sweep(start_row, live, totals), likes, strict=True)
        return Operands(*(total.astype(x.dtype).reshape(x.shape) for total, x in pairs))


def _chunked(size: int, x: Value) -> Value:
    return x.reshape(-1, size, *x.shape[2:])


def _chunk(index: Value, arrays: PyTree) -> PyTree:
    return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, index, 1), arrays)


def _padded(x: Value, before: int, after: int, fill: int = 0) -> Value:
    return jnp.pad(x, [(0, 0), (before, after), *[(0, 0)] * (x.ndim - 2)], constant_values=fill)
