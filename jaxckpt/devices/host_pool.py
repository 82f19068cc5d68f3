"""Models the pool from which XLA:GPU takes pinned host memory, one for each device.

The pool has a cap, and grows towards it in regions whose sizes are powers of two. A buffer lies
within one region, so buffers can fail to fit although their sum is well below the cap.
"""

import dataclasses
import os
from collections.abc import Iterable
from typing import Self

LIMIT_VARIABLE = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"

_GIB = 2**30
_FIRST_REGION = 2 * 2**20
# Ordinary transfers are staged in the same pool. This much of it is left to them.
_STAGING = 2 * _GIB


@dataclasses.dataclass(frozen=True)
class HostPool:
    """A pool of at most `cap` bytes. One that `is_preallocated` is a single region."""

    cap: int
    is_preallocated: bool = False

    @classmethod
    def from_environment(cls) -> Self:
        """Returns the pool that XLA makes under the current environment variables."""
        flag = os.environ.get("XLA_PJRT_GPU_HOST_MEMORY_PREALLOCATE", "")
        is_preallocated = flag.lower() in ("1", "true")
        limit = os.environ.get(LIMIT_VARIABLE, "").strip()
        default = 16 if is_preallocated else 64
        return cls(_GIB * (int(limit) if limit.isdecimal() else default), is_preallocated)

    @property
    def usable(self) -> int:
        """The bytes that a step may take, which is the cap less a reserve for other transfers."""
        return self.cap - min(_STAGING, self.cap // 4)

    def room_after(self, buffers: Iterable[int]) -> int | None:
        """Allocates buffers of these sizes in order, and returns the largest that still fits.

        Returns None if they do not all fit themselves.
        """
        gaps = [self.usable] if self.is_preallocated else []
        unclaimed, region = self.usable - sum(gaps), _FIRST_REGION
        for size in buffers:
            if fitting := [gap for gap in gaps if gap >= size]:
                gaps[gaps.index(min(fitting))] -= size
                continue
            if size > unclaimed:
                return None
            # A region is twice the one before, or the first power of two that holds the buffer.
            fitted = max(region, 1 << (size - 1).bit_length())
            claimed = min(fitted, unclaimed)
            gaps.append(claimed - size)
            unclaimed -= claimed
            region = fitted if fitted > region else 2 * region
        return max([unclaimed, *gaps])

    def holds(self, buffers: Iterable[int]) -> bool:
        """Returns whether buffers of these sizes fit, when they are allocated in order."""
        return self.room_after(buffers) is not None

    def setting_for(self, buffers: list[int]) -> str:
        """Returns the least setting of `LIMIT_VARIABLE` under which buffers of these sizes fit."""
        cap = max(sum(buffers) // _GIB, 1) * _GIB
        while not dataclasses.replace(self, cap=cap).holds(buffers):
            cap += _GIB
        return f"{LIMIT_VARIABLE}={cap // _GIB}"
