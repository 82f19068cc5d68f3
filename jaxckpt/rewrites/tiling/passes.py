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
from jaxckpt.ir.axes.tiles import run_tile
from jaxckpt.ir.derivatives import as_residuals, from_residuals, perturbed, zeros_of
from jaxckpt.ir.opaque import KernelCost
from jaxckpt.rewrites.tiling.attention import Attention
from jaxckpt.rewrites.tiling.block_order import Axis
from jaxckpt.rewrites.tiling.loops import repeat, wide
from jaxckpt.types import PyTree, Value


class Passes(NamedTuple):
    """Both take the attention's operands first.

    Attributes:
        forward: Returns a list: the result, and then whatever else the backward pass needs.
        backward: Takes that list, the cotangent and the positions of some operands, and returns
            their gradients.
        tile: The number of queries that a second derivative works on at once.
        costs: Those of the two passes, if they are a kernel's on `device`.
        arrange: Lays out the attention's result as the passes have it.
    """

    attention: Attention
    forward: Callable[[Sequence[Value]], list[Value]]
    backward: Callable[[Sequence[Value], Sequence[Value], Value, Sequence[int]], list[Value]]
    tile: int
    costs: tuple[KernelCost, KernelCost] | tuple[None, None] = (None, None)
    device: Any = None
    arrange: Callable[[Value], Value] = lambda result: result

    def __call__(self, *args: Value) -> list[Value]:
        """Returns what `forward` does. A gradient flows from the result alone."""
        count = len(args)

        def exact(args: Sequence[Value]) -> Value:
            return self.arrange(_in_tiles_of_queries(self.attention, self.tile, args))

        def keep(*primals: PyTree) -> tuple[Value, PyTree]:
            values = [x.value for x in primals]
            # The result came from constants, and gets its own derivative back here.
            (values[count],) = opaque.call(
                lambda *xs: [xs[count]], values[: count + 1], exact=lambda *xs: [exact(xs[:count])]
            )
            return values[count], (values, as_residuals(perturbed(primals), count))

        def pull_back(residuals: PyTree, cotangent: Value) -> tuple[Value, ...]:
            values, moving = residuals[0], list(from_residuals(residuals[1]))
            if not moving or isinstance(cotangent, SymbolicZero):
                return (None,) * len(values)

            def fast(*xs: Value) -> list[Value]:
                return self.backward(xs[:count], xs[count:-1], xs[-1], moving)

            def slow(*xs: Value) -> list[Value]:
                def of_moving(*needs_grad: Value) -> Value:
                    given = dict(zip(moving, needs_grad, strict=True))
                    return exact([given.get(i, x) for i, x in enumerate(xs[:count])])

                return list(jax.vjp(of_moving, *(xs[i] for i in moving))[1](xs[-1]))

            grads = opaque.call(
                fast, [*values, cotangent], exact=slow, cost=self.costs[1], device=self.device
            )
            return tuple(map(dict(zip(moving, grads, strict=True)).get, range(len(values))))

        constants = lax.stop_gradient(args)
        kept = opaque.call(
            lambda *xs: self.forward(xs), constants, cost=self.costs[0], device=self.device
        )
        attached = jax.custom_vjp(lambda *values: values[count])
        attached.defvjp(keep, pull_back, symbolic_zeros=True)
        return [attached(*args, *kept), *kept[1:]]


def _in_tiles_of_queries(attention: Attention, size: int, args: Sequence[Value]) -> Value:
    """Runs attention as it was written, so that JAX can differentiate it to any order."""
    queries, mix = Axis(attention.lengths[0], size), attention.mix.queries
    weights, result = (mix.program.avals[v[0]] for v in (mix.program.inputs, mix.program.outputs))

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def rows(index: Value, args: Sequence[Value]) -> Value:
        tile = queries.tile(index)
        parts = [tile.cut(x, s) for x, (s, _) in zip(args, attention.states, strict=True)]
        for_scores, for_mix = attention.inputs(parts)
        (scores,) = run_tile(attention.scores.queries, tile, for_scores)
        normalised = jax.nn.softmax(scores.astype(wide(weights.dtype)), attention.dims[1])
        return run_tile(mix, tile, [normalised.astype(weights.dtype), *for_mix])[0]

    def step(index: Value, whole: Value) -> Value:
        return queries.tile(index).paste(whole, rows(index, args), attention.result_rows)

    return repeat(queries.count, step, zeros_of(result))
