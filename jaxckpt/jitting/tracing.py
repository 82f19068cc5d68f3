"""Hands each loss that is differentiated in a trace to whoever is planning that trace.

The loss is wrapped in a `custom_vjp` whose forward rule computes the whole gradient, in any way
that the handler likes. JAX's or NNX's own `grad` around it then only scales that by the cotangent.
"""

import contextlib
import contextvars
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxckpt.errors import ConfigError
from jaxckpt.frameworks import is_nnx
from jaxckpt.ir.derivatives import as_residuals, from_residuals, perturbed
from jaxckpt.ir.evaluate import run
from jaxckpt.ir.program import Program, is_ref
from jaxckpt.jitting.closure import LossClosure
from jaxckpt.models.calls import Call, trace_call
from jaxckpt.models.paths import leaves_of
from jaxckpt.models.trial import Declined
from jaxckpt.types import PyTree, Value

# The scope of both passes of a planned gradient.
SCOPE = "jaxckpt.gradient"


class TracedLoss(NamedTuple):
    """A traced function of arrays alone. With `trained` inputs, its first result is a loss."""

    name: str
    program: Program
    trained: tuple[int, ...]


class Handler(Protocol):
    def differentiate(self, loss: TracedLoss, args: list[Value]) -> tuple[list[Value], list[Value]]:
        """Returns the loss's results, and the gradients of its trained inputs."""

    def decline(self, note: str) -> None:
        """Records why some function runs unplanned."""


@dataclasses.dataclass
class Census:
    """Takes a handler's place to list the losses, which then run as they are written."""

    names: list[str] = dataclasses.field(default_factory=list)

    def differentiate(self, loss: TracedLoss, args: list[Value]) -> tuple[list[Value], list[Value]]:
        raise AssertionError("`planned` hands no loss to a census.")

    def decline(self, note: str) -> None:
        self.names.append(note)


# JAX keeps the traces of jitted functions and loop bodies. This is part of their keys.
_key = jax.make_user_context(None)
_keys = itertools.count()
_handler: contextvars.ContextVar[Handler | None] = contextvars.ContextVar("handler", default=None)
# Whether a planned step is being traced. That holds inside its losses too, which have no handler.
is_in_step = contextvars.ContextVar("is_in_step", default=False)


@contextlib.contextmanager
def handling(handler: Handler | None) -> Iterator[None]:
    """Makes `handler` the one that gets the gradients which are traced in this context."""
    token, inside = _handler.set(handler), is_in_step.set(True)
    try:
        with _key(None if handler is None else next(_keys)):
            yield
    finally:
        _handler.reset(token)
        is_in_step.reset(inside)


def current() -> Handler | None:
    """Returns the handler of the trace in progress, or None outside a planned step."""
    return _handler.get()


def name_of(fn: Callable[..., Any]) -> str:
    return getattr(getattr(fn, "func", fn), "__name__", type(fn).__name__)


def holds_nnx(tree: PyTree) -> bool:
    """Tells whether the tree has an NNX object in it.

    An `nnx.State` does not count: it is how NNX hands its arrays to JAX's own transforms.
    """
    return any(map(is_nnx, leaves_of(tree, lambda x: is_nnx(x, "Pytree", "Variable", "State"))))


def traced(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], handler: Handler
) -> Call | None:
    """Traces a call, or returns None if it changes more of an NNX object than its variables."""
    try:
        return trace_call(fn, args, kwargs, trial=holds_nnx((args, kwargs)), variables=True)
    except Declined:
        handler.decline(
            f"{name_of(fn)} runs unplanned, since it sets an attribute of an NNX object or returns "
            "one. Do that outside it, as with model.train() before the call."
        )
        return None


def planned(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a loss so that the current handler computes its gradient.

    A gradient that is taken inside the loss is a part of that loss, and is not planned apart.
    """

    @functools.wraps(fn, updated=())  # NNX reads the signature to place keyword arguments.
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if (handler := current()) is None:
            return fn(*args, **kwargs)
        if isinstance(handler, Census):
            handler.names.append(name_of(fn))
            with handling(None):
                return fn(*args, **kwargs)
        closure = LossClosure(fn, (args, kwargs))
        with handling(None):
            if (call := traced(closure, *closure.passed, handler)) is None:
                closure.undo()
                return fn(*args, **kwargs)
        program, arrays = explicit(call, closure.arrays)
        if uses_axes := _is_mapped(program):
            handler.decline(
                f"{name_of(fn)} runs unplanned, since it lies in a shard_map or uses a named axis. "
                "Shard the arguments instead, or wrap the model in jaxckpt.remat."
            )
        if uses_refs := any(is_ref(program.avals[v]) for v in program.inputs):
            handler.decline(
                f"{name_of(fn)} runs unplanned, since it uses a jax.Ref that the step takes or "
                "makes. Read and write the ref outside the loss."
            )
        if uses_axes or uses_refs or not _is_loss(program):
            results = run(program, arrays)
        else:
            results = _with_gradient(TracedLoss(name_of(fn), program, ()), handler)(*arrays)
        return closure.finish(call.finish(results))

    return wrapped


def open_values(program: Program) -> dict[int, Value]:
    """Returns the tracers that a program closes over from the trace around it, by value number."""
    return {v: x for v, x in program.closed_over.items() if isinstance(x, jax.core.Tracer)}


def explicit(call: Call, declared: Sequence[Value]) -> tuple[Program, list[Value]]:
    """Returns the program and its arguments, with the values that it closes over as inputs.

    The `declared` ones come first, used or not, since stored plans number the values.
    """
    program, avals = call.program, list(call.program.avals)
    numbers = {id(x): v for v, x in program.closed_over.items()}
    opened = {}
    for x in declared:
        if (v := numbers.pop(id(x), None)) is None:
            v = len(avals)
            avals.append(jax.typeof(x))
        opened[v] = x
    opened |= open_values(program)
    closed = {v: x for v, x in program.closed_over.items() if v not in opened}
    inputs = (*program.inputs, *opened)
    program = dataclasses.replace(program, avals=avals, inputs=inputs, closed_over=closed)
    return program, [*call.arrays, *opened.values()]


def _is_mapped(program: Program) -> bool:
    """Tells whether the program uses a named axis, and so can only be traced inside its map."""
    names_axis = any(n.has_effects and n.repeatable and not n.prints for n in program.nodes)
    return names_axis or bool(jax.sharding.get_abstract_mesh().manual_axes)


def _is_loss(program: Program) -> bool:
    first = [program.avals[v] for v in program.outputs[:1]]
    return any(not x.shape and jnp.issubdtype(x.dtype, jnp.floating) for x in first)


def _with_gradient(loss: TracedLoss, handler: Handler) -> Callable[..., list[Value]]:
    """Returns the loss as a function whose gradient `handler` computes in the forward pass."""

    def forward(*primals: PyTree) -> tuple[list[Value], list[Value]]:
        trained, args = tuple(perturbed(primals)), [x.value for x in primals]
        if not trained:
            return run(loss.program, args), as_residuals({}, len(args))
        with handling(None), jax.named_scope(SCOPE):
            results, grads = handler.differentiate(loss._replace(trained=trained), args)
        return results, as_residuals(dict(zip(trained, grads, strict=True)), len(args))

    def backward(kept: Sequence[Value], cotangents: Sequence[Value]) -> tuple[Value, ...]:
        grads = from_residuals(kept)
        seed, *others = (None if isinstance(g, SymbolicZero) else g for g in cotangents)
        if any(g is not None for g in others):
            raise ConfigError(f"{loss.name} can be differentiated for its first result only.")
        scaled = {i: g * seed.astype(g.dtype) for i, g in grads.items() if seed is not None}
        return tuple(map(scaled.get, range(len(loss.program.inputs))))

    fn = jax.custom_vjp(lambda *args: run(loss.program, args))
    fn.defvjp(forward, backward, symbolic_zeros=True)
    return fn
