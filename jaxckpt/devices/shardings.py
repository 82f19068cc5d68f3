"""Works out the shardings of what a step adds to a model, and holds arrays to them."""

import math
from collections.abc import Collection, Iterable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxckpt.types import PyTree, Value

# The mesh axes of each of an array's dimensions.
Axes = tuple[tuple[str, ...], ...]


def axes_of(x: Value) -> Axes:
    spec = x.sharding.spec if isinstance(x.sharding, NamedSharding) else ()
    return _padded(spec, len(x.shape))


def spec_of(axes: Iterable[Iterable[str]]) -> PartitionSpec:
    return PartitionSpec(*(tuple(names) or None for names in axes))


def without(spec: PartitionSpec, dropped: Collection[str]) -> PartitionSpec:
    def entry(names: Any) -> Any:
        if names is None or names is PartitionSpec.UNCONSTRAINED:
            return names
        return tuple(name for name in _padded([names], 1)[0] if name not in dropped) or None

    return PartitionSpec(*map(entry, spec))


def axes_in(tree: PyTree) -> set[str]:
    return {name for x in jax.tree.leaves(tree) for names in axes_of(x) for name in names}


def shard_size(x: Value) -> int:
    """The number of elements of an abstract array that one device holds."""
    sharding = getattr(x, "sharding", None)
    return math.prod(x.shape if sharding is None else sharding.shard_shape(x.shape))


def tree_bytes(tree: PyTree) -> int:
    """The bytes on one device."""
    return sum(shard_size(x) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def is_on_host(x: Value) -> bool:
    """Tells whether an array's sharding names the host's memory, and not its devices' own."""
    kind = getattr(getattr(x, "sharding", None), "memory_kind", None)
    return kind in ("pinned_host", "unpinned_host")


def constrain(x: Value, spec: PartitionSpec) -> Any:
    """`x`, sharded as `spec` says on the current mesh, whatever the types of its axes."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.explicit_axes:
        x = jax.reshard(x, without(spec, mesh.auto_axes))
    if mesh.auto_axes:
        x = jax.lax.with_sharding_constraint(x, without(spec, mesh.explicit_axes))
    return x


def constrain_like(tree: PyTree, like: PyTree) -> Any:
    return jax.tree.map(lambda x, y: constrain(x, spec_of(axes_of(y))), tree, like)


def sharded_over(x: Value, names: Iterable[str]) -> Any:
    """The abstract `x`, sharded on these mesh axes too, as far as they divide a dimension."""
    for name in names:
        axes, shard = list(axes_of(x)), x.sharding.shard_shape(x.shape)
        divisible = [i for i, n in enumerate(shard) if n % x.sharding.mesh.shape[name] == 0]
        if divisible:
            # The longest is seldom the one that a scan over layers slices.
            axes[max(divisible, key=shard.__getitem__)] += (name,)
            x = x.update(sharding=NamedSharding(x.sharding.mesh, spec_of(axes)))
    return x


def _padded(spec: Iterable[Any], rank: int) -> Axes:
    axes = tuple(() if s is None else (s,) if isinstance(s, str) else tuple(s) for s in spec)
    return axes + ((),) * (rank - len(axes))
