"""The benchmarks for accelerators, on attached CPUs or for absent GPUs, at small sizes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

import jaxckpt
from benchmarks import cards, language_models
from benchmarks.accelerators import ATTACHED, Job, measure
from benchmarks.llama import Llama
from benchmarks.sequence_parallel import SequenceParallel


@pytest.mark.slow
def test_a_fully_sharded_step_is_planned_and_run():
    job = Job(Llama(2, 32, 2, 64, 64), (8, 16), ATTACHED, split=True, precision=None)
    result = measure(job)
    assert "4 × cpu" in result.report and "Compile-only" not in result.report
    assert 0 < result.activations < result.peak <= result.budget
    assert result.allocator_peak is None  # A CPU's allocator keeps no figures.


@pytest.mark.slow
def test_the_specialists_rewrite_has_the_untouched_models_gradient():
    sizes = {"layers": 2, "width": 128, "vocabulary": 64, "hidden": 32, "head_size": 8}
    model = language_models.Llama(**sizes, dtype=jnp.float32)
    tokens = np.random.default_rng(0).integers(64, size=(1, 65))
    batch = {"tokens": tokens[:, :-1], "targets": tokens[:, 1:]}
    variables = jax.jit(model.init)(jax.random.key(0), batch)
    rewrite = SequenceParallel(model, Mesh(jax.devices(), ("data",)), tile=8, implementation="xla")
    got, want = (jax.jit(jax.value_and_grad(f))(variables, batch) for f in (rewrite, model.apply))
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-6), got, want)


@pytest.fixture(scope="module")
def tiny_specialist():
    return cards.specialists(cards.TINY, cards.TINY.long)


@pytest.mark.cuda
def test_the_specialist_trades_tokens_for_heads_in_each_pass(tiny_specialist):
    model, length, result = cards.TINY.model, cards.TINY.long, tiny_specialist
    # Queries and results have the model's width, and keys and values a quarter of it.
    traded = 2 * (length // 8) * (2 * model.width + 2 * model.width // 4)
    assert result.sent["all-to-all"] == 3 * model.layers * traded * 7 // 8
    assert result.work.kernels_in("backward") == f"cuDNN ×{model.layers}"


@pytest.mark.cuda
def test_our_step_is_sharded_to_fit_the_specialists_peak(tiny_specialist):
    budget = tiny_specialist.peak
    result = cards.ours(cards.TINY, (1, cards.TINY.long), jaxckpt.MemoryConfig(budget))
    assert isinstance(result, cards.Result) and result.peak <= budget
    # Had the tokens not been sharded, each device would do eight times the specialist's work.
    assert 0 < result.work.flops < 1.5 * tiny_specialist.work.flops and result.sent


def test_the_longest_row_is_sought_in_half_steps():
    assert list(cards.lengths_between(64, 16)) == [64, 48, 32, 24, 16]
