"""A compiled step, with the compiler's figures for its memory."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jaxckpt.problem.plan import Plan


@dataclasses.dataclass(frozen=True)
class Executable:
    """A step as it was compiled for one plan of each gradient.

    Attributes:
        plans: One for each gradient, with the one that takes most memory first.
        call: Runs the step on the caller's own arguments.
        traced: Its trace under `jax.jit`.
        compiled: None if the compiler ran out of memory. `peak` may then be only a lower bound.
        peak: The arguments, results, constants and temporaries on one device, less what is aliased.
        lasting: The bytes of `peak` that are held from start to end, by use, with all of the
            arguments under "other arguments".
        has_effects: Whether a run does more than give its results, as a print does.
        needs_real_data: Whether made-up values could keep it from ending, or reach the user's code.
        host_bytes: All that it keeps in the host's memory.
        given_host_bytes: The part of that which the user put there, as arguments and results.
        notes: What the report should say about how it was compiled.
    """

    plans: Sequence[Plan]
    call: Callable[..., Any]
    traced: jax.stages.Traced
    compiled: jax.stages.Compiled | None
    peak: int
    lasting: Mapping[str, int]
    has_effects: bool
    needs_real_data: bool
    host_bytes: int = 0
    given_host_bytes: int = 0
    notes: tuple[str, ...] = ()

    @property
    def plan(self) -> Plan:
        """The plan of the gradient that takes most memory."""
        return self.plans[0]

    @property
    def offloaded_bytes(self) -> int:
        """The host's memory that counts against `max_host_bytes`."""
        return self.host_bytes - self.given_host_bytes
