"""A plan's peak beside the memory that running it really takes, each in a process of its own.

On a CPU that is the rise in the process's peak resident size, read from Linux's /proc.
"""

import concurrent.futures
import ctypes
import gc
import multiprocessing
import pathlib
import re
from typing import Any

import jax

import jaxckpt
from benchmarks import peer
from benchmarks.models import BASELINES, CASES, loss_of
from benchmarks.timing import mib, print_setting, print_table, stepping

BUDGETS = (("gpt", "0"), ("gpt", "120MiB"), ("gpt-long", "150MiB"), ("resnet", "60MiB"))


def status(field: str) -> int:
    text = pathlib.Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", text)[0])


def measure(name: str, budget: str) -> list[Any]:
    case = CASES[name]
    (variables, _), batch = peer.initial_state(case, BASELINES[0]), case.batch()
    memory = jaxckpt.MemoryConfig(budget)
    step = jaxckpt.make_train_step(
        loss_of(case.model), peer.OPTIMIZER, variables, batch, memory=memory
    )
    state = jax.block_until_ready(step.init(variables, jax.random.key(0)))
    held = step.compiled.memory_analysis().argument_size_in_bytes
    run = stepping(step, state, batch)
    del variables, _, state
    gc.collect()
    device = jax.devices()[0]
    if device.platform == "cpu":
        ctypes.CDLL(None).malloc_trim(0)
        pathlib.Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        baseline = status("VmRSS") - held
    for _ in range(3):
        jax.block_until_ready(run())
    if device.platform == "cpu":
        real = status("VmHWM") - baseline
    else:
        real = device.memory_stats()["peak_bytes_in_use"]
    planned = step.plan.peak_bytes
    return [
        name,
        mib(memory.max_memory_bytes) if budget != "0" else "none",
        mib(planned),
        mib(real),
        real / planned,
    ]


def main() -> None:
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        rows = list(pool.map(measure, *zip(*BUDGETS, strict=True)))
    print_setting()  # Only now, as it claims the device.
    print_table(["model", "budget, MiB", "planned, MiB", "real, MiB", "real ÷ planned"], rows)


if __name__ == "__main__":
    main()
