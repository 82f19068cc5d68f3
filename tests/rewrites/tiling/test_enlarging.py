"""A region that takes in the work around it must give the plain gradient, from fewer ends."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxckpt
from benchmarks.other_kinds import filled
from benchmarks.other_models import pairs
from jaxckpt.rewrites.tiling.sites import TileChoice
from tests.rewrites.tiling.support import Case, normal, shapes_in

ROWS, LENGTH, HEADS, WIDTH = 7, 20, 2, 6


def normed(x):
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6)


def attended(w, x, bias=0.0, weigh=lambda weights: weights):
    q, k, v = jnp.split((x @ w["heads"]).reshape(ROWS, LENGTH, HEADS, -1), 3, axis=3)
    weights = weigh(jax.nn.softmax(jnp.einsum("rqhd,rkhd->rhqk", q, k) + bias))
    return jnp.einsum("rhqk,rkhd->rqhd", weights, v).reshape(x.shape)


def biased(w, x):
    bias = jnp.einsum("rqc,rkc->qk", x, x) / 10
    return attended(w, normed(x), bias) @ w["leave"]


def gated(w, x):
    x = normed(x)
    return (jax.nn.sigmoid(x @ w["gate"]) * attended(w, x)) @ w["leave"]


def with_dropout(w, x):
    def dropped(y):
        return y * jax.random.bernoulli(jax.random.key(1), 0.7, y.shape)

    return dropped(attended(w, dropped(x), weigh=dropped)) @ w["leave"]


def centred(w, x):
    return attended(w, x - x.mean(0)) @ w["leave"]


def reversed_rows(w, x):
    return attended(w, x)[::-1] @ w["leave"]


def case_of(layer, depth=1):
    def loss(w, x, _):
        for _ in range(depth):
            x += layer(w, x)
        return jnp.sin(x).mean()

    shapes = {"heads": (WIDTH, 3 * WIDTH), "gate": (WIDTH, WIDTH), "leave": (WIDTH, WIDTH)}
    weights = {name: normal(i, *shape) / 3 for i, (name, shape) in enumerate(shapes.items())}
    return Case(loss, weights, normal(3, ROWS, LENGTH, WIDTH), enlarges=lambda length: True)


def forms_of(case):
    return {method.form for site in case.sites for method in site.methods}


@pytest.mark.slow
@pytest.mark.parametrize(("layer", "depth"), [(gated, 2), (with_dropout, 1)])
def test_projections_run_in_the_tiles_of_their_attention(layer, depth):
    case = case_of(layer, depth)
    program = case.tiled("enlarged", 3)
    case.check(program)
    assert (ROWS, LENGTH, 3 * WIDTH) not in set(shapes_in(case.both_passes(program)))


@pytest.mark.slow
@pytest.mark.parametrize("layer", [centred, reversed_rows])
def test_work_that_mixes_the_rows_stays_outside(layer):
    case = case_of(layer)
    case.check(case.tiled("enlarged" if "enlarged" in forms_of(case) else "recomputed", 3))


def test_a_region_inside_an_enlarged_one_has_no_tiles_of_its_own():
    sites = case_of(biased).sites
    larger = next(
        TileChoice(i, x.form, x.dim, (3,))
        for i, site in enumerate(sites)
        for x in site.methods
        if x.form == "enlarged"
    )
    (norm,) = sites.covered_by((larger,))
    inner = TileChoice(norm, "recomputed", 0, (3,))
    assert sites.offers((larger,))
    assert sites.offers((inner,))
    assert not sites.offers((larger, inner))


@pytest.mark.slow
def test_the_planner_enlarges_where_the_batch_cannot_be_split():
    model = pairs(by_hand=False, small=True)
    args = filled(model.weights), filled(model.batch, 1)
    step = jaxckpt.jit(lambda w, z: jaxckpt.grad(model.loss)(w, z), memory="3.3MiB")
    found, expected = step(*args), jax.jit(jax.grad(model.loss))(*args)
    assert any("the work around it" in x.method for x in step.plan.tiled)
    for name, y in expected.items():
        np.testing.assert_allclose(found[name], y, atol=1e-4 * np.abs(y).max())
