"""Lets a step's plain gradients be planned, by standing in for `jax.grad` while it is traced.

A loss cannot be recovered from the trace of its gradient, as custom rules are inlined by then. But
trainers look up `jax.value_and_grad` when their step runs, so that name is replaced for as long as
any trace needs it. Whether a stand-in plans is decided by its caller's context. For another thread,
or for someone who has kept it, it is the function that it replaced.
"""

import contextlib
import contextvars
import functools
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from jaxckpt.callers import OURS
from jaxckpt.ir.versions import is_being_differentiated
from jaxckpt.jitting import tracing

# Equinox needs no entry, as it calls JAX's. So does NNX, but with a function that hides the names
# of the modules and returns all their weights as `aux`.
_LIBRARIES = ("jax", "flax.nnx")
_NAMES = ("grad", "value_and_grad")

# The handler that gets the plain gradients. No other does, such as that of a step planned inside.
_captor: contextvars.ContextVar[tracing.Handler | None] = contextvars.ContextVar(
    "captor", default=None
)
# For each replaced name, how many traces need that, and the original with its stand-in.
_traces: Counter[tuple[ModuleType, str]] = Counter()
_replaced: dict[tuple[ModuleType, str], tuple[Any, Any]] = {}
_lock = threading.Lock()


@contextlib.contextmanager
def handling(handler: tracing.Handler | None, *, captures: bool) -> Iterator[None]:
    """Hands jaxckpt's gradients to `handler`, and the plain ones too if it `captures`."""
    with contextlib.ExitStack() as stack:
        # This also gives JAX's trace caches a new key, so that no inner `jit` is served a trace
        # from outside the capture, or keeps one from inside it for a later call.
        stack.enter_context(tracing.handling(handler))
        stack.callback(_captor.reset, _captor.set(handler if captures else None))
        for library in filter(None, map(sys.modules.get, _LIBRARIES if captures else ())):
            for name in _NAMES:
                stack.enter_context(_standing_in(library, name))
        yield


def suspended() -> contextlib.AbstractContextManager[None]:
    """Keeps the gradients that a library takes for an already planned loss from being captured."""
    if not _is_capturing():
        return contextlib.nullcontext()
    return handling(tracing.current(), captures=False)


def plannable(fun: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Any]:
    """Returns the loss to differentiate in the place of `fun`, given the options of `jax.grad`."""
    # A plain gradient around this one keeps all that it computes, whatever is planned.
    if (handler := tracing.current()) is None or is_being_differentiated():
        return fun
    if options.get("with_logs"):
        handler.decline(f"{tracing.name_of(fun)} runs unplanned, since with_logs= is given.")
        return fun
    return tracing.planned(fun)


def _is_capturing() -> bool:
    handler = tracing.current()
    return handler is not None and handler is _captor.get()


@contextlib.contextmanager
def _standing_in(library: ModuleType, name: str) -> Iterator[None]:
    """Replaces a library's `grad` or `value_and_grad` until no trace in any thread needs that."""
    key = library, name
    with _lock:
        if not _traces[key]:
            original = getattr(library, name)
            _replaced[key] = original, _stand_in(original)
            setattr(library, name, _replaced[key][1])
        _traces[key] += 1
    try:
        yield
    finally:
        with _lock:
            _traces[key] -= 1
            if not _traces[key]:
                original, stand_in = _replaced.pop(key)
                if getattr(library, name) is stand_in:  # Or someone else has replaced it since.
                    setattr(library, name, original)


def _stand_in(original: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a transformation so that, under a capture, its loss is planned."""

    @functools.wraps(original)
    def transform(*given: Any, **options: Any) -> Any:
        is_ours = sys._getframe(1).f_code.co_filename.startswith(OURS)
        if is_ours or not _is_capturing():
            return original(*given, **options)
        if not given:
            if (name := next((x for x in ("fun", "f") if x in options), None)) is None:
                original(**options)  # JAX raises here, and NNX returns a decorator.
                return functools.partial(transform, **options)
            given = (options.pop(name),)
        fun, *rest = given
        with suspended():
            plain = original(fun, *rest, **options)

        @functools.wraps(plain, updated=())
        def differentiated(*args: Any, **kwargs: Any) -> Any:
            if not _is_capturing():
                return plain(*args, **kwargs)
            with suspended():
                return original(plannable(fun, options), *rest, **options)(*args, **kwargs)

        return differentiated

    return transform
