"""Combines `Loss.aux` across microbatches, where the user has not said how.

Each leaf's shape and dtype decide: arrays with a row for each example are joined, other floats are
combined as the loss is, integers are added, and a bool is true if it was in any microbatch.
"""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp

from jaxckpt.accumulation import reducers
from jaxckpt.accumulation.batches import Microbatches
from jaxckpt.errors import ConfigError
from jaxckpt.models.paths import named_leaves, show
from jaxckpt.types import PyTree, Value

AuxRule = Literal["rows", "like_loss", "add", "any"]


@dataclasses.dataclass(frozen=True)
class AuxCombiner:
    """Combines each leaf of `aux` by its own rule. Totals and rows are lists, with None as filler.

    Attributes:
        shapes: One full microbatch's `aux`, abstract.
        rules: The rule for each of its leaves.
    """

    shapes: Any
    rules: tuple[AuxRule, ...]

    @classmethod
    def of(cls, micro: PyTree, whole: Any, split: Microbatches) -> "AuxCombiner":
        """Chooses rules from the abstract `aux` of a microbatch and of the whole batch.

        It takes both to tell a row per example from an array that just happens to be as long as
        a microbatch.
        """
        rules: list[AuxRule] = []
        for (path, leaf, _), full in zip(named_leaves(micro), jax.tree.leaves(whole), strict=True):
            row = leaf.shape[1:]
            if (leaf.shape, full.shape) == ((split.size, *row), (split.length, *row)):
                rules.append("rows")
            elif leaf.shape != full.shape:
                raise ConfigError(
                    f"Loss.aux at {show(path)} has shape {leaf.shape} for a microbatch and "
                    f"{full.shape} for the batch, so it cannot be combined. Reduce it, or give it "
                    "one row per example on its first axis."
                )
            elif jnp.issubdtype(leaf.dtype, jnp.inexact):
                rules.append("like_loss")
            else:
                rules.append("any" if leaf.dtype == bool else "add")
        return cls(micro, tuple(rules))

    def zeros(self) -> list[Any]:
        """Returns the totals before any microbatch."""
        return [
            None if rule == "rows" else jnp.zeros(leaf.shape, _total_type(rule, leaf.dtype))
            for rule, leaf in self._pairs(self.shapes)
        ]

    def add(self, totals: list[Any], aux: PyTree, coefficient: Value, counts: Value) -> list[Any]:
        """Adds one microbatch's `aux` to the totals, unless `counts` is false."""

        def add_leaf(rule: AuxRule, leaf: Value, total: PyTree) -> Any:
            if rule == "rows":
                return None
            if rule == "like_loss":
                return reducers.add(total, leaf, coefficient)
            leaf = reducers.keep_if(counts, leaf)
            return total | leaf if rule == "any" else total + leaf.astype(total.dtype)

        return [add_leaf(*pair, x) for pair, x in zip(self._pairs(aux), totals, strict=True)]

    def rows(self, aux: PyTree) -> list[Any]:
        """Returns the leaves of one microbatch's `aux` that are to be joined."""
        return [leaf if rule == "rows" else None for rule, leaf in self._pairs(aux)]

    def finish(
        self, totals: list[Any], divisor: Value, split: Microbatches, stacked: list[Any], short: Any
    ) -> Any:
        """Returns the whole batch's `aux`.

        Args:
            stacked: The `rows` of the full microbatches, stacked on a first axis.
            short: The `rows` of a shorter last microbatch, or None.
        """
        leaves = list(totals)
        for index, (rule, leaf) in enumerate(self._pairs(self.shapes)):
            if rule == "rows":
                leaves[index] = split.join(stacked[index], short[index] if short else None)
            elif rule == "like_loss":
                leaves[index] = reducers.divide(totals[index], divisor).astype(leaf.dtype)
        return jax.tree.unflatten(jax.tree.structure(self.shapes), leaves)

    def _pairs(self, aux: PyTree) -> list[tuple[AuxRule, Any]]:
        return list(zip(self.rules, jax.tree.leaves(aux), strict=True))


def _total_type(rule: AuxRule, dtype: Any) -> Any:
    """Returns a dtype for a leaf's total that neither rounds it away nor overflows."""
    if rule == "like_loss":
        return reducers.wide(dtype)
    return jnp.int32 if rule == "add" and dtype.itemsize < 4 else dtype
