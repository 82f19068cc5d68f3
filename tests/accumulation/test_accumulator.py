import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import core, nnx

from jaxckpt import ConfigError, GradientAccumulator, JaxckptError, WeightedMean


def filled(*grads, **options):
    accumulator = GradientAccumulator(**options)
    for one in grads:
        accumulator.add(one)
    return accumulator


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("sum", {"a": 12, "b": 40}),
        ("mean", {"a": 4, "b": 20}),
        (WeightedMean([1, 3, 4]), {"a": 4.75, "b": 25}),
    ],
)
def test_each_layer_is_counted_alone(mode, expected):
    accumulator = filled({"a": 2.0}, {"a": 4.0, "b": 10.0}, {"a": 6.0, "b": 30.0}, mode=mode)
    assert accumulator.pending() == {"a": 3, "b": 2}
    assert accumulator.norms() == pytest.approx(expected)
    assert accumulator.flush() == expected
    assert accumulator.pending() == accumulator.norms() == {}


@pytest.mark.parametrize("seed", range(5))
def test_random_subsets_match_numpy(seed):
    rng = np.random.default_rng(seed)
    accumulator, seen = GradientAccumulator("weighted_mean"), {}
    for _ in range(8):
        names = rng.choice(list("abcd"), size=rng.integers(1, 5), replace=False).tolist()
        grads = {name: rng.normal(size=3) for name in names}
        weight = rng.integers(1, 10)
        accumulator.add({"net": grads}, weight)
        for name, grad in grads.items():
            seen.setdefault(name, []).append((grad, weight))
    result = accumulator.flush()["net"]
    assert result.keys() == seen.keys()
    for name, pairs in seen.items():
        grads, weights = zip(*pairs, strict=True)
        np.testing.assert_allclose(result[name], np.average(grads, 0, weights), atol=1e-6)


def test_none_leaves_a_layer_out():
    assert filled([1.0, None, None], [3.0, (5.0,), None]).flush() == [2, (5,), None]


def test_frozen_dicts_are_merged():
    result = filled(core.freeze({"n": {"a": 1.0}}), core.freeze({"n": {"b": 2.0}})).flush()
    assert isinstance(result, core.FrozenDict) and result.unfreeze() == {"n": {"a": 1, "b": 2}}


def test_parts_of_an_nnx_state_come_back_whole():
    grads = nnx.state(nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0))))
    bias, kernel = nnx.split_state(grads, nnx.PathContains("bias"), ...)
    accumulator = filled(bias, kernel, kernel)
    assert accumulator.pending() == {"layers/0/bias": 1, "layers/0/kernel": 2}
    jax.tree.map(np.testing.assert_array_equal, accumulator.flush(), grads)


def test_mean_of_512_bfloat16_ones_leaves_the_input_readable():
    one = jnp.ones(2, jnp.bfloat16)
    result = filled(*[one] * 512).flush()
    assert (result.tolist(), result.dtype, one.tolist()) == ([1, 1], jnp.bfloat16, [1, 1])


def test_only_one_total_is_held():
    grad = jnp.ones(1237)
    accumulator = filled(*[grad] * 20)
    assert sum(x.shape == grad.shape for x in jax.live_arrays()) == 2
    assert accumulator.pending() == {"(root)": 20}


def test_a_nan_shows_in_its_window_and_not_in_the_next():
    accumulator = filled({"a": np.nan, "b": 1.0})
    assert np.isnan(accumulator.norms()["a"]) and np.isnan(accumulator.flush()["a"])
    accumulator.add({"a": 2.0})
    assert accumulator.flush() == {"a": 2}


def test_weight_0_adds_nothing():
    accumulator = GradientAccumulator("weighted_mean")
    accumulator.add({"a": np.nan, "b": np.nan}, weight=0)
    accumulator.add({"a": 3.0}, weight=jnp.asarray(2))
    assert accumulator.flush() == {"a": 3, "b": 0}


@pytest.mark.parametrize("clip_norm", [1.0, 100])
def test_clipping_matches_optax_on_the_combined_gradient(clip_norm):
    first, second = ({"a": jnp.array([3.0, n]), "b": jnp.array(n)} for n in (-20.0, 28.0))
    mean = jax.tree.map(lambda a, b: (a + b) / 2, first, second)
    expected, _ = optax.clip_by_global_norm(clip_norm).update(mean, optax.EmptyState())
    result = filled(first, second, clip_norm=clip_norm).flush()
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-6), result, expected)


def test_clipping_a_gradient_whose_square_overflows():
    result = filled(jnp.array([3e30, 4e30]), clip_norm=1).flush()
    np.testing.assert_allclose(result, [0.6, 0.8], rtol=1e-6)


@pytest.mark.parametrize(
    ("grads", "weight", "message"),
    [
        ({"a": 9.0, "b": {"w": jnp.ones(1)}}, None, r"b/w has shape \(1,\), but earlier.*\(2,\)"),
        ({"a": 9.0, "b": 9.0}, None, "at b are laid out as"),
        ({"a": 9.0, "c": jnp.arange(2)}, None, "of c must be a floating-point array, not int32"),
        ({"a": jnp.array(1j)}, None, "of a is complex"),
        ({"a": 9.0, "full": 9.0}, None, "gradient of full needs 3 weights, but mode has 2"),
        ({"a": 9.0}, 2, "weight= has no effect"),
        ({}, None, "no arrays"),
    ],
)
def test_a_refused_add_loses_nothing(grads, weight, message):
    first = {"a": 1.0, "b": {"w": jnp.ones(2)}, "full": 1.0}
    accumulator = filled(first, {"full": 1.0}, mode=WeightedMean([1, 1]))
    with pytest.raises(ConfigError, match=message):
        accumulator.add(grads, weight)
    assert accumulator.pending() == {"a": 1, "b/w": 1, "full": 2}
    jax.tree.map(np.testing.assert_array_equal, accumulator.flush(), first)


@pytest.mark.parametrize("weight", [None, -1, np.inf, jnp.nan, "3", jnp.ones(2)])
def test_bad_weights(weight):
    with pytest.raises(ConfigError, match="weight"):
        GradientAccumulator("weighted_mean").add(1.0, weight)


@pytest.mark.parametrize("clip_norm", [0, -1, np.nan, np.inf, "1", True])
def test_bad_clip_norm(clip_norm):
    with pytest.raises(ConfigError, match="clip_norm must be"):
        GradientAccumulator(clip_norm=clip_norm)


def test_flushing_nothing_is_an_error():
    with pytest.raises(JaxckptError, match="nothing to flush"):
        GradientAccumulator().flush()


def test_add_under_jit_is_refused():
    with pytest.raises(ConfigError, match=r"cannot run under jax\.jit"):
        jax.jit(GradientAccumulator().add)(1.0)
