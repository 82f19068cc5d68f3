"""Finds the calls of a Python function that a program makes again and again.

A model of plain functions leaves no names in its trace. But JAX records the Python stack of each
operation, and the operations of one call share the stack above that call.
"""

import dis
import functools
import itertools
import os
from collections import defaultdict
from collections.abc import Sequence
from types import CodeType
from typing import Any

import jax

from jaxckpt.callers import OURS
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program

# Each frame's code and the instruction that it is at, from the outermost frame on.
_Stack = tuple[tuple[CodeType, int], ...]
_FOREIGN = (jax.__path__[0] + os.sep, OURS)


def repeated_calls(program: Program) -> list[tuple[int, int]]:
    """Returns the ranges of nodes of the outermost calls that repeat and hold a matmul."""
    stacks = [_stack_of(node) for node in program.nodes]
    heavy = [any(inner.is_a(Op.MATMUL) for inner in node.walk()) for node in program.nodes]

    def search(nodes: range, depth: int) -> list[range]:
        calls = defaultdict[CodeType, list[range]](list)
        for callee, run in itertools.groupby(nodes, lambda i: _call_at(stacks[i], depth)):
            members = list(run)
            if callee and any(heavy[i] for i in members):
                calls[callee[1]] += _calls_in(range(members[0], members[-1] + 1), stacks, depth)
        found: list[range] = []
        for alike in calls.values():
            found += alike if len(alike) > 1 else search(alike[0], depth + 1)
        return found

    return sorted((call.start, call.stop) for call in search(range(len(stacks)), 0))


def _stack_of(node: Node) -> _Stack:
    """Returns the Python stack of a node, without JAX's frames and our own."""
    # A jitted function is traced once, so its operations hold the stack of its first call.
    traceback: Any = (node.eqn, *node.callers)[-1].source_info.traceback
    frames = zip(*traceback.raw_frames(), strict=True) if traceback else ()
    return tuple(x for x in frames if not x[0].co_filename.startswith(_FOREIGN))[::-1]


def _call_at(stack: _Stack, depth: int) -> tuple[_Stack, CodeType] | None:
    """Returns where the frame at `depth` was called from, and its code."""
    return (stack[:depth], stack[depth][0]) if depth < len(stack) else None


def _calls_in(run: range, stacks: Sequence[_Stack], depth: int) -> list[range]:
    """Splits the nodes of back-to-back calls from one place, as a Python loop makes them.

    Nothing marks where such a call returns, so the next starts where the first stack comes again.
    That tells nothing if the call has a loop of its own around that stack.
    """
    first = stacks[run.start]
    if any(_is_in_loop(*frame) for frame in first[depth:]):
        return [run]
    starts = (i for i in run[1:] if stacks[i] == first != stacks[i - 1])
    return [range(*ends) for ends in itertools.pairwise([run.start, *starts, run.stop])]


@functools.lru_cache(maxsize=1024)
def _is_in_loop(code: CodeType, offset: int) -> bool:
    """Returns whether a later instruction of `code` jumps back to `offset` or before it."""
    jumps = (x for x in dis.get_instructions(code) if x.opcode in dis.hasjrel)
    return any(jump.argval <= offset <= jump.offset for jump in jumps)
