"""Rewrites the common ways of writing a model that would hide a region from the search.

A region must lie in one body, and its largest value must be mapped along an axis throughout. Each
pass here restores that for one idiom. It takes a graph and the bytes below which a value is not
worth tiling, and returns its edits.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np

from jaxckpt.ir import nesting, params
from jaxckpt.ir.axes.analysis import Axes, analyse
from jaxckpt.ir.axes.indexing import with_batched_indexing
from jaxckpt.ir.axes.routing import rerouted
from jaxckpt.ir.axes.states import Mapped
from jaxckpt.ir.axes.tiles import Tile, run_tile
from jaxckpt.ir.combining import branch_outside_kernels
from jaxckpt.ir.evaluate import run
from jaxckpt.ir.flow import downstream
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program
from jaxckpt.ir.scalars import scalar_of
from jaxckpt.ir.splice import Edit, Excerpt, excerpt, spliced
from jaxckpt.rewrites.half.softmax import Softmax, softmaxes_in, unshifted
from jaxckpt.rewrites.tiling import cuts, routed
from jaxckpt.rewrites.tiling.graph import Graph, is_light, is_open, matmuls_in
from jaxckpt.rewrites.tiling.regions import SMALL_SHARE, routed_region
from jaxckpt.types import Value

# A slice that keeps this share only shifts, as for the next token. Less may be one of q, k and v.
_SHIFT = 3 / 4
# Scores may have this many bytes for each element of their mask.
_HEADS = 256


def prepared(graph: Graph, smallest: int, *, is_sharded: bool = False) -> Graph:
    """Applies all passes, which keep the results and add no work. Bodies are left to the caller."""
    sliced_early = functools.partial(_sliced_early, is_sharded=is_sharded)
    for edits in (_unwrapped, _diagonals, _counted, _sunk, sliced_early, _straightened, _ungrouped):
        graph = graph.on(spliced(graph.program, edits(graph, smallest)))
    if not is_sharded:  # A `ragged_dot` has no tiles on a mesh.
        graph = graph.on(spliced(graph.program, rerouted(graph.program, graph.readers, smallest)))
        graph = _with_sparse_moves(graph, smallest)
    return graph.on(with_batched_indexing(graph.program))


def around(
    node: Node, body: Callable[[Program], nesting.Function], args: list[Value]
) -> list[Value]:
    """Runs a loop, a branch or a checkpoint with other functions for its bodies."""
    if nesting.is_control_flow(node):
        return nesting.control_flow(node, args, lambda program, _: body(program))
    return nesting.wrapped_as(node, body(node.bodies[0]))(*args)


def _with_sparse_moves(graph: Graph, smallest: int) -> Graph:
    """Moves rows into and out of slots by sparse products, wherever the slots can then be cut."""
    program, moves = graph.program, routed.moves_around_slots(graph, smallest)
    edits = {slots: [chain.as_edit(program) for chain in own] for slots, own in moves.items()}
    tried = graph.on(spliced(program, [x for own in edits.values() for x in own]))
    useful: list[Edit] = []
    for stretch in routed.stretches(tried) if edits else ():
        if region := routed_region(tried, stretch):
            dim = region.long_dims(stretch.slots)[0]
            with contextlib.suppress(cuts.NotTileable):
                cuts.follow(region.excerpt().program, stretch.slots, dim)
                useful += edits.get(stretch.slots, ())
    is_all = len(useful) == sum(map(len, edits.values()))
    return tried if is_all else graph.on(spliced(program, useful))


def _unwrapped(graph: Graph, smallest: int) -> list[Edit]:
    """Inlines each checkpoint that hands on its largest value, as one around a whole model does."""

    def hands_on_largest(node: Node) -> bool:
        largest = max(node.outputs, key=graph.width)
        ends = [graph.width(v) for v in node.inputs if v not in graph.weights | graph.generated]
        is_large = graph.nbytes(largest) >= smallest
        return is_large and max(ends, default=0) <= SMALL_SHARE * graph.width(largest)

    return [
        Edit([node], node.inputs, node.outputs, lambda *xs, n=node: run(n.bodies[0], xs))
        for node in graph.program.nodes
        if node.is_a(Op.CHECKPOINT) and node.outputs and not params.has_policy(node)
        if matmuls_in([node]) and hands_on_largest(node)
    ]


def _diagonals(graph: Graph, smallest: int) -> list[Edit]:
    """Reads `jnp.diagonal` of a large value as the gather that it is outside a Pallas kernel."""
    return [
        Edit([node], node.inputs[1:], node.outputs, lambda *xs, body=body: run(body, xs))
        for node in graph.program.nodes
        if (body := branch_outside_kernels(node)) and graph.nbytes(node.inputs[-1]) >= smallest
    ]


def _counted(graph: Graph, smallest: int) -> list[Edit]:
    """Reads a running sum of ones, as in Keras's causal mask, as the `iota` that it is."""

    def sums_ones(node: Node) -> bool:
        ones, aval = graph.makers.get(node.inputs[0]), graph.program.avals[node.outputs[0]]
        if ones is None or not ones.is_a(Op.BROADCAST):
            return False
        is_large = aval.size >= smallest // _HEADS and np.issubdtype(aval.dtype, np.integer)
        return is_large and scalar_of(graph.program, ones.inputs[0]) == 1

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
            if p not in changing and node.inputs[p] in graph.generated
            if graph.width(node.inputs[p]) >= max(smallest // _HEADS, 2)
        ]
        if places and matmuls_in([node]):
            values = [node.inputs[p] for p in places]
            making = excerpt(graph.program, graph.generators(values), values)
            fn = functools.partial(_with_sunk, node, places, making)
            edits.append(Edit([node], (*node.inputs, *making.operands), node.outputs, fn))
    return edits


def _with_sunk(node: Node, places: Sequence[int], making: Excerpt, *args: Value) -> list[Value]:
    """Runs `node` with its operands at `places` generated in its bodies, from the last `args`."""
    own, sources = list(args[: len(node.inputs)]), args[len(node.inputs) :]
    first = nesting.wiring(node).operands[0][0]
    for p in places:  # The body ignores it, and a scalar keeps the large value from being made.
        own[p] = False

    def body(program: Program) -> nesting.Function:
        def fn(*inputs: Value) -> list[Value]:
            made = dict(zip(places, run(making.program, sources), strict=True))
            return run(program, [made.get(p, x) for p, x in enumerate(inputs, first)])

        return fn

    return around(node, body, own)


def _sliced_early(graph: Graph, smallest: int, *, is_sharded: bool) -> list[Edit]:
    """Reads `(h @ w)[:, :-1]` as `h[:, :-1] @ w`, so that the matmul has its readers' axis."""
    program = graph.program
    alike: dict[tuple[int, int, int, int], list[Node]] = {}
    for node in program.nodes:
        if (kept := params.kept_range(node, program)) and graph.nbytes(node.outputs[0]) >= smallest:
            alike.setdefault((node.inputs[0], *kept), []).append(node)
    edits = []
    for (v, dim, start, stop), slices in alike.items():
        length = program.shape(v)[dim]
        if stop - start >= _SHIFT * length and (nodes := _from_its_matmul(graph, v)):
            making = excerpt(program, nodes, [v])
            axes = analyse(making.program, [None] * len(making.operands), length)
            axes = dataclasses.replace(axes, wanted=[Mapped(dim)])
            tile = (_StaticTile if is_sharded else Tile)(length, stop - start, 1, start)
            fn = functools.partial(_copies, axes, tile, len(slices))
            edits.append(Edit(slices[:1], making.operands, [n.outputs[0] for n in slices], fn))
    return edits


class _StaticTile(Tile):
    """A tile that is cut by a static slice, as XLA gathers a sharded axis for a dynamic one."""

    def _share(self, runs: jax.Array, axis: int) -> jax.Array:
        if not isinstance(self.start, int):  # It is traced inside a custom derivative.
            return super()._share(runs, axis)
        return jax.lax.slice_in_dim(runs, self.start, self.start + self.size, axis=axis)


def _copies(axes: Axes, tile: Tile, count: int, *args: Value) -> list[Value]:
    return run_tile(axes, tile, args) * count


def _straightened(graph: Graph, smallest: int) -> list[Edit]:
    """Moves the transposes that `vmap` puts inside a softmax to before it."""
    return [
        Edit([graph.makers[v]], [x.logits], [v], functools.partial(_after_transposes, x))
        for v, x in softmaxes_in(graph.program).items()
        if x.transposes and graph.nbytes(v) >= smallest
    ]


def _after_transposes(softmax: Softmax, logits: Value) -> list[Value]:
    for node in softmax.transposes:
        (logits,) = node.apply([logits])
    return [jax.nn.softmax(logits, softmax.axes)]


def _ungrouped(graph: Graph, smallest: int) -> list[Edit]:
    """Moves a reshape that splits the heads into groups, as in Gemma, to before their softmax."""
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
        if splits and is_last and graph.nbytes(node.outputs[0]) >= smallest:
            fn = functools.partial(_after_reshape, node, result.dtype)
            edits.append(Edit([node], [unshifted(program, softmax)], node.outputs, fn))
    return edits


def _after_reshape(reshape: Node, dtype: np.dtype, logits: Value) -> list[Value]:
    return [jax.nn.softmax(*reshape.unscoped().apply([logits])).astype(dtype)]


def _from_its_matmul(graph: Graph, v: int) -> list[Node]:
    """Returns the one matmul that makes `v` from small values and the work after it, if any."""
    nodes: set[Node] = set()
    waiting = [v]
    while waiting:
        node = graph.makers.get(waiting.pop())
        if node is None or not (is_light(node) or node.is_a(Op.MATMUL, Op.SUM, Op.REDUCTION)):
            return []
        if node not in nodes:
            nodes.add(node)
            large = [w for w in node.inputs if graph.width(w) > SMALL_SHARE * graph.width(v)]
            waiting += (w for w in large if w not in graph.weights)
    if matmuls_in(nodes) != 1:
        return []
    # What lies between, such as the sums of a `log_softmax`, must be sliced too.
    start = min(graph.places[node] for node in nodes)
    stretch = graph.program.nodes[start : graph.places[graph.makers[v]]]
    plain = [node for node in stretch if not (node.bodies or node.has_effects)]
    made = downstream(plain, (w for node in nodes for w in node.outputs))
    return graph.ordered(nodes.union(node for node in plain if made.intersection(node.inputs)))
