"""Regions around gathers and scatters, and those that take several passes."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.ops import segment_max, segment_min, segment_sum

import jaxckpt
from jaxckpt.ir.primitives import Op
from jaxckpt.rewrites.tiling.sites import TileChoice
from tests.rewrites.tiling.support import Case, integers, normal, shapes_in

NODES, EDGES, D = 11, 203, 8
ROWS, COLUMNS = 53, 47
entropy = optax.softmax_cross_entropy_with_integer_labels


def in_tiles(case, size=16):
    """The program with every region in tiles, along its longest axis."""
    assert case.sites and all(site.methods for site in case.sites), [x.reason for x in case.sites]
    methods = (max(site.methods, key=lambda x: x.lengths) for site in case.sites)
    choices = (TileChoice(i, x.form, x.dim, (size,)) for i, x in enumerate(methods))
    return case.sites.tiled(tuple(choices))


def finite(x):
    return jnp.where(jnp.isfinite(x), x, 0)


def softmax_weighted(m, to, x):
    weights = jnp.exp(m - segment_max(m, to, NODES)[to])
    return segment_sum(m * weights / (segment_sum(weights, to, NODES)[to] + 1), to, NODES)


def attended(m, to, x):
    logits = (m * x[to]).sum(-1)
    weights = jnp.exp(logits - jax.lax.stop_gradient(segment_max(logits, to, NODES))[to])
    weights /= segment_sum(weights, to, NODES)[to] + 1
    return segment_sum(m * weights[:, None], to, NODES)


def dropped_out(m, to, x):
    return segment_sum(m * jax.random.bernoulli(jax.random.key(0), 0.7, m.shape), to, NODES)


def mean(m, to, x):
    counts = segment_sum(jnp.ones(EDGES, m.dtype), to, NODES)
    return segment_sum(m, to, NODES) / jnp.maximum(counts, 1)[:, None]


AGGREGATES = {
    "sum": lambda m, to, x: segment_sum(m, to, NODES),
    "maximum": lambda m, to, x: finite(segment_max(m, to, NODES)),
    "mean": mean,
    "added in place, clipped": lambda m, to, x: x.at[to].add(m, mode="clip"),
    "minimum in place": lambda m, to, x: x.at[to].min(m),
    "tied with the initial array": lambda m, to, x: x.at[to].max(x[to] + 0 * m),
    "sum and extremes": lambda m, to, x: sum(
        finite(fn(m, to, NODES)) for fn in (segment_sum, segment_min, segment_max)
    ),
    "softmax of each feature": softmax_weighted,
    "attention": attended,
    "dropout": dropped_out,
}


def graph_case(aggregate, dtype=np.float32, around=lambda layer: layer):
    """Two layers. Edges repeat, so maxima tie, one node has none, and some are out of range."""
    ends = integers(0, NODES - 1, 2, EDGES).at[1, ::17].set(NODES + 3)

    def loss(w, x, ends):
        def layer(x, w):
            m = jnp.tanh(jnp.concatenate([x[ends[0]], x[ends[1]]], -1) @ w)
            # Equal messages get different gradients, so a wrong share among ties shows.
            scale = jnp.cos(jnp.arange(EDGES, dtype=dtype))[:, None]
            m += scale * (m - jax.lax.stop_gradient(m))
            return jnp.sin(aggregate(m, ends[1], x) / 4)

        return jnp.mean(jax.lax.scan(lambda x, w: (around(layer)(x, w), None), x, w)[0] ** 2)

    weights = normal(1, 2, 2 * D, D, dtype=dtype) / 4
    return Case(loss, weights, normal(2, NODES, D, dtype=dtype), ends)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("name", AGGREGATES)
def test_messages_exist_a_tile_at_a_time(name):
    case = graph_case(AGGREGATES[name])
    program = in_tiles(case)
    case.check(program)
    shapes = set(shapes_in(case.both_passes(program)))
    assert max(np.prod(shape) for shape in shapes if EDGES in shape) <= 2 * EDGES
    # Nothing is stacked for all tiles either, as what JAX hoists out of the scan would be.
    assert not [shape for shape in shapes if shape[1:] and shape[0] == EDGES // 16]


@pytest.mark.slow
def test_attention_of_two_heads_makes_no_whole_logits_in_a_tile():
    def loss(w, x, ends):
        q, k, v = ((x @ own).reshape(NODES, 2, -1) for own in w)
        weights = jnp.exp((q[ends[1]] * k[ends[0]]).sum(-1))
        weights /= segment_sum(weights, ends[1], NODES)[ends[1]]
        return jnp.sin(segment_sum(weights[..., None] * v[ends[0]], ends[1], NODES)).sum()

    case = Case(loss, normal(0, 3, D, D) / 4, normal(1, NODES, D), integers(2, NODES, 2, EDGES))
    program = in_tiles(case)
    case.check(program)
    assert case.widest(program) <= 2 * EDGES


@pytest.mark.slow
def test_maxima_in_half_precision_under_vmap():
    def twice(layer):
        return lambda x, w: jax.vmap(layer, (0, None))(jnp.stack([x, -x]), w)[0]

    case = graph_case(AGGREGATES["maximum"], jnp.bfloat16, twice)
    case.check(in_tiles(case), 4e-2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "bag",
    [
        lambda rows: rows.mean(1),
        lambda rows: segment_sum(rows.reshape(-1, D), jnp.arange(EDGES * 6) // 50, 25),
    ],
)
def test_an_embedding_bag(bag):
    def loss(table, _, ids):
        return jnp.sin(bag(table[ids])).sum()

    case = Case(loss, normal(0, NODES, D), (), integers(1, NODES, EDGES, 6))
    case.check(in_tiles(case))


def both_ways(a, b):
    scores, labels = a @ b.T, integers(0, COLUMNS, ROWS)
    return entropy(scores, labels).mean() + entropy(scores.T, labels[:COLUMNS]).mean()


def with_temperature(a, b):
    scores = jnp.tanh(jnp.einsum("id,jd->ij", a, b) / a[0, 0])
    return jax.nn.logsumexp(scores, 1).mean() + jnp.sin(jax.nn.logsumexp(scores.T, 1)).mean()


def diagonal(a, b):
    scores = a[:COLUMNS] @ b.T
    return -sum(jnp.diag(jax.nn.log_softmax(scores, axis)).mean() for axis in (0, 1))


def chamfer(a, b):
    distances = ((a[:, None] - b) ** 2).sum(-1)
    return distances.min(0).mean() + jnp.sqrt(distances.min(1)).mean()


def dual_softmax(a, b):
    scores = a @ b.T
    return (jnp.exp(jax.nn.log_softmax(scores, 0) + jax.nn.log_softmax(scores, 1)) * scores).sum()


PAIRWISE = {
    "contrastive": both_ways,
    "with a temperature": with_temperature,
    "diagonal": diagonal,
    "chamfer": chamfer,
    "dual softmax": dual_softmax,
    "largest of all": lambda a, b: (a @ b.T).max() ** 2,
}


def pairs_case(loss):
    """Points on a coarse grid, which repeat, so that minima and maxima tie."""
    points = [integers(n, 3, n, 3) + n / 64 for n in (ROWS, COLUMNS)]
    return Case(lambda _, points, __: loss(*points), (), points)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("name", PAIRWISE)
def test_pairs_that_are_reduced_both_ways(name):
    case = pairs_case(PAIRWISE[name])
    program = in_tiles(case, 5)
    case.check(program)
    assert case.widest(program) <= 5 * ROWS * 3


@pytest.mark.parametrize("loss", [both_ways, with_temperature])
def test_a_stage_swaps_a_matmul_instead_of_transposing_its_tiles(loss):
    (method,) = pairs_case(loss).sites[0].methods
    assert not any(x.is_a(Op.TRANSPOSE) for stage in method.stages for x in stage.region.nodes)


@pytest.mark.slow
def test_a_count_of_pairs_is_taken_in_tiles_too():
    def supervised(_, points, labels):
        is_alike = labels[:, None] == labels
        return jnp.where(is_alike, jnp.sin(points @ points.T), 0).sum() / is_alike.sum()

    case = Case(supervised, (), normal(0, ROWS, 3), integers(0, 3, ROWS))
    program = in_tiles(case, 5)
    case.check(program)
    assert case.widest(program) <= 5 * ROWS * 3


def test_values_of_two_passes_are_not_compared():
    def mutual(a, b):
        scores = a @ b.T
        is_best = (scores == scores.max(0)) & (scores == scores.max(1, keepdims=True))
        return (scores * is_best).sum()

    (site,) = pairs_case(mutual).sites
    assert not site.methods


@pytest.mark.slow
def test_the_planner_fits_a_contrastive_loss_in_less_than_its_scores():
    count = 1024
    towers, labels = [normal(i, count, D) for i in range(2)], jnp.arange(count)

    def loss(towers):
        scores = towers[0] @ towers[1].T
        return (entropy(scores, labels) + entropy(scores.T, labels)).mean()

    step = jaxckpt.jit(lambda towers: jaxckpt.grad(loss)(towers), memory=count * count)
    np.testing.assert_allclose(step(towers), jax.grad(loss)(towers), atol=1e-6)
