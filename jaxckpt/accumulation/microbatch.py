"""Gives a whole batch's gradients in a microbatch's memory, for a model of any framework.

This is the public wrapper of `loop`. It splits the model into arrays, and writes its state back.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxckpt import checks
from jaxckpt.accumulation.batches import BatchAxes
from jaxckpt.accumulation.loop import run_microbatches
from jaxckpt.accumulation.loss import Loss
from jaxckpt.accumulation.modes import GcAccumulationMode, WeightedMean, parse_mode
from jaxckpt.accumulation.objective import Extras, Objective, make_objective
from jaxckpt.accumulation.pinned import reason_for_change, warn_of_change
from jaxckpt.accumulation.rows import BatchAnalysis
from jaxckpt.ir.program import Program, trace
from jaxckpt.models.partition import Layout, split_model
from jaxckpt.models.paths import named_leaves
from jaxckpt.types import Arrays, Batch, Key, LossFn, Model, PyTree, Wrt

_EXACT = WeightedMean()


def microbatch_value_and_grad(
    loss_fn: LossFn,
    *,
    microbatch_size: int,
    mode: GcAccumulationMode | str = _EXACT,
    wrt: Wrt = None,
    batch_axis: PyTree = 0,
) -> Callable[..., tuple[Loss, Any]]:
    """Differentiates `loss_fn` one microbatch at a time, in one compiled loop.

    It warns if that changes the result, as it does where rows depend on each other.

    Examples:
        >>> import jax.numpy as jnp
        >>> def loss_fn(model, batch, key):
        ...     return jnp.mean(model["w"] * batch)
        >>> f = microbatch_value_and_grad(loss_fn, microbatch_size=4)
        >>> loss, grads = f({"w": jnp.ones(())}, jnp.arange(10.0))
        >>> float(loss.weight), round(float(grads["w"]), 3)
        (10.0, 4.5)

    Args:
        loss_fn: `(model, batch, key) -> Loss`, or a bare scalar, which weighs as its number of
            examples.
        microbatch_size: The most examples in one call of `loss_fn`. It need not divide the batch.
        mode: How to combine microbatches. The default gives the full batch's result for a loss
            that is a mean.
        wrt: What to train. For NNX, a filter; by default `nnx.Param`. Otherwise a function
            `(path, leaf) -> bool` or a prefix tree of bools; by default linen's "params", or all
            floating-point arrays of any other pytree.
        batch_axis: The axis that holds the rows, or a prefix of the batch's tree with one for each
            part, and None for what every microbatch takes whole.

    Returns:
        `f(model, batch, key=None) -> (Loss, grads)`. For NNX, `grads` is an `nnx.State`, and the
        model's statistics and random streams advance in place, once a microbatch. For linen, it
        is `{"params": ...}`, and `Loss.updates` has the final statistics. For any other pytree it
        is the same tree, with None for what is not trained.
    """
    checks.loss_function(loss_fn)
    size = checks.whole_number("microbatch_size", microbatch_size, minimum=1)
    parsed = parse_mode(mode)

    @functools.partial(jax.jit, static_argnums=0)
    def microbatched(
        layout: Layout, params: Arrays, rest: Arrays, batch: Batch, key: Key
    ) -> tuple[jax.Array, Extras, Any]:
        objective = make_objective(loss_fn, layout)
        axes = BatchAxes.of(batch, batch_axis)
        if size < axes.length(batch):
            _warn_if_changed(objective, (params, rest, batch, key), axes, size, parsed)
        objective, batch = axes.rows_first(objective, batch)
        result = run_microbatches(
            objective, params, rest, batch, key, microbatch_size=size, mode=parsed
        )
        return result.value, result.extras, result.grads

    def value_and_grad(model: Model, batch: Batch, key: Key = None) -> tuple[Loss, Any]:
        BatchAxes.of(batch, batch_axis).length(batch)
        layout, params, rest = split_model(model, wrt)
        value, extras, grads = microbatched(layout, params, rest, batch, key)
        rest = extras.apply(rest)
        if layout.kind == "nnx":
            changed = named_leaves(extras.streams) + named_leaves(extras.statistics)
            layout.write_back(model, params, rest, [path for path, _, _ in changed])
        updates = None
        if extras.updates_form is not None:
            treedef, paths = extras.updates_form
            leaves = {path: leaf for path, leaf, _ in named_leaves(layout.tree(params, rest))}
            updates = treedef.unflatten(leaves[path] for path in paths)
        return Loss(value, extras.weight, extras.aux, updates), layout.gradients(grads)

    return value_and_grad


def _warn_if_changed(
    objective: Objective, args: PyTree, axes: BatchAxes, size: int, mode: GcAccumulationMode
) -> None:
    """Traces the loss on the whole batch, and warns if microbatches of `size` may differ."""
    params, rest, batch, key = jax.eval_shape(lambda args: args, args)
    length, extras = axes.length(batch), []

    def flat(*args: PyTree) -> list[jax.Array]:
        results = objective(*args)
        extras.append(results[1])
        return jax.tree.leaves(results)

    def trace_at(rows: int) -> Program:
        return trace(flat, params, rest, axes.resized(batch, rows), key)

    trained, others, keys = (len(jax.tree.leaves(part)) for part in (params, rest, key))
    dims = (*[None] * (trained + others), *axes.dims, *[None] * keys)
    try:
        rows = BatchAnalysis(trace_at(length), trained, dims, length)
    except Exception:  # The loss may be written for a microbatch alone. Any other error recurs.
        return
    if reason := reason_for_change(rows, size, mode, extras[0].weight is not None, trace_at):
        remedy = "make_train_step with a budget gives the whole batch's result for any loss."
        warn_of_change(size, reason, remedy)
