"""Estimates the memory and time of a chain of stages under any remat schedule.

Each stage's own costs come from its simulation. This module adds what checkpoints around several
stages and the loops of scans cost, and puts the parts in sequence.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from jaxckpt.cost.chain import Chain, ScanStage, Stage
from jaxckpt.cost.differentiation import StraightStage
from jaxckpt.cost.passes import Cost, in_sequence
from jaxckpt.ir.schedule import RematSchedule, RematSegment, ScanRange, ScanSchedule
from jaxckpt.types import Policy


class MemoryPoint(NamedTuple):
    """One point of a memory timeline: the bytes in use, so many seconds after the start."""

    seconds: float
    nbytes: int


def estimate_cost(chain: Chain, schedule: RematSchedule, *, in_scan: bool = False) -> Cost:
    """Returns the cost of both passes of `chain` under `schedule`.

    The chain must have been cut at the ends of the schedule's items. `in_scan` says that it is the
    body of a scan, where a stage without a checkpoint stacks all of its residuals.
    """
    return in_sequence(cost for _, cost in _parts(chain.stages, schedule, in_scan))


def parts_of(chain: Chain, schedule: RematSchedule) -> Iterator[tuple[Sequence[Stage], Cost]]:
    """Yields the stages and the cost of each outermost checkpoint, and of each stage in none."""
    return _parts(chain.stages, schedule)


def timeline(chain: Chain, schedule: RematSchedule) -> tuple[list[MemoryPoint], list[MemoryPoint]]:
    """Returns the memory in use through the forward pass, and through the backward pass.

    The forward pass shows only what is held for later. What an operation needs for a moment shows
    in the backward pass, where it is greatest.
    """
    forward, waiting = [MemoryPoint(0.0, 0)], []
    for stages, cost in parts_of(chain, schedule):
        (now, below), once = forward[-1], forward_pass(stages).seconds
        forward.append(MemoryPoint(now + once, below + cost.held))
        is_scan = len(stages) == 1 and isinstance(stages[0].content, ScanStage)
        waiting.append((below, cost, max(cost.seconds - once, 0.0), is_scan))
    backward = [forward[-1]]
    for below, cost, seconds, is_scan in reversed(waiting):
        now, top = backward[-1].seconds, below + cost.peak
        # A scan's stacked residuals are one buffer, which stays until its last iteration.
        shape = [(0.0, top), (1.0, top)] if is_scan else [(0.5, top)]
        backward += (
            MemoryPoint(now + share * seconds, level) for share, level in [*shape, (1, below)]
        )
    return forward, backward


def offloaded(chain: Chain, schedule: RematSchedule, limit: int) -> tuple[int, int]:
    """Returns how many bytes of residuals can wait on the host, and the device's peak if they do.

    At most `limit` bytes move. The earliest residuals go first.
    """
    moved, below, peak = 0, 0, 0
    for stages, cost in parts_of(chain, schedule):
        loop = stages[0].content if len(stages) == 1 else None
        amounts = [cost.held]
        if isinstance(loop, ScanStage):
            stacked = cost.held - loop.held - stages[0].pinned
            # If not all of a scan's residuals fit, its stacked carries may.
            amounts = [stacked, min(stacked, loop.length * loop.carry)]
        amount = next((n for n in amounts if moved + n <= limit), 0)
        # A loop fetches a slice at a time, and any other stage all that it holds.
        spared = amount - amount // loop.length if isinstance(loop, ScanStage) else 0
        peak = max(peak, below + cost.peak - spared)
        moved, below = moved + amount, below + cost.held - amount
    return moved, peak


def with_outside_bytes(stage: Stage, cost: Cost) -> Cost:
    """Adds to a stage's own cost the memory that the rest of the chain holds while it runs."""
    peak = cost.peak + stage.pinned + stage.passing
    return cost._replace(held=cost.held + stage.pinned, peak=peak)


def forward_pass(stages: Sequence[Stage], policy: Policy | None = None) -> Cost:
    """Returns the time and FLOPs of running `stages` forward once more.

    With a checkpoint `policy`, what it saves is not run again, and counts as `held` bytes.
    """

    def once(content: StraightStage | ScanStage) -> Cost:
        if isinstance(content, ScanStage):
            return _times(content.length, forward_pass(content.body.stages, policy))
        passes = content.passes
        if policy is None:
            return Cost(seconds=passes.forward_seconds, flops=passes.forward_flops)
        cost = passes.saving(saved := content.saved_by(policy))
        held = passes.kept_bytes(saved) - content.offloaded_bytes(policy)
        return Cost(held, seconds=max(cost.seconds - passes.plain.seconds, 0), flops=cost.flops)

    return in_sequence(once(stage.content) for stage in stages)._replace(peak=0)


def loop_cost(loop: ScanStage, runs: Sequence[ScanRange]) -> Cost:
    """Returns the cost of a scan whose iterations are cut into the consecutive ranges `runs`."""
    total = in_sequence([Cost(held=loop.held), *(_range_cost(loop, run) for run in runs)])
    around = loop.gradients + loop.length * loop.stacked + loop.scanned + loop.carry
    if len(runs) > 1:  # The scanned inputs are cut apart, and their gradients joined again.
        copies = loop.length * loop.scanned
        total, around = total._replace(held=total.held + copies), around + 2 * copies
    return total._replace(peak=total.peak + around)


def _range_cost(loop: ScanStage, run: ScanRange) -> Cost:
    """Returns the cost of one range of a scan's iterations, without the scan's own arrays."""
    body = estimate_cost(loop.body, run.body, in_scan=True)
    hardware = loop.body.hardware
    # Each iteration writes its residuals and slices, and the backward one reads them.
    traffic = 2 * (body.held + loop.scanned + loop.stacked) / hardware.bandwidth
    each = body._replace(seconds=body.seconds + traffic + hardware.launch)
    if not run.chunk:
        return _times(run.count, each)._replace(peak=run.count * body.held + body.peak)
    again = forward_pass(loop.body.stages, run.policy)
    chunks = run.count // run.chunk
    held = chunks * loop.carry + run.count * again.held
    # The outer loop copies out one chunk of the scanned inputs, and builds one of their gradients.
    working = run.chunk * (body.held + (2 * loop.scanned if chunks > 1 else 0)) + body.peak
    return _times(run.count, each.then(again))._replace(held=held, peak=held + working)


def _times(count: int, cost: Cost) -> Cost:
    """Returns the cost of `count` repetitions. The peak stays that of one."""
    return Cost(count * cost.held, cost.peak, count * cost.seconds, count * cost.flops)


def _parts(
    stages: Sequence[Stage], schedule: RematSchedule, in_scan: bool = False
) -> Iterator[tuple[Sequence[Stage], Cost]]:
    """Does the work of `parts_of` for any consecutive stages."""
    items = {item.start: item for item in schedule}
    i = 0
    while i < len(stages):
        stage, end = stages[i], i + 1
        item = items.get(stage.start)
        while item and stages[end - 1].stop < item.stop:
            end += 1
        is_group = end > i + 1 or isinstance(stage.content, ScanStage)
        if isinstance(item, RematSegment) and (is_group or item.inner):
            yield stages[i:end], _group_cost(stages[i:end], item)
        else:
            yield [stage], with_outside_bytes(stage, _stage_cost(stage, item, in_scan))
        i = end


def _stage_cost(stage: Stage, item: RematSegment | ScanSchedule | None, in_scan: bool) -> Cost:
    """Returns the cost of one stage under the schedule's `item` for it, if there is one."""
    content = stage.content
    if isinstance(content, ScanStage):
        runs = item.runs if isinstance(item, ScanSchedule) else [ScanRange(content.length)]
        return loop_cost(content, runs)
    if not isinstance(item, RematSegment):
        return content.passes.stacked if in_scan else content.passes.plain
    if item.policy is not None:
        cost = content.passes.saving(content.saved_by(item.policy))
        return cost._replace(held=cost.held - content.offloaded_bytes(item.policy))
    return content.passes.keeping(stage.values.index(v) for v in item.keep)


def _group_cost(stages: Sequence[Stage], segment: RematSegment) -> Cost:
    """Returns the cost of a checkpoint around several stages, a scan, or other checkpoints."""
    last, inner, repeated = stages[-1], segment.inner, stages
    spared = in_sequence(_spared(stage, segment.keep) for stage in stages)
    if segment.policy is None and isinstance(last.content, StraightStage):
        # The last stage's result is not needed again, so it runs as a checkpoint of its own would.
        if all(item.stop < last.stop for item in inner):
            inner += (RematSegment(last.start, last.stop),)
        repeated = stages[:-1]
    again = forward_pass(repeated, segment.policy)
    inside = in_sequence(cost for _, cost in _parts(stages, inner))
    inputs = (size for stage in stages for made, size in stage.entering if made < segment.start)
    held = sum(inputs) + again.held + spared.held
    seconds = inside.seconds + again.seconds - spared.seconds
    return Cost(held, max(held, inside.peak), seconds, inside.flops + again.flops - spared.flops)


def _spared(stage: Stage, keep: Collection[int]) -> Cost:
    """Returns the bytes of the stage's values in `keep`, and the work that keeping them spares."""
    indices = [i for i, v in enumerate(stage.values) if v in keep]
    if not indices or isinstance(stage.content, ScanStage):
        return Cost()
    passes = stage.content.passes
    bare, kept = passes.keeping(()), passes.keeping(indices)
    held = passes.bytes_of(indices)
    return Cost(held, seconds=bare.seconds - kept.seconds, flops=bare.flops - kept.flops)
