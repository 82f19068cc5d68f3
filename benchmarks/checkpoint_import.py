"""Measures the host memory and the time of `import_weights`, beside plain safetensors.

    python -m benchmarks.checkpoint_import

Each import runs in a new process, on four CPU devices, from a file in the page cache. Memory is
the rise of the resident set's peak, which counts mapped pages too, less the arrays that result.
"""

import argparse
import concurrent.futures
import multiprocessing
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy

from benchmarks.checkpoint_memory import extra_bytes
from jaxckpt import import_weights

SHAPE = (4096, 4096)
CASES = ("as stored", "to bfloat16", "transposed, sharded", "stacked", "safe_open and device_put")


def load(case: str, file: Path, count: int, shape: tuple[int, int]) -> Any:
    if case == "safe_open and device_put":
        with safetensors.safe_open(file, "numpy") as opened:
            return [jax.device_put(opened.get_tensor(f"h.{i}")) for i in range(count)]
    if case == "stacked":
        stack = jax.ShapeDtypeStruct((count, *shape), "float32")
        return import_weights(file, {"h": stack}, rename={"h": "h.{layer}"})
    sharding, rename = None, None
    if case == "transposed, sharded":
        sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
        rename = {"*": ("*", "in out -> out in")}
    dtype = "bfloat16" if case == "to bfloat16" else "float32"
    one = jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)
    return import_weights(file, {"h": [one] * count}, rename=rename)


def measure(case: str, folder: Path, count: int) -> str:
    jax.config.update("jax_num_cpu_devices", 4)
    load(case, folder / "small.safetensors", 1, (4, 4))
    start = time.perf_counter()
    rise, tree = extra_bytes(
        lambda: jax.block_until_ready(load(case, folder / "large.safetensors", count, SHAPE))
    )
    seconds, sizes = time.perf_counter() - start, [leaf.nbytes for leaf in jax.tree.leaves(tree)]
    extra = rise - sum(sizes)
    return (
        f"{case:26} target {sum(sizes) / 1e6:.0f} MB, largest array {max(sizes) / 1e6:.0f} MB, "
        f"extra {extra / 1e6:.0f} MB = {extra / max(sizes):.2f} of it, {seconds:.2f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--arrays", type=int, default=12, help="of 67 MB each")
    count = parser.parse_args().arrays
    values = np.random.default_rng(0).standard_normal(SHAPE, np.float32)
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        safetensors.numpy.save_file({"h.0": values[:4, :4].copy()}, folder / "small.safetensors")
        tensors = {f"h.{i}": values for i in range(count)}
        safetensors.numpy.save_file(tensors, folder / "large.safetensors")
        with concurrent.futures.ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
            for case in CASES:
                print(pool.submit(measure, case, folder, count).result(), flush=True)


if __name__ == "__main__":
    main()
