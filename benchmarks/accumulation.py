"""`accumulate` beside `optax.MultiSteps`, and our microbatch loop beside `optax.microbatch`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxckpt
from benchmarks.models import GPT
from benchmarks.timing import in_turn, mib, print_setting, print_table, stepping

EVERY = 8
MODEL = GPT(layers=4)


def loss_fn(variables: Any, batch: Any, key: Any = None) -> jax.Array:
    return MODEL.apply(variables, batch)


def text(rows: int, length: int) -> dict[str, jax.Array]:
    tokens = jax.random.randint(jax.random.key(0), (rows, length), 0, MODEL.vocabulary)
    return {"tokens": tokens, "targets": tokens}


def temporaries(compiled: Any) -> int:
    return compiled.memory_analysis().temp_size_in_bytes


def compare(name: str, rivals: dict[str, tuple[Any, Callable[[], Any]]], count: int) -> list[Any]:
    seconds = in_turn({key: run for key, (_, run) in rivals.items()}, 20)
    ours, peer = (seconds[key] / count * 1e3 for key in ("ours", "peer"))
    return [name, ours, peer, ours / peer, *(mib(temporaries(rivals[k][0])) for k in seconds)]


def microstep_row(name: str, gradient: Callable[..., Any], variables: Any, given: Any) -> list[Any]:
    def rival(tx: Any) -> tuple[Any, Callable[[], Any]]:
        def microstep(state: Any, given: Any) -> Any:
            params, opt_state = state
            updates, opt_state = tx.update(gradient(params, given), opt_state, params)
            return (optax.apply_updates(params, updates), opt_state), None

        state = jax.tree.map(jnp.copy, (variables, tx.init(variables)))
        compiled = jax.jit(microstep, donate_argnums=0).lower(state, given).compile()
        return compiled, stepping(compiled, state, given, EVERY)

    adamw = optax.adamw(1e-4)
    ours, peer = jaxckpt.accumulate(adamw, EVERY), optax.MultiSteps(adamw, EVERY)
    return compare(name, {"ours": rival(ours), "peer": rival(peer)}, EVERY)


def loop_row(variables: Any, batch: Any, size: int) -> list[Any]:
    ours = jaxckpt.microbatch_value_and_grad(loss_fn, microbatch_size=size)
    mean = optax.microbatching.AccumulationType.MEAN
    peer = optax.microbatch(
        jax.value_and_grad(loss_fn), argnums=1, microbatch_size=size, accumulator=mean
    )

    def rival(fn: Callable[..., Any]) -> tuple[Any, Callable[[], Any]]:
        compiled = jax.jit(fn).lower(variables, batch, None).compile()
        return compiled, lambda: compiled(variables, batch, None)

    name = f"{len(batch['tokens'])} rows in microbatches of {size}"
    return compare(name, {"ours": rival(ours), "peer": rival(peer)}, 1)


def main() -> None:
    print_setting()
    batch = text(16, 64)
    variables = jax.jit(MODEL.init)(jax.random.key(0), batch)
    columns = ["ours, ms", "peer, ms", "ratio", "our temporaries, MiB", "peer's, MiB"]
    gradients = jax.jit(jax.grad(loss_fn))(variables, batch)
    rows = [
        microstep_row("given gradients", lambda _, given: given, variables, gradients),
        microstep_row("with the gradient of 64 tokens", jax.grad(loss_fn), variables, text(1, 64)),
    ]
    print_table(["microstep against optax.MultiSteps", *columns], rows)
    rows = [loop_row(variables, batch, size) for size in (1, 4)]
    print_table(["loop against optax.microbatch", *columns], rows)


if __name__ == "__main__":
    main()
