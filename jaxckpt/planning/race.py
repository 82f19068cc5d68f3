"""Times the best and most different candidates of a search against each other.

It is handed its stopwatch and its clock, and knows nothing of JAX.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jaxckpt.planning.rounds import standings
from jaxckpt.planning.search import Candidate, Search

_MAX_RUNNERS = 6
_MAX_COMPILES = 8
# How far estimates may err between plans that differ in microbatch size, variant or schedule.
_DOUBTS = (0.15, 0.15, 0.05)
# After n rounds beside others, a plan that is this much divided by √n behind is left out.
_BEHIND = 0.15
# Until it has had the fewest it must be this far behind, as one run may have been disturbed.
_FAR_BEHIND = 0.6
_FEWEST_ROUNDS, _ROUNDS, _MAX_ROUNDS = 3, 8, 300
# Short steps get more rounds, until each has run for so many seconds.
_STEADY = 0.3


class _Contender(NamedTuple):
    """A group of candidates of which one may run. They are listed only if `seconds` could win."""

    traits: tuple[int, int, str]
    seconds: float
    candidates: Callable[[], Sequence[Candidate]]


@dataclasses.dataclass
class Race:
    """One contest between a search's candidates, in rounds.

    Its decisions follow from its two timers alone, so processes that share those agree.

    Attributes:
        stopwatch: Runs a compiled candidate once, and gives the seconds.
        clock: Returns the seconds that are left.
        can_run: Whether the device has room to run a compiled candidate now.
        seconds: The time of a step, for each candidate that has run.
        is_cut_short: Whether it would have gone on with more time.
    """

    search: Search
    stopwatch: Callable[[Candidate], float]
    clock: Callable[[], float]
    can_run: Callable[[Candidate], bool]
    report: Callable[[str], None]
    seconds: dict[Candidate, float] = dataclasses.field(default_factory=dict)
    is_cut_short: bool = False
    _rounds: list[dict[Candidate, float]] = dataclasses.field(default_factory=list)

    def winner(self, favourite: Candidate, compile_seconds: float) -> Candidate:
        """Returns the fastest candidate. The `favourite` is timed whatever the clock says."""
        self._enter(favourite)
        compiled = len(self.search.trials)
        for rival in self._rivals(favourite):
            before, is_new = self.clock(), rival not in self.search.trials
            runs = _FEWEST_ROUNDS * (len(self.seconds) + 2)
            if before < runs * self.seconds[favourite] + compile_seconds * is_new:
                self.is_cut_short = True
                break
            trial = self.search.compile(rival)
            compile_seconds = before - self.clock() if is_new else compile_seconds
            if self.search.fits(trial) and self.can_run(rival):
                self._enter(rival)
            compiles = len(self.search.trials) - compiled
            if len(self.seconds) == _MAX_RUNNERS or compiles == _MAX_COMPILES:
                break
        self._final()
        return self._leader()

    def runs(self, candidate: Candidate) -> int:
        """Counts the timed runs of a candidate."""
        return sum(candidate in times for times in self._rounds)

    def _leader(self) -> Candidate:
        return min(self.seconds, key=self.seconds.__getitem__)

    def _enter(self, candidate: Candidate) -> None:
        self.report(f"Timing plan {len(self.seconds) + 1}, microbatches of {candidate.size}")
        self.stopwatch(candidate)  # The first run loads code and fills caches.
        self._round([self._leader(), candidate] if self.seconds else [candidate])

    def _round(self, field: list[Candidate]) -> None:
        anchor = self._leader() if self.seconds else field[0]
        self._rounds.append({candidate: self.stopwatch(candidate) for candidate in field})
        self.seconds = standings(self._rounds, anchor)

    def _rivals(self, favourite: Candidate) -> Iterator[Candidate]:
        """Yields the candidate that could be fastest, given what the timings so far have shown."""
        entries = [entry for size in self.search.space.sizes for entry in self._at(size)]
        tried = {favourite}
        while entries:
            entry = min(entries, key=self._at_best)
            if self._at_best(entry) >= min(self.seconds.values()):
                return
            entries.remove(entry)
            found = [c for c in entry.candidates() if self._may_enter(c)]
            rival = min(found, key=lambda c: c.seconds, default=None)
            if rival is None or any(_is_same(rival, other) for other in tried):
                continue
            if rival.seconds > entry.seconds:  # Less of it fits than was hoped.
                entries.append(_Contender(entry.traits, rival.seconds, entry.candidates))
                continue
            tried.add(rival)
            yield rival
            if not (rival.baseline or self.search.fits(self.search.trials[rival])):
                entries.append(entry)

    def _may_enter(self, candidate: Candidate) -> bool:
        return (self.search.may_fit if candidate.baseline else self.search.is_likely_to_fit)(
            candidate
        )

    def _at(self, size: int) -> Iterator[_Contender]:
        space = self.search.space
        if own := space.of_size(size):
            yield _Contender((size, 0, ""), min(c.seconds for c in own), lambda: own)
        for baseline in space.baselines(size):
            yield _Contender(_traits(baseline), baseline.seconds, [baseline].copy)
        for number, variant in enumerate(space.variants(size), 1):
            yield _Contender((size, number, ""), variant.seconds, variant.candidates)

    def _at_best(self, entry: _Contender) -> float:
        """Returns a contender's estimate, scaled by the nearest timing, less its doubt."""

        def doubt(timed: Candidate) -> float:
            differences = zip(_DOUBTS, _traits(timed), entry.traits, strict=True)
            return math.hypot(*(doubt for doubt, one, other in differences if one != other))

        nearest = min(
            self.seconds, key=lambda c: (doubt(c), abs(math.log(c.size / entry.traits[0])))
        )
        return entry.seconds * self.seconds[nearest] / nearest.seconds * (1 - doubt(nearest))

    def _final(self) -> None:
        """Runs more rounds for the candidates that are too close to the leader to tell."""
        for done in range(_MAX_ROUNDS):
            best = min(self.seconds.values())
            field = [c for c, x in self.seconds.items() if x <= best * (1 + self._margin(c))]
            is_settled = len(field) == 1 and self.runs(field[0]) >= _FEWEST_ROUNDS
            if is_settled or (done >= _ROUNDS and done * best >= _STEADY):
                return
            if self.clock() < len(field) * best:
                self.is_cut_short = True
                return
            self.report(f"Timing the best {len(field)}, round {done + 1}")
            self._round(field[::-1] if done % 2 else field)

    def _margin(self, candidate: Candidate) -> float:
        """Returns how far behind the leader a candidate may be and still stay in the race."""
        met = sum(candidate in times and len(times) > 1 for times in self._rounds)
        return _FAR_BEHIND if met < _FEWEST_ROUNDS else _BEHIND / math.sqrt(met)


def _traits(candidate: Candidate) -> tuple[int, int, str]:
    return candidate.size, candidate.variant, candidate.baseline


def _is_same(one: Candidate, other: Candidate) -> bool:
    """Tells whether two are one plan. A baseline may be one of the solver's, which rounds times."""
    alike = (one.size, one.variant, one.estimate) == (other.size, other.variant, other.estimate)
    return alike and math.isclose(one.seconds, other.seconds, rel_tol=1e-4)
