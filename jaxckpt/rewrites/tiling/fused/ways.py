"""Lists the ways in which devices can divide a kernel's work, and estimates the time of each.

A sharded batch and sharded heads divide it as they are. Across a sharded sequence, the devices
either trade their tokens for heads, or keep a share of the queries and gather the keys. A trade
usually sends less, but wastes work on padding if the devices do not divide the heads.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt.devices.rates import Hardware
from jaxckpt.ir.axes.states import Mapped
from jaxckpt.ir.opaque import KernelCost
from jaxckpt.ir.program import MeshAxis, Split
from jaxckpt.rewrites.tiling.fused.mesh import Shards
from jaxckpt.rewrites.tiling.fused.problem import BatchMask, FusedKernel, Operands, Problem
from jaxckpt.rewrites.tiling.fused.striped import Striped, piece_of, runs_are_causal
from jaxckpt.rewrites.tiling.masks.bands import Band
from jaxckpt.rewrites.tiling.sequence import ShardedSequence, pinned, shard_count
from jaxckpt.rewrites.tiling.stripes import QueryShares
from jaxckpt.rewrites.tiling.trade import Trade
from jaxckpt.types import Value

MeshAxes = tuple[MeshAxis, ...]
# Both passes of a kernel hold this many matmuls, which run at this share of their full rate.
_MATMULS, _EFFICIENCY = 7, 0.6
# Each further call reads and writes about this many times the queries' bytes, in both passes.
_BYTES_OF_A_CALL = 16


@dataclasses.dataclass(frozen=True, eq=False)
class KernelWay:
    """A division of the problem `whole` along its batch and its heads, for which nothing moves.

    Subclasses also rearrange a kernel's arrays. Their methods take and give whole, sharded arrays.

    Attributes:
        batch: The mesh axes that divide the batch.
        heads: The mesh axes that divide the queries' heads.
        key_heads: The mesh axes that divide the keys' heads. They are `heads`, or none.
    """

    whole: Problem
    batch: MeshAxes
    heads: MeshAxes
    key_heads: MeshAxes

    @property
    def description(self) -> str:
        """Returns the words for a plan's report, which are none if nothing moves."""
        return ""

    @property
    def shards(self) -> Shards:
        return Shards(*map(_names, (self.batch, self.heads, self.key_heads)))

    def local(self, form: Problem) -> Problem:
        """Returns one device's share of `whole`, or of one of a kernel's variants of that."""
        rows, of_queries, of_keys = (
            shard_count([x]) for x in (self.batch, self.heads, self.key_heads)
        )
        heads = form.heads // of_keys
        groups = form.heads * form.groups // of_queries // heads
        return form._replace(batch=form.batch // rows, heads=heads, groups=groups)

    @property
    def called(self) -> Problem:
        """Returns the problem that a vendor's kernel is called with."""
        return self.local(self.whole)

    def kernel(self, vendor: FusedKernel) -> FusedKernel:
        """Returns the kernel that runs a `local` problem."""
        return vendor

    def conditions(self, seen: BatchMask) -> list[Value]:
        """Lists what must hold of a batch's mask for this way to be right."""
        return []

    def operands(self, x: Operands) -> Operands:
        """Rearranges the operands for `shards` to divide, differentiably."""
        return x

    def mask(self, seen: BatchMask) -> BatchMask:
        """Rearranges the mask for `shards` to divide."""
        return seen

    def arranged(self, result: Value) -> Value:
        """Rearranges plain attention's result as the devices' kernels return theirs."""
        return result

    def restored(self, result: Value) -> Value:
        """Undoes `arranged`."""
        return result

    def costs(self, vendor: FusedKernel) -> tuple[KernelCost, KernelCost]:
        """Estimates both passes, with what they move and the memory that it arrives in."""
        moved = sum(self._moved)
        forward, backward = vendor.costs(self.called)
        return (
            forward._replace(scratch=forward.scratch + moved, traffic=moved),
            backward._replace(scratch=backward.scratch + 2 * moved, traffic=2 * moved),
        )

    def seconds(self, hardware: Hardware) -> float:
        """Estimates the time of both passes on the busiest device, for any good kernel."""
        problem = self.called
        flops = _MATMULS * problem.matmul_flops(problem.band)
        again = (problem.calls - 1) * _BYTES_OF_A_CALL * problem.query_bytes
        computing = flops / (_EFFICIENCY * hardware.half_flops) + again / hardware.bandwidth
        return computing + self._traffic / hardware.link

    @property
    def _moved(self) -> tuple[int, int]:
        """Returns the bytes of the queries, and of the keys and values, that each pass fetches."""
        return 0, 0

    @property
    def _traffic(self) -> float:
        """Returns the bytes that a device receives in all, with the result and the gradients."""
        queries, keys = self._moved
        return 5 * queries + 3 * keys

    @property
    def _key_bytes(self) -> int:
        """Returns the bytes of the keys and values that one device works on."""
        return sum(map(math.prod, self.local(self.whole).shapes[1:3])) * self.whole.dtype.itemsize


@dataclasses.dataclass(frozen=True, eq=False)
class Traded(KernelWay):
    """A trade of tokens for heads or rows that the devices divide evenly."""

    trade: Trade

    @classmethod
    def of(cls, plain: KernelWay, trade: Trade, is_batch: bool, has_keys: bool) -> Self:
        """Adds a trade for the batch, or for heads of the queries that the keys may have too."""
        axes = trade.sequence.axes
        if is_batch:
            return cls(plain.whole, plain.batch + axes, plain.heads, plain.key_heads, trade)
        key_heads = plain.key_heads + axes if has_keys else plain.key_heads
        return cls(plain.whole, plain.batch, plain.heads + axes, key_heads, trade)

    @property
    def description(self) -> str:
        return self.trade.description

    @property
    def _traffic(self) -> float:
        return self.trade.traffic


@dataclasses.dataclass(frozen=True, eq=False)
class Regrouped(KernelWay):
    """A trade of tokens for heads, which are first made into a multiple of the devices.

    Each head of the keys is repeated `copies` times, and the copies divide its queries' heads among
    them. Heads of zeros fill up what is left over.
    """

    sequence: ShardedSequence
    copies: int

    @classmethod
    def all_of(cls, plain: KernelWay, sequence: ShardedSequence) -> Iterator[Self]:
        """Yields the trade for each number of copies that could be of use."""
        for copies in range(1, min(plain.called.groups, sequence.devices) + 1):
            yield cls(plain.whole, plain.batch, plain.heads, plain.key_heads, sequence, copies)

    @property
    def description(self) -> str:
        own, local = super().local(self.whole), self.local(self.whole)
        is_padded = local.heads * local.groups * self.sequence.devices > own.heads * own.groups
        kind = "padded " if is_padded else ""
        return f"tokens traded for {kind}heads" + (" with repeated keys" if self.copies > 1 else "")

    @property
    def shards(self) -> Shards:
        heads = _names(self.heads + self.sequence.axes)
        return Shards(_names(self.batch), heads, heads)

    def local(self, form: Problem) -> Problem:
        own = super().local(form)
        heads = math.ceil(own.heads * self.copies / self.sequence.devices)
        return own._replace(heads=heads, groups=math.ceil(own.groups / self.copies))

    def operands(self, x: Operands) -> Operands:
        k, v = (self._traded(self._of_keys(array)) for array in (x.k, x.v))
        if x.bias is None or x.bias.shape[1] == 1:
            return Operands(self.arranged(x.q), k, v, x.bias)
        bias = self._of_queries(x.bias.swapaxes(1, 2)).swapaxes(1, 2)
        return Operands(self.arranged(x.q), k, v, bias)

    def arranged(self, result: Value) -> Value:
        return self._traded(self._of_queries(result))

    def restored(self, result: Value) -> Value:
        own, local = super().local(self.whole), self.local(self.whole)
        x = pinned(pinned(result, self._by_heads), self._by_tokens)
        outer = *x.shape[:2], shard_count([self.heads])
        x = x.reshape(*outer, -1, local.groups, x.shape[-1])[:, :, :, : own.heads * self.copies]
        x = x.reshape(*outer, own.heads, -1, x.shape[-1])[..., : own.groups, :]
        return x.reshape(*outer[:2], -1, x.shape[-1])

    def _of_queries(self, x: Value) -> Value:
        """Pads the queries' heads in dimension 2, within each shard of the other mesh axes."""
        own, local = super().local(self.whole), self.local(self.whole)
        outer = *x.shape[:2], shard_count([self.heads])
        x = _padded(x.reshape(*outer, own.heads, own.groups, -1), 4, self.copies * local.groups)
        return self._filled(x.reshape(*outer, own.heads * self.copies, local.groups, -1))

    def _of_keys(self, x: Value) -> Value:
        """Repeats and pads the keys' heads to match."""
        heads, outer = super().local(self.whole).heads, (*x.shape[:2], shard_count([self.heads]))
        x = x.reshape(*outer[:2], -1, heads, 1, x.shape[-1])
        x = jnp.broadcast_to(x, (*outer, heads, self.copies, x.shape[-1]))
        return self._filled(x.reshape(*outer, heads * self.copies, 1, -1))

    def _filled(self, x: Value) -> Value:
        """Pads `[batch, length, shards, heads, groups, depth]`, and joins all of its heads."""
        x = _padded(x, 3, self.local(self.whole).heads * self.sequence.devices)
        return x.reshape(*x.shape[:2], -1, x.shape[-1])

    def _traded(self, x: Value) -> Value:
        return pinned(pinned(x, self._by_tokens), self._by_heads)

    @property
    def _by_tokens(self) -> Split:
        return self.batch, self.sequence.axes, self.heads, ()

    @property
    def _by_heads(self) -> Split:
        return self.sequence.put_on(self._by_tokens, 2)

    @property
    def _moved(self) -> tuple[int, int]:
        return self.called.query_bytes, self._key_bytes


@dataclasses.dataclass(frozen=True, eq=False)
class Gathered(KernelWay):
    """Each device takes its share of the queries, with all heads, and gathers the keys."""

    shares: QueryShares

    @classmethod
    def all_of(cls, plain: KernelWay, sequence: ShardedSequence) -> Iterator[Self]:
        """Yields the gathering, if all queries see the same keys or the mask is causal."""
        whole = plain.whole
        is_alike = whole.band == Band() and not whole.pairs
        is_causal = whole.band.high == 0 and whole.queries == whole.keys and not whole.bias
        if (is_alike or is_causal) and whole.queries % sequence.devices == 0:
            shares = QueryShares(sequence, whole.queries, is_striped=is_causal)
            yield cls(whole, plain.batch, plain.heads, plain.key_heads, shares)

    @property
    def description(self) -> str:
        return self.shares.description

    @property
    def shards(self) -> Shards:
        return super().shards._replace(queries=_names(self.shares.sequence.axes))

    def local(self, form: Problem) -> Problem:
        return super().local(form)._replace(queries=self.shares.each)

    @property
    def called(self) -> Problem:
        local = self.local(self.whole)
        return piece_of(local) if self.shares.is_striped else local

    def kernel(self, vendor: FusedKernel) -> FusedKernel:
        return Striped(vendor.device, vendor) if self.shares.is_striped else vendor

    def conditions(self, seen: BatchMask) -> list[Value]:
        return [] if seen.end is None else [runs_are_causal(seen)]

    def operands(self, x: Operands) -> Operands:
        return x._replace(q=self.arranged(x.q))

    def mask(self, seen: BatchMask) -> BatchMask:
        if not self.shares.is_striped:
            return seen

        def dealt(x: Value) -> Value:
            return self._dealt(x, (self.batch if len(x) > 1 else (), *[()] * (x.ndim - 1)))

        stripes = jnp.arange(self.shares.sequence.devices, dtype=np.int32)
        return jax.tree.map(dealt, seen._replace(keys=None))._replace(
            keys=seen.keys, stripe=stripes
        )

    def arranged(self, result: Value) -> Value:
        return self._dealt(result, self._split) if self.shares.is_striped else result

    def restored(self, result: Value) -> Value:
        if not self.shares.is_striped:
            return result
        stacked = result.reshape(len(result), -1, self.shares.each, *result.shape[2:])
        return self.shares.collected(stacked.swapaxes(0, 1), Mapped(1), self._split)

    def _dealt(self, x: Value, split: Split) -> Value:
        """Orders the queries in dimension 1 by their stripes."""
        return self.shares.dealt(x, Mapped(1), split).swapaxes(0, 1).reshape(x.shape)

    @property
    def _split(self) -> Split:
        return self.batch, (), self.heads, ()

    @property
    def _moved(self) -> tuple[int, int]:
        return self.called.query_bytes if self.shares.is_striped else 0, self._key_bytes


def _names(axes: MeshAxes) -> list[str]:
    return [axis.name for axis in axes]


def _padded(x: Value, dim: int, length: int) -> Value:
    return jnp.pad(x, [(0, length - n if d == dim else 0) for d, n in enumerate(x.shape)])
