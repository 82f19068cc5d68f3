"""Finds which values depend on which, in any sequence of steps with numbered inputs and outputs.

The steps must be in the order in which they run. Side effects are not followed: see `order`.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, TypeVar


class _Step(Protocol):
    @property
    def inputs(self) -> tuple[int, ...]: ...
    @property
    def outputs(self) -> tuple[int, ...]: ...


Step = TypeVar("Step", bound=_Step)


def downstream(
    steps: Sequence[Step],
    seeds: Iterable[int],
    results: Callable[[Step], Iterable[int]] = lambda step: step.outputs,
) -> set[int]:
    """Returns `seeds` and the values that depend on them.

    `results` says which values a step passes the dependence on to. By default those are all of its
    outputs.
    """
    found = set(seeds)
    for step in steps:
        if not found.isdisjoint(step.inputs):
            found.update(results(step))
    return found


def upstream(
    steps: Sequence[Step], seeds: Iterable[int], operands: Callable[[Step, set[int]], Iterable[int]]
) -> set[int]:
    """Returns `seeds` and the values that they depend on.

    From the last step back, `operands(step, found)` says which values to add to those found so far.
    """
    found = set(seeds)
    for step in reversed(steps):
        found.update(operands(step, found))
    return found


def needed(
    steps: Sequence[Step], seeds: Iterable[int], is_needed: Callable[[Step, set[int]], bool]
) -> tuple[list[Step], set[int]]:
    """Returns the steps that compute `seeds`, in order, and `seeds` with all that those steps read.

    From the last step back, `is_needed(step, found)` decides on each, given the values found so
    far.
    """
    chosen, found = [], set(seeds)
    for step in reversed(steps):
        if is_needed(step, found):
            chosen.append(step)
            found.update(step.inputs)
    return chosen[::-1], found
