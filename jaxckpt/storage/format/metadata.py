"""Checks and copies the `metrics` and `extra` that are saved beside a state."""

import collections
import json
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt.errors import ConfigError
from jaxckpt.storage.format import binary
from jaxckpt.storage.format.manifest import MAX_DEPTH
from jaxckpt.storage.format.metrics import flatten

MAX_EXTRA_BYTES = 16 * 2**20


def copy_metrics(metrics: object) -> dict[str, Any]:
    """Returns `metrics` as Python numbers, in dicts that are nested as they were."""
    if metrics is None:
        return {}
    if not isinstance(metrics, Mapping):
        raise ConfigError(f"metrics must map names to numbers, not be a {type(metrics).__name__}.")
    copied = _copy_numbers(metrics, "metrics", 1)
    for name, count in collections.Counter(name for name, _ in flatten(copied)).items():
        if count > 1:
            raise ConfigError(f"Two metrics are both called {name!r}. Rename one.")
    return copied


def copy_extra(extra: object) -> Any:
    """Returns `extra` as JSON data and bytes. Tuples become lists, and array scalars numbers."""
    copied = _copy_json(extra, "extra", 0)
    size = len(json.dumps(copied, default=binary.as_text))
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


def _copy_numbers(metrics: Mapping[Any, Any], where: str, depth: int) -> dict[str, Any]:
    """Copies one level of the metrics. `where` is its place among them, for messages."""
    if depth > MAX_DEPTH:
        raise ConfigError(f"metrics are nested deeper than the limit of {MAX_DEPTH}. Flatten them.")
    copied = {}
    for name, value in metrics.items():
        place = f"{where}[{name!r}]"
        is_group = isinstance(value, Mapping)
        copied[name] = _copy_numbers(value, place, depth + 1) if is_group else _python_scalar(value)
        if not isinstance(name, str) or not isinstance(copied[name], dict | int | float):
            raise ConfigError(
                f"{place} must be one real number, or a dict of them, under a string name, not "
                f"{value!r:.80}. Other data can go into `extra` or the state."
            )
    return copied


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
    if value is None or is_finite or isinstance(value, str | bytes | int):
        return value
    raise ConfigError(
        f"{where} is {value!r:.80}, which JSON cannot hold. Use strings, bytes, finite numbers, "
        "lists, dicts and None; arrays can go into the state."
    )


def _python_scalar(value: Any) -> Any:
    """Converts a concrete scalar array to a Python number, and returns anything else as it is."""
    if isinstance(value, jax.Array | np.ndarray | np.generic) and value.ndim == 0:
        is_number = jnp.issubdtype(value.dtype, jnp.number) or value.dtype == np.bool_
        if is_number and not isinstance(value, jax.core.Tracer):
            return value.item()
    return value
