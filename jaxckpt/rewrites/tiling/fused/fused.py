"""Runs one attention on a fused kernel, and in blocks for any batch that the kernel cannot take.

Whether a kernel is right can depend on the data, such as where the padding lies. So each pass is a
`lax.switch` over the kernel's variants and the blocks, chosen by checks at run time.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint

from jaxckpt.devices.shardings import constrain
from jaxckpt.ir.derivatives import zeros_of
from jaxckpt.ir.opaque import for_any_example
from jaxckpt.ir.program import is_float
from jaxckpt.ir.versions import partitions_layouts
from jaxckpt.rewrites.tiling.blocks import Blocks
from jaxckpt.rewrites.tiling.fused.call import CorrectedKernel, uncentred
from jaxckpt.rewrites.tiling.fused.checks import blind_rule, read_mask, score_conditions
from jaxckpt.rewrites.tiling.fused.mesh import typed_as
from jaxckpt.rewrites.tiling.fused.problem import FusedKernel
from jaxckpt.rewrites.tiling.fused.standard import StandardAttention
from jaxckpt.rewrites.tiling.fused.ways import Traded
from jaxckpt.rewrites.tiling.passes import AttentionPasses, replaced
from jaxckpt.types import PyTree, Value

_SMALLEST_BLOCK = 64


class FusedAttention:
    """A differentiable function of an attention's operands that runs it on `kernel`."""

    def __init__(self, standard: StandardAttention, kernel: FusedKernel) -> None:
        self._standard, self._kernel, self._problem = standard, kernel, standard.problem
        self._way, self._shards = standard.way, standard.way.shards
        self._is_dense = kernel.is_dense(self._problem)
        self._has_runs = bool(self._problem.pairs) and not self._is_dense
        self._mixed = standard.attention.mix.program.avals[standard.mixed.v]
        # A block's scores then take about as much memory as the queries, like a kernel's workspace.
        side = 2 ** int(math.log2(standard.whole.queries * self._problem.depth / 2) / 2)
        self._sizes = [min(max(side, _SMALLEST_BLOCK), n) for n in standard.attention.lengths]
        # The kernel's variants, and whether a batch may suit none. Tracing `_forward` sets both.
        self._calls: list[CorrectedKernel] = []
        self._may_fail = False

    def __call__(self, *slots: Value) -> list[Value]:
        attention = self._standard.attention
        if isinstance(self._way, Traded):
            return self._way.trade.around(self._attend, slots)
        if attention.sequence:
            return attention.sequence.around(self._attend, slots, attention.operands)
        return self._attend(*slots)

    def _attend(self, *slots: Value) -> list[Value]:
        standard = self._standard
        passes = AttentionPasses(
            standard.core,
            self._forward,
            self._backward,
            tile=self._sizes[0],
            costs=self._way.costs(self._kernel),
            device=self._kernel.device,
            arrange=self._packed,
            place=self._placed,
        )
        # The result is kept in the kernel's layout. XLA cancels the transposes that follow it.
        result, centre, *_ = passes(*slots)
        return standard.finish(self._unpacked(uncentred(result, centre)), slots)

    @functools.cached_property
    def _blocks(self) -> Blocks:
        trade = self._way.trade if isinstance(self._way, Traded) else None
        return Blocks(self._standard.core, self._sizes, trade)

    def _forward(self, slots: Sequence[Value]) -> list[Value]:
        """Returns the result, the offsets, the statistics, any runs of keys, and the branch."""
        seen, conditions = read_mask(self._standard, slots, self._is_dense)
        conditions += score_conditions(self._standard, slots, seen)
        conditions += self._way.conditions(seen)
        kernel = self._way.kernel(self._kernel)
        tests, forms = zip(*kernel.variants(self._standard.whole, seen), strict=True)
        blind = blind_rule(self._standard.attention.score_ops) or "selected"
        self._calls = [CorrectedKernel(kernel, self._way.local(form), blind) for form in forms]
        self._may_fail = bool(conditions) or tests[-1] is not True
        fails = [~functools.reduce(jnp.logical_and, conditions, jnp.bool_(test)) for test in tests]
        index = jnp.argmin(jnp.append(for_any_example(jnp.stack(fails)), False)).astype(np.int32)
        runs = [seen.start, seen.end] if self._has_runs else []

        def by_kernel(call: CorrectedKernel) -> list[Value]:
            x = self._way.operands(self._standard.operands(slots))
            # A dense mask is made anew, so that XLA does not store it for the branch to read.
            dense = read_mask(self._standard, slots, True)[0].dense if self._is_dense else None
            mask = self._way.mask(seen._replace(dense=dense))
            result, centre, stats = self._shards.forward(call, x, mask)
            return [result.astype(self._mixed.dtype), centre, *stats]

        def in_blocks() -> list[Value]:
            likes = jax.make_jaxpr(lambda: by_kernel(self._calls[0]))().out_avals
            result = self._packed(self._blocks.forward(_row_major(slots))[0])
            return [typed_as(result, likes[0]), *map(zeros_of, likes[1:])]

        return [*self._switch(index, by_kernel, in_blocks), *runs, index]

    def _backward(
        self, slots: Sequence[Value], kept: Sequence[Value], cotangent: Value, wrt: Sequence[int]
    ) -> list[Value]:
        standard, (mixed, centre, *stats, index) = self._standard, kept
        stats, runs = (stats[:-2], stats[-2:]) if self._has_runs else (stats, [])

        def by_kernel(call: CorrectedKernel) -> list[Value]:
            seen = self._way.mask(read_mask(standard, slots, self._is_dense, runs)[0])
            x, pullback = jax.vjp(
                lambda new: self._way.operands(standard.operands(replaced(slots, new))),
                {i: slots[i] for i in wrt},
            )
            result, of_result = (y.astype(standard.dtype) for y in (mixed, cotangent))
            grads = self._shards.backward(call, x, seen, (result, centre, stats), of_result)
            grads = jax.tree.map(lambda g, y: typed_as(g, jax.typeof(y)), grads, x)
            return jax.tree.leaves(pullback(grads))

        def in_blocks() -> list[Value]:
            # The blocks' statistics are not kept, as every batch would pay for their memory.
            of_result, *args = _row_major([cotangent, *slots])
            kept = self._blocks.forward(args)
            return self._blocks.backward(args, kept, self._unpacked(of_result), wrt)

        # Under `vmap` all examples took the same branch.
        taken = for_any_example(index == jnp.arange(len(self._calls) + 1))
        return self._switch(jnp.argmax(taken), by_kernel, in_blocks)

    def _switch(self, index: Value, by_kernel: Callable, in_blocks: Callable) -> PyTree:
        """Runs the variant `index` of the kernel. The index after the last runs the blocks."""
        branches = [functools.partial(by_kernel, call) for call in self._calls]
        return lax.switch(index, [*branches, in_blocks] if self._may_fail else branches)

    def _placed(self, kept: list[Value]) -> list[Value]:
        """States the shardings of the result, the offsets and the statistics across a sequence."""
        if self._standard.attention.sequence is None:
            return kept
        rows, centre, stats = self._shards.of_saved
        count = len(kept) - (3 if self._has_runs else 1)
        return [*map(constrain, kept, [rows, centre, *[stats] * (count - 2)]), *kept[count:]]

    def _packed(self, result: Value) -> Value:
        """Converts the second matmul's result to the layout in which the kernels return it."""
        return self._way.arranged(self._standard.mixed.packed(result))

    def _unpacked(self, x: Value) -> Value:
        """Converts from the kernel's layout to the type that the second matmul's result had."""
        mixed = self._standard.mixed.unpacked(self._way.restored(x))
        return typed_as(mixed.astype(self._mixed.dtype), self._mixed)


def _row_major(arrays: Sequence[Value]) -> list[Value]:
    """Fixes the layout of the blocks' operands, so that XLA copies them only in that branch.

    Otherwise it would make the copies before the switch, for every batch.
    """
    if not (partitions_layouts() or jax.sharding.get_abstract_mesh().empty):
        return list(arrays)

    def constrained(x: Value) -> Value:
        return with_layout_constraint(x, Layout(tuple(range(x.ndim))))

    return [constrained(x) if is_float(jax.typeof(x)) and x.ndim > 2 else x for x in arrays]
