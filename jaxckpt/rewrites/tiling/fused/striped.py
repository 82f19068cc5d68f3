"""Runs a stripe of the queries against all keys, on a kernel that knows only the causal diagonal.

Of `n` stripes, stripe `i` holds the tokens `i, i + n, i + 2n, ...`. Between a stripe of queries and
a stripe of keys, a causal mask is causal again: as it is if the keys' stripe is no later, and with
the queries moved up by one if it is. So each device makes `n` equal causal calls, one for each
stripe of the keys, and weighs their results by the softmax's sums. Windows, padding and documents
keep their form in each call as well.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxckpt.ir.opaque import KernelCost
from jaxckpt.rewrites.tiling.fused.problem import (
    BatchMask,
    FusedKernel,
    KernelOutput,
    Operands,
    Problem,
)
from jaxckpt.rewrites.tiling.fused.seen import with_blind
from jaxckpt.types import PyTree, Value

# The log-sum-exp of a query that has seen no key. It is finite, so that differences are no NaN.
_NOTHING = float(np.finfo(np.float32).min)


def piece_of(problem: Problem, lag: int = 0) -> Problem:
    """Returns the problem of a stripe of queries and the keys' stripe `lag` tokens before it."""
    stripes, low = problem.keys // problem.queries, problem.band.low
    band = problem.band._replace(low=None if low is None else -((-low - lag) // stripes))
    return problem._replace(keys=problem.queries, band=band, calls=stripes)


def runs_are_causal(seen: BatchMask) -> Value:
    """Returns whether each query's run of keys reaches the query, or else the last key of all.

    A run that ends sooner may end at a border which no query of its stripe shows to the kernel.
    """
    needed = jnp.minimum(jnp.arange(seen.end.shape[1]) + 1, seen.end.max(axis=1, keepdims=True))
    return jnp.all(seen.blind | (seen.end >= needed))


class _Piece(NamedTuple):
    """One call of the kernel, for a device's queries and one stripe of the keys.

    Attributes:
        keys: The keys' stripe.
        shift: 1 if the queries are moved up by one, or else 0. The first then sees no key.
    """

    problem: Problem
    keys: Value
    shift: Value

    def there(self, x: Value) -> Value:
        """Moves an array of `[batch, queries, ...]` to the order in which the kernel takes it."""
        return jnp.where(self.shift == 1, jnp.roll(x, -1, axis=1), x)

    def back(self, x: Value) -> Value:
        return jnp.where(self.shift == 1, jnp.roll(x, 1, axis=1), x)

    def of_keys(self, x: Value, dim: int = 1) -> Value:
        """Picks this stripe from an array that has all keys along `dim`."""
        striped = x.reshape(*x.shape[:dim], -1, self.problem.calls, *x.shape[dim + 1 :])
        return lax.dynamic_index_in_dim(striped, self.keys, dim + 1, keepdims=False)

    def operands(self, x: Operands) -> Operands:
        return Operands(self.there(x.q), self.of_keys(x.k), self.of_keys(x.v))

    def mask(self, seen: BatchMask) -> tuple[BatchMask, Value]:
        """Returns the call's mask, and `[batch or 1, queries]` flags for the results that count."""
        problem, places = self.problem, jnp.arange(self.problem.queries, dtype=np.int32)
        counts = (places + self.shift < problem.queries)[None]
        if seen.blind is None:
            return BatchMask(), counts

        def in_stripe(border: Value) -> Value:
            """Counts this stripe's keys before a place in the whole sequence."""
            return (self.there(border) - self.keys + problem.calls - 1) // problem.calls

        start, end = jax.tree.map(in_stripe, (seen.start, seen.end))
        own = BatchMask(
            keys=None if seen.keys is None else self.of_keys(seen.keys),
            start=start,
            end=end,
            dense=None if seen.dense is None else self.there(self.of_keys(seen.dense, 2)),
        )
        like, rows = jnp.zeros_like(seen.blind, np.int32), counts & ~self.there(seen.blind)
        own = with_blind(own, problem.band, like, problem.keys, rows)
        return own, ~own.blind


@dataclasses.dataclass(frozen=True)
class Striped(FusedKernel):
    """Runs `vendor` on a causal problem whose queries are the stripe `seen.stripe` of its keys.

    Its statistics are each query's log-sum-exp over all keys, and then those of all calls.
    """

    name = "stripes"
    vendor: FusedKernel

    def refusal(self, problem: Problem) -> str:
        return self.vendor.refusal(piece_of(problem))

    def variants(self, problem: Problem, seen: BatchMask) -> list[tuple[Value, Problem]]:
        return self.vendor.variants(problem, seen)

    def costs(self, problem: Problem) -> tuple[KernelCost, KernelCost]:
        return self.vendor.costs(piece_of(problem))

    def forward(self, problem: Problem, x: Operands, seen: BatchMask) -> KernelOutput:
        def add(piece: _Piece, totals: PyTree, _: None) -> PyTree:
            (total, before), (own, counts) = totals, piece.mask(seen)
            result, stats = self.vendor.forward(piece.problem, piece.operands(x), own)
            logs = self._log_sums(piece, own, counts, stats)
            result = piece.back(jnp.where(counts[:, :, None, None], result, 0))
            after = jnp.logaddexp(before, logs)
            old, new = (jnp.exp(y - after)[..., None] for y in (before, logs))
            return (old * total + new * result.astype(np.float32), after), list(stats)

        shape = problem.shapes[3]
        empty = jnp.zeros(shape, np.float32), jnp.full(shape[:3], _NOTHING, np.float32)
        (total, logs), stats = _over_pieces(problem, seen, add, empty)
        stats = [jnp.moveaxis(y, 0, 2).reshape(*y.shape[1:3], -1) for y in stats]
        return total.astype(problem.dtype), [logs.swapaxes(1, 2), *stats]

    def backward(
        self, problem: Problem, x: Operands, seen: BatchMask, output: KernelOutput, cotangent: Value
    ) -> Operands:
        result, (logs, *stats) = output

        # A call's softmax is the whole one's over its share of the sum. So its gradients are right
        # if it is given the whole result, and that share of the cotangent.
        def add(piece: _Piece, totals: PyTree, stats: PyTree) -> PyTree:
            own, counts = piece.mask(seen)
            share = jnp.exp(self._log_sums(piece, own, counts, stats) - logs.swapaxes(1, 2))
            scaled = (cotangent.astype(np.float32) * share[..., None]).astype(cotangent.dtype)
            scaled = jnp.where(counts[:, :, None, None], piece.there(scaled), 0)
            saved = piece.there(result), stats
            dq, dk, dv, _ = self.vendor.backward(
                piece.problem, piece.operands(x), own, saved, scaled
            )
            dq = totals[0] + piece.back(dq).astype(np.float32)
            pairs = zip(totals[1:], (dk, dv), strict=True)
            return [dq, *(lax.dynamic_update_index_in_dim(*y, piece.keys, 2) for y in pairs)], None

        count = sum(len(lags) for _, lags in _alike(problem))
        stats = [jnp.moveaxis(y.reshape(*y.shape[:2], count, -1), 2, 0) for y in stats]
        by_stripe = problem.batch, problem.queries, -1, problem.heads
        empty = [jnp.zeros_like(y).reshape(*by_stripe, y.shape[-1]) for y in (x.k, x.v)]
        empty = [jnp.zeros_like(x.q, np.float32), *empty]
        (dq, dk, dv), _ = _over_pieces(problem, seen, add, empty, stats)
        return Operands(dq.astype(x.q.dtype), dk.reshape(x.k.shape), dv.reshape(x.v.shape))

    def _log_sums(self, piece: _Piece, seen: BatchMask, counts: Value, stats: PyTree) -> Value:
        """Returns a call's log-sum-exp as `[batch, queries, heads]`, in the queries' own order."""
        logs = self.vendor.log_sums(piece.problem, seen, stats).astype(np.float32)
        return piece.back(jnp.where(counts[:, :, None], logs, _NOTHING))


def _alike(problem: Problem) -> Iterator[tuple[Problem, range]]:
    """Yields each form of call with its lags. A window holds one key more of some stripes."""
    stripes, low = problem.keys // problem.queries, problem.band.low
    longer = stripes if low is None else -low % stripes + 1
    yield piece_of(problem), range(longer)
    if low is not None and longer < stripes <= -low:
        yield piece_of(problem, longer), range(longer, stripes)


def _over_pieces(
    problem: Problem,
    seen: BatchMask,
    step: Callable[[_Piece, PyTree, PyTree], PyTree],
    carry: PyTree,
    stacked: PyTree = None,
) -> tuple[PyTree, PyTree]:
    """Scans `step(piece, carry, x)` over the keys' stripes, with one `x` of `stacked` for each."""
    results = []
    for form, lags in _alike(problem):

        def body(carry: PyTree, inputs: PyTree, form: Problem = form) -> PyTree:
            keys = seen.stripe[0] - inputs[0]
            piece = _Piece(form, keys % form.calls, (keys < 0).astype(np.int32))
            return step(piece, carry, inputs[1])

        own = jax.tree.map(lambda x, lags=lags: x[lags.start : lags.stop], stacked)
        carry, result = lax.scan(body, carry, (np.array(lags, np.int32), own))
        results.append(result)
    return carry, jax.tree.map(lambda *xs: jnp.concatenate(xs), *results)
