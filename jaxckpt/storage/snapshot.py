"""Copying a tree to host memory: the only part of a save that the training loop waits for."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxckpt.errors import ConfigError
from jaxckpt.storage import dtypes, pytrees
from jaxckpt.storage.entries import Entry, TreePath, show


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A tree's entries, still without checksums, and the values of those that have bytes."""

    entries: list[Entry]
    arrays: dict[TreePath, np.ndarray]


def take(tree: Any, *, copy: bool, with_optimizer: bool = True) -> Snapshot:
    """Returns the values in `tree`. With `copy`, nothing done to it later can change them."""
    entries, sources = [], {}
    for path, kind, node in pytrees.walk(tree, with_optimizer=with_optimizer):
        entry, source = _describe(path, node) if kind == pytrees.LEAF else (Entry(path, kind), None)
        entries.append(entry)
        if entry.has_bytes:
            sources[path] = source
            if isinstance(source, jax.Array) and not _on_cpu(source):
                source.copy_to_host_async()
    return Snapshot(entries, {path: _to_host(source, copy) for path, source in sources.items()})


def _describe(path: TreePath, leaf: Any) -> tuple[Entry, Any]:
    """Returns a leaf's entry, and the array that holds its data."""
    kind, weak, impl = "numpy", False, ""
    if isinstance(leaf, jax.core.Tracer):
        raise ConfigError(f"Cannot save {show(path)}, a traced value. Save outside of jax.jit.")
    if isinstance(leaf, jax.Array):
        if leaf.is_deleted():
            raise ConfigError(
                f"Cannot save {show(path)}: its buffer was donated or deleted. "
                "Save the state that the training step returned, not the one it was given."
            )
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            kind, impl, leaf = "key", _key_impl(path, leaf), jax.random.key_data(leaf)
        else:
            kind, weak = "jax", jax.typeof(leaf).weak_type
    elif type(leaf) is str or (type(leaf) is int and not -(2**63) <= leaf < 2**63):
        return Entry(path, "literal", value=leaf), None
    elif isinstance(leaf, np.generic):
        kind, leaf = "numpy_scalar", np.asarray(leaf)
    elif isinstance(leaf, int | float | complex):
        kind, leaf = "python", np.asarray(leaf)
    elif not isinstance(leaf, np.ndarray) or isinstance(leaf, np.ma.MaskedArray):
        raise ConfigError(
            f"Cannot save {show(path)}, a {type(leaf).__name__}. Leaves must be arrays, numbers "
            "or strings: convert it, or register its class as a pytree."
        )
    dtype = dtypes.name_of(leaf.dtype)
    if dtypes.from_name(dtype) is None:
        raise ConfigError(
            f"Cannot save {show(path)}, an array of {leaf.dtype}. Convert it to a numeric dtype."
        )
    return Entry(path, kind, dtype, leaf.shape, weak, impl), leaf


def _key_impl(path: TreePath, key: jax.Array) -> str:
    impl = jax.random.key_impl(key)
    if not isinstance(impl, str):
        raise ConfigError(
            f"Cannot save {show(path)}, a key of a custom generator. "
            "Save jax.random.key_data(key) in its place."
        )
    return impl


def _on_cpu(array: jax.Array) -> bool:
    device: Any = next(iter(array.sharding.device_set))
    return device.platform == "cpu"


def _to_host(source: Any, copy: bool) -> np.ndarray:
    if not isinstance(source, jax.Array):
        native = source.dtype if source.dtype.isnative else source.dtype.newbyteorder("=")
        return np.array(source, native, order="C", copy=copy or None)
    # NumPy sees a CPU array's own buffer. Any other has just been copied, to get it here.
    shares_buffer = _on_cpu(source) and source.is_fully_replicated
    return np.array(source, order="C", copy=(copy and shares_buffer) or None)
