"""Loads safetensors into a model, one shard of one array at a time."""

import collections
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxckpt import checks
from jaxckpt.callers import warn
from jaxckpt.errors import CheckpointError, ConfigError
from jaxckpt.storage.arrays.array_reader import allocate
from jaxckpt.storage.format import blocks, pytrees
from jaxckpt.storage.format.blocks import Region
from jaxckpt.storage.format.entries import Name, show, without_value
from jaxckpt.storage.patterns import NamePatterns
from jaxckpt.storage.restore.placement import find_lost
from jaxckpt.storage.restore.targets import sharding_of
from jaxckpt.storage.weights import matching, reading, selection
from jaxckpt.storage.weights.reading import StoredTensor
from jaxckpt.storage.weights.renaming import Counterpart, Rename, Renaming
from jaxckpt.types import PyTree

Tensors = Mapping[str, StoredTensor]


class SkippedWeights(NamedTuple):
    """What an import did not load.

    Attributes:
        missing: The model's names for the weights that kept the target's values.
        unused: The file's names for the tensors that were not read.
    """

    missing: tuple[str, ...]
    unused: tuple[str, ...]


def import_weights(
    file_or_folder: str | os.PathLike[str],
    target: PyTree,
    *,
    rename: Rename = None,
    ignore: str | Sequence[str] = (),
    allow_missing: str | Sequence[str] = (),
    donate: bool = False,
    return_skipped: bool = False,
) -> Any:
    """Returns a new tree like `target`, with its weights read from safetensors.

    A weight's name is its path in the target, joined by dots. Every name and shape is checked
    before any data is read. Arrays are then read one shard at a time, and each process reads only
    the shards of its own devices. Values are rounded to the target's dtypes, and one that is out of
    range is an error. A tied weight may be in the file under any of its names, and must be equal
    under all. Random keys, Python values and what lies under `opt_state` stay as in the target.

    `rename` maps the model's names to the file's, and serves `export_weights` unchanged. The first
    rule that matches a whole name applies, and a name that matches none stays as it is.

    - `"*.scale": "*.weight"`. A `*` is any text, dots too, and is carried over.
    - `"*.kernel": ("*.weight", "in out -> out in")`. A layout, as in einops, gives the model's axes
      and then the file's. Parentheses merge axes, as in `"in heads dim -> (heads dim) in"`.
    - `"*.{query,key}.bias": "*.{q,k}_proj.bias"`. Choices are paired in order.
    - `"blocks.*": "h.{layer}.*"`. The model stacks the layers on its first axis, or where the
      layout says `layer`.
    - `"*.qkv": ("*.{q,k,v}", "in (part out) -> out in")`. The model fuses equal parts, and `part`
      is the axis of the choices.
    - `"*.{q,k,v}": ("*.qkv", "in out -> (part out) in")`. The file fuses equal parts.
    - `"*": "[transformer.]*"`. The prefix is written, and a file that is read may lack it.
    - `"*.lora_a": None`. The weight is kept on import, and left out on export.

    A layout may also have `...` for the other axes, `1` for an axis of length one, and a length
    that the shape leaves open, as in `(heads=12 dim)`. `{gate:up,down}` names an axis of choices.

    Args:
        file_or_folder: A local safetensors file, the index of several, or a folder with either.
        target: A pytree, linen variables, an NNX module or state, or an Equinox model, which gives
            the result its classes, dtypes and shardings. It is not modified. An abstract one, as
            from `jax.eval_shape` or `nnx.eval_shape`, takes no memory.
        rename: A dict of rules, or a function from a weight's name to the value of such a rule.
        ignore: Tensors that the model need not have a place for, such as "attn.bias". A pattern
            matches whole keys anywhere in a name, and `*` is any text.
        allow_missing: Weights that keep the target's values where the file has none of that name
            and shape, such as "head". These patterns match the model's names.
        donate: Delete each of the target's JAX arrays as it is replaced, to make room. If reading
            then fails, the target is spoilt.
        return_skipped: Return `(tree, skipped)`. `skipped.missing` names the weights that kept the
            target's values, and `skipped.unused` the tensors that were not read.

    Raises:
        CheckpointError: A file cannot be used, or weights are missing, extra or misshapen.

    Examples:
        >>> import jax, numpy as np, safetensors.numpy, jaxckpt
        >>> safetensors.numpy.save_file({"fc.weight": np.ones((4, 2), "float32")}, "a.safetensors")
        >>> target = {"fc": {"kernel": jax.ShapeDtypeStruct((2, 4), "bfloat16")}}
        >>> rename = {"*.kernel": ("*.weight", "in out -> out in")}
        >>> jaxckpt.import_weights("a.safetensors", target, rename=rename)["fc"]["kernel"].shape
        (2, 4)
    """
    checks.flag("donate", donate)
    checks.flag("return_skipped", return_skipped)
    path = reading.local_path(file_or_folder)
    skeleton, flat = pytrees.take_apart(target)
    leaves = dict(zip(skeleton.names, flat, strict=True))
    if len(leaves) < len(flat):
        raise ConfigError("Two keys of the target are spelt the same. Rename one.")
    names = _weight_names(target, leaves)
    del target, flat  # So that each array is freed as it is replaced, unless the caller holds it.
    tensors = reading.open_tensors(path)
    match = matching.match(
        names,
        leaves,
        tensors,
        renaming=Renaming(rename),
        allow_missing=NamePatterns("allow_missing", allow_missing),
        ignore=NamePatterns("ignore", ignore),
        source=str(path),
    )
    kept = {name: leaf for name, leaf in leaves.items() if name not in match.sources}
    _warn_of_abstract(kept)
    spared = set(map(id, kept.values()))
    for name, sources in match.sources.items():
        form = _release(leaves.pop(name), donate=donate, spared=spared)
        leaves[name] = _load(form, sources, tensors)
    tree = skeleton.fill([leaves[name] for name in skeleton.names])
    return (tree, SkippedWeights(match.missing, match.unused)) if return_skipped else tree


def _weight_names(target: PyTree, leaves: Mapping[Name, Any]) -> dict[Name, list[str]]:
    """Returns the dotted names of each of the target's `leaves` that is a weight."""
    tree, arrays = selection.describe(target)
    # A variable that two NNX objects share is among the leaves under only one of its paths.
    by_identity = {id(leaf): name for name, leaf in leaves.items()}
    names = collections.defaultdict(list)
    for dotted, entry in selection.weights(tree).items():
        name = entry.name if entry.name in leaves else by_identity[id(arrays[entry.name])]
        names[name].append(dotted)
    if not names:
        raise ConfigError(
            "The target has no weights. Give the model or its parameters, which may be abstract, "
            "as from jax.eval_shape or nnx.eval_shape."
        )
    return names


def _warn_of_abstract(kept: Mapping[Name, Any]) -> None:
    if names := [name for name, leaf in kept.items() if isinstance(leaf, jax.ShapeDtypeStruct)]:
        warn(
            f"{len(names)} leaves of the target are not weights and stay abstract, such as "
            f"{show(without_value(names[0]))}. Give them values before use. For NNX's random "
            "streams, call nnx.reseed on the result."
        )


def _release(leaf: Any, *, donate: bool, spared: set[int]) -> Any:
    """Returns a stand-in for a target's JAX array, which is deleted if donated and not `spared`."""
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf
    form = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding_of(leaf))
    if donate and isinstance(leaf, jax.Array) and id(leaf) not in spared and not leaf.is_deleted():
        leaf.delete()
    return form


def _load(form: Any, sources: Sequence[Counterpart], tensors: Tensors) -> Any:
    """Reads one weight, as a value with the type, dtype and sharding of `form`."""

    def read(region: Region) -> np.ndarray:
        values = _read(region, form.dtype, sources[0], tensors)
        for other in sources[1:]:
            _require_equal(values, region, sources[0], other, tensors)
        return values

    whole = blocks.whole(form.shape)
    if isinstance(form, np.ndarray | np.generic):
        return read(whole) if isinstance(form, np.ndarray) else read(whole)[()]
    # Each transfer is awaited, or the host's copies would pile up behind a slow device.
    if form.sharding is None:
        return jax.device_put(read(whole)).block_until_ready()
    places = collections.defaultdict(list)
    for device, index in form.sharding.addressable_devices_indices_map(form.shape).items():
        place = jax.sharding.SingleDeviceSharding(device, memory_kind=form.sharding.memory_kind)
        places[blocks.from_index(index, form.shape)].append(place)
    shards = []
    for region, copies in places.items():
        shards += jax.block_until_ready(jax.device_put([read(region)] * len(copies), copies))
    return jax.make_array_from_single_device_arrays(
        form.shape, form.sharding, shards, dtype=form.dtype
    )


def _read(region: Region, dtype: np.dtype, source: Counterpart, tensors: Tensors) -> np.ndarray:
    """Returns a region of a weight."""
    wider, _ = source.layout.cover(region)
    values = allocate(wider, dtype)
    for place, block in _blocks(values, wider, source, tensors):
        place[...] = block
    return values[blocks.index(region, wider)]


def _require_equal(
    values: np.ndarray, region: Region, first: Counterpart, other: Counterpart, tensors: Tensors
) -> None:
    """Raises unless a tied weight has the same `values` in a `region` under its `other` name."""
    if other == first:
        return
    if other.layout.cover(region)[0] == region and values.flags.c_contiguous:
        pairs = _blocks(values, region, other, tensors)
    else:
        pairs = iter([(values, _read(region, values.dtype, other, tensors))])
    if any(place.tobytes() != block.tobytes() for place, block in pairs):
        one, another = (next(iter(source.tensors)) for source in (first, other))
        raise CheckpointError(
            f"The model ties {one!r} to {another!r}, and they differ in the file. Untie them, or "
            "map one of the model's names to None in rename=, and ignore= its tensor."
        )


def _blocks(
    values: np.ndarray, region: Region, source: Counterpart, tensors: Tensors
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields views that make up `values`, a `region` of a weight, each with what the file has."""
    _, ranges = source.layout.cover(region)
    for name, position in source.tensors.items():
        if found := source.layout.view(values, ranges, position):
            view, part = found
            for at, block in tensors[name].read(source.layout.split_shape, part):
                yield view[blocks.index(at, part)], _convert(block, values.dtype, name)


def _convert(block: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    if block.dtype == dtype:
        return block
    with warnings.catch_warnings(action="ignore"):  # What NumPy warns of is refused below.
        converted = block.astype(dtype)
        lost = find_lost(block, converted)
    if lost.any():
        raise CheckpointError(
            f"{name!r} holds {block[lost].flat[0]}, which does not fit the target's {dtype}. Give "
            "the target a wider dtype."
        )
    return converted
