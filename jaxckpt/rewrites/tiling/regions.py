"""Finds the regions of a program that are worth tiling, by the sizes of its values alone.

A region grows from one large value by taking in the nodes that make and read large values, until
only small ones cross its border. So it finds attention, an MLP or a loss head, and knows none.
Around a scatter, the large values are those with a row for each index, such as a graph's messages.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence

from jaxckpt.ir.axes import ragged
from jaxckpt.ir.combining import combined_dims, is_scatter
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, is_float
from jaxckpt.ir.splice import Excerpt, excerpt
from jaxckpt.rewrites.tiling.graph import Graph, matmuls_in
from jaxckpt.rewrites.tiling.routed import Stretch, stretches

# A region's ends have at most this share of the elements of its largest value.
SMALL_SHARE = 1 / 2
# More than a gated MLP or a distillation has. Tiling a whole network is for microbatches.
_MAX_MATMULS = 6
# The work on a graph's edges may be a few MLPs, and cannot be split into microbatches.
_MAX_MATMULS_PER_INDEX = 16
# The factor between the sizes that are tried for the ends of a region around a scatter.
_LIMIT_STEP = 4


@dataclasses.dataclass(frozen=True, eq=False)
class Region:
    """Nodes of a program that take in and hand on far less than their largest value holds.

    Attributes:
        largest: The largest value, from which the region was grown.
        nodes: The region's own nodes, in order, which its tiles replace.
        outputs: The values that it hands on.
        wide: The values that count as large in it, including the generated ones that it reads.
        indices: The length of the axis of a scatter's indices, or of a `ragged_dot`'s rows, if it
            was grown around one.
        groups: The lengths of further axes that the indices have, such as that of the experts.
    """

    graph: Graph
    largest: int
    nodes: Sequence[Node]
    outputs: Sequence[int]
    wide: frozenset[int] = frozenset()
    indices: int | None = None
    groups: Collection[int] = ()

    @property
    def is_indexed(self) -> bool:
        """Whether it scatters many rows into few, or looks up rows of a table that it trains."""
        scatters = any(is_scatter(x) and combined_dims(x, self.graph.program) for x in self.nodes)
        scatters |= any(node.is_a(Op.SPARSE) for node in self.nodes)
        tables = {node.inputs[0] for node in self.nodes if node.is_a(Op.GATHER)}
        made = {v for node in self.nodes for v in node.outputs}
        return scatters or not self.graph.needs_grad.isdisjoint(tables - made)

    def long_dims(self, v: int) -> list[int]:
        """Lists the dimensions of a value along which small tiles can be cut, the longest first."""
        shape = self.graph.program.shape(v)
        if self.indices:
            lengths = dict.fromkeys((self.indices, *self.groups))
            return [d for length in lengths for d, n in enumerate(shape) if n == length]
        return sorted((d for d, n in enumerate(shape) if n > 1), key=lambda d: -shape[d])[:2]

    @property
    def all_nodes(self) -> list[Node]:
        """The region's own nodes, and those that generate the masks and draws which they read."""
        copied = self.graph.generators(v for node in self.nodes for v in node.inputs)
        return self.graph.ordered({*self.nodes, *copied})

    def excerpt(self, outputs: Sequence[int] | None = None, first: Sequence[int] = ()) -> Excerpt:
        """Returns the region as a program, or its part from the values `first` to `outputs`."""
        return excerpt(self.graph.program, self.all_nodes, outputs or self.outputs, first)


def regions_of(graph: Graph, smallest: int, can_tile: Callable[[Region], bool]) -> list[Region]:
    """Returns disjoint regions around values of `smallest` bytes or more, the largest first.

    Regions that wait for each other, as two heads that learn each other's labels do, become one.
    Sums over the regions' masks come last.

    Args:
        can_tile: Says whether a region can be cut along a long axis. One that is larger than usual
            is kept only then, as it takes the place of those within it.
    """
    candidates = [
        v
        for v, node in graph.makers.items()
        if is_float(graph.program.avals[v]) and graph.nbytes(v) >= smallest
        if v not in graph.weights and not node.bodies
        if v not in graph.generated or _pairs_up(graph, node) or _dispatches(graph, v)
    ]
    taken: set[Node] = set()
    seen: set[int] = set()
    regions: list[Region] = []

    def found() -> Iterator[Region | None]:
        for stretch in stretches(graph):
            region = routed_region(graph, stretch) if taken.isdisjoint(stretch.nodes) else None
            yield region if region and can_tile(region) else None
        for node in _scatters(graph, smallest):
            if node not in taken:
                yield next(filter(can_tile, _around_scatter(graph, node, taken)), None)
        for node in graph.program.nodes:
            if ragged.dense_bytes(node, graph.program) >= smallest and node not in taken:
                yield next(filter(can_tile, _around_groups(graph, node, taken)), None)
        for v in sorted(candidates, key=lambda v: (-graph.width(v), v in graph.generated)):
            region = None if v in seen else _grown(graph, v, set(), taken, seen)
            further = _past_pairs(region, taken) if region and v in graph.generated else None
            yield further if further and can_tile(further) else region
        for v in _lookups(graph, smallest):
            yield None if v in seen else _grown(graph, v, set(), taken, set(), max_matmuls=0)

    for region in found():
        while region and (cycle := graph.between(region.nodes, (x.nodes for x in regions))):
            cycle.update(region.nodes)
            largest = next(x.largest for x in regions if x.nodes[0] in cycle)
            region = _grown(graph, largest, cycle, taken - cycle, seen)
        if region:
            own = set(region.nodes)
            regions = [*(x for x in regions if x.nodes[0] not in own), region]
            taken |= own
            seen.update(w for node in region.all_nodes for w in node.outputs)
    regions.sort(key=lambda region: -graph.width(region.largest))
    return [*regions, *filter(can_tile, _counts(graph, regions, smallest))]


def routed_region(graph: Graph, stretch: Stretch) -> Region | None:
    """Returns a stretch between two moves of rows as a region. Its ends need not be small."""
    *groups, length = sorted(graph.program.shape(stretch.slots)[:-1])
    if not all(map(_may_join, stretch.nodes)):
        return None
    made = (node.outputs[0] for node in stretch.nodes if node.is_a(Op.MATMUL))
    largest = max((stretch.slots, *made), key=graph.width)
    outputs, groups = graph.handed_on(stretch.nodes), [n for n in groups if n > 1]
    return Region(graph, largest, stretch.nodes, outputs, indices=length, groups=groups)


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
            ends = [*losses, *others]
            return dataclasses.replace(region, nodes=graph.ordered(nodes), outputs=ends)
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


def _dispatches(graph: Graph, v: int) -> bool:
    """Tells whether `v` is a one-hot mask by which a matmul moves the rows of an activation."""
    operands = (w for node in graph.readers[v] if node.is_a(Op.MATMUL) for w in node.inputs)
    if all(w in graph.weights or w in graph.generated for w in operands):
        return False
    nodes = graph.generators([v])  # A lookup compares too, to wrap its negative indices.
    return any(n.is_a(Op.COMPARISON) for n in nodes) and not any(n.is_a(Op.GATHER) for n in nodes)


def _around_groups(graph: Graph, first: Node, taken: set[Node]) -> Iterator[Region]:
    """Yields the region of all `ragged_dot`s with the group sizes of `first`, and then its own.

    Their ends need not be small, as XLA may copy the rows once for each group.
    """
    alike = {node for node in graph.readers[first.inputs[2]] if node.is_a(Op.RAGGED_DOT)}
    rows = graph.program.shape(first.inputs[0])[ragged.row_dim(first)]
    for dots in (alike, {first}):
        nodes = graph.ordered(dots | graph.between(dots))
        if taken.isdisjoint(nodes) and all(map(_may_join, nodes)):
            largest = max((node.outputs[0] for node in nodes if node in dots), key=graph.width)
            yield Region(graph, largest, nodes, graph.handed_on(nodes), indices=rows)


def _scatters(graph: Graph, smallest: int) -> list[Node]:
    """Lists the scatters that combine large updates into a small result, the largest first."""
    found = [
        node
        for node in graph.program.nodes
        if is_scatter(node) and combined_dims(node, graph.program)
        if (updates := node.inputs[-1]) in graph.makers and graph.nbytes(updates) >= smallest
        if updates in graph.needs_grad or updates not in graph.generated
        if graph.width(node.outputs[0]) <= SMALL_SHARE * graph.width(updates)
    ]
    return sorted(found, key=lambda node: -graph.width(node.inputs[-1]))


def _around_scatter(graph: Graph, scatter: Node, taken: set[Node]) -> Iterator[Region]:
    """Yields regions of the values that have a row for each index, those with small ends first.

    Ends as small as the scatter's result may be out of reach, as when all layers read a few
    features of each edge.
    """
    updates, limit = scatter.inputs[-1], graph.width(scatter.outputs[0])
    indices = max(graph.program.shape(updates)[d] for d in combined_dims(scatter, graph.program))
    # The indices themselves, which all layers share, stay whole.
    limit = max(limit, indices) if graph.width(updates) > indices else limit
    while 0 < limit < graph.width(updates):
        region = _grown(graph, updates, set(), taken, set(), limit, indices, _MAX_MATMULS_PER_INDEX)
        # A matmul that touches nothing wide lies between two layers.
        if region and not matmuls_in(
            n for n in region.nodes if region.wide.isdisjoint(n.inputs + n.outputs)
        ):
            yield region
        limit *= _LIMIT_STEP


def _past_pairs(region: Region, taken: set[Node]) -> Region | None:
    """Grows a region on if it still hands on a table of pairs, as from differences to distances."""
    graph = region.graph
    table = max(region.outputs, key=graph.width, default=None)
    given = sum(map(graph.width, set(region.excerpt().operands)))
    if table is None or given > SMALL_SHARE * graph.width(table):
        return None
    return _grown(graph, table, set(region.nodes), taken, set())


def _counts(graph: Graph, regions: Sequence[Region], smallest: int) -> Iterator[Region]:
    """Yields a region for each sum over a mask that `regions` generate, such as a count of pairs.

    XLA:CPU would store that mask whole, in the type of the sum.
    """
    taken = {node for region in regions for node in region.nodes}
    masks = {v for region in regions for v in region.wide & graph.generated}
    for node in graph.program.nodes if masks else ():
        if node.is_a(Op.SUM) and node not in taken and (v := node.inputs[0]) in graph.generated:
            made = {w for x in graph.generators([v]) for w in x.outputs}
            is_large = graph.nbytes(v) >= smallest and v not in graph.needs_grad
            is_reduced = graph.width(node.outputs[0]) <= SMALL_SHARE * graph.width(v)
            if is_large and is_reduced and made & masks:
                yield Region(graph, v, [node], node.outputs, frozenset([v]))


def _lookups(graph: Graph, smallest: int) -> list[int]:
    """Lists the large gathers from small tables that need a gradient, as in embedding bags."""
    gathered = (node.outputs[0] for node in graph.program.nodes if node.is_a(Op.GATHER))
    large = (v for v in gathered if graph.nbytes(v) >= smallest)
    return [v for v in large if v in graph.generated and v in graph.needs_grad]


def _may_join(node: Node) -> bool:
    """Tells whether a node may be in a region. A loop with matmuls has regions of its own."""
    if node.has_effects or not node.repeatable:
        return False
    return not node.bodies or node.is_a(Op.CUSTOM_DERIVATIVE) or not matmuls_in([node])


def _grown(
    graph: Graph,
    largest: int,
    nodes: set[Node],
    taken: set[Node],
    seen: set[int],
    limit: float | None = None,
    indices: int | None = None,
    max_matmuls: int = _MAX_MATMULS,
) -> Region | None:
    """Adds the makers and readers of large values to `nodes`, until only small ones cross.

    Returns None if that fails. Either way, the large values that it visited are added to `seen`.

    Args:
        limit: The most elements of a small value. By default it is a share of those of `largest`.
        indices: The length of an axis without which no value counts as large.
    """
    limit, inside = limit or SMALL_SHARE * graph.width(largest), set[int]()

    def is_large(v: int) -> bool:
        return graph.width(v) > limit and (not indices or indices in graph.program.shape(v))

    def join(joining: set[Node]) -> bool:
        nodes.update(joining)
        allowed = taken.isdisjoint(joining) and all(map(_may_join, joining))
        return allowed and not (matmuls_in(joining) and matmuls_in(nodes) > max_matmuls)

    def crossing() -> list[int]:
        made = {v for node in nodes for v in node.outputs}
        read = {v for n in nodes for v in n.inputs if v in graph.makers} - graph.generated
        return sorted(filter(is_large, (made | read) - inside - graph.weights))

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
    given = [v for v in operands if v not in graph.makers and v not in graph.weights]
    if indices:  # An input with a row for each index is no reason to keep many more of its size.
        largest, given = max(sorted(inside), key=graph.width), []
    most = SMALL_SHARE * graph.width(largest)
    if sum(map(graph.width, outputs)) > most or any(graph.width(v) > most for v in given):
        return None
    copied = graph.generators(v for node in nodes for v in node.inputs)
    wide = inside.union(v for node in copied for v in node.outputs if is_large(v))
    return Region(graph, largest, graph.ordered(nodes), outputs, frozenset(wide), indices)
