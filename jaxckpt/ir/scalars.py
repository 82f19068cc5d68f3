"""Works out the values that hold one number throughout, known before the program runs."""

import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program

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


# What masks are built with, besides.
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
    copies = node.is_a(Op.VIEW, Op.BROADCAST, Op.TRANSPOSE, Op.CAST)
    function = (lambda x: x) if copies else (_FUNCTIONS | _LOGIC).get(node.name)
    dtypes = [program.avals[v].dtype for v in (*node.inputs, *node.outputs)]
    if function is None or not all(isinstance(t, np.dtype) and t.kind != "c" for t in dtypes):
        return None
    with np.errstate(all="ignore"):
        typed = [np.asarray(x).astype(t) for x, t in zip(operands, dtypes, strict=False)]
        return float(np.asarray(function(*typed)).astype(dtypes[-1]))


def scalar_of(program: Program, v: int) -> float | None:
    """The number in every element of a value, as of a scale or a mask's fill, or None."""
    dtype = getattr(program.avals[v], "dtype", None)
    if v in program.given:
        is_number = isinstance(dtype, np.dtype) and dtype.kind != "c" and not program.shape(v)
        return float(program.given[v]) if is_number else None
    node = next((node for node in program.nodes if v in node.outputs), None)
    if node is None or not isinstance(dtype, np.dtype) or dtype.kind not in "fV":
        return None
    copies = node.is_a(Op.VIEW, Op.BROADCAST, Op.TRANSPOSE, Op.CAST)
    function = (lambda x: x) if copies else _FUNCTIONS.get(node.name)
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

    Sums and products are real, so that they scale as the arrays would. So is all simple arithmetic
    on operands that are not `per_row`. Anything else is an arbitrary function, from 1 to 2.
    """
    xs, result = np.array(operands, np.float64), math.nan
    scales = (
        node.is_a(Op.ADD, Op.MUL) or node.name == "neg" or (node.is_a(Op.DIV) and not per_row[1])
    )
    with np.errstate(all="ignore"):
        if node.is_a(Op.VIEW, Op.BROADCAST, Op.TRANSPOSE, Op.CAST):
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
    inner = (x for body in node.bodies for x in body.literals.values() if not np.ndim(x))
    text = " ".join([node.name, *(f"{x:.3e}" for x in xs), *map(str, inner)])
    return 1 + zlib.crc32(text.encode()) / 2**32
