"""Defines `remat`, which recomputes a function's activations, and `explain`, which reports how.

`remat` traces each call, lets the strategy choose a schedule for that trace, and runs the trace
with checkpoints. No module is rebuilt, so parameter paths and random streams stay as they were.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, overload

import jax
from flax import linen

from jaxckpt.callers import warn
from jaxckpt.devices.rates import default_device, hardware_of
from jaxckpt.errors import BudgetError, ConfigError
from jaxckpt.frameworks import is_nnx
from jaxckpt.ir.schedule import RematSchedule
from jaxckpt.ir.versions import drops_barriers
from jaxckpt.models import adapters
from jaxckpt.models.calls import Call, trace_call
from jaxckpt.models.trial import Declined
from jaxckpt.recompute.analysis import Analysis
from jaxckpt.recompute.layers import Selector
from jaxckpt.recompute.rebuild import Recomputer
from jaxckpt.recompute.report import RematPlan
from jaxckpt.recompute.strategies import CheckpointStrategy, MemoryBased, as_strategy
from jaxckpt.recompute.summary import remat_plan_of

T = TypeVar("T", bound=Callable[..., Any])
Strategy = CheckpointStrategy | str | None
Layers = Selector | Iterable[Selector] | None


@overload
def remat(target: T, strategy: Strategy = None, *, layers: Layers = None) -> T: ...
@overload
def remat(
    target: None = None, strategy: Strategy = None, *, layers: Layers = None
) -> Callable[[T], T]: ...
def remat(target: Any = None, strategy: Strategy = None, *, layers: Layers = None) -> Any:
    """Recomputes activations in the backward pass, to save memory.

    Parameter paths, initial values, dropout masks, batch statistics, outputs and gradients are
    those of `target`. Arguments that are not arrays, such as a `train` flag, stay Python values.

    Examples:
        >>> from flax import nnx
        >>> model = nnx.Sequential(*(nnx.Linear(8, 8, rngs=nnx.Rngs(i)) for i in range(4)))
        >>> lean = remat(model, "uniform:2")
        >>> lean.layers[0].kernel is model.layers[0].kernel
        True

    Args:
        target: A function, a callable pytree, or a linen, NNX or Equinox module class or instance,
            whose `__call__` and public methods are then wrapped. It is not modified. Leave it out
            to get a decorator.
        strategy: A `CheckpointStrategy` or its string form. With None the whole call is one
            segment, or each of `layers` is.
        layers: Module classes or globs of paths, in place of the layers found automatically.

    Returns:
        The same kind of thing as `target`. An NNX instance shares its variables with it, and a
        pytree has the same leaves at the same paths.
    """
    invoke = _Recomputing(as_strategy(strategy), as_selectors(layers))
    if target is None:
        return functools.partial(remat, strategy=strategy, layers=layers)
    cls: Any = target if isinstance(target, type) else type(target)
    if adapters.is_module_class(cls):
        if not adapters.methods_of(cls):
            raise ConfigError(
                f"{cls.__name__} has no __call__ or public method. Apply remat to the function "
                "that uses it."
            )
        wrapped = adapters.wrap_class(cls, invoke)
        return wrapped if target is cls else adapters.recast(target, wrapped)
    if isinstance(target, type) or not callable(target):
        message = f"remat takes a function, a module or a module class, not {target!r}."
        if isinstance(target, str | CheckpointStrategy):
            message += " Give a strategy as strategy=."
        raise ConfigError(message)
    if adapters.is_pytree(target):
        return adapters.WrappedTree(target, invoke)
    fn, args, kwargs = _unbound(target)
    wrapped_fn = adapters.wrap_function(fn, invoke)
    if fn is target:
        return wrapped_fn
    return functools.wraps(target, updated=())(functools.partial(wrapped_fn, *args, **kwargs))


def explain(
    fn: Callable[..., Any],
    *args: Any,
    strategy: Strategy = None,
    layers: Layers = None,
    **kwargs: Any,
) -> RematPlan:
    """Returns the plan that `remat` would apply to `fn(*args, **kwargs)`, from shapes alone.

    Nothing runs, and no module's state changes. Arrays may be `jax.ShapeDtypeStruct`s.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> def rnn(w, x):
        ...     return jax.lax.scan(lambda h, _: (jnp.tanh(h @ w), None), x, length=100)[0]
        >>> plan = explain(rnn, jnp.ones((8, 8)), jnp.ones((4, 8)), strategy="sqrt")
        >>> len(plan.layers), len(plan.segments)
        (100, 10)

    Args:
        fn: A function or an NNX module. For a linen module, the arguments are those of `apply`.
        strategy: As for `remat`.
        layers: As for `remat`.
    """
    invoke = _Recomputing(as_strategy(strategy), as_selectors(layers))
    if isinstance(fn, type) or not callable(fn):
        raise ConfigError(f"explain takes a function or a module instance, not {fn!r}.")
    fn, leading, fixed = _unbound(fn.apply if isinstance(fn, linen.Module) else fn)
    _, analysis = invoke.trace(fn, (*leading, *args), fixed | kwargs)
    return remat_plan_of(analysis, invoke.strategy._schedule(analysis))


def as_selectors(layers: Layers) -> tuple[Selector, ...] | None:
    """Checks the user's `layers=`, and returns it as a tuple, or None if it was not given."""
    if layers is None:
        return None
    many = isinstance(layers, Iterable) and not isinstance(layers, str | type)
    listed: tuple[Any, ...] = tuple(layers) if many else (layers,)  # type: ignore[arg-type]
    if not listed or not all(isinstance(item, str | type) for item in listed):
        raise ConfigError(f"layers must be module classes or globs of paths, not {layers!r}.")
    return listed


@dataclasses.dataclass(frozen=True)
class _Recomputing:
    """A way to call a function: trace it, and run the trace under the schedule of `strategy`.

    `method` is set for a method that is wrapped only because its class is. Such a method may be any
    helper, so a strategy that does not suit it gives a warning and not an error.
    """

    strategy: CheckpointStrategy
    selectors: tuple[Selector, ...] | None
    method: str = ""

    def for_method(self, name: str) -> "_Recomputing":
        """Returns the copy that `models/adapters` uses for the public method `name`."""
        return dataclasses.replace(self, method=name)

    def trace(
        self, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Call, Analysis]:
        """Traces one call of `fn`, and returns it with its analysis for the default device."""
        call = trace_call(fn, args, kwargs, trial=bool(self.method))
        return call, Analysis(call.program, hardware_of(default_device()), self.selectors)

    def __call__(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        leaves = jax.tree.leaves((args, kwargs)) if self.method else ()
        if self.method and not any(isinstance(x, jax.core.Tracer) for x in leaves):
            raise Declined("nothing is differentiated")
        call, analysis = self.trace(fn, args, kwargs)
        choose = self._method_schedule if self.method else self.strategy._schedule
        platform = default_device().platform
        runner = Recomputer(call.program, drops_barriers(platform), eager=platform == "cpu")
        return call.finish(runner(call.arrays, choose(analysis)))

    def _method_schedule(self, analysis: Analysis) -> RematSchedule:
        """Returns the strategy's schedule, or the nearest thing to it if the strategy refuses."""
        try:
            return self.strategy._schedule(analysis)
        except BudgetError as error:
            warn(f"{self.method} recomputes all that it can. {error}")
            return MemoryBased(error.minimum_bytes)._schedule(analysis)
        except ConfigError as error:
            if analysis.outline.layers():
                warn(f"{self.method} recomputes nothing. {error}")
            return ()


def _unbound(fn: Any) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    """Splits a callable into a plain function, and the arguments and keywords that it carries.

    A module that the callable is or holds thereby becomes an argument, whose state is followed.
    """
    if isinstance(fn, functools.partial):
        inner, args, kwargs = _unbound(fn.func)
        return inner, (*args, *fn.args), kwargs | fn.keywords
    if inspect.ismethod(fn):
        return fn.__func__, (fn.__self__,), {}
    if is_nnx(fn, "Module") or adapters.is_pytree(fn):
        return adapters.call_module, (fn,), {}
    return fn, (), {}
