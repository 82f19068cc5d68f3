"""Calls a kernel so that its result is plain attention's, where kernels by themselves differ.

A query that sees no key gets zeros or NaN from a kernel, and the mean of all values from a mask
with a finite fill. And a kernel takes each row's sum in the backward pass from its rounded result.
An offset in the values, as a bias gives them, makes that rounding large, and one in the keys
multiplies it into the queries' gradient, which can be off by a third. So both are taken out.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxckpt.rewrites.tiling.fused.problem import (
    MAX_BATCH,
    BatchMask,
    FusedKernel,
    Operands,
    Problem,
)
from jaxckpt.types import PyTree, Value

# How the user's mask treats a query that sees no key. With "selected" every score is the same fill.
# With "added" the fill swallows the scores in the sum, but their gradient still flows.
Blind = Literal["selected", "added"]
# The result less the values' offset, the offsets of keys and values, and the kernel's statistics.
Saved = tuple[Value, Value, Sequence[Value]]


@dataclasses.dataclass(frozen=True)
class CorrectedKernel:
    """A kernel bound to one device's problem, with both passes corrected to match plain attention.

    It is the static argument of its jitted methods, so that a model's equal layers are traced once.
    """

    kernel: FusedKernel
    problem: Problem
    blind: Blind = "selected"

    @functools.partial(jax.jit, static_argnums=0)
    def forward(self, x: Operands, seen: BatchMask) -> Saved:
        """Returns the result less the values' offset, both offsets, and the kernel's statistics."""
        of_keys = _offset(x.k, seen.keys)
        # A softmax ignores an offset of the keys, but a soft cap does not.
        of_keys = jnp.zeros_like(of_keys) if self.problem.cap else of_keys
        # A hidden key's weight of 0 makes NaN of a value that is not finite, which kernels skip.
        nans = (0 * x.v.astype(np.float32).sum(axis=1, keepdims=True)).astype(x.v.dtype)
        centre = jnp.concatenate([of_keys, _offset(x.v, seen.keys) + nans], axis=-1)
        given = self._prepared(x, centre)
        result, stats = self._in_batches(self.kernel.forward, given, seen)
        if seen.blind is not None:
            mean = given.v.astype(np.float32).mean(axis=1, keepdims=True).astype(result.dtype)
            mean = jnp.repeat(mean, self.problem.groups, axis=2)
            result = jnp.where(seen.blind[:, :, None, None], mean, result)
        return result, centre, stats

    @functools.partial(jax.jit, static_argnums=0)
    def backward(self, x: Operands, seen: BatchMask, saved: Saved, cotangent: Value) -> Operands:
        """Returns the gradients of the operands `x`, given what `forward` returned."""
        result, centre, stats = saved
        given, seeing = self._prepared(x, centre), cotangent
        if seen.blind is not None:
            seeing = jnp.where(seen.blind[:, :, None, None], 0, cotangent)
        grads = self._in_batches(self.kernel.backward, given, seen, (result, stats), seeing)
        if seen.blind is None:
            return grads
        _, pullback = jax.vjp(self._evenly, x.q, x.k, x.v)
        more = pullback(jnp.where(seen.blind[:, :, None, None], cotangent, 0).astype(np.float32))
        dq, dk, dv = (own + other for own, other in zip(grads, more, strict=False))
        return Operands(dq, dk, dv, grads.bias)

    def _evenly(self, q: Value, k: Value, v: Value) -> Value:
        """Returns a value that has the gradient of attention whose weights are all equal."""
        problem, mean = self.problem, v.astype(np.float32).mean(axis=1, keepdims=True)
        result = jnp.broadcast_to(jnp.repeat(mean, problem.groups, axis=2), problem.shapes[3])
        if self.blind == "selected":
            return result
        # To first order, the weights change with the scores, less the mean of those.
        deviations = lax.stop_gradient(v - mean).astype(v.dtype)
        moments = jnp.einsum("bkhd,bkhw->bhdw", k, deviations, preferred_element_type=np.float32)
        # Their cotangent is a sum over the queries, for which float16 has no room.
        q = q.astype(np.float32) if q.dtype == np.float16 else q
        moments = (moments * (problem.scale / problem.keys)).astype(q.dtype)
        grouped = q.reshape(*q.shape[:2], problem.heads, problem.groups, -1)
        return result + jnp.einsum("bqhgd,bhdw->bqhgw", grouped, moments).reshape(result.shape)

    def _prepared(self, x: Operands, centre: Value) -> Operands:
        """Takes the offsets in `centre` off the keys and values, and bounds the bias from below."""
        if x.bias is not None:
            # Kernels make NaN of infinite entries and of sums that overflow. These weigh as little.
            lowest = max(-(2.0**30), float(jnp.finfo(x.bias.dtype).min) / 2)
            x = x._replace(bias=jnp.maximum(x.bias, lowest))
        of_keys, of_values = jnp.split(centre, [self.problem.depth], axis=-1)
        return x._replace(k=x.k - of_keys, v=x.v - of_values)

    def _in_batches(self, run: Callable[..., PyTree], *args: PyTree) -> PyTree:
        """Runs one of the kernel's passes, on parts of the batch if that is too large for it."""
        total = self.problem.batch

        # Under `vmap` the kernel runs once for each example. Its own rule would multiply the batch
        # past any limit, and up to JAX 0.11 cuDNN's fails unless every operand is mapped.
        @jax.custom_batching.sequential_vmap
        def on_part(*args: PyTree) -> PyTree:
            return run(self.problem._replace(batch=len(args[0].q)), *args)

        def part(start: int, x: Value) -> Value:
            return x[start : start + MAX_BATCH] if len(x) == total else x

        if total <= MAX_BATCH:
            return on_part(*args)
        starts = range(0, total, MAX_BATCH)
        parts = [on_part(*jax.tree.map(functools.partial(part, i), args)) for i in starts]

        def joined(*xs: Value) -> Value:
            """Concatenates the parts, or adds them if they are gradients of a shared bias."""
            has_batch = sum(map(len, xs)) == total
            return jnp.concatenate(xs) if has_batch else functools.reduce(jnp.add, xs)

        return jax.tree.map(joined, *parts)


def uncentred(result: Value, centre: Value) -> Value:
    """Adds the values' offset back to what `CorrectedKernel.forward` gave."""
    batch, _, heads, width = result.shape
    # Before JAX 0.12, `jnp.repeat` refuses an axis that is sharded on an explicit mesh.
    grouped = (batch, 1, centre.shape[2], heads // centre.shape[2], width)
    of_values = jnp.broadcast_to(centre[..., None, -width:], grouped)
    return result + of_values.reshape(batch, 1, heads, width)


def _offset(array: Value, shown: Value) -> Value:
    """Returns the mean of the keys or values that are no padding, where it is worth taking out."""
    wide, info = array.astype(np.float32), jnp.finfo(array.dtype)
    where = None if shown is None else shown[:, :, None, None]
    average = functools.partial(jnp.mean, axis=1, keepdims=True, where=where)
    mean = average(wide)
    # A slight offset does no harm, and taking it out would only round the array once more. This
    # asks for a mean of more than a quarter of the standard deviation.
    is_offset = (17 * mean**2 > average(wide**2)) & (info.bits < 32)
    centre = lax.reduce_precision(jnp.where(is_offset, mean, 0), info.nexp, info.nmant)
    # Small vectors among large ones lose digits. A few may, as a first token's often is small.
    error = wide - centre - lax.reduce_precision(wide - centre, info.nexp, info.nmant)
    lost, size = ((x**2).sum(-1, keepdims=True) for x in (error, wide))
    keeps_digits = average((lost <= size * float(info.eps) ** 2).astype(np.float32)) >= 31 / 32
    overflows = jnp.isinf(error) & jnp.isfinite(wide)
    is_safe = keeps_digits & ~overflows.any(axis=(1, 3), keepdims=True)
    return jnp.where(is_safe, centre, 0).astype(array.dtype)
