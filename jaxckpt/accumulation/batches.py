"""Finds the batch axis of each array, cuts microbatches, and joins per-example results again.

Consecutive rows of a sharded batch lie on one device. So a microbatch takes rows from all over the
batch, and every device keeps its own.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxckpt.errors import ConfigError
from jaxckpt.ir.axes.states import Mapped
from jaxckpt.ir.axes.tiles import Tile
from jaxckpt.models.paths import is_array, plain, show
from jaxckpt.types import Batch, PyTree, Value

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class BatchAxes:
    """The batch axis of each leaf of a batch.

    Attributes:
        dims: For each leaf, the axis that holds its rows, or None.
        is_usual: Whether every leaf but the scalars has its rows on its first axis.
    """

    dims: tuple[int | None, ...]
    is_usual: bool

    @classmethod
    def of(cls, batch: Batch, batch_axis: PyTree = 0) -> "BatchAxes":
        """Reads `batch_axis`, a prefix tree of the batch. Scalars never have rows."""
        axes = jax.tree.leaves(batch_axis, lambda axis: axis is None)
        if not all(axis is None or type(axis) is int for axis in axes):
            raise ConfigError(f"batch_axis must hold whole numbers or None, not {batch_axis!r}.")
        form: Any = jax.tree.structure(batch_axis, lambda axis: axis is None)
        try:
            parts = zip(axes, form.flatten_up_to(batch), strict=True)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"batch_axis must be a prefix of the batch's tree. {error}") from None
        asked = (axis for axis, part in parts for _ in jax.tree.leaves(part))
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
        """Returns the number of rows, or refuses a batch whose leaves disagree on it."""

        def front(x: Value, dim: int | None) -> Value:
            if not is_array(x):
                return x
            return jax.ShapeDtypeStruct(() if dim is None else x.shape[dim:], x.dtype)

        return batch_length(batch if self.is_usual else self._map(front, batch))

    def resized(self, batch: Batch, rows: int) -> Batch:
        """Returns the abstract `batch` with another number of rows."""

        def resize(x: jax.ShapeDtypeStruct, dim: int | None) -> jax.ShapeDtypeStruct:
            return x if dim is None else x.update(shape=(*x.shape[:dim], rows, *x.shape[dim + 1 :]))

        return self._map(resize, batch)

    def rows_first(
        self, objective: Callable[..., T], batch: Batch
    ) -> tuple[Callable[..., T], Batch]:
        """Moves every batch axis to the front, and wraps `objective` so that it moves them back."""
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
    """Returns the length that all arrays of `batch` must share. They may be abstract or scalar."""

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
class Microbatches:
    """A split of `length` rows into `count` microbatches of `size`, and one of `remainder`.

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
        """Returns microbatch `index`, which has `rows` examples. Scalars go to every microbatch."""
        tile = Tile(self.length, rows, self.groups, start=index * (self.size // self.groups))
        return jax.tree.map(lambda x: tile.cut(x, Mapped(0)) if jnp.ndim(x) else x, batch)

    def join(self, stacked: jax.Array, short: jax.Array | None) -> jax.Array:
        """Puts the `[count, size, ...]` results and the `short` last one into the batch's order."""
        row = stacked.shape[2:]
        share = self.size // self.groups
        runs = stacked.reshape(self.count, self.groups, share, *row).swapaxes(0, 1)
        runs = runs.reshape(self.groups, self.count * share, *row)
        if short is not None:
            runs = jnp.concatenate(
                [runs, short.reshape(self.groups, len(short) // self.groups, *row)], axis=1
            )
        return runs.reshape(self.length, *row)
