"""Works out the figures and notes of a `TrainPlan`."""

import math

from jaxckpt.cost.chain import unanalysed
from jaxckpt.cost.estimates import estimate_cost, timeline
from jaxckpt.planning import offloads, stored, unfused
from jaxckpt.planning.chart import Chart
from jaxckpt.planning.config import MemorySettings
from jaxckpt.planning.display import display
from jaxckpt.planning.owners import Owner, of_activations, of_weights
from jaxckpt.planning.prices import Prices
from jaxckpt.planning.tiled import advice, tiled_in
from jaxckpt.planning.train_plan import TrainPlan
from jaxckpt.planning.tuning import Choice
from jaxckpt.recompute.summary import summarize
from jaxckpt.training.build import build
from jaxckpt.training.plan import StepPlan


def report(
    prices: Prices, choice: Choice, budget: int, host: int, notes: list[str], may_tile: bool
) -> TrainPlan:
    executable = choice.executable
    prices = prices.of_plan(executable.plan)
    traces, spec, plan, peak = prices.traces, prices.spec, executable.plan, executable.peak
    size, placement = plan.microbatch_size, spec.placement
    count, analysis, ledger = (
        math.ceil(spec.length / size),
        prices.analysis(size),
        prices.ledger(size, plan.offload.state),
    )
    remat, chain = summarize(analysis, plan.schedule), analysis.chain(plan.schedule)
    cost, plain_cost = (
        estimate_cost(chain, plan.schedule),
        estimate_cost(prices.base.analysis(spec.length).chain(), ()),
    )
    moving = offloads.priced(prices, size, plan.schedule, remat.peak_bytes, plan.offload)
    seconds = prices.seconds(size, cost.peak, cost.seconds) + moving.seconds
    plain_seconds = prices.base.seconds(spec.length, plain_cost.peak, plain_cost.seconds)
    plain = StepPlan.plain(spec.length, plan.rewrites)
    tiled = tiled_in(prices, size)
    recomputes = bool(remat.segments or tiled or plan.update_passes)
    notes = [*notes, *choice.notes, *executable.notes]
    # With room for the plain step, what was done is for speed, and the floor is of no concern.
    spare = budget - prices.base.ledger(spec.length).fixed
    if recomputes and prices.base.temporaries(spec.length, plain_cost.peak) > spare:
        notes += advice(prices, size, remat.peak_bytes, planned=may_tile)
    if may_tile:
        notes += unfused.notes(traces, size)
    notes += offloads.notes(executable, spec)
    if plan.update_passes and prices.inside.obstacle:
        notes.append(f"Some gradients are held whole, as {prices.inside.obstacle}.")
    notes += traces.reduction.notes(accumulating=count > 1)
    notes += (
        note for rewrite in plan.rewrites for note in rewrite.notes(traces.untiled(spec.length))
    )
    notes += [*unanalysed(chain), *placement.hardware.notes(placement.device.device_kind)]
    if not placement.attached:
        notes.append("Compile-only: this hardware is not attached, so the step cannot run here.")
    half = bool(spec.arithmetic.precision)

    def owners() -> dict[str, list[Owner]]:
        activations = of_activations(analysis, chain, plan.schedule)
        return {"parameters": of_weights(spec.params), "activations": activations}

    return TrainPlan(
        peak_bytes=peak,
        max_memory_bytes=budget,
        settings=MemorySettings(size, recomputes, half, count, max_memory_bytes=budget),
        remat=remat,
        breakdown=prices.breakdown(executable),
        estimated_peak_bytes=ledger.fixed + prices.temporaries(size, moving.peak),
        extra_time=seconds / plain_seconds - 1 if plain_seconds else 0.0,
        compiles=choice.compiles,
        device=placement.device.device_kind,
        mesh=placement.axes,
        host_bytes=executable.host_bytes,
        notes=tuple(notes),
        _chart=Chart(executable.ledger.by_use(), *timeline(chain, plan.schedule)),
        _measure_plain=lambda: peak if plan == plain else build(traces, plain, to_run=False).peak,
        _encode=lambda: stored.encode(plan, traces, budget, host, choice.timings),
        tiled=tiled,
        update_passes=plan.update_passes,
        recompute_flops=round(prices.flops(size, cost.flops)),
        timings=choice.timings,
        _display=lambda shown: display(shown, owners()),
    )
