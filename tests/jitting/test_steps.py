"""Steps as people write them, each against its plain twin."""

import numpy as np
import pytest

from benchmarks.own_steps import STEPS, Library

QUICK = ("NNX, with metrics",)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in STEPS]
)
def test_in_half_its_plain_peak_a_step_gives_its_twins_results(name):
    unlimited = STEPS[name](Library(0))
    budget = unlimited.step.plan_for(*unlimited.state, *unlimited.batch).peak_bytes // 2
    ours = STEPS[name](Library(budget))
    tolerance = 2e-3 if "L-BFGS" in name else 2e-5
    for actual, expected in zip(ours.advance(3), STEPS[name](Library()).advance(3), strict=True):
        assert actual.dtype == expected.dtype
        scale = max(np.abs(expected).max(), 1e-2)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)
    assert ours.step.plan.peak_bytes <= budget and "Planned peak" in str(ours.step.plan)
    assert sum(ours.step.plan.breakdown.values()) == ours.step.plan.peak_bytes
