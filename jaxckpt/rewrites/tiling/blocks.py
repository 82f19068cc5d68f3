"""Runs attention on blocks of queries and keys, so that the square of scores is never in memory.

The softmax is taken online (Milakov and Gimelshein, 2018), and the backward pass recomputes each
block from its rows' maximum and sum, as in FlashAttention (Dao et al., 2022). Blocks that a mask
hides wholly are skipped. A query that sees no key is called blind. It gets the result that plain
attention gives it, at the cost of more blocks.
"""

import copy
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxckpt.ir import params
from jaxckpt.ir.axes.loop import repeat, wide, zero_after, zeros
from jaxckpt.ir.axes.states import Mapped, State
from jaxckpt.ir.axes.tiles import Tile, run_tile
from jaxckpt.ir.derivatives import zeros_of
from jaxckpt.ir.opaque import for_any_example
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import is_float
from jaxckpt.rewrites.tiling.attention import Attention
from jaxckpt.rewrites.tiling.block_order import BlockRow, TiledAxis, live_blocks, sweep
from jaxckpt.rewrites.tiling.masks.score_ops import computes_in_float16
from jaxckpt.rewrites.tiling.masks.terms import KEYS, QUERIES
from jaxckpt.rewrites.tiling.passes import AttentionPasses, replaced
from jaxckpt.rewrites.tiling.sequence import pinned
from jaxckpt.rewrites.tiling.stripes import Gathering
from jaxckpt.rewrites.tiling.trade import Trade, trades_of
from jaxckpt.types import PyTree, Value


class _Totals(NamedTuple):
    """What the forward pass computes for each query.

    Attributes:
        peaks: The query's largest score.
        sums: The sum of its exponentials, after the peak is taken off. One log-sum-exp would not do
            for both, as a peak as low as a mask's fill would round the sum away.
    """

    result: Value
    peaks: Value
    sums: Value


def share_visited(attention: Attention, sizes: Sequence[int]) -> float:
    """Estimates the share of all blocks that run, if each has `sizes` queries and keys."""
    if not attention.skips:
        return 1.0
    return min(attention.visibility.share + sum(sizes) / (2 * attention.lengths[1]), 1.0)


def waits_for_host(attention: Attention, sizes: Sequence[int]) -> bool:
    """Returns whether the number of blocks is known only at run time, which stalls a GPU."""
    return sizes[1] < attention.lengths[1] and not attention.visibility.is_known_ahead


def sweeps_twice(attention: Attention) -> bool:
    """Returns whether the backward pass goes over the blocks twice, as in half precision."""
    mix = attention.mix.program
    made = (mix.avals[v] for node in mix.nodes for v in (*node.inputs, *node.outputs))
    return any(is_float(aval) and aval.dtype.itemsize < 4 for aval in made)


def way_for_blocks(attention: Attention) -> Trade | Gathering | None:
    """Picks how blocks cross a sharded sequence. All ways have even work, so bytes decide."""
    if attention.sequence is None:
        return None
    ways: list[Trade | Gathering] = [*trades_of(attention), Gathering.of(attention)]
    return min(ways, key=lambda way: way.traffic)


class Blocks:
    """A differentiable function of an attention's operands that runs it block by block.

    A block has `sizes[0]` queries and `sizes[1]` keys. If a sharded sequence's keys are gathered,
    each device takes its share of every block's queries. A `trade` overrides the choice of a way.
    """

    def __init__(
        self, attention: Attention, sizes: Sequence[int], trade: Trade | None = None
    ) -> None:
        self._attention, self._way = attention, trade or way_for_blocks(attention)
        self._shares = self._way.shares if isinstance(self._way, Gathering) else None
        # The tiles of all queries, and those of the queries that one device takes.
        self._all_queries, self._keys = map(TiledAxis, attention.lengths, sizes)
        self._queries, first = self._all_queries, Tile(*self._all_queries, 1, 0)
        if shares := self._shares:
            length, devices = shares.length, shares.sequence.devices
            self._queries = TiledAxis(shares.each, math.ceil(sizes[0] / devices))
            self._all_queries = TiledAxis(length, min(devices * self._queries.size, length))
            first = shares.tile(self._queries.size)
        # Where `_on` has set them: the device that runs these blocks, and the gathered operands.
        self._device: Value = None
        self._gathered: Sequence[Value] = ()
        self._scores, self._mix = attention.scores.block(first), attention.mix.block(first)
        self._all = np.ones((self._queries.count, self._keys.count), bool)
        self._expected = math.ceil(share_visited(attention, sizes) * self._all.size)
        # The blocks that run, or None if they depend on an input.
        self._live = None if waits_for_host(attention, sizes) else self._all
        if self._live is not None and attention.skips and self._keys.count > 1:
            self._live = live_blocks(attention.visibility, self._all_queries, self._keys)
        mix = attention.mix.program
        # Where the queries' axis lies in the scores, and in the result.
        self._in_scores, self._in_result = Mapped(attention.dims[QUERIES]), attention.result_rows
        own = Tile(self._all_queries.length, self._queries.length, 1, 0)
        weights, result = mix.avals[mix.inputs[0]], mix.avals[mix.outputs[0]]
        self._weights = weights.update(shape=own.shape(weights.shape, self._in_scores))
        self._result = result.update(shape=own.shape(result.shape, self._in_result))
        self._dtype = wide(weights.dtype)
        # A block's weights are not yet divided by their sum, which float16 has no room for.
        self._headroom = 2.0 ** math.ceil(math.log2(sizes[1])) if computes_in_float16(mix) else 1.0

    def __call__(self, *args: Value) -> list[Value]:
        passes = AttentionPasses(self._attention, self.forward, self.backward, self._queries.size)
        return self._way.around(passes.__call__, args) if self._way else passes(*args)[:1]

    def forward(self, args: Sequence[Value]) -> list[Value]:
        """Returns the result, each row's peak and sum, and, if that can vary, which blocks ran."""
        way = self._way
        if way is None:
            return self._forward(args)
        if isinstance(way, Trade):
            # XLA would otherwise hand the backward pass the result that was traded back.
            result, *kept = self._forward(way.traded(args))
            return [pinned(result, way.result), *kept]
        whole = way.whole(args)
        result, *kept = way.mapped(lambda device, own: self._on(device, whole)._forward(own), args)
        return [way.result(result), *kept]

    def backward(
        self, args: Sequence[Value], kept: Sequence[Value], cotangent: Value, wrt: Sequence[int]
    ) -> list[Value]:
        """Returns the gradients of the operands at positions `wrt`. `kept` is from `forward`."""
        way = self._way
        if not isinstance(way, Gathering):
            return self._backward(way.traded(args) if way else args, kept, cotangent, wrt)
        kept = [way.dealt_result(kept[0]), *kept[1:]]
        grads = way.mapped(
            lambda device, *own: self._on(device)._backward(*own, wrt),  # type: ignore[call-arg]
            args,
            kept,
            way.dealt_result(cotangent),
        )
        return list(map(way.gradient, grads, wrt))

    def _on(self, device: Value, gathered: Sequence[Value] = ()) -> Self:
        """Returns the blocks of one device. The `gathered` operands show which blocks are live."""
        own = copy.copy(self)
        own._device, own._gathered = device, gathered
        return own

    def _forward(self, args: Sequence[Value]) -> list[Value]:
        result, peaks, sums, *ran = self._online_softmax(args)
        if self._attention.drops_weights and self._attention.may_score_minus_infinity:
            again = partial(sweep, partial(self._nan_row, args, sums), self._all)
            result = _rarely(for_any_example((sums == 0).any()), again, lambda x: x, result)
        if self._attention.skips:
            result += self._nan_from_values(args)
        return [result, peaks, sums, *ran]

    def _nan_from_values(self, args: Sequence[Value]) -> Value:
        """Returns zeros, with NaN where plain attention would multiply 0 by a non-finite value.

        Plain attention does that for hidden keys too, whose blocks are skipped here.
        """
        attention, tile = self._attention, Tile(self._queries.length, 1, 1, np.int32(0))
        for_mix = attention.inputs(attention.cut(tile, args, QUERIES))[1]
        row = self._weights.update(shape=tile.shape(self._weights.shape, self._in_scores))
        weights = zeros_of(row) + 1 / self._keys.length
        first = Tile(self._all_queries.length, 1, 1, tile.start)
        return 0 * run_tile(attention.mix.queries, first, [weights, *for_mix])[0]

    def _nan_row(self, args: Sequence[Value], sums: Value, index: Value, result: Value) -> BlockRow:
        """Mixes NaN weights for queries whose scores are all -inf, as the model may drop those."""
        tile = self._queries.tile(index)
        initial = jnp.zeros_like(tile.cut(result, self._in_result))
        parts = self._attention.cut(tile, args, QUERIES)

        def block(column: Value, total: Value, result: Value) -> PyTree:
            operands = self._cut_keys(parts, column)
            weights = jnp.full_like(self._scored(tile, column, operands), np.nan)
            return total + self._mixed(tile, column, weights, operands), result

        def finish(total: Value, result: Value) -> Value:
            is_blind = self._as_result(tile.cut(sums, self._in_scores) == 0, total) != 0
            merged = jnp.where(is_blind, total, tile.cut(result, self._in_result))
            return tile.paste(result, merged, self._in_result)

        return BlockRow(initial, block, finish)

    def _online_softmax(self, args: Sequence[Value]) -> list[Value]:
        """Runs the live blocks, and then the rest for each query that has met only hidden keys.

        Such a query weighs all keys alike under a finite fill, so it needs every block.
        """
        run = partial(sweep, partial(self._forward_row, args))
        zero = zero_after(args)
        each_row = lax.slice_in_dim(zeros_of(self._weights), 0, 1, axis=self._attention.dims[KEYS])
        sums = jnp.zeros_like(each_row, self._dtype) + zero.astype(self._dtype)
        lowest = sums + jnp.finfo(self._dtype).min
        rows = _Totals(zeros(self._result, self._result.dtype, zero), lowest, sums)
        if self._live is None:
            inputs = self._attention.inputs(self._gathered or args)[0]
            live = live_blocks(self._attention.visibility, self._all_queries, self._keys, inputs)

            def once(_: Value, carry: PyTree) -> PyTree:
                rows, waiting, done = carry
                rows = run(waiting, rows, math.ceil(self._expected / 2))
                done |= waiting
                return rows, jnp.broadcast_to(self._missed(rows, done)[:, None], done.shape), done

            rows, _, done = repeat(2, once, (rows, for_any_example(live), ~self._all))
            return [*rows, done]
        rows = run(self._live, rows)
        if not self._may_miss:
            return list(rows)
        missed = self._missed(rows, self._live).any()
        return [*_rarely(missed, lambda x: run(self._all, x), lambda x: x, rows), missed]

    def _backward(
        self, args: Sequence[Value], kept: Sequence[Value], cotangent: Value, wrt: Sequence[int]
    ) -> list[Value]:
        rows = _Totals(*kept[:3])
        zero, states = zero_after([cotangent]), self._attention.states
        avals = {i: jax.typeof(args[i]) for i in wrt}
        # Sums over blocks need float32. A gradient that the queries cut is summed in its own tile.
        dtypes = {i: x.dtype if states[i][QUERIES] else wide(x.dtype) for i, x in avals.items()}
        grads = {i: zeros(x, dtypes[i], zero) for i, x in avals.items()}

        def over(live: Value, grads: PyTree) -> PyTree:
            stats = rows.peaks, rows.sums, self._means(args, rows, cotangent, live)
            start_row = partial(self._backward_row, args, stats, cotangent)
            return sweep(start_row, live, grads, self._expected)

        if self._live is None:
            grads = over(for_any_example(kept[3]), grads)
        elif self._may_miss:
            every, few = (partial(over, live) for live in (self._all, self._live))
            grads = _rarely(for_any_example(kept[3]), every, few, grads)
        else:
            grads = over(self._live, grads)
        return [grads[i].astype(avals[i].dtype) for i in wrt]

    @property
    def _may_miss(self) -> bool:
        """Returns whether the blocks listed while planning may show some query only hidden keys."""
        ops, visibility = self._attention.score_ops, self._attention.visibility
        # Every query sees some key of a band, unless something else hides that.
        is_band = not (visibility.others or ops.biases or ops.unsupported) and all(
            factor.term.is_static and factor.term.is_pairwise and factor in ops.hiding
            for mask in ops.masks
            for factor in mask.factors
        )
        return not (is_band or self._live is None or self._live.all())

    def _missed(self, rows: _Totals, done: Value) -> Value:
        """Returns whether each tile of queries has one that needs a block which has not run."""
        is_blind = rows.peaks < self._attention.score_ops.hidden / 2
        others = [dim for dim in range(is_blind.ndim) if dim != self._in_scores.dim]
        flags, queries = is_blind.any(others), self._queries
        # The last tile writes its overlap too, so it counts those queries as its own.
        tiles = queries.any_in_tiles(flags).at[-1].set(flags[-queries.size :].any())
        return for_any_example(tiles & ~done.all(axis=1))

    def _forward_row(self, args: Sequence[Value], index: Value, rows: _Totals) -> BlockRow:
        """Keeps a running result, maximum and sum, and rescales them as the maximum grows."""
        tile, axis = self._queries.tile(index), self._attention.dims[KEYS]
        empty = jnp.zeros_like(tile.cut(rows.sums, self._in_scores))
        total = jnp.zeros_like(tile.cut(rows.result, self._in_result), wide(self._result.dtype))
        parts = self._attention.cut(tile, args, QUERIES)

        def block(column: Value, own: _Totals, rows: _Totals) -> PyTree:
            operands = self._cut_keys(parts, column)
            scores = self._scored(tile, column, operands)
            peaks = jnp.maximum(own.peaks, scores.max(axis, keepdims=True))
            terms, fading = jnp.exp(scores - peaks), jnp.exp(own.peaks - peaks)
            part = self._mixed(tile, column, terms / self._headroom, operands)
            total = own.result * self._as_result(fading, own.result) + part.astype(own.result.dtype)
            return _Totals(total, peaks, own.sums * fading + terms.sum(axis, keepdims=True)), rows

        def finish(own: _Totals, rows: _Totals) -> _Totals:
            result = own.result * self._as_result(self._headroom / own.sums, own.result)
            own = own._replace(result=result.astype(rows.result.dtype))
            states = self._in_result, self._in_scores, self._in_scores
            return _Totals(*map(tile.paste, rows, own, states))

        return BlockRow(_Totals(total, empty + jnp.finfo(self._dtype).min, empty), block, finish)

    def _means(self, args: Sequence[Value], rows: _Totals, cotangent: Value, live: Value) -> Value:
        """Returns each row's sum of its weights times their cotangents.

        As the mix is linear, that is also the result times its cotangent. But in half precision the
        two round apart, and offsets in keys and values multiply the gap until it swamps the
        queries' gradient. So there it takes a sweep of its own.
        """
        if not sweeps_twice(self._attention):
            terms = rows.result.astype(self._dtype) * cotangent.astype(self._dtype)
            return self._as_scores(terms, rows.peaks)

        def start_row(index: Value, means: Value) -> BlockRow:
            tile = self._queries.tile(index)
            peaks, sums = (tile.cut(x, self._in_scores) for x in rows[1:])
            parts = self._attention.cut(tile, args, QUERIES)
            of_result, inverse = tile.cut(cotangent, self._in_result), 1 / sums

            def block(column: Value, total: Value, means: Value) -> PyTree:
                operands = self._cut_keys(parts, column)
                weights = jnp.exp(self._scored(tile, column, operands) - peaks) * inverse
                _, to_mix = jax.vjp(lambda w: self._mixed(tile, column, w, operands), weights)
                terms = weights * self._rounded(*to_mix(of_result))
                return total + terms.sum(self._attention.dims[KEYS], keepdims=True), means

            initial = jnp.zeros_like(sums)
            return BlockRow(initial, block, lambda own, x: tile.paste(x, own, self._in_scores))

        return sweep(start_row, live, jnp.zeros_like(rows.sums), self._expected)

    def _backward_row(
        self, args: Sequence[Value], stats: PyTree, cotangent: Value, index: Value, grads: PyTree
    ) -> BlockRow:
        """Recomputes each block's weights, and adds its share to `grads`, a dict by operand.

        `stats` are each query's peak and sum, and what `_means` gives for it.
        """
        tile, states = self._queries.tile(index), self._attention.states
        parts = self._attention.cut(tile, args, QUERIES)
        peaks, sums, mean = (tile.cut(x, self._in_scores) for x in stats)
        of_result = tile.cut(cotangent, self._in_result)
        of_result = self._queries.without_overlap(of_result, index, self._in_result.dim, 0)
        mean = self._queries.without_overlap(mean, index, self._in_scores.dim, 0)
        cuts = {i: states[i][QUERIES] for i in grads if states[i][QUERIES]}
        if self._queries.length % self._queries.size:
            # An overlap's cotangent is zero, so it keeps what the tile before has written there.
            initial = {i: tile.cut(grads[i], state) for i, state in cuts.items()}
        else:
            initial = {i: jnp.zeros_like(parts[i]) for i in cuts}
        initial, inverse = {i: x.astype(wide(x.dtype)) for i, x in initial.items()}, 1 / sums

        def block(column: Value, own: PyTree, grads: PyTree) -> PyTree:
            operands = self._cut_keys(parts, column)
            wrt, merged = {i: operands[i] for i in grads}, partial(replaced, operands)
            scores, to_scores = jax.vjp(lambda x: self._scored(tile, column, merged(x)), wrt)
            weights = jnp.exp(scores - peaks) * inverse
            _, to_mix = jax.vjp(lambda w, x: self._mixed(tile, column, w, merged(x)), weights, wrt)
            of_weights, from_mix = to_mix(of_result)
            (from_scores,) = to_scores(weights * (self._rounded(of_weights) - mean))
            keys, totals = self._keys.tile(column), grads | own
            for i in grads:
                totals[i] = _added(keys, totals[i], from_scores[i] + from_mix[i], states[i][KEYS])
            return {i: totals[i] for i in own}, totals | {i: grads[i] for i in own}

        def finish(own: PyTree, grads: PyTree) -> PyTree:
            new = {i: tile.paste(grads[i], own[i].astype(grads[i].dtype), cuts[i]) for i in own}
            return grads | new

        return BlockRow(initial, block, finish)

    def _rounded(self, of_weights: Value) -> Value:
        """Rounds the weights' cotangent as its matmul does. XLA may skip that in only one sweep."""
        mix = self._attention.mix.program
        read = [mix.avals[v].dtype for n in mix.nodes if n.is_a(Op.MATMUL) for v in n.inputs]
        info = jnp.finfo(jnp.result_type(*read) if read else of_weights.dtype)
        return lax.reduce_precision(of_weights, 8, info.nmant) if info.bits < 32 else of_weights

    def _cut_keys(self, parts: Sequence[Value], column: Value) -> list[Value]:
        return self._attention.cut(self._keys.tile(column), parts, KEYS)

    def _scored(self, tile: Tile, column: Value, operands: Sequence[Value]) -> Value:
        """Returns one block's scores, with -inf for the keys that the block before has covered."""
        inputs = self._attention.inputs(operands)[0]
        scores = self._scores(self._place(tile), self._keys.tile(column), inputs)
        scores = scores.astype(self._dtype)
        return self._keys.without_overlap(scores, column, self._attention.dims[KEYS], -np.inf)

    def _mixed(self, tile: Tile, column: Value, weights: Value, operands: Sequence[Value]) -> Value:
        """Returns what one block with these weights adds to the result."""
        keys, inputs = self._keys.tile(column), self._attention.inputs(operands)[1]
        return self._mix(self._place(tile), keys, [weights.astype(self._weights.dtype), *inputs])

    def _place(self, tile: Tile) -> Value:
        """Returns where a tile's first query lies in the whole sequence."""
        return self._shares.place(self._device, tile.start) if self._shares else tile.start

    def _as_result(self, each_row: Value, like: Value) -> Value:
        """Lays out one number for each row of the scores so that it can multiply the result."""
        rows = self._attention.rows
        order = sorted(rows, key=rows.__getitem__)
        order += [dim for dim in range(each_row.ndim) if dim not in rows]
        shape = [n if dim in rows.values() else 1 for dim, n in enumerate(like.shape)]
        return each_row.transpose(order).reshape(shape).astype(like.dtype)

    def _as_scores(self, x: Value, like: Value) -> Value:
        """Sums an array in the result's layout to one number for each row of the scores."""
        places = [self._attention.rows[dim] for dim in sorted(self._attention.rows)]
        others = [dim for dim in range(x.ndim) if dim not in places]
        return x.sum(others, keepdims=True).transpose([*places, *others]).reshape(like.shape)


def _rarely(condition: Value, rare: Callable, usual: Callable, x: PyTree) -> PyTree:
    """Runs `lax.cond`, in a scope which tells cost estimates that `rare` seldom runs."""
    with jax.named_scope(params.RARE_BRANCH):
        return lax.cond(condition, rare, usual, x)


def _added(tile: Tile, total: Value, part: Value, state: State) -> Value:
    """Adds `part` to one tile of `total`, or to all of it if `state` does not cut it."""
    new = tile.cut(total, state) + part.astype(total.dtype)
    return tile.paste(total, new, state) if isinstance(state, Mapped) else new
