"""Takes a maximum or a minimum across tiles, with the gradient that it has when it runs whole.

That gradient is shared among ties, which may lie in different tiles. So the backward pass sweeps
the tiles twice: once to find the extremes and count their ties, and once to hand out the shares.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxckpt.ir.axes import loop
from jaxckpt.ir.axes.loop import ByPosition
from jaxckpt.ir.axes.states import Mapped
from jaxckpt.ir.axes.tiles import Tile, run_tile
from jaxckpt.ir.combining import Groups
from jaxckpt.ir.program import Node
from jaxckpt.rewrites.tiling.loops import Function, RegionLoop
from jaxckpt.types import Aval, Value

# The extremes so far, the number of elements that equal each, and the gradients of the slots.
_Tally = tuple[Value, Value, ByPosition]


@dataclasses.dataclass(frozen=True)
class ExtremeLoop(RegionLoop):
    """A loop over a region whose one output is the last operand of `node`, which it runs too.

    Its function takes the slots, and then a scatter's initial array and indices.

    Attributes:
        result: The type of the node's result.
        index_dim: The dimension of a scatter's indices that the tiles cut.
    """

    node: Node
    result: Aval
    index_dim: int

    def recomputed(self) -> Function:
        """Returns a function that keeps only its inputs."""
        return self._with_rule(lambda args, wrt: (self._results(*args), wrt), self._gradients)

    def _results(self, *args: Value) -> list[Value]:
        def step(tile: Tile, best: Value, args: list[Value]) -> Value:
            (x,) = self._elements(tile, list(map(tile.cut, args, self._states)))
            return self._groups(tile, args).extremes(best, x.astype(best.dtype))

        best = self._over_tiles(step, self._initial(args), list(args))
        return [best.astype(self.result.dtype)]

    def _gradients(self, args: list[Value], wrt: ByPosition, given: Sequence[Value]) -> ByPosition:
        if not wrt or isinstance(given[0], SymbolicZero):
            return {}
        slots = len(self.slots.first)
        own, initial = [i for i in wrt if i < slots], lax.stop_gradient(self._initial(args))
        cotangent = given[0].astype(initial.dtype)

        # XLA may round two copies of one computation differently, and then no element would equal
        # the extreme. So both sweeps are one loop, and neither trusts the forward pass's result.
        def sweep(index: Value, tally: _Tally) -> _Tally:
            step = functools.partial(self._visit, index == 1)
            return self._over_tiles(step, tally, args, cotangent)

        # A scatter's initial array competes like any update.
        ties = jnp.full(initial.shape, len(args) > slots, np.int32)
        empty = self._empty((), args, own, {0: cotangent})[1]
        best, ties, grads = loop.repeat(2, sweep, (initial, ties, empty))
        if slots in wrt:
            grads[slots] = cotangent * jnp.where(initial == best, _shares(ties, best), 0)
        return {i: x.astype(args[i].dtype) for i, x in grads.items()}

    def _visit(
        self, is_counted: Value, tile: Tile, tally: _Tally, args: list[Value], cotangent: Value
    ) -> _Tally:
        """Counts a tile's ties in the first sweep, and adds its gradients in the second."""
        groups, parts = self._groups(tile, args), list(map(tile.cut, args, self._states))
        (x,), pullback = loop.vjp_at(functools.partial(self._elements, tile), parts, tally[2], [0])
        # Without the barrier XLA may skip a rounding to half precision, which makes ties.
        elements = lax.optimization_barrier(lax.stop_gradient(x)).astype(cotangent.dtype)

        def count(best: Value, ties: Value, grads: ByPosition) -> _Tally:
            better = groups.extremes(best, elements)
            wins = (elements == groups.spread(better, x)).astype(ties.dtype)
            return better, groups.sums(jnp.where(better == best, ties, 0), wins), grads

        def share(best: Value, ties: Value, grads: ByPosition) -> _Tally:
            wins = elements == groups.spread(best, x)
            weights = jnp.where(wins, groups.spread(_shares(ties, best), x), 0)
            own = (weights * groups.spread(cotangent, x)).astype(x.dtype)
            return best, ties, self._joined(tile, ({}, grads), lambda: ({}, pullback([own])))[1]

        return lax.cond(is_counted, share, count, *tally)

    def _elements(self, tile: Tile, parts: list[Value]) -> list[Value]:
        return run_tile(self.axes, tile, [parts[slot] for slot in self.slots.of_input])

    def _groups(self, tile: Tile, args: Sequence[Value]) -> Groups:
        is_scatter = len(args) > len(self.slots.first)
        indices = tile.cut(args[-1], Mapped(self.index_dim)) if is_scatter else None
        return Groups(self.node, self.result.shape, indices)

    def _initial(self, args: Sequence[Value]) -> Value:
        """Returns the extremes before any tile, in at least float32."""
        dtype = loop.wide(self.result.dtype)
        if len(args) > len(self.slots.first):
            return jnp.asarray(args[-2], dtype)
        return jnp.full(self.result.shape, Groups(self.node, self.result.shape).identity, dtype)


def _shares(ties: Value, best: Value) -> Value:
    """Returns the share of its group's cotangent that each of the `ties` gets."""
    return 1 / ties.astype(best.dtype)
