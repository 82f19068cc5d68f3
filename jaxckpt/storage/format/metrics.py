"""Gives each of a step's metrics, which may be nested, one name such as "eval/loss"."""

from collections.abc import Iterator, Mapping
from typing import Any


def flatten(metrics: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yields each number in `metrics` with its keys, joined by slashes."""
    for name, value in metrics.items():
        if isinstance(value, Mapping):
            yield from ((f"{name}/{below}", number) for below, number in flatten(value))
        else:
            yield name, value
