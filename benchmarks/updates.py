"""What does not depend on the batch: the update inside the backward pass, and a narrow base.

python -m benchmarks.updates [--rounds 30]
"""

import argparse
import json
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxckpt
from benchmarks.language_models import Llama
from benchmarks.timing import in_turn, mib, print_setting, print_table, stepping

MODEL = Llama(layers=24, width=256, vocabulary=512, hidden=1024, dtype=jnp.float32)
ADAMW = optax.adamw(1e-4)


def loss_fn(variables: Any, batch: Any, key: jax.Array) -> Any:
    return MODEL.apply(variables, batch)


def update_rows(length: int, rounds: int) -> list[list[Any]]:
    """The same recomputation, with the update after the backward pass and inside it."""
    tokens = jax.random.randint(jax.random.key(0), (1, length), 0, MODEL.vocabulary)
    batch = {"tokens": tokens, "targets": tokens}
    variables = jax.jit(MODEL.init)(jax.random.key(1), batch)
    weights, rows = sum(x.nbytes for x in jax.tree.leaves(variables)), []
    clipped = optax.chain(optax.clip_by_global_norm(1.0), ADAMW)
    for name, optimizer, passes in (("AdamW", ADAMW, 1), ("with global clipping", clipped, 2)):
        problem = loss_fn, optimizer, variables, batch
        after = jaxckpt.make_train_step(*problem, strategy="uniform")
        plan = json.loads(after.plan.to_json())
        plan["gradients"][0]["update"] = {"passes": passes}
        steps = after, jaxckpt.make_train_step(*problem, plan=json.dumps(plan))
        runs = {s: stepping(s, s.init(variables, jax.random.key(0)), batch) for s in steps}
        seconds = in_turn(runs, rounds)
        shares = (s.compiled.memory_analysis().temp_size_in_bytes / weights for s in steps)
        rows.append([f"{name}, {length} tokens", *shares, seconds[steps[1]] / seconds[after]])
    return rows


def lora_row(layers: int = 16, width: int = 1024) -> list[Any]:
    def linear(inputs: int, outputs: int) -> dict[str, jax.ShapeDtypeStruct]:
        shapes = {"scale": (outputs,), "a": (inputs, 8), "b": (8, outputs)}
        floats = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}
        return floats | {"codes": jax.ShapeDtypeStruct((inputs, outputs), jnp.int8)}

    def apply(w: Any, x: jax.Array) -> jax.Array:
        return x @ (w["codes"].astype(x.dtype) * w["scale"]) + x @ w["a"] @ w["b"]

    def loss_fn(model: Any, x: jax.Array, key: jax.Array) -> jax.Array:
        for up, down in model:
            x += apply(down, jax.nn.gelu(apply(up, x)))
        return jnp.mean(x**2)

    model = [(linear(width, 4 * width), linear(4 * width, width))] * layers
    problem = loss_fn, ADAMW, model, jax.ShapeDtypeStruct((1, 128, width), jnp.float32)
    options: dict[str, Any] = {"wrt": lambda path, x: 8 in x.shape}
    plain = jaxckpt.make_train_step(*problem, **options).plan.plain_peak_bytes
    try:
        memory = jaxckpt.MemoryConfig(1)
        least = jaxckpt.make_train_step(*problem, memory=memory, **options).plan.peak_bytes
    except jaxckpt.BudgetError as error:
        least = error.minimum_bytes
    return [mib(layers * 8 * width**2), mib(plain), mib(least), least / plain]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    rounds = parser.parse_args().rounds
    print_setting()
    header = ["24 scanned layers", "temporaries ÷ weights: after", "inside", "time inside ÷ after"]
    print_table(header, [row for length in (16, 128) for row in update_rows(length, rounds)])
    print_table(
        ["LoRA on int8: base, MiB", "plain peak", "minimum", "minimum ÷ plain"], [lora_row()]
    )


if __name__ == "__main__":
    main()
