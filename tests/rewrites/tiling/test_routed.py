import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxckpt.ir.evaluate import run
from jaxckpt.ir.primitives import Op
from tests.rewrites.tiling.support import Case, normal, shapes_in

# The experts have 115 places for 122 rows, and the last is never chosen, so many rows are dropped.
T, D, H, E, K, C = 61, 12, 40, 5, 2, 23


def routed(x, w, k=K):
    gates, chosen = lax.top_k(jax.nn.softmax(x @ w["router"] - 99.0 * (np.arange(E) == E - 1)), k)
    hot = jax.nn.one_hot(chosen.ravel(), E, dtype=np.int32)
    return gates, chosen, ((jnp.cumsum(hot, 0) * hot).sum(1) - 1).reshape(T, k)


def experts(rows, w):
    return jnp.tanh(rows @ w["up"] + 0.3) @ w["down"]


def dropping(x, w, fill=0):
    gates, *slots = routed(x, w)
    held = jnp.zeros((E, C, D)).at[tuple(slots)].set(x[:, None], mode="drop")
    back = experts(held, w).at[tuple(slots)].get(mode="fill", fill_value=fill)
    return jnp.einsum("tkd,tk->td", back, gates)


def masking(x, w):
    """Dropped rows are zeros that share their expert's last slot."""
    gates, chosen, places = (a.ravel() for a in routed(x, w))
    kept = (places < C)[:, None]
    rows = jnp.where(kept, jnp.repeat(x, K, 0), 0)
    held = jnp.zeros((E, C, D)).at[chosen, jnp.minimum(places, C - 1)].add(rows)
    return (experts(held, w)[chosen, places] * gates[:, None] * kept).reshape(T, K, D).sum(1)


def spare_slot(x, w):
    gates, chosen, places = routed(x, w)
    slots = jnp.where(places < C, chosen * C + places, E * C).ravel()
    held = jnp.zeros((E * C + 1, D)).at[slots].add(x[jnp.arange(T * K) // K])[:-1].reshape(E, C, D)
    out = jnp.concatenate([experts(held, w).reshape(-1, D), jnp.ones((1, D))])
    return x.at[jnp.arange(T * K) // K].add(out[slots] * gates.reshape(-1, 1))


def colliding(x, w):
    """Rows share slots, and indices are negative or out of range, with nothing to mask them."""
    gates, chosen, places = routed(x, w)
    places = places // 3 * 4 - 30
    held = jnp.full((E, C, D), 0.5).at[chosen, places].set(x[:, None])
    return (experts(held, w)[chosen, places] / (1 + gates[..., None])).sum(1)


def switch(x, w):
    gates, chosen, _ = routed(x, w, k=1)
    order, sizes = jnp.argsort(chosen[:, 0]), jnp.bincount(chosen[:, 0], length=E).astype(np.int32)
    hidden = jax.nn.silu(lax.ragged_dot(x[order], w["up"], sizes))
    return lax.ragged_dot(hidden, w["down"], sizes)[jnp.argsort(order)] * gates


def case_of(layer, scanned=False, **options):
    shapes = {"router": (D, E), "up": (E, D, H), "down": (E, H, D)}
    weights = {
        name: normal(i, *[2] * scanned, *shape) / 4
        for i, (name, shape) in enumerate(shapes.items())
    }

    def block(x, w):
        return x + layer(jnp.tanh(x), w, **options), None

    def loss(w, x, _):
        y, _ = lax.scan(block, x, w) if scanned else block(x, w)
        return (y**2).mean()

    return Case(loss, weights, normal(9, T, D))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "layer, options",
    [
        (dropping, {"fill": 0.25}),
        slow(masking, {"scanned": True}),
        slow(spare_slot, {}),
        slow(colliding, {}),
    ],
)
def test_no_buffer_of_slots_is_whole(layer, options):
    case = case_of(layer, **options)
    tiled = case.tiled("recomputed", 5, length=C)
    case.check(tiled)
    rows = [shape[:-1] for shape in shapes_in(case.both_passes(tiled)) if shape[-1:] == (D,)]
    assert not {(E, C), (E * C,), (T, K)}.intersection(rows)


@pytest.mark.slow
def test_one_pick_for_each_token_sorts_inside_its_tiles():
    case = case_of(switch)
    (site,) = (x for x in case.sites if any(n.is_a(Op.RAGGED_DOT) for n in x.region.nodes))
    assert site.region.nodes[0].is_a(Op.GATHER)
    assert any(node.is_a(Op.SPARSE) for node in site.region.nodes)
    case.check(case.tiled("recomputed", 16, length=T))


@pytest.mark.slow
def test_second_derivatives_of_one_expert_at_a_time_under_vmap():
    case = case_of(dropping)
    *weights, x = case.arrays

    def curvature(program):
        slope = jax.grad(lambda x: run(program, [*weights, x])[0])
        return jax.jit(jax.vmap(jax.grad(lambda x: (slope(x) ** 2).sum())))(jnp.stack([x, -x]))

    actual, expected = curvature(case.tiled("recomputed", 1, length=E)), curvature(case.program)
    np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())


def test_slots_that_see_each_other_keep_their_scatter_and_gather():
    def layer(x, w):
        gates, *slots = routed(x, w)
        held = jnp.zeros((E, C, D)).at[tuple(slots)].set(x[:, None])
        return (experts(jnp.cumsum(held, 1), w)[tuple(slots)] * gates[..., None]).sum(1)

    programs = [site.region.graph.program for site in case_of(layer).sites]
    assert programs and not any(node.is_a(Op.SPARSE) for x in programs for node in x.nodes)
