"""`value_and_grad` and `grad`: the plain ones, which `jit` can plan."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import jax

from jaxckpt.frameworks import is_nnx, nnx
from jaxckpt.jitting.arguments import holds_equinox
from jaxckpt.jitting.capture import plannable, suspended
from jaxckpt.jitting.tracing import holds_nnx, planned


def value_and_grad(fun: Callable[..., Any] | None = None, *args: Any, **options: Any) -> Any:
    """Stands in for `jax.value_and_grad` and `nnx.value_and_grad`, and takes their arguments.

    Inside `jaxckpt.jit` its two passes are planned to fit the budget. Elsewhere it is JAX's, or
    with NNX objects among the arguments NNX's. Of an Equinox module it trains the float arrays.

    The result has an attribute `value`: the loss alone, which is planned whoever differentiates
    it. Give that to an optimizer that takes gradients of its own, as optax's `value_fn=`.

    Examples:
        >>> import jaxckpt
        >>> value, gradient = jaxckpt.value_and_grad(lambda x: x**2)(3.0)
        >>> float(value), float(gradient)
        (9.0, 6.0)
    """
    return _transformed("value_and_grad", fun, args, options)


def grad(fun: Callable[..., Any] | None = None, *args: Any, **options: Any) -> Any:
    """Stands in for `jax.grad` and `nnx.grad`, as `value_and_grad` does for its namesakes.

    Examples:
        >>> import jaxckpt
        >>> float(jaxckpt.grad(jaxckpt.grad(lambda x: x**3))(2.0))
        12.0
    """
    return _transformed("grad", fun, args, options)


def _transformed(
    name: str, fun: Callable[..., Any] | None, positional: tuple[Any, ...], named: dict[str, Any]
) -> Any:
    """Returns the transformation `name` of `fun`, from the library that its arguments call for."""
    if fun is None:
        return lambda fun: _transformed(name, fun, positional, named)
    for_nnx = {key: x for key, x in named.items() if key.startswith("graph")}
    others = {key: x for key, x in named.items() if key not in for_nnx}
    options = inspect.signature(getattr(jax, name)).bind(fun, *positional, **others).arguments
    del options["fun"]
    argnums = options.get("argnums", 0)
    is_for_nnx = for_nnx or any(is_nnx(x, "DiffState") for x in jax.tree.leaves(argnums))

    @functools.wraps(fun, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        with suspended():
            return for_library(plannable(fun, options), args, kwargs)(*args, **kwargs)

    def for_library(loss: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if is_for_nnx or holds_nnx((args, kwargs)):
            return getattr(nnx(), name)(loss, **options, **for_nnx)
        if argnums == 0 and holds_equinox(args[:1]):
            rest = {key: x for key, x in options.items() if key != "argnums"}
            return getattr(sys.modules["equinox"], f"filter_{name}")(loss, **rest)
        return getattr(jax, name)(loss, **options)

    def value(*args: Any, **kwargs: Any) -> Any:
        result = planned(fun)(*args, **kwargs)
        return result[0] if options.get("has_aux") else result

    vars(differentiated)["value"] = value
    return differentiated
