"""Prices any recipe on a chain of stages."""

import functools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from jaxckpt.cost.chain import Chain, ScanStage, Stage
from jaxckpt.cost.differentiation import Differentiated
from jaxckpt.cost.passes import Cost
from jaxckpt.ir.schedule import Policy, RematSchedule, RematSegment, ScanRange, ScanSchedule


class Moment(NamedTuple):
    seconds: float
    nbytes: int


def estimate_cost(chain: Chain, schedule: RematSchedule, *, in_scan: bool = False) -> Cost:
    return _range(chain, 0, len(chain.stages), schedule, in_scan)


def parts_of(chain: Chain, schedule: RematSchedule) -> Iterator[tuple[Sequence[Stage], Cost]]:
    """Each outermost checkpoint's stages, and each stage outside them, with its cost."""
    return _parts(chain, 0, len(chain.stages), schedule, False)


def timeline(chain: Chain, schedule: RematSchedule) -> tuple[list[Moment], list[Moment]]:
    """The memory through the forward pass and through the backward pass.

    The forward pass shows what is held for later. What an operation needs for a moment shows in
    the backward pass, where it is greatest.
    """
    forward, waiting = [Moment(0.0, 0)], []
    for stages, cost in parts_of(chain, schedule):
        (now, below), once = forward[-1], forward_pass(stages).seconds
        forward.append(Moment(now + once, below + cost.held))
        is_scan = len(stages) == 1 and isinstance(stages[0].content, ScanStage)
        waiting.append((below, cost, max(cost.seconds - once, 0.0), is_scan))
    backward = [forward[-1]]
    for below, cost, seconds, is_scan in reversed(waiting):
        now, top = backward[-1].seconds, below + cost.peak
        # A scan's stacked residuals are one buffer, which stays until its last iteration.
        shape = [(0.0, top), (1.0, top)] if is_scan else [(0.5, top)]
        backward += (Moment(now + share * seconds, level) for share, level in [*shape, (1, below)])
    return forward, backward


def offloaded(chain: Chain, schedule: RematSchedule, limit: int) -> tuple[int, int]:
    """How much of what the recipe holds can wait on the host, and the peak that is then left."""
    moved, below, peak = 0, 0, 0
    for stages, cost in parts_of(chain, schedule):
        loop = stages[0].content if len(stages) == 1 else None
        amounts = [cost.held]
        if isinstance(loop, ScanStage):
            stacked = cost.held - loop.held - stages[0].pinned
            amounts = [stacked, min(stacked, loop.length * loop.carry)]
        amount = next((n for n in amounts if moved + n <= limit), 0)
        # A loop fetches a slice at a time, and any other stage all that it holds.
        spared = amount - amount // loop.length if isinstance(loop, ScanStage) else 0
        peak = max(peak, below + cost.peak - spared)
        moved, below = moved + amount, below + cost.held - amount
    return moved, peak


def placed(stage: Stage, cost: Cost) -> Cost:
    """A stage's own cost, with the memory that surrounds it in its chain."""
    peak = cost.peak + stage.pinned + stage.passing
    return cost._replace(held=cost.held + stage.pinned, peak=peak)


def forward_pass(stages: Sequence[Stage]) -> Cost:
    """The time and FLOPs of running stages forward once more."""
    total = Cost()
    for stage in stages:
        content = stage.content
        if isinstance(content, Differentiated):
            once = Cost(seconds=content.passes.forward_seconds, flops=content.passes.forward_flops)
        else:
            once = _times(content.length, forward_pass(content.body.stages))
        total = total.then(once)
    return total


def entering_bytes(chain: Chain, low: int, high: int) -> int:
    """The inputs that a checkpoint around stages `low` to `high` holds."""
    entering = (entry for stage in chain.stages[low:high] for entry in stage.entering)
    return sum(size for maker, size in entering if maker < low)


def loop_cost(loop: ScanStage, runs: Sequence[ScanRange]) -> Cost:
    parts = [_run(loop, run) for run in runs]
    total = functools.reduce(Cost.then, parts, Cost(held=loop.held))
    around = loop.gradients + loop.length * loop.stacked + loop.scanned + loop.carry
    if len(runs) > 1:  # The scanned inputs are cut apart, and their gradients joined again.
        copies = loop.length * loop.scanned
        total, around = total._replace(held=total.held + copies), around + 2 * copies
    return total._replace(peak=total.peak + around)


def _run(loop: ScanStage, run: ScanRange) -> Cost:
    body = estimate_cost(loop.body, run.body, in_scan=True)
    hardware = loop.body.hardware
    traffic = 2 * (body.held + loop.scanned + loop.stacked) / hardware.bandwidth
    each = body._replace(seconds=body.seconds + traffic + hardware.launch)
    if not run.chunk:
        return _times(run.count, each)._replace(peak=run.count * body.held + body.peak)
    again = _again(loop.body.stages, run.policy)
    chunks = run.count // run.chunk
    held = chunks * loop.carry + run.count * again.held
    # The outer loop copies out one chunk of the scanned inputs, and builds one of their gradients.
    working = run.chunk * (body.held + (2 * loop.scanned if chunks > 1 else 0)) + body.peak
    return _times(run.count, each.then(again))._replace(held=held, peak=held + working)


def _times(count: int, cost: Cost) -> Cost:
    return Cost(count * cost.held, cost.peak, count * cost.seconds, count * cost.flops)


def _again(stages: Sequence[Stage], policy: Policy | None) -> Cost:
    """What an outer checkpoint adds: the tensors that its policy keeps, and the rest run again."""
    if policy is None:
        return forward_pass(stages)
    total = Cost()
    for content in (stage.content for stage in stages):
        if isinstance(content, ScanStage):
            extra = _times(content.length, _again(content.body.stages, policy))
        else:
            saved, passes = content.saved_by(policy), content.passes
            cost = passes.saving(saved)
            kept = passes.kept_bytes(saved) - content.offloaded_bytes(policy)
            extra = Cost(kept, 0, max(cost.seconds - passes.plain.seconds, 0), cost.flops)
        total = total.then(extra)
    return total._replace(peak=0)


def _range(chain: Chain, low: int, high: int, schedule: RematSchedule, in_scan: bool) -> Cost:
    costs = (cost for _, cost in _parts(chain, low, high, schedule, in_scan))
    return functools.reduce(Cost.then, costs, Cost())


def _parts(
    chain: Chain, low: int, high: int, schedule: RematSchedule, in_scan: bool
) -> Iterator[tuple[Sequence[Stage], Cost]]:
    items = {item.start: item for item in schedule}
    i = low
    while i < high:
        stage, end = chain.stages[i], i + 1
        item = items.get(stage.start)
        while item and chain.stages[end - 1].stop < item.stop:
            end += 1
        if isinstance(item, RematSegment) and (
            end > i + 1 or item.inner or isinstance(stage.content, ScanStage)
        ):
            cost = _group(chain, i, end, item)
        else:
            cost = placed(stage, stage_cost(stage, item, in_scan))
        yield chain.stages[i:end], cost
        i = end


def stage_cost(
    stage: Stage, item: RematSegment | ScanSchedule | None, in_scan: bool = False
) -> Cost:
    content = stage.content
    if isinstance(content, ScanStage):
        return loop_cost(
            content, item.runs if isinstance(item, ScanSchedule) else [ScanRange(content.length)]
        )
    if not isinstance(item, RematSegment):
        return content.passes.stacked if in_scan else content.passes.plain
    if item.policy is not None:
        cost = content.passes.saving(content.saved_by(item.policy))
        moved = content.offloaded_bytes(item.policy)
        return cost._replace(held=cost.held - moved)
    return content.passes.keeping(stage.values.index(v) for v in item.keep)


def _group(chain: Chain, low: int, high: int, span: RematSegment) -> Cost:
    stages = chain.stages[low:high]
    last, inner = stages[-1], span.inner
    spared = _spared(stages, span.keep)
    if span.policy is None and isinstance(last.content, Differentiated):
        # The last stage's result is not needed again, so it runs as a checkpoint of its own would.
        if all(item.stop < last.stop for item in inner):
            inner += (RematSegment(last.start, last.stop),)
        stages = stages[:-1]
    again, inside = _again(stages, span.policy), _range(chain, low, high, inner, False)
    held = entering_bytes(chain, low, high) + again.held + spared.held
    seconds = inside.seconds + again.seconds - spared.seconds
    return Cost(held, max(held, inside.peak), seconds, inside.flops + again.flops - spared.flops)


def _spared(stages: Sequence[Stage], keep: Collection[int]) -> Cost:
    """Returns the bytes of the values that a checkpoint keeps, and the work that this spares."""
    total = Cost()
    for stage in stages:
        indices = [i for i, v in enumerate(stage.values) if v in keep]
        if indices and isinstance(stage.content, Differentiated):
            passes = stage.content.passes
            bare, kept = passes.keeping(()), passes.keeping(indices)
            held = passes.kept_bytes({passes.keepable[i] for i in indices})
            total = total.then(Cost(held, 0, bare.seconds - kept.seconds, bare.flops - kept.flops))
    return total
