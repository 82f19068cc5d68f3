"""Tokamax's backward pass in pieces, against plain `jax.grad`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxckpt.rewrites.tiling.fused.pieces import Documents, Windows
from jaxckpt.rewrites.tiling.fused.problem import Problem
from jaxckpt.rewrites.tiling.fused.trial import trial_failure
from jaxckpt.rewrites.tiling.masks.bands import CAUSAL, Band
from tests.rewrites.tiling.fused.stand_ins import TokamaxOnCpu, needs_tokamax, without_blocks
from tests.rewrites.tiling.support import Case, normal

pytestmark = needs_tokamax
KERNEL = TokamaxOnCpu(jax.devices()[0], in_small_pieces=True)


@pytest.fixture(autouse=True)
def spoiled_traces_are_dropped():
    yield
    jax.clear_caches()


def case_of(length, visible, data):
    def loss(w, qkv, data):
        q, k, v = qkv
        gaps = jnp.arange(length)[:, None] - jnp.arange(length)
        scores = jnp.einsum("bqhgd,bkhd->bhgqk", q, k)
        scores = jnp.where(visible(gaps, data), 3 * jnp.tanh(scores / 3), -1e30)
        result = jnp.einsum("bhgqk,bkhd->bqhgd", jax.nn.softmax(scores), v)
        return jnp.sum(result * normal(9, *result.shape))

    qkv = [normal(i, 2, length, *heads, 8) for i, heads in enumerate([(1, 2), (1,), (1,)])]
    case = Case(loss, (), qkv, data, kernels={"tokamax": KERNEL})
    return case, case.sites[0].kernel_methods[0][2].problem


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("length", "behind", "ahead", "is_padded"),
    [(1000, 100, 0, True), (1280, 129, 0, False), (1024, 128, 0, True), (900, 30, 130, True)],
)
def test_a_window_runs_on_the_keys_near_each_query(length, behind, ahead, is_padded, monkeypatch):
    without_blocks(monkeypatch)

    def visible(gaps, real):
        window = (gaps <= behind) & (gaps >= -ahead)
        return window & real[:, None, None, None] if is_padded else window

    places = np.arange(length)
    case, problem = case_of(length, visible, np.stack([places >= 300, places < 555]))
    assert Windows.of(problem)
    case.check(case.tiled("tokamax"))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("starts", "in_pieces"),
    [
        (([100, 128, 400, 700], [255, 256, 257, 600]), True),
        (([300, 600], [1, 500, 767]), True),
        (([128, 256, 384, 512, 640],) * 2, True),  # No block lies below the diagonal.
        (([], [700]), False),
    ],
)
def test_packed_documents_run_in_the_blocks_that_they_reach(starts, in_pieces, monkeypatch):
    without_blocks(monkeypatch)

    def visible(gaps, ids):
        ids = ids[:, None, None, None]
        return (gaps >= 0) & (ids == ids.swapaxes(3, 4)) & (np.arange(768) < 750 + ids[..., :1])

    ids = np.stack([np.searchsorted(row, np.arange(768), "right") for row in starts])
    case, _ = case_of(768, visible, ids.astype(np.int32))
    case.check(case.tiled("tokamax"))

    real = Documents._in_blocks

    def spoiled(*args):
        return jax.tree.map(lambda x: x * jnp.nan, real(*args))

    jax.clear_caches()
    monkeypatch.setattr(Documents, "_in_blocks", spoiled)
    assert np.isnan(case.results(case.tiled("tokamax"))[0][0]).any() == in_pieces


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mask", "pieces"),
    [({"band": CAUSAL, "pairs": "ranges"}, Documents), ({"band": Band(-1023, 0)}, Windows)],
)
def test_the_trial_runs_the_pieces_too(mask, pieces, monkeypatch):
    problem = Problem(np.dtype(jnp.bfloat16), 1, 8192, 8192, 8, 1, 8, 8, 0.3, **mask)
    kernel, real = TokamaxOnCpu(jax.devices()[0]), pieces.backward
    assert trial_failure(kernel, problem, attached=True) == ""
    jax.clear_caches()
    monkeypatch.setattr(pieces, "backward", lambda *xs: jax.tree.map(jnp.negative, real(*xs)))
    assert "another result" in trial_failure(kernel, problem, attached=True)
