"""Lists each stage's worthwhile choices, scans included, and hands the chain to the solver."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import TypeVar

from jaxckpt.cost.chain import Chain, ScanStage, Stage
from jaxckpt.cost.differentiation import Differentiated
from jaxckpt.cost.estimates import estimate_cost, forward_pass, loop_cost, placed
from jaxckpt.cost.passes import Cost
from jaxckpt.ir.schedule import RematSchedule, RematSegment, ScanRange, ScanSchedule, chunked
from jaxckpt.recompute.solver import Choice, Front, Link, solve

T = TypeVar("T")

_MAX_BODIES = 16
_MAX_NESTED_BODIES = 5


def front_of(chain: Chain) -> Front:
    """The fastest recipe for every peak."""
    solved: dict[object, list[tuple[tuple[ScanRange, ...], Cost]]] = {}
    links = []
    for stage in chain.stages:
        content, forward = stage.content, forward_pass([stage]).seconds
        if isinstance(content, Differentiated):
            choices = _straight(stage, content, content.passes.plain)
            bare = placed(stage, content.passes.keeping(()))
            closing = [Choice(*bare[:3], ())]
        else:
            key = _identity(content)
            if key not in solved:
                solved[key] = list(_looped(content))
            choices = [
                _choice(stage, cost, (ScanSchedule(stage.start, runs),))
                for runs, cost in solved[key]
            ]
            plain = _choice(stage, loop_cost(content, [ScanRange(content.length)]), ())
            choices = _undominated([plain, *choices])
            closing = [c._replace(seconds=c.seconds + forward) for c in choices]
        links.append(Link(stage.start, stage.stop, choices, closing, forward, stage.entering))
    return solve(links)


def _identity(loop: ScanStage) -> object:
    """Equal for scans whose recipes can be exchanged."""
    stages = tuple(
        (
            s.start,
            tuple(s.values),
            s.content.passes if isinstance(s.content, Differentiated) else _identity(s.content),
        )
        for s in loop.body.stages
    )
    return stages, loop.length, loop.carry, loop.scanned, loop.stacked, loop.held, loop.gradients


def _choice(stage: Stage, cost: Cost, schedule: RematSchedule) -> Choice:
    return Choice(*placed(stage, cost)[:3], schedule)


def _straight(stage: Stage, content: Differentiated, plain: Cost) -> list[Choice]:
    choices = [_choice(stage, plain, ())]
    for indices, cost in () if content.failure else content.passes.choices:
        keep = tuple(stage.values[i] for i in indices)
        choices.append(_choice(stage, cost, (RematSegment(stage.start, stage.stop, keep),)))
    return _undominated(choices)


def _looped(loop: ScanStage) -> Iterator[tuple[tuple[ScanRange, ...], Cost]]:
    for body in dict.fromkeys([(), *_flat_bodies(loop.body), *_nested_bodies(loop.body)]):
        plans: list[tuple[ScanRange, ...]] = [(ScanRange(loop.length, body),)]
        held = estimate_cost(loop.body, body, in_scan=True).held + 2 * loop.scanned
        plans += [chunked(loop.length, chunk, body) for chunk in _chunk_sizes(loop, held)]
        yield from ((runs, loop_cost(loop, runs)) for runs in plans)


def _flat_bodies(body: Chain) -> list[RematSchedule]:
    """Recipes for a scan's body that trade the bytes stacked an iteration against time."""
    combined = [Choice(0, 0, 0.0, ())]
    for stage in body.stages:
        content = stage.content
        if isinstance(content, Differentiated):
            choices = _straight(stage, content, content.passes.stacked)
        else:
            choices = [
                _choice(stage, cost, (ScanSchedule(stage.start, r),))
                for r, cost in _looped(content)
            ]
        traffic = 2 / body.hardware.bandwidth
        sums = [
            Choice(
                a.held + b.held,
                0,
                a.seconds + b.seconds + b.held * traffic,
                a.schedule + b.schedule,
            )
            for a in combined
            for b in choices
        ]
        combined = evenly_spaced(_undominated(sums), _MAX_BODIES)
    return [choice.schedule for choice in combined]


def _nested_bodies(body: Chain) -> list[RematSchedule]:
    """Recipes that stack the carry alone, and checkpoint again inside an iteration.

    One more stacks the results of attention too, which are small and slow to recompute.
    """
    if len(body.stages) < 2:
        return []
    front = front_of(body)
    indices = evenly_spaced(range(len(front)), _MAX_NESTED_BODIES)
    inners = [(), *(front.schedule(i) for i in indices)]
    keep = tuple(
        stage.values[i]
        for stage in body.stages
        if isinstance(stage.content, Differentiated)
        for i in sorted(frozenset().union(*stage.content.passes.together))
    )
    whole = RematSegment(0, body.stages[-1].stop)
    spans = [
        *(dataclasses.replace(whole, inner=x) for x in inners),
        dataclasses.replace(whole, keep=keep),
    ]
    return [(span,) for span in spans]


def _chunk_sizes(loop: ScanStage, held: int) -> list[int]:
    """Sizes near the one at which the stacked carries weigh as much as one chunk's residuals."""
    ideal = math.sqrt(loop.length * loop.carry / max(held, 1))
    ideal = min(max(ideal, 1.0), loop.length)
    near = range(max(int(ideal / 2), 1), min(int(ideal * 2) + 1, loop.length) + 1)
    divisors = sorted((n for n in near if loop.length % n == 0), key=lambda n: abs(n - ideal))
    return sorted({round(ideal), *divisors[:2]} - {loop.length})


def evenly_spaced(items: Sequence[T], limit: int) -> list[T]:
    if len(items) <= limit:
        return list(items)
    return [items[round(i * (len(items) - 1) / (limit - 1))] for i in range(limit)]


def _undominated(choices: Sequence[Choice]) -> list[Choice]:
    kept: list[Choice] = []
    for choice in sorted(choices, key=lambda c: (c.seconds, c.held, c.peak)):
        if not any(other.held <= choice.held and other.peak <= choice.peak for other in kept):
            kept.append(choice)
    return kept
