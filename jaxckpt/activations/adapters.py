"""Puts a function transform on the call of a linen or NNX module, and changes nothing else."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

from flax import linen
from flax.core import lift

# Runs `fn(*args, **kwargs)` in some other way.
Invoke = Callable[[Callable[..., Any], Sequence[Any], dict[str, Any]], Any]


def wrap_function(fn: Callable[..., Any], invoke: Invoke) -> Callable[..., Any]:
    """`fn` under `invoke`. It may also be a method of a linen or NNX module."""

    @functools.wraps(fn, updated=("__dict__",) if hasattr(fn, "__code__") else ())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if not (args and isinstance(args[0], linen.Module) and args[0].scope is not None):
            return invoke(fn, args, kwargs)
        if args[0].is_initializing():  # Nothing is differentiated, and shapes are still open.
            return fn(*args, **kwargs)
        return linen.transforms.lift_transform(_lifted, fn, invoke)(*args, **kwargs)

    return wrapped


def wrap_class(cls: type, invoke: Invoke) -> type:
    """A subclass under the same name, from which linen derives the names of parameters."""
    namespace = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    call = next(vars(base)["__call__"] for base in cls.__mro__ if "__call__" in vars(base))
    # A trace in progress may have put a marker around the method.
    namespace["__call__"] = wrap_function(getattr(call, "unmarked", call), invoke)
    metaclass: Any = type(cls)
    return metaclass(cls.__name__, (cls,), namespace)


def recast(module: Any, cls: type) -> Any:
    """An instance of `cls` with the very attributes of `module`: its variables and its children."""
    twin: Any = object.__new__(cls)
    vars(twin).update(vars(module))
    if isinstance(module, linen.Module):
        vars(twin)["_state"] = copy.copy(module._state)
    return twin


def _lifted(scope_fn: Callable[..., Any], invoke: Invoke) -> Callable[..., Any]:
    """Makes a linen scope's variables and keys into arguments, and its changes into results."""

    def packed(
        make_scope: Any, repack: Any, variables: Any, rngs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        def pure(variables: Any, rngs: Any, args: Any, kwargs: Any) -> Any:
            scope = make_scope(variables, rngs)
            return scope_fn(scope, *args, **kwargs), repack(scope)

        return invoke(pure, (variables, rngs, args, kwargs), {})

    return lift.pack(packed, (True,), (True,), (True,), name="remat", enable_kwargs=True)
