"""Moves a call's arrays to where a sharded plan wants them.

A step's results come back in place, so after the first call only the batch has to move. An array
that is passed again and again from elsewhere, as frozen weights may be, is moved once.
"""

import weakref
from collections.abc import Callable, Collection, Sequence

import jax

from jaxckpt.devices.placement import Placement
from jaxckpt.devices.shardings import copied_to, is_on_host, lies_like, moved_to, taken_to
from jaxckpt.types import Value


class Mover:
    """Places flat arguments like the abstract arrays `wanted`.

    Args:
        own: The positions of those that the user had sharded when the step was planned.
        donated: The positions of those that a call uses up.
    """

    def __init__(
        self,
        placement: Placement,
        wanted: Sequence[jax.ShapeDtypeStruct],
        own: Collection[int],
        donated: Collection[int],
    ) -> None:
        self._placement, self._wanted, self._donated = placement, wanted, donated
        self._own = own
        # For each position, the latest array that was moved, and its copy.
        self._copies: dict[int, tuple[Callable[[], Value], Value]] = {}

    def misplaced(self, leaves: Sequence[Value]) -> list[int] | None:
        """Lists the positions to move, or returns None if the plan is for other shapes."""
        if len(leaves) != len(self._wanted):
            return None
        found = []
        for i, (x, like) in enumerate(zip(leaves, self._wanted, strict=True)):
            if getattr(x, "shape", ()) != like.shape or isinstance(x, jax.core.Tracer):
                return None
            if not (lies_like(x, like) or is_on_host(x)):
                found.append(i)
        return found

    def is_harmless(self, leaves: Sequence[Value], positions: Sequence[int]) -> bool:
        """Tells whether moving these arrays frees none, and changes no choice of the user's."""
        return not any(
            i in self._own
            or any(self._placement.spec_of(leaves[i]))
            or (i in self._donated and isinstance(leaves[i], jax.Array))
            for i in positions
        )

    def moved(self, leaves: Sequence[Value], positions: Sequence[int]) -> dict[int, Value]:
        """Returns the arrays at `positions` in their places. Donated originals are freed."""
        for i, (original, copy) in list(self._copies.items()):
            if leaves[i] is not original() and leaves[i] is not copy:
                del self._copies[i]
        # An array that is passed twice must outlive its first move.
        last = {id(x): i for i, x in enumerate(leaves)} if self._donated else {}
        with jax.set_mesh(None):
            return {i: self._move(i, leaves[i], last.get(id(leaves[i])) == i) for i in positions}

    def _move(self, i: int, x: Value, is_last_use: bool) -> Value:
        if not isinstance(x, jax.Array):
            return moved_to(x, self._wanted[i])
        if i in self._donated:
            return (taken_to if is_last_use else copied_to)(x, self._wanted[i])
        if i not in self._copies:
            self._copies[i] = weakref.ref(x), moved_to(x, self._wanted[i])
        return self._copies[i][1]
