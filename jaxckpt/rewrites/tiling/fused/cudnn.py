"""Hands attention to cuDNN, through `jax.nn.dot_product_attention`.

cuDNN knows causal masks, causal windows and the length of each row. Rows that are padded on the
left are rotated until they are padded on the right. Any other mask becomes a dense bias.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt.devices.cudnn import why_not_deviceless
from jaxckpt.devices.targets import compute_capability
from jaxckpt.ir.opaque import KernelCost
from jaxckpt.rewrites.tiling.fused.problem import (
    BatchMask,
    FusedKernel,
    KernelOutput,
    Operands,
    Problem,
)
from jaxckpt.rewrites.tiling.fused.residuals import from_statistics, with_statistics
from jaxckpt.rewrites.tiling.masks.bands import CAUSAL, Band
from jaxckpt.types import Value

# Its rate as a share of a plain matmul's, without and with a square bias or mask to read.
_EFFICIENCY, _EFFICIENCY_WITH_BIAS = 0.6, 0.35


@dataclasses.dataclass(frozen=True)
class Cudnn(FusedKernel):
    """The cuDNN kernel. `attend` has the signature of `jax.nn.dot_product_attention`."""

    name = "cuDNN"
    takes_any_padding = False
    attend: Callable[..., Value] = jax.nn.dot_product_attention

    def refusal(self, problem: Problem) -> str:
        deepest = 256 if (compute_capability(self.device) or (0, 0)) >= (9, 0) else 128
        if problem.dtype.itemsize > 2:
            return 'takes half precision only, which precision="bfloat16" gives'
        if problem.cap:
            return "takes no soft cap"
        if problem.depth != problem.width or problem.depth > deepest or problem.depth % 8:
            return f"takes keys and values of one size only, a multiple of 8 up to {deepest}"
        if problem.bias and problem.bias.dtype != problem.dtype:
            return f"would round its bias to {problem.dtype.name}"
        return ""

    def missing(self, attached: bool) -> str:
        return "" if attached else why_not_deviceless()

    def is_dense(self, problem: Problem) -> bool:
        # A bias cannot be rotated cheaply, and cuDNN takes no window beside one.
        is_window = _own_band(problem).low is not None
        is_own = _own_band(problem) == problem.band and not (problem.bias and is_window)
        return bool(problem.pairs or not is_own or (problem.bias and problem.padding))

    def square_bytes(self, problem: Problem) -> int:
        rows, heads = problem.bias_shape[:2] if problem.bias else (1, 1)
        if self.is_dense(problem) and (problem.pairs or problem.padding):
            rows = problem.batch
        arrays = 2 if problem.bias else int(self.is_dense(problem))  # A bias has a gradient too.
        return arrays * rows * heads * problem.queries * problem.keys * problem.dtype.itemsize

    def variants(self, problem: Problem, seen: BatchMask) -> list[tuple[Value, Problem]]:
        if self.is_dense(problem) or not problem.padding:
            return [(True, problem)]
        first, count = _run_of(seen.keys)
        is_one_run = jnp.all(seen.keys == _within(first, count, problem.keys))
        on_right = is_one_run & jnp.all(first == 0)
        return [(on_right, problem._replace(padding="right")), (is_one_run, problem)]

    def forward(self, problem: Problem, x: Operands, seen: BatchMask) -> KernelOutput:
        call = _CudnnArguments(self, problem, seen)
        result, stats = with_statistics(call.attend, *call.arguments(x))
        return call.queries.back(result), [stats]

    def backward(
        self, problem: Problem, x: Operands, seen: BatchMask, output: KernelOutput, cotangent: Value
    ) -> Operands:
        call, (result, (stats,)) = _CudnnArguments(self, problem, seen), output
        result, cotangent = map(call.queries.there, (result, cotangent))
        args = call.arguments(x)
        dq, dk, dv, *dbias = from_statistics(call.attend, args, result, stats, cotangent)
        dq = call.queries.back(call.queries.cleared(dq))
        dk, dv = (call.keys.back(call.keys.cleared(grad)) for grad in (dk, dv))
        if not dbias:
            return Operands(dq, dk, dv)
        return Operands(dq, dk, dv, *jax.linear_transpose(call.dense_bias, x.bias)(*dbias))

    def log_sums(self, problem: Problem, seen: BatchMask, stats: Sequence[Value]) -> Value:
        queries = _CudnnArguments(self, problem, seen).queries
        return queries.back(super().log_sums(problem, seen, stats))

    def costs(self, problem: Problem) -> tuple[KernelCost, KernelCost]:
        is_dense, squares = self.is_dense(problem), self.square_bytes(problem)
        band = Band(high=_own_band(problem).high) if is_dense else problem.band
        flops = problem.matmul_flops(band)
        efficiency = _EFFICIENCY_WITH_BIAS if squares else _EFFICIENCY
        copies = 2 * problem.query_bytes if problem.padding and not is_dense else 0
        # Its workspace has the queries' gradient in float32, and each group's other two gradients.
        workspace = (4 if problem.groups > 1 else 2) * problem.query_bytes
        forward = KernelCost(2 * flops, efficiency, squares + copies)
        return forward, KernelCost(5 * flops, efficiency, squares + 2 * copies + workspace)


class _CudnnAxis(NamedTuple):
    """The rotation and padding that bring the queries or the keys into the form cuDNN takes.

    Attributes:
        shift: For each row, the position that becomes the first, or None.
        counts: For each row, how many positions cuDNN is told to work on, or None for all.
    """

    length: int
    shift: Value
    counts: Value

    @property
    def extra(self) -> int:
        """Returns the padding to an even length. JAX trains on no odd one, such as a ViT's 197."""
        return self.length % 2

    def there(self, x: Value) -> Value:
        x = x if self.shift is None else _rotated(x, self.shift)
        return jnp.pad(x, ((0, 0), (0, self.extra), (0, 0), (0, 0))) if self.extra else x

    def back(self, x: Value) -> Value:
        x = x[:, : self.length]
        return x if self.shift is None else _rotated(x, -self.shift)

    def cleared(self, gradient: Value) -> Value:
        """Writes zeros past the counts, as cuDNN does not promise to write anything there."""
        if self.counts is None:
            return gradient
        inside = _within(0, self.counts, gradient.shape[1])
        return jnp.where(inside[:, :, None, None], gradient, 0)


class _CudnnArguments:
    """The arguments with which cuDNN is called for one batch."""

    def __init__(self, kernel: Cudnn, problem: Problem, seen: BatchMask) -> None:
        self._kernel, self._problem, self._seen = kernel, problem, seen
        self._is_dense, band = kernel.is_dense(problem), _own_band(problem)
        self._band = Band(high=band.high) if self._is_dense else band
        shift = key_counts = query_counts = None
        if problem.padding and not self._is_dense:
            first, count = _run_of(seen.keys)
            shift = first if problem.padding == "any" else None
            key_counts = jnp.maximum(count, 1)  # A row with no key could come out as NaN.
            if band.low is not None:  # So could the queries whose window lies past the last key.
                query_counts = jnp.minimum(key_counts - band.low, problem.queries)
        elif problem.keys % 2:
            key_counts = jnp.full(problem.batch, problem.keys, np.int32)
            # The query that makes the length even would see no key in a window of one.
            query_counts = key_counts if band.low == 0 else None
        self.keys = _CudnnAxis(problem.keys, shift, key_counts)
        self.queries = _CudnnAxis(problem.queries, shift if band != Band() else None, query_counts)
        self._to_even = (0, 0), (0, self.queries.extra), (0, self.keys.extra)

    def arguments(self, x: Operands) -> list[Value]:
        arrays = [self.queries.there(x.q), self.keys.there(x.k), self.keys.there(x.v)]
        return arrays if x.bias is None else [*arrays, self.dense_bias(x.bias)]

    def dense_bias(self, bias: Value) -> Value:
        """Broadcasts a bias to every query and key, as cuDNN requires."""
        shape = (*bias.shape[:2], self._problem.queries, self._problem.keys)
        return jnp.pad(jnp.broadcast_to(bias, shape), ((0, 0), *self._to_even))

    def attend(self, q: Value, k: Value, v: Value, bias: Value = None) -> Value:
        band = self._band
        attend = functools.partial(
            self._kernel.attend,
            scale=self._problem.scale,
            is_causal=band.high is not None,
            query_seq_lengths=self.queries.counts,
            key_value_seq_lengths=self.keys.counts,
            local_window_size=None if band.low is None else (-band.low, 0),
            implementation="cudnn",
        )
        return attend(q, k, v, bias, self._mask if self._is_dense else None)

    @property
    def _mask(self) -> Value:
        """Returns the whole mask as `[batch or 1, 1, queries, keys]`."""
        problem, seen = self._problem, self._seen
        parts = [problem.band.shown(jnp.arange(problem.queries), problem.keys)[None], seen.dense]
        parts.append(None if seen.keys is None else seen.keys[:, None])
        mask = functools.reduce(jnp.logical_and, (part for part in parts if part is not None))
        if seen.blind is not None:  # cuDNN's softmax is not right if every score is hidden.
            mask |= seen.blind[:, :, None]
        return jnp.pad(mask, self._to_even, constant_values=True)[:, None]


def _own_band(problem: Problem) -> Band:
    """Returns the smallest band around the problem's that cuDNN has an option for."""
    low, high = problem.band
    if high is None or high > 0 or problem.queries != problem.keys:
        return Band()
    return CAUSAL._replace(low=low)


def _run_of(keys: Value) -> tuple[Value, Value]:
    """Returns the position of each row's first real key, and the number of its real keys."""
    return jnp.argmax(keys, axis=1).astype(np.int32), keys.sum(axis=1, dtype=np.int32)


def _within(first: Value, count: Value, length: int) -> Value:
    """Returns `[batch, length]`, True at the `count` positions from `first` in each row."""
    places = jnp.arange(length, dtype=np.int32) - jnp.reshape(first, (-1, 1))
    return (places >= 0) & (places < count[:, None])


def _rotated(x: Value, shift: Value) -> Value:
    places = (jnp.arange(x.shape[1], dtype=np.int32) + shift[:, None]) % x.shape[1]
    return jax.vmap(lambda row, i: row.at[i].get(mode="promise_in_bounds"))(x, places)
