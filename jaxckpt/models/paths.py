"""Names the leaves of a model by paths of the user's own names, and builds nested dicts of them.

JAX's key paths differ between libraries, and include the wrappers that Flax puts around a weight. A
path here is a plain tuple of names and indices.
"""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from flax.core import meta
from jax import tree_util

from jaxckpt.frameworks import is_nnx
from jaxckpt.types import PyTree

Path = tuple[Any, ...]


def is_array(leaf: object) -> bool:
    """Returns whether `leaf` is an array, be it concrete, traced or abstract."""
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def _is_box(node: object) -> bool:
    """Returns whether `node` is one of Flax's wrappers that attach metadata to a value."""
    return isinstance(node, meta.AxisMetadata) or is_nnx(node, "Variable")


def plain(key_path: Iterable[Any]) -> Path:
    """Turns JAX's key objects into the names and indices that they stand for."""
    return tuple(_name(key) for key in key_path)


def _name(key: Any) -> Any:
    if isinstance(key, tree_util.GetAttrKey):
        return key.name
    if isinstance(key, tree_util.SequenceKey):
        return key.idx
    return getattr(key, "key", key)


def show(path: Path) -> str:
    """Writes a path as people read it, such as `blocks/0/kernel`."""
    return "/".join(map(str, path)) or "(root)"


def named_leaves(tree: PyTree) -> list[tuple[Path, Any, Any]]:
    """Lists `(path, leaf, box)` for each leaf, in flattening order.

    `box` is Flax's wrapper around the leaf, or None. It adds no name of its own, so an NNX weight
    is at `dense/kernel`, not `dense/kernel/value`.
    """
    found: list[tuple[Path, Any, Any]] = []
    for key_path, node in jax.tree.leaves_with_path(tree, is_leaf=_is_box):
        path = plain(key_path)
        if _is_box(node):
            inside = jax.tree.leaves_with_path(node)
            found.extend((path + plain(keys[1:]), leaf, node) for keys, leaf in inside)
        else:
            found.append((path, node, None))
    return found


def nest(items: Iterable[tuple[Path, Any]]) -> Any:
    """Builds nested dicts with each value at its path. The empty path gives the value itself."""
    root: dict[Any, Any] = {}
    for path, value in items:
        if not path:
            return value
        node = root
        for name in path[:-1]:
            node = node.setdefault(name, {})
        node[path[-1]] = value
    return root


def lookup(tree: PyTree, path: Path) -> Any:
    """Returns the value at `path` in nested dicts."""
    for name in path:
        tree = tree[name]
    return tree


def overlay(tree: PyTree, changes: Any) -> Any:
    """Returns a copy of the nested dicts `tree`, with the leaves that `changes` holds replaced."""
    if not isinstance(changes, dict):
        return changes
    return tree | {name: overlay(tree[name], change) for name, change in changes.items()}


def is_unsortable(node: object) -> bool:
    """Returns whether `node` is a dict that JAX cannot flatten, such as one with Enum keys."""
    if not isinstance(node, dict):
        return False
    try:
        sorted(node)
    except TypeError:
        return True
    return False


def leaves_of(tree: PyTree, is_leaf: Callable[[object], bool] = lambda node: False) -> list[Any]:
    """Lists the leaves of any argument, even of one that is no valid pytree."""
    leaves = []
    for x in jax.tree.leaves(tree, lambda node: is_leaf(node) or is_unsortable(node)):
        leaves += leaves_of(list(x.values()), is_leaf) if is_unsortable(x) else [x]
    return leaves
