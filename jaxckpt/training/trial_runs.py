"""Runs compiled steps on a state of its own, so that the caller's arrays stay as they are."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxckpt.devices.shardings import moved_to
from jaxckpt.planning.tuning import TrialRuns, is_real, made_up
from jaxckpt.problem.executable import Executable
from jaxckpt.training.start import first_state
from jaxckpt.training.written_step import WrittenStep
from jaxckpt.types import Batch, Model, Value


def trial_runs(step: WrittenStep, model: Model, batch: Batch) -> TrialRuns:
    """Starts from a copy of `model` where that is real. `batch` is None if none is at hand."""
    state = _TrialState(step, model, batch)
    return TrialRuns(state, state.has_data)


class _TrialState:
    """Holds one state at a time, which each timed run replaces."""

    def __init__(self, step: WrittenStep, model: Model, batch: Batch) -> None:
        spec = step.spec
        self._step, self._given_batch = step, spec.batch if batch is None else batch
        self._model = spec.layout.adopt(model)[1:]
        self.has_data = all(map(is_real, jax.tree.leaves((self._model, self._given_batch))))
        self._state: Any = None
        self._batch: Batch = None
        self._on_host: tuple[int, ...] | None = None

    def __call__(self, executable: Executable) -> Callable[[], object]:
        if self._state is None or executable.plan.on_host != self._on_host:
            self._start(executable.plan.on_host)

        def run() -> object:
            assert executable.compiled is not None
            # A run that fails has used up the state, so the next one starts from a new one.
            state, self._state = self._state, None
            self._state, metrics = jax.block_until_ready(executable.compiled(state, self._batch))
            return self._state, metrics

        return run

    def _start(self, on_host: tuple[int, ...]) -> None:
        """Makes a new state and batch, with the state's leaves at `on_host` on the host."""
        spec, self._state, self._on_host = self._step.spec, None, on_host

        def shared(x: Value, like: Value) -> jax.Array:
            return moved_to(x, like) if is_real(x) else made_up(like)

        def own(x: Value, like: Value) -> jax.Array:
            return jnp.copy(moved_to(x, like)) if is_real(x) else made_up(like)

        with jax.set_mesh(None):
            self._batch = jax.tree.map(
                shared, self._given_batch, spec.placement.outside(spec.batch)
            )
            params, rest = jax.tree.map(own, self._model, (spec.params, spec.rest))
            key = jax.random.key(0)
        state = first_state(
            self._step, on_host, params, rest, key, donate=True, earlier=None, step=0
        )
        self._state = jax.block_until_ready(state)
