import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxckpt import ConfigError, Loss
from jaxckpt.accumulation.loop import run_microbatches
from jaxckpt.accumulation.objective import make_objective, summarize
from jaxckpt.ir import forwarding as passthrough
from jaxckpt.models.partition import split_model

X = np.random.default_rng(0).normal(size=(6, 3)).astype(np.float32)


class Net(nnx.Module):
    def __init__(self, seed=0):
        rngs = nnx.Rngs(seed)
        self.dense = nnx.LoRALinear(3, 3, lora_rank=1, rngs=rngs)
        self.norm = nnx.BatchNorm(3, rngs=rngs)
        self.drop = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.drop(self.norm(self.dense(x)))


def net_loss(model, batch, key):
    return jnp.mean(model(batch) ** 2)


def summary_of(loss_fn, model, wrt=None):
    layout, params, rest = split_model(model, wrt)
    batch = jax.ShapeDtypeStruct(X.shape, X.dtype)
    return summarize(make_objective(loss_fn, layout), params, rest, batch, None)


def test_extras_hold_only_what_changed():
    layout, params, rest = split_model(Net(), nnx.LoRAParam)
    value, extras = jax.jit(make_objective(net_loss, layout))(params, rest, X, None)
    model = Net()
    np.testing.assert_allclose(value, net_loss(model, X, None), rtol=1e-5)
    assert extras.streams == {"drop": {"rngs": {"count": 1}}}
    assert jax.tree.map(jnp.shape, extras.statistics) == {"norm": {"mean": (3,), "var": (3,)}}
    after = extras.apply(rest)
    np.testing.assert_allclose(after["norm"]["var"], model.norm.var[...], rtol=1e-5)
    assert after["dense"]["kernel"] is rest["dense"]["kernel"]
    assert rest["drop"]["rngs"]["count"] == 0


def test_summary_from_shapes_alone():
    summary = summary_of(net_loss, nnx.eval_shape(Net))
    assert (summary.weighted, summary.statistics) == (False, ("norm/mean", "norm/var"))

    def weighted(model, batch, key):
        model.norm.eval()
        return Loss(net_loss(model, batch, key), weight=len(batch))

    summary = summary_of(weighted, nnx.eval_shape(Net))
    assert (summary.weighted, summary.statistics) == (True, ())


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("lift", ["jit", "remat", "scan of remat", "cond of remat"])
def test_state_that_only_passes_through_a_transform_is_not_changed(lift, training):
    def call(model, x):
        return model(x)

    def build():
        keys = jax.random.split(jax.random.key(0))
        model = nnx.vmap(Net)(keys) if lift == "scan of remat" else Net()
        model.norm.use_running_average = not training
        return model

    lifted = {
        "jit": nnx.jit(call),
        "remat": nnx.remat(call),
        "scan of remat": nnx.scan(nnx.remat(call), in_axes=(0, nnx.Carry), out_axes=nnx.Carry),
        "cond of remat": lambda m, x: nnx.cond(x[0, 0] > 0, nnx.remat(call), call, m, x),
    }[lift]
    summary = summary_of(lambda m, x, _: lifted(m, x).sum(), nnx.eval_shape(build), nnx.LoRAParam)
    assert summary.statistics == (("norm/mean", "norm/var") if training else ())


def test_carries_that_trade_places_are_changed():
    def swap(arrays):
        body = jax.checkpoint(lambda c, _: ([c[1], c[0], c[2]], None))
        return jax.lax.scan(body, arrays, length=3)[0]

    assert passthrough.untouched(swap, [jnp.ones(2)] * 3) == [False, False, True]


@pytest.mark.parametrize("training", [False, True])
def test_linen_updates_count_only_where_they_differ(training):
    module = nn.remat(nn.BatchNorm)(use_running_average=not training)

    def loss_fn(variables, batch, key):
        y, updates = module.apply(variables, batch, mutable=["batch_stats"])
        return Loss(y.sum(), updates=updates)

    summary = summary_of(loss_fn, jax.eval_shape(module.init, jax.random.key(0), X))
    assert summary.statistics == (("batch_stats/mean", "batch_stats/var") if training else ())


@pytest.mark.parametrize("size", [4, 6])
def test_objective_can_be_rematerialized_before_the_loop(size):
    layout, params, rest = split_model(Net())
    objective = make_objective(net_loss, layout)

    def run(objective):
        result = jax.jit(
            lambda p, r: run_microbatches(objective, p, r, X, None, microbatch_size=size)
        )(params, rest)
        return result.value, result.grads, result.rest["norm"], result.rest["drop"]["rngs"]["count"]

    wrapped, plain = run(jax.checkpoint(objective)), run(objective)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), wrapped, plain)
    assert wrapped[-1] == -(-6 // size)


def test_sown_values_must_be_popped():
    def sows(model, batch, key):
        model.seen = nnx.Intermediate(batch.mean())
        return net_loss(model, batch, key)

    def pops(model, batch, key):
        return Loss(sows(model, batch, key), aux=nnx.pop(model, nnx.Intermediate))

    with pytest.raises(ConfigError, match=r"added the variable seen.*nnx\.pop"):
        summary_of(sows, Net())
    assert "seen" in summary_of(pops, Net()).aux


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda w: (w.sum(), {}), r"not a tuple.*aux="),
        (lambda w: w, r"shape \(3,\)"),
        (lambda w: w.argmax(), "not int32"),
        (lambda w: Loss(w.sum(), weight=w), "Loss.weight must be one number"),
        (lambda w: Loss(w.sum(), weight=float("nan")), "Loss.weight must be finite"),
        (lambda w: Loss(w.sum(), aux={"name": "x"}), "a str at name"),
        (lambda w: Loss(w.sum(), updates={"mean": w}), "mean, which the model lacks"),
        (lambda w: Loss(w.sum(), updates={"params": {"w": w + 1}}), "params/w, which is trained"),
        (lambda w: Loss(w.sum(), updates={"stats": {"mean": w[:2]}}), "shape of stats/mean"),
    ],
)
def test_bad_results_are_named(result, message):
    variables = {"params": {"w": jnp.ones(3)}, "stats": {"mean": jnp.ones(3)}}
    with pytest.raises(ConfigError, match=message):
        summary_of(lambda model, *_: result(model["params"]["w"]), variables)
