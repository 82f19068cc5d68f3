"""Writes the training step as a Python function: both passes as planned, and then the update."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxckpt.accumulation.loop import BatchResult, of_whole_batch, run_microbatches
from jaxckpt.accumulation.objective import Extras, Objective, Summary
from jaxckpt.devices.shardings import axes_of, constrain_like, spec_of
from jaxckpt.ir.meshes import typed, untyped
from jaxckpt.problem.gradient import Gradient
from jaxckpt.problem.row_tiles import RowTiles
from jaxckpt.problem.runner import Runner
from jaxckpt.rewrites.step.marks import mark_gradients, with_marked_cotangent
from jaxckpt.training.spec import StepSpec
from jaxckpt.training.state import TrainState, assemble, merge_arrays, split_arrays
from jaxckpt.types import Arrays, Batch, OptState, PyTree, Value


def step_function(
    spec: StepSpec,
    runner: Runner,
    objective: Objective,
    summary: Summary,
    unflatten: Callable[[Sequence[Value]], tuple[jax.Array, Extras]],
) -> Callable[[TrainState, Batch], tuple[TrainState, dict[str, PyTree]]]:
    """Returns the function from a state and a batch to the next state and the metrics.

    Args:
        objective: The runner's forward pass, as a function of the model's pytrees.
        unflatten: Turns the runner's outputs into the loss and its `Extras`.
    """
    arithmetic, layout, form = spec.arithmetic, spec.layout, jax.tree.structure(spec.params)

    def differentiate(args: PyTree, opt_state: OptState, *, marked: bool) -> BatchResult:
        if isinstance(runner.split, RowTiles):
            tiles = dataclasses.replace(runner, marked=marked)
            outputs, grads = tiles(jax.tree.leaves(args), arithmetic.loss_scale(opt_state))
            grads = constrain_like(jax.tree.unflatten(form, grads), spec.params)
            return of_whole_batch(*unflatten(outputs), grads, args[1], runner.gradient.length)
        loss = with_marked_cotangent(objective) if marked else objective
        result = _in_microbatches(spec, runner, loss, summary, args, opt_state)
        return result._replace(grads=mark_gradients(result.grads)) if marked else result

    def train_step(state: TrainState, batch: Batch) -> tuple[TrainState, dict[str, PyTree]]:
        params, rest = split_arrays(layout, state._arrays)
        key = jax.random.fold_in(state.key, state.step)

        def evaluate(params: Arrays) -> tuple[jax.Array, Arrays]:
            # A line search takes further gradients, which must not be mistaken for the step's.
            result = differentiate((params, rest, batch, key), state.opt_state, marked=False)
            return result.value, arithmetic.unscaled(result.grads, state.opt_state)

        result = differentiate((params, rest, batch, key), state.opt_state, marked=runner.marked)
        grads = arithmetic.unscaled(result.grads, state.opt_state)
        params, opt_state = spec.updater(
            result.grads, state.opt_state, params, result.value, result.weight, grads, evaluate
        )
        metrics = {"loss": result.value} | arithmetic.metrics(opt_state)
        if summary.weighted:
            metrics["weight"] = result.weight
        if result.aux is not None:
            metrics["aux"] = result.aux
        if spec.return_gradients:
            metrics["gradients"] = layout.gradients(grads)
        model = merge_arrays(layout, params, arithmetic.model_state(rest, result.rest, opt_state))
        return assemble(layout, (state.step + 1, model, opt_state, state.key)), metrics

    return train_step


def on_user_mesh(fn: Callable[..., Any], spec: StepSpec, gradient: Gradient) -> Callable[..., Any]:
    """Wraps a step that runs on an automatic mesh, for arrays on the user's explicit one."""
    inside, outside = spec.placement.mesh, spec.placement.user_mesh
    assert inside and outside
    rows = spec_of([axes_of(x)[axis] for x, axis in gradient.batched[:1]])

    def like(x: Value, y: Value) -> Value:
        return typed(x, outside.abstract_mesh, y.sharding.spec)

    def metric(x: Value) -> Value:
        has_rows = x.shape[:1] == (gradient.length,)
        return typed(x, outside.abstract_mesh, rows if has_rows else spec_of([]))

    def train_step(state: TrainState, batch: Batch) -> PyTree:
        with jax.sharding.use_abstract_mesh(inside.abstract_mesh):
            state, metrics = fn(*jax.tree.map(untyped, (state, batch)))
        grads = metrics.pop("gradients", None)
        metrics = jax.tree.map(metric, metrics)
        if grads is not None:
            metrics["gradients"] = jax.tree.map(like, grads, spec.layout.gradients(spec.params))
        return jax.tree.map(like, state, spec.state), metrics

    return train_step


def _in_microbatches(
    spec: StepSpec,
    runner: Runner,
    objective: Objective,
    summary: Summary,
    args: PyTree,
    opt_state: OptState,
) -> BatchResult:
    """Differentiates the loss on each pinned microbatch, or on the whole batch as the only one."""
    options: dict[str, Any] = {"microbatch_size": runner.size, "summary": summary}
    options["stacked"] = runner.stacked
    if replicas := runner.split and runner.split.replicas:
        return replicas.run(
            spec.arithmetic.scaled(objective, opt_state), args, spec.args, **options
        )

    def constrained(params: Arrays, rest: Arrays, batch: Batch, *others: PyTree) -> PyTree:
        # The constraint on the parameters also holds their gradients.
        params, batch = constrain_like((params, batch), (spec.params, spec.batch))
        return objective(params, rest, batch, *others)

    params, rest, batch, key = args
    loss, batch = spec.axes.rows_first(spec.arithmetic.scaled(constrained, opt_state), batch)
    like = jax.tree.unflatten(jax.tree.structure(params), runner.gradient.reduction.accumulator)
    place = functools.partial(constrain_like, like=like)
    result = run_microbatches(loss, params, rest, batch, key, place=place, **options)
    return result._replace(grads=constrain_like(result.grads, spec.params))
