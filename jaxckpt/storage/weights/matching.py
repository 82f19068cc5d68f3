"""Pairs a target's weights with a file's tensors, to find all mismatches before any reading."""

import collections
import dataclasses
import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxckpt.errors import CheckpointError
from jaxckpt.storage.format.entries import Name
from jaxckpt.storage.patterns import NamePatterns
from jaxckpt.storage.restore.targets import family_of, sharding_of
from jaxckpt.storage.weights.reading import StoredTensor
from jaxckpt.storage.weights.renaming import Counterpart, Renaming

_LAYER_NUMBER = re.compile(r"(?<=[._])\d+(?=\.)")
# The heading of each kind of mismatch, with its remedy.
_MISSING = (
    "Missing from the file. Map the model's name to the file's in rename=, or keep initial values "
    "with allow_missing="
)
_MISSHAPEN = (
    "Of another shape. Check the model's sizes, add a layout in rename=, or keep initial values "
    "with allow_missing="
)
_UNFIT = "Not fit for the target. Change the target's dtype or sharding"
_ABSTRACT = "Not loaded, and abstract in the target. Give them their initial values"
_EXTRA = "Only in the file. Map a name of the model's to them in rename=, or skip them with ignore="


@dataclasses.dataclass(frozen=True)
class WeightMatch:
    """A target's weights paired with tensors.

    Attributes:
        sources: Where each weight is read from. A tied one may be in the file more than once.
        missing: The names of the weights that keep the target's values.
        unused: The names of the tensors that are not read.
    """

    sources: dict[Name, list[Counterpart]]
    missing: tuple[str, ...]
    unused: tuple[str, ...]


def match(
    names: Mapping[Name, Sequence[str]],
    leaves: Mapping[Name, Any],
    tensors: Mapping[str, StoredTensor],
    *,
    renaming: Renaming,
    allow_missing: NamePatterns,
    ignore: NamePatterns,
    source: str,
) -> WeightMatch:
    """Finds the tensors of each weight, or raises one error that names every mismatch.

    `names` has the dotted names of each weight in `leaves`: several if it is tied.
    """
    problems: dict[str, list[str]] = {
        h: [] for h in (_MISSING, _MISSHAPEN, _UNFIT, _ABSTRACT, _EXTRA)
    }
    sources, missing, claimed, absent = {}, [], set(), {}
    for path, aliases in names.items():
        leaf, name = leaves[path], aliases[0]
        wanted = [renaming.counterpart(alias, leaf.shape) for alias in aliases]
        spelt = [_as_in_file(one, tensors) for one in wanted if one is not None]
        claimed |= {tensor for one in spelt for tensor in one.tensors}
        present = [one for one in spelt if one.tensors.keys() <= tensors.keys()]
        misshapen = [line for one in present for line in _misshapen(name, one, tensors)]
        # A stack of which the file has only some layers is a mistake, and not a new weight.
        is_partial = not present and any(t in tensors for one in spelt for t in one.tensors)
        if present and not misshapen:
            sources[path] = present
            problems[_UNFIT] += _unfit(
                name, leaf, [tensors[t] for one in present for t in one.tensors]
            )
        elif not spelt or (any(map(allow_missing.match, aliases)) and not is_partial):
            missing.append(name)
            if isinstance(leaf, jax.ShapeDtypeStruct):
                problems[_ABSTRACT].append(name)
        elif misshapen:
            problems[_MISSHAPEN] += misshapen
        else:
            absent[name] = [tensor for tensor in spelt[0].tensors if tensor not in tensors]
    extra = sorted(name for name in tensors if name not in claimed and not ignore.match(name))
    problems[_EXTRA] = extra
    problems[_MISSING] = [
        name if tensor == name else f"{name}, looked for as {tensor}"
        for name, lacking in absent.items()
        for tensor in lacking
    ]
    if any(problems.values()):
        lines = [f"The target does not match {source}."]
        for heading, found in problems.items():
            if found:
                lines += [f"{heading}:", *(f"  {line}" for line in _fold_layers(found))]
        raise CheckpointError("\n".join(lines + _suggestion(absent, extra)))
    read = {tensor for found in sources.values() for one in found for tensor in one.tensors}
    return WeightMatch(sources, tuple(missing), tuple(sorted(tensors.keys() - read)))


def _as_in_file(wanted: Counterpart, tensors: Mapping[str, StoredTensor]) -> Counterpart:
    """Drops the optional prefix of the tensors' names, if the file has them only without it."""
    short = wanted.without_prefix()
    has_long, has_short = (any(name in tensors for name in one.tensors) for one in (wanted, short))
    return short if has_short and not has_long else wanted


def _misshapen(name: str, wanted: Counterpart, tensors: Mapping[str, StoredTensor]) -> list[str]:
    """Describes each of a weight's tensors that has the wrong shape."""
    lines, needed = [], wanted.layout.tensor_shape
    for tensor in wanted.tensors:
        if (shape := tensors[tensor].shape) != needed:
            is_transposed = len(shape) == 2 and shape == needed[::-1]
            hint = (
                ", its transpose; the layout for that is 'in out -> out in'"
                if is_transposed
                else ""
            )
            lines.append(f"{name} needs {tensor} to be {needed}, and it is {shape}{hint}")
    return lines


def _unfit(name: str, leaf: Any, tensors: Iterable[StoredTensor]) -> list[str]:
    """Says why the target's `leaf` cannot take the values of its `tensors`, if it cannot."""
    for tensor in tensors:
        # Integers in place of floats are quantized codes, which a conversion would not decode.
        if tensor.dtype is None or family_of(tensor.dtype) != family_of(leaf.dtype):
            return [f"{name} is {leaf.dtype}, and the file has {tensor.dtype or tensor.code}"]
    if not isinstance(leaf, jax.ShapeDtypeStruct):
        return []
    if jax.dtypes.canonicalize_dtype(leaf.dtype) != leaf.dtype:
        return [f"{name} is {np.dtype(leaf.dtype)}, which needs jax_enable_x64"]
    if (sharding := sharding_of(leaf)) is not None:
        try:
            sharding.shard_shape(leaf.shape)
        except Exception:  # Its class differs between JAX versions.
            return [f"{name} has the shape {leaf.shape}, which its sharding does not divide"]
    return []


def _fold_layers(lines: Iterable[str]) -> list[str]:
    """Joins the lines that differ only in a layer's number, as in "h.{0..11}.ln_1.scale"."""
    groups: dict[tuple[str, ...], list[int]] = collections.defaultdict(list)
    for line in lines:
        if first := _LAYER_NUMBER.search(line):
            parts = re.split(rf"(?<=[._]){int(first[0])}(?=\.)", line)
            groups[tuple(parts)].append(int(first[0]))
        else:
            groups[(line,)].append(0)
    return [_numbers(sorted(set(numbers))).join(parts) for parts, numbers in groups.items()]


def _numbers(numbers: list[int]) -> str:
    if len(numbers) == 1:
        return str(numbers[0])
    if numbers[-1] - numbers[0] == len(numbers) - 1:
        return f"{{{numbers[0]}..{numbers[-1]}}}"
    return f"{{{','.join(map(str, numbers))}}}"


def _suggestion(absent: Mapping[str, list[str]], extra: list[str]) -> list[str]:
    """Proposes a rule for the first missing weight, if the file has a tensor of a like name."""
    for name, lacking in list(absent.items())[:1]:
        for close in difflib.get_close_matches(lacking[0], extra, n=1, cutoff=0.5):
            return [f"Did you mean rename={{{name!r}: {close!r}}}? A * stands for any text."]
    return []
