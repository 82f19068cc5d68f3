import json

import pytest

from benchmarks import recorded


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt-scanned", "resnet"])
def test_plans_are_no_worse_than_the_recorded_ones(name):
    if not recorded.FILE.exists():
        pytest.skip("none were recorded with this JAX")
    before = json.loads(recorded.FILE.read_text())[name]
    for plan, old in zip(recorded.plans_of(name), before, strict=True):
        # A CPU's libraries take scratch space by the number of its cores.
        assert plan["peak"] <= max(old["budget"], 1.02 * old["peak"])
        assert plan.get("extra_time", 0) <= old.get("extra_time", 0) + 0.01
