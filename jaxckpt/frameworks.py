"""Tells NNX and Equinox objects from others, without importing either library.

Whoever has such an object has imported its library. For anyone else the import would cost time,
and would fail where that library and JAX are out of step.
"""

import importlib
import sys
from types import ModuleType


def nnx() -> ModuleType:
    """Imports and returns `flax.nnx`. Call it only with an NNX object in hand."""
    return importlib.import_module("flax.nnx")


def is_nnx(node: object, *kinds: str) -> bool:
    """Returns whether `node` is of a named NNX class, by default any NNX object or variable."""
    return any(derives(type(node), "flax.nnx", kind) for kind in kinds or ("Pytree", "Variable"))


def derives(cls: type, library: str, name: str) -> bool:
    """Returns whether `cls` is a subclass of the class `name` in the module `library`."""
    base = getattr(sys.modules.get(library), name, None)
    return base is not None and issubclass(cls, base)
