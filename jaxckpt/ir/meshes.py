"""Runs a program that was traced on an explicit mesh as if the mesh's axes were automatic.

On an explicit mesh a sharding is a part of each value's type, and JAX refuses any operation whose
result's sharding is ambiguous. A model that was written for one device has many of those. So it is
traced with the types that its author gave it, and then bound again without them, which leaves the
planner and XLA free to shard it.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxckpt.ir import nesting
from jaxckpt.ir.derivatives import Rule, with_traced_rule
from jaxckpt.ir.evaluate import Values, evaluate
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program, trace
from jaxckpt.types import Aval, Value


def untyped(x: Value) -> Any:
    """Moves a value from an explicit mesh to the current, automatic one. No data moves."""
    sharding = getattr(jax.typeof(x), "sharding", None)
    return jax.reshard(x, PartitionSpec()) if sharding and sharding.mesh.explicit_axes else x


def typed(x: Value, mesh: Any, spec: PartitionSpec) -> Any:
    """Moves a value to the abstract `mesh`, sharded as `spec` says along its explicit axes."""

    def explicit(entry: Any) -> Any:
        names = entry if isinstance(entry, tuple) else (entry,)
        return tuple(name for name in names if name in mesh.explicit_axes) or None

    with jax.sharding.use_abstract_mesh(mesh):
        return jax.reshard(x, PartitionSpec(*map(explicit, spec)))


def typed_like(x: Value, aval: Aval) -> Any:
    """Gives a value the mesh and the sharding of `aval`, if that is on an explicit mesh."""
    sharding = getattr(aval, "sharding", None)
    return typed(x, sharding.mesh, sharding.spec) if sharding and sharding.mesh.explicit_axes else x


def without_types(program: Program) -> Program:
    """Traces `run_without_types`, for a program on the current, automatic mesh."""
    plain = NamedSharding(jax.sharding.get_abstract_mesh(), PartitionSpec())
    avals = (program.avals[v].update(sharding=plain) for v in program.inputs)
    return trace(lambda *args: run_without_types(program, args), *avals)


def run_without_types(program: Program, args: Sequence[Value]) -> list[Value]:
    """Runs a program under the current, automatic mesh. Each `jax.reshard` becomes a constraint."""
    constants = ((v, x) for v, x in program.given.items() if v in program.last_use)
    given = (*zip(program.inputs, args, strict=True), *constants)
    values = Values(program, ((v, untyped(x)) for v, x in given))
    evaluate(program, values, apply=_apply)
    return [jax.numpy.asarray(values[v]) for v in program.outputs]


def _function(program: Program, _: object = None) -> nesting.Function:
    return lambda *args: run_without_types(program, args)


def _apply(node: Node, args: list[Value]) -> list[Value]:
    """Runs one node without the shardings in its types and its parameters."""
    ins, outs = ([x.aval for x in side] for side in (node.eqn.invars, node.eqn.outvars))
    if node.name == "reshard":
        return [_constrained(node, args[0], ins[0], outs[0])]
    if not node.mesh.explicit_axes:
        return node.apply(args)
    if any(body.shape(v) for body in node.bodies for v in body.inputs) or node.is_a(
        *nesting.CONTROL_FLOW, Op.OUR_KERNEL
    ):
        with node.scope():
            return _nested(node, args, ins)
    if node.name == "sharding_constraint":
        return [jax.lax.with_sharding_constraint(args[0], node.params["sharding"].spec)]
    changes: dict[str, object] = {k: None for k in ("sharding", "out_sharding") if k in node.params}
    if node.is_a(Op.TRANSFER):
        changes["devices"] = tuple(
            x.update(mesh=_automatic(x.mesh)) if isinstance(x, NamedSharding) else x
            for x in node.params["devices"]
        )
    return node.with_changed(**changes).apply(args, jax.sharding.get_abstract_mesh())


def _automatic(mesh: Any) -> Any:
    """Returns a concrete or abstract mesh with the same devices and names, and automatic axes."""
    types = (AxisType.Auto,) * len(mesh.axis_names)
    if isinstance(mesh, jax.sharding.Mesh):
        return jax.sharding.Mesh(mesh.devices, mesh.axis_names, types)
    return mesh.update(axis_types=types)


def _constrained(node: Node, x: Value, before: Aval, after: Aval) -> Value:
    """Keeps the mesh axes that a `reshard` names, and leaves all other dimensions open."""
    spec = after.sharding.spec
    if before.sharding.mesh != after.sharding.mesh or not any(spec):
        return x
    with node.scope():
        entries = (entry or PartitionSpec.UNCONSTRAINED for entry in spec)
        return jax.lax.with_sharding_constraint(x, PartitionSpec(*entries))


def _nested(node: Node, args: list[Value], avals: Sequence[Aval]) -> list[Value]:
    """Runs a node that holds programs. One that cannot be opened gets the types that it had."""
    if nesting.is_control_flow(node):
        return nesting.control_flow(node, args, _function)
    if node.is_a(Op.LINEAR_SOLVE):
        return nesting.linear_solve(node, args, _function)
    if node.is_a(Op.CALL):
        return run_without_types(node.bodies[0], args)
    if node.is_a(Op.CHECKPOINT):
        return nesting.wrapped_as(node, _function(node.bodies[0]))(*args)
    if node.is_a(Op.CUSTOM_DERIVATIVE):
        primal = functools.partial(_without_first, _function(node.bodies[0]))
        return with_traced_rule(node, primal, _of_rule)(np.int32(0), *args)
    return list(map(untyped, node.unscoped().apply(list(map(typed_like, args, avals)))))


def _without_first(fn: nesting.Function, _: Value, *args: Value) -> list[Value]:
    return fn(*args)


def _of_rule(rule: Rule, outputs: slice, _: Value, *args: Value) -> list[Value]:
    part = dataclasses.replace(rule.program, outputs=rule.program.outputs[outputs])
    return run_without_types(part, args)
