"""Training in each form ends at the weights that plain optax reaches on the full batch."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxckpt import GradientAccumulator, Loss, accumulate, microbatch_value_and_grad

RNG = np.random.default_rng(0)
PARAMS = {"w": RNG.normal(size=(4, 5)).astype(np.float32), "b": np.ones(5, np.float32)}
# In microbatches of three rows: 1 token, 18, none, and a short last one.
TOKENS = np.array([1, 0, 0, 9, 4, 5, 0, 0, 0, 7])
BATCHES = [
    {"x": RNG.normal(size=(10, 9, 4)).astype(np.float32), "mask": np.arange(9) < TOKENS[:, None]}
    for _ in range(3)
]
OPTIMIZERS = {
    "sgd": optax.sgd(0.1, momentum=0.9),
    "adamw": optax.chain(
        optax.clip_by_global_norm(0.05), optax.adamw(optax.cosine_decay_schedule(0.1, 4))
    ),
    "adafactor": optax.adafactor(0.1, min_dim_size_to_factor=2),
    "muon": optax.contrib.muon(0.1),
}


def loss_fn(params, batch, key=None):
    errors = (jnp.tanh(batch["x"] @ params["w"] + params["b"]) ** 2).mean(-1)
    tokens = batch["mask"].sum()
    return Loss((errors * batch["mask"]).sum() / tokens, weight=tokens)


grad = jax.jit(jax.grad(lambda params, batch: loss_fn(params, batch).value))
microbatched = microbatch_value_and_grad(loss_fn, microbatch_size=3)


def microbatches(batch):
    return [jax.tree.map(lambda x, i=i: x[i : i + 3], batch) for i in range(0, 10, 3)]


@functools.cache
def jitted_update(name):
    return jax.jit(OPTIMIZERS[name].update)


def train(name, gradient):
    params, state = PARAMS, OPTIMIZERS[name].init(PARAMS)
    for batch in BATCHES:
        updates, state = jitted_update(name)(gradient(params, batch), state, params)
        params = optax.apply_updates(params, updates)
    return params


def with_accumulate(name):
    tx = accumulate(OPTIMIZERS[name], 4, "weighted_mean")
    params, state = PARAMS, tx.init(PARAMS)
    for batch in BATCHES:
        for part in microbatches(batch):
            updates, state = tx.update(grad(params, part), state, params, weight=part["mask"].sum())
            params = optax.apply_updates(params, updates)
    return params


def with_loop(name):
    return train(name, lambda params, batch: microbatched(params, batch)[1])


def with_accumulator(name):
    accumulator = GradientAccumulator("weighted_mean")

    def gradient(params, batch):
        for part in microbatches(batch):
            accumulator.add(grad(params, part), part["mask"].sum())
        return accumulator.flush()

    return train(name, gradient)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("form", [with_accumulate, with_loop, with_accumulator])
def test_training_equals_the_full_batch(form, name):
    actual, expected = form(name), train(name, grad)
    assert not np.allclose(expected["w"], PARAMS["w"], atol=1e-3)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), actual, expected)
