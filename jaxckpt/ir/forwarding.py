"""Finds the outputs of a function that are its inputs, untouched.

Flax's lifted transforms send all of a module's state in and out again, so a frozen weight comes
back from `nnx.remat` or `nnx.jit` as a new object although nothing changed it. Only the trace
can tell. Whatever is not understood here counts as changed, which costs memory but is never wrong.
"""

from collections.abc import Callable
from typing import Any

from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program, trace


def untouched(fn: Callable[[list[Any]], list[Any]], arrays: list[Any]) -> list[bool]:
    """Returns for each of `arrays` whether `fn(arrays)` gives it back in the same position."""
    return [source == position for position, source in enumerate(_sources(trace(fn, arrays)))]


def _sources(program: Program) -> list[int | None]:
    """Returns for each output the position of the input that it is, or None if it is none."""
    known: dict[int, int | None] = {v: position for position, v in enumerate(program.inputs)}
    for node in program.nodes:
        for v, position in zip(node.outputs, _forwarded(node), strict=False):
            if position is not None:
                known[v] = known.get(node.inputs[position])
    return [known.get(v) for v in program.outputs]


def _forwarded(node: Node) -> list[int | None]:
    """Returns for each result of a node the operand that it is, or nothing if that is unknown."""
    if node.is_a(Op.CALL, Op.CHECKPOINT):
        return _sources(node.bodies[0])
    if scan := node.scan:
        sources = _sources(scan.body)
        carries = [s if s == scan.consts + i else None for i, s in enumerate(sources[: scan.carry])]
        scanned = range(scan.consts + scan.carry, len(node.inputs))
        return carries + [s if s in scanned else None for s in sources[scan.carry :]]
    if node.is_a(Op.COND):
        branches = zip(*map(_sources, node.bodies), strict=True)
        # The first operand picks the branch.
        return [s[0] + 1 if s[0] is not None and len(set(s)) == 1 else None for s in branches]
    return []
