"""Moves rows between tokens and slots by a sparse matrix, which can be cut along the slots.

A gather from a buffer, or a scatter into one, can be tiled along its indices but not along the
buffer: any number of indices may point into one tile of that. Here the matrix's entries are sorted
by slot, as in the CSR format, so a tile of slots finds its own, and loops until it has seen them
all. That is exact for any indices, and takes one pass where no slot has more than one entry.

JAX cannot transpose a loop of unknown length, so this is a primitive. It has three faces, each of
which gives one factor of `sum(weights[i] * slots[slot[i]] * tokens[token[i]])` from the other two.
So the derivatives of each face are the other faces.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jax.typing import DTypeLike

from jaxckpt.ir.axes.states import SUM, Link, Shapes
from jaxckpt.ir.opaque import for_any_example
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node
from jaxckpt.types import Value

# The positions of the factors. The one at the parameter `into` is what the result is added to, and
# is a scalar 0 until `added_to` replaces it. Three arrays of integers follow: each slot's first
# entry, each slot's number of entries, and each entry's token. `count` is the number of tokens,
# and `batch` that of the leading dimensions which `vmap` has given every array.
SLOTS, TOKENS, WEIGHTS = _FACTORS = range(3)
_sparse_p = core.Primitive("jaxckpt_sparse")


def moved(
    rows: Value,
    sources: Value,
    targets: Value,
    weights: Value,
    result: jax.ShapeDtypeStruct,
    into: int,
) -> Value:
    """Adds row `sources[i]` of `rows`, times `weights[i]`, to row `targets[i]` of zeros.

    Rows lie along the last dimension, and are numbered across all others. An entry whose source or
    target is -1 is left out. `into` says whether the `result` is the `SLOTS` or the `TOKENS`.
    """
    slots, tokens = (targets, sources) if into == SLOTS else (sources, targets)
    of_slots, of_tokens = (result, rows) if into == SLOTS else (rows, result)
    shape, count = of_slots.shape[:-1], math.prod(of_tokens.shape[:-1])
    slots = jnp.where((sources < 0) | (targets < 0), math.prod(shape), slots)
    order = jnp.argsort(slots)
    counts = jnp.zeros(math.prod(shape), np.int32).at[slots].add(1, mode="drop")
    firsts = jnp.cumsum(counts, dtype=np.int32) - counts
    zero = _zero(result.dtype)
    factors = (zero, rows.reshape(count, -1)) if into == SLOTS else (rows, zero)
    matrix = weights[order], firsts.reshape(shape), counts.reshape(shape), tokens[order]
    return _sparse_p.bind(*factors, *matrix, into=into, count=count, batch=0).reshape(result.shape)


def face(node: Node) -> int | None:
    """Returns which factor a sparse product gives, or None for any other node."""
    return node.params["into"] if node.is_a(Op.SPARSE) else None


def added_to(total: Value, node: Node, operands: Sequence[Value]) -> Value:
    """Runs a sparse product on `operands`, and adds its result to `total` in place."""
    into = node.params["into"]
    if jnp.ndim(operands[into]):  # It is the forward pass of a loop that has added in place.
        total += operands[into].astype(total.dtype)
    return node.apply(_with(operands, {into: total}))[0]


def links(node: Node, ins: Shapes, outs: Shapes) -> Iterator[Link]:
    """Links the dimensions of the slots, over which the other two faces sum."""
    into = node.params["into"]
    for d in () if ins[into] else range(node.params["batch"], len(ins[3])):
        yield Link({3: d, 4: d}, {0: d}) if into == SLOTS else Link({0: d, 3: d, 4: d}, {}, SUM)


def _with(operands: Sequence[Value], new: dict[int, Value]) -> list[Value]:
    return [new.get(i, x) for i, x in enumerate(operands)]


def _result_type(*operands: Value, into: int, count: int, batch: int) -> Any:
    slots, tokens, _, firsts, _, entries = operands
    width = (tokens if into == SLOTS else slots).shape[-1]
    shape = [(*firsts.shape, width), (*entries.shape[:batch], count, width), entries.shape][into]
    return jax.core.ShapedArray(shape, operands[into].dtype)


def _run(*operands: Value, into: int, count: int, batch: int) -> Value:
    """Visits the entries of the given slots, as many at a time as there are slots."""
    if batch:
        one = functools.partial(_run, into=into, count=count, batch=batch - 1)
        return jax.vmap(one, [0 if x.ndim else None for x in operands])(*operands)
    result = _result_type(*operands, into=into, count=count, batch=0)
    dtype = functools.reduce(jnp.promote_types, (x.dtype for x in operands[:3]), np.dtype("f"))
    arrays = _with(operands, {into: jnp.broadcast_to(operands[into], result.shape).astype(dtype)})
    firsts, counts, entry_tokens = (jnp.ravel(x) for x in operands[3:])
    size, ends = counts.size, jnp.cumsum(counts, dtype=np.int32)
    factors = arrays[0].reshape(size, -1), arrays[1], arrays[2].reshape(-1, 1)

    def step(state: tuple[Value, Value]) -> tuple[Value, Value]:
        start, total = state
        positions = start + lax.iota(np.int32, size)
        passed = jnp.zeros_like(ends).at[jnp.maximum(ends - start, 0)].add(1, mode="drop")
        slot = jnp.cumsum(passed, dtype=np.int32)
        entry = positions + _take(firsts + counts - ends, slot)
        places = slot, _take(entry_tokens, entry), entry
        a, b = (_take(factors[i], places[i]).astype(dtype) for i in _FACTORS if i != into)
        terms = (a * b).sum(1, keepdims=True) if into == WEIGHTS else a * b
        targets = jnp.where(positions < ends[-1], places[into], len(total))
        return start + size, total.at[targets].add(terms, mode="drop")

    def has_more(state: tuple[Value, Value]) -> Value:
        return for_any_example(state[0] < ends[-1])

    _, total = lax.while_loop(has_more, step, (np.int32(0), factors[into]))
    return total.reshape(result.shape).astype(result.dtype)


def _take(x: Value, indices: Value) -> Value:
    return jnp.take(x, indices, axis=0, mode="clip")


def _zero(dtype: DTypeLike) -> Value:
    return np.zeros((), dtype)


def _jvp(operands: Sequence[Value], tangents: Sequence[Value], *, into: int, **sizes: int) -> Any:
    bind = functools.partial(_sparse_p.bind, into=into, **sizes)
    result = bind(*operands)
    terms = [
        t if i == into else bind(*_with(operands, {i: t, into: _zero(result.dtype)}))
        for i, t in enumerate(tangents[:3])
        if not isinstance(t, ad.Zero)
    ]
    return result, jnp.broadcast_to(functools.reduce(jnp.add, terms), result.shape)


def _transpose(cotangent: Value, *operands: Value, into: int, **sizes: int) -> list[Value]:
    pulled: list[Value] = [None] * len(operands)
    if not isinstance(cotangent, ad.Zero):
        (i,) = (i for i in _FACTORS if ad.is_undefined_primal(operands[i]))
        swapped = _with(operands, {into: cotangent, i: _zero(operands[i].aval.dtype)})
        pulled[i] = _sparse_p.bind(*swapped, into=i, **sizes)
    return pulled


def _batch(axis: Any, operands: Sequence[Value], dims: Sequence[Any], **params: int) -> Any:
    if all(dim is None for dim in dims):
        return _sparse_p.bind(*operands, **params), None
    stacked = [
        batching.bdim_at_front(x, dim, axis.size) if jnp.ndim(x) else x
        for x, dim in zip(operands, dims, strict=True)
    ]
    return _sparse_p.bind(*stacked, **params | {"batch": params["batch"] + 1}), 0


_sparse_p.def_impl(jax.jit(_run, static_argnames=("into", "count", "batch")))
_sparse_p.def_abstract_eval(_result_type)
mlir.register_lowering(_sparse_p, mlir.lower_fun(_run, multiple_results=False))
ad.primitive_jvps[_sparse_p] = _jvp
ad.primitive_transposes[_sparse_p] = _transpose
batching.fancy_primitive_batchers[_sparse_p] = _batch
