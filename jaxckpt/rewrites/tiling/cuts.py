"""Works out whether a region can be cut along an axis, and how that cuts its inputs and outputs.

The axis is chosen on the region's largest value, which lies inside it. The axis analysis starts
from inputs, so the axis is first followed backward to those, and then forward to the outputs.
"""

import dataclasses
import functools
import math
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from jaxckpt.ir import params
from jaxckpt.ir.axes import rules
from jaxckpt.ir.axes.analysis import Axes, analyse
from jaxckpt.ir.axes.blame import mixer_behind
from jaxckpt.ir.axes.states import SUM, Mapped, Mixed, Reduced, State, Unknown
from jaxckpt.ir.evaluate import run
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program, trace
from jaxckpt.rewrites.tiling.regions import SMALL_SHARE


class NotTileable(Exception):
    """A region cannot be tiled in some way. The message is a clause that gives the reason."""

    @classmethod
    def at(cls, node: Node, reason: str) -> "NotTileable":
        """Returns the error for a `reason` that follows a node's name and source line."""
        return cls(f"the {params.label(node)} at {node.source} {reason}")


class Slots(NamedTuple):
    """A grouping of a region's inputs: those that are one array, cut in one way, share a slot.

    Attributes:
        first: The position of the first input in each slot.
        of_input: The slot of each input.
    """

    first: list[int]
    of_input: list[int]

    @classmethod
    def of(cls, keys: Sequence[Hashable]) -> "Slots":
        """Groups the inputs whose `keys` are equal."""
        distinct = list(dict.fromkeys(keys))
        return cls(list(map(keys.index, distinct)), list(map(distinct.index, keys)))


def input_states(axes: Axes) -> list[State]:
    """Returns how each of the program's inputs depends on the axis."""
    return [axes.states.get(v) for v in axes.program.inputs]


def follow(program: Program, v: int, dim: int, *, may_be_sharded: bool = False) -> Axes:
    """Follows dimension `dim` of value `v` through the whole program.

    Inputs that are only read in tiles count as mapped along it, so their gradients come in tiles.

    Args:
        may_be_sharded: Whether the caller's tiles take their share of every shard.

    Raises:
        NotTileable: Some operation mixes the axis, or would make a whole large value in each tile.
    """
    length, shards = program.shape(v)[dim], shards_along(program, v, dim)
    if shards > 1 and not may_be_sharded:
        raise NotTileable("that axis is sharded")
    seeds = _input_states_for(_with_output(program, v), dim)
    axes = analyse(program, seeds, length) if any(seeds) else _from_counters(program, v, dim)
    for state in (*axes.wanted, *([Unknown(axes.unknown)] if axes.unknown else ())):
        if isinstance(state, Mixed):
            raise NotTileable.at(mixer_behind(state.node, axes), "mixes its slices")
        if isinstance(state, Unknown):
            raise NotTileable.at(state.node, "could not be checked")
    if axes.states.get(v) != Mapped(dim) or None in axes.wanted:
        raise NotTileable("a result does not follow that axis")
    _require_tiles_alone(axes, SMALL_SHARE * math.prod(program.shape(v)))
    return axes


def shards_along(program: Program, v: int, dim: int) -> int:
    """Returns the number of shards into which the mesh divides dimension `dim` of value `v`."""
    return math.prod(axis.size for axis in program.split(v)[dim])


def require_joinable(axes: Axes, needs_grad: Collection[int]) -> None:
    """Refuses a maximum or minimum among the outputs at the positions `needs_grad`.

    Its gradient is shared among its ties, which a tile cannot count.
    """
    for i, (v, state) in enumerate(zip(axes.program.outputs, axes.wanted, strict=True)):
        if isinstance(state, Reduced) and state != SUM and i in needs_grad:
            maker = next(node for node in axes.program.nodes if v in node.outputs)
            raise NotTileable.at(maker, "shares its gradient among ties")


def require_cut(axes: Axes, wide: Collection[int]) -> None:
    """Refuses tiles that would each make all of a `wide` value, as for a sum that they all read."""
    for node, matches in axes.demand[0].items():
        whole = (v for x in matches for v, s in zip(node.outputs, x.results, strict=True) if not s)
        if any(v in wide for v in whole):
            raise NotTileable.at(node, "would make all of its result in each tile")


def before(node: Node, program: Program, state: State, position: int, length: int) -> State:
    """Returns the state in which `node` reads operand `position` for a first result in `state`."""
    sides = isinstance(state, Mapped) and rules.backward(node, program, 0, state, length)
    return sides[0][position] if sides else None


def inlined(program: Program) -> Program:
    """Inlines all checkpoints and custom derivatives. The result is for analysis only."""
    avals = (program.avals[v] for v in program.inputs)
    return trace(lambda *xs: run(program, xs), *avals, expand=True)


@functools.lru_cache(maxsize=2)
def _with_output(program: Program, v: int) -> Program:
    """Returns the program, inlined, with `v` as its first output."""
    program = dataclasses.replace(program, outputs=(v, *program.outputs))
    return inlined(program) if any(node.bodies for node in program.nodes) else program


def _input_states_for(program: Program, dim: int) -> list[State]:
    """Returns the states of the inputs that give tiles of the first output along `dim`.

    It goes back from that output to the inputs, and then forward, until no more are found.
    """
    first = dataclasses.replace(program, outputs=program.outputs[:1])
    states: list[State] = [None] * len(program.inputs)
    length = program.shape(program.outputs[0])[dim]
    axes = dataclasses.replace(analyse(first, states, length), wanted=[Mapped(dim)])
    while (more := _as_read(axes, program.inputs, states)) != states:
        states, axes = more, analyse(program, more, length, read_rules=False)
    return states


def _from_counters(program: Program, v: int, dim: int) -> Axes:
    """Follows an axis that starts at an `iota` and at no input, as a one-hot mask's classes do."""
    length, count = program.shape(v)[dim], len(program.inputs)
    iotas = [n.outputs[0] for n in program.nodes if params.counted_axis(n) is not None]
    states: list[State] = [None] * (count + len(iotas))
    axes = analyse(dataclasses.replace(program, outputs=(v,)), states[:count], length)
    axes = dataclasses.replace(axes, wanted=[Mapped(dim)])
    while (more := _as_read(axes, [*program.inputs, *iotas], states)) != states:
        states, counters = more, dict(zip(iotas, more[count:], strict=True))
        axes = analyse(program, states[:count], length, counters=counters)
    whole = (w for w, read in axes.demand[1].items() if None in read and w in program.makers)
    limit = SMALL_SHARE * math.prod(program.shape(v))
    if not any(states) or any(math.prod(program.shape(w)) > limit for w in whole):
        raise NotTileable("a result does not follow that axis")
    return axes


def _as_read(axes: Axes, values: Sequence[int], known: Sequence[State]) -> list[State]:
    """Adds to the `known` states of `values` those of the ones that are only read in tiles."""

    def only_state(v: int) -> State:
        state, *others = axes.demand[1].get(v) or {None}
        return state if isinstance(state, Mapped) and not others else None

    return [state or only_state(v) for v, state in zip(values, known, strict=True)]


def _require_tiles_alone(axes: Axes, limit: float) -> None:
    """Refuses a random draw, or a value above `limit` elements, that each tile would make whole."""
    runs, reads = axes.demand
    for node, matches in runs.items():
        cut = [v for v in node.outputs if any(reads.get(v, ()))]
        if cut and not any(state for match in matches for state in match.results):
            if node.is_a(Op.RANDOM_BITS):
                raise NotTileable.at(
                    node, "cannot draw a tile's numbers alone, as Threefry keys can"
                )
            if any(math.prod(axes.program.shape(v)) > limit for v in cut):
                raise NotTileable.at(node, "cannot make a tile of its result alone")
