"""Other shapes of the batch, and a run that moves over from another step."""

import logging

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from flax.training import train_state

from jaxckpt import ConfigError, Loss, MemoryConfig, make_train_step
from jaxckpt.numerics.quantization import decode
from tests import zoo
from tests.training.test_inside import ADAMW, KEY

W, X = zoo.mlp_weights(1), zoo.normal(0, 64, 16, 16)


def loss_fn(w, x, key):
    return Loss(zoo.scoped_mlp(w, x), weight=len(x))


def test_a_short_batch_and_other_lengths_are_planned_once_in_the_same_budget(caplog):
    step = make_train_step(loss_fn, optax.sgd(0.1), W, X, memory=MemoryConfig("400kB"))
    state, w, plan, compiled = step.init(W, KEY), W, step.plan, step.compiled
    with caplog.at_level(logging.INFO, "jaxckpt.planner"):
        for x in (X, X[:5], jnp.tile(X, (1, 2, 1)), X[:5], X):
            state, _ = step(state, x)
            w = jax.tree.map(lambda w, g: w - 0.1 * g, w, jax.grad(zoo.scoped_mlp)(w, x))
    zoo.assert_close(state.model, w)
    assert sum("planned again" in message for message in caplog.messages) == 2
    assert step.plan is plan and step.compiled is compiled
    assert all(x.report().peak_bytes <= 400_000 for _, x in step._part.shapes._known)
    for wrong in (X[:5].astype(jnp.bfloat16), X[0], {"x": X}):
        with pytest.raises(ConfigError, match="batch has"):
            step(state, wrong)


def test_a_linen_run_moves_over():
    model, x = nn.Dense(300), X[0]
    params = model.init(KEY, x)["params"]
    theirs = train_state.TrainState.create(apply_fn=model.apply, params=params, tx=ADAMW)

    @jax.jit
    def advance(state):
        grads = jax.grad(lambda p: model.apply({"params": p}, x).var())(state.params)
        return state.apply_gradients(grads=grads)

    theirs = advance(advance(theirs))
    problem = lambda v, x, key: model.apply(v, x).var(), ADAMW, {"params": theirs.params}, x
    options = {"opt_state": theirs.opt_state, "step": theirs.step}
    step = make_train_step(*problem)
    state, _ = step(step.init(problem[2], KEY, **options), x)
    assert state.step == 3
    zoo.assert_close(state.model, advance(theirs).params)
    small = make_train_step(*problem, memory=MemoryConfig(compress_state=True), precision="float16")
    adam = small.init(problem[2], KEY, **options).opt_state.inner_state.inner_state[0]
    assert adam.count == 2
    zoo.assert_close(
        decode(jax.tree.leaves(adam.mu, lambda x: hasattr(x, "codes"))[1]),
        theirs.opt_state[0].mu["kernel"],
        0.02,
    )
    with pytest.raises(ConfigError, match=r"opt_state has .* Give make_train_step the optimizer"):
        step.init(problem[2], KEY, opt_state=optax.sgd(0.1, 0.9).init(params))


@pytest.mark.parametrize("donate", [False, True])
def test_an_nnx_run_moves_over(donate):
    def advance(model, optimizer):
        optimizer.update(model, nnx.grad(lambda m: m(X[0]).var())(model))

    model = nnx.Sequential(*(nnx.Linear(16, 16, rngs=nnx.Rngs(i)) for i in range(11)))
    optimizer = nnx.Optimizer(model, ADAMW, wrt=nnx.Param)
    nnx.jit(advance)(model, optimizer)
    given, own = jax.tree.map(jnp.copy, (model, optimizer))
    step = make_train_step(lambda m, x, key: m(x).var(), ADAMW, model, X[0])
    state = step.init(given, KEY, opt_state=own.opt_state, step=own.step, donate=donate)
    nnx.jit(advance)(model, optimizer)
    zoo.assert_close(nnx.state(step(state, X[0])[0].model), nnx.state(model))
