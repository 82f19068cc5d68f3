"""Gradient accumulation that gives the full batch's result."""

from jaxckpt.accumulation.loss import Loss
from jaxckpt.accumulation.microbatch import microbatch_value_and_grad
from jaxckpt.accumulation.modes import GcAccumulationMode, Mean, Sum, WeightedMean

__all__ = [
    "GcAccumulationMode",
    "Loss",
    "Mean",
    "Sum",
    "WeightedMean",
    "microbatch_value_and_grad",
]
