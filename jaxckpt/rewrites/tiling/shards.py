"""Turns the shards of a region's arrays into leading dimensions, and joins them again.

XLA's partitioner gathers a weight where it is read and reduces a gradient where it is made, which
in a loop means in every tile. Under a `vmap` over the shards, whose mapped dimension lies on the
mesh, each device has sums of its own. Nothing is then left to send until the loop is over.
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding

from jaxckpt.devices.shardings import spec_of
from jaxckpt.ir.axes.analysis import Axes
from jaxckpt.ir.axes.loop import reduced
from jaxckpt.ir.axes.states import Mapped, Reduced, State
from jaxckpt.ir.program import MeshAxis, Program, Split
from jaxckpt.rewrites.tiling import cuts
from jaxckpt.types import PyTree, Value


@dataclasses.dataclass(frozen=True)
class ShardedAxis:
    """An axis of a region that the mesh axes `over` divide.

    As in XLA, all shards have one length, and the last is padded if the axis is too short for that.
    """

    axes: Axes
    over: tuple[MeshAxis, ...]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(axis.name for axis in self.over)

    @property
    def count(self) -> int:
        """The number of shards."""
        return math.prod(axis.size for axis in self.over)

    @property
    def own(self) -> int:
        """The number of slices in a shard."""
        return -(-self.axes.length // self.count)

    @property
    def padding(self) -> int:
        """The number of slices that the last shard lacks."""
        return self.own * self.count - self.axes.length

    @property
    def common(self) -> int:
        """The number of slices that every shard has."""
        return self.own - self.padding

    def unstacked(self, x: Value, dim: int, inner: int) -> Value:
        """Joins the shards along the first dimension of `x` into dimension `dim` of the rest."""
        before, size, after = x.shape[1 : dim + 1], x.shape[dim + 1], x.shape[dim + 2 :]
        outer = size // (self.own * inner)
        x = jnp.moveaxis(x.reshape(self.count, *before, outer, -1, *after), 0, dim + 1)
        x = x.reshape(*before, outer, -1, *after)
        x = lax.slice_in_dim(x, 0, self.axes.length * inner, axis=dim + 1) if self.padding else x
        return x.reshape(*before, -1, *after)

    def stacked(self, x: Value, dim: int, inner: int) -> Value:
        """Cuts dimension `dim` of `x` into its shards, and stacks them along a new first one."""
        before, after = x.shape[:dim], x.shape[dim + 1 :]
        outer = x.shape[dim] // (self.axes.length * inner)
        if self.padding:
            x = x.reshape(*before, outer, -1, *after)
            x = jnp.pad(x, [(0, self.padding * inner * (d == dim + 1)) for d in range(x.ndim)])
        x = jnp.moveaxis(x.reshape(*before, outer, self.count, -1, *after), dim + 1, 0)
        return x.reshape(self.count, *before, -1, *after)


@dataclasses.dataclass(frozen=True)
class RegionShards:
    """The axes along which each device runs its own part of a region.

    A stacked array has a leading dimension for some of the `axes`, in their order. Methods take an
    array's state along each of the `axes`, and the `split` that is predicted for the whole array.
    """

    mesh: AbstractMesh
    axes: Sequence[ShardedAxis]

    @property
    def names(self) -> tuple[str, ...]:
        """The names of all mesh axes that the shards lie on."""
        return tuple(name for axis in self.axes for name in axis.names)

    def gathers(self, sources: Sequence[int]) -> dict[int, set[str]]:
        """Maps the source of each of the region's inputs to the mesh axes that it is whole on."""
        found: dict[int, set[str]] = {v: set() for v in sources}
        for axis in self.axes:
            for v, state in zip(sources, cuts.input_states(axis.axes), strict=True):
                found[v].update(() if state else axis.names)
        return found

    def pinned(self, x: Value, split: Split) -> Value:
        """Constrains a whole array to its predicted sharding."""
        return self._constrained(x, [[axis.name for axis in axes] for axes in split])

    def stacked(self, x: Value, states: Sequence[State], split: Split) -> Value:
        """Stacks an array's shards along the axes that it has, and gathers it along the others."""
        leading: list[ShardedAxis] = []
        for axis, state in zip(self.axes[::-1], states[::-1], strict=True):
            if isinstance(state, Mapped):
                x = axis.stacked(x, state.dim + len(leading), state.inner)
                leading.insert(0, axis)
        return self._on_devices(x, leading, split)

    def joined(self, x: Value, states: Sequence[State], split: Split) -> Value:
        """Makes a whole array of a result of `map`, whose parts it reduces in their own dtype."""
        x = self._on_devices(x, self.axes, split)
        if partial := {i: s for i, s in enumerate(states) if isinstance(s, Reduced)}:
            (state,) = set(partial.values())  # Reductions of two kinds would mix an axis.
            x = reduced(x, state, tuple(partial))
        mapped = [(a, s) for a, s in zip(self.axes, states, strict=True) if isinstance(s, Mapped)]
        for later, (axis, along) in zip(reversed(range(len(mapped))), mapped, strict=True):
            x = axis.unstacked(x, along.dim + later, along.inner)
        return self.pinned(x, split)

    def map(
        self,
        fn: Callable[[list[Value], list[Value]], PyTree],
        arrays: list[Value],
        states: Sequence[Sequence[State]],
    ) -> PyTree:
        """Calls `fn(starts, shares)` for each shard of the stacked `arrays`.

        `starts` has the position of the shard's first slice along each of the `axes`.
        """
        for i, axis in reversed(list(enumerate(self.axes))):
            of_starts = [0 if other is axis else None for other in self.axes]
            of_arrays = [0 if isinstance(along[i], Mapped) else None for along in states]
            fn = jax.vmap(fn, (of_starts, of_arrays), spmd_axis_name=axis.names)
        starts = [
            self._constrained(lax.iota(np.int32, axis.count) * np.int32(axis.own), [axis.names])
            for axis in self.axes
        ]
        return fn(starts, arrays)

    def _on_devices(self, x: Value, leading: Sequence[ShardedAxis], split: Split) -> Value:
        """Puts the leading dimensions on their mesh axes, which then shard no other dimension."""
        others = ([a.name for a in axes if a.name not in self.names] for axes in split)
        return self._constrained(x, [*(axis.names for axis in leading), *others])

    def _constrained(self, x: Value, names: Sequence[Sequence[str]]) -> Value:
        return lax.with_sharding_constraint(x, NamedSharding(self.mesh, spec_of(names)))


def shards_of(
    program: Program, largest: int, dim: int, tiled: Axes, needs_grad: Collection[int]
) -> RegionShards | None:
    """Finds the axes along which the devices can run a region's tiles apart, if there are any.

    They are the tiled one if it is sharded, which comes last, and those that shard the data. An
    axis that the region mixes is left to the partitioner, and so is a mesh with explicit axes.

    Args:
        largest: The region's largest value.
        dim: The dimension of that value which the tiles cut.
        tiled: The result of following that dimension through the region's `program`.
        needs_grad: The positions of the outputs that a gradient flows through.
    """
    mesh, split = jax.sharding.get_abstract_mesh(), program.split(largest)
    if mesh.explicit_axes or not mesh.auto_axes:
        return None
    # A constraint may bring the same mesh axis to the largest value without the mark.
    ends = (program.split(v) for v in (largest, *program.inputs))
    leading = {axis.name for end in ends for axes in end for axis in axes if axis.leading}
    found = [ShardedAxis(tiled, split[dim])] if split[dim] else []
    for other, over in enumerate(split):
        if other == dim or leading.isdisjoint(axis.name for axis in over):
            continue
        try:
            axis = ShardedAxis(cuts.follow(program, largest, other, may_be_sharded=True), over)
            cuts.require_joinable(axis.axes, needs_grad)
        except cuts.NotTileable:
            continue
        taken = (tiled, *(x.axes for x in found))
        if not axis.padding and not any(_share_a_dimension(axis.axes, x) for x in taken):
            found.insert(0, axis)
    return RegionShards(mesh, found) if found else None


def _share_a_dimension(one: Axes, other: Axes) -> bool:
    """Tells whether an input or an output has both axes in one dimension, as after a reshape."""
    ends = ([*cuts.input_states(axes), *axes.wanted] for axes in (one, other))
    return any(
        isinstance(a, Mapped) and isinstance(b, Mapped) and a.dim == b.dim
        for a, b in zip(*ends, strict=True)
    )
