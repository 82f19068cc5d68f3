"""Copies a tree to host memory, which is the only part of a save that training waits for."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxckpt.errors import ConfigError
from jaxckpt.storage import threads
from jaxckpt.storage.bases import Base
from jaxckpt.storage.format import blocks, dtypes, pytrees
from jaxckpt.storage.format.blocks import Region, Shape
from jaxckpt.storage.format.entries import Entry, Name, TreePath, show
from jaxckpt.types import PyTree, Value

_WORTH_A_THREAD = 2**20  # Arrays of this many bytes or more are copied in parallel.


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A tree's entries, still without checksums, and this process's share of their values.

    Attributes:
        entries: The nodes of the tree, parents first.
        shards: The values that this process holds, by path and region.
        unshared: The arrays that do not reach into another process.
        ties: Pairs each further name of a shared variable or module with its stored name.
    """

    entries: list[Entry]
    shards: dict[TreePath, dict[Region, np.ndarray]]
    unshared: set[TreePath]
    ties: list[tuple[Name, Name]]


class _ArrayForm(NamedTuple):
    """The facts that all arrays of one shape, dtype and sharding have in common."""

    dtype: str | None  # None if a checkpoint cannot hold it.
    block: Shape
    whole: Region | None  # None if it is in several shards or processes.
    unshared: bool
    on_host: bool


def take(
    tree: PyTree, *, copy: bool, with_optimizer: bool = True, base: Base | None = None
) -> Snapshot:
    """Returns the values in `tree`. With `copy`, nothing done to it later can change them.

    Arrays that are as in `base` stay on their devices.
    """
    nodes = list(pytrees.walk(tree, with_optimizer=with_optimizer))
    unchanged = {} if base is None else base.unchanged({path: node for path, _, node in nodes})
    entries, sources, ties = [], [], []
    for path, kind, node in nodes:
        if kind == pytrees.TIE:
            ties.append((tuple(map(str, path)), tuple(map(str, node))))
        elif path in unchanged:
            entries.append(unchanged[path])
        elif kind != pytrees.LEAF:
            entries.append(Entry(path, kind))
        elif type(node) is str or (type(node) is int and not -(2**63) <= node < 2**63):
            entries.append(Entry(path, "literal", value=node))
        else:
            entry, array, form = _describe(path, node)
            entries.append(entry)
            if entry.has_bytes:
                sources.append((path, _start_transfer(array, form), form))
    shards: dict[TreePath, dict[Region, np.ndarray]] = {}
    large = []
    for path, held, form in sources:
        shards[path] = {}
        for region, shard in held.items():
            values = np.asarray(shard, order="C")
            # NumPy sees the very buffer of an array on the host. Any other has just been copied.
            if copy and form.on_host and values.nbytes < _WORTH_A_THREAD:
                values = values.copy()
            elif copy and form.on_host:
                large.append((shards[path], region))
            shards[path][region] = values
    copies = threads.map_all(np.copy, [held[region] for held, region in large])
    for (held, region), values in zip(large, copies, strict=True):
        held[region] = values
    return Snapshot(entries, shards, {path for path, _, form in sources if form.unshared}, ties)


def _describe(path: TreePath, leaf: Value) -> tuple[Entry, Any, _ArrayForm]:
    """Returns a leaf's entry, and the array that holds its data."""
    weak, impl, sharding = False, "", None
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
        sharding = leaf.sharding
    elif isinstance(leaf, np.generic):
        kind, leaf = "numpy_scalar", np.asarray(leaf)
    elif isinstance(leaf, bytes):
        kind, leaf = "bytes", np.frombuffer(leaf, np.uint8)
    elif isinstance(leaf, int | float | complex):
        kind, leaf = "python", np.asarray(leaf)
    elif isinstance(leaf, np.ndarray) and not isinstance(leaf, np.ma.MaskedArray):
        kind, leaf = (
            "numpy",
            leaf if leaf.dtype.isnative else leaf.astype(leaf.dtype.newbyteorder()),
        )
    else:
        raise ConfigError(
            f"Cannot save {show(path)}, a {type(leaf).__name__}. Leaves must be arrays, numbers, "
            "strings or bytes: convert it, or register its class as a pytree."
        )
    shape = leaf.shape
    form = _form(shape, leaf.dtype, sharding)
    if form.dtype is None:
        raise ConfigError(
            f"Cannot save {show(path)}, an array of {leaf.dtype}. Convert it to a numeric dtype."
        )
    return Entry(path, kind, form.dtype, shape, weak, impl, form.block), leaf, form


@functools.lru_cache(maxsize=1024)
def _form(shape: Shape, dtype: np.dtype, sharding: Any) -> _ArrayForm:
    name = dtypes.name_of(dtype)
    shard = shape if sharding is None else sharding.shard_shape(shape)
    block = blocks.choose(shape, shard, dtype.itemsize) if all(shape) and dtype.itemsize else shape
    unshared = sharding is None or sharding.is_fully_addressable
    return _ArrayForm(
        dtype=None if dtypes.from_name(name) is None else name,
        block=() if block == shape else block,
        whole=blocks.whole(shape) if shard == shape and unshared else None,
        unshared=unshared,
        on_host=sharding is None or next(iter(sharding.device_set)).platform == "cpu",
    )


@functools.cache
def _is_key(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def _key_impl(path: TreePath, key: jax.Array) -> str:
    """Returns the name of a key's generator, or raises if it has none to be saved under."""
    impl = jax.random.key_impl(key)
    if not isinstance(impl, str):
        raise ConfigError(
            f"Cannot save {show(path)}, a key of a custom generator. "
            "Save jax.random.key_data(key) in its place."
        )
    return impl


def _start_transfer(array: Any, form: _ArrayForm) -> dict[Region, Any]:
    """Returns the shards whose first copy is in this process, on their way to host memory."""
    if form.whole is not None:
        shards = {form.whole: array}
    else:
        first_copies = (shard for shard in array.addressable_shards if shard.replica_id == 0)
        shards = {blocks.from_index(shard.index, array.shape): shard.data for shard in first_copies}
    if not form.on_host:
        for shard in shards.values():
            shard.copy_to_host_async()
    return shards
