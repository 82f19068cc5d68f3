"""Finds safetensors files, checks them, and reads regions of their tensors.

The safetensors library validates each file. The data is read here, a few MiB at a time: the library
returns whole tensors or maps the file, whose pages then count as the process's memory, and it
cannot give float8 to NumPy.
"""

import dataclasses
import itertools
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from jaxckpt.errors import CheckpointError, ConfigError, CorruptCheckpointError
from jaxckpt.storage.format import blocks, dtypes
from jaxckpt.storage.format.blocks import Region, Shape

SUFFIX = ".safetensors"
SINGLE = f"model{SUFFIX}"
INDEX = f"{SINGLE}.index.json"
METADATA = "__metadata__"

_PAGE = 4096  # Skipping fewer bytes than this saves no reading from the disk.
_MAX_HEADER = 10**8  # The format's own limit.
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_CONVERT = (
    "which jaxckpt never opens, as loading one can run any code. Download the model's safetensors "
    "files, or convert it in PyTorch with safetensors.torch.save_file."
)
_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    """A tensor in a file.

    Attributes:
        file: The file that holds it.
        offset: Where its bytes start in that file.
        shape: Its shape.
        code: The format's name for its dtype, such as "BF16".
    """

    file: Path
    offset: int
    shape: Shape
    code: str

    @property
    def dtype(self) -> np.dtype | None:
        """The NumPy dtype, or None for a type that packs several elements into a byte."""
        return dtypes.from_name(_DTYPES.get(self.code, ""))

    def read(self, shape: Shape, region: Region) -> Iterator[tuple[Region, np.ndarray]]:
        """Yields the values in a `region` of the tensor reshaped to `shape`, a block at a time."""
        dtype = self.dtype
        assert dtype is not None
        strides = [dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        wide = list(region)
        for axis in reversed(range(1, len(shape))):
            if (shape[axis] - blocks.shape_of(region)[axis]) * strides[axis] >= _PAGE:
                break
            wide[axis] = (0, shape[axis])
        extent = blocks.shape_of(tuple(wide))
        if 0 in extent:
            return
        size = blocks.choose(extent, extent, dtype.itemsize)
        try:
            with self.file.open("rb", buffering=0) as file:
                for _, inside in blocks.covering(blocks.whole(extent), extent, size):
                    block = tuple(
                        (a + at, b + at) for (a, b), (at, _) in zip(inside, wide, strict=True)
                    )
                    wanted = blocks.overlap(block, region)
                    if all(start < stop for start, stop in wanted):
                        values = np.empty(blocks.shape_of(block), dtype)
                        self._fill(values, file, _run_offsets(shape, strides, block))
                        yield wanted, values[blocks.index(wanted, block)]
        except OSError as error:
            raise CheckpointError(f"Cannot read {self.file}: {error.strerror}.") from error

    def _fill(self, values: np.ndarray, file: Any, offsets: list[int]) -> None:
        """Reads `values` from runs of bytes of equal length, which start at `offsets`."""
        runs = values.reshape(len(offsets), -1).view(np.uint8)
        for run, offset in zip(runs, offsets, strict=True):
            file.seek(self.offset + offset)
            done = 0
            while done < len(run):
                if not (count := file.readinto(run[done:])):
                    raise CorruptCheckpointError(f"{self.file} was cut short while being read.")
                done += count


def _run_offsets(shape: Shape, strides: list[int], block: Region) -> list[int]:
    """Returns where each contiguous run of a `block` starts in a row-major tensor, in bytes."""
    cut = max((axis for axis, span in enumerate(block) if span != (0, shape[axis])), default=None)
    if cut is None:
        return [0]
    outer = [
        range(a * stride, b * stride, stride)
        for (a, b), stride in zip(block[:cut], strides, strict=False)
    ]
    return [block[cut][0] * strides[cut] + sum(starts) for starts in itertools.product(*outer)]


def local_path(given: Any) -> Path:
    """Returns the user's file or folder as a path, or raises if it is none."""
    if not isinstance(given, str | os.PathLike) or not str(given) or ":/" in str(given):
        raise ConfigError(f"The file or folder must be a local path, not {given!r:.80}.")
    return Path(given).expanduser()


def open_tensors(path: Path) -> dict[str, StoredTensor]:
    """Lists the tensors of a file, an index, or a folder with either. It reads only headers."""
    try:
        file = _choose_file(path) if path.is_dir() else path
        if not file.exists():
            raise CheckpointError(
                f"{file} does not exist. Give a safetensors file or its folder. For a model on the "
                "Hugging Face Hub, that is the result of huggingface_hub.snapshot_download(name)."
            )
        return _open_shards(file) if file.suffix == ".json" else _open_file(file)
    except OSError as error:
        raise CheckpointError(f"Cannot read {error.filename or path}: {error.strerror}.") from error


def read_index(index: Path) -> dict[str, Path]:
    """Returns the file that an index names for each tensor."""
    data = index.read_bytes()
    _refuse_pointer(index, data)
    try:
        names = {tensor: Path(name) for tensor, name in json.loads(data)["weight_map"].items()}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise CorruptCheckpointError(
            f"{index} is not an index, which is JSON with a 'weight_map' from tensors to files. "
            f"Give the model's {INDEX}, or download it again."
        ) from None
    # Only the names are judged. The files may be links, as they are in the Hugging Face cache.
    for name in names.values():
        if name.is_absolute() or ".." in name.parts:
            raise CheckpointError(
                f"{index} points outside its folder, to {str(name)!r}. Put the shards beside the "
                "index, and name them there without a folder."
            )
    return {tensor: index.parent / name for tensor, name in names.items()}


def _choose_file(folder: Path) -> Path:
    """Returns the file that stands for a folder, with the same precedence as in Transformers."""
    names = sorted(path.name for path in folder.iterdir())
    indexes = [name for name in names if name.endswith(f"{SUFFIX}.index.json")]
    usual = [name for name in (SINGLE, INDEX) if name in names][:1]
    found = usual or indexes or [name for name in names if name.endswith(SUFFIX)]
    if len(found) == 1:
        return folder / found[0]
    if found:
        raise CheckpointError(
            f"{folder} holds {', '.join(found)}, and no {INDEX}. Give one of the files, or "
            "download the index if they are shards of one model."
        )
    if pickles := [name for name in names if name.endswith(_PICKLES)]:
        raise CheckpointError(f"{folder} holds only {pickles[0]}, a pickle, {_CONVERT}")
    raise CheckpointError(
        f"{folder} holds no {SUFFIX} file. Give the folder of one, or for a training checkpoint, "
        "use Checkpointer.restore."
    )


def _open_shards(index: Path) -> dict[str, StoredTensor]:
    files = read_index(index)
    shards = sorted(set(files.values()))
    if absent := [shard.name for shard in shards if not shard.is_file()]:
        raise CheckpointError(
            f"{index} names files that are not there: {', '.join(absent)}. Download them."
        )
    held = {shard: _open_file(shard) for shard in shards}
    for name, shard in files.items():
        if name not in held[shard]:
            raise CorruptCheckpointError(
                f"{index} puts {name!r} in {shard.name}, which lacks it. Download both again."
            )
    return {name: held[shard][name] for name, shard in files.items()}


def _open_file(path: Path) -> dict[str, StoredTensor]:
    with path.open("rb") as file:
        start = file.read(64)
        _refuse_pointer(path, start)
        length = int.from_bytes(start[:8], "little")
        has_header = start[8:9] == b"{" and length <= _MAX_HEADER
        # PyTorch writes a zip archive of pickles, and used to write a bare pickle.
        if not has_header and start.startswith((b"PK\x03\x04", b"\x80")):
            raise CheckpointError(f"{path} is a pickle or a zip archive, {_CONVERT}")
        try:
            with safetensors.safe_open(path, "numpy"):
                file.seek(8)
                header = json.loads(file.read(length))
        except safetensors.SafetensorError as error:
            what = (
                "truncated or damaged" if has_header or len(start) < 9 else "not a safetensors file"
            )
            raise CorruptCheckpointError(
                f"{path} is {what} ({error}). Download or copy it again."
            ) from None
    return {
        name: StoredTensor(
            path, 8 + length + one["data_offsets"][0], tuple(one["shape"]), one["dtype"]
        )
        for name, one in header.items()
        if name != METADATA
    }


def _refuse_pointer(path: Path, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(
            f"{path} is a Git LFS pointer, and not the file itself. Run `git lfs pull` in its "
            "repository."
        )
