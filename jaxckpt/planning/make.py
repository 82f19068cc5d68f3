"""`make_train_step`: checks the request, plans, and compiles."""

import contextlib
import dataclasses
import math
import os
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import optax

from jaxckpt import checks
from jaxckpt.errors import ConfigError, JaxckptError
from jaxckpt.planning import stored as replay
from jaxckpt.planning.budget import resolve_budget
from jaxckpt.planning.candidates import Candidates
from jaxckpt.planning.config import MemoryConfig, MemorySettings
from jaxckpt.planning.progress import reporting
from jaxckpt.planning.refusal import over_budget
from jaxckpt.planning.report import TrainPlan, report
from jaxckpt.planning.search import Planner, Trial, try_compile
from jaxckpt.planning.step import Built, TrainStep
from jaxckpt.recompute.strategies import CheckpointStrategy, Uniform, as_strategy
from jaxckpt.recompute.transform import Layers, as_selectors
from jaxckpt.sizes import format_size
from jaxckpt.training.arithmetic import Arithmetic
from jaxckpt.training.problem import Decision, Problem

_UNLIMITED = MemoryConfig()


def make_train_step(
    loss_fn: Callable[..., Any],
    optimizer: optax.GradientTransformation,
    model: Any,
    batch: Any,
    *,
    memory: MemoryConfig = _UNLIMITED,
    settings: MemorySettings | None = None,
    strategy: CheckpointStrategy | str | None = None,
    microbatch_size: int | None = None,
    precision: str | None = None,
    target: str | None = None,
    return_gradients: bool = False,
    wrt: Any = None,
    layers: Layers = None,
    plan: TrainPlan | str | os.PathLike[str] | None = None,
) -> TrainStep:
    """Compiles the fastest training step that fits a memory budget.

    Recomputation and the microbatch size are chosen together, and the compiler confirms the peak.
    The batch is split only if the loss has a `weight` and the model updates no batch statistics.
    Planning runs nothing and allocates no array of the model's size. If the model or the batch is
    sharded on a mesh, so is the step, and the budget is for each device.

    Example:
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
            choice.
        precision: "bfloat16" or "float16" runs the products of a float32 model in that type.
        target: Hardware to compile for, which need not be attached: "h100", "a100-40gb", "l4",
            "h100-8", "v5e-8" and the like. The budget defaults to its usable memory.
        return_gradients: Add the gradients to the metrics, as "gradients".
        wrt: What to train: an NNX filter, or for other models a function of `(path, leaf)` or a
            tree of bools. By default `nnx.Param`, linen's "params", or all of a pytree.
        layers: As for `remat`.
        plan: An earlier plan, its JSON, or a file with that JSON, to apply without a search.

    Raises:
        BudgetError: Nothing fits. Its `minimum_bytes` is a budget that does work.
    """
    pins = _read_pins(memory, settings, strategy, microbatch_size, plan)
    arithmetic = Arithmetic(_precision(precision, settings), memory.compress_state)
    with _explained(), reporting():
        problem = Problem(
            loss_fn,
            optimizer,
            model,
            batch,
            wrt=wrt,
            selectors=as_selectors(layers),
            donate=memory.use_memory_pool,
            return_gradients=checks.flag("return_gradients", return_gradients),
            arithmetic=arithmetic,
            target=target,
            lazy=memory.lazy_gradients,
        )
        if settings and settings.use_mixed_precision and precision is None:
            problem = problem.in_half()
        decision, own = None, settings.max_memory_bytes if settings else 0
        if plan is not None:
            text = plan.to_json() if isinstance(plan, TrainPlan) else plan
            size, decision, own = replay.decode(text, problem)
            # Only the caller can have split a batch that the planner would not.
            pins = _Pins(
                size
                if decision is None or (size < problem.length and problem.unsplittable)
                else None
            )
        budget, notes = resolve_budget(
            memory.max_memory_bytes or own, problem.placement, lambda: problem.given_bytes
        )
        if settings:
            pins = _with_settings(settings, problem, budget)

    def build(problem: Problem, decision: Decision | None = None) -> Built:
        with _explained(), reporting() as progress:
            if decision is None:
                trial, compiles = _planned(problem, pins, budget, progress)
            else:
                progress("Compiling the given plan")
                trial, compiles = _replayed(decision, problem, budget), 1
            assert trial.compiled is not None
            return Built(problem, trial.compiled, report(problem, trial, budget, compiles, notes))

    return TrainStep(build(problem, decision), build)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    """Gives words to an assertion that fails in a library. One in the user's code is theirs."""
    try:
        yield
    except AssertionError as error:
        frame, line = list(traceback.walk_tb(error.__traceback__))[-1]
        module = frame.f_globals.get("__name__", "")
        if error.args or module.partition(".")[0] not in ("jax", "jaxckpt", "flax", "equinox"):
            raise
        raise JaxckptError(
            f"The step could not be built: an assertion failed in {module}, line {line}. If "
            "jax.jit(jax.grad(...)) runs this loss, leave out precision= or pin strategy= to find "
            "what it cannot bear, and report it with this traceback."
        ) from error


@dataclasses.dataclass(frozen=True)
class _Pins:
    size: int | None = None
    strategy: CheckpointStrategy | None = None
    recompute: bool = True


def _read_pins(memory: Any, settings: Any, strategy: Any, size: Any, plan: Any) -> _Pins:
    if not isinstance(memory, MemoryConfig):
        raise ConfigError(
            f'memory must be a MemoryConfig, as in MemoryConfig("2GiB"), not {memory!r}.'
        )
    if not isinstance(settings, MemorySettings | None):
        raise ConfigError(f"settings must be a MemorySettings, not {settings!r}.")
    if not isinstance(plan, TrainPlan | str | os.PathLike | None):
        raise ConfigError(f"plan must be a TrainPlan, its JSON or a path, not {plan!r}.")
    interval = memory.checkpoint_interval or None
    whole = {"plan": plan, "settings": settings}
    for subject, rivals in (
        ("what is recomputed", whole | {"strategy": strategy, "checkpoint_interval": interval}),
        ("the microbatch size", whole | {"microbatch_size": size}),
    ):
        given = [name for name, value in rivals.items() if value is not None]
        if len(given) > 1:
            raise ConfigError(f"{given[0]} and {given[1]} both set {subject}. Pass one of them.")
    strategy = Uniform(interval) if interval else strategy
    return _Pins(
        None if size is None else checks.whole_number("microbatch_size", size, minimum=1),
        None if strategy is None else as_strategy(strategy),
    )


def _precision(precision: str | None, settings: MemorySettings | None) -> str | None:
    if settings is None:
        return precision
    if precision is not None and not settings.use_mixed_precision:
        raise ConfigError(
            f"precision={precision!r} contradicts use_mixed_precision=False in settings. Change "
            "one of them."
        )
    return precision


def _with_settings(settings: MemorySettings, problem: Problem, budget: int) -> _Pins:
    size = min(settings.max_batch_size, problem.length)
    count = math.ceil(problem.length / size)
    if count != settings.gradient_accumulation:
        raise ConfigError(
            f"settings has gradient_accumulation={settings.gradient_accumulation}, but a batch of "
            f"{problem.length} at max_batch_size={settings.max_batch_size} makes {count}. Pass "
            "the whole batch, of the size that the settings are for."
        )
    every_layer = settings.use_gradient_checkpointing and not budget
    return _Pins(size, Uniform() if every_layer else None, settings.use_gradient_checkpointing)


def _planned(
    problem: Problem, pins: _Pins, budget: int, progress: Callable[[str], None]
) -> tuple[Trial, int]:
    candidates = Candidates(problem, pins.size, pins.strategy, pins.recompute)
    if not budget:
        progress("Compiling")
        trial = try_compile(problem, candidates.unsolved())
        if trial.compiled is None:
            raise ConfigError(
                f"The step needs {format_size(trial.peak)}, more than the device has. "
                'Set a budget, such as MemoryConfig("auto").'
            )
        return trial, 1
    planner = Planner(candidates, budget, progress)
    trial = planner.search()
    if not planner.fits(trial):
        raise over_budget(candidates, trial, budget)
    return trial, len(planner.trials)


def _replayed(decision: Decision, problem: Problem, budget: int) -> Trial:
    trial = try_compile(problem, decision)
    if trial.compiled is None or 0 < budget < trial.peak:
        raise ConfigError(
            f"plan needs {format_size(trial.peak)} here, and the budget is {format_size(budget)}. "
            "Raise max_memory_bytes, or leave plan= out to plan again."
        )
    return trial
