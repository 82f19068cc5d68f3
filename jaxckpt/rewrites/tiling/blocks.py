"""Runs attention on blocks of queries and keys, and skips those that a mask hides wholly.

The softmax is taken online (Milakov and Gimelshein, 2018), and the backward pass works from each
row's maximum and sum, as in FlashAttention (Dao et al., 2022).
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
from jaxckpt.ir.axes.states import Mapped, State
from jaxckpt.ir.axes.tiles import Tile, run_tile
from jaxckpt.ir.derivatives import zeros_of
from jaxckpt.ir.opaque import for_any_example
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import is_float
from jaxckpt.rewrites.tiling.attention import Attention
from jaxckpt.rewrites.tiling.block_order import Axis, Sweep, is_known_ahead, live_blocks
from jaxckpt.rewrites.tiling.loops import repeat, wide, zero_after, zeros
from jaxckpt.rewrites.tiling.passes import Passes
from jaxckpt.types import PyTree, Value


class _Rows(NamedTuple):
    """What the forward pass makes for each query.

    Attributes:
        peaks: Its largest score. Its sum stays apart, as a mask's fill would swallow that.
    """

    result: Value
    peaks: Value
    sums: Value


def share_visited(attention: Attention, sizes: Sequence[int]) -> float:
    """An estimate of the share of the blocks that run."""
    if not attention.skips:
        return 1.0
    return min(attention.visibility.share + sum(sizes) / (2 * attention.lengths[1]), 1.0)


def waits_for_host(attention: Attention, sizes: Sequence[int]) -> bool:
    """Whether the number of blocks is known only at run time."""
    return sizes[1] < attention.lengths[1] and not is_known_ahead(attention.visibility)


def sums_rows_apart(attention: Attention) -> bool:
    """Whether the backward pass goes over the blocks twice, as it does in half precision."""
    mix = attention.mix.queries.program
    made = (mix.avals[v] for node in mix.nodes for v in (*node.inputs, *node.outputs))
    return any(is_float(aval) and aval.dtype.itemsize < 4 for aval in made)


class Blocks:
    """A function of the attention's operands, with `sizes` queries and keys in a block."""

    def __init__(self, attention: Attention, sizes: Sequence[int]) -> None:
        self._attention = attention
        self._queries, self._keys = map(Axis, attention.lengths, sizes)
        self._scores, self._mix = attention.scores.block(sizes[0]), attention.mix.block(sizes[0])
        self._all = np.ones((self._queries.count, self._keys.count), bool)
        self._expected = math.ceil(share_visited(attention, sizes) * self._all.size)
        # The blocks that run, or None if they depend on an input.
        self._live = None if waits_for_host(attention, sizes) else self._all
        if self._live is not None and attention.skips and self._keys.count > 1:
            self._live = live_blocks(attention.visibility, self._queries, self._keys, ())
        mix = attention.mix.queries.program
        self._weights, self._result = mix.avals[mix.inputs[0]], mix.avals[mix.outputs[0]]
        self._dtype = wide(self._weights.dtype)
        # The rows of the scores, and of the result, as the queries cut them.
        self._in_scores, self._in_result = Mapped(attention.dims[0]), attention.result_rows
        # A block's weights are not yet divided by their sum, which float16 has no room for.
        is_short = any(mix.avals[v].dtype == np.float16 for n in mix.nodes for v in n.outputs)
        self._headroom = 2.0 ** math.ceil(math.log2(sizes[1])) if is_short else 1.0

    def __call__(self, *args: Value) -> list[Value]:
        return Passes(self._attention, self.forward, self.backward, self._queries.size)(*args)[:1]

    def forward(self, args: Sequence[Value]) -> list[Value]:
        """Returns the result, each row's peak and sum, and if needed which blocks ran."""
        result, peaks, sums, *ran = self._swept(args)
        if self._attention.drops_weights and self._attention.may_score_minus_infinity:
            result = self._with_blind_rows(args, _Rows(result, peaks, sums))
        return [result + self._spoilt(args) if self._attention.skips else result, peaks, sums, *ran]

    def _spoilt(self, args: Sequence[Value]) -> Value:
        """Returns zeros, or the NaN that a weight of 0 makes of a value which is not finite."""
        attention, length = self._attention, self._keys.length
        tile = Tile(self._queries.length, 1, 1, np.int32(0))
        for_mix = attention.inputs(self._rows_of(tile, args))[1]
        row = self._weights.update(shape=tile.shape(self._weights.shape, self._in_scores))
        weights = zeros_of(row) + 1 / length
        return 0 * run_tile(attention.mix.queries, tile, [weights, *for_mix])[0]

    def _with_blind_rows(self, args: Sequence[Value], rows: _Rows) -> Value:
        """Mixes NaN weights for queries whose scores are all -inf. The model may drop those."""

        def enter(index: Value, result: Value) -> PyTree:
            tile = self._queries.tile(index)
            total = jnp.zeros_like(tile.cut(result, self._in_result))
            return (tile, self._rows_of(tile, args)), total

        def block(given: PyTree, place: Value, total: Value, result: Value) -> PyTree:
            for_scores, for_mix = self._attention.inputs(self._cut(given[1], place))
            weights = jnp.full_like(self._scored(given[0], place, for_scores), np.nan)
            return total + self._mixed(given[0], place, weights, for_mix), result

        def leave(given: PyTree, total: Value, result: Value) -> Value:
            is_blind = self._as_result(given[0].cut(rows.sums, self._in_scores) == 0, total) != 0
            seeing = given[0].cut(result, self._in_result)
            return given[0].paste(result, jnp.where(is_blind, total, seeing), self._in_result)

        again = functools.partial(Sweep(enter, block, leave).over, self._all)
        return _rarely(for_any_example((rows.sums == 0).any()), again, lambda x: x, rows.result)

    def _swept(self, args: Sequence[Value]) -> list[Value]:
        """A query that has met only hidden keys weighs them all alike, so it needs every block."""
        sweep, zero = self._forward_sweep(args), zero_after(args)
        each_row = lax.slice_in_dim(zeros_of(self._weights), 0, 1, axis=self._attention.dims[1])
        sums = jnp.zeros_like(each_row, self._dtype) + zero.astype(self._dtype)
        lowest = sums + jnp.finfo(self._dtype).min
        rows = _Rows(zeros(self._result, self._result.dtype, zero), lowest, sums)
        if self._live is None:
            inputs = self._attention.inputs(args)[0]
            live = live_blocks(self._attention.visibility, self._queries, self._keys, inputs)

            def once(_: Value, carry: PyTree) -> PyTree:
                rows, waiting, done = carry
                rows = sweep.over(waiting, rows, math.ceil(self._expected / 2))
                done |= waiting
                return rows, jnp.broadcast_to(self._missed(rows, done)[:, None], done.shape), done

            rows, _, done = repeat(2, once, (rows, for_any_example(live), ~self._all))
            return [*rows, done]
        rows = sweep.over(self._live, rows)
        if not self._may_miss:
            return list(rows)
        missed = self._missed(rows, self._live).any()
        return [*_rarely(missed, lambda x: sweep.over(self._all, x), lambda x: x, rows), missed]

    def backward(
        self, args: Sequence[Value], kept: Sequence[Value], cotangent: Value, moving: Sequence[int]
    ) -> list[Value]:
        """Returns the gradients of the operands at the positions `moving`."""
        rows = _Rows(*kept[:3])
        zero, states = zero_after([cotangent]), self._attention.states
        avals = {i: jax.typeof(args[i]) for i in moving}
        grads = {
            i: zeros(x, x.dtype if states[i][0] else wide(x.dtype), zero) for i, x in avals.items()
        }

        def over(live: Value, grads: PyTree) -> PyTree:
            means = self._means(args, rows, cotangent, live)
            sweep = self._backward_sweep(args, rows, means, cotangent, moving)
            return sweep.over(live, grads, self._expected)

        if self._live is None:
            grads = over(for_any_example(kept[3]), grads)
        elif self._may_miss:
            every, few = (functools.partial(over, live) for live in (self._all, self._live))
            grads = _rarely(for_any_example(kept[3]), every, few, grads)
        else:
            grads = over(self._live, grads)
        return [grads[i].astype(avals[i].dtype) for i in moving]

    @property
    def _may_miss(self) -> bool:
        """Whether blocks that are known ahead may leave some query with hidden keys alone."""
        path, visibility = self._attention.path, self._attention.visibility
        # Every query sees some key of a band, unless something else hides that.
        is_band = not (visibility.others or path.biases or path.obstacle) and all(
            factor.term.is_static and factor.term.is_pairwise and factor in path.hiding
            for mask in path.masks
            for factor in mask.factors
        )
        return not (is_band or self._live is None or self._live.all())

    def _missed(self, rows: _Rows, done: Value) -> Value:
        """Returns whether each tile of queries has one that needs a block which has not run."""
        is_blind = rows.peaks < self._attention.path.hidden / 2
        others = [dim for dim in range(is_blind.ndim) if dim != self._in_scores.dim]
        flags, queries = is_blind.any(others), self._queries
        # The last tile writes its overlap too, so it counts those queries as its own.
        tiles = queries.any_in_tiles(flags).at[-1].set(flags[-queries.size :].any())
        return for_any_example(tiles & ~done.all(axis=1))

    def _forward_sweep(self, args: Sequence[Value]) -> Sweep:
        attention, axis = self._attention, self._attention.dims[1]

        def enter(index: Value, rows: _Rows) -> PyTree:
            tile = self._queries.tile(index)
            empty = jnp.zeros_like(tile.cut(rows.sums, self._in_scores))
            total = jnp.zeros_like(tile.cut(rows.result, self._in_result), wide(self._result.dtype))
            return (tile, self._rows_of(tile, args)), (
                total,
                empty + jnp.finfo(self._dtype).min,
                empty,
            )

        def block(given: PyTree, place: Value, state: PyTree, rows: _Rows) -> PyTree:
            (tile, parts), (total, peak, weight) = given, state
            for_scores, for_mix = attention.inputs(self._cut(parts, place))
            scores = self._scored(tile, place, for_scores)
            new = jnp.maximum(peak, scores.max(axis, keepdims=True))
            terms, fading = jnp.exp(scores - new), jnp.exp(peak - new)
            part = self._mixed(tile, place, terms / self._headroom, for_mix)
            total = total * self._as_result(fading, total) + part.astype(total.dtype)
            return (total, new, weight * fading + terms.sum(axis, keepdims=True)), rows

        def leave(given: PyTree, state: PyTree, rows: _Rows) -> _Rows:
            (tile, _), (total, peak, weight) = given, state
            result = total * self._as_result(self._headroom / weight, total)
            return _Rows(
                tile.paste(rows.result, result.astype(rows.result.dtype), self._in_result),
                tile.paste(rows.peaks, peak, self._in_scores),
                tile.paste(rows.sums, weight, self._in_scores),
            )

        return Sweep(enter, block, leave)

    def _means(self, args: Sequence[Value], rows: _Rows, cotangent: Value, live: Value) -> Value:
        """Returns each row's sum of its weights times their cotangents.

        As the mix is linear, that is also the result times its cotangent. But in half precision the
        two round apart, and offsets in keys and values multiply the gap until it swamps the
        queries' gradient. So there it takes a sweep of its own.
        """
        if not sums_rows_apart(self._attention):
            products = rows.result.astype(self._dtype) * cotangent.astype(self._dtype)
            return self._as_scores(products, rows.peaks)

        def enter(index: Value, means: Value) -> PyTree:
            tile = self._queries.tile(index)
            peak, weight = (tile.cut(x, self._in_scores) for x in rows[1:])
            given = self._rows_of(tile, args), tile.cut(cotangent, self._in_result)
            return (tile, *given, peak, 1 / weight), jnp.zeros_like(weight)

        def block(given: PyTree, place: Value, total: Value, means: Value) -> PyTree:
            tile, parts, seed, peak, inverse = given
            for_scores, for_mix = self._attention.inputs(self._cut(parts, place))
            weights = jnp.exp(self._scored(tile, place, for_scores) - peak) * inverse
            (of_weights,) = jax.vjp(lambda w: self._mixed(tile, place, w, for_mix), weights)[1](
                seed
            )
            terms = weights * self._rounded(of_weights)
            return total + terms.sum(self._attention.dims[1], keepdims=True), means

        def leave(given: PyTree, total: Value, means: Value) -> Value:
            return given[0].paste(means, total, self._in_scores)

        return Sweep(enter, block, leave).over(live, jnp.zeros_like(rows.sums), self._expected)

    def _backward_sweep(
        self,
        args: Sequence[Value],
        rows: _Rows,
        means: Value,
        cotangent: Value,
        moving: Sequence[int],
    ) -> Sweep:
        attention, states = self._attention, self._attention.states
        overlaps = self._queries.length % self._queries.size > 0

        def enter(index: Value, grads: dict[int, Value]) -> PyTree:
            tile = self._queries.tile(index)
            parts = self._rows_of(tile, args)
            peak, weight, mean = (tile.cut(x, self._in_scores) for x in (*rows[1:], means))
            seed = tile.cut(cotangent, self._in_result)
            seed = self._queries.without_overlap(seed, index, self._in_result.dim, 0)
            mean = self._queries.without_overlap(mean, index, self._in_scores.dim, 0)
            # An overlap's cotangent is zero, so it keeps what the tile before has written there.
            own = {
                i: tile.cut(grads[i], states[i][0]) if overlaps else jnp.zeros_like(parts[i])
                for i in moving
                if states[i][0]
            }
            own = {i: x.astype(wide(x.dtype)) for i, x in own.items()}
            return (tile, parts, seed, peak, 1 / weight, mean), own

        def block(given: PyTree, place: Value, own: PyTree, grads: PyTree) -> PyTree:
            tile, parts, seed, peak, inverse, mean = given
            parts = self._cut(parts, place)

            def inputs(needs_grad: dict[int, Value]) -> tuple[list[Value], list[Value]]:
                return attention.inputs([needs_grad.get(i, x) for i, x in enumerate(parts)])

            needs_grad = {i: parts[i] for i in moving}
            scores, to_scores = jax.vjp(
                lambda x: self._scored(tile, place, inputs(x)[0]), needs_grad
            )
            weights = jnp.exp(scores - peak) * inverse
            _, to_mix = jax.vjp(
                lambda w, x: self._mixed(tile, place, w, inputs(x)[1]), weights, needs_grad
            )
            of_weights, from_mix = to_mix(seed)
            (from_scores,) = to_scores(weights * (self._rounded(of_weights) - mean))
            keys, totals = self._keys.tile(place), grads | own
            totals = {
                i: _added(keys, totals[i], from_scores[i] + from_mix[i], states[i][1])
                for i in moving
            }
            return {i: totals[i] for i in own}, totals | {i: grads[i] for i in own}

        def leave(given: PyTree, own: PyTree, grads: PyTree) -> PyTree:
            return grads | {
                i: given[0].paste(grads[i], x.astype(grads[i].dtype), states[i][0])
                for i, x in own.items()
            }

        return Sweep(enter, block, leave)

    def _rounded(self, of_weights: Value) -> Value:
        """Rounds the weights' cotangent as its matmul does. XLA may skip that in only one sweep."""
        mix = self._attention.mix.queries.program
        read = [mix.avals[v].dtype for n in mix.nodes if n.is_a(Op.MATMUL) for v in n.inputs]
        info = jnp.finfo(jnp.result_type(*read) if read else of_weights.dtype)
        return lax.reduce_precision(of_weights, 8, info.nmant) if info.bits < 32 else of_weights

    def _rows_of(self, tile: Tile, args: Sequence[Value]) -> list[Value]:
        return [tile.cut(x, s) for x, (s, _) in zip(args, self._attention.states, strict=True)]

    def _cut(self, parts: Sequence[Value], place: Value) -> list[Value]:
        tile = self._keys.tile(place)
        return [tile.cut(x, s) for x, (_, s) in zip(parts, self._attention.states, strict=True)]

    def _scored(self, tile: Tile, place: Value, inputs: Sequence[Value]) -> Value:
        scores = self._scores(tile, self._keys.tile(place), inputs).astype(self._dtype)
        return self._keys.without_overlap(scores, place, self._attention.dims[1], -np.inf)

    def _mixed(self, tile: Tile, place: Value, weights: Value, inputs: Sequence[Value]) -> Value:
        return self._mix(
            tile, self._keys.tile(place), [weights.astype(self._weights.dtype), *inputs]
        )

    def _as_result(self, each_row: Value, like: Value) -> Value:
        """A number for each row of the scores, laid out to multiply the result."""
        rows = sorted(self._attention.rows.items(), key=lambda pair: pair[1])
        order = [dim for dim, _ in rows]
        order += [dim for dim in range(each_row.ndim) if dim not in order]
        shape = [
            n if dim in self._attention.rows.values() else 1 for dim, n in enumerate(like.shape)
        ]
        return each_row.transpose(order).reshape(shape).astype(like.dtype)

    def _as_scores(self, x: Value, like: Value) -> Value:
        """The sum of what each row of the scores has in an array like the result."""
        places = [self._attention.rows[dim] for dim in sorted(self._attention.rows)]
        others = [dim for dim in range(x.ndim) if dim not in places]
        return x.sum(others, keepdims=True).transpose([*places, *others]).reshape(like.shape)


def _rarely(
    condition: Value, rare: Callable[..., PyTree], usual: Callable[..., PyTree], x: PyTree
) -> PyTree:
    with jax.named_scope(params.RARE_BRANCH):
        return lax.cond(condition, rare, usual, x)


def _added(tile: Tile, total: Value, part: Value, state: State) -> Value:
    new = tile.cut(total, state) + part.astype(total.dtype)
    return tile.paste(total, new, state) if isinstance(state, Mapped) else new
