"""The benchmark's specialists must compute what the plain models do."""

import jax
import numpy as np
import pytest

from benchmarks.other_kinds import filled
from benchmarks.other_models import WORKLOADS


@pytest.mark.slow
@pytest.mark.parametrize("name", WORKLOADS)
def test_both_forms_have_one_gradient(name):
    plain, by_hand = (WORKLOADS[name](by_hand, True) for by_hand in (False, True))
    args = filled(plain.weights), filled(plain.batch, 1)
    expected, found = (jax.jit(jax.value_and_grad(x.loss))(*args) for x in (plain, by_hand))
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(x, y, atol=1e-3 * np.abs(y).max())
