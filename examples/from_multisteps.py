"""Swaps `optax.MultiSteps` for `accumulate`, which can weigh microbatches of unequal size."""

import jax
import jax.numpy as jnp
import optax

import jaxckpt


def loss_fn(w: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.mean((x @ w - 1) ** 2)


def after_one_window(tx: optax.GradientTransformation, *, weighted: bool) -> jax.Array:
    w = jnp.zeros(3)
    state = tx.init(w)
    for rows in jnp.split(x, [1, 3, 8]):
        extra = {"weight": len(rows)} if weighted else {}
        updates, state = tx.update(jax.grad(loss_fn)(w, rows), state, w, **extra)
        w = optax.apply_updates(w, updates)
    return w


x = jax.random.normal(jax.random.key(0), (16, 3))
sgd = optax.sgd(0.1)
print("MultiSteps:", after_one_window(optax.MultiSteps(sgd, 4), weighted=False))
print("accumulate:", after_one_window(jaxckpt.accumulate(sgd, 4), weighted=False))
print("weighted:  ", after_one_window(jaxckpt.accumulate(sgd, 4, "weighted_mean"), weighted=True))
print("full batch:", -0.1 * jax.grad(loss_fn)(jnp.zeros(3), x))
