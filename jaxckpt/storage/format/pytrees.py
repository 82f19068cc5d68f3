"""Names the places in a pytree, in the same way for saving and for restoring."""

import dataclasses
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from jaxckpt.errors import ConfigError
from jaxckpt.frameworks import derives, is_nnx, nnx
from jaxckpt.storage.format.entries import Key, Name, TreePath, show
from jaxckpt.storage.format.manifest import MAX_DEPTH
from jaxckpt.types import PyTree, Value

LEAF = "leaf"
TIE = "tie"
OPTIMIZER_STATE = "opt_state"

_KEYED = (jax.tree_util.DictKey, jax.tree_util.FlattenedIndexKey)


def walk(
    node: PyTree, *, with_optimizer: bool, path: TreePath = ()
) -> Iterator[tuple[TreePath, str, Any]]:
    """Yields the path, kind and value of every node, parents first. Leaves have the kind `LEAF`.

    A further path to a shared variable or module has the kind `TIE`, and the first as its value.
    """
    _check_depth(path)
    if not with_optimizer and path[-1:] == (OPTIMIZER_STATE,):
        yield path, "omitted", None
        return
    if _is_nnx_object(node):
        yield from _ties(node, path)
        node = _split(node)[1]
    elif derives(type(node), "jaxckpt.training.state", "TrainState"):
        # Its leaves are plain arrays. Only the model that it builds around them has the ties.
        yield from _ties(node.model, (*path, "model"))
    if jax.tree_util.all_leaves((node,)):
        yield path, "none" if is_function(node) else LEAF, node
        return
    kind, children = _one_level(node)
    if len({str(key) for key, _ in children}) < len(children):
        raise ConfigError(f"Two keys under {show(path)} are spelt the same. Rename one.")
    yield path, kind, None
    for key, child in children:
        yield from walk(child, with_optimizer=with_optimizer, path=(*path, key))


def is_function(leaf: Value) -> bool:
    """Returns whether `leaf` is a function, such as an Equinox layer's activation.

    A function is code and is not saved. The target of a restore supplies it.
    """
    return callable(leaf) and hasattr(leaf, "__name__")


@dataclasses.dataclass(frozen=True)
class Skeleton:
    """A tree without its leaves.

    Attributes:
        names: Where each leaf goes.
        aliases: Further names of leaves, where NNX objects share a variable.
        fill: Builds a new tree from one value for each of `names`.
    """

    names: list[Name]
    aliases: set[Name]
    fill: Callable[[Sequence[Any]], Any]


def take_apart(tree: PyTree) -> tuple[Skeleton, list[Any]]:
    """Returns the skeleton of `tree`, which holds none of its arrays, and its leaves."""
    outer, outer_def = jax.tree.flatten_with_path(tree, is_leaf=_is_nnx_object)
    is_object = [_is_nnx_object(node) for _, node in outer]
    plain = [(_name(path), node) for path, node in outer if not _is_nnx_object(node)]
    objects = [(_name(path), node) for path, node in outer if _is_nnx_object(node)]
    # Split together, so that what two objects share is still shared afterwards.
    graph, state = _split([node for _, node in objects]) if objects else (None, {})
    inner, inner_def = jax.tree.flatten_with_path(state)
    named = plain + [(objects[path[0].key][0] + _name(path[1:]), leaf) for path, leaf in inner]
    aliases = {
        name + _name(path)
        for name, node in (objects if len(objects) > 1 else [])
        for path, _ in jax.tree.leaves_with_path(_split(node)[1])
    }
    count = len(plain)

    def fill(values: Sequence[Any]) -> Any:
        leaves = iter(values[:count])
        merged = iter(
            nnx().merge(graph, jax.tree.unflatten(inner_def, values[count:])) if graph else ()
        )
        nodes = [next(merged if flag else leaves) for flag in is_object]
        return jax.tree.unflatten(outer_def, nodes)

    return Skeleton([name for name, _ in named], aliases, fill), [leaf for _, leaf in named]


def _check_depth(path: TreePath) -> None:
    if len(path) > MAX_DEPTH:
        raise ConfigError(f"The tree is nested deeper than the limit of {MAX_DEPTH}. Flatten it.")


def _is_nnx_object(node: PyTree) -> bool:
    return is_nnx(node, "Pytree")


def _ties(model: PyTree, path: TreePath) -> Iterator[tuple[TreePath, str, TreePath]]:
    """Finds what is shared in the NNX objects and `eqx.nn.Shared` layers of a model at `path`."""

    def can_share(node: PyTree) -> bool:
        return _is_nnx_object(node) or derives(type(node), "equinox.nn", "Shared")

    for keys, node in jax.tree.leaves_with_path(model, can_share):
        if can_share(node):
            at = (*path, *_name(keys))
            groups = nnx().find_duplicates(node) if _is_nnx_object(node) else _shared_paths(node)
            for first, *others in groups:
                for other in others:
                    _check_depth((*at, *other))
                    yield (*at, *other), TIE, (*at, *first)


def _shared_paths(shared: Any) -> list[list[Name]]:
    """Pairs the paths of each array that an `eqx.nn.Shared` keeps and of a place that it fills."""
    pairs = []

    def compare(shared: Any) -> None:
        kept = {id(leaf): keys for keys, leaf in jax.tree.leaves_with_path(shared.pytree)}
        for keys, leaf in jax.tree.leaves_with_path(shared()):
            if isinstance(leaf, jax.Array) and kept.get(id(leaf), keys) != keys:
                pairs.append([("pytree", *_name(path)) for path in (kept[id(leaf)], keys)])

    # The layer runs the user's own functions, which must not compute on a device during a save.
    importlib.import_module("equinox").filter_eval_shape(compare, shared)
    return pairs


def _split(node: PyTree) -> tuple[Any, Any]:
    """Splits NNX objects into their graph definition and their state."""
    # As a graph: flattened as a pytree, a tied variable would come back as two.
    return nnx().split(node, graph=True)


def _one_level(node: PyTree) -> tuple[str, list[tuple[Key, Any]]]:
    """Returns the kind of container that `node` is saved as, and its children by key."""
    if type(node) is dict and all(type(key) is str for key in node):  # The usual case, quickly.
        return "dict", [(key, node[key]) for key in sorted(node)]
    # Not `flatten_one_level_with_keys`: it gives every field of a named tuple the same key.
    below, _ = jax.tree_util.tree_flatten_with_path(node, lambda child: child is not node)
    children = [(_plain_key(keys[0]), child) for keys, child in below]
    if type(node) in (dict, list, tuple):
        return type(node).__name__, children
    if not children:
        return "dict" if isinstance(node, dict) or is_nnx(node, "State") else "none", children
    by_position = jax.tree_util.SequenceKey | jax.tree_util.FlattenedIndexKey
    in_order = [key for key, _ in children] == list(range(len(children)))
    return "list" if in_order and isinstance(below[0][0][0], by_position) else "dict", children


def _name(path: Sequence[Any]) -> Name:
    return tuple(str(_plain_key(key)) for key in path)


def _plain_key(key: Any) -> Key:
    """Converts one key of a JAX key path to a string or an integer."""
    if isinstance(key, _KEYED):
        key = key.key
    elif isinstance(key, jax.tree_util.GetAttrKey):
        key = key.name
    elif isinstance(key, jax.tree_util.SequenceKey):
        key = key.idx
    return key if type(key) in (str, int) else str(key)
