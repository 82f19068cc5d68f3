"""Computes the checksums of bytes and of files, in hexadecimal digits.

All but `digest` are CRC-32C. CPUs compute it faster than disks deliver, and object stores report
the same sum for each object.
"""

import hashlib
from pathlib import Path
from typing import Any, BinaryIO

import google_crc32c

_BLOCK_BYTES = 1 << 20  # Small enough to stay in a core's cache between reading and summing.


def of_bytes(data: Any) -> str:
    """Returns the checksum of a contiguous buffer."""
    return f"{google_crc32c.value(data):08x}"


def digest(data: bytes) -> str:
    """Returns the SHA-256 of `data`, for files that end in their own CRC-32C and so share one."""
    return hashlib.sha256(data).hexdigest()


def of_file(path: Path) -> str:
    """Returns the checksum of the file at `path`."""
    with path.open("rb", buffering=0) as file:
        return of_stream(file)


def of_stream(file: BinaryIO) -> str:
    """Returns the checksum of an open file, holding one block of it at a time."""
    total = 0
    while block := file.read(_BLOCK_BYTES):
        total = google_crc32c.extend(total, block)
    return f"{total:08x}"
