"""The ways in which a value can depend on the slices of an axis. None means that it does not."""

import dataclasses
from collections.abc import Sequence
from typing import Literal, NamedTuple

from jaxckpt.ir.program import Node


@dataclasses.dataclass(frozen=True)
class Mapped:
    """Position j along `dim` needs slice `j // inner % length` alone."""

    dim: int
    inner: int = 1


@dataclasses.dataclass(frozen=True)
class Reduced:
    """The value is the sum, or the maximum or the like, of what each slice gives."""

    how: Literal["sum", "max", "min", "or", "and"]


@dataclasses.dataclass(frozen=True)
class Mixed:
    """`node` puts slices together. It would carry them in groups of `group`, if that is above 1."""

    node: Node
    group: int = 1


@dataclasses.dataclass(frozen=True)
class Unknown:
    """There is no rule for `node`."""

    node: Node


State = Mapped | Reduced | Mixed | Unknown | None
SUM = Reduced("sum")
Shapes = Sequence[tuple[int, ...]]


class Link(NamedTuple):
    """Dimensions that run over one index, by the position of the operand or result.

    If the node reduces over that index, it says how. That holds for the results which lack it.
    """

    operands: dict[int, int]
    results: dict[int, int]
    reduced: Reduced | None = None


def is_lost(state: State) -> bool:
    return isinstance(state, Mixed | Unknown)


def join(one: State, other: State, node: Node) -> State:
    """The state of a value that may be either. One that needs no slice fits a cut or a sum."""
    if one == other or isinstance(one, Mixed):
        return one
    if is_lost(other) or is_lost(one):
        return other if is_lost(other) else one
    given = one or other
    fits = None in (one, other) and (isinstance(given, Mapped) or given == SUM)
    return given if fits else Mixed(node)
