"""Works out the figures and notes of a `TrainPlan` from a compiled step and its decisions."""

import functools
import math
from collections.abc import Callable, Sequence

import jax

from jaxckpt.config import MemorySettings
from jaxckpt.cost.chain import estimate_notes
from jaxckpt.cost.estimates import timeline
from jaxckpt.devices.collectives import sent_bytes
from jaxckpt.problem.executable import Executable
from jaxckpt.problem.options import Options, Outcome
from jaxckpt.problem.plan import Plan
from jaxckpt.report.chart import Chart
from jaxckpt.report.display import display
from jaxckpt.report.memory import PeakMemory, memory_at_peak
from jaxckpt.report.regions import TiledRegions
from jaxckpt.report.timings import Timing
from jaxckpt.report.train_plan import TrainPlan
from jaxckpt.rewrites.half.casting import HalfPrecision, half_type
from jaxckpt.transforms.halos import HaloTiles
from jaxckpt.transforms.remat import Remat
from jaxckpt.transforms.sharding import described
from jaxckpt.transforms.tiles.transform import Tiles
from jaxckpt.transforms.update import FusedUpdate


def build_report(
    executable: Executable,
    plain: Plan,
    options: Options,
    *,
    budget: int,
    notes: Sequence[str],
    compiles: int,
    timings: tuple[Timing, ...],
    measure_plain: Callable[[], int],
    encode: Callable[[], str],
) -> TrainPlan:
    """Returns the main gradient's report, with a line on each other gradient.

    `plain` is that gradient's plan with no budget, which the estimated time is compared with.
    """
    plan, *others = executable.plans
    gradient, placement = plan.gradient, plan.step.placement
    remat, chain = plan[Remat].summary(plan), plan[Remat].chain(plan)
    schedule, estimate, unplanned = plan.schedules[plan.size], plan.estimate(), plain.estimate()
    tiled = TiledRegions(
        region
        for x in executable.plans
        for region in (*x[HaloTiles].regions(x), *x[Tiles].regions(x))
    )
    repeating = (plan[HaloTiles], plan[Tiles], plan[FusedUpdate])
    recomputes = bool(remat.segments) or any(x.is_active for x in repeating)
    is_tight = recomputes and plain.fixed_memory.total + unplanned.peak > budget
    outcome = Outcome(options, executable.offloaded_bytes, executable.given_host_bytes, is_tight)

    notes = [*notes, *(note for x in plan.decisions for note in x.notes(plan, outcome))]
    if others:
        notes.append(f"The decisions above are for the gradient of {gradient.name}.")
        notes += map(_in_brief, others)
    if gradient.precision:
        notes += HalfPrecision(half_type(gradient.precision)).notes(gradient.program)
    notes += [*executable.notes, *estimate_notes(chain)]
    notes += placement.hardware.notes(placement.device.device_kind)
    if not placement.attached:
        notes.append("Compile-only: this hardware is not attached, so the step cannot run here.")

    @functools.cache
    def memory() -> PeakMemory:
        with jax.core.eval_context():
            return memory_at_peak(executable)

    count, half = math.ceil(gradient.length / plan.size), bool(gradient.precision)
    decisions = [
        ("Sharded", described(gradient)),
        *((x.label, x.describe(plan)) for x in plan.active),
    ]
    compiled = executable.compiled if placement.size(placement.axes) > 1 else None
    return TrainPlan(
        peak_bytes=executable.peak,
        max_memory_bytes=budget,
        settings=MemorySettings(plan.size, recomputes, half, count, max_memory_bytes=budget),
        remat=remat,
        estimated_peak_bytes=plan.fixed_memory.total + estimate.peak,
        extra_time=estimate.seconds / unplanned.seconds - 1 if unplanned.seconds else 0.0,
        compiles=compiles,
        device=placement.device.device_kind,
        mesh=placement.axes,
        host_bytes=executable.host_bytes,
        notes=tuple(filter(None, notes)),
        tiled=tiled,
        update_passes=plan[FusedUpdate].passes,
        recompute_flops=round(sum(x.recomputed_flops() for x in executable.plans)),
        timings=timings,
        sent_bytes=sent_bytes(compiled) if compiled else {},
        in_shardings=plan.step.in_shardings(plan.on_host),
        _executable=executable,
        _chart=Chart(*timeline(chain, schedule)),
        _memory=memory,
        _measure_plain=measure_plain,
        _encode=encode,
        _display=lambda shown: display(shown, decisions, memory()),
    )


def _in_brief(plan: Plan) -> str:
    rows = f"in microbatches of {plan.size} rows" if plan.split else "on its whole batch"
    recomputed = "some activations" if plan.schedules[plan.size] else "nothing"
    return f"The gradient of {plan.gradient.name} runs {rows}, and recomputes {recomputed}."
