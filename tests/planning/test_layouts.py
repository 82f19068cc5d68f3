"""Steps that the planner shards, against the same steps under `jax.jit` on one device."""

import functools
import json
import os
import re
import subprocess
import sys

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
from jaxckpt.devices.placement import Placement
from tests.planning import spread
from tests.planning.spread import assert_close, first_state, mesh_of, step_with, text, trained

KINDS = pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
KEY = jax.ShapeDtypeStruct((), jax.random.key(0).dtype)
ADAM = optax.adam(1e-2, eps=1e-3)


def planned(memory, mesh, fn=None, **options):
    fn = fn or step_with(jaxckpt.value_and_grad)
    return jaxckpt.jit(fn, memory=memory, mesh=mesh, donate_argnums=0, **options)


def on_one_device(batches, state=None, **options):
    step = jax.jit(step_with(jax.value_and_grad, **options))
    return trained(step, state or first_state(), batches)


def least(make):
    with pytest.raises(BudgetError) as refusal:
        make(1)
    return refusal.value.minimum_bytes


def layout_of(plan):
    layout = json.loads(plan.to_json())["layout"]
    return {part for part in ("rows", "tokens", "weights", "state") if layout[part]}


def is_sharded(x):
    return not x.sharding.is_fully_replicated


def assert_in_place(tree, shardings):
    for x, wanted in zip(jax.tree.leaves(tree), jax.tree.leaves(shardings), strict=True):
        assert x.sharding.is_equivalent_to(wanted, x.ndim) and x.sharding.mesh == wanted.mesh


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("shape", "rows", "length", "expected"),
    [
        ((4,), 1, 64, {"tokens"}),
        ((4,), 8, 16, {"rows"}),
        ((2, 2), 2, 32, {"rows", "tokens"}),
        ((4,), 3, 35, {"tokens"}),
    ],
)
@KINDS
def test_with_room_only_the_batch_is_sharded(kind, shape, rows, length, expected):
    batches = [text(rows, length, seed) for seed in range(2)]
    step = planned("1GiB", mesh := mesh_of(shape, kind))
    with jax.set_mesh(mesh):
        state, losses = trained(step, first_state(), batches)
    assert losses[0].sharding.mesh == mesh
    assert_close((state, losses), on_one_device(batches))
    assert layout_of(step.plan) == expected
    assert_in_place(state, step.plan.in_shardings[0])
    single = jax.jit(step_with(jax.value_and_grad)).lower(first_state(), batches[0], KEY).compile()
    assert step.compiled.cost_analysis()["flops"] < 0.4 * single.cost_analysis()["flops"]


@pytest.mark.slow
def test_the_least_budget_shards_the_weights_too_and_is_compiled_once(caplog):
    mesh, batches = mesh_of(kind=AxisType.Explicit), [text(1, 256, seed) for seed in range(3)]
    budget = least(lambda n: planned(n, mesh).plan_for(first_state(), batches[0], KEY))
    step, first = planned(budget, mesh), first_state()
    with caplog.at_level("INFO", "jaxckpt.planner"), jax.set_mesh(mesh):
        state, losses = trained(step, first, batches)
    assert_close((state, losses), on_one_device(batches))
    assert layout_of(step.plan) == {"tokens", "weights", "state"} and step.plan.tiled
    assert all(map(is_sharded, jax.tree.leaves(state)))
    assert all(x.is_deleted() for x in jax.tree.leaves(first))
    assert "planned again" not in caplog.text
    # A scan steps through the layers, so that axis stays whole.
    assert not any(x.sharding.spec[0] for x in state[0]["layers"].values())
    report = " ".join(str(step.plan).split())
    assert "tokens, axis 1 of [1, 257], over 'data'; weights" in report
    assert "a step from each device: all-" in report and step.plan.sent_bytes["all-gather"]


@pytest.mark.slow
def test_falling_budgets_shard_the_state_and_then_the_weights():
    mesh, batches = mesh_of(), [text(4, 4, seed) for seed in range(2)]
    fn = step_with(jaxckpt.value_and_grad, ADAM)
    expected = on_one_device(batches, first_state(ADAM, 128), optimizer=ADAM)
    size = sum(x.nbytes for x in jax.tree.leaves(spread.weights(128)))
    found = []
    for budget in (8 * size, 3.9 * size, 1.9 * size):
        step = planned(int(budget), mesh, fn)
        state, losses = trained(step, first_state(ADAM, 128), batches)
        assert_close((state, losses), expected)
        assert_in_place(state, step.plan.in_shardings[0])
        found.append([is_sharded(x["table"]) for x in (state[1][0].mu, state[0])])
    assert found == [[False, False], [True, False], [True, True]]


@pytest.mark.slow
@KINDS
def test_the_users_own_shardings_stay(kind):
    mesh, batches = mesh_of((2, 2), kind), [text(4, 16, seed) for seed in range(2)]
    own = NamedSharding(mesh, P(None, None, "model"))

    def given():
        params, (momentum, rest) = first_state()
        for tree in (params, momentum.trace):
            tree["layers"]["up"] = jax.device_put(tree["layers"]["up"], own)
        return params, (momentum, rest)

    budget = least(lambda n: planned(n, mesh).plan_for(given(), batches[0], KEY))
    state, losses = trained(step := planned(budget, mesh), given(), batches)
    assert_close((state, losses), on_one_device(batches))
    assert state[0]["layers"]["up"].sharding.is_equivalent_to(own, 3)
    assert is_sharded(state[0]["layers"]["down"])
    assert "model" not in jax.tree.leaves(tuple(step.plan.in_shardings[1].spec))


@pytest.mark.slow
def test_an_explicit_mesh_may_be_current_and_named_by_the_model():
    @jax.custom_vjp
    def clipped(x):
        return x

    clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1e-3, 1e-3),))

    def problem(value_and_grad, place):
        scale = jnp.linspace(1.0, 2.0, 64)

        def step(w, x):
            def loss(w):
                hidden = jax.checkpoint(lambda x: clipped(jax.nn.relu(x @ w) * scale))(place(x))
                return jax.lax.cond(x.sum() > 0, jnp.sin, jnp.cos, hidden).mean(), hidden

            (value, hidden), grad = value_and_grad(loss, has_aux=True)(w)
            return w - grad * scale, value, hidden

        return step

    w, x = (np.random.default_rng(0).normal(size=(n, 64)).astype("f") for n in (64, 8))
    expected, mesh = problem(jax.value_and_grad, lambda x: x)(w, x), mesh_of(kind=AxisType.Explicit)
    with jax.set_mesh(mesh):
        fn = problem(jaxckpt.value_and_grad, lambda x: jax.reshard(x, P("data")))
        budget = least(lambda n: planned(n, mesh, fn).plan_for(w, x))
        found = planned(budget, mesh, fn)(jnp.asarray(w), x)
        assert found[1] + 1 > 0  # The results are typed for the user's mesh.
    assert_close(found, expected)
    assert is_sharded(found[0]) and is_sharded(found[2])


def test_operations_that_an_explicit_mesh_finds_ambiguous_need_no_annotation():
    def loss_fn(w, x, key=None):
        return jnp.mean(jax.lax.ragged_dot(x, w, jnp.array([3, 5])) ** 2)

    w, x = np.ones((2, 16, 8), "f"), np.linspace(0, 1, 128, dtype="f").reshape(8, 16)
    mesh, expected = mesh_of(kind=AxisType.Explicit), jax.grad(loss_fn)(w, x)
    assert_close(jaxckpt.jit(jaxckpt.grad(loss_fn), memory="1GiB", mesh=mesh)(w, x), expected)
    step = jaxckpt.make_train_step(loss_fn, optax.sgd(1.0), w, x, mesh=mesh)
    assert_close(step(step.init(w, jax.random.key(0)), x)[0].model, w - expected)


@pytest.mark.slow
def test_a_function_that_names_an_explicit_mesh_gets_it_though_it_is_not_set():
    mesh = mesh_of(kind=AxisType.Explicit)
    scale = jax.device_put(np.arange(32, dtype="f"), NamedSharding(mesh, P()))

    def loss_fn(w, x, key=None, scale=scale):
        return jnp.mean(jnp.tanh(x @ w) * scale)

    w, x = np.ones((64, 32), "f") / 64, np.linspace(0, 1, 512, dtype="f").reshape(8, 64)
    expected = jax.grad(loss_fn)(w, x, scale=np.asarray(scale))
    found = jaxckpt.jit(jaxckpt.grad(loss_fn), memory="1GiB", mesh=mesh)(w, x)
    step = jaxckpt.make_train_step(loss_fn, optax.sgd(1.0), w, x, mesh=mesh)
    state, _ = step(step.init(w, jax.random.key(0)), x)
    assert_close((found, state.model), (expected, w - expected))
    assert found.sharding.mesh == state.model.sharding.mesh == mesh


@pytest.mark.slow
def test_gradients_under_vmap_an_equinox_model_and_a_call_without_jit():
    def make():
        return eqx.nn.MLP(64, 4, 32, 1, key=jax.random.key(0))

    def each(lib, w, x):
        return jax.vmap(lib.grad(lambda w, row: jnp.tanh(row @ w).sum()), (None, 0))(w, x).sum(0)

    mesh = mesh_of(kind=AxisType.Explicit)
    w, x = np.ones((64, 32), "f") / 64, np.linspace(0, 1, 512, dtype="f").reshape(8, 64)
    step = jaxckpt.jit(functools.partial(each, jaxckpt), memory="1GiB", mesh=mesh)
    assert_close(found := step(w, x), each(jax, w, x))
    with jax.disable_jit():
        assert_close(step(found, x), each(jax, np.asarray(found), x))
    written = jaxckpt.make_train_step(
        lambda model, x, key: jax.vmap(model)(x).mean(), ADAM, make(), x, mesh=mesh
    )
    made = written.init(make, jax.random.key(0)).model
    assert_close(*(eqx.filter(model, eqx.is_array) for model in (made, make())))


class Net(nnx.Module):
    def __init__(self, rngs):
        self.up, self.down = nnx.Linear(64, 256, rngs=rngs), nnx.Linear(256, 64, rngs=rngs)
        self.norm, self.drop = nnx.BatchNorm(256, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)

    def __call__(self, x):
        return self.down(self.drop(nnx.gelu(self.norm(self.up(x)))))


@pytest.mark.slow
@pytest.mark.parametrize("rows", [8, 18])
def test_nnx_objects_are_sharded_in_place_with_a_frozen_teacher(rows):
    def step_of(value_and_grad):
        def step(model, optimizer, teacher, x):
            targets = jnp.tanh(x @ teacher.kernel)
            value, grads = value_and_grad(lambda m: jnp.mean((m(x) - targets) ** 2))(model)
            optimizer.update(model, grads)
            return value

        return step

    def run(step):
        model, teacher = Net(nnx.Rngs(0)), nnx.Linear(64, 64, rngs=nnx.Rngs(1))
        optimizer = nnx.Optimizer(model, ADAM, wrt=nnx.Param)
        losses = [step(model, optimizer, teacher, x * i) for i in (1, 2, 3)]
        return losses, nnx.state(model, nnx.Any(nnx.Param, nnx.BatchStat)), teacher.kernel[...]

    x, mesh = (
        np.random.default_rng(0).normal(size=(rows, 64)).astype("f"),
        mesh_of(kind=AxisType.Explicit),
    )
    fn = step_of(jaxckpt.value_and_grad)
    jit = functools.partial(jaxckpt.jit, fn, mesh=mesh, donate_argnums=(0, 1))
    with jax.set_mesh(mesh if rows == 8 else None):
        found = run(step := jit(memory=least(lambda n: run(jit(memory=n)))))
    assert_close(found, run(nnx.jit(step_of(nnx.value_and_grad))))
    assert is_sharded(found[1]["up"]["kernel"][...]) and is_sharded(found[2])
    assert "rows" in layout_of(step.plan)


@pytest.mark.slow
def test_another_shape_and_an_evaluation_leave_the_state_where_it_is():
    mesh, batches = mesh_of(kind=AxisType.Explicit), [text(1, 16), text(1, 8), text(1, 16, 1)]
    step = planned(least(lambda n: planned(n, mesh).plan_for(first_state(), batches[0], KEY)), mesh)
    places = step.plan_for(first_state(), batches[0], KEY).in_shardings[0]
    state, losses = trained(step, jax.jit(first_state, out_shardings=places)(), batches)
    expected = on_one_device(batches)
    assert_close((state, losses), expected)
    assert_in_place(state, places)
    evaluate, key = jaxckpt.jit(spread.loss_fn, memory="1GiB", mesh=mesh), jax.random.key(0)
    value = evaluate(state[0], batches[0], key)
    assert_close(value, spread.loss_fn(expected[0][0], batches[0], key))
    # The mesh is not set, so the plan is not in the weights' types, and plain code can use them.
    assert_close(value, jax.jit(spread.loss_fn)(state[0], batches[0], key))
    assert_in_place(state[0], evaluate.plan.in_shardings[0])


@pytest.mark.slow_after(1)
@KINDS
def test_numbers_keywords_and_static_arguments(kind):
    def step(w, power, rate, *, x):
        return w - rate * jaxckpt.grad(lambda w: jnp.mean((x @ w) ** power))(w)

    sharded = planned("1GiB", mesh_of(kind=kind), step, static_argnums=1)
    w, x = np.ones((64, 32), "f") / 64, np.linspace(0, 1, 512, dtype="f").reshape(8, 64)
    found = sharded(sharded(w, 2, 0.5, x=x), 2, 0.25, x=x)
    assert_close(found, step(step(w, 2, 0.5, x=x), 2, 0.25, x=x))
    of_w, of_rate, keywords = sharded.plan.in_shardings
    assert [any(s.spec) for s in (of_w, of_rate, keywords["x"])] == [False, False, True]


@pytest.mark.slow
def test_a_batch_that_does_not_fit_beside_the_state_has_it_sharded_further():
    def step(w, x):
        return w - jaxckpt.grad(lambda w: jnp.tanh(jnp.tanh(x @ w[0]) @ w[1]).mean())(w)

    w = jnp.asarray(np.random.default_rng(0).normal(0, 0.1, (16, 128, 128)), "f")
    sharded, expected, found = planned(4 * w.nbytes, mesh_of(), step), np.asarray(w), []
    for rows in (4, 22528, 4):
        x = np.ones((rows, 128), "f")
        w, expected = sharded(w, x), step(expected, x)
        found.append(is_sharded(w))
    assert_close(w, expected)
    assert found == [False, True, True]


def test_an_array_that_is_passed_again_is_moved_once():
    step = jaxckpt.jit(lambda w, x: x @ w, memory="1GiB", mesh=mesh_of())
    w, x = jnp.ones((64, 32)), np.ones((8, 64), "f")
    step(w, x)
    with jax.transfer_guard_device_to_device("disallow_explicit"):
        assert_close(step(w, 2 * x), 2 * x @ np.ones((64, 32)))
    assert not w.is_deleted() and step.plan.in_shardings[1].spec[0] == "data"


def make(memory, mesh, batch, optimizer=ADAM, **options):
    memory = memory if isinstance(memory, MemoryConfig) else MemoryConfig(memory)
    model = jax.eval_shape(functools.partial(spread.weights, 64))
    return jaxckpt.make_train_step(
        spread.loss_fn, optimizer, model, batch, memory=memory, mesh=mesh, **options
    )


def run(step, batches, state=None):
    state = state or step.init(lambda: spread.weights(64), jax.random.key(0))
    for batch in batches:
        state, metrics = step(state, batch)
    return state, metrics


@pytest.mark.slow
def test_make_train_step_makes_its_state_in_place_and_resumes_on_fewer_devices(tmp_path):
    batches = [text(1, 32, seed) for seed in range(4)]
    expected = run(make(0, None, batches[0], return_gradients=True), batches)
    steps = []
    for count, kind in ((4, AxisType.Auto), (2, AxisType.Explicit)):
        build = functools.partial(
            make, mesh=mesh_of((count,), kind), batch=batches[0], return_gradients=True
        )
        with jax.set_mesh(build.keywords["mesh"]):
            steps.append(build(least(build)))
    state, _ = run(steps[0], batches[:2])
    assert_in_place(state, steps[0].plan.in_shardings[0])
    assert all(map(is_sharded, jax.tree.leaves((state.model, state.opt_state[0].mu))))
    with jaxckpt.Checkpointer(jaxckpt.CheckpointConfig(tmp_path)) as checkpointer:
        checkpointer.save(2, state)
        checkpointer.wait()
        target = steps[1].init(jax.eval_shape(lambda: spread.weights(64)), jax.random.key(0))
        state = checkpointer.resume(target).state
    assert_in_place(state, steps[1].plan.in_shardings[0])
    state, metrics = run(steps[1], batches[2:], state)
    assert_close((state.model, metrics), (expected[0].model, expected[1]))


@pytest.mark.slow
def test_it_composes_with_compressed_state_and_the_update_inside_the_backward_pass():
    batches = [text(1, 16, seed) for seed in range(2)]
    optimizer = optax.chain(optax.clip_by_global_norm(0.1), ADAM)

    def build(budget, mesh):
        return make(MemoryConfig(budget, compress_state=True), mesh, batches[0], optimizer)

    mesh = mesh_of(kind=AxisType.Explicit)
    step = build(least(lambda n: build(n, mesh)), mesh)
    found, expected = run(step, batches), run(build(0, None), batches)
    assert "weights" in layout_of(step.plan) and step.plan.update_passes == 2
    assert_close(found[1], expected[1])
    for x, y in zip(*(jax.tree.leaves(z[0].model) for z in (found, expected)), strict=True):
        assert np.mean(np.abs(np.asarray(x) - y) > 1e-5) < 0.01  # A code may round the other way.


@pytest.mark.slow
def test_a_stored_plan_keeps_its_layout_and_names_the_mesh_it_needs():
    mesh, batch = mesh_of(), text(1, 32)
    first = make(least(lambda n: make(n, mesh, batch)), mesh, batch).plan
    renamed = jax.make_mesh((4,), ("x",), (AxisType.Explicit,))
    again = make(0, mesh, batch, plan=first.to_json()).plan
    assert again.peak_bytes == first.peak_bytes
    assert jax.tree.leaves(again.in_shardings) == jax.tree.leaves(first.in_shardings)
    for other in (None, mesh_of((2,))):
        with pytest.raises(ConfigError, match=r"over a mesh of \(4,\).*Give mesh="):
            make(0, other, batch, plan=first)
    edited = json.loads(first.to_json())
    edited["layout"]["rows"] = [3]
    with pytest.raises(ConfigError, match="or was edited"):
        make(0, renamed, batch, plan=json.dumps(edited))


@pytest.mark.slow
def test_the_error_names_a_number_of_devices_that_is_enough():
    batch = text(1, 32)
    budget = int(0.8 * least(lambda n: make(n, None, batch)))
    with pytest.raises(BudgetError, match=r"mesh=.* about \d devices") as refusal:
        make(budget, None, batch)
    count = int(re.search(r"about (\d) devices", str(refusal.value))[1])
    assert make(budget, mesh_of((count,)), batch).plan.peak_bytes <= budget
    budget = int(0.8 * least(lambda n: make(n, mesh_of((2,)), batch)))
    with pytest.raises(BudgetError, match="about 4 in place of 2"):
        make(budget, mesh_of((2,)), batch)
    assert make(budget, mesh_of(), batch).plan.peak_bytes <= budget


def test_the_tokens_are_found_by_what_the_model_carries():
    def patches(w, images):  # Channels come first, and are as many as the image's rows.
        x = images.transpose(0, 2, 3, 1).reshape(1, -1, 16)
        return jnp.mean(x + jnp.tanh(x @ w) @ w.T)

    def recurrent(w, series):  # Time cannot be divided, and features are the weights'.
        step = lambda h, x: (jnp.tanh((h + x) @ w) @ w.T, None)  # noqa: E731
        return jax.lax.scan(step, series[:, 0], series.swapaxes(0, 1))[0].mean()

    def batch_spec(loss, shape):
        step = jaxckpt.jit(jaxckpt.grad(loss), memory="1GiB", mesh=mesh_of())
        return step.plan_for(jnp.ones((16, 8)), jnp.ones(shape)).in_shardings[1].spec

    assert [*batch_spec(patches, (1, 16, 16, 4))] == [None, None, "data", None]
    assert not any(batch_spec(recurrent, (1, 32, 16)))


def test_mistakes_with_a_mesh_are_named():
    with pytest.raises(ConfigError, match="mesh must be a Mesh"):
        planned("1GiB", jax.devices())
    with pytest.raises(ConfigError, match="abstract mesh needs a target"):
        make(0, mesh_of().abstract_mesh, text(4, 4))
    with pytest.raises(ConfigError, match="leaves mesh= nothing to shard"):
        planned("1GiB", mesh_of(), in_shardings=None)


@pytest.mark.slow
def test_eight_devices():
    program = """
from tests.planning.test_layouts import *
jax.config.update("jax_disable_most_optimizations", True)
for shape, kind, rows, share in (((8,), AxisType.Auto, 1, 0.5), ((2, 4), AxisType.Explicit, 2, 1)):
    mesh, batches = mesh_of(shape, kind), [text(rows, 256, seed) for seed in range(2)]
    roomy = planned("1GiB", mesh).plan_for(first_state(), batches[0], KEY).peak_bytes
    step = planned(int(share * roomy) if share < 1 else "1GiB", mesh)
    assert_close(trained(step, first_state(), batches), on_one_device(batches))
    assert "tokens" in layout_of(step.plan) and step.plan.mesh == dict(mesh.shape)
"""
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8"}
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    subprocess.run([sys.executable, "-c", program], env=env, cwd=root, check=True)


@pytest.mark.cuda
def test_links_across_hosts_are_slower_and_weights_stay_within_a_host():
    mesh = jaxckpt.target_mesh("a100-80gb-16", (2, 8), ("host", "card"))
    placement = Placement.of(mesh=mesh)
    across, both, within = map(placement.link, (["host"], ["host", "card"], ["card"]))
    assert across < both < within
    model = jax.ShapeDtypeStruct((16, 4096, 4096), jnp.float32)

    def loss_fn(layers, x, key):
        return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, layers)[0].mean()

    def sharding(budget):
        batch, memory = jax.ShapeDtypeStruct((16384, 4096), jnp.float32), MemoryConfig(budget)
        step = jaxckpt.make_train_step(loss_fn, ADAM, model, batch, memory=memory, mesh=mesh)
        return set(jax.tree.leaves(tuple(step.plan.in_shardings[0].model.spec)))

    assert sharding("1.3GiB") == {"card"}
    assert sharding("0.55GiB") == {"host", "card"}


@pytest.mark.cuda
@KINDS
def test_a_sharded_step_offloads_its_share_of_the_state(kind):
    mesh = jaxckpt.target_mesh("h100-8", axis_types=(kind,))
    layers = jax.ShapeDtypeStruct((16, 2048, 2048), jnp.float32)
    size, x = 4 * layers.size // 8, jax.ShapeDtypeStruct((1, 512, 2048), jnp.float32)

    def loss(layers, x, key):
        return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, layers)[0].mean()

    memory = MemoryConfig(int(3.6 * size), max_host_bytes="1GiB")
    state = layers, jax.eval_shape(ADAM.init, layers)
    step = planned(memory, mesh, step_with(jaxckpt.value_and_grad, ADAM, loss))
    with jax.set_mesh(mesh):
        written = jaxckpt.make_train_step(loss, ADAM, layers, x, memory=memory, mesh=mesh)
        plans = step.plan_for(state, x, KEY), written.plan
    for plan in plans:
        assert size <= plan.host_bytes <= 2.5 * size
        kinds = {s.memory_kind for s in jax.tree.leaves(plan.in_shardings)}
        assert "pinned_host" in kinds and "weights" in layout_of(plan)
