import functools
import re

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxckpt.rewrites.half.casting import HalfPrecision
from tests.rewrites.tiling.support import Case, integers, normal

B, L, H, D = 2, 45, 4, 4
Q, K, V = (normal(i, B, L, H, D) for i in range(3))
PLACES = np.arange(L)


def distances():
    return jnp.arange(L)[:, None] - jnp.arange(L)


def by_hand(q, k, v, edit):
    scores = edit(jnp.einsum("bqhd,bkhd->bhqk", q, k) / jnp.sqrt(D))
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)


def written_out(w, q, k, v, data):
    scores = jnp.where(distances() >= 0, jnp.einsum("bqhd,bkhd->bhqk", q, k), -jnp.inf)
    terms = jnp.exp(scores - scores.max(-1, keepdims=True))
    return jnp.einsum("bhqk,bkhd->bqhd", terms / terms.sum(-1, keepdims=True), v)


def per_head(w, q, k, v, data):
    def one(q, k, v):
        return jax.nn.softmax(jnp.where(distances() >= 0, q @ k.T, -1e30)) @ v

    return jax.vmap(jax.vmap(one, 1, 1))(q, k, v)


def in_scan(w, q, k, v, data):
    mask = nn.make_causal_mask(q[:, :, 0, 0])

    def layer(x, scale):
        return x + nn.dot_product_attention(x * scale, k, v, mask=mask), None

    return jax.lax.scan(layer, q, w["table"][:3])[0]


def under_remat(w, q, k, v, data):
    layer = jax.checkpoint(lambda x, mask: x + nn.dot_product_attention(x, k, v, mask=mask))
    mask = nn.make_causal_mask(q[:, :, 0, 0])
    return layer(layer(q, mask), mask)


def in_branch(w, q, k, v, data):
    attend = functools.partial(jax.nn.dot_product_attention, is_causal=True)
    return jax.lax.cond(data["lengths"][0] > 0, attend, lambda q, k, v: q, q, k, v)


def weighed(weigh):
    def attend(w, q, k, v, data):
        return jnp.einsum("bhqk,bkhd->bqhd", weigh(jnp.einsum("bqhd,bkhd->bhqk", q, k)), v)

    return attend


def zeroed(scores):
    seen = distances() > 20
    return jnp.where(seen, jax.nn.softmax(jnp.where(seen, scores, -jnp.inf)), 0)


def edited(edit):
    return lambda w, q, k, v, data: by_hand(q, k, v, lambda s: edit(s, w, data))


def of_jax(**options):
    return lambda w, q, k, v, data: jax.nn.dot_product_attention(q, k, v, **options)


# Each with whether blocks are skipped.
FORMS = {
    "jax, causal": (of_jax(is_causal=True), True),
    "linen, packed documents": (
        lambda w, q, k, v, data: nn.dot_product_attention(
            q,
            k,
            v,
            mask=nn.combine_masks(
                nn.make_attention_mask(data["segments"], data["segments"], jnp.equal),
                nn.make_causal_mask(data["segments"]),
            ),
        ),
        True,
    ),
    "dropout": (
        lambda w, q, k, v, data: nn.dot_product_attention(
            q, k, v, dropout_rng=data["key"], dropout_rate=0.3, broadcast_dropout=False
        ),
        False,
    ),
    "in a scan": (in_scan, True),
    "rows that see nothing": (
        edited(lambda s, w, data: jnp.where(distances() > 20, s, -1e30)),
        True,
    ),
    "jax, plain": (of_jax(), False),
    "jax, window": (of_jax(local_window_size=(7, 0)), True),
    "jax, lengths": (
        lambda w, q, k, v, data: jax.nn.dot_product_attention(
            q, k, v, query_seq_lengths=data["lengths"], key_value_seq_lengths=data["lengths"]
        ),
        True,
    ),
    "grouped queries": (
        lambda w, q, k, v, data: jax.nn.dot_product_attention(
            q, k[:, :, :2], v[:, :, :2], is_causal=True
        ),
        True,
    ),
    "cross": (lambda w, q, k, v, data: nn.dot_product_attention(q, k[:, :31], v[:, :31]), False),
    "one array for all": (lambda w, q, k, v, data: nn.dot_product_attention(q, q, q), False),
    "nnx": (lambda w, q, k, v, data: nnx.dot_product_attention(q, k, v, is_causal=True), True),
    "dropout, shared": (
        lambda w, q, k, v, data: nn.dot_product_attention(
            q, k, v, dropout_rng=data["key"], dropout_rate=0.3
        ),
        False,
    ),
    "added mask": (edited(lambda s, w, data: s + (distances() < 0) * -1e9), True),
    "soft mask": (edited(lambda s, w, data: s - 3.0 * (distances() < 0)), False),
    "cap, then mask": (
        edited(lambda s, w, data: jnp.where(distances() >= 0, 2 * jnp.tanh(s / 2), -1e30)),
        True,
    ),
    "mask, then cap": (
        edited(lambda s, w, data: 2 * jnp.tanh(jnp.where(distances() >= 0, s, -1e30) / 2)),
        False,
    ),
    "mask, then a negative scale": (
        edited(lambda s, w, data: -1e-9 * jnp.where(distances() >= 0, s, -1e9)),
        False,
    ),
    "a mask undone": (
        edited(
            lambda s, w, data: jnp.where(
                distances() < -30, 0.0, jnp.where(distances() >= 0, s, -1e30)
            )
        ),
        False,
    ),
    "learned bias": (
        edited(lambda s, w, data: s + w["table"][jnp.clip(distances(), 0, 7)].transpose(2, 0, 1)),
        False,
    ),
    "alibi": (
        edited(lambda s, w, data: s - w["table"][0, :, None, None] * abs(distances())),
        False,
    ),
    "constant mask": (
        edited(lambda s, w, data: jnp.where(PLACES[:, None] >= PLACES, s, -jnp.inf)),
        True,
    ),
    "rows that see nothing, zeroed": (weighed(zeroed), True),
    "queries masked by a fill": (
        edited(lambda s, w, data: s - 1e9 * (jnp.arange(L)[:, None] < 9)),
        False,
    ),
    "written out": (written_out, True),
    "under vmap": (per_head, True),
    "under remat": (under_remat, True),
    "in a branch": (in_branch, True),
}


def case_of(attend, dtype=np.float32, **options):
    def loss(w, qkv, data):
        result = attend(w, *qkv, data)
        return jnp.sum(result * normal(9, *result.shape)), result

    data = {
        "segments": jnp.sort(integers(0, 3, B, L)),
        "lengths": jnp.array([L, 17]),
        "key": jax.random.key(1),
    }
    qkv = [x.astype(dtype) for x in (Q, K, V)]
    return Case(loss, {"table": normal(5, 8, H)}, qkv, data, **options)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("name", FORMS)
def test_blocks_give_the_plain_result_and_hold_no_square(name):
    attend, skips = FORMS[name]
    case = case_of(attend)
    program = case.tiled("blocks", 8, 7)
    case.check(program)
    assert case.most_along(program, L) == 1 + (name == "constant mask")
    methods = [method for site in case.sites for method in site.methods if method.form == "blocks"]
    assert {method.source.skips for method in methods} == {skips}


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("length", [L, H, B])
@pytest.mark.parametrize("name", ["dropout", "jax, causal", "learned bias"])
def test_queries_heads_and_rows_run_in_tiles(name, length):
    case = case_of(FORMS[name][0])
    case.check(case.tiled("recomputed", length // 3 or 1, length=length))


reversed_gradient = jax.custom_vjp(lambda x: x)
reversed_gradient.defvjp(lambda x: (x, None), lambda _, g: (-g,))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    "change",
    [
        lambda p: 0.1 * p + 0.9 * jax.lax.stop_gradient(p),
        jax.lax.stop_gradient,
        reversed_gradient,
        lambda p: p.astype(jnp.float8_e4m3fn).astype(p.dtype),
        lambda p: jax.lax.reduce_precision(p, 4, 3),
    ],
)
def test_weights_with_another_gradient_or_few_bits_leave_the_keys_whole(change):
    case = case_of(weighed(lambda scores: change(jax.nn.softmax(scores))))
    assert {method.form for site in case.sites for method in site.methods} <= {
        "recomputed",
        "summed",
    }
    case.check(case.tiled("recomputed", 15))


def test_a_users_derivative_is_still_theirs_in_half_precision():
    def attend(w, q, k, v, data):
        def mixed(weights, v):
            return jnp.einsum("bhqk,bkhd->bqhd", weights, v)

        theirs = jax.custom_vjp(mixed)
        theirs.defvjp(lambda *xs: jax.vjp(mixed, *xs), lambda pullback, g: pullback(-g))
        return theirs(jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k)), v)

    case = case_of(attend, rewrite=HalfPrecision(jnp.dtype("bfloat16")))
    assert {method.form for site in case.sites for method in site.methods} == {
        "recomputed",
        "summed",
    }


def test_hidden_blocks_are_not_computed():
    """A key that is not finite would reach the gradient of each query that it is scored for."""
    case = case_of(of_jax(is_causal=True))
    case.arrays[2] = case.arrays[2].at[:, 36:].set(jnp.nan)
    (_, of_queries, *_), _ = case.results(case.tiled("blocks", 9, 9))
    assert np.isfinite(of_queries[:, :36]).all()
    assert np.isnan(of_queries[:, 36:]).all()


@pytest.mark.parametrize("name", ["jax, causal", "jax, window", "constant mask"])
def test_a_mask_that_depends_on_no_input_needs_no_loop_of_unknown_length(name):
    case = case_of(FORMS[name][0])
    gradient = jax.jit(case.gradient(case.tiled("blocks", 8, 7)))
    text = gradient.lower(case.arrays[: case.count], case.arrays[case.count :]).compile().as_text()
    loops = [line for line in text.splitlines() if " while(" in line]
    assert loops and all("known_trip_count" in line for line in loops)


@pytest.mark.slow
def test_on_a_mesh_no_loops_condition_holds_a_collective():
    case = case_of(FORMS["linen, packed documents"][0])
    mesh = jax.make_mesh((B,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:B])
    arrays = [
        jax.device_put(x, jax.NamedSharding(mesh, jax.P("data" if x.shape[:1] == (B,) else None)))
        if x.ndim
        else x
        for x in case.arrays
    ]
    gradient = jax.jit(case.gradient(case.tiled("blocks", 8, 7)))
    text = gradient.lower(arrays[: case.count], arrays[case.count :]).compile().as_text()
    bodies = dict(re.findall(r"^%?(\S+) \(.*?\{\n(.*?)^\}", text, re.M | re.S))
    conditions = [bodies[name] for name in re.findall(r"condition=%?([\w.\-]+)", text)]
    assert conditions and not re.search("all-reduce|all-gather", "".join(conditions))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 3e-2), ("float16", 4e-3)])
@pytest.mark.parametrize("by_planner", [True, False])
def test_half_precision(dtype, tolerance, by_planner):
    attend = FORMS["linen, packed documents"][0]
    if by_planner:
        case = case_of(attend, rewrite=HalfPrecision(jnp.dtype(dtype)))
    else:
        case = case_of(attend, dtype)
    case.check(case.tiled("blocks", 15, 16), tolerance)


@pytest.mark.slow
def test_equinox():
    layer = eqx.nn.MultiheadAttention(H, H * D, dropout_p=0.2, key=jax.random.key(0))
    arrays, static = eqx.partition(layer, eqx.is_array)

    def loss(arrays, x, key):
        attend = functools.partial(eqx.combine(arrays, static), mask=distances() >= 0, key=key)
        return jnp.sum(jax.vmap(attend)(x, x, x) ** 2)

    case = Case(loss, arrays, Q.reshape(B, L, -1), jax.random.key(1))
    case.check(case.tiled("blocks", 16, 16))


def test_weights_that_are_used_again_leave_the_keys_whole():
    def attend(w, q, k, v, data):
        weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k))
        return jnp.einsum("bhqk,bkhd->bqhd", weights**2, v)

    case = case_of(attend)
    assert "blocks" not in {method.form for method in case.sites[0].methods}
    case.check(case.tiled("recomputed", 8))


def test_other_generators_are_refused_with_the_reason():
    def attend(w, q, k, v, data):
        key = jax.random.key(0, impl="rbg")
        return nn.dot_product_attention(
            q, k, v, dropout_rng=key, dropout_rate=0.3, broadcast_dropout=False
        )

    (site,) = case_of(attend).sites
    assert not site.methods
    assert "cannot draw a tile's numbers alone" in site.reason
