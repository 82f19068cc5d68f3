"""Having Orbax write and read the arrays of one tree."""

import contextlib
import dataclasses
import glob
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jax
import numpy as np
import orbax.checkpoint as ocp

from jaxckpt.storage import dtypes, folder
from jaxckpt.storage.entries import Entry, Key, Tree, TreePath, assemble
from jaxckpt.storage.snapshot import Snapshot


class TreeWriter(ocp.Checkpointer):
    """Writes the trees of one save. Make it on the caller's thread, and use it on any."""

    def __init__(self, *, compress: bool) -> None:
        registry = ocp.type_handlers.create_type_handler_registry(
            (np.ndarray, ocp.type_handlers.NumpyHandler(deepcopy_host_arrays=False)),
            (jax.Array, ocp.type_handlers.ArrayHandler()),  # Orbax warns if there is none.
        )
        super().__init__(
            ocp.PyTreeCheckpointHandler(
                use_ocdbt=True, use_compression=compress, type_handler_registry=registry
            )
        )
        super().synchronize_next_awaitable_signal_operation_id()

    def synchronize_next_awaitable_signal_operation_id(self) -> None:
        """Done at construction instead.

        Orbax numbers its saves with one counter for the whole process. Advancing it from the
        background would hang a plain Orbax save that the caller is starting at that moment.
        """

    def write(self, path: Path, snapshot: Snapshot) -> Tree:
        """Creates the Orbax checkpoint `path`, and returns the tree's description."""
        arrays = snapshot.arrays
        entries = tuple(
            dataclasses.replace(entry, crc32c=dtypes.checksum(arrays[entry.path]))
            if entry.has_bytes
            else entry
            for entry in snapshot.entries
        )
        tree = Tree(entries, escaped=_needs_escaping(entries))
        if not arrays:
            path.mkdir()
            return tree
        item = _orbax_tree(tree, lambda entry: dtypes.for_orbax(arrays[entry.path]))
        with _without_wildcards(path.parent) as parent:
            mark = {folder.MARK: True}
            self.save(parent / path.name, args=ocp.args.PyTreeSave(item), custom_metadata=mark)
        # Checksums would pass a checkpoint that Orbax left without its index, so try it.
        read(path, tree, {min(arrays, key=lambda place: arrays[place].nbytes)})
        return tree


@contextlib.contextmanager
def _without_wildcards(path: Path) -> Iterator[Path]:
    """Orbax finds its own files by globbing, and silently misses them in `runs/sizes=[1,2]`."""
    if glob.escape(str(path)) == str(path):
        yield path
        return
    with tempfile.TemporaryDirectory() as scratch:
        link = Path(scratch, "link")
        link.symlink_to(path)
        yield link


def read(
    path: Path, tree: Tree, wanted: Collection[TreePath], *, holds_strings: bool = False
) -> dict[TreePath, np.ndarray]:
    """Reads the `wanted` arrays, and no others, into host memory, in the form Orbax holds them.

    `holds_strings` is for Orbax's own checkpoints: ours keep their strings in the manifest.
    """
    chosen = {entry.path for entry in tree.entries if entry.has_bytes and entry.path in wanted}
    if not chosen:
        return {}
    places = _orbax_tree(tree, lambda entry: entry, with_literals=holds_strings)
    item = jax.tree.map(lambda entry: 0 if entry.path in chosen else ocp.PLACEHOLDER, places)
    options = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), places)
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer:
        values = checkpointer.restore(path, args=ocp.args.PyTreeRestore(item, restore_args=options))
    pairs = zip(jax.tree.leaves(places), jax.tree.leaves(values), strict=True)
    return {entry.path: value for entry, value in pairs if entry.path in chosen}


def describe(path: Path) -> Any:
    """Returns Orbax's own account of a checkpoint: its tree, with metadata for leaves."""
    with contextlib.closing(ocp.PyTreeCheckpointHandler()) as handler:
        return handler.metadata(path).tree


def _orbax_tree(tree: Tree, array: Callable[[Entry], Any], *, with_literals: bool = False) -> Any:
    def leaf(entry: Entry) -> Any:
        held = entry.has_bytes or (with_literals and entry.kind == "literal")
        return array(entry) if held else None

    built = assemble(tree.entries, leaf, key=_escape if tree.escaped else str)
    return {"value": built} if tree.entries[0].is_leaf else built


def _needs_escaping(entries: Sequence[Entry]) -> bool:
    """Orbax joins a path with dots and uses it as a file name, so not every tree is safe as is."""
    names = [".".join(entry.name) for entry in entries if entry.has_bytes and entry.path]
    parts = {part for name in names for part in name.split("/")}
    odd = any(not part or part[0] == "." or not part.isprintable() for part in parts)
    unique = set(names)
    nested = any(name[:at] in unique for name in names for at, c in enumerate(name) if c == "/")
    return odd or nested or len(unique) < len(names)


def _escape(key: Key) -> str:
    return quote(str(key), safe="", errors="surrogatepass").replace(".", "%2E") or "%"
