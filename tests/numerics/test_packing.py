"""Moments in 4 bits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxckpt import (
    BudgetError,
    CheckpointConfig,
    Checkpointer,
    ConfigError,
    MemoryConfig,
    compress_state,
    make_train_step,
)
from jaxckpt.numerics.packing import Packed, decode, encode, encode_relative, scales_shape
from tests.numerics.test_compression import OPTIMIZERS, PARAMS, normal, run


def test_stored_codes_keep_their_meaning():
    signed = Packed(np.array([0x1F, 0x98], np.uint8).view(np.int8), np.array([2], np.float32))
    np.testing.assert_allclose(decode(signed), [2, -2, 0, 2 / 49], 1e-6)
    unsigned = Packed(np.array([0xEF, 0x10, 0xFF], np.uint8), np.array([2, 8], np.float32))
    np.testing.assert_allclose(decode(unsigned), [2, 1, 0, 8 / 2**14, 8, 8], 1e-6)


def test_a_negative_scale_marks_wide_codes_and_relative_first_moments():
    second = Packed(np.array([0xCF, 0x1B, 0xD0], np.uint8), np.array([-8], np.float32))
    np.testing.assert_array_equal(decode(second), [8, 1, 2.0**-4, 2.0**-44, 0, 2])
    first = Packed(np.array([0xFF, 0xF1, 0x9F], np.uint8).view(np.int8), np.array([-2], np.float32))
    np.testing.assert_allclose(decode(first, second), [2, 1, -1 / 4, 2.0**-22, 2, 1 / 49], 1e-6)


def test_rounding_is_right_on_average_over_twelve_digits():
    nu = np.tile(np.logspace(-12, 0, 128, dtype=np.float32), (64, 1))
    mu = np.sqrt(nu) * np.tile(np.float32([0.3, -1]), 64)
    seconds = [encode(nu, step, signed=False, blocks=(64, 1)) for step in range(100)]
    np.testing.assert_allclose(np.mean([decode(x) for x in seconds], (0, 1)), nu[0], 0.02)
    firsts = [decode(encode_relative(mu, step, seconds[0]), seconds[0]) for step in range(100)]
    np.testing.assert_allclose(np.mean(firsts, (0, 1)), mu[0], 0.02)


@pytest.mark.slow_after(4)
@pytest.mark.parametrize("signed", [True, False])
@pytest.mark.parametrize("shape", [(37, 256), (4102,), (3, 3, 32, 32), (768, 7), (5, 1000)])
def test_rounding_is_right_on_average_and_keeps_zeros(shape, signed):
    x = normal(0, *shape) * (normal(1, *shape) > -1)
    x = x if signed else x * x
    store = functools.partial(encode, signed=signed, blocks=scales_shape(jnp.asarray(x)))
    stored = store(x, 3)
    back = np.asarray(decode(stored))
    assert stored.codes.nbytes * 8 == x.nbytes
    assert not back[x == 0].any() and (signed or back[x > 0].all())
    np.testing.assert_allclose(decode(store(back, 4)), back, 1e-6)
    mean = np.mean([decode(store(x, step)) for step in range(100)], 0)
    assert np.linalg.norm(mean - x) < 0.01 * np.linalg.norm(x)


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_tracks_float32(name):
    tx, moments = OPTIMIZERS[name]
    grads = {k: normal(2, 20, *x.shape) + x for k, x in PARAMS.items()}
    want, _ = run(tx, PARAMS, grads)
    got, state = run(compress_state(tx, bits=4), PARAMS, grads)
    packed = jax.tree.leaves(state, lambda x: isinstance(x, Packed))
    assert sum(isinstance(x, Packed) for x in packed) == moments
    assert np.linalg.norm(got["w"] - want["w"]) < 0.25 * np.linalg.norm(want["w"] - PARAMS["w"])


@pytest.mark.parametrize(("digits", "least"), [(1, 0.7), (6, 0.6)], ids=["fine", "wide"])
def test_slow_moments_decay_and_no_step_is_overlong(digits, least):
    grads = normal(0, 2000, 32, 128) * np.logspace(-digits, 0, 128, dtype=np.float32)
    grads[1000:, :, 96:120] *= 0.1
    grads[:, :, :8] = 0
    tx = compress_state(optax.adam(1.0), bits=4)

    def step(state, g):
        updates, state = tx.update(g, state)
        return state, (jnp.abs(updates).max(), jnp.abs(updates[:, :8]).max())

    state, (longest, idle) = jax.lax.scan(step, tx.init(grads[0]), grads)
    assert longest.max() <= 1.501 and not idle.any()
    _, plain = run(optax.adam(1.0), grads[0], grads)
    ratios = decode(state.inner_state[0].nu)[:, 8:] / plain[0].nu[:, 8:]
    has_fallen = np.isin(np.arange(8, 128), np.arange(96, 120))
    assert 0.9 < ratios[:, ~has_fallen].mean() < 1.1
    # Between two codes a moment falls at a steady rate, and so sooner than by exponential decay.
    assert least < ratios[:, has_fallen].mean() < 1.1


def test_an_array_with_no_even_axis_is_stored_in_8_bits():
    state = compress_state(optax.sgd(0.1, 0.9), bits=4).init(jnp.ones((65, 67)))
    assert state.inner_state[0].trace.codes.shape == (65, 67)


@pytest.mark.parametrize("bits", [2, 16, "4", 4.5, None])
def test_other_widths_are_refused(bits):
    with pytest.raises(ConfigError, match="8 or 4"):
        compress_state(optax.adam(0.1), bits=bits)
    with pytest.raises(ConfigError, match="8 or 4"):
        MemoryConfig(compress_state=bits)


def loss_fn(w, x, key):
    return jnp.mean((x @ w) ** 2)


def test_a_step_has_it_only_if_asked_and_its_checkpoint_restores(tmp_path):
    problem = loss_fn, optax.adam(0.1), normal(0, 256, 256), normal(1, 2, 256)
    with pytest.raises(BudgetError, match=r"compress_state=4 .* about 4\d\d.* KiB"):
        make_train_step(*problem, memory=MemoryConfig("500kB"))
    step = make_train_step(*problem, memory=MemoryConfig(compress_state=4))
    assert step.plan.breakdown["optimizer state"] <= 0.14 * 2 * problem[2].nbytes
    state, _ = step(step.init(problem[2], jax.random.key(0)), problem[3])
    with Checkpointer(CheckpointConfig(tmp_path)) as checkpointer:
        checkpointer.save(1, state)
        checkpointer.wait()
        restored = checkpointer.restore(step.init(problem[2], jax.random.key(0))).state
    np.testing.assert_array_equal(*(step(s, problem[3])[0].model for s in (restored, state)))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharding_changes_no_code(kind):
    sharding = NamedSharding(jax.make_mesh((4,), ("x",), (kind,)), PartitionSpec(None, "x"))
    tx, w = compress_state(optax.adam(0.1), bits=4), normal(0, 64, 256)
    update = jax.jit(lambda w: tx.update(w, tx.init(w))[1].inner_state[0].nu.codes)
    expected = update(w)
    with jax.set_mesh(sharding.mesh):
        np.testing.assert_array_equal(update(jax.device_put(w, sharding)), expected)
