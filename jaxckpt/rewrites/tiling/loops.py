"""Runs a region a tile at a time, in both passes."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxckpt.ir import params
from jaxckpt.ir.axes.analysis import Axes
from jaxckpt.ir.axes.states import Mapped, Reduced, State
from jaxckpt.ir.axes.tiles import Tile, run_tile
from jaxckpt.ir.derivatives import as_residuals, from_residuals, perturbed, zeros_of
from jaxckpt.ir.opaque import for_any_example
from jaxckpt.ir.program import is_float
from jaxckpt.rewrites.tiling.cuts import Slots, input_states
from jaxckpt.rewrites.tiling.fusible import fusibly
from jaxckpt.types import Aval, PyTree, Value

Function = Callable[..., list[Value]]
_JOINS: dict[str, Callable[[Value, Value], Value]] = {
    "max": jnp.maximum,
    "min": jnp.minimum,
    "or": jnp.bitwise_or,
    "and": jnp.bitwise_and,
}


@dataclasses.dataclass(frozen=True)
class Loop:
    """Its functions take an array for each slot, and give the region's outputs."""

    axes: Axes
    slots: Slots
    size: int

    def recomputed(self) -> Function:
        """Keeps only the inputs, and runs each tile again in the backward pass."""

        def forward(*primals: PyTree) -> tuple[list[Value], PyTree]:
            args = [x.value for x in primals]
            return self._results(*args), (args, as_residuals(perturbed(primals), len(args)))

        def backward(kept: PyTree, cotangents: Sequence[Value]) -> tuple[Value, ...]:
            args, moving = kept[0], from_residuals(kept[1])
            seeds = {
                i: g
                for i, g in enumerate(cotangents)
                if not isinstance(g, SymbolicZero) and is_float(jax.typeof(g))
            }
            _, grads = self._run(args, list(moving) if seeds else [], seeds, with_results=False)
            return tuple(
                grads[i].astype(x.dtype) if i in grads else None for i, x in enumerate(args)
            )

        fn = jax.custom_vjp(lambda *args: self._results(*args))
        fn.defvjp(forward, backward, symbolic_zeros=True)
        return fn

    def summed(self) -> Function:
        """For a first output that is one number: takes its gradient while each tile is there.

        No gradient flows from the other outputs.
        """
        avals = self._avals(self.axes.program.outputs)

        def forward(*primals: PyTree) -> tuple[list[Value], PyTree]:
            seed = {0: zeros_of(avals[0]) + 1}
            args = [x.value for x in primals]
            results, grads = self._run(args, list(perturbed(primals)), seed, with_results=True)
            return results, (args, as_residuals(grads, len(args)))

        def backward(kept: PyTree, cotangents: Sequence[Value]) -> tuple[Value, ...]:
            args, grads = kept[0], from_residuals(kept[1])
            if not grads or isinstance(cotangents[0], SymbolicZero):
                return (None,) * len(args)
            scale = cotangents[0].reshape(())
            scale = jnp.where(self._is_dropped(args, list(grads), cotangents[0]), 0, scale)
            return tuple(
                (grads[i] * scale).astype(x.dtype) if i in grads else None
                for i, x in enumerate(args)
            )

        fn = jax.custom_vjp(lambda *args: self._results(*args))
        fn.defvjp(forward, backward, symbolic_zeros=True)
        return fn

    def _is_dropped(self, args: list[Value], moving: list[int], seed: Value) -> Value:
        """Whether the cotangent is not finite, and masks keep all of it from the gradients.

        A mean over no tokens has such a cotangent. Scaling the finished gradients by it cannot tell
        a zero that was selected from one that was multiplied, so that rare case is run again.
        """
        args, seed = lax.stop_gradient((args, seed))
        states = [input_states(self.axes)[i] for i in self.slots.first]
        # The gradients that come a tile at a time need no room as large as a weight.
        watched = [i for i in moving if isinstance(states[i], Mapped)] or moving

        def stays_finite() -> Value:
            grads = self._run(args, watched, {0: seed}, with_results=False)[1]
            return jnp.stack([jnp.isfinite(x).all() for x in grads.values()]).all()

        is_finite = jnp.isfinite(seed).all()
        with jax.named_scope(params.RARE_BRANCH):
            found = lax.cond(for_any_example(~is_finite), stays_finite, lambda: np.False_)
        return found & ~is_finite

    def _results(self, *args: Value) -> list[Value]:
        return self._run(list(args), [], {}, with_results=True)[0]

    def _run(
        self, args: list[Value], moving: list[int], seeds: dict[int, Value], *, with_results: bool
    ) -> tuple[list[Value], dict[int, Value]]:
        """The outputs, and the gradients of the `moving` slots for the cotangents in `seeds`."""
        axes, length, size = self.axes, self.axes.length, self.size
        states = [input_states(axes)[i] for i in self.slots.first]
        outputs = self._avals(axes.program.outputs) if with_results else []

        def step(totals: PyTree, tile: Tile, args: list[Value], seeds: dict[int, Value]) -> PyTree:
            parts = list(map(tile.cut, args, states))

            def call(needs_grad: dict[int, Value]) -> tuple[dict[int, Value], list[Value]]:
                given = [needs_grad.get(slot, parts[slot]) for slot in self.slots.of_input]
                results = run_tile(axes, tile, given)
                return {i: results[i] for i in seeds}, results

            if moving:
                _, pullback, results = jax.vjp(call, {i: parts[i] for i in moving}, has_aux=True)
                shares = {i: _share(tile, g, axes.wanted[i]) for i, g in seeds.items()}
                summed = [n for n, i in enumerate(moving) if not isinstance(states[i], Mapped)]
                found = fusibly(lambda: [*map(pullback(shares)[0].get, moving)], summed)
                grads = dict(zip(moving, found, strict=True))
            else:
                results, grads = call({})[1], {}
            return (
                list(map(functools.partial(joined, tile), totals[0], results, axes.wanted)),
                {i: joined(tile, totals[1][i], grads[i], states[i]) for i in moving},
            )

        zero = zero_after([*seeds.values(), *args])
        totals = (
            [
                empty_total(aval, state, zero)
                for aval, state in zip(outputs, axes.wanted, strict=False)
            ],
            {i: empty_total(jax.typeof(args[i]), states[i], zero) for i in moving},
        )
        count, rest = divmod(length, size)
        totals = repeat(
            count, lambda i, x: step(x, Tile(length, size, 1, i * size), args, seeds), totals
        )
        if rest:  # The barrier keeps the compiler from sharing this tile's values between passes.
            totals, args, seeds = lax.optimization_barrier((totals, args, seeds))
            totals = step(totals, Tile(length, rest, 1, jnp.int32(length - rest)), args, seeds)
        results = [x.astype(aval.dtype) for x, aval in zip(totals[0], outputs, strict=True)]
        return results, totals[1]

    def _avals(self, values: Sequence[int]) -> list[Aval]:
        return [self.axes.program.avals[v] for v in values]


def repeat(count: int, step: Callable[[Value, PyTree], PyTree], carry: PyTree) -> PyTree:
    with jax.named_scope(params.tile_scope()):
        return lax.fori_loop(np.int32(0), np.int32(count), step, carry)


def zero_after(arrays: Sequence[Value]) -> Value:
    """A zero that waits for `arrays`, so that no compiler fills all layers' buffers up front."""
    return lax.optimization_barrier((np.False_, arrays))[0]


def wide(dtype: np.dtype) -> np.dtype:
    """The type in which many terms of `dtype` are added."""
    is_half = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return np.dtype(np.float32) if is_half else dtype


def zeros(aval: Aval, dtype: np.dtype, zero: Value) -> Value:
    return zeros_of(aval.update(dtype=dtype, weak_type=False)) + zero.astype(dtype)


def empty_total(aval: Aval, state: State, zero: Value) -> Value:
    return zeros(aval, aval.dtype if isinstance(state, Mapped) else wide(aval.dtype), zero)


def _share(tile: Tile, cotangent: Value, state: State) -> Value:
    """Each tile gets all of a sum's cotangent."""
    return tile.cut(cotangent, state) if isinstance(state, Mapped) else cotangent


def joined(tile: Tile, total: Value, part: Value, state: State, first: int = 0) -> Value:
    """`first` is where the tile starts that runs first."""
    part = part.astype(total.dtype)
    if isinstance(state, Mapped):
        return tile.paste(total, part, state)
    if isinstance(state, Reduced) and state.how in _JOINS:
        return jnp.where(tile.start == first, part, _JOINS[state.how](total, part))
    return total + part
