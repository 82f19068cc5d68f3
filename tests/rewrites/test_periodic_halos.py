"""Tiles read across periodic borders without a pass for each, and give the plain gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxckpt.ir.evaluate import run
from jaxckpt.ir.program import trace
from jaxckpt.rewrites.halos.loops import in_tiles
from jaxckpt.rewrites.halos.network import networks_of
from jaxckpt.rewrites.halos.series import with_series
from jaxckpt.rewrites.halos.sweeps import sweeps_of
from jaxckpt.rewrites.tiling.graph import Graph
from tests import zoo

W, X = zoo.normal(0, 3, 4, 4) / 3, zoo.normal(1, 1, 46, 4)


def conv(x, w, wrap=(1, 1), stride=1, dilation=1, holes=1, zeros=(0, 0)):
    x = jnp.pad(x, [(0, 0), wrap, (0, 0)], "wrap")
    layout = ("NWC", "WIO", "NWC")
    return lax.conv_general_dilated(x, w, (stride,), [zeros], (holes,), (dilation,), layout) + 1


def down_and_up(w, x):
    low = jax.nn.relu(conv(conv(x, w, (4, 2), dilation=3), w, (0, 1), stride=2))
    return conv(conv(low, w, (1, 0), holes=2, zeros=(1, 0)) * x, w)


def longer_than_the_axis(w, x):
    return conv(jnp.tanh(conv(x, w, (50, 10), dilation=30)), w, (7, 33), dilation=20)


def draws_and_zero_padding(w, x):
    h = conv(x, w) * jax.random.normal(jax.random.key(0), x.shape) + jnp.arange(46.0)[:, None] / 46
    return jnp.roll(h, 2, 1) * jnp.roll(h, -1, 1) * conv(h, w, (0, 0), zeros=(2, 0))


def stride_that_breaks_the_period(w, x):
    return conv(jnp.tanh(conv(x, w, stride=3)), w)


def rule_with_positions(w, x):
    scaled = jax.custom_jvp(lambda h: h)
    scaled.defjvp(lambda h, t: (h[0], t[0] * lax.broadcasted_iota(float, x.shape, 1) / 46))
    return conv(scaled(conv(x, w)), w)


def tiled(loss, count, w=W, x=X):
    """Returns the loss in tiles, and the number of edges that have a pass of their own."""
    program = trace(lambda w, x: [loss(w, x)], w, x)
    network = next(networks_of(Graph(program, [0], [0, 1], [0])))
    program = in_tiles(with_series(sweeps_of(network)), count)
    return lambda w, x: run(program, [w, x])[0], len(network.edges & network.tiled)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "count", "edges"),
    [
        (down_and_up, 13, 0),
        (longer_than_the_axis, 3, 0),
        (draws_and_zero_padding, 5, 0),
        (stride_that_breaks_the_period, 3, 2),
        (rule_with_positions, 5, 2),
    ],
)
def test_tiles_read_across_the_borders_where_that_is_exact(model, count, edges):
    def loss(w, x):
        return jnp.mean(model(w, x) ** 2)

    in_halos, found = tiled(loss, count)
    assert found == edges
    actual, expected = (jax.jit(jax.value_and_grad(f, (0, 1)))(W, X) for f in (in_halos, loss))
    np.testing.assert_allclose(actual[0], expected[0], rtol=1e-5)
    for a, b in zip(actual[1], expected[1], strict=True):
        zoo.assert_close(a, b, 1e-4)
