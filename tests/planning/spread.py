"""A small language model and its step, written for one device."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType

WIDTH, HEADS, LAYERS, VOCABULARY = 32, 4, 3, 96
OPTIMIZER = optax.sgd(0.1, momentum=0.9)


def mesh_of(shape=(4,), kind=AxisType.Auto):
    names = ("data", "model")[: len(shape)]
    devices = jax.devices()[: np.prod(shape)]
    return jax.make_mesh(shape, names, (kind,) * len(shape), devices=devices)


def weights(width=WIDTH):
    shapes = {"qkv": (width, 3 * width), "up": (width, 4 * width), "down": (4 * width, width)}
    draw = np.random.default_rng(0).normal
    layers = {k: draw(0, x[0] ** -0.5, (LAYERS, *x)).astype("f") for k, x in shapes.items()}
    table = draw(0, 0.3, (VOCABULARY, width)).astype("f")
    return jax.tree.map(jnp.asarray, {"table": table, "layers": layers})


def text(rows, length, seed=0):
    return np.random.default_rng(seed).integers(0, VOCABULARY, (rows, length + 1), np.int32)


def loss_fn(params, tokens, key):
    def layer(x, given):
        w, key = given
        q, k, v = (y.reshape(*x.shape[:2], HEADS, -1) for y in jnp.split(x @ w["qkv"], 3, -1))
        x += 0.3 * jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)
        hidden = jax.nn.relu(x @ w["up"])
        return x + 0.3 * (hidden * jax.random.bernoulli(key, 0.9, hidden.shape)) @ w["down"], None

    x = params["table"][tokens[:, :-1]]
    x, _ = jax.lax.scan(layer, x, (params["layers"], jax.random.split(key, LAYERS)))
    logits = x @ params["table"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def first_state(optimizer=OPTIMIZER, width=WIDTH):
    params = weights(width)
    return params, optimizer.init(params)


def step_with(value_and_grad, optimizer=OPTIMIZER, loss=loss_fn):
    def step(state, tokens, key):
        value, grads = value_and_grad(loss)(state[0], tokens, key)
        changes, opt_state = optimizer.update(grads, state[1], state[0])
        return (optax.apply_updates(state[0], changes), opt_state), value

    return step


def trained(step, state, batches):
    """Returns the state after a step on each batch, and the losses."""
    losses = []
    for i, batch in enumerate(batches):
        state, loss = step(state, batch, jax.random.key(i))
        losses.append(loss)
    return state, losses


def assert_close(found, expected):
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(x, y, rtol=2e-4, atol=2e-6)
