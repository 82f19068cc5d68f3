"""Enlarges a region by the work around it, so that less crosses its border.

A region's ends are small beside its largest value, but they exist whole, and so do their gradients.
Attention along one axis of a pair tensor has four ends of that tensor's size. With its projections
it has two, and a checkpoint around it need not run it again for the last projection's gradient.
"""

import dataclasses
from collections.abc import Collection, Iterable

from jaxckpt.ir.axes.analysis import Axes
from jaxckpt.ir.program import Node
from jaxckpt.rewrites.tiling import cuts
from jaxckpt.rewrites.tiling.cuts import NotTileable
from jaxckpt.rewrites.tiling.graph import Graph, is_open, matmuls_in
from jaxckpt.rewrites.tiling.methods import TilingMethod, loop_along
from jaxckpt.rewrites.tiling.regions import SMALL_SHARE, Region

# An enlarged region's ends have at most this share of the elements that they had before.
_SHARE_OF_ENDS = 3 / 4
# Enough for the projections and gates of one layer. Tiling a whole network is for microbatches.
_MAX_ADDED_MATMULS = 6


def ends_of(region: Region) -> set[int]:
    """Returns the activations that enter or leave a region."""
    graph = region.graph
    made = {v for node in region.nodes for v in node.outputs}
    read = {v for node in region.nodes for v in node.inputs} - made
    return (read - graph.weights - graph.generated).union(region.outputs)


def enlarged(method: TilingMethod, barred: Collection[Node]) -> Region | None:
    """Returns the region of a loop with the work around it, if its ends are then clearly smaller.

    It goes by shapes alone, and is cheap. `loop_around` checks the result.

    Args:
        barred: The nodes that it may not take in.
    """
    region, graph, (length,) = method.region, method.region.graph, method.lengths
    uncut = {v for v, (is_cut,) in zip(method.operands, method.cuts, strict=True) if not is_cut}
    most_matmuls = matmuls_in(region.nodes) + _MAX_ADDED_MATMULS
    nodes = set(region.nodes)

    def may_join(node: Node) -> bool:
        if node in barred or node.has_effects or not node.repeatable or is_open(node):
            return False
        is_own = all(v not in graph.weights and v not in graph.generated for v in node.outputs)
        has_axis = all(length in graph.program.shape(v) and v not in uncut for v in node.outputs)
        return is_own and has_axis and matmuls_in([*nodes, node]) <= most_matmuls

    if all(map(may_join, after := _to_next_matmul(graph, region.outputs))):
        nodes.update(after)
    # Going backward, all readers of a node's results have been decided before the node is.
    waiting = {graph.makers[v] for node in nodes for v in node.inputs if v in graph.makers} - nodes
    while waiting:
        waiting.remove(node := max(waiting, key=graph.places.__getitem__))
        if may_join(node) and _is_only_read_by(graph, node.outputs, nodes):
            nodes.add(node)
            waiting.update({graph.makers[v] for v in node.inputs if v in graph.makers} - nodes)
    larger = Region(graph, region.largest, graph.ordered(nodes), graph.handed_on(nodes))
    before, ends = ends_of(region), ends_of(larger)
    if sum(map(graph.width, ends)) > _SHARE_OF_ENDS * sum(map(graph.width, before)):
        return None
    limit = SMALL_SHARE * max(map(graph.width, ends), default=0)
    made = (v for node in nodes for v in node.outputs)
    wide = frozenset(v for v in (*made, *ends - uncut) if graph.width(v) > limit)
    has_axis = all(length in graph.program.shape(v) for v in wide & ends)
    return dataclasses.replace(larger, wide=wide) if has_axis else None


def loop_around(region: Region, dim: int) -> TilingMethod:
    """Returns the method that loops over an `enlarged` region, or raises `NotTileable`."""
    method = loop_along(region, "enlarged", dim)
    assert isinstance(method.source, Axes)
    cuts.require_cut(method.source, region.wide)
    for v, (is_cut,) in zip(method.operands, method.cuts, strict=True):
        if v in region.wide and not is_cut:
            raise NotTileable("each tile would read all of a large input")
    return method


def _to_next_matmul(graph: Graph, outputs: Iterable[int]) -> list[Node]:
    """Returns the chain of only readers from `outputs` to a matmul, or none if there is none."""
    chain: list[Node] = []
    while not matmuls_in(chain[-1:]):
        readers = {node for v in outputs for node in graph.readers[v]}
        if len(readers) != 1 or not _is_only_read_by(graph, outputs, readers):
            return []
        chain += readers
        outputs = chain[-1].outputs
    return chain


def _is_only_read_by(graph: Graph, values: Iterable[int], nodes: set[Node]) -> bool:
    return all(
        v not in graph.program.outputs and nodes.issuperset(graph.readers[v]) for v in values
    )
