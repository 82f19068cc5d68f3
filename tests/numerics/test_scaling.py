import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxckpt import compress_state
from jaxckpt.numerics import scaling
from jaxckpt.numerics.scaling import scale_gradient, unscale, with_loss_scaling
from jaxckpt.rewrites.half.casting import autocast

W = np.random.default_rng(0).standard_normal((64, 64), np.float32)
ADAMW = optax.chain(optax.clip_by_global_norm(100.0), optax.adamw(0.1, weight_decay=0.1))


def stepper(tx):
    @jax.jit
    def step(params, state, grads):
        updates, state = tx.update(grads * state.loss_scale, state, params)
        return optax.apply_updates(params, updates), state

    return step


def bits(tree):
    return [np.asarray(x).tobytes() for x in jax.tree.leaves(tree)]


@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("wrap", [lambda tx: tx, compress_state])
def test_overflow_touches_nothing(bad, wrap):
    tx = with_loss_scaling(wrap(ADAMW))
    step = stepper(tx)
    params, state = step(W, tx.init(W), W)
    params = params.at[0, 0].set(-0.0)
    after, skipped = step(params, state, jnp.asarray(W).at[3, 4].set(bad))
    assert bits((after, skipped.inner_state)) == bits((params, state.inner_state))
    assert skipped.loss_scale == state.loss_scale / 2
    assert skipped.overflows == skipped.skipped == 1
    resumed, state = step(after, skipped, W)
    assert (state.overflows, state.skipped) == (0, 1)
    assert np.isfinite(resumed).all() and (resumed != after).all()


def test_good_steps_are_the_optimizers_and_the_scale_grows(monkeypatch):
    monkeypatch.setattr(scaling, "GROWTH_INTERVAL", 2)
    tx = with_loss_scaling(ADAMW)
    step, params, state, want, plain, scales = stepper(tx), W, tx.init(W), W, ADAMW.init(W), []
    for _ in range(4):
        params, state = step(params, state, W)
        updates, plain = ADAMW.update(W, plain, want)
        want = want + updates
        scales.append(float(state.loss_scale))
    np.testing.assert_allclose(params, want, atol=1e-4)
    assert scales == [2**15, 2**16, 2**16, 2**17]


def test_the_scale_is_bounded_and_endless_overflow_is_counted(monkeypatch):
    monkeypatch.setattr(scaling, "GROWTH_INTERVAL", 1)
    tx = with_loss_scaling(optax.sgd(0.1))
    step, state = stepper(tx), tx.init(W)
    for _ in range(12):
        _, state = step(W, state, W)
    assert state.loss_scale == scaling.MAX_SCALE
    for _ in range(scaling.HOPELESS_OVERFLOWS):
        _, state = step(W, state, W * np.nan)
    assert state.loss_scale == scaling.MIN_SCALE
    assert state.overflows == scaling.HOPELESS_OVERFLOWS


def test_scaling_rescues_small_gradients_and_keeps_the_value():
    def objective(w):
        return (W @ w).sum() * 1e-8, "extras"

    def half(w):
        return autocast(lambda w: objective(w)[0], "float16")(w), 7

    state = with_loss_scaling(ADAMW).init(W)
    (value, _), lost = jax.value_and_grad(half, has_aux=True)(W)
    scaled = scale_gradient(half, state.loss_scale)
    (same, extras), grads = jax.value_and_grad(scaled, has_aux=True)(W)
    assert same == value and extras == 7 and not lost.any()
    want = jax.grad(objective, has_aux=True)(W)[0]
    np.testing.assert_allclose(unscale(grads, state), want, atol=1e-9)


def test_the_state_is_not_copied():
    params = [jax.ShapeDtypeStruct((256, 256), jnp.float32)] * 8

    def temporaries(tx):
        def step(params, state, x):
            def loss(params):
                return functools.reduce(lambda h, w: jnp.tanh(h @ w), params, x).sum()

            updates, state = tx.update(jax.grad(loss)(params), state, params)
            return optax.apply_updates(params, updates), state

        args = params, jax.eval_shape(tx.init, params), jnp.ones((8, 256))
        compiled = jax.jit(step, donate_argnums=(0, 1)).lower(*args).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    # All gradients wait for the verdict, which is one copy of the weights. The state is two.
    assert temporaries(with_loss_scaling(optax.adamw(0.1))) < 1.25 * 8 * 256 * 256 * 4
