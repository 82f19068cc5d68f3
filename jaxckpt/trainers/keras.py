"""Plans the steps of a Keras 3 model on JAX.

Keras jits `train_step` with a `jit` that it bound at import. So it is asked to build its function
without one, around a step that is jitted already. With `steps_per_execution` it then calls that
step once for each batch, where it might otherwise scan over them.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import jax

from jaxckpt.errors import ConfigError
from jaxckpt.jitting.jitted import Jitted
from jaxckpt.trainers.attachment import Attachment, overriding

# Lists of a model's variables, in the order of a step's state.
_Groups = list[list[Any]]


class KerasAttachment(Attachment):
    """A memory budget on `fit`, `evaluate`, `train_on_batch` and `test_on_batch`."""

    def __init__(self, model: Any, options: dict[str, Any]) -> None:
        keras = importlib.import_module("keras")
        if (backend := keras.backend.backend()) != "jax":
            raise ConfigError(
                f"attach needs Keras 3 on JAX, and this Keras runs on {backend}. Set "
                "KERAS_BACKEND=jax before Keras is imported."
            )
        if getattr(keras.config, "is_nnx_enabled", bool)():
            raise ConfigError(
                "attach cannot reach the steps of Keras in its NNX mode. Unset KERAS_NNX_ENABLED, "
                "or train the model in a step of your own under jaxckpt.jit."
            )
        self._distribution = keras.distribution.distribution
        super().__init__(model, options)

    def _overrides(self) -> dict[str, Callable[..., Any]]:
        model = self._trainer
        return {
            "make_train_function": functools.partial(self._make_train, model.make_train_function),
            "make_test_function": functools.partial(self._make_test, model.make_test_function),
        }

    def _forget_steps(self) -> None:
        self._trainer.train_function = self._trainer.test_function = None

    def _make_train(self, make: Callable[..., None], force: bool = False) -> None:
        model = self._trainer
        if force or model.train_function is None:
            groups = self._groups(model.optimizer.variables)
            self._train = self._jit_training(model.train_step, **self._as_keras_jits(groups))
            self._build(make, train_step=functools.partial(_run, self._train, groups))

    def _make_test(self, make: Callable[..., None], force: bool = False) -> None:
        model = self._trainer
        if not (force or model.test_function is None):
            return
        groups = self._groups()
        self._eval = planned = self._jit_forward(model.test_step, **self._as_keras_jits(groups))

        def step(state: Any, data: Any) -> Any:
            # `fit` puts the optimizer's state back into its variables before it evaluates.
            idle = [x.value for x in model.optimizer.variables] if model.optimizer else []
            # With `use_ema`, `fit` ends by making the averages the weights, which a step donates.
            donated = set(map(id, arrays := jax.tree.leaves(state)))
            held = self._held((x for x in idle if id(x) not in donated), beside=arrays[0])
            return _run(planned, groups, state, data, held=held)

        self._build(make, test_step=step)

    def _groups(self, *of_optimizer: list[Any]) -> _Groups:
        model = self._trainer
        weights = model.trainable_variables, model.non_trainable_variables
        return [*weights, *of_optimizer, model.metrics_variables]

    def _as_keras_jits(self, groups: _Groups) -> dict[str, Any]:
        """Returns the options that Keras gives to `jax.jit`, for a step with this state."""
        if self._distribution() is None:
            return {"donate_argnums": 0}
        shardings = tuple([x.value.sharding for x in group] for group in groups)
        return {"donate_argnums": 0, "out_shardings": (None, shardings)}

    def _build(self, make: Callable[..., None], **step: Callable[..., Any]) -> None:
        """Has Keras make its function over an iterator of batches, around our step."""
        model = self._trainer
        if model.run_eagerly or not model.jit_compile:
            raise ConfigError(
                "A memory budget needs a compiled step, and this model has run_eagerly=True or "
                "jit_compile=False. Compile it with jit_compile=True, or call detach()."
            )
        model.jit_compile = False
        try:
            with overriding(model, **step):
                make(force=True)
        finally:
            model.jit_compile = True


def _run(step: Jitted, groups: _Groups, state: Any, data: Any, **held: Any) -> Any:
    """Calls a step. If it fails before it runs, as for a `BudgetError`, the model stays whole."""
    try:
        return step(state, data, **held)
    except BaseException:
        # Keras has emptied its variables into `state`, and refills them only from a step's result.
        if not any(x.is_deleted() for x in jax.tree.leaves(state) if isinstance(x, jax.Array)):
            for variables, values in zip(groups, state, strict=True):
                for variable, value in zip(variables, values, strict=False):
                    variable.assign(value)
        raise
