"""Finds the operation to name in a message about an axis that cannot be cut.

A sum over the slices can still be added up from parts, so the analysis gives up only at the first
nonlinear operation that reads it. That one is often an activation function, which mixes nothing.
The user needs the line of the sum.
"""

from collections.abc import Iterator

from jaxckpt.ir.axes.analysis import Axes, analyse
from jaxckpt.ir.axes.states import Mapped, Reduced, is_lost
from jaxckpt.ir.program import Node


def mixer_behind(node: Node, axes: Axes) -> Node:
    """Returns the reduction whose result made the analysis give up at `node`, or else `node`."""
    return next(_behind(node, axes), node)


def _behind(target: Node, axes: Axes) -> Iterator[Node]:
    """Yields the reductions that `target` reads, which may lie outside the body that it is in."""
    for node, match in axes.matches.items():
        if node is target or any(_holds(body, target) for body in match.bodies):
            for body in match.bodies:
                yield from _behind(target, _first_iteration(node, axes, body))
            for v in node.inputs:
                yield from _reductions(v, axes)


def _first_iteration(node: Node, axes: Axes, body: Axes) -> Axes:
    """Analyses a scan's body for its first iteration, as later ones start from mixed carries."""
    if not node.scan:
        return body
    outer = {inner: axes.states.get(v) for v, inner in node.entering(body.program)}
    seeds = [outer[v] if is_lost(s := body.states.get(v)) else s for v in body.program.inputs]
    return analyse(body.program, seeds, body.length)


def _holds(axes: Axes, target: Node) -> bool:
    bodies = (body for match in axes.matches.values() for body in match.bodies)
    return target in axes.matches or any(_holds(body, target) for body in bodies)


def _reductions(value: int, axes: Axes) -> Iterator[Node]:
    """Yields the operations that take mapped values to the terms of a reduced `value`."""
    waiting, seen = [value], set()
    while waiting:
        v = waiting.pop()
        node = axes.program.makers.get(v)
        if node is None or node in seen or not isinstance(axes.states.get(v), Reduced):
            continue
        seen.add(node)
        for body in axes.matches[node].bodies:
            for result in body.program.outputs:
                yield from _reductions(result, body)
        if any(isinstance(axes.states.get(x), Mapped) for x in node.inputs):
            yield node
        waiting += node.inputs
