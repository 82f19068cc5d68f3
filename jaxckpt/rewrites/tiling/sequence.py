"""Notes how the sequence of an attention is sharded, and pins its ends to those shardings.

A softmax mixes the keys, so attention cannot run on each device's own tokens. Its operands move to
a layout in which it can (see `trade` and `stripes`), and its result moves back. Both sides of each
move are stated, or XLA would spread the inner layout to the rest of the model.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Self

import jax
import numpy as np
from jax import lax

from jaxckpt.devices.shardings import spec_of, without
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import MeshAxis, Program, Split, byte_size, is_float
from jaxckpt.rewrites.tiling.masks.terms import LAYOUT
from jaxckpt.rewrites.tiling.regions import Region
from jaxckpt.types import Aval, Value


@dataclasses.dataclass(frozen=True, eq=False)
class ShardedSequence:
    """The automatic mesh `axes` that shard the queries or the keys of the attention in `region`."""

    region: Region
    axes: tuple[MeshAxis, ...]

    @classmethod
    def of(cls, region: Region, scores: int, dims: Sequence[int]) -> Self | None:
        """Returns the sharding of the dimensions `dims` of the value `scores`, if they have one.

        An explicit axis is a part of each array's type, which no rewrite may change, so it gives
        None as well.
        """
        split = region.graph.program.split(scores)
        axes = tuple(axis for dim in dims for axis in split[dim])
        automatic = jax.sharding.get_abstract_mesh().auto_axes
        return cls(region, axes) if axes and all(x.name in automatic for x in axes) else None

    @property
    def devices(self) -> int:
        return shard_count([self.axes])

    def home(self, v: int) -> Split:
        """Returns the sharding that the region's value `v` has in the rest of the model."""
        return self.region.graph.program.split(v)

    def taken_off(self, split: Split) -> Split:
        """Returns a sharding without the sequence's mesh axes."""
        names = {axis.name for axis in self.axes}
        return tuple(tuple(axis for axis in axes if axis.name not in names) for axes in split)

    def put_on(self, split: Split, dim: int) -> Split:
        """Returns a sharding in which the sequence's mesh axes divide `dim`, after any others."""
        others = self.taken_off(split)
        return tuple(axes + self.axes if d == dim else axes for d, axes in enumerate(others))

    def unsharded(self, program: Program) -> Program:
        """Returns a part of the region with only the other mesh axes in its shardings."""
        splits = {v: self.taken_off(split) for v, split in program.splits.items()}
        return dataclasses.replace(program, splits=splits)

    def entering(self, x: Value, v: int, split: Split) -> Value:
        """Moves `x`, the region's operand `v`, to `split`. Its gradient takes the way back."""
        if split == self.home(v):
            return pinned(x, split)
        if (narrow := self._narrowest(v)) == x.dtype:
            return pinned(pinned(x, self.home(v)), split)
        return pinned(pinned(x.astype(narrow), self.home(v)), split).astype(x.dtype)

    def leaving(self, result: Value) -> Value:
        """Moves the region's result to where the rest of the model has it."""
        return pinned(result, self.home(self.region.outputs[0]))

    def around(
        self, attend: Callable[..., Sequence[Value]], args: Sequence[Value], values: Sequence[int]
    ) -> list[Value]:
        """Runs `attend` with its `args`, the region's `values`, and its first result held in place.

        That suits passes which move the data themselves.
        """
        return [self.leaving(attend(*map(pinned, args, map(self.home, values)))[0])]

    def moved_bytes(self, v: int, split: Split) -> float:
        """Returns what a device receives to move the region's value `v` to or from `split`."""
        if split == self.home(v):
            return 0
        aval = self.region.graph.program.avals[v].update(dtype=self._narrowest(v))
        return max(received_bytes(aval, x, self.devices) for x in (split, self.home(v)))

    def _narrowest(self, v: int) -> np.dtype:
        """Returns the dtype that a value had before it was cast up, which holds it exactly."""
        program = self.region.graph.program
        own = program.avals[v]
        while (node := program.makers.get(v)) and node.is_a(*LAYOUT, Op.CAST):
            source = program.avals[v := node.inputs[0]]
            if source.dtype != own.dtype:
                is_narrower = 2 <= source.dtype.itemsize < own.dtype.itemsize
                is_widened = is_narrower and is_float(source) and is_float(own)
                return source.dtype if is_widened else own.dtype
        return own.dtype


def pinned(x: Value, split: Split) -> Value:
    """Constrains an array, and its gradient, to a sharding on the automatic axes of the mesh."""
    if not split:
        return x
    spec = spec_of([axis.name for axis in axes] for axes in split)
    explicit = jax.sharding.get_abstract_mesh().explicit_axes
    return lax.with_sharding_constraint(x, without(spec, explicit))


def shard_count(split: Sequence[Sequence[MeshAxis]]) -> int:
    """Counts the parts into which a sharding divides an array."""
    return math.prod(axis.size for axes in split for axis in axes)


def received_bytes(aval: Aval, split: Split, devices: int) -> float:
    """Returns the bytes of one shard that come from the others, if all `devices` give alike."""
    return byte_size(aval) / shard_count(split) * (devices - 1) / devices
