"""`jaxckpt.jit` on steps of people's own: each minimum, and what calling and planning cost.

JAX_NUM_CPU_DEVICES=4 python -m benchmarks.jit floors
python -m benchmarks.jit calls
python -m benchmarks.jit leaves
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import jaxckpt
from benchmarks.accelerators import print_row
from benchmarks.own_steps import STEPS, Library
from benchmarks.timing import in_turn, mib, print_setting

CALLS = 100


def floors() -> None:
    print_row("step", "plain peak, MiB", "minimum, MiB", "minimum ÷ plain", header=True)
    for name, make in STEPS.items():
        unlimited, least = make(Library(0)), make(Library(1))
        plain = unlimited.step.plan_for(*unlimited.state, *unlimited.batch).peak_bytes
        try:
            floor = least.step.plan_for(*least.state, *least.batch).peak_bytes
        except jaxckpt.BudgetError as error:
            floor = error.minimum_bytes
        print_row(name, mib(plain), mib(floor), f"{floor / plain:.2f}")


def calling(lib: Library, kind: str, rows: int) -> Callable[[], Any]:
    """Steps of an MLP of 16 narrow layers, so that the call itself is much of the time."""
    rngs, x = nnx.Rngs(0), jnp.ones((rows, 64))
    model = nnx.Sequential(*(nnx.Linear(64, 64, rngs=rngs) for _ in range(16)))
    graphdef, state = nnx.split(model)
    held = [model if kind == "nnx.jit" else nnx.to_pure_dict(state)]

    def pure(w: Any, x: jax.Array) -> Any:
        grads = lib.grad(lambda w: nnx.merge(graphdef, w)(x).var())(w)
        return jax.tree.map(lambda w, g: w - 1e-3 * g, w, grads)

    def in_place(model: Any, x: jax.Array) -> None:
        _, grads = lib.value_and_grad(nnx.value_and_grad)(lambda m: m(x).var())(model)
        nnx.update(model, jax.tree.map(lambda w, g: w - 1e-3 * g, nnx.state(model), grads))

    step = lib.jit(nnx.jit)(in_place) if kind == "nnx.jit" else lib.jit(donate_argnums=0)(pure)

    def run() -> Any:
        for _ in range(CALLS):
            held[0] = step(held[0], x) or held[0]
        return jax.block_until_ready(jax.tree.leaves(held))

    return run


def calls() -> None:
    print_row("peer", "rows", "its call, µs", "ours ÷ the peer's", header=True)
    for kind in ("jax.jit", "nnx.jit"):
        for rows in (8, 256):
            seconds = in_turn({n: calling(Library(n), kind, rows) for n in (None, 0)}, 30)
            print_row(
                kind,
                rows,
                f"{seconds[None] / CALLS * 1e6:.0f}",
                f"{seconds[0] / seconds[None]:.2f}",
            )


def planning_seconds(leaves: int) -> tuple[float, float]:
    """Returns the processor time of planning a step, and of compiling it with `jax.jit`."""
    w = [jax.ShapeDtypeStruct((8,) * (2 - i % 2), jnp.float32) for i in range(leaves)]
    x = jax.ShapeDtypeStruct((16, 8), jnp.float32)

    def loss(w: Any, x: jax.Array) -> jax.Array:
        for kernel, bias in zip(w[::2], w[1::2], strict=True):
            x = jnp.tanh(x @ kernel + bias)
        return jnp.mean(x**2)

    def step_of(lib: Any) -> Any:
        return lambda w, x: jax.tree.map(jnp.subtract, w, lib.grad(loss)(w, x))

    jax.clear_caches()
    times = [time.process_time()]
    jaxckpt.jit(step_of(jaxckpt), memory="1GiB", donate_argnums=0).plan_for(w, x)
    times.append(time.process_time())
    jax.jit(step_of(jax), donate_argnums=0).lower(w, x).compile()
    return times[1] - times[0], time.process_time() - times[1]


def leaves() -> None:
    planning_seconds(20)  # The first plan of a process also pays for imports.
    few, many = planning_seconds(200), planning_seconds(2000)
    print_row("", "200 leaves, s", "2,000 leaves, s", "ratio", header=True)
    for name, a, b in zip(("jaxckpt.jit", "jax.jit"), few, many, strict=True):
        print_row(name, f"{a:.1f}", f"{b:.1f}", f"{b / a:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("floors", "calls", "leaves"))
    what = parser.parse_args().what
    print_setting()
    {"floors": floors, "calls": calls, "leaves": leaves}[what]()


if __name__ == "__main__":
    main()
