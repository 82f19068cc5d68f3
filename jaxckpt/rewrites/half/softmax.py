"""Finds attention's softmaxes, and keeps only their rounded result for the backward pass.

A softmax needs float32, and JAX would keep its float32 result for the gradient. The next matmul
keeps a half-precision copy anyway. With a derivative that reads this copy, a softmax costs no
memory of its own.
"""

import functools
import pathlib
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxckpt.ir import params
from jaxckpt.ir.flow import downstream, upstream
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program, is_float
from jaxckpt.ir.splice import leading_to
from jaxckpt.ir.versions import transposes_checkpoints
from jaxckpt.rewrites.half import rules
from jaxckpt.types import PyTree

# The operations that dropout and changes of layout are made of.
_ON_THE_WAY = (Op.SELECTION, Op.MUL, Op.DIV, Op.CAST)


class Softmax(NamedTuple):
    """The values of one softmax in a program.

    Attributes:
        logits: The value that its derivative is taken with respect to.
        terms: The array that it sums.
        axes: The axes that it sums over.
        transposes: The nodes that bring the logits into the result's layout, as under `vmap`.
    """

    logits: int
    terms: int
    axes: tuple[int, ...]
    transposes: tuple[Node, ...] = ()


def find_softmaxes(program: Program) -> dict[int, Softmax]:
    """Returns the float32 softmaxes that only matmuls read in the end, keyed by their result."""
    found = {v: x for v, x in softmaxes_in(program).items() if rules.is_float32(program.avals[v])}
    escaping = _escaping(program) if found else set()
    return {v: softmax for v, softmax in found.items() if v not in escaping}


def softmaxes_in(program: Program) -> dict[int, Softmax]:
    """Returns all of a program's softmaxes, keyed by their result.

    The result of `rounded` counts as a softmax too, and comes after the one that it rounds.
    """
    found = dict(_written_out(program))
    for node in (node for node in program.nodes if node.is_a(Op.CUSTOM_JVP)):
        # In a tile of the batch, each such function takes the tile's start first.
        given = [v for v in node.inputs if program.shape(v) or is_float(program.avals[v])]
        if params.defining_file(node) == pathlib.Path(__file__):
            sources = (v for n in reversed(leading_to(program.nodes, given[1:])) for v in n.outputs)
            if exact := next((found[v] for v in sources if v in found), None):
                found[node.outputs[0]] = Softmax(given[0], given[0], exact.axes)
        elif params.is_jax_function(node) and len(given) == 1:
            (body,) = node.bodies
            inner = dict(_written_out(body)).get(body.outputs[0])
            if inner and (transposes := _transposes_to(inner.logits, body)) is not None:
                found[node.outputs[0]] = Softmax(given[0], given[0], inner.axes, transposes)
    return found


def unshifted(program: Program, softmax: Softmax) -> int:
    """Returns the logits of a softmax over one axis, before their row's maximum is taken off."""
    makers = {v: node for node in program.nodes for v in node.outputs}
    reductions = (node for node in program.nodes if node.is_a(Op.REDUCTION))
    maxima = (n.outputs[0] for n in reductions if is_float(program.avals[n.outputs[0]]))
    reduced, logits, (axis,) = downstream(program.nodes, maxima), softmax.logits, softmax.axes
    while (node := makers.get(logits)) and node.is_a(Op.SUB):
        shapes = [program.shape(v) for v in node.inputs]
        if shapes[0] != program.shape(logits) or shapes[1][axis : axis + 1] not in ((), (1,)):
            break
        if node.inputs[1] not in reduced:
            break  # It may be a mask's fill, which rounds the scores away.
        logits = node.inputs[0]
    return logits


def rounded(
    logits: jax.Array, result: jax.Array, axes: tuple[int, ...], half: np.dtype
) -> jax.Array:
    """Casts `result`, the softmax of `logits`, to `half`, with a derivative that reads the cast."""
    return _softmax(axes, logits, lax.stop_gradient(result).astype(half))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _softmax(axes: tuple[int, ...], logits: jax.Array, result: jax.Array) -> jax.Array:
    return result


@_softmax.defjvp
def _softmax_jvp(axes: tuple[int, ...], primals: PyTree, tangents: PyTree) -> PyTree:
    def change(result: jax.Array, tangent: jax.Array) -> jax.Array:
        wide = result.astype(jnp.float32)
        return (wide * (tangent - (wide * tangent).sum(axes, keepdims=True))).astype(result.dtype)

    result = _softmax(axes, *primals)
    # The checkpoint keeps JAX, and the compiler, from storing the widened copy.
    rule = jax.checkpoint(change) if transposes_checkpoints() else change
    return result, rule(result, tangents[0])


def _transposes_to(v: int, body: Program) -> tuple[Node, ...] | None:
    """Returns the transposes from a body's input to `v`, or None if more than a shift is there."""
    found: tuple[Node, ...] = ()
    for node in reversed(body.nodes):
        if v in node.outputs:
            if not node.is_a(Op.TRANSPOSE, Op.SUB):
                return None
            found, v = (node, *found) if node.is_a(Op.TRANSPOSE) else found, node.inputs[0]
    return found if v in body.inputs else None


def _written_out(program: Program) -> Iterator[tuple[int, Softmax]]:
    """Yields each `exp(z) / exp(z).sum(axes, keepdims=True)`, with the value that is its result."""
    makers = {v: node for node in program.nodes for v in node.outputs}

    def made_by(op: Op, v: int) -> Node | None:
        return makers[v] if v in makers and makers[v].is_a(op) else None

    def before_casts(v: int) -> int:
        """Looks through casts between floats, since JAX sums half precision in float32."""
        cast = made_by(Op.CAST, v)
        return before_casts(cast.inputs[0]) if cast and is_float(program.avals[v]) else v

    for node in program.nodes:
        if not node.is_a(Op.DIV):
            continue
        terms, divisor = node.inputs
        uncast = before_casts if program.avals[terms].dtype.itemsize < 4 else int
        power, spread = made_by(Op.EXP, terms), made_by(Op.BROADCAST, uncast(divisor))
        total = made_by(Op.SUM, uncast(spread.inputs[0])) if spread else None
        if power and spread and total and uncast(total.inputs[0]) == terms:
            shape = program.shape(terms)
            axes = params.axes_restored(total, spread, len(shape))
            if axes is not None and program.shape(node.outputs[0]) == shape:
                yield node.outputs[0], Softmax(power.inputs[0], terms, axes)


def _escaping(program: Program) -> set[int]:
    """Returns the values with a use that does not end in a half-precision matmul."""

    def operands(node: Node, found: set[int]) -> tuple[int, ...]:
        passes = node.is_a(*_ON_THE_WAY) and found.isdisjoint(node.outputs)
        return () if passes or rules.is_castable_matmul(node, program) else node.inputs

    return upstream(program.nodes, program.outputs, operands)
