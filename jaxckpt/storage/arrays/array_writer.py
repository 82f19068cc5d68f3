"""Writes the arrays of a snapshot a block at a time, and checksums each block."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxckpt.storage.arrays import orbax_io
from jaxckpt.storage.format import blocks, dtypes, layout
from jaxckpt.storage.format.blocks import Region
from jaxckpt.storage.format.entries import Entry, Tree
from jaxckpt.storage.save.snapshot import Snapshot

# The position of an entry in its tree, the number of one of its blocks, and that block's checksum.
Checksums = list[tuple[int, int, str]]


def write(
    arrays: orbax_io.NewArrays, tree: Tree, snapshot: Snapshot, *, compress: bool, window: int
) -> Checksums:
    """Writes the shards of `snapshot`, and returns the checksums of their blocks.

    Each shard is taken out of `snapshot`, so that its memory is freed once it is written. About
    `window` bytes wait to be written at a time.
    """

    def transfers() -> Iterator[tuple[Any, int, tuple[int, int, str] | None]]:
        for at, entry in enumerate(tree.entries):
            if not snapshot.shards.get(entry.path):
                continue
            name, dtype = layout.array_name(tree, entry), dtypes.for_orbax(entry.dtype)
            store, described = arrays.create(name, entry.shape, entry.block_shape, dtype)
            yield described, 0, None
            for number, block, values in _take_blocks(snapshot, entry):
                place = store[blocks.index(block)] if entry.block else store
                written = place.write(values, can_reference_source_data_indefinitely=True)
                # TensorStore has its own copy only of what it compresses or pads.
                size = values.nbytes if compress or values.shape != entry.block_shape else 0
                yield written.commit, size, (at, number, dtypes.checksum(values))

    return [found for found in orbax_io.finish(transfers(), window) if found]


def checksum_unshared(tree: Tree, snapshot: Snapshot) -> Checksums:
    """Checksums, without writing them, the arrays of which each process has its own copy.

    They are taken out of `snapshot`. The first process writes its copy, and compares these
    checksums.
    """
    return [
        (at, number, dtypes.checksum(values))
        for at, entry in enumerate(tree.entries)
        if entry.path in snapshot.unshared
        for number, _, values in _take_blocks(snapshot, entry)
    ]


def _take_blocks(snapshot: Snapshot, entry: Entry) -> Iterator[tuple[int, Region, np.ndarray]]:
    """Takes an array out of `snapshot`, and yields each block's number, region and values."""
    for region, shard in snapshot.shards.pop(entry.path).items():
        stored = shard.view(dtypes.for_orbax(entry.dtype))
        for number, block in blocks.covering(region, entry.shape, entry.block_shape):
            yield number, block, stored[blocks.index(block, region)]
