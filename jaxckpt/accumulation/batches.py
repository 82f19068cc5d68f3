"""Cuts a batch into microbatches, and joins per-example results again."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxckpt.errors import ConfigError
from jaxckpt.models.paths import is_array, plain, show
from jaxckpt.types import Batch, PyTree, Value

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class BatchAxes:
    """For each leaf of a batch, the axis that holds its rows, or None."""

    dims: tuple[int | None, ...]
    is_usual: bool

    @classmethod
    def of(cls, batch: Batch, batch_axis: PyTree = 0) -> "BatchAxes":
        """Scalars have no rows, whatever `batch_axis` says of them."""
        axes = jax.tree.leaves(batch_axis, lambda axis: axis is None)
        if not all(axis is None or type(axis) is int for axis in axes):
            raise ConfigError(f"batch_axis must hold whole numbers or None, not {batch_axis!r}.")
        form: Any = jax.tree.structure(batch_axis, lambda axis: axis is None)
        try:
            parts = form.flatten_up_to(batch)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"batch_axis must be a prefix of the batch's tree. {error}") from None
        asked = (
            axis for axis, part in zip(axes, parts, strict=True) for _ in jax.tree.leaves(part)
        )
        dims, ranks = [], []
        for axis, (keys, leaf) in zip(asked, jax.tree.leaves_with_path(batch), strict=True):
            rank = len(getattr(leaf, "shape", ()))
            if rank and axis is not None and not -rank <= axis < rank:
                raise ConfigError(
                    f"batch_axis asks for axis {axis} of {show(plain(keys))}, which has shape "
                    f"{leaf.shape}. Give each leaf its own axis, or None if it has no rows."
                )
            dims.append(axis % rank if rank and axis is not None else None)
            ranks.append(rank)
        return cls(tuple(dims), dims == [0 if rank else None for rank in ranks])

    def length(self, batch: Batch) -> int:
        def front(x: Value, dim: int | None) -> Value:
            return (
                x
                if not is_array(x)
                else jax.ShapeDtypeStruct(() if dim is None else x.shape[dim:], x.dtype)
            )

        return batch_length(batch if self.is_usual else self._map(front, batch))

    def resized(self, batch: Batch, rows: int) -> Batch:
        """An abstract batch, with another number of rows."""

        def resize(x: jax.ShapeDtypeStruct, dim: int | None) -> jax.ShapeDtypeStruct:
            return x if dim is None else x.update(shape=(*x.shape[:dim], rows, *x.shape[dim + 1 :]))

        return self._map(resize, batch)

    def rows_first(
        self, objective: Callable[..., T], batch: Batch
    ) -> tuple[Callable[..., T], Batch]:
        """An objective and a batch that come to the same, where every array has its rows first."""
        if self.is_usual:
            return objective, batch
        leaves, form = jax.tree.flatten(batch)

        def usual(params: PyTree, rest: PyTree, moved: list[Value], *others: PyTree) -> T:
            triples = zip(leaves, moved, self.dims, strict=True)
            given = (x if dim is None else jnp.moveaxis(rows, 0, dim) for x, rows, dim in triples)
            return objective(params, rest, jax.tree.unflatten(form, given), *others)

        pairs = zip(leaves, self.dims, strict=True)
        return usual, [None if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in pairs]

    def _map(self, fn: Callable[[Value, int | None], Value], batch: Batch) -> Batch:
        leaves, form = jax.tree.flatten(batch)
        return jax.tree.unflatten(form, map(fn, leaves, self.dims))


def batch_length(batch: Batch) -> int:
    """The number of examples in `batch`, whose arrays may be abstract. Scalars have no say."""

    def is_list_of_numbers(node: PyTree) -> bool:
        return isinstance(node, list) and bool(node) and all(map(_is_number, node))

    lengths: dict[int, str] = {}
    for keys, leaf in jax.tree.leaves_with_path(batch, is_leaf=is_list_of_numbers):
        if _is_number(leaf):
            continue
        if not is_array(leaf) or getattr(leaf.dtype, "kind", None) in ("O", "S", "U"):
            what = f"an array of {leaf.dtype}" if is_array(leaf) else f"a {type(leaf).__name__}"
            raise ConfigError(
                f"batch holds {what} at {show(plain(keys))}. Make it an array of numbers, or "
                "leave it out."
            )
        if leaf.shape:
            lengths.setdefault(leaf.shape[0], show(plain(keys)))
    if len(lengths) > 1:
        listed = ", ".join(f"{name} has {length}" for length, name in lengths.items())
        raise ConfigError(
            f"The leaves of batch disagree in length: {listed}. Each needs one row per example; "
            "give any other its axis, or None, in batch_axis=."
        )
    if not any(lengths):
        raise ConfigError("batch holds no examples. It needs an array with one row per example.")
    return next(iter(lengths))


def _is_number(leaf: Value) -> bool:
    return isinstance(leaf, int | float | complex)


@dataclasses.dataclass(frozen=True)
class Split:
    """`length` examples as `count` microbatches of `size`, then a short one of `remainder`.

    The batch is viewed as `groups` equal runs of rows, and each microbatch takes its share of every
    run. If a number of devices divides both `length` and `size`, then each holds whole runs of a
    batch that is sharded on its leading axis: every microbatch spans all of them and no row moves.
    With `interleave=False` there is one run, so a microbatch is consecutive rows.
    """

    length: int
    size: int
    interleave: bool = True

    @property
    def count(self) -> int:
        return self.length // self.size

    @property
    def remainder(self) -> int:
        return self.length % self.size

    @property
    def groups(self) -> int:
        return math.gcd(self.length, self.size) if self.interleave else 1

    def take(self, batch: Batch, index: Value, rows: int) -> Any:
        """Microbatch `index`, which has `rows` examples. Scalars go to every microbatch."""

        def take_rows(x: Value) -> Any:
            if jnp.ndim(x) == 0:
                return x
            start = index * (self.size // self.groups)
            share = jax.lax.dynamic_slice_in_dim(self._runs(x), start, rows // self.groups, axis=1)
            return share.reshape(rows, *x.shape[1:])

        return jax.tree.map(take_rows, batch)

    def join(self, stacked: jax.Array, short: jax.Array | None) -> jax.Array:
        """Rows in the batch's order, from the full microbatches' `[count, size, ...]` results."""
        row = stacked.shape[2:]
        share = self.size // self.groups
        runs = stacked.reshape(self.count, self.groups, share, *row).swapaxes(0, 1)
        runs = runs.reshape(self.groups, self.count * share, *row)
        if short is not None:
            runs = jnp.concatenate([runs, self._runs(short)], axis=1)
        return runs.reshape(self.length, *row)

    def _runs(self, x: Value) -> jax.Array:
        return jnp.reshape(x, (self.groups, x.shape[0] // self.groups, *x.shape[1:]))
