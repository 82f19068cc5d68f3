"""`TrainState`: everything that a training step reads and writes."""

from __future__ import annotations

from typing import Any

import jax

from jaxckpt.errors import ConfigError
from jaxckpt.models.partition import Layout, split_model
from jaxckpt.models.paths import lookup, nest
from jaxckpt.types import Arrays, Key, Model, OptState, Value

_FIELDS = ("step", "model", "opt_state", "key")


class TrainState:
    """A model, its optimizer's state, and what makes each step's random numbers.

    It is an immutable pytree of plain arrays, under the model's own names. Calling a step on it
    therefore costs no walk through NNX objects, and tied weights are stored once.

    Attributes:
        step: The number of steps taken.
        opt_state: The optimizer's state.
        key: The root key. The loss gets `jax.random.fold_in(key, step)`.
    """

    __slots__ = ("_arrays", "_layout", "key", "opt_state", "step")
    step: Any
    opt_state: OptState
    key: Key
    _arrays: Any
    _layout: Layout

    def __new__(cls, step: Any, model: Model, opt_state: OptState, key: Key) -> TrainState:
        layout, params, rest = split_model(model)
        return assemble(layout, (step, merge_arrays(layout, params, rest), opt_state, key))

    @property
    def model(self) -> Any:
        """The model in the form in which it was given, around this state's arrays.

        An NNX module is built anew each time, so `eval()` on it leaves the state alone. To train
        on with such a change, hand the module back: `state.replace(model=...)`.
        """
        return self._layout.merge(self._arrays, self._arrays)

    def replace(self, **changes: Any) -> TrainState:
        """Returns a copy with some of `step`, `model`, `opt_state` and `key` changed."""
        if unknown := sorted(changes.keys() - _FIELDS):
            raise ConfigError(
                f"TrainState has no field {unknown[0]!r}. It has {', '.join(_FIELDS)}."
            )
        layout = self._layout
        if "model" in changes:
            layout, params, rest = layout.adopt(changes["model"])
            changes["model"] = merge_arrays(layout, params, rest)
        fields = dict(zip(_FIELDS, take_apart(self)[0], strict=True)) | changes
        return assemble(layout, tuple(fields.values()))

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"TrainState is immutable. Use state.replace({name}=...).")

    def __reduce__(self) -> tuple[Any, ...]:
        children, layout = take_apart(self)
        return assemble, (layout, children)

    def __repr__(self) -> str:
        arrays = len(jax.tree.leaves(self._arrays))
        return f"TrainState(step={self.step}, model=<{arrays} arrays>, opt_state=..., key=...)"


def take_apart(state: TrainState) -> tuple[tuple[Any, ...], Layout]:
    """Returns a state's four children as a pytree, and the model's static part."""
    return (state.step, state._arrays, state.opt_state, state.key), state._layout


def assemble(layout: Layout, children: Any) -> TrainState:
    """Makes a state from what `take_apart` returns, without splitting the model again."""
    state = object.__new__(TrainState)
    for name, value in zip(("step", "_arrays", "opt_state", "key"), children, strict=True):
        object.__setattr__(state, name, value)
    object.__setattr__(state, "_layout", layout)
    return state


def _take_apart_by_name(state: TrainState) -> tuple[list[tuple[Any, Any]], Layout]:
    children, layout = take_apart(state)
    return list(zip(map(jax.tree_util.GetAttrKey, _FIELDS), children, strict=True)), layout


jax.tree_util.register_pytree_with_keys(TrainState, _take_apart_by_name, assemble, take_apart)


def merge_arrays(layout: Layout, params: Arrays, rest: Arrays) -> Any:
    """Merges the trained arrays and the others into one nested dict."""
    slots = (slot for slot in layout.slots if slot.role != "static")
    return nest((s.path, lookup(params if s.role == "trained" else rest, s.path)) for s in slots)


def split_arrays(layout: Layout, arrays: Value) -> tuple[Any, Any]:
    """Splits a model's nested dict of arrays into the trained ones and the others."""
    return (
        nest((s.path, lookup(arrays, s.path)) for s in layout.slots if s.role == "trained"),
        nest(
            (s.path, lookup(arrays, s.path)) for s in layout.slots if s.role in ("state", "random")
        ),
    )
