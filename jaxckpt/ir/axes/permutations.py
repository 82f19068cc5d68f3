"""Proves that indices are a permutation, and finds the gathers and scatters that move rows by one.

A sort's indices hold each position exactly once, whatever its keys are, ties and NaNs included. So
moving rows by them loses none and repeats none, and a gather can be turned into a scatter.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program
from jaxckpt.ir.scalars import scalar_of


class RowMove(NamedTuple):
    """A permutation of the first dimension of the value `rows`.

    Attributes:
        indices: The value that holds the permutation.
        scatters: Whether `indices` say where each row goes, or else where each comes from.
    """

    rows: int
    indices: int
    scatters: bool


def row_move(node: Node, program: Program) -> RowMove | None:
    """Describes a node that only reorders whole rows, or returns None for any other."""
    gathers = node.is_a(Op.GATHER)
    if not (gathers or node.name == "scatter" or _adds_to_zeros(node, program)):
        return None
    rows = node.inputs[0 if gathers else 2]
    shape = program.shape(rows)
    numbers = [tuple(dims) for dims in node.params["dimension_numbers"]]
    if numbers != [tuple(range(1, len(shape))), (0,), (0,), (), ()]:
        return None
    indices = _unwrapped(node.inputs[1], program)
    if program.shape(node.outputs[0]) != shape or not _is_permutation(indices, program):
        return None
    inverse = _inverse_of(indices, program) if gathers else None
    return RowMove(rows, indices, not gathers) if inverse is None else RowMove(rows, inverse, True)


def _adds_to_zeros(node: Node, program: Program) -> bool:
    return node.is_a(Op.SCATTER_ADD) and scalar_of(program, node.inputs[0]) == 0


def _is_permutation(v: int, program: Program) -> bool:
    """Returns whether the value `v` holds each number below its size exactly once."""
    v = _unwrapped(v, program)
    if _counts(v, program):
        return True
    if (node := program.makers.get(v)) is None:
        return False
    if node.name in ("sort", "rev"):
        return _is_permutation(node.inputs[node.outputs.index(v)], program)
    move = row_move(node, program)
    return move is not None and _is_permutation(move.rows, program)


def _inverse_of(v: int, program: Program) -> int | None:
    """Returns the permutation that `v` was made to undo, by an `argsort` or a scatter, if any."""
    if len(program.shape(v)) != 1:  # A move of its rows has an index for each row, not each number.
        return None
    node = program.makers[v]
    if node.name == "sort" and node.outputs[1:] == (v,):
        keys, values = node.inputs
        undoes = _counts(values, program) and _is_permutation(keys, program)
        return keys if undoes else None
    move = row_move(node, program)
    return move.indices if move and move.scatters and _counts(move.rows, program) else None


def _counts(v: int, program: Program) -> bool:
    """Returns whether the value `v` is 0, 1, 2 and so on."""
    v = _unwrapped(v, program)
    node = program.makers.get(v)
    is_iota = node is not None and node.name == "iota" and len(program.shape(v)) == 1
    return is_iota and _holds_its_size(v, program)


def _holds_its_size(v: int, program: Program) -> bool:
    """Returns whether `v` has integers that are wide enough to number its elements."""
    aval = program.avals[v]
    return bool(jnp.issubdtype(aval.dtype, jnp.integer)) and aval.size <= jnp.iinfo(aval.dtype).max


def _unwrapped(v: int, program: Program) -> int:
    """Goes back through the steps that leave a permutation's elements, and their order, alone."""
    while (node := program.makers.get(v)) and _holds_its_size(v, program):
        if node.is_a(Op.SELECT):  # JAX adds the length to an index below zero, and there is none.
            test = program.makers.get(node.inputs[0])
            if not (test and test.name == "lt" and test.inputs[0] == node.inputs[1]):
                break
            if not np.array_equal(program.literals.get(test.inputs[1], 1), 0):
                break
            v = node.inputs[1]
        elif node.is_a(Op.VIEW, Op.CAST, Op.BROADCAST):
            if node.name == "reshape" and node.params["dimensions"] is not None:
                break
            if program.avals[node.inputs[0]].size != program.avals[v].size:
                break
            v = node.inputs[0]
        else:
            break
    return v
