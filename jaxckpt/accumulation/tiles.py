"""Differentiates a loss a tile of rows at a time, with the cotangents of the whole batch.

Where those do not depend on what the model gives, each tile is differentiated as it is run. Else a
first pass keeps only the tiles' results, as in GradCache (Gao et al., 2021, arXiv 2101.06983).
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp

from jaxckpt.accumulation import reducers
from jaxckpt.accumulation.phases import Phases
from jaxckpt.accumulation.sinks import Sink
from jaxckpt.ir.axes.states import SUM, Carried, Reduced, State
from jaxckpt.ir.axes.tiles import Tile
from jaxckpt.ir.derivatives import zeros_of
from jaxckpt.ir.evaluate import run
from jaxckpt.types import Aval, Value

T = TypeVar("T")
# From a tile's rows, its program's arguments and the sinks, to its results and the sinks.
RunTile = Callable[[int, list[Value], Sequence[Sink]], list[Value]]
Results = dict[int, jax.Array]
_JOIN = {"max": jnp.maximum, "min": jnp.minimum, "or": jnp.bitwise_or, "and": jnp.bitwise_and}


@dataclasses.dataclass(frozen=True)
class TileLoop:
    """Tiles of `size` rows, each of which takes its share of all `shards`.

    Attributes:
        stacked: The trained arrays whose gradients `run_tile` sends to sinks.
        place: Gives the trained arrays' gradients the shardings of the accumulator.
    """

    phases: Phases
    size: int
    shards: int
    run_tile: RunTile
    stacked: Sequence[int]
    place: Callable[[list[Value]], list[Value]]

    def __call__(self, inputs: list[Value], scale: Value) -> tuple[list[Value], list[Value]]:
        """The loss's outputs, and `scale` times the gradients of the trained inputs."""
        phases, trained = self.phases, self.phases.rows.trained
        args = [*inputs, *run(phases.before, inputs)]
        seed = jnp.asarray(scale, phases.after.avals[phases.after.outputs[0]].dtype)

        def forward(totals: Results, tile: Tile, rows: int) -> Results:
            return self._joined(totals, self.run_tile(rows, [*args, tile.start], ()), tile)

        everything = range(len(phases.tiled.wanted))
        known = self._over_tiles(forward, self._empty(phases.awaited)) if phases.awaited else {}
        if phases.takes_two_passes:
            outputs, direct, cotangents = phases.finish([*inputs, *self._typed(known)], seed)
        else:  # It reads none of those that stand in here.
            stand_ins = self._typed(self._empty(everything) | known)
            cotangents = run(phases.cotangents, [*inputs, *stand_ins, seed])
        totals = self.place(reducers.zeros(inputs[:trained]))
        if phases.takes_two_passes:
            totals = self._with(totals, direct)
        backward = functools.partial(self._differentiate, args, cotangents)
        totals, others = self._over_tiles(
            backward, (totals, self._empty(set(everything) - known.keys()))
        )
        if not phases.takes_two_passes:
            outputs, direct, _ = phases.finish([*inputs, *self._typed(known | others)], seed)
            totals = self._with(totals, direct)
        return outputs, reducers.cast_like(totals, inputs[:trained])

    def _differentiate(
        self,
        args: list[Value],
        cotangents: list[Value],
        carry: tuple[list[Value], Results],
        tile: Tile,
        rows: int,
    ) -> tuple[list[Value], Results]:
        (totals, joined), phases = carry, self.phases
        trained, count = phases.rows.trained, len(phases.tiled.wanted)

        def forward(params: list[Value], sinks: list[Sink]) -> tuple[object, list[Value]]:
            results = self.run_tile(rows, [*params, *args[trained:], tile.start], sinks)
            return ([results[i] for i in phases.varied], results[count:]), results[:count]

        sinks = [Sink(totals[i], reducers.as_weight(1)) for i in self.stacked]
        _, pullback, results = jax.vjp(forward, args[:trained], sinks, has_aux=True)
        # Each tile gets all of a sum's cotangent. One alone gets that of a value which all make.
        states = (phases.tiled.wanted[i] for i in phases.varied)
        own = [
            x if s == SUM else tile.cut(x, s or SUM)
            for x, s in zip(cotangents, states, strict=True)
        ]
        grads, filled = pullback((own, sinks))
        totals = self._with(totals, dict(enumerate(self.place(grads))))
        for i, sink in zip(self.stacked, filled, strict=True):
            totals[i] = sink.total
        return self.place(totals), self._joined(joined, results, tile)

    def _over_tiles(self, advance: Callable[[T, Tile, int], T], carry: T) -> T:
        count, short = divmod(self.phases.rows.length, self.size)
        step = self.size // self.phases.rows.group // self.shards

        def at(index: Value, rows: int, carry: T) -> T:
            return advance(
                carry, self.phases.tile(rows, self.shards, jnp.int32(index * step)), rows
            )

        carry = jax.lax.fori_loop(0, count, lambda i, carry: at(i, self.size, carry), carry)
        return at(count, short, carry) if short else carry

    def _with(self, totals: list[Value], grads: Results) -> list[Value]:
        return [x + grads[i].astype(x.dtype) if i in grads else x for i, x in enumerate(totals)]

    def _aval(self, i: int) -> Aval:
        program = self.phases.tiled.program
        return program.avals[program.outputs[i]]

    def _empty(self, positions: Sequence[int] | set[int]) -> Results:
        """Sums of floats are held in float32 or wider."""
        empty = {i: zeros_of(self._aval(i)) for i in positions}
        sums = (i for i in positions if self.phases.tiled.wanted[i] == SUM)
        return empty | {
            i: reducers.zeros(empty[i])
            for i in sums
            if jnp.issubdtype(empty[i].dtype, jnp.floating)
        }

    def _typed(self, joined: Results) -> list[Value]:
        return reducers.cast_like(
            [joined[i] for i in sorted(joined)], list(map(self._aval, sorted(joined)))
        )

    def _joined(self, totals: Results, parts: Sequence[Value], tile: Tile) -> Results:
        def join(total: jax.Array, part: jax.Array, state: State) -> jax.Array:
            if isinstance(state, Carried):
                return tile.paste(total, part, state)
            if state == SUM:
                return total + part.astype(total.dtype)
            if isinstance(state, Reduced):
                return jnp.where(tile.start == 0, part, _JOIN[state.how](total, part))
            return part

        return {i: join(x, parts[i], self.phases.tiled.wanted[i]) for i, x in totals.items()}
