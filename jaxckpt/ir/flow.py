"""Which values follow from which."""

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
    """`seeds`, and the `results` of each step that reads a value found so far."""
    found = set(seeds)
    for step in steps:
        if not found.isdisjoint(step.inputs):
            found.update(results(step))
    return found


def upstream(
    steps: Sequence[Step], seeds: Iterable[int], operands: Callable[[Step, set[int]], Iterable[int]]
) -> set[int]:
    """`seeds`, and from the last step back, the `operands` that each adds to those found so far."""
    found = set(seeds)
    for step in reversed(steps):
        found.update(operands(step, found))
    return found


def needed(
    steps: Sequence[Step], seeds: Iterable[int], is_needed: Callable[[Step, set[int]], bool]
) -> tuple[list[Step], set[int]]:
    """The steps that `seeds` are computed by, in order, and the values that those read."""
    chosen = []

    def operands(step: Step, found: set[int]) -> tuple[int, ...]:
        if not is_needed(step, found):
            return ()
        chosen.append(step)
        return step.inputs

    found = upstream(steps, seeds, operands)
    return chosen[::-1], found
