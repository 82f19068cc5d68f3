"""The step as a function: both passes, as a plan says to run them, and then the update."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxckpt.accumulation.loop import BatchResult, of_whole_batch, run_microbatches
from jaxckpt.accumulation.sinks import Sink
from jaxckpt.accumulation.tiles import TileLoop
from jaxckpt.devices.shardings import constrain_like
from jaxckpt.recompute.rebuild import Recomputer
from jaxckpt.rewrites.step.host import to_device, to_host
from jaxckpt.rewrites.step.marks import as_gradients, as_seed, with_seed
from jaxckpt.training.plan import StepPlan
from jaxckpt.training.splitting import TileTraces
from jaxckpt.training.state import TrainState, assemble, divide, join
from jaxckpt.training.traces import Traces
from jaxckpt.types import Arrays, Batch, OptState, PyTree

Metrics = dict[str, PyTree]
Step = Callable[[TrainState, Batch], tuple[TrainState, Metrics]]


def step_function(traces: Traces, plan: StepPlan, *, marked: bool = False) -> Step:
    """A `marked` one shows `rewrites/step` where its backward pass starts and ends."""
    spec, make = traces.spec, _in_tiles if plan.tiled else _differentiator
    differentiate = make(traces, plan, marked=False)
    first = make(traces, plan, marked=True) if marked else differentiate
    arithmetic, layout = spec.arithmetic, spec.layout

    def train_step(state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        params, rest = divide(layout, state._arrays)
        key = jax.random.fold_in(state.key, state.step)

        def evaluate(params: Arrays) -> tuple[jax.Array, Arrays]:
            result = differentiate((params, rest, batch, key), state.opt_state)
            return result.value, arithmetic.unscaled(result.grads, state.opt_state)

        result = first((params, rest, batch, key), state.opt_state)
        scaled = as_gradients(result.grads) if marked else result.grads
        grads = arithmetic.unscaled(scaled, state.opt_state)
        fetched = jax.tree.map(to_device, state.opt_state) if marked else state.opt_state
        params, opt_state = spec.updater(
            scaled, fetched, params, result.value, result.weight, grads, evaluate
        )
        leaves, form = jax.tree.flatten(opt_state)
        opt_state = jax.tree.unflatten(
            form, [to_host(x) if i in plan.offload.state else x for i, x in enumerate(leaves)]
        )
        metrics = {"loss": result.value} | arithmetic.metrics(opt_state)
        if traces.summary.weighted:
            metrics["weight"] = result.weight
        if result.aux is not None:
            metrics["aux"] = result.aux
        if spec.return_gradients:
            metrics["gradients"] = layout.gradients(grads)
        model = join(layout, params, arithmetic.model_state(rest, result.rest, opt_state))
        return assemble(layout, (state.step + 1, model, opt_state, state.key)), metrics

    return train_step


def _differentiator(
    traces: Traces, plan: StepPlan, *, marked: bool
) -> Callable[[PyTree, OptState], BatchResult]:
    """A function of `(params, rest, batch, key)` and the optimizer's state."""
    spec, replicas = traces.spec, traces.replicas_at(plan.microbatch_size)
    running = traces.objective(plan.schedules, replicas.count if replicas else 1)
    running = with_seed(running) if marked else running
    options: dict[str, Any] = {"microbatch_size": plan.microbatch_size, "summary": traces.summary}
    options["stacked"] = traces.stacked(plan.schedules)
    place = functools.partial(constrain_like, like=traces.reduction.accumulator)

    def spanning(params: Arrays, rest: Arrays, batch: Batch, *others: PyTree) -> PyTree:
        # The constraint on the parameters also holds their gradients.
        params, batch = constrain_like((params, batch), (spec.params, spec.batch))
        return running(params, rest, batch, *others)

    def differentiate(args: PyTree, opt_state: OptState) -> BatchResult:
        objective = spec.arithmetic.scaled(running if replicas else spanning, opt_state)
        if replicas:
            return replicas.run(objective, args, spec.args, **options)
        params, rest, batch, key = args
        objective, batch = spec.axes.rows_first(objective, batch)
        result = run_microbatches(objective, params, rest, batch, key, place=place, **options)
        return result._replace(grads=constrain_like(result.grads, spec.params))

    return differentiate


def tile_loop(traces: Traces, plan: StepPlan, *, marked: bool) -> TileLoop:
    spec, stacked = traces.spec, traces.stacked(plan.schedules)
    like = jax.tree.leaves(spec.params)

    def run_tile(rows: int, args: list[PyTree], sinks: Sequence[Sink]) -> list[PyTree]:
        program, args = (
            traces.program(rows),
            [*constrain_like(args[: len(like)], like), *args[len(like) :]],
        )
        attached = {program.inputs[i]: sink for i, sink in zip(stacked, sinks, strict=False)}
        recomputer = Recomputer(program, eager=spec.placement.device.platform == "cpu")
        return recomputer(args, plan.schedules[rows], sinks=attached)

    assert isinstance(traces, TileTraces)
    loop = traces.loop(plan.microbatch_size, run_tile, stacked)
    return dataclasses.replace(loop, mark=as_seed) if marked else loop


def _in_tiles(
    traces: Traces, plan: StepPlan, *, marked: bool
) -> Callable[[PyTree, OptState], BatchResult]:
    """As `_differentiator`, for a plan of tiles."""
    spec, loop = traces.spec, tile_loop(traces, plan, marked=marked)
    like, form = jax.tree.flatten(spec.params)

    def differentiate(args: PyTree, opt_state: OptState) -> BatchResult:
        outputs, grads = loop(jax.tree.leaves(args), spec.arithmetic.loss_scale(opt_state))
        value, extras = traces.call(spec.length).finish(outputs)
        grads = jax.tree.unflatten(form, constrain_like(grads, like))
        return of_whole_batch(value, extras, grads, args[1], spec.length)

    return differentiate
