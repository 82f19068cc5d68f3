"""Reads a chain of operations that move, scale and sum whole rows as one sparse matrix.

A dispatch repeats tokens, masks them and scatters them into a buffer. A combine gathers from a
buffer, weighs the rows and sums them. Each of those steps makes an array as large as the buffer.
But none looks inside a row, so running the same steps on the rows' numbers, and on a weight for
each, gives the matrix of the whole chain. Indices that repeat or are out of range then do just what
they did to the rows. A row is the last dimension of an array.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxckpt.ir import params
from jaxckpt.ir.axes import sparse
from jaxckpt.ir.axes.loop import wide
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program
from jaxckpt.ir.scalars import scalar_of
from jaxckpt.ir.splice import Edit
from jaxckpt.types import Value

_Mode = lax.GatherScatterMode
_REGROUPING = ("reshape", "squeeze", "transpose")
_COPYING = ("broadcast_in_dim", "tile")
_PADDING = ("pad", "concatenate")
_SCALING = ("mul", "div", "select_n", "convert_element_type")
_SUMMING = ("reduce_sum", "dot_general", "scatter-add")


class RowStep(NamedTuple):
    """A node of a chain, which the rows enter as the value `rows`."""

    node: Node
    rows: int


class RowMap(NamedTuple):
    """A chain of steps, whose result is the `sparse.SLOTS` or the `sparse.TOKENS`."""

    steps: Sequence[RowStep]
    into: int

    @property
    def source(self) -> int:
        """The value whose rows the chain moves."""
        return self.steps[0].rows

    @property
    def result(self) -> int:
        """The value that the chain makes."""
        return self.steps[-1].node.outputs[0]

    def as_edit(self, program: Program) -> Edit:
        """Returns the edit that computes the chain's result by a sparse product."""
        others = [v for node, rows in self.steps for v in node.inputs if v != rows]
        fn = functools.partial(_as_product, self, program)
        return Edit([self.steps[-1].node], (self.source, *others), [self.result], fn)


def indexed_rows(node: Node, program: Program) -> int | None:
    """Returns the value whose whole rows a gather or a scatter moves, or None if there is none."""
    if node.name not in ("gather", "scatter", "scatter-add"):
        return None
    rows = node.inputs[0 if node.name == "gather" else 2]
    return rows if _is_step(RowStep(node, rows), program) else None


def dispatch_at(scatter: Node, program: Program, readers: Mapping[int, Sequence[Node]]) -> RowMap:
    """Returns the longest chain from tokens to slots around a scatter of rows."""
    kinds = (*_REGROUPING, *_COPYING, *_SCALING, "gather")
    before = _before(scatter.inputs[2], kinds, program, readers)
    after = _after(scatter.outputs[0], ("reshape", "slice"), program, readers)
    return RowMap([*before, RowStep(scatter, scatter.inputs[2]), *after], sparse.SLOTS)


def combine_at(step: RowStep, program: Program, readers: Mapping[int, Sequence[Node]]) -> RowMap:
    """Returns the longest chain from slots to tokens around a gather or a scatter of rows."""
    steps = [*_before(step.rows, ("reshape", *_PADDING, *_SCALING), program, readers), step]
    if step.node.name not in _SUMMING:
        kinds = (*_REGROUPING, *_SCALING, *_SUMMING)
        steps += _after(step.node.outputs[0], kinds, program, readers)
    return RowMap(steps, sparse.TOKENS)


def _before(
    v: int, kinds: Sequence[str], program: Program, readers: Mapping[int, Sequence[Node]]
) -> list[RowStep]:
    """Lists the steps of these kinds that lead to `v` and nowhere else, and lose no rows."""
    steps: list[RowStep] = []
    while _is_private(v, program, readers) and (node := program.makers.get(v)):
        options = (RowStep(node, w) for w in node.inputs if node.name in kinds)
        step = next((x for x in options if _is_step(x, program)), None)
        if step is None or program.avals[step.rows].size > program.avals[v].size:
            break
        steps.insert(0, step)
        v = step.rows
    return steps


def _after(
    v: int, kinds: Sequence[str], program: Program, readers: Mapping[int, Sequence[Node]]
) -> list[RowStep]:
    """Lists the steps of these kinds that alone read `v`, up to the first sum."""
    steps: list[RowStep] = []
    while _is_private(v, program, readers) and not (steps and steps[-1].node.name in _SUMMING):
        step = RowStep(readers[v][0], v)
        if step.node.name not in kinds or not _is_step(step, program):
            break
        steps.append(step)
        v = step.node.outputs[0]
    return steps


def _is_private(v: int, program: Program, readers: Mapping[int, Sequence[Node]]) -> bool:
    return len(readers[v]) == 1 and v not in program.outputs


def _is_step(step: RowStep, program: Program) -> bool:
    """Returns whether each row of a node's result is a constant plus multiples of given rows."""
    (node, v), out = step, step.node.outputs[0]
    before, after = program.shape(v), program.shape(out)
    if min(len(before), len(after)) < 2 or before[-1] != after[-1] or 0 in before + after:
        return False
    dtypes = (program.avals[w].dtype for w in (v, out))
    if not all(jnp.issubdtype(x, jnp.floating) and x.itemsize > 1 for x in dtypes):
        return False
    if before[-1] == 1 or node.inputs.count(v) > 1:
        return False
    last, position = len(before) - 1, node.inputs.index(v)
    others = [w for w in node.inputs if w != v]
    match node.name:
        case "reshape":
            return node.params["dimensions"] is None
        case "transpose":
            return node.params["permutation"][-1] == last
        case "broadcast_in_dim":
            return node.params["broadcast_dimensions"][-1] == len(after) - 1
        case "squeeze" | "tile" | "convert_element_type":
            return True
        case "slice":
            return all(stride == 1 for stride in node.params["strides"] or ())
        case "pad":
            is_constant = scalar_of(program, others[0]) is not None
            return is_constant and not any(node.params["padding_config"][-1])
        case "concatenate":
            return all(scalar_of(program, w) is not None for w in others)
        case "mul" | "div":
            is_linear = node.name == "mul" or position == 0
            return is_linear and before == after and program.shape(others[0])[-1:] in ((), (1,))
        case "select_n":
            are_constant = all(scalar_of(program, w) is not None for w in others[1:])
            return are_constant and _is_even(others[0], program)
        case "reduce_sum":
            return last not in node.params["axes"]
        case "dot_general":
            dims = params.matmul_dims(node)
            assert dims
            own, weights = dims[position], dims[1 - position]
            return set(weights) <= set(own[:-1]) and dims[2][-1] == own[-1]
        case "gather":
            return position == 0 and _indexes_rows(node, len(after), len(before))
    # Out of range, a scatter that promises to stay within it has the gradient of another one.
    if position != 2 or node.params["mode"] == _Mode.PROMISE_IN_BOUNDS:
        return False
    may_start = node.name == "scatter-add" or scalar_of(program, node.inputs[0]) is not None
    return may_start and _indexes_rows(node, len(before), len(after))


def _indexes_rows(node: Node, picked_rank: int, table_rank: int) -> bool:
    """Returns whether the window of a gather or a scatter is the last dimension on both sides."""
    window, collapsed, indexed, batching, _ = node.params["dimension_numbers"]
    is_known = node.params["mode"] in (_Mode.CLIP, _Mode.FILL_OR_DROP, _Mode.PROMISE_IN_BOUNDS)
    is_free = table_rank - 1 not in (*collapsed, *indexed, *batching)
    return is_known and is_free and tuple(window) == (picked_rank - 1,)


def _is_even(v: int, program: Program) -> bool:
    """Returns whether the value `v` is known to be the same all along its last dimension."""
    shape, node = program.shape(v), program.makers.get(v)
    if shape[-1:] in ((), (1,)):
        return True
    if node is None or not node.is_a(Op.BROADCAST):
        return False
    is_new = len(shape) - 1 not in node.params["broadcast_dimensions"]
    return is_new or _is_even(node.inputs[0], program)


class _Rows(NamedTuple):
    """What each row of a value is made of. Each array has its shape, but for rows of one element.

    Attributes:
        sources: The number of the row that it is a multiple of, or -1 if there is none.
        clamped: Whether an index was out of range, where JAX reads a row but gives it no gradient.
        weights: The multiplier.
        rest: What it would be if the source were all zeros.
    """

    sources: Value
    clamped: Value
    weights: Value
    rest: Value


def _as_product(chain: RowMap, program: Program, rows: Value, *others: Value) -> list[Value]:
    result, given = program.avals[chain.result], iter(others)
    dtypes = [result.dtype, *(program.avals[step.rows].dtype for step in chain.steps)]
    dtype = functools.reduce(jnp.promote_types, map(wide, dtypes))
    shape = _narrow(rows.shape)
    made = _Rows(
        _numbers(shape), jnp.zeros(shape, bool), jnp.ones(shape, dtype), jnp.zeros(shape, dtype)
    )
    initial = []
    for i, step in enumerate(chain.steps):
        own = [next(given) for v in step.node.inputs if v != step.rows]
        if step.node.name not in _SUMMING:
            made = _after_step(step, program, made, own)
            continue
        later = [node for node, _ in chain.steps[i + 1 :]]
        made, targets = _into_sums(step, program, made, own, _numbers_before(later, step, program))
        if step.node.is_a(Op.SCATTER_ADD) and scalar_of(program, step.node.inputs[0]) != 0:
            initial = functools.reduce(lambda xs, node: node.unscoped().apply(xs), later, own[:1])
        break
    else:
        targets = _numbers(made.sources.shape)
    sources, clamped, weights, rest, targets = map(jnp.ravel, (*made, targets))

    def product(rows: Value, sources: Value) -> Value:
        like = jax.ShapeDtypeStruct(result.shape, result.dtype)
        return sparse.moved(rows, sources, targets, weights, like, chain.into)

    total = product(rows, jnp.where(clamped, -1, sources))
    if any(node.params.get("mode") == _Mode.PROMISE_IN_BOUNDS for node, _ in chain.steps):
        total += product(lax.stop_gradient(rows), jnp.where(clamped, sources, -1))
    count = math.prod(result.shape[:-1])
    rest = jnp.zeros(count, dtype).at[jnp.where(targets < 0, count, targets)].add(rest, mode="drop")
    return [sum(initial, total + rest.reshape(_narrow(result.shape)).astype(result.dtype))]


def _after_step(step: RowStep, program: Program, made: _Rows, others: Sequence[Value]) -> _Rows:
    """Follows the rows through a step that sums none. `others` are its other operands."""
    node, dtype = step.node, made.weights.dtype
    if node.is_a(Op.CAST):
        return made
    if node.is_a(Op.MUL, Op.DIV):
        scale = jnp.multiply if node.is_a(Op.MUL) else jnp.divide
        by = jnp.asarray(others[0]).astype(dtype)
        return made._replace(weights=scale(made.weights, by), rest=scale(made.rest, by))
    move = functools.partial(_moved, step, program, others)
    clamped = move(made.clamped, lambda _: False)
    if node.params.get("mode") == _Mode.PROMISE_IN_BOUNDS:
        strict = RowStep(node.with_changed(mode=_Mode.FILL_OR_DROP), step.rows)
        clamped = _moved(strict, program, others, made.clamped, lambda _: True)
    weights, rest = move(made.weights, lambda _: 0), move(made.rest, lambda number: number)
    return _Rows(move(made.sources, lambda _: -1), clamped, weights, rest)


def _moved(
    step: RowStep,
    program: Program,
    others: Sequence[Value],
    x: Value,
    fill: Callable[[float], Value],
) -> Value:
    """Moves rows of one element as `step` moves its own. `fill` replaces each of its constants."""
    node, shape = step.node, _narrow(program.shape(step.node.outputs[0]))

    def operand(v: int) -> Value:
        if v == step.rows:
            return x
        number = scalar_of(program, v)
        assert number is not None
        return jnp.full(program.shape(v) and _narrow(program.shape(v)), fill(number), x.dtype)

    numbers: Any = node.params.get("dimension_numbers")
    mode = node.params.get("mode")
    match node.name:
        case "reshape" | "squeeze":
            return x.reshape(shape)
        case "broadcast_in_dim":
            return lax.broadcast_in_dim(x, shape, node.params["broadcast_dimensions"])
        case "slice":
            return lax.slice(x, node.params["start_indices"], _narrow(node.params["limit_indices"]))
        case "select_n":
            which = others[0][..., :1] if jnp.ndim(others[0]) else others[0]
            return lax.select_n(which, *map(operand, node.inputs[1:]))
        case "gather":
            number = node.params["fill_value"]
            filling = np.asarray(fill(math.nan if number is None else number), x.dtype).item()
            sizes = (1,) * x.ndim
            return lax.gather(x, others[0], numbers, sizes, mode=mode, fill_value=filling)
        case "scatter":
            # Of several rows for one place any may win, but it must be the same for each `x`.
            none = jnp.full(shape, -1, np.int32)
            winners = lax.scatter(none, others[1], _numbers(x.shape), numbers, mode=mode)
            return jnp.where(winners < 0, operand(node.inputs[0]), x.ravel()[winners])
    return node.unscoped().apply([*map(operand, node.inputs)])[0]


def _into_sums(
    step: RowStep, program: Program, made: _Rows, others: Sequence[Value], sums: Value
) -> tuple[_Rows, Value]:
    """Returns the terms of a step that sums rows, and for each the one of `sums` that it is in."""
    node, shape = step.node, made.sources.shape
    if node.is_a(Op.SCATTER_ADD):
        numbers = lax.GatherDimensionNumbers(*node.params["dimension_numbers"])
        sizes, mode = (1,) * sums.ndim, node.params["mode"]
        return made, lax.gather(sums, others[1], numbers, sizes, mode=mode, fill_value=-1)
    if dims := params.matmul_dims(node):
        position = node.inputs.index(step.rows)
        own, named = dims[position], dims[1 - position]
        by = spread(others[0], [*map(own.index, named)], shape).astype(made.weights.dtype)
        made = made._replace(weights=made.weights * by, rest=made.rest * by)
        return made, spread(sums, [*map(own.index, dims[2])], shape)
    return made, spread(sums, [d for d in range(len(shape)) if d not in node.params["axes"]], shape)


def _numbers_before(later: Sequence[Node], step: RowStep, program: Program) -> Value:
    """Gives each row of a step's result its number after the `later` nodes, or -1 if cut off."""
    numbers = _numbers(_narrow(program.shape((later or [step.node])[-1].outputs[0])))
    for node in reversed(later):
        shape = _narrow(program.shape(node.inputs[0]))
        if node.name == "slice":
            none = jnp.full(shape, -1, np.int32)
            numbers = lax.dynamic_update_slice(none, numbers, node.params["start_indices"])
        numbers = numbers.reshape(shape)
    return numbers


def spread(x: Value, dims: Sequence[int], shape: Sequence[int]) -> Value:
    """Broadcasts `x`, whose dimensions are `dims` of `shape` in any order."""
    return lax.broadcast_in_dim(x.transpose(np.argsort(dims)), shape, sorted(dims))


def _numbers(shape: Sequence[int]) -> Value:
    return lax.iota(np.int32, math.prod(shape)).reshape(shape)


def _narrow(shape: Sequence[int]) -> tuple[int, ...]:
    return (*shape[:-1], 1)
