"""Small models, and ways to compare them, for the tests of activations and training."""

import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx


def assert_close(actual, expected, tolerance=2e-5):
    actual, expected = jax.tree.leaves(actual), jax.tree.leaves(expected)
    assert len(actual) == len(expected) > 0
    scale = max(float(np.max(np.abs(x), initial=0)) for x in expected)
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=10 * tolerance, atol=tolerance * scale)


def normal(seed, *shape):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), jnp.float32)


def gradient_memory(loss, *args):
    """The compiler's temporaries for the gradient of `loss`."""
    compiled = jax.jit(jax.grad(loss)).lower(*args).compile()
    return compiled.memory_analysis().temp_size_in_bytes


def mlp_weights(layers, width=16, hidden=64):
    return [
        (normal(i, width, hidden) / width**0.5, normal(100 + i, hidden, width) / hidden**0.5)
        for i in range(layers)
    ]


def mlp_layer(w, x):
    return x + jnp.tanh(x @ w[0]) @ w[1]


def scoped_mlp(weights, x):
    for i, w in enumerate(weights):
        with jax.named_scope(f"layer_{i}"):
            x = mlp_layer(w, x)
    return jnp.mean(x**2)


def stacked(weights):
    return jax.tree.map(lambda *xs: jnp.stack(xs), *weights)


def scanned_mlp(weights, x):
    x, _ = jax.lax.scan(lambda x, w: (mlp_layer(w, x), None), x, weights)
    return jnp.mean(x**2)


class LinenBlock(nn.Module):
    norm: bool = True

    @nn.compact
    def __call__(self, x, train=True):
        h = nn.Dense(4 * x.shape[-1])(x)
        if self.norm:
            h = nn.BatchNorm(use_running_average=not train)(h)
        if train:
            h = nn.Dropout(0.3, deterministic=False)(h)
        return x + nn.Dense(x.shape[-1])(nn.gelu(h)) / 4


class LinenNet(nn.Module):
    block: type = LinenBlock
    depth: int = 4
    norm: bool = True

    @nn.compact
    def __call__(self, x, train=True):
        for _ in range(self.depth):
            x = self.block(self.norm)(x, train)
        return nn.Dense(1, name="head")(x)


class NnxBlock(nnx.Module):
    def __init__(self, width, rngs, norm=True, dropout=0.3):
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.norm = nnx.BatchNorm(4 * width, rngs=rngs) if norm else None
        self.dropout = nnx.Dropout(dropout, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x, train=True):
        h = self.up(x)
        if self.norm is not None:
            h = self.norm(h, use_running_average=not train)
        if train:
            h = self.dropout(h)
        return x + self.down(nnx.gelu(h)) / 4


class NnxNet(nnx.Module):
    def __init__(self, depth=4, width=8, block=NnxBlock, **options):
        rngs = nnx.Rngs(0)
        self.blocks = nnx.List([block(width, rngs, **options) for _ in range(depth)])
        self.head = nnx.Linear(width, 1, rngs=rngs)

    def __call__(self, x, train=True):
        for block in self.blocks:
            x = block(x, train)
        return self.head(x)


class TiedNet(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(11, 8, rngs=rngs)
        self.blocks = nnx.List([NnxBlock(8, rngs, norm=False, dropout=0.0) for _ in range(2)])
        self.table = self.embed.embedding

    def __call__(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return x @ self.table[...].T


def with_decisions(plan, limits=(), **decisions):
    """Returns a plan's JSON with these decisions of its first gradient, and these limits."""
    data = json.loads(plan.to_json()) | dict(limits)
    data["gradients"][0] |= decisions
    return json.dumps(data)


def decisions_of(plan):
    return json.loads(plan.to_json())["gradients"][0]
