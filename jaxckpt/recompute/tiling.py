"""`tiled` runs a function of independent rows a tile at a time, and recomputes each tile.

The planner's tiles are cut from a traced program. These call the user's function on each tile, in a
`scan` that JAX differentiates, so they work under any transformation and need no analysis.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxckpt import checks
from jaxckpt.errors import ConfigError
from jaxckpt.ir.axes.loop import wide
from jaxckpt.models.calls import trace_call
from jaxckpt.recompute.layers import TILED_SCOPE
from jaxckpt.recompute.rebuild import Recomputer
from jaxckpt.types import PyTree


def tiled(
    fn: Callable[..., Any],
    *,
    size: int,
    in_axes: PyTree = 0,
    out_axes: PyTree = None,
    reduce: str | None = None,
) -> Callable[..., Any]:
    """Runs `fn` on `size` rows at a time, and recomputes each tile in the backward pass.

    Only one tile's activations are ever in memory. That suits a loss head, an MLP or attention's
    queries, where one tensor is far larger than the inputs and results. Unlike `jax.vmap`, `fn`
    sees the tiled axis. The last tile may be shorter.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> def total_loss(hidden, weights):
        ...     return jax.nn.logsumexp(hidden @ weights, axis=-1).sum()
        >>> head = tiled(total_loss, size=4, in_axes=(0, None), reduce="sum")
        >>> hidden, weights = jnp.ones((10, 8)), jnp.ones((8, 100))
        >>> bool(jnp.allclose(head(hidden, weights), total_loss(hidden, weights)))
        True

    Args:
        fn: A function whose rows do not depend on each other, and which changes no state.
        size: The number of rows in a tile.
        in_axes: The axis to tile in each positional argument, or None, as for `jax.vmap`.
            Keyword arguments go to every tile whole.
        out_axes: The axis along which the tiles' results are joined: a number, or a prefix tree of
            them. By default it is the axis of the first tiled argument.
        reduce: "sum" adds the tiles' results, in float32 or wider, instead of joining them.
    """
    size = checks.whole_number("size", size, minimum=1)
    checks.one_of("reduce", reduce, (None, "sum"))
    if not callable(fn):
        raise ConfigError(f"tiled takes a function, not {fn!r}.")
    if reduce and out_axes is not None:
        raise ConfigError('out_axes has no meaning with reduce="sum". Leave one of them out.')

    @functools.wraps(fn, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        leaves, treedef = jax.tree.flatten(args)
        axes = _axes("in_axes", tuple(in_axes) if isinstance(in_axes, list) else in_axes, args)
        cut = {i: axis for i, axis in enumerate(axes) if axis is not None}
        length = _length(leaves, cut)

        def tile(parts: Sequence[Any]) -> Any:
            given = dict(zip(cut, parts, strict=True))
            own = jax.tree.unflatten(treedef, (given.get(i, x) for i, x in enumerate(leaves)))
            call = trace_call(fn, own, kwargs)
            if call.changes_state:
                raise ConfigError(
                    "tiled's function changes a module's state, such as a dropout stream, which "
                    "all tiles would share. Apply that layer outside, or tile an array of keys."
                )
            return call.finish(Recomputer(call.program)(call.arrays, ()))

        if length <= size:
            return tile([leaves[i] for i in cut])
        with jax.named_scope(TILED_SCOPE):
            stacked, last = _split([leaves[i] for i in cut], list(cut.values()), size)
            if reduce:
                return _summed(tile, stacked, last, is_short=length % size > 0)
            along = next(iter(cut.values())) if out_axes is None else out_axes
            return _joined(tile, stacked, last if length % size else [], along, size)

    return wrapped


def _split(arrays: list[Any], axes: list[int], size: int) -> tuple[list[Any], list[Any]]:
    """Returns each array's full tiles, stacked, and its shorter last tile or else all of it."""
    stacked, last = [], []
    for x, axis in zip(map(jnp.asarray, arrays), axes, strict=True):
        axis %= x.ndim
        count, rest = divmod(x.shape[axis], size)
        shape = (*x.shape[:axis], count, size, *x.shape[axis + 1 :])
        part = lax.slice_in_dim(x, 0, count * size, axis=axis) if rest else x
        stacked.append(jnp.moveaxis(part.reshape(shape), axis, 0))
        last.append(lax.slice_in_dim(x, count * size, None, axis=axis) if rest else x)
    return stacked, last


def _summed(tile: Callable[..., Any], stacked: list[Any], last: list[Any], is_short: bool) -> Any:
    """Adds up the tiles' results. Unless it `is_short`, `last` only serves to check shapes."""
    fn = jax.checkpoint(tile, prevent_cse=False)  # The scan keeps the two passes apart already.
    like = jax.eval_shape(lambda xs: fn([x[0] for x in xs]), stacked)
    if jax.tree.map(jnp.shape, jax.eval_shape(tile, last)) != jax.tree.map(jnp.shape, like):
        raise ConfigError(
            'With reduce="sum", the shape of the result must not depend on the number of '
            "rows. Sum over the rows inside the function, or leave reduce out."
        )

    def empty(x: jax.ShapeDtypeStruct) -> jax.Array:
        return jnp.zeros(x.shape, jnp.int32 if x.dtype == bool else wide(x.dtype))

    def add(total: PyTree, part: Any) -> Any:
        return jax.tree.map(lambda t, x: t + x.astype(t.dtype), total, part)

    total, _ = lax.scan(lambda t, xs: (add(t, fn(xs)), None), jax.tree.map(empty, like), stacked)
    if is_short:
        total = add(total, jax.checkpoint(tile)(last))
    return jax.tree.map(lambda t, x: t if x.dtype == bool else t.astype(x.dtype), total, like)


def _joined(
    tile: Callable[..., Any], stacked: list[Any], last: list[Any], out_axes: PyTree, size: int
) -> Any:
    """Joins the tiles' results along `out_axes`. `last` is the shorter last tile, or empty."""
    fn = jax.checkpoint(tile, prevent_cse=False)
    _, results = lax.scan(lambda _, xs: (None, fn(xs)), None, stacked)
    axes = _axes("out_axes", out_axes, results)
    joined = [_unstack(*pair, size) for pair in zip(jax.tree.leaves(results), axes, strict=True)]
    if last:
        short = jax.tree.leaves(jax.checkpoint(tile)(last))
        joined = [jnp.concatenate(p[:2], p[2]) for p in zip(joined, short, axes, strict=True)]
    return jax.tree.unflatten(jax.tree.structure(results), joined)


def _unstack(y: jax.Array, axis: int | None, size: int) -> jax.Array:
    shape = y.shape[1:]
    if axis is None or not -len(shape) <= axis < len(shape) or shape[axis] != size:
        raise ConfigError(
            f"A tile of {size} rows gave a result of shape {shape}, which cannot be "
            f'joined along axis {axis}. Set out_axes, or pass reduce="sum" to add the results.'
        )
    axis %= len(shape)
    return jnp.moveaxis(y, 0, axis).reshape(*shape[:axis], -1, *shape[axis + 1 :])


def _axes(name: str, prefix: PyTree, tree: PyTree) -> list[int | None]:
    """Returns an axis for each leaf of `tree`, from the prefix tree that is argument `name`."""
    treedef: Any
    try:
        axes, treedef = jax.tree.flatten(prefix, is_leaf=lambda axis: axis is None)
        parts = treedef.flatten_up_to(tree)
    except (ValueError, TypeError) as error:
        raise ConfigError(f"{name}={prefix!r} does not match the values. {error}") from None
    if not all(axis is None or type(axis) is int for axis in axes):
        raise ConfigError(f"{name} must hold whole numbers or None, not {prefix!r}.")
    return [axis for axis, part in zip(axes, parts, strict=True) for _ in jax.tree.leaves(part)]


def _length(leaves: list[Any], axes: dict[int, int]) -> int:
    """Returns the length that all tiled axes must share. `axes` is keyed by a leaf's position."""
    lengths = set()
    for i, axis in axes.items():
        shape = getattr(leaves[i], "shape", ())
        if not -len(shape) <= axis < len(shape):
            raise ConfigError(
                f"in_axes asks for axis {axis} of an argument of shape {shape}. Give None for an "
                "argument that every tile takes whole."
            )
        lengths.add(shape[axis])
    if len(lengths) != 1:
        found = f"lengths {sorted(lengths)}" if lengths else "no axis"
        raise ConfigError(
            f"in_axes must select axes of one length, but selects {found}. Give None for an "
            "argument that every tile takes whole."
        )
    return lengths.pop()
