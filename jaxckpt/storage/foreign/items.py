"""Sorts the items in a step of Orbax's, so that each is either read or named in a warning."""

import dataclasses
import json
from typing import Any

from jaxckpt.storage.foreign import trees
from jaxckpt.storage.foreign.trees import ForeignTree, Stored
from jaxckpt.storage.format import names
from jaxckpt.storage.format.manifest import Damage
from jaxckpt.storage.steps import recognition
from jaxckpt.storage.stores.base import Store

# Orbax's own files in any step, and in a tree. An item may have one of the tree's names, as "d".
_OF_A_STEP = (names.STEP_METADATA, names.COMMITTED, "orbax.checkpoint")
_OF_A_TREE = (
    *(*_OF_A_STEP, names.TREE_METADATA, names.ARRAY_METADATA),
    *(names.SHARDING, names.STRINGS, names.INDEX, names.DATA),
)
_RANDOM_KEYS = ("jax_random_key", "np_random_key")


@dataclasses.dataclass
class Items:
    """The contents of a step that Orbax or Flax wrote.

    Attributes:
        trees: The pytrees, by item.
        random_keys: The items of Orbax's handlers for random keys.
        metrics: The metrics that a `CheckpointManager` saved, or None.
        data: The JSON items.
        unread: A description of each other item, for a message.
    """

    trees: dict[str, ForeignTree] = dataclasses.field(default_factory=dict)
    random_keys: dict[str, ForeignTree] = dataclasses.field(default_factory=dict)
    metrics: Any = None
    data: dict[str, Any] = dataclasses.field(default_factory=dict)
    unread: list[str] = dataclasses.field(default_factory=list)


def of_orbax(root: Store, step: str) -> Items:
    """Reads the structure of the step in the folder `step`, and leaves its arrays on disk."""
    items, inside = Items(), root.children(step)
    metadata = _step_metadata(root, step)
    if recognition.is_tree(root, step, inside):
        _add_tree(root, step, "", items)
    else:
        handlers = metadata.get("item_handlers")
        listed = handlers if isinstance(handlers, dict) else {}
        for item in inside:
            if item in listed or not (item in _OF_A_STEP or item.startswith(".")):
                _add_item(root, f"{step}/{item}", item, items)
        items.unread += [f"{item!r}, which is missing" for item in listed if item not in inside]
    custom = metadata.get("custom_metadata")
    if custom and items.data.setdefault("custom_metadata", custom) != custom:
        items.unread.append("the step's custom_metadata, as an item has that name")
    return items


def _step_metadata(root: Store, step: str) -> dict[str, Any]:
    """Returns the step's metadata, or nothing if it is missing or spoilt, as Orbax needs none."""
    try:
        return dict(trees.read_json(root, f"{step}/{names.STEP_METADATA}") or {})
    except ValueError:
        return {}


def _add_tree(root: Store, path: str, item: str, items: Items) -> None:
    """Adds the pytree in `path` to `items`, and lists any other files there as unread."""
    tree = items.trees[item] = trees.of_orbax(root, path)
    if tree.custom:
        items.data[f"{item}/custom_metadata".removeprefix("/")] = tree.custom
    arrays = {source.name.split("/")[0] for _, source in tree.nodes if isinstance(source, Stored)}
    others = (x for x in root.children(path) if x not in arrays and x != names.AGGREGATE)
    items.unread += [repr(f"{item}/{x}".removeprefix("/")) for x in filter(_is_users, others)]


def _add_item(root: Store, path: str, item: str, items: Items) -> None:
    """Adds the item in `path` to `items`, as a random key, a pytree, JSON data or unread."""
    inside = recognition.entries(root, path)
    files = list(filter(_is_users, inside))
    if key := next((key for key in _RANDOM_KEYS if key in inside), None):
        items.random_keys[item] = _random_key(trees.of_orbax(root, f"{path}/{key}"))
    elif recognition.is_tree(root, path, inside):
        _add_tree(root, path, item, items)
    elif len(files) != 1:
        items.unread.append(repr(item))
    else:
        try:
            value = json.loads(root.read(f"{path}/{files[0]}", trees.MAX_JSON_BYTES))
        except (ValueError, Damage, FileNotFoundError):
            items.unread.append(repr(item))
            return
        if item == files[0] == "metrics" and isinstance(value, dict):
            items.metrics = value
        else:
            items.data[item] = value


def _random_key(tree: ForeignTree) -> ForeignTree:
    """Strips the name under which Orbax keeps a lone array, as that is no part of the value."""
    entry, source = tree.nodes[-1]
    if len(tree.nodes) == 2 and entry.path == (names.AGGREGATE,):
        return ForeignTree([(dataclasses.replace(entry, path=()), source)])
    return tree


def _is_users(name: str) -> bool:
    """Returns whether a file in a tree's folder is the user's, and not one of Orbax's own."""
    return name not in _OF_A_TREE and not name.startswith((".", names.PART))
