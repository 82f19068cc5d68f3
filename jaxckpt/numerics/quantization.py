"""One array in blockwise 8 bits. The meaning of the codes is a stored format: it cannot change."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from jaxckpt.types import Value

_GOLDEN = np.uint32(0x9E3779B9)
# Below this, a second moment's codes are more than 8% apart.
_FINE_CODE = 96


class Quantized(NamedTuple):
    """An array as one byte an element, and one scale a block.

    Attributes:
        codes: In the array's own shape. An int8 code c stands for `sign(c) * (c / 127)**4` of its
            block's scale, and a uint8 code for `(c / 255)**8` of it.
        scales: Each block's largest magnitude, in the array's own type. Its shape differs from
            the array's along one axis, where n elements make k blocks of `ceil(n / k)`.
    """

    codes: jax.Array
    scales: jax.Array


def scales_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Cuts one axis into blocks of about 128: the last that divides evenly, if any does."""
    for shortest in (96, 32):
        for axis in reversed(range(len(shape))):
            lengths = [n for n in range(shortest, 257) if shape[axis] % n == 0]
            if lengths:
                length = min(lengths, key=lambda n: abs(n - 128))
                return (*shape[:axis], shape[axis] // length, *shape[axis + 1 :])
    axis = shape.index(max(shape))
    return (*shape[:axis], math.ceil(shape[axis] / 128), *shape[axis + 1 :])


@functools.partial(jax.jit, static_argnames=("signed", "blocks"))
def encode(
    x: jax.Array, step: Any, floor: Value = 0.0, *, signed: bool, blocks: tuple[int, ...]
) -> Quantized:
    """Rounds `x` up or down so that it is right on average over consecutive values of `step`.

    Rounding to the nearest code would lose every change below half a code, which is all of them
    for a slow average. Zero stays zero. Unless `signed`, nothing else becomes zero, as an
    optimizer divides by it, and where the codes are coarse nothing ends below `floor`.
    """
    axis, length = _blocking(x.shape, blocks)
    top, squarings = _scale_of(signed)

    def run(x: jax.Array, step: jax.Array, floor: jax.Array) -> Quantized:
        wide = x.astype(jnp.float32)
        scales = _largest(_split(wide, axis, length, blocks[axis]), axis + 1)
        # XLA would store the result of a division, as large as `x`, for its two readers.
        inverse = _spread(1 / jnp.where(scales > 0, scales, 1), x.shape)
        ratio = jnp.abs(wide) * inverse
        if not signed:
            least = jnp.minimum(floor * inverse, (_FINE_CODE / top) ** 8)
            ratio = jnp.maximum(ratio, least)
        root = ratio
        for _ in range(squarings):
            root = jnp.sqrt(root)
        code = jnp.minimum(jnp.floor(root * top), top - 1)
        below, above = _fraction(code, signed), _fraction(code + 1, signed)
        up = ratio > below + _dither(x.shape, step) * (above - below)
        code += (up if signed else up | (below * 1.001 < least)).astype(code.dtype)
        if signed:
            codes = jnp.where(x < 0, -code, code).astype(jnp.int8)
        else:
            codes = jnp.where(x > 0, jnp.maximum(code, 1), 0).astype(jnp.uint8)
        return Quantized(codes, scales.astype(x.dtype))

    sharding = jax.typeof(x).sharding
    spec = [None if i == axis else name for i, name in enumerate(sharding.spec)]
    shardings = Quantized(sharding, sharding.update(spec=PartitionSpec(*spec)))  # type: ignore[arg-type]
    return _placed(run, sharding, shardings)(x, step, floor)


@jax.jit
def decode(stored: Quantized) -> jax.Array:
    """The array that `stored` stands for."""

    def run(codes: jax.Array, scales: jax.Array) -> jax.Array:
        code = codes.astype(jnp.float32)
        fraction = _fraction(code, signed=codes.dtype == jnp.int8)
        spread = _spread(scales.astype(jnp.float32), codes.shape)
        return (jnp.where(code < 0, -fraction, fraction) * spread).astype(scales.dtype)

    sharding = jax.typeof(stored.codes).sharding
    return _placed(run, sharding, sharding)(*stored)


def at_least(stored: Quantized, floor: jax.Array) -> jax.Array:
    """A second moment, raised to `floor` where its codes are coarse."""
    limit = decode(stored._replace(codes=jnp.full_like(stored.codes, _FINE_CODE)))
    return jnp.maximum(decode(stored), jnp.minimum(floor.astype(limit.dtype), limit))


def _scale_of(signed: bool) -> tuple[int, int]:
    """The largest code, and how often a code is squared. A second moment spans twice the digits."""
    return (127, 2) if signed else (255, 3)


def _fraction(code: jax.Array, signed: bool) -> jax.Array:
    top, squarings = _scale_of(signed)
    fraction = code * (1 / top)
    for _ in range(squarings):
        fraction = fraction * fraction
    return fraction


def _blocking(shape: tuple[int, ...], blocks: tuple[int, ...]) -> tuple[int, int]:
    """The axis that is cut, and the length of a block."""
    axis = next(i for i in range(len(shape)) if shape[i] != blocks[i])
    return axis, math.ceil(shape[axis] / blocks[axis])


def _split(x: jax.Array, axis: int, length: int, count: int) -> jax.Array:
    if missing := length * count - x.shape[axis]:
        x = jnp.pad(x, [(0, missing if i == axis else 0) for i in range(x.ndim)])
    return x.reshape(*x.shape[:axis], count, length, *x.shape[axis + 1 :])


def _largest(x: jax.Array, axis: int) -> jax.Array:
    """`abs(x).max(axis)`, from two reductions in one: XLA's CPU back end fuses only that form."""

    def larger(a: Value, b: Value) -> tuple[jax.Array, jax.Array]:
        return lax.max(a[0], b[0]), lax.min(a[1], b[1])

    zero = np.float32(0)
    high, low = lax.reduce((x, x), (zero, zero), larger, (axis,))
    return jnp.maximum(high, jnp.abs(low))


def _spread(scales: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    axis, length = _blocking(shape, scales.shape)
    return lax.slice_in_dim(jnp.repeat(scales, length, axis), 0, shape[axis], axis=axis)


def _dither(shape: tuple[int, ...], step: jax.Array) -> jax.Array:
    """Thresholds in (0, 1) that depend on position and step alone, and so on no sharding.

    Each element starts at a hash of its index and advances by the golden ratio, which covers the
    interval more evenly than random draws, at a small part of their cost.
    """
    bits = jnp.zeros(shape, jnp.uint32)
    for axis, size in enumerate(shape):
        bits = bits * np.uint32(size % 2**32) + lax.broadcasted_iota(jnp.uint32, shape, axis)
    bits *= _GOLDEN
    bits = (bits ^ (bits >> 15)) * _GOLDEN
    bits += jnp.asarray(step).astype(jnp.uint32) * _GOLDEN
    # Clear of both ends, so that a value which is on a code, up to rounding, stays on it.
    return ((bits >> 18).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-14


def _placed(fn: Callable[..., Any], sharding: Any, results: Any) -> Callable[..., Any]:
    """Leaves the inside of `fn` to the compiler: explicit mesh axes refuse to cut across shards."""
    if not sharding.mesh.explicit_axes:
        return fn

    def placed(*args: Any) -> Any:
        with jax.sharding.use_abstract_mesh(sharding.mesh):
            return jax.sharding.auto_axes(fn, out_sharding=results)(*args)

    return placed
