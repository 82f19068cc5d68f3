"""Finds the line, the module and the pass to which each value belongs.

Most operations carry these. But XLA makes copies and fusions that have none, a scan's stacked
residuals start as anonymous zeros, and a tile loop's own operations are nobody's line. Such a value
takes after what fills it, or else after what reads it.
"""

import collections
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxckpt.buffers.graph import HloGraph, HloOp, HloValue
from jaxckpt.buffers.names import Phase, parse_name
from jaxckpt.buffers.sources import Author, Source, StackTable

# The operations that one search may visit.
_REACH = 64
_ANONYMOUS = frozenset({"parameter", "constant", "tuple", "get-tuple-element", "while", "bitcast"})
# What JAX itself adds to a scan, to slice its inputs and stack its results.
_STACKING = frozenset(
    {"dynamic_update_slice", "dynamic_slice", "broadcast_in_dim", "squeeze", "while", "closed_call"}
)

_Position = tuple[HloOp, tuple[int, ...]]


class Provenance(NamedTuple):
    """Where a value comes from. `phase` is None if its operation is outside any derivative."""

    author: Author = Author.NOBODY
    source: Source | None = None
    module: str = ""
    operation: str = ""
    phase: Phase | None = None


class Origins:
    """Looks up the origins of a module's values."""

    def __init__(self, graph: HloGraph, stacks: Any) -> None:
        self._graph, self._stacks = graph, StackTable(stacks)
        self._carries = {x: carry for carry in graph.carries() for x in carry.members[2:]}
        self._initial = {carry.initial: carry for carry in self._carries.values()}
        self._labels: dict[HloOp, Provenance] = {}
        self._late = self._after_backward()

    def of(self, value: HloValue) -> Provenance:
        """Returns the best origin that is near a value."""
        own = self._label(value.maker)
        starts = [(value.maker, value.index)]
        if (carry := self._initial.get(value)) and self._is_blank(value.maker):
            starts = [(carry.updated.maker, carry.updated.index)]
        best = Provenance()
        for op in self._near(value, starts):
            label = self._label(op)
            if label.author > best.author and not self._only_moves(op):
                best = label
            if best.author == Author.USER:
                break
        if best.author < Author.USER:
            best = self._with_outer_line(best if best.author else own, value.maker)
        return best._replace(
            operation=best.operation or value.maker.opcode, phase=self._phase(value, best)
        )

    def first_reader(self, value: HloValue) -> Provenance:
        """Returns the origin of the nearest operation that reads a value, such as an argument."""
        best = Provenance()
        for op in self._downstream(value):
            if (label := self._label(op)).author > best.author and not self._only_moves(op):
                best = label
            if best.author == Author.USER:
                break
        return best

    def _near(self, value: HloValue, starts: list[_Position]) -> Iterator[HloOp]:
        """Yields what fills a value and then what reads it, unless a library computes it."""
        for op in self._upstream(starts):
            yield op
            # An optimizer's arithmetic is its own, and not that of the gradient which it reads.
            if self._label(op).author == Author.LIBRARY and not self._only_moves(op):
                return
        yield from self._downstream(value)

    def _upstream(self, starts: list[_Position]) -> Iterator[HloOp]:
        """Yields the operations that lead to these results, nearest first."""
        queue, seen = collections.deque(starts), set(starts)
        for _ in range(_REACH):
            if not queue:
                return
            op, index = queue.popleft()
            # One name stands for all results of a fusion, so its insides know better.
            if not (op.opcode == "fusion" and index):
                yield op
            for position in self._inputs(op, index):
                if position not in seen:
                    seen.add(position)
                    queue.append(position)

    def _inputs(self, op: HloOp, index: tuple[int, ...]) -> list[_Position]:
        """Lists the results from which one result of an operation is made."""
        if value := op.values.get(index):
            if carry := self._carries.get(value):
                made = (x for x in (carry.updated, carry.initial) if not self._is_blank(x.maker))
                return [(x.maker, x.index) for x in made]
            if value.maker is not op:
                return [(value.maker, value.index)]
        if op.opcode == "fusion":
            return [(self._graph.fused_root(op), index)]
        if op.opcode == "parameter" and op.caller and op.caller.opcode == "fusion":
            return [(op.caller.operands[op.proto.parameter_number], index)]
        if op.opcode == "tuple" and index:
            return [(op.operands[index[0]], index[1:])]
        if op.opcode == "get-tuple-element":
            return [(op.operands[0], (op.proto.tuple_index, *index))]
        if op.opcode == "dynamic-update-slice":
            return [(op.operands[1], ())]
        if op.opcode == "dynamic-slice":
            return [(op.operands[0], ())]
        return [(root, index) for root in op.roots] or [(x, ()) for x in op.operands]

    def _downstream(self, value: HloValue) -> Iterator[HloOp]:
        """Yields the operations that read a value or what is made from it, nearest first."""
        queue, seen = collections.deque([value]), {value}
        for _ in range(_REACH):
            if not queue:
                return
            value = queue.popleft()
            following = [x for reader in value.readers for x in reader.values.values()]
            if carry := self._initial.get(value):
                following += carry.members
            yield from value.readers[:_REACH]
            queue += (x for x in dict.fromkeys(following) if x not in seen)
            seen.update(following)

    def _label(self, op: HloOp) -> Provenance:
        """Returns what an operation's own metadata says."""
        if op not in self._labels:
            metadata = op.proto.metadata
            name = parse_name(metadata.op_name if op.opcode != "parameter" else "")
            line = self._stacks.line_of(metadata.frame_id)
            self._labels[op] = Provenance(*line, name.module, name.operation, name.phase)
        return self._labels[op]

    def _only_moves(self, op: HloOp) -> bool:
        """Tells whether an operation's line is just that of the loop or the call around it."""
        if op.opcode in _ANONYMOUS or op.opcode in ("copy", "call", "conditional"):
            return True
        operation, outer = self._label(op).operation, op.caller
        while outer and outer.opcode != "while":
            outer = outer.caller
        # `jax.checkpoint` rounds each residual, to keep XLA from computing it again.
        return operation == "reduce_precision" or (operation in _STACKING and outer is not None)

    def _is_blank(self, op: HloOp) -> bool:
        """Tells whether an operation only fills its result with a constant, or copies that."""
        if op.opcode == "copy":
            value = op.operands[0].values.get(())
            return value is not None and self._is_blank(value.maker)
        is_scalar = (x.opcode == "constant" and not x.proto.shape.dimensions for x in op.operands)
        return op.opcode != "parameter" and all(is_scalar)

    def _with_outer_line(self, origin: Provenance, op: HloOp) -> Provenance:
        """Gives an origin the line of a loop around it, as a body's stacks end at the body."""
        outer: HloOp | None = op
        while outer:
            if (label := self._label(outer)).author > origin.author:
                origin = origin._replace(author=label.author, source=label.source)
            outer = outer.caller
        return origin

    def _phase(self, value: HloValue, origin: Provenance) -> Phase:
        """Returns the pass in which a value is filled. A copy's is not that of its source."""
        carry = self._carries.get(value) or self._initial.get(value)
        if carry and (value is not carry.initial or self._is_blank(value.maker)):
            value = carry.updated
        own = self._label(value.maker)
        if own.phase and not self._only_moves(value.maker):
            return own.phase
        if not own.operation and origin.phase:
            return origin.phase
        phase = self._enclosing_phase(value.maker)
        if phase == "backward" and origin.phase == "recomputed":
            return "recomputed"
        return phase or ("update" if value.maker in self._late else "forward")

    def _enclosing_phase(self, op: HloOp) -> Phase | None:
        """Returns the pass that an operation names, or else the nearest loop or call around it."""
        return self._label(op).phase or (self._enclosing_phase(op.caller) if op.caller else None)

    def _after_backward(self) -> set[HloOp]:
        """Returns the operations outside any derivative that follow one, or that only feed such."""
        late: set[HloOp] = set()
        for op in self._graph.schedule:
            inputs = [*op.operands, *op.roots, *(x.maker for x in op.values.values())]
            if op.opcode == "parameter" and op.caller:
                inputs += op.caller.operands
            if self._label(op).phase == "backward" or not late.isdisjoint(inputs):
                late.add(op)
        for op in reversed(self._graph.schedule):
            readers = [reader for value in op.values.values() for reader in value.readers]
            if readers and all(x in late and not self._enclosing_phase(x) for x in readers):
                late.add(op)
        return late
