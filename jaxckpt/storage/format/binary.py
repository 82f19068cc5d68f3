"""Stores the `bytes` in a step's `extra`, for which JSON has no type.

Each becomes base64 text, and a list of their paths tells them from the user's own strings.
"""

import base64
from collections.abc import Iterator
from typing import Any

from jaxckpt.storage.format.entries import TreePath


def as_text(data: bytes) -> str:
    """Encodes `data` in base64. It suits `json.dumps` as its `default`."""
    return base64.b64encode(data).decode()


def paths(value: Any, path: TreePath = ()) -> Iterator[TreePath]:
    """Yields the path of each `bytes` in nested dicts and lists."""
    if isinstance(value, bytes):
        yield path
    elif isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from paths(child, (*path, key))


def decode_at(value: Any, path: list[Any]) -> Any:
    """Turns the text at `path` back into `bytes`, in place, and returns `value`."""
    if not path:
        return base64.b64decode(value, validate=True)
    value[path[0]] = decode_at(value[path[0]], path[1:])
    return value
