"""Which operations may run in half precision.

Layers have no names in a trace, so two questions tell them apart. What is a value made of (its
`Origin`)? And does it lead to a product through harmless operations only (`leads_to_matmul`)? A
bias or an activation function has a product on both sides. A softmax, a statistic and a loss do
not.
"""

import enum
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt.ir import params
from jaxckpt.ir.flow import upstream
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program
from jaxckpt.types import Aval


class Origin(enum.IntEnum):
    """What a value is made of. A mixture is of the highest kind among its parts."""

    GIVEN = 0  # Weights, data, constants, and what is computed from those alone.
    NORMALIZED = 1  # Just divided by a statistic: in float32, and free to leave it.
    HALF = 2  # A product's result, or harmlessly derived from one.
    WIDE = 3  # A statistic, an exponential or a running total, which needs float32.
    EXTREME = 4  # Holds a constant that half precision cannot.


_HARMLESS = (Op.SELECTION, Op.ARITHMETIC, Op.BOUNDED, Op.POWER, Op.CAST)


def is_single(aval: Aval) -> bool:
    return getattr(aval, "dtype", None) == jnp.float32


def is_matmul(node: Node, program: Program) -> bool:
    """Whether `node` is a float32 product that gains from half precision, and has not opted out."""
    if not node.is_a(Op.MATMUL) or params.asks_for_precision(node):
        return False
    single = all(is_single(program.avals[v]) for v in (*node.inputs[:2], *node.outputs))
    # An outer product makes position angles, and an inner product is a weighted sum, as in a loss.
    return single and not params.is_of_vectors(node, program)


def holds_matmuls(node: Node) -> bool:
    return any(multiplies(inner, body) for body in node.bodies for inner in body.nodes)


def multiplies(node: Node, program: Program) -> bool:
    return is_matmul(node, program) or holds_matmuls(node)


def is_solver(node: Node) -> bool:
    """Whether the node iterates to a tolerance, which half precision might never meet."""
    loops = (inner.is_a(Op.WHILE) for inner in node.walk())
    return node.is_a(Op.LINEAR_SOLVE) or (node.is_a(Op.CUSTOM_DERIVATIVE) and any(loops))


def is_harmless(node: Node, program: Program) -> bool:
    """Whether rounding the node's operands or results to half precision does no more than round."""
    if node.is_a(Op.CUSTOM_DERIVATIVE):
        body = node.bodies[0]
        return all(is_harmless(inner, body) for inner in body.nodes)
    return node.is_a(*_HARMLESS) or not any(is_single(program.avals[v]) for v in node.outputs)


def leads_to_matmul(program: Program, seeds: Iterable[int]) -> set[int]:
    """The values from which harmless operations lead to a product, or to one of `seeds`."""

    def operands(node: Node, leading: set[int]) -> list[int]:
        wanted = [v in leading for v in node.outputs]
        found: Sequence[int] = ()
        if node.is_a(Op.CHECKPOINT, Op.CALL):
            (body,) = node.bodies
            inside = leads_to_matmul(body, chosen(body.outputs, wanted))
            found = [v for v, inner in node.entering(body) if inner in inside]
        elif multiplies(node, program) or (any(wanted) and is_harmless(node, program)):
            found = node.inputs
        return [v for v in found if is_single(program.avals[v])]

    return upstream(program.nodes, seeds, operands)


def chosen(values: Sequence[int], flags: Sequence[bool]) -> list[int]:
    return [v for v, flag in zip(values, flags, strict=True) if flag]


def constant_kind(value: Any, aval: Aval, dtype: np.dtype) -> Origin:
    """`EXTREME` for a constant that overflows `dtype`, or a scalar that vanishes in it."""
    if isinstance(value, jax.core.Tracer) or not is_single(aval):
        return Origin.GIVEN
    if isinstance(value, jax.Array) and not value.is_fully_addressable:
        return Origin.GIVEN
    sizes, limits = np.abs(np.asarray(value, np.float32)), jnp.finfo(dtype)
    overflows = np.any(np.isfinite(sizes) & (sizes > float(limits.max)))
    vanishes = sizes.size == 1 and 0 < sizes.item() < float(limits.tiny)
    return Origin.EXTREME if overflows or vanishes else Origin.GIVEN


def result_kind(node: Node, kinds: Sequence[Origin], *, harmless: bool, dtype: np.dtype) -> Origin:
    """The kind of the results of a node that is no product, from those of its float32 operands."""
    top = max(kinds, default=Origin.GIVEN)
    activations = sum(kind != Origin.GIVEN for kind in kinds)
    if not harmless:
        return Origin.WIDE if activations or node.is_a(Op.REDUCTION) else Origin.GIVEN
    if top == Origin.GIVEN:
        return top
    if node.is_a(Op.BOUNDED):
        return Origin.HALF
    if top == Origin.EXTREME:
        return top
    if node.is_a(Op.POWER) and dtype == jnp.float16:
        return Origin.WIDE  # The cube in a GELU overflows from 41 on.
    if node.is_a(Op.DIV) and kinds[-1] != Origin.GIVEN:
        return Origin.NORMALIZED if activations > 1 else Origin.WIDE
    if node.is_a(Op.MUL) and top == Origin.WIDE and activations > 1:
        return Origin.NORMALIZED
    # A normalization's own gain and bias stay with it. Whatever comes next may round.
    if top == Origin.NORMALIZED and (not node.is_a(Op.ARITHMETIC) or activations > 1):
        return top if len(kinds) == 1 and node.is_a(Op.SELECTION) else Origin.HALF
    return top
