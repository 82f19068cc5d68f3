"""Writes the weights of a step as one safetensors file, which other frameworks can load."""

import collections
import os
import uuid
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from jaxckpt import checks
from jaxckpt.callers import warn
from jaxckpt.errors import CheckpointError, ConfigError
from jaxckpt.storage.arrays.array_reader import ReadRequest
from jaxckpt.storage.format import blocks, entries, ties
from jaxckpt.storage.format.entries import BASE, Entry, Name, Tree, show
from jaxckpt.storage.format.pytrees import OPTIMIZER_STATE
from jaxckpt.storage.processes import Processes
from jaxckpt.storage.restore import placement, reader
from jaxckpt.storage.restore.targets import Slot, dtype_of
from jaxckpt.storage.steps import finding

_WEIGHTS = ("jax", "numpy", "numpy_scalar")
_RESERVED = "__metadata__"


def export_weights(
    step: str | os.PathLike[str],
    file: str | os.PathLike[str],
    *,
    only: str = "",
    dtype: Any = None,
    overwrite: bool = False,
) -> dict[str, tuple[str, tuple[int, ...]]]:
    """Writes a step's arrays to a safetensors file, and returns each one's dtype and shape by name.

    A name is the array's path below `only`, joined by dots. A tied weight is written under each
    of its names. Random keys, NNX's random streams, Python numbers and strings are left out, and
    so is what lies under `opt_state`, unless `only` leads there. The arrays are checked against
    their checksums, use no device, and must fit in host memory together.

    Args:
        step: A step's folder, or a `checkpoint_dir`, which stands for its newest step.
        file: A local path. The file appears whole or not at all.
        only: A part of the state, such as "model/encoder".
        dtype: A floating-point type, such as "bfloat16", for the floating-point arrays. Values are
            rounded, and one that is out of range is an error.
        overwrite: Replace `file` if it exists.
    """
    if not isinstance(only, str):
        raise ConfigError(f"only must be a path such as 'model/encoder', not {only!r}.")
    wanted = None if dtype is None else _floating(dtype)
    path = _destination(file, checks.flag("overwrite", overwrite))
    opened = reader.open_step(*finding.locate(step), Processes())
    chosen = _choose(opened, only)
    slots = {
        entry.name: Slot(entry, "numpy", wanted if _is_floating(dtype_of(entry)) else None)
        for entry in chosen.values()
    }
    types = {name: dtype_of(s.entry) if s.dtype is None else s.dtype for name, s in slots.items()}
    for name, slot in slots.items():
        if not _is_held(types[name]):
            raise ConfigError(
                f"{show(slot.entry.path)} is {slot.entry.dtype}, which safetensors cannot hold. "
                "Export a part without it, or give a dtype if it is a floating-point type."
            )
    if narrow := sorted({t.name for t in types.values() if _is_floating(t) and t.itemsize == 1}):
        opened.notes.append(
            f"The file holds {' and '.join(narrow)}, which safetensors cannot load for NumPy or "
            "Flax. For those, export with the dtype 'bfloat16'."
        )
    for note in opened.notes:
        warn(note)
    arrays = _read(opened, slots)
    tensors = {key: arrays[entry.name] for key, entry in chosen.items()}
    _write(tensors, path, {"format": "flax", "step": str(opened.step)})
    return {name: (array.dtype.name, array.shape) for name, array in tensors.items()}


def _floating(dtype: Any) -> np.dtype:
    """Returns the user's `dtype=` as a floating-point dtype that safetensors holds, or raises."""
    try:
        found = jnp.dtype(dtype)
    except TypeError:
        found = None
    if found is None or not _is_floating(found) or not _is_held(found):
        raise ConfigError(
            "dtype must be a floating-point type that safetensors holds, such as 'float32', "
            f"'bfloat16' or 'float16', not {dtype!r}."
        )
    return found


def _is_floating(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def _is_held(dtype: np.dtype) -> bool:
    """Returns whether safetensors can store `dtype`, by trying it on an empty array."""
    try:
        safetensors.numpy.save({"any": np.zeros(0, dtype)})
    except safetensors.SafetensorError:
        return False
    return True


def _destination(file: Any, overwrite: bool) -> Path:
    if not isinstance(file, str | os.PathLike) or not str(file) or ":/" in str(file):
        raise ConfigError(f"The file must be a local path, not {file!r}.")
    path = Path(file).expanduser()
    if not path.parent.is_dir() or path.is_dir():
        raise ConfigError(f"Cannot write {path}. Give the path of a file, in a folder that exists.")
    if os.path.lexists(path) and not overwrite:
        raise ConfigError(f"{path} exists. Choose another name, or ask to overwrite it.")
    return path


def _choose(step: reader.Step, only: str) -> dict[str, Entry]:
    """Returns the weights by their names in the file, and notes those that are in a base."""
    part = only.strip("/")
    chosen: dict[str, Entry] = {}
    in_base = 0
    untied, stored = ties.untie(step.state, part)
    streams = _random_streams(step.state)
    for name, copy in entries.leaves_under(untied, part).items():
        entry, below = stored[copy.name], _below(name, part)
        if OPTIMIZER_STATE in below or entry.name in streams:
            continue
        in_base += entry.kind == BASE
        if entry.kind not in _WEIGHTS or entry.dtype == "float0":
            continue
        key = ".".join(below or name[-1:] or ["value"])
        if key in chosen or key == _RESERVED:
            raise ConfigError(
                f"{show(entry.path)} would be {key!r} in the file, and that name is taken. Export "
                "the parts of the state one by one."
            )
        chosen[key] = entry
    of_base = f"{in_base} arrays of {step.label} are in the run's base and were not saved"
    if not chosen:
        parts = ", ".join(entry.name[0] for entry in step.state.entries if len(entry.path) == 1)
        raise ConfigError(
            f"There are no weights{f' under {only!r}' * bool(part)} in {step.label}. "
            + (f"{of_base}." if in_base else f"It holds: {parts}.")
        )
    if in_base:
        step.notes.append(f"{of_base}, so the file has only what changed.")
    return chosen


def _random_streams(tree: Tree) -> set[Name]:
    """Finds the arrays of NNX's random streams: a `key` and its `count`, with nothing beside them.

    Orbax and Flax may have saved the key as its bare data, which has one more axis.
    """
    groups: dict[Name, dict[str, Entry]] = collections.defaultdict(dict)
    for name, entry in entries.leaves_under(tree, "").items():
        groups[name[:-1]]["".join(name[-1:])] = entry
    return {
        entry.name
        for group in groups.values()
        if group.keys() == {"key", "count"}
        if group["key"].dtype == group["count"].dtype == "uint32"
        if group["key"].shape and group["key"].shape[:-1] == group["count"].shape
        for entry in group.values()
    }


def _below(name: Name, part: str) -> Name:
    """Returns the keys of `name` that follow the path `part`.

    It counts characters and not keys, since a key may itself hold slashes, as Haiku's do.
    """
    depth = next((at for at in range(len(name)) if len("/".join(name[:at])) >= len(part)), None)
    return () if depth is None else name[depth:]


def _read(step: reader.Step, slots: dict[Name, Slot]) -> dict[Name, np.ndarray]:
    stored = [slot.entry for slot in slots.values() if slot.entry.has_bytes]
    found = step.read_state([ReadRequest(entry, [blocks.whole(entry.shape)]) for entry in stored])
    tensors = {}
    for name, slot in slots.items():
        pieces = next(found) if slot.entry.has_bytes else {}
        try:
            tensors[name] = placement.place(slot, pieces, cast=True)
        except CheckpointError:
            raise CheckpointError(
                f"{show(slot.entry.path)} has values beyond the range of {slot.dtype}. Choose a "
                "wider dtype."
            ) from None
        pieces.clear()
    return tensors


def _write(tensors: dict[str, np.ndarray], path: Path, metadata: dict[str, str]) -> None:
    """Writes the file under a temporary name and renames it, so that it never appears in part."""
    draft = path.with_name(f".jaxckpt-export-{uuid.uuid4().hex}")
    try:
        draft.touch(exist_ok=False)
        mode = draft.stat().st_mode  # What the umask allows. The library's own file is private.
        safetensors.numpy.save_file(tensors, draft, metadata)
        draft.chmod(mode)
        with draft.open("rb") as written:
            os.fsync(written)
        draft.replace(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise CheckpointError(
            f"Cannot write {path}: {error}. Remove the cause, and export again."
        ) from error
    finally:
        draft.unlink(missing_ok=True)
