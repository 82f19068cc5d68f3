"""Works out what a single operation does to an axis, and what it needs of its other operands.

Most answers come from the table in `links`. Reshapes, cuts along the axis and operations on sums
have rules of their own here. Throughout, `length` is the number of slices in the axis.
"""

import math
from collections.abc import Sequence

import numpy as np

from jaxckpt.ir.axes.links import links_of
from jaxckpt.ir.axes.states import SUM, Link, Mapped, Mixed, State, Unknown
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program, is_float

# The states of the operands and of the results.
Sides = tuple[list[State], list[State]]
# These are linear in their first operand, besides the views, moves and sums.
_LINEAR = ("neg", "cumsum", "reduce_window_sum", "nonbatchable")


def forward(node: Node, program: Program, given: Sequence[State], length: int) -> Sides | State:
    """Returns the states of a node's operands and results when it runs on a tile.

    `given` has the operands' states, of which at least one is not None. An operand that does not
    depend on the axis may come back with a state, which means that it must be cut to match. If the
    node cannot run on a tile, returns a `Mixed` or an `Unknown` instead.
    """
    if node.is_a(Op.UNMAPPED):
        return list(given), [None]
    mapped = [(i, state) for i, state in enumerate(given) if isinstance(state, Mapped)]
    if not mapped:
        return _of_sums(node, program, given)
    position, state = mapped[0]
    if node.name == "reshape":
        found = _reshaped(node, program, state, length, is_forward=True)
        return ([state], [found]) if isinstance(found, Mapped) else found
    links = links_of(node, program)
    if links is None:
        return Unknown(node)
    if node.is_a(Op.BARRIER):
        return list(given), list(given)
    link = next((x for x in links if x.operands.get(position) == state.dim), None)
    if link is None and node.is_a(Op.KERNEL, Op.CUDNN, Op.VMAPPED):
        return Unknown(node)
    sides = _sides(node, link, state.inner) if link else _in_blocks(node, program, state, length)
    if not isinstance(sides, tuple):
        return sides
    fits = all(s in (None, wanted) for s, wanted in zip(given, sides[0], strict=True))
    return sides if fits else Mixed(node)


def backward(
    node: Node, program: Program, position: int, want: Mapped, length: int
) -> Sides | None:
    """Returns the states with which a node makes only a tile of one result, or None if it cannot.

    The node does not depend on the axis, but its result at `position` is read in the state `want`.
    """
    if node.name == "reshape":
        found = _reshaped(node, program, want, length, is_forward=False)
        return ([found], [want]) if isinstance(found, Mapped) else None
    links = links_of(node, program) or ()
    link = next((x for x in links if x.results.get(position) == want.dim), None)
    return _sides(node, link, want.inner) if link else None


def _linear_operands(node: Node, program: Program) -> Sequence[Sequence[int]]:
    """Lists each set of operands in which the node is linear while the others are held fixed."""
    every = range(len(node.inputs))
    floats = [is_float(program.avals[v]) for v in (*node.inputs[:1], *node.outputs[:1])]
    if node.is_a(Op.CAST):
        return [[0]] if floats[1] or not (floats[0] or node.params["new_dtype"] == np.bool_) else []
    if node.is_a(Op.MUL, Op.MATMUL):
        return [[0], [1]]
    if node.is_a(Op.DIV):
        return [[0]] if all(floats) else []
    if node.name == "gather":  # What it fills in for an index out of range would count many times.
        fill = node.params["fill_value"]
        fills = node.params["mode"].name == "FILL_OR_DROP" and fill != 0
        return [] if fills and not (floats[0] and (fill is None or math.isnan(fill))) else [[0]]
    if node.is_a(Op.SCATTER_ADD):
        return [[0, 2]]
    if node.name in ("select_n", "select_if_vmap"):
        return [every[1:]]
    if node.name == "dynamic_update_slice":
        return [every[:2]]
    if node.name in ("add", "add_any", "sub", "concatenate", "stack", "pad"):
        return [every]
    linear = node.is_a(Op.VIEW, Op.MOVE, Op.SUM) or node.name in _LINEAR
    return [[0]] if linear and node.inputs else []


def _of_sums(node: Node, program: Program, given: Sequence[State]) -> Sides | State:
    """Handles a node with reduced operands. Only a linear function of sums is a sum again."""
    sums = {i for i, state in enumerate(given) if state}
    for linear in _linear_operands(node, program) if all(given[i] == SUM for i in sums) else ():
        if sums <= set(linear):
            operands: list[State] = [SUM if i in linear else None for i in range(len(given))]
            return operands, [SUM] * len(node.outputs)
    return Unknown(node) if links_of(node, program) is None else Mixed(node)


def _sides(node: Node, link: Link, inner: int) -> Sides:
    """Returns the states of a node's operands and results when the axis runs along `link`."""

    def states(dims: dict[int, int], count: int) -> list[State]:
        return [Mapped(dims[i], inner) if i in dims else None for i in range(count)]

    operands = states(link.operands, len(node.inputs))
    if link.reduced and node.is_a(Op.SCATTER_ADD):
        operands[0] = SUM
    return operands, [s or link.reduced for s in states(link.results, len(node.outputs))]


def _reshaped(
    node: Node, program: Program, state: Mapped, length: int, *, is_forward: bool
) -> Mapped | Mixed:
    """Follows the axis through a reshape: from its operand if `is_forward`, else from its result.

    A dimension is mapped if it spans all slices, and each step along it stays within one slice.
    """
    shapes = program.shape(node.inputs[0]), program.shape(node.outputs[0])
    before, after = shapes if is_forward else shapes[::-1]
    stride = state.inner * math.prod(before[state.dim + 1 :])
    if node.params["dimensions"] is not None or not stride:
        return Mixed(node)
    for dim, size in enumerate(after):
        step = math.prod(after[dim + 1 :])
        if step and step * size % (stride * length) == 0 and step < stride * length:
            group = step // math.gcd(step, stride)
            return Mapped(dim, stride // step) if group == 1 else Mixed(node, group)
    return Mixed(node)


def _in_blocks(node: Node, program: Program, state: Mapped, length: int) -> Sides | State:
    """Handles a concatenation or a cut along the axis. Each part must have all slices in order."""
    shapes = map(program.shape, node.inputs + node.outputs)
    sizes = [shape[state.dim] for shape in shapes if len(shape) > state.dim]
    if node.name == "slice":
        start, strides = node.params["start_indices"][state.dim], node.params["strides"]
        step = strides[state.dim] if strides else 1
        if start < step and sizes[1] * step == sizes[0]:  # Every other row, as of pairs.
            group, thinned = step // math.gcd(step, state.inner), state.inner // step
            return ([state], [Mapped(state.dim, thinned)]) if group == 1 else Mixed(node, group)
        sizes.append(start if step == 1 else 1)  # The cut must start at the edge of a block too.
    elif node.name not in ("concatenate", "split", "tile"):
        return Mixed(node)
    if any(size % (length * state.inner) for size in sizes):
        return Mixed(node)
    return [state] * len(node.inputs), [state] * len(node.outputs)
