"""Attention across a sequence that is sharded over four devices, against one device's result."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jaxckpt.rewrites.tiling import blocks
from jaxckpt.rewrites.tiling.fused.standard import StandardAttention
from jaxckpt.rewrites.tiling.fused.ways import Gathered
from jaxckpt.rewrites.tiling.sites import TileChoice
from jaxckpt.rewrites.tiling.stripes import Gathering
from jaxckpt.transforms.tiles.described import described
from tests import zoo
from tests.rewrites.tiling.fused.stand_ins import (
    kernels,
    needs_tokamax,
)
from tests.rewrites.tiling.support import Case, normal

L, D = 128, 8


def data_of(rows, length):
    places, row = np.arange(length), np.arange(rows)[:, None]
    return {
        "right": places < length - 37 * (row + 1) % length,
        "left": places >= 29 * (row + 1) % length,
        "gaps": (places + row) % 7 != 3,
        "documents": (places + 3) // (length // 3 + row) + (places > 5) + (places > 6),
    }


def of_jax(**options):
    def attend(w, q, k, v, data):
        given = {name: x(w, data) if callable(x) else x for name, x in options.items()}
        return jax.nn.dot_product_attention(q, k, v, **given)

    return attend


def padded(name):
    return lambda w, data: data[name][:, None, None]


def packed(w, data):
    return data["documents"][:, None, :, None] == data["documents"][:, None, None]


def learned(w, data):
    places = jnp.arange(data["left"].shape[1])
    return (w[:, None, None] * jnp.abs(places[:, None] - places) / 64)[None]


def with_dropout(w, q, k, v, data):
    options = {"dropout_rate": 0.3, "dropout_rng": jax.random.key(1), "broadcast_dropout": False}
    return nn.dot_product_attention(q, k, v, mask=nn.make_causal_mask(data["left"]), **options)


def heads_first(w, q, k, v, data):
    """Repeats the keys and widens the scores by hand, as ports from PyTorch do."""
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    scores = q.astype(np.float32) @ k.astype(np.float32).swapaxes(2, 3) / 3
    scores = jnp.where(jnp.tri(q.shape[2], dtype=bool), scores, -jnp.inf)
    return (jax.nn.softmax(scores).astype(v.dtype) @ v).swapaxes(1, 2)


FORMS = {
    "unmasked": of_jax(),
    "causal": of_jax(is_causal=True),
    "window": of_jax(is_causal=True, local_window_size=(21, 0)),
    "short window": of_jax(is_causal=True, local_window_size=(2, 0)),
    "two-sided window": of_jax(local_window_size=(9, 14)),
    "padding": of_jax(mask=padded("right")),
    "right padding": of_jax(is_causal=True, mask=padded("right"), local_window_size=(9, 0)),
    "left padding": of_jax(is_causal=True, mask=padded("left")),
    "gaps": of_jax(is_causal=True, mask=padded("gaps")),
    "packed": of_jax(is_causal=True, mask=packed),
    "bias": of_jax(bias=learned),
    "dropout": with_dropout,
    "heads first": heads_first,
}


@dataclasses.dataclass(frozen=True)
class Shape:
    """The sizes of an attention, and the mesh axes of its rows, queries, keys and heads."""

    heads: int = 4
    key_heads: int = 4
    rows: int = 1
    queries: int = L
    keys: int = L
    axes: tuple = (None, ("a", "b"), ("a", "b"), None)
    dtype: type = np.float32


@pytest.fixture(autouse=True)
def mesh():
    with jax.set_mesh(mesh := jax.make_mesh((2, 2), ("a", "b"), (AxisType.Auto,) * 2)):
        yield mesh


def loss_of(name, shape):
    def loss(w, qkv, data):
        q, k, v = (x[:, :n] for x, n in zip(qkv, (shape.queries, *[shape.keys] * 2), strict=True))
        result = FORMS[name](w, q, k, v, {name: x[:, : shape.keys] for name, x in data.items()})
        return jnp.sum(jnp.sin(result.astype(np.float32) + 1)), result

    return loss


def arrays_of(shape):
    """Each length is a multiple of the devices here, and is cut to `shape` within the loss."""
    queries, keys = (-(-n // 4) * 4 for n in (shape.queries, shape.keys))
    sizes = (queries, shape.heads), *[(keys, shape.key_heads)] * 2
    qkv = [normal(i, shape.rows, *size, D, dtype=shape.dtype) for i, size in enumerate(sizes)]
    return jax.device_get((normal(3, shape.heads), qkv, data_of(shape.rows, keys)))


def sharded_case(name, shape):
    (rows, queries, keys, heads), (w, (q, k, v), data) = shape.axes, arrays_of(shape)
    of_keys = P(rows, keys, heads if shape.key_heads > 1 else None)
    qkv = jax.device_put([q, k, v], [P(rows, queries, heads), of_keys, of_keys])
    data = jax.device_put(data, P(rows, keys))
    return Case(loss_of(name, shape), w, qkv, data, kernels=kernels())


def checked(name, form, shape, tolerance=2e-5):
    """Compares the result and the gradients with one device's, and returns the report's words."""
    case, sizes = sharded_case(name, shape), (40, 48) if form == "blocks" else ()
    grads, (_, result) = case.results(case.tiled(form, *sizes))
    with jax.set_mesh(None):
        plain = jax.grad(loss_of(name, shape), (0, 1), has_aux=True)
        expected = jax.tree.leaves(jax.jit(plain)(*arrays_of(shape)))
        zoo.assert_close(jax.device_get([*grads, result]), expected, tolerance)
    (site,) = (site for site in case.sites if any(x.form == form for x in site.methods))
    method = next(method for method in site.methods if method.form == form)
    return described(site, TileChoice(0, form, method.dim, sizes)).method


def only(monkeypatch, kind):
    """Leaves the kernels and the blocks one kind of way across the sequence."""
    every = StandardAttention._ways_across

    def of_kind(self, plain):
        found = [way for way in every(self, plain) if isinstance(way, kind)]
        assert found
        return found

    monkeypatch.setattr(StandardAttention, "_ways_across", of_kind)
    if kind is Gathered:
        monkeypatch.setattr(blocks, "trades_of", lambda attention: [])
    else:
        monkeypatch.setattr(Gathering, "traffic", np.inf)


TOKAMAX = pytest.param("tokamax", marks=needs_tokamax)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("form", ["cudnn", "blocks"])
def test_tokens_are_traded_for_heads(form):
    assert checked("causal", form, Shape(8, 4)).endswith("tokens traded for heads")
