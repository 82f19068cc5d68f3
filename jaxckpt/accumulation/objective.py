"""Turns a user's loss function into an objective: a pure function of array pytrees.

A loss may mutate an NNX model or declare updates for a linen one, which no JAX transformation
would see. The objective rebuilds the model from `params`, the trained arrays, and `rest`, all
others, and returns the state that changed.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxckpt import checks
from jaxckpt.accumulation.loss import Loss
from jaxckpt.errors import ConfigError
from jaxckpt.ir import forwarding
from jaxckpt.models.partition import Layout, tree_of
from jaxckpt.models.paths import Path, is_array, lookup, named_leaves, nest, overlay, show
from jaxckpt.types import Arrays, Batch, Key, LossFn, Model, PyTree, Value


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Extras:
    """All that one call of the loss gives besides its value. It is a pytree of arrays.

    Attributes:
        weight: `Loss.weight`, or None if the loss declared none.
        aux: `Loss.aux`.
        streams: The random streams that the call advanced, as nested dicts: a part of `rest`.
        statistics: Likewise, all other state that the call changed.
        updates_form: The structure and leaf paths of `Loss.updates`, if there were any.
        sinks: The sinks that the call was given, after they went through its scans.
    """

    weight: Value
    aux: PyTree
    streams: Any
    statistics: Any
    updates_form: Any = dataclasses.field(default=None, metadata={"static": True})
    sinks: tuple[Any, ...] = ()

    def apply(self, rest: Arrays) -> Any:
        """Returns `rest` with the state that the call changed."""
        return overlay(overlay(rest, self.streams), self.statistics)


Objective = Callable[..., tuple[jax.Array, Extras]]


@dataclasses.dataclass(frozen=True)
class Summary:
    """The facts about an objective that follow from shapes alone.

    Attributes:
        weighted: Whether the loss declared a weight.
        statistics: Paths such as `norm/mean` of the changed state that is not a random stream.
        aux: The shapes and types of `Loss.aux`.
    """

    weighted: bool
    statistics: tuple[str, ...]
    aux: PyTree


def make_objective(loss_fn: LossFn, layout: Layout) -> Objective:
    """Returns the pure function `objective(params, rest, batch, key) -> (value, Extras)`.

    It can be traced, wrapped in rematerialization and differentiated with `has_aux=True`.
    Changed state keeps the shape and type that it has in `rest`. What the loss does to trained
    weights or to static attributes, as `model.eval()` does, lasts for that call only.
    """
    checks.loss_function(loss_fn)

    def call(params: Arrays, rest: Arrays, batch: Batch, key: Key) -> tuple[Loss, dict[Path, Any]]:
        model = layout.merge(params, rest)
        loss = _checked(loss_fn(model, batch, key))
        state = _mutated(layout, model) | _declared(layout, params, loss.updates)
        return loss, {path: x for path, x in state.items() if x is not lookup(rest, path)}

    def objective(params: Arrays, rest: Arrays, batch: Batch, key: Key) -> tuple[jax.Array, Extras]:
        loss, changed = call(params, rest, batch, key)
        # State that only passed through `nnx.remat` or the like is a new object, but is unchanged.
        suspects = [path for path in changed if layout.roles[path] == "state"]

        def suspects_after(arrays: list[Any]) -> list[Any]:
            before = dict(zip(suspects, arrays, strict=True))
            after = before | call(params, overlay(rest, nest(before.items())), batch, key)[1]
            return [after[path] for path in suspects]

        if suspects:
            same = forwarding.untouched(suspects_after, [lookup(rest, p) for p in suspects])
            for path, is_same in zip(suspects, same, strict=True):
                if is_same:
                    del changed[path]

        def part(role: str) -> Any:
            return nest(
                (path, _conform(path, new, lookup(rest, path)))
                for path, new in changed.items()
                if layout.roles[path] == role
            )

        form = None
        if loss.updates is not None:
            paths = tuple(path for path, _, _ in named_leaves(loss.updates))
            form = (jax.tree.structure(loss.updates), paths)
        return loss.value, Extras(loss.weight, loss.aux, part("random"), part("state"), form)

    return objective


def summarize(
    objective: Objective, params: Arrays, rest: Arrays, batch: Batch, key: Key
) -> Summary:
    """Describes `objective` without running it. The arguments may be abstract."""
    _, extras = jax.eval_shape(objective, params, rest, batch, key)
    statistics = tuple(show(path) for path, _, _ in named_leaves(extras.statistics))
    return Summary(extras.weight is not None, statistics, extras.aux)


def _checked(result: Any) -> Loss:
    """Returns the loss function's result as a `Loss` of arrays, or refuses it."""
    loss = result if isinstance(result, Loss) else Loss(result)
    if not _is_numeric(loss.value):
        raise ConfigError(
            f"loss_fn must return a scalar or a Loss of one, not a {type(loss.value).__name__}. "
            "To return more, write Loss(value, aux=...)."
        )
    value = jnp.asarray(loss.value)
    if value.shape != () or not jnp.issubdtype(value.dtype, jnp.floating):
        raise ConfigError(
            f"loss_fn must return a floating-point scalar, not {value.dtype} of shape "
            f"{value.shape}. Take the mean over the batch."
        )
    weight = loss.weight
    if weight is not None:
        if not _is_numeric(weight) or jnp.shape(weight) != ():
            raise ConfigError(
                f"Loss.weight must be one number, such as mask.sum(), not {weight!r}."
            )
        if isinstance(weight, int | float) and not 0 <= weight < float("inf"):
            raise ConfigError(f"Loss.weight must be finite and at least 0, not {weight!r}.")
        weight = jnp.asarray(weight)
    for path, leaf, _ in named_leaves(loss.aux):
        if not _is_numeric(leaf):
            raise ConfigError(
                f"Loss.aux holds a {type(leaf).__name__} at {show(path)}. Only arrays and "
                "numbers can leave a compiled function."
            )
    return Loss(value, weight, jax.tree.map(jnp.asarray, loss.aux), loss.updates)


def _is_numeric(leaf: Value) -> bool:
    return is_array(leaf) or isinstance(leaf, int | float | complex)


def _mutated(layout: Layout, model: Model) -> dict[Path, Any]:
    """Returns the untrained arrays of an NNX model after the loss has run, by path."""
    if layout.kind != "nnx":
        return {}
    leaves = {path: leaf for path, leaf, _ in named_leaves(tree_of(model, "nnx"))}
    for path in sorted(leaves.keys() ^ layout.roles.keys(), key=show):
        if path in leaves:
            raise ConfigError(
                f"loss_fn added the variable {show(path)} to the model, whose structure must stay "
                "the same. Take sown values out with nnx.pop and return them in Loss.aux."
            )
        raise ConfigError(
            f"loss_fn removed the variable {show(path)} from the model, whose structure must stay "
            "the same. Remove it before training."
        )
    return {path: x for path, x in leaves.items() if layout.roles[path] in ("state", "random")}


def _declared(layout: Layout, params: Arrays, updates: PyTree) -> dict[Path, Any]:
    """Returns the untrained arrays that `Loss.updates` names, by path."""
    state = {}
    for path, leaf, _ in named_leaves(updates):
        role = layout.roles.get(path)
        if role is None:
            raise ConfigError(
                f"Loss.updates holds {show(path)}, which the model lacks. Use the model's own "
                "names, as in {'batch_stats': ...}, and return anything else in Loss.aux."
            )
        if role == "trained" and leaf is not lookup(params, path):
            raise ConfigError(
                f"Loss.updates changes {show(path)}, which is trained. Leave it out, or freeze it "
                "with wrt=."
            )
        if role in ("state", "random"):
            state[path] = leaf
    return state


def _conform(path: Path, new: Value, old: Value) -> Any:
    """Returns changed state in its old dtype, as a loop's carry needs, and refuses a new shape."""
    new = jnp.asarray(new)
    if new.shape != old.shape:
        raise ConfigError(
            f"loss_fn changed the shape of {show(path)} from {old.shape} to {new.shape}. State "
            "must keep its shape; return the value in Loss.aux instead."
        )
    return new if new.dtype == old.dtype else new.astype(old.dtype)
