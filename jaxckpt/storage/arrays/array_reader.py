"""Reads parts of arrays a block at a time, and compares each block with its checksum."""

import dataclasses
import math
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy as np
import tensorstore as ts

from jaxckpt.storage.arrays import orbax_io
from jaxckpt.storage.format import blocks, dtypes
from jaxckpt.storage.format.blocks import Region
from jaxckpt.storage.format.entries import Entry, show
from jaxckpt.storage.format.manifest import Damage

Pieces = dict[Region, np.ndarray]


@dataclasses.dataclass(frozen=True)
class ReadRequest:
    """The regions of one saved array that a caller wants to read."""

    entry: Entry
    regions: Sequence[Region]


@dataclasses.dataclass(frozen=True)
class _Block:
    """One block that is being read.

    Attributes:
        entry: The array that it belongs to.
        checksum: What its bytes must sum to, or "" if the array has no checksums.
        region: Where it lies in the array.
        values: The memory that it is read into, which is part of a piece if one holds all of it.
        copy_to: The other requested regions that overlap it.
        pieces: The answer to the request, by region.
        is_last: Whether that answer is complete once this block has arrived.
    """

    entry: Entry
    checksum: str
    region: Region
    values: np.ndarray
    copy_to: list[Region]
    pieces: Pieces
    is_last: bool


def read(
    sources: Sequence[tuple[orbax_io.Arrays, str]], requests: Sequence[ReadRequest], window: int
) -> Generator[Pieces, None, None]:
    """Yields the answer to each request in turn, and reads about `window` bytes ahead.

    `sources` has the place and the name of each array.

    Raises:
        Damage: What was read is not what the entry describes.
    """
    stores = orbax_io.opened(arrays.open(name) for arrays, name in sources)
    transfers = (
        transfer
        for store, request in zip(stores, requests, strict=True)
        for transfer in _start(store, request)
    )
    for block in orbax_io.finish(transfers, window):
        if block.checksum and dtypes.checksum(block.values) != block.checksum:
            raise _not_as_saved(block.entry)
        for region in block.copy_to:
            common = blocks.overlap(region, block.region)
            values = block.values[blocks.index(common, block.region)]
            block.pieces[region][blocks.index(common, region)] = values
        if block.is_last:
            yield block.pieces


def cut(array: np.ndarray, request: ReadRequest) -> Pieces:
    """Answers a request from an array that is already in memory."""
    pieces = {region: allocate(region, array.dtype) for region in request.regions}
    for region, piece in pieces.items():
        piece[...] = array[blocks.index(region)]
    return pieces


def _start(store: ts.TensorStore, request: ReadRequest) -> Iterator[tuple[Any, int, _Block]]:
    """Starts one read each time it is advanced, and yields its future, its bytes and its block."""
    entry, dtype = request.entry, store.dtype.numpy_dtype
    if store.shape != entry.shape or not dtypes.may_hold(dtype, entry.dtype):
        raise _not_as_saved(entry)
    pieces = {region: allocate(region, dtype) for region in request.regions}
    users: dict[tuple[str, Region], list[Region]] = {}
    for region in pieces:
        if not entry.crc32c:
            users["", region] = [region]
            continue
        for number, block in blocks.covering(region, entry.shape, entry.block_shape):
            users.setdefault((entry.checksum(number), block), []).append(region)
    for count, ((checksum, block), regions) in enumerate(users.items(), 1):
        if blocks.overlap(block, regions[0]) == block:
            container = regions.pop(0)
            values = pieces[container][blocks.index(block, container)]
        else:
            values = allocate(block, dtype)
        future = ts.array(values, copy=False, write=True).write(store[blocks.index(block)]).commit
        is_last = count == len(users)
        yield (
            future,
            values.nbytes,
            _Block(entry, checksum, block, values, regions, pieces, is_last),
        )


def allocate(region: Region, dtype: np.dtype) -> np.ndarray:
    """Returns memory that is aligned for NumPy and not for XLA.

    On a CPU, JAX would adopt an aligned buffer, which a step can then not update in place.
    """
    shape = blocks.shape_of(region)
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + 16, np.uint8)
    start = (8 - memory.__array_interface__["data"][0]) % 16
    return memory[start : start + size].view(dtype).reshape(shape)


def _not_as_saved(entry: Entry) -> Damage:
    return Damage(f"{show(entry.path)} is not the array that was saved")
