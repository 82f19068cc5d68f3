"""Makes a saved tree readable by Orbax: names its arrays, and builds the files that describe it.

Orbax's own handlers would write these files too, but they need thread pools, which Python shuts
down at exit before a running save can finish. The tests compare the result with Orbax's.
"""

import json
import time
from collections.abc import Sequence
from urllib.parse import quote

from jaxckpt.storage.format.entries import BASE, CONTAINERS, Entry, Name, Tree, TreePath
from jaxckpt.storage.format.names import (
    ARRAY_METADATA,
    COMMITTED,
    MARK,
    STEP_METADATA,
    TREE_METADATA,
)

_BY_POSITION, _BY_NAME = 1, 2
# Orbax's name for the handler of `StandardSave`, as it writes it in its own steps.
_HANDLER = "orbax.checkpoint._src.handlers.standard_checkpoint_handler.StandardCheckpointHandler"


def needs_escaping(entries: Sequence[Entry]) -> bool:
    """Returns whether the tree's keys must be percent-encoded before Orbax is given them.

    Orbax joins a path with dots and uses it as a file name. Two paths may then clash, or one may be
    no valid name.
    """
    names = [".".join(entry.name) for entry in entries if entry.has_bytes and entry.path]
    parts = {part for name in names for part in name.split("/")}
    odd = any(not part or part[0] == "." or not part.isprintable() for part in parts)
    unique = set(names)
    slashed = (name for name in names if "/" in name)
    nested = any(name[:at] in unique for name in slashed for at, c in enumerate(name) if c == "/")
    return odd or nested or len(unique) < len(names)


def array_name(tree: Tree, entry: Entry) -> str:
    """Returns the name under which Orbax keeps an entry's bytes."""
    return ".".join(_keys(tree, entry))


def description(tree: Tree) -> dict[str, bytes]:
    """Returns the files that make a folder of arrays an Orbax checkpoint, by name."""
    kinds = {entry.path: entry.kind for entry in tree.entries if entry.kind in CONTAINERS}
    shown = _without_base(tree.entries, kinds)
    parents = {entry.path[:-1] for entry in shown if entry.path}
    leaves = {}
    for entry in shown:
        if entry.path in parents:
            continue
        keys = _keys(tree, entry)
        above = (kinds.get(entry.path[:depth], "dict") for depth in range(len(keys)))
        without_bytes = entry.kind.capitalize() if entry.kind in CONTAINERS else "None"
        leaves[str(keys)] = {
            "key_metadata": [
                {"key": key, "key_type": _BY_NAME if kind == "dict" else _BY_POSITION}
                for key, kind in zip(keys, above, strict=True)
            ],
            "value_metadata": {
                "value_type": "np.ndarray" if entry.has_bytes else without_bytes,
                "skip_deserialize": not entry.has_bytes,
            },
        }
    of_tree = {
        "tree_metadata": leaves,
        "use_ocdbt": True,
        "use_zarr3": False,
        "store_array_data_equal_to_fill_value": True,
        "custom_metadata": None,
    }
    return {TREE_METADATA: _json(of_tree), COMMITTED: b"Checkpoint commit was successful"}


def typed_keys(tree: Tree) -> dict[str, bytes]:
    """Returns, by name, the file that tells Orbax which arrays are random keys, if any are."""
    typed = [
        {
            "param_name": array_name(tree, entry),
            "write_shape": entry.shape,
            "chunk_shape": entry.block_shape,
            "ext_metadata": {"random_key_impl": entry.impl},
        }
        for entry in tree.entries
        if entry.kind == "key" and entry.has_bytes
    ]
    listed = {ARRAY_METADATA: [{"array_metadata": record} for record in typed]}
    return {f"{ARRAY_METADATA}/process_0": _json(listed)} if typed else {}


def step_metadata(items: Sequence[str]) -> dict[str, bytes]:
    """Returns the file that says when a checkpoint was made, and how to read its `items`."""
    of_step = {"commit_timestamp_nsecs": time.time_ns(), "custom_metadata": {MARK: True}}
    handlers = {"item_handlers": dict.fromkeys(items, _HANDLER)} if items else {}
    return {STEP_METADATA: _json(of_step | handlers)}


def _without_base(entries: Sequence[Entry], kinds: dict[TreePath, str]) -> list[Entry]:
    """Drops from dicts the nodes that hold only a base's arrays. A list keeps its places."""
    kept: list[Entry] = []
    stays: dict[TreePath, bool] = {}  # For each parent, whether it has more than a base's arrays.
    for entry in reversed(entries):
        own = entry.kind != BASE and stays.get(entry.path, True)
        if entry.path:
            stays[entry.path[:-1]] = own or stays.get(entry.path[:-1], False)
        if own or not entry.path or kinds[entry.path[:-1]] != "dict":
            kept.append(entry)
    present: set[TreePath] = {()}
    for entry in reversed(kept):
        if entry.path[:-1] in present:
            present.add(entry.path)
    return [entry for entry in reversed(kept) if entry.path in present]


def _json(document: object) -> bytes:
    return json.dumps(document, separators=(",", ":")).encode()


def _keys(tree: Tree, entry: Entry) -> Name:
    """Returns the keys under which Orbax sees `entry`. A root that is an array gets "value"."""
    if not entry.path:
        return ("value",)
    return tuple(map(_escape, entry.name)) if tree.escaped else entry.name


def _escape(key: str) -> str:
    return quote(key, safe="", errors="surrogatepass").replace(".", "%2E") or "%"
