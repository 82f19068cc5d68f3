"""Decides which operations may run in half precision.

Layers have no names in a trace, so two questions tell them apart. What is a value made of (its
`Origin`)? And does it lead to a matmul through harmless operations only (`leads_to_matmul`)? A bias
or an activation function has a matmul on both sides. A softmax, a statistic and a loss do not.
Convolutions count as matmuls here.
"""

import enum
import itertools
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
    """What a value is made of. A mixture takes the highest origin among its parts."""

    GIVEN = 0  # Weights, data, constants, and what is computed from those alone.
    NORMALIZED = 1  # Just divided by a statistic: in float32, and free to leave it.
    HALF = 2  # A matmul's result, or harmlessly derived from one.
    WIDE = 3  # A statistic, an exponential or a running total, which needs float32.
    EXTREME = 4  # Holds a constant that half precision cannot.


_HARMLESS = (Op.SELECTION, Op.ARITHMETIC, Op.BOUNDED, Op.POWER, Op.CAST)


def is_float32(aval: Aval) -> bool:
    """Returns whether a type is that of a float32 array. Some types have no dtype."""
    return getattr(aval, "dtype", None) == jnp.float32


def is_castable_matmul(node: Node, program: Program) -> bool:
    """Returns whether a node is a float32 matmul that gains from half precision and allows it."""
    if not node.is_a(Op.MATMUL) or params.asks_for_precision(node):
        return False
    single = all(is_float32(program.avals[v]) for v in (*node.inputs[:2], *node.outputs))
    # An outer product makes position angles, and an inner product is a weighted sum, as in a loss.
    return single and not params.is_of_vectors(node, program)


def holds_matmuls(node: Node) -> bool:
    """Returns whether a castable matmul lies in one of a node's bodies, at any depth."""
    return any(has_matmul(inner, body) for body in node.bodies for inner in body.nodes)


def has_matmul(node: Node, program: Program) -> bool:
    """Returns whether a node is a castable matmul, or holds one."""
    return is_castable_matmul(node, program) or holds_matmuls(node)


def is_solver(node: Node) -> bool:
    """Returns whether a node iterates to a tolerance, which half precision might never meet."""
    loops = (inner.is_a(Op.WHILE) for inner in node.walk())
    return node.is_a(Op.LINEAR_SOLVE) or (node.is_a(Op.CUSTOM_DERIVATIVE) and any(loops))


def is_harmless(node: Node, program: Program) -> bool:
    """Returns whether half precision only rounds a node's result, without growing the error."""
    if node.is_a(Op.CUSTOM_DERIVATIVE):
        body = node.bodies[0]
        return all(is_harmless(inner, body) for inner in body.nodes)
    return node.is_a(*_HARMLESS) or not any(is_float32(program.avals[v]) for v in node.outputs)


def leads_to_matmul(program: Program, targets: Iterable[int]) -> set[int]:
    """Returns the values that reach a matmul, or one of `targets`, by harmless operations."""

    def operands(node: Node, leading: set[int]) -> list[int]:
        wanted = [v in leading for v in node.outputs]
        found: Sequence[int] = ()
        if node.is_a(Op.CHECKPOINT, Op.CALL):
            (body,) = node.bodies
            inside = leads_to_matmul(body, itertools.compress(body.outputs, wanted))
            found = [v for v, inner in node.entering(body) if inner in inside]
        elif has_matmul(node, program) or (any(wanted) and is_harmless(node, program)):
            found = node.inputs
        return [v for v in found if is_float32(program.avals[v])]

    return upstream(program.nodes, targets, operands)


def constant_origin(value: Any, aval: Aval, dtype: np.dtype) -> Origin:
    """Returns `EXTREME` for a constant that overflows `dtype`, or a scalar that vanishes in it.

    Any other constant, or one that cannot be read here, is `GIVEN`.
    """
    if isinstance(value, jax.core.Tracer) or not is_float32(aval):
        return Origin.GIVEN
    if isinstance(value, jax.Array) and not value.is_fully_addressable:
        return Origin.GIVEN
    sizes, limits = np.abs(np.asarray(value, np.float32)), jnp.finfo(dtype)
    overflows = np.any(np.isfinite(sizes) & (sizes > float(limits.max)))
    vanishes = sizes.size == 1 and 0 < sizes.item() < float(limits.tiny)
    return Origin.EXTREME if overflows or vanishes else Origin.GIVEN


def result_origin(
    node: Node, program: Program, origins: Sequence[Origin], dtype: np.dtype
) -> Origin:
    """Returns the origin of the results of a node that is no matmul.

    `origins` are those of its float32 operands, and `dtype` is the half-precision type.
    """
    top = max(origins, default=Origin.GIVEN)
    activations = sum(origin != Origin.GIVEN for origin in origins)
    if not is_harmless(node, program):
        return Origin.WIDE if activations or node.is_a(Op.REDUCTION) else Origin.GIVEN
    if top == Origin.GIVEN:
        return top
    if node.is_a(Op.BOUNDED):
        return Origin.HALF
    if top == Origin.EXTREME:
        return top
    if node.is_a(Op.POWER) and dtype == jnp.float16:
        return Origin.WIDE  # The cube in a GELU overflows from 41 on.
    if node.is_a(Op.DIV) and origins[-1] != Origin.GIVEN:
        return Origin.NORMALIZED if activations > 1 else Origin.WIDE
    if node.is_a(Op.MUL) and top == Origin.WIDE and activations > 1:
        return Origin.NORMALIZED
    # A normalization's own gain and bias stay with it. Whatever comes next may round.
    if top == Origin.NORMALIZED and (not node.is_a(Op.ARITHMETIC) or activations > 1):
        return top if len(origins) == 1 and node.is_a(Op.SELECTION) else Origin.HALF
    return top
