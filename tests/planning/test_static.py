"""The model that is passed is the model that runs."""

import logging

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from flax.training import train_state

from jaxckpt import ConfigError, MemoryConfig, TrainState, make_train_step
from tests import zoo

KEY = jax.random.key(0)
X = zoo.normal(0, 64, 8)
SGD = optax.sgd(0.1, momentum=0.9)


def squared(model, x, key):
    return jnp.mean(model(x) ** 2)


def test_eval_is_honoured_before_init_and_in_mid_run(caplog):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(8, 8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    step = make_train_step(squared, SGD, model, X, memory=MemoryConfig("1MiB"))
    training = step.compiled
    model.eval()
    with caplog.at_level(logging.INFO, "jaxckpt.planner"):
        state, metrics = step(step.init(model, KEY), X)
    assert "planned again" in caplog.text and step.plan.max_memory_bytes == 2**20
    zoo.assert_close(metrics["loss"], squared(model, X, None))
    model = state.model
    assert model.layers[1].deterministic
    model.train()
    wanted = squared(nnx.clone(model), X, None)
    state, metrics = step(state.replace(model=model), X)
    zoo.assert_close(metrics["loss"], wanted)
    assert step.compiled is training and state.step == 2


class Settings:
    def __init__(self):
        self.scale = 1.0


class Scaled(nnx.Module):
    def __init__(self, factor=1.0, slope=1.0):
        initializer = nnx.initializers.normal(0.5)
        self.linear = nnx.Linear(8, 8, kernel_init=initializer, rngs=nnx.Rngs(0))
        self.settings = Settings()
        self.after = lambda x: optax.scale_gradient(x * factor, slope)

    def __call__(self, x):
        return self.after(self.linear(x)) * self.settings.scale


def assert_trains(step, model):
    want = nnx.grad(squared)(model, X, None)["linear"]["kernel"][...]
    after = step(step.init(model, KEY), X)[0].model
    zoo.assert_close(model.linear.kernel[...] - after.linear.kernel[...], 0.1 * want, 1e-4)


def test_a_twin_with_other_closures_needs_no_other_executable():
    step = make_train_step(squared, SGD, nnx.eval_shape(Scaled), X)
    first = step.compiled
    assert first(step.init(Scaled(), KEY), X)[0].step == 1
    assert step.compiled is first


def test_a_closure_or_an_object_that_changes_the_result_is_honoured():
    model = Scaled()
    step = make_train_step(squared, SGD, model, X)
    assert_trains(step, Scaled(factor=2.0))
    assert_trains(step, Scaled(slope=-1.0))
    model.settings.scale = 3.0
    assert_trains(step, model)


class Powered(eqx.Module):
    w: jax.Array
    power: int = eqx.field(static=True)
    negate: bool = False

    def __call__(self, x):
        return (x @ self.w) ** self.power * (-1 if self.negate else 1) + 1


def test_static_fields_and_flags_of_a_pytree_are_honoured():
    step = make_train_step(squared, SGD, Powered(jnp.eye(8), 1), X)
    state, _ = step(step.init(Powered(jnp.eye(8), 1), KEY), X)
    changed = Powered(state.model.w, 2, True)
    wanted = squared(changed, X, None)
    state, metrics = step(TrainState(state.step, changed, state.opt_state, state.key), X)
    zoo.assert_close(metrics["loss"], wanted)
    assert (state.model.power, state.model.negate) == (2, True)


PARAMS = {"w": jnp.eye(8)}
FLAX_STATE = train_state.TrainState.create(apply_fn=None, params=PARAMS, tx=optax.adam(0.1))


def with_optimizer():
    model = nnx.Linear(8, 8, rngs=nnx.Rngs(0))
    return model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)


@pytest.mark.parametrize(
    "build",
    [
        lambda: FLAX_STATE,
        lambda: (PARAMS, FLAX_STATE.opt_state),
        lambda: TrainState(0, PARAMS, (), KEY),
        with_optimizer,
    ],
)
def test_optimizer_state_in_the_model_is_refused(build):
    with pytest.raises(ConfigError, match=r"optimizer's state.*state\.params"):
        make_train_step(squared, SGD, build(), X)


def test_optimizer_state_that_wrt_leaves_out_is_carried():
    def build(wrt):
        return make_train_step(
            lambda s, x, _: (x @ s.params["w"]).var(), SGD, FLAX_STATE, X, wrt=wrt
        )

    step = build(lambda path, _: path[0] == "params")
    assert not step(step.init(FLAX_STATE, KEY), X)[0].model.opt_state[0].mu["w"].any()
    with pytest.raises(ConfigError, match="optimizer's state"):
        build(lambda path, _: True)
