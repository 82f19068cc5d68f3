"""Names the kinds of values that the package passes around.

Most are `Any`, since Python cannot check a pytree's structure, and serve to document signatures.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

PyTree: TypeAlias = Any
# An NNX module, linen variables or any other pytree, as the user holds it.
Model: TypeAlias = Any
# Some of a model's arrays, or their gradients, as nested dicts under the model's own names.
Arrays: TypeAlias = Any
# A pytree of arrays with one row for each example, and scalars.
Batch: TypeAlias = Any
OptState: TypeAlias = Any
# A random key, a pytree of them, or None.
Key: TypeAlias = Any
# One array: concrete, traced, abstract or a Python number.
Value: TypeAlias = Any
# JAX's abstract value. Most are arrays' shapes and types, but some are tokens or references.
Aval: TypeAlias = Any
# One of `jax.checkpoint_policies`.
Policy: TypeAlias = Callable[..., Any]
LossFn: TypeAlias = Callable[[Model, Batch, Key], Any]
# What to train: an NNX filter, a function of `(path, leaf)`, a tree of bools, or None.
Wrt: TypeAlias = Any
