"""Lists the dtypes that a checkpoint can hold, and the form in which Orbax is given each."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt.storage.format import checksums

_AS_THEY_ARE = frozenset(
    [
        *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
        *("bfloat16", "float16", "float32", "float64", "complex64", "complex128"),
        *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e4m3b11fnuz"),
        *("float8_e5m2", "float8_e5m2fnuz"),
    ]
)


@functools.cache
def name_of(dtype: np.dtype) -> str:
    """Returns the name under which a manifest records `dtype`."""
    return "float0" if dtype == jax.dtypes.float0 else dtype.name


@functools.cache
def from_name(name: str) -> np.dtype | None:
    """Returns the dtype of that name, or None if a checkpoint cannot hold it."""
    if name == "float0":
        return jax.dtypes.float0
    if name in _AS_THEY_ARE:
        return np.dtype(name)
    scalar_type = getattr(jnp, name, None) if name.startswith(("float", "int", "uint")) else None
    if isinstance(scalar_type, type(jnp.float32)) and np.dtype(scalar_type).itemsize == 1:
        return np.dtype(scalar_type)
    return None


def for_orbax(name: str) -> np.dtype:
    """Returns the dtype in which Orbax stores `name`: uint8 for narrow types that it lacks."""
    return np.dtype(name if name in _AS_THEY_ARE else np.uint8)


def may_hold(stored: np.dtype, name: str) -> bool:
    """Returns whether an array of the dtype `name` can have been stored as `stored`."""
    return name_of(stored) == name or stored == for_orbax(name)


def checksum(array: np.ndarray) -> str:
    """Returns the checksum of an array's bytes, in row-major order."""
    return checksums.of_bytes(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
