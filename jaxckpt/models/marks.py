"""Marks each module's call in a trace, with a named scope that gives its path and class.

A jaxpr does not say which module an operation came from, but strategies and reports speak of
layers. A scope such as `blocks/0<Block>` lets them find the layers again in the name stack.
"""

import contextlib
import dataclasses
import functools
import inspect
import re
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import jax
from flax import linen

from jaxckpt.frameworks import is_nnx, nnx
from jaxckpt.models.paths import is_unsortable
from jaxckpt.types import PyTree

_MARK = re.compile(r"(?P<path>.*)<(?P<kind>[^<>]+)>")
_paths: ContextVar["_ModulePaths | None"] = ContextVar("paths", default=None)
# The identity of the innermost module that is being called.
_running: ContextVar[Any] = ContextVar("running", default=None)
# For each patched class, how many traces need the patch, and its own `__call__`.
_traces: Counter[type] = Counter()
_originals: dict[type, Any] = {}
_lock = threading.Lock()


def parse_mark(name: str) -> tuple[str, str] | None:
    """Returns the module path and class name in a scope's name, or None if it is no mark."""
    match = _MARK.fullmatch(name)
    return (match["path"], match["kind"]) if match else None


@contextlib.contextmanager
def marking(arguments: PyTree) -> Iterator[None]:
    """Marks calls of all linen modules, and of the NNX and Equinox modules among `arguments`.

    If `arguments` hold no module, the function may merge or close over an NNX model, so the calls
    of all NNX modules are marked.
    """
    modules = list(_modules_in(arguments))
    owners = {next(c for c in type(m).__mro__ if "__call__" in vars(c)) for _, m in modules}
    if not modules and "flax.nnx" in sys.modules:
        owners = set(_callable_subclasses(nnx().Module))
    token = _paths.set(_ModulePaths(modules))
    with contextlib.ExitStack() as stack:
        stack.callback(_paths.reset, token)
        stack.enter_context(linen.override_named_call(False))  # Linen would add its own scopes.
        stack.enter_context(linen.intercept_methods(_mark_linen))
        for owner in owners:
            stack.enter_context(_patched(owner))
        yield


class _ModulePaths:
    """The paths of the modules in the call that is being traced."""

    def __init__(self, given: list[tuple[str, Any]]) -> None:
        self._given = given
        # Of several paths to a shared module, the first wins. Holding a module keeps its id unique.
        self._known = {id(module): (path, module) for path, module in reversed(given)}

    def of(self, module: Any, *, is_outermost: bool) -> str:
        """Returns a module's path, or "?" for a copy that an inner transform has made."""
        if is_outermost and id(module) not in self._known:
            self._adopt(module)
        return self._known.get(id(module), ("?",))[0]

    def _adopt(self, model: Any) -> None:
        """Names the parts of a model that the function has made, as by `merge` or `combine`."""
        alike = [path for path, module in self._given if type(module) is type(model)]
        if self._given and len(alike) != 1:
            return
        root = alike[0] if alike else type(model).__name__
        for path, module in _modules_in(((model,), {})):
            if path or alike:
                self._known.setdefault(id(module), ("/".join(filter(None, (root, path))), module))


def _callable_subclasses(cls: type[Any]) -> Iterator[type]:
    """Yields the classes below `cls` that define `__call__` as a plain method."""
    for subclass in cls.__subclasses__():
        if inspect.isfunction(vars(subclass).get("__call__")):
            yield subclass
        yield from _callable_subclasses(subclass)


@contextlib.contextmanager
def _scope(identity: Any, path: str, module: Any) -> Iterator[None]:
    """Enters the mark of a module, unless that module is the innermost one already."""
    if _running.get() == identity:  # One method of the module calls another, or its parent class.
        yield
        return
    token = _running.set(identity)
    try:
        with jax.named_scope(f"{path}<{type(module).__name__}>"):
            yield
    finally:
        _running.reset(token)


def _mark_linen(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    module = context.module
    if module.scope is None or context.method_name == "setup":
        return method(*args, **kwargs)
    with _scope((type(module), module.path), "/".join(module.path), module):
        return method(*args, **kwargs)


def _modules_in(arguments: PyTree) -> Iterator[tuple[str, Any]]:
    """Yields each module in `(args, kwargs)` with its path within the argument that holds it."""
    found: list[tuple[str, Any]] = []

    def visit(keys: tuple[Any, ...], node: Any) -> bool:
        # The first two keys choose between args and kwargs, and then the argument.
        prefix = [jax.tree_util.keystr((key,), simple=True) for key in keys[2:]]
        if is_nnx(node, "Module"):
            inner = (x for x in nnx().iter_graph(node, graph=True) if is_nnx(x[1], "Module"))
            found.extend(("/".join([*prefix, *map(str, path)]), x) for path, x in inner)
            return True
        if dataclasses.is_dataclass(node) and not isinstance(node, type | linen.Module):
            found.append(("/".join(prefix), node))
        return is_unsortable(node)

    jax.tree_util.tree_flatten_with_path(arguments, visit, is_leaf_takes_path=True)
    return (entry for entry in found if callable(entry[1]))


@contextlib.contextmanager
def _patched(cls: Any) -> Iterator[None]:
    """Wraps a class's `__call__` while any trace needs it, since NNX and Equinox offer no hook.

    Other threads see the wrapper too, but for them it only forwards the call.
    """
    with _lock:
        if not _traces[cls]:
            _originals[cls] = vars(cls)["__call__"]
            type.__setattr__(cls, "__call__", _marked(_originals[cls]))
        _traces[cls] += 1
    try:
        yield
    finally:
        with _lock:
            _traces[cls] -= 1
            if not _traces[cls]:
                del _traces[cls]
                type.__setattr__(cls, "__call__", _originals.pop(cls))


def _marked(original: Any) -> Callable[..., Any]:
    """Wraps a `__call__` so that it runs in its module's mark whenever `marking` is active."""

    @functools.wraps(original)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = original.__get__(self, type(self))
        paths = _paths.get()
        if paths is None:
            return method(*args, **kwargs)
        with _scope(id(self), paths.of(self, is_outermost=_running.get() is None), self):
            return method(*args, **kwargs)

    call.unmarked = original  # type: ignore[attr-defined]
    return call
