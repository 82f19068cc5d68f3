"""Runs random steps, and prints those that differ from `jax.jit` and how often each rewrite ran.

python -m benchmarks.differential 0 2000        # the seeds from 0 to 1999
python -m benchmarks.differential 17 18 --set mask='"causal"'
python -m benchmarks.differential 0 200 --mesh 8  # the planner shards over 8 CPU devices
python -m benchmarks.differential 0 200 --kinds   # graphs, experts, volumes, sets, recurrences
"""

import argparse
import collections
import json
import os
import sys
import tempfile
import time
import traceback
from typing import Any

import jax

from benchmarks.differential import compare, kinds, meshes
from benchmarks.differential.grammar import Step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("start", type=int)
    parser.add_argument("stop", type=int)
    parser.add_argument(
        "--minutes", type=float, default=float("inf"), help="stop early after so many"
    )
    parser.add_argument("--set", nargs="*", default=[], metavar="CHOICE=JSON", help="fix choices")
    parser.add_argument("--mesh", type=int, choices=(4, 8), help="shard over so many devices")
    parser.add_argument("--kinds", action="store_true", help="models that are no transformers")
    arguments = parser.parse_args()
    if arguments.kinds and arguments.mesh:
        parser.error("--kinds runs on one device, so leave out --mesh")
    fixed = {name: json.loads(text) for name, text in (x.split("=") for x in arguments.set)}
    os.environ["JAXCKPT_STRICT"] = "1"
    jax.config.update("jax_num_cpu_devices", arguments.mesh or 2)
    jax.config.update("jax_disable_most_optimizations", True)  # LLVM's only, which take most time.
    cache = tempfile.TemporaryDirectory()  # The least budget repeats the compiles of the refusal.
    jax.config.update("jax_compilation_cache_dir", cache.name)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    counts, end = collections.Counter[str](), time.monotonic() + 60 * arguments.minutes
    step_of: Any = meshes.step_of if arguments.mesh else Step.of
    outcome_of: Any = meshes.outcome_of if arguments.mesh else compare.outcome_of
    if arguments.kinds:
        step_of, outcome_of = kinds.step_of, kinds.outcome_of
    for seed in range(arguments.start, arguments.stop):
        step = step_of(seed, **fixed)
        try:
            outcome = outcome_of(step)
        except Exception:
            outcome = compare.Outcome([traceback.format_exc(limit=-12, chain=False)], set())
        counts.update(
            ["steps", *outcome.rewrites, *["steps that differ or crash"] * bool(outcome.faults)]
        )
        if outcome.faults:
            print(f"seed {seed}: {step.chosen}", *outcome.faults[:4], sep="\n  ", flush=True)
        jax.clear_caches()
        if time.monotonic() > end:
            break
    print(*(f"{count:6} {name}" for name, count in counts.most_common()), sep="\n")
    sys.exit(counts["steps that differ or crash"] > 0)


if __name__ == "__main__":
    main()
