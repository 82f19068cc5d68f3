"""The values with which a caller sets a memory budget, or fixes a plan's main decisions."""

import dataclasses

from jaxckpt import checks
from jaxckpt.dicts import Settings
from jaxckpt.errors import ConfigError
from jaxckpt.sizes import parse_budget, parse_size


@dataclasses.dataclass(frozen=True)
class MemoryConfig(Settings):
    """The memory that a training step may use, and the ways in which it may save some.

    Attributes:
        max_memory_bytes: The peak for the whole step on each device: state, batch and temporaries.
            A number of bytes, a size such as "2GiB", "auto" for what the device has free beside
            your model, a share of that such as "80%", "min" for the leanest plan, or 0 or None for
            no limit. With a target, no limit means "auto".
        use_memory_pool: Reuse the state's buffers in place (donation). With False the old state
            stays readable after a step, and the state is in memory twice.
        compress_state: Store the optimizer's moments in 8 or 4 bits. True means 8.
        lazy_gradients: Reduce gradients across replicas once a step. With False they are reduced
            after each microbatch, and each replica holds only a part of the accumulator.
        checkpoint_interval: N means `Uniform(N)`. With 0 the planner chooses.
        max_host_bytes: The pinned host memory, for each device, in which the planner may keep
            activations and optimizer state. A number of bytes or a size.
    """

    max_memory_bytes: int | float | str | None = 0
    use_memory_pool: bool = True
    compress_state: bool | int = False
    lazy_gradients: bool = True
    checkpoint_interval: int = 0
    max_host_bytes: int | float | str = 0

    def __post_init__(self) -> None:
        size = parse_budget(self.max_memory_bytes, "max_memory_bytes")
        object.__setattr__(self, "max_memory_bytes", size)
        object.__setattr__(
            self, "max_host_bytes", parse_size(self.max_host_bytes, "max_host_bytes")
        )
        for name in ("use_memory_pool", "lazy_gradients"):
            checks.flag(name, getattr(self, name))
        bits = self.compress_state
        if not isinstance(bits, bool) and not (isinstance(bits, int) and bits in (8, 4)):
            raise ConfigError(
                f"compress_state must be True or False, or 8 or 4 bits, not {bits!r}."
            )
        interval = checks.whole_number("checkpoint_interval", self.checkpoint_interval, minimum=0)
        object.__setattr__(self, "checkpoint_interval", interval)


@dataclasses.dataclass(frozen=True)
class MemorySettings(Settings):
    """The main decisions of a plan. `make_train_step(settings=)` applies them.

    Attributes:
        max_batch_size: The number of examples in a microbatch, on all devices together.
        use_gradient_checkpointing: Whether activations are recomputed. With a budget the planner
            chooses which. With none, every layer is recomputed.
        use_mixed_precision: Whether matmuls run in half precision: the `precision=` that is
            given too, or else bfloat16, or float16 on a GPU that lacks it.
        gradient_accumulation: The number of microbatches in a batch.
        max_memory_bytes: The budget that these were worked out for, or 0. It applies where
            `MemoryConfig` sets none.
    """

    max_batch_size: int
    use_gradient_checkpointing: bool
    use_mixed_precision: bool
    gradient_accumulation: int
    max_memory_bytes: int = dataclasses.field(default=0, kw_only=True, compare=False)

    def __post_init__(self) -> None:
        for name in ("max_batch_size", "gradient_accumulation"):
            number = checks.whole_number(name, getattr(self, name), minimum=1)
            object.__setattr__(self, name, number)
        for name in ("use_gradient_checkpointing", "use_mixed_precision"):
            checks.flag(name, getattr(self, name))
        size = parse_size(self.max_memory_bytes, "max_memory_bytes")
        object.__setattr__(self, "max_memory_bytes", size)
