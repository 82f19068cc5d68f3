"""Names the uses into which reports divide a step's memory."""

import enum
from typing import NamedTuple

import jax

from jaxckpt.models.paths import Path


class Use(enum.StrEnum):
    """What some bytes are for. The values are the keys of `TrainPlan.breakdown`."""

    PARAMETERS = "parameters"
    OPTIMIZER_STATE = "optimizer state"
    MODEL_STATE = "other model state"
    BATCH = "batch"
    OTHER_ARGUMENTS = "other arguments"
    SECOND_COPY = "second copy of the state"
    RESULTS = "results"
    CONSTANTS = "closed-over arrays"
    ACCUMULATOR = "accumulator"
    GRADIENTS = "gradients"
    ACTIVATIONS = "activations"
    PADDING = "padding"


class HeldArray(NamedTuple):
    """One abstract `array` among a step's arguments, in the device's memory."""

    path: Path
    use: Use
    array: jax.ShapeDtypeStruct
