"""What may stand inside a wrapped function, and what may be put around it."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

from jaxckpt import BudgetError, MemoryBased, Uniform, explain, remat
from tests import zoo

W = [zoo.normal(i, 8, 8) / 3 for i in range(4)]
X = zoo.normal(9, 16, 8)


@jax.custom_vjp
def doubled_gradient(x):
    return jnp.sin(x)


doubled_gradient.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (2 * g * jnp.cos(x),))


def attention(h):
    q = h.reshape(1, -1, 2, 4)
    return jax.nn.dot_product_attention(q, q, q, is_causal=True).reshape(h.shape)


def counted_up(h):
    limit = lax.stop_gradient(jnp.abs(h).max())
    return h / lax.while_loop(lambda n: n < limit, lambda n: n + 1.0, 1.0)


PIECES = {
    "jit": jax.jit(lambda h: jnp.tanh(h) * h),
    "custom_vjp": doubled_gradient,
    "custom_jvp": jax.nn.relu,
    "cond": lambda h: lax.cond(h[0, 0] > 0, jnp.sin, jnp.cos, h),
    "attention": attention,
    "checkpoint": jax.checkpoint(lambda h: jnp.tanh(jnp.tanh(h))),
    "integers": lambda h: jnp.take_along_axis(h, jnp.argsort(h), -1),
    "keys": lambda h: h * jax.random.bernoulli(jax.random.key(3), 0.5, h.shape),
    "while": counted_up,
    "scan": lambda h: lax.scan(lambda c, row: (jnp.tanh(c + row),) * 2, h[0], h)[1],
}


def network(*pieces):
    def loss(weights, x):
        for i, w in enumerate(weights):
            with jax.named_scope(f"layer_{i}"):
                x = x + pieces[i % len(pieces)](x @ w) @ w.T
        return jnp.mean(x**2)

    return loss


def leanest(loss, *args, slack=1.0):
    with pytest.raises(BudgetError) as refusal:
        explain(loss, *args, strategy=MemoryBased(1))
    return MemoryBased(int(refusal.value.minimum_bytes * slack))


@pytest.mark.parametrize("piece", PIECES)
@pytest.mark.slow_after(3)
def test_gradients_through(piece):
    loss = network(PIECES[piece])
    expected = jax.jit(jax.value_and_grad(loss, (0, 1)))(W, X)
    for strategy in (Uniform(2, nested=True), leanest(loss, W, X, slack=1.2)):
        zoo.assert_close(jax.jit(jax.value_and_grad(remat(loss, strategy), (0, 1)))(W, X), expected)


AROUND = {
    "eager": jax.grad,
    "vmap": lambda f: lambda w, x: jax.vmap(jax.grad(f), (None, 0))(w, jnp.stack([x, -x])),
    "jvp": lambda f: lambda w, x: jax.jvp(f, (w, x), (w, x)),
    "forward over reverse": lambda f: lambda w, x: jax.jvp(jax.grad(f), (w, x), (w, x)),
    "reverse over reverse": lambda f: jax.grad(lambda w, x: jnp.sum(jax.grad(f, 1)(w, x) ** 2)),
}


@pytest.mark.parametrize("around", AROUND)
@pytest.mark.parametrize("form", ["loop", "scan"])
@pytest.mark.slow
def test_under(around, form):
    weights, x = zoo.mlp_weights(4), zoo.normal(0, 8, 16)
    loss, w = (
        (zoo.scoped_mlp, weights) if form == "loop" else (zoo.scanned_mlp, zoo.stacked(weights))
    )
    run = AROUND[around] if around == "eager" else lambda f: jax.jit(AROUND[around](f))
    expected = run(loss)(w, x)
    for strategy in ("sqrt", leanest(loss, w, x, slack=1.2)):
        zoo.assert_close(run(remat(loss, strategy))(w, x), expected)


@pytest.mark.parametrize("strategy", [None, "uniform", Uniform(2, nested=True)], ids=repr)
@pytest.mark.parametrize("kind", ["debug", "ordered", "io", "in cond", "in scan"])
@pytest.mark.slow_after(4)
def test_callbacks_run_once(strategy, kind):
    seen = []

    def noisy(h, _):
        jax.debug.callback(lambda: seen.append(0))
        return jnp.tanh(h), None

    def piece(h):
        if kind == "io":
            io_callback(lambda x: seen.append(x), None, lax.stop_gradient(h[0, 0]))
        elif kind == "in cond":
            return lax.cond(h[0, 0] < 1e9, lambda h: noisy(h, None)[0], jnp.sin, h)
        elif kind == "in scan":
            return lax.scan(noisy, h, length=1)[0]
        else:
            jax.debug.callback(seen.append, h[0, 0], ordered=kind == "ordered")
        return jnp.tanh(h)

    grads = jax.jit(jax.grad(remat(network(piece), strategy)))(W, X)
    jax.effects_barrier()
    assert len(seen) == len(W)
    zoo.assert_close(grads, jax.grad(network(jnp.tanh))(W, X))


def test_the_signature_and_values_that_are_not_arrays_pass_through():
    @remat
    def fn(x, axes, *, mode="sum", scale=2):
        """Adds up."""
        return {"y": x.sum(tuple(axes)) * scale, "mode": mode, "rank": x.ndim, "same": x}

    result = fn(X, np.array([0]), mode="total")
    assert (result["mode"], result["rank"], fn.__doc__) == ("total", 2, "Adds up.")
    assert list(inspect.signature(fn).parameters) == ["x", "axes", "mode", "scale"]
    zoo.assert_close((result["y"], result["same"]), (2 * X.sum(0), X))


def test_gradients_reach_values_that_the_function_closes_over():
    loss = network(jnp.tanh)
    lean = jax.grad(lambda w: remat(strategy="uniform")(lambda x: loss(w, x))(X))(W)
    zoo.assert_close(lean, jax.grad(loss)(W, X))


def random_graph(seed):
    """Layers of unequal width that read any earlier value, and share some weights."""
    rng = np.random.default_rng(seed)
    widths, steps, weights = [8], [], {}
    for _ in range(rng.integers(4, 9)):
        source, width = max(len(widths) - rng.geometric(0.7), 0), int(rng.choice([8, 24]))
        name = f"{widths[source]}x{width}.{rng.integers(2)}"
        weights[name] = zoo.normal(len(weights), widths[source], width) / widths[source] ** 0.5
        skips = [i for i, w in enumerate(widths) if w == width and rng.random() < 0.4]
        steps.append((source, name, PIECES[rng.choice(list(PIECES))], skips))
        widths.append(width)

    def loss(weights, x):
        values = [x]
        for i, (source, name, piece, skips) in enumerate(steps):
            with jax.named_scope(f"layer_{i}"):
                values.append(piece(values[source] @ weights[name]) + sum(values[j] for j in skips))
        return sum(jnp.mean(jnp.sin(v)) for v in values[:: len(values) - 1]) + values[2].mean()

    return loss, weights, rng


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(s, marks=pytest.mark.slow) for s in range(2, 16))]
)
def test_random_graphs_against_plain_grad(seed):
    loss, weights, rng = random_graph(seed)
    expected = jax.jit(jax.value_and_grad(loss, (0, 1)))(weights, X)
    uniform = Uniform(int(rng.integers(1, 4)), nested=bool(rng.integers(2)))
    for options in (
        {"strategy": uniform, "layers": "layer_*"},
        {"strategy": leanest(loss, weights, X, slack=rng.uniform(1, 1.5))},
    ):
        lean = jax.jit(jax.value_and_grad(remat(loss, **options), (0, 1)))
        zoo.assert_close(lean(weights, X), expected)
