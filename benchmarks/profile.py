"""Checks `jaxckpt.profile` against the compiler on the benchmark models, each with AdamW.

python -m benchmarks.profile [--models gpt,vit] [--planned]
python -m benchmarks.profile --target h100 [--models gpt2,llama-1b] [--planned]

Without a target it takes the models of `benchmarks.models`, and with one those of `workloads`.
Times are the process's, with JAX's caches cleared: of a profile, and of tracing, lowering and
compiling the same step plainly. `--planned` profiles each step under half of its plain peak.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import optax
from jax.sharding import NamedSharding, PartitionSpec

import jaxckpt
from benchmarks import models, peer, workloads
from benchmarks.accelerators import print_row
from jaxckpt.buffers.memory import Buffer
from jaxckpt.buffers.sources import Author, author_of
from jaxckpt.devices.targets import prepare_for_absent_hardware
from jaxckpt.planning.compile import peak_of
from jaxckpt.problem.xla_options import compiler_options
from jaxckpt.sizes import format_size

COLUMNS = [
    "model",
    "peak",
    "buffers and padding ÷ the compiler's total",
    "padding",
    "temporaries with a user's line, at the peak",
    "through the step",
    "profile ÷ compile",
]


def step_of(model: Any) -> Callable[..., Any]:
    def step(params: Any, rest: Any, opt_state: Any, batch: Any) -> Any:
        def loss(params: Any) -> Any:
            return model.apply({"params": params, **rest}, batch, mutable=list(rest))

        (value, updated), grads = jaxckpt.value_and_grad(loss, has_aux=True)(params)
        updates, opt_state = peer.OPTIMIZER.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), updated, opt_state, value

    return step


def timed(fn: Callable[[], Any]) -> tuple[Any, float]:
    jax.clear_caches()
    start = time.process_time()
    return fn(), time.process_time() - start


def share_with_line(buffers: Sequence[Buffer]) -> str:
    temporaries = [x for x in buffers if x.is_temporary]
    known = (x for x in temporaries if x.source and author_of(x.source.file) == Author.USER)
    return f"{sum(x.nbytes for x in known) / sum(x.nbytes for x in temporaries):.1%}"


def row(name: str, target: str | None, *, planned: bool) -> list[str]:
    if target:
        model, batch, _ = (workloads.WORKLOADS | workloads.SMALL)[name]
    else:
        model, batch = models.CASES[name].model, jax.eval_shape(models.CASES[name].batch)
    rest = jax.eval_shape(model.init, jax.random.key(0), batch)
    params = rest.pop("params")
    args = jax.eval_shape(
        lambda *xs: xs, params, rest, jax.eval_shape(peer.OPTIMIZER.init, params), batch
    )
    step, placed, options = jax.jit(step_of(model), donate_argnums=(0, 1, 2)), args, {}
    if target:
        sharding = NamedSharding(jaxckpt.target_mesh(target), PartitionSpec())
        placed = jax.tree.map(lambda x: x.update(sharding=sharding), args)
        options = compiler_options(sharding.mesh.devices.flat[0].platform, attached=False)
    compiled, plain = timed(lambda: step.lower(*placed).compile(options))
    if planned:
        memory = peak_of(compiled) // 2
        step = jaxckpt.jit(step_of(model), memory=memory, target=target, donate_argnums=(0, 1, 2))
    report, seconds = timed(lambda: jaxckpt.profile(step, *args, target=target))
    total = sum(x.nbytes for x in report.at_peak) + report.padding_bytes
    return [
        name,
        format_size(report.peak_bytes),
        f"{total / peak_of(step.compiled if planned else compiled):.4f}",
        f"{report.padding_bytes / total:.1%}",
        share_with_line(report.at_peak),
        share_with_line(report.memory.buffers),
        "" if planned else f"{seconds:.1f} s ÷ {plain:.1f} s = {seconds / plain:.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target")
    parser.add_argument("--models", help="names with commas between them; default: all")
    parser.add_argument("--planned", action="store_true")
    arguments = parser.parse_args()
    target = arguments.target
    if target:
        prepare_for_absent_hardware()
    # Neither side is to pay for imports or for starting the compiler.
    jaxckpt.profile(lambda x: x @ x, jax.ShapeDtypeStruct((64, 64), "float32"), target=target)
    known = workloads.WORKLOADS if target else models.CASES
    print_row(*COLUMNS, header=True)
    for name in arguments.models.split(",") if arguments.models else known:
        print_row(*row(name, target, planned=arguments.planned))


if __name__ == "__main__":
    main()
