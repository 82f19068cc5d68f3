"""Differentiates an objective one microbatch at a time, in one compiled loop.

The objective runs on each microbatch alone. The loop carries the weighted sums of the loss and its
gradients, and the model's changing state, and divides once at the end.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxckpt.accumulation import modes, reducers
from jaxckpt.accumulation.auxiliary import AuxCombiner
from jaxckpt.accumulation.batches import Microbatches, batch_length
from jaxckpt.accumulation.modes import GcAccumulationMode, WeightedMean
from jaxckpt.accumulation.objective import Extras, Objective, Summary, summarize
from jaxckpt.accumulation.sinks import Sink
from jaxckpt.errors import ConfigError
from jaxckpt.models.paths import lookup, named_leaves, nest, overlay
from jaxckpt.types import Arrays, Batch, Key, PyTree, Value

_EXACT = WeightedMean()


class BatchResult(NamedTuple):
    """The loss and gradients of a whole batch, with all else that the loss gave.

    Attributes:
        value: The combined loss, in float32 or wider.
        weight: The sum of the declared weights, or else the number of examples, as a float.
        aux: The combined `Loss.aux`.
        grads: A tree like `params`, in the same types.
        rest: `rest` after the last microbatch. Leaves that did not change are the ones passed in.
        extras: The same weight and aux, with only the changed leaves of `rest`.
    """

    value: jax.Array
    weight: jax.Array
    aux: PyTree
    grads: Arrays
    rest: Arrays
    extras: Extras


class _Carry(NamedTuple):
    value: jax.Array
    grads: Arrays
    aux: list[Any]
    weight: jax.Array
    divisor: jax.Array
    streams: Any
    statistics: Any
    position: jax.Array


def run_microbatches(
    objective: Objective,
    params: Arrays,
    rest: Arrays,
    batch: Batch,
    key: Key,
    *,
    microbatch_size: int,
    mode: GcAccumulationMode = _EXACT,
    summary: Summary | None = None,
    place: Callable[[Any], Any] = lambda sums: sums,
    keep_wide: bool = False,
    stacked: Sequence[int] = (),
) -> BatchResult:
    """Returns the value and gradients of `objective` on `batch`. Call it under `jax.jit`.

    Full microbatches run in one `lax.scan`, and a short last one runs after it, so `objective`
    must accept both sizes. Microbatch `i` gets `fold_in(key, i)` and the state that the one before
    left. One of weight 0 adds nothing and leaves the statistics alone. If the batch fits in one
    microbatch there is no loop and no accumulator, and `key` is passed as it is.

    Args:
        objective: From `make_objective`, perhaps wrapped.
        params: The trained arrays.
        rest: The model's other arrays.
        batch: A pytree of arrays with one row per example, and scalars.
        key: A random key, a pytree of them, or None.
        microbatch_size: The most examples in one call of `objective`.
        mode: How to combine the microbatches.
        summary: `summarize`'s result for the whole batch. Without it, an `aux` that is not all
            scalars costs one more trace of `objective`, at the whole batch's shape.
        place: Gives a tree like `params` the shardings of the accumulator.
        keep_wide: Leave accumulated gradients in float32 or wider, as more will be added to them.
        stacked: The leaves of `params` whose gradients `objective` can send to sinks. In the loop
            it gets one sink for each as further arguments, and returns them in its `Extras`.
    """
    size, length = microbatch_size, batch_length(batch)
    modes.check_capacity(mode, -(-length // size), f"A batch of {length} at microbatch_size={size}")
    if size >= length:
        differentiated = jax.value_and_grad(objective, has_aux=True)
        (value, extras), grads = differentiated(params, rest, batch, key)
        return of_whole_batch(value, extras, grads, rest, length, mode)

    # Fixed weights refer to positions, so their microbatches are the rows one would expect.
    split = Microbatches(length, size, interleave=modes.fixed_weights(mode) is None)

    @jax.jit  # So that finding the shapes and building the loop share one trace.
    def add_gradient(accumulator: Arrays, index: jax.Array, params: Arrays, *args: Any) -> Any:
        totals, structure = jax.tree.flatten(accumulator)

        def sinks(coefficient: jax.Array) -> tuple[Sink, ...]:
            return tuple(Sink(totals[i], coefficient) for i in stacked)

        def forward(params: Arrays, sinks: tuple[Sink, ...]) -> Any:
            value, extras = objective(params, *args, *sinks)
            return (value, extras.sinks), dataclasses.replace(extras, sinks=())

        # The coefficient is known only after the forward pass, which reads no sink.
        unread = sinks(reducers.as_weight(0))
        (value, _), pullback, extras = jax.vjp(forward, params, unread, has_aux=True)
        _, coefficient = _weigh(mode, extras, index, batch_length(args[1]))
        grads, filled = pullback((jnp.ones_like(value), sinks(coefficient)))
        added = reducers.add(totals, jax.tree.leaves(place(grads)), coefficient)
        for i, sink in zip(stacked, filled, strict=True):
            added[i] = sink.total
        return place(jax.tree.unflatten(structure, added)), value, extras

    def evaluate(accumulator: Arrays, state: PyTree, index: jax.Array, rows: int) -> Any:
        micro = split.take(batch, index, rows)
        return add_gradient(accumulator, index, params, state, micro, _fold(key, index))

    start, empty = jnp.zeros((), jnp.int32), place(reducers.zeros(params))
    _, value, form = jax.eval_shape(lambda: evaluate(empty, rest, start, size))
    whole_aux = form.aux
    if any(leaf.shape for leaf in jax.tree.leaves(form.aux)):
        whole_aux = (summary or summarize(objective, params, rest, batch, key)).aux
    combiner = AuxCombiner.of(form.aux, whole_aux, split)

    def advance(carry: _Carry, rows: int) -> tuple[_Carry, list[Any]]:
        state = overlay(overlay(rest, carry.streams), carry.statistics)
        grads, value, extras = evaluate(carry.grads, state, carry.position, rows)
        weight, coefficient = _weigh(mode, extras, carry.position, rows)
        return _Carry(
            value=reducers.add(carry.value, value, coefficient),
            grads=grads,
            aux=combiner.add(carry.aux, extras.aux, coefficient, weight != 0),
            weight=carry.weight + weight,
            divisor=carry.divisor + coefficient,
            streams=extras.streams,
            statistics=_statistics_after(state, extras),
            position=carry.position + 1,
        ), combiner.rows(extras.aux)

    carry = _Carry(
        value=jnp.zeros((), reducers.wide(value.dtype)),
        grads=empty,
        aux=combiner.zeros(),
        weight=reducers.as_weight(0),
        divisor=reducers.as_weight(0),
        streams=_part_of(rest, form.streams),
        statistics=_part_of(rest, form.statistics),
        position=start,
    )
    carry, full = jax.lax.scan(lambda c, _: advance(c, size), carry, length=split.count)
    short = None
    if split.remainder:
        carry, short = advance(carry, split.remainder)

    divisor = carry.divisor if mode._averages else reducers.as_weight(1)
    value = reducers.divide(carry.value, divisor)
    # XLA fuses a multiplication into the optimizer, but would store a quotient as a second copy.
    inverse = reducers.divide(reducers.as_weight(1), divisor)
    grads = jax.tree.map(lambda x: x * inverse.astype(x.dtype), carry.grads)
    aux = combiner.finish(carry.aux, divisor, split, full, short)
    extras = Extras(carry.weight, aux, carry.streams, carry.statistics, form.updates_form)
    return _result(value, grads if keep_wide else reducers.cast_like(grads, params), rest, extras)


def of_whole_batch(
    value: jax.Array,
    extras: Extras,
    grads: Arrays,
    rest: Arrays,
    length: int,
    mode: GcAccumulationMode = _EXACT,
) -> BatchResult:
    """Returns the result for a batch of `length` that ran as one. With weight 0 it is zero."""
    weight, coefficient = _weigh(mode, extras, 0, length)
    if extras.weight is not None or modes.fixed_weights(mode) is not None:
        value, grads = reducers.keep_if(coefficient != 0, (value, grads))
    # Arrays in aux stay as they are: one size cannot tell which have a row per example.
    aux = jax.tree.map(
        lambda x: x if x.shape else reducers.keep_if(coefficient != 0, x), extras.aux
    )
    statistics = _statistics_after(rest, extras)
    extras = dataclasses.replace(extras, weight=weight, aux=aux, statistics=statistics)
    return _result(value.astype(reducers.wide(value.dtype)), grads, rest, extras)


def _result(value: jax.Array, grads: Arrays, rest: Arrays, extras: Extras) -> BatchResult:
    return BatchResult(value, extras.weight, extras.aux, grads, extras.apply(rest), extras)


def _weigh(
    mode: GcAccumulationMode, extras: Extras, index: Value, rows: int
) -> tuple[jax.Array, jax.Array]:
    """Returns a microbatch's weight, and the coefficient with which it is added."""
    weight = reducers.as_weight(rows if extras.weight is None else extras.weight)
    coefficient = reducers.as_weight(mode._coefficient(index, weight))
    return weight, jnp.where(weight == 0, 0, coefficient)


def _statistics_after(rest: Arrays, extras: Extras) -> Any:
    """Returns the new statistics, or the old ones at weight 0, where padding often gives NaN."""
    if extras.weight is None:
        return extras.statistics
    before = _part_of(rest, extras.statistics)
    is_empty = reducers.as_weight(extras.weight) == 0
    return jax.tree.map(lambda old, new: jnp.where(is_empty, old, new), before, extras.statistics)


def _part_of(rest: Arrays, like: PyTree) -> Any:
    """Returns the leaves of `rest` at the paths that `like` has, as nested dicts."""
    return nest((path, lookup(rest, path)) for path, _, _ in named_leaves(like))


def _fold(key: Key, index: jax.Array) -> Any:
    try:
        return jax.tree.map(lambda one: jax.random.fold_in(one, index), key)
    except (TypeError, ValueError) as error:
        raise ConfigError(
            "key must be a key from jax.random.key, a pytree of such keys, or None."
        ) from error
