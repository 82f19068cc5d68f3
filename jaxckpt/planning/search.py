"""Finds the fastest candidate whose compiled peak is within a budget."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxckpt.devices import agreement
from jaxckpt.devices.exhaustion import needed_bytes
from jaxckpt.planning.candidates import Candidate, Candidates
from jaxckpt.sizes import format_size
from jaxckpt.training.constants import compiler_counts_constants
from jaxckpt.training.problem import Decision, Problem

_MAX_GUESSES = 3
_MAX_DESCENTS = 3
# How far below the budget each further try aims, after as many misses.
_MARGINS = (0.0, 0.02, 0.06)
# A plan that fits is kept unless another promises to be this much faster.
_WORTH_A_COMPILE = 0.02
# A plan this many times faster is compiled even if the corrected estimate says it will not fit.
_FAR_FASTER = 1.5
# Estimates within this factor of each other may come out of the compiler in either order.
_NEAR = 1.4
# Estimates leave out the gaps between buffers, which the first try allows for.
_GAPS = 1.07


@dataclasses.dataclass(frozen=True)
class Trial:
    """A compiled step. `compiled` is None if the compiler itself found it too large."""

    decision: Decision
    compiled: jax.stages.Compiled | None
    peak: int
    temporaries: int
    constants: int


def try_compile(problem: Problem, decision: Decision, *, to_run: bool = True) -> Trial:
    """A step that is not `to_run` is only measured, which one process of several can do alone."""
    build, constants = problem.lower(decision, to_run=to_run)
    uncounted = 0 if compiler_counts_constants() else constants
    try:
        compiled = build()
    except jax.errors.JaxRuntimeError as error:
        peak = needed_bytes(str(error), problem.resident_bytes + constants)
        if peak is None:
            raise
        return Trial(decision, None, peak, peak - problem.resident_bytes - constants, constants)
    memory: Any = compiled.memory_analysis()
    kept = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    peak = kept + uncounted + memory.temp_size_in_bytes
    if to_run:  # Each host's compiler tunes for itself. The largest figure counts on all.
        peak = max(agreement.gather(problem.placement, "peak", peak))
    return Trial(decision, compiled, peak, peak - kept - uncounted, constants)


class Planner:
    """Compiles the best candidate, corrects the estimates by the result, and tries again.

    Near the floor, whether anything fits is decided by plans that do not depend on the budget. So
    their smallest peak is the least budget that works, and every larger one works too.
    """

    def __init__(self, candidates: Candidates, budget: int, report: Callable[[str], None]) -> None:
        self.candidates, self.budget, self._report = candidates, budget, report
        self.trials: dict[Candidate, Trial] = {}

    def search(self) -> Trial:
        """The best trial that fits, or else the floor's, which does not."""
        best = None if self._is_near_floor() else self._improve(None)
        if best is None:
            tried = []
            for candidate in self._towards_floor():
                tried.append(self._try(candidate))
                if self.fits(tried[-1]):
                    break
            else:
                return min(tried, key=lambda trial: trial.peak)
            best = self._improve(candidate) or candidate
        return self.trials[best]

    def fits(self, trial: Trial) -> bool:
        return trial.compiled is not None and trial.peak <= self.budget

    def _is_near_floor(self) -> bool:
        def is_near(c: Candidate) -> bool:
            return self.budget < c.fixed + _NEAR * c.temporaries

        # The largest microbatch is traced anyway, and often settles it.
        largest = self.candidates.of_size(self.candidates.sizes[0])[:1]
        return all(map(is_near, largest)) and is_near(self.candidates.leanest())

    def _improve(self, best: Candidate | None) -> Candidate | None:
        """The fastest candidate that fits, of `best` and a few guesses."""
        for _ in range(max(_MAX_GUESSES - len(self.trials), 1) + (best is None)):
            if best is None and len(self.trials) == _MAX_GUESSES:
                break
            self._report("Weighing recomputation against microbatches")
            choice = self.candidates.fastest(functools.partial(self._promising, best=best))
            if choice is None or (best and choice.seconds > best.seconds * (1 - _WORTH_A_COMPILE)):
                break
            if self.fits(self._try(choice)):
                best = choice
        return best

    def _towards_floor(self) -> Iterator[Candidate]:
        """The leanest candidates, then others whose estimates are below the least peak so far.

        The compiler's own schedule can weigh more here than the plans differ. The caller compiles
        each candidate before it asks for the next.
        """
        candidates = self.candidates
        leanest = candidates.leanest()
        listed = [leanest]
        for simple in candidates.every_layer(leanest.size):
            if simple.temporaries <= _NEAR * leanest.temporaries:
                listed.insert(0 if self._promising(simple, None) else 1, simple)
        yield from list(listed)
        aim = float("inf")
        for descent in range(_MAX_DESCENTS):
            aim = min(aim, *(self.trials[c].peak for c in listed))

            def is_below(c: Candidate, aim: float = aim) -> bool:
                return c not in listed and c.fixed + c.temporaries * _GAPS < aim

            unsplit = [] if descent else candidates.of_size(candidates.sizes[0])[:1]
            choice = next(filter(is_below, unsplit), None) or candidates.fastest(is_below)
            if choice is None:
                return
            yield choice
            if choice not in unsplit and self.trials[choice].peak >= aim:
                aim = choice.fixed + _GAPS * (choice.temporaries + leanest.temporaries) / 2
            listed.append(choice)

    def _try(self, candidate: Candidate) -> Trial:
        if candidate not in self.trials:
            self._report(f"Compiling plan {len(self.trials) + 1}, microbatches of {candidate.size}")
            trial = try_compile(self.candidates.problem, self.candidates.decide(candidate))
            self._report(f"It needs {format_size(trial.peak)} of {format_size(self.budget)}")
            self.trials[candidate] = trial
        return self.trials[candidate]

    def _promising(self, candidate: Candidate, best: Candidate | None) -> bool:
        if candidate in self.trials:
            return self.fits(self.trials[candidate])
        misses = [tried for tried, trial in self.trials.items() if not self.fits(trial)]
        if any(m.size == candidate.size and m.temporaries <= candidate.temporaries for m in misses):
            return False
        room = self.budget - candidate.fixed
        # One bad miss scales up the estimates of its whole size, and may rule them out wrongly.
        if best and candidate.index == 0 and candidate.seconds * _FAR_FASTER < best.seconds:
            return candidate.temporaries <= room
        margin = _MARGINS[min(len(misses), len(_MARGINS) - 1)]
        return self._corrected(candidate) * (1 + margin) <= room

    def _corrected(self, candidate: Candidate) -> float:
        """The candidate's estimate, scaled by the error of the nearest compiled ones."""
        if not self.trials:
            return candidate.temporaries * _GAPS
        alike = [c for c in self.trials if c.size == candidate.size] or list(self.trials)
        alike.sort(key=lambda c: c.temporaries)
        ratios = [(self.trials[c].peak - c.fixed) / max(c.temporaries, 1) for c in alike]
        ratio = np.interp(candidate.temporaries, [c.temporaries for c in alike], ratios)
        return candidate.temporaries * float(ratio)
