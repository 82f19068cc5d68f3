"""`Buffer`, one block of a device's memory, and `StepMemory`, which holds all those of a step."""

import dataclasses
import functools
import itertools

from jaxckpt.buffers.names import Phase
from jaxckpt.buffers.sources import Source

# The phases of the buffers that are allocated for the whole of a call.
LASTING = ("argument", "result", "constant")


@dataclasses.dataclass(frozen=True)
class Buffer:
    """One of the compiler's buffers, on one device.

    Attributes:
        nbytes: Its size.
        shape: Its shape as XLA stores it, which may merge or swap the axes of the user's array.
        dtype: The name of its element type, such as "float32".
        phase: "argument", "result" or "constant" if it is held throughout. For a temporary, the
            pass that fills it: "forward", "recomputed", "backward" or "update".
        source: The line that fills it, or that first reads an argument or a constant. It is the
            user's line if there is one, else a library's, and None if nothing is known.
        module: The path of the module or the named scopes of that operation, or "".
        operation: That operation's primitive, such as "tanh".
        name: An argument's name and pytree path, or a result's path. It is "" for the others.
        start: The first operation of the schedule during which it is held.
        stop: The operation after the last one.
        allocation: The number of the allocation that it lies in. Temporaries share one, or a few.
        offset: Where it starts in that allocation.
        is_donated: Whether it is an argument that a result overwrites.
        position: An argument's index among the leaves of `Compiled.args_info`, and else -1.
    """

    nbytes: int
    shape: tuple[int, ...]
    dtype: str
    phase: Phase
    source: Source | None
    module: str
    operation: str
    name: str
    start: int
    stop: int
    allocation: int
    offset: int
    is_donated: bool = False
    position: int = -1

    @property
    def is_temporary(self) -> bool:
        return self.phase not in LASTING


@dataclasses.dataclass(frozen=True)
class StepMemory:
    """The buffers of a compiled step on one device, through its schedule of `length` operations.

    A loop's body counts once in that schedule. `peak_bytes` is all that the step allocates: its
    arguments, results, temporaries and built-in constants, with what is aliased counted once.
    """

    buffers: tuple[Buffer, ...] = dataclasses.field(repr=False)
    length: int
    peak_bytes: int

    @functools.cached_property
    def levels(self) -> list[int]:
        """The bytes of all buffers that are held during each operation."""
        changes = [0] * (self.length + 1)
        for buffer in self.buffers:
            changes[buffer.start] += buffer.nbytes
            changes[buffer.stop] -= buffer.nbytes
        return list(itertools.accumulate(changes[:-1]))

    @functools.cached_property
    def peak_time(self) -> int:
        """The first operation during which most is held."""
        return self.levels.index(max(self.levels))

    @functools.cached_property
    def at_peak(self) -> tuple[Buffer, ...]:
        """The buffers that are held at the peak, largest first."""
        held = (x for x in self.buffers if x.start <= self.peak_time < x.stop)
        return tuple(sorted(held, key=lambda x: -x.nbytes))

    @property
    def padding_bytes(self) -> int:
        """The gaps between the temporaries at the peak, from alignment and fragmentation."""
        return self.peak_bytes - self.levels[self.peak_time]
