"""Runs the user's optimizer, with the extra arguments that it asks for."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxckpt.accumulation.transform import AccumulateState, OfferedWeight
from jaxckpt.errors import ConfigError, JaxckptError
from jaxckpt.models.partition import Layout
from jaxckpt.models.paths import named_leaves, nest
from jaxckpt.types import Arrays, OptState, PyTree

# The batch's loss and its true gradients, at any parameters.
Evaluate = Callable[[Any], tuple[jax.Array, Any]]


@dataclasses.dataclass(frozen=True)
class Updater:
    """Applies an optimizer to parameters and gradients in nested dicts, as from `split_model`."""

    optimizer: optax.GradientTransformationExtraArgs
    layout: Layout

    def native(self, params: Arrays) -> Any:
        """Returns trained arrays in the form that the user's optax masks and labels expect."""
        return params if self.layout.kind == "nnx" else self.layout.gradients(params)

    def init(self, params: Arrays) -> Any:
        """Returns the optimizer's first state, in the types that it has after an update."""
        opt_state = self.optimizer.init(self.native(params))
        # An optimizer may widen its state in the first update. A compiled step needs one type.
        _, after = jax.eval_shape(self.without_loss, params, opt_state, params)
        return jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), opt_state, after)

    def state_like(self, params: Arrays) -> Any:
        """Returns the abstract state after an update, and traces the optimizer sparingly."""
        first = jax.eval_shape(lambda params: self.optimizer.init(self.native(params)), params)
        _, after = jax.eval_shape(self.without_loss, params, first, params)
        cast = jax.tree.map(
            lambda x, like: x.update(dtype=like.dtype, weak_type=False), first, after
        )
        if jax.tree.leaves(cast) != jax.tree.leaves(first):
            _, after = jax.eval_shape(self.without_loss, params, cast, params)
        return after

    def without_loss(self, grads: Arrays, opt_state: OptState, params: Arrays) -> tuple[Any, Any]:
        """Runs an update with a loss of zero, for a trace of the optimizer alone."""
        zero = jnp.zeros(())
        return self(grads, opt_state, params, zero, zero, grads, lambda at: (zero, at))

    def __call__(
        self,
        grads: Arrays,
        opt_state: OptState,
        params: Arrays,
        value: jax.Array,
        weight: jax.Array,
        unscaled: Arrays,
        evaluate: Evaluate,
    ) -> tuple[Any, Any]:
        """Returns the new parameters and state. `grads` have the loss scale, unlike `unscaled`."""
        native = self.native(params)
        extra: dict[str, Any] = {"value": value}
        if any(map(_accumulates, jax.tree.leaves(opt_state, _accumulates))):
            extra["weight"] = OfferedWeight(weight)
        line_search = {"grad": self.native(unscaled), "value_fn": self._value_fn(evaluate)}
        # Optax has no way to ask what an optimizer takes, and some refuse what they do not.
        for offered in (extra, extra | line_search):
            try:
                updates, state = self.optimizer.update(
                    self.native(grads), opt_state, native, **offered
                )
            except JaxckptError:
                raise
            except TypeError as error:
                if offered is not extra and "argument" in str(error):
                    raise ConfigError(
                        f"The optimizer cannot be run by the step: {error}. Its update is given "
                        f"the parameters and {', '.join(offered)}. Bind any other argument in a "
                        "wrapper of your own."
                    ) from error
                if "argument" not in str(error):
                    raise
            else:
                break
        return _nested(optax.apply_updates(native, updates)), state

    def _value_fn(self, evaluate: Evaluate) -> Callable[[Any], jax.Array]:
        """Returns the loss for a line search, with the planned passes as its gradient."""

        @jax.custom_jvp
        def value(params: Arrays) -> jax.Array:
            return evaluate(params)[0]

        @value.defjvp
        def _(primals: PyTree, tangents: PyTree) -> tuple[jax.Array, jax.Array]:
            loss, grads = evaluate(*primals)
            terms = jax.tree.map(
                lambda g, t: jnp.sum(g * t).real.astype(loss.dtype), grads, *tangents
            )
            return loss, optax.tree.sum(terms)

        return lambda native: value(_nested(native))


def _accumulates(state: PyTree) -> bool:
    return isinstance(state, AccumulateState)


def _nested(native: PyTree) -> Any:
    return nest((path, leaf) for path, leaf, _ in named_leaves(native))
