"""The training step: plans recomputation and microbatches for a budget, and compiles."""

from jaxckpt.training.build import make_train_step
from jaxckpt.training.config import MemoryConfig, MemorySettings
from jaxckpt.training.recommend import recommend_settings
from jaxckpt.training.report import TrainPlan
from jaxckpt.training.state import TrainState
from jaxckpt.training.step import TrainStep
from jaxckpt.training.targets import target_mesh

__all__ = [
    "MemoryConfig",
    "MemorySettings",
    "TrainPlan",
    "TrainState",
    "TrainStep",
    "make_train_step",
    "recommend_settings",
    "target_mesh",
]
