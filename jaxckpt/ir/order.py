"""Which nodes must wait for which: for their operands, and for the side effects before their own.

A value may also pass through an effect, as when a ref is written and then read. Whoever moves
nodes asks here, and not `ir/flow`, which follows operands alone.
"""

from collections.abc import Collection, Iterable, Sequence

from jaxckpt.ir.program import Node


def waiting_for(nodes: Sequence[Node], start: Iterable[Node]) -> set[Node]:
    """Returns `start`, and every one of `nodes` that cannot run until all of `start` has."""
    return _reached(nodes, start, forward=True)


def between(
    nodes: Sequence[Node], group: Collection[Node], units: Sequence[Collection[Node]] = ()
) -> set[Node]:
    """Returns the other nodes that must run after a part of `group` and before another part.

    If there are none, the group can run as one operation. Each of `units` already runs as one.
    """

    def reached(forward: bool) -> set[Node]:
        found = _reached(nodes, group, forward)
        while more := {n for unit in units if not found.isdisjoint(unit) for n in unit} - found:
            found = _reached(nodes, found | more, forward)
        return found

    return (reached(forward=True) & reached(forward=False)).difference(group)


def _reached(nodes: Sequence[Node], start: Iterable[Node], forward: bool) -> set[Node]:
    """Returns `start` and the nodes that must run after it if `forward`, or else before it."""
    found, values, by_effect = set(start), set[int](), False
    for node in nodes if forward else reversed(nodes):
        near, far = (node.inputs, node.outputs) if forward else (node.outputs, node.inputs)
        if node in found or not values.isdisjoint(near) or (by_effect and node.has_effects):
            found.add(node)
            values.update(far)
            by_effect |= node.has_effects
    return found
