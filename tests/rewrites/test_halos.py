"""Overlapping tiles give the plain loss and gradient, whatever the windows and the borders."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxckpt
from jaxckpt.ir.evaluate import run
from jaxckpt.ir.program import trace
from jaxckpt.rewrites.halos.loops import in_tiles
from jaxckpt.rewrites.halos.network import networks_of
from jaxckpt.rewrites.halos.series import with_series
from jaxckpt.rewrites.halos.sweeps import sweeps_of
from jaxckpt.rewrites.tiling.graph import Graph
from tests import zoo

W = [zoo.normal(i, 3, 3, a, b) / 4 for i, (a, b) in enumerate([(1, 6), (6, 6), (6, 1)])]
X = zoo.normal(9, 2, 46, 6, 1)
LAYOUT = ("NHWC", "HWIO", "NHWC")


def conv(x, w, stride=1, padding="SAME", holes=1, dilation=1):
    padding = padding if isinstance(padding, str) else [padding, (1, 1)]
    return lax.conv_general_dilated(
        x, w.astype(x.dtype), (stride, 1), padding, (holes, 1), (dilation, 1), LAYOUT
    )


def pool(x, start, join, size=3, stride=2):
    return lax.reduce_window(x, start, join, (1, size, 1, 1), (1, stride, 1, 1), "SAME")


def around(middle):
    """Returns a loss with `middle` between two convolutions. The bias makes wrong padding show."""

    def loss(w, x):
        h = middle(jnp.tanh(conv(x, w[0])) + 1, w[1])
        return jnp.mean(conv(h, w[2]).astype(jnp.float32) ** 2)

    return loss


def group_norm(h):
    groups = h.reshape(*h.shape[:-1], 2, -1)
    return jax.nn.standardize(groups, (1, 2, 4)).reshape(h.shape)


def u_net(h, w):
    low = jax.nn.relu(group_norm(conv(pool(h, -np.inf, lax.max, 2), w)))
    return conv(jnp.concatenate([jnp.repeat(low, 2, 1)[..., :3], h[..., 3:]], -1), w)


def normalised_twice(h, w, change=lambda mean: mean):
    """Takes two passes for each normalisation, and has a skip around both."""
    low = h
    for _ in range(2):
        mean = change(low.mean((1, 2), keepdims=True))
        low = conv(jnp.tanh((low - mean) / low.std((1, 2), keepdims=True)), w)
    return low + h


def routed(h, w):
    return lax.ragged_dot(h.sum((0, 2)), w[0], jnp.array([9, 30, 7]))[None, :, None] * h


def dropout(h, w):
    return conv(jnp.where(jax.random.bernoulli(jax.random.key(1), 0.7, h.shape), h, 0), w)


def with_cotangent(change):
    """Returns a layer whose custom rule applies `change` to the cotangent."""
    identity = jax.custom_vjp(lambda h: h)
    identity.defvjp(lambda h: (h, None), lambda _, g: (change(g),))
    return lambda h, w: identity(conv(h, w))


def stencil(w, x):
    u = x * w[0][0, 0]
    for _ in range(2):
        p = jnp.pad(u, [(0, 0), (1, 1), (0, 0), (0, 0)], constant_values=w[1][0, 0, 0, 0])
        u = jnp.sin(p[:, 2:] + p[:, :-2] - 2 * u)
    return jnp.mean(jnp.concatenate([u[:, 1:], 0 * x[:, :2] * w[0][1, 1]], 1) ** 2)


def masked_labels(w, x):
    logits = conv(jax.nn.relu(conv(x, w[0])), w[1])
    labels = (9 * x[..., 0]).astype(int) % 6
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return jnp.where(labels > 1, losses, 0).sum() / (labels > 1).sum()


def nothing_counts(w, x):
    h = conv(conv(x, w[0]), w[1])
    return jnp.where(x > 99, h, 0).sum() / (x > 99).sum()


LOSSES = {
    "strides": around(lambda h, w: conv(conv(h, w, 2, (3, 0)), w, 1, (-1, 4), dilation=2)),
    "transposed": around(lambda h, w: conv(conv(h, w, 3, "VALID"), w, 2, (2, 1), holes=5)),
    "tied maxima": around(lambda h, w: pool(jnp.minimum(conv(h, w), -0.5), -np.inf, lax.max)),
    "mean pooling": around(lambda h, w: pool(conv(h, w), 0.0, lax.add, 4, 3)),
    "resize": around(lambda h, w: jax.image.resize(conv(h, w, 2), (2, 51, 6, 6), "nearest")),
    "no logarithm of padding": around(lambda h, w: jnp.log(conv(jnp.sqrt(h), w**2))),
    "u-net": around(jax.checkpoint(u_net)),
    "batch norm": around(lambda h, w: conv(jax.nn.standardize(h, (0, 1, 2)), w)),
    "series": around(normalised_twice),
    "groups of rows": around(routed),
    "dropout": around(dropout),
    "small result": lambda w, x: jnp.cumsum(conv(conv(conv(x, w[0]), w[1]), w[2]), 1).std(),
    "stencil": stencil,
    "periodic": around(lambda h, w: jnp.roll(h, 1, 1) * jnp.roll(h, -2, 1) + h),
    "mirrored": around(lambda h, w: jnp.pad(h, [(0, 0), (2, 1), (0, 0), (0, 0)], "reflect")),
    "custom rule": around(with_cotangent(lambda g: -2 * g)),
    "masked labels": masked_labels,
    "empty mask": nothing_counts,
}


def tiled(loss, count, w=W, x=X):
    program = trace(lambda *xs: [loss(xs[:-1], xs[-1])], *w, x)
    network = next(networks_of(Graph(program, range(3), range(4), [0])))
    assert network.obstacle is None
    sweeps = with_series(sweeps_of(network))
    for sweep in sweeps:
        held = sweep.halos(count).held
        assert all(held[v].size < 46 for v in network.tiled.intersection(held))
    program = in_tiles(sweeps, count)
    return lambda w, x: run(program, [*w, x])[0]


def both_passes(loss, *args):
    return jax.jit(jax.value_and_grad(loss, (0, 1)))(*args)


@pytest.mark.parametrize(
    "name", [x if x == "strides" else pytest.param(x, marks=pytest.mark.slow) for x in LOSSES]
)
def test_uneven_tiles_give_the_plain_gradient(name):
    actual, expected = (both_passes(f, W, X) for f in (tiled(LOSSES[name], 5), LOSSES[name]))
    np.testing.assert_allclose(actual[0], expected[0], rtol=1e-5)
    for a, b in zip(jax.tree.leaves(actual[1]), jax.tree.leaves(expected[1]), strict=True):
        zoo.assert_close(a, b, 1e-4)


@pytest.mark.slow
def test_tiles_run_in_bfloat16_under_vmap_and_inside_a_scan():
    loss, xs = around(conv), jnp.stack([X, -X]).astype(jnp.bfloat16)

    def nested(fn):
        def total(w, xs):
            mapped = jax.vmap(fn, (None, 0))
            return lax.scan(lambda c, _: (c / 2 + mapped(w, xs).sum(), None), 0.0, length=2)[0]

        return jax.jit(jax.grad(total))(W, xs)

    zoo.assert_close(nested(tiled(loss, 4, x=xs[0])), nested(loss), 1e-2)


@pytest.mark.slow
def test_many_normalisations_share_one_copy_of_the_layers():
    def convolutions(loss):
        return str(jax.make_jaxpr(tiled(loss, 5))(W, X)).count("conv_general_dilated")

    assert convolutions(LOSSES["series"]) == 4
    # A rule that is not linear needs its whole cotangent, so it runs between loops.
    clipped = jax.custom_vjp(lambda mean: mean)
    clipped.defvjp(lambda mean: (mean, None), lambda _, g: (jnp.tanh(g),))
    assert convolutions(around(lambda h, w: normalised_twice(h, w, clipped))) > 4


@pytest.mark.slow
def test_a_series_leaves_sums_without_a_cotangent_out_of_the_gradient():
    def loss(w, x):
        h = normalised_twice(conv(x, w[0]), w[1])
        return jnp.mean(h**2) + lax.stop_gradient(jnp.sqrt(h - h).sum())

    zoo.assert_close(both_passes(tiled(loss, 4), W, X), both_passes(loss, W, X), 1e-4)


def test_a_sweep_makes_both_sides_of_a_comparison_itself():
    """Two sweeps may round apart, and an unpooling would then miss its maxima."""

    def unpooling(h, w):
        pooled = lax.reduce_window(h, -np.inf, lax.max, (1, 4, 3, 1), (1, 4, 3, 1), "VALID")
        spread, low = (x.repeat(4, 1).repeat(3, 2) for x in (pooled, conv(pooled, w)))
        return jnp.where(h == spread, low, 0)

    program = trace(lambda *xs: [around(unpooling)(xs[:-1], xs[-1])], *W, X[:, :44])
    *earlier, last = sweeps_of(next(networks_of(Graph(program, range(3), range(3), [0]))))
    assert earlier
    assert "reduce_window_max" in [x.node.name for x in last.reaches]


IMAGE = zoo.normal(3, 1, 256, 64, 1)


@pytest.mark.slow
def test_the_planner_tiles_one_large_image_and_stores_that():
    loss = around(lambda h, w: jax.nn.gelu(conv(h, w)))
    budget = zoo.gradient_memory(loss, W, IMAGE) // 4
    step = jaxckpt.jit(jaxckpt.grad(loss), memory=budget)
    zoo.assert_close(step(W, IMAGE), jax.jit(jax.grad(loss))(W, IMAGE), 1e-4)
    assert step.plan.peak_bytes <= budget
    assert [x.method for x in step.plan.tiled] == ["tiles with a halo"]
    assert "along an axis of 256" in str(step.plan)
    assert json.loads(step.plan.to_json())["gradients"][0]["halos"]["count"] >= 4
    again = jaxckpt.jit(jaxckpt.grad(loss), memory=budget, plan=step.plan.to_json()).plan_for(
        W, IMAGE
    )
    assert (again.peak_bytes, again.compiles) == (step.plan.peak_bytes, 1)


@pytest.mark.slow
def test_a_rule_that_clips_the_cotangent_is_named_as_the_obstacle():
    step = jaxckpt.jit(jaxckpt.grad(around(with_cotangent(jnp.tanh))), memory=1)
    with pytest.raises(jaxckpt.BudgetError, match="overlapping tiles, as the custom_vjp"):
        step.plan_for(W, IMAGE)
