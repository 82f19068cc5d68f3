"""A run that is saved and resumed goes on exactly as an unbroken one."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxckpt
from tests.storage.support import abstract, assert_same, checkpointer


class Net(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.hidden = nnx.Linear(64, 64, rngs=rngs)
        self.norm = nnx.BatchNorm(64, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.norm(self.hidden(x)))


def nnx_loss(model, batch, key):
    return jnp.mean((model(batch) - jax.random.normal(key, batch.shape)) ** 2)


def weights(seed):
    return {"w": jax.random.normal(jax.random.key(seed), (64, 64))}


def plain_loss(model, batch, key=None):
    return jnp.mean(jnp.tanh(batch @ model["w"]) ** 2)


def batch_at(step):
    return np.random.default_rng(step).standard_normal((8, 64), np.float32)


def train(step, state, steps):
    for number in steps:
        state, _ = step(state, batch_at(number))
    return state


@pytest.mark.parametrize(
    ("make", "loss", "options"),
    [
        (Net, nnx_loss, {}),
        (weights, plain_loss, {"memory": jaxckpt.MemoryConfig(compress_state=True)}),
        (weights, plain_loss, {"precision": "float16"}),
    ],
    ids=["nnx", "8-bit state", "loss scale"],
)
def test_a_train_state_resumes_exactly_and_compiles_nothing(tmp_path, caplog, make, loss, options):
    step = jaxckpt.make_train_step(loss, optax.adam(0.1), make(0), batch_at(0), **options)
    with checkpointer(tmp_path) as ckpt:
        state = train(step, step.init(make(0), jax.random.key(0)), range(2))
        ckpt.save(state.step, state)
        unbroken = train(step, state, range(2, 4))  # It overwrites the state that is being saved.
        resumed = ckpt.resume(step.init(make(1), jax.random.key(1)))
        from_shapes = ckpt.restore(abstract(unbroken)).state
    assert resumed.step == 2
    with jax.log_compiles():
        results = [train(step, state, range(2, 4)) for state in (resumed.state, from_shapes)]
    assert "Compiling" not in caplog.text
    for result in results:
        assert_same(result, unbroken)


def test_the_weights_of_a_train_state_load_into_a_bare_model(tmp_path):
    step = jaxckpt.make_train_step(nnx_loss, optax.sgd(0.1), Net(0), batch_at(0))
    state = train(step, step.init(Net(0), jax.random.key(0)), range(1))
    with checkpointer(tmp_path) as ckpt:
        ckpt.save(1, state)
        model = ckpt.restore({"model": nnx.eval_shape(lambda: Net(1))}).state["model"]
    assert_same(nnx.state(model), nnx.state(state.model))


def test_the_steps_gradients_are_saved(tmp_path):
    model, batch = weights(0), batch_at(0)
    step = jaxckpt.make_train_step(plain_loss, optax.sgd(0.1), model, batch, return_gradients=True)
    state, metrics = step(step.init(model, jax.random.key(0)), batch)
    with checkpointer(tmp_path, save_gradients=True) as ckpt:
        ckpt.save(1, state, gradients=metrics.pop("gradients"), metrics=metrics)
        restored = ckpt.restore()
    loss, expected = jax.value_and_grad(plain_loss)(model, batch)
    np.testing.assert_allclose(restored.gradients["w"], expected["w"], atol=1e-7)
    assert restored.metrics["loss"] == pytest.approx(float(loss))


@pytest.mark.parametrize(
    "optimizer",
    [jaxckpt.accumulate(optax.adam(0.1), every=3), jaxckpt.compress_state(optax.adamw(0.1))],
    ids=["in the middle of a window", "8-bit state"],
)
def test_an_optimizer_in_a_loop_of_ones_own(tmp_path, optimizer):
    def start(seed):
        return {"model": weights(seed), "opt_state": optimizer.init(weights(seed))}

    @jax.jit
    def step(state, batch):
        gradients = jax.grad(plain_loss)(state["model"], batch)
        updates, opt_state = optimizer.update(gradients, state["opt_state"], state["model"])
        return {"model": optax.apply_updates(state["model"], updates), "opt_state": opt_state}, {}

    saved = train(step, start(0), range(4))
    with checkpointer(tmp_path) as ckpt:
        ckpt.save(4, saved)
        resumed = ckpt.resume(start(1)).state
    assert_same(resumed, saved)
    assert_same(train(step, resumed, range(4, 7)), train(step, start(0), range(7)))


def test_a_restored_array_can_be_updated_in_place(tmp_path):
    state = [jnp.ones(size) for size in range(1000, 1016)]
    with checkpointer(tmp_path) as ckpt:
        ckpt.save(1, state)
        restored = ckpt.restore().state
    before = [x.unsafe_buffer_pointer() for x in restored]
    updated = jax.jit(lambda xs: [x + 1 for x in xs], donate_argnums=0)(restored)
    assert [x.unsafe_buffer_pointer() for x in updated] == before
