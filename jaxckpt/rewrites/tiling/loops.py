"""Runs a region a tile at a time, in both passes.

Differentiating a loop over tiles would store every tile's activations. So a region becomes a
`custom_vjp` that takes each tile's gradient inside a loop, while that tile's activations exist.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxckpt.ir import params
from jaxckpt.ir.axes import loop
from jaxckpt.ir.axes.analysis import Axes
from jaxckpt.ir.axes.loop import ByPosition, empty_total, zero_after
from jaxckpt.ir.axes.states import SUM, Mapped, State
from jaxckpt.ir.axes.tiles import Tile, run_tile
from jaxckpt.ir.derivatives import as_residuals, from_residuals, perturbed, zeros_of
from jaxckpt.ir.opaque import for_any_example
from jaxckpt.ir.program import is_float
from jaxckpt.rewrites.tiling.cuts import Slots, input_states
from jaxckpt.rewrites.tiling.fusible import fusibly
from jaxckpt.rewrites.tiling.in_place import scattered_into
from jaxckpt.types import Aval, PyTree, Value

T = TypeVar("T")
Function = Callable[..., list[Value]]
# A region's outputs, and the gradients of its slots.
Totals = tuple[ByPosition, ByPosition]


@dataclasses.dataclass(frozen=True)
class RegionLoop:
    """A region in tiles of `size` slices, each of which takes its share of all `shards`.

    Its methods return functions that take an array for each slot, and give the region's outputs.

    Attributes:
        is_indexed: Whether the region gathers or scatters, or is a stage. Its scatters then add to
            the totals in place, and its tiles' positions wait for the arguments.
    """

    axes: Axes
    slots: Slots
    size: int
    shards: int
    is_indexed: bool = dataclasses.field(default=False, kw_only=True)

    def recomputed(self) -> Function:
        """Returns a function that keeps only its inputs, and reruns each tile for its gradient."""

        def backward(args: list[Value], wrt: ByPosition, given: Sequence[Value]) -> ByPosition:
            cotangents = {
                i: g
                for i, g in enumerate(given)
                if not isinstance(g, SymbolicZero) and is_float(jax.typeof(g))
            }
            grads = self._run(args, wrt if cotangents else (), cotangents, with_results=False)[1]
            return {i: x.astype(args[i].dtype) for i, x in grads.items()}

        return self._with_rule(lambda args, wrt: (self._results(*args), wrt), backward)

    def summed(self) -> Function:
        """Returns a function that takes the gradient in the forward pass, and recomputes nothing.

        The first output must be one number, and no gradient may flow from the others. The
        backward pass then only scales the finished gradients by that number's cotangent.
        """

        def forward(args: list[Value], wrt: ByPosition) -> tuple[list[Value], ByPosition]:
            one = zeros_of(self.axes.program.avals[self.axes.program.outputs[0]]) + 1
            results, grads = self._run(args, wrt, {0: one}, with_results=True)
            return list(results.values()), grads

        def backward(args: list[Value], grads: ByPosition, given: Sequence[Value]) -> ByPosition:
            if not grads or isinstance(given[0], SymbolicZero):
                return {}
            scale = given[0].reshape(())
            scale = jnp.where(self._is_dropped(args, grads, given[0]), 0, scale)
            return {i: (x * scale).astype(args[i].dtype) for i, x in grads.items()}

        return self._with_rule(forward, backward)

    def _with_rule(
        self, forward: Callable[..., PyTree], backward: Callable[..., ByPosition]
    ) -> Function:
        """Returns the region as a `custom_vjp` that keeps its arguments.

        Args:
            forward: Maps the arguments, and a dict whose keys are those that need a gradient, to
                the outputs and an array to keep for each key.
            backward: Maps the arguments, those arrays and the cotangents to the gradients.
        """

        def fwd(*primals: PyTree) -> tuple[list[Value], PyTree]:
            args = [x.value for x in primals]
            results, kept = forward(args, perturbed(primals))
            return results, (args, as_residuals(kept, len(args)))

        def bwd(residuals: PyTree, cotangents: Sequence[Value]) -> tuple[Value, ...]:
            grads = backward(residuals[0], from_residuals(residuals[1]), cotangents)
            return tuple(map(grads.get, range(len(residuals[0]))))

        fn = jax.custom_vjp(lambda *args: self._results(*args))
        fn.defvjp(fwd, bwd, symbolic_zeros=True)
        return fn

    @functools.cached_property
    def _states(self) -> list[State]:
        return [input_states(self.axes)[i] for i in self.slots.first]

    @functools.cached_property
    def _grad_states(self) -> list[State]:
        # Every tile reads all of an array that is not cut, and so adds to all of its gradient.
        return [state or SUM for state in self._states]

    def _is_dropped(self, args: list[Value], wrt: Collection[int], cotangent: Value) -> Value:
        """Tells whether the cotangent is not finite, and masks keep all of it from the gradients.

        A mean over no tokens has such a cotangent. Scaling the finished gradients by it cannot tell
        a zero that was selected from one that was multiplied, so that rare case is run again.
        """
        args, cotangent = lax.stop_gradient((args, cotangent))
        # The gradients that come a tile at a time need no room as large as a weight.
        watched = [i for i in wrt if isinstance(self._states[i], Mapped)] or wrt

        def stays_finite() -> Value:
            grads = self._run(args, watched, {0: cotangent}, with_results=False)[1]
            return jnp.stack([jnp.isfinite(x).all() for x in grads.values()]).all()

        is_finite = jnp.isfinite(cotangent).all()
        with jax.named_scope(params.RARE_BRANCH):
            found = lax.cond(for_any_example(~is_finite), stays_finite, lambda: np.False_)
        return found & ~is_finite

    def _results(self, *args: Value) -> list[Value]:
        return list(self._run(list(args), (), {}, with_results=True)[0].values())

    def _run(
        self, args: list[Value], wrt: Collection[int], cotangents: ByPosition, *, with_results: bool
    ) -> Totals:
        """Runs all tiles, and returns the outputs and the gradients of the slots in `wrt`."""
        axes = self.axes
        avals = [axes.program.avals[v] for v in axes.program.outputs if with_results]

        def step(tile: Tile, *rest: PyTree) -> Totals:
            return self._step(functools.partial(run_tile, axes, tile), wrt, tile, *rest)

        empty = self._empty(avals, args, wrt, cotangents)
        totals, grads = self._over_tiles(step, empty, args, cotangents)
        return {i: totals[i].astype(aval.dtype) for i, aval in enumerate(avals)}, grads

    def _over_tiles(
        self,
        step: Callable[..., T],
        totals: T,
        args: list[Value],
        *more: PyTree,
        first: Tile | None = None,
    ) -> T:
        """Runs `totals = step(tile, totals, args, *more)` for all tiles, or those from `first`."""
        first = first or Tile(self.axes.length, self.size, self.shards, start=0)
        if not self.is_indexed:
            return loop.over_tiles(first, step, totals, args, *more, in_loss=True)
        # JAX hoists what is equal in all layers out of a scan over them, and stacks it for all
        # tiles. That would be the zeros of a scatter, and all that is made from the edges alone.
        zero = zero_after([args, more]).astype(np.int32)

        def anchored(tile: Tile, *rest: PyTree) -> T:
            return step(dataclasses.replace(tile, start=tile.start + zero), *rest)

        return loop.over_tiles(first, anchored, totals, args, *more, in_loss=True)

    def _empty(
        self, avals: Sequence[Aval], args: list[Value], wrt: Collection[int], cotangents: ByPosition
    ) -> Totals:
        """Returns the totals before any tile, for outputs of the types `avals`."""
        zero = zero_after([*cotangents.values(), *args])
        return (
            {i: empty_total(aval, self.axes.wanted[i], zero) for i, aval in enumerate(avals)},
            {i: empty_total(jax.typeof(args[i]), self._grad_states[i], zero) for i in wrt},
        )

    def _step(
        self,
        on_tile: Callable[[list[Value]], list[Value]],
        wrt: Collection[int],
        tile: Tile,
        totals: Totals,
        args: list[Value],
        cotangents: ByPosition,
        first: Value = 0,
    ) -> Totals:
        """Adds one tile to the totals.

        Args:
            on_tile: Maps the tile's share of each of the region's inputs to its outputs.
            first: The start of the tile that runs first.
        """
        wanted, grad_states = self.axes.wanted, self._grad_states

        def region(parts: list[Value]) -> list[Value]:
            return on_tile([parts[slot] for slot in self.slots.of_input])

        def made() -> Totals:
            parts = list(map(tile.cut, args, self._states))
            if not wrt:
                return dict(enumerate(region(parts))), {}
            results, pullback = loop.vjp_at(region, parts, wrt, cotangents)
            own = [loop.cotangent_share(tile, g, wanted[i]) for i, g in cotangents.items()]
            summed = [n for n, i in enumerate(wrt) if grad_states[i] == SUM]
            found = fusibly(lambda: [*pullback(own).values()], summed)
            return dict(enumerate(results)), dict(zip(wrt, found, strict=True))

        return self._joined(tile, totals, made, first)

    def _joined(
        self, tile: Tile, totals: Totals, make_parts: Callable[[], Totals], first: Value = 0
    ) -> Totals:
        """Joins the totals with the parts at their positions."""
        states = self.axes.wanted, self._grad_states
        if not self.is_indexed:
            parts = make_parts()
            return (
                loop.all_joined(tile, totals[0], parts[0], states[0], first),
                loop.all_joined(tile, totals[1], parts[1], states[1]),
            )
        keys = [(side, i) for side in (0, 1) for i in totals[side]]

        def listed() -> list[Value]:
            parts = make_parts()
            return [parts[side][i] for side, i in keys]

        sums = {n: totals[side][i] for n, (side, i) in enumerate(keys) if states[side][i] == SUM}
        added, found = scattered_into(sums, listed)
        joined: Totals = {}, {}
        for n, (side, i) in enumerate(keys):
            if n not in added:
                added[n] = loop.joined(tile, totals[side][i], found[n], states[side][i], first)
            joined[side][i] = added[n]
        return joined
