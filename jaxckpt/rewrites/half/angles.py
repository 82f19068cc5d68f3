"""Finds what feeds a sine or cosine. An angle of 100 in bfloat16 is off by up to a quarter."""

from collections.abc import Iterable

import jax.numpy as jnp

from jaxckpt.ir.program import Node, Program, is_float

_PERIODIC = frozenset({"sin", "cos", "tan"})


def feeding_angles(program: Program, seeds: Iterable[int] = ()) -> set[int]:
    """The floating-point values that an angle, or one of `seeds`, is computed from."""
    found = set(seeds)
    for node in reversed(program.nodes):
        fed = _operands_feeding(node, program, [v in found for v in node.outputs])
        found.update(v for v in fed if is_float(program.avals[v]))
    return found


def inside(node: Node, body: Program, outputs: list[bool]) -> set[int]:
    """`feeding_angles` in a node's body, if these of the node's results feed one."""
    if node.name == "while":  # Its test and its body take different operands.
        wanted = any(outputs) or any(feeding_angles(part) for part in node.bodies)
        return {*body.inputs, *feeding_angles(body, body.outputs)} if wanted else set()
    seeds = {v for v, feeds in zip(body.outputs, outputs, strict=False) if feeds}
    scan = node.scan
    carried = (
        list(zip(body.inputs[scan.consts :], body.outputs[: scan.carry], strict=False))
        if scan
        else []
    )
    while True:
        found = feeding_angles(body, seeds)
        again = {after for before, after in carried if before in found} - seeds
        if not again:
            return found
        seeds |= again


def _operands_feeding(node: Node, program: Program, outputs: list[bool]) -> Iterable[int]:
    turns = node.name == "exp" and jnp.iscomplexobj(program.avals[node.inputs[0]])
    if node.name in _PERIODIC or turns or (any(outputs) and not node.bodies):
        return node.inputs
    found = [(body, inside(node, body, outputs)) for body in node.bodies]
    if node.scan or node.name in ("cond", "jit", "remat2"):
        pairs = (
            outer
            for body, values in found
            for outer, inner in zip(node.inputs[::-1], body.inputs[::-1], strict=False)
            if inner in values
        )
        return list(pairs)
    reached = any(outputs) or any(not values.isdisjoint(body.inputs) for body, values in found)
    return node.inputs if reached else ()
