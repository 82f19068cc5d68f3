"""Steps that Orbax itself wrote. They have no manifest, and are only ever read."""

import collections
import contextlib
import dataclasses
import json
import posixpath
from collections.abc import Iterator, Sequence
from typing import Any

import orbax.checkpoint as ocp
from etils import epath

from jaxckpt.errors import CheckpointError
from jaxckpt.storage.arrays import array_reader, orbax_io
from jaxckpt.storage.arrays.array_reader import Pieces, Request
from jaxckpt.storage.format import blocks, pytrees
from jaxckpt.storage.format.entries import Entry, Tree, TreePath
from jaxckpt.storage.format.names import INDEX, TREE_METADATA
from jaxckpt.storage.processes import Processes
from jaxckpt.storage.steps import folder
from jaxckpt.storage.stores.base import Store

_MAX_JSON_BYTES = 2**30


class ForeignStep:
    """One such step. A lone pytree item is the state; several become a dict, by their names."""

    gradients: Tree | None = None

    def __init__(self, root: Store, step: int, name: str) -> None:
        self.step, self._root = step, root
        self.label = f"Orbax's step {step} in {root}"
        self._sources: dict[TreePath, tuple[orbax_io.Arrays, str]] = {}
        items = folder.orbax_items(root, name)
        if not items:
            raise self._unreadable("it holds no pytree")
        entries = [Entry((), "dict")] if len(items) > 1 else []
        try:
            for item in items:
                arrays = _open_arrays(root, item)
                prefix = (posixpath.basename(item),) if len(items) > 1 else ()
                for entry, array_name in _describe(root, item):
                    entries.append(dataclasses.replace(entry, path=prefix + entry.path))
                    self._sources[prefix + entry.path] = arrays, array_name
            self.metrics = _read_json(root, f"{name}/metrics/metrics") or {}
            data = {x: _read_json(root, f"{name}/{x}/metadata") for x in root.children(name)}
            self.extra = {item: value for item, value in data.items() if value is not None} or None
        except Exception as error:  # Orbax raises many kinds.
            raise self._unreadable(error) from error
        self.state = Tree(tuple(entries))

    def check_all(self, processes: Processes) -> None:
        """Orbax keeps no checksums, so the most that can be known is that it reads."""
        mine = [entry for entry in self.state.entries if entry.has_bytes][
            processes.index :: processes.size
        ]
        requests = [Request(entry, [blocks.whole(entry.shape)]) for entry in mine]
        processes.each(lambda: collections.deque(self.read_state(requests), maxlen=0))

    def read_state(self, requests: Sequence[Request]) -> Iterator[Pieces]:
        sources = [self._sources[request.entry.path] for request in requests]
        try:
            yield from array_reader.read(sources, requests, self._root.read_window)
        except Exception as error:
            raise self._unreadable(error) from error

    def _unreadable(self, cause: object) -> CheckpointError:
        return CheckpointError(
            f"Cannot read {self.label}: {cause}. Try an earlier one, with restore(step=...)."
        )


def _open_arrays(root: Store, item: str) -> orbax_io.Arrays:
    options = _read_json(root, f"{item}/{TREE_METADATA}")
    return orbax_io.Arrays(
        root.full(item),
        ocdbt=root.exists(f"{item}/{INDEX}"),
        zarr3=bool(options.get("use_zarr3")),
        sparse=not options.get("store_array_data_equal_to_fill_value"),
    )


def _describe(root: Store, item: str) -> Iterator[tuple[Entry, str]]:
    """Yields each node of an item's tree, with Orbax's name for it if it is an array."""
    strings = _read_json(root, f"{item}/_strings.json") or {}
    listed = _read_json(root, f"{item}/array_metadatas/process_0") or {}
    key_impls = {
        array["param_name"]: (array.get("ext_metadata") or {}).get("random_key_impl")
        for array in (record["array_metadata"] for record in listed.get("array_metadatas", []))
    }
    with contextlib.closing(ocp.PyTreeCheckpointHandler()) as handler:
        tree = handler.metadata(epath.Path(root.full(item))).tree
    for path, kind, leaf in pytrees.walk(tree, with_optimizer=True):
        if kind != pytrees.LEAF:
            yield Entry(path, kind), ""
        elif isinstance(leaf, ocp.metadata.StringMetadata):
            yield Entry(path, "literal", value=strings[leaf.name]), ""
        else:
            impl = key_impls.get(leaf.name) or ""
            if isinstance(leaf, ocp.metadata.ScalarMetadata):
                kind = "python"
            else:
                kind = "key" if impl else "numpy" if leaf.sharding is None else "jax"
            yield Entry(path, kind, leaf.dtype.name, tuple(leaf.shape), impl=impl), leaf.name


def _read_json(root: Store, name: str) -> Any:
    try:
        return json.loads(root.read(name, _MAX_JSON_BYTES))
    except (FileNotFoundError, NotADirectoryError):
        return None
