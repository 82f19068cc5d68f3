"""Works out when a split batch's gradients are reduced across devices, and where they wait.

By default XLA reduces each microbatch's gradient at once, which repeats the step's largest
collective for every microbatch. Along mesh axes that shard the batch and no parameter, it can wait.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence

import jax

from jaxckpt.accumulation import reducers
from jaxckpt.devices.placement import Placement
from jaxckpt.devices.shardings import axes_in, axes_of, sharded_over
from jaxckpt.problem.replicas import Replicas
from jaxckpt.text import quoted


@dataclasses.dataclass(frozen=True)
class Reduction:
    """The layout of one gradient's batch and parameters on the mesh.

    Attributes:
        params: The abstract trained arrays.
        batch: Each abstract array of the batch, with its batch axis.
        lazy: Whether the caller wants gradients reduced once a step.
    """

    placement: Placement
    params: Sequence[jax.ShapeDtypeStruct]
    batch: Sequence[tuple[jax.ShapeDtypeStruct, int]]
    lazy: bool

    @functools.cached_property
    def shards(self) -> int:
        """The number of shards along the batch axis, which must divide every microbatch."""
        return math.lcm(*map(self._size, self._row_axes))

    @functools.cached_property
    def replicas(self) -> Replicas | None:
        """The replicas that could each accumulate their own gradients, if the loss allows it."""
        # Only the leading mesh axes part the batch into runs of consecutive rows.
        axes = tuple(itertools.takewhile(self._replicates, self._data_axes))
        mesh = self.placement.mesh
        return Replicas(mesh, axes) if mesh is not None and axes and self.lazy else None

    @functools.cached_property
    def accumulator(self) -> list[jax.ShapeDtypeStruct]:
        """The abstract running sum of each parameter's gradient, in float32 or wider."""
        # A gradient that is reduced at once need not be kept whole on every replica.
        axes = () if self.lazy else [name for name in self._data_axes if self._replicates(name)]
        return [sharded_over(x.update(dtype=reducers.wide(x.dtype)), axes) for x in self.params]

    def idle_note(self, padded: Sequence[str]) -> str:
        """Names the mesh axes along which all devices do the same work, if there are any.

        The axes in `padded` may shard the batch inside the step only.
        """
        used = axes_in((self.params, [x for x, _ in self.batch])).union(padded)
        idle = [name for name, size in self.placement.axes.items() if size > 1 and name not in used]
        return f"Neither the batch nor a parameter is sharded on {quoted(idle)}." if idle else ""

    def timing_note(self, reason: str) -> str:
        """Says when gradients are reduced. `reason` is why the replicas cannot wait, if so."""
        once = self.replicas.axes if self.replicas and not reason else ()
        often = [name for name in self._data_axes if name not in once]
        times = [f"across {quoted(once)} once a step"] if once else []
        times += [f"across {quoted(often)} after each microbatch"] if often else []
        if not (often and self.lazy):
            cause = ""
        elif not self._replicates(often[0]):
            cause = f", as parameters are sharded on {often[0]!r}"
        else:
            cause = f", as {reason or 'the batch is not sharded on it first'}"
        return f"Gradients are reduced {', and '.join(times)}{cause}."

    @functools.cached_property
    def _row_axes(self) -> list[tuple[str, ...]]:
        """For each array of the batch, the mesh axes that shard its rows."""
        sizes = self.placement.axes
        return [tuple(n for n in axes_of(x)[axis] if sizes[n] > 1) for x, axis in self.batch]

    @property
    def _data_axes(self) -> tuple[str, ...]:
        return max(self._row_axes, key=self._size, default=())

    def _size(self, names: tuple[str, ...]) -> int:
        return math.prod(self.placement.axes[name] for name in names)

    def _replicates(self, name: str) -> bool:
        return name not in axes_in(self.params)
