"""Encodes an array in blockwise 8 bits. Checkpoints hold the codes, so their meaning is fixed.

A code is a root of the element's share of its block's scale, so small elements keep some digits.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxckpt.numerics import blocks as block
from jaxckpt.types import Value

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


@functools.partial(jax.jit, static_argnames=("signed", "blocks"))
def encode(
    x: jax.Array, step: Any, floor: Value = 0.0, *, signed: bool, blocks: block.Shape
) -> Quantized:
    """Rounds `x` up or down so that it is right on average over consecutive values of `step`.

    Rounding to the nearest code would lose every change below half a code, which is all of them
    for a slow average. Zero stays zero. Unless `signed`, nothing else becomes zero, as an
    optimizer divides by it, and where the codes are coarse nothing ends below `floor`.
    """
    top, squarings = _scale_of(signed)

    def run(x: jax.Array, step: jax.Array, floor: jax.Array) -> Quantized:
        wide = x.astype(jnp.float32)
        scales = block.largest(wide, blocks)
        inverse = block.inverse(scales, x.shape)
        ratio = jnp.abs(wide) * inverse
        if not signed:
            least = jnp.minimum(floor * inverse, (_FINE_CODE / top) ** 8)
            ratio = jnp.maximum(ratio, least)
        root = ratio
        for _ in range(squarings):
            root = jnp.sqrt(root)
        code = jnp.minimum(jnp.floor(root * top), top - 1)
        below, above = _fraction(code, signed), _fraction(code + 1, signed)
        up = ratio > below + block.dither(x.shape, step) * (above - below)
        code += (up if signed else up | (below * 1.001 < least)).astype(code.dtype)
        if signed:
            codes = jnp.where(x < 0, -code, code).astype(jnp.int8)
        else:
            codes = jnp.where(x > 0, jnp.maximum(code, 1), 0).astype(jnp.uint8)
        return Quantized(codes, scales.astype(x.dtype))

    return block.sharded_encoder(run, x, blocks, Quantized)(x, step, floor)


@jax.jit
def decode(stored: Quantized) -> jax.Array:
    """Returns the array that `stored` stands for."""

    def run(codes: jax.Array, scales: jax.Array) -> jax.Array:
        code = codes.astype(jnp.float32)
        fraction = _fraction(code, signed=codes.dtype == jnp.int8)
        scale = block.per_element(scales.astype(jnp.float32), codes.shape)
        return (jnp.where(code < 0, -fraction, fraction) * scale).astype(scales.dtype)

    return block.with_auto_axes(run, stored.codes)(*stored)


def at_least(stored: Quantized, floor: jax.Array) -> jax.Array:
    """Decodes a second moment, and raises it to `floor` where its codes are coarse."""
    limit = decode(stored._replace(codes=jnp.full_like(stored.codes, _FINE_CODE)))
    return jnp.maximum(decode(stored), jnp.minimum(floor.astype(limit.dtype), limit))


def _scale_of(signed: bool) -> tuple[int, int]:
    """Returns the largest code, and how often a code is squared to decode it.

    An unsigned array is a second moment, which spans twice the digits of a first.
    """
    return (127, 2) if signed else (255, 3)


def _fraction(code: jax.Array, signed: bool) -> jax.Array:
    """Returns the share of its block's scale that a code stands for, without its sign."""
    top, squarings = _scale_of(signed)
    fraction = code * (1 / top)
    for _ in range(squarings):
        fraction = fraction * fraction
    return fraction
