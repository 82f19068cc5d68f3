"""Leaves the frozen weights of a fine-tune out of its checkpoints.

The user can load those weights, the base, again. A step therefore holds only a fingerprint of each
array that is unchanged, and a restore takes the array from the target and checks it against that.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxckpt.errors import CheckpointError, ConfigError
from jaxckpt.storage.format import dtypes, fingerprints, pytrees
from jaxckpt.storage.format.entries import BASE, Entry, TreePath, show, without_value
from jaxckpt.types import PyTree


class Base:
    """The shapes, dtypes and fingerprints of a tree's arrays. It keeps none of the arrays alive."""

    def __init__(self, tree: PyTree) -> None:
        arrays = {}
        for path, _, leaf in pytrees.walk(tree, with_optimizer=True):
            if isinstance(leaf, jax.ShapeDtypeStruct) or not _has_values(leaf):
                raise ConfigError(
                    f"{show(path)} in base has no values, being abstract, traced or donated. Make "
                    "the Checkpointer from the real weights, before they are donated."
                )
            if _qualifies(leaf):
                arrays[path] = leaf
        if not arrays:
            raise ConfigError(
                "base holds no arrays. Give the weights that you can load again, under the keys "
                "that the state has them, such as base={'model': model}."
            )
        self._entries = {without_value(entry.name): entry for entry in _describe(arrays)}

    def unchanged(self, leaves: Mapping[TreePath, Any]) -> dict[TreePath, Entry]:
        """Returns entries for those of a state's `leaves` that are as they were in the base."""
        alike = {
            path: leaf
            for path, leaf in leaves.items()
            if _has_values(leaf) and _qualifies(leaf)
            if _same_form(leaf, self._entries.get(without_value(tuple(map(str, path)))))
        }
        return {
            entry.path: entry
            for entry in _describe(alike)
            if entry.fingerprint == self._entries[without_value(entry.name)].fingerprint
        }


def reason_against(entry: Entry, leaf: Any) -> str | None:
    """Says why a target's `leaf` cannot stand for the base's `entry`, or returns None.

    Only the leaf's type, shape and dtype are looked at. `require_same` checks its values.
    """
    if not _qualifies(leaf) or not _has_values(leaf):
        return (
            "is in the run's base and was not saved; give the real array, or leave it out with "
            "partial=True"
        )
    if not _same_form(leaf, entry):
        form = f"{leaf.dtype}{leaf.shape}"
        return f"was {entry.dtype}{entry.shape} in the run's base, and the target has {form}"
    return None


def require_same(pairs: Sequence[tuple[Entry, Any]], source: str) -> None:
    """Raises unless each leaf has the fingerprint of its entry. `source` names the step."""
    found = fingerprints.of_arrays([leaf for _, leaf in pairs])
    wrong = [e for (e, _), one in zip(pairs, found, strict=True) if one != e.fingerprint]
    if wrong:
        raise CheckpointError(
            f"The base in the target is not the one that {source} was trained on: {len(wrong)} of "
            f"its {len(pairs)} arrays differ, such as {show(wrong[0].path)}. Load the same base. "
            "To put the saved arrays on another, restore them alone, with partial=True."
        )


def _describe(arrays: Mapping[TreePath, Any]) -> list[Entry]:
    """Returns an entry of the kind `BASE`, with a fingerprint, for each of `arrays`."""
    found = fingerprints.of_arrays(list(arrays.values()))
    return [
        Entry(path, BASE, dtypes.name_of(leaf.dtype), leaf.shape, fingerprint=one)
        for (path, leaf), one in zip(arrays.items(), found, strict=True)
    ]


def _qualifies(leaf: Any) -> bool:
    """Returns whether `leaf` may be left to a base. Keys, numbers and strings are always saved."""
    if not isinstance(leaf, jax.Array | np.ndarray) or isinstance(leaf, np.ma.MaskedArray):
        return False
    if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key) or leaf.dtype == jax.dtypes.float0:
        return False
    return leaf.size > 0 and dtypes.from_name(dtypes.name_of(leaf.dtype)) is not None


def _has_values(leaf: Any) -> bool:
    if isinstance(leaf, jax.core.Tracer):
        return False
    return not (isinstance(leaf, jax.Array) and leaf.is_deleted())


def _same_form(leaf: Any, entry: Entry | None) -> bool:
    return entry is not None and (leaf.shape, leaf.dtype.name) == (entry.shape, entry.dtype)
