"""Decorates a linen block. Its parameters keep their names, so saved weights still load."""

import flax.linen as nn
import jax
import jax.numpy as jnp

import jaxckpt


class Block(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        h = nn.gelu(nn.Dense(256)(nn.LayerNorm()(x)))
        return x + nn.Dropout(0.1, deterministic=not train)(nn.Dense(64)(h))


class Model(nn.Module):
    block: type

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        for _ in range(8):
            x = self.block()(x, train)
        return jnp.mean(x**2)


x, key = jnp.ones((1024, 64)), jax.random.key(0)
variables = Model(Block).init(key, x, False)

# `@jaxckpt.remat` above the class does the same.
for name, model in ("plain", Model(Block)), ("remat", Model(jaxckpt.remat(Block))):
    gradient = jax.jit(jax.grad(model.apply), static_argnums=2)
    compiled = gradient.lower(variables, x, True, rngs={"dropout": key}).compile()
    print(f"{name}: {compiled.memory_analysis().temp_size_in_bytes / 2**20:.1f} MiB")
