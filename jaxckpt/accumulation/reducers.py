"""Provides the jitted arithmetic that every form of accumulation shares.

A running total is a pytree like the gradients, in float32 or wider. Gradients are left out by
selection, never by multiplying with zero, which would keep a NaN.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxckpt.ir.axes import loop
from jaxckpt.types import PyTree, Value


def wide(dtype: Any) -> np.dtype:
    """Returns the dtype in which values of `dtype` are averaged: float32 or wider."""
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    return loop.wide(dtype) if jnp.issubdtype(dtype, jnp.inexact) else np.dtype(np.float32)


def as_weight(weight: Value) -> jax.Array:
    """Returns a weight or coefficient in the widest float type that is enabled."""
    return jnp.asarray(weight, jax.dtypes.canonicalize_dtype(np.float64))


def zeros(tree: PyTree) -> Any:
    """Returns an empty total for `tree`. It is not jitted, as that would lose the shardings."""
    return jax.tree.map(lambda x: jnp.zeros_like(x, wide(jnp.result_type(x))), tree)


def _add(total: PyTree, tree: PyTree, coefficient: Value, restart: Value = False) -> Any:
    """Returns `total + coefficient * tree`. With `restart`, `total` counts as zero."""

    def add_leaf(old: jax.Array, new: jax.Array) -> jax.Array:
        term = jnp.asarray(coefficient, old.dtype) * new.astype(old.dtype)
        return jnp.where(restart, 0, old) + jnp.where(coefficient == 0, 0, term)

    return jax.tree.map(add_leaf, total, tree)


add = jax.jit(_add)
# For a total held outside any compiled function: its buffers are reused, so it is consumed.
add_in_place = jax.jit(_add, donate_argnums=0)


@jax.jit
def divide(total: PyTree, divisor: Value) -> Any:
    """Returns `total / divisor`. A divisor of 0 means that nothing was added, and gives zeros."""
    divisor = jnp.where(divisor == 0, 1, divisor)
    return jax.tree.map(lambda x: x / divisor.astype(x.dtype), total)


def cast_like(tree: PyTree, like: PyTree) -> Any:
    """Casts `tree` to the dtypes of `like`, which may be abstract."""
    return jax.tree.map(
        lambda x, y: x if jnp.result_type(x) == y.dtype else jnp.asarray(x, y.dtype), tree, like
    )


@jax.jit
def keep_if(condition: Value, tree: PyTree) -> Any:
    """Returns `tree` if `condition` holds, and otherwise zeros."""
    return jax.tree.map(lambda x: jnp.where(condition, x, jnp.zeros_like(x)), tree)


@jax.jit
def all_finite(tree: PyTree) -> jax.Array:
    """Tells whether `tree` is free of NaN and infinity."""
    flags = (jnp.isfinite(x).all() for x in jax.tree.leaves(tree))
    return functools.reduce(jnp.logical_and, flags, jnp.asarray(True))


@jax.jit
def norm(total: jax.Array) -> jax.Array:
    """Returns the L2 norm of one array. It scales first, so that the squares do not overflow."""
    magnitudes = jnp.abs(total)
    largest = magnitudes.max(initial=0)
    scale = jnp.where((largest > 0) & jnp.isfinite(largest), largest, 1)
    return scale * jnp.sqrt(jnp.square(magnitudes / scale).sum())
