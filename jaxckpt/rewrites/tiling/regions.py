"""Finds the regions of a program that are worth tiling, by the sizes of its values alone.

A region grows from one large value by taking in the nodes that make and read large values, until
only small ones cross its border. So it finds attention, an MLP or a loss head, and knows none.
"""

import dataclasses
from collections.abc import Collection, Sequence

from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, is_float
from jaxckpt.ir.splice import Excerpt, excerpt
from jaxckpt.rewrites.tiling.graph import Graph, matmuls_in

# A region's ends have at most this share of the elements of its largest value.
SMALL_SHARE = 1 / 2
# More than a gated MLP or a distillation has. Tiling a whole network is for microbatches.
_MAX_MATMULS = 6


@dataclasses.dataclass(frozen=True, eq=False)
class Region:
    """Nodes of a program that take in and hand on far less than their largest value holds.

    Attributes:
        largest: The largest value, from which the region was grown.
        nodes: The region's own nodes, in order, which its tiles replace.
        outputs: The values that it hands on.
    """

    graph: Graph
    largest: int
    nodes: Sequence[Node]
    outputs: Sequence[int]

    @property
    def all_nodes(self) -> list[Node]:
        """The region's own nodes, and those that generate the masks and draws which they read."""
        copied = self.graph.generators(v for node in self.nodes for v in node.inputs)
        return self.graph.ordered({*self.nodes, *copied})

    def excerpt(self, outputs: Sequence[int] | None = None, first: Sequence[int] = ()) -> Excerpt:
        """Returns the region as a program, or its part from the values `first` to `outputs`."""
        return excerpt(self.graph.program, self.all_nodes, outputs or self.outputs, first)


def regions_of(graph: Graph, smallest: int) -> list[Region]:
    """Returns disjoint regions around values of `smallest` bytes or more, the largest first.

    Regions that wait for each other, as two heads that learn each other's labels do, become one.
    """
    candidates = [
        v
        for v, node in graph.makers.items()
        if is_float(graph.program.avals[v]) and graph.nbytes(v) >= smallest
        if v not in graph.weights and not node.bodies
        if v not in graph.generated or _pairs_up(graph, node)
    ]
    taken: set[Node] = set()
    seen: set[int] = set()
    regions: list[Region] = []
    for v in sorted(candidates, key=lambda v: (-graph.width(v), v in graph.generated)):
        region = None if v in seen else _grown(graph, v, set(), taken, seen)
        while region and (cycle := graph.between(region.nodes, (x.nodes for x in regions))):
            cycle.update(region.nodes)
            largest = next(x.largest for x in regions if x.nodes[0] in cycle)
            region = _grown(graph, largest, cycle, taken - cycle, seen)
        if region:
            own = set(region.nodes)
            regions = [*(x for x in regions if x.nodes[0] not in own), region]
            taken |= own
            seen.update(w for node in region.all_nodes for w in node.outputs)
    return sorted(regions, key=lambda region: -graph.width(region.largest))


def to_a_scalar(region: Region, taken: Collection[Node]) -> Region | None:
    """Extends a region by the light work after it, up to the one number that it adds to the loss.

    That number becomes its first output. Returns None if there is none, or if the way to it leads
    through a matmul, a large value or a node that is `taken`.
    """
    graph, nodes = region.graph, set(region.nodes)
    made = {v for node in nodes for v in node.outputs}
    limit = SMALL_SHARE * graph.width(region.largest)
    # None comes first, as the region may end in that number already.
    for node in (None, *graph.program.nodes[graph.places[region.nodes[0]] :]):
        if node is not None:
            feeds_loss = not graph.behind_loss.isdisjoint(node.outputs)
            if node in nodes or made.isdisjoint(node.inputs) or not feeds_loss:
                continue
            is_large = max(map(graph.width, node.outputs)) > limit
            if node in taken or is_large or matmuls_in([node]) or not _may_join(node):
                return None
            nodes.add(node)
            made.update(node.outputs)
        outputs = graph.handed_on(nodes)
        losses = [v for v in outputs if _reaches_loss(graph, v, nodes)]
        if len(losses) == 1 and graph.width(losses[0]) == 1 and losses[0] in graph.needs_grad:
            others = [v for v in outputs if v not in losses]
            return Region(graph, region.largest, graph.ordered(nodes), [*losses, *others])
    return None


def _reaches_loss(graph: Graph, v: int, nodes: set[Node]) -> bool:
    """Tells whether the loss depends on `v` other than through `nodes`."""
    outside = (node for node in graph.readers[v] if node not in nodes)
    is_loss = any(graph.program.outputs[i] == v for i in graph.loss_outputs)
    return is_loss or any(
        not (node.repeatable and graph.behind_loss.isdisjoint(node.outputs)) for node in outside
    )


def _pairs_up(graph: Graph, node: Node) -> bool:
    """Tells whether the node joins two activations into a table of pairs."""
    return sum(v in graph.needs_grad and v not in graph.weights for v in node.inputs) > 1


def _may_join(node: Node) -> bool:
    """Tells whether a node may be in a region. A loop with matmuls has regions of its own."""
    if node.has_effects or not node.repeatable:
        return False
    return not node.bodies or node.is_a(Op.CUSTOM_DERIVATIVE) or not matmuls_in([node])


def _grown(
    graph: Graph, largest: int, nodes: set[Node], taken: set[Node], seen: set[int]
) -> Region | None:
    """Adds the makers and readers of large values to `nodes`, until only small ones cross.

    Returns None if that fails. Either way, the large values that it visited are added to `seen`.
    """
    limit, inside = SMALL_SHARE * graph.width(largest), set[int]()

    def join(joining: set[Node]) -> bool:
        nodes.update(joining)
        allowed = taken.isdisjoint(joining) and all(map(_may_join, joining))
        return allowed and not (matmuls_in(joining) and matmuls_in(nodes) > _MAX_MATMULS)

    def crossing() -> list[int]:
        made = {v for node in nodes for v in node.outputs}
        read = {v for n in nodes for v in n.inputs if v in graph.makers} - graph.generated
        return sorted(v for v in (made | read) - inside - graph.weights if graph.width(v) > limit)

    if not join(nodes):
        return None
    waiting = [largest]
    while waiting:
        v = waiting.pop()
        inside.add(v)
        seen.add(v)
        if v in graph.program.outputs or not join({graph.makers[v], *graph.readers[v]} - nodes):
            return None
        if not (waiting := crossing()):
            # A path of small values that leaves and comes back, as a softmax's sums do, joins too.
            if not join(graph.between(nodes)):
                return None
            waiting = crossing()
    outputs = graph.handed_on(nodes)
    operands = (v for node in nodes if node.is_a(Op.MATMUL) for v in node.inputs)
    given = (v for v in operands if v not in graph.makers and v not in graph.weights)
    if sum(map(graph.width, outputs)) > limit or any(graph.width(v) > limit for v in given):
        return None
    return Region(graph, largest, graph.ordered(nodes), outputs)
