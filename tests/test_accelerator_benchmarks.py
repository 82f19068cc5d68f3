"""The path that the benchmarks take on an attached device, here a CPU."""

import pytest

from benchmarks.accelerators import ATTACHED, Job, measure
from benchmarks.llama import Llama


@pytest.mark.slow
def test_a_fully_sharded_step_is_planned_and_run():
    job = Job(Llama(2, 32, 2, 64, 64), (8, 16), ATTACHED, split=True, precision=None)
    result = measure(job)
    assert "4 × cpu" in result.report and "Compile-only" not in result.report
    assert 0 < result.activations < result.peak <= result.budget
    assert result.allocator_peak is None  # A CPU's allocator keeps no figures.
