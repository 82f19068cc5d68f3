"""Turning an array that was read into the value that the caller gets."""

from typing import Any

import jax
import numpy as np
from jax.extend.core.primitives import convert_element_type_p

from jaxckpt.errors import CheckpointError
from jaxckpt.storage import blocks
from jaxckpt.storage.array_reader import Pieces, Request
from jaxckpt.storage.entries import show
from jaxckpt.storage.targets import Slot, dtype_of


def request(slot: Slot) -> Request:
    """Returns what has to be read for `slot`."""
    return Request(slot.entry, [blocks.whole(slot.entry.shape)])


def place(slot: Slot, stored: Pieces | None, *, cast: bool) -> Any:
    """Returns the value for `slot`. `stored` is None for an entry that has no bytes."""
    entry = slot.entry
    if entry.kind == "literal":
        return entry.value
    dtype = dtype_of(entry)
    array = np.zeros(entry.shape, dtype) if stored is None else stored.popitem()[1].view(dtype)
    if slot.dtype is not None and slot.dtype != dtype:
        converted = array.astype(slot.dtype)
        # Unasked, only a Python number is converted, and no further than JAX itself would round it.
        as_jax_would = dtype.kind in "fc" and slot.dtype == jax.dtypes.canonicalize_dtype(dtype)
        if not cast and not as_jax_would and converted.astype(dtype) != array:
            raise CheckpointError(
                f"{show(entry.path)} was saved as {array}, which does not fit the target's "
                f"{slot.dtype}. Give the target a wider dtype, or pass cast=True."
            )
        array = converted

    if slot.kind == "python":
        return array.item()
    if slot.kind == "numpy_scalar":
        return array[()]
    if slot.kind == "numpy" or entry.dtype == "float0":
        return array
    if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        raise CheckpointError(
            f"{show(entry.path)} is {array.dtype}, which JAX would narrow. Turn on jax_enable_x64, "
            "or restore into a target of NumPy arrays, or into a narrower one with cast=True."
        )
    value: Any = array
    if slot.kind == "key":
        value = jax.random.wrap_key_data(jax.device_put(array), impl=entry.impl)
    elif entry.kind == "python" or (entry.weak and array.dtype == dtype):
        value = convert_element_type_p.bind(
            jax.device_put(array), new_dtype=array.dtype, weak_type=True, sharding=None
        )
    return jax.device_put(value, slot.sharding)
