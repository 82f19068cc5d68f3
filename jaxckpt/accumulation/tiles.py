"""Differentiates a loss a tile of rows at a time, with the cotangents of the whole batch.

Where those do not depend on what the model gives, each tile is differentiated as it is run. Else a
first pass keeps only the tiles' results, as in GradCache (Gao et al., 2021, arXiv 2101.06983).
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

import jax
import jax.numpy as jnp

from jaxckpt.accumulation import reducers
from jaxckpt.accumulation.phases import TilePhases
from jaxckpt.accumulation.sinks import Sink
from jaxckpt.ir.axes.states import SUM, Mapped, Reduced, State
from jaxckpt.ir.axes.tiles import Tile
from jaxckpt.ir.derivatives import zeros_of
from jaxckpt.ir.evaluate import run
from jaxckpt.types import Aval, Value

T = TypeVar("T")
# From a tile's rows, its program's arguments and the sinks, to its results and the sinks.
RunTile = Callable[[int, list[Value], Sequence[Sink]], list[Value]]
Results = dict[int, jax.Array]
_JOIN = {"max": jnp.maximum, "min": jnp.minimum, "or": jnp.bitwise_or, "and": jnp.bitwise_and}


class Apart(Protocol):
    """Replicas that each run their own tiles, of `phases` as they see them."""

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
    """Tiles of `size` rows, each of which takes its share of all `shards`.

    Attributes:
        stacked: The trained arrays whose gradients `run_tile` sends to sinks.
        place: Gives the trained arrays' gradients the shardings of the accumulator.
        apart: The replicas that accumulate apart, if any do.
        mark: Is applied to the cotangents with which a tile's backward pass starts.
    """

    phases: TilePhases
    size: int
    shards: int
    run_tile: RunTile
    stacked: Sequence[int]
    place: Callable[[list[Value]], list[Value]]
    apart: Apart | None = None
    mark: Callable[[Value], Value] = lambda cotangent: cotangent

    def __call__(self, inputs: list[Value], scale: Value) -> tuple[list[Value], list[Value]]:
        """The loss's outputs, and `scale` times the gradients of the trained inputs."""
        phases, trained = self.phases, self.phases.rows.trained
        args = [*inputs, *run(phases.before, inputs)]
        seed = jnp.asarray(scale, phases.after.avals[phases.after.outputs[0]].dtype)
        others = [i for i in range(len(phases.tiled.wanted)) if i not in phases.awaited]
        known = self._sweep(args, phases.awaited)[1] if phases.awaited else {}
        if phases.takes_two_passes:
            outputs, direct, cotangents = phases.finish([*inputs, *self._typed(known)], seed)
            totals, _ = self._sweep(args, others, cotangents, direct)
        else:  # It reads none of those that stand in here.
            stand_ins = self._typed(_empty(phases, others, 1) | known)
            cotangents = run(phases.cotangents, [*inputs, *stand_ins, seed])
            totals, found = self._sweep(args, others, cotangents, {})
            outputs, direct, _ = phases.finish([*inputs, *self._typed(known | found)], seed)
            totals = self._with(totals, direct)
        return outputs, reducers.cast_like(totals, inputs[:trained])

    def _sweep(
        self,
        args: list[Value],
        positions: Sequence[int],
        cotangents: Sequence[Value] = (),
        direct: Results | None = None,
    ) -> tuple[list[Value], Results]:
        """Runs all tiles, and returns the gradients and the results at `positions`.

        With `direct`, the gradients that do not come from tiles, it also runs the backward pass.
        """
        phases, axes = self.phases, self.phases.tiled
        if self.apart is None:
            return self._on_replica(args, positions, cotangents, direct)

        def on_replica(index: Value, *shares: Value) -> list[Value]:
            own, seeds = [*shares[: len(args)], index], shares[len(args) :]
            totals, found = self._on_replica(own, positions, seeds, None if direct is None else {})
            return [*totals, *(found[i] for i in positions)]

        states = [*map(axes.states.get, axes.program.inputs)]
        states += [axes.wanted[i] for i in phases.needs_grad[: len(cotangents)]]
        trained = [] if direct is None else args[: phases.rows.trained]
        wanted: list[tuple[State, Aval]] = [(SUM, jax.typeof(x)) for x in trained]
        wanted += [(axes.wanted[i], self._aval(i)) for i in positions]
        results = self.apart.map(on_replica, [*args, *cotangents], states, wanted)
        totals, found = results[: len(trained)], results[len(trained) :]
        totals = self._with(self.place(totals), direct or {}) if trained else []
        return totals, dict(zip(positions, found, strict=True))

    def _on_replica(
        self,
        args: list[Value],
        positions: Sequence[int],
        cotangents: Sequence[Value],
        direct: Results | None,
    ) -> tuple[list[Value], Results]:
        def forward(totals: Results, tile: Tile, rows: int) -> Results:
            return self._joined(totals, self.run_tile(rows, [*args, tile.start], ()), tile)

        empty = _empty(self.apart.phases if self.apart else self.phases, positions, self._replicas)
        if direct is None:
            return [], self._over_tiles(forward, empty)
        totals = self._with(self.place(reducers.zeros(args[: self.phases.rows.trained])), direct)
        backward = functools.partial(self._differentiate, args, cotangents)
        return self._over_tiles(backward, (totals, empty))

    def _differentiate(
        self,
        args: list[Value],
        cotangents: Sequence[Value],
        carry: tuple[list[Value], Results],
        tile: Tile,
        rows: int,
    ) -> tuple[list[Value], Results]:
        (totals, joined), phases = carry, self.phases
        trained, count = phases.rows.trained, len(phases.tiled.wanted)

        def forward(params: list[Value], sinks: list[Sink]) -> tuple[object, list[Value]]:
            results = self.run_tile(rows, [*params, *args[trained:], tile.start], sinks)
            return ([results[i] for i in phases.needs_grad], results[count:]), results[:count]

        def share(cotangent: Value, state: State) -> Value:
            """Each tile gets all of a sum's. One alone gets that of a value which all make."""
            if state is None:
                return (phases.in_batch(tile, args[-1]) if self.apart else tile).cut(cotangent, SUM)
            return cotangent if state == SUM else tile.cut(cotangent, state)

        sinks = [Sink(totals[i], reducers.as_weight(1)) for i in self.stacked]
        _, pullback, results = jax.vjp(forward, args[:trained], sinks, has_aux=True)
        own = map(share, cotangents, (phases.tiled.wanted[i] for i in phases.needs_grad))
        grads, filled = pullback((list(map(self.mark, own)), sinks))
        totals = self._with(totals, dict(enumerate(self.place(grads))))
        for i, sink in zip(self.stacked, filled, strict=True):
            totals[i] = sink.total
        return self.place(totals), self._joined(joined, results, tile)

    @property
    def _replicas(self) -> int:
        return self.apart.count if self.apart else 1

    def _over_tiles(self, advance: Callable[[T, Tile, int], T], carry: T) -> T:
        count, short = divmod(self.phases.rows.length, self.size)
        step = self.size // self.phases.rows.group // self.shards

        def at(index: Value, rows: int, carry: T) -> T:
            tile = self.phases.tile(rows, self.shards, jnp.int32(index * step), self._replicas)
            return advance(carry, tile, rows)

        carry = jax.lax.fori_loop(0, count, lambda i, carry: at(i, self.size, carry), carry)
        return at(count, short, carry) if short else carry

    def _with(self, totals: list[Value], grads: Results) -> list[Value]:
        return [x + grads[i].astype(x.dtype) if i in grads else x for i, x in enumerate(totals)]

    def _aval(self, i: int) -> Aval:
        program = self.phases.tiled.program
        return program.avals[program.outputs[i]]

    def _typed(self, joined: Results) -> list[Value]:
        return reducers.cast_like(
            [joined[i] for i in sorted(joined)], list(map(self._aval, sorted(joined)))
        )

    def _joined(self, totals: Results, parts: Sequence[Value], tile: Tile) -> Results:
        def join(total: jax.Array, part: jax.Array, state: State) -> jax.Array:
            if isinstance(state, Mapped):
                return tile.paste(total, part, state)
            if state == SUM:
                return total + part.astype(total.dtype)
            if isinstance(state, Reduced):
                return jnp.where(tile.start == 0, part, _JOIN[state.how](total, part))
            return part

        return {i: join(x, parts[i], self.phases.tiled.wanted[i]) for i, x in totals.items()}


def _empty(phases: TilePhases, positions: Sequence[int], replicas: int) -> Results:
    """Returns one replica's totals before any tile. Sums of floats are in float32 or wider."""
    outputs, wanted = phases.tiled.program.outputs, phases.tiled.wanted
    empty = {i: zeros_of(phases.share(outputs[i], replicas)) for i in positions}
    sums = (i for i in positions if wanted[i] == SUM)
    return empty | {
        i: reducers.zeros(empty[i]) for i in sums if jnp.issubdtype(empty[i].dtype, jnp.floating)
    }
