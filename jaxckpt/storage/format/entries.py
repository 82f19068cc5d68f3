"""Represents a saved tree as plain data: one entry a node, parents before their children."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

Key = str | int
TreePath = tuple[Key, ...]
# A path with every key as text. Targets are matched by it, so a field, a dictionary key and a
# list index of the same spelling are the same place.
Name = tuple[str, ...]

CONTAINERS = ("dict", "list", "tuple")
ARRAYS = ("jax", "key", "numpy", "numpy_scalar", "python", "bytes")
BASE = "base"  # An array that is described, and not stored.
KINDS = (*CONTAINERS, *ARRAYS, BASE, "literal", "none", "omitted")


@dataclasses.dataclass(frozen=True)
class Entry:
    """One node of a saved tree. docs/reference/checkpoint-format.md describes the fields."""

    path: TreePath
    kind: str
    dtype: str = ""
    shape: tuple[int, ...] = ()
    weak: bool = False
    impl: str = ""
    block: tuple[int, ...] = ()
    crc32c: str = ""
    value: str | int | None = None
    fingerprint: str = ""

    @property
    def name(self) -> Name:
        """The path with every key as text, by which a target's leaves are matched."""
        return tuple(map(str, self.path))

    @property
    def is_leaf(self) -> bool:
        """Whether the step stores a value for this node. A base's array does not count."""
        return self.kind in ARRAYS or self.kind == "literal"

    @property
    def has_bytes(self) -> bool:
        """Whether Orbax holds data for this node."""
        return self.kind in ARRAYS and 0 not in self.shape and self.dtype != "float0"

    @property
    def block_shape(self) -> tuple[int, ...]:
        """The shape of a block, which is the array's own if it is not cut."""
        return self.block or self.shape

    def checksum(self, block: int) -> str:
        """Returns the CRC-32C of the block with this row-major number in the grid."""
        return self.crc32c[8 * block : 8 * block + 8]


@dataclasses.dataclass(frozen=True)
class Tree:
    """A saved tree.

    Attributes:
        entries: Its nodes, the root first.
        escaped: Whether Orbax was given percent-encoded keys, as the real ones would have clashed.
        ties: Pairs each further name of a shared variable or module with its stored name.
    """

    entries: tuple[Entry, ...]
    escaped: bool = False
    ties: tuple[tuple[Name, Name], ...] = ()


def show(path: Sequence[Key]) -> str:
    """Spells a path for a message."""
    return repr("/".join(map(str, path))) if path else "the root"


def without_value(name: Name) -> Name:
    """Drops a last key "value", which an NNX variable has and a pure dict of the model lacks."""
    return name[:-1] if name[-1:] == ("value",) else name


def leaves_under(tree: Tree, part: str) -> dict[Name, Entry]:
    """Returns the leaves, stored or in a base, under a path such as "model/encoder".

    An NNX variable's array is named as the variable, as it is in a pure dict of the same model.
    """
    siblings = collections.Counter(entry.name[:-1] for entry in tree.entries[1:])
    prefix = f"{part.strip('/')}/" if part.strip("/") else ""
    leaves = {}
    for entry in tree.entries:
        name = entry.name
        if (entry.is_leaf or entry.kind == BASE) and f"{'/'.join(name)}/".startswith(prefix):
            is_variable = name[-1:] == ("value",) and len(name) > 1 and siblings[name[:-1]] == 1
            leaves[name[:-1] if is_variable else name] = entry
    return leaves


def assemble(entries: Sequence[Entry], leaf: Callable[[Entry], Any]) -> Any:
    """Builds dicts, lists and tuples from `entries`, with `leaf(entry)` for all other nodes."""
    children: dict[TreePath, list[Entry]] = {}
    for entry in entries[1:]:
        children.setdefault(entry.path[:-1], []).append(entry)
    return _assemble(entries[0], children, leaf)


def _assemble(
    entry: Entry, children: dict[TreePath, list[Entry]], leaf: Callable[[Entry], Any]
) -> Any:
    if entry.kind not in CONTAINERS:
        return leaf(entry)
    values = {
        child.path[-1]: _assemble(child, children, leaf) for child in children.get(entry.path, [])
    }
    if entry.kind == "dict":
        return values
    return list(values.values()) if entry.kind == "list" else tuple(values.values())
