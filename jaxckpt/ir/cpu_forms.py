"""Respells two operations that XLA:CPU compiles badly where a plan has put them.

XLA transposes a convolution's operands into its library's layout only in the entry computation. In
a loop or a branch it emits plain nested loops for other layouts, which are ten times slower.

For the gradient of a max pool, it builds an array of indices for each of the operand's dimensions.
Those wait for nothing, so they exist from the start of the step until the operand is recomputed.

Both are found in gradients, so this runs on a step that is differentiated already.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxckpt.ir import versions
from jaxckpt.ir.primitives import Op, families
from jaxckpt.ir.program import Program
from jaxckpt.ir.reader import jaxprs_in
from jaxckpt.types import Value

_LOOPS_AND_BRANCHES = frozenset((Op.SCAN, Op.WHILE, Op.COND))
# The most elements in a pool's window, each of which takes a few operations.
_MAX_WINDOW = 64


def has_max_pool(program: Program) -> bool:
    """Returns whether the program takes the maximum or the minimum over windows."""
    return any(node.name in ("reduce_window_max", "reduce_window_min") for node in program.walk())


def with_cpu_forms(program: Program) -> Program:
    """Returns a program with the same results, with the operations above respelt."""
    nodes = tuple(dataclasses.replace(x, eqn=_edited(x.eqn, frozenset())) for x in program.nodes)
    return dataclasses.replace(program, nodes=nodes, calls={})


def _edited(eqn: core.JaxprEqn, around: frozenset[Op]) -> core.JaxprEqn:
    """Respells `eqn` or what it holds. `around` has the families of the equations that hold it."""
    name, params = versions.spelling(eqn)
    kinds, is_looped = families(name), not around.isdisjoint(_LOOPS_AND_BRANCHES)
    if Op.CONVOLUTION in kinds and is_looped:
        return _as_call(eqn, functools.partial(_convolution, eqn))
    is_recomputed = is_looped or Op.CHECKPOINT in around
    if name == "select_and_scatter_add" and is_recomputed and _has_disjoint_windows(params):
        has_windows = getattr(eqn.invars[0].aval, "size", 0) > 0
        return _as_call(eqn, functools.partial(_pool_gradient, params)) if has_windows else eqn
    if Op.KERNEL in kinds or not any(jaxprs_in(eqn.params)):
        return eqn

    def inside(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(inside, value))
        if isinstance(value, core.Jaxpr):
            return value.replace(eqns=[_edited(inner, around | kinds) for inner in value.eqns])
        if isinstance(value, core.ClosedJaxpr):
            return value.replace(jaxpr=inside(value.jaxpr))
        return value

    return eqn.replace(params={key: inside(value) for key, value in eqn.params.items()})


def _as_call(eqn: core.JaxprEqn, fn: Callable[..., Value]) -> core.JaxprEqn:
    """Returns a call of `fn` that takes the place of `eqn`, unless its types hold shardings."""
    avals: list[Any] = [x.aval for x in eqn.invars]
    if any(x.sharding.mesh.explicit_axes or x.sharding.mesh.manual_axes for x in avals):
        return eqn
    with eqn.ctx.manager:
        (call,) = jax.make_jaxpr(jax.jit(fn))(*avals).eqns
    return call.replace(invars=eqn.invars, outvars=eqn.outvars, source_info=eqn.source_info)


def _convolution(eqn: core.JaxprEqn, lhs: Value, rhs: Value) -> Value:
    """Computes the convolution `eqn` with the features last, as in NHWC and HWIO."""
    given, last = eqn.params["dimension_numbers"], lhs.ndim - 1
    image, kernel = (0, last, *range(1, last)), (last, last - 1, *range(last - 1))

    def moved(x: Value, source: tuple[int, ...], target: tuple[int, ...]) -> Value:
        return lax.transpose(x, [source[i] for i in np.argsort(target)])

    operands = moved(lhs, given.lhs_spec, image), moved(rhs, given.rhs_spec, kernel)
    params = eqn.params | {"dimension_numbers": lax.ConvDimensionNumbers(image, kernel, image)}
    return moved(eqn.primitive.bind(*operands, **params), image, given.out_spec)


def _has_disjoint_windows(params: versions.Params) -> bool:
    """Returns whether a pool's windows are small, and lie side by side without padding."""
    window = params["window_dimensions"]
    is_tiling = tuple(window) == tuple(params["window_strides"]) and not np.any(params["padding"])
    return is_tiling and bool(np.prod(window) <= _MAX_WINDOW)


def _pool_gradient(params: versions.Params, cotangent: Value, x: Value) -> Value:
    """Sends each window's cotangent to the element that XLA selects, even with ties or NaNs."""
    window, counts = params["window_dimensions"], cotangent.shape
    ends = [count * size for count, size in zip(counts, window, strict=True)]
    best, *others = (lax.slice(x, at, ends, window) for at in np.ndindex(*window))
    chosen = jnp.zeros(counts, jnp.int8)
    for place, other in enumerate(others, 1):
        stays = params["select_prim"].bind(best, other)
        best, chosen = lax.select(stays, best, other), jnp.where(stays, chosen, place)
    # Each dimension becomes two: the window's number, and the place in the window.
    shape = list(itertools.chain(*zip(counts, window, strict=True)))
    outer, inner = range(0, len(shape), 2), range(1, len(shape), 2)
    places = lax.broadcast_in_dim(lax.iota(jnp.int8, len(others) + 1).reshape(window), shape, inner)
    is_chosen = lax.broadcast_in_dim(chosen, shape, outer) == places
    spread = jnp.where(is_chosen, lax.broadcast_in_dim(cotangent, shape, outer), 0).reshape(ends)
    return jnp.pad(spread, [(0, n - end) for n, end in zip(x.shape, ends, strict=True)])
