"""Edits a tile's backward pass where the form that JAX gives it keeps XLA from fusing.

The gradient of a label's logit is a scatter, which needs all of a tile's logits in memory in
float32. And a weight's gradient is rounded to half precision, stored and read again before it is
added to its float32 total. In a language model's head the two take a third of the traffic.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxckpt.ir import params
from jaxckpt.ir.evaluate import run
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program, trace
from jaxckpt.ir.splice import Edit, spliced
from jaxckpt.ir.versions import widens_any_matmul
from jaxckpt.types import Value


def fusibly(pullback: Callable[[], Sequence[Value]], summed: Collection[int]) -> list[Value]:
    """Runs `pullback` with both edits. Results at the positions `summed` may be in float32."""
    program = trace(pullback)
    edits = [
        Edit([node], node.inputs, node.outputs, functools.partial(_added_by_comparing, dim))
        for node in program.nodes
        if (dim := params.picked_axis(node, program)) is not None
    ]
    program = spliced(program, edits)
    wide = {_matmul_behind(program, program.outputs[i]) for i in summed if widens_any_matmul()}
    nodes = (
        n.with_changed(preferred_element_type=np.dtype("f4")) if n in wide else n
        for n in program.nodes
    )
    return run(dataclasses.replace(program, nodes=tuple(nodes), calls={}), [])


def _added_by_comparing(dim: int, total: Value, places: Value, updates: Value) -> list[Value]:
    """Adds each row's update at its place along `dim`, by a selection in place of a scatter."""
    rows = [1 if d == dim else n for d, n in enumerate(total.shape)]
    is_picked = lax.broadcasted_iota(np.int32, total.shape, dim) == places.reshape(rows)
    return [total + jnp.where(is_picked, updates.reshape(rows), 0)]


def _matmul_behind(program: Program, v: int) -> Node | None:
    """Finds the half-precision matmul that makes a result, if nothing else reads what it makes."""
    makers = {w: node for node in program.nodes for w in node.outputs}
    reads = [*program.outputs, *(w for node in program.nodes for w in node.inputs)]
    while (node := makers.get(v)) and reads.count(v) == 1:
        if params.matmul_dims(node):
            is_half = program.avals[v].dtype in (jnp.bfloat16, np.float16)
            return node if is_half and not params.asks_for_precision(node) else None
        if not node.is_a(Op.TRANSPOSE, Op.VIEW, Op.CAST) or node.is_a(Op.MARK):
            break
        v = node.inputs[0]
    return None
