"""Scatters a tile's part of a sum straight into the running total.

A segment sum scatters into zeros, and so does the gradient of a gather. Adding that to the total
would cost each tile a pass over the whole table, and room for a second one.
"""

from collections.abc import Callable, Iterator, Sequence

from jax import lax

from jaxckpt.ir.axes import sparse
from jaxckpt.ir.combining import Groups
from jaxckpt.ir.evaluate import Values, evaluate
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program, trace
from jaxckpt.ir.scalars import scalar_of
from jaxckpt.types import Value


def scattered_into(
    totals: dict[int, Value], make_parts: Callable[[], Sequence[Value]]
) -> tuple[dict[int, Value], list[Value]]:
    """Runs `make_parts`, and adds each part that holds a scatter to the total at its position.

    Returns:
        The totals that were added to, and all parts. The compiler drops those that nothing reads.
    """
    program = trace(make_parts)
    values = Values(program)
    evaluate(program, values)
    added = {}
    for i, total in totals.items():
        terms = list(_terms(program, program.outputs[i]))
        if any(isinstance(term, Node) for term in terms):
            for term in terms:
                if isinstance(term, Node) and term.is_a(Op.SPARSE):
                    total = sparse.added_to(total, term, [values[v] for v in term.inputs])
                elif isinstance(term, Node):
                    indices, updates = (values[v] for v in term.inputs[1:])
                    total = Groups(term, total.shape, indices).sums(total, _like(total, updates))
                else:
                    total += _like(total, values[term])
            added[i] = total
    return added, [values[v] for v in program.outputs]


def _like(total: Value, x: Value) -> Value:
    return lax.convert_element_type(x, total.dtype)


def _terms(program: Program, v: int) -> Iterator[Node | int]:
    """Yields the scatters, and the other values but for zeros, of which `v` is the sum."""
    node = program.makers.get(v)
    if node and node.is_a(Op.SCATTER_ADD):
        yield from _terms(program, node.inputs[0])
        yield node
    elif node and node.is_a(Op.SPARSE):
        yield node
    elif (
        node
        and node.is_a(Op.ADD)
        and all(program.shape(x) == program.shape(v) for x in node.inputs)
    ):
        for operand in node.inputs:
            yield from _terms(program, operand)
    elif not _is_zero(program, v):
        yield v


def _is_zero(program: Program, v: int) -> bool:
    node = program.makers.get(v)
    if node and node.is_a(Op.SELECT):  # A scatter's initial array goes to the first tile alone.
        return all(_is_zero(program, case) for case in node.inputs[1:])
    if node and node.is_a(Op.BROADCAST, Op.CAST):
        return _is_zero(program, node.inputs[0])
    return not program.shape(v) and scalar_of(program, v) == 0
