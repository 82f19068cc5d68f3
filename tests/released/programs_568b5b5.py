"""More of the programs whose plans and checkpoints 568b5b5 wrote into the folder with its name.

They use public names only, and must not change.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxckpt
from tests.released.programs import KEY, ROWS, TABLE, TOKENS, layer, normal

DEEP = {"up": normal(7, 24, 64, 128) / 8, "down": normal(8, 24, 128, 64) / 40}
FEW_ROWS = normal(9, 4, 64)
QUANTIZED = [
    {"codes": (normal(10 + i, 64, 64) * 3).astype(np.int8), "bias": normal(30 + i, 64) / 9}
    for i in range(12)
]


def deep(weights, x, key):
    return jnp.mean(jax.lax.scan(layer, x, weights)[0] ** 2)


def dequantizing(layers, x, key):
    kernels = [w["codes"].astype(jnp.float32) / 50 for w in layers]
    for i, (kernel, w) in enumerate(zip(kernels, layers, strict=True)):
        with jax.named_scope(f"layer_{i}"):
            x = x + jnp.tanh(x @ kernel + w["bias"])
    return jnp.mean(x**2)


def predicting(table, tokens, key):
    x = table[tokens[:, :-1]]
    x = x + jnp.tanh(x @ table.T) @ table / 100
    return optax.softmax_cross_entropy_with_integer_labels(x @ table.T, tokens[:, 1:]).mean()


# The loss, the weights, the batch and the budget of each plan of `make_train_step`.
PLANNED = {
    "inside": (deep, DEEP, FEW_ROWS, "2.2MB"),
    "widening": (dequantizing, QUANTIZED, FEW_ROWS, "150kB"),
    "regions": (predicting, TABLE, TOKENS[:1], "600kB"),
}


def planned(name, plan=None):
    loss_fn, weights, batch, budget = PLANNED[name]
    options = {"plan": plan} if plan else {"memory": jaxckpt.MemoryConfig(budget)}
    return jaxckpt.make_train_step(loss_fn, optax.sgd(1.0), weights, batch, **options)


def evaluation(table, tokens):
    return predicting(table, tokens, None)


def evaluated(plan=None):
    return jaxckpt.jit(evaluation, memory=0 if plan else "400kB", plan=plan)


PRETRAINED = {"frozen": normal(50, 32, 128).astype(jnp.bfloat16) / 6}
ADAPTED = PRETRAINED | {"adapter": normal(51, 32, 128) / 60}


def fine_tune():
    """Returns a step that trains an adapter on a frozen base, with 4-bit moments, and its start."""
    step = jaxckpt.make_train_step(
        lambda w, x, key: jnp.mean((x @ (w["frozen"] + w["adapter"])) ** 2),
        jaxckpt.compress_state(optax.adam(1e-2), bits=4),
        ADAPTED,
        ROWS,
        wrt=lambda path, x: x.dtype == jnp.float32,
        return_gradients=True,
    )
    return step, step.init(ADAPTED, KEY)
