"""Times a search's best plans on the attached devices, and keeps the fastest, for `tune=`.

Every reading of a clock is shared between the job's processes, so that all decide alike.
"""

import dataclasses
import math
import numbers
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from jaxckpt.callers import warn
from jaxckpt.devices import agreement
from jaxckpt.devices.exhaustion import XLA_ERRORS, is_out_of_memory
from jaxckpt.devices.placement import Placement
from jaxckpt.devices.shardings import is_on_host
from jaxckpt.errors import ConfigError
from jaxckpt.planning.race import Race
from jaxckpt.planning.search import Candidate, Search
from jaxckpt.problem.executable import Executable
from jaxckpt.report.timings import Timing
from jaxckpt.sizes import format_size
from jaxckpt.types import Value

DEFAULT_SECONDS = 300.0
# Processes share times as whole numbers of nanoseconds.
_TICKS = 10**9
_FOREVER = 1e9
# If the search's choice runs out of memory, it chooses again within this share of that peak.
_RETREAT = 0.9
_MAX_RETREATS = 3
_MAKE_ROOM = "Plan from abstract arrays, before you make the real ones."

# Small enough for a weight, and unlike 0 it can be divided by.
_FILLING = 0.01
T = TypeVar("T")


class Selection(NamedTuple):
    """The step that planning ends on, with the compiles and the timings that led to it."""

    executable: Executable
    compiles: int = 1
    timings: tuple[Timing, ...] = ()
    notes: tuple[str, ...] = ()


class _OutOfMemoryError(Exception):
    """A candidate's trial run ran out of memory, in this process or in another."""

    def __init__(self, candidate: Candidate) -> None:
        self.candidate = candidate


def tuning_seconds(tune: object, plan: object) -> float:
    """Checks `tune=`, and returns the seconds that it allows, which are 0 for none."""
    if isinstance(tune, bool):
        tune = DEFAULT_SECONDS if tune else 0
    if not isinstance(tune, numbers.Real) or tune < 0 or tune != tune:
        raise ConfigError(f"tune must be True, False or a limit in seconds, not {tune!r}.")
    if tune and plan is not None:
        raise ConfigError("plan leaves tune nothing to choose. Pass one of them.")
    return float(tune) if tune < _FOREVER else _FOREVER


def shared_limit(limit: float, placement: Placement) -> float:
    """Returns the least of the processes' limits on tuning, which needs attached devices."""
    if limit and not placement.attached:
        raise ConfigError(
            f"tune runs the step, and no {placement.device.device_kind} is attached. Leave tune "
            "out here, or plan on that hardware."
        )
    return min(agreement.gather(placement, "tune", math.ceil(limit * _TICKS))) / _TICKS


class TrialRuns(NamedTuple):
    """The arguments on which steps are timed. The caller's own arrays stay as they are.

    Attributes:
        prepare: Makes the arguments for one run of a step, and returns a function that runs it.
        has_data: Whether those arguments are all the caller's values, and none is made up.
        shared_bytes: What a run reads of the caller's arrays, and so need not allocate.
    """

    prepare: Callable[[Executable], Callable[[], object]]
    has_data: bool
    shared_bytes: int = 0


@dataclasses.dataclass(frozen=True)
class Tuner:
    """Times a search's best candidates against each other, for at most `limit` seconds."""

    placement: Placement
    limit: float
    runs: TrialRuns

    def select(
        self, search: Search[Executable], favourite: Candidate, report: Callable[[str], None]
    ) -> Selection:
        """Races the search's `favourite` against its rivals.

        A plan that runs out of memory rules out all that are as large, and the race starts anew.
        """
        end, room = time.monotonic() + self.limit, self._room()

        def stopwatch(candidate: Candidate) -> float:
            run = self._attempt(candidate, lambda: self.runs.prepare(search.trials[candidate]))
            start = time.perf_counter()
            finish = self._attempt(candidate, lambda: _finish_time(run))
            return self._longest(finish - start)

        def clock() -> float:
            return self.limit - self._longest(self.limit - (end - time.monotonic()))

        def can_run(candidate: Candidate) -> bool:
            return self._needed(search.trials[candidate]) <= room

        planned, budget = search.trials[favourite], search.budget
        if reason := self._why_not(planned, room):
            return _untuned(planned, search, reason)
        notes: list[str] = []
        retreats = 0
        while True:
            race = Race(search, stopwatch, clock, can_run, report)
            try:
                with jax.core.eval_context():
                    winner = race.winner(favourite, self._longest(search.compile_seconds))
                return self._result(race, winner, favourite, notes)
            except _OutOfMemoryError as miss:
                missed = miss.candidate
            trial = search.trials[missed]
            room = min(room, self._needed(trial) - 1)
            notes = [f"A plan of {format_size(trial.peak)} ran out of memory in a trial run."]
            if missed == favourite:
                if retreats == _MAX_RETREATS:
                    break
                search.budget, retreats = int(_RETREAT * trial.peak), retreats + 1
                favourite = search.choose()
                if not search.fits(search.trials[favourite]):
                    break
        # What the caller holds now may be gone by the first step, so the search's choice stands.
        search.budget = budget
        return _untuned(planned, search, f"its trial runs ran out of memory. {_MAKE_ROOM}")

    def _attempt(self, candidate: Candidate, action: Callable[[], T]) -> T:
        """Calls `action`, and raises in every process if it ran out of memory in any."""
        results = []
        try:
            results.append(action())
        except XLA_ERRORS as error:
            if not is_out_of_memory(error):
                raise
        if not all(agreement.gather(self.placement, "trial run", len(results))):
            raise _OutOfMemoryError(candidate)
        return results[0]

    def _result(
        self, race: Race, winner: Candidate, favourite: Candidate, notes: list[str]
    ) -> Selection:
        """Returns a race's winner, with every candidate's timing and notes on the race."""
        search = race.search
        device = self.placement.device.device_kind
        timings = tuple(
            Timing(
                _described(c, search.trials[c], is_favourite=c == favourite),
                search.trials[c].peak,
                race.seconds[c],
                race.runs(c),
                device,
            )
            for c in sorted(race.seconds, key=race.seconds.__getitem__)
        )
        if race.is_cut_short:
            notes.append(f"Tuning was cut short by its limit of {self.limit:g} s.")
        if len(timings) == 1 and not race.is_cut_short:
            notes.append("Tuning found no other plan that fits and is near enough by estimate.")
        return Selection(search.trials[winner], len(search.trials), timings, tuple(notes))

    def _longest(self, seconds: float) -> float:
        """Returns the largest of the processes' `seconds`, as a step waits for the slowest."""
        ticks = max(round(seconds * _TICKS), 1)
        return max(agreement.gather(self.placement, "seconds", ticks)) / _TICKS

    def _room(self) -> int:
        """Returns the free bytes of the fullest device in any process."""
        return min(agreement.gather(self.placement, "room", self.placement.memory_limit()))

    def _needed(self, executable: Executable) -> int:
        return executable.peak - self.runs.shared_bytes

    def _why_not(self, planned: Executable, room: int) -> str:
        """Says why a step cannot be timed with `room` bytes free, or returns "" if it can."""
        if planned.has_effects:
            return "each trial run would repeat its side effects, such as a print or a callback."
        if planned.needs_real_data and not self.runs.has_data:
            return (
                "it has a while loop or a callback, which made-up values could lead astray. Plan "
                "from a real model and batch."
            )
        if self._needed(planned) <= room:
            return ""
        return (
            f"a trial run needs {format_size(self._needed(planned))}, and the arrays "
            f"that you hold leave {format_size(room)}. {_MAKE_ROOM}"
        )


def is_real(x: Value) -> bool:
    """Tells whether `x` is an array with values: not abstract, traced or deleted."""
    if isinstance(x, jax.ShapeDtypeStruct | jax.core.Tracer):
        return False
    return not (isinstance(x, jax.Array) and x.is_deleted())


def made_up(like: Value) -> jax.Array:
    """Returns an array of harmless values, to time a step on in place of an abstract one."""
    where = getattr(like, "sharding", None)
    with jax.set_mesh(None):
        if is_on_host(like):  # `jnp.full` cannot make an array there.
            on_device = like.update(sharding=like.sharding.with_memory_kind("device"))
            return jax.device_put(made_up(on_device), where)
        if jnp.issubdtype(like.dtype, jax.dtypes.prng_key):
            return jnp.zeros(like.shape, like.dtype, device=where)
        value = _FILLING if jnp.issubdtype(like.dtype, jnp.inexact) else 1
        return jnp.full(like.shape, value, like.dtype, device=where)


def _finish_time(run: Callable[[], object]) -> float:
    jax.block_until_ready(run())
    return time.perf_counter()


def _untuned(planned: Executable, search: Search[Executable], reason: str) -> Selection:
    note = f"The step was not tuned, as {reason}"
    warn(note)
    return Selection(planned, len(search.trials), notes=(note,))


def _described(candidate: Candidate, executable: Executable, *, is_favourite: bool) -> str:
    """Sums up a candidate's decisions in a few words, for the table of timings."""
    flops = candidate.flops()
    recomputed = f"{flops:.2g} FLOPs recomputed" if flops else "nothing recomputed"
    parts = [
        f"microbatches of {candidate.size}",
        f"baseline: {candidate.baseline}" if candidate.baseline else recomputed,
        *(x.key for x in executable.plan.active if not type(x)().is_active),
    ]
    return ", ".join(parts) + ("; the choice by estimate" if is_favourite else "")
