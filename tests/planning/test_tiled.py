"""Untouched language models at budgets that only tiles can meet, against plain `jax.grad`."""

import functools
import json
import tracemalloc

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxckpt import BudgetError, ConfigError, Loss, MemoryConfig, make_train_step
from tests import zoo

KEY, SGD = jax.random.key(0), optax.sgd(1.0)
WIDTH, HEADS, WORDS = 16, 2, 600
# No tile divides it. The scores of one sequence take 2 MB, and its logits 1.2 MB.
LENGTH = 503


def text(rows=1, length=LENGTH):
    return jnp.asarray(np.random.default_rng(0).integers(WORDS, size=(rows, length + 1)), np.int32)


def next_token(logits, tokens):
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])


def weights():
    stack = {name: zoo.normal(i, 2, WIDTH, WIDTH) / 4 for i, name in enumerate("qkvo")}
    return {"table": zoo.normal(9, WORDS, WIDTH) / 2, "layers": stack}


def token_losses(w, tokens, **typed):
    def layer(x, w):
        with jax.named_scope("attention"):
            qkv = ((x @ w[name]).reshape(*x.shape[:2], HEADS, -1) for name in "qkv")
            mixed = jax.nn.dot_product_attention(*qkv, is_causal=True)
        return x + mixed.reshape(x.shape) @ w["o"], None

    x, _ = jax.lax.scan(layer, w["table"].at[tokens[:, :-1]].get(**typed), w["layers"])
    with jax.named_scope("head"):
        logits = x @ w["table"].T
        chosen = jnp.sum(logits * jax.nn.one_hot(tokens[:, 1:], WORDS), -1)
        return jax.nn.logsumexp(logits, -1) - chosen


def mean_loss(w, tokens, key, **typed):
    return Loss(token_losses(w, tokens, **typed).mean(), weight=len(tokens))


def preference(w, tokens, key):
    """Its rows depend on each other."""
    return jax.nn.logsumexp(token_losses(w, tokens).mean(1) * jnp.arange(len(tokens)))


class Linen(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(WORDS, WIDTH)
        x = embed(tokens)
        attention = nn.SelfAttention(HEADS, dropout_rate=0.1, deterministic=False, name="attention")
        x += attention(x, mask=nn.make_causal_mask(tokens))
        return embed.attend(x)


def linen():
    def loss_fn(variables, tokens, key):
        logits = Linen().apply(variables, tokens[:, :-1], rngs={"dropout": key})
        return next_token(logits, tokens).mean()

    return loss_fn, jax.jit(Linen().init)(KEY, text(1, 4))


class Nnx(nnx.Module):
    def __init__(self, rngs):
        self.embed, self.head = (
            nnx.Embed(WORDS, WIDTH, rngs=rngs),
            nnx.Linear(WIDTH, WORDS, rngs=rngs),
        )
        self.attention = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, rngs=rngs)

    def __call__(self, tokens):
        x = self.embed(tokens)
        return self.head(x + self.attention(x, mask=nnx.make_causal_mask(tokens)))


def by_call(model, tokens, key):
    return next_token(model(tokens[:, :-1]), tokens).mean()


class Equinox(eqx.Module):
    table: jax.Array
    attention: eqx.nn.MultiheadAttention

    def __call__(self, tokens):
        def row(x):
            return x + self.attention(x, x, x, mask=jnp.tril(jnp.ones((len(x), len(x)), bool)))

        return jax.vmap(row)(self.table[tokens]) @ self.table.T


def equinox():
    attention = eqx.nn.MultiheadAttention(HEADS, WIDTH, key=KEY)
    return by_call, Equinox(weights()["table"], attention)


MODELS = {
    "plain": lambda: (mean_loss, weights()),
    "linen": linen,
    "nnx": lambda: (by_call, Nnx(nnx.Rngs(0))),
    "equinox": equinox,
}


def planned(loss_fn, model, tokens, budget="1.5MiB", **options):
    memory = MemoryConfig(budget)
    return make_train_step(
        loss_fn, SGD, model, tokens, memory=memory, return_gradients=True, **options
    )


def assert_plain(step, loss_fn, model, tokens, tolerance=2e-5):
    def value(model):
        loss = loss_fn(model, tokens, jax.random.fold_in(KEY, 0))
        return getattr(loss, "value", loss)

    if isinstance(model, nnx.Module):
        loss, grads = nnx.jit(nnx.value_and_grad(value))(model)
    else:
        loss, grads = eqx.filter_jit(eqx.filter_value_and_grad(value))(model)
    _, metrics = step(step.init(model, KEY), tokens)
    zoo.assert_close(metrics["loss"], loss, tolerance)
    zoo.assert_close(metrics["gradients"], grads, tolerance)
    assert step.plan.tiled and step.plan.peak_bytes <= step.plan.max_memory_bytes


@functools.cache
def plain_step():
    return planned(mean_loss, weights(), text())


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_model_fits_in_less_than_its_scores_take(name):
    loss_fn, model = MODELS[name]()
    step = plain_step() if name == "plain" else planned(loss_fn, model, text())
    assert_plain(step, loss_fn, model, text())
    assert {region.shape[-1] for region in step.plan.tiled} == {LENGTH, WORDS}


def test_attention_with_no_mask():
    def loss_fn(w, tokens, key):
        x = w["table"][tokens][:, :, None]
        return jnp.mean(jax.nn.dot_product_attention(x @ w["layers"]["q"][0], x, x) ** 2)

    assert_plain(planned(loss_fn, weights(), text(), "800kB"), loss_fn, weights(), text())


def test_the_report_names_each_region_and_what_it_saves():
    plan = plain_step().plan
    regions = {region.path.split("/")[-1]: region for region in plan.tiled}
    attention, head = regions["attention"], regions["head"]
    assert (attention.count, head.count) == (2, 1) and "gradient in tiles" in head.method
    for region in regions.values():
        assert region.saved_bytes == 4 * (np.prod(region.shape) - np.prod(region.tile)) > 0
    assert all("attention in blocks" in " ".join(str(x).split()) for x in (plan, plan.tiled))
    assert plan.settings.use_gradient_checkpointing


def test_a_stored_plan_gives_the_same_step_without_a_search():
    first = plain_step().plan
    assert zoo.decisions_of(first)["tiles"]
    again = planned(mean_loss, weights(), text(), plan=first.to_json()).plan
    assert (again.peak_bytes, again.tiled, again.compiles) == (first.peak_bytes, first.tiled, 1)
    assert again.to_json() == first.to_json()


def edited(choice):
    data = json.loads(plain_step().plan.to_json())
    regions = data["gradients"][0]["tiles"][0]["regions"]
    regions[0] = choice(regions[0])
    return json.dumps(data)


@pytest.mark.slow
@pytest.mark.parametrize(
    "edit", [lambda c: c[:3], lambda c: [*c[:3], [0]], lambda c: [-1, *c[1:]], lambda c: None]
)
def test_a_tiling_that_no_release_wrote_is_refused(edit):
    with pytest.raises(ConfigError, match="was edited"):
        planned(mean_loss, weights(), text(), plan=edited(edit))


@pytest.mark.slow
@pytest.mark.parametrize(
    "edit", [lambda c: [99, *c[1:]], lambda c: [c[0], "other", *c[2:]], lambda c: [*c[:3], [999]]]
)
def test_a_tiling_that_does_not_apply_is_planned_again(edit):
    with pytest.warns(UserWarning, match="tiles that do not apply"):
        step = planned(mean_loss, weights(), text(), budget=0, plan=edited(edit))
    assert step.plan.tiled == plain_step().plan.tiled


def test_nothing_is_tiled_without_a_budget_or_with_a_pinned_strategy():
    plan = planned(mean_loss, weights(), text(), budget=0).plan
    assert not plan.tiled and zoo.decisions_of(plan).keys() == {"batch", "remat"}
    with pytest.raises(BudgetError, match="choose what to recompute and to tile"):
        planned(mean_loss, weights(), text(), strategy="uniform")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss_fn", "options"),
    [(mean_loss, {}), (mean_loss, {"microbatch_size": 2}), (preference, {})],
    ids=["microbatches", "a shorter last one", "tiles of rows"],
)
def test_tiles_within_parts_of_the_batch(loss_fn, options):
    step = planned(loss_fn, weights(), text(9), **options)
    assert step.plan.settings.gradient_accumulation > 1
    assert_plain(step, loss_fn, weights(), text(9))


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision(precision):
    step = planned(mean_loss, weights(), text(), precision=precision)
    assert_plain(step, mean_loss, weights(), text(), tolerance=2e-2)


@pytest.mark.slow
def test_named_layers_may_lie_in_tiles():
    loss_fn, model = MODELS["nnx"]()
    step = planned(loss_fn, model, text(), layers=nnx.Linear)
    assert_plain(step, loss_fn, model, text())


@pytest.mark.slow
@pytest.mark.parametrize("rows", [4, 16], ids=["whole", "split"])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_on_a_mesh_each_device_tiles_its_own_rows(kind, rows):
    mesh = jax.make_mesh((4,), ("data",), (kind,))
    model = jax.device_put(weights(), NamedSharding(mesh, P()))
    tokens = jax.device_put(text(rows), NamedSharding(mesh, P("data")))
    typed = {"out_sharding": P("data")} if kind == AxisType.Explicit else {}
    step = planned(functools.partial(mean_loss, **typed), model, tokens)
    _, metrics = step(step.init(model, KEY), tokens)
    expected = jax.jit(jax.grad(lambda w: token_losses(w, text(rows)).mean()))(weights())
    zoo.assert_close(metrics["gradients"], expected)
    assert (step.plan.settings.gradient_accumulation > 1) == (rows > 4)
    assert step.plan.tiled and "all-gather" not in step.compiled.as_text()


@pytest.mark.slow
def test_activations_grow_with_the_length_and_not_its_square():
    def floor(length):
        with pytest.raises(BudgetError) as caught:
            planned(mean_loss, weights(), text(1, length), budget=1)
        return caught.value.minimum_bytes - 2 * sum(x.nbytes for x in jax.tree.leaves(weights()))

    assert floor(4096) <= 2.1 * floor(2048)


@pytest.mark.slow
def test_a_long_row_is_planned_without_a_table_of_all_its_scores():
    tracemalloc.start()
    try:
        plan = planned(mean_loss, weights(), text(1, 2**15), budget="200MiB").plan
        _, most = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert "in blocks" in str(plan.tiled) and most < 2**28


def test_the_error_says_why_a_wide_tensor_stays_whole():
    def loss_fn(w, x, key):
        scores = (x[0] @ w) @ x[0].T
        return jnp.mean(jnp.cumsum(jnp.cumsum(jnp.tanh(scores), 0), 1) ** 2)

    with pytest.raises(
        BudgetError, match=r"shape \[512, 512\] in the loss is not tiled, as .*cumsum"
    ):
        planned(loss_fn, zoo.normal(0, 8, 8), zoo.normal(1, 1, 512, 8), budget="500kB")
