"""`tiled`: a row-wise function, run and recomputed a tile at a time."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxckpt import checks
from jaxckpt.errors import ConfigError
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

    Example:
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
            tiles = _Tiles(tile, [leaves[i] for i in cut], list(cut.values()), length, size)
            if reduce:
                return tiles.summed()
            return tiles.joined(next(iter(cut.values())) if out_axes is None else out_axes)

    return wrapped


class _Tiles:
    """Whole tiles run in one scan, and a shorter last one after it."""

    def __init__(
        self, fn: Callable[..., Any], arrays: list[Any], axes: list[int], length: int, size: int
    ) -> None:
        self.fn, self.size = fn, size
        self.count, self.remainder = divmod(length, size)
        whole = length - self.remainder
        # `last` holds the short tile or, if there is none, the whole arrays.
        self.stacked, self.last = [], []
        for x, axis in zip(map(jnp.asarray, arrays), axes, strict=True):
            axis %= x.ndim
            shape = (*x.shape[:axis], self.count, size, *x.shape[axis + 1 :])
            part = lax.slice_in_dim(x, 0, whole, axis=axis) if self.remainder else x
            self.stacked.append(jnp.moveaxis(part.reshape(shape), axis, 0))
            self.last.append(lax.slice_in_dim(x, whole, length, axis=axis) if self.remainder else x)

    def recomputed(self, *, barrier: bool) -> Callable[..., Any]:
        return jax.checkpoint(self.fn, prevent_cse=barrier)

    def summed(self) -> Any:
        fn = self.recomputed(barrier=False)
        like = jax.eval_shape(lambda xs: fn([x[0] for x in xs]), self.stacked)
        other = jax.eval_shape(self.fn, self.last)
        if jax.tree.map(jnp.shape, other) != jax.tree.map(jnp.shape, like):
            raise ConfigError(
                'With reduce="sum", the shape of the result must not depend on the number of '
                "rows. Sum over the rows inside the function, or leave reduce out."
            )
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, _wide(x.dtype)), like)

        def add(total: PyTree, part: Any) -> Any:
            return jax.tree.map(lambda t, x: t + x.astype(t.dtype), total, part)

        total, _ = lax.scan(lambda total, xs: (add(total, fn(xs)), None), zeros, self.stacked)
        if self.remainder:
            total = add(total, self.recomputed(barrier=True)(self.last))
        return jax.tree.map(
            lambda t, x: t if x.dtype == jnp.bool_ else t.astype(x.dtype), total, like
        )

    def joined(self, out_axes: PyTree) -> Any:
        fn = self.recomputed(barrier=False)
        _, stacked = lax.scan(lambda _, xs: (None, fn(xs)), None, self.stacked)
        results, treedef = jax.tree.flatten(stacked)
        axes = _axes("out_axes", out_axes, stacked)
        joined = [self._unstack(y, axis) for y, axis in zip(results, axes, strict=True)]
        if self.remainder:
            last = jax.tree.leaves(self.recomputed(barrier=True)(self.last))
            joined = [jnp.concatenate(p[:2], p[2]) for p in zip(joined, last, axes, strict=True)]
        return jax.tree.unflatten(treedef, joined)

    def _unstack(self, y: jax.Array, axis: int | None) -> jax.Array:
        shape = y.shape[1:]
        if axis is None or not -len(shape) <= axis < len(shape) or shape[axis] != self.size:
            raise ConfigError(
                f"A tile of {self.size} rows gave a result of shape {shape}, which cannot be "
                f'joined along axis {axis}. Set out_axes, or pass reduce="sum" to add the results.'
            )
        axis %= len(shape)
        return jnp.moveaxis(y, 0, axis).reshape(*shape[:axis], -1, *shape[axis + 1 :])


def _wide(dtype: Any) -> Any:
    if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4:
        return jnp.float32
    return jnp.int32 if dtype == jnp.bool_ else dtype


def _axes(name: str, prefix: PyTree, tree: PyTree) -> list[int | None]:
    """One axis for each leaf of `tree`."""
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
