"""Convolutions in loops and recomputed max pools, as a CPU's steps spell them."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxckpt
from jaxckpt.ir.cpu_forms import with_cpu_forms
from jaxckpt.ir.evaluate import run
from jaxckpt.ir.program import trace

NHWC = ("NHWC", "HWIO", "NHWC")


def normal(*shape, dtype=jnp.float32):
    return jnp.asarray(np.random.default_rng(shape).normal(size=shape), dtype)


def respelt(fn, *args):
    """Returns the results of `fn` in the CPU's forms, and the names of its operations."""
    program = with_cpu_forms(trace(fn, *args))
    return jax.jit(lambda *args: run(program, args))(*args), {x.name for x in program.walk()}


def pool(x, window, strides=None, padding="VALID", largest=True):
    start, pick = (-np.inf, lax.max) if largest else (np.inf, lax.min)
    return lax.reduce_window(x, np.array(start, x.dtype), pick, window, strides or window, padding)


CONVOLUTIONS = {
    "strided": ((2, 9, 8, 3), (3, 2, 3, 4), NHWC, {"window_strides": (2, 1)}),
    "dilated": ((2, 7, 8, 3), (3, 2, 3, 4), NHWC, {"lhs_dilation": (2, 1), "rhs_dilation": (1, 2)}),
    "grouped": ((2, 4, 7, 8), (6, 2, 3, 2), ("NCHW", "OIHW", "NHWC"), {"feature_group_count": 2}),
    "shuffled": ((7, 2, 3, 8), (2, 4, 3, 3), ("HNCW", "WOHI", "CWNH"), {}),
    "volume": ((1, 4, 5, 6, 2), (2, 3, 2, 2, 3), ("NDHWC", "DHWIO", "NDHWC"), {}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution_in_a_loop_keeps_its_gradients(name):
    image, kernel, layout, options = CONVOLUTIONS[name]
    axes = len(image) - 2
    options = {"window_strides": (1,) * axes, "padding": [(2, -1)] * axes} | options

    def loss(w, xs):
        def one(x):
            return jnp.sin(lax.conv_general_dilated(x, w, dimension_numbers=layout, **options))

        return lax.map(one, xs).sum()

    args, gradient = (normal(*kernel), normal(2, *image)), jax.grad(loss, (0, 1))
    for ours, plain in zip(respelt(gradient, *args)[0], jax.jit(gradient)(*args), strict=True):
        np.testing.assert_allclose(ours, plain, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("dtype", "options", "is_respelt"),
    [
        (jnp.float32, {"window": (1, 2, 3, 1)}, True),
        (jnp.bfloat16, {"window": (2, 2, 2, 1), "largest": False}, True),
        (jnp.float32, {"window": (1, 3, 3, 1), "strides": (1, 2, 2, 1)}, False),
        (jnp.float32, {"window": (1, 2, 2, 1), "padding": "SAME"}, False),
    ],
)
def test_a_recomputed_pool_selects_the_same_elements(dtype, options, is_respelt):
    values = np.array([0, -0.0, 1, 1, 2, np.nan, np.inf, -np.inf])
    x = jnp.asarray(np.random.default_rng(0).choice(values, (4, 9, 11, 8)), dtype)

    def gradient(x):
        y, pullback = jax.vjp(jax.checkpoint(lambda x: pool(x, **options)), x)
        return pullback(normal(*y.shape, dtype=dtype))

    (ours,), names = respelt(gradient, x)
    assert ("select_and_scatter_add" not in names) == is_respelt
    np.testing.assert_array_equal(ours, jax.jit(gradient)(x)[0])


def small_net(w, x):
    for kernel in w:
        x = jax.nn.relu(lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, NHWC))
        x = pool(x, (1, 2, 2, 1))
    return (x**2).mean()


@pytest.mark.slow
def test_microbatches_run_every_convolution_in_the_librarys_layout():
    w, x = [normal(3, 3, 2, 4), normal(3, 3, 4, 4)], normal(5, 17, 16, 2)

    def loss(w, x, key):
        return jaxckpt.Loss(small_net(w, x), weight=len(x))

    step = jaxckpt.make_train_step(loss, optax.sgd(1.0), w, x, microbatch_size=2)
    assert set(re.findall(r"dim_labels=([\w>-]+)", step.compiled.as_text())) == {"b01f_01io->b01f"}
    grads = jax.jit(jax.grad(small_net))(w, x)
    expected = [a - b for a, b in zip(w, grads, strict=True)]
    state, _ = step(step.init(w, jax.random.key(0)), x)
    for ours, plain in zip(state.model, expected, strict=True):
        np.testing.assert_allclose(ours, plain, rtol=1e-4, atol=1e-3)


@pytest.mark.slow
def test_the_smallest_step_with_pools_has_the_plain_gradient():
    w, x = [normal(3, 3, 2, 4), normal(3, 3, 4, 4), normal(3, 3, 4, 2)], normal(1, 33, 32, 2)
    with pytest.raises(jaxckpt.BudgetError) as refusal:
        jaxckpt.jit(jaxckpt.grad(small_net), memory=1).plan_for(w, x)
    grads = jaxckpt.jit(jaxckpt.grad(small_net), memory=refusal.value.minimum_bytes)(w, x)
    for ours, plain in zip(grads, jax.jit(jax.grad(small_net))(w, x), strict=True):
        np.testing.assert_allclose(ours, plain, rtol=1e-4, atol=1e-3)
