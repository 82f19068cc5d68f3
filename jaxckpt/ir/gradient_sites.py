"""Finds the line that took a gradient, from the Python stack of an operation in it."""

import os
from typing import Any

import jax

from jaxckpt.callers import OURS, PACKAGES
from jaxckpt.ir.program import Node

_JAX = jax.__path__[0] + os.sep
# The functions of JAX through which each reverse-mode derivative traces its function.
_ENTRIES = ("vjp", "_vjp", "linearize", "linear_transpose")
# Their gradients only pass a call on to JAX's.
_WRAPPERS = tuple(f"{os.sep}{name}{os.sep}" for name in (f"flax{os.sep}nnx", "equinox"))


def gradient_site(node: Node) -> str | None:
    """Returns the file and line of the call that differentiates a node, if its stack shows that."""
    # A jitted function is traced once, so its operations hold the stack of its first call.
    for eqn in (*reversed(node.callers), node.eqn):
        stack: Any = eqn.source_info.traceback
        is_outside = False
        for frame in stack.frames if stack else ():
            file = frame.file_name
            if file.startswith(_JAX):
                is_outside = is_outside or frame.function_name in _ENTRIES
            elif is_outside and not (file.startswith(OURS) or any(x in file for x in _WRAPPERS)):
                return f"{file.removeprefix(PACKAGES + os.sep)}:{frame.line_num}"
    return None
