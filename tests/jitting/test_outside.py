"""Work around a step's gradient that the planner reaches, against the same step under `jax.jit`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxckpt

draw = np.random.default_rng(0)
W, X = (draw.normal(size=shape).astype("f") for shape in ((8, 1024), (2, 256, 8)))
Y = draw.integers(0, 1024, (2, 256), np.int32)
LOGITS = 4 * Y.size * 1024


def assert_close(found, expected):
    def check(x, y):
        if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
            x, y = jax.random.key_data(x), jax.random.key_data(y)
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-6)

    jax.tree.map(check, found, expected)


def step(lib, metric, w, x, y, key):
    def loss(w):
        logits = x @ w
        value = optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()
        return value, (logits, jax.random.fold_in(key, 1))

    (value, (logits, key)), grad = lib.value_and_grad(loss, has_aux=True)(w)
    new = w - grad
    return new, value, metric(logits, y % 7, value, new), jax.random.split(key)


SHED = {
    "accuracy": lambda logits, y, value, w: (logits.argmax(-1) % 7 == y).mean() / value,
    "unused": lambda logits, y, value, w: 0.0,
    "entropy": lambda logits, y, value, w: (
        -(jax.nn.softmax(logits) * jax.nn.log_softmax(logits)).sum(-1) * w.mean()
    ),
    "top": lambda logits, y, value, w: jax.lax.top_k(logits, 3)[1],
}
KEPT = {
    "returned": lambda logits, y, value, w: (logits, logits.max()),
    "with the new weights": lambda logits, y, value, w: (logits * w[0]).sum(-1),
    "multiplied": lambda logits, y, value, w: logits @ W.T,
}


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("name", [*SHED, *KEPT])
def test_what_reads_the_logits_runs_in_the_heads_tiles_where_it_can(name):
    metric, args = (SHED | KEPT)[name], (W, X, Y, jax.random.key(0))
    budget = LOGITS // 2 if name in SHED else "1GiB"
    planned = jaxckpt.jit(functools.partial(step, jaxckpt, metric), memory=budget)
    assert_close(planned(*args), jax.jit(functools.partial(step, jax, metric))(*args))


@pytest.mark.slow
def test_nnx_metrics_are_updated_from_logits_that_never_exist_whole():
    def train(lib, model, optimizer, metrics, x, y):
        def loss(model):
            logits = model(x)
            return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), logits

        (value, logits), grads = lib.value_and_grad(loss, has_aux=True)(model)
        metrics.update(loss=value, logits=logits, labels=y)
        optimizer.update(model, grads)

    def run(jitted):
        model = nnx.Linear(8, 1024, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, optax.sgd(30.0), wrt=nnx.Param)
        metrics = nnx.MultiMetric(accuracy=nnx.metrics.Accuracy(), loss=nnx.metrics.Average("loss"))
        for _ in range(3):
            jitted(model, optimizer, metrics, X, Y)
        return metrics.compute(), model.kernel[...]

    mesh = jax.make_mesh((2,), ("data",), devices=jax.devices()[:2])
    expected = run(nnx.jit(functools.partial(train, nnx)))
    assert expected[0]["accuracy"] > 0
    for options in ({"memory": LOGITS // 2}, {"memory": LOGITS // 3, "mesh": mesh}):
        assert_close(run(jaxckpt.jit(functools.partial(train, jaxckpt), **options)), expected)


@pytest.mark.slow
def test_a_second_gradient_may_read_what_was_taken_from_the_firsts_logits():
    def two(lib, w, x, y, key):
        w, _, labels, _ = step(lib, lambda logits, *_: logits.argmin(-1), w, x, y, key)
        return step(lib, SHED["accuracy"], w, x, labels, key)

    args = W, X, Y, jax.random.key(0)
    planned = jaxckpt.jit(functools.partial(two, jaxckpt), memory=int(0.6 * LOGITS))
    assert_close(planned(*args), jax.jit(functools.partial(two, jax))(*args))


@pytest.mark.slow
def test_per_example_gradients_are_clipped_and_summed_in_tiles():
    def private(lib, w, x, key):
        def clipped(row, key):
            noisy = row * jax.random.bernoulli(key, 0.8, row.shape)
            grad = lib.grad(lambda w: jnp.tanh(noisy @ w).var())(w)
            return grad / jnp.maximum(1, 20 * jnp.linalg.norm(grad))

        total = jax.vmap(clipped)(x, jax.random.split(key, len(x))).sum(0)
        return w - total + 0.01 * jax.random.normal(key, w.shape)

    args = W, X[0, :250], jax.random.key(0)
    planned = jaxckpt.jit(functools.partial(private, jaxckpt), memory=30 * W.nbytes)
    assert_close(planned(*args), jax.jit(functools.partial(private, jax))(*args))
