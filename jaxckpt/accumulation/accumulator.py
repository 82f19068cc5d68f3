"""Accumulates gradients in the user's own Python loop, where calls may cover different layers.

Each leaf has its own count and divisor, so a layer that some calls leave out is still averaged.
"""

import collections
import dataclasses
import math
import numbers
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxckpt.accumulation import modes, reducers
from jaxckpt.accumulation.modes import GcAccumulationMode, Mean
from jaxckpt.errors import ConfigError, JaxckptError
from jaxckpt.models.paths import Path, is_array, named_leaves, plain, show
from jaxckpt.types import PyTree, Value

_MEAN = Mean()


@dataclasses.dataclass(frozen=True)
class _Layer:
    """The running total of one leaf, and the `dtype` in which its result is returned."""

    total: jax.Array
    dtype: Any
    count: int = 0
    divisor: float = 0.0


class GradientAccumulator:
    """Holds one running total of gradients for a Python loop, outside `jax.jit`.

    A layer is a leaf of the gradients, named by its path. Each is counted alone, so an `add` may
    leave layers out, or give None for them.

    Examples:
        >>> import jax.numpy as jnp
        >>> accumulator = GradientAccumulator()
        >>> accumulator.add({"body": jnp.array(1.0), "head": jnp.array(5.0)})
        >>> accumulator.add({"body": jnp.array(3.0)})
        >>> accumulator.pending()
        {'body': 2, 'head': 1}
        >>> {name: float(grad) for name, grad in accumulator.flush().items()}
        {'body': 2.0, 'head': 5.0}

    Args:
        mode: How to combine each layer's gradients.
        clip_norm: `flush` scales its result down to at most this global norm.
    """

    def __init__(
        self, mode: GcAccumulationMode | str = _MEAN, *, clip_norm: float | None = None
    ) -> None:
        self._mode = modes.parse_mode(mode)
        is_number = isinstance(clip_norm, numbers.Real) and not isinstance(clip_norm, bool)
        if clip_norm is not None and not (is_number and 0 < clip_norm < math.inf):
            raise ConfigError(
                f"clip_norm must be a finite number above 0, or None, not {clip_norm!r}."
            )
        self._clip_norm = clip_norm
        self._layers: dict[Path, _Layer] = {}
        self._outline: Any = None  # The union of the trees added, with 0 for each leaf.

    def add(self, grads: PyTree, weight: Value = None) -> None:
        """Adds a pytree of gradients. If it is refused, nothing changes.

        Args:
            grads: Gradients of some or all layers. They are read, not kept or modified.
            weight: Their weight, for `WeightedMean()`. With 0 they add nothing, even if NaN.
        """
        leaves = {path: leaf for path, leaf, _ in named_leaves(grads)}
        if any(isinstance(x, jax.core.Tracer) for x in (*leaves.values(), weight)):
            raise ConfigError(
                "GradientAccumulator keeps its totals in Python, so add cannot run under jax.jit. "
                "Call it outside, or use accumulate or microbatch_value_and_grad."
            )
        if not leaves:
            raise ConfigError("grads holds no arrays. Pass the gradient of at least one layer.")
        modes.check_weight(self._mode, weight)
        leaves = {path: self._checked(path, leaf) for path, leaf in leaves.items()}
        outline = _union(self._outline, jax.tree.map(lambda _: 0, grads), ())

        weight = None if weight is None else float(weight)
        # Layers that share a coefficient are added in one compiled call.
        by_coefficient = collections.defaultdict(list)
        for path, leaf in leaves.items():
            layer = self._layers.get(path) or _Layer(reducers.zeros(leaf), leaf.dtype)
            by_coefficient[self._mode._coefficient(layer.count, weight)].append((path, layer))
        for coefficient, group in by_coefficient.items():
            totals = reducers.add_in_place(
                [layer.total for _, layer in group], [leaves[p] for p, _ in group], coefficient
            )
            for (path, layer), total in zip(group, totals, strict=True):
                dtype = layer.dtype if layer.dtype == leaves[path].dtype else total.dtype
                count, divisor = layer.count + 1, layer.divisor + coefficient
                self._layers[path] = _Layer(total, dtype, count, divisor)
        self._outline = outline

    def pending(self) -> dict[str, int]:
        """Returns how many gradients each layer has had since the last flush."""
        return {show(path): layer.count for path, layer in self._layers.items()}

    def norms(self) -> dict[str, float]:
        """Returns the L2 norm of each layer's combined gradient so far, before any clipping."""
        return dict(zip(map(show, self._layers), self._norms(), strict=True))

    def flush(self) -> Any:
        """Returns the combined gradients of all layers added, in their own types, and starts anew.

        A layer whose weights were all 0 gets zeros.
        """
        if not self._layers:
            raise JaxckptError(
                "There is nothing to flush. Call add first, or flush only `if "
                "accumulator.pending()`."
            )
        excess = 1.0
        if self._clip_norm is not None:
            excess = max(math.hypot(*self._norms()) / self._clip_norm, 1.0)
        leaves = []
        for path, _, _ in named_leaves(self._outline):
            layer = self._layers[path]
            mean = reducers.divide(layer.total, self._divisor(layer) * excess)
            leaves.append(mean.astype(layer.dtype))
        result = jax.tree.unflatten(jax.tree.structure(self._outline), leaves)
        self._layers, self._outline = {}, None
        return result

    def _divisor(self, layer: _Layer) -> float:
        return (layer.divisor or 1.0) if self._mode._averages else 1.0

    def _norms(self) -> list[float]:
        layers = self._layers.values()
        norms = jax.device_get([reducers.norm(layer.total) for layer in layers])
        return [float(n) / abs(self._divisor(x)) for n, x in zip(norms, layers, strict=True)]

    def _checked(self, path: Path, leaf: Value) -> Any:
        """Returns one layer's gradient as a JAX array, or refuses it if it cannot be added."""
        name = show(path)
        is_floating = is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)
        if not is_floating and not isinstance(leaf, float):
            raise ConfigError(
                f"The gradient of {name} must be a floating-point array, not "
                f"{getattr(leaf, 'dtype', type(leaf).__name__)}. Give None to leave it out."
            )
        if not isinstance(leaf, jax.Array):
            leaf = jnp.array(leaf)  # A copy: the addition is asynchronous, and NumPy is mutable.
        layer = self._layers.get(path)
        if layer is None:
            return leaf
        if leaf.shape != layer.total.shape:
            raise ConfigError(
                f"The gradient of {name} has shape {leaf.shape}, but earlier ones had "
                f"{layer.total.shape}. Nothing was added. Flush before a layer changes shape."
            )
        if jnp.iscomplexobj(leaf) and not jnp.iscomplexobj(layer.total):
            raise ConfigError(
                f"The gradient of {name} is complex, but earlier ones were real. Nothing was "
                "added. Flush before a layer changes type."
            )
        modes.check_capacity(self._mode, layer.count + 1, f"One more gradient of {name}")
        return leaf


def _union(old: Value, new: Value, path: Path) -> Any:
    """Merges two trees at `path` into one: mappings get the keys of both, and None gives way."""
    if old is None or new is None:
        return new if old is None else old
    structure: Any = jax.tree.structure(old)
    if structure == jax.tree.structure(new):
        return old
    (old_children, old_node), (new_children, new_node) = _children(old), _children(new)
    are_mappings = isinstance(old, Mapping) and isinstance(new, Mapping)
    if old_node != new_node and not are_mappings:
        raise ConfigError(
            f"The gradients at {show(path)} are laid out as {new_node}, but earlier ones as "
            f"{old_node}. Nothing was added. To leave a layer out, drop its key or give None."
        )
    merged = {
        name: _union(old_children.get(name), new_children.get(name), path + name)
        for name in old_children | new_children
    }
    if old_node == new_node:
        return old_node.unflatten(merged.values())
    mapping: Any = dict if isinstance(old, collections.defaultdict) else type(old)
    return mapping({name: child for (name,), child in merged.items()})


def _children(node: PyTree) -> tuple[dict[Path, Any], Any]:
    """Returns a node's direct children by name, and the structure of the node alone."""
    children, treedef = jax.tree.flatten_with_path(node, is_leaf=lambda x: x is not node)
    return {plain(keys): child for keys, child in children}, treedef
