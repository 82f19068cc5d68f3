"""Runs one attention on a kernel, and in blocks for any batch that the kernel cannot take."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint

from jaxckpt.ir.derivatives import zeros_of
from jaxckpt.ir.opaque import for_any_example
from jaxckpt.ir.program import is_float
from jaxckpt.ir.versions import partitions_layouts
from jaxckpt.rewrites.tiling.blocks import Blocks
from jaxckpt.rewrites.tiling.fused.call import Call, uncentred
from jaxckpt.rewrites.tiling.fused.checks import Reader, blind_rule
from jaxckpt.rewrites.tiling.fused.mesh import Shards, typed_as
from jaxckpt.rewrites.tiling.fused.problem import Kernel, Operands, Problem, Seen
from jaxckpt.rewrites.tiling.fused.standard import Standard
from jaxckpt.rewrites.tiling.passes import Passes
from jaxckpt.types import PyTree, Value

_SMALLEST_BLOCK = 64


class Fused:
    """A function of the attention's operands."""

    def __init__(self, standard: Standard, kernel: Kernel) -> None:
        self._standard, self._kernel, self._problem = standard, kernel, standard.problem
        self._shards = Shards(*([axis.name for axis in axes] for axes in standard.mesh_axes))
        self._blind = blind_rule(standard.attention.path) or "selected"
        self._is_dense = kernel.is_dense(self._problem)
        self._has_runs = bool(self._problem.pairs) and not self._is_dense
        self._mixed = standard.attention.mix.queries.program.avals[standard.mixed.v]
        # A block's scores then take about as much memory as the queries, like a kernel's workspace.
        side = max(
            2 ** int(math.log2(self._problem.queries * self._problem.depth / 2) / 2),
            _SMALLEST_BLOCK,
        )
        self._sizes = [min(side, length) for length in standard.attention.lengths]
        # The forms in which the kernel may run, and whether a batch may suit none. See `_forward`.
        self._forms: list[Problem] = []
        self._may_fail = False

    def __call__(self, *slots: Value) -> list[Value]:
        standard, costs = self._standard, self._kernel.costs(self._problem)
        passes = Passes(
            standard.core,
            self._forward,
            self._backward,
            self._sizes[0],
            costs,
            self._kernel.device,
            standard.mixed.packed,
        )
        # The result is kept in the kernel's layout. XLA cancels the transposes that follow it.
        result, centre, *_ = passes(*slots)
        return standard.finish(self._unpacked(uncentred(result, centre)), slots)

    @functools.cached_property
    def _blocks(self) -> Blocks:
        return Blocks(self._standard.core, self._sizes)

    def _forward(self, slots: Sequence[Value]) -> list[Value]:
        """Returns the result, the centre, the statistics, the runs of keys and the branch taken."""
        reader = Reader(self._standard, slots, self._is_dense)
        seen, conditions = reader.seen()
        conditions += reader.conditions(seen)
        whole = self._problem._replace(batch=self._standard.q.grouped[0])
        tests, forms = zip(*self._kernel.variants(whole, seen), strict=True)
        self._forms = [form._replace(batch=self._problem.batch) for form in forms]
        self._may_fail = bool(conditions) or tests[-1] is not True
        fails = [~functools.reduce(jnp.logical_and, conditions, jnp.bool_(test)) for test in tests]
        index = jnp.argmin(jnp.append(for_any_example(jnp.stack(fails)), False)).astype(np.int32)
        runs = [seen.start, seen.end] if self._has_runs else []

        def by_kernel(form: Problem) -> list[Value]:
            call, x = Call(self._kernel, form, self._blind), self._standard.operands(slots)
            result, centre, stats = self._shards.forward(call, x, self._own(seen, reader))
            return [result.astype(self._mixed.dtype), centre, *stats]

        def in_blocks() -> list[Value]:
            likes = jax.make_jaxpr(lambda: by_kernel(self._forms[0]))().out_avals
            result = self._standard.mixed.packed(self._blocks.forward(_row_major(slots))[0])
            return [typed_as(result, likes[0]), *map(zeros_of, likes[1:])]

        return [*self._switch(index, by_kernel, in_blocks), *runs, index]

    def _backward(
        self, slots: Sequence[Value], kept: Sequence[Value], cotangent: Value, moving: Sequence[int]
    ) -> list[Value]:
        standard, (mixed, centre, *stats, index) = self._standard, kept
        stats, runs = (stats[:-2], stats[-2:]) if self._has_runs else (stats, [])

        def operands(*needs_grad: Value) -> Operands:
            given = dict(zip(moving, needs_grad, strict=True))
            return standard.operands([given.get(i, x) for i, x in enumerate(slots)])

        def by_kernel(form: Problem) -> list[Value]:
            seen, _ = Reader(standard, slots, self._is_dense).seen(runs)
            x, pullback = jax.vjp(operands, *(slots[i] for i in moving))
            result, seed = (y.astype(form.dtype) for y in (mixed, cotangent))
            call = Call(self._kernel, form, self._blind)
            grads = self._shards.backward(call, x, seen, (result, centre, stats), seed)
            return list(pullback(jax.tree.map(lambda g, y: typed_as(g, jax.typeof(y)), grads, x)))

        def in_blocks() -> list[Value]:
            # The blocks' statistics are not kept, as every batch would pay for their memory.
            seed, *args = _row_major([cotangent, *slots])
            kept = self._blocks.forward(args)
            return self._blocks.backward(args, kept, self._unpacked(seed), moving)

        # Under `vmap` all examples took the same branch.
        taken = for_any_example(index == jnp.arange(len(self._forms) + 1))
        return self._switch(jnp.argmax(taken), by_kernel, in_blocks)

    def _own(self, seen: Seen, reader: Reader) -> Seen:
        """Makes a dense mask anew, so that the compiler does not store it for a branch to read."""
        return seen._replace(dense=reader.seen()[0].dense) if self._is_dense else seen

    def _switch(
        self, index: Value, by_kernel: Callable[[Problem], PyTree], in_blocks: Callable[[], PyTree]
    ) -> PyTree:
        branches = [functools.partial(by_kernel, form) for form in self._forms]
        return lax.switch(index, [*branches, in_blocks] if self._may_fail else branches)

    def _unpacked(self, x: Value) -> Value:
        return typed_as(self._standard.mixed.unpacked(x).astype(self._mixed.dtype), self._mixed)


def _row_major(arrays: Sequence[Value]) -> list[Value]:
    """Keeps the blocks' copies in their branch, as XLA would otherwise make them for each batch."""
    if not (partitions_layouts() or jax.sharding.get_abstract_mesh().empty):
        return list(arrays)
    return [
        with_layout_constraint(x, Layout(tuple(range(x.ndim))))
        if is_float(jax.typeof(x)) and x.ndim > 2
        else x
        for x in arrays
    ]
