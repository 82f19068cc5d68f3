"""Reads and sets the shardings of arrays, on automatic and explicit mesh axes alike.

A step adds arrays of its own to the user's, such as accumulators. Each needs a sharding, or the
compiler may replicate it on every device.
"""

import math
from collections.abc import Collection, Iterable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxckpt.types import PyTree, Value

# The mesh axes of each of an array's dimensions.
Axes = tuple[tuple[str, ...], ...]


def axes_of(x: Value) -> Axes:
    """Returns, for each dimension of `x`, the names of the mesh axes that it is sharded over."""
    spec = x.sharding.spec if isinstance(x.sharding, NamedSharding) else ()
    return tuple(map(_names_in, spec)) + ((),) * (len(x.shape) - len(spec))


def spec_of(axes: Iterable[Iterable[str]]) -> PartitionSpec:
    """Builds a `PartitionSpec` from the mesh axes of each dimension. It inverts `axes_of`."""
    return PartitionSpec(*(tuple(names) or None for names in axes))


def without(spec: PartitionSpec, dropped: Collection[str]) -> PartitionSpec:
    """Returns `spec` with the mesh axes in `dropped` taken out of each dimension."""

    def entry(names: Any) -> Any:
        if names is PartitionSpec.UNCONSTRAINED:
            return names
        return tuple(name for name in _names_in(names) if name not in dropped) or None

    return PartitionSpec(*map(entry, spec))


def axes_in(tree: PyTree) -> set[str]:
    """Returns the mesh axes over which any array in `tree` is sharded."""
    return {name for x in jax.tree.leaves(tree) for names in axes_of(x) for name in names}


def tree_bytes(tree: PyTree) -> int:
    """Returns the bytes that the arrays in `tree`, abstract or not, take on one device."""
    return sum(math.prod(_shard_shape(x)) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def is_on_host(x: Value) -> bool:
    """Tells whether an array's sharding names the host's memory, and not its devices' own."""
    kind = getattr(getattr(x, "sharding", None), "memory_kind", None)
    return kind in ("pinned_host", "unpinned_host")


def constrain(x: Value, spec: PartitionSpec) -> Any:
    """Returns `x` sharded as `spec` on the current mesh, whatever the types of its axes."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.explicit_axes:
        x = jax.reshard(x, without(spec, mesh.auto_axes))
    if mesh.auto_axes:
        x = jax.lax.with_sharding_constraint(x, without(spec, mesh.explicit_axes))
    return x


def constrain_like(tree: PyTree, like: PyTree) -> Any:
    """Shards each array in `tree` as the matching array in `like` is sharded."""
    return jax.tree.map(lambda x, y: constrain(x, spec_of(axes_of(y))), tree, like)


def sharded_over(x: Value, names: Iterable[str]) -> Any:
    """Shards the abstract array `x` over the mesh axes `names` too, where they divide evenly.

    Each axis goes to the longest dimension that it divides, and is left out if there is none.
    """
    for name in names:
        axes, shard = list(axes_of(x)), _shard_shape(x)
        divisible = [i for i, n in enumerate(shard) if n % x.sharding.mesh.shape[name] == 0]
        if divisible:
            # The longest dimension is seldom the one that a scan over layers slices.
            axes[max(divisible, key=shard.__getitem__)] += (name,)
            x = x.update(sharding=NamedSharding(x.sharding.mesh, spec_of(axes)))
    return x


def _shard_shape(x: Value) -> tuple[int, ...]:
    return x.sharding.shard_shape(x.shape) if getattr(x, "sharding", None) else x.shape


def _names_in(entry: Any) -> tuple[str, ...]:
    """Returns the mesh axes in one entry of a `PartitionSpec`: None, a name or several names."""
    return () if entry is None else (entry,) if isinstance(entry, str) else tuple(entry)
