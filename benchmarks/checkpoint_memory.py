"""Measures the extra host memory and the time of one save, at a size and at ten times that size.

    python -m benchmarks.checkpoint_memory

Each save runs in a new process. Memory is the peak of its resident set during the save, less the
resident set before it, as Linux counts them.
"""

import argparse
import concurrent.futures
import functools
import multiprocessing
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import checkpoint_speed as speed


def resident_bytes(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def extra_bytes(work: Callable[[], Any]) -> tuple[int, Any]:
    """Returns how far the resident set rose during `work`, and its result."""
    Path("/proc/self/clear_refs").write_text("5")  # Sets the peak to the present size.
    before = resident_bytes("VmRSS")
    result = work()
    return resident_bytes("VmHWM") - before, result


def one_size(leaves: int, leaf_bytes: int, compress: bool, where: str | None) -> str:
    state = speed.random_weights(leaves, leaf_bytes)
    cells = []
    with tempfile.TemporaryDirectory(dir=where) as folder:
        small = speed.random_weights(1, 4000)
        speed.ours(Path(folder, "warm-up"), small, compress=compress, restore=False)
        save = functools.partial(speed.ours, compress=compress, restore=False)
        extra, times = extra_bytes(lambda: save(Path(folder, "run"), state))
        cells.append(f"extra {extra / 1e6:.0f} MB = {extra / (leaves * leaf_bytes):.2f} copies")
        cells.append(f"blocked {times['blocked']:.3f} s, save {times['save']:.2f} s")
    with tempfile.TemporaryDirectory(dir=where) as folder:
        raw = speed.raw(Path(folder), state)
        cells.append(f"raw copy {raw['blocked']:.3f} s, raw write and sync {raw['save']:.2f} s")
    return ", ".join(cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gigabytes", type=float, default=0.4, help="the smaller size")
    parser.add_argument("--folder", help="where to write; default: the temporary folder")
    options = parser.parse_args()
    large = round(options.gigabytes * 1e9 / speed.LEAF_BYTES)
    cases = [(large, speed.LEAF_BYTES, False), (large, speed.LEAF_BYTES, True), (2000, 4000, True)]
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        for leaves, leaf_bytes, compress in cases:
            for count in (leaves, 10 * leaves):
                result = pool.submit(one_size, count, leaf_bytes, compress, options.folder).result()
                print(f"{count} leaves of {leaf_bytes:,} B, {compress=}: {result}", flush=True)


if __name__ == "__main__":
    main()
