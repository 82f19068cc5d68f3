"""Recognises `x[jnp.arange(n), labels]` as one pick from each row.

JAX traces it to a gather that may read any row, which would mix the batch axis. Where one column of
the indices is known to count along an axis, the gather is rewritten with a batching dimension,
which the axis analysis can follow.
"""

import dataclasses

import numpy as np

from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program


def with_batched_indexing(program: Program) -> Program:
    """Returns the program with batching dimensions in place of indices that only count."""
    indexing = [n for n in program.nodes if n.name == "gather" or n.name.startswith("scatter")]
    changed = {node: new for node in indexing if (new := _batched(node, program))}
    nodes = tuple(changed.get(node, node) for node in program.nodes)
    return dataclasses.replace(program, nodes=nodes, calls={}) if changed else program


def _batched(node: Node, program: Program) -> Node | None:
    """Returns a gather or scatter with batching dimensions, if all but one index only counts."""
    numbers, joined = node.params["dimension_numbers"], program.makers.get(node.inputs[1])
    window, collapsed, indexed, batching, index_batching = numbers
    if not joined or joined.name != "concatenate" or len(joined.inputs) != len(indexed):
        return None
    shape, operand = program.shape(node.inputs[1]), program.shape(node.inputs[0])
    if joined.params["dimension"] != len(shape) - 1:
        return None
    pairs, others = dict(zip(batching, index_batching, strict=True)), []
    for column, dim in zip(joined.inputs, indexed, strict=True):
        along = _counts_along(column, program)
        fits = along is not None and dim in collapsed and shape[along] == operand[dim]
        if fits and along not in pairs.values():
            pairs[dim] = along
        else:
            others.append((column, dim))
    if len(others) != 1:
        return None
    ((column, dim),), dims = others, sorted(pairs)
    collapsed = tuple(d for d in collapsed if d not in pairs)
    numbers = type(numbers)(window, collapsed, (dim,), tuple(dims), tuple(pairs[d] for d in dims))
    batched = node.with_changed(dimension_numbers=numbers, indices_are_sorted=False)
    return dataclasses.replace(batched, inputs=(node.inputs[0], column, *node.inputs[2:]))


def _counts_along(v: int, program: Program) -> int | None:
    """Returns the dimension along which the value `v` is 0, 1, 2 and so on, if there is one."""
    shape, node = program.shape(v), program.makers.get(v)
    long = [d for d, size in enumerate(shape) if size > 1]
    if node is None:
        known = isinstance(program.given.get(v), np.ndarray) and len(long) == 1
        is_count = known and np.array_equal(np.ravel(program.given[v]), np.arange(shape[long[0]]))
        return long[0] if is_count else None
    if node.name == "iota":
        return node.params["dimension"]
    if node.name == "select_n":  # JAX adds the length to an index below zero, and a count has none.
        test = program.makers.get(node.inputs[0])
        wraps = test and test.name == "lt" and test.inputs[0] == node.inputs[1]
        is_zero = wraps and test and np.array_equal(program.literals.get(test.inputs[1], 1), 0)
        return _counts_along(node.inputs[1], program) if is_zero else None
    if node.is_a(Op.CAST):  # A dtype of fewer than 32 bits might wrap around.
        is_wide = program.sizes[v] >= 4 * np.prod(shape)
        return _counts_along(node.inputs[0], program) if is_wide else None
    moves = node.is_a(Op.BROADCAST) or node.name == "reshape"
    if not moves or (along := _counts_along(node.inputs[0], program)) is None:
        return None
    dims = long if node.name == "reshape" else [node.params["broadcast_dimensions"][along]]
    size = program.shape(node.inputs[0])[along]
    return dims[0] if len(dims) == 1 and shape[dims[0]] == size else None
