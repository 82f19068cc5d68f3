"""Takes any model apart into a static layout, trained arrays and all other arrays.

Linen, NNX and Equinox each hold a model in their own way. After the split, a step deals only with
nested dicts of arrays, and the layout puts the model together again for the user's loss.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt.errors import ConfigError
from jaxckpt.frameworks import is_nnx, nnx
from jaxckpt.models.paths import Path, is_array, lookup, named_leaves, nest, plain, show
from jaxckpt.types import Arrays, Model, PyTree, Value, Wrt

Kind = Literal["nnx", "linen", "pytree"]
Role = Literal["trained", "state", "random", "static"]


class LeafSlot(NamedTuple):
    """One leaf of a model, by its path and role. Only a static leaf keeps its value here."""

    path: Path
    role: Role
    constant: Any = None
    constant_type: type | None = None  # 1, 1.0 and True are equal, yet trace differently.


@dataclasses.dataclass(frozen=True)
class Layout:
    """All of a model but its arrays. Hashable, so it can be a static argument of `jax.jit`.

    Attributes:
        kind: "nnx", "linen" or "pytree".
        slots: The path and role of each leaf, in flattening order.
        treedef: The model's structure; for NNX, that of its `nnx.State`.
        graphdef: For NNX, the modules and what they share.
    """

    kind: Kind
    slots: tuple[LeafSlot, ...]
    treedef: Any
    graphdef: Any = None

    @functools.cached_property
    def roles(self) -> dict[Path, Role]:
        """Maps the path of each leaf to its role."""
        return {slot.path: slot.role for slot in self.slots}

    def merge(self, params: Arrays, rest: Arrays) -> Any:
        """Returns a new model that holds these arrays. Changing it leaves both dicts alone."""
        tree = self.tree(params, rest)
        return nnx().merge(self.graphdef, tree) if self.kind == "nnx" else tree

    @functools.cached_property
    def description(self) -> str:
        """Returns the static part as it printed when first asked, less objects' addresses."""
        attributes = getattr(self.graphdef, "attributes", ())
        own = [
            (name, _contents(getattr(attribute, "value", None)))
            for name, attribute in attributes
            if not str(name).startswith("_pytree__")
        ]
        own += [(slot.path, _contents(slot.constant)) for slot in self.slots]
        # NNX lists a variable's metadata in no fixed order.
        nodes = sorted(re.split(r"[,\n]", repr(getattr(self.graphdef, "nodes", self.treedef))))
        return re.sub(r" at 0x\w+", "", repr((own, [x for x in nodes if x])))

    def adopt(self, model: Model) -> tuple["Layout", Any, Any]:
        """Splits another model with the same arrays as `split_model` does, keeping their roles.

        The static part of the new layout is that model's own.
        """
        graphdef, tree = _opened(model, self.kind)
        found = named_leaves(tree)
        roles = {path: role for path, role in self.roles.items() if role != "static"}
        arrays = {path for path, leaf, _ in found if path in roles or is_array(leaf)}
        for path in sorted(arrays ^ roles.keys(), key=show):
            problem = "has an unexpected" if path in arrays else "lacks the"
            raise ConfigError(
                f"model {problem} leaf {show(path)}. Pass a model built like the first one."
            )
        slots = (LeafSlot(p, roles[p]) if p in roles else _static_slot(p, x) for p, x, _ in found)
        layout = Layout(self.kind, tuple(slots), jax.tree.structure(tree), graphdef)
        return layout, *layout._divide([leaf for _, leaf, _ in found])

    def gradients(self, grads: Arrays) -> Any:
        """Converts `grads`, a tree like `params`, to the form that the model's library uses.

        That is an `nnx.State` of the trained variables, linen's trained collections, or the model's
        pytree with None for each leaf that is not trained.
        """
        tree = self.treedef.unflatten(
            lookup(grads, slot.path) if slot.role == "trained" else None for slot in self.slots
        )
        trained = [slot.path for slot in self.slots if slot.role == "trained"]
        if self.kind == "nnx":
            return _variables_at(tree, trained)
        if self.kind == "linen":
            collections = {path[0] for path in trained}
            return type(tree)({name: tree[name] for name in tree if name in collections})
        return tree

    def write_back(
        self, model: Model, params: Arrays, rest: Arrays, paths: Collection[Path]
    ) -> None:
        """Sets the variables at `paths` of the NNX `model` to their values in `rest`."""
        if paths:
            nnx().update(model, _variables_at(self.tree(params, rest), paths))

    def tree(self, params: Arrays, rest: Arrays) -> Any:
        """Returns the model with these arrays as a pytree, which for NNX is its `nnx.State`."""
        return self.treedef.unflatten(
            slot.constant
            if slot.role == "static"
            else lookup(params if slot.role == "trained" else rest, slot.path)
            for slot in self.slots
        )

    def _divide(self, leaves: list[Any]) -> tuple[Any, Any]:
        """Sorts the model's leaves into the nested dicts `params` and `rest`."""
        pairs = zip(self.slots, leaves, strict=True)
        arrays = [(s, x if is_array(x) else jnp.asarray(x)) for s, x in pairs if s.role != "static"]
        params = nest((slot.path, x) for slot, x in arrays if slot.role == "trained")
        return params, nest((slot.path, x) for slot, x in arrays if slot.role != "trained")


def split_model(model: Model, wrt: Wrt = None) -> tuple[Layout, Any, Any]:
    """Returns `(layout, params, rest)`, such that `layout.merge(params, rest)` is the model.

    `params` holds the trained arrays, and `rest` the others: frozen weights, batch statistics,
    random streams. Both are nested plain dicts under the model's own names, with list indices
    as integer keys; linen's start with the collection, as in `params["params"]["Dense_0"]`.
    A tied weight appears once. No array is copied, and abstract arrays stay abstract.

    Args:
        model: An NNX module or a container of them, linen variables, or any other pytree.
        wrt: What to train. For NNX, a filter; by default `nnx.Param`. Otherwise a predicate
            `(path, leaf) -> bool`, where `path` is a tuple of names and indices, or a prefix tree
            of bools; by default linen's "params", or all of any other pytree. Only arrays of
            floating or complex type are ever trained.
    """
    kind = _kind_of(model)
    graphdef, tree = _opened(model, kind)
    _refuse_leaked_arrays(graphdef)
    found = named_leaves(tree)
    selects = _selector(kind, tree, wrt)
    # Python floats are weights in plain containers, as for `jax.grad`, but settings in objects.
    numbers = _floats_in_containers(tree) if any(type(x) is float for _, x, _ in found) else set()
    slots = []
    for index, (path, leaf, box) in enumerate(found):
        if not is_array(leaf):
            if index not in numbers and not (box is not None and isinstance(leaf, int | float)):
                slots.append(_static_slot(path, leaf))
                continue
            leaf = np.asarray(leaf)
        if is_nnx(box, "RngState") or jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            slots.append(LeafSlot(path, "random"))
        elif jnp.issubdtype(leaf.dtype, jnp.inexact) and selects(path, leaf, box):
            slots.append(LeafSlot(path, "trained"))
        else:
            slots.append(LeafSlot(path, "state"))
    if not any(slot.role == "trained" for slot in slots):
        raise ConfigError(_nothing_to_train(model, wrt, slots))
    layout = Layout(kind, tuple(slots), jax.tree.structure(tree), graphdef)
    return layout, *layout._divide([leaf for _, leaf, _ in found])


def tree_of(model: Model, kind: Kind) -> Any:
    """Returns the pytree that holds the model's leaves, with each shared variable once."""
    return _opened(model, kind)[1]


def refuse_optimizer_state(model: Model, layout: Layout, wrt: Wrt) -> None:
    """Raises if the model holds an optimizer's state, whose moments would be trained as weights.

    A `wrt` that leaves that state out makes it acceptable.
    """

    def is_state(node: PyTree) -> bool:
        home = type(node).__module__
        is_named_so = type(node).__name__.endswith("State")
        from_optax = is_named_so and home.startswith(("optax.", "jaxckpt."))
        return from_optax or is_nnx(node, "Optimizer", "OptState")

    trained = [slot.path for slot in layout.slots if slot.role == "trained"]
    for keys, node in jax.tree.leaves_with_path(model, is_leaf=is_state):
        path = plain(keys)
        if is_state(node) and (wrt is None or any(p[: len(path)] == path for p in trained)):
            raise ConfigError(
                f"model holds an optimizer's state, a {type(node).__name__} at {show(path)}. The "
                "step keeps its own. Pass the weights alone, such as state.params of a Flax "
                "TrainState, state.model of ours, or the NNX module without its Optimizer."
            )


def _contents(value: object, depth: int = 4) -> object:
    """Returns `value`, or the type and attributes of an object whose `repr` does not show them."""
    if depth and type(value).__repr__ is object.__repr__ and hasattr(value, "__dict__"):
        return type(value), {name: _contents(x, depth - 1) for name, x in vars(value).items()}
    return value


def _opened(model: Model, kind: Kind) -> tuple[Any, Any]:
    """Returns a model's NNX graph definition, or None, and the pytree of its leaves."""
    return nnx().split(model, graph=True) if kind == "nnx" else (None, model)


def _kind_of(model: Model) -> Kind:
    if any(map(is_nnx, jax.tree.leaves(model, is_leaf=is_nnx))):
        return "nnx"
    has_params = isinstance(model, Mapping) and "params" in model
    if has_params and all(isinstance(collection, Mapping) for collection in model.values()):
        return "linen"
    return "pytree"


def _refuse_leaked_arrays(graphdef: Any) -> None:
    """Raises for a bare array attribute, which NNX takes for static if built under a transform."""
    for name, attribute in getattr(graphdef, "attributes", ()):
        if isinstance(getattr(attribute, "value", None), jax.core.Tracer):
            raise ConfigError(
                f"The model's attribute {name!r} is a bare array that was built under "
                "nnx.eval_shape or another transform, where NNX loses it. Assign it as "
                f"self.{name} = nnx.data(...), or pass a concrete model."
            )


def _floats_in_containers(tree: PyTree) -> set[int]:
    """Returns the indices of the leaves that are Python floats in plain dicts, lists or tuples."""
    item = jax.tree_util.DictKey | jax.tree_util.SequenceKey
    return {
        index
        for index, (keys, leaf) in enumerate(jax.tree.leaves_with_path(tree))
        if type(leaf) is float and all(isinstance(key, item) for key in keys)
    }


def _static_slot(path: Path, leaf: Value) -> LeafSlot:
    try:
        hash(leaf)
    except TypeError:
        raise ConfigError(
            f"model holds a {type(leaf).__name__} at {show(path)}, which is neither an array nor "
            "hashable. Make it one of the two, or have loss_fn close over it."
        ) from None
    return LeafSlot(path, "static", leaf, type(leaf))


def _selector(kind: Kind, tree: PyTree, wrt: Wrt) -> Callable[[Path, Any, Any], bool]:
    """Reads `wrt` as a predicate on a leaf's path, its value and its box."""
    if kind == "nnx":
        try:
            matches = nnx().filterlib.to_predicate(nnx().Param if wrt is None else wrt)
        except (TypeError, ValueError):
            raise ConfigError(
                f"wrt for an NNX model must be an NNX filter such as nnx.LoRAParam, not {wrt!r}."
            ) from None
        return lambda path, leaf, box: matches(path, leaf if box is None else box)
    if wrt is None:
        return lambda path, leaf, box: kind != "linen" or path[0] == "params"
    flags = jax.tree.leaves(wrt)
    if all(isinstance(flag, bool | np.bool_) for flag in flags):
        try:
            spread = jax.tree.leaves(jax.tree.broadcast(wrt, tree))
        except ValueError as error:
            raise ConfigError(f"wrt must be a prefix of the model's tree. {error}") from None
        chosen = {path for (path, *_), flag in zip(named_leaves(tree), spread, strict=True) if flag}
        return lambda path, leaf, box: path in chosen
    if callable(wrt) and not isinstance(wrt, type):
        return lambda path, leaf, box: bool(wrt(path, leaf))
    raise ConfigError(
        "wrt for a model that is not NNX must be a function of (path, leaf) or a tree of bools, "
        f"not {wrt!r}."
    )


def _nothing_to_train(model: Model, wrt: Wrt, slots: list[LeafSlot]) -> str:
    """Returns the error message for a model in which no array would be trained."""
    arrays = [show(slot.path) for slot in slots if slot.role == "state"]
    if not arrays:
        return (
            f"model, a {type(model).__name__}, holds no arrays to train. Pass an NNX module, the "
            "variables that a linen module's init returns, or a pytree of arrays."
        )
    listed = ", ".join(arrays[:8]) + (f" and {len(arrays) - 8} more" if len(arrays) > 8 else "")
    return (
        f"wrt={wrt!r} selects no floating-point array, so nothing would be trained. "
        f"Pass a wrt that selects some of: {listed}."
    )


def _variables_at(state: PyTree, paths: Collection[Path]) -> Any:
    """Returns the part of an `nnx.State` whose variables hold the leaves at `paths`."""
    prefixes = {path[:length] for path in paths for length in range(len(path) + 1)}
    return nnx().filter_state(state, lambda path, _: path in prefixes)
