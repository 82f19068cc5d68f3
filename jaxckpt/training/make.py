"""`make_train_step`, which checks its arguments, writes the step and hands it to the planner."""

import dataclasses
import functools
import math
import os

import jax
import optax
from jax.sharding import Mesh

from jaxckpt import checks
from jaxckpt.config import MemoryConfig, MemorySettings
from jaxckpt.devices.placement import meshes_to_try
from jaxckpt.errors import ConfigError
from jaxckpt.fallbacks import first_that_works
from jaxckpt.planning import old_formats, stored
from jaxckpt.planning.budget import resolve_limits
from jaxckpt.planning.planner import Planned, plan_step
from jaxckpt.planning.progress import reporting
from jaxckpt.planning.refusal import explained
from jaxckpt.planning.tuning import tuning_seconds
from jaxckpt.problem.options import Options, pinned_strategy, require_one
from jaxckpt.recompute.strategies import CheckpointStrategy, Uniform
from jaxckpt.recompute.transform import Layers, as_selectors
from jaxckpt.report.train_plan import TrainPlan
from jaxckpt.training.arithmetic import Arithmetic
from jaxckpt.training.spec import specify
from jaxckpt.training.train_step import TrainStep
from jaxckpt.training.trial_runs import trial_runs
from jaxckpt.training.written_step import WrittenStep
from jaxckpt.types import Batch, LossFn, Model, PyTree, Wrt

_UNLIMITED = MemoryConfig()


def make_train_step(
    loss_fn: LossFn,
    optimizer: optax.GradientTransformation,
    model: Model,
    batch: Batch,
    *,
    memory: MemoryConfig = _UNLIMITED,
    settings: MemorySettings | None = None,
    strategy: CheckpointStrategy | str | None = None,
    microbatch_size: int | None = None,
    precision: str | None = None,
    target: str | None = None,
    mesh: Mesh | None = None,
    return_gradients: bool = False,
    wrt: Wrt = None,
    layers: Layers = None,
    batch_axis: PyTree = 0,
    plan: TrainPlan | str | os.PathLike[str] | None = None,
    tune: bool | float = False,
) -> TrainStep:
    """Compiles the fastest training step that fits a memory budget.

    Recomputation, tiles of large regions such as attention, and the microbatch size are chosen
    together, and the compiler confirms the peak. Whatever is chosen, the loss, its gradient and
    `aux` are the plain step's, and so are its random draws. Without `tune`, planning never runs the
    model, and allocates no array of its size. If the model or the batch is sharded on a mesh, so is
    the step, and the budget is for each device.

    Examples:
        >>> import jax, jax.numpy as jnp, optax, jaxckpt
        >>> def loss_fn(w, batch, key):
        ...     return jaxckpt.Loss(jnp.mean(jnp.tanh(batch @ w) ** 2), weight=len(batch))
        >>> w, batch = jnp.ones((8, 512)), jnp.ones((256, 8))
        >>> memory = jaxckpt.MemoryConfig("300KiB")
        >>> step = make_train_step(loss_fn, optax.sgd(0.1), w, batch, memory=memory)
        >>> step.plan.peak_bytes <= 300 * 1024
        True
        >>> state, metrics = step(step.init(w, jax.random.key(0)), batch)

    Args:
        loss_fn: `loss_fn(model, batch, key)`, which returns a `Loss` or a scalar.
        optimizer: An optax transformation. It is also given the loss, as `value=`.
        model: An NNX module, linen variables or any pytree. It may be abstract.
        batch: A pytree of arrays with one row for each example. It may be abstract.
        memory: The budget, and the ways to save memory that are allowed.
        settings: Decisions to apply, as from `recommend_settings`.
        strategy: What to recompute, in place of the planner's choice.
        microbatch_size: The examples in a microbatch on all devices, in place of the planner's
            choice. The loss then runs on each alone, with a warning if that may change the result.
        precision: "bfloat16" or "float16" runs the matmuls of a float32 model in that type.
        target: Hardware to compile for, which need not be attached: "h100", "a100-40gb", "l4",
            "h100-8", "v5e-8" and the like. The budget defaults to its usable memory.
        mesh: Devices over which the planner shards whatever the user has not: rows or tokens,
            and if need be the optimizer's state and the weights. It also does that on a `target`
            of several devices.
        return_gradients: Add the gradients to the metrics, as "gradients".
        wrt: What to train: an NNX filter, or for other models a function of `(path, leaf)` or a
            tree of bools. By default `nnx.Param`, linen's "params", or all of a pytree.
        layers: As for `remat`.
        batch_axis: The axis that holds the batch's rows, or a prefix of its tree with one for each
            part, and None for what has no rows, such as a shared table.
        plan: An earlier plan, its JSON, or a file with that JSON, to apply without a search.
        tune: Time the best few plans on the attached devices, on a copy of the state, and keep the
            fastest. A number is a limit in seconds, and True means 300. With no budget it takes
            "auto".

    Raises:
        BudgetError: Nothing fits. Its `minimum_bytes` is a budget that does work.
    """
    if not isinstance(memory, MemoryConfig):
        raise ConfigError(
            f'memory must be a MemoryConfig, as in MemoryConfig("2GiB"), not {memory!r}.'
        )
    if not isinstance(settings, MemorySettings | None):
        raise ConfigError(f"settings must be a MemorySettings, not {settings!r}.")
    if settings and precision is not None and not settings.use_mixed_precision:
        raise ConfigError(
            f"precision={precision!r} contradicts use_mixed_precision=False in settings. Change "
            "one of them."
        )
    options = Options(strategy=pinned_strategy(memory, strategy, plan=plan, settings=settings))
    require_one(
        "the microbatch size", plan=plan, settings=settings, microbatch_size=microbatch_size
    )
    if microbatch_size is not None:
        microbatch_size = checks.whole_number("microbatch_size", microbatch_size, minimum=1)
    seconds, data = tuning_seconds(tune, plan), stored.read(plan)
    bits = 8 if memory.compress_state is True else int(memory.compress_state)

    def written(mesh: Mesh | None) -> WrittenStep:
        spec = dataclasses.replace(
            specify(loss_fn, optimizer, model, batch, wrt, target, batch_axis, mesh),
            arithmetic=Arithmetic(precision, bits),
            layers=as_selectors(layers),
            donate=memory.use_memory_pool,
            return_gradients=checks.flag("return_gradients", return_gradients),
            lazy=memory.lazy_gradients,
        )
        is_half = settings and settings.use_mixed_precision and precision is None
        step = WrittenStep(spec.in_half() if is_half else spec)
        if mesh is not None:
            _ = step.traceable.gradient.program  # This raises if the loss needs another mesh.
        return step

    with explained(), reporting():
        meshes = meshes_to_try(mesh, jax.tree.leaves((model, batch)))
        step = first_that_works([functools.partial(written, x) for x in meshes])
        given = old_formats.load(data, step) if data else None
        fallback = (
            given.limits if given else MemoryConfig(settings.max_memory_bytes if settings else 0)
        )
        limits = resolve_limits(step.traceable, memory, fallback, seconds)
    options = dataclasses.replace(
        options, microbatch_size=given.pinned_size if given else microbatch_size
    )
    if settings:
        options = _options_from(settings, step.gradient.length, limits.budgets[0].size)

    def planned(
        step: WrittenStep,
        model: Model,
        batch: Batch,
        options: Options,
        given: stored.StoredPlan | None = None,
    ) -> Planned:
        runs = functools.partial(trial_runs, model=model, batch=batch)
        result = plan_step(step, limits, options, runs, given)
        # Without a search nothing is estimated yet, which is slow.
        if (result.budget.size or step.layers) and not result.is_cached:
            result.report()
        return result

    first = planned(step, model, batch, options, given)
    # Plans for other shapes must leave the state where the first one has it.
    main = first.executable.plan
    options = dataclasses.replace(
        options, on_host=main.on_host, model_layout=main.step.layout.of_model
    )
    return TrainStep(first, functools.partial(planned, options=options))


def _options_from(settings: MemorySettings, length: int, budget: int) -> Options:
    """Returns the decisions that `settings` pin, for a batch of `length` rows."""
    size = min(settings.max_batch_size, length)
    count = math.ceil(length / size)
    if count != settings.gradient_accumulation:
        raise ConfigError(
            f"settings has gradient_accumulation={settings.gradient_accumulation}, but a batch of "
            f"{length} at max_batch_size={settings.max_batch_size} makes {count}. Pass "
            "the whole batch, of the size that the settings are for."
        )
    every_layer = settings.use_gradient_checkpointing and not budget
    return Options(
        microbatch_size=size,
        strategy=Uniform() if every_layer else None,
        recompute=settings.use_gradient_checkpointing,
        independent_rows=True,
    )
