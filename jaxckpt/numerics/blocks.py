"""Cuts an array into blocks with one scale each, and makes the thresholds for rounding it.

Both codecs store each element as a fraction of its block's scale, so that an outlier costs only its
own block accuracy. An argument named `blocks` is the shape of the array of scales.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxckpt.types import Value

Shape = tuple[int, ...]
_GOLDEN = np.uint32(0x9E3779B9)  # 2³² divided by the golden ratio.


def scales_shape(shape: Shape, axes: Sequence[int] | None = None) -> Shape:
    """Returns the shape of the scales when one of `axes` is cut into blocks of about 128.

    It cuts the last axis that divides evenly, or the longest if none does.
    """
    axes = range(len(shape)) if axes is None else axes
    for shortest in (96, 32):
        for axis in reversed(axes):
            lengths = [n for n in range(shortest, 257) if shape[axis] % n == 0]
            if lengths:
                length = min(lengths, key=lambda n: abs(n - 128))
                return (*shape[:axis], shape[axis] // length, *shape[axis + 1 :])
    axis = max(axes, key=shape.__getitem__)
    return (*shape[:axis], math.ceil(shape[axis] / 128), *shape[axis + 1 :])


def blocking(shape: Shape, blocks: Shape) -> tuple[int, int]:
    """Returns the axis of an array of `shape` that is cut into blocks, and a block's length."""
    axis = next(i for i in range(len(shape)) if shape[i] != blocks[i])
    return axis, math.ceil(shape[axis] / blocks[axis])


def largest(x: jax.Array, blocks: Shape) -> jax.Array:
    """Finds the largest magnitude in each block."""
    x, axis = _cut(x, blocks)
    high, low = _extremes(x, x, axis)
    return jnp.maximum(high, jnp.abs(low))


def positive_range(x: jax.Array, blocks: Shape) -> tuple[jax.Array, jax.Array]:
    """Finds each block's largest and smallest positive element: 0 and infinity if it has none."""
    x, axis = _cut(x, blocks)
    return _extremes(x, jnp.where(x > 0, x, np.float32(np.inf)), axis)


def _cut(x: jax.Array, blocks: Shape) -> tuple[jax.Array, int]:
    """Pads `x` with zeros to whole blocks. Also returns the new axis that runs along each."""
    axis, length = blocking(x.shape, blocks)
    if missing := length * blocks[axis] - x.shape[axis]:
        x = jnp.pad(x, [(0, missing if i == axis else 0) for i in range(x.ndim)])
    return x.reshape(*x.shape[:axis], -1, length, *x.shape[axis + 1 :]), axis + 1


def _extremes(high: jax.Array, low: jax.Array, axis: int) -> tuple[jax.Array, jax.Array]:
    """Takes a maximum and a minimum in one reduction, the only form that XLA fuses on a CPU."""

    def wider(a: Value, b: Value) -> tuple[jax.Array, jax.Array]:
        return lax.max(a[0], b[0]), lax.min(a[1], b[1])

    return lax.reduce((high, low), (np.float32(0), np.float32(np.inf)), wider, (axis,))


def per_element(scales: jax.Array, shape: Shape) -> jax.Array:
    """Repeats each block's scale for all of its elements, to give an array of `shape`."""
    axis, length = blocking(shape, scales.shape)
    return lax.slice_in_dim(jnp.repeat(scales, length, axis), 0, shape[axis], axis=axis)


def inverse(scales: jax.Array, shape: Shape) -> jax.Array:
    """Returns one over its block's scale for each element, or 1 where the scale is 0.

    Callers multiply by this. XLA would store the result of a division, which is as large as the
    array, for its two readers.
    """
    return per_element(1 / jnp.where(scales > 0, scales, 1), shape)


def dither_bits(shape: Shape, step: jax.Array) -> jax.Array:
    """Returns pseudo-random fractions of 2³² that depend on position and `step`, not on sharding.

    Each element starts at a hash of its index and advances by the golden ratio, which covers the
    interval more evenly than random draws, at a small part of their cost.
    """
    bits = jnp.zeros(shape, jnp.uint32)
    for axis, size in enumerate(shape):
        bits = bits * np.uint32(size % 2**32) + lax.broadcasted_iota(jnp.uint32, shape, axis)
    bits *= _GOLDEN
    bits = (bits ^ (bits >> 15)) * _GOLDEN
    return bits + jnp.asarray(step).astype(jnp.uint32) * _GOLDEN


def dither(shape: Shape, step: jax.Array) -> jax.Array:
    """Returns rounding thresholds strictly between 0 and 1, so a value on a code stays on it."""
    bits = dither_bits(shape, step)
    return ((bits >> 18).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-14


def sharded_encoder(fn: Callable, x: jax.Array, blocks: Shape, stored: type) -> Callable:
    """Applies `with_auto_axes` to a function that encodes `x` as a `stored` pair in `blocks`.

    The codes are sharded as `x` is. So are the scales, except along the axis that is cut.
    """
    sharding, (axis, _) = jax.typeof(x).sharding, blocking(x.shape, blocks)
    spec = [None if i == axis else name for i, name in enumerate(sharding.spec)]
    return with_auto_axes(fn, x, stored(sharding, sharding.update(spec=jax.P(*spec))))


def with_auto_axes(fn: Callable, like: jax.Array, results: Any = None) -> Callable:
    """Lets XLA shard the inside of `fn`, as explicit mesh axes refuse to cut across shards.

    The result is sharded as `like` is, unless `results` gives its shardings.
    """
    sharding = jax.typeof(like).sharding
    if not sharding.mesh.explicit_axes:
        return fn

    def inside(*args: Any) -> Any:
        with jax.sharding.use_abstract_mesh(sharding.mesh):
            return jax.sharding.auto_axes(fn, out_sharding=results or sharding)(*args)

    return inside
