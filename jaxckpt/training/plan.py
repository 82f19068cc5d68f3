"""`StepPlan`: all that planning decides."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple, Self

from jaxckpt.ir.schedule import RematSchedule
from jaxckpt.rewrites.rewrite import Rewrite
from jaxckpt.rewrites.tiling.sites import Tiling


class Offload(NamedTuple):
    """What waits in the host's memory.

    Attributes:
        activations: The most bytes of them, for each device.
        state: Leaves of the optimizer's state, by their places.
    """

    activations: int = 0
    state: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True)
class StepPlan:
    """The step, its report and its JSON all come from this.

    Attributes:
        microbatch_size: The examples in a microbatch, on all devices together.
        rewrites: What is done to the loss's trace, in order.
        schedules: What is recomputed in the result, for each size that occurs: a last one may
            be shorter.
        tiled: Whether the microbatches are tiles of the whole batch's program. Otherwise the loss
            is traced for each size, and the results are averaged.
        tilings: The wide regions that run in tiles, for each size. The recipes are for the result.
        update_passes: 1 if the update runs inside the backward pass, 2 if inside a second one, and
            0 if it follows.
        widens_late: Whether weights that are stored narrow are widened where they are read. The
            recipes are for that result too.
    """

    microbatch_size: int
    rewrites: tuple[Rewrite, ...]
    schedules: Mapping[int, RematSchedule]
    tiled: bool = False
    tilings: Mapping[int, Tiling] = dataclasses.field(default_factory=dict)
    update_passes: int = 0
    offload: Offload = dataclasses.field(default_factory=Offload)
    widens_late: bool = False

    @classmethod
    def plain(cls, length: int, rewrites: tuple[Rewrite, ...] = ()) -> Self:
        """The whole batch at once, with nothing recomputed."""
        return cls(length, rewrites, {length: ()})

    @property
    def schedule(self) -> RematSchedule:
        return self.schedules[self.microbatch_size]
