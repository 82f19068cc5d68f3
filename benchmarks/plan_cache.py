"""Times a new process's first step with warm caches, under `jax.jit` and under `jaxckpt.jit`.

python -m benchmarks.plan_cache [--rounds 5]

Each start is a process of its own, and the two take turns. The clock runs from the first call to
its result, so it covers tracing, lowering, loading the executable and one step.
"""

import argparse
import statistics
import tempfile
import time

import jax
import jax.numpy as jnp
import numpy as np

import jaxckpt
from benchmarks import peer
from benchmarks.accelerators import apart, print_row
from benchmarks.cards import step_of
from benchmarks.language_models import GPT2, Llama
from benchmarks.timing import print_setting

# Each model with a budget that is well below its plain peak.
MODELS = {
    "GPT-2's shape, 12 unrolled layers": (GPT2(jnp.float32, width=128, vocabulary=4096), "90MiB"),
    "Llama's shape, 12 scanned layers": (
        Llama(jnp.float32, layers=12, width=256, vocabulary=4096, hidden=512),
        "250MiB",
    ),
}


def first_step_seconds(name: str, folder: str, planned: bool) -> float:
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    model, budget = MODELS[name]
    batch = dict.fromkeys(("tokens", "targets"), np.zeros((4, 256), np.int32))
    weights = jax.eval_shape(model.init, jax.random.key(0), batch)
    state = weights, jax.eval_shape(peer.OPTIMIZER.init, weights)
    state = jax.tree.map(lambda x: jax.device_put(np.zeros(x.shape, x.dtype)), state)
    if planned:
        step = jaxckpt.jit(step_of(model.apply, jaxckpt), memory=budget, donate_argnums=0)
    else:
        step = jax.jit(step_of(model.apply, jax), donate_argnums=0)
    start = time.perf_counter()
    jax.block_until_ready(step(state, batch))
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    print_setting()
    print_row("model", "cold: jax.jit, ours, s", "warm: jax.jit, ours, s", "ratio", header=True)
    for name in MODELS:
        with tempfile.TemporaryDirectory() as folder:
            cold, *warm = (
                [apart(first_step_seconds, name, folder, planned) for planned in (False, True)]
                for _ in range(1 + rounds)
            )
        medians = map(statistics.median, zip(*warm, strict=True))
        ratio = statistics.median(ours / theirs for theirs, ours in warm)
        cells = (", ".join(f"{x:.1f}" for x in pair) for pair in (cold, medians))
        print_row(name, *cells, f"{ratio:.2f}")


if __name__ == "__main__":
    main()
