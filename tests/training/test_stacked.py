"""Microbatches of a scanned model, whose gradients join the accumulator a layer at a time."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

from jaxckpt import Custom, Loss, Uniform, make_train_step, remat
from tests import zoo

WEIGHTS = zoo.stacked(zoo.mlp_weights(6))
# The middle microbatch of three is all padding, and its loss is NaN.
BATCH = {"x": zoo.normal(0, 3, 8, 16), "mask": jnp.array([1.0, 0.0, 3.0])}


def scan(weights, x, **options):
    return jax.lax.scan(lambda x, w: (zoo.mlp_layer(w, x), None), x, weights, **options)[0]


MODELS = {
    "forward": scan,
    "reversed and unrolled": lambda w, x: scan(w, x, reverse=True, unroll=2),
    "scanned twice": lambda w, x: scan(w, scan(w, x)),
    "also read outside": lambda w, x: scan(w, x) * jnp.mean(w[0] ** 2),
    "already wrapped": remat(scan, "uniform"),
}


def gradients(loss_fn, model, batch, **options):
    step = make_train_step(loss_fn, optax.sgd(0.1), model, batch, return_gradients=True, **options)
    return step(step.init(model, jax.random.key(0)), batch)[1]["gradients"]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in MODELS),
        ("forward", {"microbatch_size": 2}),
        ("forward", {"strategy": Uniform(2, nested=True)}),
        ("reversed and unrolled", {"strategy": Uniform(4)}),
        ("forward", {"strategy": Custom([1, 2])}),
    ],
)
@pytest.mark.slow_after(2)
def test_the_gradients_are_the_full_batchs(name, options):
    def loss_fn(weights, batch, key):
        errors = jnp.mean(MODELS[name](weights, batch["x"]) ** 2, (1, 2))
        return Loss(errors @ batch["mask"] / batch["mask"].sum(), weight=batch["mask"].sum())

    expected = jax.jit(jax.grad(lambda w: loss_fn(w, BATCH, None).value))(WEIGHTS)
    zoo.assert_close(
        gradients(loss_fn, WEIGHTS, BATCH, **{"microbatch_size": 1} | options), expected
    )


def test_half_precision_weights_are_added_in_float32():
    def loss_fn(w, x, key):
        total, _ = jax.lax.scan(lambda total, w: (total + w * x[0], None), jnp.zeros(()), w)
        return Loss(total, weight=1)

    # In bfloat16, 256 + 1 is 256.
    with pytest.warns(UserWarning, match="mixes rows"):
        grads = gradients(loss_fn, jnp.ones(2, jnp.bfloat16), jnp.ones(1024), microbatch_size=1)
    assert grads.tolist() == [1, 1] and grads.dtype == jnp.bfloat16


class LinenStack(nn.Module):
    @nn.compact
    def __call__(self, x):
        def layer(module, x, _):
            return jnp.tanh(nn.Dense(128, parent=module)(x)), None

        lifted = nn.scan(layer, variable_axes={"params": 0}, split_rngs={"params": True}, length=32)
        return lifted(self, x, None)[0]


def linen_stack(x):
    return LinenStack().apply, jax.eval_shape(LinenStack().init, jax.random.key(0), x)


def nnx_stack(x):
    def make():
        keys = jax.random.split(jax.random.key(0), 32)
        return nnx.vmap(lambda key: nnx.Linear(128, 128, rngs=nnx.Rngs(key)))(keys)

    apply = nnx.scan(
        lambda layer, x: jnp.tanh(layer(x)), in_axes=(0, nnx.Carry), out_axes=nnx.Carry
    )
    return apply, nnx.eval_shape(make)


@pytest.mark.parametrize(
    ("stack", "options"),
    [
        (linen_stack, {}),
        (linen_stack, {"strategy": "uniform:2"}),
        (nnx_stack, {"strategy": "uniform"}),
        (nnx_stack, {"strategy": "uniform", "precision": "bfloat16"}),
    ],
)
def test_the_accumulator_is_the_only_whole_gradient(stack, options):
    x = jnp.ones((8, 128))
    apply, model = stack(x)

    def loss_fn(model, x, key):
        return Loss(jnp.mean(apply(model, x) ** 2), weight=len(x))

    step = make_train_step(loss_fn, optax.sgd(0.1), model, x, microbatch_size=2, **options)
    weights = step.plan.breakdown["parameters"]
    assert weights < step.compiled.memory_analysis().temp_size_in_bytes < 1.7 * weights
    assert step.plan.estimated_peak_bytes < 2.7 * weights
