"""Rewrites both ends of a sorted stretch, so that all of it runs along the sorted rows.

A mixture of experts repeats each token, sorts the copies, works on them, undoes the sort and sums
each token's copies. The two permutations mix the rows, and each reads an array as large as all the
copies. Here the first becomes a gather from the tokens, and the second a scatter-add into them:

    repeat(x, k)[order]                       ->  x[order // k]
    y[argsort(order)].reshape(n, k, d).sum(1) ->  zeros((n, d)).at[order // k].add(y)

Each tile of the sorted rows can then read the tokens and add to them by itself.
"""

import functools
import math
from collections.abc import Mapping, Sequence

import jax.numpy as jnp
from jax import lax

from jaxckpt.ir import params
from jaxckpt.ir.axes.loop import wide
from jaxckpt.ir.axes.permutations import RowMove, row_move
from jaxckpt.ir.axes.row_maps import spread
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program, is_float
from jaxckpt.ir.splice import Edit
from jaxckpt.types import Value

Shape = tuple[int, ...]


def rerouted(program: Program, readers: Mapping[int, Sequence[Node]], smallest: int) -> list[Edit]:
    """Returns the edits for each permutation of `smallest` bytes or more that can be avoided."""
    edits = []
    for node in program.nodes:
        move = row_move(node, program)
        if move is None or move.rows not in program.makers:
            continue
        if program.sizes[move.rows] >= smallest and math.prod(program.shape(move.rows)[1:]) > 1:
            edit = _from_tokens(node, move, program) or _into_tokens(node, move, program, readers)
            edits += [edit] if edit else []
    return edits


def _from_tokens(node: Node, move: RowMove, program: Program) -> Edit | None:
    """Gathers from the original rows, if what `node` permutes are only copies of those."""
    v, row = move.rows, program.shape(move.rows)[1:]
    steps: list[Node] = []
    while (step := program.makers.get(v)) and _copies_rows(step, program, row):
        steps.insert(0, step)
        v = step.inputs[0]
    if program.avals[v].size >= program.avals[move.rows].size:
        return None

    def gathered(tokens: Value, indices: Value) -> list[Value]:
        leading = _leading(tokens.shape, row)
        sources = jnp.arange(math.prod(leading)).reshape(leading)
        for step in steps:
            shape = _leading(program.shape(step.outputs[0]), row)
            if step.is_a(Op.BROADCAST):
                dims = step.params["broadcast_dimensions"][: sources.ndim]
                sources = lax.broadcast_in_dim(sources, shape, dims)
            elif step.name == "tile":
                sources = jnp.tile(sources, step.params["reps"][: sources.ndim])
            sources = sources.reshape(shape)
        order = _inverted(indices) if move.scatters else indices.ravel()
        return [tokens.reshape(-1, *row)[sources[order]]]

    return Edit([node], (v, move.indices), node.outputs, gathered)


def _copies_rows(node: Node, program: Program, row: Shape) -> bool:
    """Returns whether a node only repeats or regroups whole rows of the shape `row`."""
    if not (node.is_a(Op.BROADCAST) or node.name == "tile" or _regroups(node)):
        return False
    before, after = program.shape(node.inputs[0]), program.shape(node.outputs[0])
    if not (_ends_in(before, row) and _ends_in(after, row)):
        return False
    in_place = tuple(range(len(after) - len(row), len(after)))
    return _ends_in(tuple(node.params.get("broadcast_dimensions", in_place)), in_place)


def _into_tokens(
    node: Node, move: RowMove, program: Program, readers: Mapping[int, Sequence[Node]]
) -> Edit | None:
    """Adds the rows straight into their sums, if `node` permutes them only to be summed."""
    v, row = node.outputs[0], program.shape(move.rows)[1:]
    # Each step after the permutation, with the value through which the rows enter it.
    steps: list[tuple[Node, int]] = []
    kept = None
    while kept is None:
        if v in program.outputs or len(readers[v]) != 1:
            return None
        (step,) = readers[v]
        kept = _kept_by_sum(step, v, program, row)
        if kept is None and not _keeps_rows(step, v, program, row):
            return None
        steps.append((step, v))
        v = step.outputs[0]
    if not is_float(program.avals[v]) or program.avals[v].size >= program.avals[move.rows].size:
        return None
    others = [w for step, own in steps for w in step.inputs if w != own]
    fn = functools.partial(_added_into_tokens, program, move, steps, kept)
    return Edit([step], (move.rows, move.indices, *others), [v], fn)


def _keeps_rows(node: Node, v: int, program: Program, row: Shape) -> bool:
    """Returns whether a node regroups the rows in `v`, or works on each of their elements alone."""
    if _regroups(node):
        return _ends_in(program.shape(node.outputs[0]), row)
    if not node.is_a(Op.CHEAP, Op.COSTLY, Op.NAME):
        return False
    # Another operand must be one number for each row, or one row for all, or sorting it costs more.
    others = (program.shape(w) for w in node.inputs if w != v)
    are_small = all(math.prod(_leading(s, row)) in (1, math.prod(s)) for s in others if s)
    return are_small and program.shape(node.outputs[0]) == program.shape(v)


def _kept_by_sum(node: Node, v: int, program: Program, row: Shape) -> Sequence[int] | None:
    """Lists the leading dimensions of `v` that a sum of its rows keeps, in the result's order.

    The sum may be a matmul with one weight for each row. Returns None for any other node.
    """
    leading = range(len(program.shape(v)) - len(row))
    if node.is_a(Op.SUM) and set(node.params["axes"]) <= set(leading):
        return [d for d in leading if d not in node.params["axes"]]
    if (dims := params.matmul_dims(node)) is None or node.inputs.count(v) != 1:
        return None
    own, weights = dims[:2] if node.inputs[0] == v else dims[1::-1]
    if not set(weights) <= set(own[: len(leading)]):
        return None
    return [own.index(name) for name in dims[2][: len(dims[2]) - len(row)]]


def _added_into_tokens(
    program: Program,
    move: RowMove,
    steps: Sequence[tuple[Node, int]],
    kept: Sequence[int],
    rows: Value,
    indices: Value,
    *others: Value,
) -> list[Value]:
    """Runs `steps` on the rows as they are before `move`, with the other operands in that order."""
    row, given = rows.shape[1:], iter(others)
    places = indices.ravel() if move.scatters else _inverted(indices)

    def in_order(x: Value, leading: Shape) -> Value:
        if not jnp.ndim(x):
            return x
        rest = x.shape[len(leading) :]
        if x.size == math.prod(rest):
            return x.reshape(1, *rest)
        return jnp.broadcast_to(x, (*leading, *rest)).reshape(-1, *rest)[places]

    for step, v in steps[:-1]:
        leading = _leading(program.shape(v), row)
        if not _regroups(step):
            operands = [rows if w == v else in_order(next(given), leading) for w in step.inputs]
            (rows,) = step.unscoped().apply(operands)
    total, v = steps[-1]
    leading, result = _leading(program.shape(v), row), program.avals[total.outputs[0]]
    # A sum or a matmul rounds once, at its end, but a scatter would round after each row.
    dtype = wide(result.dtype)
    rows = rows.astype(dtype)
    if dims := params.matmul_dims(total):
        own, named = dims[:2] if total.inputs[0] == v else dims[1::-1]
        weights = spread(next(given), [own.index(name) for name in named], leading).ravel()
        rows *= weights[places].astype(dtype).reshape(-1, *[1] * len(row))
    tokens = _leading(result.shape, row)
    targets = spread(jnp.arange(math.prod(tokens)).reshape(tokens), kept, leading).ravel()
    sums = jnp.zeros((math.prod(tokens), *row), dtype).at[targets[places]].add(rows)
    return [sums.reshape(result.shape).astype(result.dtype)]


def _inverted(permutation: Value) -> Value:
    counts = jnp.arange(permutation.size)
    return jnp.zeros_like(counts).at[permutation.ravel()].set(counts, unique_indices=True)


def _regroups(node: Node) -> bool:
    return node.name == "reshape" and node.params["dimensions"] is None


def _ends_in(shape: Shape, row: Shape) -> bool:
    return len(shape) >= len(row) and shape[len(shape) - len(row) :] == row


def _leading(shape: Shape, row: Shape) -> Shape:
    return shape[: len(shape) - len(row)]
