"""Sets the planner beside a specialist on the models of `other_models`, with AdamW.

python -m benchmarks.other_kinds --target h100 [--models experts,volume]
python -m benchmarks.other_kinds [--models ...]

With a target it compiles the full sizes, and compares our least budget with the specialist's peak.
Without one it runs the small sizes here: our step gets the specialist's peak as its budget, or our
least if that is more, and both are timed in turn. Our step always gets the model untouched.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

import jaxckpt
from benchmarks import peer, timing
from benchmarks.accelerators import apart, print_row
from benchmarks.cards import step_of
from benchmarks.other_models import SMALL_GRAPH, WORKLOADS, Workload
from jaxckpt.devices.targets import prepare_for_absent_hardware
from jaxckpt.problem.xla_options import compiler_options
from jaxckpt.sizes import format_size


def filled(shapes: Any, seed: int = 0) -> Any:
    """Returns seeded random arrays of these shapes."""
    leaves, form = jax.tree.flatten(shapes)

    def drawn(x: jax.ShapeDtypeStruct, key: jax.Array) -> jax.Array:
        if jnp.issubdtype(x.dtype, jnp.floating):
            return jax.random.normal(key, x.shape, x.dtype) / 10
        return jax.random.randint(key, x.shape, 0, SMALL_GRAPH, x.dtype)

    return jax.tree.unflatten(
        form, map(drawn, leaves, jax.random.split(jax.random.key(seed), len(leaves)))
    )


def _inputs(workload: Workload) -> tuple[Any, Any]:
    return (workload.weights, jax.eval_shape(peer.OPTIMIZER.init, workload.weights)), workload.batch


def _compiled(workload: Workload, target: str | None) -> tuple[Any, float]:
    """Compiles a workload's step under `jax.jit`, and returns it with the seconds taken."""
    inputs, platform = _inputs(workload), jax.default_backend()
    if target:
        mesh = jaxckpt.target_mesh(target)
        where, platform = NamedSharding(mesh, PartitionSpec()), mesh.devices.flat[0].platform
        inputs = jax.tree.map(lambda x: x.update(sharding=where), inputs)
    step, start = jax.jit(step_of(workload.loss, jax), donate_argnums=0), time.monotonic()
    compiled = step.lower(*inputs).compile(compiler_options(platform, attached=not target))
    return compiled, time.monotonic() - start


def _planned(workload: Workload, budget: int, target: str | None) -> tuple[Any, int, float]:
    """Returns our step or None, its peak or else our least budget, and the seconds of planning."""
    step = jaxckpt.jit(
        step_of(workload.loss, jaxckpt), memory=budget, target=target, donate_argnums=0
    )
    start = time.monotonic()
    try:
        return step, step.plan_for(*_inputs(workload)).peak_bytes, time.monotonic() - start
    except jaxckpt.BudgetError as error:
        return None, error.minimum_bytes, time.monotonic() - start


def memory_row(name: str, target: str) -> list[str]:
    """Compiles one model at full size."""
    prepare_for_absent_hardware()
    plain, by_hand = (WORKLOADS[name](by_hand, False) for by_hand in (False, True))
    theirs = peer.peak_of(_compiled(by_hand, target)[0])
    _, least, seconds = _planned(plain, 1, target)
    return [format_size(theirs), format_size(least), f"{least / theirs:.2f}", f"{seconds:.0f}"]


def time_row(name: str, rounds: int) -> list[str]:
    """Runs one model at its small size."""
    plain, by_hand = (WORKLOADS[name](by_hand, True) for by_hand in (False, True))
    compile_seconds, theirs = _compiled(plain, None)[1], _compiled(by_hand, None)[0]
    ours, peak, seconds = _planned(plain, peer.peak_of(theirs), None)
    if ours is None:
        ours, peak, seconds = _planned(plain, peak, None)

    def stepping(step: Callable[..., Any]) -> Callable[[], Any]:
        weights = filled(plain.weights)
        return timing.stepping(
            step, (weights, peer.OPTIMIZER.init(weights)), filled(plain.batch, 1), 3
        )

    times = timing.in_turn({"ours": stepping(ours), "theirs": stepping(theirs)}, rounds)
    ratios = peak / peer.peak_of(theirs), times["ours"] / times["theirs"], seconds / compile_seconds
    return [f"{ratio:.2f}" for ratio in ratios]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--target", help="an absent device to compile the full sizes for")
    parser.add_argument("--models", default=",".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=12)
    args = parser.parse_args()
    if unknown := set(names := args.models.split(",")) - WORKLOADS.keys():
        parser.error(f"no model {min(unknown)!r}; choose from {', '.join(WORKLOADS)}")
    if args.target:
        print_row("model", "specialist's peak", "our least", "ratio", "planning, s", header=True)
    else:
        ratios = "peak ÷ specialist's", "time ÷ specialist's", "planning ÷ one plain compile"
        print_row("model", *ratios, header=True)
    for name in names:
        row = (memory_row, name, args.target) if args.target else (time_row, name, args.rounds)
        print_row(name, *apart(*row))


if __name__ == "__main__":
    main()
