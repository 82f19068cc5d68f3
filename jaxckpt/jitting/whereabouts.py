"""Remembers which arguments earlier plans have sharded or moved to the host.

A step hands its state back where its plan keeps it. The user's function was written for the state
as it first came, so later calls are traced, and looked up, as if nothing had moved.
"""

import dataclasses
import functools
from collections.abc import Hashable, Iterable
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding

from jaxckpt.devices.shardings import axes_of, is_on_host
from jaxckpt.jitting.arguments import Arguments, ArgumentSet, arrays_in, mapped
from jaxckpt.jitting.request import Request
from jaxckpt.types import Value


@dataclasses.dataclass
class Whereabouts:
    """Where the plans of one jitted function have put its arguments.

    Attributes:
        mesh: The user's `mesh=`, if they gave one.
        offloaded: The shapes and types of the state that some plan has moved to the host.
        sharded: The shapes, types and mesh axes of the arrays that the planner has sharded.
    """

    static: ArgumentSet
    donated: ArgumentSet
    mesh: Mesh | None
    offloaded: set[Hashable] = dataclasses.field(default_factory=set)
    sharded: set[Hashable] = dataclasses.field(default_factory=set)

    def note_offloaded(self, state: Iterable[Value]) -> bool:
        """Records arrays that live on the host, and tells whether any of them is new."""
        known = len(self.offloaded)
        self.offloaded.update((x.shape, x.dtype) for x in state)
        return len(self.offloaded) > known

    def note_sharded(self, request: Request) -> None:
        """Records the shardings that a plan wants and that the user did not give."""
        self.sharded.update(map(_kind, request.wanted))
        self.sharded.difference_update(map(_kind, request.given))

    def donated_on_host(self, arguments: Arguments) -> list[Value]:
        """Lists the donated arrays of a call that lie in the host's memory."""
        return list(filter(is_on_host, arrays_in([*self.donated.among(arguments).values()])))

    def as_first_given(self, arguments: Arguments) -> Arguments:
        """Replaces what a plan has moved by abstract arrays, unsharded and on the device."""
        if self.offloaded:
            hosted = set(map(id, self.donated_on_host(arguments)))
            fetch = functools.partial(self._fetched, hosted)
            arguments = self.static.on_others(functools.partial(mapped, fetch), arguments)
        if self.mesh or self.sharded:
            arguments = self.static.on_others(functools.partial(mapped, self._unsharded), arguments)
        return arguments

    def _fetched(self, hosted: set[int], x: Value) -> Value:
        if not (id(x) in hosted and (x.shape, x.dtype) in self.offloaded):
            return x
        sharding = x.sharding.with_memory_kind("device")
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    def _unsharded(self, x: Value) -> Value:
        sharding: Any = getattr(x, "sharding", None)
        is_named = isinstance(sharding, NamedSharding) and any(sharding.spec)
        is_here = is_named and (self.mesh is None or sharding.mesh.shape == self.mesh.shape)
        if is_on_host(x) or (is_here and _kind(x) not in self.sharded):
            return x
        aval = jax.typeof(x)
        return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


def _kind(x: Value) -> Hashable:
    return x.shape, x.dtype, axes_of(x)
