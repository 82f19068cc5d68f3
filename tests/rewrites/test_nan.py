"""What is finite under `jax.jit` stays finite, and what is NaN there stays NaN."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxckpt
from jaxckpt.ir.evaluate import run
from jaxckpt.ir.program import trace
from tests import zoo
from tests.rewrites.tiling.fused.stand_ins import kernels
from tests.rewrites.tiling.support import Case, normal

LENGTH = 24
TOKENS = np.random.default_rng(0).integers(50, size=(4, LENGTH))
MEANS = {
    "each row": lambda e, m: jnp.where(m.any(1), (e * m).sum(1) / m.sum(1), 0).mean(),
    "bool": lambda e, m: (e * m).sum() / m.sum(),
    "float": lambda e, m: (e * jnp.minimum(m * 2.0, 1)).sum() / m.sum(),
    "guarded": lambda e, m: jnp.where(m.any(), jnp.where(m, e, 0).sum() / m.sum(), 0),
    "selected, then weighed": lambda e, m: (
        jnp.where(TOKENS > 9, e * (m + 0.0) ** 2, 0).sum() / m.sum()
    ),
}


def assert_alike(actual, expected):
    """Each array is close to the expected one, or else neither is finite."""
    for ours, plain in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert np.isfinite(ours).all() == np.isfinite(plain).all()
        if np.isfinite(plain).all():
            np.testing.assert_allclose(ours, plain, atol=2e-4 * max(np.abs(plain).max(), 1e-3))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("form", ["summed", "recomputed"])
@pytest.mark.parametrize("name", MEANS)
def test_a_head_with_empty_rows(name, form):
    def loss(table, hidden, data):
        each = optax.softmax_cross_entropy_with_integer_labels(hidden @ table.T, TOKENS)
        return MEANS[name](each, data["mask"])

    case = Case(loss, normal(0, 50, 6), normal(1, 4, LENGTH, 6), {"mask": TOKENS > 0})
    program = case.tiled(form, 3)
    for counts in ([10, 0, 24, 5], [0, 0, 0, 0]):
        case.arrays[-1] = np.arange(LENGTH) < np.array(counts)[:, None]
        assert_alike(case.results(program), case.results(case.program))


def test_a_mask_still_selects_across_a_checkpoint_a_map_and_a_second_derivative():
    def loss(x, mask):
        weights = mask.astype(np.float32)
        return [jnp.where(mask.any(), (jnp.sin(x) * weights).sum() / mask.sum(), 0)]

    x, masks = zoo.normal(0, 5), np.array([[True, False, True, True, False], [False] * 5])
    program = trace(loss, x, masks[0])

    def moved(x, mask):
        return jax.lax.scan(lambda y, _: (y + run(program, [x, mask])[0], None), 0.0, length=1)[0]

    for derivative in (jax.grad, jax.hessian):
        ours = jax.jit(jax.vmap(derivative(jax.checkpoint(moved)), (None, 0)))(x, masks)
        assert not ours[1].any()
        zoo.assert_close(ours[0], derivative(lambda x: loss(x, masks[0])[0])(x))


def attend(q, k, v, seen, after):
    weights = jax.nn.softmax(jnp.where(seen, jnp.einsum("bqhd,bkhd->bhqk", q, k), -np.inf))
    kept = {"dropout": jax.random.bernoulli(jax.random.key(0), 0.9, weights.shape), "mask": seen}
    weights = jnp.where(kept[after], weights, 0) if after else weights
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("form", "after"), [("blocks", ""), ("blocks", "dropout"), ("blocks", "mask"), ("cudnn", "")]
)
def test_attention_with_nan_in_its_padding_or_no_key_to_see(form, after):
    def loss(_, qkv, data):
        return jnp.sin(attend(*qkv, data["real"][:, None, None], after)).sum()

    qkv, places = [normal(i, 2, 48, 2, 8) for i in range(3)], np.arange(48)
    case = Case(loss, (), qkv, {"real": np.ones((2, 48), bool)}, kernels=kernels())
    program = case.tiled(form, *((8, 8) if form == "blocks" else ()))
    for counts, padding in (([48, 16], np.nan), ([48, 16], np.inf), ([48, 0], 1.0)):
        case.arrays[3] = real = places < np.array(counts)[:, None]
        case.arrays[2] = jnp.where(real[:, :, None, None], qkv[2], padding)
        assert_alike(case.results(program), case.results(case.program))


@pytest.mark.slow
def test_one_row_of_padding_does_not_spoil_the_weights_at_the_least_budget():
    def loss(table, x, mask):
        logits = jnp.tanh(table[x]) @ table.T
        return MEANS["each row"](optax.softmax_cross_entropy_with_integer_labels(logits, x), mask)

    x, mask = np.tile(TOKENS, 5), np.arange(120) < np.array([10, 0, 120, 41])[:, None]
    args = zoo.normal(0, 1000, 16), x, mask
    with pytest.raises(jaxckpt.BudgetError) as refusal:
        jaxckpt.jit(jaxckpt.grad(loss), memory=1)(*args)
    grads = jaxckpt.jit(jaxckpt.grad(loss), memory=refusal.value.minimum_bytes)(*args)
    assert np.isfinite(grads).all()
    zoo.assert_close(grads, jax.jit(jax.grad(loss))(*args))
