"""Finds the part of a loss that can run on a stretch of one spatial axis.

The axis starts at the windows that overlap, and spreads to every node that has a `Reach` along it.
Layers at a far lower resolution stay whole: they take little memory, and would widen the halo most.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence

from jaxckpt.ir.axes.indexing import with_batched_indexing
from jaxckpt.ir.evaluate import run
from jaxckpt.ir.flow import downstream
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program
from jaxckpt.ir.splice import Edit, spliced
from jaxckpt.ir.windows import Overlap, Reach, overlaps, reach_along, takes_edge, wrapping
from jaxckpt.rewrites.halos.periods import Ring, ring_of
from jaxckpt.rewrites.tiling.graph import Graph

# A layer stays whole if it has at most half the resolution and this share of the elements.
_COARSE = 1 / 8
# What stays whole may have at most this share of the elements of the largest value in tiles.
_WHOLE_SHARE = 1 / 2


@dataclasses.dataclass(frozen=True, eq=False)
class Network:
    """The nodes of a program that can run in overlapping tiles.

    Attributes:
        reaches: How each of those nodes runs, in the program's order.
        dims: The dimension along which each of their values has the axis.
        ring: The part whose tiles read across periodic borders.
    """

    graph: Graph
    reaches: dict[Node, Reach]
    dims: dict[int, int]
    ring: Ring

    def length(self, v: int) -> int:
        """Returns the length of the axis in a value."""
        return self.graph.program.shape(v)[self.dims[v]]

    @functools.cached_property
    def edges(self) -> set[int]:
        """The short slices of the axis outside the ring. A tile at the other end may read one."""
        program = self.graph.program
        outside = (x for node, x in self.reaches.items() if node not in self.ring.reaches)
        return {x.node.outputs[0] for x in outside if takes_edge(x, program)}

    @functools.cached_property
    def tiled(self) -> set[int]:
        """The values that are made in tiles only. Light work on the inputs may also run whole."""
        costly = (n for n, x in self.reaches.items() if x.mixes or n.is_a(Op.MATMUL))
        shifted = {x.value for x in overlaps(self.graph.program)}
        readers = (n for n in self.reaches if shifted.intersection(n.inputs))
        seeds = (v for node in (*costly, *readers) for v in node.outputs if v not in self.edges)
        return downstream(list(self.reaches), seeds) - self.ring.views

    @functools.cached_property
    def ends(self) -> list[int]:
        """The tiled values that are needed whole: sums, edges, and what other nodes read."""
        program = self.graph.program
        whole = {*program.outputs, *self.edges}
        for node in program.nodes:
            reach = self.reaches.get(node)
            cut = reach.link.operands if reach else {}
            whole.update(v for i, v in enumerate(node.inputs) if i not in cut)
            whole.update(node.outputs if reach and reach.link.reduced else ())
        return sorted(whole & self.tiled)

    def is_sum(self, v: int) -> bool:
        """Tells whether a tiled value is a sum over the axis."""
        return bool(self.reaches[self.graph.makers[v]].link.reduced)

    @functools.cached_property
    def largest(self) -> int:
        """The tiled value with the most elements."""
        return max(sorted(self.tiled & self.dims.keys()), key=self.graph.width)

    @functools.cached_property
    def obstacle(self) -> Node | None:
        """A node that needs a value whole which is not far smaller than those in tiles, if any."""
        graph, ends = self.graph, set(self.ends)
        limit = _WHOLE_SHARE * graph.width(self.largest)
        for node in graph.program.nodes:
            if node in self.reaches:
                widths = [graph.width(v) for v in node.outputs if v in ends and self.is_sum(v)]
            else:
                whole = {*node.outputs, *ends.intersection(node.inputs)} - graph.weights
                widths = [*map(graph.width, whole), *_inner_widths(node)]
            if max(widths, default=0) > limit:
                return node
        return next((graph.makers[v] for v in self.ends if graph.width(v) > limit), None)


def example_bytes(program: Program) -> int:
    """Returns the most bytes that an overlapping window reads or writes for one example."""
    found = [(x, body) for body in _with_checkpointed(program) for x in overlaps(body)]
    rows = max((x.rows for x, _ in found), default=1)
    return max((body.sizes[x.value] for x, body in found), default=0) // rows


def networks_of(graph: Graph) -> Iterator[Network]:
    """Yields a network for each spatial axis, the longest first."""
    graph = graph.on(with_batched_indexing(_without_checkpoints(graph.program)))
    seeds = [x for x in overlaps(graph.program) if x.value not in graph.weights]
    seeds.sort(key=lambda x: -graph.width(x.value))
    lengths = [graph.program.shape(x.value)[dim] for x in seeds[:1] for dim in x.dims]
    for axis in sorted(range(len(lengths)), key=lambda axis: -lengths[axis]):
        alike = [x for x in seeds if len(x.dims) == len(lengths)]
        network = _spread(graph, alike, axis)
        if not network.tiled.isdisjoint(network.dims):
            yield network


def _spread(graph: Graph, seeds: Sequence[Overlap], axis: int) -> Network:
    """Follows the seeds' spatial `axis` in both directions. The first seed is the largest."""
    program, reaches, dims = graph.program, dict[Node, Reach](), dict[int, int]()
    width, length = graph.width(seeds[0].value), program.shape(seeds[0].value)[seeds[0].dims[axis]]

    def is_coarse(v: int, dim: int) -> bool:
        return 2 * program.shape(v)[dim] <= length + 1 and graph.width(v) <= _COARSE * width

    def is_wrapped(v: int) -> bool:
        """Tells whether a periodic join in the network reads this slice, however coarse it is."""
        joins = (wrapping(reaches[node], program) for node in graph.readers[v] if node in reaches)
        return any(x and v in x.slices for x in joins)

    def join(node: Node, v: int) -> list[int]:
        """Adds a node that makes or reads `v` if it can, and lists its values that are new."""
        if node in reaches or not (reach := reach_along(node, program, v, dims[v])):
            return []
        sides = ((node.inputs, reach.link.operands), (node.outputs, reach.link.results))
        pairs = [(values[i], dim) for values, side in sides for i, dim in side.items()]
        own = dict(pairs)
        agrees = all(dims.get(w, own[w]) == dim for w, dim in pairs)
        if not agrees or (all(is_coarse(*pair) for pair in pairs) and not is_wrapped(v)):
            return []
        reaches[node], new = reach, [w for w in own if w not in dims]
        dims.update(own)
        return new

    for seed in seeds:
        waiting = [] if seed.value in dims else [seed.value]
        dims.setdefault(seed.value, seed.dims[axis])
        while waiting:
            v = waiting.pop()
            for node in filter(None, (graph.makers.get(v), *graph.readers[v])):
                waiting += join(node, v)
    reaches = {node: reaches[node] for node in graph.ordered(reaches)}
    ring = ring_of(graph, reaches)
    return Network(graph, reaches | ring.reaches, dims, ring)


def _with_checkpointed(program: Program) -> Iterator[Program]:
    """Yields a program, and the bodies of its checkpoints at any depth."""
    yield program
    for node in program.nodes:
        if node.is_a(Op.CHECKPOINT):
            yield from _with_checkpointed(node.bodies[0])


def _without_checkpoints(program: Program) -> Program:
    """Inlines the user's checkpoints. A tile is computed again for its gradient anyway."""
    while edits := [
        Edit([node], node.inputs, node.outputs, lambda *xs, n=node: run(n.bodies[0], xs))
        for node in program.nodes
        if node.is_a(Op.CHECKPOINT) and not node.has_effects
    ]:
        program = spliced(program, edits)
    return program


def _inner_widths(node: Node) -> Iterator[int]:
    """Yields the number of elements in each value that is made in a node's bodies."""
    for body in node.bodies:
        for inner in body.nodes:
            yield from (math.prod(body.shape(v)) for v in inner.outputs)
            yield from _inner_widths(inner)
