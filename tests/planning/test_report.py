import sys

import jax
import matplotlib
import numpy as np
import optax
import pytest
from matplotlib import pyplot

from jaxckpt import ConfigError, Loss, MemoryConfig, explain, make_train_step
from tests import zoo

matplotlib.use("Agg")
WEIGHTS, X = zoo.mlp_weights(6), zoo.normal(0, 1024, 16)
CLIP = optax.clip_by_global_norm(1.0)


def plan_of(loss_fn, weights=WEIGHTS, x=X, optimizer=None, **options):
    def weighted(weights, x, key):
        return Loss(loss_fn(weights, x), weight=len(x))

    return make_train_step(weighted, optimizer or optax.adam(0.1), weights, x, **options).plan


@pytest.fixture(scope="module")
def plan():
    options = {"strategy": "custom:0,1,2,3", "microbatch_size": 512}
    return plan_of(zoo.scoped_mlp, memory=MemoryConfig("2MiB"), **options)


def lines_of(shown):
    return [" ".join(line.split()) for line in str(shown).splitlines()]


def test_the_report_is_short_and_folds_layers(plan):
    lines = lines_of(plan)
    time = f"Time: not measured; estimated at {1 + plan.extra_time:.2f} times the plain step's"
    assert lines[0] == "The step fits its budget of 2.00 MiB." and time in lines
    assert "Microbatches: 2 of 512 rows" in lines and "Recomputed: layer_0-3" in lines
    assert plan.extra_time > 0 and len(lines) <= 25 and " 0%" not in str(plan)
    assert max(map(len, str(plan).splitlines())) <= 80
    lines = lines_of(plan.remat)
    assert "layer_0 matmul float32[512, 64] 128.0 KiB 6" in lines
    assert "layer_0-3 4 nothing" in lines and "Nothing is recomputed in layer_4-5." in lines


def test_the_flops_are_those_of_the_products_that_run_again():
    """A layer's second product is not needed again, and a second backward pass repeats all."""
    product, weights = 2 * 1024 * 128 * 128, zoo.stacked(zoo.mlp_weights(6, 128, 128))
    options = {"x": zoo.normal(0, 1024, 128), "strategy": "uniform"}
    once = plan_of(zoo.scanned_mlp, weights, **options)
    assert once.recompute_flops == pytest.approx(6 * product, rel=0.03)
    split = plan_of(zoo.scanned_mlp, weights, microbatch_size=256, **options)
    assert split.recompute_flops == pytest.approx(once.recompute_flops, rel=0.01)
    options = {"x": options["x"], "optimizer": optax.chain(CLIP, optax.adam(0.1))}
    stored = zoo.with_decisions(once, update={"passes": 2})
    twice = plan_of(zoo.scanned_mlp, weights, plan=stored, **options)
    assert twice.recompute_flops == pytest.approx(6 * (2 + 4) * product, rel=0.03)


def test_gradients_that_wait_for_clipping_are_not_called_activations():
    wide, few = zoo.mlp_weights(8, 128, 512), zoo.normal(0, 4, 128)
    clipped = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1))
    uses = plan_of(zoo.scoped_mlp, wide, few, clipped).breakdown
    assert uses["gradients"] > 0.9 * uses["parameters"] > 5 * uses["activations"] > 0


def test_names_stay_text_in_a_notebook():
    def loss(weights, x):
        for i, w in enumerate(weights):
            with jax.named_scope(f"[red]a<b&{i}"):
                x = zoo.mlp_layer(w, x)
        return x.sum()

    for shown in (explain(loss, WEIGHTS, X, strategy="uniform"), plan_of(loss)):
        html = shown._repr_mimebundle_(None, None)["text/html"]
        assert "[red]a&lt;b&amp;" in html and "a<b" not in html


@pytest.mark.parametrize("scanned", [False, True])
def test_the_plot_rises_to_the_compiled_peak_under_the_budget(plan, scanned):
    if scanned:
        plan = plan_of(zoo.scanned_mlp, zoo.stacked(WEIGHTS), memory=MemoryConfig("2MiB"))
    (axes,) = plan.plot().axes
    pyplot.close(axes.figure)
    shares, heights = axes.collections[-1].get_paths()[0].vertices.T
    np.testing.assert_allclose([heights.max() * 2**20, shares.max()], [plan.peak_bytes, 1])
    assert heights[shares == 0].max() < heights.max() / 2
    assert axes.lines[0].get_ydata()[0] == 2


def test_plot_says_what_to_install(plan, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ConfigError, match=r"jaxckpt\[plot\]"):
        plan.plot()


def test_the_tensor_that_sets_the_minimum_is_named_only_if_the_plain_step_is_too_large():
    def names_it(budget):
        options = {"strategy": "uniform", "microbatch_size": len(X), "memory": MemoryConfig(budget)}
        plan = plan_of(zoo.scoped_mlp, zoo.mlp_weights(2), **options)
        return any("sets the minimum" in note for note in plan.notes), plan

    said, plan = names_it("1GiB")
    assert not said and plan.peak_bytes < plan.plain_peak_bytes
    assert names_it(plan.peak_bytes)[0]
