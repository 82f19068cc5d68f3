import copy

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxckpt
from jaxckpt import ConfigError, Loss, MemoryConfig, TrainState, make_train_step
from tests import zoo

KEY = jax.random.key(0)
X = zoo.normal(0, 12, 8)
TX = optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(0.1, momentum=0.9))


def squared(model, x, key):
    return Loss(jnp.mean(model(x) ** 2), weight=len(x))


def run(step, model, batch, count=3):
    state = step.init(model, KEY)
    for _ in range(count):
        state, metrics = step(state, batch)
    return state, metrics


@pytest.mark.parametrize("strategy", [None, "sqrt"])
@pytest.mark.slow_after(1)
def test_nnx_state_advances_as_in_a_hand_written_loop(strategy):
    model = zoo.NnxNet()
    state, metrics = run(make_train_step(squared, TX, model, X, strategy=strategy), model, X)
    optimizer = nnx.Optimizer(model, TX, wrt=nnx.Param)

    @nnx.jit
    def by_hand(model, optimizer):
        loss, grads = nnx.value_and_grad(lambda m: squared(m, X, None).value)(model)
        optimizer.update(model, grads)
        return loss

    losses = [by_hand(model, optimizer) for _ in range(3)]
    zoo.assert_close(metrics["loss"], losses[-1])
    for kind in (nnx.Param, nnx.BatchStat, nnx.RngCount):
        zoo.assert_close(nnx.state(state.model, kind), nnx.state(model, kind))
    assert state.step == 3


@pytest.mark.slow
def test_linen_state_advances_as_in_a_hand_written_loop():
    net = zoo.LinenNet(depth=2)
    variables = net.init(KEY, X)

    def loss_fn(variables, x, key):
        y, updates = net.apply(variables, x, rngs={"dropout": key}, mutable=["batch_stats"])
        return Loss(jnp.mean(y**2), updates=updates, aux={"y": y})

    step = make_train_step(loss_fn, TX, variables, X, memory=MemoryConfig(checkpoint_interval=2))
    state, metrics = run(step, variables, X)
    assert [s.layers for s in step.plan.remat.segments] == [("LinenBlock_0", "LinenBlock_1")]

    @jax.jit
    def by_hand(variables, opt_state, key):
        def value(params):
            loss = loss_fn({**variables, "params": params}, X, key)
            return loss.value, loss

        grads, loss = jax.grad(value, has_aux=True)(variables["params"])
        updates, opt_state = TX.update(grads, opt_state)
        params = optax.apply_updates(variables["params"], updates)
        return {"params": params, **loss.updates}, opt_state, loss.aux

    opt_state = TX.init(variables["params"])
    for i in range(3):
        variables, opt_state, aux = by_hand(variables, opt_state, jax.random.fold_in(KEY, i))
    zoo.assert_close((state.model, metrics["aux"]), (variables, aux))


@pytest.mark.parametrize("size", [1, 4, 5, 100])
@pytest.mark.slow_after(2)
def test_microbatches_of_unequal_weight_give_the_full_batchs_step(size):
    weights = zoo.mlp_weights(2, width=8)
    batch = {"x": X, "mask": np.arange(12) % 5 > 1}

    def loss_fn(weights, batch, key):
        errors = jax.vmap(zoo.scoped_mlp, (None, 0))(weights, batch["x"])
        return Loss(jnp.mean(errors, where=batch["mask"]), weight=batch["mask"].sum())

    options = {"microbatch_size": size, "strategy": "uniform", "return_gradients": True}
    state, metrics = run(
        make_train_step(loss_fn, optax.sgd(1.0), weights, batch, **options), weights, batch, 1
    )
    loss, grads = jax.value_and_grad(lambda w: loss_fn(w, batch, None).value)(weights)
    zoo.assert_close((metrics["loss"], metrics["gradients"]), (loss, grads))
    zoo.assert_close(state.model, jax.tree.map(jnp.subtract, weights, grads))
    assert metrics["weight"] == 6


def test_frozen_weights_get_no_gradient_accumulator_or_optimizer_state():
    model = nnx.Sequential(
        *(nnx.LoRALinear(256, 256, lora_rank=2, rngs=nnx.Rngs(i)) for i in range(3))
    )
    x = zoo.normal(0, 4, 256)
    step = make_train_step(squared, optax.adam(0.1), model, x, wrt=nnx.LoRAParam, microbatch_size=2)
    state, _ = run(step, model, x)
    frozen = 3 * 256 * 257 * 4
    assert step.plan.breakdown["other model state"] == frozen
    assert step.plan.peak_bytes < 1.2 * frozen
    np.testing.assert_array_equal(state.model.layers[0].kernel[...], model.layers[0].kernel[...])
    assert jnp.any(state.model.layers[0].lora.lora_b[...] != 0)


def test_tied_weights_stay_tied():
    model, tokens = zoo.TiedNet(), jnp.arange(11)
    state, _ = run(make_train_step(squared, optax.sgd(1.0), model, tokens), model, tokens, 1)
    grads = nnx.grad(lambda m: squared(m, tokens, None).value)(model)
    trained = state.model
    assert trained.table is trained.embed.embedding
    zoo.assert_close(trained.table[...], model.table[...] - grads["embed"]["embedding"][...])


def test_optax_masks_fit_the_models_own_tree():
    weights = [zoo.normal(0, 8), zoo.normal(1, 8)]
    tx = optax.multi_transform({"on": optax.sgd(1.0), "off": optax.set_to_zero()}, ["on", "off"])
    step = make_train_step(lambda w, x, key: jnp.mean(x @ (w[0] + w[1])), tx, weights, X)
    state, _ = run(step, weights, X, 1)
    zoo.assert_close(state.model, [weights[0] - X.mean(0), weights[1]])


@pytest.fixture(scope="module")
def linear():
    net = nn.Dense(3)
    variables = net.init(KEY, X)

    def build(**options):
        return make_train_step(lambda v, x, key: net.apply(v, x).var(), TX, variables, X, **options)

    return build, variables


def test_the_pool_reuses_the_state_and_spares_the_model(linear):
    build, variables = linear
    step = build()
    old = step.init(variables, KEY)
    step(old, X)
    assert not variables["params"]["kernel"].is_deleted()
    with pytest.raises(ConfigError, match="use_memory_pool=False"):
        step(old, X)


def test_without_the_pool_the_old_state_stays(linear):
    build, variables = linear
    step = build(memory=MemoryConfig(use_memory_pool=False))
    old = step.init(variables, jax.random.PRNGKey(0))
    zoo.assert_close(step(old, X)[0].model, build()(copy.deepcopy(old), X)[0].model)
    zoo.assert_close(old.model, variables)
    assert step.plan.peak_bytes > build().plan.peak_bytes


def test_a_batch_of_another_rank_is_refused_and_the_state_survives(linear):
    build, variables = linear
    step = build()
    state = step.init(variables, KEY)
    with pytest.raises(ConfigError, match=r"float32\[8\].*planned for float32\[12, 8\]"):
        step(state, X[0])
    assert step.compiled(state, np.asarray(X, np.float64))[0].step == 1
    with pytest.raises(ConfigError, match="params/bias"):
        step.init(nn.Dense(4).init(KEY, X), KEY)


def test_a_state_can_be_built_and_changed(linear):
    build, variables = linear
    step = build(memory=MemoryConfig(use_memory_pool=False))
    state = step.init(variables, KEY)
    by_hand = TrainState(state.step, variables, state.opt_state, KEY)
    assert step(by_hand, X)[1]["loss"] == step(state, X)[1]["loss"]
    zeroed = state.replace(model=jax.tree.map(jnp.zeros_like, variables))
    assert step(zeroed, X)[1]["loss"] == 0
    with pytest.raises(AttributeError, match="replace"):
        state.step = 1


def test_a_resumed_run_is_bit_identical(tmp_path):
    model = zoo.NnxNet(2, norm=False)
    step = make_train_step(squared, optax.adam(0.01), model, X, microbatch_size=4)
    with jaxckpt.Checkpointer(jaxckpt.CheckpointConfig(tmp_path)) as checkpointer:
        checkpointer.save(2, run(step, model, X, 2)[0])
        resumed = checkpointer.resume(step.init(model, jax.random.key(9))).state
    pair = step(resumed, X)[0], run(step, model, X, 3)[0]
    assert jax.tree.all(jax.tree.map(jnp.array_equal, *pair))
