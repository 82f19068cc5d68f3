"""The search alone, with made-up candidates and a made-up compiler."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
import pytest

from jaxckpt.planning.search import Candidate, Search, Variant

FIXED = 1000


class Result(NamedTuple):
    candidate: Candidate
    peak: int
    compiled: object = True


class Options:
    """Memory grows with the microbatch. Recomputing and splitting both cost time."""

    is_measured = True

    def __init__(self, sizes=(8, 4, 2, 1), splitting=0.05):
        self.sizes, self.splitting = list(sizes), splitting

    def of_size(self, size):
        slower = 1 + self.splitting * (self.sizes[0] / size - 1)
        return [
            Candidate(size, i, FIXED, 300 + size * (100 + 20 * i), slower * (1.4 - i / 50), list)
            for i in range(20)
        ]

    def variants(self, size):
        return []

    def baselines(self, size):
        return []

    def guaranteed(self, tried):
        return []

    def every_layer(self, like):
        return []


def search(budget, error=lambda candidate: 1.0, options=None):
    return Search(
        options or Options(), lambda c: Result(c, c.fixed + int(c.temporaries * error(c))), budget
    )


def fastest(found):
    return found.trials[found.choose()]


def noise(seed, spread):
    return lambda c: np.random.default_rng([seed, c.size, c.index]).uniform(1 / spread, spread)


@pytest.mark.parametrize("budget", range(1400, 5400, 400))
@pytest.mark.parametrize("error", [1.0, 0.85, 1.3])
def test_an_even_error_is_learned_and_the_result_is_near_the_best(budget, error):
    found = search(budget, lambda _: error)
    result = fastest(found)
    every = (c for size in found.space.sizes for c in found.space.of_size(size))
    fitting = [c.seconds for c in every if FIXED + int(c.temporaries * error) <= budget]
    assert found.fits(result) == bool(fitting)
    if fitting:
        assert result.candidate.seconds <= 1.04 * min(fitting)
        assert len(found.trials) <= 3


@pytest.mark.parametrize("seed", range(30))
def test_the_budgets_that_fit_are_exactly_those_from_the_minimum_on(seed):
    error, options = noise(seed, 1.35), Options((8, 4, 2, 1) if seed % 2 else (8,))
    least = fastest(search(1, error, options)).peak
    for budget in [least - 1, least, *range(FIXED, 3000, 37)]:
        found = search(budget, error, options)
        result = fastest(found)
        assert found.fits(result) == (budget >= least)
        assert found.fits(result) or result.peak == least
        assert len(found.trials) <= 7


def test_one_bad_miss_does_not_rule_out_a_far_faster_size():
    def error(c):
        return 3.0 if c.size == 8 and c.index else 1.0

    assert fastest(search(2800, error, Options(splitting=5))).candidate.size == 8


def test_a_step_that_the_compiler_refuses_never_fits():
    found = Search(Options(), lambda c: Result(c, c.estimate, c.size < 8 or None), 10**6)
    assert fastest(found).candidate.size < 8


@pytest.mark.parametrize("budget", range(1300, 2300, 130))
def test_the_largest_size_is_that_of_brute_force(budget):
    fitting = [size for size in range(1, 9) if FIXED + int((300 + 100 * size) * 1.1) <= budget]
    assert search(budget, lambda _: 1.1).largest_size() == max(fitting, default=0)


class WithTiles(Options):
    """Each further tiling has a third of the memory, and its own factor on the time."""

    def __init__(self, *factors):
        super().__init__(sizes=(1,))
        self.factors, self.priced = factors, set()

    def variants(self, size):
        return [
            Variant(factor, functools.partial(self.tiled, variant, factor))
            for variant, factor in enumerate(self.factors, 1)
        ]

    def tiled(self, variant, factor):
        self.priced.add(variant)
        return [
            dataclasses.replace(
                c,
                temporaries=c.temporaries // 3**variant,
                seconds=c.seconds * factor,
                variant=variant,
            )
            for c in self.of_size(1)
        ]


@pytest.mark.parametrize(
    ("factors", "budget", "variant"),
    [((1.1, 1.2), 5000, 0), ((0.8, 1.2), 5000, 1), ((1.1, 1.2), 1300, 1), ((1.1, 1.2), 1100, 2)],
)
def test_tiles_are_taken_where_they_are_needed_or_faster(factors, budget, variant):
    assert fastest(search(budget, options=WithTiles(*factors))).candidate.variant == variant


def test_tiles_that_all_compile_too_large_do_not_set_the_minimum():
    def error(c):
        return 50.0 if c.variant else 1.0

    options = WithTiles(0.5, 0.6, 0.7)
    assert fastest(search(1, error, options)).peak == options.of_size(1)[0].estimate


def test_a_tiling_whose_tiles_alone_pass_the_budget_is_not_estimated():
    class Bounded(WithTiles):
        def variants(self, size):
            large, small = super().variants(size)
            return [large._replace(least=1101), small]

    options = Bounded(1.1, 1.2)
    assert fastest(search(1100, options=options)).candidate.variant == 2
    assert options.priced == {2}


def test_offloading_that_saves_nothing_does_not_raise_the_floor():
    class Offloading(Options):
        def of_size(self, size):
            own = super().of_size(size)
            return [
                dataclasses.replace(c, temporaries=9 + c.index, host_bytes=1) for c in own
            ] + own

    found = search(1, lambda c: 500 if c.host_bytes else 1, Offloading(sizes=(1,)))
    assert fastest(found).peak == fastest(search(1, options=Options(sizes=(1,)))).peak


def test_with_room_a_slower_tiling_is_not_even_priced():
    options = WithTiles(1.1, 1.2)
    fastest(search(5000, options=options))
    assert not options.priced


class WithBaseline(Options):
    """The leaner a plan, the more FLOPs it repeats. The baseline is slow, and repeats few."""

    def __init__(self, is_measured, seconds=1.3):
        super().__init__(sizes=(8,))
        self.is_measured = is_measured
        self.dots = Candidate(8, 0, FIXED, 2000, seconds, list, flops=lambda: 3, baseline="dots")

    def of_size(self, size):
        own = super().of_size(size)
        return [dataclasses.replace(c, flops=lambda c=c: 19 - c.index) for c in own]

    def baselines(self, size):
        return [self.dots]


@pytest.mark.parametrize("error", [0.85, 1.0, 1.2])
def test_at_a_baselines_own_peak_no_more_is_recomputed(error):
    budget = FIXED + int(2000 * error)
    found = search(budget, lambda c: error if c.baseline else 1.0, WithBaseline(is_measured=False))
    result = fastest(found)
    assert found.fits(result) and result.candidate.flops() <= 3 and len(found.trials) <= 3


def test_with_room_a_faster_plan_that_recomputes_no_more_beats_the_baseline():
    chosen = search(FIXED + 4000, options=WithBaseline(is_measured=False)).choose()
    assert not chosen.baseline and chosen.flops() <= 3


@pytest.mark.parametrize(("seconds", "name"), [(1.35, ""), (1.0, "dots")])
def test_where_the_rates_are_measured_time_alone_decides(seconds, name):
    assert search(FIXED + 2000, options=WithBaseline(True, seconds)).choose().baseline == name


class WithGuarantee(Options):
    def __init__(self, temporaries):
        super().__init__(sizes=(8,))
        self.plain = Candidate(8, 0, FIXED, temporaries, 1.0, list, baseline="plain")

    def guaranteed(self, tried):
        return [self.plain]


def test_a_guaranteed_step_that_compiles_smallest_sets_the_minimum():
    def error(c):
        return 0.75 if c.baseline else 1.0

    options, least = WithGuarantee(1400), FIXED + 1050
    assert fastest(search(1, error, options)).peak == least
    for budget in range(least - 2, least + 200):
        found = search(budget, error, options)
        assert found.fits(fastest(found)) == (budget >= least)


def test_a_guaranteed_step_out_of_reach_is_not_compiled():
    found = search(1, options=WithGuarantee(3000))
    found.choose()
    assert len(found.trials) == 1
