"""Copying a tree to host memory: the only part of a save that the training loop waits for."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from jaxckpt.errors import ConfigError
from jaxckpt.storage import blocks, dtypes, pytrees
from jaxckpt.storage.blocks import Region
from jaxckpt.storage.entries import Entry, TreePath, show


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A tree's entries, still without checksums, and the values of those that have bytes."""

    entries: list[Entry]
    shards: dict[TreePath, dict[Region, np.ndarray]]


def take(tree: Any, *, copy: bool, with_optimizer: bool = True) -> Snapshot:
    """Returns the values in `tree`. With `copy`, nothing done to it later can change them."""
    entries, sources = [], {}
    for path, kind, node in pytrees.walk(tree, with_optimizer=with_optimizer):
        entry, array = _describe(path, node) if kind == pytrees.LEAF else (Entry(path, kind), None)
        entries.append(entry)
        if entry.has_bytes:
            sources[path] = _start_transfer(array)
    shards = {
        path: {region: _to_host(shard, copy) for region, shard in held.items()}
        for path, held in sources.items()
    }
    return Snapshot(entries, shards)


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
        if _is_key(leaf.dtype):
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
    return Entry(path, kind, dtype, leaf.shape, weak, impl, _block(leaf)), leaf


@functools.cache
def _is_key(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def _block(array: Any) -> blocks.Shape:
    """Returns the shape of the array's blocks, or () if it is only one."""
    shape = array.shape
    in_shards = isinstance(array, jax.Array) and not array.is_fully_replicated
    if not array.size or (not in_shards and array.nbytes <= blocks.BLOCK_BYTES):
        return ()
    shard = array.sharding.shard_shape(shape) if in_shards else shape
    return blocks.choose(shape, shard, array.dtype.itemsize)


def _key_impl(path: TreePath, key: jax.Array) -> str:
    impl = jax.random.key_impl(key)
    if not isinstance(impl, str):
        raise ConfigError(
            f"Cannot save {show(path)}, a key of a custom generator. "
            "Save jax.random.key_data(key) in its place."
        )
    return impl


def _start_transfer(array: Any) -> dict[Region, Any]:
    """Returns one copy of each shard, all of them on their way to host memory."""
    shards = {blocks.whole(array.shape): array}
    if not isinstance(array, jax.Array):
        return shards
    if not array.is_fully_replicated:
        first_copies = (shard for shard in array.addressable_shards if shard.replica_id == 0)
        shards = {blocks.from_index(shard.index, array.shape): shard.data for shard in first_copies}
    if not _on_cpu(array.sharding):
        for shard in shards.values():
            shard.copy_to_host_async()
    return shards


@functools.lru_cache(maxsize=256)
def _on_cpu(sharding: Any) -> bool:
    return next(iter(sharding.device_set)).platform == "cpu"


def _to_host(shard: Any, copy: bool) -> np.ndarray:
    if not isinstance(shard, jax.Array):
        native = shard.dtype if shard.dtype.isnative else shard.dtype.newbyteorder("=")
        return np.array(shard, native, order="C", copy=copy or None)
    # NumPy sees a CPU array's own buffer. Any other has just been copied, to get it here.
    return np.array(shard, order="C", copy=(copy and _on_cpu(shard.sharding)) or None)
