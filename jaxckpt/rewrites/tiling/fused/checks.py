"""Reads a batch's mask at run time, and checks all that a kernel's result rests on.

A kernel drops hidden keys outright, and takes only some shapes of mask. The user's code adds or
selects a finite fill, on a mask that depends on the data. The two agree for usual batches, and the
conditions here tell which those are. A blind query is one that sees no key.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np

from jaxckpt.ir.axes.states import Mapped, State
from jaxckpt.ir.axes.tiles import Tile
from jaxckpt.rewrites.tiling.fused.call import Blind
from jaxckpt.rewrites.tiling.fused.problem import BatchMask, FusedKernel, Operands
from jaxckpt.rewrites.tiling.fused.seen import as_array, runs_of, with_blind
from jaxckpt.rewrites.tiling.fused.standard import StandardAttention
from jaxckpt.rewrites.tiling.masks.factors import Factor, among
from jaxckpt.rewrites.tiling.masks.score_ops import ScoreOps
from jaxckpt.rewrites.tiling.masks.terms import QUERIES, Inputs
from jaxckpt.rewrites.tiling.sequence import pinned
from jaxckpt.types import Value

# A score this far below its row's largest has a weight of zero in float32.
_UNDERFLOW = 110.0
# An added fill swallows a score that is this share of it, and one this low swallows any.
_SWALLOWED, _SWALLOWS_ALL = 2.0**-26, -1e20
# Beyond this, a kernel's log-sum-exp has no digits left for the sum.
_LARGEST_BIAS = 1e5


def blind_rule(ops: ScoreOps) -> Blind | None:
    """Returns how the masks treat a query that sees no key, or None if that has no closed form."""
    fills = {fill for mask in ops.masks for fill in mask.fills or [math.nan]}
    if len(fills) != 1 or not math.isfinite(*fills):
        return None
    if not any(mask.adds for mask in ops.masks):
        return None if ops.bias_is_last else "selected"
    return "added" if len(ops.masks) == 1 and not (ops.biases or ops.cap) else None


def fallbacks(standard: StandardAttention, kernel: FusedKernel) -> list[str]:
    """Lists, as clauses for the plan, the usual batches that fail the checks for a kernel."""
    problem, found = standard.problem, []
    if problem.pairs and not kernel.is_dense(problem):
        found.append(kernel.unfit_pairs)
    elif problem.padding and not kernel.is_dense(problem) and not kernel.takes_any_padding:
        found.append("its padding lies between tokens")
    if standard.visibility.others and blind_rule(standard.attention.score_ops) is None:
        found.append("some query sees no key")
    return found


def read_mask(
    standard: StandardAttention, slots: Sequence[Value], is_dense: bool, runs: Sequence[Value] = ()
) -> tuple[BatchMask, list[Value]]:
    """Computes a batch's mask in a kernel's terms, and the conditions for that to be right.

    Args:
        slots: The attention's operands.
        is_dense: Whether the kernel takes a square array rather than a run of keys for each query.
        runs: The starts and ends of those runs, if the forward pass has worked them out already.
    """
    others, inputs = standard.visibility.others, standard.attention.inputs(slots)[0]
    if not others:
        return BatchMask(), []
    x, conditions = standard.operands(slots), list[Value]()
    like, length = _zero_for_each_place(x.q), x.k.shape[1]
    vectors = [factor for factor in others if not factor.term.is_pairwise]
    pairs = [factor for factor in others if factor.term.is_pairwise]

    def shown(
        factors: Sequence[Factor],
        checks: list[Value],
        tile: Tile | None = None,
        inputs: Inputs = inputs,
    ) -> Value:
        """Returns where all factors hold, and appends to `checks` what they only assume.

        The shape is `[batch, queries, keys]`, with 1 along each axis that they do not vary along.
        """
        arrays = {f: f.term.rows(tile, inputs) if tile else f.term.vector(inputs) for f in factors}
        mask = functools.reduce(jnp.logical_and, (f.holds(arrays[f]) for f in factors))
        checks += [among(arrays[f], f.assumed).all() for f in factors if f.assumed]
        square = standard.square._replace(shape=(*standard.square.shape[:-2], *mask.shape[-2:]))
        return square.packed_sparingly(mask)[:, 0]

    def shown_and_valid(inputs: Inputs, tile: Tile) -> tuple[Value, Value]:
        checks: list[Value] = []  # This runs in a loop, whose tracers must not reach `conditions`.
        mask = shown(pairs, checks, tile, inputs)
        return mask, functools.reduce(jnp.logical_and, checks, jnp.bool_(True))

    keys = rows = dense = None
    if of_keys := [factor for factor in vectors if QUERIES not in factor.term.axes]:
        keys = shown(of_keys, conditions)[:, 0] & (_zero_for_each_place(x.k) == 0)
    if of_queries := [factor for factor in vectors if QUERIES in factor.term.axes]:
        rows = shown(of_queries, conditions)[:, :, 0]
    if pairs and is_dense:
        dense = shown(pairs, conditions, Tile(like.shape[1], like.shape[1], 1, 0))
    elif pairs and not runs:
        own, zeros, shards = _by_queries(standard, slots, like)
        *runs, is_run = runs_of(functools.partial(shown_and_valid, own), zeros, length, shards)
        conditions.append(is_run)
    seen = BatchMask(keys, *runs)._replace(dense=dense)
    return with_blind(seen, standard.visibility.band, like, length, rows), conditions


def _by_queries(
    standard: StandardAttention, slots: Sequence[Value], like: Value
) -> tuple[Inputs, Value, int]:
    """Shards the scores' inputs and `like` so that each device reads its own queries' mask.

    The number of shards comes last. Left to itself, XLA would communicate for each tile of them.
    """
    attention, sequence = standard.attention, standard.attention.sequence
    if sequence is None:
        return attention.inputs(slots)[0], like, 1
    is_even = like.shape[1] % sequence.devices == 0
    divided = sequence if is_even else dataclasses.replace(sequence, axes=())

    def placed(x: Value, v: int, state: State) -> Value:
        split = sequence.taken_off(sequence.home(v))
        return pinned(x, divided.put_on(split, state.dim) if isinstance(state, Mapped) else split)

    own = list(map(placed, slots, attention.operands, (state for state, _ in attention.states)))
    rows = sequence.taken_off((standard.way.batch, ()))
    return attention.inputs(own)[0], pinned(like, divided.put_on(rows, 1)), divided.devices


def score_conditions(
    standard: StandardAttention, slots: Sequence[Value], seen: BatchMask
) -> Iterator[Value]:
    """Yields what must hold for hidden keys to weigh nothing, and blind queries to be known."""
    ops, x = standard.attention.score_ops, standard.operands(slots)
    # These are lazy, so that no bound is computed unless a condition needs it.
    reach = bound = functools.cache(lambda: _score_bound(x, ops))
    if x.bias is not None:
        mask = as_array(seen, standard.visibility.band, x.q.shape[1], x.k.shape[1])
        peaks = jnp.where(mask[:, None], x.bias, -np.inf).max(axis=-1)
        if seen.blind is not None:
            peaks = jnp.where(seen.blind[:, None], 0, peaks)
        # A bias that hides all of a query's keys is a mask, with blind queries of its own.
        largest = jnp.maximum(-peaks.min(), x.bias.max()).astype(np.float32)
        yield largest < min(_LARGEST_BIAS, -ops.hidden / 3)
        reach = functools.cache(lambda: bound() + largest)
    for mask in ops.masks:
        if not mask.fills:
            (factor,) = mask.factors
            given = factor.term.vector(standard.attention.inputs(slots)[0])
            is_low = given.astype(np.float32) * factor.scale < -2 * reach() - _UNDERFLOW
            yield jnp.all(jnp.where(factor.holds(given), given == 0, is_low))
        elif max(mask.fills) > ops.hidden:
            yield max(mask.fills) < -2 * reach() - _UNDERFLOW
    if seen.blind is None:
        return
    rule = blind_rule(ops)
    if rule is None:
        yield ~seen.blind.any()
    elif rule == "added" and (fill := max(ops.masks[0].fills)) > _SWALLOWS_ALL:
        blind = x._replace(q=jnp.where(seen.blind[:, :, None, None], x.q, 0))
        yield _score_bound(blind, ops) < -fill * _SWALLOWED


def _zero_for_each_place(x: Value) -> Value:
    """Returns zeros of `[batch, length]`, sharded as `x` is. Slicing fails on sharded heads."""
    return jnp.zeros_like(x.sum(axis=(2, 3)), np.int32)


def _score_bound(x: Operands, ops: ScoreOps) -> Value:
    """Bounds the size of the scores, by the Cauchy-Schwarz inequality."""
    q, k = (jnp.sqrt(jnp.square(array.astype(np.float32)).sum(-1).max()) for array in (x.q, x.k))
    return jnp.minimum(ops.scale * q * k, ops.cap or np.inf)
