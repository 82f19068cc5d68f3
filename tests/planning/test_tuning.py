"""No test here asserts a time."""

import gc
import json
import logging

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxckpt
from jaxckpt import ConfigError, Loss, MemoryConfig, make_train_step
from jaxckpt.devices import placement
from tests import zoo

WEIGHTS, X = zoo.mlp_weights(3), zoo.normal(0, 2, 2048, 16)
TX, BUDGET = optax.sgd(0.1, momentum=0.9), 6_000_000


def loss_fn(weights, x, key):
    return Loss(zoo.scoped_mlp(weights, x), weight=len(x))


def live_bytes():
    return sum(x.nbytes for x in jax.live_arrays())


@pytest.fixture(scope="module")
def tuned():
    """The step, the messages on the way, and the bytes that were in arrays at each and after."""
    seen, logger = [], logging.getLogger("jaxckpt.planner")
    handler = logging.Handler()
    handler.emit = lambda record: seen.append((record.getMessage(), live_bytes() - before))
    gc.collect()
    before, level = live_bytes(), logger.level
    logger.addHandler(handler)
    logger.setLevel("INFO")
    try:
        step = make_train_step(loss_fn, TX, WEIGHTS, X, memory=MemoryConfig(BUDGET), tune=True)
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
    return step, seen, live_bytes() - before


def test_the_fastest_is_kept_and_gives_the_plain_result(tuned):
    step, timings = tuned[0], tuned[0].plan.timings
    assert len(timings) > 1 and all(x.peak_bytes <= BUDGET for x in timings)
    assert timings[0].measured_seconds == min(x.measured_seconds for x in timings)
    assert timings[0].peak_bytes == step.plan.peak_bytes
    state, _ = step(step.init(WEIGHTS, jax.random.key(0)), X)
    weights = zoo.mlp_weights(3)
    grads = jax.grad(zoo.scoped_mlp)(weights, X)
    zoo.assert_close(state.model, jax.tree.map(lambda w, g: w - 0.1 * g, weights, grads))


def test_it_shows_progress_and_holds_one_state_until_it_ends(tuned):
    _, seen, left = tuned
    weights = sum(x.nbytes for x in jax.tree.leaves(WEIGHTS))
    assert any(message.startswith("Timing plan 2") for message, _ in seen)
    assert 2 * weights <= max(size for _, size in seen) < 2.5 * weights and left < weights / 2


def test_the_report_and_the_json_say_what_was_measured(tuned):
    plan = tuned[0].plan
    assert "a step, measured on cpu" in str(plan) and "Plans that were timed" in str(plan)
    data = json.loads(plan.to_json())
    assert data["timings"][0]["measured_seconds"] == plan.timings[0].measured_seconds
    again = make_train_step(loss_fn, TX, WEIGHTS, X, plan=plan).plan
    assert (again.timings, again.to_json(), again.compiles) == (plan.timings, plan.to_json(), 1)
    for edit in (3, [{}], [data["timings"][0] | {"measured_seconds": "soon"}]):
        with pytest.raises(ConfigError, match="Delete that key"):
            make_train_step(loss_fn, TX, WEIGHTS, X, plan=json.dumps(data | {"timings": edit}))


def test_a_short_limit_times_the_planned_step_alone_also_from_shapes_and_with_no_budget():
    weights, x = jax.eval_shape(lambda: (WEIGHTS, X))
    plan = make_train_step(loss_fn, TX, weights, x, tune=1e-6).plan
    assert [x.runs for x in plan.timings] == [1] and plan.max_memory_bytes > 0
    assert "Tuning was cut short by its limit of 1e-06 s." in plan.notes


def test_a_step_with_side_effects_is_not_run():
    calls = []

    def logged(weights, x, key):
        jax.debug.callback(calls.append, x.sum())
        return zoo.scoped_mlp(weights, x)

    with pytest.warns(UserWarning, match="not tuned.*side effects") as warned:
        plan = make_train_step(logged, TX, WEIGHTS, X, tune=True).plan
        jaxckpt.jit(jaxckpt.grad(logged), memory=0, tune=True).plan_for(WEIGHTS, X, None)
    assert [warning.filename for warning in warned] == [__file__] * 2
    jax.effects_barrier()
    assert not calls and not plan.timings and "timings" not in plan.to_json()


def test_a_stored_plan_on_another_step_does_not_claim_its_times(tuned):
    plan = make_train_step(loss_fn, optax.adam(0.1), WEIGHTS, X, plan=tuned[0].plan).plan
    assert not plan.timings and "not measured" in str(plan)
    assert any("stored times are left out" in note for note in plan.notes)


def test_the_callers_code_never_sees_a_made_up_value():
    seen = set()

    def look_up(ids):
        seen.update(np.unique(ids).tolist())
        return np.float32(ids)

    def looking(w, ids, key):
        rows = jax.pure_callback(look_up, jax.ShapeDtypeStruct(ids.shape, "float32"), ids)
        return jnp.mean(jnp.tanh(rows * w))

    w, ids = jnp.ones(()), jnp.array([10, 20, 20, 10])
    step = make_train_step(looking, TX, w, ids, tune=1e-3)
    jax.block_until_ready(step(step.init(w, jax.random.key(0)), ids[:3]))
    assert step.plan.timings and seen == {10, 20}
    with pytest.warns(UserWarning, match="not tuned.*Plan from a real model"):
        make_train_step(looking, TX, w, jax.eval_shape(lambda: ids), tune=True)


def test_a_loop_that_waits_for_its_data_is_not_run_on_made_up_values():
    def halved(w, x):
        return jax.lax.while_loop(lambda x: x < 1, lambda x: x - 1, x) * w

    step = jaxckpt.jit(jaxckpt.grad(halved), memory=0, tune=True)
    with pytest.warns(UserWarning, match="not tuned.*while loop"):
        assert not step.plan_for(jnp.ones(()), jax.ShapeDtypeStruct((), "float32")).timings


@pytest.mark.slow
def test_timing_does_not_choose_the_random_draws():
    def dropping(weights, x, key):
        return loss_fn(weights, x * jax.random.bernoulli(key, 0.9, x.shape), key)

    def trained(tune):
        x, memory = X.reshape(64, 64, 16), MemoryConfig(BUDGET)
        step = make_train_step(dropping, TX, WEIGHTS, x, memory=memory, tune=tune)
        return step.plan, step(step.init(WEIGHTS, jax.random.key(0)), x)[0].model

    (plan, tuned), (_, untuned) = trained(True), trained(False)
    zoo.assert_close(tuned, untuned)
    assert plan.timings


def test_a_device_too_full_for_a_second_state_is_left_alone(monkeypatch):
    monkeypatch.setattr(placement, "free_bytes", lambda *_: 1000)
    with pytest.warns(UserWarning, match="not tuned.*leave 1000 B. Plan from abstract"):
        make_train_step(loss_fn, TX, WEIGHTS, X, memory=MemoryConfig("1GiB"), tune=True)


@pytest.mark.parametrize("tune", ["yes", "60", None, -1, float("nan")])
def test_what_is_no_limit_is_refused(tune):
    with pytest.raises(ConfigError, match="True, False or a limit in seconds"):
        make_train_step(loss_fn, TX, WEIGHTS, X, tune=tune)


def test_a_stored_plan_cannot_be_tuned():
    with pytest.raises(ConfigError, match="Pass one of them"):
        jaxckpt.jit(memory=0, plan="{}", tune=True)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("donate", [{"donate_argnums": (0, 1)}, {}])
def test_a_users_own_step_advances_once_with_its_statistics_and_random_streams(donate):
    def train(differentiate, model, optimizer, x):
        grads = differentiate(lambda model: jnp.mean(model(x) ** 2))(model)
        optimizer.update(model, grads)

    def trained(jit, differentiate):
        model = zoo.NnxNet(depth=2)
        optimizer = nnx.Optimizer(model, TX, wrt=nnx.Param)
        step = jit(lambda model, optimizer, x: train(differentiate, model, optimizer, x))
        step(model, optimizer, zoo.normal(0, 256, 8))
        return step, nnx.state((model, optimizer), nnx.Not(nnx.RngKey))

    step, state = trained(jaxckpt.jit(memory="1MiB", tune=3, **donate), jaxckpt.grad)
    zoo.assert_close(state, trained(nnx.jit, nnx.grad)[1])
    assert step.plan.timings and json.loads(step.plan.to_json())["timings"]


def test_planning_a_users_step_uses_up_no_donated_argument():
    def train(x, *, weights):
        return jax.tree.map(jnp.subtract, weights, jaxckpt.grad(zoo.scoped_mlp)(weights, x))

    step = jaxckpt.jit(train, memory=BUDGET, tune=1e-3, donate_argnames="weights")
    weights = zoo.mlp_weights(3)
    assert step.plan_for(jax.eval_shape(lambda: X), weights=weights).timings
    jax.tree.map(np.testing.assert_array_equal, weights, WEIGHTS)
