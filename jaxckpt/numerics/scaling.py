"""Scales the loss dynamically, which keeps gradients inside float16's range.

Small gradients underflow in float16. So the backward pass starts from a large scale, and the
optimizer divides by it. A step that overflows is skipped, and halves the scale.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxckpt.numerics.inplace import UpdatedLeaf, update_and_store
from jaxckpt.optimizers import with_extra_args
from jaxckpt.types import PyTree

# Powers of two, so that scaling and unscaling round nothing. A summed loss can need less than 1.
MIN_SCALE, INITIAL_SCALE, MAX_SCALE = 2.0**-14, 2.0**15, 2.0**24
# More overflows in a row than there are halvings from the largest scale to the smallest.
HOPELESS_OVERFLOWS = 50
GROWTH_INTERVAL = 2000
Objective = Callable[..., tuple[jax.Array, Any]]


class LossScaleState(NamedTuple):
    """The state of `with_loss_scaling`.

    Attributes:
        loss_scale: What the next gradients must be multiplied by.
        good_steps: Steps since the scale last changed or overflowed.
        overflows: The current run of steps whose gradients were not finite; 0 after a good step.
        skipped: All such steps.
        inner_state: The wrapped optimizer's state.
    """

    loss_scale: jax.Array
    good_steps: jax.Array
    overflows: jax.Array
    skipped: jax.Array
    inner_state: PyTree


def with_loss_scaling(
    optimizer: optax.GradientTransformation,
) -> optax.GradientTransformationExtraArgs:
    """Wraps `optimizer` to take gradients that were multiplied by `state.loss_scale`.

    If any is not finite, the updates change no weight, the optimizer's state stays as it is and
    the scale halves. The scale doubles after `GROWTH_INTERVAL` good steps in a row.
    """
    inner = with_extra_args(optimizer)

    def init(params: PyTree) -> LossScaleState:
        return initial_scale_state(inner.init(params))

    def update(
        updates: PyTree, state: LossScaleState, params: PyTree = None, **extra: Any
    ) -> tuple[Any, LossScaleState]:
        finite = _all_finite(updates, state.loss_scale)
        before, structure = jax.tree.flatten(state.inner_state)

        def run(inner_state: PyTree) -> tuple[Any, Any]:
            return inner.update(unscale(updates, state), inner_state, params, **extra)

        def store(group: list[UpdatedLeaf]) -> list[tuple[Any, Any]]:
            [new] = group
            kept = jnp.where(finite, new.value, jnp.asarray(new.old, jax.typeof(new.value).dtype))
            return [(kept, kept)]

        alone = {i: (i,) for i in range(len(before))}
        updates, inner_state = update_and_store(run, before, structure, alone, store)
        # Adding -0.0 changes no bit, whereas 0.0 would turn a weight of -0.0 into 0.0.
        updates = jax.tree.map(lambda u: jnp.where(finite, u, -jnp.zeros_like(u)), updates)
        grows = finite & (state.good_steps + 1 >= GROWTH_INTERVAL)
        scale = state.loss_scale * jnp.where(finite, jnp.where(grows, 2.0, 1.0), 0.5)
        return updates, LossScaleState(
            loss_scale=jnp.clip(scale, MIN_SCALE, MAX_SCALE),
            good_steps=jnp.where(finite & ~grows, state.good_steps + 1, 0),
            overflows=jnp.where(finite, 0, optax.safe_increment(state.overflows)),
            skipped=jnp.where(finite, state.skipped, optax.safe_increment(state.skipped)),
            inner_state=inner_state,
        )

    return optax.GradientTransformationExtraArgs(init, update)


def initial_scale_state(inner_state: PyTree) -> LossScaleState:
    """Returns the initial state of `with_loss_scaling` around an optimizer's state."""
    # Separate arrays, as one buffer cannot be donated twice.
    good_steps, overflows, skipped = (jnp.zeros((), jnp.int32) for _ in range(3))
    scale = jnp.asarray(INITIAL_SCALE, jnp.float32)
    return LossScaleState(scale, good_steps, overflows, skipped, inner_state)


def scale_gradient(objective: Objective, scale: jax.Array) -> Objective:
    """Wraps `objective` to return the same `(value, extras)`, with `scale` times the gradient."""

    def scaled(*args: Any, **kwargs: Any) -> tuple[jax.Array, Any]:
        value, extras = objective(*args, **kwargs)
        wide = value.astype(jnp.promote_types(value.dtype, scale.dtype))
        return _steeper(wide, scale).astype(value.dtype), extras

    return scaled


@jax.custom_jvp
def _steeper(value: jax.Array, scale: jax.Array) -> jax.Array:
    """Returns `value` and scales its gradient. `optax.scale_gradient` takes no traced scale."""
    return value


_steeper.defjvps(lambda tangent, _, value, scale: tangent * scale, None)


def unscale(grads: PyTree, state: LossScaleState) -> Any:
    """Returns the true gradients, from those that were scaled for the next update of `state`."""
    inverse = 1 / state.loss_scale
    return jax.tree.map(lambda g: (g * inverse).astype(g.dtype), grads)


def _all_finite(grads: PyTree, scale: jax.Array) -> jax.Array:
    """Returns whether all gradients are finite. It tests their sums, to need no array of flags."""
    sums = (g.sum(dtype=jnp.promote_types(g.dtype, scale.dtype)) for g in jax.tree.leaves(grads))
    flags = (jnp.isfinite(total / scale) for total in sums)
    return functools.reduce(jnp.logical_and, flags, jnp.asarray(True))
