"""Reads and sets the shardings of arrays, on automatic and explicit mesh axes alike.

A step adds arrays of its own to the user's, such as accumulators. Each needs a sharding, or the
compiler may replicate it on every device.
"""

import math
from collections.abc import Collection, Iterable
from typing import Any

import jax
import numpy as np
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


def sharded_over(x: Value, names: Iterable[str], but: Collection[int] = ()) -> Any:
    """Shards the abstract array `x` over the mesh axes `names` too, where they divide evenly.

    Each axis goes to the longest dimension that it divides, other than those in `but`. It is left
    out if there is none.
    """
    for name in names:
        axes, shard = list(axes_of(x)), _shard_shape(x)
        size = x.sharding.mesh.shape[name]
        divisible = [i for i, n in enumerate(shard) if n % size == 0 and i not in but]
        if divisible:
            # The longest dimension is seldom the one that a scan over layers slices.
            axes[max(divisible, key=shard.__getitem__)] += (name,)
            x = x.update(sharding=NamedSharding(x.sharding.mesh, spec_of(axes)))
    return x


def moved_to(x: Value, like: Value) -> Any:
    """Puts `x` on the sharding of the abstract array `like`, also across processes."""
    if getattr(x, "sharding", None) == like.sharding:
        return x
    if not like.sharding.is_fully_addressable and getattr(x, "is_fully_addressable", True):
        # Each process has the whole array, and hands its own devices their shards.
        if jax.dtypes.issubdtype(jax.typeof(x).dtype, jax.dtypes.prng_key):
            data = moved_to(jax.random.key_data(x), like)
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
        if not jax.typeof(x).weak_type:
            return jax.make_array_from_callback(x.shape, like.sharding, np.asarray(x).__getitem__)
    return jax.device_put(x, like.sharding)


def copied_to(x: Value, like: Value) -> Any:
    """Works as `moved_to` does, and shares no buffer with `x`."""
    return jax.device_put(moved_to(x, like), like.sharding, may_alias=False)


def taken_to(x: Value, like: Value) -> Any:
    """Works as `moved_to` does, and frees `x`, so that the array does not exist twice."""
    if not isinstance(x, jax.Array):
        return moved_to(x, like)
    moved = jax.block_until_ready(copied_to(x, like))
    x.delete()
    return moved


def lies_like(x: Value, like: Value) -> bool:
    """Tells whether `x` is on the mesh of the abstract array `like`, and sharded as that is."""
    own, wanted = getattr(x, "sharding", None), like.sharding
    if own == wanted or not isinstance(own, NamedSharding):
        return own == wanted
    return (
        own.mesh == wanted.mesh
        and axes_of(x) == axes_of(like)
        and is_on_host(x) == is_on_host(like)
    )


def _shard_shape(x: Value) -> tuple[int, ...]:
    return x.sharding.shard_shape(x.shape) if getattr(x, "sharding", None) else x.shape


def _names_in(entry: Any) -> tuple[str, ...]:
    """Returns the mesh axes in one entry of a `PartitionSpec`: None, a name or several names."""
    return () if entry is None else (entry,) if isinstance(entry, str) else tuple(entry)
