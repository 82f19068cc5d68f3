"""Lets each replica accumulate its own gradients, so that they are reduced once a step.

A compiler reduces a gradient where it is computed. Mapped over the replicas, each computes one
of its own, and nothing is left to reduce until they are added after the loop.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from jaxckpt.accumulation import reducers
from jaxckpt.accumulation.auxiliary import AuxCombiner, AuxRule
from jaxckpt.accumulation.batches import Microbatches, batch_length
from jaxckpt.accumulation.loop import BatchResult, run_microbatches
from jaxckpt.accumulation.objective import Objective, Summary
from jaxckpt.devices.shardings import axes_of, constrain, constrain_like, spec_of, without
from jaxckpt.ir.params import mapped_specs
from jaxckpt.ir.program import Program
from jaxckpt.models.paths import lookup, named_leaves, nest
from jaxckpt.types import Arrays, Batch, Key, PyTree, Value


@dataclasses.dataclass(frozen=True)
class Replicas:
    """The mesh axes that shard the batch's rows and no parameter.

    The loss may name these axes, where a replica has nothing to shard on them. Automatic ones are
    struck from its constraints, and `vmap` takes them over. Explicit ones are part of its types,
    so it runs on a mesh where they have size 1, under `shard_map` over new axes beside them.
    """

    mesh: Mesh
    axes: tuple[str, ...]

    @property
    def count(self) -> int:
        """The number of replicas."""
        return math.prod(self.mesh.shape[name] for name in self.axes)

    def are_mapped_in(self, program: Program) -> bool:
        """Tells whether the program has a `shard_map` over these axes, so needs their size."""
        specs = mapped_specs(program)
        return any(without(spec, self.axes) != without(spec, ()) for spec in specs)

    @property
    def own_mesh(self) -> jax.sharding.AbstractMesh:
        """The mesh as one replica sees it."""
        manual = dict.fromkeys(self.mapped, AxisType.Manual)
        return self.outer_mesh.update_axis_types(manual) if self.is_explicit else self.outer_mesh

    def trace(self, tracer: Callable[[PyTree], Program], args: PyTree) -> Program:
        """Calls `tracer` on the abstract `args` as one replica sees them, for a program."""
        mesh = self.own_mesh
        seen = jax.tree.map(lambda x: x.update(sharding=NamedSharding(mesh, self._spec(x))), args)
        with jax.sharding.use_abstract_mesh(mesh):
            program = tracer(seen)

        def struck(value: Any) -> Any:
            if isinstance(value, NamedSharding) and not self.is_explicit:
                return value.update(spec=without(value.spec, self.axes))
            return value

        return program.with_params(struck)

    def run(
        self,
        objective: Objective,
        args: tuple[Any, ...],
        like: tuple[Any, ...],
        *,
        microbatch_size: int,
        summary: Summary,
        stacked: Sequence[int] = (),
    ) -> BatchResult:
        """Does what `run_microbatches` does, with each replica on its share of every microbatch.

        Args:
            objective: Takes a replica's share of a microbatch.
            args: `(params, rest, batch, key)`.
            like: Abstract arrays with the shapes and shardings of `args`.
        """
        length, size = batch_length(args[2]), microbatch_size // self.count
        rules: list[AuxRule] = []

        def placed(params: Arrays, rest: Arrays, micro: PyTree, *others: Any) -> Any:
            pairs = ((params, micro), (like[0], like[2]))
            params, micro = jax.tree.map(lambda x, y: constrain(x, self._spec(y)), *pairs)
            value, extras = objective(params, rest, micro, *others)
            return value, dataclasses.replace(extras, aux=jax.tree.map(self._untyped, extras.aux))

        def replica(index: jax.Array, params: Arrays, rest: Arrays, share: Batch, key: Key) -> Any:
            micro = Microbatches(length // self.count, size).take(share, 0, size)
            aux = jax.eval_shape(placed, params, rest, micro, key)[1].aux
            rules[:] = AuxCombiner.of(aux, summary.aux, Microbatches(length, size)).rules
            rest, key = jax.tree.map(lambda x: _own(x, index), (rest, key))
            result = run_microbatches(
                placed,
                params,
                rest,
                share,
                key,
                microbatch_size=size,
                summary=self._share_of(summary, rules),
                place=lambda sums: constrain_like(sums, like[0]),
                keep_wide=True,
                stacked=stacked,
            )
            return result.value, result.grads, result.extras

        with jax.sharding.use_abstract_mesh(self.outer_mesh):
            indices = constrain(jnp.arange(self.count, dtype=jnp.uint32), spec_of([self.mapped]))
            params, rest, key = (constrain_like(args[i], like[i]) for i in (0, 1, 3))
            shares = jax.tree.map(self._with_replica_axis, args[2], like[2])
            in_axes = (0, None, None, jax.tree.map(lambda x: 0 if x.shape else None, like[2]), None)
            value, grads, extras = self.map(replica, in_axes)(indices, params, rest, shares, key)
            weight = extras.weight.sum()
            mean = functools.partial(_weighted, shares=reducers.divide(extras.weight, weight))
            value, grads = jax.tree.map(mean, (value, grads))
            leaves, form = jax.tree.flatten(extras.aux)
            leaves = [_combined(rule, x, mean) for rule, x in zip(rules, leaves, strict=True)]
            streams = jax.tree.map(lambda x: of_first(x, indices), extras.streams)

        # Each result returns to the step's own mesh.
        specs = (spec_of([self.axes] if rule == "rows" else []) for rule in rules)
        aux = jax.tree.unflatten(form, map(constrain, leaves, specs))
        value, weight = (constrain(x, PartitionSpec()) for x in (value, weight))
        streams = nest(
            (path, constrain_like(x, lookup(like[1], path))) for path, x, _ in named_leaves(streams)
        )
        grads = reducers.cast_like(constrain_like(grads, like[0]), like[0])
        extras = dataclasses.replace(extras, weight=weight, aux=aux, streams=streams)
        return BatchResult(value, weight, aux, grads, extras.apply(args[1]), extras)

    @property
    def is_explicit(self) -> bool:
        """Whether the axes are explicit ones, whose shardings are part of arrays' types."""
        return self.axes[0] in self.mesh.abstract_mesh.explicit_axes

    @property
    def mapped(self) -> tuple[str, ...]:
        """The names of the mesh axes that `map` runs over."""
        return tuple(f"replica_of_{name}" for name in self.axes) if self.is_explicit else self.axes

    @functools.cached_property
    def outer_mesh(self) -> AbstractMesh:
        """The mesh of the same devices in the same order, which has the `mapped` axes."""
        mesh = self.mesh.abstract_mesh
        if not self.is_explicit:
            return mesh
        added, axes = dict(zip(self.axes, self.mapped, strict=True)), []
        for name, size, kind in zip(mesh.axis_names, mesh.axis_sizes, mesh.axis_types, strict=True):
            axes += [(size, added[name], kind)] if name in added else []
            axes.append((1 if name in added else size, name, kind))
        sizes, names, kinds = zip(*axes, strict=True)
        return AbstractMesh(sizes, names, kinds, abstract_device=mesh.abstract_device)

    def map(self, fn: Callable[..., Any], in_axes: PyTree) -> Callable[..., Any]:
        """Maps `fn` over the replicas, as `vmap` would. Call it on the outer mesh."""
        if not self.is_explicit:
            return jax.vmap(fn, in_axes, spmd_axis_name=self.axes)

        def over_axes(each: Callable[..., Any], *trees: PyTree) -> Any:
            return jax.tree.map(each, in_axes, *trees, is_leaf=lambda axis: axis is None)

        def local(*args: PyTree) -> Any:
            own = over_axes(lambda axis, x: x if axis is None else x.squeeze(0), args)
            return jax.tree.map(lambda x: jnp.expand_dims(x, 0), fn(*own))

        return jax.shard_map(
            local,
            in_specs=over_axes(lambda axis: spec_of([] if axis is None else [self.mapped])),
            out_specs=spec_of([self.mapped]),
            axis_names=set(self.mapped),
            check_vma=False,
        )

    def _spec(self, x: Value) -> PartitionSpec:
        """Returns the sharding of an abstract argument within a replica."""
        return without(spec_of(axes_of(x)), () if self.is_explicit else self.axes)

    def _untyped(self, x: Value) -> Any:
        """Drops the mesh axes of size 1 from the type of `x`, as a reshape may move them."""
        if not self.is_explicit:
            return x
        return jax.reshard(x, without(jax.typeof(x).sharding.spec, self.axes))

    def _with_replica_axis(self, x: Value, like: PyTree) -> Any:
        """Reshapes an array of the batch to `[replica, row, ...]`. No row leaves its device."""
        if not like.shape:
            return constrain(x, PartitionSpec())
        spec = PartitionSpec(self.mapped, *self._spec(like))
        shape = (self.count, like.shape[0] // self.count, *like.shape[1:])
        if not self.is_explicit:
            return constrain(jnp.reshape(x, shape), spec)
        rows, *others = axes_of(like)
        x = constrain(x, spec_of([self.mapped + rows, *others]))
        typed = without(spec, self.outer_mesh.auto_axes)
        return constrain(jax.lax.reshape(x, shape, out_sharding=typed), spec)

    def _share_of(self, summary: Summary, rules: list[AuxRule]) -> Summary:
        """Returns the summary of the loss on one replica's rows."""
        leaves, form = jax.tree.flatten(summary.aux)
        shares = (
            jax.ShapeDtypeStruct((x.shape[0] // self.count, *x.shape[1:]), x.dtype)
            if rule == "rows"
            else x
            for rule, x in zip(rules, leaves, strict=True)
        )
        return dataclasses.replace(summary, aux=jax.tree.unflatten(form, shares))


def _is_key(x: Value) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _own(x: Value, index: jax.Array) -> Any:
    """Gives each replica random numbers of its own. The first goes on with the model's keys."""
    if not _is_key(x):
        return x
    # Counted from the top, as a stream folds in 0, 1, 2 and so on for its own draws.
    fold = functools.partial(jax.random.fold_in, data=~index)
    for _ in x.shape:
        fold = jax.vmap(fold)
    data = jnp.where(index == 0, jax.random.key_data(x), jax.random.key_data(fold(x)))
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))


def of_first(x: Value, indices: jax.Array) -> Any:
    """Returns the first replica's part of `x`, by a sum, as an explicit axis has no indexing."""
    if _is_key(x):
        data = of_first(jax.random.key_data(x), indices)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    own = jnp.where(jnp.expand_dims(indices == 0, range(1, x.ndim)), x, jnp.zeros_like(x))
    return own.any(0) if x.dtype == bool else own.sum(0, dtype=x.dtype)


def _column(values: jax.Array, like: jax.Array) -> jax.Array:
    return jnp.expand_dims(values.astype(like.dtype), range(1, like.ndim))


def _weighted(x: jax.Array, shares: jax.Array) -> jax.Array:
    wide = x.astype(reducers.wide(x.dtype))
    return (wide * _column(shares, wide)).sum(0).astype(x.dtype)


def _combined(rule: AuxRule, x: jax.Array, mean: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """Joins the replicas' values of one leaf of `aux` as its `rule` says."""
    if rule == "rows":
        rows, within, *others = axes_of(jax.typeof(x))
        spec = spec_of([rows + within, *others]) if rows else None
        return jax.lax.reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:]), out_sharding=spec)
    if rule == "like_loss":
        return mean(x)
    return x.any(0) if rule == "any" else x.sum(0, dtype=x.dtype)
