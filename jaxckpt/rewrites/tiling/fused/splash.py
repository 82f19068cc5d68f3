"""Hands attention to Splash, JAX's kernel for TPUs, which takes bands, segments and soft caps."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxckpt.ir.opaque import KernelCost
from jaxckpt.rewrites.tiling.fused.problem import (
    BatchMask,
    FusedKernel,
    KernelOutput,
    Operands,
    Problem,
)
from jaxckpt.rewrites.tiling.fused.residuals import from_statistics, with_statistics
from jaxckpt.rewrites.tiling.masks.bands import Band
from jaxckpt.types import Value

# Its rate as a share of a plain matmul's.
_EFFICIENCY = 0.6
# A TPU's vector registers have this many lanes.
_LANES = 128
# The block that is computed at once. Larger ones are loaded only if the tables need that.
_BLOCK, _LARGEST_BLOCK = 512, 2048
# Its tables take 3 bytes a block, of a core's 1 MiB of scalar memory. This leaves a quarter free.
_MAX_BLOCKS = 2**18


@dataclasses.dataclass(frozen=True)
class Splash(FusedKernel):
    """The Splash kernel. With `interpret`, Pallas runs it in plain JAX, on any device."""

    name = "Splash"
    unfit_pairs = "its mask is not one of separate, unbroken documents"
    interpret: bool = False

    def refusal(self, problem: Problem) -> str:
        if problem.dtype.name not in ("bfloat16", "float32"):
            return "takes bfloat16 and float32 only"
        if problem.bias:
            return "takes no bias"
        if problem.pairs == "any":
            return "takes no mask that shows a query more than one run of keys"
        if problem.queries % _LANES or problem.keys % _LANES:
            return f"takes only lengths that are multiples of {_LANES}"
        if not _block_of(problem):
            return (
                "has no room for the tables of so many blocks, which are fewest if the lengths "
                f"are multiples of {_LARGEST_BLOCK}"
            )
        return ""

    def variants(self, problem: Problem, seen: BatchMask) -> list[tuple[Value, Problem]]:
        if not problem.pairs:
            return [(True, problem)]
        forms = [problem]
        if problem.band.high is None and problem.queries == problem.keys:
            forms.insert(0, problem._replace(band=problem.band._replace(high=0)))
        places = jnp.arange(problem.queries)
        end = jnp.minimum(seen.end, problem.band.ranges(places, problem.keys)[1])

        def is_right(form: Problem) -> Value:
            """Returns whether each query's segment ends, within the band, where its run does."""
            nexts = jnp.where(_borders(form, seen), jnp.arange(form.keys + 1), form.keys)
            nexts = lax.cummin(nexts, axis=1, reverse=True)
            own = jnp.take_along_axis(nexts[:, 1:], _starts(form, seen), axis=1)
            own = jnp.minimum(own, form.band.ranges(places, form.keys)[1])
            return jnp.all(seen.blind | (own == end))

        return [(is_right(form), form) for form in forms]

    def forward(self, problem: Problem, x: Operands, seen: BatchMask) -> KernelOutput:
        result, stats = with_statistics(self._attend(problem, seen), *_arguments(problem, x))
        result = jnp.moveaxis(result, 3, 1).reshape(problem.shapes[3])
        return result, [stats.reshape(problem.batch, -1, problem.queries)]

    def backward(
        self, problem: Problem, x: Operands, seen: BatchMask, output: KernelOutput, cotangent: Value
    ) -> Operands:
        result, (stats,) = output
        args, pullback = jax.vjp(functools.partial(_arguments, problem), x)
        result, cotangent = (_by_head(array, problem.heads) for array in (result, cotangent))
        attend = self._attend(problem, seen)
        return pullback(from_statistics(attend, args, result, stats, cotangent))[0]

    def costs(self, problem: Problem) -> tuple[KernelCost, KernelCost]:
        # Its backward pass is two kernels, which both work out the scores and their gradient.
        flops, copies = problem.matmul_flops(problem.band), 2 * problem.query_bytes
        forward = KernelCost(2 * flops, _EFFICIENCY, copies)
        return forward, KernelCost(7 * flops, _EFFICIENCY, 2 * copies)

    def _attend(self, problem: Problem, seen: BatchMask) -> Callable[..., Value]:
        """Returns Splash as a function of the arrays that `_arguments` gives."""
        from jax.experimental.pallas.ops.tpu import splash_attention as splash  # Slow to import.

        block = _block_of(problem)
        computed = min(block, _BLOCK)
        # These are the sizes for the forward kernel, the keys' gradient and the queries' gradient.
        sizes = splash.BlockSizes(block, block, computed, block, block, computed, block, block)
        masks = [_mask_of(problem.band, (problem.queries, problem.keys))] * problem.groups
        kernel = splash.make_splash_mqa_single_device(
            splash.MultiHeadMask(masks),
            block_sizes=sizes,
            attn_logits_soft_cap=problem.cap or None,
            interpret=self.interpret,
        )
        has_segments = problem.pairs or problem.padding
        ids = splash.SegmentIds(*_segments(problem, seen)) if has_segments else None
        return lambda q, k, v: jax.vmap(jax.vmap(kernel, (0, 0, 0, None)))(q, k, v, ids)


def _block_of(problem: Problem) -> int:
    """Returns the size of the blocks, or 0 if none divides the lengths into few enough."""
    sizes = (_BLOCK, _BLOCK // 2, _LANES, _LARGEST_BLOCK // 2, _LARGEST_BLOCK)
    dividing = (n for n in sizes if problem.queries % n == problem.keys % n == 0)
    return next((n for n in dividing if problem.queries * problem.keys <= _MAX_BLOCKS * n * n), 0)


@functools.cache
def _mask_of(band: Band, shape: tuple[int, int]) -> Any:
    """Returns a band as a Splash mask of `shape` queries and keys."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    if band == Band():
        return splash.FullMask(shape)
    low, high = band
    least, most = -np.inf if low is None else low, np.inf if high is None else high

    class BandMask(splash.LocalMask):
        def __getitem__(self, index: tuple[slice, slice]) -> np.ndarray:
            """Gives one entry for a block that is all alike, as Splash only asks `any` and `all`.

            It asks that of every block, which would take minutes for a long sequence.
            """
            (top, bottom, _), (left, right, _) = map(slice.indices, index, self.shape)
            nearest, farthest = left - (bottom - 1), right - 1 - top
            if least <= nearest and farthest <= most:
                return np.ones((1, 1), bool)
            if farthest < least or most < nearest:
                return np.zeros((1, 1), bool)
            return super().__getitem__(index)

    return BandMask(shape, (None if low is None else -low, high), offset=0)


def _starts(problem: Problem, seen: BatchMask) -> Value:
    return jnp.minimum(seen.start, problem.keys - 1)


def _borders(problem: Problem, seen: BatchMask) -> Value:
    """Marks, in `[batch, keys + 1]`, where one segment ends and the next begins."""
    # Under a causal band the runs end at their queries, which are no borders. The last one is.
    ends = seen.end.max(axis=1, keepdims=True) if problem.band.high == 0 else seen.end
    marks = jnp.concatenate([jnp.where(seen.blind, 0, seen.start), ends], axis=1)
    return jax.vmap(lambda row: jnp.zeros(problem.keys + 1, bool).at[row].set(True))(marks)


def _segments(problem: Problem, seen: BatchMask) -> tuple[Value, Value]:
    """Numbers the queries and the keys, so that a query sees the keys of its own number."""
    of_queries = jnp.zeros((problem.batch, problem.queries), np.int32)
    of_keys = jnp.zeros((problem.batch, problem.keys), np.int32)
    if problem.pairs:
        of_keys = jnp.cumsum(_borders(problem, seen)[:, :-1], axis=1, dtype=np.int32)
        of_queries = jnp.take_along_axis(of_keys, _starts(problem, seen), axis=1)
    return of_queries, of_keys if seen.keys is None else jnp.where(seen.keys, of_keys, -1)


def _arguments(problem: Problem, x: Operands) -> tuple[Value, Value, Value]:
    """Lays out the operands by head. Splash takes no scale, so the queries are scaled here."""
    scaled = (x.q.astype(np.float32) * problem.scale).astype(x.q.dtype)
    return _by_head(scaled, problem.heads), x.k.swapaxes(1, 2), x.v.swapaxes(1, 2)


def _by_head(x: Value, heads: int) -> Value:
    """Lays out queries as `[batch, heads, groups, queries, depth]`."""
    return jnp.moveaxis(x.reshape(*x.shape[:2], heads, -1, x.shape[-1]), 1, 3)
