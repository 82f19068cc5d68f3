import functools
import json
import logging

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxckpt
from jaxckpt import BudgetError, ConfigError, MemoryConfig
from tests import zoo
from tests.devices.test_targets import each
from tests.planning import test_tiled
from tests.training import test_inside

W, X = zoo.mlp_weights(2), zoo.normal(0, 1024, 16)
BUDGET = 400_000  # The plain gradient takes 2 MB.
gradient = jax.jit(jax.grad(zoo.scoped_mlp))


def descend(w, x):
    return jaxckpt.grad(zoo.scoped_mlp)(w, x)


def compiled_peak(fn, *args):
    memory = jax.jit(fn).lower(*args).compile().memory_analysis()
    return memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes


def test_outside_jit_the_gradients_are_the_plain_ones():
    def fn(a, b):
        return jnp.sum(a * b**2), {"seen": a}

    options = {"argnums": (1, 0), "has_aux": True}
    for ours, plain in ((jaxckpt.grad, jax.grad), (jaxckpt.value_and_grad, jax.value_and_grad)):
        traces = (jax.make_jaxpr(lib(fn, **options))(X, X) for lib in (ours, plain))
        assert str(next(traces)) == str(next(traces))
    model = nnx.Linear(16, 2, rngs=nnx.Rngs(0))
    only = nnx.DiffState(0, nnx.PathContains("bias"))
    assert list(jaxckpt.grad(lambda m: m(X).sum(), only)(model)) == ["bias"]


def test_an_equinox_modules_integer_arrays_are_read_and_not_trained():
    class Shuffled(eqx.Module):
        mlp: eqx.nn.MLP
        order: jax.Array

    def loss(model, x):
        return jnp.mean(jax.vmap(model.mlp)(x[:, model.order]) ** 2)

    model = Shuffled(eqx.nn.MLP(16, 1, 64, 2, key=jax.random.key(0)), jnp.arange(16)[::-1])
    grads = jaxckpt.jit(jaxckpt.grad(loss), memory=BUDGET)(model, X)
    assert grads.order is None
    zoo.assert_close(grads, eqx.filter_grad(loss)(model, X))


def test_each_new_shape_is_planned_once_and_plan_is_the_latest_calls(caplog):
    step, peaks = jaxckpt.jit(descend, memory=BUDGET), {}
    assert step.plan is None
    with caplog.at_level(logging.INFO, "jaxckpt.planner"):
        for rows in (1024, 7, 1024, 7):
            zoo.assert_close(step(W, X[:rows]), gradient(W, X[:rows]))
            assert peaks.setdefault(rows, step.plan) is step.plan
    assert peaks[7].peak_bytes < peaks[1024].peak_bytes <= BUDGET
    assert sum("planned again" in message for message in caplog.messages) == 1
    assert peaks[1024].plain_peak_bytes > 2 * BUDGET


def test_static_and_donated_arguments():
    @jaxckpt.jit(memory="1GiB", static_argnums=0, static_argnames="power", donate_argnames="w")
    def step(flip, w, x, *, power=1):
        return w - jaxckpt.grad(lambda w: jnp.sum((-w if flip else w) ** power * x))(w)

    for flip, power, expected in ((False, 1, -1), (True, 1, 3), (False, 2, -3), (False, 1, -1)):
        w = jnp.ones(3)
        np.testing.assert_array_equal(step(flip, w=w, x=2.0, power=power), [expected] * 3)
        assert w.is_deleted()
    with pytest.raises(ConfigError, match="donated to an earlier call"):
        step(False, w=w, x=2.0, power=3)
    with pytest.raises(ValueError, match="hashable"):
        step([], jnp.ones(3), 2.0)


def test_planning_from_shapes_runs_nothing_and_serves_the_first_call():
    step = jaxckpt.jit(descend, memory=BUDGET)
    shapes = jax.eval_shape(lambda: (W, X))
    plan = step.plan_for(*shapes)
    with pytest.raises(ConfigError, match="plan_for"):
        step(*shapes)
    zoo.assert_close(step(W, X), gradient(W, X))
    assert step.plan is plan
    again = jaxckpt.jit(descend, memory=0, plan=plan.to_json())
    zoo.assert_close(again(W, X), gradient(W, X))
    assert (again.plan.peak_bytes, again.plan.max_memory_bytes) == (plan.peak_bytes, BUDGET)
    with pytest.raises(ConfigError, match="does not match"):
        jaxckpt.jit(descend, memory=0, plan=plan)(W[:1], X)
    with pytest.raises(ConfigError, match="was edited"):
        jaxckpt.jit(descend, memory=0, plan=json.dumps(json.loads(plan.to_json()) | {"main": 4}))(
            W, X
        )


def test_a_plain_gradient_that_does_not_fit_names_what_to_change():
    def step(w, x):
        return jax.grad(zoo.scoped_mlp)(w, x)

    with pytest.raises(BudgetError, match=r"zoo.py:\d+ is not planned.*to jaxckpt.grad") as caught:
        jaxckpt.jit(step, memory=BUDGET)(W, X)
    zoo.assert_close(jaxckpt.jit(step, memory=caught.value.minimum_bytes)(W, X), gradient(W, X))


@pytest.mark.slow
def test_the_least_budget_works():
    with pytest.raises(BudgetError, match="Raise the budget to memory=") as caught:
        jaxckpt.jit(descend, memory=1)(W, X)
    step = jaxckpt.jit(descend, memory=caught.value.minimum_bytes)
    zoo.assert_close(step(W, X), gradient(W, X))


def in_a_scan(w, x):
    def body(w, x):
        return jax.tree.map(lambda w, g: w - g, w, descend(w, x)), None

    return jax.lax.scan(body, w, x.reshape(2, -1, 16))[0]


inner = jax.jit(descend)
PLACES = {
    "in a jit that ran before": lambda w, x: inner(w, x),
    "in a scan": in_a_scan,
    "in a branch": lambda w, x: jax.lax.cond(x[0, 0] != 9, descend, lambda w, x: w, w, x),
    "under vmap": lambda w, x: jax.vmap(descend, (None, 0))(w, x.reshape(2, -1, 16)),
    "for the data too": lambda w, x: jaxckpt.grad(zoo.scoped_mlp, (0, 1))(w, x)[0],
    "one inside another": lambda w, x: jaxckpt.grad(
        lambda w: zoo.scoped_mlp(jax.tree.map(lambda w, g: w - g / 9, w, descend(w, x)), x)
    )(w),
    "in another of ours": lambda w, x: (
        jaxckpt.jit(descend, memory=1)(w, x) if jaxckpt.jitting.tracing.current() else descend(w, x)
    ),
}


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("name", PLACES)
def test_a_gradient_is_planned_wherever_it_stands(name):
    fn = PLACES[name]
    expected, step = jax.jit(fn)(W, X), jaxckpt.jit(fn, memory=int(0.8 * compiled_peak(fn, W, X)))
    zoo.assert_close(step(W, X), expected)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("rows", [1, 6])
def test_a_function_with_no_gradient_is_tiled(rows):
    def evaluate(w, tokens):
        losses = test_tiled.token_losses(w, tokens)
        return {"loss": losses.mean(), "worst": losses.max(1), "name": None}

    problem = test_tiled.weights(), test_tiled.text(rows)
    step = jaxckpt.jit(evaluate, memory="900kB")
    zoo.assert_close(step(*problem), jax.jit(evaluate)(*problem))
    assert compiled_peak(evaluate, *problem) > 2 * step.plan.peak_bytes


def test_an_evaluation_runs_in_tiles_of_rows_and_updates_its_metrics():
    def evaluate(model, average, x):
        average.update(values=model(x).var(1))

    rngs, x = nnx.Rngs(0), zoo.normal(0, 512, 4, 2)
    layers = [nnx.Linear(2, 64, rngs=rngs), *(nnx.Linear(64, 64, rngs=rngs) for _ in range(3))]
    model = nnx.Sequential(*layers, nnx.Linear(64, 2, rngs=rngs))
    ours, plain = nnx.metrics.Average(), nnx.metrics.Average()
    step = jaxckpt.jit(evaluate, memory="400kB")
    step(model, ours, x)
    nnx.jit(evaluate)(model, plain, x)
    zoo.assert_close(ours.compute(), plain.compute())


@pytest.mark.slow
@pytest.mark.parametrize("clips", [False, True])
def test_the_users_own_update_moves_into_the_backward_pass(clips):
    tx = optax.chain(*[test_inside.CLIP] * clips, test_inside.ADAMW)

    @jaxckpt.jit(memory=int(3.35 * test_inside.BYTES), donate_argnums=(0, 1))
    def step(w, opt_state, x):
        grads = jaxckpt.grad(lambda w: test_inside.scanned(w, x, None).value)(w)
        updates, opt_state = tx.update(grads, opt_state, w)
        return optax.apply_updates(w, updates), opt_state, optax.tree.norm(w)

    state = jax.tree.map(jnp.copy, test_inside.W), tx.init(test_inside.W)
    for _ in range(3):
        *state, _ = step(*state, test_inside.X)
    assert step.plan.update_passes == 1 + clips
    expected = test_inside.plain_steps(test_inside.scanned, tx, test_inside.W, test_inside.X)
    zoo.assert_close(state[0], expected[0])


def test_an_attribute_that_the_loss_sets_is_set_as_under_nnx():
    def loss_fn(model):
        model.eval()
        return model(X).sum()

    model = nnx.Sequential(nnx.Linear(16, 2, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    step = jaxckpt.jit(jaxckpt.grad(loss_fn), memory="1GiB")
    zoo.assert_close(step(model), nnx.grad(loss_fn)(nnx.clone(model)))
    assert model.layers[1].deterministic and "sets an attribute" in " ".join(step.plan.notes)


def normed():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Linear(16, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs))


def test_a_state_is_a_plain_pytree_and_may_come_back_in_aux():
    graphdef, state = nnx.split(normed())

    def step(lib, state):
        def loss_fn(model):
            return model(X)[:, 0].max(), nnx.state(model, nnx.BatchStat)

        model = nnx.merge(graphdef, state)
        grads, statistics = lib.grad(loss_fn, has_aux=True)(model)
        nnx.update(model, jax.tree.map(jnp.subtract, nnx.state(model, nnx.Param), grads))
        return nnx.state(model), statistics

    before, ours = jax.tree.leaves(state), jaxckpt.jit(step, memory="1GiB", static_argnums=0)
    zoo.assert_close(ours(jaxckpt, state), jax.jit(step, static_argnums=0)(nnx, state))
    assert all(a is b for a, b in zip(jax.tree.leaves(state), before, strict=True))
    assert not [note for note in ours.plan.notes if "unplanned" in note]


def test_a_step_may_set_attributes_and_return_its_model():
    def step(lib, model):
        model.eval()
        return model, lib.grad(lambda m: m(X).var())(model)

    model = normed()
    same, grads = jaxckpt.jit(functools.partial(step, jaxckpt), memory="1GiB")(model)
    assert same is model and model.layers[1].use_running_average
    zoo.assert_close(grads, step(nnx, normed())[1])


@pytest.mark.parametrize("mapped", ["shard_map", "vmap"])
def test_a_gradient_with_a_named_axis_runs_as_it_is_and_says_so(mapped):
    def step(lib, w, x):
        fn = lib.grad(lambda w, x: jax.lax.pmean(zoo.scoped_mlp(w, x), "data"))
        if mapped == "vmap":
            return jax.vmap(fn, (None, 0), axis_name="data")(w, x.reshape(4, -1, 16))
        mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
        return jax.shard_map(fn, mesh=mesh, in_specs=(P(), P("data")), out_specs=P())(w, x)

    ours = jaxckpt.jit(functools.partial(step, jaxckpt), memory="1GiB")
    zoo.assert_close(ours(W, X), jax.jit(functools.partial(step, jax))(W, X))
    assert "named axis" in " ".join(ours.plan.notes)


def test_weak_types_count_as_under_jax():
    class Scaler:
        @jaxckpt.jit(memory=0, static_argnums=0)
        def scale(self, x, options):
            return x * options["by"]

    scaler, x = Scaler(), jnp.ones(2, jnp.bfloat16)
    for by in (1.5, jnp.float32(1.5), 2.0, jnp.asarray(2.0)):
        assert scaler.scale(x, {"by": by}).dtype == (x * by).dtype
    assert scaler.scale.plan.peak_bytes


def test_bfloat16():
    step = jaxckpt.jit(descend, memory=0, precision="bfloat16")
    actual, expected = step(W, X), gradient(W, X)
    zoo.assert_close(actual, expected, 2e-2)
    assert not np.allclose(actual[0][0], expected[0][0], rtol=1e-5, atol=0)


@pytest.mark.slow
def test_an_explicit_mesh():
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Explicit,))
    w, x = jax.device_put((W, X), (NamedSharding(mesh, P()), NamedSharding(mesh, P("data"))))
    with jax.set_mesh(mesh):
        step = jaxckpt.jit(descend, memory=BUDGET // 3)
        zoo.assert_close(step(w, x), jax.device_get(jax.jit(jax.grad(zoo.scoped_mlp))(w, x)))
    assert step.plan.mesh == {"data": 4}


@pytest.mark.slow
@each("h100")
def test_a_target_that_is_not_attached(target):
    step = jaxckpt.jit(descend, memory="40MiB", target=target)
    plan = step.plan_for(W, jax.ShapeDtypeStruct((2**17, 16), jnp.float32))
    assert plan.peak_bytes <= 40 * 2**20 and "H100" in plan.device
    with pytest.raises(ConfigError, match="not attached"):
        step(W, X)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory": "lots"}, "max_memory_bytes"),
        ({"memory": MemoryConfig(1, compress_state=True)}, "jaxckpt.compress_state"),
        ({"memory": MemoryConfig(1, use_memory_pool=False)}, "donate_argnums"),
        ({"memory": 1, "precision": "float16"}, "loss scale"),
        ({"memory": 1, "donate": True}, "no argument 'donate'"),
        ({"memory": 1, "plan": "[]"}, "not JSON"),
    ],
)
def test_what_cannot_apply_is_refused_at_once(options, message):
    with pytest.raises(ConfigError, match=message):
        jaxckpt.jit(**options)


def test_inside_a_plain_jit_the_budget_cannot_hold():
    with pytest.raises(ConfigError, match="outermost"):
        jax.jit(jaxckpt.jit(descend, memory=BUDGET))(W, X)
