"""Splits a loss into what runs once before, what runs in tiles of rows, and what runs after.

Few losses keep rows apart from start to end, but the model, which takes the memory, usually does.
The work that mixes rows runs on the whole batch, before or after the tiles, so the result is exact.
"""

import dataclasses
import functools
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp

from jaxckpt.accumulation.rows import BatchAnalysis
from jaxckpt.ir.axes.analysis import Axes
from jaxckpt.ir.axes.loop import ByPosition, vjp_at
from jaxckpt.ir.axes.states import SUM, Mapped, Reduced, is_lost
from jaxckpt.ir.axes.tiles import Tile, run_tile
from jaxckpt.ir.evaluate import run
from jaxckpt.ir.flow import downstream, needed
from jaxckpt.ir.program import Node, Program, is_float, is_ref, trace
from jaxckpt.types import Aval, Value


@dataclasses.dataclass(frozen=True, eq=False)
class TilePhases:
    """A loss in three phases. Each takes the loss's inputs, and then the last phase's results.

    Attributes:
        rows: The analysis of the whole loss.
        before: Prepares the data that mixes rows, such as the total of a mask.
        tiled: The model, as far as its rows stay apart. `wanted` says how its results are joined.
        after: The rest, up to the loss's own outputs.
        needs_grad: The results of `tiled` that the gradient flows through, by position.
    """

    rows: BatchAnalysis
    before: Program
    tiled: Axes
    after: Program
    needs_grad: list[int]

    @property
    def result_avals(self) -> list[Aval]:
        """The types of the results of `tiled`, for the whole batch."""
        return [self.tiled.program.avals[v] for v in self.tiled.program.outputs]

    def tile(self, size: int, shards: int, start: Value, replicas: int = 1) -> Tile:
        """Returns the tile of `size` rows in all, as it lies in one replica's own arrays."""
        slices = size // self.rows.group
        return Tile(self.tiled.length // replicas, slices // replicas, shards // replicas, start)

    def in_batch(self, tile: Tile, replica: Value) -> Tile:
        """Returns a replica's tile as it lies in the whole batch."""
        start = replica * (tile.length // tile.shards) + tile.start
        length = self.tiled.length
        return Tile(length, tile.size, tile.shards, start, length // tile.length)

    def share(self, v: int, replicas: int) -> Aval:
        """Returns the type of one replica's part of a value of `tiled`."""
        aval, length = self.tiled.program.avals[v], self.tiled.length
        shape = Tile(length, length // replicas, 1, 0).shape(aval.shape, self.tiled.states.get(v))
        return aval.update(shape=shape)

    def program(self, size: int, shards: int, replicas: int = 1) -> Program:
        """Traces `tiled` for one replica's share of `size` rows.

        It takes that replica's arrays, its index if there are several, and where the tile starts.
        """
        program, states = self.tiled.program, self.tiled.states

        def fn(args: list[Value], replica: list[Value], start: Value) -> list[Value]:
            tile = self.tile(size, shards, start, replicas)
            parts = list(map(tile.cut, args, map(states.get, program.inputs)))
            return run_tile(self.tiled, self.in_batch(tile, *replica) if replica else tile, parts)

        index = jax.ShapeDtypeStruct((), jnp.int32)
        avals = [self.share(v, replicas) for v in program.inputs]
        return trace(fn, avals, [index] * (replicas > 1), index)

    def finish(
        self, args: list[Value], scale: Value
    ) -> tuple[list[Value], ByPosition, list[Value]]:
        """Runs `after` in both passes, with `scale` as the cotangent of the loss.

        Returns:
            The loss's outputs, the gradients of the weights that `after` reads itself, and the
            cotangents of the results in `needs_grad`.
        """
        read = [i for i in range(self.rows.trained) if self.after.inputs[i] in self.after.last_use]
        return self._differentiate_after(read, args, scale)

    def _differentiate_after(
        self, weights: list[int], args: list[Value], scale: Value
    ) -> tuple[list[Value], ByPosition, list[Value]]:
        results = [len(self.rows.dims) + i for i in self.needs_grad]
        outputs, pullback = vjp_at(functools.partial(run, self.after), args, weights + results, [0])
        grads = pullback([jnp.asarray(scale, outputs[0].dtype)])
        return outputs, {i: grads[i] for i in weights}, [grads[i] for i in results]

    @functools.cached_property
    def cotangents(self) -> Program:
        """A program from the inputs of `after` and the loss's cotangent to those of the tiles."""
        avals = [self.after.avals[v] for v in (*self.after.inputs, self.after.outputs[0])]
        program = trace(lambda *xs: self._differentiate_after([], [*xs[:-1]], xs[-1])[2], *avals)
        return _part(program, program.inputs, program.outputs)

    @functools.cached_property
    def awaited(self) -> list[int]:
        """The positions of the results that must be known before any tile is differentiated."""
        program = self.cotangents
        results = program.inputs[len(self.rows.dims) : -1]
        found = [i for i, v in enumerate(results) if v in program.last_use]
        return list(range(len(results))) if set(found) & set(self.needs_grad) else found

    @property
    def takes_two_passes(self) -> bool:
        """Whether the cotangents depend on the trained model's results for the whole batch."""
        return not set(self.needs_grad).isdisjoint(self.awaited)


def phases_of(rows: BatchAnalysis) -> TilePhases | None:
    """Splits a loss into its phases, or returns None if no trained weight could run in tiles."""
    axes, program = rows.axes, rows.axes.program
    if any(is_ref(aval) for aval in program.avals):  # Values would pass between phases unseen.
        return None
    with_grad = downstream(program.nodes, program.inputs[: rows.trained]) & rows.behind_loss[1]

    def must_wait(node: Node) -> bool:
        match = axes.matches.get(node)
        if node.has_effects or not match:
            return node.has_effects
        # The gradient of a maximum is shared among its ties, which a tile cannot count.
        results = zip(node.outputs, match.results, strict=True)
        has_ties = any(isinstance(s, Reduced) and s != SUM and v in with_grad for v, s in results)
        reads_sum = any(isinstance(axes.states.get(v), Reduced) for v in node.inputs)
        return bool(has_ties or reads_sum or match.unknown or any(map(is_lost, match.results)))

    late = downstream(
        program.nodes, (v for n in filter(must_wait, program.nodes) for v in n.outputs)
    )
    in_tiles = {v for node in axes.matches for v in node.outputs if v in rows.heavy} - late
    whole = _part(program, in_tiles, program.outputs, effects=True)
    results = sorted(in_tiles & whole.last_use.keys())
    needs_grad = [i for i, v in enumerate(results) if v in with_grad and is_float(program.avals[v])]
    # A function that is only evaluated has a constant for its loss.
    cut = needs_grad if program.outputs[0] in axes.states else range(len(results))
    if not any(isinstance(axes.states.get(results[i]), Mapped | Reduced) for i in cut):
        return None
    lifted = {v for node in axes.lifted for v in node.outputs}
    prepared = sorted(lifted & _part(program, lifted, results).last_use.keys())
    tiled = _part(program, [*program.inputs, *prepared], results)
    return TilePhases(
        rows,
        before=_part(program, program.inputs, prepared),
        tiled=dataclasses.replace(
            axes, program=tiled, wanted=[axes.states.get(v) for v in results]
        ),
        after=dataclasses.replace(whole, inputs=(*program.inputs, *results)),
        needs_grad=needs_grad,
    )


def _part(
    program: Program, inputs: Collection[int], outputs: Sequence[int], *, effects: bool = False
) -> Program:
    """Returns the part of a program that computes `outputs` once `inputs` are given.

    With `effects`, it also keeps every node that has one.
    """
    given = set(inputs)

    def is_needed(node: Node, found: set[int]) -> bool:
        return (effects and node.has_effects) or any(
            v in found and v not in given for v in node.outputs
        )

    nodes = tuple(needed(program.nodes, outputs, is_needed)[0])
    return dataclasses.replace(
        program, inputs=(*inputs,), outputs=(*outputs,), nodes=nodes, calls={}
    )
