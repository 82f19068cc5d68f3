"""Finds regions by the widths of values alone: wide inside, and narrow where they begin and end."""

import dataclasses
from collections.abc import Collection, Sequence

from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, byte_size, is_float
from jaxckpt.ir.splice import Excerpt, excerpt
from jaxckpt.rewrites.tiling.graph import Graph, matmuls_in

# A region's ends are at most this share of its widest value.
NARROW = 1 / 2
# More than a gated MLP or a distillation has. Tiling a whole network is for microbatches.
_MAX_MATMULS = 6


@dataclasses.dataclass(frozen=True, eq=False)
class Region:
    """`nodes` are its own. It also runs those that make the spread values which they read."""

    graph: Graph
    seed: int
    nodes: Sequence[Node]
    outputs: Sequence[int]

    @property
    def all_nodes(self) -> list[Node]:
        copied = self.graph.spreading(v for node in self.nodes for v in node.inputs)
        return self.graph.ordered({*self.nodes, *copied})

    def excerpt(self, outputs: Sequence[int] | None = None, first: Sequence[int] = ()) -> Excerpt:
        return excerpt(self.graph.program, self.all_nodes, outputs or self.outputs, first)


def regions_of(graph: Graph, smallest: int) -> list[Region]:
    """Regions that share no node, the widest first, around values of `smallest` bytes or more.

    Those that wait for each other, as two heads that learn each other's labels do, become one.
    """
    program = graph.program
    seeds = [
        v
        for v, node in graph.makers.items()
        if is_float(program.avals[v])
        and byte_size(program.avals[v]) >= smallest
        and v not in graph.weights
        and not node.bodies
        and (v not in graph.spread or _pairs_up(graph, node))
    ]
    seeds.sort(key=lambda v: (-graph.width(v), v in graph.spread))
    taken: set[Node] = set()
    seen: set[int] = set()
    regions: list[Region] = []
    for seed in seeds:
        region = None if seed in seen else _grown(graph, seed, set(), taken, seen)
        while region and (knot := graph.between(region.nodes, (x.nodes for x in regions))):
            knot.update(region.nodes)
            widest = next(x.seed for x in regions if x.nodes[0] in knot)
            region = _grown(graph, widest, knot, taken - knot, seen)
        if region:
            own = set(region.nodes)
            regions = [*(x for x in regions if x.nodes[0] not in own), region]
            taken |= own
            seen.update(v for node in region.all_nodes for v in node.outputs)
    return sorted(regions, key=lambda region: -graph.width(region.seed))


def to_a_scalar(region: Region, taken: Collection[Node]) -> Region | None:
    """The region and the light work after it, up to the one number that it adds to a loss."""
    graph, nodes = region.graph, set(region.nodes)
    made = {v for node in nodes for v in node.outputs}
    for node in (None, *graph.program.nodes[graph.places[region.nodes[0]] :]):
        if node is not None:
            feeds_loss = not graph.behind_loss.isdisjoint(node.outputs)
            if node in nodes or made.isdisjoint(node.inputs) or not feeds_loss:
                continue
            too_wide = max(map(graph.width, node.outputs)) > NARROW * graph.width(region.seed)
            if node in taken or too_wide or matmuls_in([node]) or not _may_join(node):
                return None
            nodes.add(node)
            made.update(node.outputs)
        outputs = graph.handed_on(nodes)
        losses = [v for v in outputs if _reaches_loss(graph, v, nodes)]
        if len(losses) == 1 and graph.width(losses[0]) == 1 and losses[0] in graph.needs_grad:
            others = [v for v in outputs if v not in losses]
            return Region(graph, region.seed, graph.ordered(nodes), [*losses, *others])
    return None


def _reaches_loss(graph: Graph, v: int, nodes: set[Node]) -> bool:
    """Whether it does so other than through `nodes`."""
    outside = (node for node in graph.readers[v] if node not in nodes)
    is_loss = any(graph.program.outputs[i] == v for i in graph.loss_outputs)
    return is_loss or any(
        not (node.repeatable and graph.behind_loss.isdisjoint(node.outputs)) for node in outside
    )


def _pairs_up(graph: Graph, node: Node) -> bool:
    """Whether it joins two activations into a table of pairs."""
    return sum(v in graph.needs_grad and v not in graph.weights for v in node.inputs) > 1


def _may_join(node: Node) -> bool:
    if node.has_effects or not node.repeatable:
        return False
    return not node.bodies or node.is_a(Op.CUSTOM_DERIVATIVE) or not matmuls_in([node])


def _grown(
    graph: Graph, seed: int, nodes: set[Node], taken: set[Node], seen: set[int]
) -> Region | None:
    """Adds the makers and readers of wide values, until only narrow ones cross the border."""
    program, limit = graph.program, NARROW * graph.width(seed)
    if not _may_be_one(nodes, nodes, taken):
        return None
    wide: set[int] = set()
    waiting = [seed]
    while waiting:
        v = waiting.pop()
        wide.add(v)
        seen.add(v)
        joining = {graph.makers[v], *graph.readers[v]} - nodes
        nodes |= joining
        if v in program.outputs or not _may_be_one(joining, nodes, taken):
            return None
        waiting = _crossing(graph, nodes, wide, limit)
        if not waiting and (between := graph.between(nodes)):  # As a softmax's sums are.
            nodes |= between
            if not _may_be_one(between, nodes, taken):
                return None
            waiting = _crossing(graph, nodes, wide, limit)
    outputs = graph.handed_on(nodes)
    operands = (v for node in nodes if node.is_a(Op.MATMUL) for v in node.inputs)
    given = (v for v in operands if v not in graph.makers and v not in graph.weights)
    if sum(map(graph.width, outputs)) > limit or any(graph.width(v) > limit for v in given):
        return None
    return Region(graph, seed, graph.ordered(nodes), outputs)


def _may_be_one(joining: set[Node], nodes: set[Node], taken: set[Node]) -> bool:
    allowed = taken.isdisjoint(joining) and all(map(_may_join, joining))
    return allowed and not (matmuls_in(joining) and matmuls_in(nodes) > _MAX_MATMULS)


def _crossing(graph: Graph, nodes: set[Node], wide: set[int], limit: float) -> list[int]:
    """The wide activations that `nodes` make or read, and that are not yet known to be inside."""
    made = {v for node in nodes for v in node.outputs}
    read = {v for node in nodes for v in node.inputs if v in graph.makers and v not in graph.spread}
    return sorted(v for v in (made | read) - wide - graph.weights if graph.width(v) > limit)
