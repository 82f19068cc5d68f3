"""`recommend_settings`: the largest microbatch that fits, with or without recomputation."""

import contextlib
import dataclasses
import math

import optax

from jaxckpt.config import MemoryConfig, MemorySettings
from jaxckpt.errors import BudgetError
from jaxckpt.planning.budget import resolve_limits
from jaxckpt.planning.candidates import Candidates
from jaxckpt.planning.planner import candidates_for, layouts_of, search_for
from jaxckpt.planning.progress import Progress, reporting
from jaxckpt.planning.refusal import explained, may_gain_from_half, over_budget
from jaxckpt.planning.search import Search, fastest_of
from jaxckpt.problem.options import Options
from jaxckpt.training.spec import specify
from jaxckpt.training.written_step import WrittenStep
from jaxckpt.types import Batch, LossFn, Model, PyTree, Wrt

# The share of a step's time that half precision must save to be worth its rounding.
_WORTH_ROUNDING = 0.1


def recommend_settings(
    loss_fn: LossFn,
    optimizer: optax.GradientTransformation,
    model: Model,
    batch: Batch,
    max_memory_bytes: int | float | str = 0,
    *,
    target: str | None = None,
    wrt: Wrt = None,
    batch_axis: PyTree = 0,
) -> MemorySettings:
    """Works out settings for this model and batch, and confirms them with the compiler.

    `max_batch_size` is the largest microbatch that fits under the other settings, up to the whole
    batch. Recomputation is recommended where it is estimated to be faster than the smaller
    microbatches that it spares. Mixed precision is recommended on an accelerator where it is
    estimated to save a tenth of the time, or where nothing else fits. `make_train_step` alone has
    more freedom, and may be faster. It alone can split a batch whose rows depend on each other.

    The arguments are those of `make_train_step` and `MemoryConfig`.

    Raises:
        BudgetError: Nothing fits.
    """
    memory = MemoryConfig(max_memory_bytes)
    with explained(), reporting() as progress:
        step = WrittenStep(specify(loss_fn, optimizer, model, batch, wrt, target, batch_axis))
        *preferred, last = resolve_limits(step, memory).budgets
        for budget in preferred:
            with contextlib.suppress(BudgetError):
                return _recommended(step, budget.size, progress)
        try:
            return _recommended(step, last.size, progress)
        except BudgetError as error:
            if last.word != "min":
                raise
            return _recommended(step, error.minimum_bytes, progress)


def _recommended(step: WrittenStep, budget: int, progress: Progress) -> MemorySettings:
    """Returns the settings in full precision, unless half precision is far faster or alone fits."""
    full = _candidates(step, budget)
    if not may_gain_from_half(step.gradient):
        return _settings(full, budget, progress)
    half = _candidates(WrittenStep(step.spec.in_half()), budget)
    if _least_seconds(half, budget) >= (1 - _WORTH_ROUNDING) * _least_seconds(full, budget):
        with contextlib.suppress(BudgetError):
            return _settings(full, budget, progress)
    return _settings(half, budget, progress)


def _candidates(step: WrittenStep, budget: int) -> Candidates:
    # Settings say nothing of sharding, so they are for the layout that a plain loop would have.
    options = Options(split=bool(budget), independent_rows=True)
    return candidates_for(layouts_of(step, options).first, options)


def _least_seconds(candidates: Candidates, budget: int) -> float:
    best = fastest_of(candidates, lambda c: c.estimate <= (budget or math.inf))
    return best.seconds if best else math.inf


def _settings(candidates: Candidates, budget: int, progress: Progress) -> MemorySettings:
    """Searches with and without recomputation for the largest microbatch that fits."""
    root = candidates.root
    length, half = root.gradient.length, bool(root.gradient.precision)

    def settings(size: int, recompute: bool) -> MemorySettings:
        count = math.ceil(length / size)
        return MemorySettings(size, recompute, half, count, max_memory_bytes=budget)

    keeping = candidates_for(root.step, dataclasses.replace(candidates.options, recompute=False))
    plain, recomputing = (search_for(x, budget, progress) for x in (keeping, candidates))
    # Where the plain step may just fit, the compiler is asked before anything is given up.
    if not budget or plain.whole_batch_fits():
        return settings(length, False)
    for search in sorted((plain, recomputing), key=Search.seconds_at_largest_size):
        if size := search.largest_size():
            return settings(size, search is recomputing)
    smallest = min((x.compile_smallest() for x in (recomputing, plain)), key=lambda x: x.peak)
    raise over_budget(candidates, smallest, budget)
