"""Measures how far apart two steps' states are, with one pair of arrays in memory at a time."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np

from jaxckpt.errors import ConfigError
from jaxckpt.storage.arrays.array_reader import ReadRequest
from jaxckpt.storage.format import blocks
from jaxckpt.storage.format.entries import BASE, Entry, Name, leaves_under
from jaxckpt.storage.restore.reader import Step
from jaxckpt.storage.restore.targets import dtype_of

_ELEMENTS_AT_ONCE = 2**18


@dataclasses.dataclass
class LayerDistance:
    """The distance between all that two states hold under one path.

    Attributes:
        path: The layer.
        l2: The Euclidean norm of the difference.
        relative: That over the norm in the first state.
        largest: The largest absolute difference of one element.
        changed: How many elements differ. Two NaNs do not.
    """

    path: Name
    l2: float = 0.0
    relative: float = 0.0
    largest: float = 0.0
    changed: int = 0


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The layers that both states have, and the leaves that differ in more than their numbers."""

    layers: list[LayerDistance]
    mismatches: dict[Name, str]

    @property
    def same(self) -> bool:
        return not self.mismatches and not any(layer.changed for layer in self.layers)


def compare(first: Step, second: Step, *, only: str = "", depth: int | None = None) -> Comparison:
    """Compares the leaves of two steps that lie under the path `only`.

    Leaves with the same first `depth` keys form a layer. By default a layer is a leaf's parent, or
    the leaf itself if its path has at most two keys.
    """
    before, after = leaves_under(first.state, only), leaves_under(second.state, only)
    if only and not before and not after:
        parts = ", ".join(entry.name[0] for entry in first.state.entries if len(entry.path) == 1)
        raise ConfigError(f"Neither step holds {only!r}. The first holds: {parts}.")
    mismatches = {
        name: how
        for name in before | after
        if (how := _mismatch(before.get(name), after.get(name)))
    }
    names = [
        name
        for name, entry in before.items()
        if name in after and entry.has_bytes and after[name].has_bytes
        if entry.shape == after[name].shape
    ]
    layers: dict[Name, LayerDistance] = {}
    norms: dict[Name, float] = {}
    olds, news = (_arrays(s, [e[n] for n in names]) for s, e in ((first, before), (second, after)))
    for name, old, new in zip(names, olds, news, strict=True):
        path = name[:depth] if depth is not None else name[:-1] if len(name) > 2 else name
        layer = layers.setdefault(path, LayerDistance(path))
        norms[path] = math.hypot(norms.get(path, 0.0), _add(layer, old, new))
        if layer.l2:
            layer.relative = layer.l2 / norms[path] if norms[path] else math.inf
    return Comparison(list(layers.values()), mismatches)


def _mismatch(old: Entry | None, new: Entry | None) -> str | None:
    """Says how two entries differ in more than their numbers, or returns None."""
    if old is None or new is None:
        return f"only in the {'second' if old is None else 'first'}"
    was, now = (repr(e.value) if e.kind == "literal" else f"{e.dtype}{e.shape}" for e in (old, new))
    if was != now:
        return f"{was:.80} became {now:.80}"
    if old.kind == new.kind == BASE:
        return None if old.fingerprint == new.fingerprint else "from another base"
    if BASE in (old.kind, new.kind):
        return (
            f"left to the base in the {'first' if old.kind == BASE else 'second'}, so not compared"
        )
    return None


def _arrays(step: Step, entries: Sequence[Entry]) -> Iterator[np.ndarray]:
    """Reads the arrays of `entries` one at a time, and yields each flattened."""
    stored = step.read_state([ReadRequest(entry, [blocks.whole(entry.shape)]) for entry in entries])
    for entry, pieces in zip(entries, stored, strict=True):
        yield pieces.popitem()[1].view(dtype_of(entry)).reshape(-1)


def _add(layer: LayerDistance, old: np.ndarray, new: np.ndarray) -> float:
    """Adds a pair of arrays to `layer`, and returns the norm of the old one's finite elements."""
    wide = np.complex128 if "c" in (old.dtype.kind, new.dtype.kind) else np.float64
    norm = 0.0
    for start in range(0, old.size, _ELEMENTS_AT_ONCE):
        parts = old[start : start + _ELEMENTS_AT_ONCE], new[start : start + _ELEMENTS_AT_ONCE]
        with np.errstate(invalid="ignore", over="ignore"):
            a, b = (part.astype(wide) for part in parts)
            differs = parts[0] != parts[1] if old.dtype == new.dtype else a != b
            differs &= ~(np.isnan(a) & np.isnan(b))
            gaps = np.abs(b[differs] - a[differs])
            layer.l2 = math.hypot(layer.l2, np.linalg.norm(gaps))
            layer.largest = float(gaps.max(initial=layer.largest))
            layer.changed += gaps.size
            norm = math.hypot(norm, np.linalg.norm(a[np.isfinite(a)]))
    return norm
