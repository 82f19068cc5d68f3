"""The programs whose plans and checkpoints a release wrote into the folder with its name.

They use public names only, and must not change.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxckpt


def normal(seed, *shape):
    return np.random.RandomState(seed).normal(size=shape).astype(np.float32)


KEY = jax.random.key(0)
STACK = {"up": normal(0, 4, 16, 64) / 4, "down": normal(1, 4, 64, 16) / 8}
BATCH = normal(2, 6, 128, 16)
WIDE, ROWS = {"w": normal(3, 32, 128) / 6}, normal(4, 8, 32)


def layer(x, w):
    return x + jax.nn.gelu(jax.nn.standardize(x) @ w["up"]) @ w["down"], None


def unrolled(weights, x, key):
    for i in range(4):
        with jax.named_scope(f"layer_{i}"):
            x, _ = layer(x, {name: w[i] for name, w in weights.items()})
    return jaxckpt.Loss(jnp.mean(x**2), weight=len(x))


def scanned(weights, x, key):
    return jaxckpt.Loss(jnp.mean(jax.lax.scan(layer, x, weights)[0] ** 2), weight=len(x))


def angled(weights, x, key):
    return unrolled(weights, jnp.sin(x @ weights["up"][0])[..., :16], key)


# The loss, the arguments that a stored plan needs too, and those that it replaces.
PLANNED = {
    "unrolled": (unrolled, {}, {"memory": jaxckpt.MemoryConfig("1.5MB"), "microbatch_size": 4}),
    "scanned": (scanned, {}, {"strategy": jaxckpt.Uniform(3, nested=True, policy="dots_saveable")}),
    "half": (
        unrolled,
        {"precision": "bfloat16"},
        {"memory": jaxckpt.MemoryConfig("2.4MB"), "microbatch_size": 6},
    ),
    "angled": (angled, {"precision": "bfloat16"}, {"strategy": "uniform", "microbatch_size": 3}),
}


def planned(name, plan=None):
    loss_fn, options, pins = PLANNED[name]
    options = options | (pins if plan is None else {"plan": plan})
    return jaxckpt.make_train_step(loss_fn, optax.sgd(1.0), STACK, BATCH, **options)


def stateful():
    """A step with an open window of gradients, 8-bit moments and a loss scale."""
    optimizer = jaxckpt.accumulate(jaxckpt.compress_state(optax.adam(1e-2)), every=2)
    return jaxckpt.make_train_step(
        lambda w, x, key: jnp.mean((x @ w["w"]) ** 2), optimizer, WIDE, ROWS, precision="float16"
    )
