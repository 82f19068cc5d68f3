"""Lays out the arrays of the user's attention as kernels take them, whatever their dimensions are.

The dimensions of the first matmul's result serve as labels. A kernel's batch, and its heads, may
each stand for several of those.
"""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax.numpy as jnp

from jaxckpt.types import Value

Labels = Sequence[Hashable]


class KernelLayout(NamedTuple):
    """How one value of the user's program maps to the dimensions that a kernel takes.

    Attributes:
        v: The value's number in its program.
        labels: A label for each dimension of its `shape`.
        groups: For each of the kernel's dimensions, the labels that are joined into it.
    """

    v: int
    shape: tuple[int, ...]
    labels: Labels
    groups: Sequence[Labels]

    @property
    def sizes(self) -> dict[Hashable, int]:
        """Maps the label of each dimension that is longer than 1 to its length."""
        return {label: n for label, n in zip(self.labels, self.shape, strict=True) if n > 1}

    @property
    def order(self) -> list[Hashable]:
        """Lists the labels in the kernel's order."""
        return [label for group in self.groups for label in group]

    @property
    def grouped(self) -> list[int]:
        """Returns the shape in which the kernel takes the value."""
        return [math.prod(self.sizes[label] for label in group) for group in self.groups]

    @property
    def is_complete(self) -> bool:
        """Returns whether the groups hold each dimension that is longer than 1 exactly once."""
        return len(self.order) == len(self.sizes) and {*self.order} == self.sizes.keys()

    def packed(self, x: Value) -> Value:
        """Converts an array from the user's layout to the kernel's."""
        order = list(map(list(self.sizes).index, self.order))
        return x.reshape([*self.sizes.values()]).transpose(order).reshape(self.grouped)

    def unpacked(self, x: Value) -> Value:
        """Converts an array from the kernel's layout to the user's."""
        order = list(map(self.order.index, self.sizes))
        return x.reshape([self.sizes[n] for n in self.order]).transpose(order).reshape(self.shape)

    def packed_sparingly(self, x: Value) -> Value:
        """Packs an array that is only broadcast to this shape, and keeps axes of 1 where it can."""
        own = dict(zip(self.labels, x.shape, strict=True))
        groups = [group if any(own[label] > 1 for label in group) else [] for group in self.groups]
        wanted = {label: self.sizes[label] for group in groups for label in group}
        shape = tuple(wanted.get(label, 1) for label in self.labels)
        return self._replace(shape=shape, groups=groups).packed(jnp.broadcast_to(x, shape))
