"""`jit`: a step of the user's own, compiled to fit a budget for each shape that it meets."""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh

from jaxckpt import checks
from jaxckpt.config import MemoryConfig
from jaxckpt.devices.placement import checked_mesh
from jaxckpt.errors import ConfigError
from jaxckpt.jitting.calls import JitSettings
from jaxckpt.jitting.jitted import Jitted
from jaxckpt.planning import stored
from jaxckpt.planning.tuning import tuning_seconds
from jaxckpt.problem.options import Options, pinned_strategy
from jaxckpt.recompute.strategies import CheckpointStrategy
from jaxckpt.report.train_plan import TrainPlan
from jaxckpt.rewrites.half.casting import half_type
from jaxckpt.types import PyTree

# What these would set belongs to the user's own step.
_NOT_OURS = {
    "compress_state": "Wrap the optimizer in jaxckpt.compress_state",
    "use_memory_pool": "Choose what is overwritten with donate_argnums=",
}


def jit(
    fn: Callable[..., Any] | None = None,
    /,
    *,
    memory: MemoryConfig | int | float | str | None,
    target: str | None = None,
    mesh: Mesh | None = None,
    strategy: CheckpointStrategy | str | None = None,
    batch_axis: PyTree = 0,
    precision: str | None = None,
    plan: TrainPlan | str | os.PathLike[str] | None = None,
    tune: bool | float = False,
    capture_grads: bool = False,
    **options: Any,
) -> Any:
    """Stands in for `jax.jit` and `nnx.jit`, and makes the whole function fit a memory budget.

    Each `jaxckpt.grad` and `jaxckpt.value_and_grad` in it is planned, or else the function
    itself if it has none. The results are those of `jax.jit`, up to rounding, random draws too. It
    plans wherever `jax.jit` would compile, as on the first call with each new shape.

    Examples:
        >>> import jax.numpy as jnp, jaxckpt
        >>> @jaxckpt.jit(memory="300KiB", donate_argnums=0)
        ... def train_step(w, x):
        ...     return w - 0.1 * jaxckpt.grad(lambda w: jnp.mean(jnp.tanh(x @ w) ** 2))(w)
        >>> w = train_step(jnp.ones((8, 512)), jnp.ones((256, 8)))
        >>> train_step.plan.peak_bytes <= 300 * 1024
        True

    Args:
        fn: The function. Without it, the result is a decorator.
        memory: The peak on each device, with the arguments and results: a size such as "20GiB",
            "auto" for what is free, a share of that such as "80%", "min" for the leanest plan,
            None for no limit, or a `MemoryConfig`. With its `max_host_bytes`, donated optimizer
            state may be moved to the host, and stay there.
        target: Hardware to compile for, such as "h100", "h100-8" or "v5e-8". If it is not
            attached, the step cannot be called: use `plan_for`.
        mesh: Devices over which the planner shards whatever the user has not, as it does on a
            `target` of several. Arguments are moved to the plan's `in_shardings`.
        strategy: What each gradient recomputes, in place of the planner's choice.
        batch_axis: The axis that holds the batch's rows. Like `jax.vmap`'s `in_axes`, it may be a
            tuple with an entry for each positional argument, and None for what has no rows.
        precision: "bfloat16" runs the matmuls of what is planned in that type.
        plan: An earlier plan, its JSON or a file, to apply to the first shapes without a search.
        tune: Time the best few plans for each shape, on copies of the donated arguments, and keep
            the fastest. A number is a limit in seconds, and True means 300.
        capture_grads: Whether to plan the plain `grad` and `value_and_grad` of JAX, NNX and
            Equinox too, in a function that you cannot edit. A gradient is out of reach if those
            names were looked up before the function ran, and the plan's notes then give its line.
        **options: The arguments of `jax.jit`, such as `static_argnums` and `donate_argnums`.

    Returns:
        A function with `plan`, the `TrainPlan` of its latest call, and `plan_for(*args, **kwargs)`,
        which plans for arguments that may be abstract, and without `tune` runs nothing. It also
        has `jax.jit`'s `trace`, `lower`, `eval_shape` and `clear_cache`.

    Raises:
        BudgetError: On a call, if nothing fits. Its `minimum_bytes` is a budget that does work.
    """
    config = memory if isinstance(memory, MemoryConfig) else MemoryConfig(memory)
    for name, remedy in _NOT_OURS.items():
        if getattr(config, name) != getattr(MemoryConfig(), name):
            raise ConfigError(f"MemoryConfig's {name} does not apply to jaxckpt.jit. {remedy}.")
    precision = None if precision is None else half_type(precision).name
    if precision == "float16":
        raise ConfigError(
            'precision="float16" needs a loss scale that lasts from step to step, which '
            'jaxckpt.jit has no place for. Use "bfloat16", or make_train_step.'
        )
    checks.flag("capture_grads", capture_grads)
    known = [*list(inspect.signature(jax.jit).parameters)[1:], "graph", "graph_updates"]
    if unknown := sorted(options.keys() - known):
        raise ConfigError(
            f"jit has no argument {unknown[0]!r}. Of JAX's it takes {', '.join(known)}."
        )
    if mesh is not None and "in_shardings" in options:
        raise ConfigError(
            "in_shardings places every argument, which leaves mesh= nothing to shard. Leave one of "
            "them out. The planner keeps the shardings that the arrays themselves have."
        )
    settings = JitSettings(
        memory=config,
        target=target,
        mesh=checked_mesh(mesh, target),
        options=Options(strategy=pinned_strategy(config, strategy, plan=plan)),
        batch_axis=batch_axis,
        precision=precision,
        tune=tuning_seconds(tune, plan),
        capture_grads=capture_grads,
    )
    wrap = functools.partial(Jitted, settings=settings, given=stored.read(plan), options=options)
    return wrap if fn is None else wrap(fn)
