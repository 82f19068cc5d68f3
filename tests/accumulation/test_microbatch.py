import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxckpt import ConfigError, Loss, Mean, WeightedMean, microbatch_value_and_grad

RNG = np.random.default_rng(0)
W = {"w": RNG.normal(size=3).astype(np.float32)}
X = RNG.normal(size=(10, 3)).astype(np.float32)
KEY = jax.random.key(0)

batch_statistics = pytest.mark.filterwarnings("ignore:Microbatches of.*mixes rows")


def assert_close(actual, expected):
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=2e-5, atol=2e-6), actual, expected
    )


def mean_loss(model, batch, key):
    return jnp.mean(jnp.tanh(batch @ model["w"]) ** 2)


def token_loss(model, batch, key):
    errors = jnp.tanh(batch["x"] @ model["w"]) ** 2
    return Loss((errors * batch["mask"]).sum() / batch["mask"].sum(), weight=batch["mask"].sum())


def padded(tokens):
    x = np.random.default_rng(1).normal(size=(len(tokens), 9, 3)).astype(np.float32)
    return {"x": x, "mask": (np.arange(9) < np.array(tokens)[:, None]).astype(np.float32)}


def full_batch(batch):
    return jax.value_and_grad(lambda model: token_loss(model, batch, None).value)(W)


def test_microbatches_of_1_9_and_0_tokens_give_the_full_batch():
    batch = padded([1, 9, 0])
    loss, grads = microbatch_value_and_grad(token_loss, microbatch_size=1)(W, batch, KEY)
    assert_close((loss.value, grads), full_batch(batch))
    assert loss.weight == 10


@pytest.mark.parametrize("size", [1, 3, 4, 5, 10, 16])
def test_any_size_gives_the_full_batch(size):
    loss, grads = microbatch_value_and_grad(mean_loss, microbatch_size=size)(W, X, KEY)
    assert_close((loss.value, grads), jax.value_and_grad(mean_loss)(W, X, KEY))
    assert loss.weight == 10


@pytest.mark.parametrize("seed", range(6))
def test_random_padding_and_sizes(seed):
    rng = np.random.default_rng(seed)
    batch = padded([1, *(rng.integers(0, 10, size=11) * rng.integers(0, 2, size=11))])
    f = microbatch_value_and_grad(token_loss, microbatch_size=int(rng.integers(1, 12)))
    loss, grads = f(W, batch)
    assert_close((loss.value, grads), full_batch(batch))


@pytest.mark.parametrize("size", [2, 3])
def test_nothing_but_padding_gives_zeros(size):
    loss, grads = microbatch_value_and_grad(token_loss, microbatch_size=size)(W, padded([0] * 3))
    assert (loss.value, loss.weight, grads["w"].tolist()) == (0, 0, [0, 0, 0])


def test_nan_in_a_microbatch_that_counts_is_not_hidden():
    x = X.copy()
    x[3] = np.nan
    loss, grads = microbatch_value_and_grad(mean_loss, microbatch_size=2)(W, x)
    assert np.isnan(loss.value) and np.isnan(grads["w"]).all()


def test_sum_mode_suits_a_summed_loss():
    def summed(model, batch, key):
        return mean_loss(model, batch, key) * len(batch)

    loss, grads = microbatch_value_and_grad(summed, microbatch_size=4, mode="sum")(W, X)
    assert_close((loss.value, grads), jax.value_and_grad(summed)(W, X, None))


def test_mean_mode_is_the_mean_of_the_microbatches_that_count():
    loss, grads = microbatch_value_and_grad(token_loss, microbatch_size=1, mode=Mean())(
        W, batch := padded([1, 9, 0])
    )
    each = [full_batch(jax.tree.map(lambda x, i=i: x[i : i + 1], batch)) for i in (0, 1)]
    assert_close((loss.value, grads), jax.tree.map(lambda a, b: (a + b) / 2, *each))


def test_fixed_weights_apply_to_consecutive_rows():
    f = microbatch_value_and_grad(mean_loss, microbatch_size=4, mode=WeightedMean([1, 2, 5, 100]))
    loss, grads = f(W, X)
    each = [jax.value_and_grad(mean_loss)(W, X[i : i + 4], None) for i in (0, 4, 8)]
    assert_close((loss.value, grads), jax.tree.map(lambda a, b, c: (a + 2 * b + 5 * c) / 8, *each))
    with pytest.raises(ConfigError, match="needs 5 weights, but mode has 4"):
        f(W, np.concatenate([X, X]))


@pytest.mark.parametrize("mode", ["mean", "weighted_mean"])
def test_mean_of_512_bfloat16_ones(mode):
    f = microbatch_value_and_grad(lambda w, x, _: (w * x).mean(), microbatch_size=1, mode=mode)
    loss, grads = f(jnp.ones((), jnp.bfloat16), jnp.ones(512, jnp.bfloat16))
    assert (loss.value, grads, grads.dtype) == (1, 1, jnp.bfloat16)


@pytest.mark.parametrize("size", [2, 4, 3, 10])
def test_aux_is_what_the_full_batch_gives(size):
    def loss_fn(model, batch, key):
        scores = batch @ model["w"]
        aux = {
            "mean": scores.mean(),
            "rows": batch * 2,
            "ids": batch.argmax(axis=1),
            "as long as a microbatch": jnp.resize(
                batch.mean(axis=0), size - 1 if size > 9 else size
            ),
            "positive": (scores > 0).sum(),
            "many": jnp.asarray(20 * len(batch), jnp.uint8),
            "any": (batch == X.max()).any(),
        }
        return Loss(scores.mean(), aux=aux)

    loss, _ = microbatch_value_and_grad(loss_fn, microbatch_size=size)(W, X)
    assert_close(loss.aux, loss_fn(W, X, None).aux)


def test_aux_of_an_empty_microbatch_is_left_out():
    def loss_fn(model, batch, key):
        loss = token_loss(model, batch, key)
        return Loss(loss.value, loss.weight, aux={"double": 2 * loss.value, "calls": 1})

    loss, _ = microbatch_value_and_grad(loss_fn, microbatch_size=1)(W, padded([1, 9, 0]))
    assert_close(loss.aux, {"double": 2 * loss.value, "calls": 2})


def test_aux_that_cannot_be_combined_is_named():
    def loss_fn(model, batch, key):
        return Loss(mean_loss(model, batch, key), aux={"gram": batch @ batch.T})

    with pytest.raises(ConfigError, match=r"aux at gram has shape \(5, 5\)"):
        microbatch_value_and_grad(loss_fn, microbatch_size=5)(W, X)


@pytest.mark.parametrize(
    "make_key", [jax.random.key, jax.random.PRNGKey, lambda n: {"dropout": jax.random.key(n)}]
)
@pytest.mark.slow_after(1)
def test_identical_microbatches_get_different_masks_and_the_same_again(make_key):
    def loss_fn(w, batch, key):
        mask = jax.random.bernoulli(jax.tree.leaves(key)[0], shape=batch.shape)
        return Loss((w * batch * mask).mean(), aux=mask)

    def masks(size, seed):
        f = microbatch_value_and_grad(loss_fn, microbatch_size=size)
        return f(jnp.ones(()), jnp.ones((5, 64)), make_key(seed))[0].aux.tolist()

    first = masks(2, 0)
    assert len(set(map(tuple, first))) == 5
    assert first == masks(2, 0) != masks(2, 1)
    assert masks(5, 0) == loss_fn(1.0, jnp.ones((5, 64)), make_key(0)).aux.tolist()


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.dense = nnx.LoRALinear(3, 3, lora_rank=1, rngs=rngs)
        self.tied = self.dense.kernel
        self.norm = nnx.BatchNorm(3, momentum=0.5, rngs=rngs)
        self.drop = nnx.Dropout(0.5, rngs=rngs)


def net_loss(model, batch, key):
    return jnp.mean((model.drop(model.norm(model.dense(batch))) @ model.tied) ** 2)


@pytest.mark.parametrize(("size", "jit"), [(10, False), (5, False), (5, True)])
@batch_statistics
@pytest.mark.slow_after(2)
def test_nnx_matches_nnx_grad_a_microbatch_at_a_time(size, jit):
    model, reference, count = Net(), Net(), 10 // size
    f = microbatch_value_and_grad(net_loss, microbatch_size=size)
    f = nnx.jit(f) if jit else f
    grad = nnx.jit(nnx.grad(net_loss))
    for _ in range(2):
        _, grads = f(model, X, KEY)
        each = [grad(reference, X[i::count], None) for i in range(count)]
        assert_close(grads, jax.tree.map(lambda *g: sum(g) / count, *each))
    assert_close(nnx.state(model, nnx.BatchStat), nnx.state(reference, nnx.BatchStat))
    assert model.drop.rngs.count[...] == reference.drop.rngs.count[...] == 2 * count


def test_nnx_wrt():
    _, grads = microbatch_value_and_grad(net_loss, microbatch_size=10, wrt=nnx.LoRAParam)(Net(), X)
    expected = nnx.grad(net_loss, argnums=nnx.DiffState(0, nnx.LoRAParam))
    assert_close(grads, nnx.jit(expected)(Net(), X, None))


@batch_statistics
def test_padding_leaves_statistics_alone_but_advances_streams():
    def loss_fn(model, batch, key):
        return Loss(net_loss(model, batch, key), weight=jnp.isfinite(batch[:, 0]).sum())

    model, reference, x = Net(), Net(), X.copy()
    x[1::2] = np.nan
    microbatch_value_and_grad(loss_fn, microbatch_size=5)(model, x)
    net_loss(reference, X[::2], None)
    assert_close(nnx.state(model, nnx.BatchStat), nnx.state(reference, nnx.BatchStat))
    assert model.drop.rngs.count[...] == 2


@batch_statistics
def test_linen_statistics_come_back_as_updates():
    module = nn.Sequential([nn.Dense(3), nn.BatchNorm(use_running_average=False, momentum=0.5)])
    variables = module.init(KEY, X)

    def loss_fn(variables, batch, key):
        y, updates = module.apply(variables, batch, mutable=["batch_stats"])
        return Loss(jnp.tanh(y).mean(), updates=updates)

    loss, grads = microbatch_value_and_grad(loss_fn, microbatch_size=5)(variables, X)
    halfway = variables | loss_fn(variables, X[::2], None).updates
    assert_close(loss.updates, loss_fn(halfway, X[1::2], None).updates)
    both = jax.grad(lambda v: sum(loss_fn(v, X[i::2], None).value for i in (0, 1)) / 2)
    assert_close(grads, {"params": jax.jit(both)(variables)["params"]})


def test_equinox_gradients_look_like_filter_grad():
    def loss_fn(model, batch, key):
        return jnp.mean(jax.vmap(model)(batch) ** 2)

    model = eqx.nn.MLP(3, 2, 4, 1, key=KEY)
    _, grads = microbatch_value_and_grad(loss_fn, microbatch_size=4)(model, X)
    assert_close(grads, eqx.filter_jit(eqx.filter_grad(loss_fn))(model, X, None))


def test_scalars_in_the_batch_reach_every_microbatch():
    f = microbatch_value_and_grad(
        lambda m, b, _: b["scale"] * mean_loss(m, b["x"], None), microbatch_size=4
    )
    assert_close(f(W, {"x": X, "scale": 3.0})[0].value, 3 * mean_loss(W, X, None))


def test_a_second_call_traces_nothing():
    traces = []

    def loss_fn(model, batch, key):
        traces.append(len(batch))
        model.norm.eval()
        return net_loss(model, batch, key)

    f, model = microbatch_value_and_grad(loss_fn, microbatch_size=4), Net()
    f(model, X)
    f(model, X)
    assert traces == [10, 4, 4, 2]  # The first two check that rows are independent.


def test_strict_promotion():
    f = microbatch_value_and_grad(
        lambda w, x, _: Loss((w * x).mean(), weight=jnp.int32(len(x)), aux=x.max()),
        microbatch_size=2,
    )
    with jax.numpy_dtype_promotion("strict"):
        _, grads = f(jnp.ones((), jnp.bfloat16), jnp.arange(5, dtype=jnp.bfloat16))
    assert grads == 2


def lowered(length, size, width=256, wrt=None):
    def loss_fn(model, batch, key):
        x = jnp.broadcast_to(batch[:, None, None], (len(batch), 16, width))
        for w in model:
            x = jnp.tanh(x @ w)
        return x.mean()

    f = microbatch_value_and_grad(loss_fn, microbatch_size=size, wrt=wrt)
    model = [jax.ShapeDtypeStruct((width, width), jnp.float32)] * 8
    return jax.jit(f).lower(model, jax.ShapeDtypeStruct((length,), jnp.float32))


def temporaries(*args, **kwargs):
    return lowered(*args, **kwargs).compile().memory_analysis().temp_size_in_bytes


def test_neither_memory_nor_the_program_grows_with_the_number_of_microbatches():
    few, many = lowered(64, 16).as_text(), lowered(4096, 16).as_text()
    assert len(few.splitlines()) == len(many.splitlines())
    assert many.count("stablehlo.while") == 1
    assert temporaries(4096, 16) <= 1.01 * temporaries(64, 16) < temporaries(64, 64) / 2


def test_one_microbatch_has_no_loop():
    assert "stablehlo.while" not in lowered(16, 16).as_text()


def test_a_short_last_microbatch_costs_no_second_accumulator():
    weights = 8 * 512 * 512 * 4
    assert temporaries(19, 4, width=512) < temporaries(16, 4, width=512) + weights / 4


def test_frozen_weights_are_not_accumulated_or_copied():
    weights = 8 * 512 * 512 * 4
    assert temporaries(8, 1, width=512, wrt=[False] * 7 + [True]) < weights / 2


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("length", [32, 28])
def test_rows_of_a_sharded_batch_stay_on_their_devices(length, axis_type):
    mesh = jax.make_mesh((4,), ("data",), axis_types=(axis_type,))
    x = np.random.default_rng(0).normal(size=(length, 3)).astype(np.float32)
    f = jax.jit(microbatch_value_and_grad(mean_loss, microbatch_size=8))
    with jax.set_mesh(mesh):
        batch = jax.device_put(x, NamedSharding(mesh, P("data")))
        compiled = f.lower(W, batch).compile()
        grads = compiled(W, batch)[1]
    for collective in ("all-gather", "all-to-all", "collective-permute"):
        assert collective not in compiled.as_text()
    assert_close(grads, jax.grad(mean_loss)(W, x, None))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"microbatch_size": 0}, "microbatch_size must be a whole number"),
        ({"microbatch_size": 2.5}, "microbatch_size must be a whole number"),
        ({"microbatch_size": 2, "mode": "median"}, "mode must be one of 'sum'"),
    ],
)
def test_bad_options_are_refused_before_any_call(options, message):
    with pytest.raises(ConfigError, match=message):
        microbatch_value_and_grad(mean_loss, **options)


@pytest.mark.parametrize(
    ("batch", "key", "message"),
    [
        ({"x": X, "y": X[:9]}, KEY, "disagree in length: x has 10, y has 9"),
        (X[:0], KEY, "no examples"),
        ({}, KEY, "no examples"),
        ({"x": X, "text": "hello"}, KEY, "a str at text"),
        ({"x": X, "text": np.array(["a"] * 10)}, KEY, "an array of <U1 at text"),
        ({"x": X, "y": list(range(10))}, KEY, "a list at y"),
        (X, 0, "key must be a key"),
    ],
)
def test_bad_arguments_are_named(batch, key, message):
    with pytest.raises(ConfigError, match=message):
        microbatch_value_and_grad(mean_loss, microbatch_size=2)(W, batch, key)
