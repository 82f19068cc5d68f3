"""Runs a kernel on each device's share of the batch, the heads and the queries.

XLA cannot partition a custom call, and would gather its operands. So the kernel runs under
`shard_map`, along the mesh axes that the planner expects to divide the scores. A wrong expectation
only moves data: the result is the same.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
from jax import lax
from jax.sharding import PartitionSpec

from jaxckpt.devices.shardings import spec_of, without
from jaxckpt.rewrites.tiling.fused.call import CorrectedKernel, Saved
from jaxckpt.rewrites.tiling.fused.problem import BatchMask, Operands
from jaxckpt.types import Aval, PyTree, Value


class Shards(NamedTuple):
    """The names of the mesh axes that divide the batch, the queries' heads and the keys' heads.

    Along the axes that divide the `queries`, each device gathers all keys.
    """

    batch: Sequence[str]
    heads: Sequence[str]
    key_heads: Sequence[str]
    queries: Sequence[str] = ()

    def forward(self, call: CorrectedKernel, x: Operands, seen: BatchMask) -> Saved:
        """Runs `call.forward` on each device."""
        return _mapped(call.forward, (x, seen), self._of_inputs(x, seen), self.of_saved)

    def backward(
        self, call: CorrectedKernel, x: Operands, seen: BatchMask, saved: Saved, cotangent: Value
    ) -> Operands:
        """Runs `call.backward` on each device, and sums the gradients of replicated operands."""
        (own, of_mask), (rows, centre, stats) = self._of_inputs(x, seen), self.of_saved
        sizes, of_grads = jax.sharding.get_abstract_mesh().shape, own
        if self.queries and x.k.shape[1] % math.prod(sizes[n] for n in self.queries) == 0:
            scattered = spec_of([self.batch, self.queries, self.key_heads])
            of_grads = own._replace(k=scattered, v=scattered)

        def summed(gradient: Value, spec: PartitionSpec, wanted: PartitionSpec) -> Value:
            """Adds up the devices' parts along the axes that the operand is replicated on."""
            if wanted != spec:
                gradient = lax.psum_scatter(
                    gradient, tuple(self.queries), scatter_dimension=1, tiled=True
                )
            working, kept = (
                (*self.batch, *self.heads, *self.queries),
                jax.tree.leaves(tuple(wanted)),
            )
            names = [name for name in working if name not in kept]
            return lax.psum(gradient, tuple(names)) if names else gradient

        def on_device(*args: PyTree) -> Operands:
            return jax.tree.map(summed, call.backward(*args), own, of_grads)

        specs = own, of_mask, (rows, centre, [stats] * len(saved[2])), rows
        return _mapped(on_device, (x, seen, saved, cotangent), specs, of_grads)

    @property
    def of_saved(self) -> tuple[PartitionSpec, PartitionSpec, PartitionSpec]:
        """Returns the partition specs of the result, the offsets and the statistics."""
        rows = spec_of([self.batch, self.queries, self.heads])
        return rows, spec_of([self.batch, (), self.key_heads]), spec_of(self._of_scores)

    @property
    def _of_scores(self) -> list[Sequence[str]]:
        return [self.batch, self.heads, *([self.queries] if self.queries else [])]

    def _of_inputs(self, x: Operands, seen: BatchMask) -> tuple[Operands, BatchMask]:
        """Returns the partition specs of the operands and of the mask."""
        rows, keys, _ = self.of_saved
        bias = None if x.bias is None else _where_long(x.bias, self._of_scores)
        of_mask = jax.tree.map(lambda x: _where_long(x, [self.batch]), seen)
        if self.queries:
            by_query = jax.tree.map(lambda x: _where_long(x, [self.batch, self.queries]), seen)
            stripe = None if seen.stripe is None else spec_of([self.queries])
            of_mask = by_query._replace(keys=of_mask.keys, stripe=stripe)
        return Operands(rows, keys, keys, bias), of_mask


def typed_as(x: Value, aval: Aval) -> Value:
    """Gives an array the sharding that a type has on an explicit mesh."""
    if jax.typeof(x).sharding.spec == aval.sharding.spec:
        return x
    return jax.reshard(x, aval.sharding.spec)


def _where_long(x: Value, axes: Sequence[Sequence[str]]) -> PartitionSpec:
    """Returns a spec that shards the leading dimensions over `axes`, except those of length 1."""
    return spec_of([names if n > 1 else () for names, n in zip(axes, x.shape, strict=False)])


def _mapped(fn: Callable[..., PyTree], args: PyTree, specs: PyTree, results: PyTree) -> PyTree:
    """Calls `fn` under `shard_map` over all mesh axes that are not manual yet, if there are any."""
    mesh = jax.sharding.get_abstract_mesh()
    if not (names := {*mesh.auto_axes, *mesh.explicit_axes}):
        return fn(*args)
    if mesh.explicit_axes:
        typed = jax.tree.map(lambda spec: without(spec, mesh.auto_axes), specs)
        args = jax.tree.map(jax.reshard, args, typed)
    run = jax.shard_map(fn, in_specs=specs, out_specs=results, axis_names=names, check_vma=False)
    return run(*args)
