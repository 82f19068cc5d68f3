"""Compares rivals from rounds in which some of them ran one after another."""

import math
import statistics
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

K = TypeVar("K", bound=Hashable)


def standings(rounds: Sequence[Mapping[K, float]], anchor: K) -> dict[K, float]:
    """Returns each rival's seconds, at the speed that the device had for `anchor`.

    A device's speed drifts, with its heat and its neighbours, by more than plans differ. So times
    count only beside those of the same round. `anchor` ran in the last, and each round shares a
    rival with a later one.
    """
    seconds = {anchor: statistics.median(times[anchor] for times in rounds if anchor in times)}
    for times in reversed(rounds):
        known = next(rival for rival in seconds if rival in times)
        for rival in [rival for rival in times if rival not in seconds]:
            seconds[rival] = seconds[known] * _ratio(rounds, rival, known)
    return seconds


def _ratio(rounds: Sequence[Mapping[K, float]], one: K, other: K) -> float:
    """Returns the ratio of two rivals' times, from the middle half of the rounds they shared."""
    shared = (times for times in rounds if one in times and other in times)
    logs = sorted(math.log(times[one] / times[other]) for times in shared)
    # The outer quarters hold the runs that something disturbed.
    cut = (len(logs) + 1) // 4
    return math.exp(statistics.fmean(logs[cut : len(logs) - cut]))
