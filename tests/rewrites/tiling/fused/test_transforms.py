"""Fused attention under JAX's other transformations, in half precision and on large batches."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxckpt.ir.evaluate import run
from jaxckpt.rewrites.tiling.fused import call
from tests import zoo
from tests.rewrites.tiling.fused.stand_ins import kernels, needs_tokamax, without_blocks
from tests.rewrites.tiling.fused.test_handover import DATA, FORMS, UNFIT, B, D, H, L, case_of
from tests.rewrites.tiling.support import Case, normal

TOKAMAX = pytest.param("tokamax", marks=needs_tokamax)
needs_float16 = pytest.mark.skipif(
    jax.__version_info__ < (0, 12), reason="jax.nn's attention refuses float16 on this CPU"
)


def rewritten(case, form):
    return case.tiled(form, *((48, 40) if form == "blocks" else ()))


def with_both(case, form, fn):
    """Returns `fn(gradient, needs_grad, data)` for the rewritten program and for the plain one."""
    needs_grad, data = case.arrays[: case.count], case.arrays[case.count :]

    def result(program):
        def gradient(needs_grad, data):
            return case.gradient(program)(needs_grad, data)[0]

        return jax.jit(lambda *args: fn(gradient, *args))(needs_grad, data)

    return result(rewritten(case, form)), result(case.program)


def forward_over_reverse(gradient, needs_grad, data):
    tangents = [normal(20 + i, *x.shape) for i, x in enumerate(needs_grad)]
    return jax.jvp(lambda x: gradient(x, data), (needs_grad,), (tangents,))[1]


def reverse_over_reverse(gradient, needs_grad, data):
    return jax.grad(lambda x: sum(jnp.sum(g**2) for g in gradient(x, data)))(needs_grad)


@pytest.mark.slow
@pytest.mark.parametrize("second", [forward_over_reverse, reverse_over_reverse])
@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("left padding", "cudnn"),
        ("left padding", "blocks"),
        ("in a scan", "cudnn"),
        ("in a scan", "blocks"),
        ("under remat", "cudnn"),
        ("learned bias, padding", "cudnn"),
        ("linen, packed", "splash"),
        pytest.param("gemma", "tokamax", marks=needs_tokamax),
    ],
)
def test_second_derivatives(name, form, second):
    def attend(*args):
        return jnp.tanh(FORMS[name][0](*args))  # So that the cotangent depends on the result.

    zoo.assert_close(*with_both(case_of(attend), form, second), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("mapped", ["queries", "masks"])
@pytest.mark.parametrize("form", ["cudnn", "blocks", "splash", TOKAMAX])
def test_an_outer_vmap_over_some_operands(form, mapped):
    def over_queries(gradient, needs_grad, data):
        w, q, k, v = needs_grad
        return jax.vmap(lambda q: gradient([w, q, k, v], data))(jnp.stack([q, -q]))

    def over_masks(gradient, needs_grad, data):
        def with_mask(mask):
            return gradient(needs_grad, jax.tree.leaves(DATA | {"left": mask}))

        return jax.vmap(with_mask)(np.stack([DATA[name] for name in ("left", "gaps", "right")]))

    fn = over_queries if mapped == "queries" else over_masks
    zoo.assert_close(*with_both(case_of(FORMS["left padding"][0]), form, fn), 2e-5)


# What is done to keys and values that have an offset.
UNEVEN = {
    "": lambda x: x,
    "zeroed padding": lambda x: x * DATA["left"][:, :, None, None],
    "a small first token": lambda x: x.at[:, 0].multiply(1 / 8),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "form", "dtype", "uneven"),
    [
        ("left padding", "cudnn", jnp.bfloat16, "zeroed padding"),
        ("causal", "blocks", jnp.bfloat16, ""),
        pytest.param("left padding", "blocks", jnp.float16, "", marks=needs_float16),
        ("causal", "cudnn", jnp.bfloat16, "a small first token"),
        pytest.param("learned bias", "cudnn", jnp.float16, "", marks=needs_float16),
        ("gaps in the padding", "cudnn", jnp.bfloat16, ""),
        pytest.param("window, padding", "tokamax", jnp.float16, "", marks=needs_tokamax),
        pytest.param("gemma", "tokamax", jnp.bfloat16, "", marks=needs_tokamax),
    ],
)
def test_offsets_in_keys_and_values_cost_no_more_than_in_plain_attention(name, form, dtype, uneven):
    def with_offsets(dtype):
        def loss(w, qkv, data):
            result = (FORMS | UNFIT)[name][0](
                w.astype(dtype), *(x.astype(dtype) for x in qkv), data
            )
            return jnp.sum(result * normal(9, *result.shape))

        return Case(loss, normal(5, 8, H), qkv, DATA, kernels=kernels())

    others = (UNEVEN[uneven](normal(i, B, L, H, D) + 8 * normal(7 + i, H, D)) for i in (1, 2))
    qkv = [x.astype(dtype).astype(np.float32) for x in (normal(0, B, L, H, D) / 4, *others)]
    half, wide = with_offsets(dtype), with_offsets(np.float32)
    pairs = (half, rewritten(half, form)), (half, half.program), (wide, wide.program)
    for ours, plain, true in zip(*(case.results(p)[0][1:] for case, p in pairs), strict=True):
        assert np.linalg.norm(ours - true) <= 2 * np.linalg.norm(plain - true)


@pytest.mark.slow
def test_a_scaled_loss_stays_finite_in_float16_for_queries_that_see_no_key():
    def attend(w, q, k, v, data):
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=np.float32) / 3
        scores += jnp.where(data["left"][:, None, None] & np.tri(L, dtype=bool), 0, -1e30)
        mixed = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores).astype(v.dtype), v)
        return 2048 * mixed.astype(np.float32)

    case = case_of(attend, np.float16)
    case.check(case.tiled("cudnn"), 5e-3)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["cudnn", "blocks", "recomputed", "summed"])
def test_one_program_is_differentiated_for_other_arguments_in_turn(form):
    def loss(*qkv):
        return jnp.sin(jax.nn.dot_product_attention(*qkv, is_causal=True)).sum()

    qkv = [normal(i, 1, L, 2, D) for i in range(3)]
    case = Case(lambda w, qkv, data: loss(*qkv), (), qkv, kernels=kernels())
    program = case.tiled(form, *{"cudnn": (), "blocks": (32, 32)}.get(form, (32,)))
    for argnums in [(0, 1, 2), (0,), (0, 1, 2)]:
        ours = jax.jit(jax.grad(lambda *x: run(program, x)[0], argnums))(*qkv)
        zoo.assert_close(ours, jax.grad(loss, argnums)(*qkv), 2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["cudnn", "blocks"])
def test_with_64_bit_integers(form):
    with jax.enable_x64():
        case = case_of(FORMS["left padding"][0])
        case.check(case.tiled(form, *((L, L) if form == "blocks" else ())))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["learned bias", "left padding"])
def test_a_batch_runs_in_parts_that_a_grid_can_hold(name, monkeypatch):
    without_blocks(monkeypatch)
    monkeypatch.setattr(call, "MAX_BATCH", 2)
    jax.clear_caches()
    case = case_of(FORMS[name][0])
    case.check(case.tiled("cudnn"))


def test_cudnn_is_never_handed_65536_rows():
    def loss(w, qkv, data):
        return jnp.sum(jax.vmap(jax.nn.dot_product_attention)(*qkv))

    windows = jax.ShapeDtypeStruct((512, 192, 144, 3, 32), jnp.bfloat16)
    case = Case(loss, (), [windows] * 3, kernels=kernels())
    # The stand-in asserts the limit on each batch that it gets.
    assert case.widest(case.tiled("cudnn")) == (2**16 - 1) * 3 * 144**2
