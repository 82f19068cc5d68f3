"""Accumulates gradients across calls of an optax transformation.

The inner optimizer runs in a `cond`, only in the call that closes a window of gradients. One buffer
holds the running total and then the updates, so the other calls cost just an addition.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxckpt import checks
from jaxckpt.accumulation import modes, reducers
from jaxckpt.accumulation.modes import GcAccumulationMode, Mean
from jaxckpt.errors import ConfigError
from jaxckpt.models.paths import is_array, named_leaves, show
from jaxckpt.optimizers import with_extra_args
from jaxckpt.types import PyTree, Value

_MEAN = Mean()


class AccumulateState(NamedTuple):
    """The state of `accumulate`. Fields shared with `optax.MultiStepsState` mean the same.

    Attributes:
        mini_step: Gradients in the open window; 0 right after one has closed.
        gradient_step: Updates applied, which is what the inner optimizer's schedules count.
        total_mini_steps: Gradients received in all.
        skipped: Windows dropped because they were not finite, or had no weight.
        acc_weight: The open window's divisor so far.
        acc_grads: The open window's weighted sum, or None if `every` is 1. While `mini_step` is 0
            it is scratch space.
        inner_opt_state: The wrapped optimizer's state.
    """

    mini_step: jax.Array
    gradient_step: jax.Array
    total_mini_steps: jax.Array
    skipped: jax.Array
    acc_weight: jax.Array
    acc_grads: Any
    inner_opt_state: Any


class OfferedWeight(NamedTuple):
    """A `weight=` from a caller that cannot see the mode. It is dropped where it has no effect."""

    weight: Value


def accumulate(
    optimizer: optax.GradientTransformation,
    every: int | Callable[[jax.Array], Any],
    mode: GcAccumulationMode | str = _MEAN,
) -> optax.GradientTransformationExtraArgs:
    """Runs `optimizer` once for each window of `every` gradients, on their combination.

    Other calls give updates of zero. A window that is not finite, or whose weights are all 0,
    changes neither the parameters nor the optimizer, and is counted in the state's `skipped`.

    Examples:
        >>> import jax.numpy as jnp, optax
        >>> tx = accumulate(optax.sgd(1.0), every=2, mode="weighted_mean")
        >>> state = tx.init(jnp.zeros(()))
        >>> _, state = tx.update(jnp.array(8.0), state, weight=1)
        >>> updates, state = tx.update(jnp.array(4.0), state, weight=3)
        >>> float(updates), int(state.gradient_step)
        (-5.0, 1)

    Args:
        optimizer: Any optax transformation. Clipping and weight decay belong inside it.
        every: The gradients in a window, or a schedule from the number of updates so far to that.
        mode: How to combine them.

    Returns:
        A transformation with `update(grads, state, params=None, *, weight=None, flush=False,
        **extra)`. `weight` is this gradient's, for `WeightedMean()`. `flush`, which may be traced,
        closes the window with this gradient; with `grads=None` it closes it as it is. The `extra`
        arguments of the call that closes a window go to `optimizer`.
    """
    inner = with_extra_args(optimizer)
    parsed = modes.parse_mode(mode)
    window_length = _read_every(every, parsed)

    def init(params: PyTree) -> AccumulateState:
        return AccumulateState(
            # Separate arrays, as one buffer cannot be donated twice.
            mini_step=jnp.zeros((), jnp.int32),
            gradient_step=jnp.zeros((), jnp.int32),
            total_mini_steps=jnp.zeros((), jnp.int32),
            skipped=jnp.zeros((), jnp.int32),
            acc_weight=reducers.as_weight(0),
            acc_grads=None if not callable(every) and every == 1 else reducers.zeros(params),
            inner_opt_state=inner.init(params),
        )

    # Jitted because outside `jax.jit` each call would compile its branches anew.
    @functools.partial(jax.jit, static_argnums=0)
    def step(
        static: Any,
        arrays: list[Any],
        grads: PyTree,
        state: AccumulateState,
        weight: Value,
        flush: Value,
    ) -> tuple[Any, AccumulateState]:
        params, extra = _join(static, arrays)
        if grads is not None:
            state = _receive(state, grads, parsed._coefficient(state.mini_step, weight))
        is_full = state.mini_step >= window_length(state.gradient_step)
        closes = (state.mini_step > 0) & (is_full | flush)
        return _close(
            state,
            closes,
            like=params if grads is None else grads,
            divides=parsed._averages and state.acc_grads is not None,
            run=lambda combined, inner_state: inner.update(combined, inner_state, params, **extra),
        )

    def update(
        updates: PyTree,
        state: AccumulateState,
        params: PyTree = None,
        *,
        weight: Value = None,
        flush: Value = False,
        **extra: Any,
    ) -> tuple[Any, AccumulateState]:
        if isinstance(weight, OfferedWeight):
            weight = weight.weight if modes.takes_weight(parsed) else None
        if not is_array(flush):
            checks.flag("flush", flush)
        elif flush.shape != () or flush.dtype != bool:
            raise ConfigError(f"flush must be one bool, not {flush.dtype} of shape {flush.shape}.")
        if updates is not None:
            modes.check_weight(parsed, weight)
            _check_shapes(updates, state.acc_grads)
        elif flush is False or params is None or weight is not None:
            raise ConfigError(
                "The gradients are None. To close a window without adding to it, call "
                "update(None, state, params, flush=True), with no weight."
            )
        return step(*_separate((params, extra)), updates, state, weight, flush)

    return optax.GradientTransformationExtraArgs(init, update)


def _read_every(every: Any, mode: GcAccumulationMode) -> Callable[[jax.Array], Any]:
    """Checks `every`, and returns a function from the updates so far to the window's length."""
    if not callable(every):
        length = checks.whole_number("every", every, minimum=1)
        modes.check_capacity(mode, length, f"every={length}")
        return lambda _: length
    if modes.fixed_weights(mode) is not None:
        raise ConfigError(
            "A schedule for every could outgrow mode's fixed weights. Use WeightedMean() and pass "
            "weight= with each gradient."
        )
    with jax.ensure_compile_time_eval():
        first = np.asarray(every(jnp.zeros((), jnp.int32)))
    if first.shape != () or not 1 <= np.round(first) < np.inf:
        raise ConfigError(f"every must give a number of at least 1, but every(0) is {first}.")
    return lambda updates: jnp.round(every(updates)).astype(jnp.int32)


def _check_shapes(grads: PyTree, total: PyTree) -> None:
    """Refuses gradients that would be broadcast into the total, or miss a part of it."""
    if total is None:
        return
    if list(map(jnp.shape, jax.tree.leaves(grads))) == [x.shape for x in jax.tree.leaves(total)]:
        return
    given, held = ({p: jnp.shape(x) for p, x, _ in named_leaves(t)} for t in (grads, total))
    for path in given | held:
        if given.get(path) != held.get(path):
            raise ConfigError(
                f"The gradient at {show(path)} has shape {given.get(path)}, but the parameter "
                f"given to init had {held.get(path)}. Pass gradients of those parameters."
            )


def _receive(state: AccumulateState, grads: PyTree, coefficient: Value) -> AccumulateState:
    """Adds one more gradient to the open window."""
    coefficient = jnp.asarray(coefficient, state.acc_weight.dtype)
    total = state.acc_grads
    if total is not None:
        total = reducers.add(total, grads, coefficient, restart=state.mini_step == 0)
    return state._replace(
        mini_step=state.mini_step + 1,
        total_mini_steps=optax.safe_increment(state.total_mini_steps),
        acc_weight=state.acc_weight + coefficient,
        acc_grads=total,
    )


def _close(
    state: AccumulateState,
    closes: jax.Array,
    *,
    like: PyTree,
    divides: bool,
    run: Callable[[Any, Any], tuple[Any, Any]],
) -> tuple[Any, AccumulateState]:
    """Returns the updates and the next state. Calls `run` if the window `closes` and is usable.

    `like` gives the gradients' types, and is the whole window where the state has no total. The
    updates leave the branch in the total's own buffer, and the next window overwrites it rather
    than clearing it. So a call that closes nothing allocates no zeros and copies nothing.
    """
    has_total = state.acc_grads is not None
    buffer = state.acc_grads if has_total else like

    def combined(total: PyTree) -> Any:
        mean = reducers.divide(total, state.acc_weight) if divides else total
        return reducers.cast_like(mean, like)

    def is_usable(total: PyTree) -> jax.Array:
        has_weight = jnp.isfinite(state.acc_weight) & (state.acc_weight != 0)
        return has_weight & reducers.all_finite(combined(total))

    update_shapes = []

    def apply(total: PyTree, inner_state: PyTree) -> tuple[Any, Any]:
        updates, new_state = run(combined(total), inner_state)
        update_shapes.append(jax.tree.map(jax.typeof, updates))
        return reducers.cast_like(updates, total), reducers.cast_like(new_state, inner_state)

    applies = jax.lax.cond(closes, is_usable, lambda _: jnp.asarray(False), buffer)
    buffer, inner_state = jax.lax.cond(
        applies, apply, lambda *unchanged: unchanged, buffer, state.inner_opt_state
    )
    updates = reducers.cast_like(reducers.keep_if(applies, buffer), update_shapes[0])
    return updates, state._replace(
        mini_step=jnp.where(closes, 0, state.mini_step),
        gradient_step=_count_if(applies, state.gradient_step),
        skipped=_count_if(closes & ~applies, state.skipped),
        acc_weight=jnp.where(closes, 0, state.acc_weight),
        acc_grads=buffer if has_total else None,
        inner_opt_state=inner_state,
    )


def _count_if(condition: jax.Array, count: jax.Array) -> jax.Array:
    return jnp.where(condition, optax.safe_increment(count), count)


def _separate(tree: PyTree) -> tuple[Any, list[Any]]:
    """Splits `tree` into its static part, such as functions, and its arrays and numbers."""
    leaves, treedef = jax.tree.flatten(tree)
    traced = [is_array(leaf) or type(leaf) in (int, float) for leaf in leaves]
    constants = tuple(None if t else leaf for t, leaf in zip(traced, leaves, strict=True))
    return (treedef, constants), [leaf for t, leaf in zip(traced, leaves, strict=True) if t]


def _join(static: Any, arrays: list[Any]) -> Any:
    """Puts the two parts from `_separate` together again."""
    treedef, constants = static
    remaining = iter(arrays)
    return treedef.unflatten(next(remaining) if leaf is None else leaf for leaf in constants)
