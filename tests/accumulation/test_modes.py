import jax.numpy as jnp
import numpy as np
import pytest

from jaxckpt import ConfigError, Mean, Sum, WeightedMean
from jaxckpt.accumulation.modes import parse_mode


def test_modes_are_values_with_names():
    assert list(map(parse_mode, ["sum", "mean", "weighted_mean"])) == [
        Sum(),
        Mean(),
        WeightedMean(),
    ]
    assert len({Sum(), Mean(), WeightedMean([1, 2]), WeightedMean(jnp.array([1.0, 2.0]))}) == 3


@pytest.mark.parametrize(
    ("mode", "message"), [("avg", "one of 'sum'"), (None, "one of"), (Mean, r"write Mean\(\)")]
)
def test_unknown_mode(mode, message):
    with pytest.raises(ConfigError, match=message):
        parse_mode(mode)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, np.nan], "finite"),
        ([np.inf], "finite"),
        ([0, 0], "sum to zero"),
        ([0.1, 0.2, -0.3], "sum to zero"),
        ([1, -1, 5], "first 2 weights"),
        ([], "non-empty sequence"),
        (3, "non-empty sequence"),
        (["1"], "of numbers"),
        ([[1], [1, 2]], "of numbers"),
    ],
)
def test_bad_weights(weights, message):
    with pytest.raises(ConfigError, match=message):
        WeightedMean(weights)
