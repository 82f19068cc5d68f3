"""Puts a function transform on the methods of a module or callable pytree, and changes no more.

A wrapper module would add a level to the parameters' names and break existing checkpoints. So a
module gets a subclass of the same name, and any other pytree a wrapper with the same paths.
"""

import contextvars
import copy
import functools
import inspect
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import jax
from flax import linen
from flax.core import lift

from jaxckpt.frameworks import derives
from jaxckpt.models.trial import Declined
from jaxckpt.types import Model, PyTree

_BASES = (("flax.linen", "Module"), ("flax.nnx", "Module"), ("equinox", "Module"))
# The modules whose wrapped methods are running, outermost first.
_running: contextvars.ContextVar[tuple[object, ...]] = contextvars.ContextVar("running", default=())

logger = logging.getLogger(__name__)


class Invoke(Protocol):
    """A transform, which runs `fn(*args, **kwargs)` in its own way. It must be hashable."""

    def __call__(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Runs the call and returns its result."""

    def for_method(self, name: str) -> "Invoke":
        """Returns the transform for a method that the user did not name.

        Calling that transform may raise `Declined`, and the method then runs untransformed.
        """


def is_module_class(cls: type) -> bool:
    """Returns whether `cls` is a class of linen, NNX or Equinox modules."""
    return any(derives(cls, *base) for base in _BASES)


def wrap_function(fn: Callable[..., Any], invoke: Invoke) -> Callable[..., Any]:
    """Returns a function that runs `fn` through `invoke`. `fn` may be a module's method."""

    @functools.wraps(fn, updated=("__dict__",) if hasattr(fn, "__code__") else ())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if not (args and isinstance(args[0], linen.Module) and args[0].scope is not None):
            return invoke(fn, args, kwargs)
        if args[0].is_initializing():  # Nothing is differentiated, and shapes are still open.
            return fn(*args, **kwargs)
        return linen.transforms.lift_transform(_lifted, fn, invoke)(*args, **kwargs)

    return wrapped


def methods_of(cls: type) -> dict[str, Callable[..., Any]]:
    """Returns `__call__` and the public methods that `cls` adds to its library's, by name."""
    inherited = {name for base in cls.__mro__ if _is_library_base(base) for name in vars(base)}
    skipped = inherited | getattr(cls, "__dataclass_fields__", {}).keys()
    members = {name: x for base in reversed(cls.__mro__[:-1]) for name, x in vars(base).items()}
    return {
        name: getattr(x, "unmarked", x)  # A trace in progress may have put a marker around it.
        for name, x in members.items()
        if name == "__call__" or (name[0] != "_" and name not in skipped and _is_method(x))
    }


# Equal requests give the same class, so that a model built twice has one structure for `jit`.
@functools.lru_cache(maxsize=1024)
def wrap_class(cls: type, invoke: Invoke) -> type:
    """Returns a subclass whose methods run through `invoke`.

    The subclass has the same name, since linen derives the names of parameters from it.
    """

    def wrap_method(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        is_call = name == "__call__"
        own = invoke if is_call else invoke.for_method(f"{cls.__name__}.{name}")
        transformed = wrap_function(_noted(method), own)

        @functools.wraps(transformed)
        def outermost(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            # A method that another calls is part of that one's trace already.
            if any(m is self if is_call else type(m) is type(self) for m in _running.get()):
                return method(self, *args, **kwargs)
            scope = self.scope if isinstance(self, linen.Module) else None
            counters = scope.root.rng_counters if scope else {}
            before = {} if is_call else _copied(counters)
            try:
                return transformed(self, *args, **kwargs)
            except Declined as reason:
                _rewind(counters, before)
                logger.debug("%s.%s runs without remat: %s", cls.__name__, name, reason)
            return method(self, *args, **kwargs)

        return outermost

    namespace = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    namespace |= {name: wrap_method(name, method) for name, method in methods_of(cls).items()}
    metaclass: Any = type(cls)
    return metaclass(cls.__name__, (cls,), namespace)


def recast(module: Model, cls: type) -> Any:
    """Returns an instance of `cls` that shares the variables and children of `module`."""
    twin: Any = object.__new__(cls)
    vars(twin).update(vars(module))
    if isinstance(module, linen.Module):
        vars(twin)["_state"] = copy.copy(module._state)
    return twin


def is_pytree(target: object) -> bool:
    """Returns whether JAX takes `target` for a container and not for a leaf."""
    return not jax.tree_util.all_leaves([target])


def call_module(module: Model, /, *args: Any, **kwargs: Any) -> Any:
    """Calls `module`, so that a transform of this function sees the module as an argument."""
    return module(*args, **kwargs)


@jax.tree_util.register_pytree_with_keys_class
class WrappedTree:
    """A callable pytree that is called through `invoke`, with its leaves, paths and attributes."""

    def __init__(self, tree: PyTree, invoke: Invoke) -> None:
        self.__wrapped__, self._invoke = tree, invoke

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._invoke(call_module, (self.__wrapped__, *args), kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        member = getattr(self.__wrapped__, name)
        if not inspect.ismethod(member):
            return member

        def method(*args: Any, **kwargs: Any) -> Any:
            result = member(*args, **kwargs)  # One like `replace` gives another such tree.
            is_alike = type(result) is type(self.__wrapped__)
            return WrappedTree(result, self._invoke) if is_alike else result

        return method

    def __repr__(self) -> str:
        return f"remat({self.__wrapped__!r})"

    def tree_flatten_with_keys(self) -> tuple[Iterator[tuple[Any, Any]], tuple[Any, Invoke]]:
        tree = self.__wrapped__
        children, form = jax.tree.flatten_with_path(tree, lambda node: node is not tree)
        return ((keys[0], child) for keys, child in children), (form, self._invoke)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, Invoke], children: Sequence[Any]) -> "WrappedTree":
        return cls(static[0].unflatten(children), static[1])


def _is_library_base(cls: type) -> bool:
    """Returns whether a class is Flax's or Equinox's base class of modules, or above one."""
    is_theirs = cls.__module__.partition(".")[0] in ("flax", "equinox")
    return is_theirs and not any(map(is_module_class, cls.__bases__))


def _is_method(member: object) -> bool:
    """Returns whether a member is a plain function that is no generator nor linen's `nowrap`."""
    plain = inspect.isfunction(member) and not inspect.isgeneratorfunction(inspect.unwrap(member))
    return plain and not hasattr(member, "nowrap")


def _copied(counters: dict[Any, Any]) -> dict[Any, Any]:
    """Copies linen's nested dicts that count the draws of random keys."""
    return {name: _copied(x) if isinstance(x, dict) else x for name, x in counters.items()}


def _rewind(counters: dict[Any, Any], before: dict[Any, Any]) -> None:
    """Takes back linen's draws of random keys. Its scopes hold the nested dicts, so those stay."""
    for name, x in counters.items():
        if isinstance(x, dict):
            _rewind(x, before.get(name, {}))
        else:
            counters[name] = before.get(name, 0)


def _noted(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a method so that its module is listed in `_running` during the call."""

    @functools.wraps(method)
    def noted(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        token = _running.set((*_running.get(), self))
        try:
            return method(self, *args, **kwargs)
        finally:
            _running.reset(token)

    return noted


def _lifted(scope_fn: Callable[..., Any], invoke: Invoke) -> Callable[..., Any]:
    """Makes a linen scope's variables and keys into arguments, and its changes into results."""

    def packed(
        make_scope: Any, repack: Any, variables: PyTree, rngs: PyTree, *args: Any, **kwargs: Any
    ) -> Any:
        def pure(variables: PyTree, rngs: PyTree, args: Any, kwargs: Any) -> Any:
            scope = make_scope(variables, rngs)
            return scope_fn(scope, *args, **kwargs), repack(scope)

        return invoke(pure, (variables, rngs, args, kwargs), {})

    return lift.pack(packed, (True,), (True,), (True,), name="remat", enable_kwargs=True)
