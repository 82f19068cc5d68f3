"""The steps that the planner may choose from, with their estimated memory and time."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence

from jaxckpt.cost.pricing import price
from jaxckpt.errors import BudgetError, ConfigError
from jaxckpt.ir.recipe import Recipe
from jaxckpt.recompute.analysis import Subject
from jaxckpt.recompute.strategies import CheckpointStrategy, Uniform
from jaxckpt.training.problem import Decision, Problem

# Microbatch sizes closer together than this differ too little to be worth a trace each.
_SIZE_STEP = 1.4


@dataclasses.dataclass(frozen=True)
class Candidate:
    """A step that could be compiled.

    Attributes:
        index: Its place among those of its size, from the leanest on.
        fixed: The bytes of its arguments, results and constants, which are known.
        temporaries: The estimate of all other bytes, the accumulator included.
    """

    size: int
    index: int
    fixed: int
    temporaries: int
    seconds: float
    option: "_Option" = dataclasses.field(compare=False, repr=False)
    source: "Candidates" = dataclasses.field(compare=False, repr=False)


@dataclasses.dataclass(frozen=True)
class _Option:
    peak: int
    seconds: float
    recipe: Callable[[], Recipe]


class Candidates:
    """Traces and solves each microbatch size when it is first asked for.

    Args:
        size: The microbatch size, if the caller pinned it.
        strategy: The strategy, if the caller pinned it.
        recompute: False allows no recomputation.
    """

    def __init__(
        self,
        problem: Problem,
        size: int | None = None,
        strategy: CheckpointStrategy | None = None,
        recompute: bool = True,
    ) -> None:
        self.problem, self.strategy, self.recompute = problem, strategy, recompute
        self.size_is_pinned = size is not None
        shards = problem.reduction.shards
        if size is not None:
            self.sizes = [_spanning(min(size, problem.length), shards)]
        elif problem.unsplittable:
            self.sizes = [problem.length]
        else:
            self.sizes = [shards * n for n in _sizes(problem.length // shards)]
        self._options = functools.cache(self._find_options)

    def of_size(self, size: int) -> list[Candidate]:
        """In order of rising memory."""
        problem = self.problem
        count = math.ceil(problem.length / size)
        accumulator = problem.accumulator_bytes if count > 1 else 0
        fixed = problem.fixed_bytes(size)
        return [
            Candidate(
                size,
                index,
                fixed,
                option.peak + accumulator,
                step_seconds(problem, size, option.peak, option.seconds),
                option,
                self,
            )
            for index, option in enumerate(self._options(size, count > 1))
        ]

    def fastest(self, fits: Callable[[Candidate], bool]) -> Candidate | None:
        best = None
        for size in self.sizes:
            candidates = self.of_size(size)
            fitting = [candidate for candidate in candidates if fits(candidate)]
            if best and candidates and min(c.seconds for c in candidates) > best.seconds:
                break  # Smaller microbatches are slower still.
            best = min([best, *fitting] if best else fitting, key=lambda c: c.seconds, default=None)
        return best

    def leanest(self) -> Candidate:
        ends = dict.fromkeys((self.sizes[0], self.sizes[-1]))
        firsts = [candidate for size in ends for candidate in self.of_size(size)[:1]]
        return min(firsts, key=lambda candidate: candidate.fixed + candidate.temporaries)

    def every_layer(self, size: int) -> list[Candidate]:
        """A checkpoint on every layer, if there are layers and the caller left that open."""
        subject = self.problem.subject(size, accumulating=size < self.problem.length)
        is_open = self.strategy is None and self.recompute and subject.layers
        return Candidates(self.problem, size, Uniform()).of_size(size) if is_open else []

    def unsolved(self) -> Decision:
        """The step for no budget: the largest size, and only what the caller asked to recompute."""
        rows = self._rows(self.sizes[0])
        accumulating = self.sizes[0] < self.problem.length
        subjects = {n: self.problem.subject(n, accumulating=accumulating) for n in rows}
        return Decision(rows[0], {n: self._given(subject) for n, subject in subjects.items()})

    def decide(self, candidate: Candidate) -> Decision:
        size, *short = self._rows(candidate.size)
        chosen = candidate.option
        recipes = {size: chosen.recipe()}
        for rows in short:
            options = candidate.source._options(rows, True)
            fitting = [option for option in options if option.peak <= chosen.peak] or options[:1]
            recipes[rows] = fitting[-1].recipe()
        return Decision(size, recipes)

    def _rows(self, size: int) -> list[int]:
        return [n for n in (size, self.problem.length % size) if n]

    def _given(self, subject: Subject) -> Recipe:
        return self.strategy._recipe(subject) if self.strategy else ()

    def _find_options(self, rows: int, accumulating: bool) -> Sequence[_Option]:
        subject = self.problem.subject(rows, accumulating=accumulating)
        if self.strategy is None and self.recompute:
            front = subject.front
            points = enumerate(zip(front.peaks.tolist(), front.seconds.tolist(), strict=True))
            return [_Option(*point, functools.partial(front.recipe, i)) for i, point in points]
        try:
            recipe = self._given(subject)
        except BudgetError:  # MemoryBased's own limit, which a smaller microbatch may meet.
            if rows <= self.sizes[-1]:
                raise
            return []
        cost = price(subject.chain(recipe), recipe)
        return [_Option(cost.peak, cost.seconds, lambda: recipe)]


def step_seconds(problem: Problem, size: int, peak: int, seconds: float) -> float:
    """The time of all microbatches of `size`, if one has this peak and takes these seconds."""
    count = math.ceil(problem.length / size)
    accumulator = problem.accumulator_bytes if count > 1 else 0
    if count > 1:
        seconds += problem.subject(size, accumulating=True).looping_seconds
    # Each microbatch reads its gradients and the accumulator, and writes the accumulator.
    adding = 3 * accumulator / problem.hardware.bandwidth
    allocating = problem.hardware.allocation_seconds(peak + accumulator)
    return problem.length / size * seconds + count * adding + allocating


def _spanning(size: int, shards: int) -> int:
    if size % shards:
        raise ConfigError(
            f"A microbatch of {size} cannot span the {shards} shards of the batch. Its size counts "
            f"the examples on all devices: make it a multiple of {shards}."
        )
    return size


def _sizes(length: int) -> list[int]:
    """Falling sizes from `length` to 1: divisors, and others where those lie far apart."""
    divisors = [n for n in range(length, 0, -1) if length % n == 0]

    def falling() -> Iterator[int]:
        size = length
        while size > 1:
            yield size
            near = [n for n in divisors if size / 2 <= n <= size / _SIZE_STEP]
            size = near[0] if near else math.ceil(length / math.ceil(length / (size // 2)))
        yield 1

    return list(falling())
