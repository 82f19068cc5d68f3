"""Checks and copies the `metrics` and `extra` that are saved beside a state."""

import json
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt.errors import ConfigError
from jaxckpt.storage.format.manifest import MAX_DEPTH

MAX_EXTRA_BYTES = 16 * 2**20


def copy_metrics(metrics: object) -> dict[str, float]:
    """Returns `metrics` as Python numbers."""
    if metrics is None:
        return {}
    if not isinstance(metrics, Mapping):
        raise ConfigError(f"metrics must map names to numbers, not be a {type(metrics).__name__}.")
    copied = {}
    for name, value in metrics.items():
        number = _python_scalar(value)
        if not isinstance(name, str) or not isinstance(number, int | float):
            raise ConfigError(
                f"metrics[{name!r}] must be one real number under a string name, not "
                f"{value!r:.80}. Other data can go into `extra` or the state."
            )
        copied[name] = number
    return copied


def copy_extra(extra: object) -> Any:
    """Returns `extra` as JSON data. Tuples become lists, and array scalars Python numbers."""
    copied = _copy_json(extra, "extra", 0)
    size = len(json.dumps(copied))
    if size > MAX_EXTRA_BYTES:
        raise ConfigError(
            f"extra takes {size} bytes as JSON, and the limit is {MAX_EXTRA_BYTES}. "
            "Put bulky data into the state, as arrays."
        )
    return copied


def require_one_extra(texts: list[str]) -> None:
    """Refuses an `extra` that differs between processes, as all would get the first one's back."""
    for index, text in enumerate(texts):
        if text != texts[0]:
            raise ConfigError(
                f"extra is {texts[0]:.80} on process 0, and {text:.80} on process {index}. It is "
                "saved once, so it must be the same on all. Put what differs into the state, as "
                "one array across the processes."
            )


def _copy_json(value: Any, where: str, depth: int) -> Any:
    """Copies `value` as JSON data. `where` is its place in `extra`, for messages."""
    if depth > MAX_DEPTH:
        raise ConfigError(f"extra is nested deeper than the limit of {MAX_DEPTH}. Flatten it.")
    if isinstance(value, Mapping):
        for key in value:
            if not isinstance(key, str):
                raise ConfigError(f"{where} has the key {key!r}, and JSON keys must be strings.")
        return {key: _copy_json(x, f"{where}[{key!r}]", depth + 1) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return [_copy_json(x, f"{where}[{index}]", depth + 1) for index, x in enumerate(value)]
    value = _python_scalar(value)
    is_finite = isinstance(value, float) and math.isfinite(value)
    if value is None or is_finite or isinstance(value, str | int):
        return value
    raise ConfigError(
        f"{where} is {value!r:.80}, which JSON cannot hold. Use strings, finite numbers, lists, "
        "dicts and None; arrays can go into the state."
    )


def _python_scalar(value: Any) -> Any:
    """Converts a concrete scalar array to a Python number, and returns anything else as it is."""
    if isinstance(value, jax.Array | np.ndarray | np.generic) and value.ndim == 0:
        is_number = jnp.issubdtype(value.dtype, jnp.number) or value.dtype == np.bool_
        if is_number and not isinstance(value, jax.core.Tracer):
            return value.item()
    return value
