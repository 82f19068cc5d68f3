"""Computes parts of a program that depend on no input, such as a causal mask, while planning.

The program may have been traced for a mesh of devices that are not attached, and planning may be
inside another trace. Neither must reach the computation.
"""

import contextlib
import dataclasses
from collections.abc import Iterator

import jax

from jaxckpt.ir.program import Node, Program, trace

_PLACING = ("sharding_constraint", "reshard", "pvary", "device_put")


@contextlib.contextmanager
def outside_any_trace() -> Iterator[None]:
    """Makes JAX run operations eagerly and on no mesh, even during a trace."""
    no_mesh = jax.sharding.AbstractMesh((), ())
    with jax.core.eval_context(), jax.sharding.use_abstract_mesh(no_mesh), jax.set_mesh(None):
        yield


def without_mesh(program: Program) -> Program:
    """Returns the same operations, freed from the mesh that they were traced under."""
    with outside_any_trace():
        (copy,) = trace(lambda x: [jax.lax.stop_gradient(x)], 0.0).nodes

    def freed(node: Node) -> Node:
        if node.name in _PLACING and len(node.inputs) == 1:
            return dataclasses.replace(node, eqn=copy.eqn)
        shardings = dict.fromkeys(node.eqn.params.keys() & {"sharding", "out_sharding"})
        eqn = node.eqn.replace(params=node.eqn.params | shardings, ctx=copy.eqn.ctx)
        return dataclasses.replace(node, eqn=eqn)

    return dataclasses.replace(program, nodes=tuple(map(freed, program.nodes)), calls={})
