"""Finds the least time for every peak of memory, by dynamic programming over a chain of stages.

Each stage takes one of its choices, and consecutive stages may form a group under an outer
checkpoint, which holds their inputs alone and runs them again before their backward pass. This is
the model of Rotor (Beaumont et al., 2019), with the choices inside a stage of Rockmate (Zhao et
al., 2023). The tables are Pareto fronts in exact bytes, so one solution serves every budget.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxckpt.ir.schedule import RematSchedule, RematSegment

# About the most plans that a front keeps, for the whole chain and inside a group.
_MAX_POINTS = 400
_MAX_INNER_POINTS = 60
# The most places at which groups may start and end.
_MAX_GROUP_ENDS = 100
# Whole picoseconds add exactly, so plans that differ only in order tie.
_TICK = 1e-12


class StageChoice(NamedTuple):
    """One way to run a stage: its `schedule`, and the bytes and seconds of its `Cost`."""

    held: int
    peak: int
    seconds: float
    schedule: RematSchedule


class SolverStage(NamedTuple):
    """The stage that covers the nodes from `start` to `stop`, as the solver sees it.

    Attributes:
        closing: Its choices as the last stage of a group, with the group's second run included.
        forward_seconds: The time that it adds to a group in any other place.
        entering: For each activation that it reads first, the `start` of the stage that makes it,
            and its bytes.
    """

    start: int
    stop: int
    choices: Sequence[StageChoice]
    closing: Sequence[StageChoice]
    forward_seconds: float
    entering: Sequence[tuple[int, int]]


class _Group(NamedTuple):
    """An outer checkpoint around the nodes from `start` to `stop`, with the plans inside it."""

    start: int
    stop: int
    inside: Front


@dataclasses.dataclass(frozen=True)
class Front:
    """A Pareto front of plans for the rest of a chain, in order of rising peak and falling time.

    Attributes:
        peaks: The peak of each plan, in bytes.
        ticks: The time of each plan, in picoseconds.
        heads: The possible first moves, each with the front of what follows it.
        steps: For each plan, three indices: of its head, of its plan in the front that follows,
            and, if the move is a group, of the plan inside the group.
    """

    peaks: np.ndarray
    ticks: np.ndarray
    heads: Sequence[tuple[StageChoice | _Group, Front]] = ()
    steps: Sequence[Sequence[int]] | np.ndarray = ()

    def __len__(self) -> int:
        return len(self.peaks)

    @property
    def seconds(self) -> np.ndarray:
        """The time of each plan, in seconds."""
        return self.ticks * _TICK

    def fastest_within(self, budget: float) -> int | None:
        """Returns the index of the fastest plan whose peak fits `budget`, or None if none does."""
        index = int(np.searchsorted(self.peaks, budget, side="right")) - 1
        return index if index >= 0 else None

    def schedule(self, index: int) -> RematSchedule:
        """Returns the remat schedule of the plan at `index`."""
        items: RematSchedule = ()
        front = self
        while front.heads:
            head, index, inside = front.steps[index]
            move, front = front.heads[head]
            if isinstance(move, StageChoice):
                items += move.schedule
            else:
                items += (RematSegment(move.start, move.stop, inner=move.inside.schedule(inside)),)
        return items


_END = Front(np.zeros(1, np.int64), np.zeros(1, np.int64))


def solve(stages: Sequence[SolverStage]) -> Front:
    """Returns the Pareto front of the whole chain.

    It is exact for a short chain. A long one has its fronts thinned, and so comes only close.
    """
    count = len(stages)
    # In a long chain, groups start and end at every few stages only.
    stride = math.ceil(count / _MAX_GROUP_ENDS) or 1
    # The best groups have about √count stages, so far longer ones are not tried.
    longest = max(3 * math.isqrt(count), 4 * stride, 8)
    # For each first stage, its groups, with the bytes of their inputs and the stage after them.
    groups: list[list[tuple[_Group, int, int]]] = [[] for _ in stages]
    known: dict[object, Front] = {}
    for end in range(stride, count, stride):  # A group at the very end could save nothing.
        inside = _extend_inside(stages[end - 1].closing, _END, 0.0, known)
        for first in range(end - 2, max(end - longest, 0) - 1, -1):
            stage = stages[first]
            inside = _extend_inside(stage.choices, inside, stage.forward_seconds, known)
            if first % stride == 0:
                entering = (entry for inner in stages[first:end] for entry in inner.entering)
                held = sum(size for made, size in entering if made < stage.start)
                groups[first].append((_Group(stage.start, stages[end - 1].stop, inside), held, end))

    fronts = [_END] * (count + 1)
    for i in range(count - 1, -1, -1):
        moves = [(group, held, fronts[end]) for group, held, end in groups[i]]
        fronts[i] = _extend(stages[i].choices, fronts[i + 1], 0.0, moves, _MAX_POINTS)
    return fronts[0]


def _extend_inside(
    choices: Sequence[StageChoice],
    following: Front,
    extra_seconds: float,
    known: dict[object, Front],
) -> Front:
    """Puts one more stage at the head of a group, and adds `extra_seconds` for its second run.

    `known` caches the tables, which groups of identical layers share.
    """
    key = (id(following.peaks), extra_seconds, *(choice[:3] for choice in choices))
    if key not in known:
        known[key] = _extend(choices, following, extra_seconds, [], _MAX_INNER_POINTS)
    return dataclasses.replace(known[key], heads=[(choice, following) for choice in choices])


def _extend(
    choices: Sequence[StageChoice],
    following: Front,
    extra_seconds: float,
    groups: Sequence[tuple[_Group, int, Front]],
    limit: int,
) -> Front:
    """Returns the front whose plans start with one of `choices`, or with one of `groups`.

    Args:
        following: The front that follows any of the choices.
        extra_seconds: A time that is added to each choice.
        groups: Each group, with the bytes of its inputs and the front that follows it.
        limit: About the most plans to return.
    """
    held, peak = (np.array([[c[k]] for c in choices], np.int64) for k in (0, 1))
    cost = np.array([[round(c.seconds / _TICK) + round(extra_seconds / _TICK)] for c in choices])
    head, rest = np.divmod(np.arange(len(choices) * len(following)), len(following))
    peaks = np.maximum(peak, held + following.peaks).ravel()
    # A table has a column for each plan: its peak, its ticks, and its row of `Front.steps`.
    tables = [np.stack([peaks, (cost + following.ticks).ravel(), head, rest, rest])]
    heads: list[tuple[StageChoice | _Group, Front]] = [(choice, following) for choice in choices]
    for group, inputs, after in groups:
        # Each side takes its fastest plan within each peak that either side can have.
        peaks = np.concatenate([group.inside.peaks, inputs + after.peaks])
        peaks = peaks[peaks >= max(group.inside.peaks[0], inputs + after.peaks[0])]
        inside = np.searchsorted(group.inside.peaks, peaks, side="right") - 1
        rest = np.searchsorted(after.peaks, peaks - inputs, side="right") - 1
        ticks = group.inside.ticks[inside] + after.ticks[rest]
        tables.append(np.stack([peaks, ticks, np.full_like(rest, len(heads)), rest, inside]))
        heads.append((group, after))
    table = np.concatenate(tables, axis=1)
    table = table[:, _undominated(table[0], table[1])]
    table = table[:, _thinned(table[0], table[1], limit)]
    return Front(peaks=table[0], ticks=table[1], heads=heads, steps=table[2:].T)


def _undominated(peaks: np.ndarray, ticks: np.ndarray) -> np.ndarray:
    """Returns the indices of the plans on the Pareto front, in order of rising peak."""
    order = np.argsort(peaks, kind="stable")
    sorted_ticks = ticks[order]
    record = np.concatenate([[True], sorted_ticks[1:] < np.minimum.accumulate(sorted_ticks)[:-1]])
    order = order[record]
    return order[np.append(peaks[order][1:] > peaks[order][:-1], True)]


def _thinned(peaks: np.ndarray, ticks: np.ndarray, limit: int) -> np.ndarray:
    """Returns the indices of at most about `limit` points of a front.

    They are both ends and, in each band of peaks, the point that lies furthest below the curve.
    """
    if len(peaks) <= limit:
        return np.arange(len(peaks))
    # The bands are spaced logarithmically, so they are finest near the lowest peak.
    above = np.log(peaks - peaks[0] + (peaks[-1] - peaks[0]) / 20)
    band = ((above - above[0]) * (limit / (above[-1] - above[0]))).astype(np.int64)
    firsts = np.flatnonzero(np.diff(band, prepend=-1))
    excess = ticks - np.interp(peaks, peaks[firsts], ticks[firsts])
    best = np.lexsort((excess, band))[firsts]
    return np.unique(np.concatenate([[0], best, [len(peaks) - 1]]))
