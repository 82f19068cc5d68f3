"""The race alone, with made-up candidates, a made-up device and a made-up clock."""

import numpy as np
import pytest

from jaxckpt.planning.race import Race
from jaxckpt.planning.rounds import standings
from jaxckpt.planning.search import Search
from tests.planning.test_search import FIXED, Options, Result, WithBaseline, WithTiles

COMPILING = 10


class Device:
    """A step takes its estimate times `error`. The speed drifts, and each run is a little off."""

    def __init__(self, options, budget, error, limit=1000, seed=0, room=np.inf):
        self.now, self.error, self.rng, self.ran = 0.0, error, np.random.default_rng(seed), []
        self.search = Search(options, self.compile, budget)
        self.favourite, self.now = self.search.choose(), 0.0
        self.race = Race(
            self.search, self.run, lambda: limit - self.now, lambda c: c.estimate <= room, print
        )
        self.winner = self.race.winner(self.favourite, COMPILING)

    def compile(self, candidate):
        self.now += COMPILING
        return Result(candidate, candidate.estimate)

    def run(self, candidate):
        drift = 1 + 0.3 * np.sin(self.now / 20)
        seconds = self.truth(candidate) * drift * self.rng.lognormal(0, 0.02)
        self.now += seconds
        self.ran.append(candidate)
        return seconds

    def truth(self, candidate):
        return candidate.seconds * self.error(candidate)


@pytest.mark.parametrize("seed", range(20))
def test_the_winner_is_near_that_of_brute_force_although_the_device_drifts(seed):
    errors = dict(
        zip((8, 4, 2, 1), np.random.default_rng(seed).uniform(0.92, 1.08, 4), strict=True)
    )
    budget, options = 2000 + 100 * seed, Options(splitting=0.02)
    device = Device(options, budget, lambda c: errors[c.size], seed=seed)
    fitting = [c for n in options.sizes for c in options.of_size(n) if c.estimate <= budget]
    assert device.truth(device.winner) <= 1.03 * min(map(device.truth, fitting))
    assert max(c.estimate for c in device.ran) <= budget and not device.race.is_cut_short


def test_tiles_and_baselines_win_where_they_are_faster_than_estimated():
    tiles = Device(WithTiles(1.1), 5000, lambda c: 0.8 if c.variant else 1)
    assert (tiles.favourite.variant, tiles.winner.variant) == (0, 1)
    baseline = Device(WithBaseline(True, 1.05), FIXED + 6000, lambda c: 0.9 if c.baseline else 1)
    assert (baseline.favourite.baseline, baseline.winner.baseline) == ("", "dots")


@pytest.mark.parametrize("run", range(1, 5))
@pytest.mark.parametrize(("fastest", "error"), [("dots", 0.9), ("", 1)])
def test_one_disturbed_run_does_not_put_the_fastest_out(fastest, error, run):
    class Disturbed(Device):
        def run(self, candidate):
            is_disturbed = candidate.baseline == fastest and self.ran.count(candidate) == run
            return super().run(candidate) * (1.5 if is_disturbed else 1)

    device = Disturbed(WithBaseline(True, 1.05), FIXED + 6000, lambda c: error if c.baseline else 1)
    assert device.winner.baseline == fastest


def test_what_is_estimated_far_slower_is_not_compiled():
    device = Device(Options(splitting=1), 10**6, lambda c: 1)
    assert list(device.search.trials) == [device.winner]


@pytest.mark.parametrize("limit", [4, 15, 30, 45])
def test_it_ends_within_its_limit(limit):
    device = Device(Options(splitting=0.001), 10**6, lambda c: 1, limit)
    assert device.now <= limit + 0.5 and device.race.is_cut_short


def test_a_plan_that_the_device_has_no_room_for_now_is_not_run():
    device = Device(Options(splitting=-0.01), 10**6, lambda c: 1, room=2000)
    assert len(device.search.trials) > 2 and max(c.estimate for c in device.ran) <= 2000


def test_rivals_that_never_met_are_compared_through_one_that_met_both():
    rounds = [{"a": 2.0, "b": 1.0}, {"b": 3.0, "c": 1.5}, {"b": 4.0, "c": 2.0}, {"c": 1.0}]
    assert standings(rounds, "c") == pytest.approx({"a": 6.0, "b": 3.0, "c": 1.5})
