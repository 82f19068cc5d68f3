"""The axis analysis against brute force."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from benchmarks.models import CASES
from jaxckpt.ir.axes.analysis import analyse
from jaxckpt.ir.axes.states import SUM, Mapped, Mixed, Unknown
from jaxckpt.ir.axes.tiles import Tile, run_tile
from jaxckpt.ir.flow import downstream
from jaxckpt.ir.program import trace
from tests import zoo

N = 4
KEY = jax.random.key(0)
W = np.asarray(zoo.normal(9, N, N))
LABELS = np.array([2, 0, 3, 3])


def scanned(x, y, axis):
    def cell(h, row):
        return jnp.tanh(h + row), h * row

    return lax.scan(cell, jnp.zeros((N, N)), jnp.moveaxis(x, axis, 0))[1]


# Each takes two cubes and an axis, and gives a cube. No size tells the axes apart.
OPERATIONS = {
    "pointwise": lambda x, y, a: jax.nn.relu(x) * jnp.tanh(y) + jnp.where(x > y, x, 1.0),
    "transpose": lambda x, y, a: jnp.moveaxis(x, a, 0),
    "product": lambda x, y, a: jnp.moveaxis(jnp.tensordot(W, x, (1, a)), 0, a),
    "batched product": lambda x, y, a: jax.vmap(jnp.matmul, a, a)(x, y),
    "softmax": lambda x, y, a: jax.nn.softmax(x, a),
    "sum": lambda x, y, a: jnp.broadcast_to(x.sum(a, keepdims=True) / 2 + 1, x.shape),
    "max": lambda x, y, a: y * x.max(a, keepdims=True),
    "argmax": lambda x, y, a: y + x.argmax(a, keepdims=True),
    "cumsum": lambda x, y, a: x.cumsum(a),
    "sort": lambda x, y, a: jnp.sort(x, a),
    "top": lambda x, y, a: y + lax.top_k(x, 2)[0][..., 1:],
    "flip": lambda x, y, a: jnp.flip(x, a),
    "roll": lambda x, y, a: jnp.roll(x, 1, a),
    "shift": lambda x, y, a: lax.pad(
        x, 0.0, [(1, -1, 0) if d == a else (0, 0, 0) for d in range(3)]
    ),
    "flatten": lambda x, y, a: jnp.tanh(jnp.moveaxis(x, a, 1).reshape(-1, N) @ W).reshape(x.shape),
    "regroup": lambda x, y, a: x.reshape(2, -1, 2 ** (a + 1)).swapaxes(0, 2).reshape(x.shape),
    "join": lambda x, y, a: jnp.subtract(*jnp.split(jnp.tanh(jnp.concatenate([x, y], a)), 2, a)),
    "halves": lambda x, y, a: lax.slice_in_dim(jnp.concatenate([x, y], a), a + 2, a + 6, axis=a),
    "every other": lambda x, y, a: lax.slice_in_dim(jnp.repeat(x, 2, a), 1, 8, 2, a),
    "tile": lambda x, y, a: lax.slice_in_dim(
        jnp.tile(x, [1 + (d == a) for d in range(3)]), 4, 8, axis=a
    ),
    "stack": lambda x, y, a: jnp.unstack(jnp.stack([x, y], a) ** 2, axis=a)[1],
    "take": lambda x, y, a: jnp.take(x, LABELS, a),
    "take along": lambda x, y, a: jnp.take_along_axis(x, (y > 0).astype(int), a),
    "lookup": lambda x, y, a: jnp.asarray(W[0])[(x > 0).astype(int)] * x,
    "pick": lambda x, y, a: y + x[jnp.arange(N), (y[:, 0, 0] > 0).astype(int)][:, None],
    "put": lambda x, y, a: x.at[jnp.arange(N), LABELS].add(y[:, a]),
    "segments": lambda x, y, a: jax.ops.segment_sum(x, LABELS, N),
    "update": lambda x, y, a: lax.dynamic_update_slice_in_dim(
        x, lax.dynamic_slice_in_dim(y, 1, 2, a), 2, a
    ),
    "convolution": lambda x, y, a: lax.conv(x, np.stack([W, -W, W.T], -1), (1,), "SAME"),
    "pool": lambda x, y, a: lax.reduce_window(
        x, -np.inf, lax.max, [1 + (d == a) for d in range(3)], (1,) * 3, "SAME"
    ),
    "fft": lambda x, y, a: jnp.fft.fft(x, axis=a).real,
    "positions": lambda x, y, a: x * lax.broadcasted_iota(jnp.float32, x.shape, a),
    "table": lambda x, y, a: x + jnp.expand_dims(W, a),
    "dropout": lambda x, y, a: x * jax.random.bernoulli(KEY, 0.7, x.shape),
    "keys": lambda x, y, a: jax.vmap(lambda k, r: r + jax.random.normal(k, r.shape), (0, a), a)(
        jax.random.split(KEY, N), x
    ),
    "scan": scanned,
    "map": lambda x, y, a: lax.map(jnp.flip, jnp.moveaxis(x, a, 0)),
    "total": lambda x, y, a: lax.scan(lambda t, r: (t + r**2, None), jnp.ones((N,) * 3), x)[0],
    "layers": lambda x, y, a: lax.scan(lambda h, _: (jnp.swapaxes(h, a, 0) + y, None), x, length=2)[
        0
    ],
    "branch": lambda x, y, a: lax.cond(W[0, a] > 0, lambda: x * y, lambda: jnp.flip(x, a)),
    "branch on data": lambda x, y, a: lax.cond(y.sum() > 0, lambda: x, lambda: -x),
    "loop": lambda x, y, a: lax.while_loop(
        lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1].cumsum(a)), (0, x)
    )[1],
    "checkpoint": lambda x, y, a: jax.checkpoint(lambda m: jnp.sin(x) * m)(
        jnp.ones(x.shape).cumsum(a)
    ),
}


def dependence(axes, v):
    """The state of a value, or `Unknown` where the analysis only guessed it."""
    state = axes.states.get(v)
    for node, match in axes.matches.items():
        if match.unknown and v in downstream(axes.program.nodes, node.outputs):
            return state if isinstance(state, Mixed) else Unknown(match.unknown)
    return state


def check(fn, axis, seed=0):
    """Changes each slice in turn, and runs whatever may be tiled in tiles. Returns the states."""
    x = zoo.normal(seed, N, N, N)
    axes = analyse(trace(fn, x), [Mapped(axis)], N)
    states = [dependence(axes, v) for v in axes.program.outputs]
    hit = np.expand_dims(np.eye(N), [d + 1 for d in range(3) if d != axis])
    inputs = np.concatenate([x[None], x + 3 * hit * zoo.normal(seed + 1, N, N, N)], dtype="float32")
    results = jax.jit(lambda xs: lax.map(fn, xs))(inputs)
    for state, (plain, *changed) in zip(states, results, strict=True):
        for i, other in enumerate(changed) if isinstance(state, Mapped | None) else ():
            moved = np.argwhere(np.asarray(other != plain))
            assert all(state and at[state.dim] // state.inner % N == i for at in moved)
    kept = [i for i, state in enumerate(states) if isinstance(state, Mapped) or state == SUM]
    part = analyse(trace(lambda x: [fn(x)[i] for i in kept], x), [Mapped(axis)], N)

    @jax.jit
    def in_tiles(x):
        totals = [jnp.zeros_like(results[i][0]) for i in kept]
        for tile in (Tile(N, 3, 1, 0), Tile(N, 1, 1, 3)):
            shares = run_tile(part, tile, [tile.cut(x, Mapped(axis))])
            triples = zip(totals, shares, part.wanted, strict=True)
            totals = [t + s if how == SUM else tile.paste(t, s, how) for t, s, how in triples]
        return totals

    if kept:
        zoo.assert_close(in_tiles(x), [results[i][0] for i in kept])
    return states


@pytest.mark.parametrize("name", OPERATIONS)
def test_each_operation_along_each_axis(name):
    states = check(lambda x: [OPERATIONS[name](x, jnp.cos(x), a) for a in range(3)], 0)
    assert not any(isinstance(state, Unknown) for state in states)
    if name not in ("branch on data", "regroup"):
        assert not all(isinstance(state, Mixed) for state in states)


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.slow_after(4)
def test_random_programs(seed):
    def program(x):
        random, values = np.random.default_rng(seed), [x, jnp.sin(x)]
        for _ in range(8):
            operands = (values[i] for i in random.integers(len(values), size=2))
            operation = OPERATIONS[random.choice(list(OPERATIONS))]
            values.append(operation(*operands, int(random.integers(3))))
        return values[2:]

    check(program, seed % 3, seed)


def state_of(fn, *shape, length=None, inner=1):
    axes = analyse(
        trace(lambda x: [fn(x)], jnp.zeros(shape)), [Mapped(0, inner)], length or shape[0]
    )
    return dependence(axes, axes.program.outputs[0])


def test_groups_are_found_and_then_carried():
    def centred(x):
        return (x.reshape(-1, 4) - x.reshape(-1, 4).mean(1, keepdims=True)).ravel()

    assert state_of(centred, 24).group == 4
    assert state_of(centred, 24, length=6, inner=4) == Mapped(0, 4)


def test_a_backward_rule_counts():
    def with_backward(rule):
        fn = jax.custom_vjp(lambda x: x)
        fn.defvjp(lambda x: (x, None), lambda _, g: (rule(g),))
        return fn

    assert state_of(with_backward(lambda g: g.clip(-1, 1)), 4, 3) == Mapped(0)
    assert isinstance(state_of(with_backward(lambda g: g / jnp.linalg.norm(g)), 4, 3), Mixed)
    assert isinstance(state_of(lambda x: x * with_backward(jnp.sign)(jnp.ones(3)), 4, 3), Mixed)
    assert state_of(lambda x: x * with_backward(jnp.negative)(jnp.ones(3)), 4, 3) == Mapped(0)


def test_what_has_no_rule_is_unknown():
    def called(x):
        return jnp.tanh(jax.pure_callback(np.sort, jax.ShapeDtypeStruct(x.shape, x.dtype), x))

    assert isinstance(state_of(called, 4, 3), Unknown)


LAYERS = {
    "dense": nn.DenseGeneral((2, 3)),
    "convolution": nn.Conv(4, (3,), feature_group_count=2, padding="CIRCULAR"),
    "local": nn.ConvLocal(4, (3,)),
    "transposed": nn.ConvTranspose(4, (3,), (2,)),
    "attention": nn.MultiHeadAttention(2, dropout_rate=0.1, deterministic=False),
    "layer norm": nn.LayerNorm(),
    "rms norm": nn.RMSNorm(),
    "group norm": nn.GroupNorm(2),
    "instance norm": nn.InstanceNorm(),
    "running norm": nn.BatchNorm(use_running_average=True),
    "weight norm": nn.WeightNorm(nn.Dense(3)),
    "dropout": nn.Dropout(0.5, deterministic=False),
    "lstm": nn.Bidirectional(nn.RNN(nn.OptimizedLSTMCell(3)), nn.RNN(nn.GRUCell(3))),
    "prelu": nn.PReLU(),
    "embed": nn.Sequential([lambda x: x.astype(int), nn.Embed(5, 3)]),
    "pools": nn.Sequential([lambda x: nn.max_pool(nn.avg_pool(x, (2,)), (2,))]),
    "activations": nn.Sequential([nn.gelu, nn.silu, nn.elu, nn.softplus, nn.glu, nn.log_softmax]),
}


@pytest.mark.parametrize("name", LAYERS)
def test_flaxs_layers_carry_their_rows(name):
    x, rngs = jnp.zeros((6, 5, 4)), {"params": KEY, "dropout": KEY}
    variables = jax.eval_shape(LAYERS[name].init, rngs, x)
    program = trace(lambda x, v: [LAYERS[name].apply(v, x, rngs=rngs)], x, variables)
    axes = analyse(program, [Mapped(0), *[None] * (len(program.inputs) - 1)], 6)
    assert dependence(axes, program.outputs[0]) == Mapped(0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt", "gpt-scanned", "vit", "resnet", "unet"])
def test_the_benchmark_models_are_known(name):
    case = CASES[name]
    batch = jax.eval_shape(case.batch)
    variables = jax.eval_shape(case.model.init, KEY, batch)
    program = trace(lambda b, v: [case.model.apply(v, b, mutable=True)[0]], batch, variables)
    seeds = [Mapped(0) if i < len(batch) else None for i in range(len(program.inputs))]
    axes = analyse(program, seeds, case.batch_size)
    assert axes.unknown is None
    assert (axes.wanted == [SUM]) == (name != "resnet")
