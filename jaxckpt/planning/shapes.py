"""Finds the planned step for a call's shapes, as when batches come in buckets of several lengths.

A pass over all arguments in Python would cost more than the call. So only the arguments that have
differed between plans are looked at. A wrong guess is harmless, since each compiled step refuses
arguments that are not its own.
"""

from collections.abc import Collection, Hashable, Mapping
from typing import Any, Generic, TypeVar

import jax

T = TypeVar("T")


class ShapeCache(Generic[T]):
    """Maps calls to planned steps. A call is a mapping from each argument's key to its value.

    Attributes:
        varying: The keys of the arguments whose shapes or static values have differed so far.
    """

    def __init__(self) -> None:
        self.varying: list[Hashable] = []
        self._known: list[tuple[dict[Hashable, Hashable], T]] = []
        self._table: dict[Hashable, T] = {}

    def guess(self, arguments: Mapping[Any, Any], static: Collection[Hashable] = ()) -> T | None:
        """Returns the only step that could fit the call. `static` arguments count by value."""
        outline = (
            _outline(arguments[k], k in static) if k in arguments else None for k in self.varying
        )
        try:
            return self._table.get(tuple(outline))
        except TypeError:  # A static argument cannot be hashed, which JAX will say.
            return None

    def add(self, step: T, arguments: Mapping[Any, Any], static: Collection[Hashable] = ()) -> None:
        """Records that `step` was planned for a call."""
        own = {key: _outline(x, key in static) for key, x in arguments.items()}
        self._known = [*(pair for pair in self._known if pair[0] != own), (own, step)]
        first = self._known[0][0]
        self.varying += (
            k for k in first | own if k not in self.varying and first.get(k) != own.get(k)
        )
        self._table = {tuple(map(x.get, self.varying)): known for x, known in self._known}


def shapes_of(tree: Any) -> tuple[tuple[int, ...], ...]:
    """Returns the shape of each leaf, in which a Python number counts as a scalar."""
    return tuple(getattr(x, "shape", ()) for x in jax.tree.leaves(tree))


def _outline(argument: Any, is_static: bool) -> Hashable:
    return argument if is_static else shapes_of(argument)
