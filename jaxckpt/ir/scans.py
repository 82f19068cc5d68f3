"""Runs a traced `lax.scan` again with another body.

Several rewrites change what happens inside a loop over layers. A scan's equation has one flat list
of operands and one of results. This module takes those apart, and keeps the scan's length,
direction and unrolling, so that a rewrite has to write only the new iteration.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
from jax import lax

from jaxckpt.ir.program import Scan
from jaxckpt.types import PyTree, Value

T = TypeVar("T")


class Iteration(NamedTuple):
    """What the new body of a scan receives in one iteration.

    Attributes:
        consts_and_carry: The first inputs of the original body. The scanned slices follow them.
        xs: This iteration's slice of each scanned array.
        index: The position of those slices in their arrays, or None if it was not asked for.
        extra: The extra carry, as the previous iteration left it.
    """

    consts_and_carry: list[Value]
    xs: PyTree
    index: Value
    extra: PyTree


def split_operands(scan: Scan, operands: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
    """Splits a list with one item for each of a scan's operands into (consts, carry, xs)."""
    items, first_x = list(operands), scan.consts + scan.carry
    return items[: scan.consts], items[scan.consts : first_x], items[first_x:]


def rescan(
    scan: Scan,
    body: Callable[[Iteration], tuple[list[Value], PyTree]],
    consts: Sequence[Value],
    carry: list[Value],
    xs: PyTree,
    *,
    extra: PyTree = None,
    indexed: bool = False,
    iterations: range | None = None,
    loop: Callable[..., Any] = lax.scan,
) -> tuple[list[Value], list[Value], PyTree]:
    """Runs `scan` in the current trace, with `body` in place of its own.

    Args:
        body: Takes an `Iteration`. It returns a flat list, of the new carry and then the outputs
            to stack, and the new extra carry.
        xs: The arrays to scan over. They may be any pytree, and need not be the original ones.
        extra: The initial value of a pytree that is carried beside `carry`.
        indexed: Whether to give each iteration its index.
        iterations: The consecutive iterations to run, counted in the order of execution. By
            default all run. `xs` always has the full length.
        loop: Runs the loop, and is called as `lax.scan` is.

    Returns:
        The final carry, the stacked outputs, and the final extra carry.
    """

    def step(state: PyTree, row: PyTree) -> tuple[PyTree, list[Value]]:
        (carry, extra), (index, slices) = state, row
        results, extra = body(Iteration([*consts, *carry], slices, index, extra))
        return (results[: scan.carry], extra), results[scan.carry :]

    rows = (lax.iota("int32", scan.length) if indexed else None, xs)
    count = scan.length if iterations is None else len(iterations)
    if iterations is not None and count < scan.length:
        low = scan.length - iterations.stop if scan.reverse else iterations.start
        rows = jax.tree.map(lambda x: lax.slice_in_dim(x, low, low + count), rows)
    (carry, extra), ys = loop(step, (carry, extra), rows, count, scan.reverse, scan.unroll)
    return carry, ys, extra
