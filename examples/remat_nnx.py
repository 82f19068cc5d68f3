"""Wraps an NNX model, in a loop of your own. The wrapper shares the model's variables."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from gpt import GPT, Config

import jaxckpt

model = GPT(Config(), nnx.Rngs(0))
tokens = jnp.arange(4 * 128).reshape(4, 128) % 7

strategy = jaxckpt.MemoryBased("16MiB")
print(jaxckpt.explain(model, tokens, strategy=strategy))
model = jaxckpt.remat(model, strategy)

optimizer = nnx.Optimizer(model, optax.adamw(1e-3), wrt=nnx.Param)


@nnx.jit
def train_step(model: GPT, optimizer: nnx.Optimizer, tokens: jax.Array) -> jax.Array:
    def loss_fn(model: GPT) -> jax.Array:
        logits = model(tokens)[:, :-1]
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    loss, grads = nnx.value_and_grad(loss_fn)(model)
    optimizer.update(model, grads)
    return loss


for _ in range(5):
    print(f"loss {train_step(model, optimizer, tokens):.3f}")
