"""Checkpoints on disk: steps in Orbax's format, made safe to rely on.

`manifest`, `folder` and what they import need neither JAX nor Orbax, so that listing and verifying
steps starts at once.
"""

import importlib
from typing import TYPE_CHECKING, Any

from jaxckpt.storage.config import CheckpointConfig

if TYPE_CHECKING:
    from jaxckpt.storage.checkpointer import Checkpointer, Restored

__all__ = ["CheckpointConfig", "Checkpointer", "Restored"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("jaxckpt.storage.checkpointer"), name)
