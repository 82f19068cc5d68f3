"""Tiles along an axis that is sharded over four devices, against the untiled gradient."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxckpt
from tests import zoo
from tests.rewrites.tiling.support import Case, integers, normal

B, L, D, V = 2, 208, 8, 300
MOVES = re.compile("all-gather|all-to-all|collective-permute")


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["automatic", "explicit"])
def mesh(request):
    with jax.set_mesh(mesh := jax.make_mesh((2, 2), ("a", "b"), (request.param,) * 2)):
        yield mesh


def put(mesh, x, *spec):
    return jax.device_put(x, NamedSharding(mesh, P(*spec)))


def token_losses(logits, labels):
    return jax.nn.logsumexp(logits, -1) - jnp.sum(logits * jax.nn.one_hot(labels, V), -1)


def head(w, x, data):
    logits = x @ w[0]
    losses = token_losses(logits, data["labels"])
    return (losses * jnp.arange(L) / L).mean(), losses, logits.max()


def mlp_with_dropout(w, x, data):
    hidden = jnp.tanh(x @ w[0])
    y = (hidden * jax.random.bernoulli(data["key"], 0.8, hidden.shape)) @ w[1].T
    return jnp.mean(jnp.sin(y / 8)), y


def attention(w, x, data):
    keys = w[0].T
    y = jax.nn.softmax(x @ keys.T + jnp.tril(jnp.ones((L, V)))) @ w[1].T
    return jnp.mean(y**2), y


def case_on(mesh, loss, *spec):
    data = {"labels": put(mesh, integers(2, V, B, L), *spec), "key": jax.random.key(0)}
    return Case(loss, put(mesh, normal(0, 2, D, V)), put(mesh, normal(1, B, L, D), *spec), data)


def compiled(case, program):
    args = case.arrays[: case.count], case.arrays[case.count :]
    return jax.jit(case.gradient(program)).lower(*args).compile()


def assert_exact_and_lean(case, program):
    case.check(program)
    tiled, whole = compiled(case, program), compiled(case, case.program)
    assert not MOVES.search(tiled.as_text())
    assert (
        2 * tiled.memory_analysis().temp_size_in_bytes < whole.memory_analysis().temp_size_in_bytes
    )


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("loss", "form", "size", "spec"),
    [
        (head, "summed", 12, (None, ("a", "b"))),
        (head, "recomputed", 4, (None, ("a", "b"))),
        (head, "summed", 16, ("a", "b")),
        (mlp_with_dropout, "recomputed", 12, (None, ("a", "b"))),
        (mlp_with_dropout, "recomputed", 6, ("a", "b")),
        (attention, "recomputed", 12, (None, ("a", "b"))),
    ],
)
def test_each_tile_takes_its_share_of_every_shard(mesh, loss, form, size, spec):
    case = case_on(mesh, loss, *spec)
    assert_exact_and_lean(case, case.tiled(form, size, length=L))


def test_tokens_that_are_flattened_from_sharded_rows(mesh):
    def loss(w, x, labels):
        return token_losses(x.reshape(-1, D) @ w, labels.reshape(-1)).mean()

    x, labels = (put(mesh, x, ("a", "b")) for x in (normal(1, 4, L, D), integers(2, V, 4, L)))
    case = Case(loss, put(mesh, normal(0, D, V)), x, labels)
    assert_exact_and_lean(case, case.tiled("summed", 60, length=4 * L))


@pytest.mark.slow
def test_the_hidden_axis_of_a_tensor_parallel_mlp(mesh):
    typed = {"out_sharding": P()} if mesh.explicit_axes else {}

    def loss(w, x, _):
        return jnp.mean(jnp.sin(jnp.dot(jnp.tanh(x @ w[0]), w[1].T, **typed) / 8))

    weights = [put(mesh, normal(i, D, 2 * V), None, ("a", "b")) for i in range(2)]
    case = Case(loss, weights, put(mesh, normal(2, L, D)))
    assert_exact_and_lean(case, case.tiled("recomputed", 32, length=2 * V))


def test_only_sizes_that_span_the_shards_are_taken(mesh):
    (site,) = case_on(mesh, head, "a", "b").sites
    assert [size for size in range(1, 7) if site.method("summed", 1).takes([size])] == [2, 4, 6]
    # Each device holds a single row, which no tile could make smaller.
    assert {method.dim for method in site.methods} == {1}


def test_blocks_cut_sharded_queries_only_where_their_type_does_not_say_so(mesh):
    (site,) = case_on(mesh, attention, None, ("a", "b")).sites
    is_cut = any(method.lengths[0] == L for method in site.methods if method.form == "blocks")
    assert is_cut == (not mesh.explicit_axes)


@pytest.mark.slow
def test_the_planner_tiles_a_sharded_sequence(mesh):
    def loss_fn(w, batch, key):
        return token_losses(batch["x"] @ w, batch["labels"]).mean()

    w, batch = normal(0, D, V), {"x": normal(1, 1, 4096, D), "labels": integers(2, V, 1, 4096)}
    expected = jax.grad(loss_fn)(w, batch, None)
    w, batch = put(mesh, w), put(mesh, batch, None, ("a", "b"))
    memory = jaxckpt.MemoryConfig("600kB")  # One device's logits alone take 1.2 MB.
    step = jaxckpt.make_train_step(
        loss_fn, optax.sgd(1.0), w, batch, memory=memory, return_gradients=True
    )
    _, metrics = step(step.init(w, jax.random.key(0)), batch)
    zoo.assert_close(metrics["gradients"], expected)
    (region,) = step.plan.tiled
    assert np.less(region.tile, region.shape).tolist() == [False, True, False]
    assert step.plan.peak_bytes <= 600_000 and not MOVES.search(step.compiled.as_text())
