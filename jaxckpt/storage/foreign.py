"""Steps that Orbax itself wrote. They have no manifest, and are only ever read."""

import dataclasses
import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import orbax.checkpoint as ocp

from jaxckpt.errors import CheckpointError
from jaxckpt.storage import folder, manifest, orbax_io, pytrees
from jaxckpt.storage.entries import Entry, Tree, TreePath

_STEP = re.compile(r"(?:.*_)?([0-9]+)")


def find_steps(root: Path) -> dict[int, Path]:
    """Returns the folders in `root` that are named and laid out like Orbax's steps."""
    own = {folder.step_path(root, step) for step in folder.own_steps(root)}
    steps = {}
    for path in folder.children(root):
        match = _STEP.fullmatch(path.name)
        if not match or path in own or not path.is_dir():
            continue
        is_orbax = any(path.glob("_CHECKPOINT_METADATA")) or _tree_folders(path)
        if is_orbax and not (path / manifest.FILE_NAME).exists():
            steps[int(match[1])] = path
    return steps


class ForeignStep:
    """One such step. A lone pytree item is the state; several become a dict, by their names."""

    gradients: Tree | None = None

    def __init__(self, step: int, path: Path) -> None:
        self.step = step
        self.label = f"Orbax's step {step} in {path.parent}"
        try:
            self._items = {item: _describe(item) for item in _tree_folders(path)}
            self.metrics = _read_json(path / "metrics" / "metrics") or {}
            self.extra = {f.parent.name: _read_json(f) for f in path.glob("*/metadata")} or None
        except Exception as error:  # Orbax raises many kinds.
            raise self._unreadable(error) from error
        if not self._items:
            raise self._unreadable("it holds no pytree")
        entries = [Entry((), "dict")] if len(self._items) > 1 else []
        for item, tree in self._items.items():
            prefix = self._prefix(item)
            entries += [dataclasses.replace(e, path=prefix + e.path) for e in tree.entries]
        self.state = Tree(tuple(entries))

    def check_all(self) -> None:
        """Orbax keeps no checksums, so the most that can be known is that it reads."""
        for item, tree in self._items.items():
            self.read_state({self._prefix(item) + entry.path for entry in tree.entries})

    def read_state(self, wanted: Collection[TreePath]) -> dict[TreePath, np.ndarray]:
        arrays: dict[TreePath, np.ndarray] = {}
        for item, tree in self._items.items():
            prefix = self._prefix(item)
            inside = {entry.path for entry in tree.entries if prefix + entry.path in wanted}
            try:
                found = orbax_io.read(item, tree, inside, holds_strings=True)
            except Exception as error:
                raise self._unreadable(error) from error
            arrays |= {prefix + path: array for path, array in found.items()}
        return arrays

    def _prefix(self, item: Path) -> TreePath:
        return (item.name,) if len(self._items) > 1 else ()

    def _unreadable(self, cause: object) -> CheckpointError:
        return CheckpointError(
            f"Cannot read {self.label}: {cause}. Try an earlier one, with restore(step=...)."
        )


def _tree_folders(path: Path) -> list[Path]:
    found = list(path.glob("_METADATA")) or sorted(path.glob("*/_METADATA"))
    return [file.parent for file in found]


def _describe(item: Path) -> Tree:
    strings = _read_json(item / "_strings.json") or {}
    listed = (_read_json(item / "array_metadatas" / "process_0") or {}).get("array_metadatas", [])
    key_impls = {
        array["param_name"]: (array.get("ext_metadata") or {}).get("random_key_impl")
        for array in (record["array_metadata"] for record in listed)
    }
    entries = []
    for path, kind, leaf in pytrees.walk(orbax_io.describe(item), with_optimizer=True):
        if kind != pytrees.LEAF:
            entries.append(Entry(path, kind))
        elif isinstance(leaf, ocp.metadata.StringMetadata):
            entries.append(Entry(path, "literal", value=strings[leaf.name]))
        else:
            impl = key_impls.get(leaf.name) or ""
            if isinstance(leaf, ocp.metadata.ScalarMetadata):
                kind = "python"
            else:
                kind = "key" if impl else "numpy" if leaf.sharding is None else "jax"
            entries.append(Entry(path, kind, leaf.dtype.name, tuple(leaf.shape), impl=impl))
    return Tree(tuple(entries))


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.is_file() else None
