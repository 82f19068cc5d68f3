"""Matches a target against a saved tree, so that a mismatch is found before any array is read."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxckpt.errors import CheckpointError, ConfigError
from jaxckpt.storage import bases
from jaxckpt.storage.format import dtypes, pytrees
from jaxckpt.storage.format.entries import BASE, Entry, Name, Tree, show, without_value
from jaxckpt.storage.patterns import NamePatterns
from jaxckpt.types import Value

_KEEP_NEW = "To keep the target's values for a new part, name it, as in allow_missing='head'."


@dataclasses.dataclass(frozen=True)
class Slot:
    """A saved leaf, and the form in which it is to be restored.

    Attributes:
        entry: The saved leaf.
        kind: The kind of value to return, as in `Entry`.
        dtype: The dtype to convert to, if any.
        sharding: Where to put it. None is the default device, uncommitted.
    """

    entry: Entry
    kind: str
    dtype: Any = None
    sharding: Any = None


@dataclasses.dataclass(frozen=True)
class Kept:
    """A leaf of the target that is returned as it is."""

    value: Any


@dataclasses.dataclass(frozen=True)
class TargetMatch:
    """A target's leaves paired with saved ones.

    Attributes:
        slots: One for each leaf of the target.
        left_out: Saved leaves that the target has no place for.
        kept_optimizer: Whether some of the target is kept because it was not saved.
        in_base: The leaves that are kept as the run's base, whose values are yet to be checked.
        missing: The leaves that are kept because the step has none of their name and shape.
    """

    slots: list[Slot | Kept]
    left_out: list[Name]
    kept_optimizer: bool
    in_base: list[tuple[Entry, Any]]
    missing: list[Name]


def match(
    tree: Tree,
    skeleton: pytrees.Skeleton,
    leaves: Sequence[Any],
    *,
    cast: bool,
    allow_missing: NamePatterns,
    source: str,
) -> TargetMatch:
    """Pairs the target's leaves with the entries of `tree`, or raises where they disagree.

    `cast` lets dtypes differ, and `source` names the step in the error.
    """
    saved = {entry.name: entry for entry in tree.entries if entry.is_leaf or entry.kind == BASE}
    omitted = {entry.name for entry in tree.entries if entry.kind == "omitted"}
    slots: list[Slot | Kept] = []
    problems, kept_optimizer, in_base, missing = [], False, [], []
    has_new = False
    for name, leaf in zip(skeleton.names, leaves, strict=True):
        entry = _find(saved, name)
        if pytrees.is_function(leaf):
            slots.append(Kept(leaf))
        elif not _has_shape_of(entry, leaf) and allow_missing.match("/".join(name)):
            if isinstance(leaf, jax.ShapeDtypeStruct):
                problems.append(
                    f"{show(name)} may be missing, but is abstract; give it its initial value"
                )
            slots.append(Kept(leaf))
            missing.append(name)
        elif entry is not None and entry.kind == BASE:
            if reason := bases.reason_against(entry, leaf):
                problems.append(f"{show(name)} {reason}")
            slots.append(Kept(leaf))
            in_base.append((entry, leaf))
        elif entry is not None:
            slot = _slot(entry, leaf, cast)
            if isinstance(slot, str):
                problems.append(f"{show(name)} {slot}")
                has_new = has_new or not _has_shape_of(entry, leaf)
            else:
                slots.append(slot)
        elif not any(name[: len(prefix)] == prefix for prefix in omitted):
            problems.append(f"{show(name)} was not saved; {_nearby(tree, name)}")
            has_new = True
        elif isinstance(leaf, jax.ShapeDtypeStruct):
            problems.append(
                f"{show(name)} was left out by save_optimizer_state=False; give a real value to "
                "keep, or take it out of the target"
            )
        else:
            slots.append(Kept(leaf))
            kept_optimizer = True
    if problems:
        raise mismatch(source, problems, remedy=_KEEP_NEW if has_new else "")
    used = {slot.entry.name for slot in slots if isinstance(slot, Slot)} | skeleton.aliases
    used |= {entry.name for entry, _ in in_base}
    left_out = [name for name in saved if name not in used]
    return TargetMatch(slots, left_out, kept_optimizer, in_base, missing)


def mismatch(source: str, problems: Sequence[str], remedy: str = "") -> CheckpointError:
    """Returns the error for a target unlike the step `source`, with the first five `problems`."""
    more = [f"and {len(problems) - 5} more"] if len(problems) > 5 else []
    listed = "\n  ".join([f"The target does not match {source}:", *problems[:5], *more])
    return CheckpointError(f"{listed}\n{remedy}" if remedy else listed)


def _find(saved: dict[Name, Entry], name: Name) -> Entry | None:
    """Looks up `name`, with or without the last key "value" that only an NNX variable has."""
    return saved.get(name) or saved.get((*name, "value")) or saved.get(without_value(name))


def _has_shape_of(entry: Entry | None, leaf: Value) -> bool:
    """Returns whether there is an `entry`, and it has the shape of the target's `leaf`."""
    if entry is None or entry.kind == "bytes":
        return entry is not None
    shape = _key_type(entry.shape, entry.impl)[0] if entry.kind == "key" else entry.shape
    return shape == getattr(leaf, "shape", ())


def _nearby(tree: Tree, name: Name) -> str:
    """Says which keys the saved tree has at the deepest level that it shares with `name`."""
    for depth in reversed(range(len(name) + 1)):
        below = (e.name for e in tree.entries if len(e.path) == depth + 1)
        keys = [path[-1] for path in below if path[:-1] == name[:depth]]
        if keys:
            listed = ", ".join(keys[:12]) + (", ..." if len(keys) > 12 else "")
            return f"{show(name[:depth])} holds {listed}"
    return "the saved state has no named parts"


def _slot(entry: Entry, leaf: Value, cast: bool) -> Slot | str:
    """Returns the slot that restores `entry` as a value like `leaf`, or the reason why none can."""
    if isinstance(leaf, jax.core.Tracer):
        raise ConfigError("The target holds traced values. Restore outside of jax.jit.")
    if entry.kind == "bytes" and isinstance(leaf, bytes):
        return Slot(entry, entry.kind)  # Of any length: an iterator's state grows as it goes.
    if entry.kind == "bytes":
        return f"was saved as bytes, not {type(leaf).__name__}; give any bytes, such as b''"
    if entry.kind == "literal" or isinstance(leaf, str | bytes):
        if type(leaf) is type(entry.value):
            return Slot(entry, entry.kind)
        return (
            f"was saved as {entry.dtype or type(entry.value).__name__}, not {type(leaf).__name__}"
        )
    if isinstance(leaf, int | float | complex) and not isinstance(leaf, np.generic):
        return _number_slot(entry, leaf, cast)
    if not isinstance(leaf, jax.Array | jax.ShapeDtypeStruct | np.ndarray | np.generic):
        return f"is a {type(leaf).__name__}; give an array or a jax.ShapeDtypeStruct"

    wants_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    shape, dtype = entry.shape, dtype_of(entry)
    if entry.kind == "key":
        shape, dtype = _key_type(entry.shape, entry.impl)
    if shape != leaf.shape:
        return f"was saved with shape {shape}, and the target has {leaf.shape}"
    if dtype.name != leaf.dtype.name:
        differ = f"was saved as {dtype}, and the target has {leaf.dtype}"
        if wants_key or entry.kind == "key":
            return differ
        # A Python number has no width of its own: `step=0` stands for an int32 as well.
        if not cast and not (entry.kind == "python" and family_of(dtype) == family_of(leaf.dtype)):
            return f"{differ}; pass cast=True to convert it"
    if isinstance(leaf, np.ndarray | np.generic):
        return Slot(entry, "numpy" if isinstance(leaf, np.ndarray) else "numpy_scalar", leaf.dtype)
    if wants_key:
        return Slot(entry, "key", None, sharding_of(leaf))
    return Slot(entry, "jax", leaf.dtype, sharding_of(leaf))


def _number_slot(entry: Entry, number: complex, cast: bool) -> Slot | str:
    """Returns the slot for a Python number in the target, or the reason why there is none.

    A number stands for any scalar of its sort, since linen's `step=0` turns into an array.
    """
    wanted = np.dtype(
        next(sort for sort in (bool, int, float, complex) if isinstance(number, sort))
    )
    if entry.shape:
        return f"was saved with shape {entry.shape}, and the target is a single number"
    if family_of(dtype_of(entry)) == family_of(wanted):
        return Slot(entry, entry.kind)
    if cast:
        return Slot(entry, "python", wanted)
    return (
        f"was saved as {entry.dtype}, and the target is a Python {type(number).__name__}; "
        "pass cast=True to convert it"
    )


def dtype_of(entry: Entry) -> np.dtype:
    """Returns the dtype of a saved array, or raises if this version of JAX lacks it."""
    dtype = dtypes.from_name(entry.dtype)
    if dtype is None:
        raise CheckpointError(
            f"{show(entry.path)} was saved as {entry.dtype!r}, which this JAX does not have. "
            "Upgrade JAX."
        )
    return dtype


def family_of(dtype: Any) -> object:
    """Returns the sort of `dtype`: boolean, integer, floating or complex, or else None."""
    families = (np.bool_, np.integer, np.floating, np.complexfloating)
    return next((family for family in families if jax.dtypes.issubdtype(dtype, family)), None)


@functools.cache
def _key_type(shape: tuple[int, ...], impl: str) -> tuple[tuple[int, ...], Any]:
    """Returns the shape and dtype of the random keys whose data has `shape`."""
    wrap = functools.partial(jax.random.wrap_key_data, impl=impl)
    key = jax.eval_shape(wrap, jax.ShapeDtypeStruct(shape, np.uint32))
    return key.shape, key.dtype


def sharding_of(leaf: jax.Array | jax.ShapeDtypeStruct) -> Any:
    """Returns the sharding to restore a target's `leaf` with, or None to leave it uncommitted."""
    if isinstance(leaf, jax.Array):
        # Committing what was uncommitted would make jitted functions compile again.
        return leaf.sharding if leaf.committed else None
    sharding = leaf.sharding
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        # As from `jax.eval_shape`: it names no devices, so those of the current mesh are meant.
        mesh = jax.sharding.get_mesh()
        return None if mesh.empty else jax.sharding.NamedSharding(mesh, sharding.spec)
    return sharding
