"""Holds XLA's partitioner to the shardings that the planner has predicted.

Where weights and data are sharded over the same devices, each matmul leaves XLA a choice of which
operand to move. It decides each alone, and may gather all tokens on every device to spare one
weight. Constraints on both sides of each matmul leave it only the gathering of that weight, there
and then. A constraint also holds the cotangent, so the backward pass is pinned as well.
"""

import functools
from collections.abc import Callable, Sequence

import jax
from jax.sharding import PartitionSpec

from jaxckpt.ir.evaluate import run
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program, Split, byte_size
from jaxckpt.ir.splice import Edit, spliced
from jaxckpt.rewrites.tiling.graph import is_open
from jaxckpt.rewrites.tiling.prepare import around
from jaxckpt.types import Value


def with_pins(program: Program) -> Program:
    """Returns a program that has its `splits` with constraints that enforce them.

    Custom derivatives are left alone. Those of tiles and of attention pin their own insides.
    """
    # Each value is pinned once, where it is made. Two constraints on it would be kept twice.
    nodes = (node for node in program.nodes if node.is_a(Op.MATMUL, Op.GATHER) or is_open(node))
    wanted = {v for node in nodes for v in (*node.inputs, *node.outputs) if v in program.splits}
    edits = []
    for node in program.nodes:
        apply: Callable[[list[Value]], list[Value]] = node.unscoped().apply
        if _gathers_its_table(node, program):
            apply = functools.partial(_on_whole_table, node, program)
        elif is_open(node) and not wanted.isdisjoint((*node.inputs, *node.outputs)):
            apply = functools.partial(around, node, _pinned_body)
        elif wanted.isdisjoint(node.outputs) or node.is_a(Op.CONSTRAINT):
            continue
        fn = functools.partial(_then_pinned, program, node.outputs, apply)
        edits.append(Edit([node], node.inputs, node.outputs, fn))
    return spliced(program, edits)


def _pinned_body(body: Program) -> Callable[..., list[Value]]:
    """Returns the body of a loop, a branch or a checkpoint, pinned at both its ends too."""

    def apply(args: list[Value]) -> list[Value]:
        return run(with_pins(body), _all_pinned(body, body.inputs, args))

    return functools.partial(_then_pinned, body, body.outputs, apply)


def _then_pinned(
    program: Program,
    outputs: Sequence[int],
    apply: Callable[[list[Value]], Sequence[Value]],
    *args: Value,
) -> list[Value]:
    return _all_pinned(program, outputs, apply(list(args)))


def _all_pinned(program: Program, values: Sequence[int], arrays: Sequence[Value]) -> list[Value]:
    pairs = zip(values, arrays, strict=True)
    return [_pin(x, program.splits[v]) if v in program.splits else x for v, x in pairs]


def _pin(x: Value, split: Split, without: Sequence[str] = ()) -> Value:
    """Constrains `x` to `split`, less the mesh axes `without`. Any other mesh axis stays open."""
    mesh = jax.sharding.get_abstract_mesh()
    settled = {axis.name for axes in split for axis in axes}
    is_open = any(size > 1 and name not in settled for name, size in mesh.shape.items())
    entries = [
        tuple(axis.name for axis in axes if axis.name not in without) or None
        if axes or not is_open
        else PartitionSpec.UNCONSTRAINED
        for axes in split
    ]
    return jax.lax.with_sharding_constraint(x, PartitionSpec(*entries))


def _gathers_its_table(node: Node, program: Program) -> bool:
    """Tells whether a lookup in a sharded table should gather the table.

    Otherwise each device looks up all indices in its own shard, and so holds the whole result.
    """
    if not (node.is_a(Op.GATHER) and _shared(node, program)):
        return False
    return byte_size(program.avals[node.inputs[0]]) <= byte_size(program.avals[node.outputs[0]])


def _shared(node: Node, program: Program) -> list[str]:
    """Lists the mesh axes that shard a lookup's result as data, and its table as a weight."""
    data = {a.name for axes in program.split(node.outputs[0]) for a in axes if a.leading}
    table = (axis for axes in program.split(node.inputs[0]) for axis in axes)
    return [axis.name for axis in table if axis.name in data and not axis.leading]


def _on_whole_table(node: Node, program: Program, args: list[Value]) -> list[Value]:
    table = _pin(args[0], program.split(node.inputs[0]), _shared(node, program))
    return node.unscoped().apply([table, *args[1:]])
