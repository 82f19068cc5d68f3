"""Converts weights that are stored as integers or in 8 bits to a wide dtype just before each use.

Quantized weights save nothing if all their wide copies exist at once. If the model widens them up
front, no checkpoint around a layer can recompute them. If it does so in the layer, the compiler is
still free to widen all layers' weights at the start, or outside a loop. This rewrite copies the
widening to each reader, behind a barrier that waits for the reader's activations, or into the body
of the scan over layers.
"""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence

import jax.numpy as jnp
from jax import lax

from jaxckpt.ir.axes.analysis import analyse
from jaxckpt.ir.axes.states import Mapped
from jaxckpt.ir.axes.tiles import Tile, run_tile
from jaxckpt.ir.evaluate import run
from jaxckpt.ir.flow import downstream
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program, Scan, is_float
from jaxckpt.ir.scans import Iteration, rescan, split_operands
from jaxckpt.ir.splice import Edit, excerpt, spliced
from jaxckpt.types import Aval, Value

# An array with fewer elements is not worth moving.
_SMALLEST = 4096


def with_late_widening(program: Program, weights: Collection[int]) -> Program:
    """Returns a program with the same results, which widens each narrow weight where it is read.

    `weights` are the numbers of the inputs that are the model's arrays. Closed-over arrays count as
    weights too.
    """
    narrow = [v for v in (*weights, *program.closed_over) if _is_narrow(program.avals[v])]
    if not narrow:
        return program
    # The nodes in `making` compute the `fixed` values, which depend on no activation.
    fixed = {*weights, *program.given}
    making = []
    for node in program.nodes:
        if fixed.issuperset(node.inputs) and node.repeatable and not node.is_a(Op.SCAN, Op.WHILE):
            fixed.update(node.outputs)
            making.append(node)
    derived = {v for v in downstream(making, narrow) if math.prod(program.shape(v)) >= _SMALLEST}
    edits = []
    for node in (n for n in program.nodes if n.repeatable and fixed.isdisjoint(n.outputs)):
        scanned = split_operands(node.scan, node.inputs)[2] if node.scan else ()
        # A scan over the narrow weights themselves already widens them a layer at a time.
        read = [v for v in node.inputs if v in derived and not (v in scanned and v in narrow)]
        if read:
            awaited = [v for v in node.inputs if v not in fixed and is_float(program.avals[v])]
            edits.append(_widen_at(program, node, making, list(dict.fromkeys(read)), awaited[:1]))
    return spliced(program, edits)


def _is_narrow(aval: Aval) -> bool:
    """Returns whether `aval` is a large array of integers, or of floats of fewer than 16 bits."""
    is_short = is_float(aval) and aval.dtype.itemsize < 2
    is_integer = hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jnp.integer)
    return (is_short or is_integer) and math.prod(aval.shape) >= _SMALLEST


def _widen_at(
    program: Program, node: Node, making: list[Node], read: list[int], awaited: list[int]
) -> Edit:
    """Returns an edit after which `node` computes its operands `read` just before it runs.

    Args:
        making: The nodes that compute those operands from the weights.
        awaited: Operands that are activations. The widening cannot start before they exist.
    """
    widen, operands = excerpt(program, making, read)
    others = [v for v in node.inputs if v not in read]

    def widen_and_run(*args: Value) -> list[Value]:
        given, sources = dict(zip(others, args, strict=False)), args[len(others) :]
        if scan := node.scan:
            consts, carry, _ = split_operands(scan, node.inputs)
            if set(read).isdisjoint([*consts, *carry]):
                return _widen_in_scan(scan, node, given, read, widen, sources)
        if awaited:
            activations = lax.stop_gradient([given[v] for v in awaited])
            sources, _ = lax.optimization_barrier((sources, activations))
        given.update(zip(read, run(widen, sources), strict=True))
        return node.unscoped().apply([given[v] for v in node.inputs])

    return Edit([node], [*others, *operands], node.outputs, widen_and_run)


def _widen_in_scan(
    scan: Scan,
    node: Node,
    given: Mapping[int, Value],
    read: Sequence[int],
    widen: Program,
    sources: Sequence[Value],
) -> list[Value]:
    """Runs a scan whose iterations compute their own slices of the scanned operands `read`.

    `widen` computes those operands whole from `sources`. `given` holds the other operands.
    """
    axes = analyse(widen, [None] * len(sources), scan.length)
    axes = dataclasses.replace(axes, wanted=[Mapped(0)] * len(read))
    consts, carry, xs = split_operands(scan, node.inputs)

    def iteration(it: Iteration) -> tuple[list[Value], None]:
        widened = run_tile(axes, Tile(scan.length, size=1, shards=1, start=it.index), sources)
        slices = it.xs | {v: x[0] for v, x in zip(read, widened, strict=True)}
        return run(scan.body, [*it.consts_and_carry, *(slices[v] for v in xs)]), None

    consts, carry = [given[v] for v in consts], [given[v] for v in carry]
    rows = {v: given[v] for v in xs if v in given}
    carry, ys, _ = rescan(scan, iteration, consts, carry, rows, indexed=True)
    return [*carry, *ys]
