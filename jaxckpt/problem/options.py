"""The plain values that pass between the planner and the transforms."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxckpt.config import MemoryConfig
from jaxckpt.errors import ConfigError
from jaxckpt.recompute.strategies import CheckpointStrategy, Uniform, as_strategy
from jaxckpt.sizes import format_size

# The share of the peak below which a saving is not worth a line in an error.
NOTICEABLE = 0.02


@dataclasses.dataclass(frozen=True)
class Options:
    """What the caller has pinned, and what the planner is allowed to do.

    Attributes:
        microbatch_size: The rows in a microbatch, if the caller pinned that.
        strategy: What to recompute, if the caller pinned that.
        recompute: False allows no recomputation other than `strategy`'s.
        split: False keeps the batch whole, unless a size is pinned.
        independent_rows: Tile the batch only where no rows depend on each other, and prefer tiles
            at a pinned size. `MemorySettings` need that, as they may go to the user's own loop.
        edit_step: False leaves everything around the gradient as it is.
        host_bytes: The host memory that each device may use.
        on_host: The positions of the optimizer state on the host, if an earlier plan settled them.
        model_layout: The mesh axes of the weights and the state, if an earlier plan settled them.
    """

    microbatch_size: int | None = None
    strategy: CheckpointStrategy | None = None
    recompute: bool = True
    split: bool = True
    independent_rows: bool = False
    edit_step: bool = True
    host_bytes: int = 0
    on_host: tuple[int, ...] | None = None
    model_layout: tuple[tuple[str, ...], tuple[str, ...]] | None = None

    @property
    def planner_recomputes(self) -> bool:
        """Whether the planner chooses what to recompute, and so may also run regions in tiles."""
        return self.strategy is None and self.recompute


class Estimate(NamedTuple):
    """The estimated cost on one device of a microbatch, or after `Batch` of the whole step.

    Attributes:
        peak: The bytes of temporaries at the peak, without arguments and results.
        transfer_seconds: The time of the whole step's copies to and from the host.
    """

    peak: int = 0
    seconds: float = 0.0
    transfer_seconds: float = 0.0
    host_bytes: int = 0


class Outcome(NamedTuple):
    """What the compiler made of a plan, for the notes of its decisions.

    Attributes:
        offloaded_bytes: The host memory that the plan uses.
        given_host_bytes: The host memory of arguments and results that the user put there.
        is_tight: Whether the step would exceed its budget with nothing done to it.
    """

    options: Options
    offloaded_bytes: int
    given_host_bytes: int
    is_tight: bool


class Shortfall(NamedTuple):
    """The `peak` of the leanest plan, which is over the `budget`, and its bytes by `uses`."""

    options: Options
    peak: int
    budget: int
    uses: Mapping[str, int]

    @property
    def excess(self) -> int:
        return self.peak - self.budget

    def is_helped_by(self, saving: float) -> bool:
        """Tells whether a saving of so many bytes is worth a line in the error."""
        return saving > 0 and saving >= min(self.excess, NOTICEABLE * self.peak)

    def saving(self, amount: float) -> str:
        """Returns the sentence that ends a remedy which saves `amount` bytes."""
        enough = ", which is enough" if amount >= self.excess else ""
        return f"That saves about {format_size(int(amount))}{enough}."


def pinned_strategy(
    memory: MemoryConfig, strategy: CheckpointStrategy | str | None, **rivals: object
) -> CheckpointStrategy | None:
    """Returns the strategy that the caller pinned. `rivals` are arguments that also set it."""
    interval = memory.checkpoint_interval or None
    require_one("what is recomputed", **rivals, strategy=strategy, checkpoint_interval=interval)
    return Uniform(interval) if interval else None if strategy is None else as_strategy(strategy)


def require_one(subject: str, **arguments: object) -> None:
    """Raises if more than one of the `arguments`, which all set `subject`, is given."""
    given = [name for name, value in arguments.items() if value is not None]
    if len(given) > 1:
        raise ConfigError(f"{given[0]} and {given[1]} both set {subject}. Pass one of them.")


class MalformedPlan(Exception):
    """A stored plan holds something that jaxckpt would not have written."""


class StalePlan(Exception):
    """A stored plan is for this loss, but its decisions no longer apply. The message says why."""


def require(condition: object) -> None:
    """Raises `MalformedPlan` unless `condition` holds."""
    if not condition:
        raise MalformedPlan


def stored_int(value: Any, low: int = 0, high: float = float("inf")) -> int:
    """Returns a stored plan's `value`, which must be an integer from `low` to `high`."""
    require(type(value) is int and low <= value <= high)
    return value
