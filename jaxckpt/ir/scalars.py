"""Evaluates operations on single numbers that stand for whole arrays, without running JAX.

Planning needs to know such things as a scale factor or the fill value of a mask, which a trace
holds only as a chain of operations on constants.
"""

import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program

_COPIES = (Op.VIEW, Op.BROADCAST, Op.TRANSPOSE, Op.CAST)
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "pow": np.power,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


# Masks are built with these too.
_LOGIC: dict[str, Callable[..., Any]] = {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "not": np.invert,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "min": np.minimum,
    "max": np.maximum,
    "log": np.log,
    "select_n": lambda which, *cases: cases[int(which)],
}


def on_numbers(node: Node, program: Program, operands: Sequence[float]) -> float | None:
    """Returns what an elementwise node makes of these numbers, or None if that is not known."""
    function = (lambda x: x) if node.is_a(*_COPIES) else (_FUNCTIONS | _LOGIC).get(node.name)
    dtypes = [program.avals[v].dtype for v in (*node.inputs, *node.outputs)]
    if function is None or not all(isinstance(t, np.dtype) and t.kind != "c" for t in dtypes):
        return None
    with np.errstate(all="ignore"):
        typed = [np.asarray(x).astype(t) for x, t in zip(operands, dtypes, strict=False)]
        return float(np.asarray(function(*typed)).astype(dtypes[-1]))


def scalar_of(program: Program, v: int) -> float | None:
    """Returns the number in every element of the value `v`, or None if that is not known."""
    dtype = getattr(program.avals[v], "dtype", None)
    if v in program.given:
        is_number = isinstance(dtype, np.dtype) and dtype.kind != "c" and not program.shape(v)
        return float(program.given[v]) if is_number else None
    node = program.makers.get(v)
    # NumPy gives bfloat16 and the 8-bit floats the kind "V".
    if node is None or not isinstance(dtype, np.dtype) or dtype.kind not in "fV":
        return None
    function = (lambda x: x) if node.is_a(*_COPIES) else _FUNCTIONS.get(node.name)
    operands = [scalar_of(program, w) for w in node.inputs] if function else [None]
    if function is None or None in operands:
        return None
    with np.errstate(all="ignore"):
        return float(np.asarray(function(*operands)).astype(dtype))


def in_miniature(
    node: Node,
    program: Program,
    operands: Sequence[float],
    per_row: Sequence[bool],
    adds_rows: bool,
) -> float:
    """Returns the number that stands for a node's results, if one stands for each operand.

    Sums and multiplications are really computed, so that they scale as the arrays would. So is all
    simple arithmetic on operands without the batch axis. Any other operation becomes an arbitrary
    function with values from 1 to 2.

    Args:
        per_row: Whether each operand depends on the batch axis.
        adds_rows: Whether the node sums over the batch axis.
    """
    xs, result = np.array(operands, np.float64), math.nan
    scales = node.is_a(Op.ADD, Op.MUL) or node.name == "neg"
    scales |= node.is_a(Op.DIV) and not per_row[1]
    with np.errstate(all="ignore"):
        if node.is_a(*_COPIES):
            result = xs[0]
        elif node.is_a(Op.SUM):
            before, after = (math.prod(program.shape(v[0])) for v in (node.inputs, node.outputs))
            result = xs[0] * before / max(after, 1)
        elif node.is_a(Op.MATMUL) and adds_rows:
            result = xs[0] * xs[1]
        elif node.name in ("concatenate", "stack") and not any(per_row):
            result = xs.mean()
        elif node.is_a(Op.COMPARISON) and math.prod(program.shape(node.outputs[0])) > 1:
            pass  # A mask, such as dropout's, that was false throughout would hide what it masks.
        elif node.is_a(Op.SELECT):
            result = xs[1] + xs[0] * (xs[-1] - xs[1]) if xs[0] not in (0, 1) else xs[1 + int(xs[0])]
        elif (scales or not any(per_row)) and node.name not in ("and", "or", "not"):
            result = (_FUNCTIONS | _LOGIC).get(node.name, lambda *_: math.nan)(*xs)
    if math.isfinite(result):
        return float(result)
    # A hash makes equal operations on equal numbers agree, and all others differ.
    inner = (x for body in node.bodies for x in body.literals.values() if not np.ndim(x))
    text = " ".join([node.name, *(f"{x:.3e}" for x in xs), *map(str, inner)])
    return 1 + zlib.crc32(text.encode()) / 2**32
