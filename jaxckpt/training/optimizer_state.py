"""Works out how an optimizer's state is sharded, and reads one that was made elsewhere."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from jaxckpt.devices.shardings import Axes, axes_of, spec_of
from jaxckpt.errors import ConfigError
from jaxckpt.models.paths import Path, named_leaves, show
from jaxckpt.types import Arrays, OptState, PyTree, Value


def sharded_like_params(opt_state: OptState, params: Arrays) -> Any:
    """Shards each array of an abstract `opt_state` like the parameter that it belongs to.

    Optax stores whatever it keeps for a parameter under that parameter's own path.
    """
    owners = {path: x for path, x, _ in named_leaves(params)}
    sharding = next(iter(owners.values())).sharding

    def placed(path: Path, x: Value) -> Any:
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


def in_form_of(given: PyTree, forms: Sequence[OptState]) -> tuple[int, OptState]:
    """Returns the index of the first form with the arrays of `given`, and them in its structure.

    The state of an `nnx.Optimizer` or of linen's `TrainState` has the same names in other boxes.
    """

    def by_name(tree: PyTree) -> dict[Path, Value]:
        return {tuple(k for k in path if k != "params"): x for path, x, _ in named_leaves(tree)}

    arrays = by_name(given)
    have = {path: list(np.shape(x)) for path, x in arrays.items()}
    for i, form in enumerate(forms):
        want = {path: list(x.shape) for path, x in by_name(form).items()}
        if have == want and len(have) == len(jax.tree.leaves(form)):
            return i, jax.tree.unflatten(jax.tree.structure(form), [arrays[path] for path in want])
    path = next((path for path in want | have if have.get(path) != want.get(path)), ())
    raise ConfigError(
        f"opt_state has {have.get(path, 'nothing')} at {show(path)}, and this optimizer's has "
        f"{want.get(path, 'nothing')}. Give make_train_step the optimizer and the wrt= that it was "
        "made for."
    )


def _owner(path: Path, owners: dict[Path, Any]) -> Any:
    """Returns the parameter whose path ends `path`. One name may follow, as in `kernel/codes`."""
    endings = (ending[i:] for i in range(len(path) + 1) for ending in (path, path[:-1]))
    return next((owners[ending] for ending in endings if ending in owners), None)


def _inherited(shape: tuple[int, ...], owner: Any) -> Axes:
    """Returns the mesh axes that an array of `shape` takes over from its parameter `owner`.

    A history adds dimensions in front, and 8-bit scales shorten one. A factor is replicated.
    """
    extra = -1 if owner is None else len(shape) - len(owner.shape)
    if extra < 0:
        return ()
    sizes = owner.sharding.mesh.shape
    return ((),) * extra + tuple(
        names if n % math.prod(sizes[name] for name in names) == 0 else ()
        for n, names in zip(shape[extra:], axes_of(owner), strict=True)
    )
