"""Scans whose wide inputs are made inside them, against plain `jax.grad`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxckpt
from jaxckpt.ir.evaluate import run
from jaxckpt.ir.program import trace
from jaxckpt.rewrites.scan_inputs import with_inputs_inside

LENGTH, WIDTH, STATE = 256, 32, 16
draw = np.random.default_rng(0)
A, U, B = (
    0.3 * draw.normal(size=shape).astype("f")
    for shape in ((WIDTH, STATE), (2, LENGTH, WIDTH), (2, LENGTH, STATE))
)


def selective(a, u, b, *, reverse=False, noisy=False, also_read=False):
    steps = jax.nn.softplus(u)
    decay = jnp.exp(-steps[..., None] * a * a)
    push = jax.nn.silu(jnp.einsum("btd,btn->btdn", steps * u, b))
    if noisy:
        push *= jax.random.bernoulli(jax.random.key(0), 0.9, push.shape)
        push += jnp.arange(LENGTH, dtype=a.dtype)[:, None, None] / LENGTH

    def step(h, given):
        h = given[0] * h + given[1]
        return h, jnp.einsum("bdn,bn->bd", h, given[2])

    xs = [x.swapaxes(0, 1) for x in (decay, push, b)]
    last, ys = jax.lax.scan(step, jnp.zeros_like(decay[:, 0]), xs, reverse=reverse)
    value = jnp.mean(ys.astype("f") ** 2) + last.astype("f").mean()
    return value + sum(x.var() for x in xs[:2]) if also_read else value


def in_layers(a, u, b):
    layer = jax.checkpoint(lambda total, a: (total + selective(a, u * (1 + total), b), None))
    return jax.lax.scan(layer, 0.0, jnp.stack([a, 2 * a]))[0]


def rewritten(fn, *args):
    program = trace(lambda *xs: [fn(*xs)], *args)
    inside = with_inputs_inside(program)
    return inside is not program, lambda *xs: run(inside, xs)[0]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    "fn",
    [functools.partial(selective, reverse=True, noisy=True), selective, in_layers],
    ids=["reversed, with draws and positions", "plain", "in layers"],
)
def test_values_and_gradients_are_the_plain_ones(fn):
    applies, inside = rewritten(fn, A, U, B)
    found, expected = (jax.jit(jax.value_and_grad(f, (0, 1, 2)))(A, U, B) for f in (inside, fn))
    assert applies
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(x, y, atol=1e-4 * np.abs(y).max())


def test_inputs_that_are_read_elsewhere_too_stay_outside():
    assert not rewritten(functools.partial(selective, also_read=True), A, U, B)[0]


@pytest.mark.slow
def test_a_weights_gradient_in_bfloat16_is_not_summed_in_16_bits():
    args = [jnp.asarray(x, jnp.bfloat16) for x in (A, U, B)]
    exact = jax.grad(selective)(*(x.astype("f") for x in args))
    applies, inside = rewritten(selective, *args)
    ours, plain = (np.linalg.norm(jax.jit(jax.grad(f))(*args) - exact) for f in (inside, selective))
    assert applies and ours < 1.5 * plain


@pytest.mark.slow
def test_the_planner_fits_a_scan_in_less_than_one_of_its_inputs():
    budget = 4 * U.size * STATE
    step = jaxckpt.jit(jaxckpt.grad(selective), memory=budget // 2)
    np.testing.assert_allclose(step(A, U, B), jax.grad(selective)(A, U, B), rtol=1e-3, atol=1e-6)
    again = jaxckpt.jit(jaxckpt.grad(selective), memory=budget, plan=step.plan.to_json())
    assert again.plan_for(A, U, B).peak_bytes == step.plan.peak_bytes
    assert "wide inputs are made inside" in " ".join(str(step.plan).split())
