"""Kills a writer at random moments, and damages files at random, and counts what goes wrong.

    python -m benchmarks.checkpoint_faults [--kills 200] [--faults 500]

The exit code is 1 if a step was lost or unreadable, or a restore was wrong.
"""

import argparse
import collections
import multiprocessing
import multiprocessing.connection
import random
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxckpt import CheckpointConfig, Checkpointer, CheckpointError, CorruptCheckpointError

KEPT = 2


def state_at(step: int) -> dict[str, Any]:
    """Arrays that Orbax keeps in data files and others that it keeps in its index."""
    rng = np.random.default_rng(step)
    model = {f"w{size}": rng.standard_normal(size, np.float32) for size in (8, 4000, 200_000)}
    return {"model": model, "opt_state": [rng.integers(9, size=5000)], "step": step}


def same(actual: Any, expected: Any) -> bool:
    def described(tree: Any) -> object:
        leaves, structure = jax.tree.flatten(tree)
        return structure, [(x.dtype, x.shape, x.tobytes()) for x in map(np.asarray, leaves)]

    return described(actual) == described(expected)


def keep_saving(folder: Path, first: int, reports: multiprocessing.connection.Connection) -> None:
    ckpt = Checkpointer(CheckpointConfig(folder, max_checkpoints=KEPT, compress=first % 2 == 0))
    for step in range(first, sys.maxsize):
        start = time.perf_counter()
        ckpt.save(step, state_at(step))
        ckpt.wait()
        reports.send((step, time.perf_counter() - start))


def kill_once(folder: Path, first: int, rng: random.Random) -> int:
    """Kills a writer within about two saves of its first, and returns the last it reported."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["jaxckpt.storage.checkpointer"])
    reports, childs_end = context.Pipe(duplex=False)
    child = context.Process(target=keep_saving, args=(folder, first, childs_end))
    with reports:
        with childs_end:
            child.start()
        try:
            reports.recv()  # This one includes starting JAX.
            reported, duration = reports.recv()
            time.sleep(rng.uniform(0, 2 * duration))
        finally:
            child.kill()
            child.join()
        try:
            while True:
                reported, _ = reports.recv()
        except EOFError:
            return reported


def stage(folder: Path) -> str:
    """Tells from what was left behind where the kill fell."""
    if len(list(folder.glob("step_*"))) > KEPT:
        return "between commit and rotation"
    return "writing or deleting" if any(folder.glob(".jaxckpt-tmp-*")) else "between saves"


def kills(folder: Path, count: int, rng: random.Random) -> int:
    reader = Checkpointer(CheckpointConfig(folder))
    stages: collections.Counter[str] = collections.Counter()
    lost = unreadable = newest = 0
    for _ in range(count):
        reported = kill_once(folder, newest + 1, rng)
        stages[stage(folder)] += 1
        # From the folder itself, as `steps()` would leave out one that is not whole.
        present = {int(path.name.partition(".")[0][5:]) for path in folder.glob("step_*")}
        newest = max(reported, *present)
        lost += len(set(range(newest - KEPT + 1, newest + 1)) - present)
        for step in present:
            try:
                unreadable += not same(reader.restore(step=step).state, state_at(step))
            except CheckpointError:
                unreadable += 1
    print(f"{count} kills: {lost} steps lost, {unreadable} unreadable (target: 0)")
    print(f"  they fell: {dict(stages)}")
    return lost + unreadable


def spoil(path: Path, rng: random.Random) -> None:
    data, kind = bytearray(path.read_bytes()), rng.choice(["flip", "truncate", "delete"])
    at = rng.randrange(len(data))
    if kind == "delete":
        path.unlink()
    elif kind == "truncate":
        path.write_bytes(data[:at])
    else:
        data[at] ^= 1 << rng.randrange(8)
        path.write_bytes(data)


def outcomes(ckpt: Checkpointer) -> dict[str, str]:
    """Reads a folder whose step 2 is damaged, in each of the three ways."""

    def judge(read: Callable[[], Any], part: Callable[[Any], Any] = lambda state: state) -> str:
        try:
            restored = read()
        except CorruptCheckpointError:
            return "refused"
        right = same(restored.state, part(state_at(restored.step)))
        right &= restored.extra == {"at": restored.step}
        right &= restored.gradients is None or same(restored.gradients, state_at(9)["model"])
        return f"right, step {restored.step}" if right else "WRONG"

    def weights(state: Any) -> Any:
        return {"model": state["model"]}

    with warnings.catch_warnings(action="ignore"):
        return {
            "restore": judge(ckpt.restore),
            "weights only": judge(lambda: ckpt.restore(weights(state_at(0))), weights),
            "resume": judge(lambda: ckpt.resume(state_at(0))),
        }


def faults(folder: Path, count: int, rng: random.Random) -> int:
    readers = []
    for compress in (True, False):
        config = CheckpointConfig(folder / str(compress), compress=compress, save_gradients=True)
        with Checkpointer(config) as ckpt:
            for step in (1, 2):
                ckpt.save(step, state_at(step), gradients=state_at(9)["model"], extra={"at": step})
        files = Path(config.checkpoint_dir, "step_2").rglob("*")
        readers += [(ckpt, path) for path in sorted(files) if path.is_file()]
    tally = collections.defaultdict(collections.Counter)
    for number in range(count):
        ckpt, path = readers[number % len(readers)]
        original = path.read_bytes()
        spoil(path, rng)
        for way, outcome in outcomes(ckpt).items():
            tally[way][outcome] += 1
        path.write_bytes(original)
    wrong = sum(counts["WRONG"] for counts in tally.values())
    print(f"{count} faults over all {len(readers)} files: {wrong} wrong restores (target: 0)")
    for way, counts in tally.items():
        print(f"  {way}: {dict(counts)}")
    return wrong


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", help="where to write; default: the temporary folder")
    options = parser.parse_args()
    rng = random.Random(options.seed)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        failures = kills(Path(folder, "kills"), options.kills, rng)
        failures += faults(Path(folder, "faults"), options.faults, rng)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
