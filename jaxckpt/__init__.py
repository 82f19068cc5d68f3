"""A Flax model and a memory budget in, the fastest training step that fits out."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxckpt.accumulation import GcAccumulationMode as GcAccumulationMode
    from jaxckpt.accumulation import GradientAccumulator as GradientAccumulator
    from jaxckpt.accumulation import Loss as Loss
    from jaxckpt.accumulation import Mean as Mean
    from jaxckpt.accumulation import Sum as Sum
    from jaxckpt.accumulation import WeightedMean as WeightedMean
    from jaxckpt.accumulation import accumulate as accumulate
    from jaxckpt.accumulation import microbatch_value_and_grad as microbatch_value_and_grad
    from jaxckpt.activations import CheckpointStrategy as CheckpointStrategy
    from jaxckpt.activations import Custom as Custom
    from jaxckpt.activations import MemoryBased as MemoryBased
    from jaxckpt.activations import RematPlan as RematPlan
    from jaxckpt.activations import SqrtStrategy as SqrtStrategy
    from jaxckpt.activations import Uniform as Uniform
    from jaxckpt.activations import explain as explain
    from jaxckpt.activations import remat as remat
    from jaxckpt.activations import tiled as tiled
    from jaxckpt.errors import BudgetError as BudgetError
    from jaxckpt.errors import CheckpointError as CheckpointError
    from jaxckpt.errors import ConfigError as ConfigError
    from jaxckpt.errors import CorruptCheckpointError as CorruptCheckpointError
    from jaxckpt.errors import JaxckptError as JaxckptError
    from jaxckpt.numerics import compress_state as compress_state
    from jaxckpt.storage import CheckpointConfig as CheckpointConfig
    from jaxckpt.storage import Checkpointer as Checkpointer
    from jaxckpt.storage import Restored as Restored
    from jaxckpt.training import MemoryConfig as MemoryConfig
    from jaxckpt.training import MemorySettings as MemorySettings
    from jaxckpt.training import TrainPlan as TrainPlan
    from jaxckpt.training import TrainState as TrainState
    from jaxckpt.training import TrainStep as TrainStep
    from jaxckpt.training import make_train_step as make_train_step
    from jaxckpt.training import recommend_settings as recommend_settings
    from jaxckpt.training import target_mesh as target_mesh

# Each name loads on first use, so `import jaxckpt` imports neither JAX nor Orbax.
_HOMES = {
    "accumulation": (
        "GcAccumulationMode",
        "GradientAccumulator",
        "Loss",
        "Mean",
        "Sum",
        "WeightedMean",
        "accumulate",
        "microbatch_value_and_grad",
    ),
    "activations": (
        "CheckpointStrategy",
        "Custom",
        "MemoryBased",
        "RematPlan",
        "SqrtStrategy",
        "Uniform",
        "explain",
        "remat",
        "tiled",
    ),
    "errors": (
        "BudgetError",
        "CheckpointError",
        "ConfigError",
        "CorruptCheckpointError",
        "JaxckptError",
    ),
    "numerics": ("compress_state",),
    "storage": ("CheckpointConfig", "Checkpointer", "Restored"),
    "training": (
        "MemoryConfig",
        "MemorySettings",
        "TrainPlan",
        "TrainState",
        "TrainStep",
        "make_train_step",
        "recommend_settings",
        "target_mesh",
    ),
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}

__all__ = sorted(_HOME_OF)


def __getattr__(name: str) -> Any:
    if name not in _HOME_OF:
        raise AttributeError(f"module 'jaxckpt' has no attribute {name!r}")
    value = getattr(importlib.import_module(f"jaxckpt.{_HOME_OF[name]}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return __all__
