"""Turns what was read of an array into the value that the caller gets, on its devices."""

import warnings
from typing import Any

import jax
import numpy as np
from jax.extend.core.primitives import convert_element_type_p

from jaxckpt.errors import CheckpointError
from jaxckpt.storage.arrays.array_reader import Pieces
from jaxckpt.storage.format import blocks
from jaxckpt.storage.format.blocks import Region
from jaxckpt.storage.format.entries import show
from jaxckpt.storage.restore.targets import Slot, dtype_of


def regions(slot: Slot) -> list[Region]:
    """Returns the parts of the saved array that this process needs for `slot`."""
    shape = slot.entry.shape
    if not _spans_processes(slot):
        return [blocks.whole(shape)]
    indices = slot.sharding.addressable_devices_indices_map(shape).values()
    return sorted({blocks.from_index(index, shape) for index in indices})


def place(slot: Slot, stored: Pieces, *, cast: bool) -> Any:
    """Builds the value for `slot` from `stored`, which holds the parts that `regions` named.

    `stored` is empty for an entry without bytes. `cast` allows a conversion that rounds.
    """
    entry = slot.entry
    if entry.kind == "literal":
        return entry.value
    saved = dtype_of(entry)
    dtype = saved if slot.dtype is None else slot.dtype

    def piece(region: Region) -> np.ndarray:
        if not entry.has_bytes:
            return np.zeros(blocks.shape_of(region), dtype)
        array = stored[region].view(saved)
        return array if dtype == saved else _convert(slot, array, cast)

    whole = blocks.whole(entry.shape)
    if slot.kind == "python":
        return piece(whole).item()
    if slot.kind == "bytes":
        return piece(whole).tobytes()
    if slot.kind == "numpy_scalar":
        return piece(whole)[()]
    if slot.kind == "numpy" or entry.dtype == "float0":
        return piece(whole)
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise CheckpointError(
            f"{show(entry.path)} is {dtype}, which JAX would narrow. Turn on jax_enable_x64, "
            "or restore into a target of NumPy arrays, or into a narrower one with cast=True."
        )
    is_weak = entry.kind == "python" or (entry.weak and dtype == saved)
    value: Any
    if _spans_processes(slot):
        shape = entry.shape
        value = jax.make_array_from_callback(
            shape, slot.sharding, lambda index: piece(blocks.from_index(index or (), shape)), dtype
        )
    elif slot.kind == "key" or is_weak:
        value = jax.device_put(piece(whole))
    else:
        return jax.device_put(piece(whole), slot.sharding)
    if slot.kind == "key":
        value = jax.random.wrap_key_data(value, impl=entry.impl)
    elif is_weak:
        value = convert_element_type_p.bind(value, new_dtype=dtype, weak_type=True, sharding=None)
    return jax.device_put(value, slot.sharding)


def _spans_processes(slot: Slot) -> bool:
    return slot.sharding is not None and not slot.sharding.is_fully_addressable


def _convert(slot: Slot, array: np.ndarray, cast: bool) -> np.ndarray:
    """Converts `array` to the slot's dtype, or raises if that loses more than is allowed."""
    with warnings.catch_warnings(action="ignore"):  # What NumPy warns of is refused below.
        dtype, converted = array.dtype, array.astype(slot.dtype)
        lost = find_lost(array, converted)
    if lost.any():
        raise CheckpointError(
            f"{show(slot.entry.path)} was saved as {array[lost].flat[0]}, which does not fit the "
            f"target's {slot.dtype}. Give the target a wider dtype."
        )
    # Unasked, only a Python number is converted, and no further than JAX itself would round it.
    as_jax_would = dtype.kind in "fc" and slot.dtype == jax.dtypes.canonicalize_dtype(dtype)
    if not cast and not as_jax_would and converted.astype(dtype) != array:
        raise CheckpointError(
            f"{show(slot.entry.path)} was saved as {array}, which does not fit the target's "
            f"{slot.dtype}. Give the target a wider dtype, or pass cast=True."
        )
    return converted


def find_lost(array: np.ndarray, converted: np.ndarray) -> np.ndarray:
    """Marks where a conversion did more than round: it overflowed or lost an imaginary part."""
    lost = np.zeros(array.shape, bool)
    if np.iscomplexobj(array) and not np.iscomplexobj(converted):
        lost, array = array.imag != 0, array.real
    if converted.dtype == bool:
        return lost | (converted != array)
    if not jax.dtypes.issubdtype(converted.dtype, np.integer):
        kept = np.isfinite(array) == np.isfinite(converted)
        return lost | ~kept
    limits = jax.dtypes.iinfo(converted.dtype)
    if jax.dtypes.issubdtype(array.dtype, np.floating):
        array = np.trunc(array.astype(np.float64))
    elif array.dtype.kind not in "iu":  # Types narrower than a byte cannot hold the limits.
        array = array.astype(np.int16)
    return lost | ~((array >= int(limits.min)) & (array < int(limits.max) + 1))
