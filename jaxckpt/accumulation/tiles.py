"""Differentiates a loss a tile of rows at a time, and gives exactly the whole batch's gradient.

Each tile's backward pass starts from its share of the whole batch's cotangents. Where those do not
depend on what the model gives, as for a mean, each tile is differentiated as it is run. Otherwise a
first pass keeps only the tiles' results, as in GradCache (Gao et al., 2021, arXiv 2101.06983).
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Protocol

import jax
import jax.numpy as jnp

from jaxckpt.accumulation import reducers
from jaxckpt.accumulation.phases import TilePhases
from jaxckpt.accumulation.sinks import Sink
from jaxckpt.ir.axes.loop import ByPosition, all_joined, cotangent_share, empty_total, over_tiles
from jaxckpt.ir.axes.states import SUM, State
from jaxckpt.ir.axes.tiles import Tile
from jaxckpt.ir.derivatives import zeros_of
from jaxckpt.ir.evaluate import run
from jaxckpt.types import Aval, PyTree, Value

# Maps a tile's number of rows, its program's arguments and the sinks to its results and the sinks.
RunTile = Callable[[int, list[Value], Sequence[Sink]], list[Value]]
# The gradients of the trained arrays, and the joined results of the tiles.
_Totals = tuple[list[Value], ByPosition]


class SeparateReplicas(Protocol):
    """`count` replicas that each run their own tiles. `phases` are as one replica sees the mesh."""

    @property
    def count(self) -> int: ...
    @property
    def phases(self) -> TilePhases: ...

    def map(
        self,
        fn: Callable[..., list[Value]],
        args: Sequence[Value],
        states: Sequence[State],
        wanted: Sequence[tuple[State, Aval]],
    ) -> list[Value]:
        """Calls `fn(index, *shares)` on each replica, and joins its results into whole arrays."""


@dataclasses.dataclass(frozen=True)
class TileLoop:
    """A loss's gradient in tiles of `size` rows, each of which takes its share of all `shards`.

    Attributes:
        stacked: The positions of the trained arrays whose gradients `run_tile` sends to sinks.
        place: Gives the trained arrays' gradients the shardings of the accumulator.
        apart: The replicas, if each accumulates by itself so that gradients are reduced only once.
        mark: Is applied to the cotangents with which a tile's backward pass starts.
    """

    phases: TilePhases
    size: int
    shards: int
    run_tile: RunTile
    stacked: Sequence[int]
    place: Callable[[list[Value]], list[Value]]
    apart: SeparateReplicas | None = None
    mark: Callable[[Value], Value] = lambda cotangent: cotangent

    def __call__(self, inputs: list[Value], scale: Value) -> tuple[list[Value], list[Value]]:
        """Returns the loss's outputs, and `scale` times the gradients of the trained inputs."""
        phases, avals = self.phases, self.phases.result_avals

        def for_after(found: ByPosition) -> list[Value]:
            results = [found[i] if i in found else zeros_of(x) for i, x in enumerate(avals)]
            return [*inputs, *reducers.cast_like(results, avals)]

        args = [*inputs, *run(phases.before, inputs)]
        scale = jnp.asarray(scale, phases.after.avals[phases.after.outputs[0]].dtype)
        others = [i for i in range(len(avals)) if i not in phases.awaited]
        known = self._sweep(args, phases.awaited)[1] if phases.awaited else {}
        if phases.takes_two_passes:
            outputs, direct, cotangents = phases.finish(for_after(known), scale)
            grads, _ = self._sweep(args, others, cotangents, direct)
        else:  # The cotangents read only the known results, so zeros can stand in for the others.
            cotangents = run(phases.cotangents, [*for_after(known), scale])
            grads, found = self._sweep(args, others, cotangents, {})
            outputs, direct, _ = phases.finish(for_after(known | found), scale)
            grads = _added(grads, direct)
        return outputs, reducers.cast_like(grads, inputs[: phases.rows.trained])

    def _sweep(
        self,
        args: list[Value],
        positions: Sequence[int],
        cotangents: Sequence[Value] = (),
        direct: ByPosition | None = None,
    ) -> _Totals:
        """Runs all tiles, and returns the gradients and the results at `positions`.

        Args:
            direct: The gradients that do not come from tiles, to which those of the tiles are
                added. With None, only the forward pass runs.
        """
        phases, axes = self.phases, self.phases.tiled
        if self.apart is None:
            return self._on_replica(args, positions, cotangents, direct)

        def on_replica(index: Value, *shares: Value) -> list[Value]:
            own, shared = [*shares[: len(args)], index], shares[len(args) :]
            grads, found = self._on_replica(own, positions, shared, None if direct is None else {})
            return [*grads, *(found[i] for i in positions)]

        states = [*map(axes.states.get, axes.program.inputs)]
        states += [axes.wanted[i] for i in phases.needs_grad[: len(cotangents)]]
        trained = [] if direct is None else args[: phases.rows.trained]
        wanted: list[tuple[State, Aval]] = [(SUM, jax.typeof(x)) for x in trained]
        wanted += [(axes.wanted[i], phases.result_avals[i]) for i in positions]
        results = self.apart.map(on_replica, [*args, *cotangents], states, wanted)
        grads, found = results[: len(trained)], results[len(trained) :]
        grads = _added(self.place(grads), direct or {}) if trained else []
        return grads, dict(zip(positions, found, strict=True))

    def _on_replica(
        self,
        args: list[Value],
        positions: Sequence[int],
        cotangents: Sequence[Value],
        direct: ByPosition | None,
    ) -> _Totals:
        """Runs `_sweep` on one replica's arrays. If replicas run apart, its index ends `args`."""
        phases, trained, wanted = self.phases, self.phases.rows.trained, self.phases.tiled.wanted
        own, replicas = (self.apart.phases, self.apart.count) if self.apart else (phases, 1)

        def run_tile(tile: Tile, params: list[Value], sinks: Sequence[Sink]) -> list[Value]:
            rows = tile.size * replicas * phases.rows.group
            return self.run_tile(rows, [*params, *args[trained:], tile.start], sinks)

        def forward(tile: Tile, totals: ByPosition) -> ByPosition:
            return all_joined(tile, totals, run_tile(tile, args[:trained], ()), wanted)

        def both_passes(tile: Tile, totals: _Totals) -> _Totals:
            def differentiated(params: list[Value], sinks: list[Sink]) -> PyTree:
                results, count = run_tile(tile, params, sinks), len(wanted)
                return ([results[i] for i in phases.needs_grad], results[count:]), results[:count]

            def share(i: int, cotangent: Value) -> Value:
                # A value that all tiles make counts once in the batch, not once on each replica.
                at = phases.in_batch(tile, args[-1]) if self.apart and not wanted[i] else tile
                return self.mark(cotangent_share(at, cotangent, wanted[i]))

            sinks = [Sink(totals[0][i], reducers.as_weight(1)) for i in self.stacked]
            _, pullback, results = jax.vjp(differentiated, args[:trained], sinks, has_aux=True)
            grads, filled = pullback((list(map(share, phases.needs_grad, cotangents)), sinks))
            grads = _added(totals[0], dict(enumerate(self.place(grads))))
            for i, sink in zip(self.stacked, filled, strict=True):
                grads[i] = sink.total
            return self.place(grads), all_joined(tile, totals[1], results, wanted)

        first, outputs = phases.tile(self.size, self.shards, 0, replicas), own.tiled.program.outputs
        empty = {i: empty_total(own.share(outputs[i], replicas), wanted[i]) for i in positions}
        if direct is None:
            return [], over_tiles(first, forward, empty)
        grads = _added(self.place(reducers.zeros(args[:trained])), direct)
        return over_tiles(first, both_passes, (grads, empty))


def _added(totals: list[Value], grads: ByPosition) -> list[Value]:
    return [x + grads[i].astype(x.dtype) if i in grads else x for i, x in enumerate(totals)]
