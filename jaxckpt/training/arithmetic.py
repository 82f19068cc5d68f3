"""The changes to a step's arithmetic that the caller asked for: half precision and small state."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxckpt.callers import warn
from jaxckpt.devices.shardings import constrain
from jaxckpt.numerics import scaling
from jaxckpt.numerics.compression import compress_state, compressed
from jaxckpt.optimizers import with_extra_args
from jaxckpt.rewrites.half.casting import half_type
from jaxckpt.types import Arrays, OptState, Value

_STEPS_BETWEEN_LOOKS = 16


@dataclasses.dataclass(frozen=True)
class Arithmetic:
    """The precision of the loss's matmuls, and the `bits` of the optimizer's moments, or 0."""

    precision: str | None = None
    bits: int = 0

    def __post_init__(self) -> None:
        if self.precision is not None:
            object.__setattr__(self, "precision", half_type(self.precision).name)

    @property
    def scales_loss(self) -> bool:
        """Whether gradients need a loss scale, as they would underflow in float16."""
        return self.precision == "float16"

    def optimizer(self, optimizer: Any) -> optax.GradientTransformationExtraArgs:
        """Wraps the user's optimizer in the compression and the loss scaling that are asked for."""
        optimizer = with_extra_args(optimizer)
        optimizer = compress_state(optimizer, bits=self.bits) if self.bits else optimizer
        return scaling.with_loss_scaling(optimizer) if self.scales_loss else optimizer

    def wrapped(self, opt_state: OptState) -> OptState:
        """Converts the state of the user's own optimizer to that of the wrapped one."""
        opt_state = compressed(opt_state, self.bits) if self.bits else opt_state
        return scaling.initial_scale_state(opt_state) if self.scales_loss else opt_state

    def scaled(self, objective: Callable[..., Any], opt_state: OptState) -> Callable[..., Any]:
        """Wraps `objective` so that its gradient has the loss scale of `opt_state`."""
        if not self.scales_loss:
            return objective

        def scaled(*args: Any) -> Any:
            # A replica may run on a mesh of its own.
            scale = constrain(opt_state.loss_scale, jax.sharding.PartitionSpec())
            return scaling.scale_gradient(objective, scale)(*args)

        return scaled

    def loss_scale(self, opt_state: OptState) -> jax.Array | float:
        return opt_state.loss_scale if self.scales_loss else 1.0

    def unscaled(self, grads: Arrays, opt_state: OptState) -> Any:
        return scaling.unscale(grads, opt_state) if self.scales_loss else grads

    def model_state(self, before: Any, after: Any, opt_state: OptState) -> Any:
        """Returns the untrained arrays `after` a step, or those from `before` if it was skipped."""
        if not self.scales_loss:
            return after

        def sound(old: Value, new: Value) -> Any:
            if new is old or not jnp.issubdtype(new.dtype, jnp.inexact):
                return new
            return jnp.where(opt_state.overflows > 0, old, new)

        return jax.tree.map(sound, before, after)

    def metrics(self, opt_state: OptState) -> dict[str, Any]:
        if not self.scales_loss:
            return {}
        return {"loss_scale": opt_state.loss_scale, "overflows": opt_state.overflows}


class OverflowWatch:
    """Warns when every step overflows. It reads old counts, so that the loop need not wait."""

    def __init__(self) -> None:
        self._steps, self._warned = 0, False
        self._earlier: Any = 0

    def see(self, overflows: jax.Array) -> None:
        """Takes the count of consecutive overflows from one step's metrics."""
        self._steps += 1
        if self._steps % _STEPS_BETWEEN_LOOKS:
            return
        count, self._earlier = int(self._earlier), overflows
        hopeless = count >= scaling.HOPELESS_OVERFLOWS
        if hopeless and not self._warned:
            warn(
                f"The gradients were not finite for {count} steps in a row, even at the smallest "
                "loss scale, so the model is not training. The forward pass overflows float16 or "
                'gives NaN. Check the data, or use precision="bfloat16".',
                RuntimeWarning,
            )
        self._warned = hopeless
