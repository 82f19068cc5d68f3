"""A Llama-shaped model in linen, with its layers under one scan. The defaults have 6.7B weights."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec

Linear = functools.partial(nn.Dense, use_bias=False)


def by_rows(x: jax.Array) -> jax.Array:
    return jax.lax.with_sharding_constraint(x, PartitionSpec("data"))


def rotary(x: jax.Array) -> jax.Array:
    pairs = x.shape[-1] // 2
    turns = jnp.outer(jnp.arange(x.shape[1]), 1e4 ** -(jnp.arange(pairs) / pairs))[:, None]
    first, second = jnp.split(x, 2, axis=-1)
    turned = jnp.concatenate([-second, first], axis=-1)
    return x * jnp.tile(jnp.cos(turns), 2) + turned * jnp.tile(jnp.sin(turns), 2)


class Decoder(nn.Module):
    heads: int
    hidden: int

    @nn.compact
    def __call__(self, x: jax.Array, _: None) -> tuple[jax.Array, None]:
        width, h = x.shape[-1], nn.RMSNorm()(x)
        q, k, v = (
            by_rows(Linear(width, name=name)(h)).reshape(*x.shape[:2], self.heads, -1)
            for name in ("query", "key", "value")
        )
        causal = nn.make_causal_mask(x[:1, :, 0], dtype=bool)
        mixed = nn.dot_product_attention(rotary(q), rotary(k), v, mask=causal)
        x = by_rows(x + Linear(width, name="out")(mixed.reshape(x.shape)))
        h = nn.RMSNorm()(x)
        gate, up = (by_rows(Linear(self.hidden, name=name)(h)) for name in ("gate", "up"))
        return by_rows(x + Linear(width, name="down")(nn.silu(gate) * up)), None


class Llama(nn.Module):
    layers: int = 32
    width: int = 4096
    heads: int = 32
    hidden: int = 11008
    vocabulary: int = 32000

    @nn.compact
    def __call__(self, batch: dict[str, jax.Array]) -> jax.Array:
        x = by_rows(nn.Embed(self.vocabulary, self.width)(batch["tokens"]))
        stack = nn.scan(
            Decoder, variable_axes={"params": 0}, split_rngs={"params": True}, length=self.layers
        )
        x, _ = stack(self.heads, self.hidden, name="layers")(x, None)
        logits = by_rows(Linear(self.vocabulary, name="head")(nn.RMSNorm()(x)))
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"]).mean()
