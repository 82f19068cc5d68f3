"""Offloading. A CPU runs it but saves nothing, so the bytes are checked by a GPU's compiler."""

import jax
import optax
import pytest

import jaxckpt
from jaxckpt import (
    BudgetError,
    CheckpointConfig,
    Checkpointer,
    ConfigError,
    MemoryConfig,
    make_train_step,
)
from tests import zoo
from tests.devices.test_targets import each
from tests.training.test_inside import ADAMW, CLIP, KEY, W, plain_steps, scanned, trained, unrolled

X = zoo.normal(0, 512, 64)
TX = optax.chain(CLIP, ADAMW)
MIB = 2**20


def moments_in(optimizer, w, wanted):
    """Returns positions in a `TrainState`, whose leaves start with its count and the weights."""
    leaves = jax.tree.leaves(jax.eval_shape(optimizer.init, w))
    return [i for i, x in enumerate(leaves, 1 + len(jax.tree.leaves(w))) if wanted(x)]


def offloading(loss_fn, w, passes=0, state=True, **options):
    """With `state`, all moments are on the host."""
    plan = make_train_step(loss_fn, TX, w, X, strategy="uniform", **options).plan
    offload = {"activations": 64 * MIB, "state": moments_in(TX, w, lambda x: x.ndim and state)}
    decisions = {"update": {"passes": passes}, "offload": offload}
    stored = zoo.with_decisions(plan, {"max_host_bytes": 99 * MIB}, **decisions)
    return make_train_step(loss_fn, TX, w, X, plan=stored)


def kinds(tree):
    return [x.sharding.memory_kind for x in jax.tree.leaves(tree) if x.ndim]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss_fn", "options"),
    [
        (scanned, {"passes": 2}),
        (scanned, {}),
        (scanned, {"microbatch_size": 300}),
        (unrolled, {}),
        (unrolled, {"passes": 2}),
    ],
)
def test_the_result_is_the_plain_steps(loss_fn, options):
    w = W if loss_fn is scanned else zoo.mlp_weights(3, 64, 128)
    step = offloading(loss_fn, w, **options)
    state, expected = trained(step, w, X), plain_steps(loss_fn, TX, w, X)
    assert set(kinds(state.opt_state)) == {"pinned_host"}
    zoo.assert_close(state.model, expected[0])
    zoo.assert_close(*jax.device_get((state.opt_state[1][0].mu, expected[1][1][0].mu)))


@pytest.mark.slow
def test_tiles_of_rows_that_offload_give_the_plain_steps_result():
    whole = make_train_step(scanned, TX, W, X, strategy="uniform").plan
    memory = MemoryConfig(whole.peak_bytes * 9 // 10)
    plan = make_train_step(scanned, TX, W, X, strategy="uniform", memory=memory).plan
    assert zoo.decisions_of(plan)["batch"]["tiled"]
    limits = {"max_host_bytes": 99 * MIB, "max_memory_bytes": 99 * MIB}
    stored = zoo.with_decisions(plan, limits, offload={"activations": 64 * MIB, "state": []})
    step = make_train_step(scanned, TX, W, X, plan=stored)
    zoo.assert_close(trained(step, W, X).model, plain_steps(scanned, TX, W, X)[0])


@pytest.mark.slow
def test_a_checkpoint_restores_to_the_same_place(tmp_path):
    step = offloading(scanned, W)
    state = trained(step, W, X, 1)
    with Checkpointer(CheckpointConfig(tmp_path)) as checkpointer:
        checkpointer.save(1, state)
        checkpointer.wait()
        for model in (W, jax.eval_shape(lambda: W)):
            restored = checkpointer.restore(step.init(model, KEY)).state
            assert kinds(restored.opt_state) == kinds(state.opt_state)
            zoo.assert_close(step(restored, X)[0].model, plain_steps(scanned, TX, W, X, 2)[0])


@pytest.mark.slow
def test_a_short_batch_leaves_the_state_where_it_is():
    step = offloading(scanned, W)
    state, _ = step(step.init(W, KEY), X[:5])
    assert set(kinds(state.opt_state)) == {"pinned_host"}
    zoo.assert_close(state.model, plain_steps(scanned, TX, W, X[:5], 1)[0])


def test_a_cpu_has_no_host_memory_to_spare_and_the_plan_says_so():
    memory = MemoryConfig("1GiB", max_host_bytes="1GiB")
    plan = make_train_step(unrolled, TX, zoo.mlp_weights(1, 64), X, memory=memory).plan
    assert plan.host_bytes == 0 and "Nothing is offloaded" in plan.notes[0]


@pytest.mark.parametrize("limit", ["auto", -1, None, "much"])
def test_a_limit_that_is_no_size_is_refused(limit):
    with pytest.raises(ConfigError, match="max_host_bytes"):
        MemoryConfig(max_host_bytes=limit)


def large(layers, rows, loss_fn=scanned):
    def shaped(*shape):
        return jax.ShapeDtypeStruct(shape, "float32")

    w = {"in": shaped(1024, 1024), "bias": shaped(layers, 1024)}
    w |= {"up": shaped(layers, 1024, 1024), "down": shaped(layers, 1024, 1024)}
    w = w if loss_fn is scanned else [(w["in"], w["in"])] * layers
    return loss_fn, ADAMW, w, shaped(1, rows, 1024)


@pytest.mark.slow
@each("h100")
@pytest.mark.parametrize(
    ("loss_fn", "rows", "budget", "use"),
    [
        (scanned, 16384, 1300, "activations"),
        (scanned, 8, 330, "optimizer state"),
        (unrolled, 8, 330, "optimizer state"),
    ],
)
def test_what_does_not_fit_the_device_moves_to_the_host(target, loss_fn, rows, budget, use):
    problem = large(24, rows, loss_fn)
    with pytest.raises(BudgetError, match=r"max_host_bytes=.* which is enough"):
        make_train_step(*problem, memory=MemoryConfig(budget * MIB), target=target)
    memory = MemoryConfig(budget * MIB, max_host_bytes="2GiB")
    step = make_train_step(*problem, memory=memory, target=target)
    assert step.plan.peak_bytes <= budget * MIB and 0 < step.plan.host_bytes <= 2048 * MIB
    assert [note for note in step.plan.notes if "pinned" in note and use in note]
    again = make_train_step(*problem, plan=step.plan.to_json(), target=target).plan
    assert (again.peak_bytes, again.host_bytes) == (step.plan.peak_bytes, step.plan.host_bytes)
    with pytest.raises(ConfigError, match="Raise max_host_bytes"):
        memory = MemoryConfig(max_host_bytes="1MiB")
        make_train_step(*problem, plan=step.plan.to_json(), memory=memory, target=target)


@pytest.mark.slow
@each("h100")
def test_a_batch_whose_one_row_does_not_fit_runs_in_tiles_that_offload(target):
    *problem, row = large(24, 16384)
    batch = jax.ShapeDtypeStruct((4, *row.shape[1:]), row.dtype)
    memory = MemoryConfig(1800 * MIB, max_host_bytes="2GiB")
    plan = make_train_step(*problem, batch, memory=memory, target=target).plan
    assert plan.settings.max_batch_size == 1 and plan.peak_bytes <= 1800 * MIB
    assert 0 < plan.host_bytes <= 2048 * MIB


@pytest.mark.slow
@each("h100")
def test_with_room_nothing_is_offloaded(target):
    memory = MemoryConfig("20GiB", max_host_bytes="20GiB")
    assert make_train_step(*large(4, 1024), memory=memory, target=target).plan.host_bytes == 0


@pytest.mark.slow
@each("h100")
def test_unrolled_layers_leave_their_inputs_on_the_host(target):
    problem = large(24, 16384, unrolled)
    kept = make_train_step(*problem, strategy="uniform", target=target).plan
    plan = zoo.with_decisions(
        kept, {"max_host_bytes": 2**31}, offload={"activations": 2**31, "state": []}
    )
    moved = make_train_step(*problem, plan=plan, target=target).plan
    assert moved.peak_bytes < 0.6 * kept.peak_bytes and moved.host_bytes > 2**30


@pytest.mark.slow
@each("h100")
def test_a_step_of_the_users_own_offloads_its_activations(target):
    loss_fn, optimizer, w, x = large(24, 16384)

    def step(w, moments, x):
        grads = jaxckpt.grad(lambda w: loss_fn(w, x, None).value)(w)
        updates, moments = optimizer.update(grads, moments, w)
        return optax.apply_updates(w, updates), moments

    def planned(memory):
        jitted = jaxckpt.jit(step, memory=memory, target=target, donate_argnums=(0, 1))
        return jitted.plan_for(w, jax.eval_shape(optimizer.init, w), x)

    with pytest.raises(BudgetError):
        planned(1300 * MIB)
    plan = planned(MemoryConfig(1300 * MIB, max_host_bytes="2GiB"))
    assert plan.peak_bytes <= 1300 * MIB and 0 < plan.host_bytes <= 2048 * MIB
