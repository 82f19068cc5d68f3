"""Moves a program's work about, so that each wide region lies in one body and carries its axis."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np

from jaxckpt.ir import nesting, params
from jaxckpt.ir.axes.analysis import Axes, analyse
from jaxckpt.ir.axes.indexing import with_batched_indexing
from jaxckpt.ir.axes.states import Mapped
from jaxckpt.ir.axes.tiles import Tile, run_tile
from jaxckpt.ir.evaluate import run
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program, byte_size
from jaxckpt.ir.scalars import scalar_of
from jaxckpt.ir.splice import Edit, Excerpt, excerpt, spliced
from jaxckpt.rewrites.half.softmax import Softmax, softmaxes_in, unshifted
from jaxckpt.rewrites.tiling.graph import Graph, is_light, is_open, matmuls_in
from jaxckpt.rewrites.tiling.regions import NARROW
from jaxckpt.types import Value

# A slice that keeps this share only shifts, as for the next token. Less may be one of q, k and v.
_SHIFT = 3 / 4
# Scores may have this many bytes for each element of their mask.
_HEADS = 256


def prepared(graph: Graph, smallest: int) -> Graph:
    """The same results from the same work, or less. Bodies are left to the caller."""
    for edits in (_unwrapped, _counted, _sunk, _narrowed, _straightened, _ungrouped):
        graph = graph.on(spliced(graph.program, edits(graph, smallest)))
    return graph.on(with_batched_indexing(graph.program))


def around(
    node: Node, body: Callable[[Program], nesting.Function], args: list[Value]
) -> list[Value]:
    """Runs a loop, a branch or a checkpoint with other functions for its bodies."""
    if nesting.is_control_flow(node):
        return nesting.control_flow(node, args, lambda program, _: body(program))
    return nesting.wrapped_as(node, body(node.bodies[0]))(*args)


def _unwrapped(graph: Graph, smallest: int) -> list[Edit]:
    """Opens each checkpoint that hands on its widest value, as one around a whole model does."""

    def hands_on_widest(node: Node) -> bool:
        widest = max(node.outputs, key=graph.width)
        ends = [graph.width(v) for v in node.inputs if v not in graph.weights | graph.spread]
        is_large = byte_size(graph.program.avals[widest]) >= smallest
        return is_large and max(ends, default=0) <= NARROW * graph.width(widest)

    return [
        Edit([node], node.inputs, node.outputs, lambda *xs, n=node: run(n.bodies[0], xs))
        for node in graph.program.nodes
        if node.is_a(Op.CHECKPOINT) and node.outputs and not params.has_policy(node)
        if matmuls_in([node]) and hands_on_widest(node)
    ]


def _counted(graph: Graph, smallest: int) -> list[Edit]:
    """Reads a running sum of ones, as in Keras's causal mask, as the `iota` that it is."""

    def sums_ones(node: Node) -> bool:
        ones, aval = graph.makers.get(node.inputs[0]), graph.program.avals[node.outputs[0]]
        is_wide = aval.size >= smallest // _HEADS and np.issubdtype(aval.dtype, np.integer)
        is_spread = is_wide and ones is not None and ones.is_a(Op.BROADCAST)
        return is_spread and scalar_of(graph.program, ones.inputs[0]) == 1  # type: ignore[union-attr]

    return [
        Edit([node], node.inputs, node.outputs, functools.partial(_from_one, axis))
        for node in graph.program.nodes
        if (axis := params.running_axis(node)) is not None and sums_ones(node)
    ]


def _from_one(axis: int, ones: Value) -> list[Value]:
    return [ones + jax.lax.broadcasted_iota(ones.dtype, ones.shape, axis)]


def _sunk(graph: Graph, smallest: int) -> list[Edit]:
    """Makes a mask or a bias inside each loop or checkpoint that reads it."""
    edits = []
    for node in filter(is_open, graph.program.nodes):
        wiring = nesting.wiring(node)
        changing = {*wiring.carries, *wiring.scanned}
        places = [
            p
            for p in wiring.operands[0]
            if p not in changing and node.inputs[p] in graph.spread
            if graph.width(node.inputs[p]) >= max(smallest // _HEADS, 2)
        ]
        if places and matmuls_in([node]):
            values = [node.inputs[p] for p in places]
            making = excerpt(graph.program, graph.spreading(values), values)
            fn = functools.partial(_with_sunk, node, places, making)
            edits.append(Edit([node], (*node.inputs, *making.operands), node.outputs, fn))
    return edits


def _with_sunk(node: Node, places: Sequence[int], making: Excerpt, *args: Value) -> list[Value]:
    own, sources = list(args[: len(node.inputs)]), args[len(node.inputs) :]
    first = nesting.wiring(node).operands[0][0]
    for p in places:  # The body ignores it, and a scalar keeps the wide value from being made.
        own[p] = False

    def body(program: Program) -> nesting.Function:
        def fn(*inputs: Value) -> list[Value]:
            made = dict(zip(places, run(making.program, sources), strict=True))
            return run(program, [made.get(p, x) for p, x in enumerate(inputs, first)])

        return fn

    return around(node, body, own)


def _narrowed(graph: Graph, smallest: int) -> list[Edit]:
    """Reads `(h @ w)[:, :-1]` as `h[:, :-1] @ w`, so that the product carries the same axis."""
    program = graph.program
    alike: dict[tuple[int, int, int, int], list[Node]] = {}
    for node in program.nodes:
        if (kept := params.kept_range(node, program)) and byte_size(
            program.avals[node.outputs[0]]
        ) >= smallest:
            alike.setdefault((node.inputs[0], *kept), []).append(node)
    edits = []
    for (v, dim, start, stop), slices in alike.items():
        length = program.shape(v)[dim]
        if stop - start >= _SHIFT * length and (nodes := _widening(graph, v)):
            making = excerpt(program, nodes, [v])
            axes = analyse(making.program, [None] * len(making.operands), length)
            axes = dataclasses.replace(axes, wanted=[Mapped(dim)])
            tile, count = Tile(length, stop - start, 1, start), len(slices)

            fn = functools.partial(_tiles, axes, tile, count)
            edits.append(Edit(slices[:1], making.operands, [n.outputs[0] for n in slices], fn))
    return edits


def _tiles(axes: Axes, tile: Tile, count: int, *args: Value) -> list[Value]:
    return run_tile(axes, tile, args) * count


def _straightened(graph: Graph, smallest: int) -> list[Edit]:
    """Under `vmap` a softmax may transpose its logits itself. This does so before it."""
    return [
        Edit(
            [graph.makers[v]], [softmax.logits], [v], functools.partial(_after_transposes, softmax)
        )
        for v, softmax in softmaxes_in(graph.program).items()
        if softmax.transposes and byte_size(graph.program.avals[v]) >= smallest
    ]


def _after_transposes(softmax: Softmax, logits: Value) -> list[Value]:
    for node in softmax.transposes:
        (logits,) = node.apply([logits])
    return [jax.nn.softmax(logits, softmax.axes)]


def _ungrouped(graph: Graph, smallest: int) -> list[Edit]:
    """Where the heads are split into groups after a softmax, as in Gemma, does so before it."""
    program, edits = graph.program, []
    for v, softmax in softmaxes_in(program).items():
        while len(readers := graph.readers[v]) == 1 and readers[0].is_a(Op.CAST):
            v = readers[0].outputs[0]
        if len(readers) != 1 or not readers[0].is_a(Op.VIEW) or softmax.transposes:
            continue
        (node,), before = readers, program.shape(v)
        result = program.avals[node.outputs[0]]
        splits = sum(n > 1 for n in result.shape) > sum(n > 1 for n in before)
        is_last = softmax.axes == (len(before) - 1,) and result.shape[-1:] == before[-1:]
        if splits and is_last and byte_size(result) >= smallest:
            fn = functools.partial(_after_reshape, node, result.dtype)
            edits.append(Edit([node], [unshifted(program, softmax)], node.outputs, fn))
    return edits


def _after_reshape(reshape: Node, dtype: np.dtype, logits: Value) -> list[Value]:
    return [jax.nn.softmax(*reshape.unscoped().apply([logits])).astype(dtype)]


def _widening(graph: Graph, v: int) -> list[Node]:
    """The product that makes `v` from narrow values, and the work between, or nothing."""
    nodes: set[Node] = set()
    waiting = [v]
    while waiting:
        node = graph.makers.get(waiting.pop())
        if node is None or not (is_light(node) or node.is_a(Op.MATMUL, Op.SUM, Op.REDUCTION)):
            return []
        if node not in nodes:
            nodes.add(node)
            wide = [w for w in node.inputs if graph.width(w) > NARROW * graph.width(v)]
            waiting += (w for w in wide if w not in graph.weights)
    if matmuls_in(nodes) != 1:
        return []
    # What lies between, such as the sums of a `log_softmax`, must be narrowed too.
    made = {w for node in nodes for w in node.outputs}
    for node in graph.program.nodes[
        graph.places[graph.ordered(nodes)[0]] : graph.places[graph.makers[v]]
    ]:
        if not made.isdisjoint(node.inputs) and not (node.bodies or node.has_effects):
            nodes.add(node)
            made.update(node.outputs)
    return graph.ordered(nodes)
