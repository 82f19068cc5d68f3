"""A U-Net with 70% fewer activations, against its plain step.

python -m benchmarks.unet [--rounds 5] [--cut 0.7]

Times are the process's CPU time, over all its threads, which other work on the machine disturbs
less than it does the clock.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any, TypeVar

import jax

import jaxckpt
from benchmarks import peer
from benchmarks.models import BASELINES, CASES, loss_of
from benchmarks.timing import mib, print_setting, print_table, stepping

T = TypeVar("T")


def timed(run: Callable[[], T]) -> tuple[T, float]:
    start = time.process_time()
    return jax.block_until_ready(run()), time.process_time() - start


def ratio(run: Callable[[], Any], plain: Callable[[], Any], rounds: int) -> float:
    """The median ratio of two steps that take turns, after a round to warm up."""
    return statistics.median([timed(run)[1] / timed(plain)[1] for _ in range(rounds + 1)][1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cut", type=float, default=0.7, help="the share of activations to save")
    arguments = parser.parse_args()
    print_setting()
    case = CASES["unet"]
    state, batch = peer.initial_state(case, BASELINES[0]), case.batch()
    plain, compiling = timed(lambda: peer.compile_step(case, BASELINES[0], case.batch_size, state))
    saved = int(arguments.cut * plain.memory_analysis().temp_size_in_bytes)
    memory = jaxckpt.MemoryConfig(peer.peak_of(plain) - saved)
    run_plain = stepping(plain, peer.copy_for(case, BASELINES[0], state), batch)
    rows = []
    for name, size in {"free": None, "whole": case.batch_size}.items():
        problem = (loss_of(case.model), peer.OPTIMIZER, state[0], batch)
        step, planning = timed(
            lambda: jaxckpt.make_train_step(*problem, memory=memory, microbatch_size=size)  # noqa: B023
        )
        plan, run = step.plan, stepping(step, step.init(state[0], jax.random.key(0)), batch)
        choice = f"{len(plan.remat.segments)} segments, {len(plan.tiled)} tiled"
        choice += f", ×{plan.settings.max_batch_size}"
        slowdown = ratio(run, run_plain, arguments.rounds)
        rows.append([name, choice, mib(plan.peak_bytes), slowdown, planning / compiling])
    print(f"The plain step takes {mib(peer.peak_of(plain))} MiB.\n")
    print_table(["batch", "plan", "MiB", "time ÷ plain", "planning ÷ one compile"], rows)


if __name__ == "__main__":
    main()
