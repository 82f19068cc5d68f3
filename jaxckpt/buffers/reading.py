"""Lists the buffers of a compiled step.

XLA gives each argument, result and constant an allocation of its own, for the whole call. It packs
the temporaries into one more, in which a place is used again once its value is dead. A temporary
may also borrow the place of a result that is not yet written. That takes no memory of its own, so
only the result is listed.
"""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from jaxckpt.buffers import protos
from jaxckpt.buffers.assignment import assigned_in
from jaxckpt.buffers.graph import HloGraph, HloValue
from jaxckpt.buffers.memory import Buffer, StepMemory
from jaxckpt.buffers.origins import Origins, Provenance
from jaxckpt.ir.program import LITERAL_BYTES

_HOST = 5  # XLA's number for the host's memory space.
_IDLE = frozenset({"parameter", "constant", "tuple", "get-tuple-element", "bitcast"})


def read_buffers(compiled: jax.stages.Compiled) -> StepMemory | None:
    """Returns a compiled step's buffers, or None if its compiler does not hand them out.

    Lower and compile the step under `sources.keeping_sources`, or some lines may be a library's,
    or another run's.
    """
    if (assigned := assigned_in(compiled)) is None:
        return None
    graph = HloGraph(*assigned)
    origins = Origins(graph, assigned.module.stacks)
    form: Any = compiled.out_tree
    paths = jax.tree_util.tree_flatten_with_path(form.unflatten(range(form.num_leaves)))[0]
    results = [f"result{jax.tree_util.keystr(path)}" for path, _ in paths]
    positions = _positions(compiled, sum(x.is_parameter for x in assigned.assignment.allocations))
    buffers: list[Buffer] = []
    total = 0
    for number, allocation in enumerate(assigned.assignment.allocations):
        is_literal = allocation.is_constant and allocation.size <= LITERAL_BYTES
        if allocation.is_thread_local or allocation.memory_space == _HOST or is_literal:
            continue
        total += allocation.size
        if allocation.is_parameter or allocation.is_result or allocation.is_constant:
            buffers += _lasting(graph, origins, number, allocation, positions, results)
        else:
            buffers += _temporaries(graph, origins, number, allocation)
    # Leave out the times at which nothing runs, which are a third of a schedule.
    works = [op.opcode not in _IDLE or op is graph.root for op in graph.schedule]
    times = [0, *itertools.accumulate(works)]
    timed = (dataclasses.replace(x, start=times[x.start], stop=times[x.stop]) for x in buffers)
    return StepMemory(tuple(x for x in timed if x.start < x.stop), times[-1], total)


def _positions(compiled: jax.stages.Compiled, count: int) -> list[int]:
    """Returns the position among the flat arguments of each of `count` parameters.

    JAX drops unused arguments. It puts tokens and closed-over arrays in front, and those get -1.
    """
    form: Any = compiled.in_tree
    try:
        shardings = form.flatten_up_to(compiled.input_shardings)
    except ValueError:  # JAX loses track of the arguments of a function that closes over a `Ref`.
        return []
    kept = [i for i, sharding in enumerate(shardings) if sharding is not None]
    return [-1] * (count - len(kept)) + kept


def _lasting(
    graph: HloGraph,
    origins: Origins,
    number: int,
    allocation: Any,
    positions: Sequence[int],
    results: Sequence[str],
) -> Iterator[Buffer]:
    """Yields the argument, result or constant that owns an allocation, unless it is empty."""
    values = [graph.values[x.value_id] for x in allocation.slices if x.value_id in graph.values]
    if not (values and allocation.size):
        return
    position = (
        positions[allocation.parameter_number] if allocation.is_parameter and positions else -1
    )
    if allocation.is_parameter or allocation.is_constant:
        value = min(values, key=lambda x: (x.maker.opcode != "parameter", bool(x.maker.caller)))
        origin = origins.first_reader(value)._replace(phase="constant")
        name = ""
        if allocation.is_parameter and (position >= 0 or not positions):
            # XLA may have escaped the quotes of a dict's keys.
            name = value.maker.proto.metadata.op_name.replace("\\'", "'")
            name = name or f"argument {allocation.parameter_number}"
            origin = origin._replace(phase="argument")
    else:
        value = max(values, key=lambda x: (x.stop, x.start))
        origin, name = (
            origins.of(value)._replace(phase="result"),
            _result_name(graph, value, results),
        )
    buffer = _buffer(value, origin, allocation.size, 0, len(graph.schedule), number, 0)
    is_donated = allocation.is_parameter and allocation.is_result
    yield dataclasses.replace(buffer, name=name, is_donated=is_donated, position=position)


def _result_name(graph: HloGraph, value: HloValue, results: Sequence[str]) -> str:
    """Returns the pytree path of a result. JAX puts the tokens of effects before the arrays."""
    index = next((i for i, x in graph.root.values.items() if x is value), ())
    if graph.root.proto.shape.parts and not index:
        return "the tuple of results"
    tokens = sum(protos.dtype_of(x) == "token" for x in graph.root.proto.shape.parts)
    position = index[0] - tokens if index else 0
    return results[position] if 0 <= position < len(results) else "result"


def _temporaries(
    graph: HloGraph, origins: Origins, number: int, allocation: Any
) -> Iterator[Buffer]:
    """Yields the buffers in the allocation of temporaries, with those of one loop carry as one."""
    at_offset = collections.defaultdict[int, list[tuple[HloValue, int]]](list)
    for placed in allocation.slices:
        if placed.size and placed.value_id in graph.values:
            at_offset[placed.offset].append((graph.values[placed.value_id], placed.size))
    for offset, values in at_offset.items():
        values.sort(key=lambda pair: (pair[0].start, pair[0].stop))
        held: Buffer | None = None
        for value, size in values:
            stop = value.stop + 1
            buffer = _buffer(value, origins.of(value), size, value.start, stop, number, offset)
            if held and held.stop >= value.start and _is_same_array(held, buffer, value):
                held = dataclasses.replace(held, stop=max(held.stop, stop))
                continue
            if held and held.stop > value.start:  # An operation writes over its operand.
                buffer = dataclasses.replace(buffer, stop=max(held.stop, stop))
                held = dataclasses.replace(held, stop=value.start)
            if held and held.start < held.stop:
                yield held
            held = buffer
        if held:
            yield held


def _is_same_array(held: Buffer, following: Buffer, value: HloValue) -> bool:
    """Tells whether a buffer only carries on the one that was in its place, as in a loop."""
    is_alike = (held.source, held.module, held.phase, held.operation) == (
        following.source,
        following.module,
        following.phase,
        following.operation,
    )
    is_handed_on = value.maker.opcode in ("parameter", "while", "conditional")
    return (
        held.nbytes == following.nbytes and is_alike and (is_handed_on or held.stop > value.start)
    )


def _buffer(
    value: HloValue,
    origin: Provenance,
    size: int,
    start: int,
    stop: int,
    allocation: int,
    offset: int,
) -> Buffer:
    assert origin.phase is not None
    return Buffer(
        nbytes=size,
        shape=tuple(value.shape.dimensions),
        dtype=protos.dtype_of(value.shape),
        phase=origin.phase,
        source=origin.source,
        module=origin.module,
        operation=origin.operation,
        name="",
        start=start,
        stop=stop,
        allocation=allocation,
        offset=offset,
    )
