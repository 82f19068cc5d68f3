"""Runs a kernel on each device's share of the batch and the heads.

XLA cannot partition a custom call, and would gather its operands. So the kernel runs under
`shard_map`, along the mesh axes that the planner expects to divide the scores. A wrong expectation
only moves data: the result is the same.
"""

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
    """The names of the mesh axes that divide the batch, the queries' heads and the keys' heads."""

    batch: Sequence[str]
    heads: Sequence[str]
    key_heads: Sequence[str]

    def forward(self, call: CorrectedKernel, x: Operands, seen: BatchMask) -> Saved:
        """Runs `call.forward` on each device."""
        return _mapped(call.forward, (x, seen), self._of_inputs(x, seen), self._of_saved)

    def backward(
        self, call: CorrectedKernel, x: Operands, seen: BatchMask, saved: Saved, cotangent: Value
    ) -> Operands:
        """Runs `call.backward` on each device, and sums the gradients of replicated operands."""
        (own, of_mask), (rows, centre, stats) = self._of_inputs(x, seen), self._of_saved

        def summed(gradient: Value, spec: PartitionSpec) -> Value:
            """Adds up the devices' parts along the axes that the operand is replicated on."""
            names = [n for n in (*self.batch, *self.heads) if n not in jax.tree.leaves(tuple(spec))]
            return lax.psum(gradient, tuple(names)) if names else gradient

        def on_device(*args: PyTree) -> Operands:
            return jax.tree.map(summed, call.backward(*args), own)

        specs = own, of_mask, (rows, centre, [stats] * len(saved[2])), rows
        return _mapped(on_device, (x, seen, saved, cotangent), specs, own)

    @property
    def _of_saved(self) -> tuple[PartitionSpec, PartitionSpec, PartitionSpec]:
        """Returns the partition specs of the result, the offsets and the statistics."""
        rows, keys = (spec_of([self.batch, (), heads]) for heads in (self.heads, self.key_heads))
        return rows, keys, spec_of([self.batch, self.heads])

    def _of_inputs(self, x: Operands, seen: BatchMask) -> tuple[Operands, BatchMask]:
        """Returns the partition specs of the operands and of the mask."""
        rows, keys, _ = self._of_saved
        bias = None if x.bias is None else _where_long(x.bias, [self.batch, self.heads])
        of_mask = jax.tree.map(lambda x: _where_long(x, [self.batch]), seen)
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
