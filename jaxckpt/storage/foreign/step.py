"""Opens a step that Orbax or Flax wrote. Such a step has no manifest, and is only ever read."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxckpt.errors import CheckpointError
from jaxckpt.storage.arrays import array_reader, locations
from jaxckpt.storage.arrays.array_reader import Pieces, ReadRequest
from jaxckpt.storage.foreign import items, trees
from jaxckpt.storage.foreign.trees import Source, Stored
from jaxckpt.storage.format import blocks
from jaxckpt.storage.format.entries import Entry, Name, Tree, TreePath
from jaxckpt.storage.processes import Processes
from jaxckpt.storage.steps.finding import Found
from jaxckpt.storage.steps.recognition import Kind
from jaxckpt.storage.stores.base import LOCK, Store


class ForeignStep:
    """A step of Orbax's or Flax's, with the interface of `reader.OwnStep`.

    A lone pytree item is the state. Several become a dict, by their names.

    Attributes:
        notes: What a warning should say, such as which items are not in `state` or `extra`.
    """

    gradients: Tree | None = None
    state: Tree
    notes: list[str]

    def __init__(self, root: Store, found: Found) -> None:
        self.step, self._root, self._found = found.step, root, found
        self.label = f"{found.writer}'s step {found.step} in {root}"
        try:
            if found.writer == Kind.FLAX:
                self._items = items.Items({"": trees.of_flax(root, found.name)})
            else:
                self._items = items.of_orbax(root, found.name)
        except Exception as error:  # Orbax and Flax raise many kinds.
            raise self._unreadable(error) from error
        if not self._items.trees and not self._items.random_keys:
            held = [*map(repr, self._items.data), *self._items.unread]
            raise self._unreadable(f"it holds no pytree{', only ' * bool(held)}{', '.join(held)}")
        self.metrics, self.extra = self._items.metrics or {}, self._items.data or None
        self.fit({})

    def fit(self, target: Mapping[Name, Any]) -> None:
        """Builds `state`, using the leaves of a `target` to settle what the step leaves open.

        The target says which random keys are wanted, which uint32 arrays are keys, and at which
        dots a guessed name splits into a path.
        """
        parts = {name[0] for name in target if name}
        chosen = dict(self._items.trees)
        unread = list(self._items.unread)
        for item, tree in self._items.random_keys.items():
            if item in parts or not self._items.trees:
                chosen[item] = tree
            else:
                unread.append(f"the random key {item!r}, which needs a target with that part")
        by_item = len(chosen) > 1 or not self._items.trees
        dotted = {".".join(name): name for name in target}
        entries = [Entry((), "dict")] if by_item else []
        self._sources: dict[TreePath, Source] = {}
        for item, tree in chosen.items():
            for entry, source in tree.nodes:
                entry = dataclasses.replace(entry, path=(item,) * by_item + entry.path)
                if tree.guessed and entry.is_leaf:
                    path = dotted.get(".".join(entry.name), entry.path)
                    entry = dataclasses.replace(entry, path=path)
                entries.append(_as_wanted(entry, target.get(entry.name)))
                self._sources[entry.path] = source
        self.state, self.notes = Tree(tuple(entries)), list(self._found.notes)
        if unread:
            self.notes.append(f"Not restored from {self.label}: {'; '.join(unread)}.")

    def check_all(self, processes: Processes) -> None:
        """Reads every array, each on one process. With no checksums, no more can be checked."""
        mine = [entry for entry in self.state.entries if entry.has_bytes][
            processes.index :: processes.size
        ]
        requests = [ReadRequest(entry, [blocks.whole(entry.shape)]) for entry in mine]
        processes.each(lambda: collections.deque(self.read_state(requests), maxlen=0))

    def read_state(self, requests: Sequence[ReadRequest]) -> Iterator[Pieces]:
        """Yields the regions that each request asks for, in order."""
        pairs = [(self._sources[request.entry.path], request) for request in requests]
        stored = array_reader.read(
            [source for source, _ in pairs if isinstance(source, Stored)],
            [request for source, request in pairs if isinstance(source, Stored)],
            self._root.read_window,
        )
        try:
            for source, request in pairs:
                if isinstance(source, np.ndarray):
                    yield array_reader.cut(source, request)
                else:
                    yield next(stored)
        except Exception as error:
            raise self._unreadable(error) from error
        finally:
            stored.close()

    def _unreadable(self, cause: object) -> CheckpointError:
        locations.require_access(self._root.location, LOCK)
        cause = str(cause).rstrip(".") or repr(cause)
        return CheckpointError(
            f"Cannot read {self.label} ({self._found.name}): {cause}. Try an earlier one, with "
            "restore(step=...)."
        )


def _as_wanted(entry: Entry, leaf: Any) -> Entry:
    """Marks `entry` as a random key if the target's `leaf` is one and it was saved as bare data."""
    dtype = getattr(leaf, "dtype", None)
    wants_key = dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
    if not wants_key or entry.kind == "key" or entry.dtype != "uint32":
        return entry
    impls: list[Any] = []
    jax.eval_shape(lambda key: impls.append(jax.random.key_impl(key)), leaf)
    if entry.shape != jax.eval_shape(jax.random.key_data, leaf).shape:
        return entry
    return dataclasses.replace(entry, kind="key", impl=impls[0])
