"""Picks out the weights of a tree and names them, in one way for importing and for exporting."""

import collections
from typing import Any

import jax
import numpy as np

from jaxckpt.errors import ConfigError
from jaxckpt.storage.format import dtypes, entries, pytrees, ties
from jaxckpt.storage.format.entries import BASE, Entry, Name, Tree, show
from jaxckpt.types import PyTree

_WEIGHTS = ("jax", "numpy", "numpy_scalar", BASE)


def describe(tree: PyTree) -> tuple[Tree, dict[Name, Any]]:
    """Describes a real or abstract tree as a saved one would be. Returns its arrays by name too."""
    nodes, tied, arrays = [], [], {}
    for path, kind, node in pytrees.walk(tree, with_optimizer=True):
        if isinstance(node, jax.core.Tracer):
            raise ConfigError(f"{show(path)} is a traced value. Move weights outside of jax.jit.")
        if kind == pytrees.TIE:
            tied.append((tuple(map(str, path)), tuple(map(str, node))))
        elif isinstance(node, jax.Array | jax.ShapeDtypeStruct | np.ndarray | np.generic):
            if jax.dtypes.issubdtype(node.dtype, jax.dtypes.prng_key):
                nodes.append(
                    Entry(path, "key", "uint32", jax.eval_shape(jax.random.key_data, node).shape)
                )
            else:
                nodes.append(Entry(path, "jax", dtypes.name_of(node.dtype), node.shape))
            arrays[nodes[-1].name] = node
        else:
            nodes.append(Entry(path, "literal" if kind == pytrees.LEAF else kind))
    return Tree(tuple(nodes), ties=tuple(tied)), arrays


def weights(tree: Tree, part: str = "") -> dict[str, Entry]:
    """Returns the weights under a path such as "model/encoder", by their dotted names below it.

    A tied weight has the same entry under each of its names. Random keys, NNX's random streams,
    Python numbers, strings, bytes and the optimizer's state are not weights.
    """
    chosen: dict[str, Entry] = {}
    untied, stored = ties.untie(tree, part)
    streams = _random_streams(tree)
    for name, copy in entries.leaves_under(untied, part).items():
        entry, below = stored[copy.name], _below(name, part)
        if pytrees.OPTIMIZER_STATE in below or entry.name in streams:
            continue
        if entry.kind not in _WEIGHTS or entry.dtype == "float0":
            continue
        key = ".".join(below or name[-1:] or ["value"])
        if key in chosen:
            raise ConfigError(
                f"{show(entry.path)} would be {key!r} in the file, and that name is taken. Take "
                "the parts of the state one by one."
            )
        chosen[key] = entry
    return chosen


def _random_streams(tree: Tree) -> set[Name]:
    """Finds the arrays of NNX's random streams: a `key` and its `count`, with nothing beside them.

    Orbax and Flax may have saved the key as its bare data, which has one more axis.
    """
    groups: dict[Name, dict[str, Entry]] = collections.defaultdict(dict)
    for name, entry in entries.leaves_under(tree, "").items():
        groups[name[:-1]]["".join(name[-1:])] = entry
    return {
        entry.name
        for group in groups.values()
        if group.keys() == {"key", "count"}
        if group["key"].dtype == group["count"].dtype == "uint32"
        if group["key"].shape and group["key"].shape[:-1] == group["count"].shape
        for entry in group.values()
    }


def _below(name: Name, part: str) -> Name:
    """Returns the keys of `name` that follow the path `part`.

    It counts characters and not keys, since a key may itself hold slashes, as Haiku's do.
    """
    depth = next((at for at in range(len(name)) if len("/".join(name[:at])) >= len(part)), None)
    return () if depth is None else name[depth:]
