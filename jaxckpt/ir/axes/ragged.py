"""Cuts a `ragged_dot` along its rows, and says what it costs where XLA makes it dense.

Each row is multiplied by the matrix of the group that its position falls in. A tile's rows keep
their order, so it needs nothing but the number of them in each group. That holds for any group
sizes, wherever they come from.
"""

from collections.abc import Iterator

import jax.numpy as jnp

from jaxckpt.ir.axes.states import Link, Shapes
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program
from jaxckpt.types import Value


def links(node: Node, ins: Shapes, outs: Shapes) -> Iterator[Link]:
    """Links the batch dimensions and the rows of a `ragged_dot` that has a matrix for each group.

    The features have no link, as cutting them would leave the copies in `dense_bytes` whole.
    """
    numbers = node.params["ragged_dot_dimension_numbers"]
    if not numbers.rhs_group_dimensions:
        return
    (summed, _), batch = numbers.dot_dimension_numbers
    for out, (a, b) in enumerate(zip(*batch, strict=True)):
        yield Link({0: a, 1: b} | ({2: out} if len(ins[2]) > 1 else {}), {0: out})
    kept = [*batch[0], *(d for d in range(len(ins[0])) if d not in (*summed, *batch[0]))]
    yield Link({0: row_dim(node)}, {0: kept.index(row_dim(node))})


def row_dim(node: Node) -> int:
    """Returns the dimension of the first operand that the groups divide."""
    return node.params["ragged_dot_dimension_numbers"].lhs_ragged_dimensions[0]


def sizes_among(sizes: Value, positions: Value) -> Value:
    """Counts how many of the rows at the rising `positions` lie in each group."""
    ends = jnp.cumsum(sizes.astype(positions.dtype), -1)
    is_before = positions.reshape(*[1] * ends.ndim, -1) < ends[..., None]
    return jnp.diff(is_before.sum(-1), prepend=0).astype(sizes.dtype)


def group_count(node: Node, program: Program) -> int:
    """Returns the number of groups of a `ragged_dot`, or 1 for any other node."""
    return program.shape(node.inputs[2])[-1] if node.is_a(Op.RAGGED_DOT) else 1


def dense_bytes(node: Node, program: Program) -> int:
    """Returns the scratch memory of a `ragged_dot` on a CPU or GPU, or 0 for any other node.

    XLA copies the rows once for each group, masks the copies and runs one dense matmul. A weight's
    gradient has rows in both operands.
    """
    if not node.is_a(Op.RAGGED_DOT):
        return 0
    has_matrices = node.params["ragged_dot_dimension_numbers"].rhs_group_dimensions
    rows = node.inputs[: 1 if has_matrices else 2]
    return group_count(node, program) * sum(program.sizes[v] for v in rows)
