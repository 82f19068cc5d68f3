"""Counts the bytes that a compiled step moves and the FLOPs of its matmuls, from optimised HLO.

XLA's own `cost_analysis` counts a loop's body once, so it cannot compare a step in tiles with one
that is not. Here a body counts as often as it runs. Each kernel is taken to read the parts of its
operands that it uses once, and to write its results once. Caches, a matmul's repeated reads of its
tiles, and the libraries' scratch space are all left out.
"""

import collections
import dataclasses
import functools
import math
import re
from collections.abc import Callable
from typing import NamedTuple

from jaxckpt.devices.hlo_text import Computation, Instruction, parse
from jaxckpt.ir.params import RARE_BRANCH

# These name or reinterpret buffers, and launch nothing.
_FREE = {
    *("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"),
    *("after-all", "add-dependency", "partition-id", "replica-id"),
}
_SLICES = {"slice", "dynamic-slice", "gather"}
_UPDATES = {"dynamic-update-slice": 1, "scatter": 2}  # Which operand is the update.
# One element of their result can depend on many of an operand's.
_CONTRACTIONS = {"dot", "convolution", "reduce", "reduce-window", "sort", "custom-call", "fusion"}


class Kernel(NamedTuple):
    """A call of a fused kernel. `part` is "forward" or "backward"."""

    name: str
    part: str
    flops: int


@dataclasses.dataclass(frozen=True)
class Work:
    """What one run of a computation does on one device.

    Attributes:
        kernels: How often each fused kernel is called, by its part and name.
        caveats: What could not be counted exactly, and what was done with it.
    """

    bytes: int = 0
    flops: int = 0
    kernels: dict[tuple[str, str], int] = dataclasses.field(default_factory=dict)
    caveats: frozenset[str] = frozenset()

    def __add__(self, other: "Work") -> "Work":
        keys = self.kernels | other.kernels
        return Work(
            bytes=self.bytes + other.bytes,
            flops=self.flops + other.flops,
            kernels={key: self.kernels.get(key, 0) + other.kernels.get(key, 0) for key in keys},
            caveats=self.caveats | other.caveats,
        )

    def __mul__(self, times: int) -> "Work":
        kernels = {key: times * calls for key, calls in self.kernels.items()}
        return Work(times * self.bytes, times * self.flops, kernels, self.caveats)

    def kernels_in(self, part: str) -> str:
        """Lists the forward or the backward kernels, with the number of calls of each."""
        calls = [f"{name} ×{n or '?'}" for (own, name), n in self.kernels.items() if own == part]
        return ", ".join(calls) or "none"


class Course(NamedTuple):
    """Says what a batch makes of the branches and loops that depend on it.

    Attributes:
        pick: `min` or `max`: whether it takes the cheapest or the costliest branch with a kernel.
        trips: From the queries of a kernel in a loop of unknown length, to that length.
    """

    pick: Callable[..., Work] = max
    trips: Callable[[int], int] | None = None


def work_of(
    text: str,
    kernel_of: Callable[[Instruction], Kernel | None] = lambda _: None,
    course: Course = Course(),  # noqa: B008
) -> Work:
    """Counts the work of the module that `Compiled.as_text()` gave.

    Args:
        text: The module.
        kernel_of: Recognises a custom call as a fused kernel, whose FLOPs the HLO does not show.
    """
    computations, entry = parse(text)
    if not entry:
        raise ValueError("The text has no entry computation. Pass Compiled.as_text().")

    @functools.cache
    def total(name: str) -> Work:
        return sum(map(one, computations[name].instructions), Work())

    def one(op: Instruction) -> Work:
        if op.opcode in _FREE or op.target == "AllocateBuffer":
            return Work()
        if op.opcode == "while":
            body, condition = map(total, op.callees("body", "condition"))
            if op.trips is not None:
                return body * op.trips + condition * (op.trips + 1)
            calls = filter(kernel_of, computations[op.callees("body")[0]].instructions)
            if course.trips and (call := next(calls, None)):
                return (body + condition) * course.trips(call.operands[0].results[0].shape[-3])
            return body * 0 + _caveat("a loop of unknown length, which is left out")
        if op.opcode == "conditional":
            branches = [total(name) for name in op.branches]
            if f'{RARE_BRANCH}/cond"' in op.attributes and not any(x.kernels for x in branches):
                return min(branches, key=lambda branch: (branch.flops, branch.bytes))
            return _taken(branches, course.pick)
        if op.opcode in ("fusion", "fusion-start"):
            (name,) = op.callees("calls")
            return dataclasses.replace(total(name), bytes=_fusion_bytes(computations[name]))
        if op.opcode in ("call", "call-start", "async-start"):
            return total(*op.callees("calls", "to_apply"))
        if op.opcode in ("fusion-done", "call-done", "async-done"):
            return Work()
        return Work(bytes=_bytes(op)) + _arithmetic(op, kernel_of)

    return total(entry)


def _caveat(text: str) -> Work:
    return Work(caveats=frozenset([text]))


def _taken(branches: list[Work], pick: Callable[..., Work]) -> Work:
    """Picks a branch with a fused kernel, as any other is the fallback for an unusual mask."""
    if fused := [branch for branch in branches if branch.kernels]:
        return pick(fused, key=lambda branch: (branch.flops, branch.bytes))
    costliest = max(branches, key=lambda branch: (branch.flops, branch.bytes))
    if all((x.flops, x.caveats) == (costliest.flops, costliest.caveats) for x in branches):
        return costliest
    return costliest + _caveat(
        "a conditional with no fused kernel, counted by its costliest branch"
    )


def _arithmetic(op: Instruction, kernel_of: Callable[[Instruction], Kernel | None]) -> Work:
    if op.opcode == "dot" or op.target.startswith("__cublas$"):
        axes = op.find(r'lhs_contracting_dim(?:s=\{|ensions":\s*\[)([^]}]*)')
        lhs = op.operands[0].results[0].shape
        depth = math.prod(lhs[int(axis)] for axis in re.findall(r"\d+", axes))
        return Work(flops=2 * op.results[0].size * depth)
    if op.target and (kernel := kernel_of(op)):
        return Work(flops=kernel.flops, kernels={(kernel.part, kernel.name): 1})
    if op.target or op.opcode in ("convolution", "ragged-dot"):
        return _caveat(f"a call of {op.target or op.opcode}, whose FLOPs are left out")
    return Work()


def _bytes(op: Instruction) -> int:
    """Counts the bytes that an instruction outside a fusion reads and writes."""
    read = sum(array.bytes_in() for operand in op.operands for array in operand.results)
    written = sum(array.bytes_in() for array in op.results)
    if op.opcode.endswith("-start"):
        return read
    if op.opcode.endswith("-done"):
        return written
    if op.opcode in _SLICES:
        return read - op.operands[0].results[0].bytes_in() + 2 * written
    if _is_update(op):
        update = op.operands[_UPDATES[op.opcode]].results[0].bytes_in()
        return read - written + update * (2 if op.opcode == "scatter" else 1)
    if (
        op.target.startswith(("__cublas$", "__cudnn$"))
        and op.results[-1].dtype in ("u8", "s8")
        and len(op.results) > 1
    ):
        return read + written - op.results[-1].bytes_in()  # The last result is scratch space.
    return read + written


def _is_update(op: Instruction) -> bool:
    return op.opcode in _UPDATES and len(op.results) == 1


def _source(op: Instruction) -> Instruction:
    """Looks through bitcasts."""
    return _source(op.operands[0]) if op.opcode == "bitcast" else op


def _updates_in_place(op: Instruction) -> list[Instruction]:
    """Returns the chain of updates that makes this result out of a parameter's buffer, if any."""
    chain, op = [], _source(op)
    while _is_update(op):
        chain.append(op)
        op = _source(op.operands[0])
    return chain if op.opcode == "parameter" else []


def _fusion_bytes(fusion: Computation) -> int:
    """Counts what a fusion writes, and follows that back to the parts of its operands it reads."""
    # For each value, how many of its elements are used through each slice. None is for no slice.
    used: dict[Instruction, dict[Instruction | None, int]] = collections.defaultdict(dict)
    moved = 0
    for output in fusion.root.operands if fusion.root.opcode == "tuple" else [fusion.root]:
        updates = _updates_in_place(output)
        if not updates:
            moved += sum(array.bytes_in() for array in output.results)
            used[output][None] = output.size
        for op in updates:
            update = op.operands[_UPDATES[op.opcode]]
            moved += op.results[0].bytes_in(update.size)
            for operand in op.operands[1:]:
                used[operand][None] = operand.size
            if op.opcode == "scatter":  # It adds to what is there.
                used[op.operands[0]][op] = update.size

    for op in reversed(fusion.instructions):
        uses = used.get(op)
        if not uses:
            continue
        count = min(sum(uses.values()), op.size)
        if op.opcode == "parameter" and op.size:
            moved += sum(array.bytes_in(array.size * count // op.size) for array in op.results)
        for place, operand in enumerate(op.operands):
            if op.opcode in _SLICES and place == 0:
                wanted: dict[Instruction | None, int] = {op: count}
            elif op.opcode in _CONTRACTIONS or count == op.size:
                wanted = {None: operand.size}
            else:
                wanted = uses
            for key, elements in wanted.items():
                used[operand][key] = max(used[operand].get(key, 0), elements)
    return moved
