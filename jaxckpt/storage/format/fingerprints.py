"""Checksums arrays on the devices where they lie, with the same result in any sharding.

A CRC would need every byte on the host, in order. These are sums, so the devices add up their own
shards, and eight bytes come back. docs/reference/checkpoint-format.md has the formula.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

DIGITS = 16

_WORDS_AT_ONCE = 2**18
_STRIDE = np.uint32(0x9E3779B9)
# The finalizer of MurmurHash3: a shift and a factor for each round. It loses no information.
_ROUNDS = ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1))


def of_arrays(arrays: Sequence[jax.Array | np.ndarray]) -> list[str]:
    """Returns each array's fingerprint, as 16 hexadecimal digits.

    Under `jax.distributed`, every process must pass the same arrays in the same order.
    """
    started = [_on_devices(x) if isinstance(x, jax.Array) else _on_host(x) for x in arrays]
    return ["".join(f"{int(np.asarray(total)):08x}" for total in sums) for sums in started]


@jax.jit
def _on_devices(array: jax.Array) -> tuple[jax.Array, jax.Array]:
    array = jax.device_put(array, jax.memory.Space.Device)
    if jnp.iscomplexobj(array):
        array = jnp.stack([array.real, array.imag], axis=-1)
    if array.dtype != bool:
        bits = min(jax.dtypes.itemsize_bits(array.dtype), 32)
        array = jax.lax.bitcast_convert_type(array, getattr(jnp, f"uint{bits}"))
    # Flattening would gather a sharded array, so the positions are built axis by axis.
    positions = jnp.zeros((1,) * array.ndim, np.uint32)
    for axis, length in enumerate(array.shape):
        shape = [length if other == axis else 1 for other in range(array.ndim)]
        stride = np.uint32(math.prod(array.shape[axis + 1 :]) % 2**32)
        positions += jax.lax.broadcasted_iota(np.uint32, shape, axis) * stride
    return _sums(array.astype(np.uint32), positions)


def _on_host(array: np.ndarray) -> np.ndarray:
    """Computes the same sums as `_on_devices` with NumPy, a slice at a time."""
    array = np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1)
    words = array.view(f"<u{min(array.dtype.itemsize, 4)}")
    mask = np.uint32(2 ** min(jax.dtypes.itemsize_bits(array.dtype), 32) - 1)
    totals = np.zeros(2, np.uint32)
    for start in range(0, words.size, _WORDS_AT_ONCE):
        some = words[start : start + _WORDS_AT_ONCE].astype(np.uint32) & mask
        totals += _sums(some, np.arange(some.size, dtype=np.uint32) + np.uint32(start % 2**32))
    return totals


def _sums(words: Any, positions: Any) -> tuple[Any, Any]:
    """Returns the fingerprint's two sums over uint32 `words`, at these row-major `positions`."""
    odd = positions * np.uint32(2) + np.uint32(1)
    mixed = words + odd * _STRIDE
    for shift, factor in _ROUNDS:
        mixed = (mixed ^ (mixed >> np.uint32(shift))) * np.uint32(factor)
    return mixed.sum(dtype=np.uint32), (mixed * (words * np.uint32(2) + odd)).sum(dtype=np.uint32)
