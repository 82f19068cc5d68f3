"""Recomputation of activations.

A call is traced to a program (`calls`, `jaxprs`) and described as plain data (`layers`,
`describe`). A strategy turns that into a recipe (`strategies`, `choices`, `solver`), and the
program is run again with one `jax.checkpoint` for each span of it (`rebuild`).
"""

from jaxckpt.activations.plan import RematPlan
from jaxckpt.activations.strategies import (
    CheckpointStrategy,
    Custom,
    MemoryBased,
    SqrtStrategy,
    Uniform,
)
from jaxckpt.activations.tiling import tiled
from jaxckpt.activations.transform import explain, remat

__all__ = [
    "CheckpointStrategy",
    "Custom",
    "MemoryBased",
    "RematPlan",
    "SqrtStrategy",
    "Uniform",
    "explain",
    "remat",
    "tiled",
]
