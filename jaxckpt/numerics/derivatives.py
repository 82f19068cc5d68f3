"""Transforms a function that has its own derivative rule, and the rule along with it."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxckpt.jaxprs import Node, is_float

Transform = Callable[[Callable[..., Any]], Callable[..., Any]]


def with_rule(
    node: Node, args: Sequence[Any], primal: Callable[..., list[Any]], transform: Transform
) -> list[Any]:
    """Calls `primal` in place of a `custom_jvp` or `custom_vjp` node.

    The derivative is `transform` of the node's own, which is reached by differentiating the node.
    """
    consts = node.params["num_consts"]
    moving = [i for i, x in enumerate(args) if i >= consts and is_float(jax.typeof(x))]
    floats = [i for i, var in enumerate(node.eqn.outvars) if is_float(var.aval)]

    def original(args: Sequence[Any]) -> Callable[..., tuple[list[Any], list[Any]]]:
        def call(*varied: Any) -> tuple[list[Any], list[Any]]:
            results = node.apply(_replaced(args, moving, varied))
            return [results[i] for i in floats], results

        return call

    def pushed(args: Sequence[Any], tangents: list[Any]) -> Any:
        return jax.jvp(original(args), [args[i] for i in moving], tangents, has_aux=True)[1:]

    def jvp(args: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        changes, results = transform(pushed)(args, [tangents[i] for i in moving])
        zeros = [np.zeros(x.shape, jax.dtypes.float0) for x in results]
        return results, _replaced(zeros, floats, changes)

    def forward(*args: Any) -> tuple[list[Any], Any]:
        _, pullback, results = jax.vjp(original(args), *(args[i] for i in moving), has_aux=True)
        return results, pullback

    def backward(pullback: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
        pulled = transform(lambda f, x: f(x))(pullback, [cotangents[i] for i in floats])
        return tuple(_replaced([None] * count, moving, pulled))

    count = len(args)
    if node.name == "custom_jvp_call":
        with_jvp = jax.custom_jvp(primal)
        with_jvp.defjvp(jvp)
        return with_jvp(*args)
    with_vjp = jax.custom_vjp(primal)
    with_vjp.defvjp(transform(forward), backward)
    return with_vjp(*args)


def _replaced(values: Sequence[Any], places: Sequence[int], others: Sequence[Any]) -> list[Any]:
    new = dict(zip(places, others, strict=True))
    return [new.get(i, value) for i, value in enumerate(values)]
