"""Tells a call's static arguments from its arrays, and makes stand-ins for those."""

import dataclasses
import inspect
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import jax

from jaxckpt.devices.placement import Placement
from jaxckpt.devices.rates import default_device
from jaxckpt.devices.shardings import axes_of, is_on_host
from jaxckpt.frameworks import derives, is_nnx, nnx
from jaxckpt.models.paths import is_array, leaves_of
from jaxckpt.types import PyTree, Value

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def by_key(arguments: Arguments) -> dict[int | str, Any]:
    """Maps each argument's position, or its keyword, to its value."""
    return dict([*enumerate(arguments[0]), *arguments[1].items()])


def replaced(arguments: Arguments, new: dict[int | str, Any]) -> Arguments:
    """Returns the arguments with those in `new` in place of their own."""
    args, kwargs = arguments
    return (
        tuple(new.get(i, x) for i, x in enumerate(args)),
        {name: new.get(name, x) for name, x in kwargs.items()},
    )


class ArgumentSet(NamedTuple):
    """Names some arguments, such as the static ones, by position and by keyword."""

    places: tuple[int, ...]
    names: tuple[str, ...]

    @classmethod
    def of(cls, fn: Callable[..., Any], given_places: Any, names: Any) -> "ArgumentSet":
        """Reads `jax.jit`'s `argnums` and `argnames`. As there, one follows from the other."""
        several = given_places if isinstance(given_places, Iterable) else [given_places]
        places = () if given_places is None else tuple(map(operator.index, several))
        given = (names,) if isinstance(names, str) else tuple(names or ())
        if (given_places is None) == (names is None):
            return cls(places, given)
        parameters = enumerate(inspect.signature(fn).parameters.values())
        either = {i: p.name for i, p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD}
        return cls(
            places or tuple(i for i, name in either.items() if name in given),
            given or tuple(name for i, name in either.items() if i in places),
        )

    def among(self, arguments: Arguments) -> dict[int | str, Any]:
        """Returns the chosen arguments of a call, by position or keyword."""
        count = len(arguments[0])
        keys = {*self.names, *(i + count if i < 0 else i for i in self.places)}
        return {key: x for key, x in by_key(arguments).items() if key in keys}

    def blanked(self, arguments: Arguments) -> Arguments:
        """Returns the arguments with None in place of the chosen ones."""
        return replaced(arguments, dict.fromkeys(self.among(arguments)))

    def on_others(self, fn: Callable[[Arguments], Arguments], arguments: Arguments) -> Arguments:
        """Applies `fn` to the arguments, but keeps the chosen ones from it."""
        return replaced(fn(self.blanked(arguments)), self.among(arguments))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Setting:
    """What an Equinox module holds besides arrays, such as a flag or an activation function."""

    value: Hashable


def _is_equinox(node: object) -> bool:
    return derives(type(node), "equinox", "Module")


def holds_equinox(tree: PyTree) -> bool:
    """Tells whether the tree has an Equinox module in it."""
    return any(map(_is_equinox, leaves_of(tree, _is_equinox)))


def holds_settings(tree: PyTree) -> bool:
    """Tells whether an Equinox module in the tree has a leaf that is not an array."""
    modules = filter(_is_equinox, jax.tree.leaves(tree, _is_equinox))
    return not all(map(is_array, jax.tree.leaves(list(modules))))


def hidden(tree: PyTree) -> Any:
    """Makes the leaves of Equinox modules that are not arrays static, as `filter_jit` does."""

    def hide(node: object) -> Any:
        if not _is_equinox(node):
            return node
        return jax.tree.map(lambda x: x if is_array(x) else _Setting(x), node)

    return jax.tree.map(hide, tree, is_leaf=_is_equinox)


def shown(tree: PyTree, *, as_none: bool = False) -> Any:
    """Undoes `hidden`, or `as_none` puts None in the place of all that it hid."""

    def is_setting(node: object) -> bool:
        return isinstance(node, _Setting)

    def show(node: Any) -> Any:
        return node if not is_setting(node) else None if as_none else node.value

    return jax.tree.map(show, tree, is_leaf=is_setting)


def mapped(fn: Callable[[Value], Value], tree: PyTree) -> Any:
    """Returns a copy of the tree with `fn` of each array. What NNX objects share stays shared."""

    def each(tree: PyTree) -> Any:
        return jax.tree.map(lambda x: fn(x) if is_array(x) else x, tree)

    leaves, form = jax.tree.flatten(tree, is_nnx)
    objects = list(filter(is_nnx, leaves))
    if objects:
        graphdef, state = nnx().split(objects, graph=True)
        objects = nnx().merge(graphdef, each(state))
    copies = iter(objects)
    return jax.tree.unflatten(form, [next(copies) if is_nnx(x) else each(x) for x in leaves])


def flat_leaves(tree: PyTree) -> list[Value]:
    """Lists the leaves in the order of a traced call's inputs, with NNX variables first."""
    return jax.tree.leaves(_state_and_others(tree)[1])


def replace_leaves(tree: PyTree, new: Mapping[int, Value]) -> Any:
    """Replaces some of the `flat_leaves`, by position. NNX objects are changed in place."""
    if not new:
        return tree
    objects, parts = _state_and_others(tree)
    leaves, form = jax.tree.flatten(parts)
    state, others = jax.tree.unflatten(form, (new.get(i, x) for i, x in enumerate(leaves)))
    for i, part in (state or {}).items():
        nnx().update(objects[i], part)
    nodes, outer = jax.tree.flatten(tree, is_nnx)
    pairs = zip(nodes, others, strict=True)
    return jax.tree.unflatten(outer, (x if is_nnx(x) else y for x, y in pairs))


def _state_and_others(tree: PyTree) -> tuple[list[Any], PyTree]:
    """Returns the tree's NNX objects, and a pair of their state and its other leaves."""
    nodes = jax.tree.leaves(tree, is_nnx)
    objects = list(filter(is_nnx, nodes))
    state = nnx().state(objects, graph=True) if objects else None
    return objects, (state, [None if is_nnx(x) else x for x in nodes])


def arrays_in(tree: PyTree) -> list[Value]:
    """Lists the arrays in a tree, with those inside NNX objects, each shared one once."""
    found: list[Value] = []

    def note(x: Value) -> Value:
        found.append(x)
        return x

    mapped(note, tree)
    return found


def stand_in(x: Value) -> jax.ShapeDtypeStruct:
    """Returns an abstract array, which has a sharding only if `x` is tied to its devices."""
    aval = jax.typeof(x)
    sharding = getattr(x, "sharding", None) if getattr(x, "committed", True) else None
    place = x.format if sharding and _own_layout(x) else sharding
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=place, weak_type=aval.weak_type)


def placed_on(placement: Placement, x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    """Returns an abstract array on these devices, with its own `PartitionSpec` and memory."""
    moved = x.update(sharding=placement.sharding(placement.spec_of(x)))
    return placement.on_host(moved) if is_on_host(x) else moved


def place_of(x: Value) -> Hashable:
    """Returns a value that is equal for arrays with equivalent shardings and layouts."""
    usual = jax.sharding.make_single_device_sharding(default_device())
    sharding = getattr(x, "sharding", None) or usual
    if isinstance(sharding, jax.sharding.NamedSharding):
        return sharding.mesh, axes_of(x), sharding.memory_kind, _own_layout(x)
    return sharding, _own_layout(x)


def _own_layout(x: Value) -> Hashable:
    """Returns the order of an array's dimensions in memory, unless that is row-major."""
    is_plain = not jax.dtypes.issubdtype(jax.typeof(x).dtype, jax.dtypes.extended)
    layout = getattr(getattr(x, "format", None), "layout", None) if is_plain else None
    order = getattr(layout, "major_to_minor", ())
    return None if list(order) == sorted(order) else order
