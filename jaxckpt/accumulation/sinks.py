"""Adds the gradients of stacked weights to their running total from inside the backward scan.

The backward pass of a scan builds the gradient of all its layers before any can be added, which
takes as much memory as the weights do. A sink travels through the scan as a carry. In the forward
pass nothing reads it. Its cotangent is the running total, and each iteration adds its slice there.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
from jax import lax

from jaxckpt.accumulation import reducers


class Sink(NamedTuple):
    """The running total of one stacked weight's gradient, and the factor for the next one."""

    total: jax.Array
    coefficient: jax.Array

    def attach(self, index: jax.Array, weight: jax.Array) -> tuple[Sink, jax.Array]:
        """Passes on slice `index` of the weight. Its gradient goes to the sink's cotangent."""
        return _attach(self, index, weight)


@jax.custom_vjp
def _attach(sink: Sink, index: jax.Array, weight: jax.Array) -> tuple[Sink, jax.Array]:
    return sink, weight


def _add_to_total(index: jax.Array, cotangents: tuple[Sink, jax.Array]) -> tuple[Any, ...]:
    """Adds a slice's gradient to the total, as the backward rule of `_attach`."""
    (total, coefficient), gradient = cotangents
    row = lax.dynamic_index_in_dim(total, index, keepdims=False, allow_negative_indices=False)
    row = reducers.add(row, gradient, coefficient)
    total = lax.dynamic_update_index_in_dim(total, row, index, 0, allow_negative_indices=False)
    return Sink(total, coefficient), None, None


_attach.defvjp(lambda sink, index, weight: ((sink, weight), index), _add_to_total)
