"""A Flax model and a memory budget in, the fastest training step that fits out."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxckpt.accumulation.accumulator import GradientAccumulator as GradientAccumulator
    from jaxckpt.accumulation.loss import Loss as Loss
    from jaxckpt.accumulation.microbatch import (
        microbatch_value_and_grad as microbatch_value_and_grad,
    )
    from jaxckpt.accumulation.modes import GcAccumulationMode as GcAccumulationMode
    from jaxckpt.accumulation.modes import Mean as Mean
    from jaxckpt.accumulation.modes import Sum as Sum
    from jaxckpt.accumulation.modes import WeightedMean as WeightedMean
    from jaxckpt.accumulation.transform import accumulate as accumulate
    from jaxckpt.config import MemoryConfig as MemoryConfig
    from jaxckpt.config import MemorySettings as MemorySettings
    from jaxckpt.devices.targets import target_mesh as target_mesh
    from jaxckpt.errors import BudgetError as BudgetError
    from jaxckpt.errors import CheckpointError as CheckpointError
    from jaxckpt.errors import ConfigError as ConfigError
    from jaxckpt.errors import CorruptCheckpointError as CorruptCheckpointError
    from jaxckpt.errors import JaxckptError as JaxckptError
    from jaxckpt.jitting.gradients import grad as grad
    from jaxckpt.jitting.gradients import value_and_grad as value_and_grad
    from jaxckpt.jitting.jit import jit as jit
    from jaxckpt.numerics.compression import compress_state as compress_state
    from jaxckpt.profiling.profile import profile as profile
    from jaxckpt.profiling.report import Profile as Profile
    from jaxckpt.recompute.report import RematPlan as RematPlan
    from jaxckpt.recompute.strategies import CheckpointStrategy as CheckpointStrategy
    from jaxckpt.recompute.strategies import Custom as Custom
    from jaxckpt.recompute.strategies import MemoryBased as MemoryBased
    from jaxckpt.recompute.strategies import SqrtStrategy as SqrtStrategy
    from jaxckpt.recompute.strategies import Uniform as Uniform
    from jaxckpt.recompute.tiling import tiled as tiled
    from jaxckpt.recompute.transform import explain as explain
    from jaxckpt.recompute.transform import remat as remat
    from jaxckpt.report.train_plan import TrainPlan as TrainPlan
    from jaxckpt.storage.checkpointer import Checkpointer as Checkpointer
    from jaxckpt.storage.checkpointer import Restored as Restored
    from jaxckpt.storage.config import CheckpointConfig as CheckpointConfig
    from jaxckpt.storage.weights.exporting import export_weights as export_weights
    from jaxckpt.storage.weights.importing import import_weights as import_weights
    from jaxckpt.trainers.attach import attach as attach
    from jaxckpt.training.make import make_train_step as make_train_step
    from jaxckpt.training.recommend import recommend_settings as recommend_settings
    from jaxckpt.training.state import TrainState as TrainState
    from jaxckpt.training.train_step import TrainStep as TrainStep

# Each name loads on first use, so `import jaxckpt` imports neither JAX nor Orbax.
_HOMES = {
    "accumulation.accumulator": "GradientAccumulator",
    "accumulation.loss": "Loss",
    "accumulation.microbatch": "microbatch_value_and_grad",
    "accumulation.modes": "GcAccumulationMode Mean Sum WeightedMean",
    "accumulation.transform": "accumulate",
    "devices.targets": "target_mesh",
    "errors": "BudgetError CheckpointError ConfigError CorruptCheckpointError JaxckptError",
    "jitting.gradients": "grad value_and_grad",
    "jitting.jit": "jit",
    "numerics.compression": "compress_state",
    "config": "MemoryConfig MemorySettings",
    "trainers.attach": "attach",
    "training.make": "make_train_step",
    "training.recommend": "recommend_settings",
    "report.train_plan": "TrainPlan",
    "training.train_step": "TrainStep",
    "profiling.profile": "profile",
    "profiling.report": "Profile",
    "recompute.report": "RematPlan",
    "recompute.strategies": "CheckpointStrategy Custom MemoryBased SqrtStrategy Uniform",
    "recompute.tiling": "tiled",
    "recompute.transform": "explain remat",
    "storage.checkpointer": "Checkpointer Restored",
    "storage.config": "CheckpointConfig",
    "storage.weights.exporting": "export_weights",
    "storage.weights.importing": "import_weights",
    "training.state": "TrainState",
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names.split()}

__all__ = sorted(_HOME_OF)


def __getattr__(name: str) -> Any:
    if name not in _HOME_OF:
        raise AttributeError(f"module 'jaxckpt' has no attribute {name!r}")
    value = getattr(importlib.import_module(f"jaxckpt.{_HOME_OF[name]}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return __all__
