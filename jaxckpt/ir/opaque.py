"""Runs a hand-written pass as one operation that JAX's transformations cannot take apart.

A backward pass that works from saved statistics is right once, but its own derivative is not: it
treats those statistics as constants. A `custom_jvp` around it would be dropped by the partial
evaluation of `scan`. So such passes run in a primitive of our own, whose derivative is that of a
slower function with the same result. The primitive also carries a fused kernel's cost, which
nothing could read from the kernel itself.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxckpt.types import Value

Function = Callable[..., Sequence[Value]]


class KernelCost(NamedTuple):
    """The cost of one pass of a fused kernel on one device.

    Attributes:
        flops: The matmul FLOPs of the blocks that it visits.
        efficiency: Its rate as a share of a plain matmul's.
        scratch: The bytes that it needs besides its operands and results.
        traffic: The bytes that it receives from other devices, before or after it computes.
    """

    flops: float
    efficiency: float
    scratch: int
    traffic: float = 0


def call(
    fn: Function,
    args: Sequence[Value],
    *,
    exact: Function | None = None,
    cost: KernelCost | None = None,
    device: Any = None,
) -> list[Value]:
    """Runs `fn`, which must close over no traced value, as one operation.

    Args:
        exact: Takes the same arguments, and is differentiated in the place of `fn`. Without it the
            results count as constants.
        cost: Makes the call a kernel, whose cost is this and is not read from `fn`.
        device: The kernel's device. Mosaic GPU reads its architecture from the default device.
    """
    primitive = _pass_p if cost is None else _kernel_p
    jaxpr = jax.make_jaxpr(lambda *xs: list(fn(*xs)))(*args)
    return list(primitive.bind(*args, jaxpr=jaxpr, exact=exact, cost=cost, device=device))


@jax.custom_batching.custom_vmap
def for_any_example(flags: Value) -> Value:
    """Returns `flags`, but under `vmap` their union over the mapped axis.

    A branch on a mapped predicate would run both sides, and a loop would mask every update.
    """
    return flags


@for_any_example.def_vmap
def _union(size: int, mapped: Sequence[bool], flags: Value) -> tuple[Value, bool]:
    return for_any_example(jnp.any(flags, axis=0) if mapped[0] else flags), False


def _run(*args: Value, jaxpr: Any, **_: Any) -> Sequence[Value]:
    return core.jaxpr_as_fun(jaxpr)(*args)


def _lower(context: Any, *args: Any, **params: Any) -> Any:
    device = params["device"]
    with jax.default_device(device) if device else contextlib.nullcontext():
        return mlir.lower_fun(_run)(context, *args, **params)


def _define(name: str) -> core.Primitive:
    """Creates a primitive that calls its parameter `jaxpr`, with its JVP and batching rules."""
    primitive = core.Primitive(name)
    primitive.multiple_results = True

    def jvp(args: Sequence[Value], tangents: Sequence[Value], **params: Any) -> Any:
        results = primitive.bind(*args, **params)
        if params["exact"] is None:
            return results, [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results]
        nonzero = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}

        def exact(primals: dict[int, Value]) -> list[Value]:
            return list(params["exact"](*(primals.get(i, x) for i, x in enumerate(args))))

        return results, jax.jvp(exact, [{i: args[i] for i in nonzero}], [nonzero])[1]

    def batch(axis: Any, args: Sequence[Value], dims: Sequence[int | None], **params: Any) -> Any:
        if all(dim is None for dim in dims):
            results = primitive.bind(*args, **params)
            return results, [None] * len(results)

        def mapped(fn: Function) -> Function:
            return jax.vmap(fn, tuple(dims), spmd_axis_name=axis.spmd_name)

        fn, exact = core.jaxpr_as_fun(params.pop("jaxpr")), params.pop("exact")
        results = call(mapped(fn), args, exact=exact and mapped(exact), **params)
        return results, [0] * len(results)

    # JAX asks this to find calls that it must open before lowering. `_lower` opens them itself.
    primitive.is_high = lambda *avals, **params: False  # type: ignore[method-assign]
    primitive.def_impl(_run)
    primitive.def_abstract_eval(lambda *_, jaxpr, **params: jaxpr.out_avals)
    mlir.register_lowering(primitive, _lower)
    ad.primitive_jvps[primitive] = jvp
    batching.fancy_primitive_batchers[primitive] = batch
    return primitive


_pass_p, _kernel_p = _define("jaxckpt_pass"), _define("jaxckpt_kernel")
