"""Turns a scheduled module into linked operations in the order in which they run.

As in XLA's own analysis, a loop's body appears once, and a conditional's branches one after the
other, all just before the operation that calls them.
"""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any, NamedTuple

# Operations whose computations run as a part of the schedule, with buffers of their own.
_CALLERS = frozenset({"while", "conditional", "call", "async-start"})
# Operations that hand their operands on without reading them.
_FORWARDING = frozenset(
    {"tuple", "get-tuple-element", "bitcast", "opt-barrier", "while", "conditional", "call"}
)
# Operations whose result holds their first operand's values, but for any that they define.
_IDENTITIES = frozenset(
    {
        "bitcast",
        "opt-barrier",
        "add-dependency",
        "domain",
        "copy",
        "async-update",
        "all-reduce-done",
    }
)
# XLA puts the computation's number into the upper half of some ids, and leaves it out of others.
_LOCAL = 2**32 - 1


@dataclasses.dataclass(eq=False)
class HloOp:
    """One instruction.

    Attributes:
        caller: The loop, conditional, call or fusion that it is in.
        roots: The last operation of each computation that it calls. A loop's body is the first.
        time: Its place in the schedule, or -1 inside a fusion.
        values: The values in its result, by their index in nested tuples.
    """

    proto: Any
    opcode: str
    caller: HloOp | None
    operands: list[HloOp] = dataclasses.field(default_factory=list)
    roots: list[HloOp] = dataclasses.field(default_factory=list)
    time: int = -1
    values: Values = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(eq=False)
class HloValue:
    """An array at `index` in the result of its `maker`, which lives from `start` through `stop`."""

    maker: HloOp
    index: tuple[int, ...]
    start: int
    stop: int
    readers: list[HloOp] = dataclasses.field(default_factory=list)

    @property
    def shape(self) -> Any:
        shape = self.maker.proto.shape
        for i in self.index:
            shape = shape.parts[i]
        return shape


Values = dict[tuple[int, ...], HloValue]


class Carry(NamedTuple):
    """The values of one element of a loop's state: before, in and after the loop."""

    initial: HloValue
    updated: HloValue
    members: list[HloValue]


class HloGraph:
    """The operations of a module and the values that they make.

    Attributes:
        schedule: The operations that run, in order.
        root: The one that gives the module's results.
        values: The values by XLA's ids.
    """

    def __init__(self, module: Any, assignment: Any) -> None:
        self._computations = {x.id: x for x in module.computations}
        self._sequences = {x.computation_id: x.sequence for x in module.schedule.entries}
        self._by_id: dict[int, HloOp] = {}
        self._ends: dict[HloOp, int] = {}  # When the computation of each root is over.
        self._parameters: dict[HloOp, list[HloOp]] = {}
        self.schedule: list[HloOp] = []
        self.root = self._read(module.entry_id, None)
        self.values: dict[int, HloValue] = {}
        self._place_values(assignment)

    def fused_root(self, fusion: HloOp) -> HloOp:
        """Returns the last operation inside a fusion, whose insides are read on demand."""
        if not fusion.roots:
            fusion.roots.append(self._read(fusion.proto.callee_ids[0], fusion))
        return fusion.roots[0]

    def carries(self) -> list[Carry]:
        """Lists the elements of all loops' states that their bodies replace."""
        found = []
        for loop in (op for op in self.schedule if op.opcode == "while"):
            holders = [loop.operands[0], loop.roots[0], loop, *self._parameters[loop]]
            for index in loop.values:
                members = [op.values[index] for op in holders if index in op.values]
                if len(members) == len(holders) and members[0] is not members[1]:
                    found.append(Carry(members[0], members[1], members))
        return found

    def _read(self, computation_id: int, caller: HloOp | None) -> HloOp:
        """Links a computation's operations, schedules them unless fused, and returns the root."""
        computation = self._computations[computation_id]
        ops = {x.id & _LOCAL: HloOp(x, x.opcode, caller) for x in computation.instructions}
        for op in ops.values():
            op.operands = [ops[i & _LOCAL] for i in op.proto.operand_ids]
        root = ops[computation.root_id & _LOCAL]
        if caller and caller.opcode == "fusion":
            return root
        sequence = self._sequences.get(computation_id)
        for op in (ops[i & _LOCAL] for i in (sequence.instruction_ids if sequence else ops)):
            if op.opcode in _CALLERS:
                # A loop lists its body first, but its condition runs first.
                step = -1 if op.opcode == "while" else 1
                op.roots = [self._read(i, op) for i in list(op.proto.callee_ids)[::step]][::step]
            elif op.opcode == "parameter" and caller:
                self._parameters.setdefault(caller, []).append(op)
            op.time, self._by_id[op.proto.id] = len(self.schedule), op
            self.schedule.append(op)
        self._ends[root] = len(self.schedule) - 1
        return root

    def _place_values(self, assignment: Any) -> None:
        """Finds where each value appears, and so how long it must be kept."""
        for given in assignment.values:
            if op := self._by_id.get(given.defined_at.instruction_id):
                index = tuple(given.defined_at.index)
                self.values[given.id] = op.values[index] = HloValue(op, index, op.time, op.time)
        for op in self.schedule:
            op.values = self._handed_on(op) | op.values
            for operand in () if op.opcode in _FORWARDING else op.operands:
                for value in operand.values.values():
                    value.stop = op.time
                    value.readers.append(op)
        for root, end in self._ends.items():
            for value in root.values.values():
                value.stop = max(value.stop, end)
        # A loop's state is in place from its first operation on, whenever the body names it.
        for carry in self.carries():
            initial, _, _, *inside = carry.members
            initial.stop = max(initial.stop, inside[0].start - 1)
            for value, following in itertools.pairwise(inside):
                value.stop = max(value.stop, following.start - 1)

    def _handed_on(self, op: HloOp) -> Values:
        """Returns the values that an operation's result shares with its operands or callees."""
        if op.opcode == "parameter":
            if not (caller := op.caller):
                return {}
            # A conditional's first operand chooses the branch, and each branch has one of the rest.
            is_branch = caller.opcode == "conditional"
            number = self._parameters[caller].index(op) + 1 if is_branch else 0
            return caller.operands[number + op.proto.parameter_number].values
        operands = [x.values for x in op.operands]
        if op.opcode == "tuple":
            return _tupled(operands)
        if op.opcode == "get-tuple-element":
            return _element(operands[0], op.proto.tuple_index)
        if op.opcode in ("while", "call", "conditional"):
            return op.roots[0].values
        if op.opcode in _IDENTITIES:
            return operands[0]
        # An asynchronous operation holds its operands and its result until it is done.
        if op.opcode == "async-start":
            return _tupled([_tupled(operands), op.roots[0].values])
        if op.opcode in ("all-gather-start", "collective-permute-start", "send"):
            is_one = not op.proto.shape.parts[0].parts
            return _tupled([operands[0] if is_one else _tupled(operands)])
        if op.opcode == "copy-start":
            return _tupled([{}, operands[0]])
        if op.opcode.endswith("-done"):
            return _element(operands[0], 0 if op.opcode in ("copy-done", "recv-done") else 1)
        return {}


def _tupled(elements: list[Values]) -> Values:
    return {(i, *index): x for i, values in enumerate(elements) for index, x in values.items()}


def _element(values: Values, i: int) -> Values:
    return {index[1:]: x for index, x in values.items() if index and index[0] == i}
