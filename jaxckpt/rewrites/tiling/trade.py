"""Trades tokens for heads, so that each device has the whole sequence of some of the heads.

That is one all-to-all for each of the queries, keys, values and result, and one for each gradient,
as in DeepSpeed-Ulysses (Jacobs et al., 2023). Between them, attention runs as it does under tensor
parallelism, whatever its mask is, and every device has the same work. Rows can stand in for heads.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Self

from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Program, Split
from jaxckpt.ir.sharding import exchange_of, with_shardings
from jaxckpt.rewrites.tiling.attention import Attention
from jaxckpt.rewrites.tiling.sequence import ShardedSequence, pinned, shard_count
from jaxckpt.types import Value


@dataclasses.dataclass(frozen=True, eq=False)
class Trade:
    """The shardings of an attention whose sequence's mesh axes divide another dimension instead.

    Attributes:
        dim: That dimension, in the scores as their matmul gives them.
        operands: The sharding of each operand. One that lacks the dimension is gathered.
        result: The sharding of the result.
    """

    attention: Attention
    sequence: ShardedSequence
    dim: int
    operands: Sequence[Split]
    result: Split

    @classmethod
    def along(cls, attention: Attention, dim: int) -> Self | None:
        """Returns the trade for a dimension, if it divides all matmuls evenly among the devices."""
        sequence, start = attention.sequence, attention.score_ops.start.v
        assert sequence is not None
        scores, mix = attention.scores.program, attention.mix.program
        # An axis that does not lead spreads only to the dimensions that it divides.
        even = dataclasses.replace(
            sequence, axes=tuple(axis._replace(leading=False) for axis in sequence.axes)
        )
        split = even.put_on(scores.split(start), dim)
        if scores.shape(start)[dim] % shard_count([split[dim]]):
            return None
        first = with_shardings(dataclasses.replace(scores, splits={}), {start: split})
        weights = {mix.inputs[0]: first.split(first.outputs[0])}
        second = with_shardings(dataclasses.replace(mix, splits={}), weights)
        counts = zip(
            _sharing(scores) + _sharing(mix), _sharing(first) + _sharing(second), strict=True
        )
        if any(after < before * sequence.devices for before, after in counts):
            return None
        inputs = [*map(first.split, first.inputs), *map(second.split, second.inputs[1:])]
        operands = [inputs[i] for i in attention.slots.first]
        return cls(attention, sequence, dim, operands, second.split(second.outputs[0]))

    @property
    def description(self) -> str:
        """Returns the words for a plan's report. Only convention tells rows from heads."""
        is_rows = len(self.result) > 3 and self.result[0] != self.sequence.taken_off(self.result)[0]
        return f"tokens traded for {'rows' if is_rows else 'heads'}"

    @property
    def traffic(self) -> float:
        """Returns the bytes that a device receives in both passes."""
        values = (*self.attention.operands, *self.sequence.region.outputs)
        return 2 * sum(map(self.sequence.moved_bytes, values, (*self.operands, self.result)))

    def around(self, attend: Callable[..., Sequence[Value]], args: Sequence[Value]) -> list[Value]:
        """Runs `attend` on the traded operands, and trades its first result back.

        The moves lie outside the hand-written passes, so the backward pass finds its operands and
        the result where the forward pass had them.
        """
        traded = map(self.sequence.entering, args, self.attention.operands, self.operands)
        return [self.sequence.leaving(pinned(attend(*traded)[0], self.result))]

    def traded(self, args: Sequence[Value]) -> list[Value]:
        """Moves operands to their traded shardings, unless they have those already."""
        return list(map(pinned, args, self.operands))


def trades_of(attention: Attention) -> list[Trade]:
    """Lists the trades that divide an attention's work evenly, from its last dimension back."""
    start = attention.score_ops.start
    tokens = {getattr(state, "dim", None) for state in start.states[:2]}
    dims = [d for d in range(len(attention.scores.program.shape(start.v))) if d not in tokens]
    return list(filter(None, (Trade.along(attention, dim) for dim in reversed(dims))))


def _sharing(program: Program) -> list[int]:
    """Counts, for each matmul, the devices that share its work."""
    return [exchange_of(node, program).devices for node in program.nodes if node.is_a(Op.MATMUL)]
