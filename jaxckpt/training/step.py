"""`TrainStep`: a compiled step, and the way to its first state."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt.accumulation.paths import named_leaves, show
from jaxckpt.errors import ConfigError
from jaxckpt.training.arithmetic import OverflowWatch
from jaxckpt.training.problem import Problem
from jaxckpt.training.report import TrainPlan
from jaxckpt.training.state import TrainState, assemble, take_apart


class TrainStep:
    """What `make_train_step` returns.

    Attributes:
        plan: Where the memory goes, what is recomputed, and why.
        compiled: The executable, which takes `(state, batch)`.
    """

    def __init__(self, problem: Problem, compiled: jax.stages.Compiled, plan: TrainPlan) -> None:
        self.plan, self.compiled = plan, compiled
        self._problem, self._layout = problem, problem.layout
        self._watch = OverflowWatch() if problem.arithmetic.scales_loss else None

    def init(self, model: Any, key: jax.Array) -> TrainState:
        """The state before the first step.

        It holds a copy of the model's arrays, as each step overwrites its state. Drop `model`
        afterwards to free them: they are not part of the planned peak.
        """
        problem = self._problem
        self._require_hardware()
        params, rest = self._layout.split(model)
        if any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves((params, rest))):
            raise ConfigError(
                "init needs a model with real arrays. An abstract one only serves to plan."
            )
        _check_like("model", (params, rest), (problem.params, problem.rest), skip=1)
        shardings = jax.tree.map(lambda x: x.sharding, problem.state)

        def fresh(*args: Any) -> TrainState:
            state = problem.initial_state(*args)
            # Even where the optimizer starts from the weights, each leaf gets a buffer of its own.
            return jax.tree.map(lambda x, like: jnp.array(x, like.dtype), state, problem.state)

        with jax.set_mesh(None):
            given = (params, rest, _typed(key, problem.key))
            placed = jax.tree.map(_placed, given, (problem.params, problem.rest, problem.key))
        with problem.placement.context():
            return jax.jit(fresh, out_shardings=shardings)(*placed)

    def __call__(self, state: TrainState, batch: Any) -> tuple[TrainState, dict[str, Any]]:
        """Takes one step. With `use_memory_pool`, the state passed in cannot be used again.

        Returns:
            The new state, and metrics: "loss"; "weight" and "aux" if the loss gave them;
            "gradients" with `return_gradients`; and under float16 "loss_scale" and "overflows",
            the number of steps in a row that were skipped.
        """
        self._require_hardware()
        if not isinstance(state, TrainState):
            raise ConfigError(
                f"step takes the TrainState from step.init, not a {type(state).__name__}."
            )
        if state._layout is not self._layout:  # From another step for the same model.
            state = assemble(self._layout, take_apart(state)[0])
        try:
            state, metrics = self.compiled(state, batch)
        except (TypeError, ValueError, RuntimeError) as error:
            self._diagnose(state, batch, error)
            raise
        if self._watch:
            self._watch.see(metrics["overflows"])
        return state, metrics

    def _require_hardware(self) -> None:
        placement = self._problem.placement
        if not placement.attached:
            raise ConfigError(
                f"This step was compiled for {self.plan.device} devices that are not attached, so "
                "it can only be inspected. Make the step again on that hardware, with plan= and "
                "this plan's to_json() to spare the search."
            )

    def _diagnose(self, state: TrainState, batch: Any, error: Exception) -> None:
        leaves = jax.tree.leaves((state, batch))
        if any(isinstance(x, jax.core.Tracer) for x in leaves):
            raise ConfigError(
                "step is compiled already. Call it outside jit, scan and grad."
            ) from error
        if any(isinstance(x, jax.Array) and x.is_deleted() for x in leaves):
            raise ConfigError(
                "This state was used up by an earlier step. Go on from the state that the step "
                "returned, or set MemoryConfig(use_memory_pool=False) to keep old states."
            ) from error
        _check_like("batch", batch, self._problem.batch)
        _check_like("state", state, self._problem.state)
        _check_shardings("batch", batch, self._problem.batch)
        _check_shardings("state", state, self._problem.state)


def _check_like(name: str, given: Any, planned: Any, skip: int = 0) -> None:
    def types(tree: Any) -> dict[str, str]:
        leaves = named_leaves(jax.eval_shape(lambda x: x, tree))
        return {show(path[skip:]): f"{x.dtype}{list(x.shape)}" for path, x, _ in leaves}

    have, want = types(given), types(planned)
    for path in want | have:
        if have.get(path) != want.get(path):
            advice = " Pad it to the planned shape," if name == "batch" else " Pass a matching one,"
            raise ConfigError(
                f"{name} has {have.get(path, 'nothing')} at {path}, but the step was planned for "
                f"{want.get(path, 'nothing')}.{advice} or make another step."
            )


def _check_shardings(name: str, given: Any, planned: Any) -> None:
    for (path, x, _), like in zip(named_leaves(given), jax.tree.leaves(planned), strict=True):
        if getattr(x, "committed", False) and not x.sharding.is_equivalent_to(
            like.sharding, x.ndim
        ):
            raise ConfigError(
                f"{name} has {x.sharding} at {show(path)}, but the step was planned for "
                f"{like.sharding}. Move it with jax.device_put, or make another step."
            )


def _placed(x: Any, like: Any) -> Any:
    if getattr(x, "sharding", None) == like.sharding:
        return x
    if not like.sharding.is_fully_addressable and getattr(x, "is_fully_addressable", True):
        # Each process has the whole array, and hands its own devices their shards.
        if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            data = _placed(jax.random.key_data(x), like)
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
        return jax.make_array_from_callback(x.shape, like.sharding, np.asarray(x).__getitem__)
    return jax.device_put(x, like.sharding)


def _typed(key: Any, like: Any) -> jax.Array:
    if getattr(key, "dtype", None) == jnp.uint32 and key.ndim == 1:
        key = jax.random.wrap_key_data(key)
    if getattr(key, "dtype", None) != like.dtype or key.shape:
        raise ConfigError(
            f"key must be one key of the default kind, as from jax.random.key(0), not {key!r}."
        )
    return key
