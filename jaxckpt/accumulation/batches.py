"""Cuts a batch into microbatches, and joins per-example results again."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxckpt.errors import ConfigError
from jaxckpt.models.paths import is_array, plain, show
from jaxckpt.types import Batch, PyTree, Value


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
            "have loss_fn close over anything else."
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
