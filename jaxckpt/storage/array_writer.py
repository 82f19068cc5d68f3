"""Writing the arrays of a snapshot a block at a time, and checksumming each block."""

from collections.abc import Iterator
from typing import Any

from jaxckpt.storage import blocks, dtypes, layout, orbax_io
from jaxckpt.storage.entries import Tree, TreePath
from jaxckpt.storage.snapshot import Snapshot

Checksums = dict[TreePath, dict[int, str]]  # By array, and by the number of the block.


def write(
    arrays: orbax_io.Arrays,
    tree: Tree,
    snapshot: Snapshot,
    *,
    part: str,
    compress: bool,
    window: int,
) -> Checksums:
    """Writes the shards of `snapshot`, and takes each out of it, so that its memory is freed."""
    entries = [entry for entry in tree.entries if snapshot.shards.get(entry.path)]
    creations = [
        arrays.create(
            layout.array_name(tree, entry),
            entry.shape,
            entry.block_shape,
            dtypes.for_orbax(entry.dtype),
            part=part,
            compress=compress,
        )
        for entry in entries
    ]
    stores = list(orbax_io.finish(((future, 0, future) for future in creations), window))
    checksums: Checksums = {entry.path: {} for entry in entries}

    def transfers() -> Iterator[tuple[Any, int, None]]:
        for entry, opened in zip(entries, stores, strict=True):
            store = opened.result()
            for region, shard in snapshot.shards.pop(entry.path).items():
                shard = shard.view(dtypes.for_orbax(entry.dtype))
                for number, block in blocks.covering(region, entry.shape, entry.block_shape):
                    values = shard[blocks.index(block, region)]
                    place = store[blocks.index(block)]
                    written = place.write(values, can_reference_source_data_indefinitely=True)
                    checksums[entry.path][number] = dtypes.checksum(values)
                    # TensorStore has its own copy only of what it compresses or pads.
                    copied = compress or values.shape != entry.block_shape
                    yield written.commit, values.nbytes if copied else 0, None

    for _ in orbax_io.finish(transfers(), window):
        pass
    return checksums
