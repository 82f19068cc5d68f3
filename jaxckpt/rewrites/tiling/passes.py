"""Joins a hand-written forward and backward pass of attention into one differentiable function.

They become two operations, so that a checkpoint can keep the results of the first and never run it
again. Second derivatives come from a slower form of the same attention, in plain JAX.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxckpt.ir import opaque
from jaxckpt.ir.axes.loop import repeat, wide
from jaxckpt.ir.axes.tiles import run_tile
from jaxckpt.ir.derivatives import as_residuals, from_residuals, perturbed, zeros_of
from jaxckpt.ir.opaque import KernelCost
from jaxckpt.rewrites.tiling.attention import Attention
from jaxckpt.rewrites.tiling.block_order import TiledAxis
from jaxckpt.rewrites.tiling.masks.terms import KEYS, QUERIES
from jaxckpt.types import PyTree, Value


class AttentionPasses(NamedTuple):
    """A differentiable function of an attention's operands, made of two hand-written passes.

    Attributes:
        forward: Takes the operands, and returns a list of the result and whatever else the backward
            pass needs.
        backward: Takes the operands, that list, the cotangent and the positions of some operands,
            and returns the gradients of those.
        tile: The number of queries that a second derivative works on at once.
        costs: The cost of each pass, if they call a fused kernel on `device`.
        arrange: Converts plain attention's result to the layout in which `forward` returns it.
        place: States the shardings of the list from `forward`, which a kernel hides from estimates.
    """

    attention: Attention
    forward: Callable[[Sequence[Value]], list[Value]]
    backward: Callable[[Sequence[Value], Sequence[Value], Value, Sequence[int]], list[Value]]
    tile: int
    costs: tuple[KernelCost, KernelCost] | tuple[None, None] = (None, None)
    device: Any = None
    arrange: Callable[[Value], Value] = lambda result: result
    place: Callable[[list[Value]], list[Value]] = list

    def __call__(self, *args: Value) -> list[Value]:
        """Returns the list from `forward`. A gradient flows from its first item alone."""
        count = len(args)

        def exact(args: Sequence[Value]) -> Value:
            return self.arrange(_in_tiles_of_queries(self.attention, self.tile, args))

        def keep(*primals: PyTree) -> tuple[Value, PyTree]:
            values = [x.value for x in primals]
            # The result was computed under `stop_gradient`, so second derivatives need `exact`.
            (values[count],) = opaque.call(
                lambda *xs: [xs[count]], values[: count + 1], exact=lambda *xs: [exact(xs[:count])]
            )
            return values[count], (values, as_residuals(perturbed(primals), count))

        def pull_back(residuals: PyTree, cotangent: Value) -> tuple[Value, ...]:
            values, wrt = residuals[0], list(from_residuals(residuals[1]))
            if not wrt or isinstance(cotangent, SymbolicZero):
                return (None,) * len(values)

            def fast(*xs: Value) -> list[Value]:
                return self.backward(xs[:count], xs[count:-1], xs[-1], wrt)

            def slow(*xs: Value) -> list[Value]:
                chosen = {i: xs[i] for i in wrt}
                _, pullback = jax.vjp(lambda new: exact(replaced(xs[:count], new)), chosen)
                return jax.tree.leaves(pullback(xs[-1]))

            grads = opaque.call(
                fast, [*values, cotangent], exact=slow, cost=self.costs[1], device=self.device
            )
            return tuple(map(dict(zip(wrt, grads, strict=True)).get, range(len(values))))

        constants = lax.stop_gradient(args)
        kept = opaque.call(
            lambda *xs: self.forward(xs), constants, cost=self.costs[0], device=self.device
        )
        kept = self.place(kept)
        attached = jax.custom_vjp(lambda *values: values[count])
        attached.defvjp(keep, pull_back, symbolic_zeros=True)
        return [attached(*args, *kept), *kept[1:]]


def replaced(args: Sequence[Value], new: dict[int, Value]) -> list[Value]:
    """Returns `args` with `new` values at some positions, to take gradients for only those."""
    return [new.get(i, x) for i, x in enumerate(args)]


def _in_tiles_of_queries(attention: Attention, size: int, args: Sequence[Value]) -> Value:
    """Runs attention as it was written, so that JAX can differentiate it to any order."""
    queries, mix = TiledAxis(attention.lengths[0], size), attention.mix.queries
    weights, result = (mix.program.avals[v[0]] for v in (mix.program.inputs, mix.program.outputs))

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def rows(index: Value, args: Sequence[Value]) -> Value:
        tile = queries.tile(index)
        for_scores, for_mix = attention.inputs(attention.cut(tile, args, QUERIES))
        (scores,) = run_tile(attention.scores.queries, tile, for_scores)
        normalised = jax.nn.softmax(scores.astype(wide(weights.dtype)), attention.dims[KEYS])
        return run_tile(mix, tile, [normalised.astype(weights.dtype), *for_mix])[0]

    def step(index: Value, whole: Value) -> Value:
        return queries.tile(index).paste(whole, rows(index, args), attention.result_rows)

    return repeat(queries.count, step, zeros_of(result))
