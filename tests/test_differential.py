"""A share of the random steps of `benchmarks.differential`."""

import numpy as np
import pytest

from benchmarks.differential import compare, kinds, meshes
from benchmarks.differential.grammar import Step


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_a_random_step_gives_what_jax_jit_does(seed):
    outcome = compare.outcome_of(Step.of(seed))
    assert outcome.faults == [] and outcome.rewrites


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "axis_types"), [(6, "Auto"), (13, "Explicit"), (14, "Auto"), (17, "Explicit")]
)
def test_a_random_step_on_a_mesh_gives_what_one_device_does(seed, axis_types):
    outcome = meshes.outcome_of(meshes.step_of(seed, axis_types=axis_types))
    assert outcome.faults == [] and "all-reduce" in outcome.rewrites


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_a_random_model_of_each_other_kind_gives_what_jax_jit_does(seed):
    outcome = kinds.outcome_of(kinds.step_of(seed, stack="one"))
    assert outcome.faults == [] and outcome.rewrites


@pytest.mark.parametrize(
    "spoil", [lambda x: x * 1.01, lambda x: np.where(x > 1, np.nan, x), np.zeros_like]
)
def test_the_judge_sees_a_wrong_result(spoil):
    move = np.linspace(0, 2, 99)
    right = compare.Results(np.float64(1), [move], [])
    assert not list(compare.differences(right, right, None))
    assert list(compare.differences(right._replace(moves=[spoil(move)]), right, None))
