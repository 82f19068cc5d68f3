"""Steps that Orbax itself wrote. They have no manifest, and are only ever read."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import orbax.checkpoint as ocp

from jaxckpt.errors import CheckpointError
from jaxckpt.storage import array_reader, blocks, folder, orbax_io, pytrees
from jaxckpt.storage.array_reader import Pieces, Request
from jaxckpt.storage.entries import Entry, Tree, TreePath


class ForeignStep:
    """One such step. A lone pytree item is the state; several become a dict, by their names."""

    gradients: Tree | None = None

    def __init__(self, step: int, path: Path) -> None:
        self.step = step
        self.label = f"Orbax's step {step} in {path.parent}"
        self._sources: dict[TreePath, tuple[orbax_io.Arrays, str]] = {}
        items = folder.orbax_items(path)
        if not items:
            raise self._unreadable("it holds no pytree")
        entries = [Entry((), "dict")] if len(items) > 1 else []
        try:
            for item in items:
                arrays = _open_arrays(item)
                for entry, name in _describe(item):
                    place = (item.name, *entry.path) if len(items) > 1 else entry.path
                    entries.append(dataclasses.replace(entry, path=place))
                    self._sources[place] = arrays, name
            self.metrics = _read_json(path / "metrics" / "metrics") or {}
            self.extra = {f.parent.name: _read_json(f) for f in path.glob("*/metadata")} or None
        except Exception as error:  # Orbax raises many kinds.
            raise self._unreadable(error) from error
        self.state = Tree(tuple(entries))

    def check_all(self) -> None:
        """Orbax keeps no checksums, so the most that can be known is that it reads."""
        arrays = [entry for entry in self.state.entries if entry.has_bytes]
        for _ in self.read_state([Request(entry, [blocks.whole(entry.shape)]) for entry in arrays]):
            pass

    def read_state(self, requests: Sequence[Request]) -> Iterator[Pieces]:
        sources = [self._sources[request.entry.path] for request in requests]
        try:
            yield from array_reader.read(sources, requests, orbax_io.READ_WINDOW)
        except Exception as error:
            raise self._unreadable(error) from error

    def _unreadable(self, cause: object) -> CheckpointError:
        return CheckpointError(
            f"Cannot read {self.label}: {cause}. Try an earlier one, with restore(step=...)."
        )


def _open_arrays(item: Path) -> orbax_io.Arrays:
    options = _read_json(item / "_METADATA")
    return orbax_io.Arrays(
        str(item),
        ocdbt=(item / "manifest.ocdbt").exists(),
        zarr3=bool(options.get("use_zarr3")),
        sparse=not options.get("store_array_data_equal_to_fill_value"),
    )


def _describe(item: Path) -> Iterator[tuple[Entry, str]]:
    """Yields each node of an item's tree, with Orbax's name for it if it is an array."""
    strings = _read_json(item / "_strings.json") or {}
    listed = (_read_json(item / "array_metadatas" / "process_0") or {}).get("array_metadatas", [])
    key_impls = {
        array["param_name"]: (array.get("ext_metadata") or {}).get("random_key_impl")
        for array in (record["array_metadata"] for record in listed)
    }
    with contextlib.closing(ocp.PyTreeCheckpointHandler()) as handler:
        tree = handler.metadata(item).tree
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


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.is_file() else None
