"""Checks single settings, so that every part refuses bad values in the same words."""

import numbers
from collections.abc import Collection

from jaxckpt.errors import ConfigError


def whole_number(name: str, value: object, *, minimum: int) -> int:
    """Returns `value` as an int, or refuses it under the setting's `name`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ConfigError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    return int(value)


def flag(name: str, value: object) -> bool:
    """Returns `value` if it is a bool. Strings are refused, as "false" would count as true."""
    if not isinstance(value, bool):
        raise ConfigError(f"{name} must be True or False, not {value!r}.")
    return value


def loss_function(loss_fn: object) -> None:
    """Refuses a `loss_fn` that cannot be called."""
    if not callable(loss_fn):
        raise ConfigError(f"loss_fn must be a function of (model, batch, key), not {loss_fn!r}.")


def one_of(name: str, value: object, choices: Collection[object]) -> None:
    """Refuses a `value` that is not among `choices`, and lists them."""
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        listed = ", ".join(repr(choice) for choice in choices)
        raise ConfigError(f"{name} must be one of {listed}, not {value!r}.")
