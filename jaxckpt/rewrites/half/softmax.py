"""Finds attention's softmaxes, and keeps only their rounded result for the backward pass.

The next product keeps that array anyway, so a softmax then costs no memory of its own.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxckpt.ir.program import Node, Program
from jaxckpt.rewrites.half import rules

# What dropout and changes of layout are made of.
_ON_THE_WAY = rules.MOVES | {"mul", "div", "convert_element_type"}


class Softmax(NamedTuple):
    """`terms` is the array that is summed, and `logits` the one that the derivative is for."""

    logits: int
    terms: int
    axes: tuple[int, ...]


def find_softmaxes(program: Program) -> dict[int, Softmax]:
    """The float32 softmaxes that nothing but products read in the end, by their result."""
    found = dict(_written_out(program))
    for node in program.nodes:
        if node.name == "custom_jvp_call" and node.is_jax_function and len(node.inputs) == 1:
            (body,) = node.bodies
            if inner := dict(_written_out(body)).get(body.outputs[0]):
                found[node.outputs[0]] = Softmax(node.inputs[0], node.inputs[0], inner.axes)
    absorbed = _absorbed(program) if found else set()
    return {v: softmax for v, softmax in found.items() if v in absorbed}


def rounded(logits: jax.Array, result: jax.Array, axes: tuple[int, ...], half: Any) -> jax.Array:
    """`result`, which is the softmax of `logits`, in half precision."""
    return _softmax(axes, logits, lax.stop_gradient(result).astype(half))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _softmax(axes: tuple[int, ...], logits: jax.Array, result: jax.Array) -> jax.Array:
    return result


@_softmax.defjvp
def _softmax_jvp(axes: tuple[int, ...], primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    # The checkpoint keeps JAX, and the compiler, from storing the widened copy.
    @jax.checkpoint
    def change(result: jax.Array, tangent: jax.Array) -> jax.Array:
        wide = result.astype(jnp.float32)
        return (wide * (tangent - (wide * tangent).sum(axes, keepdims=True))).astype(result.dtype)

    result = _softmax(axes, *primals)
    return result, change(result, tangents[0])


def _written_out(program: Program) -> Iterator[tuple[int, Softmax]]:
    """Each `exp(z) / exp(z).sum(axes, keepdims=True)`."""
    makers = {v: node for node in program.nodes for v in node.outputs}

    def made_by(name: str, v: int) -> Node | None:
        return makers[v] if v in makers and makers[v].name == name else None

    for node in program.nodes:
        if node.name != "div" or not rules.is_single(program.avals[node.outputs[0]]):
            continue
        terms, divisor = node.inputs
        power, spread = made_by("exp", terms), made_by("broadcast_in_dim", divisor)
        total = made_by("reduce_sum", spread.inputs[0]) if spread else None
        if power and spread and total and total.inputs == (terms,):
            axes, shape = tuple(total.params["axes"]), program.avals[terms].shape
            others = tuple(axis for axis in range(len(shape)) if axis not in axes)
            in_place = tuple(spread.params["broadcast_dimensions"]) == others
            if in_place and program.avals[node.outputs[0]].shape == shape:
                yield node.outputs[0], Softmax(power.inputs[0], terms, axes)


def _absorbed(program: Program) -> set[int]:
    """The values whose every use ends in a half-precision product."""
    verdicts: dict[int, bool] = defaultdict(lambda: True, dict.fromkeys(program.outputs, False))
    for node in reversed(program.nodes):
        passes = node.name in _ON_THE_WAY and all(verdicts.get(v, True) for v in node.outputs)
        for v in node.inputs:
            verdicts[v] &= passes or rules.is_product(node, program)
    return {v for v, verdict in verdicts.items() if verdict}
