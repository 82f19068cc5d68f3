"""Runs tiles on each replica apart, so that their gradients are reduced once a step.

Each replica cuts tiles from its own rows. It knows their places in the whole batch, so positions
and random draws are the whole batch's. `replicas` says why a map defers the reduction.
"""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from jaxckpt.accumulation.phases import TilePhases
from jaxckpt.devices.shardings import axes_of, constrain, spec_of
from jaxckpt.ir.axes.loop import reduced
from jaxckpt.ir.axes.states import Mapped, Reduced, State
from jaxckpt.problem.replicas import Replicas, of_first
from jaxckpt.types import Aval, Value


@dataclasses.dataclass(frozen=True)
class TileReplicas:
    """Replicas that each run tiles of their own rows.

    Attributes:
        phases: The phases of the whole batch's loss, traced as one replica sees the mesh.
    """

    replicas: Replicas
    phases: TilePhases

    @property
    def count(self) -> int:
        return self.replicas.count

    def map(
        self,
        fn: Callable[..., list[Value]],
        args: Sequence[Value],
        states: Sequence[State],
        wanted: Sequence[tuple[State, Aval]],
    ) -> list[Value]:
        """Calls `fn(index, *shares)` on each replica, and joins its results into whole arrays."""
        replicas = self.replicas
        dims = [s.dim if isinstance(s, Mapped) else None for s in states]
        with jax.sharding.use_abstract_mesh(replicas.outer_mesh):
            indices = constrain(jnp.arange(self.count, dtype=jnp.int32), spec_of([replicas.mapped]))
            in_axes = (0, *(None if dim is None else 0 for dim in dims))
            stacked = replicas.map(fn, in_axes)(indices, *map(self._with_replica_axis, args, dims))
            results = [_joined(x, s, indices) for x, (s, _) in zip(stacked, wanted, strict=True)]
        if not replicas.is_explicit:
            return results
        pairs = zip(results, wanted, strict=True)
        return [jax.reshard(x, aval.sharding.spec) for x, (_, aval) in pairs]

    def _with_replica_axis(self, x: Value, dim: int | None) -> Value:
        """Returns `x` on the outer mesh, with a first axis of replicas if it has rows."""
        replicas, axes = self.replicas, list(axes_of(jax.typeof(x)))
        if dim is None:
            return jax.reshard(x, spec_of(axes)) if replicas.is_explicit else x
        shape = (*x.shape[:dim], self.count, x.shape[dim] // self.count, *x.shape[dim + 1 :])
        if replicas.is_explicit:
            x = jax.reshard(
                x, spec_of([*axes[:dim], replicas.mapped + axes[dim], *axes[dim + 1 :]])
            )
            spec = spec_of([*axes[:dim], replicas.mapped, *axes[dim:]])
            return jnp.moveaxis(lax.reshape(x, shape, out_sharding=spec), dim, 0)
        free = [PartitionSpec.UNCONSTRAINED] * x.ndim
        dealt = jnp.moveaxis(jnp.reshape(x, shape), dim, 0)
        return lax.with_sharding_constraint(dealt, PartitionSpec(replicas.axes, *free))


def can_shard_tiles(own: TilePhases, phases: TilePhases) -> bool:
    """Tells whether a replica's `own` tiles fit `phases`, with its rows adjacent in each array."""

    def interface(phases: TilePhases) -> list[tuple[State, tuple[int, ...]]]:
        axes, program = phases.tiled, phases.tiled.program
        return [(axes.states.get(v), program.shape(v)) for v in program.inputs + program.outputs]

    carried = ((s, shape) for s, shape in interface(own) if isinstance(s, Mapped))
    in_one_run = all(shape[s.dim] == own.tiled.length * s.inner for s, shape in carried)
    return (
        in_one_run and interface(own) == interface(phases) and own.needs_grad == phases.needs_grad
    )


def _joined(x: Value, state: State, indices: Value) -> Value:
    """Turns the replicas' stacked results into the whole batch's array."""
    if isinstance(state, Reduced):
        return reduced(x, state, (0,))
    if not isinstance(state, Mapped):
        return of_first(x, indices)
    x, dim = jnp.moveaxis(x, 0, state.dim), state.dim
    axes = axes_of(jax.typeof(x))
    spec = spec_of([*axes[:dim], axes[dim] + axes[dim + 1], *axes[dim + 2 :]])
    shape = (*x.shape[:dim], x.shape[dim] * x.shape[dim + 1], *x.shape[dim + 2 :])
    return lax.reshape(x, shape, out_sharding=spec if any(axes) else None)
