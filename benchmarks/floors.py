"""The least that activations can take: our plans beside baselines. Nothing is run.

python -m benchmarks.floors [--models gpt,vit]
"""

import argparse
from typing import Any

import jax

import jaxckpt
from benchmarks import peer
from benchmarks.accelerators import print_row
from benchmarks.budgets import Point, our_point, point_of
from benchmarks.models import BASELINES, CASES, Case
from benchmarks.timing import geometric_mean, mib, print_setting


def our_floor(case: Case, variables: Any) -> Point:
    try:
        return our_point(case, variables, 1)
    except jaxckpt.BudgetError as error:
        return our_point(case, variables, error.minimum_bytes)


def ratio(name: str) -> float:
    case = CASES[name]
    variables, _ = peer.initial_state(case, BASELINES[0])
    size = min(size for _, size in peer.settings(case, variables))
    peers = []
    # The other baselines keep all that these two do, and more.
    for baseline in (baseline for baseline in BASELINES if baseline.name in ("per-layer", "sqrt")):
        step = peer.compile_step(
            case, baseline, size, jax.eval_shape(lambda s=baseline: peer.initial_state(case, s))
        )
        peers.append(point_of(baseline.name, step, variables, case.batch_size // size, None))
    baseline, ours = min(peers, key=lambda p: p.activations), our_floor(case, variables)
    share = ours.activations / baseline.activations
    cells = (
        f"{baseline.name} ×{size}",
        mib(baseline.activations),
        ours.name,
        mib(ours.activations),
    )
    print_row(name, *cells, f"{share:.2f}")
    return share


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", default=",".join(CASES), help=", ".join(CASES))
    print_setting()
    print_row("model", "baseline", "MiB", "ours", "MiB", "ours ÷ baseline", header=True)
    ratios = [ratio(name) for name in parser.parse_args().models.split(",")]
    print(f"\nSmallest activations ÷ baseline's: {geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
