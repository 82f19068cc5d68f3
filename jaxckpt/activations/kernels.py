"""Predicts the memory and time of a list of operations, fused as XLA would fuse them."""

import enum
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from jaxckpt.activations.hardware import Hardware


class Kind(enum.IntEnum):
    VIEW = 0  # The same buffer under another name or shape.
    FENCE = 1  # Views of buffers that must be in memory.
    CHEAP = 2  # Elementwise; copied into every kernel that reads it.
    MOVE = 3  # As cheap, but it reorders elements, so it cannot overwrite its input.
    COSTLY = 4  # Elementwise; fused into one reader, stored for several.
    REDUCE = 5  # Takes in fused operands and stores its result.
    HEAVY = 6  # Operands and results are all in memory: products, convolutions, loops.


class Op(NamedTuple):
    """An operation on numbered tensors. `seconds` leaves out its memory traffic."""

    kind: Kind
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    flops: float = 0.0
    seconds: float = 0.0
    scratch: int = 0


class Usage(NamedTuple):
    """`crossing` holds the tensors that are written before the mark and read after it."""

    peak: int
    seconds: float
    seconds_to_mark: float
    crossing: frozenset[int]
    largest: int


class _Kernel(NamedTuple):
    position: int
    op: Op
    reads: set[int]
    members: list[Op]


def simulate(
    ops: Sequence[Op],
    sizes: Sequence[int],
    hardware: Hardware,
    *,
    results: Collection[int],
    free: Collection[int],
    mark: int = 0,
    handed_on: Collection[int] = (),
    late: Collection[int] = (),
) -> Usage:
    """Runs `ops` in order, and frees each tensor after the last kernel that reads it.

    Args:
        results: Tensors that stay in memory to the end.
        free: Tensors whose memory is counted elsewhere.
        mark: The position at which the backward pass starts.
        handed_on: Tensors that stay in memory up to the mark, and are then another stage's.
        late: Inputs that arrive at the mark.
    """
    root: dict[int, int] = {}
    for op in ops:
        if op.kind <= Kind.FENCE:
            for source, view in zip(op.inputs, op.outputs, strict=False):
                root[view] = root.get(source, source)
    results, handed_on = ({root.get(t, t) for t in group} for group in (results, handed_on))
    free = {root.get(t, t) for t in free if t not in root or root[t] not in late}
    kernels = _fuse(ops, sizes, root, results | handed_on)

    last_read = dict.fromkeys(handed_on, mark - 1)
    for kernel in kernels:
        for t in kernel.reads:
            last_read[t] = max(kernel.position, last_read.get(t, 0))
    last_read.update(dict.fromkeys(results, len(ops)))
    written = {t for kernel in kernels for t in kernel.op.outputs}
    live = {t for t in last_read if t not in written and t not in late}

    def total(tensors: Collection[int]) -> int:
        return sum(sizes[t] for t in tensors if t not in free)

    level = peak = total(live)
    seconds = seconds_to_mark = 0.0
    crossing = None
    for kernel in kernels:
        position, op = kernel.position, kernel.op
        if crossing is None and position >= mark:
            live = {t for t in live if last_read[t] >= mark}
            crossing, seconds_to_mark = frozenset(live - handed_on), seconds
            live.update(t for t in late if t in last_read)
            level = total(live)
        made = [t for t in op.outputs if t in last_read]
        dying = [t for t in kernel.reads if last_read[t] == position and t not in handed_on]
        dying += [t for t in kernel.reads & handed_on if last_read[t] == position >= mark]
        grown = total(made)
        in_place = all(
            m.kind in (Kind.CHEAP, Kind.COSTLY) or _widens(m, sizes) for m in kernel.members
        )
        reuses = in_place and any(sizes[t] == grown and t not in free for t in dying)
        peak = max(peak, level + op.scratch + (0 if reuses else grown))
        level += grown - total(dying)
        live.update(made)
        live.difference_update(dying)
        traffic = sum(sizes[t] for t in kernel.reads) + sum(sizes[t] for t in made)
        seconds += hardware.launch + traffic / hardware.bandwidth
        seconds += sum(member.seconds for member in kernel.members)
    if crossing is None:
        crossing, seconds_to_mark = frozenset(), seconds
    largest = max((t for t in written if t not in free), key=sizes.__getitem__, default=-1)
    return Usage(peak, seconds, seconds_to_mark, crossing.difference(free), largest)


def _widens(op: Op, sizes: Sequence[int]) -> bool:
    return op.kind == Kind.MOVE and all(sizes[t] < sizes[op.outputs[0]] for t in op.inputs)


def _fuse(
    ops: Sequence[Op], sizes: Sequence[int], root: dict[int, int], stored: set[int]
) -> list[_Kernel]:
    """Groups operations into kernels, from the last to the first. Dead ones drop out."""
    stored = set(stored)
    readers: dict[int, dict[int, _Kernel]] = defaultdict(dict)
    kernels = []
    for position in range(len(ops) - 1, -1, -1):
        op = ops[position]
        if op.kind == Kind.VIEW:
            continue
        inputs = [root.get(t, t) for t in op.inputs]
        if op.kind == Kind.FENCE:
            stored.update(inputs)
            continue
        if not any(t in stored or t in readers for t in op.outputs):
            continue
        output = op.outputs[0]
        if op.kind >= Kind.REDUCE or output in stored or _worth_storing(op, sizes, readers[output]):
            hosts = {position: _Kernel(position, op, set(), [])}
            kernels.append(hosts[position])
        else:
            hosts = readers.pop(output)
        for host in hosts.values():
            host.members.append(op)
        for t in inputs:
            readers[t].update(hosts)
        if op.kind == Kind.HEAVY:
            stored.update(inputs)
    for t, hosts in readers.items():
        for host in hosts.values():
            host.reads.add(t)
    return kernels[::-1]


def _worth_storing(op: Op, sizes: Sequence[int], readers: Collection[int]) -> bool:
    return op.kind == Kind.COSTLY and len(readers) > 1
