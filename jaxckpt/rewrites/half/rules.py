"""Which operations may run in half precision.

Layers have no names in a trace, so two questions tell them apart. What is a value made of (its
`Kind`)? And does it lead to a product through harmless operations only (`leads_to_product`)? A bias
or an activation function has a product on both sides. A softmax, a statistic and a loss do not.
"""

import enum
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxckpt.ir.program import PRODUCTS, Node, Program


class Kind(enum.IntEnum):
    """What a value is made of. A mixture is of the highest kind among its parts."""

    GIVEN = 0  # Weights, data, constants, and what is computed from those alone.
    NORMALIZED = 1  # Just divided by a statistic: in float32, and free to leave it.
    HALF = 2  # A product's result, or harmlessly derived from one.
    WIDE = 3  # A statistic, an exponential or a running total, which needs float32.
    EXTREME = 4  # Holds a constant that half precision cannot.


# These move or choose elements, and so round nothing.
MOVES = frozenset(
    {"broadcast_in_dim", "concatenate", "copy", "dynamic_slice", "dynamic_update_slice", "gather"}
    | {"name", "pad", "reshape", "reshard", "rev", "select_n", "sharding_constraint", "slice"}
    | {"split", "squeeze", "stack", "stop_gradient", "tile", "transpose", "unstack"}
    | {"abs", "clamp", "max", "min", "neg", "reduce_window_max", "reduce_window_min"}
)
ARITHMETIC = frozenset({"add", "add_any", "sub", "mul", "div"})
# Whatever goes in, the result is small.
BOUNDED = frozenset({"tanh", "logistic", "erf", "erfc"})
POWERS = frozenset({"integer_pow", "square"})
CUSTOM = frozenset({"custom_jvp_call", "custom_vjp_call"})
_HARMLESS = MOVES | ARITHMETIC | BOUNDED | POWERS | {"convert_element_type"}


def is_single(aval: Any) -> bool:
    return getattr(aval, "dtype", None) == jnp.float32


def is_product(node: Node, program: Program) -> bool:
    """Whether `node` is a float32 product that gains from half precision, and has not opted out."""
    if node.name not in PRODUCTS:
        return False
    lhs, rhs, result = (program.avals[v] for v in (*node.inputs[:2], *node.outputs))
    if not all(map(is_single, (lhs, rhs, result))):
        return False
    precision = node.params["precision"]
    asked = precision if isinstance(precision, tuple) else (precision,)
    if any(p not in (None, lax.Precision.DEFAULT, lax.Precision.HIGH) for p in asked):
        return False
    if node.name != "dot_general":
        return True
    # An outer product makes position angles, and an inner product is a weighted sum, as in a loss.
    (contracted, _), (batch, _) = node.params["dimension_numbers"]
    depth, rows = (math.prod(lhs.shape[i] for i in axes) for axes in (contracted, batch))
    return depth > 1 and result.size > rows


def holds_products(node: Node) -> bool:
    return any(
        is_product(inner, body) or holds_products(inner)
        for body in node.bodies
        for inner in body.nodes
    )


def is_solver(node: Node) -> bool:
    """Whether the node iterates to a tolerance, which half precision might never meet."""
    loops = (inner.name == "while" for body in node.bodies for inner in body.walk())
    return node.name == "custom_linear_solve" or (node.name in CUSTOM and any(loops))


def repeats(node: Node, program: Program, v: int) -> bool:
    """Whether the node may read an element of `v` many times. Its gradient is then a sum."""
    if node.name == "gather":
        return not node.params["unique_indices"]
    if node.name in ("reduce_window_max", "reduce_window_min"):
        windows = zip(node.params["window_dimensions"], node.params["window_strides"], strict=True)
        return any(size > stride for size, stride in windows)
    joins = node.name in ("concatenate", "dynamic_update_slice", "pad", "stack")
    return not joins and program.avals[v].size < program.avals[node.outputs[0]].size


def is_harmless(node: Node, program: Program) -> bool:
    """Whether rounding the node's operands or results to half precision does no more than round."""
    if node.name in CUSTOM:
        body = node.bodies[0]
        return all(is_harmless(inner, body) for inner in body.nodes)
    return node.name in _HARMLESS or not any(is_single(program.avals[v]) for v in node.outputs)


def leads_to_product(program: Program, seeds: Iterable[int]) -> set[int]:
    """The values from which harmless operations lead to a product, or to one of `seeds`."""
    leading = set(seeds)
    for node in reversed(program.nodes):
        wanted = [v in leading for v in node.outputs]
        found: Iterable[int] = ()
        if is_product(node, program):
            found = node.inputs
        elif node.name in ("remat2", "jit"):
            (body,) = node.bodies
            inside = leads_to_product(body, chosen(body.outputs, wanted))
            found = chosen(node.inputs, [v in inside for v in body.inputs])
        elif holds_products(node) or (any(wanted) and is_harmless(node, program)):
            found = node.inputs
        leading.update(v for v in found if is_single(program.avals[v]))
    return leading


def chosen(values: Sequence[int], flags: Sequence[bool]) -> list[int]:
    return [v for v, flag in zip(values, flags, strict=True) if flag]


def constant_kind(value: Any, aval: Any, dtype: Any) -> Kind:
    """`EXTREME` for a constant that overflows `dtype`, or a scalar that vanishes in it."""
    if isinstance(value, jax.core.Tracer) or not is_single(aval):
        return Kind.GIVEN
    if isinstance(value, jax.Array) and not value.is_fully_addressable:
        return Kind.GIVEN
    sizes, limits = np.abs(np.asarray(value, np.float32)), jnp.finfo(dtype)
    overflows = np.any(np.isfinite(sizes) & (sizes > float(limits.max)))
    vanishes = sizes.size == 1 and 0 < sizes.item() < float(limits.tiny)
    return Kind.EXTREME if overflows or vanishes else Kind.GIVEN


def result_kind(node: Node, kinds: Sequence[Kind], *, harmless: bool, dtype: Any) -> Kind:
    """The kind of the results of a node that is no product, from those of its float32 operands."""
    top = max(kinds, default=Kind.GIVEN)
    activations = sum(kind != Kind.GIVEN for kind in kinds)
    if not harmless:
        return Kind.WIDE if activations or node.name.startswith("reduce") else Kind.GIVEN
    if top == Kind.GIVEN:
        return top
    if node.name in BOUNDED:
        return Kind.HALF
    if top == Kind.EXTREME:
        return top
    if node.name in POWERS and dtype == jnp.float16:
        return Kind.WIDE  # The cube in a GELU overflows from 41 on.
    if node.name == "div" and kinds[-1] != Kind.GIVEN:
        return Kind.NORMALIZED if activations > 1 else Kind.WIDE
    if node.name == "mul" and top == Kind.WIDE and activations > 1:
        return Kind.NORMALIZED
    # A normalization's own gain and bias stay with it. Whatever comes next may round.
    if top == Kind.NORMALIZED and (node.name not in ARITHMETIC or activations > 1):
        return top if len(kinds) == 1 and node.name in MOVES else Kind.HALF
    return top
