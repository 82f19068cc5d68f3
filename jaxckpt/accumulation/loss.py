"""Defines `Loss`, by which a loss function returns a weight, metrics and state with its value."""

import dataclasses
from typing import Any

import jax

from jaxckpt.types import PyTree, Value


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Loss:
    """A loss, with what is needed to combine it exactly across microbatches. It is a pytree.

    Examples:
        >>> import jax.numpy as jnp
        >>> def loss_fn(model, batch, key):
        ...     errors = (batch["x"] @ model["w"] - batch["y"]) ** 2
        ...     tokens = batch["mask"].sum()
        ...     return Loss((errors * batch["mask"]).sum() / tokens, weight=tokens)

    Attributes:
        value: The scalar to minimise.
        weight: Declares that `value` is a mean over this many independent examples or tokens.
            A microbatch of weight 0 is left out, even if its value is NaN.
        aux: A pytree of arrays to report. Where the planner splits the batch, they are the whole
            batch's. Across microbatches of a pinned size, arrays with a row for each example are
            joined in the batch's order; other floats are combined as `value` is; integers are
            added; a bool is true if it was in any microbatch.
        updates: New values for state that is not trained, under the model's own names: for linen,
            the collections that `apply(..., mutable=...)` returns. NNX models need none.
    """

    value: Any
    weight: Value = None
    aux: PyTree = None
    updates: PyTree = None
