"""Decides when a split batch's gradients are reduced across devices, and where they wait."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax

from jaxckpt.accumulation import reducers
from jaxckpt.devices.placement import Placement
from jaxckpt.devices.shardings import axes_in, axes_of, sharded_over
from jaxckpt.training.replicas import Replicas
from jaxckpt.types import Arrays, Batch


@dataclasses.dataclass(frozen=True)
class Reduction:
    """How a step's batch and gradients lie on its devices. `params` and `batch` are abstract.

    Attributes:
        obstacle: Says why these replicas cannot run the loss apart, or nothing if they can.
    """

    placement: Placement
    params: Arrays
    batch: Batch
    row_dims: tuple[int | None, ...]
    lazy: bool
    obstacle: Callable[[Replicas], str]

    @functools.cached_property
    def shards(self) -> int:
        """The number of parts that the batch's rows are in. It divides every microbatch."""
        return math.lcm(*map(self._size, self._row_axes))

    @property
    def replicas(self) -> Replicas | None:
        """Those that accumulate apart, if any do."""
        return None if self._obstacle else self._wanted

    @functools.cached_property
    def accumulator(self) -> Any:
        """Like the parameters. A gradient that is reduced at once need not be kept everywhere."""
        wide = jax.tree.map(lambda x: x.update(dtype=reducers.wide(x.dtype)), self.params)
        axes = () if self.lazy else [name for name in self._data_axes if self._replicates(name)]
        return jax.tree.map(lambda x: sharded_over(x, axes), wide)

    def notes(self, *, accumulating: bool) -> list[str]:
        used = axes_in((self.params, self.batch))
        idle = [name for name, size in self.placement.axes.items() if size > 1 and name not in used]
        notes = []
        if idle:
            notes.append(f"Neither the batch nor a parameter is sharded on {_listed(idle)}.")
        if accumulating and self.shards > 1:
            notes.append(self._timing())
        return notes

    def _timing(self) -> str:
        once = self.replicas.axes if self.replicas else ()
        often = [name for name in self._data_axes if name not in once]
        times = [f"across {_listed(once)} once a step"] if once else []
        times += [f"across {_listed(often)} after each microbatch"] if often else []
        if not (often and self.lazy):
            reason = ""
        elif not self._replicates(often[0]):
            reason = f", as parameters are sharded on {often[0]!r}"
        else:
            reason = f", as {self._obstacle or 'the batch is not sharded on it first'}"
        return f"Gradients are reduced {', and '.join(times)}{reason}."

    @functools.cached_property
    def _row_axes(self) -> list[tuple[str, ...]]:
        sizes = self.placement.axes
        leaves = zip(jax.tree.leaves(self.batch), self.row_dims, strict=True)
        rows = (axes_of(x)[dim] for x, dim in leaves if dim is not None)
        return [tuple(name for name in names if sizes[name] > 1) for names in rows]

    @property
    def _data_axes(self) -> tuple[str, ...]:
        return max(self._row_axes, key=self._size)

    def _size(self, names: tuple[str, ...]) -> int:
        return math.prod(self.placement.axes[name] for name in names)

    def _replicates(self, name: str) -> bool:
        return name not in axes_in(self.params)

    @functools.cached_property
    def _wanted(self) -> Replicas | None:
        # Only the leading axes part the batch into runs of consecutive rows.
        axes = tuple(itertools.takewhile(self._replicates, self._data_axes))
        mesh = self.placement.mesh
        return Replicas(mesh, axes) if mesh is not None and axes and self.lazy else None

    @functools.cached_property
    def _obstacle(self) -> str:
        return self.obstacle(self._wanted) if self._wanted else ""


def _listed(names: Any) -> str:
    return " and ".join(map(repr, names))
