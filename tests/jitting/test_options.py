"""`strategy=`, `batch_axis=` and offloaded optimizer state, against plain `jax.jit`."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import jaxckpt
from tests import zoo
from tests.devices.test_targets import each
from tests.training.test_host import large
from tests.training.test_inside import ADAMW

MIB = 2**20


def test_a_strategy_takes_the_planners_place():
    w, x = zoo.mlp_weights(4), zoo.normal(0, 64, 16)
    step = jaxckpt.jit(jaxckpt.grad(zoo.scoped_mlp), memory="1GiB", strategy=jaxckpt.Uniform(2))
    zoo.assert_close(step(w, x), jax.grad(zoo.scoped_mlp)(w, x))
    assert [len(segment.layers) for segment in step.plan.remat.segments] == [2, 2]
    with pytest.raises(jaxckpt.ConfigError, match="plan and strategy both set"):
        jaxckpt.jit(zoo.scoped_mlp, memory=0, strategy="uniform", plan=step.plan)


RNN = {"in": zoo.normal(0, 8, 256) / 3, "next": zoo.normal(1, 256, 256) / 16}
STEPS = zoo.normal(2, 5, 96, 8)  # Time comes first, and the rows second.


def recurrent(grad):
    def loss(w, xs):
        def advance(h, x):
            return jnp.tanh(x @ w["in"] + h @ w["next"]), None

        return jnp.mean(jax.lax.scan(advance, jnp.zeros((xs.shape[1], 256)), xs)[0] ** 2)

    return lambda w, xs: grad(loss)(w, xs[1:])


@pytest.mark.parametrize("batch_axis", [1, (None, 1), -2])
@pytest.mark.slow_after(1)
def test_rows_along_another_axis_run_in_tiles(batch_axis):
    options = {"strategy": "uniform", "batch_axis": batch_axis}
    whole = jaxckpt.jit(recurrent(jaxckpt.grad), memory=0, **options).plan_for(RNN, STEPS)
    assert whole.settings.max_batch_size == 96
    step = jaxckpt.jit(recurrent(jaxckpt.grad), memory=whole.peak_bytes - 1000, **options)
    zoo.assert_close(step(RNN, STEPS), jax.jit(recurrent(jax.grad))(RNN, STEPS))
    assert step.plan.settings.max_batch_size < 96


@pytest.mark.parametrize("batch_axis", ["rows", (None, 7), (0, 0, 0)])
def test_a_batch_axis_that_does_not_fit_the_arguments_is_refused(batch_axis):
    with pytest.raises(jaxckpt.ConfigError, match="batch_axis"):
        jaxckpt.jit(recurrent(jaxckpt.grad), memory=0, batch_axis=batch_axis)(RNN, STEPS)


def with_state_on_host(fn, state, *args, **options):
    """A CPU has no host memory to spare, so the decision is written into a stored plan."""
    plan = jaxckpt.jit(fn, memory=0, **options).plan_for(*args)
    offload = {"activations": 0, "state": list(state)}
    stored = zoo.with_decisions(plan, {"max_host_bytes": 99 * MIB}, offload=offload)
    return jaxckpt.jit(fn, memory=0, plan=stored, **options)


def kinds(tree):
    return {x.sharding.memory_kind for x in jax.tree.leaves(tree) if x.ndim}


def descending(grad, optimizer):
    def step(moments, w, x):
        updates, moments = optimizer.update(grad(zoo.scoped_mlp)(w, x), moments, w)
        return optax.apply_updates(w, updates), moments

    return step


DECAYED = optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.1, momentum=0.9))


@pytest.mark.parametrize("optimizer", [ADAMW, DECAYED])
@pytest.mark.slow_after(1)
def test_offloaded_state_moves_once_and_stays_on_the_host(optimizer):
    def start():
        return (w := zoo.mlp_weights(2)), optimizer.init(w)

    (w, moments), want, x = start(), start(), zoo.normal(0, 8, 16)
    state = [i for i, leaf in enumerate(jax.tree.leaves(moments)) if leaf.ndim]
    fn = descending(jaxckpt.grad, optimizer)
    step, plans = with_state_on_host(fn, state, moments, w, x, donate_argnums=(0, 1)), []
    for batch in (x, x, x, x[:3], x):  # The short batch gets a plan that keeps it on the device.
        w, moments = step(moments, w, batch)
        want = jax.jit(descending(jax.grad, optimizer))(want[1], want[0], batch)
        assert kinds(moments) == {"pinned_host" if batch is x else "device"}
        assert kinds(w) == {"device"}
        plans.append(step.plan)
    assert all(plans[i] is plans[0] for i in (1, 2, 4))
    zoo.assert_close(*jax.device_get(((w, moments), want)))


def on_devices(tree, spec):
    if spec is None:
        return jax.device_put(tree, jax.devices()[0])
    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,))
    return jax.device_put(tree, jax.NamedSharding(mesh, spec))


@pytest.mark.parametrize("where", ["one device", "a mesh", "a mesh, but for the state"])
@pytest.mark.slow_after(1)
def test_results_keep_their_places_under_fast_dispatch(where):
    """JAX's C++ dispatch takes over from the second call with the same committed arguments."""
    whole, rows = (None, None) if where == "one device" else (jax.P(), jax.P("data"))

    def start():
        w = zoo.mlp_weights(2)
        moments = DECAYED.init(w)
        return on_devices(w, whole), moments if "state" in where else on_devices(moments, whole)

    (w, moments), want, x = start(), start(), on_devices(zoo.normal(0, 8, 16), rows)
    fn, state = descending(jaxckpt.grad, DECAYED), range(len(jax.tree.leaves(moments)))
    step = with_state_on_host(fn, state, moments, w, x, donate_argnums=(0, 1))
    for _ in range(4):
        w, moments = step(moments, w, x)
        want = jax.jit(descending(jax.grad, DECAYED))(want[1], want[0], x)
    assert (kinds(w), kinds(moments)) == ({"device"}, {"pinned_host"})
    zoo.assert_close(*jax.device_get(((w, moments), want)))


def test_a_step_that_is_made_again_takes_the_state_from_the_host():
    def counting(grad):
        return lambda moments, w, x, count: (*descending(grad, DECAYED)(moments, w, x), count + 1)

    def start():
        return (w := zoo.mlp_weights(1)), DECAYED.init(w), 0

    got, want, x, fn = start(), start(), zoo.normal(0, 8, 16), counting(jaxckpt.grad)
    first = with_state_on_host(fn, [0, 1], got[1], got[0], x, 0, donate_argnums=(0, 1))
    second = jaxckpt.jit(fn, memory=0, donate_argnums=(0, 1))
    for step in (first, first, second):  # The count is a Python number in the first call alone.
        got = step(got[1], got[0], x, got[2])
        want = jax.jit(counting(jax.grad))(want[1], want[0], x, want[2])
        assert kinds(got[1]) == {"pinned_host" if step is first else "device"}
    zoo.assert_close(got, want)


def heavy_ball(before, w, x):
    return w, w - jaxckpt.grad(lambda w: jnp.tanh(x @ w).sum())(w) + 0.9 * (w - before)


def with_a_metric(moment, w, x):
    moment = 0.9 * moment + jaxckpt.grad(lambda w: jnp.tanh(x @ w).sum())(w)
    return 2 * moment, moment, w - moment


@pytest.mark.parametrize("fn", [heavy_ball, with_a_metric])
def test_state_is_not_offloaded_if_it_is_unclear_which_result_replaces_it(fn):
    args = zoo.normal(0, 16, 16), zoo.normal(1, 16, 16), zoo.normal(2, 8, 16)
    with pytest.raises(jaxckpt.ConfigError, match="state of another optimizer"):
        with_state_on_host(fn, [0], *args, donate_argnums=(0, 1)).plan_for(*args)


def test_an_nnx_optimizer_is_offloaded_in_place():
    def start():
        model = nnx.Linear(16, 4, rngs=nnx.Rngs(0))
        return model, nnx.Optimizer(model, ADAMW, wrt=nnx.Param)

    def training(grad):
        def step(model, optimizer, x):
            optimizer.update(model, grad(lambda m: jnp.mean(jnp.tanh(m(x)) ** 2))(model))

        return step

    ours, theirs, x = start(), start(), zoo.normal(0, 8, 16)
    leaves = enumerate(jax.tree.leaves(nnx.state(ours)))
    state = [i for i, leaf in leaves if leaf.ndim and i >= 2]
    step = with_state_on_host(training(jaxckpt.grad), state, *ours, x, donate_argnums=(0, 1))
    for _ in range(3):
        step(*ours, x)
        nnx.jit(training(nnx.grad))(*theirs, x)
    assert (kinds(nnx.state(ours[0])), kinds(nnx.state(ours[1]))) == ({"device"}, {"pinned_host"})
    zoo.assert_close(*jax.device_get((nnx.state(ours[0]), nnx.state(theirs[0]))))


def test_weights_and_arguments_that_are_not_donated_stay_on_the_device():
    w, x = zoo.mlp_weights(1), zoo.normal(0, 8, 16)
    args, fn = (DECAYED.init(w), w, x), descending(jaxckpt.grad, DECAYED)
    for state, donated in (([0], (1,)), ([len(jax.tree.leaves(w))], (0, 1))):
        with pytest.raises(jaxckpt.ConfigError, match="state of another optimizer"):
            with_state_on_host(fn, state, *args, donate_argnums=donated).plan_for(*args)


@pytest.mark.slow
@each("h100", "h100-8")
def test_the_planner_offloads_the_state_that_does_not_fit(target):
    loss_fn, optimizer, w, x = large(24, 8)
    # Given target=, the planner would shard the state instead. On the target's mesh it may not.
    whole = jax.sharding.NamedSharding(jaxckpt.target_mesh(target), jax.P())
    x = x.update(shape=(8, 1, 1024))
    moments, w, x = jax.tree.map(
        lambda a: a.update(sharding=whole), (jax.eval_shape(optimizer.init, w), w, x)
    )

    def step(moments, w, x):
        grads = jaxckpt.grad(lambda w: loss_fn(w, x, None).value)(w)
        updates, moments = optimizer.update(grads, moments, w)
        return optax.apply_updates(w, updates), moments

    def planned(memory):
        jitted = jaxckpt.jit(step, memory=memory, donate_argnums=(0, 1))
        return jitted.plan_for(moments, w, x)

    with pytest.raises(jaxckpt.BudgetError, match="max_host_bytes=") as caught:
        planned(330 * MIB)
    advised = re.search(r'MemoryConfig\("330MiB", max_host_bytes="(\w+)"\)', str(caught.value))[1]
    plan = planned(jaxckpt.MemoryConfig("330MiB", max_host_bytes=advised))
    assert plan.peak_bytes <= 330 * MIB and any("of optimizer state" in x for x in plan.notes)
    assert plan.host_bytes <= 420 * MIB  # The new moments overwrite the old ones.
