"""Checks the attention benchmark's counts against ones made by hand, and its models' agreement."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import attention, fused_kernels
from benchmarks.hlo_work import work_of
from benchmarks.language_models import Llama
from benchmarks.masking import LeftPadded, Masking, Packed, RightPadded, Windowed
from jaxckpt.devices import cudnn


def compiled_work(fn, *shapes):
    args = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)
    return work_of(jax.jit(fn).lower(*args).compile().as_text())


def module(entry, **others):
    """Wraps lines of instructions as the computations of a module."""
    bodies = {f"%{name}": body for name, body in others.items()} | {"ENTRY %main": entry}
    return "\n".join(
        f"{name} () -> () {{\n" + "".join(f"  {line}\n" for line in lines) + "}"
        for name, lines in bodies.items()
    )


def parameters(*types):
    return [f"%p{i} = {kind} parameter({i})" for i, kind in enumerate(types)]


def test_a_matmul_reads_its_operands_and_writes_its_result():
    work = compiled_work(jnp.matmul, (64, 32), (32, 16))
    assert (work.flops, work.bytes) == (2 * 64 * 32 * 16, 4 * (64 * 32 + 32 * 16 + 64 * 16))
    assert not work.caveats


def test_a_fusion_moves_none_of_its_intermediates():
    work = compiled_work(lambda x, y: x * x + y * x, (1000,), (1000,))
    assert (work.flops, work.bytes) == (0, 3 * 4000)


def test_nested_loops_multiply():
    def twice_nested(x, w):
        inner = lambda _, x: jax.lax.fori_loop(0, 5, lambda _, x: x @ w, x)  # noqa: E731
        return jax.lax.fori_loop(0, 7, inner, x)

    assert compiled_work(twice_nested, (16, 32), (32, 32)).flops == 35 * 2 * 16 * 32 * 32


def test_a_scan_reads_and_writes_one_slice_at_a_time():
    work = compiled_work(lambda xs: jax.lax.map(lambda x: x * x, xs), (50, 10_000))
    # It reads and writes the array once, and may first fill the result. Counters add a little.
    assert work.bytes / (4 * 50 * 10_000) in (pytest.approx(n, abs=0.01) for n in (2, 3))


def test_a_loop_of_unknown_length_is_reported_and_left_out():
    work = compiled_work(
        lambda x: jax.lax.while_loop(lambda x: x[0, 0] < 9, lambda x: x @ x, x), (8, 8)
    )
    assert work.flops == 0 and work.caveats == {"a loop of unknown length, which is left out"}


def test_a_fusion_that_updates_in_place_counts_the_slices():
    signature = parameters("bf16[10,100]{1,0}", "f32[10,100]{1,0}", "s32[]")
    fused = [
        *signature,
        "%half = bf16[10,100]{1,0} convert(%p1)",
        "%new = bf16[1,100]{1,0} dynamic-slice(%half, %p2, %p2), dynamic_slice_sizes={1,100}",
        "%old = bf16[1,100]{1,0} dynamic-slice(%p0, %p2, %p2), dynamic_slice_sizes={1,100}",
        "%sum = bf16[1,100]{1,0} add(%old, %new)",
        "ROOT %all = bf16[10,100]{1,0} dynamic-update-slice(%p0, %sum, %p2, %p2)",
    ]
    call = "ROOT %r = bf16[10,100]{1,0} fusion(%p0, %p1, %p2), kind=kLoop, calls=%fused"
    assert work_of(module([*signature, call], fused=fused)).bytes == 200 + 400 + 4 + 200


def test_cublas_counts_by_its_shapes_and_not_its_scratch_space():
    call = (
        "ROOT %r = (bf16[8,4]{1,0}, s8[999]{0}) custom-call(%p0, %p1), "
        'custom_call_target="__cublas$lt$matmul", '
        'backend_config={"dot_dimension_numbers":{"lhs_contracting_dimensions":["0"]}}'
    )
    work = work_of(module([*parameters("bf16[16,8]{1,0}", "bf16[16,4]{1,0}"), call]))
    assert (work.flops, work.bytes) == (2 * 8 * 4 * 16, 2 * (128 + 64 + 32))


def test_a_conditional_counts_its_kernel_and_not_its_fallback():
    q = "bf16[2,8,4,16]{3,2,1,0}"
    kernel = (
        f'ROOT %r = ({q}, u8[99]{{0}}) custom-call(%p0, %p0, %p0), custom_call_target="__cudnn$fmha'
        'Softmax", backend_config={"mask_type": "CAUSAL", "sliding_window_length": 3}'
    )
    loop = f"ROOT %r = {q} while(%p0), condition=%same, body=%same"
    choice = f"ROOT %r = {q} conditional(%p1, %p0, %p0), branch_computations={{%slow, %fast}}"
    text = module(
        [*parameters(q, "s32[]"), choice],
        same=[f"ROOT %p0 = {q} parameter(0)"],
        slow=[*parameters(q), loop],
        fast=[*parameters(q), kernel],
    )
    work = work_of(text, functools.partial(fused_kernels.kernel_of, masking=Masking(), length=8))
    pairs = 1 + 2 + 6 * 3
    assert (work.flops, work.bytes) == (2 * 2 * (2 * 4 * 16) * pairs, 4 * 2048)
    assert work.kernels_in("forward") == "cuDNN ×1" and not work.caveats


@pytest.mark.parametrize(
    ("masking", "rows", "queries", "keys", "causal", "forward", "backward"),
    [
        (Packed(4), 1, 8, 8, "{}", 2 * 10, 36),
        (Windowed(4), 2, 4, 8, "null", 10 + 4 * 4, 2 * 4 * 8),
    ],
)
def test_tokamax_skips_by_ranges_only_forward(
    masking, rows, queries, keys, causal, forward, backward
):
    q, k = (f"bf16[{rows},{n},{heads},16]" for n, heads in ((queries, 4), (keys, 2)))
    tail = (
        'custom_call_target="mosaic_gpu_v2", metadata={metadata_payload="PallasMosaicGpuFlash'
        rf'Attention \"causal_mask\":{causal}"}}'
    )
    lines = [
        *parameters(q, k, f"f32[{rows},4,{queries}]"),
        f"%out = {q} custom-call(%p0, %p1, %p1), {tail}",
        f"%dq = {q} custom-call(%p0, %p1, %p1, %out, %p2, %p2, %p2), {tail}",
        f"ROOT %dkv = ({k}, {k}) custom-call(%p0, %p1, %p1, %out, %p2, %p2, %p2), {tail}",
    ]
    kernel_of = functools.partial(fused_kernels.kernel_of, masking=masking, length=8)
    work = work_of(module(lines), kernel_of)
    assert work.flops == 2 * 4 * 16 * (2 * forward + 7 * backward)
    assert work.kernels_in("backward") == "Tokamax dq ×1, Tokamax dkv ×1"


@pytest.mark.parametrize("masking", [Masking(), Packed(5), Windowed(3), Windowed(99)], ids=repr)
def test_the_visible_pairs_are_those_that_attention_reads(masking):
    zeros, one_hots = jnp.zeros((1, 12, 1, 12)), jnp.eye(12)[None, :, None]
    weights = masking.attend(zeros, zeros, one_hots, masking.fields(1, 12))
    assert np.count_nonzero(weights) == masking.visible_pairs(12)


@pytest.mark.slow
@pytest.mark.parametrize("masking", [RightPadded(), LeftPadded(), Packed(8)], ids=repr)
def test_the_specialist_in_tiles_has_the_untouched_models_gradient(masking):
    model = Llama(
        layers=2,
        width=64,
        vocabulary=32,
        hidden=32,
        head_size=8,
        dtype=jnp.float32,
        masking=masking,
    )
    tokens, targets = jax.random.randint(jax.random.key(0), (2, 2, 32), 0, 32)
    batch = {"tokens": tokens, "targets": targets, **masking.fields(2, 32)}
    variables = jax.jit(model.init)(jax.random.key(1), batch)
    plain, tiled = (
        jax.jit(jax.value_and_grad(variant.apply))(variables, batch)
        for variant in (model, model.clone(tiles=(8, 16), remat=True))
    )
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), plain, tiled)


@pytest.mark.cuda
@pytest.mark.skipif(bool(cudnn.why_not_deviceless()), reason=cudnn.why_not_deviceless())
@pytest.mark.parametrize(("saved", "forwards"), [("nothing", 2), ("attention", 1)])
def test_the_specialists_flops_are_those_of_its_shapes(saved, forwards):
    layers, length, width, hidden, words = 2, 4096, 256, 512, 1024
    model = Llama(
        layers=layers, width=width, vocabulary=words, hidden=hidden, masking=Windowed(512)
    )
    work = attention.specialists(attention.Job("windowed", "h100", model, length), saved).work
    assert work.kernels_in("forward") == f"cuDNN ×{forwards * layers}"
    assert work.kernels_in("backward") == f"cuDNN ×{layers}" and not work.caveats
    weights = 2.5 * width**2 + 3 * width * hidden
    recomputed = weights - width * hidden  # Nothing reads the last matmul's result again.
    matmuls = length * (layers * (3 * weights + recomputed) + 3 * width * words)
    pairs = 512 * 513 // 2 + (length - 512) * 512
    assert work.flops == 2 * (matmuls + layers * (2 * forwards + 5) * width * pairs)
