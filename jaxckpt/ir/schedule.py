"""Which nodes of a program to recompute: what a strategy decides and `rebuild` carries out."""

from __future__ import annotations

import dataclasses

from jaxckpt.types import Policy


@dataclasses.dataclass(frozen=True)
class RematSegment:
    """Nodes `start` to `stop` under one `jax.checkpoint`.

    Attributes:
        keep: Values that are kept for the backward pass and not recomputed.
        policy: The user's own choice of what to keep.
        inner: What is checkpointed again while this span is recomputed.
    """

    start: int
    stop: int
    keep: tuple[int, ...] = ()
    policy: Policy | None = None
    inner: RematSchedule = ()


@dataclasses.dataclass(frozen=True)
class ScanRange:
    """Consecutive iterations of a scan that are treated alike.

    Attributes:
        body: The recipe of each iteration.
        chunk: If not 0, every so many iterations also stand under one checkpoint with `policy`.
            It divides `count`.
    """

    count: int
    body: RematSchedule = ()
    chunk: int = 0
    policy: Policy | None = None


@dataclasses.dataclass(frozen=True)
class ScanSchedule:
    """The scan at node `start`, cut into runs in the order of execution."""

    start: int
    runs: tuple[ScanRange, ...]

    @property
    def stop(self) -> int:
        return self.start + 1


RematSchedule = tuple[RematSegment | ScanSchedule, ...]


def chunked(
    count: int, chunk: int, body: RematSchedule, policy: Policy | None = None
) -> tuple[ScanRange, ...]:
    """Runs that cover `count` iterations in chunks, with a shorter one last if need be."""
    whole, rest = count - count % chunk, count % chunk
    runs = (ScanRange(whole, body, chunk, policy), ScanRange(rest, body, rest, policy))
    return tuple(run for run in runs if run.count)
