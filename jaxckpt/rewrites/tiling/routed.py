"""Finds the stretches of a program that work on rows between two moves of them, as experts do.

Tokens are gathered or scattered into slots, matmuls work on each slot, and the slots are read back.
There may be as many slots as tokens, so the sizes alone show no region. But a loop over the slots
that moves its own rows at both ends makes no array with a row for each slot.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxckpt.ir.axes import row_maps, sparse
from jaxckpt.ir.axes.row_maps import RowMap, RowStep
from jaxckpt.ir.combining import is_scatter
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, is_float
from jaxckpt.rewrites.tiling.graph import Graph, matmuls_in

# More than the experts of one layer have.
_MAX_MATMULS = 6
# With this many rows for each one of a table, it is tiled along the indices, as a graph's edges.
_MANY = 2


class Stretch(NamedTuple):
    """The `nodes` from one move of rows to the next, which reads the value `slots`."""

    slots: int
    nodes: Sequence[Node]


def moves_around_slots(graph: Graph, smallest: int) -> dict[int, list[RowMap]]:
    """Maps each stretch's last value to the chains at its ends that cannot be cut along it."""
    program, combines = graph.program, dict[int, list[RowMap]]()
    for node in program.nodes:
        rows = row_maps.indexed_rows(node, program)
        if rows is not None and rows in graph.makers and rows not in graph.weights:
            moved = rows if is_scatter(node) else node.outputs[0]
            if graph.width(moved) < _MANY * graph.width(rows):
                chain = row_maps.combine_at(RowStep(node, rows), program, graph.readers)
                combines.setdefault(chain.source, []).append(chain)
    found, claimed = {}, set[Node]()
    for slots, chains in combines.items():
        is_only_moved = {*graph.readers[slots]} == {chain.steps[0].node for chain in chains}
        if not is_only_moved or slots in program.outputs:
            continue
        entries, nodes = _leading_to(graph, slots)
        if not entries or max(graph.nbytes(v) for node in nodes for v in node.outputs) < smallest:
            continue
        scatters = list(filter(is_scatter, entries))
        if any(graph.width(x.inputs[2]) >= _MANY * graph.width(x.outputs[0]) for x in scatters):
            continue
        if not scatters and all(_passes_messages(graph, chain, nodes) for chain in chains):
            continue
        chains += (row_maps.dispatch_at(node, program, graph.readers) for node in scatters)
        own = [step.node for chain in chains for step in chain.steps]
        if claimed.isdisjoint(own) and len(own) == len(set(own)):
            found[slots] = chains
            claimed.update(own)
    return found


def stretches(graph: Graph) -> Iterator[Stretch]:
    """Yields each stretch that ends in sparse products, with the moves at both of its ends."""
    exits: dict[int, list[Node]] = {}
    for node in graph.program.nodes:
        if sparse.face(node) == sparse.TOKENS:
            v = node.inputs[sparse.SLOTS]
            while v in graph.makers and graph.makers[v].is_a(Op.STOP_GRADIENT):
                v = graph.makers[v].inputs[0]
            exits.setdefault(v, []).append(node)
    for slots, own in exits.items():
        if entries := _leading_to(graph, slots)[0]:
            results = {node.outputs[0] for node in own}
            sums = (n for v in results for n in graph.readers[v] if results.issuperset(n.inputs))
            ends = {*entries, *own, *(node for node in sums if node.is_a(Op.ADD))}
            yield Stretch(slots, graph.ordered(ends | graph.between(ends)))


def _passes_messages(graph: Graph, combine: RowMap, nodes: Sequence[Node]) -> bool:
    """Tells whether gathered rows are only added up again, as the search around scatters finds."""
    if not combine.steps[-1].node.is_a(Op.SCATTER_ADD):
        return False
    if any(node.is_a(Op.GATHER) for node, _ in combine.steps):
        return False
    has_small_result = _MANY * graph.width(combine.result) <= graph.width(combine.source)
    return has_small_result or not any(node.is_a(Op.RAGGED_DOT) for node in nodes)


def _leading_to(graph: Graph, slots: int) -> tuple[list[Node], list[Node]]:
    """Returns the moves from which all rows of `slots` come, and the nodes from those to it.

    Both are empty if other activations flow in too, or if there is no matmul on the way.
    """
    program, count = graph.program, math.prod(graph.program.shape(slots)[:-1])
    entries, nodes, waiting, matmuls = list[Node](), set[Node](), [slots], 0
    while waiting:
        v = waiting.pop()
        if v in graph.weights or graph.width(v) <= count or not is_float(program.avals[v]):
            continue
        if (node := graph.makers.get(v)) in nodes:
            continue
        if node is None or (matmuls := matmuls + matmuls_in([node])) > _MAX_MATMULS:
            return [], []
        nodes.add(node)
        rows = row_maps.indexed_rows(node, program)
        if sparse.face(node) == sparse.SLOTS or (rows is not None and rows not in graph.weights):
            entries.append(node)
            waiting += node.inputs[:1] if is_scatter(node) else ()
        else:
            waiting += node.inputs
    return (entries, graph.ordered(nodes)) if matmuls else ([], [])
