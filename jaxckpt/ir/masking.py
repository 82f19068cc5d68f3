"""Keeps a multiplication by a boolean mask a selection, wherever a rewrite moves it.

XLA turns `x * mask.astype(float)` into `where(mask, x, 0)`, in both passes, so a NaN that the mask
hides does no harm under `jax.jit`. It does so only while the cast feeds the multiplication
directly, and a loop or a checkpoint between the two would bring the NaN back. So such a
multiplication becomes a primitive that always selects. To the rest of the package it is still a
`mul`.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxckpt.types import Value

# Its parameter `mask` is the position of the operand that holds only zeros and ones.
masked_p = core.Primitive("jaxckpt_masked")


def makes_mask(eqn: Any) -> bool:
    """Returns whether an equation casts bools to floats."""
    is_cast = eqn.primitive.name == "convert_element_type" and eqn.invars[0].aval.dtype == bool
    return is_cast and jax.numpy.issubdtype(eqn.outvars[0].aval.dtype, jax.numpy.inexact)


def marked(eqn: Any, are_masks: Sequence[bool]) -> core.JaxprEqn:
    """Returns a `mul` as a selection if XLA would make it one, and any other equation unchanged.

    `are_masks` says which operands were cast from bools. A mask that is broadcast does not count.
    """
    for position, is_mask in enumerate(are_masks if eqn.primitive.name == "mul" else ()):
        result, operands = eqn.outvars[0].aval, [var.aval for var in eqn.invars]
        same_dtype = all(x.dtype == result.dtype for x in operands)
        if is_mask and same_dtype and operands[position].shape == result.shape:
            return eqn.replace(primitive=masked_p, params={"mask": position})
    return eqn


def _select(*operands: Value, mask: int) -> Value:
    return jax.numpy.where(operands[mask] != 0, operands[1 - mask], 0).astype(operands[mask].dtype)


def _with(operands: Sequence[Value], x: Value, mask: int) -> Value:
    """Applies the mask among `operands` to `x`, which takes the other operand's place."""
    return masked_p.bind(*((operands[0], x) if mask == 0 else (x, operands[1])), mask=mask)


def _jvp(operands: Sequence[Value], tangents: Sequence[Value], *, mask: int) -> tuple[Value, Value]:
    result, tangent = masked_p.bind(*operands, mask=mask), tangents[1 - mask]
    if isinstance(tangent, ad.Zero):
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    return result, _with(operands, tangent, mask)


def _transpose(cotangent: Value, *operands: Value, mask: int) -> list[Value]:
    pulled: list[Value] = [None, None]
    if not isinstance(cotangent, ad.Zero):
        # Whatever `mul` would sum the cotangent over, as it does for a broadcast operand.
        spread = jax.linear_transpose(
            lambda x: lax.mul(x, lax.full_like(cotangent, 1)), operands[1 - mask].aval
        )
        (pulled[1 - mask],) = spread(_with(operands, cotangent, mask))
    return pulled


def _batch(axis: Any, operands: Sequence[Value], dims: Sequence[Any], *, mask: int) -> Any:
    if all(dim is None for dim in dims):
        return masked_p.bind(*operands, mask=mask), None
    spread = jax.vmap(jax.numpy.broadcast_arrays, tuple(dims))(*operands)
    return masked_p.bind(*spread, mask=mask), 0


masked_p.def_impl(_select)
masked_p.def_abstract_eval(lambda x, y, *, mask: jax.make_jaxpr(lax.mul)(x, y).out_avals[0])
mlir.register_lowering(masked_p, mlir.lower_fun(_select, multiple_results=False))
ad.primitive_jvps[masked_p] = _jvp
ad.primitive_transposes[masked_p] = _transpose
batching.fancy_primitive_batchers[masked_p] = _batch
