"""Gradient accumulation that gives the full batch's result."""

from jaxckpt.accumulation.accumulator import GradientAccumulator
from jaxckpt.accumulation.loss import Loss
from jaxckpt.accumulation.microbatch import microbatch_value_and_grad
from jaxckpt.accumulation.modes import GcAccumulationMode, Mean, Sum, WeightedMean
from jaxckpt.accumulation.transform import accumulate

__all__ = [
    "GcAccumulationMode",
    "GradientAccumulator",
    "Loss",
    "Mean",
    "Sum",
    "WeightedMean",
    "accumulate",
    "microbatch_value_and_grad",
]
