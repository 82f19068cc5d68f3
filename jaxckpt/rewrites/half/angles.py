"""Finds the values that feed a sine or cosine, which must stay in float32.

An angle of 100 in bfloat16 is off by up to a quarter, which would ruin a position encoding.
"""

from collections.abc import Collection, Iterable

import jax.numpy as jnp

from jaxckpt.ir.flow import upstream
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program, is_float


def feeding_angles(program: Program, targets: Iterable[int] = ()) -> set[int]:
    """Returns the floating-point values that an angle, or one of `targets`, is computed from."""

    def operands(node: Node, found: set[int]) -> list[int]:
        return [v for v in _feeding(node, program, found) if is_float(program.avals[v])]

    return upstream(program.nodes, targets, operands)


def inside(node: Node, body: Program, outside: Collection[int]) -> set[int]:
    """Returns the values in a node's `body` that feed an angle, given those `outside` the node."""
    feeds = [v in outside for v in node.outputs]
    if node.is_a(Op.WHILE):  # Its test and its body take different operands.
        wanted = any(feeds) or any(feeding_angles(part) for part in node.bodies)
        return {*body.inputs, *feeding_angles(body, body.outputs)} if wanted else set()
    targets = {v for v, does in zip(body.outputs, feeds, strict=False) if does}
    while True:  # A carry that feeds an angle was itself computed by the iteration before.
        found = feeding_angles(body, targets)
        carries = node.scan.carries if node.scan else ()
        if not (again := {after for before, after in carries if before in found} - targets):
            return found
        targets |= again


def _feeding(node: Node, program: Program, found: set[int]) -> Iterable[int]:
    """Returns the operands of a node that feed an angle, given the values `found` after it."""
    turns = node.is_a(Op.EXP) and jnp.iscomplexobj(program.avals[node.inputs[0]])
    if node.is_a(Op.PERIODIC) or turns:
        return node.inputs
    bodies = [(body, inside(node, body, found)) for body in node.bodies]
    if node.scan or node.is_a(Op.COND, Op.CALL, Op.CHECKPOINT):
        return [v for body, inner in bodies for v, w in node.entering(body) if w in inner]
    within = any(not inner.isdisjoint(body.inputs) for body, inner in bodies)
    return node.inputs if within or not found.isdisjoint(node.outputs) else ()
