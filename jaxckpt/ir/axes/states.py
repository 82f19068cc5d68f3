"""Defines the ways in which a value can depend on an axis that is cut into slices.

The state None means that the value does not depend on the axis at all.
"""

import dataclasses
from collections.abc import Sequence
from typing import Literal, NamedTuple

from jaxckpt.ir.program import Node


@dataclasses.dataclass(frozen=True)
class Mapped:
    """A value that is mapped along the axis, as under `vmap`.

    Position j along its dimension `dim` needs only the slice `j // inner % length`, where `length`
    is the number of slices. `inner` is above 1 where a reshape has merged later dimensions in.
    """

    dim: int
    inner: int = 1


@dataclasses.dataclass(frozen=True)
class Reduced:
    """A value that is the sum, maximum or other reduction of what each slice gives."""

    how: Literal["sum", "max", "min", "or", "and"]


@dataclasses.dataclass(frozen=True)
class Mixed:
    """A value in which `node` has combined slices, so that it cannot be computed in tiles.

    If `group` is above 1, the value would be mapped if that many slices were taken as one.
    """

    node: Node
    group: int = 1


@dataclasses.dataclass(frozen=True)
class Unknown:
    """A value that follows from `node`, for which the analysis has no rule."""

    node: Node


State = Mapped | Reduced | Mixed | Unknown | None
SUM = Reduced("sum")
Shapes = Sequence[tuple[int, ...]]


class Link(NamedTuple):
    """The dimensions of one node's operands and results that run over the same index.

    Attributes:
        operands: The dimension in each operand that has the index, by the operand's position.
        results: The dimension in each result that has it.
        reduced: How the other results reduce over the index, if they do.
    """

    operands: dict[int, int]
    results: dict[int, int]
    reduced: Reduced | None = None


def is_lost(state: State) -> bool:
    """Returns whether the analysis could not follow the axis to a value in this state."""
    return isinstance(state, Mixed | Unknown)


def join(one: State, other: State, node: Node) -> State:
    """Returns the state of a value that may be in either state, such as a branch's result.

    A value that does not depend on the axis can be cut into tiles or be one term of a sum, so it
    takes on those states. Any other conflict is blamed on `node`.
    """
    if one == other or isinstance(one, Mixed):
        return one
    if is_lost(other) or is_lost(one):
        return other if is_lost(other) else one
    given = one or other
    fits = None in (one, other) and (isinstance(given, Mapped) or given == SUM)
    return given if fits else Mixed(node)
