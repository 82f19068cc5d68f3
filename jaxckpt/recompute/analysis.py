"""Gathers all that a strategy may ask about a traced call: its layers, costs and best schedules."""

import dataclasses
import functools
from collections.abc import Sequence

import jax

from jaxckpt.cost.chain import Chain, Gradients, build_chain
from jaxckpt.devices.rates import Hardware
from jaxckpt.errors import ConfigError
from jaxckpt.ir.program import Program
from jaxckpt.ir.schedule import RematSchedule
from jaxckpt.recompute.choices import front_of
from jaxckpt.recompute.layers import HOW_TO_NAME, LayerRange, ScopeTree, Selector
from jaxckpt.recompute.solver import Front

# How many times slower matmuls are taken to be in `low_flop_front`.
_MATMUL_PENALTY = 64


@dataclasses.dataclass(frozen=True, eq=False)
class Analysis:
    """A traced call on one kind of device.

    Each answer is worked out on first use, so a simple strategy pays for no cost model.

    Attributes:
        selectors: The user's `layers=`, or None to find the layers automatically.
        differentiated: The inputs that gradients are taken for. None stands for all inputs, and any
            tracers that the call closes over.
        gradients: What becomes of those gradients, which decides whether their memory counts.
        with_sinks: The stacked weights whose scan builds no gradient, because a sink takes it.
    """

    program: Program
    hardware: Hardware
    selectors: Sequence[Selector] | None = None
    differentiated: Sequence[int] | None = None
    gradients: Gradients = "results"
    with_sinks: Sequence[int] = ()

    @functools.cached_property
    def outline(self) -> ScopeTree:
        """The tree of the call's modules, named scopes and scans."""
        return ScopeTree(self.program)

    @functools.cached_property
    def layers(self) -> tuple[LayerRange, ...]:
        """The call's layers, in the order in which they run. There may be none."""
        return self.outline.layers(self.selectors)

    def required_layers(self, strategy: str) -> tuple[LayerRange, ...]:
        """Returns the layers. If there are none, it raises an error that names `strategy`."""
        if self.layers:
            return self.layers
        remedy = HOW_TO_NAME
        if any(not scope.jitted for scope in self.outline.root.walk()):
            remedy = "No module or scope repeats in it. Name the layers with layers=."
        raise ConfigError(
            f"{strategy} needs layers, and none were found in this call. {remedy} "
            "MemoryBased needs no layers."
        )

    def chain(self, schedule: RematSchedule = ()) -> Chain:
        """Returns the program as stages, which end where its layers and `schedule`'s items do."""
        program, wrt = self.program, self.differentiated
        if wrt is None:
            traced = (v for v, x in program.closed_over.items() if isinstance(x, jax.core.Tracer))
            wrt = (*program.inputs, *traced)
        cuts = {end for layer in self.layers for end in (layer.start, layer.stop)}
        return build_chain(
            program, self.hardware, wrt, self.gradients, schedule, cuts, self.with_sinks
        )

    @functools.cached_property
    def front(self) -> Front:
        """The fastest remat schedule for each peak of memory."""
        return front_of(self.chain())

    @functools.cached_property
    def low_flop_front(self) -> Front:
        """The schedules that recompute any other work before matmuls.

        They come from solving with far slower matmuls, so the front's times are not the device's.
        """
        rates = self.hardware
        flops, half_flops = rates.flops / _MATMUL_PENALTY, rates.half_flops / _MATMUL_PENALTY
        slow = dataclasses.replace(rates, flops=flops, half_flops=half_flops)
        return dataclasses.replace(self, hardware=slow).front
