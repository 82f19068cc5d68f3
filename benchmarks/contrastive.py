"""A two-tower contrastive model at a budget, beside a hand-written step in two passes.

python -m benchmarks.contrastive [--rounds 7]
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import jaxckpt
from benchmarks.peer import peak_of
from benchmarks.timing import in_turn, mib, print_setting, print_table, stepping

ROWS, TOKENS, WIDTH = 4096, 16, 64
CHUNKS = (32, 64, 128, 256, 512)
OPTIMIZER = optax.adamw(1e-3)


class Tower(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(3):
            x += nn.MultiHeadAttention(2)(nn.LayerNorm()(x))
            x += nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x))))
        z = nn.Dense(WIDTH)(x.mean(1))
        return z / jnp.linalg.norm(z, axis=-1, keepdims=True)


def embed(params: Any, batch: Any) -> Any:
    return jax.tree.map(Tower().apply, params, batch, is_leaf=lambda x: "params" in x)


def compare(z: Any) -> jax.Array:
    logits, pairs = 10 * z["image"] @ z["text"].T, jnp.arange(len(z["text"]))
    entropy = functools.partial(optax.softmax_cross_entropy_with_integer_labels, labels=pairs)
    return (entropy(logits) + entropy(logits.T)).mean() / 2


def loss_fn(params: Any, batch: Any, key: Any) -> jax.Array:
    return compare(embed(params, batch))


def by_hand(chunk: int) -> Callable[..., Any]:
    """GradCache: embeds without gradients, differentiates the loss, then each chunk."""

    def step(state: Any, batch: Any) -> Any:
        params, opt_state = state
        chunks = jax.tree.map(lambda x: x.reshape(-1, chunk, *x.shape[1:]), batch)
        z = jax.lax.map(lambda part: embed(params, part), chunks)
        loss, dz = jax.value_and_grad(
            lambda z: compare(jax.tree.map(lambda x: x.reshape(ROWS, -1), z))
        )(z)

        def add(total: Any, pair: Any) -> Any:
            (grads,) = jax.vjp(lambda p: embed(p, pair[0]), params)[1](pair[1])
            return optax.tree.add(total, grads), None

        grads, _ = jax.lax.scan(add, optax.tree.zeros_like(params), (chunks, dz))
        updates, opt_state = OPTIMIZER.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), loss

    return jax.jit(step, donate_argnums=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    print_setting()
    keys = dict(zip(("image", "text"), jax.random.split(jax.random.key(0)), strict=True))
    batch = {name: jax.random.normal(key, (ROWS, TOKENS, WIDTH)) for name, key in keys.items()}
    params = {name: Tower().init(key, batch[name][:1]) for name, key in keys.items()}
    problem = (loss_fn, OPTIMIZER, params, batch)
    plain = jaxckpt.make_train_step(*problem).plan.peak_bytes
    step = jaxckpt.make_train_step(*problem, memory=jaxckpt.MemoryConfig(plain // 8))
    ours = f"ours, tiles of {step.plan.settings.max_batch_size}"
    peaks = {ours: step.plan.peak_bytes}
    rivals = {ours: stepping(step, step.init(params, keys["text"]), batch)}
    for chunk in CHUNKS:
        state = jax.tree.map(jnp.copy, (params, OPTIMIZER.init(params)))
        compiled, name = by_hand(chunk).lower(state, batch).compile(), f"by hand, {chunk}"
        if (peak := peak_of(compiled)) <= plain // 8:
            peaks[name], rivals[name] = peak, stepping(compiled, state, batch)
    seconds = in_turn(rivals, rounds)
    best = min(time for name, time in seconds.items() if name != ours)
    rows = [[n, mib(peaks[n]), f"{peaks[n] / plain:.3f}", s, s / best] for n, s in seconds.items()]
    print(f"The plain step takes {mib(plain)} MiB. {step.plan.notes[0]}\n")
    print_table(["step", "MiB", "÷ plain", "seconds", "÷ the best by hand"], rows)


if __name__ == "__main__":
    main()
