"""The memory of the arrays that a step closes over, such as a teacher's weights."""

import jax

from jaxckpt.devices.shardings import tree_bytes
from jaxckpt.ir.program import Program, byte_size


def compiler_counts_constants() -> bool:
    """Since JAX 0.12 they are arguments. Before, each device has them whole, inside its code."""
    return bool(jax.config.values["jax_use_simplified_jaxpr_constants"])


def constant_bytes(program: Program) -> int:
    """The bytes on one device."""
    arrays = program.constants()
    return tree_bytes(arrays) if compiler_counts_constants() else sum(map(byte_size, arrays))
