"""Widens weights that are stored as integers or in 8 bits just where they are read.

Where the model does so up front, no checkpoint around a layer can do it again. Where it does so in
the layer, the compiler is free to widen all layers' weights at the start, or outside a loop.
"""

import dataclasses
import math
from collections.abc import Collection, Sequence

import jax.numpy as jnp
from jax import lax

from jaxckpt.ir.axes.analysis import analyse
from jaxckpt.ir.axes.states import Mapped
from jaxckpt.ir.axes.tiles import Tile, run_tile
from jaxckpt.ir.evaluate import run
from jaxckpt.ir.flow import downstream
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program, is_float
from jaxckpt.ir.splice import Edit, Excerpt, excerpt, spliced
from jaxckpt.types import Aval, PyTree, Value

_SMALLEST = 4096


def with_late_widening(program: Program, weights: Collection[int]) -> Program:
    """The same results. `weights` are the model's arrays among the inputs."""
    narrow = [v for v in (*weights, *program.closed_over) if _is_narrow(program.avals[v])]
    if not narrow:
        return program
    fixed = {*weights, *program.given}
    making = []
    for node in program.nodes:
        if fixed.issuperset(node.inputs) and node.repeatable and not node.is_a(Op.SCAN, Op.WHILE):
            fixed.update(node.outputs)
            making.append(node)
    derived = {v for v in downstream(making, narrow) if math.prod(program.shape(v)) >= _SMALLEST}
    edits = []
    for node in (n for n in program.nodes if n.repeatable and fixed.isdisjoint(n.outputs)):
        sliced = node.inputs[node.scan.consts + node.scan.carry :] if node.scan else ()
        read = [v for v in dict.fromkeys(node.inputs) if v in derived]
        if read := [v for v in read if not (v in sliced and v in narrow)]:
            widen = excerpt(program, making, read)
            awaited = [v for v in node.inputs if v not in fixed and is_float(program.avals[v])]
            others = [v for v in node.inputs if v not in read]
            reader = _Reader(node, read, widen, awaited[:1], others)
            edits.append(Edit([node], [*others, *widen.operands], node.outputs, reader))
    return spliced(program, edits)


def _is_narrow(aval: Aval) -> bool:
    is_short = is_float(aval) and aval.dtype.itemsize < 2
    is_integer = hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jnp.integer)
    return (is_short or is_integer) and math.prod(aval.shape) >= _SMALLEST


@dataclasses.dataclass(frozen=True, eq=False)
class _Reader:
    """`node`, as a function of its `others` and of what its operands in `read` are made from."""

    node: Node
    read: Sequence[int]
    widen: Excerpt
    awaited: Sequence[int]
    others: Sequence[int]

    def __call__(self, *args: Value) -> list[Value]:
        given, sources = dict(zip(self.others, args, strict=False)), args[len(self.others) :]
        scan = self.node.scan
        if scan and set(self.read).isdisjoint(self.node.inputs[: scan.consts + scan.carry]):
            return self._in_each_iteration(given, sources)
        if self.awaited:
            activations = lax.stop_gradient([given[v] for v in self.awaited])
            sources, _ = lax.optimization_barrier((sources, activations))
        given.update(zip(self.read, run(self.widen.program, sources), strict=True))
        return self.node.unscoped().apply([given[v] for v in self.node.inputs])

    def _in_each_iteration(self, given: dict[int, Value], sources: Sequence[Value]) -> list[Value]:
        scan, inputs = self.node.scan, self.node.inputs
        assert scan is not None
        axes = analyse(self.widen.program, [None] * len(sources), scan.length)
        axes = dataclasses.replace(axes, wanted=[Mapped(0)] * len(self.read))
        split = scan.consts + scan.carry
        rows = lax.iota("int32", scan.length), {v: given[v] for v in inputs[split:] if v in given}

        def iteration(carry: list[Value], row: PyTree) -> tuple[list[Value], list[Value]]:
            index, slices = row
            widened = run_tile(axes, Tile(scan.length, 1, 1, index), sources)
            slices |= {v: x[0] for v, x in zip(self.read, widened, strict=True)}
            consts = (given[v] for v in inputs[: scan.consts])
            results = run(scan.body, [*consts, *carry, *(slices[v] for v in inputs[split:])])
            return results[: scan.carry], results[scan.carry :]

        carry = [given[v] for v in inputs[scan.consts : split]]
        carry, ys = lax.scan(iteration, carry, rows, scan.length, scan.reverse, scan.unroll)
        return [*carry, *ys]
