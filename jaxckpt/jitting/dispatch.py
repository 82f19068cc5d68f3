"""Lets `jax.jit` decide whether a call fits a step that was planned earlier.

Its cache key covers types, static arguments, shardings, layouts and JAX's configuration, and it
checks them in C++. So each plan runs under a `jax.jit` of its own. Where that would trace or
compile again, and so run a program whose memory nobody has checked, a guard raises
`UnplannedCall` instead.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxckpt.errors import ConfigError
from jaxckpt.frameworks import nnx
from jaxckpt.jitting.donation import Reordered, Unwrapping
from jaxckpt.types import Value

_is_permitted = contextvars.ContextVar("is_permitted", default=False)
# The options of `jax.jit` that say which arguments are static or donated.
ARGUMENT_OPTIONS = ("static_argnums", "static_argnames", "donate_argnums", "donate_argnames")


class UnplannedCall(ConfigError):
    """A planned step was about to be traced or compiled anew.

    It reaches the user only if a transformation of theirs does that after the call has returned.
    """

    def __init__(self) -> None:
        super().__init__(
            "A function under jaxckpt.jit was called inside jit, scan or grad, where its budget "
            "cannot hold. Put jaxckpt.jit on the outermost function."
        )


@contextlib.contextmanager
def permitting() -> Iterator[None]:
    """Lets guarded steps be traced and compiled."""
    token = _is_permitted.set(True)
    try:
        yield
    finally:
        _is_permitted.reset(token)


def is_eager() -> bool:
    """Tells whether operations run at once, as when `debug_nans` repeats a call to find a NaN."""
    here = core.get_opaque_trace_state()
    with jax.core.eval_context():
        return bool(here == core.get_opaque_trace_state())


def guarded_jit(
    step: Callable[..., Any],
    *,
    is_nnx: bool,
    compiler_options: dict[str, Any],
    order: tuple[int, ...] = (),
    **options: Any,
) -> Any:
    """Jits `step` with JAX or NNX, such that it can be traced only inside `permitting`.

    `order` is that in which JAX should see the results, from `donation_order`.
    """
    if not is_nnx:
        plain = jax.jit(_guarded(step, order), compiler_options=compiler_options, **options)
        return Unwrapping(plain) if order else plain
    # `nnx.jit` takes no compiler options, so a second `jax.jit` goes around the one that it holds.
    jitted = nnx().jit(step, **options)
    return with_inner(jitted, jitted.jitted_fn, compiler_options, order, options)


def with_inner(
    jitted: Any,
    inner: Callable[..., Any],
    compiler_options: dict[str, Any],
    order: tuple[int, ...],
    options: dict[str, Any],
) -> Any:
    """Makes an `nnx.jit` with these `options` run `inner`, guarded, on its plain pytrees."""
    shared = {name: options[name] for name in (*ARGUMENT_OPTIONS, "keep_unused") if name in options}
    jitted.jitted_fn = guarded_jit(
        inner, is_nnx=False, compiler_options=compiler_options, order=order, **shared
    )
    return jitted


@jax.tree_util.register_static
class TraceKey:
    """Stands for one entry of JAX's tracing cache, and lives as long as that entry does."""


class TraceKeys:
    """Tells which calls of `fn` JAX would serve from one trace, without running `fn`."""

    def __init__(self, fn: Callable[..., Any], options: dict[str, Any]) -> None:
        self._probe = functools.wraps(fn, updated=())(lambda *args, **kwargs: TraceKey())
        self._options = {k: x for k, x in options.items() if k.startswith("graph")}
        chosen = {name: options[name] for name in ARGUMENT_OPTIONS}
        self._options |= chosen
        # This also refuses unknown argument names and the like, in JAX's own words.
        self._plain = jax.jit(self._probe, **chosen)

    def of(self, args: tuple[Any, ...], kwargs: dict[str, Any], *, is_nnx: bool) -> TraceKey:
        """Returns the key of a call, which is one object for all calls that share a trace."""
        staged = (self._for_nnx if is_nnx else self._plain).trace(*args, **kwargs)
        results = getattr(staged, "traced", staged).out_info
        found = jax.tree.leaves(results, lambda x: isinstance(x, TraceKey))
        return next(x for x in found if isinstance(x, TraceKey))

    @functools.cached_property
    def _for_nnx(self) -> Any:
        return nnx().jit(self._probe, **self._options)


def _guarded(step: Callable[..., Any], order: tuple[int, ...]) -> Callable[..., Any]:
    """Wraps `step` so that tracing or lowering it outside `permitting` raises."""

    @functools.wraps(step, updated=())
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if is_eager() and not jax.config.values["jax_disable_jit"]:
            return step(*args, **kwargs)
        _require_permission()
        leaves, form = jax.tree.flatten(step(*args, **kwargs))
        # Other shardings or layouts reuse the trace, so only its lowering can notice them.
        for i, x in enumerate(leaves):
            if isinstance(x, jax.core.Tracer):
                leaves[i] = _guard_p.bind(x)
                break
        results = jax.tree.unflatten(form, leaves)
        return Reordered(results, order) if order else results

    return guarded


def _require_permission() -> None:
    if not _is_permitted.get():
        raise UnplannedCall


def _lower(context: Any, x: Value) -> list[Value]:
    _require_permission()
    return [x]


def _refuse(*args: Any, **params: Any) -> NoReturn:
    raise UnplannedCall


_guard_p = core.Primitive("jaxckpt_guard")
_guard_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(_guard_p, _lower)
ad.primitive_jvps[_guard_p] = batching.fancy_primitive_batchers[_guard_p] = _refuse
