"""Writes one tree of a step: each process writes its own part, and the first joins them."""

import dataclasses
import posixpath
from collections.abc import Sequence
from typing import TypedDict

from jaxckpt.errors import CheckpointError
from jaxckpt.storage.arrays import array_reader, array_writer, orbax_io
from jaxckpt.storage.arrays.array_writer import Checksums
from jaxckpt.storage.format import blocks, checksums, layout
from jaxckpt.storage.format.entries import Tree, show
from jaxckpt.storage.format.manifest import FileRecord
from jaxckpt.storage.format.names import DATA, INDEX
from jaxckpt.storage.save.snapshot import Snapshot
from jaxckpt.storage.stores.base import Store

Files = dict[str, tuple[int, str]]  # The size and checksum of each.

_ONE_VALUE = (
    "A leaf must be equal on all processes, or one array across them, as from "
    "jax.make_array_from_process_local_data"
)


class WrittenPart(TypedDict):
    """The record of what one process wrote. Only this passes between processes, and no array data.

    Attributes:
        folder: Where it wrote, in the tree's folder.
        head: The head of its own index, in hexadecimal digits.
        outline: A checksum of the tree's description.
        written: The blocks that it wrote.
        compared: Its own copy of blocks that the first process writes.
        files: What it wrote and synced, by path in the tree's folder.
    """

    folder: str
    head: str
    outline: str
    written: Checksums
    compared: Checksums
    files: Files


def describe(snapshot: Snapshot) -> Tree:
    """Returns the tree that `snapshot` will be saved as, still without checksums."""
    entries = snapshot.entries
    return Tree(tuple(entries), layout.needs_escaping(entries), tuple(snapshot.ties))


def write(
    root: Store, place: str, snapshot: Snapshot, *, folder: str, is_first: bool, compress: bool
) -> WrittenPart:
    """Writes and syncs this process's shards of a tree, and returns the record of that.

    `place` is the tree's folder in `root`, and `folder` is this process's own folder in it.
    """
    tree = describe(snapshot)
    compared = [] if is_first else array_writer.checksum_unshared(tree, snapshot)
    own = f"{place}/{folder}"
    arrays = orbax_io.NewArrays(root.full(own), compress=compress, file_bytes=root.file_bytes)
    with root.following(f"{own}/{DATA}"):
        written = array_writer.write(
            arrays, tree, snapshot, compress=compress, window=root.write_window
        )
    names = [f"{folder}/{file}" for file in root.files(own)]
    return WrittenPart(
        folder=folder,
        head=arrays.head().hex(),
        outline=checksums.of_bytes(ascii(tree).encode()),
        written=written,
        compared=compared,
        files=_seal(root, place, names),
    )


def join(
    root: Store,
    place: str,
    snapshot: Snapshot,
    parts: Sequence[WrittenPart],
    *,
    items: Sequence[str],
) -> tuple[Tree, dict[str, FileRecord]]:
    """Makes `place` an Orbax checkpoint. Returns its tree, with checksums, and its files.

    If the parts lie in a folder in `place`, that becomes a checkpoint of the same data, which is
    where Orbax's `CheckpointManager` looks. `items` are all such folders of the step.
    """
    tree = _with_checksums(describe(snapshot), parts)
    if not any(entry.has_bytes for entry in tree.entries):
        return tree, {}
    heads = {part["folder"]: bytes.fromhex(part["head"]) for part in parts if part["written"]}
    item = posixpath.dirname(parts[0]["folder"])
    nodes = posixpath.join(item, DATA)
    of_tree = layout.description(tree)
    contents = {INDEX: orbax_io.merge(root.full(place), heads, nodes=nodes)}
    contents |= of_tree | layout.step_metadata(items)
    if item:
        heads = {posixpath.basename(folder): head for folder, head in heads.items()}
        of_item = {INDEX: orbax_io.merge(root.full(f"{place}/{item}"), heads)} | of_tree
        of_item |= layout.typed_keys(tree)
        contents |= {f"{item}/{name}": data for name, data in of_item.items()}
    for name, data in contents.items():
        root.write(f"{place}/{name}", data)
    _read_one_block(root, place, tree)
    index = [f"{nodes}/{file}" for file in root.files(f"{place}/{nodes}")]
    files = _seal(root, place, [*contents, *index])
    for part in parts:
        files |= part["files"]
    # TensorStore's other files have random names, which an index gives, so none can be mistaken.
    digests = {n: checksums.digest(contents[n]) for n in contents if posixpath.basename(n) == INDEX}
    return tree, {name: FileRecord(*files[name], digests.get(name, "")) for name in sorted(files)}


def _seal(root: Store, place: str, names: list[str]) -> Files:
    """Syncs the files `names` in `place`, and returns the size and checksum of each."""
    root.sync(place, names)
    sizes = [stat.size for stat in root.stat(place, names)]
    return dict(zip(names, zip(sizes, root.checksums(place, names), strict=True), strict=True))


def _with_checksums(tree: Tree, parts: Sequence[WrittenPart]) -> Tree:
    """Returns `tree` with the checksums that the processes report for its blocks.

    Raises if a block was not written, or if the processes differ in the tree or in a value.
    """
    found = {(at, number): crc for part in parts for at, number, crc in part["written"]}
    for process, part in enumerate(parts):
        if part["outline"] != parts[0]["outline"]:
            raise CheckpointError(
                f"processes 0 and {process} differ in the keys, shapes, dtypes, shardings or "
                f"strings of their trees. {_ONE_VALUE}"
            )
        for at, number, crc in part["compared"]:
            if found.get((at, number)) != crc:
                path = show(tree.entries[at].path)
                raise CheckpointError(f"processes 0 and {process} differ in {path}. {_ONE_VALUE}")
    entries = []
    for at, entry in enumerate(tree.entries):
        count = blocks.count(entry.shape, entry.block_shape) if entry.has_bytes else 0
        sums = "".join(found.get((at, number), "") for number in range(count))
        if len(sums) != 8 * count:
            raise CheckpointError(f"no process holds some of {show(entry.path)}. {_ONE_VALUE}")
        entries.append(dataclasses.replace(entry, crc32c=sums))
    return dataclasses.replace(tree, entries=tuple(entries))


def _read_one_block(root: Store, place: str, tree: Tree) -> None:
    """Reads one element back, since checksums would pass a checkpoint that lacks its index."""
    entry = next(entry for entry in reversed(tree.entries) if entry.has_bytes)
    source = orbax_io.Arrays(root.full(place)), layout.array_name(tree, entry)
    corner = blocks.whole((1,) * len(entry.shape))
    list(array_reader.read([source], [array_reader.ReadRequest(entry, [corner])], root.read_window))
