"""Rounds an optimizer's new moments so that the errors make no step much too long.

An optimizer divides by its second moment, and the smallest codes of a block are coarse. A second
moment that is rounded far down, or a first moment that is rounded far up, would throw its weight
many steps away. Each second moment therefore has a lower bound, its floor, which depends on how the
optimizer uses it.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxckpt.ir.primitives import Op
from jaxckpt.ir.versions import drops_barriers
from jaxckpt.numerics import packing, quantization
from jaxckpt.numerics.inplace import UpdatedLeaf
from jaxckpt.numerics.packing import Packed
from jaxckpt.numerics.quantization import Quantized
from jaxckpt.types import PyTree, Value

Stored = Quantized | Packed
# What is stored, and what the rest of the update reads in the moment's place.
Rounded = tuple[Stored, jax.Array]

# Where rounding is coarse, no step is longer than this many of Adam's on a steady gradient.
_LONGEST_STEP = 1.5
# Float32 Adam's step on a sudden gradient is twice that, so its second moment stays above this.
_STORED_PART_OF_FLOOR = 1 / 8
# The module for each stored form. Each has `encode`, `decode` and `at_least`.
_CODECS: dict[type, Any] = {Quantized: quantization, Packed: packing}


def is_stored(node: PyTree) -> bool:
    """Returns whether a node of a pytree is a moment in 8 or 4 bits."""
    return isinstance(node, Stored)


def decode(stored: Stored, second: Stored | None = None) -> jax.Array:
    """Returns the moment that `stored` stands for. A first moment needs its `second`, if any."""
    if isinstance(stored, Packed) and isinstance(second, Packed):
        return packing.decode(stored, second)
    return _CODECS[type(stored)].decode(stored)


def round_alone(new: UpdatedLeaf, old: Stored, step: jax.Array) -> Rounded:
    """Rounds a moment that is not one of a pair, such as momentum or RMSProp's mean square."""
    # A second moment loses no more than half, unless the squared gradient is smaller still.
    # Without that exception it could never fall from one coarse code to the next.
    value, before = (x.astype(jnp.float32) for x in (new.value, new.old))
    decay = _decay(new, 0.9)
    squared = (value - decay * before) * (1 / jnp.maximum(1 - decay, 1e-6))
    stored = _encode(new, old, step, jnp.minimum(value / 2, squared))
    return stored, decode(stored).astype(new.value.dtype)


def round_pair(
    new: list[UpdatedLeaf], old: tuple[Stored, Stored], step: jax.Array, count: jax.Array
) -> list[Rounded]:
    """Rounds a first moment and its second. `count` is the number of updates before this one."""
    (mu, nu), (old_mu, old_nu) = new, old
    if Op.ZERO_AT_ZERO in nu.readers:
        # ADOPT takes the root of the old second moment, and averages gradients divided by that.
        return [round_alone(mu, old_mu, step), round_alone(nu, old_nu, step)]

    def floor(first: jax.Array) -> jax.Array:
        """Returns the least second moment with which `first` makes no overlong step."""
        t = count.astype(jnp.float32) + 1
        size = jnp.abs(first.astype(jnp.float32))
        longest = _LONGEST_STEP * (1 - _decay(mu, 0.9) ** t)
        if Op.MAX in nu.readers:  # Adamax keeps a decaying maximum of the gradient's magnitude.
            return size * (1 / longest)
        return size**2 * ((1 - _decay(nu, 0.999) ** t) / longest**2)

    # Where the update reads the rounded moments it applies the floor itself, which leaves the
    # average unbiased. Inside a branch it cannot, so there the floor is stored.
    first: Stored
    if isinstance(old_mu, Packed) and isinstance(old_nu, Packed):
        # One second moment far below its floor would make an outlier of its relative first moment.
        part = _STORED_PART_OF_FLOOR if nu.is_read else 1
        second = _encode(nu, old_nu, step, floor(mu.value) * part)
        first = packing.encode_relative(mu.value.astype(old_mu.scales.dtype), step, second)
        first = _computed_once(first, step)
    else:
        first = _encode(mu, old_mu, step)
        second = _encode(nu, old_nu, step, 0.0 if nu.is_read else floor(decode(first)))
    seen = decode(first, second)
    raised = _CODECS[type(second)].at_least(second, floor(seen))
    return [(first, seen.astype(mu.value.dtype)), (second, raised.astype(nu.value.dtype))]


def _decay(moment: UpdatedLeaf, usual: float) -> jax.Array:
    return jnp.float32(usual if moment.decay is None else moment.decay)


def _encode(new: UpdatedLeaf, old: Stored, step: jax.Array, floor: Value = 0.0) -> Any:
    """Encodes a moment's new value in the form of its old one."""
    value, signed = new.value.astype(old.scales.dtype), old.codes.dtype == jnp.int8
    stored = _CODECS[type(old)].encode(value, step, floor, signed=signed, blocks=old.scales.shape)
    return _computed_once(stored, step)


def _computed_once(stored: Stored, step: jax.Array) -> Stored:
    """Stops XLA from encoding again for each reader, which would need a copy of the old codes."""
    if drops_barriers("cpu"):
        # These JAX versions drop barriers on a CPU, but never repeat a division. This one is by 1,
        # which only the code generator finds out.
        one = ((step | 1) & 1).astype(stored.codes.dtype)
        stored = stored._replace(codes=jax.lax.div(stored.codes, one))
    return jax.lax.optimization_barrier(stored)
