import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.flatten_util import ravel_pytree
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxckpt
from jaxckpt.ir.program import byte_size, trace
from jaxckpt.rewrites.half.casting import autocast

HALVES = ["bfloat16", "float16"]
W, X = (np.random.default_rng(i).standard_normal((16, 16), np.float32) / 4 for i in range(2))


def types(fn, *args, names=("dot_general", "conv_general_dilated")):
    """The types that the named operations read, at any depth."""
    program = trace(lambda *args: jax.tree.leaves(fn(*args)), *args)
    return {str(n.eqn.invars[0].aval.dtype) for n in program.walk() if n.name in names}


def assert_close(got, want, tolerance=0.03):
    assert [x.dtype for x in jax.tree.leaves(got)] == [x.dtype for x in jax.tree.leaves(want)]
    got, want = (np.concatenate([np.ravel(x) for x in jax.tree.leaves(t)]) for t in (got, want))
    assert np.linalg.norm(got - want) <= tolerance * np.linalg.norm(want)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        mask = nn.make_causal_mask(x[..., 0])
        x += nn.MultiHeadAttention(2)(nn.LayerNorm()(x), mask=mask)
        h = nn.gelu(nn.Dense(128)(nn.LayerNorm()(x)))
        return x + nn.Dropout(0.1, deterministic=False)(nn.Dense(32)(h))


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.silu(nn.BatchNorm(use_running_average=False)(nn.Conv(32, (3,))(x)))
        return nn.Dense(8)(Block()(Block()(x)))


@pytest.fixture(scope="module")
def net():
    x, key = np.random.default_rng(0).standard_normal((8, 32, 4), np.float32), jax.random.key(0)
    variables = jax.jit(Net().init)(key, x)

    def loss(params):
        logits, stats = Net().apply(
            variables | {"params": params}, x, rngs={"dropout": key}, mutable=["batch_stats"]
        )
        labels = (x[..., 0] > 0).astype(int)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), stats

    params = variables["params"]
    return loss, params, jax.jit(jax.value_and_grad(loss, has_aux=True))(params)


@pytest.mark.parametrize("half", HALVES)
@pytest.mark.slow
def test_a_model_matches_float32_in_less_memory(net, half):
    loss, params, want = net
    cast = autocast(loss, half)
    differentiated = jax.value_and_grad(cast, has_aux=True)
    (value, stats), grads = jax.jit(differentiated)(params)
    for got, expected in zip((value, stats, grads), (*want[0], want[1]), strict=True):
        assert_close(got, expected)
    assert types(differentiated, params) == {half}
    assert types(cast, params, names=("tanh", "logistic")) == {half}
    delicate = ("exp", "log", "rsqrt", "reduce_sum", "reduce_max")
    assert types(cast, params, names=delicate) == {"float32"}

    def kept(fn):
        pullback = jax.eval_shape(lambda p: jax.vjp(fn, p, has_aux=True)[1], params)
        return sum(map(byte_size, jax.tree.leaves(pullback)))

    assert kept(cast) < 0.65 * kept(loss)


@pytest.mark.slow
def test_layers_are_still_found_and_can_be_recomputed(net):
    loss, params, want = net
    cast = autocast(loss, "bfloat16")
    plain, half = (jaxckpt.explain(f, params, strategy="uniform").layers for f in (loss, cast))
    assert len(plain) == len(half) == 2
    grads, _ = jax.jit(jax.grad(jaxckpt.remat(cast, "uniform"), has_aux=True))(params)
    assert_close(grads, want[1])
    assert ravel_pytree(grads)[0].dtype == jnp.float32


def layer(w, x):
    return jnp.tanh(x @ w)


@pytest.mark.parametrize("strategy", ["uniform", "sqrt", "custom:1", "memory:1MiB"])
@pytest.mark.parametrize("scanned", [False, True])
@pytest.mark.slow_after(2)
def test_strategies_on_jitted_and_scanned_layers(strategy, scanned):
    @jax.jit
    def block(x, w):
        return x + layer(w, layer(w, x)), None

    def loss(ws, x):
        if scanned:
            return lax.scan(block, x, ws)[0].sum()
        for w in ws:
            x, _ = block(x, w)
        return x.sum()

    ws, cast = np.stack([W, W.T, -W, X]), autocast(loss, "bfloat16")
    assert len(jaxckpt.explain(cast, ws, X, strategy=strategy).layers) == 4
    got = jax.jit(jax.grad(jaxckpt.remat(cast, strategy)))(ws, X)
    assert_close(got, jax.jit(jax.grad(loss))(ws, X))


@jax.custom_vjp
def reversed_gradient(w, x, n):
    return x @ w * n


reversed_gradient.defvjp(
    lambda w, x, n: (reversed_gradient(w, x, n), (w, x)),
    lambda kept, g: (-kept[1].T @ g, -g @ kept[0].T, None),
)


@jax.custom_jvp
def tripled_gradient(w, x):
    return x @ w, jnp.argmax(x)


@tripled_gradient.defjvp
def _(args, tangents):
    (w, x), (dw, dx) = args, tangents
    return tripled_gradient(w, x), (3 * (x @ dw + dx @ w), np.zeros((), jax.dtypes.float0))


def placed(w, x):
    rows = NamedSharding(jax.make_mesh((4,), ("x",), (AxisType.Auto,)), PartitionSpec("x"))
    return jax.jit(layer, out_shardings=rows)(w, x)


NESTED = {
    "scan": lambda w, x: lax.scan(lambda h, _: (layer(w, h), h @ w), x, length=3, reverse=True)[1],
    "cond": lambda w, x: lax.cond(x.sum() > 0, layer, lambda w, x: 2 * x @ w, w, x),
    "checkpoint": lambda w, x: jax.checkpoint(layer)(w, x @ w) @ w,
    "custom_vjp": lambda w, x: reversed_gradient(w, x @ w, 2),
    "custom_jvp": lambda w, x: tripled_gradient(w, x @ w)[0],
    "rule without matmuls": lambda w, x: optax.scale_gradient(jax.nn.relu(x @ w), -2.0) @ w,
    "rule in a scan": lambda w, x: lax.fori_loop(0, 2, lambda _, h: reversed_gradient(w, h, 1), x),
    "placed jit": placed,
    "vmap": lambda w, x: jax.vmap(layer, (None, 0))(w, x),
    "tiled": lambda w, x: jaxckpt.tiled(layer, size=4, in_axes=(None, 0))(w, x),
}


@pytest.mark.parametrize("name", NESTED)
def test_reaches_inside_and_keeps_rules(name):
    def loss(w, x):
        return (NESTED[name](w, x) ** 2).sum()

    cast = jax.value_and_grad(autocast(loss, "float16"), (0, 1))
    assert types(cast, W, X) == {"float16"}
    want = jax.jit(jax.value_and_grad(loss, (0, 1)))(W, X)
    for got, expected in zip(jax.jit(cast)(W, X), want, strict=True):
        assert_close(got, expected, 0.005)


@pytest.mark.parametrize("counts", [np.int32(2), np.arange(3)])
def test_while(counts):
    def loop(n):
        return lax.while_loop(lambda c: c[0] < n, lambda c: (c[0] + 1, layer(W, c[1])), (0, X))[1]

    fn = jax.vmap(loop) if counts.ndim else loop
    assert types(autocast(fn, "float16"), counts) == {"float16"}
    assert_close(autocast(fn, "float16")(counts), fn(counts), 0.005)


FILL = np.finfo(np.float32).min
HAZARDS = {
    "a row masked whole": lambda h: jax.nn.softmax(jnp.where(np.tri(16, k=-1) > 0, h, FILL)),
    "a fill that is undone": lambda h: jnp.where(X > 0, h, FILL) * (X > 0),
    "a large factor": lambda h: h * 1e7 / 1000 / 1000,
    "a large cube": lambda h: jax.nn.gelu(h * 2000) / 2000,
    "a large variance": lambda h: jax.nn.standardize(h * 2000),
    "position angles": lambda h: h * jnp.sin(jnp.einsum("i,j->ij", 5001.0 + X[0], 1 + X[1])),
}


@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize("name", HAZARDS)
def test_what_half_precision_cannot_hold(name, half):
    def loss(w):
        return ((HAZARDS[name](X @ w) @ w) ** 2).mean()

    got = jax.jit(jax.grad(autocast(loss, half)))(W)
    assert_close(got, jax.jit(jax.grad(loss))(W))


def test_sums_of_gradients_and_loop_totals_are_float32():
    x = np.ones((4096, 2), np.float32)

    def loss(bias):
        return ((x @ W[:2, :2] + bias) @ np.eye(2, dtype=np.float32)).sum()

    np.testing.assert_array_equal(jax.grad(autocast(loss, "bfloat16"))(jnp.zeros(2)), 4096)

    def total(w):
        return lax.fori_loop(0, 1000, lambda _, t: t + w @ w, 0 * w)

    np.testing.assert_array_equal(autocast(total, "bfloat16")(jnp.eye(2)), 1000 * np.eye(2))


def test_highest_precision_opts_out_and_results_keep_their_form():
    def fn(x, *, w):
        return {"y": jnp.matmul(x, w, precision="highest"), "n": x.argmax(), "none": None}

    jax.tree.map(np.testing.assert_array_equal, autocast(fn, jnp.bfloat16)(X, w=W), fn(X, w=W))


def test_what_cannot_be_reached_is_reported():
    mesh, whole = jax.make_mesh((4,), ("x",), (AxisType.Auto,)), PartitionSpec()
    mapped = jax.shard_map(layer, mesh=mesh, in_specs=whole, out_specs=whole)
    with pytest.warns(UserWarning, match="shard_map stay in float32"):
        assert_close(jax.jit(autocast(mapped, "bfloat16"))(W, X), layer(W, X), 1e-6)


@pytest.mark.parametrize("dtype", ["bf16", "float32", None, jnp.int8])
def test_other_types_are_refused(dtype):
    with pytest.raises(jaxckpt.ConfigError, match="'bfloat16' or 'float16'"):
        autocast(layer, dtype)


def by_hand(scores):
    terms = jnp.exp(scores - lax.stop_gradient(scores.max(-1, keepdims=True)))
    return terms / terms.sum(-1, keepdims=True)


ATTENTIONS = {
    "flax": lambda q: nn.dot_product_attention(q, q, q, mask=np.tri(64, dtype=bool)[None, None]),
    "jax": lambda q: jax.nn.dot_product_attention(q, q, q, is_causal=True),
    "by hand": lambda q: by_hand(q[0, :, 0] @ q[0, :, 0].T) @ q[0, :, 0],
    "columns": lambda q: jax.nn.softmax(q[0, :, 0] @ q[0, :, 0].T, axis=0) @ q[0, :, 0],
}
QUERIES = np.random.default_rng(2).standard_normal((1, 64, 1, 4), np.float32)


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_keeps_its_matrix_in_half_precision_only(name):
    def loss(q):
        return (ATTENTIONS[name](q) ** 2).sum()

    cast = autocast(loss, "bfloat16")
    assert_close(jax.jit(jax.grad(cast))(QUERIES), jax.jit(jax.grad(loss))(QUERIES))
    kept = jax.tree.leaves(jax.jit(lambda q: jax.vjp(cast, q)[1])(QUERIES))
    matrices = [x for x in kept if x.size == 64 * 64 and len(np.unique(x)) > 2]  # No masks.
    assert [x.dtype for x in matrices] == [jnp.bfloat16]


def test_a_softmax_with_another_use_or_another_derivative_is_left_alone():
    def routed(w, x):
        shares = jax.nn.softmax(x @ w)
        return shares @ w, shares

    shares = jax.jit(autocast(routed, "bfloat16"))(W, X)[1]
    np.testing.assert_allclose(shares.sum(-1), 1, rtol=1e-5)

    straight_through = jax.custom_jvp(by_hand)
    straight_through.defjvps(lambda tangent, _, scores: tangent)

    def loss(w):
        return (straight_through(X @ w) @ w).sum()

    assert_close(jax.jit(jax.grad(autocast(loss, "bfloat16")))(W), jax.grad(loss)(W))


ONE = np.eye(2, dtype=np.float32)
REPEATS = {
    "gather": lambda h: h[np.zeros(1024, int)],
    "take": lambda h: jnp.take_along_axis(h, np.zeros((1024, 2), int), 0),
    "in each row": lambda h: jax.vmap(lambda row: row[np.arange(2048) % 2])(h).reshape(-1, 2),
    "broadcast": lambda h: jnp.broadcast_to(h[:1], (1024, 2)),
    "tile": lambda h: jnp.tile(h[:1], (1024, 1)),
    "added to each row": lambda h: h[:1] + np.ones((1024, 2), np.float32) @ ONE,
    "a gate": lambda h: h[:1] * (np.ones((1024, 2), np.float32) @ ONE),
    "in a checkpoint": lambda h: jax.checkpoint(lambda h: h[np.zeros(1024, int)])(h),
}


@pytest.mark.parametrize("name", REPEATS)
def test_the_gradient_of_a_repeated_value_is_summed_in_float32(name):
    gradient = jax.grad(autocast(lambda w: (REPEATS[name](w @ ONE) @ ONE).sum(), "bfloat16"))
    assert types(gradient, ONE, names=("scatter-add", "reduce_sum")) == {"float32"}
    assert types(gradient, ONE) == {"bfloat16"}
    np.testing.assert_array_equal(jax.jit(gradient)(ONE)[0], 1024)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1,), (6,), (1, 6), (2, 3)])
def test_picking_each_labels_logit_makes_no_float32_array_of_them(shape):
    x, labels = X[: np.prod(shape)].reshape(*shape, 16), jnp.full(shape, 3)

    def loss(w):
        return optax.softmax_cross_entropy_with_integer_labels(x @ w, labels).mean()

    gradient = jax.grad(autocast(loss, "bfloat16"))
    assert types(gradient, W, names=("scatter-add",)) == {"bfloat16"}
    np.testing.assert_allclose(gradient(W), jax.grad(loss)(W), atol=0.005)


def test_the_gradients_of_a_value_with_many_uses_are_summed_in_float32():
    def loss(w):
        merged = w @ ONE
        return sum((ONE @ merged).sum() for _ in range(6))

    assert types(jax.grad(autocast(loss, "bfloat16")), ONE, names=("add_any",)) == {"float32"}


def scanned_angles(x):
    return lax.scan(lambda h, _: (h @ W, jnp.sin(h)), x @ W, length=3)[1][-1]


ANGLES = {
    "a matmul": lambda x: jnp.sin(x @ W),
    "two matmuls": lambda x: jnp.cos(2 * (x @ W) @ W + 1),
    "complex": lambda x: jnp.exp(1j * (x @ W)).real,
    "into a checkpoint": lambda x: jax.checkpoint(lambda a: jnp.sin(a) @ W)(x @ W),
    "out of a checkpoint": lambda x: jnp.sin(jax.checkpoint(lambda x: x @ W)(x)),
    "out of a branch": lambda x: jnp.sin(lax.cond(x[0, 0] > 0, lambda: x @ W, lambda: -x @ W)),
    "out of a rule": lambda x: jnp.sin(reversed_gradient(W, x, 1)),
    "in a carry": scanned_angles,
}


@pytest.mark.parametrize("name", ANGLES)
def test_whatever_feeds_an_angle_stays_in_float32(name):
    def fn(x):
        return ANGLES[name](1000 * x) @ W

    assert_close(jax.jit(autocast(fn, "bfloat16"))(X), fn(X), 0.02)
    assert types(autocast(fn, "bfloat16"), X) == {"float32", "bfloat16"}


def test_a_rule_is_not_asked_for_derivatives_that_it_refuses():
    scaled = eqx.filter_custom_vjp(lambda w, x: x @ w)
    scaled.def_fwd(lambda _, w, x: (x @ w, None))
    scaled.def_bwd(lambda _, g, __, w, x: 2 * x.T @ g)
    cast = autocast(lambda w, x: scaled(w, x).sum(), "bfloat16")
    assert_close(jax.grad(cast)(W, X), 2 * X.T @ np.ones_like(X))


@pytest.fixture
def remat3():
    jax.config.update("jax_remat3", True)
    yield
    jax.config.update("jax_remat3", False)


def test_checkpoints_and_names_are_read_under_remat3(remat3):
    def loss(w):
        policy = jax.checkpoint_policies.save_only_these_names("h")
        named = jax.checkpoint(lambda w: layer(w, checkpoint_name(layer(w, X), "h")), policy=policy)
        return named(w).sum()

    cast = jax.grad(autocast(loss, "bfloat16"))
    assert {"remat2", "name"} <= {node.name for node in trace(lambda w: [loss(w)], W).walk()}
    assert types(cast, W) == {"bfloat16"}
    assert_close(jax.jit(cast)(W), jax.grad(loss)(W))


SOFTMAXES = {
    "mapped": lambda q: jax.vmap(lambda x: jax.nn.softmax(x @ W[:4, :4]) @ W[:4], 1, 1)(
        q[..., 0, :]
    ),
    "heads": lambda q: jax.nn.dot_product_attention(q, 2 * q, q),
    "grouped": lambda q: jax.nn.dot_product_attention(q, q[:, :, :1], q[:, :, 1:]),
}


@pytest.mark.parametrize("name", SOFTMAXES)
@pytest.mark.parametrize("coming", [False, True])
def test_a_softmax_under_vmap_keeps_its_layout(name, coming, request):
    if coming:
        request.getfixturevalue("remat3")

    def loss(q):
        return (SOFTMAXES[name](q) ** 2).sum()

    q = np.random.default_rng(3).standard_normal((5, 5, 2, 4), np.float32)
    assert_close(jax.jit(jax.grad(autocast(loss, "float16")))(q), jax.jit(jax.grad(loss))(q), 0.01)
