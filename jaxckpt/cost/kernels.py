"""Estimates the memory and time of a list of operations, fused as XLA would fuse them.

Most intermediate values never reach memory, so adding up their sizes would be far off. This module
groups operations into kernels by a few rules for each platform, orders the kernels, and follows the
life of each buffer. A kernel's time is its FLOPs, the bytes that it moves and one launch.
"""

import dataclasses
import enum
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from jaxckpt.devices.rates import Hardware

# A tensor this many times smaller than another adds next to nothing to a kernel that reads both.
_SLIGHT = 8


class Fusion(enum.IntEnum):
    """The way in which XLA fuses an operation. Later members fuse less readily."""

    VIEW = 0  # The same buffer under another name or shape.
    BARRIER = 1  # Its results are views of its operands, which must be in memory.
    CHEAP = 2  # Elementwise, and computed again in every kernel that reads it.
    MOVE = 3  # As cheap, but it reorders elements, so it cannot overwrite its input.
    COSTLY = 4  # Elementwise. It is fused into one reader, and stored if it has several.
    REDUCE = 5  # Its operands are fused into it, and its result is stored.
    HEAVY = 6  # Its operands and results are all in memory: matmuls, convolutions, loops.


class Operation(NamedTuple):
    """An operation on numbered tensors.

    Attributes:
        seconds: The time of its arithmetic, without its memory traffic.
        scratch: The bytes that it needs while it runs, besides its operands and results.
    """

    kind: Fusion
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    flops: float = 0.0
    seconds: float = 0.0
    scratch: int = 0


class Usage(NamedTuple):
    """The result of a simulation.

    Attributes:
        peak: The most bytes that are in memory at once.
        seconds_to_mark: The time of the forward pass alone.
        crossing: The tensors that exist before the backward pass starts, and are needed in it.
    """

    peak: int
    seconds: float
    seconds_to_mark: float
    crossing: frozenset[int]


@dataclasses.dataclass(eq=False)
class _FusedOps:
    """An operation whose result is stored, with the operations that are fused into it.

    Attributes:
        position: The index of `op` in the list of operations.
        reads: The tensors that the kernel loads from memory.
        members: All the operations that it runs, `op` included.
    """

    position: int
    op: Operation
    reads: set[int] = dataclasses.field(default_factory=set)
    members: list[Operation] = dataclasses.field(default_factory=list)


def simulate(
    ops: Sequence[Operation],
    sizes: Sequence[int],
    hardware: Hardware,
    *,
    results: Collection[int],
    free: Collection[int],
    mark: int = 0,
    handed_on: Collection[int] = (),
    late: Collection[int] = (),
) -> Usage:
    """Simulates `ops`, and frees each tensor after the last kernel that reads it.

    Args:
        sizes: The bytes of each tensor.
        results: The tensors that stay in memory to the end.
        free: The tensors whose memory is counted elsewhere.
        mark: The position in `ops` at which the backward pass starts.
        handed_on: The tensors that stay in memory up to the mark, and are then another stage's.
        late: The inputs that arrive at the mark.
    """
    root: dict[int, int] = {}  # The tensor whose buffer each view shares.
    for op in ops:
        if op.kind <= Fusion.BARRIER:
            for source, view in zip(op.inputs, op.outputs, strict=False):
                root[view] = root.get(source, source)
    results, handed_on = ({root.get(t, t) for t in group} for group in (results, handed_on))
    free = {root.get(t, t) for t in free if t not in root or root[t] not in late}
    kernels = _fuse(ops, sizes, root, results | handed_on, hardware)
    merged = _normalising_reductions(kernels, sizes) if hardware.platform == "gpu" else ()
    times = {k: _seconds(k, sizes, hardware) for k in kernels if k not in merged}
    forward_seconds = sum(time for k, time in times.items() if k.position < mark)
    seconds = forward_seconds + sum(time for k, time in times.items() if k.position >= mark)
    early, rest = _schedule(kernels, ops, mark, late, hardware)

    last_read = {t: kernel for kernel in early + rest for t in kernel.reads}
    written = {t for kernel in kernels for t in kernel.op.outputs}
    wanted = last_read.keys() | results | handed_on

    def total(tensors: Collection[int]) -> int:
        return sum(sizes[t] for t in tensors if t not in free)

    def run(order: list[_FusedOps], live: set[int], lasting: Collection[int]) -> int:
        level = peak = total(live)
        for kernel in order:
            made = [t for t in kernel.op.outputs if t in wanted]
            dying = [t for t in kernel.reads if last_read[t] is kernel and t not in lasting]
            grown = total(made)
            fits = any(sizes[t] == grown and t not in free for t in dying)
            reuses = fits and all(_can_overwrite(op, sizes) for op in kernel.members)
            peak = max(peak, level + kernel.op.scratch + (0 if reuses else grown))
            level += grown - total(dying)
            live.update(made)
            live.difference_update(dying)
        return peak

    live = wanted - written - set(late)
    peak = run(early, live, results | handed_on)
    live &= results.union(*(kernel.reads for kernel in rest))
    crossing = frozenset(live - handed_on - free)
    peak = max(peak, run(rest, live | (wanted & set(late)), results))
    return Usage(peak, seconds, forward_seconds, crossing)


def _seconds(kernel: _FusedOps, sizes: Sequence[int], hardware: Hardware) -> float:
    """Returns the time of one kernel: its launch, its memory traffic and its arithmetic."""
    traffic = sum(sizes[t] for t in kernel.reads) + sum(sizes[t] for t in kernel.op.outputs)
    moving, computing = hardware.traffic_seconds(traffic), sum(m.seconds for m in kernel.members)
    # An accelerator hides elementwise work behind its loads.
    overlaps = hardware.platform != "cpu" and kernel.op.kind != Fusion.HEAVY
    return hardware.launch + (max(moving, computing) if overlaps else moving + computing)


def _normalising_reductions(kernels: Sequence[_FusedOps], sizes: Sequence[int]) -> set[_FusedOps]:
    """Returns the reductions of one array whose results go back into a kernel on that array.

    A GPU runs the reductions of a softmax or a norm in the kernel that uses them, and reads the
    array once. Estimated apart, they would make a matmul look cheaper to recompute than a softmax.
    """
    readers = defaultdict(list)
    for kernel in (kernel for kernel in kernels if kernel.op.kind < Fusion.REDUCE):
        for t in kernel.reads:
            readers[t].append(kernel)
    found = set()
    for kernel in (kernel for kernel in kernels if kernel.op.kind == Fusion.REDUCE):
        largest, result = max((sizes[t] for t in kernel.reads), default=0), kernel.op.outputs[0]
        large = {t for t in kernel.reads if _SLIGHT * sizes[t] > largest}
        is_reduction = len(large) == 1 and _SLIGHT * sizes[result] <= largest
        if is_reduction and any(large <= other.reads for other in readers[result]):
            found.add(kernel)
    return found


def _can_overwrite(op: Operation, sizes: Sequence[int]) -> bool:
    """Returns whether `op` is elementwise or a broadcast, so that its kernel can run in place."""
    if op.kind == Fusion.MOVE:
        return all(sizes[t] < sizes[op.outputs[0]] for t in op.inputs)
    return op.kind in (Fusion.CHEAP, Fusion.COSTLY)


def _schedule(
    kernels: list[_FusedOps],
    ops: Sequence[Operation],
    mark: int,
    late: Collection[int],
    hardware: Hardware,
) -> tuple[list[_FusedOps], list[_FusedOps]]:
    """Orders the kernels, and splits them into those that run before the mark and those after it.

    Accelerators are scheduled for memory, which the order of the program comes close to. A CPU
    starts each kernel as soon as its inputs are there.
    """
    if hardware.platform != "cpu":
        return [k for k in kernels if k.position < mark], [k for k in kernels if k.position >= mark]
    # A kernel's depth is the longest path to it. The `late` inputs arrive deeper than any path.
    turn = len(kernels) + 1
    depth = dict.fromkeys(late, turn)
    barriers = [i for i, op in enumerate(ops) if op.kind == Fusion.BARRIER][::-1]
    least = 0  # No kernel starts before those ahead of the last barrier.
    depths: dict[_FusedOps, int] = {}
    for kernel in kernels:
        while barriers and barriers[-1] < kernel.position:
            least = max([least, *depths.values(), turn if barriers.pop() >= mark and late else 0])
        depths[kernel] = 1 + max([least, *(depth.get(t, 0) for t in kernel.reads)])
        depth.update(dict.fromkeys(kernel.op.outputs, depths[kernel]))
    order = sorted(kernels, key=depths.__getitem__)
    return [k for k in order if depths[k] <= turn], [k for k in order if depths[k] > turn]


def _fuse(
    ops: Sequence[Operation],
    sizes: Sequence[int],
    root: dict[int, int],
    stored: set[int],
    hardware: Hardware,
) -> list[_FusedOps]:
    """Groups operations into kernels, from the last to the first, and drops the dead ones.

    `root` maps each view to the tensor whose buffer it shares. `stored` holds the tensors that must
    be in memory, and grows as more are found.
    """
    readers: dict[int, set[_FusedOps]] = defaultdict(set)
    kernels = []
    for position, op in reversed(list(enumerate(ops))):
        inputs = [root.get(t, t) for t in op.inputs]
        if op.kind == Fusion.BARRIER:
            stored.update(inputs)
        if op.kind <= Fusion.BARRIER or not any(t in stored or t in readers for t in op.outputs):
            continue
        output = op.outputs[0]
        if output in stored or not _fuses(op, sizes, readers[output], hardware):
            kernels.append(_FusedOps(position, op))
            hosts = {kernels[-1]}
            if hardware.platform == "cpu" and op.kind == Fusion.CHEAP:
                # A transposed copy computes its values again, and does not read the stored ones.
                copies = {kernel for kernel in readers[output] if kernel.op.kind == Fusion.MOVE}
                readers[output] -= copies
                hosts |= copies
        else:
            hosts = readers.pop(output)
        for host in hosts:
            host.members.append(op)
        for t in inputs:
            readers[t].update(hosts)
        if op.kind == Fusion.HEAVY:
            stored.update(inputs)
    for t, hosts in readers.items():
        for host in hosts:
            host.reads.add(t)
    return kernels[::-1]


def _fuses(
    op: Operation, sizes: Sequence[int], readers: Collection[_FusedOps], hardware: Hardware
) -> bool:
    """Returns whether XLA computes `op` inside the kernels that read it, and stores no result."""
    if op.kind >= Fusion.REDUCE or (op.kind == Fusion.COSTLY and len(readers) > 1):
        return False
    if hardware.platform == "cpu" and any(kernel.op.kind == Fusion.REDUCE for kernel in readers):
        # A CPU reduces in a library, which fuses only operands of one shape, and scalars.
        size = sizes[op.outputs[0]]
        return op.kind != Fusion.MOVE and all(sizes[t] == size or sizes[t] <= 8 for t in op.inputs)
    return True
