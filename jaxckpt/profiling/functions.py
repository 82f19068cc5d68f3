"""Takes a function out of whichever `jit` it is under, and keeps that `jit`'s options.

A profile cannot use the user's own `jit`: its cached trace has no names of modules in it, and it
compiles for the devices that are here. None of the three libraries has a public way to read the
options back, so this module knows their attributes.
"""

import dataclasses
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.experimental.layout import Format
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jaxckpt.config import MemoryConfig
from jaxckpt.devices.targets import target_mesh
from jaxckpt.frameworks import is_nnx
from jaxckpt.jitting.arguments import Arguments, ArgumentSet, arrays_in, by_key, holds_settings
from jaxckpt.jitting.dispatch import ARGUMENT_OPTIONS
from jaxckpt.jitting.jit import jit
from jaxckpt.jitting.jitted import Jitted
from jaxckpt.jitting.tracing import holds_nnx, name_of
from jaxckpt.models.paths import is_array
from jaxckpt.report.train_plan import TrainPlan
from jaxckpt.types import PyTree


class BareCall(NamedTuple):
    """A function that is under no `jit`, its arguments, and the options to jit it with.

    `is_nnx` and `hides` are as for a `Request`.
    """

    fn: Callable[..., Any]
    arguments: Arguments
    options: dict[str, Any]
    is_nnx: bool
    hides: bool = False


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Static:
    """A leaf that is not an array, which the function is to see as it is."""

    value: object


def unbound(fn: Any, arguments: Arguments) -> tuple[Any, Arguments]:
    """Moves what a method or a `partial` has bound into the arguments."""
    args, kwargs = arguments
    if isinstance(fn, types.MethodType):
        return unbound(fn.__func__, ((fn.__self__, *args), kwargs))
    if isinstance(fn, functools.partial) or {"func", "args", "keywords"} <= set(_fields(fn)):
        return unbound(fn.func, ((*fn.args, *args), {**fn.keywords, **kwargs}))
    return fn, arguments


def bare_call(fn: Any, arguments: Arguments, target: str | None) -> BareCall:
    """Describes a call of a function that is plain, or under JAX's, NNX's or Equinox's `jit`."""
    if _is_jax(fn):
        call = BareCall(fn._fun, arguments, _jax_options(fn._jit_info), is_nnx=False)
    elif _is_nnx(fn):
        args = (*getattr(fn, "partial_args", ()), *arguments[0])
        call = BareCall(fn.fun, (args, arguments[1]), _nnx_options(fn, args), is_nnx=True)
    elif _is_equinox(fn):
        call = _equinox_call(fn, arguments)
    else:
        call = _filtered(*_with_own_arrays(fn, arguments), {})
    return call._replace(options=_moved(call.options, target))


def plan_of(fn: Any, arguments: Arguments, target: str | None, **memory: Any) -> TrainPlan:
    """Plans a call of any function, and runs nothing. `memory` has fields of a `MemoryConfig`."""
    fn, arguments = unbound(fn, arguments)
    if isinstance(fn, Jitted):
        planner = replanned(fn, target, **memory)
    else:
        fn, arguments, options, *_ = bare_call(fn, arguments, target)
        config = MemoryConfig(**memory)
        planner = jit(fn, memory=config, target=target, capture_grads=True, **options)
    return planner.plan_for(*arguments[0], **arguments[1])


def unplanned_call(fn: Jitted, arguments: Arguments, target: str | None) -> BareCall:
    """Describes a call of a function under `jaxckpt.jit` as if it were under `jax.jit`."""
    options = _moved(fn._options, target) | {"compiler_options": fn._compiler_options}
    dynamic = fn._static.blanked(arguments)
    is_nnx = holds_nnx(dynamic) or "graph" in options
    return BareCall(fn._fn, arguments, options, is_nnx, holds_settings(dynamic))


def replanned(fn: Jitted, target: str | None, **memory: Any) -> Jitted:
    """Returns a function under `jaxckpt.jit` for another target or budget, and without tuning."""
    settings = fn._settings
    options = _moved(fn._options, target) | {"compiler_options": fn._compiler_options}
    config = dataclasses.replace(settings.memory, **memory)
    changed = settings._replace(target=target or settings.target, memory=config, tune=0)
    if changed == settings:
        return fn
    return Jitted(fn._fn, changed, None if memory else fn._given, options)


def _fields(node: object) -> list[str]:
    return [x.name for x in dataclasses.fields(node)] if dataclasses.is_dataclass(node) else []


def _is_jax(fn: object) -> bool:
    # A decorator that uses `functools.wraps` copies a jitted function's attributes.
    return (
        hasattr(type(fn), "lower")
        and hasattr(fn, "_jit_info")
        and not _is_equinox(fn)
        and not _is_nnx(fn)
    )


def _is_nnx(fn: object) -> bool:
    return type(fn).__module__.startswith("flax.nnx") and hasattr(fn, "jitted_fn")


def _is_equinox(fn: object) -> bool:
    return "donate_rest" in _fields(fn)


def _jax_options(info: Any) -> dict[str, Any]:
    options = {name: getattr(info, name) for name in ARGUMENT_OPTIONS}
    options["compiler_options"] = dict(info.compiler_options_kvs)
    for side in ("in", "out"):
        leaves = getattr(info, f"{side}_shardings_leaves")
        leaves = [x if isinstance(x, Sharding | PartitionSpec) else None for x in leaves]
        layouts = getattr(info, f"{side}_layouts_leaves")
        if any(x is not None for x in layouts):
            leaves = [
                x if y is None else Format(y, x) for x, y in zip(leaves, layouts, strict=True)
            ]
        if any(x is not None for x in leaves):
            form = getattr(info, f"{side}_shardings_treedef")
            options[f"{side}_shardings"] = jax.tree.unflatten(form, leaves)
    return options


def _nnx_options(fn: Any, args: tuple[Any, ...]) -> dict[str, Any]:
    options = {name: getattr(fn.jitted_fn._jit_info, name) for name in ARGUMENT_OPTIONS}
    given = fn.in_shardings
    if isinstance(given, tuple | list):  # NNX has put a None in for each static argument.
        static = ArgumentSet(options["static_argnums"], ()).among((args, {}))
        given = tuple(x for i, x in enumerate(given) if i not in static)
    shardings = {"in_shardings": given, "out_shardings": fn.out_shardings}
    # NNX has one class for `graph_updates=True`, and one with a `graph` flag for the other modes.
    mode = {"graph": getattr(fn, "graph", True), "graph_updates": not hasattr(fn, "graph")}
    return options | mode | {name: x for name, x in shardings.items() if x is not None}


def _equinox_call(fn: Any, arguments: Arguments) -> BareCall:
    bound = fn._signature.bind(*arguments[0], **arguments[1])
    inner, arguments = _with_own_arrays(fn.__wrapped__, (bound.args, bound.kwargs))
    first = len(arguments[0]) - len(bound.args)
    donated = [x for x in by_key(arguments) if (fn.donate_first if x == first else fn.donate_rest)]
    options = {
        "donate_argnums": tuple(x for x in donated if isinstance(x, int)),
        "donate_argnames": tuple(x for x in donated if isinstance(x, str)),
        "compiler_options": dict(fn._cached._jit_info.compiler_options_kvs),
    }
    return _filtered(inner, arguments, options)


def _with_own_arrays(fn: Any, arguments: Arguments) -> tuple[Any, Arguments]:
    """Makes a model that is called an argument, so that it may be abstract."""
    args, kwargs = arguments
    if not arrays_in(fn):
        return fn, arguments

    def call(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        return model(*args, **kwargs)

    call.__name__ = type(fn).__name__
    return call, ((fn, *args), kwargs)


def _filtered(fn: Callable[..., Any], arguments: Arguments, options: dict[str, Any]) -> BareCall:
    """Makes all leaves but arrays static, as they are in a plain call and in `eqx.filter_jit`."""

    def hidden(tree: PyTree) -> Any:
        keep = lambda x: x if is_array(x) or is_nnx(x) else _Static(x)  # noqa: E731
        return jax.tree.map(keep, tree, is_leaf=is_nnx)

    @functools.wraps(fn, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = jax.tree.map(
            lambda x: x.value if isinstance(x, _Static) else x,
            (args, kwargs),
            is_leaf=lambda x: isinstance(x, _Static) or is_nnx(x),
        )
        return hidden(fn(*args, **kwargs))

    call.__name__ = name_of(fn)
    call.__signature__ = _signature(fn)  # type: ignore[attr-defined]
    return BareCall(call, hidden(arguments), options, holds_nnx(arguments))


def _signature(fn: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(fn)
    except ValueError:  # It is built in.
        return inspect.signature(lambda *args, **kwargs: None)


def _moved(options: dict[str, Any], target: str | None) -> dict[str, Any]:
    """Puts the shardings among a `jit`'s options on the same mesh of a target's devices."""

    def move(x: Any) -> Any:
        if not (target and isinstance(x, NamedSharding)):
            return x
        mesh = target_mesh(target, x.mesh.axis_sizes, x.mesh.axis_names, x.mesh.axis_types)
        return NamedSharding(mesh, x.spec, memory_kind=x.memory_kind)

    return {k: jax.tree.map(move, x) if k.endswith("_shardings") else x for k, x in options.items()}
