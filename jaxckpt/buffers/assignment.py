"""Takes the scheduled module and its buffer assignment out of a compiled step.

JAX hands out the assignment only for a CPU, as the interface to its plugins has no field for it.
A GPU's serialized executable holds it all the same, inside two layers of Riegeli records. No Python
package reads that format from memory, so the little of it that XLA writes is read here.
"""

import contextlib
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import cramjam
import jax
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from jaxckpt.buffers import protos

# See https://github.com/google/riegeli/blob/master/doc/riegeli_records_file_format.md.
_SIGNATURE = bytes.fromhex("83af70d10d884a3f")
_BLOCK, _BLOCK_HEADER = 2**16, 24
_CHUNK_HEADER = struct.Struct("<8xQ8xc15x")  # The size of the chunk's data, and its type.
_DECOMPRESS: dict[bytes, Any] = {
    b"b": cramjam.brotli.decompress,
    b"s": cramjam.snappy.decompress_raw,
    b"z": cramjam.zstd.decompress,
}


class Assigned(NamedTuple):
    """The `Module` and the `Assignment` of one executable, as `protos` declares them."""

    module: Any
    assignment: Any


def assigned_in(compiled: jax.stages.Compiled) -> Assigned | None:
    """Returns an executable's module and assignment, or None if its compiler keeps them back."""
    memory: Any = compiled.memory_analysis()
    executable: Any = compiled.runtime_executable()
    if assignment := memory.serialized_buffer_assignment_proto:
        module = executable.hlo_modules()[0].as_serialized_hlo_module_proto()
        return Assigned(protos.parse("Module", module), protos.parse("Assignment", assignment))
    try:
        serialized = executable.serialize()
    except jax.errors.JaxRuntimeError:
        return None
    for record in _records(serialized[max(serialized.find(_SIGNATURE), 0) :]):
        with contextlib.suppress(DecodeError):  # Other records hold machine code and options.
            found = protos.parse("GpuExecutable", record)
            if found.assignment.allocations and found.configured.module.computations:
                return Assigned(found.configured.module, found.assignment)
    return None


def _records(file: bytes) -> Iterator[bytes]:
    """Yields the records of a Riegeli file and of the files in it. Other data is one record."""
    if not file.startswith(_SIGNATURE):
        yield file
        return
    chunks = b"".join(file[i + _BLOCK_HEADER : i + _BLOCK] for i in range(0, len(file), _BLOCK))
    position = 0
    while position + _CHUNK_HEADER.size <= len(chunks):
        size, kind = _CHUNK_HEADER.unpack_from(chunks, position)
        position += _CHUNK_HEADER.size + size
        if kind == b"r" and position <= len(chunks):
            for record in _split(chunks[position - size : position]):
                yield from _records(record)


def _split(chunk: bytes) -> Iterator[bytes]:
    """Yields the records of a simple chunk, which holds their sizes and then their contents."""
    length, start = _varint(chunk, 1)
    parts = [chunk[start : start + length], chunk[start + length :]]
    if decompress := _DECOMPRESS.get(chunk[:1]):
        parts = [bytes(decompress(part[_varint(part, 0)[1] :])) for part in parts]
    (sizes, contents), position, offset = parts, 0, 0
    while position < len(sizes):
        size, position = _varint(sizes, position)
        yield contents[offset : offset + size]
        offset += size


def _varint(data: bytes, start: int) -> tuple[int, int]:
    """Returns the number that is encoded at `start`, and the position after it."""
    stop = next(i for i in range(start, len(data)) if data[i] < 0x80) + 1
    return sum((byte & 0x7F) << 7 * i for i, byte in enumerate(data[start:stop])), stop
