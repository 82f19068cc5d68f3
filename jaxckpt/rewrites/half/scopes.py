"""Splits a flat program into the scopes that it was written in, and the stretches between them.

The half-precision rewrite enters those scopes again, so that the planner still finds the model's
layers in its result. It may also put a stretch of cheap nodes under a checkpoint.
"""

import itertools
from collections import Counter
from collections.abc import Iterator

from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Frame, Node, Program
from jaxckpt.rewrites.half import rules


def split_by_scope(
    program: Program, start: int, stop: int, depth: int
) -> Iterator[tuple[Frame | None, int, int]]:
    """Yields `(frame, start, stop)` for the ranges within nodes that share `depth` frames.

    A range is either one further named scope or jitted function, or has None for its frame. Such a
    range is a single costly node, or a stretch of cheap ones.
    """
    nodes = program.nodes[start:stop]
    matmuls = Counter(f for node in nodes if rules.has_matmul(node, program) for f in node.frames)
    scoped = {f for node in nodes if _ends_in_scope(node, depth) for f in node.frames}

    def owner(node: Node) -> Frame | Node | None:
        frame = node.frames[depth] if depth < len(node.frames) else None
        # A jitted function may be a layer, unless it is one of JAX's own small ones.
        if frame is not None and (frame in scoped or matmuls[frame] > 1):
            return frame
        return None if _is_cheap(node) else node

    for key, group in itertools.groupby(nodes, owner):
        stop = start + len(list(group))
        yield key if isinstance(key, Frame) else None, start, stop
        start = stop


def normalizes(program: Program, start: int, stop: int, exempt: set[int]) -> bool:
    """Returns whether a range of nodes sums a float32 array, and hands on one as large.

    That is the mark of a normalization layer. Sums of the values in `exempt` do not count.
    """
    sums = {node.inputs[0] for node in program.nodes[start:stop] if node.is_a(Op.SUM)}
    summed = [program.sizes[v] for v in sums - exempt if rules.is_float32(program.avals[v])]
    given = program.boundary(start, stop)[1]
    return bool(summed) and any(program.sizes[v] >= max(summed) for v in given)


def _ends_in_scope(node: Node, depth: int) -> bool:
    return any(not frame.jitted for frame in node.frames[depth:])


def _is_cheap(node: Node) -> bool:
    """Returns whether the backward pass may recompute a node without the user's asking."""
    if node.has_effects or node.is_a(Op.NAME, Op.RANDOM, Op.LIBRARY):
        return False
    return not node.bodies or (node.is_a(Op.CUSTOM_DERIVATIVE) and not rules.holds_matmuls(node))
