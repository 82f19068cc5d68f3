"""Makes a step's first state from a model, with or without a second copy of it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxckpt.devices.shardings import moved_to
from jaxckpt.errors import ConfigError
from jaxckpt.models.paths import is_array
from jaxckpt.training.arithmetic import Arithmetic
from jaxckpt.training.optimizer_state import in_form_of
from jaxckpt.training.spec import StepSpec
from jaxckpt.training.state import TrainState, assemble, merge_arrays
from jaxckpt.training.written_step import WrittenStep
from jaxckpt.types import Arrays, Key, Model, OptState, PyTree, Value


def first_state(
    written: WrittenStep,
    on_host: Sequence[int],
    params: Arrays,
    rest: Arrays,
    key: Key,
    *,
    donate: bool,
    earlier: OptState,
    step: int,
) -> TrainState:
    """Returns the state before the first step, with each array where the step wants it.

    Args:
        on_host: The positions of the state's leaves that live in the host's memory.
        donate: Whether the model's arrays, and `earlier`, may be used up.
        earlier: An optimizer's state to go on from, or None to start afresh.
        step: The number of steps taken so far.
    """
    spec = written.spec
    forms: list[OptState] = [None]
    kind = 0
    if earlier is not None:
        forms = [spec.state.opt_state, _unwrapped(spec)]
        kind, earlier = in_form_of(earlier, forms)
    shardings = jax.tree.map(lambda x: x.sharding, spec.state_with(on_host))

    def fresh(params: Arrays, rest: Arrays, earlier: OptState, key: Key) -> TrainState:
        opt_state = spec.updater.init(params) if earlier is None else earlier
        opt_state = spec.arithmetic.wrapped(opt_state) if kind else opt_state
        model = merge_arrays(spec.layout, params, rest)
        state = assemble(spec.layout, (jnp.int32(step), model, opt_state, key))
        # Even where the optimizer starts from the weights, each leaf gets a buffer of its own.
        return jax.tree.map(lambda x, like: jnp.array(x, like.dtype), state, spec.state)

    given, key = key, _typed(key, spec.key)
    outside = written.in_shardings(on_host)[0]
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((params, rest, key))):
        mesh = spec.placement.as_given.mesh
        is_automatic = mesh is not None and not mesh.abstract_mesh.explicit_axes
        place = jax.lax.with_sharding_constraint if is_automatic else jax.device_put
        return place(fresh(params, rest, earlier, key), outside)
    with jax.set_mesh(None):
        model, key = (params, rest, earlier), jnp.copy(moved_to(key, spec.key))
        spared = [given, *written.gradient.program.constants()]
        like = (spec.params, spec.rest, forms[kind])
        model = _taken(model, like, spared) if donate else jax.tree.map(moved_to, model, like)
    with spec.placement.context():
        # Those for the host pass through the device one at a time, as it may not hold them all.
        form: Any
        places, form = jax.tree.flatten(shardings)
        whole = jax.jit(lambda *args: jax.tree.leaves(fresh(*args)))
        moved = {
            i: jax.jit(lambda *args, i=i: whole(*args)[i], out_shardings=places[i])(*model, key)
            for i in on_host
        }

        def replacing(state: TrainState, leaves: dict[int, Any]) -> TrainState:
            given = enumerate(form.flatten_up_to(state))
            return form.unflatten(leaves.get(i, x) for i, x in given)

        gaps = dict.fromkeys(on_host)
        others = jax.jit(
            lambda *args: replacing(fresh(*args), gaps),
            out_shardings=replacing(shardings, gaps),
            donate_argnums=(0, 1, 2)[: 3 - kind] if donate else (),
        )
        state = replacing(others(*model, key), moved)
    with jax.set_mesh(None):
        return jax.device_put(state, outside) if spec.placement.user_mesh else state


def abstract_model(make: Callable[[], Model]) -> Model:
    """Works as `jax.eval_shape(make)` does, and keeps leaves that are no arrays, as Equinox has."""
    seen: list[tuple[list[Any], Any]] = []

    def arrays() -> list[Value]:
        seen.append(jax.tree.flatten(make()))
        return list(filter(is_array, seen[0][0]))

    shapes, (leaves, form) = iter(jax.eval_shape(arrays)), seen[0]
    return jax.tree.unflatten(form, [next(shapes) if is_array(x) else x for x in leaves])


def made_in_place(written: WrittenStep, make: Callable[[], Model]) -> tuple[Arrays, Arrays]:
    """Calls `make` under `jit`, such that each device computes only its own shard of each array."""
    spec = written.spec
    places = [x.sharding for x in jax.tree.leaves((spec.params, spec.rest))]
    # Under an explicit mesh, the arrays' types would say that every device makes all of them.
    with jax.set_mesh(None if spec.placement.user_mesh else spec.placement.mesh):
        made = jax.jit(
            lambda: jax.tree.leaves(spec.layout.adopt(make())[1:]), out_shardings=places
        )()
    return jax.tree.unflatten(jax.tree.structure((spec.params, spec.rest)), made)


def _unwrapped(spec: StepSpec) -> OptState:
    """Returns the abstract state of the user's optimizer, without compression or a loss scale."""
    return dataclasses.replace(spec, arithmetic=Arithmetic()).state.opt_state


def _taken(model: Model, like: PyTree, spared: list[Any]) -> Any:
    """Puts the model's arrays on their devices, ready to donate, and deletes each that moved.

    An array in `spared`, or one that occurs again later, is copied instead.
    """
    leaves = jax.tree.leaves(model)
    in_use = set(map(id, spared))
    last_use = {id(x): i for i, x in enumerate(leaves)}

    def take(i: int, x: Value, like: PyTree) -> Any:
        is_free = isinstance(x, jax.Array) and id(x) not in in_use and last_use[id(x)] == i
        if is_free and x.sharding.is_equivalent_to(like.sharding, x.ndim):
            return moved_to(x, like)
        moved = jax.block_until_ready(jnp.copy(moved_to(x, like)))
        if is_free:
            x.delete()
        return moved

    taken = map(take, range(len(leaves)), leaves, jax.tree.leaves(like))
    return jax.tree.unflatten(jax.tree.structure(model), taken)


def _typed(key: Key, like: PyTree) -> jax.Array:
    """Returns `key` as a typed key like `like`, and raises if it is of another kind."""
    if getattr(key, "dtype", None) == jnp.uint32 and key.ndim == 1:
        key = jax.random.wrap_key_data(key)
    if getattr(key, "dtype", None) != like.dtype or key.shape:
        raise ConfigError(
            f"key must be one key of the default kind, as from jax.random.key(0), not {key!r}."
        )
    return key
