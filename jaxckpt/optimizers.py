"""Checks a user's optax optimizer and gives it one calling convention for the whole package."""

from typing import Any

import optax

from jaxckpt.errors import ConfigError


def with_extra_args(optimizer: Any) -> optax.GradientTransformationExtraArgs:
    """Returns `optimizer` in a form whose `update` takes any extra arguments, or refuses it."""
    if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
        raise ConfigError(
            "optimizer must be an optax transformation, like optax.adamw(1e-3), and this is of "
            f"type {type(optimizer).__name__}."
        )
    if isinstance(optimizer, optax.MultiSteps):
        return optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    return optax.with_extra_args_support(optimizer)
