"""What the real kernels take, lower to and are estimated to cost. None of them runs here."""

import functools
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxckpt
from jaxckpt.devices import cudnn
from jaxckpt.rewrites.tiling.fused.call import CorrectedKernel
from jaxckpt.rewrites.tiling.fused.problem import BatchMask, Operands, Problem
from jaxckpt.rewrites.tiling.fused.splash import Splash
from jaxckpt.rewrites.tiling.fused.vendors import kernels_for
from jaxckpt.rewrites.tiling.masks.bands import CAUSAL, Band

usable = pytest.mark.skipif(bool(cudnn.why_not_deviceless()), reason=cudnn.why_not_deviceless())


def card(capability):
    return types.SimpleNamespace(platform="gpu", compute_capability=capability)


def problem_of(length, depth=64, **others):
    return Problem(np.dtype(jnp.bfloat16), 1, length, length, 2, 4, depth, depth, 0.125, **others)


def test_each_card_gets_the_kernels_and_head_sizes_that_it_has():
    assert kernels_for(card("7.5")) == kernels_for(card("gfx942")) == {}
    wide = problem_of(1024, 256)
    assert "up to 128" in kernels_for(card("8.0"))["cudnn"].refusal(wide)
    assert kernels_for(card("9.0"))["cudnn"].refusal(wide) == ""


@pytest.mark.parametrize("kernel", [*kernels_for(card("9.0")).values(), Splash(None)])
def test_a_kernel_is_estimated_for_the_pairs_that_it_visits(kernel):
    def flops(band):
        return sum(cost.flops for cost in kernel.costs(problem_of(2**17, band=band)))

    assert flops(CAUSAL) / flops(Band()) == pytest.approx(1 / 2, rel=0.01)
    assert flops(Band(-4095, 0)) / flops(Band()) == pytest.approx(1 / 32, rel=0.15)


def test_splash_refuses_lengths_whose_tables_overflow_scalar_memory():
    assert Splash(None).refusal(problem_of(2**20, band=CAUSAL)) == ""
    for length in (2**21, 128 * 601):
        assert "no room for the tables" in Splash(None).refusal(problem_of(length, band=CAUSAL))


@pytest.mark.slow
@pytest.mark.parametrize(
    "problem",
    [
        problem_of(2048),
        problem_of(2048, band=Band(-700, 0), cap=30.0, padding="any"),
        problem_of(2**17, band=CAUSAL),
    ],
)
def test_splash_lowers_for_a_tpu(problem):
    def both_passes(x, seen):
        call = CorrectedKernel(Splash(None), problem)
        saved = call.forward(x, seen)
        return call.backward(x, seen, saved, saved[0])

    x = Operands(*(jax.ShapeDtypeStruct(shape, problem.dtype) for shape in problem.shapes[:3]))
    seen = BatchMask(np.ones((1, problem.keys), bool) if problem.padding else None)
    lowered = jax.jit(both_passes).trace(x, seen).lower(lowering_platforms=("tpu",))
    assert lowered.as_text().count("tpu_custom_call") >= 3


def attending(mask, w, batch, key):
    q, k, v = (jnp.einsum("btd,dhe->bthe", batch["x"], w[i].astype(jnp.bfloat16)) for i in range(3))
    mixed = jax.nn.dot_product_attention(q, k, v, mask=mask(batch["ids"]), is_causal=True)
    return jnp.mean(mixed.astype(np.float32) ** 2)


def padded(ids):
    return ids[:, None, None] > 0


def packed(ids):
    return ids[:, None, :, None] == ids[:, None, None]


def step_for(target, mask, budget="1GiB"):
    """Plans attention whose scores take 16 GiB on each device."""
    mesh = jaxckpt.target_mesh(target)

    def rows(*shape, dtype):
        sharding = NamedSharding(mesh, P(mesh.axis_names))
        return jax.ShapeDtypeStruct((mesh.size, 32768, *shape), dtype, sharding=sharding)

    w = jax.ShapeDtypeStruct((3, 256, 4, 64), np.float32, sharding=NamedSharding(mesh, P()))
    batch = {"x": rows(256, dtype=jnp.bfloat16), "ids": rows(dtype=np.int32)}
    problem = functools.partial(attending, mask), optax.sgd(0.1), w, batch
    return jaxckpt.make_train_step(*problem, memory=jaxckpt.MemoryConfig(budget), target=target)


@pytest.mark.cuda
@usable
@pytest.mark.parametrize(
    ("target", "mask", "name", "calls"),
    [
        ("h100", padded, "cuDNN", {"__cudnn$fmhaSoftmax", "__cudnn$fmhaSoftmaxBackward"}),
        ("h100-8", padded, "cuDNN", {"__cudnn$fmhaSoftmax", "__cudnn$fmhaSoftmaxBackward"}),
        ("a100-40gb", padded, "cuDNN", {"__cudnn$fmhaSoftmax", "__cudnn$fmhaSoftmaxBackward"}),
        ("h100-8", packed, "Tokamax", {"mosaic_gpu_v2"}),
    ],
)
def test_a_fused_step_compiles_for_an_absent_card(target, mask, name, calls):
    step = step_for(target, mask)
    text = step.compiled.as_text()
    assert [region.method for region in step.plan.tiled] == [f"attention by {name}"]
    assert calls <= set(re.findall(r'custom_call_target="([^"]+)"', text))
    assert "all-gather" not in text and "not known to the planner" not in str(step.plan.notes)


@pytest.mark.cuda
@pytest.mark.parametrize("target", ["h100", "h100-8"])
def test_without_kernels_an_absent_card_gets_large_blocks_and_a_remedy(target, monkeypatch):
    monkeypatch.setattr(cudnn, "installed_version", lambda: None)
    monkeypatch.setattr(type(kernels_for(card("9.0"))["tokamax"]), "missing", lambda *_: "No.")
    plan = step_for(target, padded).plan
    assert "in blocks" in plan.tiled[0].method and min(plan.tiled[0].tile[2::2]) >= 512
    assert any(re.search(r"no fused kernel.*\[cuda-deviceless\]", note) for note in plan.notes)
