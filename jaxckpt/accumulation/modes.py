"""Defines the ways to combine gradients: a sum, a mean and a weighted mean.

A mode only gives each gradient a coefficient, so all forms of accumulation share one arithmetic.
"""

import abc
import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt import checks
from jaxckpt.dicts import Alternative
from jaxckpt.errors import ConfigError
from jaxckpt.types import Value


class GcAccumulationMode(Alternative, abc.ABC):
    """A way to combine gradients. It is the base class of `Sum`, `Mean` and `WeightedMean`.

    Each mode is Σcg for some coefficients c, divided by Σc unless it is a sum.
    """

    _averages: ClassVar[bool] = True

    @abc.abstractmethod
    def _coefficient(self, index: Value, weight: Value) -> Any:
        """Returns the coefficient of the gradient that arrives at `index` with `weight`."""


@dataclasses.dataclass(frozen=True)
class Sum(GcAccumulationMode):
    """Adds the gradients. It suits a loss that is a sum over examples."""

    _kind: ClassVar[str] = "sum"
    _averages: ClassVar[bool] = False

    def _coefficient(self, index: Value, weight: Value) -> Any:
        return 1.0


@dataclasses.dataclass(frozen=True)
class Mean(GcAccumulationMode):
    """Averages the gradients. It equals the full batch's if all microbatches weigh the same."""

    _kind: ClassVar[str] = "mean"

    def _coefficient(self, index: Value, weight: Value) -> Any:
        return 1.0


@dataclasses.dataclass(frozen=True)
class WeightedMean(GcAccumulationMode):
    """Takes the weighted mean Σwg / Σw. With token counts as weights it equals the full batch's.

    Examples:
        >>> WeightedMean([1, 3])
        WeightedMean(weights=(1.0, 3.0))

    Attributes:
        weights: One weight for each gradient, in order of arrival. Fewer gradients use the
            matching prefix, and more are an error. With None, each gradient brings its own.
    """

    _kind: ClassVar[str] = "weighted_mean"
    weights: Sequence[float] | None = None

    def __post_init__(self) -> None:
        if self.weights is not None:
            object.__setattr__(self, "weights", _checked_weights(self.weights))

    def _coefficient(self, index: Value, weight: Value) -> Any:
        if self.weights is None:
            return weight
        if isinstance(index, int):
            return self.weights[index]
        return jnp.asarray(self.weights)[index]


_BY_NAME = {mode._kind: mode for mode in (Sum(), Mean(), WeightedMean())}


def parse_mode(mode: GcAccumulationMode | str) -> GcAccumulationMode:
    """Returns the mode that `mode` is or names, and refuses anything else."""
    if isinstance(mode, GcAccumulationMode):
        return mode
    if isinstance(mode, type) and issubclass(mode, GcAccumulationMode):
        raise ConfigError(f"mode must be an instance: write {mode.__name__}(), with the brackets.")
    checks.one_of("mode", mode, _BY_NAME)
    return _BY_NAME[mode]


def fixed_weights(mode: GcAccumulationMode) -> Sequence[float] | None:
    """Returns the weights that `mode` was built with, if any."""
    return mode.weights if isinstance(mode, WeightedMean) else None


def check_capacity(mode: GcAccumulationMode, count: int, cause: str) -> None:
    """Refuses `count` gradients if `mode` has weights for fewer. `cause` opens the message."""
    weights = fixed_weights(mode)
    if weights is not None and count > len(weights):
        raise ConfigError(
            f"{cause} needs {count} weights, but mode has {len(weights)}. Give WeightedMean one "
            "for each gradient, or use WeightedMean() and let each bring its own."
        )


def takes_weight(mode: GcAccumulationMode) -> bool:
    """Tells whether each gradient must bring its own weight."""
    return isinstance(mode, WeightedMean) and mode.weights is None


def check_weight(mode: GcAccumulationMode, weight: Value) -> None:
    """Refuses a call's `weight=` if it is missing, would go unused, or is not a count."""
    wanted = takes_weight(mode)
    if weight is None:
        if wanted:
            raise ConfigError(
                "WeightedMean() needs weight= with each gradient, such as its number of tokens. "
                "Pass it, or use Mean()."
            )
        return
    if not wanted:
        raise ConfigError(
            f"weight= has no effect with mode={mode}. Use mode=WeightedMean(), or leave it out."
        )
    if isinstance(weight, jax.core.Tracer):
        if weight.shape != ():
            raise ConfigError(f"weight must be a scalar, but it has shape {weight.shape}.")
        return
    number = _real_numbers(weight)
    if number is None or number.ndim != 0 or not 0 <= number < math.inf:
        raise ConfigError(f"weight must be one finite number of at least 0, not {weight!r}.")


def _real_numbers(value: Any) -> np.ndarray | None:
    """Returns `value` as an array of float64, or None unless it holds real numbers."""
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):
        return None
    real = array.dtype.kind in "biu" or jnp.issubdtype(array.dtype, jnp.floating)
    return array.astype(np.float64) if real else None


def _checked_weights(given: Any) -> tuple[float, ...]:
    array = _real_numbers(given)
    if array is None or array.ndim != 1 or array.size == 0:
        raise ConfigError(f"weights must be a non-empty sequence of numbers, not {given!r}.")
    weights = tuple(array.tolist())
    if not all(map(math.isfinite, weights)):
        raise ConfigError(f"weights must all be finite, not {weights}.")
    if not any(weights):
        raise ConfigError(f"weights {weights} sum to zero. Make at least one positive.")
    # Any prefix can end up as a divisor, and sums are held in float32.
    sums = zip(itertools.accumulate(weights), itertools.accumulate(map(abs, weights)), strict=True)
    for count, (total, magnitude) in enumerate(sums, start=1):
        if abs(total) < magnitude * np.finfo(np.float32).eps:
            raise ConfigError(
                f"The first {count} weights of {weights} sum to zero, so their mean is undefined. "
                "Use weights that do not cancel."
            )
    return weights
