"""Reads one pytree that Orbax or Flax saved, as entries and the source of each array."""

import contextlib
import dataclasses
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from jaxckpt.storage.arrays import orbax_io
from jaxckpt.storage.format import pytrees
from jaxckpt.storage.format.entries import Entry, TreePath, show
from jaxckpt.storage.format.names import AGGREGATE, ARRAY_METADATA, INDEX, STRINGS, TREE_METADATA
from jaxckpt.storage.steps import recognition
from jaxckpt.storage.stores.base import Store
from jaxckpt.types import PyTree

MAX_JSON_BYTES = 2**30
# What Flax leaves in a msgpack file for an array that it wrote beside it, from several hosts.
_SPREAD_ARRAY = "//GDAPlaceholder:"
# What Orbax's old msgpack file has in place of an array, before that array's name.
_PLACEHOLDERS = ("PLACEHOLDER://", "AGGREGATED://")


class Stored(NamedTuple):
    """An array that is still on disk, as the name under which `arrays` has it."""

    arrays: orbax_io.Arrays
    name: str


Source = Stored | np.ndarray | None


@dataclasses.dataclass(frozen=True)
class ForeignTree:
    """A tree's nodes, parents first, each with the place or the values of its array.

    Attributes:
        guessed: Whether only the arrays' names were left, in which Orbax joins keys with dots.
        custom: The user's own metadata.
    """

    nodes: list[tuple[Entry, Source]]
    guessed: bool = False
    custom: Any = None


def of_flax(root: Store, name: str) -> ForeignTree:
    """Reads the whole of Flax's msgpack file `name` into memory."""
    from flax import serialization

    return ForeignTree(_nodes(serialization.msgpack_restore(root.read(name, 2**63)), _in_memory))


def of_orbax(root: Store, name: str) -> ForeignTree:
    """Reads the structure of the pytree in Orbax's folder `name`.

    It is taken from the best source there is: the msgpack file of old releases, then the metadata,
    and last the arrays' names.
    """
    inside, location = root.children(name), root.full(name)
    options = read_json(root, f"{name}/{TREE_METADATA}") or {}
    strings = read_json(root, f"{name}/{STRINGS}") or {}
    impls = _key_impls(root, name)
    ocdbt = INDEX in inside
    listing = {} if options else orbax_io.Arrays(location, ocdbt=ocdbt).listing()
    arrays = orbax_io.Arrays(
        location,
        ocdbt=ocdbt,
        zarr3=bool(options.get("use_zarr3")) or any(listing.values()),
        sparse=bool(options) and not options.get("store_array_data_equal_to_fill_value"),
    )

    def stored(path: TreePath, array: str, kind: str, form: Any) -> tuple[Entry, Source]:
        impl = impls.get(array) or ""
        entry = Entry(path, "key" if impl else kind, form.dtype.name, tuple(form.shape), impl=impl)
        return entry, Stored(arrays, array)

    def by_name(path: TreePath, array: str) -> tuple[Entry, Source]:
        if array in strings:
            return Entry(path, "literal", value=strings[array]), None
        store = arrays.open(array).result()
        is_number = not store.shape and store.dtype.name in ("int64", "float64")
        return stored(path, array, "python" if is_number else "numpy", store)

    def by_metadata(path: TreePath, leaf: Any) -> tuple[Entry, Source]:
        if isinstance(leaf, ocp.metadata.StringMetadata):
            return by_name(path, leaf.name)
        if isinstance(leaf, ocp.metadata.ScalarMetadata):
            return stored(path, leaf.name, "python", leaf)
        return stored(path, leaf.name, "numpy" if leaf.sharding is None else "jax", leaf)

    def by_value(path: TreePath, leaf: Any) -> tuple[Entry, Source]:
        if _is_placeholder(leaf):
            return by_name(path, leaf.partition("://")[2])
        return _in_memory(path, leaf)

    custom = options.get("custom_metadata")
    if recognition.has_aggregate(root, name, inside):
        values = ocp.msgpack_utils.msgpack_restore(root.read(f"{name}/{AGGREGATE}", 2**63))
        if not options or not all(map(_is_placeholder, jax.tree.leaves(values))):
            return ForeignTree(_nodes(values, by_value), custom=custom)
    if options:
        with contextlib.closing(ocp.PyTreeCheckpointHandler()) as handler:
            tree = handler.metadata(epath.Path(location)).tree
        return ForeignTree(_nodes(tree, by_metadata), custom=custom)
    if not listing:
        raise ValueError(f"{name} has neither {TREE_METADATA} nor arrays that can be listed")
    return ForeignTree(_nodes(_nest([*listing, *strings]), by_name), guessed=True)


def read_json(root: Store, name: str) -> Any:
    """Returns the parsed contents of a JSON file, or None if there is no such file."""
    try:
        return json.loads(root.read(name, MAX_JSON_BYTES))
    except (FileNotFoundError, NotADirectoryError):
        return None


def _nodes(
    tree: PyTree, of_leaf: Callable[[TreePath, Any], tuple[Entry, Source]]
) -> list[tuple[Entry, Source]]:
    """Lists the nodes of `tree`, parents first, with `of_leaf` describing each leaf."""
    return [
        of_leaf(path, leaf) if kind == pytrees.LEAF else (Entry(path, kind), None)
        for path, kind, leaf in pytrees.walk(tree, with_optimizer=True)
    ]


def _is_placeholder(leaf: Any) -> bool:
    return isinstance(leaf, str) and leaf.startswith(_PLACEHOLDERS)


def _in_memory(path: TreePath, leaf: Any) -> tuple[Entry, Source]:
    """Describes a leaf whose value was read from a msgpack file."""
    if isinstance(leaf, str):
        if leaf.startswith(_SPREAD_ARRAY):
            raise ValueError(
                f"{show(path)} lies beside it, from several hosts. Load it with Flax's "
                "restore_checkpoint and a gda_manager, and save the state in a new folder"
            )
        return Entry(path, "literal", value=leaf), None
    kinds = {np.ndarray: "numpy", np.generic: "numpy_scalar", int | float | complex: "python"}
    kind = next((kind for sort, kind in kinds.items() if isinstance(leaf, sort)), None)
    if kind is None:
        raise ValueError(f"{show(path)} is a {type(leaf).__name__}, not an array, number or string")
    array = np.asarray(leaf)
    return Entry(path, kind, array.dtype.name, array.shape), array


def _key_impls(root: Store, name: str) -> dict[str, str | None]:
    """Returns, by array name, the generator of each random key, and None for other arrays."""
    listed = read_json(root, f"{name}/{ARRAY_METADATA}/process_0") or {}
    return {
        array["param_name"]: (array.get("ext_metadata") or {}).get("random_key_impl")
        for array in (record["array_metadata"] for record in listed.get(ARRAY_METADATA, []))
    }


def _nest(names: list[str]) -> dict[str, Any]:
    """Builds nested dicts by splitting `names` at dots. If "a" is an array, "a.b" stays one key."""
    tree: dict[str, Any] = {}
    for name in sorted(names):
        node, keys = tree, name.split(".")
        while len(keys) > 1 and isinstance(node.setdefault(keys[0], {}), dict):
            node = node[keys.pop(0)]
        node[".".join(keys)] = name
    return tree
