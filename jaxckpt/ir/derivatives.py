"""Transforms a function that has its own derivative rule, and the rule along with it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.interpreters.ad import Zero, instantiate_zeros

from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, is_float
from jaxckpt.types import PyTree, Value

Transform = Callable[[Callable[..., Any]], Callable[..., Any]]


def with_rule(
    node: Node, args: Sequence[Value], primal: Callable[..., list[Value]], transform: Transform
) -> list[Value]:
    """Calls `primal` in place of a `custom_jvp` or `custom_vjp` node.

    The derivative is `transform` of the node's own, which is reached by differentiating the node.
    Only the arguments that do vary are differentiated, as a rule may refuse the others.
    """
    count, types = len(args), [jax.typeof(x) for x in args]
    floats = [i for i, var in enumerate(node.eqn.outvars) if is_float(var.aval)]

    def varying(flags: Iterable[bool]) -> list[int]:
        own = range(node.params["num_consts"], count)
        return [i for i, flag in enumerate(flags) if flag and i in own and is_float(types[i])]

    def original(
        args: Sequence[Value], moving: list[int]
    ) -> Callable[..., tuple[list[Value], Any]]:
        def call(*varied: Value) -> tuple[list[Value], list[Value]]:
            results = node.apply(_replaced(args, moving, varied))
            return [results[i] for i in floats], results

        return call

    def jvp(args: Sequence[Value], tangents: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        moving = varying(not isinstance(x, SymbolicZero) for x in tangents)

        def pushed(args: Sequence[Value], tangents: list[Value]) -> Any:
            varied = [args[i] for i in moving]
            return jax.jvp(original(args, moving), varied, tangents, has_aux=True)[1:]

        changes, results = transform(pushed)(args, [tangents[i] for i in moving])
        zeros = [np.zeros(x.shape, jax.dtypes.float0) for x in results]
        return results, _replaced(zeros, floats, changes)

    def forward(*primals: PyTree) -> tuple[list[Value], Any]:
        moving = varying(x.perturbed for x in primals)

        def run(*args: Value) -> tuple[list[Value], Any]:
            varied = (args[i] for i in moving)
            _, pullback, results = jax.vjp(original(args, moving), *varied, has_aux=True)
            return results, pullback

        results, pullback = transform(run)(*(x.value for x in primals))
        return results, (pullback, dict.fromkeys(moving))  # A dict's keys are not traced.

    def backward(kept: Any, cotangents: Sequence[Value]) -> tuple[Any, ...]:
        pullback, moving = kept
        pulled = transform(lambda f, x: f(x))(pullback, [_dense(cotangents[i]) for i in floats])
        return tuple(_replaced([None] * count, sorted(moving), pulled))

    if node.is_a(Op.CUSTOM_JVP):
        with_jvp = jax.custom_jvp(primal)
        with_jvp.defjvp(jvp, symbolic_zeros=True)
        return with_jvp(*args)
    with_vjp = jax.custom_vjp(primal)
    with_vjp.defvjp(forward, backward, symbolic_zeros=True)
    return with_vjp(*args)


def _dense(x: Value) -> Any:
    return instantiate_zeros(Zero(x.aval)) if isinstance(x, SymbolicZero) else x


def _replaced(
    values: Sequence[Value], places: Sequence[int], others: Sequence[Value]
) -> list[Value]:
    new = dict(zip(places, others, strict=True))
    return [new.get(i, value) for i, value in enumerate(values)]
