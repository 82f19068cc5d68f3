"""Loops over tiles that each device runs apart, against the plain gradient on one device."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxckpt
from jaxckpt.devices.hlo_text import parse
from jaxckpt.ir.axes.analysis import analyse
from jaxckpt.ir.axes.states import Mapped
from jaxckpt.ir.evaluate import run
from jaxckpt.ir.program import MeshAxis, trace
from jaxckpt.ir.sharding import split_of
from jaxckpt.rewrites.tiling.graph import Graph
from jaxckpt.rewrites.tiling.shards import ShardedAxis
from jaxckpt.rewrites.tiling.sites import TileableRegions, TileChoice
from tests import zoo
from tests.rewrites.tiling.support import integers, normal

B, L, D, V = 4, 104, 8, 120
AB = ("a", "b")
COLLECTIVE = re.compile("all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute")


@pytest.fixture
def mesh():
    return jax.make_mesh((2, 2), AB, (AxisType.Auto,) * 2)


def put(mesh, x, spec):
    return jax.device_put(x, NamedSharding(mesh, P(*spec)))


def collectives(compiled, inside_loops):
    """Lists the collectives of a step, or those in its innermost loops that run matmuls."""
    computations, entry = parse(compiled.as_text())

    def under(name):
        for op in computations[name].instructions:
            yield op
            for callee in (*op.callees("condition", "body", "calls", "to_apply"), *op.branches):
                yield from under(callee)

    ops = list(under(entry))
    if inside_loops:
        loops = [
            op for op in ops if op.opcode == "while" and op.find(r'(jaxckpt\.tiles[^/]*/while)"')
        ]
        assert loops
        ops = [inner for op in loops for body in op.callees("body") for inner in under(body)]
    return [op for op in ops if COLLECTIVE.match(op.opcode)]


def token_losses(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


def head(w, x, labels, key):
    logits = x @ w[0]
    losses = token_losses(logits, labels)
    places = jnp.arange(L) / L + jnp.arange(len(x))[:, None]
    return (losses * places).mean(), losses, (logits - 50).max(), (logits > 9).any()


def shifted_head(w, x, labels, key, by=1):
    logits = (x @ w[0])[:, :-by]
    # A row of zeros, such as padding, would make this NaN.
    logits = logits / jnp.sqrt(jnp.square(logits).mean(-1, keepdims=True))
    losses = token_losses(logits, labels[:, by:])
    return (losses * jnp.arange(L - by) / L).mean(), losses, (logits - 50).max()


def shifted_by_three(*args):
    return shifted_head(*args, by=3)


def mlp(w, x, labels, key):
    hidden = jax.nn.relu(x @ w[0])
    y = (hidden * jax.random.bernoulli(key, 0.8, hidden.shape)) @ w[1].T
    return jnp.mean(jnp.sin(y / 8)), y


def shorter_mlp(w, x, labels, key):
    return mlp(w, x[:, 2:], labels, key)


def constrained(x, *spec):
    is_sharded = not jax.sharding.get_abstract_mesh().empty
    return jax.lax.with_sharding_constraint(x, P(*spec)) if is_sharded else x


@jax.custom_vjp
def constrains_its_cotangent(x):
    return constrained(x, "a", "b")


constrains_its_cotangent.defvjp(lambda x: (x, None), lambda _, g: (constrained(g, "a", "b"),))


def constrained_mlp(w, x, labels, key):
    hidden = constrains_its_cotangent(jnp.tanh(constrained(x @ w[0], "a", "b")))
    return (jnp.mean(jnp.sin(hidden @ w[1].T / 8)),)


def masked_head(w, x, labels, key):
    counts = labels < 0  # No token does, so the mean's cotangent is infinite.
    total = jnp.where(counts, token_losses(x @ w[0], labels), 0).sum()
    return (total / counts.sum() + jnp.sum(x * w[0][:, 0]) + w[1].sum(),)


def flattened_head(w, x, labels, key):
    return (token_losses(x.reshape(-1, D) @ w[0], labels.reshape(-1)).mean(),)


def head_by_vocabulary(w, x, labels, key):
    return (jnp.log(jnp.exp(x @ w[0] / 4).sum(-1)).mean(),)


def centred_mlp(w, x, labels, key):
    hidden = jnp.tanh(x @ w[0])
    return (jnp.mean(jnp.sin((hidden - hidden.mean(0)) @ w[1].T / 8)),)


def gradient_of(loss):
    def first(w, x, *data):
        results = loss(w, x, *data)
        return results[0], list(results)

    return jax.jit(jax.grad(first, (0, 1), has_aux=True))


def in_tiles(mesh, loss, form, dim, size, data, weights, dtype=np.float32):
    """Compiles the gradient with one region in tiles, and checks it against one device's."""
    w, x = [normal(i, D, V, dtype=dtype) for i in range(2)], normal(2, B, L, D, dtype=dtype)
    labels, key = integers(3, V, B, L), jax.random.key(0)
    expected = gradient_of(loss)(w, x, labels, key)
    w = [put(mesh, one, weights) for one in w]
    args = w, put(mesh, x, data), put(mesh, labels, data), put(mesh, key, ())
    arrays, leading = jax.tree.leaves(args), jax.tree.leaves(data)
    with jax.set_mesh(mesh):
        program = trace(lambda *xs: loss(xs[:2], *xs[2:]), *arrays)
        splits = {
            v: split_of(x.sharding, x.ndim, leading if i > 1 else ())
            for i, (v, x) in enumerate(zip(program.inputs, arrays, strict=True))
        }
        regions = TileableRegions(Graph(program, range(2), range(3), [0]), splits, smallest=1024)
        tiled = regions.tiled((TileChoice(0, form, dim, (size,)),))
        compiled = gradient_of(lambda w, *xs: run(tiled, [*w, *xs])).lower(*args).compile()
        found = compiled(*args)
    tolerance = 2e-5 if dtype == np.float32 else 3e-2
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert a.dtype == b.dtype
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(np.nan_to_num(b)).max())
    return compiled, found[0], args


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("loss", "form", "dim", "size", "data"),
    [
        pytest.param(mlp, "recomputed", 1, 32, (None, AB), id="tokens"),
        pytest.param(head, "summed", 1, 32, (None, AB), id="head on tokens"),
        pytest.param(head, "summed", 1, 24, (AB,), id="head on rows"),
        pytest.param(mlp, "recomputed", 1, 24, (AB,), id="rows"),
        pytest.param(mlp, "recomputed", 1, 24, AB, id="rows and tokens"),
        pytest.param(head, "recomputed", 0, 2, AB, id="tiles of rows"),
        pytest.param(mlp, "recomputed", 2, 50, AB, id="tiles of the hidden axis"),
        pytest.param(flattened_head, "summed", 0, 96, (AB,), id="flattened"),
        pytest.param(masked_head, "summed", 1, 32, AB, id="no token counts"),
        pytest.param(head_by_vocabulary, "recomputed", 2, 40, (None, AB), id="vocabulary"),
        pytest.param(constrained_mlp, "recomputed", 1, 24, AB, id="constraints"),
    ],
)
def test_no_tile_waits_for_a_collective(mesh, loss, form, dim, size, data):
    compiled, (of_w, of_x), (w, x, *_) = in_tiles(mesh, loss, form, dim, size, data, (None, AB))
    assert not collectives(compiled, inside_loops=True)
    assert of_w[0].sharding.is_equivalent_to(w[0].sharding, 2)
    assert of_x.sharding.is_equivalent_to(x.sharding, 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "form", "data"),
    [
        (shifted_head, "summed", (None, AB)),
        (shifted_by_three, "recomputed", (None, AB)),
        (shifted_head, "summed", AB),
        (shorter_mlp, "recomputed", (None, AB)),
    ],
)
def test_a_length_that_the_mesh_does_not_divide(mesh, loss, form, data):
    compiled, *_ = in_tiles(mesh, loss, form, 1, 32, data, (None, AB))
    assert not collectives(compiled, inside_loops=True)
    # No device holds all tokens of an activation.
    shapes = re.findall(r"f32\[([\d,]+)\]", compiled.as_text())
    sizes = [list(map(int, shape.split(","))) for shape in shapes]
    assert not [shape for shape in sizes if D in shape and any(L - 4 < n <= L for n in shape)]


@pytest.mark.slow
def test_a_tensor_parallel_axis_stays_sharded(mesh):
    compiled, *_ = in_tiles(mesh, mlp, "recomputed", 1, 26, (None, "a"), AB)
    # The second matmul sums over the hidden axis, as does the gradient of the first one's input.
    for op in collectives(compiled, inside_loops=True):
        assert op.opcode == "all-reduce"
        assert [math.prod(x.shape) for x in op.results] == [B * 13 * D]
    assert f"[{D},{V}]" not in compiled.as_text().split("\n", 1)[1]


@pytest.mark.slow
def test_a_sharded_axis_that_the_region_mixes_is_left_to_the_partitioner(mesh):
    compiled, *_ = in_tiles(mesh, centred_mlp, "recomputed", 1, 26, AB, (None, AB))
    assert collectives(compiled, inside_loops=True)


@pytest.mark.slow
def test_only_shards_of_the_weights_are_kept_for_the_backward_pass(mesh):
    compiled, *_ = in_tiles(mesh, mlp, "recomputed", 1, 32, (None, AB), (None, AB), jnp.bfloat16)
    gathers = [op for op in collectives(compiled, inside_loops=False) if op.opcode == "all-gather"]
    assert len(gathers) == 4  # Each pass gathers both weights.


@pytest.mark.slow
@pytest.mark.parametrize("weights", [(None, "b"), (None, AB)], ids=["replicas", "fully sharded"])
def test_inside_tiles_of_rows(mesh, weights):
    def loss_fn(w, tokens, key):
        return mlp(w, jnp.tanh(w[2].T[tokens]), None, jax.random.key(1))[0]

    w, batch = [normal(i, 32, 256) / 4 for i in range(3)], integers(2, 256, 16, 512)
    expected = jax.grad(loss_fn)(w, batch, None)
    w, batch = [put(mesh, x, weights) for x in w], put(mesh, batch, AB)
    memory = jaxckpt.MemoryConfig("700kB")
    step = jaxckpt.make_train_step(
        loss_fn, optax.sgd(1.0), w, batch, memory=memory, return_gradients=True
    )
    _, metrics = step(step.init(w, jax.random.key(0)), batch)
    zoo.assert_close(metrics["gradients"], expected)
    assert step.plan.settings.gradient_accumulation > 1 and step.plan.tiled
    assert not collectives(step.compiled, inside_loops=True)


@pytest.mark.parametrize("length", [8, 7])
def test_shards_of_an_axis_that_is_merged_with_others(length):
    axes = analyse(trace(lambda x: [x], np.zeros(length)), [Mapped(0)], length)
    axis = ShardedAxis(axes, (MeshAxis("a", 2),))
    parts = np.arange(5 * 3 * length * 2).reshape(5, 3, length, 2)
    whole = jnp.asarray(parts.reshape(5, -1))
    stacked = axis.stacked(whole, dim=1, inner=2)
    np.testing.assert_array_equal(stacked[0], parts[:, :, :4].reshape(5, -1))
    np.testing.assert_array_equal(
        stacked[1].reshape(5, 3, 4, 2)[:, :, : length - 4], parts[:, :, 4:]
    )
    np.testing.assert_array_equal(axis.unstacked(stacked, dim=1, inner=2), whole)
