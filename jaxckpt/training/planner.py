"""Finds the fastest candidate whose compiled peak is within a budget."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxckpt.activations.strategies import Uniform
from jaxckpt.sizes import format_size
from jaxckpt.training import agreement
from jaxckpt.training.candidates import Candidate, Candidates
from jaxckpt.training.exhaustion import needed_bytes
from jaxckpt.training.problem import Decision, Problem

MAX_COMPILES = 4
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


def try_compile(problem: Problem, decision: Decision) -> Trial:
    try:
        compiled = problem.compile(decision)
    except jax.errors.JaxRuntimeError as error:
        peak = needed_bytes(str(error), problem.resident_bytes)
        if peak is None:
            raise
        return Trial(decision, None, peak, peak - problem.resident_bytes)
    memory: Any = compiled.memory_analysis()
    kept = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    # Each host's compiler tunes for itself. The largest figure counts on all.
    peak = max(agreement.gather(problem.placement, "peak", kept + memory.temp_size_in_bytes))
    return Trial(decision, compiled, peak, peak - kept)


class Planner:
    """Compiles the best candidate, corrects the estimates by the result, and tries again."""

    def __init__(self, candidates: Candidates, budget: int, report: Callable[[str], None]) -> None:
        self.candidates, self.budget, self._report = candidates, budget, report
        self.trials: dict[Candidate, Trial] = {}

    def search(self) -> Trial:
        """The best trial that fits, or else the smallest last resort's, which does not.

        The last resorts are the same at any budget, so that peak is a budget that is sure to work.
        """
        best: Candidate | None = None
        while len(self.trials) < MAX_COMPILES - (0 if best else self._reserve()):
            self._report("Weighing recomputation against microbatches")
            choice = self.candidates.fastest(self._promising)
            if choice is None or (best and choice.seconds > best.seconds * (1 - _WORTH_A_COMPILE)):
                break
            if self.fits(self._try(choice, self.candidates)):
                best = choice
        if best:
            return self._long_shot(best) or self.trials[best]
        tried = []
        for candidate, source in self._last_resorts():
            tried.append(self._try(candidate, source))
            if self.fits(tried[-1]):
                return tried[-1]
        return min(tried, key=lambda trial: trial.peak)

    def _long_shot(self, best: Candidate) -> Trial | None:
        """The largest microbatch at its leanest, if that would be far faster and does fit.

        One bad miss scales up the estimates of its whole size, and may rule them all out wrongly.
        """
        candidates = self.candidates
        room = self.budget - candidates.problem.resident_bytes
        for leanest in candidates.of_size(candidates.sizes[0])[:1]:
            worth = leanest.seconds * _FAR_FASTER < best.seconds and leanest.temporaries <= room
            if worth and len(self.trials) < MAX_COMPILES:
                trial = self._try(leanest, candidates)
                return trial if self.fits(trial) else None
        return None

    def _last_resorts(self) -> list[tuple[Candidate, Candidates]]:
        """The leanest candidate, and a checkpoint on every layer.

        Near the floor the compiler's own schedule can weigh more than the plans differ, and the
        simpler plan may then be the smaller.
        """
        candidates, problem = self.candidates, self.candidates.problem
        leanest = candidates.leanest()
        subject = problem.subject(leanest.size, accumulating=leanest.size < problem.length)
        resorts = [(leanest, candidates)]
        if candidates.strategy is None and candidates.recompute and subject.layers:
            every_layer = Candidates(problem, leanest.size, Uniform())
            simple = every_layer.leanest()
            if simple.temporaries <= _NEAR * leanest.temporaries:
                resorts.insert(0 if self._promising(simple) else 1, (simple, every_layer))
        return resorts

    def _reserve(self) -> int:
        """The compiles to keep for the last resorts: one, if the leanest fits with ease."""
        if len(self.trials) < 2:
            return 1
        room = self.budget - self.candidates.problem.resident_bytes
        return 1 if _NEAR * self._corrected(self.candidates.leanest()) <= room else 2

    def fits(self, trial: Trial) -> bool:
        return trial.compiled is not None and trial.peak <= self.budget

    def _try(self, candidate: Candidate, source: Candidates) -> Trial:
        if candidate not in self.trials:
            self._report(f"Compiling plan {len(self.trials) + 1}, microbatches of {candidate.size}")
            trial = try_compile(source.problem, source.decide(candidate))
            self._report(f"It needs {format_size(trial.peak)} of {format_size(self.budget)}")
            self.trials[candidate] = trial
        return self.trials[candidate]

    def _promising(self, candidate: Candidate) -> bool:
        if candidate in self.trials:
            return self.fits(self.trials[candidate])
        misses = [tried for tried, trial in self.trials.items() if not self.fits(trial)]
        if any(m.size == candidate.size and m.temporaries <= candidate.temporaries for m in misses):
            return False
        margin = _MARGINS[min(len(misses), len(_MARGINS) - 1)]
        room = self.budget - self.candidates.problem.resident_bytes
        return self._corrected(candidate) * (1 + margin) <= room

    def _corrected(self, candidate: Candidate) -> float:
        """The candidate's estimate, scaled by the error of the nearest compiled ones."""
        if not self.trials:
            return candidate.temporaries * _GAPS
        resident = self.candidates.problem.resident_bytes
        alike = [c for c in self.trials if c.size == candidate.size] or list(self.trials)
        alike.sort(key=lambda c: c.temporaries)
        ratios = [(self.trials[c].peak - resident) / max(c.temporaries, 1) for c in alike]
        ratio = np.interp(candidate.temporaries, [c.temporaries for c in alike], ratios)
        return candidate.temporaries * float(ratio)
