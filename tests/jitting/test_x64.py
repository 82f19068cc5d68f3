"""Planned steps under `jax_enable_x64`, where JAX's own counters and indices are 64 bits wide."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxckpt


def test_microbatches_keep_double_precision():
    random = np.random.default_rng(0)
    w, x = random.normal(size=(8, 512)), random.normal(size=(256, 8))
    both = jaxckpt.value_and_grad(lambda w, x: jnp.mean(jnp.tanh(x @ w) ** 2))
    with jax.enable_x64(True):
        planned = jaxckpt.jit(both, memory="400KiB")
        for ours, plain in zip(planned(w, x), jax.jit(both)(w, x), strict=True):
            assert ours.dtype == np.float64
            np.testing.assert_allclose(ours, plain, rtol=0, atol=1e-13)
        assert planned.plan.settings.gradient_accumulation > 1
