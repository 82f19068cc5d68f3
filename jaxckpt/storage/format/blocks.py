"""Cuts an array into the grid of blocks in which it is written, checksummed and read.

A block lies within one shard. So the process that holds it can checksum it alone, and a reader
with another sharding can check all that it reads.
"""

import itertools
import math
from collections.abc import Iterator

Shape = tuple[int, ...]
Region = tuple[tuple[int, int], ...]  # The start and stop on each axis.

BLOCK_BYTES = 4 * 2**20


def choose(shape: Shape, shard: Shape, itemsize: int) -> Shape:
    """Returns a block of about `BLOCK_BYTES` that is contiguous in a row-major shard."""
    for axis, length in enumerate(shard):
        row_bytes = math.prod(shard[axis + 1 :]) * itemsize
        if row_bytes > BLOCK_BYTES:
            continue
        rows = _pieces(length, _pieces(length, BLOCK_BYTES // row_bytes))
        if length != shape[axis] and length % rows:
            # The grid starts at zero, so only a divisor keeps it from straddling two shards.
            rows = min(_divisors(length), key=lambda size: max(rows / size, (size / rows) ** 2))
        return (1,) * axis + (rows, *shard[axis + 1 :])
    return shard


def count(shape: Shape, block: Shape) -> int:
    """Returns how many blocks of the shape `block` cover an array of `shape`."""
    return math.prod(map(_pieces, shape, block))


def covering(region: Region, shape: Shape, block: Shape) -> Iterator[tuple[int, Region]]:
    """Yields the blocks that overlap `region`, each with its row-major number in the grid."""
    ranges = [
        range(start // size, _pieces(stop, size))
        for (start, stop), size in zip(region, block, strict=True)
    ]
    for position in itertools.product(*ranges):
        number, bounds = 0, []
        for at, length, size in zip(position, shape, block, strict=True):
            number = number * _pieces(length, size) + at
            bounds.append((at * size, min((at + 1) * size, length)))
        yield number, tuple(bounds)


def whole(shape: Shape) -> Region:
    """Returns the region that is all of an array of `shape`."""
    return tuple((0, length) for length in shape)


def from_index(index: tuple[slice, ...], shape: Shape) -> Region:
    """Converts a shard's index, as JAX gives it, to a region of an array of `shape`."""
    return tuple(part.indices(length)[:2] for part, length in zip(index, shape, strict=True))


def shape_of(region: Region) -> Shape:
    """Returns the shape of an array that holds `region`."""
    return tuple(stop - start for start, stop in region)


def overlap(first: Region, second: Region) -> Region:
    """Returns the intersection of two regions that overlap."""
    return tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(first, second, strict=True))


def index(region: Region, within: Region | None = None) -> tuple:
    """Returns the index that views `region`, in the whole array or in one that holds `within`."""
    origin = [start for start, _ in within] if within else [0] * len(region)
    slices = (slice(a - zero, b - zero) for (a, b), zero in zip(region, origin, strict=True))
    return (*slices, ...)  # Without the ellipsis, an array of shape () would give a copy.


def _pieces(length: int, size: int) -> int:
    """Divides `length` by `size`, and rounds up."""
    return -(-length // size)


def _divisors(number: int) -> list[int]:
    small = [factor for factor in range(1, math.isqrt(number) + 1) if number % factor == 0]
    return small + [number // factor for factor in small]
