"""Runs a region's loop over tiles on each device apart, so that no tile waits for a collective.

Each pass gathers what its tiles read whole before the loop, and reduces each device's sums after
it. Both happen inside the pass, so only sharded arrays are kept from one pass for the other.
"""

import dataclasses
import functools
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxckpt.ir.axes.analysis import Axes, analyse
from jaxckpt.ir.axes.loop import ByPosition
from jaxckpt.ir.axes.states import SUM, State
from jaxckpt.ir.axes.tiles import Tile, run_tile
from jaxckpt.ir.program import Program, trace
from jaxckpt.rewrites.tiling.cuts import NotTileable, input_states
from jaxckpt.rewrites.tiling.loops import RegionLoop, Totals
from jaxckpt.rewrites.tiling.shards import RegionShards, ShardedAxis
from jaxckpt.types import Aval, Value


@dataclasses.dataclass(frozen=True)
class ShardedLoop(RegionLoop):
    """A `RegionLoop` in which each of the `devices` runs the tiles of its own shard."""

    devices: RegionShards

    def _run(
        self, args: list[Value], wrt: Collection[int], cotangents: ByPosition, *, with_results: bool
    ) -> Totals:
        devices, program = self.devices, self.axes.program
        by_input = list(zip(*(input_states(axis.axes) for axis in devices.axes), strict=True))
        by_output = list(zip(*(axis.axes.wanted for axis in devices.axes), strict=True))
        states = [*(by_input[i] for i in self.slots.first), *(by_output[i] for i in cotangents)]
        values = [program.inputs[i] for i in self.slots.first]
        splits = list(map(program.split, [*values, *(program.outputs[i] for i in cotangents)]))

        def on_device(starts: list[Value], shares: list[Value]) -> Totals:
            given = dict(zip(cotangents, shares[len(args) :], strict=True))
            return self._run_shard(starts, shares[: len(args)], wrt, given, with_results)

        # Without the barrier XLA may gather a weight before its cast, or long before the loop. It
        # would also keep the forward pass's gathered weights for the backward pass.
        arrays = list(map(devices.pinned, [*args, *cotangents.values()], splits))
        arrays = list(map(devices.stacked, lax.optimization_barrier(arrays), states, splits))
        totals, grads = devices.map(on_device, arrays, states)

        def result(i: int) -> Value:
            v = program.outputs[i]
            whole = devices.joined(totals[i], by_output[i], program.split(v))
            return whole.astype(program.avals[v].dtype)

        def gradient(i: int) -> Value:
            along = [state or SUM for state in states[i]]
            return devices.joined(grads[i].astype(args[i].dtype), along, splits[i])

        return {i: result(i) for i in totals}, {i: gradient(i) for i in grads}

    def _run_shard(
        self,
        starts: list[Value],
        args: list[Value],
        wrt: Collection[int],
        cotangents: ByPosition,
        with_results: bool,
    ) -> Totals:
        """Runs the tiles of the shard that begins at `starts`, and returns its own totals."""
        axes, others, along = self._on_shard, len(self._others), self._along
        offset = starts[others] if along.over else np.int32(0)
        common, is_last = along.common, offset + along.own >= axes.length
        first = jnp.where(is_last, 0, common) if along.padding else 0

        def step(tile: Tile, totals: Totals, args: list[Value], cotangents: ByPosition) -> Totals:
            placed = Tile(axes.length, tile.size, 1, offset + tile.start, on=self.devices.names)

            def region(inputs: list[Value]) -> list[Value]:
                return run_tile(axes, placed, [*inputs, *starts[:others]])

            own = dataclasses.replace(tile, length=along.own)
            return self._step(region, wrt, own, totals, args, cotangents, first)

        avals = [axes.program.avals[v] for v in axes.program.outputs if with_results]
        avals = [_of_a_shard(x, along, state) for x, state in zip(avals, axes.wanted, strict=False)]
        totals = self._empty(avals, args, wrt, cotangents)
        if along.padding:
            # The slices that the last shard lacks are a tile of their own. That shard runs real
            # ones in their place, and drops its sums, which now needs no second set of them.
            extra = Tile(along.own, along.padding, 1, first)
            results, grads = step(extra, totals, args, cotangents)
            totals = (
                _dropped(results, axes.wanted, is_last),
                _dropped(grads, self._grad_states, is_last),
            )
        tile = Tile(common, min(self.size // along.count, common), 1, start=0)
        return self._over_tiles(step, totals, args, cotangents, first=tile)

    @property
    def _along(self) -> ShardedAxis:
        """The tiled axis, which has a single shard if the mesh does not divide it."""
        last = self.devices.axes[-1]
        return last if last.axes is self.axes else ShardedAxis(self.axes, ())

    @property
    def _others(self) -> list[ShardedAxis]:
        return [axis for axis in self.devices.axes if axis.axes is not self.axes]

    @functools.cached_property
    def _on_shard(self) -> Axes:
        """Follows the tiled axis through the region as it runs on one shard of the other axes.

        That program takes the shard's start along each of them after the region's own inputs.
        """
        program = self.axes.program
        for axis in self._others:
            program = _for_a_shard(_followed(axis.axes, program), axis, self.devices.names)
        return _followed(self.axes, program)


def _for_a_shard(axes: Axes, axis: ShardedAxis, on: tuple[str, ...]) -> Program:
    """Returns the program for one shard of `axis`, with the shard's start as a further input."""

    def region(*args: Value) -> list[Value]:
        return run_tile(axes, Tile(axes.length, axis.own, 1, args[-1], on=on), args[:-1])

    inputs = zip(axes.program.inputs, input_states(axes), strict=True)
    avals = (_of_a_shard(axes.program.avals[v], axis, state) for v, state in inputs)
    return trace(region, *avals, jax.ShapeDtypeStruct((), np.int32))


def _followed(axes: Axes, program: Program) -> Axes:
    """Follows an axis of the whole region through `program`, which runs it on a shard."""
    if program is axes.program:
        return axes
    states = input_states(axes)
    found = analyse(program, states + [None] * (len(program.inputs) - len(states)), axes.length)
    if found.unknown or found.wanted != axes.wanted:
        raise NotTileable("its shards cannot be cut as the whole can")
    return found


def _of_a_shard(aval: Aval, axis: ShardedAxis, state: State) -> Aval:
    """Returns the type of one shard of a value that is in `state` along `axis`."""
    return aval.update(shape=Tile(axis.axes.length, axis.own, 1, 0).shape(aval.shape, state))


def _dropped(totals: ByPosition, states: Sequence[State], stands_in: Value) -> ByPosition:
    """Zeroes the sums of a tile that only stands in. A later tile replaces its other results."""
    return {
        i: jnp.where(stands_in, jnp.zeros_like(x), x) if states[i] == SUM else x
        for i, x in totals.items()
    }
