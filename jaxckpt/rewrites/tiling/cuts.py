"""Follows one axis of a region's widest value to the region's inputs and outputs."""

import dataclasses
import functools
import math
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from jaxckpt.ir import params
from jaxckpt.ir.axes import rules
from jaxckpt.ir.axes.analysis import Axes, analyse
from jaxckpt.ir.axes.states import SUM, Mapped, Mixed, Reduced, State, Unknown
from jaxckpt.ir.evaluate import run
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program, trace
from jaxckpt.rewrites.tiling.regions import NARROW


class Obstacle(Exception):
    """Why a region cannot be cut along an axis."""

    @classmethod
    def at(cls, node: Node, fault: str) -> "Obstacle":
        return cls(f"the {params.label(node)} at {node.source} {fault}")


class Slots(NamedTuple):
    """Inputs that are the same array, cut in the same way, share one slot.

    Attributes:
        first: An input for each slot.
        of_input: The slot of each input.
    """

    first: list[int]
    of_input: list[int]

    @classmethod
    def of(cls, keys: Sequence[Hashable]) -> "Slots":
        distinct = list(dict.fromkeys(keys))
        return cls(list(map(keys.index, distinct)), list(map(distinct.index, keys)))


def input_states(axes: Axes) -> list[State]:
    return [axes.states.get(v) for v in axes.program.inputs]


def follow(program: Program, v: int, dim: int) -> Axes:
    """The axis that is `dim` of value `v`.

    Inputs that are only read in tiles count as carrying it, so their gradients come in tiles too.

    Raises:
        Obstacle: Some operation mixes the axis, or would make a whole wide value in each tile.
    """
    length = program.shape(v)[dim]
    if program.split(v)[dim]:
        raise Obstacle("that axis is sharded")
    axes = analyse(program, _seeds(_opened(program, v), dim), length)
    for state in (*axes.wanted, *([Unknown(axes.unknown)] if axes.unknown else ())):
        if isinstance(state, Mixed):
            raise Obstacle.at(state.node, "mixes its slices")
        if isinstance(state, Unknown):
            raise Obstacle.at(state.node, "could not be checked")
    if axes.states.get(v) != Mapped(dim) or None in axes.wanted:
        raise Obstacle("a result does not follow that axis")
    _require_tiles_alone(axes, NARROW * math.prod(program.shape(v)))
    return axes


def require_joinable(axes: Axes, needs_grad: Collection[int]) -> None:
    """The gradient of a maximum is shared among its ties, which a tile cannot count."""
    for i, (v, state) in enumerate(zip(axes.program.outputs, axes.wanted, strict=True)):
        if isinstance(state, Reduced) and state != SUM and i in needs_grad:
            maker = next(node for node in axes.program.nodes if v in node.outputs)
            raise Obstacle.at(maker, "shares its gradient among ties")


def before(node: Node, program: Program, state: State, position: int, length: int) -> State:
    """The state in which a node reads an operand, if it is to make a tile of its first result."""
    sides = isinstance(state, Mapped) and rules.backward(node, program, 0, state, length)
    return sides[0][position] if sides else None


@functools.lru_cache(maxsize=2)
def _opened(program: Program, v: int) -> Program:
    """The program with `v` as its first output, and without checkpoints and custom derivatives."""
    program = dataclasses.replace(program, outputs=(v, *program.outputs))
    if not any(node.bodies for node in program.nodes):
        return program
    return trace(
        lambda *xs: run(program, xs), *(program.avals[w] for w in program.inputs), expand=True
    )


def _seeds(program: Program, dim: int) -> list[State]:
    """Goes back from the first output to the inputs, and then forward, until no more are found."""
    first = dataclasses.replace(program, outputs=program.outputs[:1])
    seeds: list[State] = [None] * len(program.inputs)
    length = program.shape(program.outputs[0])[dim]
    axes = dataclasses.replace(analyse(first, seeds, length), wanted=[Mapped(dim)])

    def seed(v: int, known: State) -> State:
        state, *others = axes.demand[1].get(v) or {None}
        return known or (state if isinstance(state, Mapped) and not others else None)

    while (more := list(map(seed, program.inputs, seeds))) != seeds:
        seeds, axes = more, analyse(program, more, length, read_rules=False)
    return seeds


def _require_tiles_alone(axes: Axes, limit: float) -> None:
    """Only some generators give a tile's numbers without drawing all of them."""
    runs, reads = axes.demand
    for node, matches in runs.items():
        cut = [v for v in node.outputs if any(reads.get(v, ()))]
        if cut and not any(state for match in matches for state in match.results):
            if node.is_a(Op.RANDOM_BITS):
                raise Obstacle.at(node, "cannot draw a tile's numbers alone, as Threefry keys can")
            if any(math.prod(axes.program.shape(v)) > limit for v in cut):
                raise Obstacle.at(node, "cannot make a tile of its result alone")
