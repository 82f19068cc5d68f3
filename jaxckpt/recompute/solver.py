"""Dynamic programming over a chain: the least time for every amount of peak memory.

Each link of the chain takes one of its choices, and consecutive links may stand together under an
outer checkpoint, which holds their inputs alone and runs them again before their backward pass.
This is the model of Rotor (Beaumont et al., 2019), with the choices inside a link of Rockmate
(Zhao et al., 2023). The tables are Pareto fronts in exact bytes, so they serve every budget.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxckpt.ir.schedule import RematSchedule, RematSegment

_MAX_POINTS = 400
_MAX_INNER_POINTS = 60
_MAX_GROUP_ENDS = 100
# Whole picoseconds add exactly, so plans that differ only in order tie.
_TICK = 1e-12


class Choice(NamedTuple):
    held: int
    peak: int
    seconds: float
    schedule: RematSchedule


class Link(NamedTuple):
    """A stage as the solver sees it.

    Attributes:
        closing: Its choices as the last link of a group, with the group's second run included.
        forward_seconds: What it adds to a group in any other place.
        entering: The bytes of each of its inputs, by the link that makes it.
    """

    start: int
    stop: int
    choices: Sequence[Choice]
    closing: Sequence[Choice]
    forward_seconds: float
    entering: Sequence[tuple[int, int]]


class _Group(NamedTuple):
    start: int
    stop: int
    inside: Front


@dataclasses.dataclass(frozen=True)
class Front:
    """Plans for the rest of a chain, in order of rising peak and falling time.

    Plan `k` starts with `heads[source[k]]`: a first move, and the front that follows it. It goes on
    with that front's plan `rest[k]`. If the move is a group, its inside is plan `inside[k]`.
    """

    peaks: np.ndarray
    ticks: np.ndarray
    heads: Sequence[tuple[Choice | _Group, Front]] = ()
    source: np.ndarray | None = None
    rest: np.ndarray | None = None
    inside: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.peaks)

    @property
    def seconds(self) -> np.ndarray:
        return self.ticks * _TICK

    def fastest_within(self, budget: float) -> int | None:
        index = int(np.searchsorted(self.peaks, budget, side="right")) - 1
        return index if index >= 0 else None

    def schedule(self, index: int) -> RematSchedule:
        items: RematSchedule = ()
        front = self
        while front.source is not None and front.rest is not None and front.inside is not None:
            move, following = front.heads[front.source[index]]
            if isinstance(move, Choice):
                items += move.schedule
            else:
                items += (
                    RematSegment(
                        move.start, move.stop, inner=move.inside.schedule(front.inside[index])
                    ),
                )
            front, index = following, front.rest[index]
        return items


_END = Front(np.zeros(1, np.int64), np.zeros(1, np.int64))


def solve(links: Sequence[Link]) -> Front:
    count = len(links)
    # In a long chain, groups start and end at every few links only.
    stride = math.ceil(count / _MAX_GROUP_ENDS) or 1
    longest = max(3 * math.isqrt(count), 4 * stride, 8)
    groups: list[list[tuple[int, int, Front]]] = [[] for _ in links]
    known: dict[object, Front] = {}
    for end in range(stride, count, stride):  # A group at the very end could save nothing.
        inside = _extend_inside(links[end - 1].closing, _END, 0.0, known)
        for first in range(end - 2, max(end - longest, 0) - 1, -1):
            link = links[first]
            inside = _extend_inside(link.choices, inside, link.forward_seconds, known)
            if first % stride == 0:
                entering = (entry for inner in links[first:end] for entry in inner.entering)
                held = sum(size for maker, size in entering if maker < first)
                groups[first].append((end, held, inside))

    fronts = [_END] * (count + 1)
    for i in range(count - 1, -1, -1):
        moves = [
            (_Group(links[i].start, links[end - 1].stop, inside), held, fronts[end])
            for end, held, inside in groups[i]
        ]
        fronts[i] = _extend(links[i].choices, fronts[i + 1], 0.0, moves, _MAX_POINTS)
    return fronts[0]


def _extend_inside(
    choices: Sequence[Choice], following: Front, extra_seconds: float, known: dict[object, Front]
) -> Front:
    """One more link at the head of a group. Groups of identical layers share their tables."""
    key = (id(following.peaks), extra_seconds, *(choice[:3] for choice in choices))
    if key not in known:
        known[key] = _extend(choices, following, extra_seconds, [], _MAX_INNER_POINTS)
    return dataclasses.replace(known[key], heads=[(choice, following) for choice in choices])


def _extend(
    choices: Sequence[Choice],
    following: Front,
    extra_seconds: float,
    groups: Sequence[tuple[_Group, int, Front]],
    limit: int,
) -> Front:
    """The front that puts one of `choices` before `following`, or a group before its own front."""
    held, peak = (np.array([[c[k]] for c in choices], np.int64) for k in (0, 1))
    cost = np.array([[round(c.seconds / _TICK) + round(extra_seconds / _TICK)] for c in choices])
    source, rest = np.divmod(np.arange(len(choices) * len(following)), len(following))
    peaks = np.maximum(peak, held + following.peaks).ravel()
    tables = [np.stack([peaks, (cost + following.ticks).ravel(), source, rest, rest])]
    heads: list[tuple[Choice | _Group, Front]] = [(choice, following) for choice in choices]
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
    peaks, ticks, source, rest, inside = table[:, _thinned(table[0], table[1], limit)]
    return Front(peaks, ticks, heads, source, rest, inside)


def _undominated(peaks: np.ndarray, ticks: np.ndarray) -> np.ndarray:
    order = np.argsort(peaks, kind="stable")
    sorted_ticks = ticks[order]
    record = np.concatenate([[True], sorted_ticks[1:] < np.minimum.accumulate(sorted_ticks)[:-1]])
    order = order[record]
    return order[np.append(peaks[order][1:] > peaks[order][:-1], True)]


def _thinned(peaks: np.ndarray, ticks: np.ndarray, limit: int) -> np.ndarray:
    """At most about `limit` points: both ends, and in each band of peaks the best bargain."""
    if len(peaks) <= limit:
        return np.arange(len(peaks))
    above = np.log(peaks - peaks[0] + (peaks[-1] - peaks[0]) / 20)
    band = ((above - above[0]) * (limit / (above[-1] - above[0]))).astype(np.int64)
    firsts = np.flatnonzero(np.diff(band, prepend=-1))
    excess = ticks - np.interp(peaks, peaks[firsts], ticks[firsts])
    best = np.lexsort((excess, band))[firsts]
    return np.unique(np.concatenate([[0], best, [len(peaks) - 1]]))
