"""What each kernel is handed, for the attention that people write, against plain `jax.grad`."""

import os
import re

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxckpt.rewrites.tiling.masks.bands import CAUSAL, Band
from tests.rewrites.tiling.fused.stand_ins import (
    kernels,
    needs_tokamax,
    without_blocks,
    without_kernel,
)
from tests.rewrites.tiling.support import Case, normal

B, L, H, D = 3, 128, 4, 8
PLACES = np.arange(L)
DATA = {
    "right": np.array([[L], [70], [1]]) > PLACES,
    "left": np.array([[0], [50], [L - 1]]) <= PLACES,
    "both": (np.array([[9], [0], [L]]) <= PLACES) & (PLACES < 100),  # The last row is empty.
    "gaps": np.broadcast_to(PLACES % 7 != 3, (B, L)),
    "lengths": np.array([L, 70, 3], np.int32),
    "documents": np.stack(
        [1 + PLACES // 50, np.where(PLACES < 90, 1 + PLACES // 11, 0), 0 * PLACES]
    ),
    "shuffled": np.broadcast_to(PLACES % 3, (B, L)),
    "key": jax.random.key(1),
}
DATA |= {
    "positions": np.broadcast_to(PLACES % 50, (B, L)),
    "fifties": 0 * DATA["right"] + PLACES // 50,
}
DATA |= {"integers": DATA["left"].astype(np.int32), "twos": 2 * DATA["right"].astype(np.int32)}
DATA["dense"] = DATA["both"][:, None] & np.tri(L, dtype=bool)
DATA["added"] = np.where(DATA["right"], 0, -1e4).astype(np.float32)[:, None, None]


def gaps():
    return jnp.arange(L)[:, None] - jnp.arange(L)


def einsum(edit):
    """Makes attention by hand, with `edit(scores, weights, data)` before the softmax."""

    def attend(w, q, k, v, data):
        scores = edit(jnp.einsum("bqhd,bkhd->bhqk", q, k) / jnp.sqrt(D), w, data)
        return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores).astype(v.dtype), v)

    return attend


def where(mask, fill=-1e30):
    return einsum(lambda s, w, data: jnp.where(mask(data), s, fill))


def of_jax(heads=2, keys=L, queries=L, **options):
    def attend(w, q, k, v, data):
        given = {name: x(w, data) if callable(x) else x for name, x in options.items()}
        k, v = (x[:, :keys, :heads] for x in (k, v))
        return jax.nn.dot_product_attention(q[:, :queries], k, v, **given)

    return attend


def padded(name):
    return lambda w, data: data[name][:, None, None]


def of_linen(*masks):
    def attend(w, q, k, v, data):
        parts = [nn.make_attention_mask(data[name], data[name], pair) for name, pair in masks]
        mask = nn.combine_masks(nn.make_causal_mask(data["right"]), *parts)
        return nn.dot_product_attention(q, k, v, mask=mask)

    return attend


def same(name):
    return lambda data: data[name][:, None, :, None] == data[name][:, None, None]


def capped(mask):
    return einsum(lambda s, w, data: jnp.where(mask(data), 2 * jnp.tanh(s / 2), -1e30))


def in_scan(w, q, k, v, data):
    mask = nn.combine_masks(nn.make_causal_mask(data["left"]), data["left"][:, None, None])

    def layer(x, scale):
        return x + nn.dot_product_attention(x * scale, k, v, mask=mask), None

    return jax.lax.scan(layer, q, w[:2, 0])[0]


def under_remat(w, q, k, v, data):
    mask = data["left"][:, None, None] & (gaps() >= 0)
    layer = jax.checkpoint(lambda x, mask: x + nn.dot_product_attention(x, k, v, mask=mask))
    return layer(layer(q, mask), mask)


def under_vmap(w, q, k, v, data):
    def head(q, k, v, real):
        return jax.nn.softmax(jnp.where(real & (gaps() >= 0), q @ k.T, -1e30)) @ v

    return jax.vmap(jax.vmap(head, (1, 1, 1, None), 1))(q, k, v, data["left"])


def as_gemma(w, q, k, v, data):
    scores = jnp.einsum("btkgh,bskh->btkgs", q.reshape(B, L, 2, 2, D), k[:, :, :2])
    scores = jnp.tanh(scores.reshape(B, L, H, L) / 5) * 5
    mask = data["left"][:, None] & jnp.tril(jnp.ones((L, L), bool)) & (gaps() < 40)
    weights = jax.nn.softmax(jnp.where(mask[:, :, None], scores, -2.38e38))
    return jnp.einsum("btkgs,bskh->btkgh", weights.reshape(B, L, 2, 2, L), v[:, :, :2])


def heads_first(w, q, k, v, data):
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    scores = jnp.where(np.tri(L) == 0, -jnp.inf, q @ k.swapaxes(2, 3) * D**-0.5)
    return jax.nn.softmax(scores) @ v


def of_equinox(w, q, k, v, data):
    layer = eqx.nn.MultiheadAttention(H, H * D, key=jax.random.key(0))
    q, k, v = (x.reshape(B, L, -1) for x in (q, k, v))
    return jax.vmap(lambda q, k, v, real: layer(q, k, v, real & (gaps() >= 0)))(
        q, k, v, data["left"]
    )


def of_keras(padding):
    def attend(w, q, k, v, data):
        os.environ["KERAS_BACKEND"] = "jax"
        import keras

        with jax.core.eval_context():
            layer = keras.layers.MultiHeadAttention(H, D, flash_attention=False)
            layer.build((B, L, H * D), (B, L, H * D))
        masks = dict.fromkeys(("query_mask", "value_mask"), data[padding]) if padding else {}
        return layer(q.reshape(B, L, -1), v.reshape(B, L, -1), use_causal_mask=True, **masks)

    return attend


def added(mask, fill=-1e9):
    return einsum(lambda s, w, data: s + (1.0 - mask(data)) * fill)


def learned(w, data):
    return w[jnp.clip(gaps(), 0, 7)].transpose(2, 0, 1)[None]


WINDOW, ALL = Band(-39, 0), Band()
# Each with the band, the padding and the pairs that are found, and the kernels that run it.
FORMS = {
    "left padding": (of_jax(is_causal=True, mask=padded("left")), CAUSAL, "any", "", "cts"),
    "linen, packed": (of_linen(("documents", jnp.equal)), CAUSAL, "", "ranges", "cts"),
    "gemma": (as_gemma, WINDOW, "any", "", "ts"),
    "causal": (of_jax(is_causal=True), CAUSAL, "", "", "cts"),
    "no mask": (of_jax(scale=0.1), ALL, "", "", "cts"),
    "one head of keys": (of_jax(heads=1, is_causal=True), CAUSAL, "", "", "cts"),
    "right padding": (of_jax(is_causal=True, mask=padded("right")), CAUSAL, "any", "", "cts"),
    "padding alone": (of_jax(mask=padded("both")), ALL, "any", "", "cts"),
    "lengths": (
        of_jax(
            query_seq_lengths=lambda w, x: x["lengths"],
            key_value_seq_lengths=lambda w, x: x["lengths"],
        ),
        *(ALL, "any", "", "cts"),
    ),
    "window": (of_jax(local_window_size=(39, 0)), WINDOW, "", "", "cts"),
    "window, padding": (
        of_jax(local_window_size=(39, 0), mask=padded("both")),
        WINDOW,
        "any",
        "",
        "cts",
    ),
    "window both ways": (where(lambda data: abs(gaps()) < 9), Band(-8, 8), "", "", "cts"),
    "cross": (
        of_jax(keys=96, mask=lambda w, x: x["both"][:, None, None, :96]),
        ALL,
        "any",
        "",
        "ct",
    ),
    "odd lengths": (of_jax(keys=97, queries=97), ALL, "", "", "ct"),
    "odd and causal": (of_jax(keys=97, queries=97, is_causal=True), CAUSAL, "", "", "ct"),
    "fewer queries, causal": (of_jax(queries=64, is_causal=True), CAUSAL, "", "", "ct"),
    "linen, padded": (of_linen(("both", jnp.multiply)), CAUSAL, "any", "", "cts"),
    "linen, integers": (of_linen(("integers", jnp.multiply)), CAUSAL, "any", "", "cts"),
    "linen, packed and padded": (
        of_linen(("documents", jnp.equal), ("both", jnp.multiply)),
        *(CAUSAL, "any", "ranges", "cts"),
    ),
    "packed both ways": (where(same("documents")), ALL, "", "ranges", "cts"),
    "packed by positions": (
        where(
            lambda x: (
                same("fifties")(x)
                & (x["positions"][:, None, :, None] >= x["positions"][:, None, None])
            )
        ),
        *(ALL, "", "ranges", "cts"),
    ),
    "prefix": (
        where(lambda x: (gaps() >= 0) | (x["lengths"][:, None, None, None] > PLACES)),
        *(ALL, "", "ranges", "ct"),
    ),
    "fixed prefix": (where(lambda x: (gaps() >= 0) | (PLACES < 9)), ALL, "", "ranges", "ct"),
    "every other key": (where(lambda x: gaps() % 2 == 0), ALL, "", "any", "c"),
    "a window for each head": (
        where(lambda x: (gaps() >= 0) & (gaps() < 5 + jnp.arange(H)[:, None, None])),
        *(CAUSAL, "", "ranges", "ct"),
    ),
    "dense, from the batch": (where(lambda x: x["dense"][:, None]), ALL, "", "ranges", "cts"),
    "hidden where true": (
        einsum(lambda s, w, x: jnp.where((gaps() < 0) | ~x["left"][:, None, None], -1e9, s)),
        *(CAUSAL, "any", "", "cts"),
    ),
    "added": (
        added(lambda x: (gaps() >= 0) * x["integers"][:, None, None]),
        CAUSAL,
        "any",
        "",
        "cts",
    ),
    "added, lowest": (
        added(lambda x: (gaps() >= 0) & x["both"][:, None, None], np.finfo(np.float32).min),
        *(CAUSAL, "any", "", "cts"),
    ),
    "added, -1e4": (added(lambda x: x["right"][:, None, None], -1e4), ALL, "any", "", "cts"),
    "added, ready-made": (einsum(lambda s, w, x: s + x["added"]), ALL, "any", "", "cts"),
    "selected, -1e4": (where(lambda x: gaps() >= 0, -1e4), CAUSAL, "", "", "cts"),
    "learned bias": (of_jax(bias=learned, is_causal=True), CAUSAL, "", "", "ct"),
    "learned bias, padding": (of_jax(bias=learned, mask=padded("both")), ALL, "any", "", "ct"),
    "bias and added mask": (
        einsum(lambda s, w, x: s + (learned(w, x) + jnp.where(gaps() >= 0, 0, -1e9))),
        *(CAUSAL, "", "", "ct"),
    ),
    "alibi by keys": (
        einsum(lambda s, w, x: jnp.where(gaps() >= 0, s + w[0, :, None, None] * PLACES / 9, -1e9)),
        *(CAUSAL, "", "", "ct"),
    ),
    "soft cap": (
        capped(lambda x: (gaps() >= 0) & x["left"][:, None, None]),
        CAUSAL,
        "any",
        "",
        "ts",
    ),
    "bias, then cap": (einsum(lambda s, w, x: 3 * jnp.tanh(s + learned(w, x))), ALL, "", "", "t"),
    "heads first": (heads_first, CAUSAL, "", "", "cts"),
    "nnx": (
        lambda w, q, k, v, x: nnx.dot_product_attention(q, k, v, is_causal=True),
        CAUSAL,
        "",
        "",
        "cts",
    ),
    "one array for all": (
        lambda w, q, k, v, x: nn.dot_product_attention(q, q, q),
        ALL,
        "",
        "",
        "cts",
    ),
    "equinox": (of_equinox, CAUSAL, "any", "", "cts"),
    "keras": (of_keras(None), CAUSAL, "", "", "cts"),
    "keras, padded": (of_keras("left"), CAUSAL, "any", "", "cts"),
    "in a scan": (in_scan, CAUSAL, "any", "", "cts"),
    "under remat": (under_remat, CAUSAL, "any", "", "cts"),
    "under vmap": (under_vmap, CAUSAL, "any", "", "cts"),
}
# Batches that fail a check at run time, with the kernels that then leave them to the blocks.
UNFIT = {
    "gaps in the padding": (of_jax(is_causal=True, mask=padded("gaps")), "c"),
    "documents in pieces": (where(lambda x: same("shuffled")(x) & (gaps() >= 0)), "ts"),
    "a prefix": (FORMS["prefix"][0], "s"),
    "a mask of twos": (added(lambda x: (gaps() >= 0) * x["twos"][:, None, None], -1e4), "ct"),
    "a bias that is no padding": (
        einsum(lambda s, w, x: s + x["positions"][:, None, None] / 50),
        "c",
    ),
    "blind under two fills": (
        einsum(
            lambda s, w, x: jnp.where(
                x["left"][:, None, None], jnp.where(gaps() >= 0, s, -1e9), -1e30
            )
        ),
        "cts",
    ),
    "blind under a mild fill": (
        added(lambda x: (gaps() >= 0) & x["left"][:, None, None], -1e4),
        "c",
    ),
    "scores as large as the fill": (
        einsum(lambda s, w, x: jnp.where(gaps() >= 0, 9e3 * s, -1e4)),
        "c",
    ),
    "a bias that hides whole rows": (
        einsum(
            lambda s, w, x: (
                s + (learned(w, x) - 1e9 * (PLACES[:, None] < 9) * jnp.cosh(x["lengths"][2] / 9))
            )
        ),
        "ct",
    ),
}
NAMES = {"c": "cudnn", "t": "tokamax", "s": "splash"}


def each(table):
    """Lists each name in a table with each of its kernels."""
    pairs = [(name, NAMES[letter]) for name, (*_, letters) in table.items() for letter in letters]
    marked = (pytest.param(*x, marks=[needs_tokamax] if x[1] == "tokamax" else []) for x in pairs)
    return pytest.mark.parametrize(("name", "form"), list(marked))


def case_of(attend, dtype=np.float32):
    def loss(w, qkv, data):
        result = attend(w, *qkv, data)
        return jnp.sum(result * normal(9, *result.shape)), result

    qkv = [normal(i, B, L, H, D, dtype=dtype) for i in range(3)]
    return Case(loss, normal(5, 8, H), qkv, DATA, kernels=kernels())


@pytest.mark.slow
@each(FORMS)
def test_a_kernel_gives_the_plain_result(name, form, monkeypatch):
    without_blocks(monkeypatch)
    attend, *found, _ = FORMS[name]
    case = case_of(attend)
    problems = {x.problem for site in case.sites for _, _, x in site.kernel_methods}
    assert [[x.band, x.padding, x.pairs] for x in problems] == [found]
    case.check(case.tiled(form))


@pytest.mark.slow_after(2)
@each(UNFIT)
def test_a_batch_that_fails_a_check_runs_in_blocks(name, form, monkeypatch):
    without_kernel(monkeypatch)
    case = case_of(UNFIT[name][0])
    case.check(case.tiled(form), 2e-3 if "fill" in name or "twos" in name else 2e-5)


def test_a_query_that_sees_no_key_under_an_infinite_fill_stays_nan():
    case = case_of(where(lambda x: x["left"][:, None, None] & (gaps() >= 0), -jnp.inf))
    (_, ours), (_, plain) = (case.results(x)[1] for x in (case.tiled("cudnn"), case.program))
    assert np.isnan(plain).any()
    np.testing.assert_allclose(ours, plain, atol=1e-5)


def dropped(w, q, k, v, data):
    return nn.dot_product_attention(q, k, v, dropout_rng=data["key"], dropout_rate=0.3)


def squared(w, q, k, v, data):
    return jnp.einsum(
        "bhqk,bkhd->bqhd", jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k)) ** 2, v
    )


def divided_late(w, q, k, v, data):
    terms = jnp.exp(jnp.einsum("bqhd,bkhd->bhqk", q, k) - 9)
    return jnp.einsum("bhqk,bkhd->bhqd", terms, v) / terms.sum(-1, keepdims=True)


def precisely(precision):
    return lambda w, q, k, v, data: nn.dot_product_attention(q, k, v, precision=precision)


@pytest.mark.parametrize(
    ("attend", "reason"),
    [
        (dropped, "dropout on its weights"),
        (squared, "its weights have another use"),
        (divided_late, "divides after the second matmul"),
        (precisely("high"), "a higher precision"),
        (precisely("highest"), "a higher precision"),
        (einsum(lambda s, w, x: jax.lax.stop_gradient(s)), "stop_gradient at .*test_handover"),
        (einsum(lambda s, w, x: s * w[0, :, None, None]), "mul at .*test_handover"),
        (einsum(lambda s, w, x: jnp.tanh(jnp.where(gaps() >= 0, s, -1e9))), "select_n at"),
        (einsum(lambda s, w, x: jnp.tanh(s) + learned(w, x)), "a bias after its soft cap"),
        (of_jax(mask=lambda w, x: gaps() < jnp.arange(H)[:, None, None]), "differs between heads"),
    ],
)
def test_what_a_kernel_would_compute_otherwise_is_named(attend, reason):
    site = case_of(attend).sites[0]
    assert not site.kernel_methods
    assert re.search(reason, site.unfused)
