"""Runs a scan under a remat schedule.

One `lax.scan` treats all its iterations alike, and stacks the residuals of each. To checkpoint some
iterations differently from others, the scan is cut into consecutive scans. To checkpoint a chunk of
several iterations at once, it becomes a scan over chunks around a scan within the chunk.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, Self

import jax
from jax import lax

from jaxckpt.ir.program import Scan
from jaxckpt.ir.scans import Iteration, rescan, split_operands
from jaxckpt.ir.schedule import RematSchedule, ScanRange
from jaxckpt.types import PyTree, Value


class GradientSink(Protocol):
    """A pytree that a scan carries, whose cotangent collects the gradient of one scanned input.

    `accumulation/sinks` has the implementation, and explains why it saves memory.
    """

    def attach(self, index: jax.Array, weight: jax.Array) -> tuple[Self, jax.Array]:
        """Returns the sink and slice `index` of the weight, whose gradient goes to the sink."""


def run_scan(
    scan: Scan,
    args: list[Value],
    ranges: Sequence[ScanRange],
    body: Callable[[Sequence[Value], RematSchedule], list[Value]],
    sinks: Mapping[int, GradientSink],
    use_branches: bool,
) -> tuple[list[Value], Mapping[int, GradientSink]]:
    """Runs `scan` on `args` as one loop for each of `ranges`. Returns its results and the sinks.

    Args:
        body: Evaluates one iteration, given its inputs and its schedule.
        sinks: The sink of each scanned argument that has one, by the argument's position.
        use_branches: Whether a checkpoint that no loop surrounds must run through `in_branch`.
    """
    # A sink takes the gradient, so the scan must not stack another.
    args = [lax.stop_gradient(x) if i in sinks else x for i, x in enumerate(args)]
    consts, carry, xs = split_operands(scan, args)
    # One array of indices serves all the ranges.
    rows = xs, lax.iota("int32", scan.length) if sinks else None

    def iteration(schedule: RematSchedule, it: Iteration) -> tuple[list[Value], PyTree]:
        slices, index = it.xs
        inputs, attached = [*it.consts_and_carry, *slices], {}
        for i, sink in it.extra.items():
            attached[i], inputs[i] = sink.attach(index, inputs[i])
        return body(inputs, schedule), attached

    parts, done = [], range(0)
    for part in ranges:
        done = range(done.stop, done.stop + part.count)
        step = functools.partial(iteration, part.body)
        loop = functools.partial(_scan_in_chunks, part, use_branches) if part.chunk else lax.scan
        carry, ys, sinks = rescan(
            scan, step, consts, carry, rows, extra=sinks, iterations=done, loop=loop
        )
        parts.append(ys)
    if scan.reverse:
        parts.reverse()
    return [*carry, *(lax.concatenate(ys, 0) for ys in zip(*parts, strict=True))], sinks


def in_branch(fn: Callable[..., Any], args: Sequence[Value]) -> Any:
    """Calls `fn` in a `lax.cond` that the compiler can neither remove nor merge with other code.

    Both branches are `fn`: where they differ, the weights are copied out as residuals.
    """
    always = lax.optimization_barrier(True)
    if not isinstance(always, jax.core.Tracer):  # Outside `jit`, nothing is merged.
        return fn(*args)
    return lax.cond(always, fn, fn, *args)


def _scan_in_chunks(
    part: ScanRange,
    use_branches: bool,
    step: Callable[..., Any],
    state: PyTree,
    rows: PyTree,
    length: int,
    reverse: bool,
    unroll: int,
) -> tuple[PyTree, list[Value]]:
    """Works as `lax.scan` does, with a checkpoint around every `part.chunk` iterations."""

    def chunk(state: PyTree, rows: PyTree) -> tuple[PyTree, list[Value]]:
        return lax.scan(step, state, rows, part.chunk, reverse, unroll)

    chunks = length // part.chunk
    # An outer loop keeps the recomputation apart from the forward pass, as a barrier would.
    checkpointed = jax.checkpoint(chunk, policy=part.policy, prevent_cse=chunks == 1)
    if chunks == 1:
        return in_branch(checkpointed, [state, rows]) if use_branches else checkpointed(state, rows)
    folded = jax.tree.map(lambda x: x.reshape(chunks, part.chunk, *x.shape[1:]), rows)
    state, ys = lax.scan(checkpointed, state, folded, chunks, reverse)
    return state, [y.reshape(length, *y.shape[2:]) for y in ys]
