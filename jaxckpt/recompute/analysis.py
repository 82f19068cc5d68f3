"""A traced call, with everything that a strategy may ask about it."""

import dataclasses
import functools
from collections.abc import Sequence

from jaxckpt.cost.chain import Chain, Gradients, describe
from jaxckpt.cost.operations import convolution_gradient_flops
from jaxckpt.devices.rates import Hardware
from jaxckpt.errors import ConfigError
from jaxckpt.ir.program import Program
from jaxckpt.ir.schedule import RematSchedule
from jaxckpt.recompute.choices import front_of
from jaxckpt.recompute.layers import HOW_TO_NAME, Layer, Outline, Selector
from jaxckpt.recompute.solver import Front

_FRUGALITY = 64


@dataclasses.dataclass(frozen=True, eq=False)
class Analysis:
    """Each answer is worked out on first use, so a simple strategy pays for no cost model."""

    program: Program
    hardware: Hardware
    selectors: Sequence[Selector] | None = None
    differentiated: Sequence[int] | None = None
    gradients: Gradients = "results"
    with_sinks: Sequence[int] = ()

    @functools.cached_property
    def outline(self) -> Outline:
        return Outline(self.program)

    @functools.cached_property
    def layers(self) -> tuple[Layer, ...]:
        return self.outline.layers(self.selectors)

    def required_layers(self, strategy: object) -> tuple[Layer, ...]:
        if self.layers:
            return self.layers
        named = any(not scope.jitted for scope in self.outline.root.walk())
        remedy = (
            "No module or scope repeats in it. Name the layers with layers=."
            if named
            else HOW_TO_NAME
        )
        raise ConfigError(
            f"{strategy} needs layers, and none were found in this call. {remedy} "
            "MemoryBased needs no layers."
        )

    def chain(self, schedule: RematSchedule = ()) -> Chain:
        return describe(
            self.program,
            self.hardware,
            differentiated=self.differentiated,
            gradients=self.gradients,
            with_sinks=self.with_sinks,
            cuts={end for layer in self.layers for end in (layer.start, layer.stop)},
            schedule=schedule,
        )

    @functools.cached_property
    def looping_seconds(self) -> float:
        """How much longer its gradient takes as the body of a loop."""
        inputs = self.program.inputs if self.differentiated is None else self.differentiated
        return self.hardware.looping_seconds(convolution_gradient_flops(self.program, inputs))

    @functools.cached_property
    def front(self) -> Front:
        return front_of(self.chain())

    @functools.cached_property
    def low_flop_front(self) -> Front:
        """The recipes that recompute other work before products. Its times are not the device's."""
        rates = self.hardware
        slow = dataclasses.replace(
            rates, flops=rates.flops / _FRUGALITY, half_flops=rates.half_flops / _FRUGALITY
        )
        return dataclasses.replace(self, hardware=slow).front
