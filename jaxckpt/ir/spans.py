"""Defines `Span`, the stretch of an axis that each of a loop's overlapping tiles holds.

The number of tiles is static, so all positions are worked out in NumPy, and the loop looks up its
own. Strides, uneven lengths and the borders then need no arithmetic in the compiled code.
"""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxckpt.types import Value


@dataclasses.dataclass(frozen=True, eq=False)
class Span:
    """The `size` positions from `starts[i]` on, for each tile `i`. They may lie past a border."""

    starts: np.ndarray
    size: int

    @classmethod
    def covering(cls, spans: Sequence["Span"], length: int) -> "Span":
        """Returns the shortest span inside an axis that holds all that `spans` have of it."""
        lows = np.clip([x.starts for x in spans], 0, length)
        highs = np.clip([x.starts + x.size for x in spans], 0, length)
        low = np.where(lows < highs, lows, length).min(0)
        size = max(int((np.where(lows < highs, highs, 0).max(0) - low).max()), 1)
        low = np.where(low < length, low, lows.min(0))  # A tile that needs nothing stays nearby.
        return cls(np.minimum(low, length - size), size)

    @classmethod
    def around(cls, spans: Sequence["Span"]) -> "Span":
        """Returns the shortest span that holds all of `spans`, even past the borders."""
        low = np.min([x.starts for x in spans], 0)
        return cls(low, int((np.max([x.starts + x.size for x in spans], 0) - low).max()))

    @classmethod
    def shares(cls, length: int, count: int) -> "Span":
        """Returns a span that holds each tile's own share of an axis. See `only_own`."""
        size = -(-length // count)
        return cls(np.minimum(_edges(length, count)[:-1], length - size), size)

    def aligned(self, step: int) -> "Span":
        """Returns the shortest span around this one whose starts are multiples of `step`."""
        extra = self.starts % step
        return Span(self.starts - extra, self.size + int(extra.max()))

    def is_within(self, length: int) -> bool:
        """Tells whether all tiles lie inside an axis of this `length`."""
        return bool(self.starts.min() >= 0 and self.starts.max() + self.size <= length)

    def start(self, index: Value) -> Value:
        """Returns the start in the tile with this traced `index`."""
        return _entry(self.starts, index)

    def take(self, x: Value, dim: int, wanted: "Span", index: Value, fill: Value = 0) -> Value:
        """Returns the `wanted` part of `x`, which holds this span, with `fill` where it ends."""
        offsets = np.clip(wanted.starts - self.starts, -wanted.size, self.size)
        low = max(-int(offsets.min()), 0)
        high = max(int(offsets.max()) + wanted.size - self.size, 0)
        if low or high:
            widths = [(low, high, 0) if d == dim else (0, 0, 0) for d in range(jnp.ndim(x))]
            x = lax.pad(x, jnp.asarray(fill, x.dtype), widths)
        if np.ptp(offsets):
            start = _entry(offsets + low, index)
            return lax.dynamic_slice_in_dim(
                x, start, wanted.size, dim, allow_negative_indices=False
            )
        start = int(offsets[0]) + low
        is_all = jnp.shape(x)[dim] == wanted.size
        return x if is_all else lax.slice_in_dim(x, start, start + wanted.size, axis=dim)

    def laps(self, period: int) -> list[tuple["Span", "Span"]]:
        """Winds this span around a ring of `period` positions, and cuts it where the ring closes.

        Returns:
            For each piece, where it lies on the ring, and where it lies before it is wound. The
            pieces follow each other, and may hold more than this span.
        """
        size, starts = min(self.size, period), self.starts % period
        first = np.minimum(starts, period - size)
        origin, excess = self.starts - starts + first, int(starts.max()) + self.size - period
        rest = [(n, min(period, excess - n)) for n in range(0, excess, period)]
        return [
            (Span(first, size), Span(origin, size)),
            *((Span(0 * first, length), Span(origin + size + n, length)) for n, length in rest),
        ]

    def wound(self, piece: Callable[["Span"], Value], period: int, dim: int, index: Value) -> Value:
        """Returns this span of a periodic value, of which `piece` gives any span in one period."""
        laps = self.laps(period)
        joined = lax.concatenate([piece(on_ring) for on_ring, _ in laps], dim)
        return Span(laps[0][1].starts, joined.shape[dim]).take(joined, dim, self, index)

    def positions(self, shape: Sequence[int], dim: int, index: Value) -> jax.Array:
        """Returns an array of `shape` with each element's position along the whole axis."""
        return self.start(index) + lax.broadcasted_iota(np.int32, tuple(shape), dim)


def only_own(x: Value, dim: int, length: int, count: int, index: Value) -> Value:
    """Zeroes what other tiles own of `x`, which holds `Span.shares(length, count)`.

    All tiles have one size, so they overlap unless their number divides the length.
    """
    if length % count == 0:
        return x
    edges, places = _edges(length, count), Span.shares(length, count).positions(x.shape, dim, index)
    is_own = (_entry(edges[:-1], index) <= places) & (places < _entry(edges[1:], index))
    return lax.select(is_own, x, jnp.zeros_like(x))


def _edges(length: int, count: int) -> np.ndarray:
    return np.arange(count + 1) * length // count


def _entry(table: np.ndarray, index: Value) -> Value:
    """Returns `table[index]`. Most tables are a line that is clamped, and need no constant."""
    steps = np.diff(table)
    middle = len(steps) // 2
    slope, least, most = int(steps[middle]), int(table.min()), int(table.max())
    first = int(table[middle]) - slope * middle
    if np.array_equal(np.clip(first + slope * np.arange(len(table)), least, most), table):
        line = np.int32(first) + np.int32(slope) * index
        return lax.clamp(np.int32(least), line, np.int32(most))
    return lax.dynamic_index_in_dim(table.astype(np.int32), index, keepdims=False)
