"""Runs a scan again as consecutive runs of iterations, each with checkpoints of its own."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, Self

import jax
from jax import lax

from jaxckpt.ir.program import Scan
from jaxckpt.ir.schedule import RematSchedule, ScanRange
from jaxckpt.types import PyTree, Value

# Evaluates one iteration with a recipe.
Body = Callable[[Sequence[Value], RematSchedule], list[Value]]


class Sink(Protocol):
    """A pytree that a scan carries, and that takes the gradient of one of its scanned inputs."""

    def attach(self, index: jax.Array, weight: jax.Array) -> tuple[Self, jax.Array]: ...


def run_scan(
    scan: Scan,
    args: list[Value],
    runs: Sequence[ScanRange],
    body: Body,
    sinks: Mapping[int, Sink],
    shield: bool,
) -> list[Value]:
    """The scan's results, followed by the `sinks`, which are given by their argument's position."""
    split = scan.consts + scan.carry
    args = [lax.stop_gradient(x) if i in sinks else x for i, x in enumerate(args)]
    consts, state, xs = args[: scan.consts], (args[scan.consts : split], dict(sinks)), args[split:]
    indices = lax.iota("int32", scan.length) if sinks else None

    def iterator(schedule: RematSchedule) -> Callable[..., Any]:
        def iteration(state: PyTree, row: Any) -> tuple[Any, list[Value]]:
            (carry, sinks), (x, index) = state, row
            inputs, with_sinks = [*consts, *carry, *x], {}
            for i, sink in sinks.items():
                with_sinks[i], inputs[i] = sink.attach(index, inputs[i])
            results = body(inputs, schedule)
            return (results[: scan.carry], with_sinks), results[scan.carry :]

        return iteration

    parts, done = [], 0
    for run in runs:
        low = scan.length - done - run.count if scan.reverse else done
        rows = (xs, indices) if len(runs) == 1 else _sliced((xs, indices), low, run.count)
        state, ys = _run(scan, run, iterator(run.body), state, rows, shield)
        parts.append(ys)
        done += run.count
    if scan.reverse:
        parts.reverse()
    stacked = (lax.concatenate(ys, 0) for ys in zip(*parts, strict=True))
    return [*state[0], *stacked, *(state[1][i] for i in sinks)]


def shielded(fn: Callable[..., Any], args: Sequence[Value]) -> Any:
    """Calls `fn` in a branch that the compiler can neither remove nor merge with other code.

    Both branches are `fn`: where they differ, the weights are copied out as residuals.
    """
    always = lax.optimization_barrier(True)
    if not isinstance(always, jax.core.Tracer):  # Outside `jit`, nothing is merged.
        return fn(*args)
    return lax.cond(always, fn, fn, *args)


def _sliced(rows: Any, low: int, count: int) -> Any:
    return jax.tree.map(lambda x: lax.slice_in_dim(x, low, low + count), rows)


def _run(
    scan: Scan,
    run: ScanRange,
    iteration: Callable[..., Any],
    state: PyTree,
    rows: Any,
    shield: bool,
) -> tuple[Any, list[Value]]:
    def iterate(state: PyTree, rows: Any) -> tuple[Any, list[Value]]:
        return lax.scan(iteration, state, rows, run.chunk or run.count, scan.reverse, scan.unroll)

    if not run.chunk:
        return iterate(state, rows)
    chunks = run.count // run.chunk
    if chunks == 1:
        whole = jax.checkpoint(iterate, policy=run.policy)
        return shielded(whole, [state, rows]) if shield else whole(state, rows)
    folded = jax.tree.map(lambda x: x.reshape(chunks, run.chunk, *x.shape[1:]), rows)
    chunk = jax.checkpoint(iterate, policy=run.policy, prevent_cse=False)
    state, ys = lax.scan(chunk, state, folded, chunks, scan.reverse)
    return state, [y.reshape(run.count, *y.shape[2:]) for y in ys]
