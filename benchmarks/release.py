"""The six models' peaks and step times, as ratios to those of a released commit.

python -m benchmarks.release 568b5b5 [--models gpt,vit] [--rounds 12]
"""

import argparse
import importlib
import io
import pathlib
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from typing import Any

import jax

import jaxckpt
from benchmarks import peer
from benchmarks.accelerators import print_row
from benchmarks.models import BASELINES, CASES, loss_of
from benchmarks.timing import in_turn, mib, print_setting, stepping

# The middle budget, as a share of the plain step's temporaries.
SHARE = 0.35


def released(commit: str, folder: pathlib.Path) -> Any:
    """Imports that commit's package under another name, so that both can run in turn."""
    root = pathlib.Path(__file__).parents[1]
    command = ["git", "archive", "--prefix=released/", "--", f"{commit}:jaxckpt"]
    archive = subprocess.run(command, cwd=root, capture_output=True, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    for path in folder.rglob("*.py"):
        path.write_text(path.read_text("utf-8").replace("from jaxckpt", "from released"), "utf-8")
    sys.path.insert(0, str(folder))
    return importlib.import_module("released")


def rows_of(name: str, old: Any, rounds: int) -> Iterator[list[Any]]:
    case = CASES[name]
    variables, batch = peer.initial_state(case, BASELINES[0])[0], case.batch()

    def planned(lib: Any, budget: int) -> Any:
        def loss_fn(*args: Any) -> Any:
            return lib.Loss(**vars(loss_of(case.model)(*args)))

        memory = lib.MemoryConfig(budget)
        return lib.make_train_step(loss_fn, peer.OPTIMIZER, variables, batch, memory=memory)

    def least(lib: Any) -> int:
        try:
            return int(planned(lib, 1).plan.peak_bytes)
        except lib.BudgetError as error:
            return int(error.minimum_bytes)

    plain = planned(jaxckpt, 0).compiled
    middle = peer.peak_of(plain) - int((1 - SHARE) * plain.memory_analysis().temp_size_in_bytes)
    for label, budgets in (("middle", [middle] * 2), ("least", [least(jaxckpt), least(old)])):
        steps = list(map(planned, (jaxckpt, old), budgets))
        runs = {x: stepping(x, x.init(variables, jax.random.key(0)), batch) for x in steps}
        ours, theirs = in_turn(runs, rounds).values()
        peaks = [step.plan.peak_bytes for step in steps]
        sizes = ", ".join(str(step.plan.settings.max_batch_size) for step in steps)
        yield [
            name,
            label,
            mib(budgets[0]),
            sizes,
            f"{peaks[0] / peaks[1]:.3f}",
            f"{ours / theirs:.3f}",
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--models", default=",".join(CASES))
    parser.add_argument("--rounds", type=int, default=12)
    arguments = parser.parse_args()
    print_setting()
    print_row("model", "budget", "MiB", "rows: ours, its", "peak ÷ its", "time ÷ its", header=True)
    with tempfile.TemporaryDirectory() as folder:
        old = released(arguments.commit, pathlib.Path(folder))
        for name in arguments.models.split(","):
            for row in rows_of(name, old, arguments.rounds):
                print_row(*row)


if __name__ == "__main__":
    main()
