"""`recommend_settings`: the largest microbatch that fits, with or without recomputation."""

import functools
import math
from collections.abc import Callable
from typing import Any

import optax

from jaxckpt.errors import BudgetError
from jaxckpt.planning.budget import resolve_budget
from jaxckpt.planning.candidates import Candidate, Candidates
from jaxckpt.planning.config import MemoryConfig, MemorySettings
from jaxckpt.planning.progress import reporting
from jaxckpt.planning.refusal import over_budget
from jaxckpt.planning.search import Trial, try_compile
from jaxckpt.training.problem import Problem

# The share of a step's time that half precision must save to be worth its rounding.
_WORTH_ROUNDING = 0.1


def recommend_settings(
    loss_fn: Callable[..., Any],
    optimizer: optax.GradientTransformation,
    model: Any,
    batch: Any,
    max_memory_bytes: int | float | str = 0,
    *,
    target: str | None = None,
    wrt: Any = None,
) -> MemorySettings:
    """Works out settings for this model and batch, and confirms them with the compiler.

    `max_batch_size` is the largest microbatch that fits under the other settings, up to the whole
    batch. Recomputation is recommended where it is estimated to be faster than the smaller
    microbatches that it spares. Mixed precision is recommended on an accelerator where it is
    estimated to save a tenth of the time, or where nothing else fits. `make_train_step` alone has
    more freedom, and may be faster.

    The arguments are those of `make_train_step` and `MemoryConfig`.

    Raises:
        BudgetError: Nothing fits.
    """
    memory = MemoryConfig(max_memory_bytes)
    with reporting() as progress:
        problem = Problem(loss_fn, optimizer, model, batch, wrt=wrt, target=target)
        budget, _ = resolve_budget(
            memory.max_memory_bytes, problem.placement, lambda: problem.given_bytes
        )
        if not problem.may_gain_from_half:
            return _settings(problem, budget, progress)
        half = problem.in_half()
        if _least_seconds(half, budget) < (1 - _WORTH_ROUNDING) * _least_seconds(problem, budget):
            return _settings(half, budget, progress)
        try:
            return _settings(problem, budget, progress)
        except BudgetError:
            return _settings(half, budget, progress)


def _least_seconds(problem: Problem, budget: int) -> float:
    fastest = Candidates(problem).fastest(lambda c: c.fixed + c.temporaries <= (budget or math.inf))
    return fastest.seconds if fastest else math.inf


def _settings(problem: Problem, budget: int, progress: Callable[[str], None]) -> MemorySettings:
    def settings(size: int, recompute: bool) -> MemorySettings:
        count, half = math.ceil(problem.length / size), bool(problem.arithmetic.precision)
        return MemorySettings(size, recompute, half, count, max_memory_bytes=budget)

    plain, lean = (_Sizing(problem, budget, recompute, progress) for recompute in (False, True))
    # Where the plain step may just fit, the compiler is asked before anything is given up.
    whole = problem.length
    if not budget or (plain.estimate(whole) < 1.3 * budget and plain.fits(whole)):
        return settings(whole, False)
    for sizing in sorted((plain, lean), key=_Sizing.estimated_seconds):
        if size := sizing.largest():
            return settings(size, sizing.recompute)
    candidates = Candidates(problem)
    raise over_budget(candidates, lean.trial(candidates.leanest().size), budget)


class _Sizing:
    """Searches microbatch sizes, each with the least memory that `recompute` allows."""

    def __init__(
        self, problem: Problem, budget: int, recompute: bool, progress: Callable[[str], None]
    ) -> None:
        self.problem, self.budget, self.recompute = problem, budget, recompute
        self.trial = functools.cache(self._compile)
        self._progress, self._scale, self._unit = progress, 1.0, problem.reduction.shards
        self._candidates = Candidates(problem, recompute=recompute)

    def estimate(self, size: int) -> float:
        return self._leanest(size).fixed + self._scale * self._leanest(size).temporaries

    def fits(self, size: int) -> bool:
        trial = self.trial(size)
        return trial.compiled is not None and trial.peak <= self.budget

    def estimated_seconds(self) -> float:
        whole = self.problem.length
        size = whole if self.estimate(whole) <= self.budget else self._guess(0, self._limit())
        options = self._candidates.of_size(size) if size else []
        return min(
            (c.seconds for c in options if c.fixed + c.temporaries <= self.budget), default=math.inf
        )

    def largest(self) -> int:
        """0 if none fits. The whole batch is tried apart, as it alone needs no accumulator."""
        whole, high, unit = self.problem.length, self._limit(), self._unit
        if (high == unit or self.estimate(whole) < 1.3 * self.budget) and self.fits(whole):
            return whole
        low = 0
        while high - low > unit:
            size = max(self._guess(low, high), low + unit)
            low, high = (size, high) if self.fits(size) else (low, size)
        return low or (
            whole if self._candidates.leanest().size == whole and self.fits(whole) else 0
        )

    def _limit(self) -> int:
        """Split batches have sizes below this."""
        return self._unit if self.problem.unsplittable else self.problem.length

    def _guess(self, low: int, high: int) -> int:
        while high - low > self._unit:
            middle = (low + high) // (2 * self._unit) * self._unit
            low, high = (middle, high) if self.estimate(middle) <= self.budget else (low, middle)
        return low

    def _leanest(self, size: int) -> Candidate:
        return self._candidates.of_size(size)[0]

    def _compile(self, size: int) -> Trial:
        self._progress(f"Compiling microbatches of {size}")
        candidate = self._leanest(size)
        trial = try_compile(self.problem, self._candidates.decide(candidate))
        self._scale = (trial.peak - candidate.fixed) / max(candidate.temporaries, 1)
        return trial
