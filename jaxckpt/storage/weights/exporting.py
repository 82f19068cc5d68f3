"""Writes the weights of a step or of a model as safetensors, which other frameworks can load."""

import collections
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from jaxckpt import checks
from jaxckpt.callers import warn
from jaxckpt.errors import CheckpointError, ConfigError
from jaxckpt.storage.arrays.array_reader import Pieces, ReadRequest
from jaxckpt.storage.format import blocks
from jaxckpt.storage.format.entries import BASE, Entry, show
from jaxckpt.storage.processes import Processes
from jaxckpt.storage.restore import placement, reader
from jaxckpt.storage.restore.targets import Slot, dtype_of
from jaxckpt.storage.steps import finding
from jaxckpt.storage.weights import selection
from jaxckpt.storage.weights.reading import METADATA
from jaxckpt.storage.weights.renaming import Counterpart, Rename, Renaming
from jaxckpt.storage.weights.writing import ExportPlace
from jaxckpt.types import PyTree


def export_weights(
    step: str | os.PathLike[str] | PyTree,
    file: str | os.PathLike[str],
    *,
    only: str = "",
    rename: Rename = None,
    dtype: Any = None,
    max_shard_size: int | str | None = None,
    overwrite: bool = False,
) -> dict[str, tuple[str, tuple[int, ...]]]:
    """Writes a step's or a model's weights as safetensors, and returns their dtypes and shapes.

    A weight's name is its path below `only`, joined by dots. A tied weight is written under each
    of its names, which a bare `nnx.State` does not have. Random keys, NNX's random streams, Python
    values and the base of a fine-tune are left out, and so is what lies under `opt_state`, unless
    `only` leads there. A step's arrays are checked against their checksums, and use no device.
    Host memory holds one file's tensors at a time. If the export fails, what was there stays.

    Args:
        step: A step's folder, which may be Orbax's or Flax's, or a `checkpoint_dir`, which stands
            for its newest step. Or a model or pytree itself, if this process holds all of it.
        file: A local path. One that ends in ".safetensors" becomes one file. Any other is a folder,
            which gets "model.safetensors", or shards and their index, as Transformers reads them.
        only: A part of the state, such as "model/encoder".
        rename: The file's names and layouts for the model's, exactly as for `import_weights`.
        dtype: A floating-point type, such as "bfloat16", for the floating-point arrays. Values are
            rounded, and one that is out of range is an error.
        max_shard_size: The size of a shard in a folder, by default "5GB". A larger tensor gets a
            shard of its own.
        overwrite: Replace the file, or the weights in the folder. Its other files stay.
    """
    if not isinstance(only, str):
        raise ConfigError(f"only must be a path such as 'model/encoder', not {only!r}.")
    wanted, renaming = None if dtype is None else _floating(dtype), Renaming(rename)
    place = ExportPlace(
        file, max_shard_size=max_shard_size, overwrite=checks.flag("overwrite", overwrite)
    )
    # Transformers takes any other format for a file that it has to convert, or refuses it.
    metadata = {"format": "pt"}
    source: reader.Step | _InMemory
    if isinstance(step, str | os.PathLike):
        source = reader.open_step(*finding.locate(step), Processes())
        metadata["step"] = str(source.step)
    else:
        source = _InMemory(step)
    weights = _arrange(_choose(source, only), renaming, wanted)
    written = {
        name: (weight.dtype, weight.counterpart.layout.tensor_shape)
        for weight in weights
        for name in weight.counterpart.tensors
    }
    types = {weight.dtype for weight in weights}
    if narrow := sorted(t.name for t in types if _is_floating(t) and t.itemsize == 1):
        source.notes.append(
            f"The file holds {' and '.join(narrow)}, which safetensors cannot load for NumPy or "
            "Flax. For those, export with the dtype 'bfloat16'."
        )
    for note in source.notes:
        warn(note)
    sizes = {name: t.itemsize * math.prod(shape) for name, (t, shape) in written.items()}
    place.write(sizes, _tensors(source, weights), metadata)
    return {name: (t.name, shape) for name, (t, shape) in written.items()}


class _InMemory:
    """A model or pytree, with as much of a step's interface as an export needs."""

    label = "the model"

    def __init__(self, tree: PyTree) -> None:
        self.state, self._arrays = selection.describe(tree)
        self.notes: list[str] = []

    def read_state(self, requests: Sequence[ReadRequest]) -> Iterator[Pieces]:
        """Yields the whole array of each request."""
        for request in requests:
            array, name = self._arrays[request.entry.name], show(request.entry.path)
            is_jax = isinstance(array, jax.Array)
            if isinstance(array, jax.ShapeDtypeStruct) or (is_jax and array.is_deleted()):
                raise ConfigError(f"{name} is abstract or was donated. Export the real weights.")
            if is_jax and not (array.is_fully_addressable or array.is_fully_replicated):
                raise ConfigError(
                    f"{name} is spread over several processes. Save a step, and export that on one."
                )
            yield {blocks.whole(array.shape): np.asarray(array, dtype_of(request.entry), order="C")}


class _Weight(NamedTuple):
    """An array to export under one of its names, with its dtype and its tensors in the file."""

    name: str
    entry: Entry
    dtype: np.dtype
    counterpart: Counterpart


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


def _choose(source: reader.Step | _InMemory, only: str) -> dict[str, Entry]:
    """Returns the stored weights by their dotted names, and notes those that are in a base."""
    part = only.strip("/")
    found = selection.weights(source.state, part)
    chosen = {name: entry for name, entry in found.items() if entry.kind != BASE}
    in_base = len(found) - len(chosen)
    of_base = f"{in_base} arrays of {source.label} are in the run's base and were not saved"
    if not chosen:
        parts = ", ".join(entry.name[0] for entry in source.state.entries if len(entry.path) == 1)
        under = f" under {only!r}" if part else ""
        raise ConfigError(
            f"There are no weights{under} in {source.label}. "
            + (f"{of_base}." if in_base else f"It holds: {parts or 'no named parts'}.")
        )
    if in_base:
        source.notes.append(f"{of_base}, so the file has only what changed.")
    return chosen


def _arrange(
    chosen: Mapping[str, Entry], renaming: Renaming, dtype: np.dtype | None
) -> list[_Weight]:
    """Returns the weights in the order of writing, or raises unless they fill each tensor once."""
    # The parts of a fused tensor are kept together, so that it is soon complete.
    groups: dict[tuple[str, ...], list[_Weight]] = collections.defaultdict(list)
    for name, entry in chosen.items():
        if (counterpart := renaming.counterpart(name, entry.shape)) is None:
            continue
        own = dtype_of(entry)
        weight = _Weight(
            name, entry, dtype if dtype is not None and _is_floating(own) else own, counterpart
        )
        if not _is_held(weight.dtype):
            raise ConfigError(
                f"{show(entry.path)} is {entry.dtype}, which safetensors cannot hold. "
                "Export a part without it, or give a dtype if it is a floating-point type."
            )
        group = groups[tuple(counterpart.tensors)]
        if not any(other[1:] == weight[1:] for other in group):  # Tied names may map to one.
            group.append(weight)
    weights = [weight for group in groups.values() for weight in group]
    if not weights:
        raise ConfigError("rename maps every weight to None, so there is nothing to export.")
    writers = collections.defaultdict(list)
    for weight in weights:
        for tensor in weight.counterpart.tensors:
            writers[tensor].append(weight)
    for tensor, parts in writers.items():
        _require_filled_once(tensor, parts)
    return weights


def _require_filled_once(tensor: str, parts: Sequence[_Weight]) -> None:
    """Raises unless the weights `parts` make up the whole of `tensor`, without overlap."""
    names, shares = " and ".join(repr(part.name) for part in parts), parts[0].counterpart.shares
    regions = {part.counterpart.share_of(tensor) for part in parts}
    if tensor == METADATA or len(parts) > shares or len(regions) < len(parts):
        raise ConfigError(
            f"{names} would be {tensor!r} in the file, and that name is taken. Give each weight a "
            "name of its own in rename=, or map one to None."
        )
    forms = {
        (p.dtype, p.counterpart.layout.split_shape, p.counterpart.layout.theirs) for p in parts
    }
    if len(parts) < shares or len(forms) > 1:
        raise ConfigError(
            f"{tensor!r} is fused from {shares} weights of one shape and dtype, and rename gives "
            f"it {names}. Export all of its parts, by one rule."
        )


def _tensors(
    source: reader.Step | _InMemory, weights: Sequence[_Weight]
) -> Iterator[tuple[str, np.ndarray]]:
    """Reads the weights one by one, and yields each tensor as soon as it is complete."""
    stored = [weight.entry for weight in weights if weight.entry.has_bytes]
    found = source.read_state([ReadRequest(entry, [blocks.whole(entry.shape)]) for entry in stored])
    fused: dict[str, np.ndarray] = {}
    filled: collections.Counter[str] = collections.Counter()
    for weight in weights:
        array = _converted(weight, next(found) if weight.entry.has_bytes else {})
        layout, shares = weight.counterpart.layout, weight.counterpart.shares
        _, ranges = layout.cover(blocks.whole(array.shape))
        for name, position in weight.counterpart.tensors.items():
            part = layout.view(array, ranges, position)
            assert part is not None
            view, region = part
            if shares == 1:
                yield name, np.asarray(view, order="C").reshape(layout.tensor_shape)
                continue
            if name not in fused:
                fused[name] = np.empty(layout.split_shape, array.dtype)
            fused[name][blocks.index(region)] = view
            filled[name] += 1
            if filled[name] == shares:
                yield name, fused.pop(name).reshape(layout.tensor_shape)


def _converted(weight: _Weight, pieces: Pieces) -> np.ndarray:
    """Returns the array in `pieces`, which it empties, in the dtype of the file."""
    try:
        return placement.place(Slot(weight.entry, "numpy", weight.dtype), pieces, cast=True)
    except CheckpointError:
        raise CheckpointError(
            f"{show(weight.entry.path)} has values beyond the range of {weight.dtype}. Choose a "
            "wider dtype."
        ) from None
    finally:
        pieces.clear()
