"""LoRA on a frozen base of integers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxckpt import Loss, MemoryConfig, make_train_step
from tests import zoo

LAYERS, WIDTH = 12, 256
X = zoo.normal(0, 4, 2, WIDTH)
# On a CPU, JAX 0.10 refuses the int4 results of one compiled function in the next.
NARROWEST = "int4" if jax.__version_info__ >= (0, 12) else "int8"
WIDENED = 4 * LAYERS * WIDTH**2


def weights(dtype):
    codes = np.random.default_rng(0).integers(-7, 8, (LAYERS, WIDTH, WIDTH))
    adapter = {"a": zoo.normal(1, LAYERS, WIDTH, 2) / 9, "b": zoo.normal(2, LAYERS, 2, WIDTH) / 9}
    return {"q": jnp.asarray(codes, dtype), "scale": jnp.full((LAYERS, 1, WIDTH), 0.01)} | adapter


def widened(w):
    return w | {"q": w["q"].astype(jnp.float32) * w["scale"]}


def merged(w):
    return w | {"q": widened(w)["q"] + w["a"] @ w["b"]}


def layer(x, w):
    return x + jnp.tanh(x @ w["q"] + x @ w["a"] @ w["b"])


def in_turn(fn, layers, x):
    for i, w in enumerate(layers):
        with jax.named_scope(f"layer_{i}"):
            x = fn(x, w)
    return x


MODELS = {
    "unrolled, up front": lambda w, x: in_turn(layer, list(map(widened, w)), x),
    "scanned, up front": lambda w, x: jax.lax.scan(lambda x, w: (layer(x, w), 0), x, widened(w))[0],
    "unrolled": lambda w, x: in_turn(lambda x, w: layer(x, widened(w)), w, x),
    "unrolled, merged": lambda w, x: in_turn(layer, list(map(merged, w)), x),
    "unrolled, under remat": lambda w, x: in_turn(
        jax.checkpoint(lambda x, w: layer(x, widened(w))), w, x
    ),
    "scanned": lambda w, x: jax.lax.scan(lambda x, w: (layer(x, widened(w)), 0), x, w)[0],
}


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("name", "dtype", "size"),
    [
        *((name, "int8", None) for name in MODELS),
        ("unrolled", "int8", 2),
        ("scanned", NARROWEST, 2),
    ],
)
def test_the_base_is_widened_a_layer_at_a_time(name, dtype, size):
    w = weights(dtype)
    w = w if "scanned" in name else [{k: x[i] for k, x in w.items()} for i in range(LAYERS)]

    def loss_fn(w, x, key):
        return Loss(jnp.mean(MODELS[name](w, x) ** 2), weight=len(x))

    problem = loss_fn, optax.sgd(1.0), w, X
    options = {"wrt": lambda path, x: 2 in x.shape, "return_gradients": True}
    memory = MemoryConfig(WIDENED // 4 + WIDENED // 2)
    step = make_train_step(*problem, memory=memory, microbatch_size=size, **options)
    _, metrics = step(step.init(w, jax.random.key(0)), X)
    grads = jax.jit(jax.grad(lambda w: loss_fn(w, X, None).value, allow_int=True))(w)
    zoo.assert_close(metrics["gradients"], [g for g in jax.tree.leaves(grads) if 2 in g.shape])
    again = make_train_step(*problem, plan=step.plan.to_json(), **options).plan
    assert again.peak_bytes == step.plan.peak_bytes
    assert ("widening" in zoo.decisions_of(again)) == (name != "scanned")
