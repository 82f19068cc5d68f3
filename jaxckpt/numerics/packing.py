"""Encodes an array in blockwise 4 bits. Checkpoints hold the codes, so their meaning is fixed.

Sixteen codes cover a small range, so one outlier would flatten the rest of its block, and those
weights would stop moving. Two things prevent that. A block of second moments that outgrows the fine
codes takes coarse ones with a large range. A first moment is stored relative to the square root of
its second, a ratio that does not depend on the size of the gradient. A negative scale marks both.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxckpt.numerics import blocks as block
from jaxckpt.numerics.blocks import Shape
from jaxckpt.types import Value

_SHORTEST_AXIS = 32
# The bits of a float32's mantissa, and the bias of its exponent.
_MANTISSA = 23
_BIAS = 127
# The smallest fine code is 2⁻¹⁴ of the scale. The margin allows for the rounding of a quotient.
_FINE_RANGE = 2.0**-14 * (1 - 2.0**-20)


class Packed(NamedTuple):
    """An array as half a byte an element, and one scale a block.

    Attributes:
        codes: Half as long as the array along the axis of its blocks. Byte i holds element 2i in
            its low bits and element 2i + 1 in its high bits. In int8, a code c stands for
            `sign(c - 8) * ((c - 8) / 7)**2` of its block's scale. In uint8 it stands for
            `2**(c - 15)` of it, and 0 for zero.
        scales: As for `Quantized`, but for the sign. Where one is negative, a uint8 code stands
            for `2**-max(15 - c, 51 - 4 * c)` of its magnitude. An int8 code is then further
            multiplied by `2**-(d // 2)`, where the element's second moment is `2**-d` of its scale.
    """

    codes: jax.Array
    scales: jax.Array


def scales_shape(x: jax.Array) -> Shape | None:
    """Returns the shape of the scales for `x`, or None if it cannot be stored in 4 bits.

    Two elements share a byte, so it needs a long axis whose length is even on each device.
    """
    sharding = jax.typeof(x).sharding
    own = sharding.shard_shape(x.shape) if sharding.mesh.explicit_axes else x.shape
    axes = [i for i, n in enumerate(x.shape) if n >= _SHORTEST_AXIS and own[i] % 2 == 0]
    return block.scales_shape(x.shape, axes) if axes else None


@functools.partial(jax.jit, static_argnames=("signed", "blocks"))
def encode(x: jax.Array, step: Any, floor: Value = 0.0, *, signed: bool, blocks: Shape) -> Packed:
    """Rounds `x` up or down so that it is right on average over consecutive values of `step`.

    Zero stays zero. Unless `signed`, nothing else becomes zero, and nothing ends below `floor` that
    its block's scale allows to be above it.
    """
    axis, _ = block.blocking(x.shape, blocks)

    def run(x: jax.Array, step: jax.Array, floor: jax.Array) -> Packed:
        wide = x.astype(jnp.float32)
        if signed:
            code, scales = _round_signed(wide, step, blocks)
        else:
            code, scales = _round_unsigned(wide, step, floor, blocks)
        pairs = code.reshape(*x.shape[:axis], -1, 2, *x.shape[axis + 1 :])
        low, high = (lax.index_in_dim(pairs, i, axis + 1, keepdims=False) for i in (0, 1))
        codes = (low | high << 4).astype(jnp.int8 if signed else jnp.uint8)
        return Packed(codes, scales.astype(x.dtype))

    return block.sharded_encoder(run, x, blocks, Packed)(x, step, floor)


@jax.jit
def encode_relative(x: jax.Array, step: Any, second: Packed) -> Packed:
    """Encodes a first moment relative to its second moment, which `decode` then needs too."""
    factor = block.with_auto_axes(lambda second: _power(_half_depth(second)), second.codes)(second)
    # The factor may depend on `x` through a floor. See `_round_unsigned` for why that needs `abs`.
    size = (jnp.abs(x).astype(jnp.float32) * factor).astype(x.dtype)
    relative = jnp.where(x < 0, -size, size)
    codes, scales = encode(relative, step, signed=True, blocks=second.scales.shape)
    return Packed(codes, -scales)


@jax.jit
def decode(stored: Packed, second: Packed | None = None) -> jax.Array:
    """Returns the array that `stored` stands for. A first moment needs its `second`, if any."""

    def run(stored: Packed, second: Packed | None) -> jax.Array:
        code, scale = _unpack(stored)
        if stored.codes.dtype == jnp.uint8:
            fraction = jnp.where(code > 0, _power(-_depth(code, scale < 0)), 0)
        else:
            level = (code - 8).astype(jnp.float32)
            fraction = level * jnp.abs(level) * (1 / 49)
            if second is not None:
                fraction *= _power(jnp.where(scale < 0, -_half_depth(second), 0))
        return (fraction * jnp.abs(scale)).astype(stored.scales.dtype)

    return block.with_auto_axes(run, stored.codes)(stored, second)


def at_least(stored: Packed, floor: jax.Array) -> jax.Array:
    """Decodes a second moment, and raises it to `floor` everywhere, as all codes are coarse."""
    return jnp.maximum(decode(stored), floor.astype(stored.scales.dtype))


def _round_signed(x: jax.Array, step: jax.Array, blocks: Shape) -> tuple[jax.Array, jax.Array]:
    """Returns each element's code and each block's scale."""
    scales = block.largest(x, blocks)
    ratio = jnp.abs(x) * block.inverse(scales, x.shape)
    code = jnp.minimum(jnp.floor(jnp.sqrt(ratio) * 7), 6)
    up = ratio * 49 > code * code + block.dither(x.shape, step) * (2 * code + 1)
    code += up.astype(code.dtype)
    return (jnp.where(x < 0, -code, code) + 8).astype(jnp.int32), scales


def _round_unsigned(
    x: jax.Array, step: jax.Array, floor: jax.Array, blocks: Shape
) -> tuple[jax.Array, jax.Array]:
    """Returns each element's code and each block's scale, which is negative for a large range."""
    largest, smallest = block.positive_range(x, blocks)
    scales = jnp.where(smallest < largest * _FINE_RANGE, -largest, largest)
    is_coarse, inverse = block.per_element(scales, x.shape) < 0, block.inverse(largest, x.shape)
    least = floor * inverse
    # XLA stores `x` in full if one operation reads both it and a reduction of it, hence the `abs`.
    ratio = jnp.maximum(jnp.abs(x) * inverse, least)
    # The float's exponent gives the power of 2 below it. The next line inverts `_depth`.
    depth = _BIAS - (lax.bitcast_convert_type(ratio, jnp.int32) >> _MANTISSA)
    code = jnp.clip(15 - jnp.where(is_coarse, jnp.minimum(depth, (depth + 12) >> 2), depth), 1, 14)
    below, above = (_power(-_depth(c, is_coarse)) for c in (code, code + 1))
    # A slow average moves by a tiny part of the gap, so it needs finer thresholds than `dither`.
    bits = (block.dither_bits(x.shape, step) >> (32 - _MANTISSA)).astype(jnp.int32)
    threshold = (2**_MANTISSA - bits).astype(jnp.float32) * 2.0**-_MANTISSA
    up = (ratio - below >= threshold * (above - below)) | (below * 1.001 < least)
    return jnp.where(x > 0, code + up.astype(code.dtype), 0), scales


def _unpack(stored: Packed) -> tuple[jax.Array, jax.Array]:
    """Returns each element's code and its block's scale, in the shape of the array."""
    axis, _ = block.blocking(stored.codes.shape, stored.scales.shape)
    both = jnp.repeat(stored.codes, 2, axis).astype(jnp.int32)
    code = (both >> 4 * (lax.broadcasted_iota(jnp.int32, both.shape, axis) & 1)) & 15
    return code, block.per_element(stored.scales.astype(jnp.float32), code.shape)


def _depth(code: jax.Array, is_coarse: jax.Array) -> jax.Array:
    """Counts the factors of 2 between an unsigned code and its scale.

    A coarse block keeps the four largest fine codes, so that a dead unit's vanishing moment costs
    its largest neighbours no accuracy. The codes below those are a factor of 16 apart.
    """
    return jnp.where(is_coarse, jnp.maximum(15 - code, 51 - 4 * code), 15 - code)


def _half_depth(second: Packed) -> jax.Array:
    """Counts the factors of 2 between the square roots of each second moment and of its scale."""
    code, scale = _unpack(second)
    return jnp.where(code > 0, _depth(code, scale < 0) >> 1, 0)


def _power(exponent: jax.Array) -> jax.Array:
    """Raises 2 to a whole power, exactly."""
    return lax.bitcast_convert_type((exponent + _BIAS) << _MANTISSA, jnp.float32)
