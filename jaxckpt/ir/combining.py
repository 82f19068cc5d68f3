"""Describes the nodes that combine many elements into few: scatters, maxima and minima.

The gradient of a maximum is shared among its ties. Counting those needs the sum over the same
groups of elements, and a way to hand each element the result of its group.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program
from jaxckpt.types import Value

_MAXIMA = ("reduce_max", "scatter-max")
_MINIMA = ("reduce_min", "scatter-min")


def combined_dims(node: Node, program: Program) -> dict[int, int]:
    """Finds the dimensions of its last operand that a scatter, a maximum or a minimum combines.

    Each is mapped to the dimension of the indices that goes with it, or else to itself.
    """
    if node.name in ("reduce_max", "reduce_min"):
        return {dim: dim for dim in node.params["axes"]}
    if node.name not in ("scatter-add", "scatter-max", "scatter-min"):
        return {}
    numbers, rank = node.params["dimension_numbers"], len(program.shape(node.inputs[-1]))
    indexed = enumerate(d for d in range(rank) if d not in numbers.update_window_dims)
    return {dim: i for i, dim in indexed if i not in numbers.scatter_indices_batching_dims}


def is_scatter(node: Node) -> bool:
    """Returns whether a node's operands are an initial array, indices and updates."""
    return node.name.startswith("scatter")


def is_extreme(node: Node) -> bool:
    """Returns whether a node takes maxima or minima, along axes or over segments."""
    return node.name in (*_MAXIMA, *_MINIMA)


def branch_outside_kernels(node: Node) -> Program | None:
    """Returns the usual branch of a `cond` whose other is for Pallas, as in `jnp.diagonal`."""
    platforms = node.params.get("branches_platforms") if node.is_a(Op.COND) else None
    return node.bodies[1] if platforms == (("mosaic",), None) else None


@dataclasses.dataclass(frozen=True)
class Groups:
    """The groups into which a scatter or an extreme puts its last operand, or a tile of that.

    Attributes:
        shape: The shape of the node's result, which has one element for each group.
        indices: A scatter's indices for those elements.
    """

    node: Node
    shape: tuple[int, ...]
    indices: Value = None

    @property
    def identity(self) -> float:
        """The extreme of no elements."""
        return -np.inf if self.node.name in _MAXIMA else np.inf

    def extremes(self, initial: Value, x: Value) -> Value:
        """Returns the extreme of each group of `x` and its element of `initial`."""
        is_max = self.node.name in _MAXIMA
        if self.indices is not None:
            return self._scattered(lax.scatter_max if is_max else lax.scatter_min, initial, x)
        own = (lax.reduce_max if is_max else lax.reduce_min)(x, self.node.params["axes"])
        return (lax.max if is_max else lax.min)(initial, own)

    def sums(self, initial: Value, x: Value) -> Value:
        """Returns the sum of each group of `x` and its element of `initial`."""
        if self.indices is not None:
            return self._scattered(lax.scatter_add, initial, x)
        return initial + lax.reduce_sum(x, self.node.params["axes"])

    def spread(self, results: Value, like: Value) -> Value:
        """Gives each element of `like` the result of its group, or 0 if a scatter drops it."""
        zeros = jnp.zeros(self.shape, results.dtype)
        _, pullback = jax.vjp(lambda x: self.sums(zeros, x), jnp.zeros_like(like, results.dtype))
        return pullback(results)[0]

    def _scattered(self, scatter: Value, initial: Value, x: Value) -> Value:
        options = {key: self.node.params[key] for key in ("indices_are_sorted", "mode")}
        return scatter(initial, self.indices, x, self.node.params["dimension_numbers"], **options)
