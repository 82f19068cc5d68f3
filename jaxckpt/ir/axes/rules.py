"""What one operation makes of an axis, and what it then needs of its other operands."""

import math
from collections.abc import Sequence

import numpy as np

from jaxckpt.ir.axes.links import links_of
from jaxckpt.ir.axes.states import SUM, Link, Mapped, Mixed, State, Unknown
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program, is_float

# The states of the operands and of the results.
Sides = tuple[list[State], list[State]]


def forward(node: Node, program: Program, given: Sequence[State], length: int) -> Sides | State:
    """The sides of a node with some operand that depends on the axis, or else why it has none."""
    if node.is_a(Op.UNMAPPED):
        return list(given), [None]
    carried = [(i, state) for i, state in enumerate(given) if isinstance(state, Mapped)]
    if not carried:
        return _of_sums(node, program, given)
    position, state = carried[0]
    if node.name == "reshape":
        found = _reshaped(
            node, program.shape(node.inputs[0]), program.shape(node.outputs[0]), state, length
        )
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
    if isinstance(sides, tuple) and any(
        s not in (None, w) for s, w in zip(given, sides[0], strict=True)
    ):
        return Mixed(node)
    return sides


def backward(
    node: Node, program: Program, position: int, want: Mapped, length: int
) -> Sides | None:
    """The sides with which a node that needs no slice makes only a tile of one result."""
    if node.name == "reshape":
        found = _reshaped(
            node, program.shape(node.outputs[0]), program.shape(node.inputs[0]), want, length
        )
        return ([found], [want]) if isinstance(found, Mapped) else None
    links = links_of(node, program) or ()
    link = next((x for x in links if x.results.get(position) == want.dim), None)
    return _sides(node, link, want.inner) if link else None


def linear_operands(node: Node, program: Program) -> Sequence[Sequence[int]]:
    """Each set of operands in which the node is linear, if the others are held fixed."""
    every = range(len(node.inputs))
    floats = [is_float(program.avals[v]) for v in (*node.inputs[:1], *node.outputs[:1])]
    if node.is_a(Op.CAST):
        return [[0]] if floats[1] or not (floats[0] or node.params["new_dtype"] == np.bool_) else []
    if node.is_a(Op.MUL, Op.MATMUL):
        return [[0], [1]]
    if node.is_a(Op.DIV):
        return [[0]] if all(floats) else []
    if node.name == "gather":  # What it fills in for an index out of range would count many times.
        fills = node.params["mode"].name == "FILL_OR_DROP" and node.params["fill_value"] != 0
        return [] if fills and not (floats[0] and _is_nan(node.params["fill_value"])) else [[0]]
    if node.is_a(Op.SCATTER_ADD):
        return [[0, 2]]
    if node.name in ("select_n", "select_if_vmap"):
        return [every[1:]]
    if node.name == "dynamic_update_slice":
        return [every[:2]]
    if node.name in ("add", "add_any", "sub", "concatenate", "stack", "pad"):
        return [every]
    linear = node.is_a(Op.VIEW, Op.MOVE, Op.SUM) or node.name in (
        "neg",
        "cumsum",
        "reduce_window_sum",
        "nonbatchable",
    )
    return [[0]] if linear and node.inputs else []


def _is_nan(value: float | None) -> bool:
    return value is None or math.isnan(value)


def _of_sums(node: Node, program: Program, given: Sequence[State]) -> Sides | State:
    sums = {i for i, state in enumerate(given) if state}
    for linear in linear_operands(node, program) if all(given[i] == SUM for i in sums) else ():
        if sums <= set(linear):
            return [SUM if i in linear else None for i in range(len(given))], [SUM] * len(
                node.outputs
            )
    return (
        Mixed(node)
        if node.name == "reshape" or links_of(node, program) is not None
        else Unknown(node)
    )


def _sides(node: Node, link: Link, inner: int) -> Sides:
    def states(dims: dict[int, int], count: int) -> list[State]:
        return [Mapped(dims[i], inner) if i in dims else None for i in range(count)]

    operands = states(link.operands, len(node.inputs))
    if link.reduced and node.is_a(Op.SCATTER_ADD):
        operands[0] = SUM
    return operands, [s or link.reduced for s in states(link.results, len(node.outputs))]


def _reshaped(
    node: Node, before: Sequence[int], after: Sequence[int], state: Mapped, length: int
) -> Mapped | Mixed:
    """A dimension carries the axis if it spans all slices, and each step along it stays in one."""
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
    """Joins and cuts along the axis carry it, where each part has all slices in their order."""
    sizes = [
        shape[state.dim]
        for v in node.inputs + node.outputs
        if (shape := program.shape(v))[state.dim :]
    ]
    block, operands, results = length * state.inner, len(node.inputs), len(node.outputs)
    if node.name == "slice":
        start, step = node.params["start_indices"][state.dim], (node.params["strides"] or None)
        step = step[state.dim] if step else 1
        if start < step and sizes[1] * step == sizes[0]:  # Every other row, as of pairs.
            group = step // math.gcd(step, state.inner)
            return (
                ([state], [Mapped(state.dim, state.inner // step)])
                if group == 1
                else Mixed(node, group)
            )
        sizes.append(start if step == 1 else 1)
    elif node.name not in ("concatenate", "split", "tile"):
        return Mixed(node)
    return (
        Mixed(node)
        if any(size % block for size in sizes)
        else ([state] * operands, [state] * results)
    )
