"""Watches what a traced call does besides compute arrays, so that it can be taken back.

A transform that the user did not ask for by name must not lose a side effect, such as an append to
a list. The call is traced on trial, and runs untransformed if it had any.
"""

import copy

import jax

from jaxckpt.frameworks import is_nnx, nnx
from jaxckpt.models.paths import is_array
from jaxckpt.types import PyTree


class Declined(Exception):
    """Raised when a call cannot be transformed. Its arguments are then as they were before."""


class Watch:
    """A record of the containers and NNX attributes among a call's arguments before the call."""

    def __init__(self, arguments: PyTree, objects: list[object]) -> None:
        self._objects, self._attributes = objects, _attributes(objects)
        found: list[PyTree] = [x for _, x in _graph(objects)]

        def visit(node: object) -> bool:
            found.append(node)
            return is_nnx(node)

        jax.tree.leaves(arguments, visit)
        self._containers = [(x, copy.copy(x)) for x in found if type(x) in (list, dict, set)]

    def saw_changes(self) -> bool:
        """Returns whether anything changed, other than variables being set or added."""
        now = _attributes(self._objects)
        added = (now[path] for path in now.keys() - self._attributes.keys())
        return (
            not all(_is_kept(x, now.get(path, self)) for path, x in self._attributes.items())
            or not all(map(is_nnx, added))
            or any(_items(x) != _items(before) for x, before in self._containers)
        )

    def undo(self) -> None:
        """Restores the containers, which a copy of a module shares with the original."""
        for container, before in self._containers:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(before)


def _graph(objects: list[object]) -> list[tuple[tuple[object, ...], object]]:
    """Lists all that the NNX objects hold, with paths, but for NNX's own bookkeeping."""
    found = nnx().iter_graph(objects, graph=True) if objects else ()
    return [(p, x) for p, x in found if p and not any(str(k).startswith("_pytree__") for k in p)]


def _attributes(objects: list[object]) -> dict[tuple[object, ...], object]:
    is_leaf = jax.tree_util.all_leaves
    return {path: x for path, x in _graph(objects) if x is None or is_nnx(x) or is_leaf([x])}


def _is_kept(before: object, now: object) -> bool:
    """Tells whether an attribute is unchanged.

    An inner `nnx.jit` sets each static attribute anew, to the equal one from its cached trace.
    """
    if before is now:
        return True
    if type(before) is not type(now) or is_nnx(now) or is_array(now):
        return False
    try:
        return (before == now) is True
    except (TypeError, ValueError):  # It holds arrays, whose comparison has no one answer.
        return False


def _items(container: PyTree) -> list[int]:
    """Returns the identities of a container's keys and items."""
    parts = (*container, *container.values()) if isinstance(container, dict) else container
    return sorted(map(id, parts)) if isinstance(container, set) else list(map(id, parts))
