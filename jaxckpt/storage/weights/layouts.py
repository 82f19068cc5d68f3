"""Relates the axes of one of the model's arrays to those of its tensors in a file.

A layout is written as in einops, the model's side first: "in heads dim -> (heads dim) in". Both
sides are reshapes of the same named axes. An axis that only one side has is spelt out in the names
on the other, as a scanned model's layer axis is in "h.0", "h.1" and so on. A layout only moves
elements, so the same one serves for reading and for writing.
"""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence

import numpy as np

from jaxckpt.errors import ConfigError
from jaxckpt.storage.format.blocks import Region, Shape

Groups = tuple[tuple[str, ...], ...]  # For each axis of an array, the named axes that it merges.
Ranges = Mapping[str, tuple[int, int]]  # The start and stop on each named axis.

_REST = "..."
_GROUP = re.compile(r"\(([^()]*)\)|([^\s()]+)|(\S)")
_AXIS = re.compile(r"([A-Za-z_]\w*)(?:=([1-9]\d*))?")


@dataclasses.dataclass(frozen=True)
class TensorLayout:
    """A layout, applied to one array of the model.

    Attributes:
        ours: The axes of the model's array.
        theirs: The axes of each of its tensors.
        sizes: The length of every named axis.
    """

    ours: Groups
    theirs: Groups
    sizes: Mapping[str, int]

    @property
    def tensor_shape(self) -> Shape:
        """The shape of a tensor in the file."""
        return tuple(math.prod(self.sizes[axis] for axis in group) for group in self.theirs)

    @property
    def split_shape(self) -> Shape:
        """The shape of a tensor with its merged axes apart."""
        return tuple(self.sizes[axis] for axis in _flat(self.theirs))

    def cover(self, region: Region) -> tuple[Region, Ranges]:
        """Widens a region of the model's array until it is a range on each named axis.

        Returns the wider region, and those ranges.
        """
        wider = []
        ranges: dict[str, tuple[int, int]] = {}
        for (start, stop), group in zip(region, self.ours, strict=True):
            inner = math.prod(self.sizes[axis] for axis in group[1:]) or 1
            first, last = start // inner, -(-stop // inner)
            wider.append((first * inner, last * inner))
            ranges |= {axis: (0, self.sizes[axis]) for axis in group[1:]}
            ranges |= dict.fromkeys(group[:1], (first, last))
        return tuple(wider), ranges

    def view(
        self, values: np.ndarray, ranges: Ranges, position: Mapping[str, int]
    ) -> tuple[np.ndarray, Region] | None:
        """Views the part of `values` that belongs to one tensor, with that tensor's order of axes.

        `values` is contiguous, and holds `ranges` of the model's array. `position` has the index
        on each axis that only one side has. Returns the view and its region in a tensor of
        `split_shape`, or None if `values` holds nothing of this tensor.
        """
        ours, theirs = _flat(self.ours), _flat(self.theirs)
        dropped = [axis for axis in ours if axis not in theirs]
        added = [axis for axis in theirs if axis not in ours]
        if not all(position[axis] in range(*ranges[axis]) for axis in dropped):
            return None
        spans = {**ranges, **{axis: (position[axis], position[axis] + 1) for axis in added}}
        axes = [*ours, *added]
        split = values.reshape([spans[axis][1] - spans[axis][0] for axis in axes])
        ordered = split.transpose([axes.index(axis) for axis in (*dropped, *theirs)])
        index: tuple = (*(position[axis] - ranges[axis][0] for axis in dropped), ...)
        return ordered[index], tuple(spans[axis] for axis in theirs)


def resolve(
    text: str, shape: Shape, *, in_their_name: Mapping[str, int], in_our_name: Mapping[str, int]
) -> TensorLayout:
    """Applies the layout `text` to an array of `shape`, or raises a `ConfigError` with the reason.

    `in_their_name` and `in_our_name` have the placeholders that only that name has, each with its
    number of choices, or 0 if it counts. One of the former that `text` lacks is a leading axis.
    """
    sides = (text or "... -> ...").split("->")
    if len(sides) != 2:
        raise ConfigError("a layout has one arrow, as in 'in out -> out in'")
    sizes = {axis: size for axis, size in {**in_our_name, **in_their_name}.items() if size}
    ours, theirs = (_parse(side, sizes) for side in sides)
    ours = (*((axis,) for axis in in_their_name if axis not in _flat(ours)), *ours)
    for side in map(_flat, (ours, theirs)):
        if len(set(side)) < len(side):
            raise ConfigError("one side of the layout names an axis twice")
    only_ours, only_theirs = {*_flat(ours)} - {*_flat(theirs)}, {*_flat(theirs)} - {*_flat(ours)}
    if odd := sorted(only_ours ^ in_their_name.keys() | only_theirs - in_our_name.keys()):
        raise ConfigError(
            f"the axis {odd[0]!r} must be either on both sides of the layout, or on one side and "
            f"as {{{odd[0]}}} in the other side's name"
        )
    has_rest = (_REST,) in ours
    spare = len(shape) - len(ours) + has_rest
    if spare < 0 or (spare and not has_rest):
        raise ConfigError(
            f"it describes {len(ours) - has_rest} axes, and the array has {len(shape)}"
        )
    ours, theirs = _expand(ours, spare), _expand(theirs, spare)
    for group, length in zip(ours, shape, strict=True):
        _infer(group, length, sizes)
    if unknown := [axis for axis in _flat(theirs) if axis not in sizes]:
        raise ConfigError(f"the length of {unknown[0]!r} is unknown; write it as {unknown[0]}=12")
    return TensorLayout(ours, theirs, sizes)


def _parse(side: str, sizes: dict[str, int]) -> Groups:
    """Reads one side of a layout, and adds the lengths that it states to `sizes`."""
    groups: list[tuple[str, ...]] = []
    for merged, single, stray in _GROUP.findall(side):
        if single == _REST:
            groups.append((_REST,))
            continue
        group = []
        for word in (merged or single or stray).split():
            if word == "1":
                continue
            if not (axis := _AXIS.fullmatch(word)):
                raise ConfigError(f"{word!r} is no axis; write names, as in '(heads=12 dim)'")
            if axis[2] and sizes.setdefault(axis[1], int(axis[2])) != int(axis[2]):
                raise ConfigError(f"the axis {axis[1]!r} has two lengths")
            group.append(axis[1])
        groups.append(tuple(group))
    return tuple(groups)


def _expand(groups: Groups, count: int) -> Groups:
    """Replaces the ellipsis with `count` axes, under names that no user's axis can have."""
    rest = [(str(index),) for index in range(count)]
    return tuple(one for group in groups for one in (rest if group == (_REST,) else [group]))


def _infer(group: Sequence[str], length: int, sizes: dict[str, int]) -> None:
    """Adds to `sizes` the one axis of `group` that it lacks, so that they make up `length`."""
    unknown = [axis for axis in group if axis not in sizes]
    if len(unknown) > 1:
        raise ConfigError(f"the length of {unknown[0]!r} is unknown; write it as {unknown[0]}=12")
    known = math.prod(sizes.get(axis, 1) for axis in group)
    if length % known or (not unknown and known != length):
        raise ConfigError(f"an axis of length {length} cannot be ({' '.join(group) or 1})")
    sizes |= dict.fromkeys(unknown, length // known)


def _flat(groups: Groups) -> list[str]:
    return [axis for group in groups for axis in group]
