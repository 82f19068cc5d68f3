"""Defines the remat schedule, which says which nodes of a program are recomputed.

A strategy or the solver chooses one, and `recompute/rebuild` runs the program by it.
"""

from __future__ import annotations

import dataclasses

from jaxckpt.types import Policy


@dataclasses.dataclass(frozen=True)
class RematSegment:
    """The nodes from `start` to `stop`, which run under one `jax.checkpoint`.

    Attributes:
        keep: The values that are kept for the backward pass and not recomputed.
        policy: The user's own choice of what to keep.
        inner: What is checkpointed again while this segment is recomputed.
    """

    start: int
    stop: int
    keep: tuple[int, ...] = ()
    policy: Policy | None = None
    inner: RematSchedule = ()


@dataclasses.dataclass(frozen=True)
class ScanRange:
    """A number of consecutive iterations of a scan that are treated alike.

    Attributes:
        body: The remat schedule of each iteration.
        chunk: If not 0, every so many iterations also run under one checkpoint with `policy`. It
            divides `count`.
    """

    count: int
    body: RematSchedule = ()
    chunk: int = 0
    policy: Policy | None = None


@dataclasses.dataclass(frozen=True)
class ScanSchedule:
    """The scan at node `start`, cut into ranges of iterations in the order in which they run."""

    start: int
    runs: tuple[ScanRange, ...]

    @property
    def stop(self) -> int:
        return self.start + 1


RematSchedule = tuple[RematSegment | ScanSchedule, ...]


def chunked(
    count: int, chunk: int, body: RematSchedule, policy: Policy | None = None
) -> tuple[ScanRange, ...]:
    """Covers `count` iterations with chunks of size `chunk`, and a shorter last one if need be."""
    whole, rest = count - count % chunk, count % chunk
    runs = (ScanRange(whole, body, chunk, policy), ScanRange(rest, body, rest, policy))
    return tuple(run for run in runs if run.count)
