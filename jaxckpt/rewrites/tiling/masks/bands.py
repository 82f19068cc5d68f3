"""Proves that the part of a mask that depends on no input is a band, such as a causal window.

Looking at every entry would take minutes for a million tokens. But a mask that is made from the
distance between query and key alone is known from its first and last rows.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxckpt.ir import params
from jaxckpt.ir.ahead import outside_any_trace
from jaxckpt.ir.axes.tiles import Tile
from jaxckpt.ir.primitives import Op
from jaxckpt.rewrites.tiling.masks.factors import Factor
from jaxckpt.rewrites.tiling.masks.terms import KEYS, QUERIES, Inputs, Term
from jaxckpt.types import Value

# The most entries of a mask that are computed while planning, which takes a few seconds.
MAX_ENTRIES = 2**30
_ROWS_AT_ONCE = 64


class Band(NamedTuple):
    """A band of diagonals, in which a query sees a key if `low <= key - query <= high`.

    A bound that is None does not apply.
    """

    low: int | None = None
    high: int | None = None

    def __and__(self, other: "Band") -> "Band":
        lows, highs = ([n for n in pair if n is not None] for pair in zip(self, other, strict=True))
        return Band(max(lows, default=None), min(highs, default=None))

    def ranges(self, places: Value, keys: int) -> tuple[Value, Value]:
        """Returns the first key that each query at `places` sees, and the one after its last."""
        start = 0 * places if self.low is None else (places + self.low).clip(0, keys)
        end = 0 * places + keys if self.high is None else (places + self.high + 1).clip(0, keys)
        return start, end

    def shown(self, places: Value, keys: int) -> Value:
        """Returns the rows of the mask for the queries at `places`, each with `keys` entries."""
        start, end = self.ranges(places[..., None], keys)
        return (jnp.arange(keys) >= start) & (jnp.arange(keys) < end)

    def pairs(self, queries: int, keys: int) -> int:
        """Counts the pairs of a query and a key that lie in the band."""
        start, end = self.ranges(np.arange(queries), keys)
        return int(np.maximum(end - start, 0).sum())


CAUSAL = Band(high=0)


def band_of(factor: Factor) -> Band | None:
    """Returns the band that a static factor equals, if there is one and it hides no whole row."""
    term = factor.term
    queries, keys = term.scores.lengths[:2]
    if term.axes != {QUERIES, KEYS}:
        return None
    first, last = sampled([factor], np.array([0, queries - 1]))
    if not (first.any() and last.any()):
        return None
    low, high = np.flatnonzero(last)[0] - (queries - 1), np.flatnonzero(first)[-1]
    # A bound that one of the two rows does not reach may still show in the other.
    low = low if not last[0] else np.flatnonzero(first)[0] or None
    high = high if not first[-1] else None if last[-1] else np.flatnonzero(last)[-1] - (queries - 1)
    band = Band(*(None if bound is None else int(bound) for bound in (low, high)))
    start, end = band.ranges(np.array([[0], [queries - 1]]), keys)
    if not np.array_equal([first, last], (np.arange(keys) >= start) & (np.arange(keys) < end)):
        return None
    # The two rows hold every distance, unless there are more queries than keys.
    if queries <= keys and _depends_on_distance_alone(term):
        return band
    return band if queries * keys <= MAX_ENTRIES and _is_everywhere(factor, band) else None


def sampled(factors: Sequence[Factor], places: np.ndarray) -> np.ndarray:
    """Returns, for the queries at `places`, the keys that static factors show in some head."""
    return map_eagerly(functools.partial(_row, factors), places.astype(np.int32))


def map_eagerly(fn: Callable[[Value], Value], xs: np.ndarray, **options: int) -> np.ndarray:
    """Runs `lax.map` at once, even if planning is inside a trace or on a mesh of absent devices."""
    with outside_any_trace():
        return np.asarray(jax.jit(functools.partial(lax.map, fn, **options))(xs))


def keys_shown(
    factors: Sequence[Factor], tile_at: Callable[[Value], Tile], index: Value, inputs: Inputs
) -> Value:
    """Returns a flag for each key: False if a factor hides it from all of `tile_at(index)`."""
    seen = jnp.ones(factors[0].term.scores.lengths[KEYS], bool)
    for factor in factors:
        shown = factor.holds(factor.term.rows(tile_at(index), inputs))
        seen &= shown.any(range(shown.ndim - 1))
    return seen


def _row(factors: Sequence[Factor], place: Value) -> Value:
    one_query = functools.partial(Tile, factors[0].term.scores.lengths[QUERIES], 1, 1)
    return keys_shown(factors, one_query, place, None)


def _is_everywhere(factor: Factor, band: Band) -> bool:
    """Compares every entry of a static factor with a band."""
    queries, keys = factor.term.scores.lengths[:2]

    def agrees(place: Value) -> Value:
        return jnp.all(_row([factor], place) == band.shown(place, keys))

    places = np.arange(queries, dtype=np.int32)
    return bool(map_eagerly(agrees, places, batch_size=_ROWS_AT_ONCE).all())


def _depends_on_distance_alone(term: Term) -> bool:
    """Returns whether a term is computed elementwise from `key - query` and constants."""
    if not term.axes:
        return True
    if not term.is_pairwise or not term.operands or term.maker is None:
        return False
    sides = {operand.axes for operand in term.operands}
    if sides == {frozenset([QUERIES]), frozenset([KEYS])}:
        return term.maker.is_a(Op.SUB, Op.COMPARISON) and all(map(_counts, term.operands))
    return all(map(_depends_on_distance_alone, term.operands))


def _counts(term: Term) -> bool:
    """Returns whether a term rises by 1 at each position, in a dtype with exact differences."""
    if term.dtype not in (np.int32, np.int64, np.float32):
        return False
    maker = term.source.maker
    if maker and params.counted_axis(maker) is not None and term.dtype != np.float32:
        return True
    with outside_any_trace():
        numbers = np.asarray(jax.jit(lambda: term.vector(None))(), np.float64).ravel()
    is_whole = numbers[0].is_integer() and np.abs(numbers).max() < 2**23
    return bool(is_whole and np.all(np.diff(numbers) == 1))
