"""Gathers the keys and leaves each device a share of the queries, with even work under any band.

With a run of consecutive queries each, a causal mask would give the last device almost twice the
mean work. So the queries are dealt out like cards: of `n` devices, device `i` takes the stripe of
queries `i, i + n, i + 2n, ...`, as in Striped Attention (Brandon et al., 2023). That is one
all-to-all. Where all queries see the same keys, they stay where they are.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxckpt.ir.axes.states import Mapped, State
from jaxckpt.ir.axes.tiles import Tile
from jaxckpt.ir.program import Split
from jaxckpt.rewrites.tiling.attention import Attention
from jaxckpt.rewrites.tiling.masks.terms import QUERIES
from jaxckpt.rewrites.tiling.sequence import ShardedSequence, pinned, received_bytes
from jaxckpt.types import PyTree, Value


@dataclasses.dataclass(frozen=True)
class _Strided(Tile):
    """A tile of every `stride`-th slice from `start` on. The last slice stands for any beyond."""

    stride: int = 1

    def cut(self, x: Value, state: State) -> Value:
        if not isinstance(state, Mapped):
            return super().cut(x, state)
        places = self.start + self.stride * lax.iota(np.int32, self.size)
        own = jnp.take(
            _apart(jnp.asarray(x), state, self.length), places, state.dim + 1, mode="clip"
        )
        return own.reshape(self.shape(jnp.shape(x), state))


@dataclasses.dataclass(frozen=True)
class QueryShares:
    """A division of `length` queries among the devices, into stripes or else consecutive runs.

    An array of the queries that is dealt has a new first dimension, with one entry for each device.
    The `split` that a method takes is the array's sharding on the other mesh axes.
    """

    sequence: ShardedSequence
    length: int
    is_striped: bool

    @property
    def description(self) -> str:
        """Returns the words for a plan's report."""
        return "keys gathered" + (" for striped queries" if self.is_striped else "")

    @property
    def each(self) -> int:
        """Returns the number of queries on one device, with padding."""
        return math.ceil(self.length / self.sequence.devices)

    def tile(self, size: int) -> Tile:
        """Returns the first `size` queries of the first device, as a tile of the whole sequence."""
        on = tuple(axis.name for axis in self.sequence.axes)
        if self.is_striped:
            return _Strided(self.length, size, 1, 0, on=on, stride=self.sequence.devices)
        return Tile(self.length, size, 1, 0, on=on)

    def place(self, device: Value, index: Value) -> Value:
        """Returns where a device's query `index` lies in the whole sequence."""
        if self.is_striped:
            return index * self.sequence.devices + device
        return device * self.each + index

    def dealt(
        self, x: Value, state: Mapped, split: Split, padding: Literal["edge", "constant"] = "edge"
    ) -> Value:
        """Deals an array out. It is padded with copies of the last query, or with zeros."""
        devices, dim, shape = self.sequence.devices, state.dim, x.shape
        x = _apart(x, state, self.length)
        if extra := devices * self.each - self.length:
            x = jnp.pad(x, [(0, extra * (d == dim + 1)) for d in range(x.ndim)], padding)
        parts = (self.each, devices) if self.is_striped else (devices, self.each)
        x = x.reshape(*x.shape[: dim + 1], *parts, *x.shape[dim + 2 :])
        x = jnp.moveaxis(x, dim + 1 + self.is_striped, 0)
        x = x.reshape(devices, *Tile(self.length, self.each, 1, 0).shape(shape, state))
        if self.is_striped:
            x = pinned(x, ((), *self.sequence.put_on(split, dim)))
        return pinned(x, (self.sequence.axes, *split))

    def collected(self, x: Value, state: Mapped, split: Split) -> Value:
        """Undoes `dealt`, and gives an array that is sharded along its queries."""
        dim, by_tokens = state.dim, self.sequence.put_on(split, state.dim)
        shape = Tile(self.each, self.length, 1, 0).shape(x.shape[1:], state)
        x = pinned(x, (self.sequence.axes, *split))
        if self.is_striped:
            x = pinned(x, ((), *by_tokens))
        x = _apart(x, Mapped(dim + 1, state.inner), self.each)
        x = jnp.moveaxis(x, 0, dim + 1 + self.is_striped)
        x = x.reshape(*x.shape[: dim + 1], -1, *x.shape[dim + 3 :])
        return pinned(lax.slice_in_dim(x, 0, self.length, axis=dim + 1).reshape(shape), by_tokens)


@dataclasses.dataclass(frozen=True, eq=False)
class Gathering:
    """Runs a function of an attention's operands on each device's queries and on all keys.

    The function is mapped over a sharded axis with `vmap`. The user's operations could not run
    under `shard_map`, as they were traced on a mesh with no manual axes.
    """

    attention: Attention
    shares: QueryShares

    @classmethod
    def of(cls, attention: Attention) -> "Gathering":
        """Returns the gathering with stripes if a mask, or the length, makes runs uneven."""
        sequence, length = attention.sequence, attention.lengths[QUERIES]
        assert sequence is not None
        is_uneven = any(factor.term.is_pairwise for factor in attention.score_ops.hiding)
        is_striped = is_uneven or length % sequence.devices != 0
        return cls(attention, QueryShares(sequence, length, is_striped))

    @property
    def description(self) -> str:
        return self.shares.description

    @property
    def traffic(self) -> float:
        """Returns the bytes that a device receives. Both passes fetch the operands anew."""
        sequence, attention = self.shares.sequence, self.attention
        avals, total = sequence.region.graph.program.avals, 0.0
        states = [*(queries for queries, _ in attention.states), attention.result_rows]
        for v, state in zip((*attention.operands, *sequence.region.outputs), states, strict=True):
            split = sequence.taken_off(sequence.home(v))
            if isinstance(state, Mapped):
                split = sequence.put_on(split, state.dim)
            if isinstance(state, Mapped) and self.shares.is_striped:
                total += received_bytes(avals[v], split, sequence.devices)
            else:
                total += sequence.moved_bytes(v, split)
        return 3 * total

    def around(self, attend: Callable[..., Sequence[Value]], args: Sequence[Value]) -> list[Value]:
        """Runs `attend`, which moves data in its own passes, with its ends pinned in place."""
        return self.shares.sequence.around(attend, args, self.attention.operands)

    def whole(self, args: Sequence[Value]) -> list[Value]:
        """Gathers each operand along the sequence."""
        return list(map(self.shares.sequence.entering, args, self.attention.operands, self._splits))

    def mapped(self, fn: Callable[..., PyTree], args: Sequence[Value], *dealt: PyTree) -> PyTree:
        """Calls `fn(device, operands, *dealt)` for each device, and stacks the results."""
        states = [queries for queries, _ in self.attention.states]
        operands = [
            self.shares.dealt(x, state, split) if isinstance(state, Mapped) else whole
            for x, whole, state, split in zip(
                args, self.whole(args), states, self._splits, strict=True
            )
        ]
        sequence, in_axes = self.shares.sequence, [0 if state else None for state in states]
        devices = pinned(jnp.arange(sequence.devices, dtype=np.int32), (sequence.axes,))
        return jax.vmap(fn, (0, in_axes, *[0] * len(dealt)))(devices, operands, *dealt)

    def dealt_result(self, x: Value) -> Value:
        """Deals out the result or its cotangent, with zeros for the queries that are padding."""
        return self.shares.dealt(x, self.attention.result_rows, self._result, "constant")

    def result(self, stacked: Value) -> Value:
        """Joins the devices' results."""
        return self.shares.collected(stacked, self.attention.result_rows, self._result)

    def gradient(self, stacked: Value, i: int) -> Value:
        """Joins the devices' gradients for the operand `i`."""
        sequence, state = self.shares.sequence, self.attention.states[i][QUERIES]
        if isinstance(state, Mapped):
            return self.shares.collected(stacked, state, self._splits[i])
        total = pinned(stacked, (sequence.axes, *self._splits[i])).sum(axis=0)
        return pinned(total, sequence.home(self.attention.operands[i]))

    @property
    def _splits(self) -> list[Split]:
        sequence = self.shares.sequence
        return [sequence.taken_off(sequence.home(v)) for v in self.attention.operands]

    @property
    def _result(self) -> Split:
        mix = self.attention.mix.program
        return mix.split(mix.outputs[0])


def _apart(x: Value, state: Mapped, length: int) -> Value:
    """Splits the dimension that holds an axis of `length` into three, with the axis second."""
    before, (size, *after) = x.shape[: state.dim], x.shape[state.dim :]
    return x.reshape(*before, size // (length * state.inner), length, state.inner, *after)
