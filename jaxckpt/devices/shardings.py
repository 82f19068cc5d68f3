"""Works out the shardings of what a step adds to a model, and holds arrays to them."""

import math
from collections.abc import Collection, Iterable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxckpt.models.paths import Path, named_leaves

# The mesh axes of each of an array's dimensions.
Axes = tuple[tuple[str, ...], ...]


def axes_of(x: Any) -> Axes:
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


def axes_in(tree: Any) -> set[str]:
    return {name for x in jax.tree.leaves(tree) for names in axes_of(x) for name in names}


def shard_size(x: Any) -> int:
    """The number of elements of an abstract array that one device holds."""
    sharding = getattr(x, "sharding", None)
    return math.prod(x.shape if sharding is None else sharding.shard_shape(x.shape))


def tree_bytes(tree: Any) -> int:
    """The bytes on one device."""
    return sum(shard_size(x) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def constrain(x: Any, spec: PartitionSpec) -> Any:
    """`x`, sharded as `spec` says on the current mesh, whatever the types of its axes."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.explicit_axes:
        x = jax.reshard(x, without(spec, mesh.auto_axes))
    if mesh.auto_axes:
        x = jax.lax.with_sharding_constraint(x, without(spec, mesh.explicit_axes))
    return x


def constrain_like(tree: Any, like: Any) -> Any:
    return jax.tree.map(lambda x, y: constrain(x, spec_of(axes_of(y))), tree, like)


def following(opt_state: Any, params: Any) -> Any:
    """The abstract `opt_state`, with each array sharded like the parameter that it belongs to.

    Optax stores whatever it keeps for a parameter under that parameter's own path.
    """
    owners = {path: x for path, x, _ in named_leaves(params)}
    sharding = next(iter(owners.values())).sharding

    def placed(path: Path, x: Any) -> Any:
        if not isinstance(sharding, NamedSharding):
            return x.update(sharding=sharding, weak_type=False)
        if sharding.mesh.are_all_axes_explicit:  # The optimizer's own types say it already.
            axes = axes_of(x)
        else:
            axes = _inherited(x.shape, _owner(path, owners))
        named = NamedSharding(sharding.mesh, spec_of(axes))
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=named)

    leaves = (placed(path, x) for path, x, _ in named_leaves(opt_state))
    return jax.tree.unflatten(jax.tree.structure(opt_state), leaves)


def spread(x: Any, names: Iterable[str]) -> Any:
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


def _owner(path: Path, owners: dict[Path, Any]) -> Any:
    """The parameter whose path `path` ends in. One more name may follow, as in `kernel/codes`."""
    endings = (ending[i:] for i in range(len(path) + 1) for ending in (path, path[:-1]))
    return next((owners[ending] for ending in endings if ending in owners), None)


def _inherited(shape: tuple[int, ...], owner: Any) -> Axes:
    """A history adds dimensions in front, and 8-bit scales shorten one. A factor is replicated."""
    extra = -1 if owner is None else len(shape) - len(owner.shape)
    if extra < 0:
        return ()
    sizes = owner.sharding.mesh.shape
    return ((),) * extra + tuple(
        names if n % math.prod(sizes[name] for name in names) == 0 else ()
        for n, names in zip(shape[extra:], axes_of(owner), strict=True)
    )
