import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxckpt.ir.axes import ragged
from jaxckpt.ir.primitives import Op
from jaxckpt.rewrites.tiling.graph import matmuls_in
from tests.rewrites.tiling.support import Case, normal

T, D, H, E, K = 61, 12, 10, 5, 3

SORTS = {
    "divided": lambda x, order, k: x[order // k],
    "repeated": lambda x, order, k: jnp.repeat(x, k, axis=0)[order],
    "taken": lambda x, order, k: jnp.take(jnp.repeat(x, k, axis=0), order, axis=0),
}


def by_argsort(y, order, gates):
    return jnp.einsum("tkd,tk->td", y[jnp.argsort(order)].reshape(*gates.shape, -1), gates)


def by_scatter(y, order, gates):
    rows = jnp.zeros_like(y).at[order].set(y)
    return (rows.reshape(*gates.shape, -1) * gates[..., None]).sum(1)


def by_inverse(y, order, gates):
    inverse = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)))
    rows = jnp.take(y, inverse, axis=0).reshape(1, *gates.shape, -1).astype(np.float32)
    return jnp.einsum("kbt,btkd->btd", gates.T[:, None].astype(np.float32), rows)[0].astype(y.dtype)


def by_adding(y, order, gates):
    total = jnp.zeros((len(gates), y.shape[1]), y.dtype)
    return total.at[order // gates.shape[1]].add(y * gates.ravel()[order, None])


def by_another_order(y, order, gates):
    rows = y[jnp.argsort(gates.ravel(), descending=True)] * gates.reshape(-1, 1)
    return jnp.tanh(rows).reshape(-1, *gates.shape[:1], y.shape[1]).mean(0)


def counted(chosen):
    return jnp.bincount(chosen, length=E).astype(np.int32)


def dropless(sort="divided", unsort=by_argsort, sizes=counted, k=K, gated=False, dropout=False):
    def layer(x, w):
        scores = jax.nn.softmax(x @ w["router"])
        gates, chosen = lax.top_k(scores, k)
        order, counts = jnp.argsort(chosen.ravel()), sizes(chosen.ravel())
        rows = SORTS[sort](x, order, k)
        h = jax.nn.silu(lax.ragged_dot(rows, w["up"], counts))
        if gated:
            h *= lax.ragged_dot(rows, w["gate"], counts)
        if dropout:
            h *= jax.random.bernoulli(jax.random.key(0), 0.8, h.shape)
        balance = (scores.mean(0) * counts.astype(x.dtype)).mean() / len(x)
        return x + unsort(lax.ragged_dot(h, w["down"], counts), order, gates), balance

    return layer


def case_of(layer, dtype=np.float32, scanned=False, hidden=H, x=None):
    shapes = {
        "router": (D, E),
        "up": (E, D, hidden),
        "gate": (E, D, hidden),
        "down": (E, hidden, D),
    }
    weights = {
        name: normal(i, *[2] * scanned, *shape, dtype=dtype) / 4
        for i, (name, shape) in enumerate(shapes.items())
    }

    def loss(w, x, _):
        y, balance = lax.scan(layer, x, w) if scanned else layer(jnp.tanh(x), w)
        return (y.astype(np.float32) ** 2).mean() + balance.sum().astype(np.float32)

    return Case(loss, weights, normal(9, T, D, dtype=dtype) if x is None else x)


def one_hot_sum(chosen):
    return jax.nn.one_hot(chosen, E, dtype=np.int32).sum(0)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "options",
    [
        {},
        slow({"sort": "repeated", "unsort": by_scatter, "gated": True, "k": 4}),
        slow({"sort": "taken", "unsort": by_inverse, "sizes": one_hot_sum, "k": 2}),
        slow({"unsort": by_adding, "dropout": True, "k": 4}),
        slow({"unsort": by_another_order}),
        # One group is empty, and the last rows are in none.
        slow({"sizes": lambda _: jnp.array([40, 0, 1, 70, 33])}),
    ],
)
def test_sorted_rows_run_in_tiles(options):
    case, rows = case_of(dropless(**options)), T * options.get("k", K)
    tiled = case.tiled("recomputed", 32, length=rows)
    case.check(tiled)
    assert case.widest(tiled) < rows * H < case.widest(case.program)


@pytest.mark.slow
def test_tied_scores_in_a_scan():
    case = case_of(dropless(), scanned=True, x=normal(9, T, D).at[::2].set(0))
    case.check(case.tiled("recomputed", 50, length=T * K))


@pytest.mark.slow
def test_bfloat16():
    case = case_of(dropless("repeated"), jnp.bfloat16)
    case.check(case.tiled("recomputed", 32, length=T * K), 2e-2)


@pytest.mark.slow
def test_a_nan_stays_in_its_token():
    def layer(x, w):
        y, balance = dropless()(x.at[7].set(np.nan), w)
        return jnp.delete(y, 7, axis=0), jnp.zeros_like(balance)

    case = case_of(layer)
    tiled = case.tiled("recomputed", 32, length=T * K)
    assert np.isfinite(case.results(tiled)[1][0])
    case.check(tiled)


@pytest.mark.parametrize(
    "indices",
    [
        lambda order: jnp.argsort(order) // 2,
        lambda order: jnp.argsort(order).astype(np.int8).astype(np.int32),
        lambda order: jnp.sort(order // 2),
        lambda order: jnp.zeros_like(order).at[order // 2].set(jnp.arange(len(order))),
    ],
)
def test_indices_that_may_repeat_are_not_taken_for_a_permutation(indices):
    def unsort(y, order, gates):
        return y[indices(order)].reshape(T, K, D).sum(1)

    case = case_of(dropless(unsort=unsort))
    (site,) = (site for site in case.sites if matmuls_in(site.region.nodes) > 1)
    assert any(node.is_a(Op.SPARSE) for node in site.region.nodes)  # That takes any indices.


@pytest.mark.slow
def test_a_shuffle_of_blocks_is_undone_by_whole_blocks():
    def loss(w, x, keys):
        order = jnp.arange(4 * T).reshape(T, 4)[jnp.argsort(jnp.argsort(keys))].ravel()
        return jnp.tanh(jnp.repeat(x, 4, 0)[order] @ w).sum()

    case = Case(loss, normal(0, D, H), normal(1, T, D), normal(2, T))
    case.check(case.tiled("recomputed", 4))


def copies_of_rows(case, program):
    """The most bytes that XLA takes for a `ragged_dot` in either pass."""

    def within(body):
        for node in body.nodes:
            yield ragged.dense_bytes(node, body)
            yield from (n for inner in node.expanded_bodies() for n in within(inner))

    return max(within(case.both_passes(program)))


@pytest.mark.slow
def test_one_expert_for_each_token():
    case = case_of(dropless(k=1, gated=True))
    tiled = case.tiled("recomputed", 16, length=T)
    case.check(tiled)
    assert 3 * copies_of_rows(case, tiled) < copies_of_rows(case, case.program)


@pytest.mark.slow
def test_under_vmap_each_example_has_its_own_groups():
    def layer(x, w):
        copies = jax.tree.map(lambda a: jnp.stack([a, 2 * a]), (x, w))
        return jax.vmap(dropless())(*copies)

    case = case_of(layer)
    tiled = case.tiled("recomputed", 32, length=T * K)
    case.check(tiled)
    assert 3 * copies_of_rows(case, tiled) < copies_of_rows(case, case.program)


CAPACITY = 31  # The experts have 155 places for 183 rows, so some are dropped.


def with_capacity(by_einsum):
    def layer(x, w):
        def experts(rows):
            return jax.nn.silu(rows @ w["up"]) @ w["down"]

        gates, chosen = lax.top_k(jax.nn.softmax(x @ w["router"]), K)
        hot = jax.nn.one_hot(chosen, E, dtype=np.int32)
        places = jnp.cumsum(hot.sum(1), 0) * hot.sum(1) - 1
        if by_einsum:
            dispatch = jax.nn.one_hot(places, CAPACITY)
            combine = dispatch * (gates[..., None] * hot).sum(1)[..., None]
            y = jnp.einsum("tec,ecd->td", combine, experts(jnp.einsum("tec,td->ecd", dispatch, x)))
        else:
            slots = chosen, jnp.take_along_axis(places, chosen, 1)
            rows = jnp.zeros((E, CAPACITY, D)).at[slots].set(x[:, None], mode="drop")
            y = (experts(rows).at[slots].get(mode="fill", fill_value=0) * gates[..., None]).sum(1)
        return x + y, jnp.zeros(())

    return layer


@pytest.mark.slow
@pytest.mark.parametrize("length, size", [(E, 1), (CAPACITY, 4)])
def test_a_one_hot_dispatch_is_never_whole(length, size):
    case = case_of(with_capacity(by_einsum=True))
    tiled = case.tiled("recomputed", size, length=length)
    case.check(tiled)
    assert case.widest(tiled) <= T * CAPACITY


@pytest.mark.slow
def test_experts_between_a_scatter_and_a_gather_run_in_tiles():
    case = case_of(with_capacity(by_einsum=False), hidden=40)
    tiled = case.tiled("recomputed", 8, length=CAPACITY)
    case.check(tiled)
    assert case.widest(tiled) < E * CAPACITY * 20
