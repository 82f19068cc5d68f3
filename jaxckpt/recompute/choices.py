"""Lists the worthwhile ways to checkpoint each stage of a chain, and hands them to the solver.

A straight-line stage chooses which of its tensors to keep. A scan chooses a schedule for its body,
and whether to checkpoint chunks of iterations as well.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from jaxckpt.cost.chain import Chain, ScanStage, Stage
from jaxckpt.cost.differentiation import StraightStage
from jaxckpt.cost.estimates import estimate_cost, forward_pass, loop_cost, with_outside_bytes
from jaxckpt.cost.passes import Cost
from jaxckpt.ir.schedule import RematSchedule, RematSegment, ScanRange, ScanSchedule, chunked
from jaxckpt.recompute.solver import Front, SolverStage, StageChoice, solve

T = TypeVar("T")
# One way to run a scan, and its cost.
_ScanOption = tuple[tuple[ScanRange, ...], Cost]

# The most schedules of each kind that are tried for the body of a scan.
_MAX_BODIES = 16
_MAX_NESTED_BODIES = 5


def front_of(chain: Chain) -> Front:
    """Returns the fastest remat schedule of `chain` for every peak of memory."""
    solved: dict[object, list[_ScanOption]] = {}
    stages = []
    for stage in chain.stages:
        content, forward = stage.content, forward_pass([stage]).seconds
        if isinstance(content, StraightStage):
            choices = _straight_choices(stage, content, content.passes.plain)
            closing = [_choice(stage, content.passes.keeping(()), ())]
        else:
            if (key := _identity(content)) not in solved:
                solved[key] = list(_scan_options(content))
            plain = _choice(stage, loop_cost(content, [ScanRange(content.length)]), ())
            choices = _undominated([plain, *_scan_choices(stage, solved[key])])
            closing = [c._replace(seconds=c.seconds + forward) for c in choices]
        stages.append(
            SolverStage(stage.start, stage.stop, choices, closing, forward, stage.entering)
        )
    return solve(stages)


def _identity(content: StraightStage | ScanStage) -> object:
    """Returns a key that is equal for stages whose schedules can be exchanged."""
    if isinstance(content, StraightStage):
        return content.passes
    stages = tuple((s.start, tuple(s.values), _identity(s.content)) for s in content.body.stages)
    return stages, *(value for name, value in vars(content).items() if name != "body")


def _choice(stage: Stage, cost: Cost, schedule: RematSchedule) -> StageChoice:
    """Returns the choice of running `stage` under `schedule`, where its own cost is `cost`."""
    return StageChoice(*with_outside_bytes(stage, cost)[:3], schedule)


def _straight_choices(stage: Stage, content: StraightStage, plain: Cost) -> list[StageChoice]:
    """Returns a straight stage's worthwhile choices. `plain` is its cost with no checkpoint."""
    choices = [_choice(stage, plain, ())]
    for indices, cost in () if content.failed else content.passes.choices:
        keep = tuple(stage.values[i] for i in indices)
        choices.append(_choice(stage, cost, (RematSegment(stage.start, stage.stop, keep),)))
    return _undominated(choices)


def _scan_choices(stage: Stage, options: Iterable[_ScanOption]) -> list[StageChoice]:
    return [_choice(stage, cost, (ScanSchedule(stage.start, runs),)) for runs, cost in options]


def _scan_options(loop: ScanStage) -> Iterator[_ScanOption]:
    """Yields each schedule for a scan's body, with and without chunks of iterations around it."""
    for body in dict.fromkeys([(), *_flat_bodies(loop.body), *_nested_bodies(loop.body)]):
        plans: list[tuple[ScanRange, ...]] = [(ScanRange(loop.length, body),)]
        held = estimate_cost(loop.body, body, in_scan=True).held + 2 * loop.scanned
        plans += [chunked(loop.length, chunk, body) for chunk in _chunk_sizes(loop, held)]
        yield from ((runs, loop_cost(loop, runs)) for runs in plans)


def _flat_bodies(body: Chain) -> list[RematSchedule]:
    """Returns schedules for a scan's body that trade the bytes that it stacks against time."""
    combined = [StageChoice(held=0, peak=0, seconds=0.0, schedule=())]
    per_byte = 2 / body.hardware.bandwidth  # A stacked byte is written once and read once.

    def joined(a: StageChoice, b: StageChoice) -> StageChoice:
        seconds = a.seconds + b.seconds + b.held * per_byte
        return a._replace(held=a.held + b.held, seconds=seconds, schedule=a.schedule + b.schedule)

    for stage in body.stages:
        if isinstance(stage.content, StraightStage):
            choices = _straight_choices(stage, stage.content, stage.content.passes.stacked)
        else:
            choices = _scan_choices(stage, _scan_options(stage.content))
        sums = [joined(a, b) for a in combined for b in choices]
        combined = evenly_spaced(_undominated(sums), _MAX_BODIES)
    return [choice.schedule for choice in combined]


def _nested_bodies(body: Chain) -> list[RematSchedule]:
    """Returns schedules that stack only the carry, and checkpoint again inside an iteration.

    The last one stacks the results of attention too, which are small and slow to recompute.
    """
    if len(body.stages) < 2:
        return []
    front = front_of(body)
    indices = evenly_spaced(range(len(front)), _MAX_NESTED_BODIES)
    inners = [(), *(front.schedule(i) for i in indices)]
    keep = tuple(
        stage.values[i]
        for stage in body.stages
        if isinstance(stage.content, StraightStage)
        for i in sorted(frozenset().union(*stage.content.passes.together))
    )
    stop = body.stages[-1].stop
    return [*((RematSegment(0, stop, inner=x),) for x in inners), (RematSegment(0, stop, keep),)]


def _chunk_sizes(loop: ScanStage, held: int) -> list[int]:
    """Returns chunk sizes at which the stacked carries take about as much as a chunk's residuals.

    `held` is the bytes of one iteration's residuals. Sizes that divide the length are tried too,
    since a shorter last chunk costs a copy of the scanned inputs.
    """
    ideal = math.sqrt(loop.length * loop.carry / max(held, 1))
    ideal = min(max(ideal, 1.0), loop.length)
    near = range(max(int(ideal / 2), 1), min(int(ideal * 2) + 1, loop.length) + 1)
    divisors = sorted((n for n in near if loop.length % n == 0), key=lambda n: abs(n - ideal))
    return sorted({round(ideal), *divisors[:2]} - {loop.length})


def evenly_spaced(items: Sequence[T], limit: int) -> list[T]:
    """Returns at most `limit` evenly spaced items, which include the first and the last."""
    if len(items) <= limit:
        return list(items)
    return [items[round(i * (len(items) - 1) / (limit - 1))] for i in range(limit)]


def _undominated(choices: Sequence[StageChoice]) -> list[StageChoice]:
    """Returns the choices that no other matches in time, held bytes and peak all at once."""
    kept: list[StageChoice] = []
    for choice in sorted(choices, key=lambda c: (c.seconds, c.held, c.peak)):
        if not any(other.held <= choice.held and other.peak <= choice.peak for other in kept):
            kept.append(choice)
    return kept
