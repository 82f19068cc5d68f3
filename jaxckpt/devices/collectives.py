"""Counts the bytes that a compiled step sends between devices, from its optimised HLO.

XLA's partitioner chooses the collectives, so only the compiled step can tell. Each one is priced as
a ring would run it. In a group of n devices that each hold an operand of x bytes, one device sends:

| collective | bytes |
| --- | --- |
| all-gather | x (n - 1) |
| reduce-scatter, all-to-all | x (n - 1) / n |
| all-reduce | 2 x (n - 1) / n |
| collective-permute | x |
"""

import functools
import math
import re
from collections import Counter
from collections.abc import Callable

import jax

from jaxckpt.devices.hlo_text import Instruction, parse

_RINGS: dict[str, Callable[[int, int], int]] = {
    "all-gather": lambda x, n: x * (n - 1),
    "reduce-scatter": lambda x, n: x * (n - 1) // n,
    "all-reduce": lambda x, n: 2 * x * (n - 1) // n,
    "all-to-all": lambda x, n: x * (n - 1) // n,
    "collective-permute": lambda x, n: x * (n > 1),
}
# A `cond` traced directly inside the scope `ir.params.RARE_BRANCH`, whose true branch seldom runs.
_RARE_COND = r'(jaxckpt\.rare_branch\)*/cond)"'
_FUSED_KERNELS = ("__cudnn$fmha", "mosaic_gpu", "tpu_custom_call")


def sent_bytes(compiled: jax.stages.Compiled) -> dict[str, int]:
    """Returns the bytes that one device sends in one run, for each kind of collective that occurs.

    A loop's body counts as often as it runs, or once if that is not known. A conditional counts as
    its costliest branch, apart from those that are only there for unusual data. Text that cannot be
    read counts for nothing.
    """
    return sent_in_module(compiled.as_text() or "")


def sent_in_module(text: str) -> dict[str, int]:
    """Computes `sent_bytes` from the text of a module."""
    if not any(kind in text for kind in _RINGS):
        return {}
    computations, entry = parse(text)
    header = text[: text.find("\n")]
    devices = math.prod(map(int, re.findall(r"(?:num_partitions|replica_count)=(\d+)", header)))

    def instructions(name: str) -> list[Instruction]:
        return computations[name].instructions if name in computations else []

    @functools.cache
    def has_kernel(name: str) -> bool:
        return any(
            op.target.startswith(_FUSED_KERNELS) or any(map(has_kernel, _called(op) + op.branches))
            for op in instructions(name)
        )

    def usual_branches(op: Instruction) -> list[str]:
        if op.find(_RARE_COND):
            return op.branches[:1]
        # Beside a fused kernel, a branch without one is the fallback for a mask that it refuses.
        return list(filter(has_kernel, op.branches)) or op.branches

    @functools.cache
    def total(name: str) -> Counter[str]:
        sent: Counter[str] = Counter()
        for op in instructions(name):
            if (kind := op.opcode.removesuffix("-start")) in _RINGS:
                held = sum(array.bytes_in() for x in op.operands for array in x.results)
                sent[kind] += _RINGS[kind](held, _group_size(op) or devices)
            elif kind == "conditional":
                branches = [total(branch) for branch in usual_branches(op)]
                costliest = max(branches, key=lambda x: x.total(), default=Counter[str]())
                sent += costliest
            else:
                for callee in _called(op):
                    times = 1 if op.trips is None else op.trips
                    sent.update({key: times * size for key, size in total(callee).items()})
        return sent

    return {kind: size for kind in _RINGS if (size := total(entry)[kind])}


def _called(op: Instruction) -> list[str]:
    """Lists the computations that an instruction runs, if it is not the end of an async pair."""
    opcode = op.opcode.removesuffix("-start")
    if opcode == "while":
        return op.callees("condition", "body")
    return op.callees("calls", "to_apply") if opcode in ("fusion", "call", "async") else []


def _group_size(op: Instruction) -> int | None:
    """Returns how many devices exchange data with each other, or None if no groups are given."""
    if pairs := op.find(r"source_target_pairs=\{([\d,{} ]*)\}"):
        moves = any(source != target for source, target in re.findall(r"(\d+), ?(\d+)", pairs))
        return 2 if moves else 1
    # {{0,1},{2,3}} lists the groups.
    if first := op.find(r"replica_groups=\{\{([\d, ]+)\}"):
        return first.count(",") + 1
    # [4,2]<=[2,4]T(1,0) is 4 groups of 2.
    if size := op.find(r"replica_groups=\[\d+,(\d+)\]"):
        return int(size)
    # mesh['a'=2,'b'=4] {'a','b':(1)2} spans all of a, and a factor of 2 of b.
    if found := re.search(r"replica_groups=mesh\[([^]]*)\][^{]*\{([^}]*)\}", op.attributes):
        sizes = dict(re.findall(r"'([^']*)'=(\d+)", found[1]))
        axes = re.findall(r"'([^']*)'(?::\(\d+\)(\d+))?", found[2])
        return math.prod(int(factor or sizes.get(name, 1)) for name, factor in axes)
    return None
