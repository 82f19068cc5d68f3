"""Watches what a traced call does besides compute, so that it can be taken back."""

import copy

import jax

from jaxckpt.frameworks import is_nnx, nnx
from jaxckpt.types import PyTree


class Declined(Exception):
    """The call cannot be transformed, and nothing was changed."""


class Watch:
    """The lists, dicts and NNX attributes among a call's arguments, as they were before it."""

    def __init__(self, arguments: PyTree, objects: list[object]) -> None:
        self._objects, self._attributes = objects, _attributes(objects)
        found: list[PyTree] = [x for _, x in _graph(objects)]

        def visit(node: object) -> bool:
            found.append(node)
            return is_nnx(node)

        jax.tree.leaves(arguments, visit)
        self._containers = [(x, copy.copy(x)) for x in found if type(x) in (list, dict, set)]

    def saw_changes(self) -> bool:
        """Variables may get new values, or be added."""
        now = _attributes(self._objects)
        added = (now[path] for path in now.keys() - self._attributes.keys())
        return (
            any(now.get(path, self) is not x for path, x in self._attributes.items())
            or not all(map(is_nnx, added))
            or any(_items(x) != _items(before) for x, before in self._containers)
        )

    def undo(self) -> None:
        """A copy of a module shares its static containers with the original."""
        for container, before in self._containers:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(before)


def _graph(objects: list[object]) -> list[tuple[tuple[object, ...], object]]:
    """All but NNX's own bookkeeping."""
    found = nnx().iter_graph(objects, graph=True) if objects else ()
    return [(p, x) for p, x in found if p and not any(str(k).startswith("_pytree__") for k in p)]


def _attributes(objects: list[object]) -> dict[tuple[object, ...], object]:
    def is_end(x: object) -> bool:
        return x is None or is_nnx(x) or jax.tree_util.all_leaves([x])

    return {path: x for path, x in _graph(objects) if is_end(x)}


def _items(container: PyTree) -> list[int]:
    parts = (*container, *container.values()) if isinstance(container, dict) else container
    return sorted(map(id, parts)) if isinstance(container, set) else list(map(id, parts))
