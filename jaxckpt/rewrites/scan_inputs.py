"""Makes a scan's wide inputs inside it, a step at a time.

A recurrence is often written with all its steps' coefficients worked out first, as the `[length,
width, state]` arrays of a selective scan are. Those then exist whole, and so do their gradients,
however the scan is checkpointed. Where elementwise work makes them from far less, that work can
move into the body, which then scans over the narrow arrays.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp

from jaxckpt.ir import params
from jaxckpt.ir.axes.analysis import Axes
from jaxckpt.ir.axes.loop import wide
from jaxckpt.ir.axes.states import Mapped
from jaxckpt.ir.axes.tiles import Tile, run_tile
from jaxckpt.ir.evaluate import run
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program, Scan
from jaxckpt.ir.scans import Iteration, rescan, split_operands
from jaxckpt.ir.splice import Edit, excerpt, spliced
from jaxckpt.rewrites.tiling.cuts import NotTileable, follow, input_states
from jaxckpt.rewrites.tiling.graph import Graph, is_light, is_open, matmuls_in
from jaxckpt.rewrites.tiling.sites import SMALLEST, with_bodies
from jaxckpt.types import Value

# What a wide input is made from has at most this share of its elements.
_NARROW = 1 / 4


class _Source(NamedTuple):
    """What makes one scanned input: a program followed along the scan, and the values it reads."""

    axes: Axes
    operands: Sequence[int]
    nodes: Sequence[Node]


def with_inputs_inside(program: Program) -> Program:
    """Returns the program with its scans' wide inputs made inside them, or else itself."""
    graph, edits = Graph(program, (), (), ()), []
    for node in filter(is_open, program.nodes):
        bodies = {body: with_inputs_inside(body) for body in node.bodies}
        if node.scan and (sources := _sources(graph, node, node.scan)):
            fn = functools.partial(_fed_inside, node.scan, bodies[node.scan.body], sources)
            inputs = [v for i, v in enumerate(node.inputs) if i not in sources]
            inputs += (v for source in sources.values() for v in source.operands)
            edits.append(Edit([node], inputs, node.outputs, fn))
        elif any(new is not old for old, new in bodies.items()):
            edits.append(with_bodies(node, [bodies[old] for old in node.bodies]))
    return spliced(program, edits)


def _sources(graph: Graph, node: Node, scan: Scan) -> dict[int, _Source]:
    """Finds the operands of a scan that could be made inside it, by position."""
    found = {}
    for i in split_operands(scan, range(len(node.inputs)))[2]:
        v = node.inputs[i]
        if graph.nbytes(v) >= SMALLEST and scan.length > 1 and (nodes := _widening(graph, v)):
            part = excerpt(graph.program, nodes, [v])
            with contextlib.suppress(NotTileable):
                axes = follow(part.program, v, 0)
                pairs = zip(part.operands, input_states(axes), strict=True)
                steps = (graph.program.shape(w)[s.dim] for w, s in pairs if isinstance(s, Mapped))
                if all(n == scan.length for n in steps):
                    found[i] = _Source(axes, part.operands, nodes)
    # A wide value that something else reads exists whole anyway.
    inside = {node, *(n for source in found.values() for n in source.nodes)}
    return {
        i: source
        for i, source in found.items()
        if node.inputs[i] not in graph.program.outputs
        and inside.issuperset(graph.readers[node.inputs[i]])
    }


def _widening(graph: Graph, v: int) -> list[Node]:
    """Returns the elementwise nodes that make `v` from narrow values, or none if there are none."""
    nodes: set[Node] = set()
    waiting = [v]
    while waiting:
        node = graph.makers.get(waiting.pop())
        if node is None or not _is_elementwise(node, graph):
            return []
        if node not in nodes:
            nodes.add(node)
            waiting += (w for w in node.inputs if graph.width(w) > _NARROW * graph.width(v))
    return graph.ordered(nodes)


def _is_elementwise(node: Node, graph: Graph) -> bool:
    """Tells whether a node costs as much a step at a time as at once. An outer product does."""
    if node.is_a(Op.MATMUL):
        return params.matmul_flops(node, graph.program) == 2 * graph.width(node.outputs[0])
    is_activation = node.is_a(Op.CUSTOM_JVP) and params.is_jax_function(node)
    return is_light(node) or (is_activation and not matmuls_in([node]))


def _fed_inside(
    scan: Scan, body: Program, sources: dict[int, _Source], *args: Value
) -> list[Value]:
    """Runs a scan on its other operands and then those of each source, which are all in `args`."""
    given = iter(args)
    own = [None if i in sources else next(given) for i in range(len(body.inputs))]
    operands = {i: [next(given) for _ in source.operands] for i, source in sources.items()}
    states = {i: input_states(source.axes) for i, source in sources.items()}
    consts, carry, xs = split_operands(scan, own)
    rows, shared = dict[tuple[int, int], Value](), dict[tuple[int, int], Value]()
    for i, arrays in operands.items():
        for n, (x, state) in enumerate(zip(arrays, states[i], strict=True)):
            if isinstance(state, Mapped):
                rows[i, n] = jnp.moveaxis(x, state.dim, 0)
            else:  # Its gradient is summed over the steps, which 16 bits would not do well.
                shared[i, n] = x.astype(wide(x.dtype)) if wide(x.dtype) != x.dtype else x

    def operand(i: int, n: int, sliced: dict[tuple[int, int], Value]) -> Value:
        if isinstance(state := states[i][n], Mapped):
            return jnp.expand_dims(sliced[i, n], state.dim)
        x, dtype = shared[i, n], operands[i][n].dtype
        return x if x.dtype == dtype else x.astype(dtype)

    def iteration(it: Iteration) -> tuple[list[Value], None]:
        inputs, tile = [*it.consts_and_carry, *it.xs[0]], Tile(scan.length, 1, 1, it.index)
        for i, source in sources.items():
            parts = [operand(i, n, it.xs[1]) for n in range(len(source.operands))]
            inputs[i] = run_tile(source.axes, tile, parts)[0][0]
        return run(body, inputs), None

    carry, ys, _ = rescan(scan, iteration, consts, carry, (xs, rows), indexed=True)
    return [*carry, *ys]
