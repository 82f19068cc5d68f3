"""The whole batch's result at any budget, for any loss."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxckpt import (
    BudgetError,
    ConfigError,
    Loss,
    MemoryConfig,
    make_train_step,
    microbatch_value_and_grad,
    recommend_settings,
    tiled,
)
from jaxckpt.planning.candidates import Candidates
from tests import zoo

KEY = jax.random.key(0)
SGD = optax.sgd(1.0)
N = 48
X = zoo.normal(0, N, 8, 8)
W = {"a": zoo.normal(1, 8, 512) / 3, "b": zoo.normal(2, 512, 8) / 22, "t": jnp.float32(0.5)}
# The plain step takes about 1.7 MB.
BUDGET = MemoryConfig("450kB")


@pytest.fixture(autouse=True)
def by_rows_alone(monkeypatch):
    """These nets are so shallow that tiles of their one wide region would spare the split."""
    monkeypatch.setattr(Candidates, "variants", lambda self, size: [])


def net(w, x):
    return (jnp.tanh(x @ w["a"]) @ w["b"]).mean(1)


def with_backward(rule):
    fn = jax.custom_vjp(lambda x: x)
    fn.defvjp(lambda x: (x, x), lambda x, g: (rule(x, g),))
    return fn


def labels(x):
    return x[:, 0].argmax(-1)


def mask(x):
    return x[:, 0, 0] > 0


def contrastive(w, x):
    logits = net(w, x) @ net(w, jnp.sin(x)).T / w["t"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.arange(len(x))).mean()


def advantages(w, x):
    reward = x[:, 0, 0].reshape(-1, 4)
    return -jnp.mean((reward - reward.mean(1, keepdims=True)).ravel() * net(w, x)[:, 0])


def joined_pairs(w, x):
    chosen, rejected = jnp.split(net(w, jnp.concatenate([x, jnp.cos(x)]))[:, 0], 2)
    return -jax.nn.log_sigmoid(chosen - rejected).mean()


def adjacent_pairs(w, x):
    scores = net(w, x)[:, 0].reshape(-1, 2)
    return -jax.nn.log_sigmoid(scores[:, 0] - scores[:, 1]).mean()


def frozen_judge(w, x):
    reward = net(W, x)[:, 0]
    return jnp.mean((reward - reward.mean()) / reward.std() * net(w, x)[:, 1])


def in_chunks(w, x):
    """With all of the net inside the map, recomputing each chunk would spare the split."""
    return jax.lax.map(lambda h: (h @ w["b"]).var(), jnp.tanh(x @ w["a"]), batch_size=4).mean()


def over_time(w, x):
    def cell(carry, frame):
        h = jnp.tanh(carry[0] + frame)
        return (h, carry[1] + h.mean()), jnp.mean(h**2)

    frames = (jnp.tanh(x @ w["a"]) @ w["b"]).swapaxes(0, 1)
    (_, total), means = jax.lax.scan(cell, (jnp.zeros_like(frames[0]), 0.0), frames)
    return total + means.mean()


def tiled_head(w, x):
    head = tiled(lambda h: jnp.sum(h**2), size=4, reduce="sum")
    return head((jnp.tanh(x @ w["a"]) @ w["b"]).reshape(-1, 8)) / x.size


# Each is a part of the plan's note. Only a mean of independent rows may also run in microbatches.
MEAN, TILES, GROUPS = "Rows are independent", "independent, so microbatches", "kept whole"
TWO, DATA = "two passes", "Rows can meet only in"
LOSSES = {
    "mean and penalty": (lambda w, x: jnp.mean(net(w, x) ** 2) + jnp.sum(w["b"] ** 2), MEAN),
    "picked": (lambda w, x: -nn.log_softmax(net(w, x))[jnp.arange(len(x)), labels(x)].mean(), MEAN),
    "joined pairs": (joined_pairs, MEAN),
    "mean of means": (lambda w, x: jnp.stack([net(w, x).mean(), net(w, -x).mean()]).mean(), MEAN),
    "over time": (over_time, MEAN),
    "tiled head": (tiled_head, MEAN),
    "reversed": (lambda w, x: with_backward(lambda _, g: -g)(net(w, x)).mean(), MEAN),
    "sum": (lambda w, x: jnp.sum(net(w, x) ** 2) / 50, TILES),
    "two means": (lambda w, x: net(w, x).mean() + net(w, x)[:, 0].mean(where=mask(x)), TILES),
    "by position": (lambda w, x: jnp.mean(net(w, x)[:, 0] * jnp.arange(len(x))), TILES),
    "clipped": (
        lambda w, x: with_backward(lambda _, g: g.clip(-1e-3, 1e-3))(net(w, x)).var(1).mean(),
        TILES,
    ),
    "pulled": (lambda w, x: with_backward(lambda y, g: g + y / 99)(net(w, x)).mean(), TILES),
    "one size": (lambda w, x: jnp.mean(net(w, x.reshape(N, 4, 2, 8).sum(2)) ** 2), TILES),
    "standardized": (lambda w, x: jnp.mean(net(w, x - x.mean(0)) ** 2), TILES),
    "fixed key": (lambda w, x: jnp.mean(net(w, x) * jax.random.normal(KEY, (len(x), 8))), TILES),
    "mapped": (lambda w, x: jax.vmap(lambda row: net(w, row[None]).var())(x).mean(), MEAN),
    "in chunks": (in_chunks, GROUPS),
    "diagonal": (lambda w, x: -nn.log_softmax(net(w, x) @ x[:, 0].T).diagonal().mean(), TWO),
    "mixup": (lambda w, x: jnp.mean(net(w, x + jnp.roll(x, 1, 0)) ** 2), DATA),
    "advantages": (advantages, DATA),
    "frozen judge": (frozen_judge, DATA),
    "adjacent pairs": (adjacent_pairs, GROUPS),
    "contrastive": (contrastive, TWO),
    "router": (lambda w, x: 9 * jnp.sum(jax.nn.softmax(net(w, x)).mean(0) ** 2), TWO),
    "root": (lambda w, x: jnp.sqrt(jnp.mean(net(w, x) ** 2)), TWO),
    "worst": (lambda w, x: net(w, x).max(), TWO),
    "hardest": (lambda w, x: jnp.sort(net(w, x)[:, 0])[-5:].mean(), TWO),
    "normed": (lambda w, x: with_backward(lambda _, g: g / g.std())(net(w, x)).var(1).mean(), TWO),
}
QUICK = ("picked", "two means", "clipped", "advantages", "adjacent pairs", "contrastive", "router")


def weighted(fn):
    return lambda w, x, key: Loss(fn(w, x), weight=len(x))


def checked(loss_fn, model=W, batch=X, tolerance=2e-5, **options):
    """The step, once its loss, aux and gradient are known to be the whole batch's."""
    options = {"memory": BUDGET, "return_gradients": True} | options
    step = make_train_step(loss_fn, SGD, model, batch, **options)
    metrics = step(step.init(model, KEY), batch)[1]

    def whole(model):
        loss = loss_fn(model, jax.device_get(batch), jax.random.fold_in(KEY, 0))
        return (loss.value, loss.aux) if isinstance(loss, Loss) else (loss, None)

    (value, aux), grads = jax.jit(jax.value_and_grad(whole, has_aux=True))(jax.device_get(model))
    zoo.assert_close(metrics["gradients"], grads, tolerance)
    for got, want in zip(
        *map(jax.tree.leaves, ((metrics["loss"], metrics.get("aux")), (value, aux))), strict=True
    ):
        np.testing.assert_allclose(got, want, rtol=10 * tolerance, atol=tolerance / 10)
    return step


def note_of(step):
    (note,) = (note for note in step.plan.notes if note.startswith(("Rows", "The batch")))
    return note


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in LOSSES]
)
def test_any_loss_fits_and_gives_the_whole_batchs_result(name):
    fn, case = LOSSES[name]
    step = checked(weighted(fn))
    assert step.plan.settings.gradient_accumulation > 1
    assert case in note_of(step)
    if name in ("contrastive", "adjacent pairs", "root"):
        assert "test_rows.py:" in note_of(step)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*QUICK[1:], "pulled", "fixed key", "worst"])
def test_any_loss_gives_that_result_with_its_wide_regions_in_tiles(name, monkeypatch):
    monkeypatch.undo()
    checked(weighted(LOSSES[name][0]))


@pytest.mark.parametrize("name", LOSSES)
def test_a_pinned_size_warns_if_and_only_if_it_changes_the_result(name, recwarn):
    fn, case = LOSSES[name]
    if name not in ("one size", "in chunks"):
        jax.eval_shape(microbatch_value_and_grad(weighted(fn), microbatch_size=8), W, X)
        assert ["may change the loss" in str(w.message) for w in recwarn] == [True] * (case != MEAN)


@pytest.mark.parametrize("mixes", [False, True])
@pytest.mark.parametrize("kind", ["dropout", "below", "above"])
def test_a_mask_does_not_hide_that_a_pinned_size_changes_the_result(kind, mixes, recwarn):
    def loss_fn(w, x, key):
        h, places = net(w, x), jnp.arange(8)
        masks = {"below": places < 3, "above": places >= 3}
        kept = masks.get(kind, jax.random.bernoulli(key, 0.7, h.shape))
        h = jnp.where(kept, h - h.mean(0) if mixes else h, 0)
        return Loss(jnp.mean(h**2), weight=len(x))

    jax.eval_shape(microbatch_value_and_grad(loss_fn, microbatch_size=8), W, X, KEY)
    assert ["mixes rows" in str(w.message) for w in recwarn] == [True] * mixes


SPARSE = {"x": X, "on": np.arange(N) % 16 == 3, "share": np.full(N, 1e-7, np.float32)}
COUNTS = {
    "epsilon": lambda e, b: Loss(e @ b["share"] / (b["share"].sum() + 1e-6), b["share"].sum()),
    "floored": lambda e, b: Loss(e @ b["on"] / jnp.maximum(b["on"].sum(), 1), b["on"].sum()),
    "guarded": lambda e, b: Loss(jnp.nan_to_num(e.mean(where=b["on"])), b["on"].sum()),
    "unmasked": lambda e, b: Loss(e.sum() / jnp.maximum(b["on"].sum(), 1), b["on"].sum()),
}


@pytest.mark.parametrize("name", COUNTS)
@pytest.mark.slow_after(1)
def test_tiles_with_little_or_no_weight(name):
    step = checked(lambda w, b, key: COUNTS[name](net(w, b["x"])[:, 0] ** 2, b), batch=SPARSE)
    assert step.plan.settings.gradient_accumulation > 1


def guarded(w, x, key):
    value = jnp.abs(net(w, x) - jnp.log(jnp.arange(N))[:, None]).mean()
    return Loss(jnp.where(jnp.isfinite(value), value, 0), weight=N)


def squeezed(w, x, key):
    errors = net(w, x)[:, None, :1].squeeze()
    return Loss((errors**2).sum() / len(errors), weight=len(x))


def noisy(w, x, key):
    noise = jax.random.normal(jax.random.fold_in(KEY, 3), x.shape)
    mixed = x * jax.random.uniform(key) + noise * jax.random.bernoulli(key, 0.5, x.shape)
    return Loss(jnp.mean(net(w, mixed) ** 2), weight=len(x), aux=noise[:, 0, 0])


@pytest.mark.parametrize("loss_fn", [noisy, guarded, squeezed])
@pytest.mark.slow_after(1)
def test_the_loss_never_sees_a_smaller_batch(loss_fn):
    lengths = set()

    def watched(w, x, key):
        lengths.add(len(x))
        return loss_fn(w, x, key)

    assert checked(watched).plan.settings.gradient_accumulation > 1
    assert lengths == {N}


def test_tiles_stay_large_when_what_follows_them_sets_the_peak():
    x = jax.ShapeDtypeStruct((1024, 8, 8), jnp.float32)
    problem = (lambda w, x, key: contrastive(w, x), SGD, W, x)
    with pytest.raises(BudgetError) as refusal:
        make_train_step(*problem, memory=MemoryConfig("1MB"))
    for budget in (refusal.value.minimum_bytes, refusal.value.minimum_bytes * 3 // 2):
        plan = make_train_step(*problem, memory=MemoryConfig(budget)).plan
        assert plan.peak_bytes <= budget
        assert plan.settings.max_batch_size >= 16


def test_what_cannot_be_cut_exactly_stays_whole():
    def decayed(w, x, key):
        return net(jax.tree.map(with_backward(jnp.add), w), x).sum()

    with pytest.raises(BudgetError):
        checked(decayed)


def test_gathering_rows_in_a_shard_map_mixes_them():
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))

    @jax.shard_map(mesh=mesh, in_specs=PartitionSpec("data"), out_specs=PartitionSpec("data"))
    def scores(z):
        return (z @ jax.lax.all_gather(z, "data", tiled=True).T).max(1)

    x = jax.device_put(X, NamedSharding(mesh, PartitionSpec("data")))
    step = checked(
        weighted(lambda w, x: scores(net(w, x)).mean()), batch=x, memory=MemoryConfig("300kB")
    )
    assert "through the shard_map" in note_of(step)


def test_a_pinned_size_keeps_its_meaning():
    loss_fn = weighted(contrastive)
    with pytest.warns(
        UserWarning, match=r"Microbatches of 24.*matmul at .*test_rows.py.*mixes rows"
    ):
        step = make_train_step(loss_fn, SGD, W, X, microbatch_size=24)
    want = (contrastive(W, X[0::2]) + contrastive(W, X[1::2])) / 2
    zoo.assert_close(step(step.init(W, KEY), X)[1]["loss"], want)


def test_every_leaf_of_aux_is_the_whole_batchs():
    def loss_fn(w, x, key):
        y, count = net(w, x)[:, 0], mask(x).sum()
        aux = {"seen": jnp.float32(len(x)), "epoch": 3, "worst": y.max(), "median": jnp.median(y)}
        aux |= {"rows": y, "columns": net(w, x).T, "right": (y > 0).sum(), "all": (y > -9).all()}
        return Loss(jnp.sum(y**2 * mask(x)) / jnp.maximum(count, 1), weight=count, aux=aux)

    assert TILES in note_of(checked(loss_fn))


@pytest.mark.slow
def test_a_loss_with_no_weight_runs_in_tiles_with_the_whole_batchs_draws():
    stack = zoo.stacked(zoo.mlp_weights(3, 8, 512))

    def loss_fn(stack, x, key):
        def layer(x, pair):
            (up, down), key = pair
            hidden = jax.nn.relu(x @ up) * jax.random.bernoulli(key, 0.8, (*x.shape[:2], 512))
            return x + hidden @ down, None

        x = jax.lax.scan(
            layer, x + jax.random.normal(key, x.shape), (stack, jax.random.split(key, 3))
        )[0]
        return jnp.mean(x**2)

    assert (
        checked(loss_fn, stack, X[:47], memory=MemoryConfig("900kB")).plan.settings.max_batch_size
        < 12
    )


@pytest.mark.slow
def test_nnx_streams_advance_as_for_the_whole_batch():
    model, x = zoo.NnxNet(2, 64, norm=False), zoo.normal(0, 512, 64)
    steps = [
        make_train_step(lambda m, x, key: m(x).var(), SGD, model, x, memory=memory)
        for memory in (MemoryConfig("1MB"), MemoryConfig())
    ]
    assert TWO in note_of(steps[0]) and steps[0].plan.settings.gradient_accumulation > 1
    states = [
        nnx.state(s(s.init(model, KEY), x)[0].model, (nnx.Param, nnx.RngCount)) for s in steps
    ]
    zoo.assert_close(*states)


def test_a_callback_sees_the_whole_batch_or_the_error_says_to_pin_a_size():
    def centred(x):
        return jax.pure_callback(lambda x: np.array(x) - np.mean(np.array(x), 0), jax.typeof(x), x)

    assert "pure_callback at" in note_of(
        checked(weighted(lambda w, x: net(w, centred(x)).var(1).mean()))
    )
    loss_fn = weighted(lambda w, x: net(w, centred(x @ np.eye(8, dtype="f"))).mean())
    with pytest.raises(BudgetError, match=r"pass microbatch_size=.*pure_callback at .* checked"):
        checked(loss_fn, memory=MemoryConfig("100kB"))
    with pytest.warns(UserWarning, match="pure_callback at .* could not be checked"):
        make_train_step(loss_fn, SGD, W, X, microbatch_size=8)


def recurrent(w, batch, key):
    def cell(h, frame):
        h = jnp.tanh(jnp.tanh(frame @ w["a"]) @ w["b"] + h @ batch["table"])
        return h, h

    frames = batch["frames"]
    states = jax.lax.scan(cell, jnp.zeros_like(frames[0]), frames)[1]
    return Loss(jnp.mean(states**2) * batch["scale"], weight=frames.shape[1])


def test_batch_axis_names_the_rows_and_time_is_never_cut():
    batch = {"frames": X.swapaxes(0, 1), "table": jnp.eye(8) / 2, "scale": 2.0}
    memory, axes = MemoryConfig("250kB"), {"frames": -2, "table": None, "scale": None}
    step = checked(recurrent, batch=batch, memory=memory, batch_axis=axes)
    assert MEAN in note_of(step) and step.plan.settings.gradient_accumulation > 1
    loss, _ = microbatch_value_and_grad(recurrent, microbatch_size=7, batch_axis=axes)(W, batch)
    zoo.assert_close(loss.value, recurrent(W, batch, None).value)
    step = checked(recurrent, batch=batch, memory=MemoryConfig("900kB"))
    assert step.plan.settings.gradient_accumulation == 1 and "batch_axis=" in note_of(step)


@pytest.mark.parametrize(
    ("axis", "message"),
    [(3, "axis 3 of"), ("0", "whole numbers"), ((0, 1), "prefix"), (None, "no examples")],
)
def test_a_bad_batch_axis_is_refused(axis, message):
    with pytest.raises(ConfigError, match=message):
        make_train_step(weighted(contrastive), SGD, W, X, batch_axis=axis)


def test_a_plan_of_tiles_can_be_stored_and_settings_keep_the_batch_whole():
    loss_fn = weighted(contrastive)
    plan = make_train_step(loss_fn, SGD, W, X, memory=BUDGET, return_gradients=True).plan
    assert zoo.decisions_of(plan)["batch"]["tiled"]
    assert checked(loss_fn, plan=plan.to_json()).plan.peak_bytes == plan.peak_bytes
    with pytest.raises(BudgetError, match="mixes rows"):
        recommend_settings(loss_fn, SGD, W, X, BUDGET.max_memory_bytes)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_tiles_in_half_precision(precision):
    loss_fn = weighted(lambda w, x: contrastive(w, x) / 64)
    assert TWO in note_of(checked(loss_fn, tolerance=0.03, precision=precision))


@pytest.mark.parametrize(
    "kind", [AxisType.Auto, pytest.param(AxisType.Explicit, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("name", ["router", pytest.param("adjacent pairs", marks=pytest.mark.slow)])
def test_tiles_on_a_mesh(kind, name):
    rows = NamedSharding(jax.make_mesh((4,), ("data",), (kind,)), PartitionSpec("data"))
    step = checked(
        weighted(LOSSES[name][0]), batch=jax.device_put(X, rows), memory=MemoryConfig("300kB")
    )
    assert step.plan.settings.gradient_accumulation > 1
    assert "all-gather" not in step.compiled.as_text()
    assert "Gradients are reduced across 'data' once a step." in step.plan.notes


@pytest.mark.parametrize(
    "kinds", [(AxisType.Auto,) * 2, pytest.param((AxisType.Explicit,) * 2, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("shape", [(4, 1), pytest.param((2, 2), marks=pytest.mark.slow)])
def test_replicas_that_run_tiles_apart_have_the_whole_batchs_places_and_draws(kinds, shape):
    def loss_fn(w, x, key):
        noise = jax.random.normal(key, (N, 8))
        y = net(w, x) * (noise + jnp.arange(N)[:, None] / N)
        aux = {"rows": y.T, "worst": y.max(), "any": (y > 1).any(), "count": (y > 0).sum()}
        return Loss(jnp.mean(y**2) + w["t"] ** 2, aux=aux)

    mesh = jax.make_mesh(shape, ("data", "fsdp"), kinds)
    w = jax.device_put(W, NamedSharding(mesh, PartitionSpec()))
    if kinds[0] == AxisType.Auto:
        w["a"] = jax.device_put(w["a"], NamedSharding(mesh, PartitionSpec("fsdp")))
    x = jax.device_put(X, NamedSharding(mesh, PartitionSpec(("data", "fsdp"))))
    step = checked(loss_fn, w, x, memory=MemoryConfig("260kB"))
    assert step.plan.settings.gradient_accumulation > 1
    assert "'data'" in next(n for n in step.plan.notes if "once a step" in n).split("once")[0]
