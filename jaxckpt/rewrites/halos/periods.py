"""Finds the periodic borders that a tile can read across, as if the axis were a ring.

`jnp.roll` and `jnp.pad(mode="wrap")` join slices from both ends of a value. A tile at one border
then needs the other border, which costs a pass for each slice if tiles end at the borders. But if
no window before the join reads any padding, every value repeats with some period. The tile's span
then simply goes on past the border, and reads the inputs modulo their period.

No period is longer than its value, so a tile still computes only numbers that the whole loss does.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from jaxckpt.ir.flow import upstream
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node
from jaxckpt.ir.windows import Reach, Wrapping, reach_along, wrapping
from jaxckpt.rewrites.tiling.graph import Graph


class Ring(NamedTuple):
    """The nodes whose tiles may go on past the borders.

    Attributes:
        reaches: How each of those nodes runs.
        periods: A period of each value that they read or make, but for the views.
        views: The slices that are joined. A tile holds the sliced value in their place.
    """

    reaches: dict[Node, Reach]
    periods: dict[int, int]
    views: set[int]


def ring_of(graph: Graph, reaches: Mapping[Node, Reach]) -> Ring:
    """Returns the joins among `reaches` that tiles can read across, with what feeds them."""
    program = graph.program

    def can_be_view(v: int) -> bool:
        is_private = len({*graph.readers[v]}) == 1 and v not in program.outputs
        return is_private and graph.makers[v] in reaches

    found = filter(None, (wrapping(reach, program) for reach in reaches.values()))
    joins = {x.node: x for x in found if all(map(can_be_view, x.slices))}
    if not joins:
        return Ring({}, {}, set())
    inside = {node: joins.get(node, x) for node, x in reaches.items() if not x.link.reduced}
    finder = _Periods(graph, inside)
    for node, reach in inside.items():  # In the program's order, which keeps the recursion shallow.
        finder.of(node.outputs[0], reach.link.results[0])
    joins = {n: x for n, x in joins.items() if finder.of(n.outputs[0], x.link.results[0])}

    def cut_operands(node: Node, found: set[int]) -> list[int]:
        is_needed = found.intersection(node.outputs)
        return [node.inputs[i] for i in inside[node].link.operands] if is_needed else []

    values = upstream(list(inside), (node.outputs[0] for node in joins), cut_operands)
    ring = {node: x for node, x in inside.items() if values.intersection(node.outputs)}
    views, periods = {v for x in joins.values() for v in x.slices}, {}
    for node, reach in ring.items():
        for side, dims in (node.inputs, reach.link.operands), (node.outputs, reach.link.results):
            for v, dim in ((side[i], dim) for i, dim in dims.items() if side[i] not in views):
                # The longest period takes the fewest slices to read.
                periods[v] = program.shape(v)[dim] - program.shape(v)[dim] % finder.of(v, dim)
    return Ring(ring, periods, views)


class _Periods:
    """The periods of the values that tiles make with `reaches`, and of the whole ones they read."""

    def __init__(self, graph: Graph, reaches: Mapping[Node, Reach]) -> None:
        self._graph, self._reaches, self._found = graph, reaches, dict[tuple[int, int], int]()

    def of(self, v: int, dim: int) -> int:
        """Returns a value's period along `dim`, or 0 if no tile can make it past its borders."""
        if (v, dim) not in self._found:
            program, node = self._graph.program, self._graph.makers.get(v)
            length = program.shape(v)[dim]
            reach, otherwise = self._reaches.get(node) if node else None, 0
            if not (reach and dim in reach.link.results.values()):
                # Any whole value can be read modulo its length, but padding has a shorter period.
                reach, otherwise = None, length
                if node and node.is_a(Op.SELECTION, Op.CAST):
                    reach = reach_along(node, program, v, dim)
                    reach = reach and (wrapping(reach, program) or reach)
            period = self._of_result(reach) if reach else 0
            self._found[v, dim] = period if 0 < period <= length else otherwise
        return self._found[v, dim]

    def _of_result(self, reach: Reach) -> int:
        operands = [(reach.node.inputs[i], dim) for i, dim in reach.link.operands.items()]
        if isinstance(reach, Wrapping):
            operands = [(reach.source, reach.link.results[0])]
        period = math.lcm(*(self.of(v, dim) for v, dim in operands))
        return period and reach.period(period, self._graph.program)
