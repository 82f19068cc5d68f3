"""Finds the fastest candidate whose compiled peak is within a budget, in a few compiles.

Estimates err by some percent and a compile takes up to minutes, so each compile corrects the
estimates of the candidates near it. The search is handed its candidates and its compiler, and knows
nothing of JAX. A baseline is a setting that people choose by hand, such as a checkpoint per layer.
"""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from jaxckpt.sizes import format_size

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
GAPS = 1.07
# The whole batch is worth a compile up to this many times the budget, by estimate.
_WITHIN_REACH = 1.3
# The compiler's figure may be this share of the estimate.
_AT_BEST = 0.82
# The same for a step whose budgets must not be refused, where a miss costs more than a compile.
_AT_VERY_BEST = 0.7


@dataclasses.dataclass(frozen=True)
class Candidate:
    """A step that could be compiled.

    Attributes:
        index: Its place among those of its microbatch size and variant, from the smallest on.
        fixed: The bytes of its arguments, results and constants, which are known.
        temporaries: The estimate of all other bytes, the accumulator included.
        plan: Returns what the compiler needs.
        variant: Which rewrite of the loss it is for, such as a tiling, or 0 for none.
        host_bytes: The estimate of what it keeps in the host's memory.
        flops: Counts the FLOPs that it computes more than once.
        baseline: The name of the baseline that it is, if it is one.
    """

    size: int
    index: int
    fixed: int
    temporaries: int
    seconds: float
    plan: Callable[[], Any] = dataclasses.field(compare=False, repr=False)
    variant: int = 0
    host_bytes: int = 0
    flops: Callable[[], float] = dataclasses.field(default=float, compare=False, repr=False)
    baseline: str = ""

    @property
    def estimate(self) -> int:
        """The estimate of its peak."""
        return self.fixed + self.temporaries

    @property
    def kind(self) -> tuple[object, ...]:
        """A value that is equal for candidates whose estimates err alike."""
        return self.size, self.variant, self.fixed, self.host_bytes > 0, self.baseline


class Variant(NamedTuple):
    """One rewrite of the loss, whose `candidates` are costly to list.

    Attributes:
        seconds: A guess at the time of the best of them.
        least: Bytes that none of them can do without.
    """

    seconds: float
    candidates: Callable[[], Sequence[Candidate]]
    least: int = 0


class SearchSpace(Protocol):
    """The candidates of one step.

    Attributes:
        sizes: The microbatch sizes, from the largest to the smallest, which divides any other.
        is_measured: Whether timings have confirmed the rates behind the candidates' seconds.
    """

    sizes: list[int]
    is_measured: bool

    def of_size(self, size: int) -> Sequence[Candidate]:
        """Lists the candidates that leave the loss as it is, in order of rising memory."""

    def variants(self, size: int) -> Sequence[Variant]:
        """Lists the rewrites of the loss. The last that has candidates needs the least memory."""

    def baselines(self, size: int) -> Sequence[Candidate]:
        """Lists the settings that people choose by hand, if those are allowed."""

    def guaranteed(self, tried: Sequence[Candidate]) -> Sequence[Candidate]:
        """Lists the plain step and those with a checkpoint per block, if allowed and untried."""

    def every_layer(self, like: Candidate) -> Sequence[Candidate]:
        """Returns the candidate like `like` with a checkpoint on every layer, if allowed."""


class Measured(Protocol):
    """What the compiler says of one candidate."""

    @property
    def peak(self) -> int: ...
    @property
    def compiled(self) -> object:
        """None if the compiler refused the step as too large."""


Result = TypeVar("Result", bound=Measured)


def fastest_of(
    space: SearchSpace, fits: Callable[[Candidate], bool], budget: float = math.inf
) -> Candidate | None:
    """Returns the fastest candidate by estimate that `fits`, listing as few variants as it can.

    Nothing `fits` that is known to need more than `budget`.
    """
    best: Candidate | None = None

    def weigh(candidates: Sequence[Candidate]) -> bool:
        nonlocal best
        found = next(filter(fits, sorted(candidates, key=lambda c: c.seconds)), None)
        best = found if found and (not best or found.seconds < best.seconds) else best
        return bool(found)

    for size in space.sizes:
        candidates = [*space.of_size(size), *space.baselines(size)]
        variants = space.variants(size)
        times = [*(c.seconds for c in candidates), *(variant.seconds for variant in variants)]
        if best and times and min(times) > best.seconds:
            break  # Smaller microbatches are slower still.
        if not weigh(candidates) and not weigh(_smallest_variant(variants)):
            continue
        for variant in (variant for variant in variants if variant.least <= budget):
            if best and variant.seconds < best.seconds * (1 - _WORTH_A_COMPILE):
                weigh(variant.candidates())
    return best


def smallest_at(space: SearchSpace, size: int) -> list[Candidate]:
    """Returns a list of the smallest candidate of a microbatch size, or none if it has none."""
    others = _smallest_variant(space.variants(size))[:1]
    return sorted([*space.of_size(size)[:1], *others], key=lambda c: c.estimate)[:1]


def _smallest_variant(variants: Sequence[Variant]) -> Sequence[Candidate]:
    return next(filter(None, (variant.candidates() for variant in reversed(variants))), ())


def smallest_of(space: SearchSpace) -> Candidate:
    """Returns the candidate with the smallest estimate, which has the first size or the last."""
    ends = dict.fromkeys((space.sizes[0], space.sizes[-1]))
    return min((c for size in ends for c in smallest_at(space, size)), key=lambda c: c.estimate)


class Search(Generic[Result]):
    """Compiles the best candidate, corrects the estimates by the result, and tries again.

    Near the minimum memory, whether anything fits is decided by plans that do not depend on the
    budget. So their smallest peak is the least budget that works, and every larger one works too.
    They include the plain step and a checkpoint on each block, where those could be the smallest.

    No baseline that fits is clearly faster than the result, by estimate. Where the rates are
    not measured, none with microbatches as large recomputes fewer FLOPs either.
    """

    def __init__(
        self,
        space: SearchSpace,
        compiler: Callable[[Candidate], Result],
        budget: int,
        report: Callable[[str], None] = lambda message: None,
    ) -> None:
        self.space, self.budget, self._compiler, self._report = space, budget, compiler, report
        self.trials: dict[Candidate, Result] = {}
        self.compile_seconds = 0.0  # The latest compile's time, which only tuning reads.

    def choose(self) -> Candidate:
        """Returns the best candidate that fits, or else the smallest, which does not."""
        best = None if self._is_near_minimum() else self._improve(None)
        if best is None:
            tried = {}
            for candidate in self._towards_minimum():
                tried[candidate] = self.compile(candidate)
                if self.fits(tried[candidate]):
                    break
            else:
                return min(tried, key=lambda c: (tried[c].compiled is None, tried[c].peak))
            best = self._improve(candidate) or candidate
        return self._against_baselines(best)

    def largest_size(self) -> int:
        """Returns the largest microbatch size, on offer or not, at which anything fits, or 0."""
        whole, unit = self.space.sizes[0], self.space.sizes[-1]
        if self.whole_batch_fits():  # It alone needs no accumulator.
            return whole
        low, high = 0, whole
        while high - low > unit:
            size = max(self._likely_size(low, high), low + unit)
            fits = any(self.fits(self.compile(c)) for c in smallest_at(self.space, size))
            low, high = (size, high) if fits else (low, size)
        return low or (smallest_of(self.space).size if self.fits(self.compile_smallest()) else 0)

    def seconds_at_largest_size(self) -> float:
        """Estimates the step's time at the largest size that fits, without the compiler."""
        size = self._likely_size(0, self.space.sizes[0] + self.space.sizes[-1])
        found = [*self.space.of_size(size), *smallest_at(self.space, size)] if size else []
        return min((c.seconds for c in found if c.estimate <= self.budget), default=math.inf)

    def whole_batch_fits(self) -> bool:
        """Tells whether the whole batch fits. It is compiled only if its estimate is near."""
        (whole,) = smallest_at(self.space, self.space.sizes[0])
        return whole.estimate < _WITHIN_REACH * self.budget and self.fits(self.compile(whole))

    def compile_smallest(self) -> Result:
        return self.compile(smallest_of(self.space))

    def fits(self, trial: Result) -> bool:
        """Tells whether a compiled candidate is within the budget."""
        return trial.compiled is not None and trial.peak <= self.budget

    def is_likely_to_fit(self, candidate: Candidate) -> bool:
        """Tells whether a candidate fits by the estimates, as the compiles so far correct them."""
        if candidate in self.trials:
            return self.fits(self.trials[candidate])
        misses = [tried for tried, trial in self.trials.items() if not self.fits(trial)]
        margin = _MARGINS[min(len(misses), len(_MARGINS) - 1)]
        need = self._corrected(candidate) * (1 + margin)
        return not self._is_ruled_out(candidate) and candidate.fixed + need <= self.budget

    def may_fit(self, candidate: Candidate) -> bool:
        """Tells whether a candidate could fit if its estimate were as far too high as any is."""
        if candidate in self.trials:
            return self.fits(self.trials[candidate])
        return candidate.fixed + _AT_BEST * candidate.temporaries <= self.budget

    def compile(self, candidate: Candidate) -> Result:
        """Compiles a candidate, once."""
        if candidate not in self.trials:
            self._report(f"Compiling plan {len(self.trials) + 1}, microbatches of {candidate.size}")
            start = time.monotonic()
            trial = self._compiler(candidate)
            self.compile_seconds = time.monotonic() - start
            self._report(f"It needs {format_size(trial.peak)} of {format_size(self.budget)}")
            self.trials[candidate] = trial
        return self.trials[candidate]

    def _against_baselines(self, best: Candidate) -> Candidate:
        """Compiles each baseline that would beat `best`  and returns the winner."""
        for baseline in sorted(self._baselines_from(best.size), key=lambda c: c.flops()):
            is_better = baseline.seconds < best.seconds * (1 - _WORTH_A_COMPILE) or (
                not self.space.is_measured and baseline.flops() < best.flops()
            )
            if is_better and self.may_fit(baseline) and self.fits(self.compile(baseline)):
                best = self._improve(baseline) or baseline
        return best

    def _baselines_from(self, size: int) -> Iterator[Candidate]:
        return (c for n in self.space.sizes if n >= size for c in self.space.baselines(n))

    def _most_flops(self, size: int) -> float:
        """Returns the fewest FLOPs that a fitting baseline of at least `size` rows recomputes."""
        fitting = filter(self.is_likely_to_fit, self._baselines_from(size))
        return min((c.flops() for c in fitting), default=math.inf)

    def _likely_size(self, low: int, high: int) -> int:
        """Returns the largest size below `high` that the corrected estimates allow, or `low`."""
        unit = self.space.sizes[-1]
        while high - low > unit:
            middle = (low + high) // (2 * unit) * unit
            smallest = smallest_at(self.space, middle)
            fits = any(c.fixed + self._corrected(c) <= self.budget for c in smallest)
            low, high = (middle, high) if fits else (low, middle)
        return low

    def _is_near_minimum(self) -> bool:
        """Tells whether the budget is so tight that only the smallest candidates may fit."""

        def is_near(c: Candidate) -> bool:
            return self.budget < c.fixed + _NEAR * c.temporaries

        # The largest microbatch is traced anyway, and often settles it.
        largest = self.space.of_size(self.space.sizes[0])[:1]
        return all(map(is_near, largest)) and is_near(smallest_of(self.space))

    def _improve(self, best: Candidate | None) -> Candidate | None:
        """Compiles a few guesses, and returns the fastest that fits of those and `best`."""
        for _ in range(max(_MAX_GUESSES - len(self.trials), 1) + (best is None)):
            if best is None and len(self.trials) == _MAX_GUESSES:
                break
            self._report("Weighing recomputation against microbatches")
            choice = fastest_of(self.space, self._promising(best), self.budget)
            if choice is None or (best and choice.seconds > best.seconds * (1 - _WORTH_A_COMPILE)):
                break
            if self.fits(self.compile(choice)):
                best = choice
        return best

    def _towards_minimum(self) -> Iterator[Candidate]:
        """Yields the smallest candidates, then others whose estimates are below the least peak yet.

        The compiler's own scheduling can weigh more here than the plans differ. The caller compiles
        each candidate before it asks for the next.
        """
        space = self.space
        smallest = smallest_of(space)
        listed = [smallest]
        for simple in space.every_layer(smallest):
            if simple.temporaries <= _NEAR * smallest.temporaries:
                listed.insert(0 if self.is_likely_to_fit(simple) else 1, simple)
        if smallest.host_bytes:  # Permission to offload must not raise the minimum.
            alike = _smallest_variant(space.variants(smallest.size)) or space.of_size(smallest.size)
            listed += [c for c in alike if not c.host_bytes][:1]
        yield from list(listed)
        yield from self._guaranteed_below(listed)
        # A rewrite can make XLA copy a weight, which spoils all of its candidates' estimates alike.
        for plain in space.of_size(smallest.size)[:1] if smallest.variant else ():
            if plain.fixed + plain.temporaries * GAPS < min(map(self._peak, listed)):
                yield plain
                listed.append(plain)
        aim = float("inf")
        for descent in range(_MAX_DESCENTS):
            aim = min(aim, *map(self._peak, listed))

            def is_below(c: Candidate, aim: float = aim) -> bool:
                return c not in listed and c.fixed + c.temporaries * GAPS < aim

            unsplit = [] if descent else smallest_at(space, space.sizes[0])
            choice = next(filter(is_below, unsplit), None) or fastest_of(space, is_below, aim)
            if choice is None:
                return
            yield choice
            if choice not in unsplit and self._peak(choice) >= aim:
                aim = choice.fixed + GAPS * (choice.temporaries + smallest.temporaries) / 2
            listed.append(choice)

    def _guaranteed_below(self, tried: Sequence[Candidate]) -> Iterator[Candidate]:
        """Yields each guaranteed candidate that could need less than all before it and `tried`."""
        least = min(tried, key=self._peak)
        for c in sorted(self.space.guaranteed(tried), key=lambda c: c.estimate):
            # If the estimate of `least` was too high, this one may be so by as much.
            reach = max(self._peak(least), least.estimate)
            if c.fixed + _AT_VERY_BEST * c.temporaries < reach:
                yield c
                least = min(least, c, key=self._peak)

    def _peak(self, candidate: Candidate) -> int:
        """Returns a tried candidate's peak. A refusal may have named only one of its buffers."""
        trial = self.trials[candidate]
        return max(trial.peak, candidate.estimate) if trial.compiled is None else trial.peak

    def _is_ruled_out(self, candidate: Candidate) -> bool:
        """Tells whether the candidate, or a smaller one of its kind, has failed to fit."""
        misses = (tried for tried, trial in self.trials.items() if not self.fits(trial))
        return any(
            m.kind == candidate.kind and m.temporaries <= candidate.temporaries for m in misses
        )

    def _promising(self, best: Candidate | None) -> Callable[[Candidate], bool]:
        """Returns a test of whether a candidate is worth a compile, given the `best` so far."""
        most_flops = functools.cache(self._most_flops)

        def is_promising(c: Candidate) -> bool:
            # One bad miss scales up the estimates of its whole size, and may rule them out wrongly.
            if best and c.index == 0 and not c.baseline and c.seconds * _FAR_FASTER < best.seconds:
                fits = c.estimate <= self.budget and not self._is_ruled_out(c)
            else:
                fits = self.is_likely_to_fit(c)
            if not fits or self.space.is_measured or most_flops(c.size) == math.inf:
                return fits
            return c.flops() <= most_flops(c.size)

        return is_promising

    def _corrected(self, candidate: Candidate) -> float:
        """Returns the estimated temporaries, scaled by the error of the nearest compiled ones."""
        if not self.trials:
            return candidate.temporaries * GAPS
        alike = [c for c in self.trials if c.kind == candidate.kind] or list(self.trials)
        alike.sort(key=lambda c: c.temporaries)
        ratios = [(self._peak(c) - c.fixed) / max(c.temporaries, 1) for c in alike]
        ratio = np.interp(candidate.temporaries, [c.temporaries for c in alike], ratios)
        return candidate.temporaries * float(ratio)
