"""Runs the backward pass twice, where the update needs numbers that sum up all gradients.

With clipping by the global norm, no weight can be updated before the last gradient exists, so all
gradients are in memory at once. Here a first backward pass keeps only those numbers, such as the
squares behind the norm. In a second, each weight is updated as soon as its gradient is there.
"""

import math
from collections.abc import Collection

import jax.numpy as jnp
from jax import lax

from jaxckpt.ir.evaluate import Values, evaluate, run, run_node
from jaxckpt.ir.flow import downstream
from jaxckpt.ir.order import waiting_for
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program, trace
from jaxckpt.ir.splice import leading_to
from jaxckpt.rewrites.step.marks import backward_values, first_cotangents, gradients_in
from jaxckpt.types import Value

# Stands for the weight behind a value that follows from the gradients of more than one.
_SEVERAL = -1


def gradient_summaries(program: Program) -> list[int]:
    """Returns the scalars that are reduced straight from gradients, and that the update waits for.

    Scalars that are only reported, and so lead to no array among the results, are left out.
    """

    def is_array(v: int) -> bool:
        return math.prod(program.shape(v)) > 1

    def is_number(node: Node) -> bool:
        return node.is_a(Op.REDUCTION, Op.MATMUL) and not any(map(is_array, node.outputs))

    nodes = program.nodes
    direct = downstream(nodes, gradients_in(program), lambda n: () if is_number(n) else n.outputs)
    reductions = [n for n in nodes if is_number(n) and not direct.isdisjoint(n.inputs)]
    # A number that waits for another, as the norm of clipped gradients does, is not among them.
    later = downstream(nodes, (v for n in reductions for v in n.outputs))
    found = [v for n in reductions if later.isdisjoint(n.inputs) for v in n.outputs]
    needed = leading_to(nodes, filter(is_array, program.outputs))
    awaited = {v for node in needed for v in node.inputs}
    return [v for v in found if v in awaited]


def where_gradients_meet(program: Program, known: Collection[int] = ()) -> Node | None:
    """Returns the node at which a new weight first depends on the gradients of several weights.

    It returns None if each weight's update needs its own gradient alone. A dependence through one
    of the `known` values does not count.
    """
    marks = gradients_in(program)
    owners: dict[int, int] = {}
    first: dict[int, Node] = {}
    for node in program.nodes:
        given = {owners[v] for v in node.inputs if v in owners}
        owner = _SEVERAL if len(given) > 1 else next(iter(given), None)
        for v in node.outputs:
            if v in marks:
                owners[v] = marks[v]
            elif owner is not None and v not in known:
                owners[v] = owner
                first[v] = next((first[w] for w in node.inputs if owners.get(w) == _SEVERAL), node)
    shared = (v for v in program.outputs if owners.get(v) == _SEVERAL)
    return next((first[v] for v in shared if math.prod(program.shape(v)) > 1), None)


def unrepeatable(program: Program) -> Node | None:
    """Returns an operation with a side effect that two backward passes would repeat, if any."""
    nodes = leading_to(_repeated(program), [*gradient_summaries(program), *gradients_in(program)])
    return next((n for n in nodes if n.has_effects), None)


def with_two_backward_passes(program: Program) -> Program:
    """Rewrites a marked step to run a backward pass for its `gradient_summaries` first."""
    numbers, cotangents = gradient_summaries(program), first_cotangents(program)
    repeated = _repeated(program)
    again, first = set(repeated), set(leading_to(repeated, numbers))

    def step(*args: Value) -> list[Value]:
        values = Values(program, zip(program.inputs, args, strict=True))
        for node in program.nodes:
            if node not in again or node in first:
                run_node(node, values)
        # The compiler can neither merge the second pass with the first, nor start it early.
        kept = lax.optimization_barrier({v: values[v] for v in (*cotangents, *numbers)})
        for node in repeated:
            values.update(kept)  # Later nodes must read these, and not the second pass's own.
            run_node(node, values)
        values.update(kept)
        return [jnp.asarray(values[v]) for v in program.outputs]

    return trace(step, *(program.avals[v] for v in program.inputs))


def _repeated(program: Program) -> list[Node]:
    """Returns the nodes of the second pass: all that must wait for the loss's cotangent."""
    marked = set(first_cotangents(program))
    later = waiting_for(program.nodes, (n for n in program.nodes if marked.intersection(n.inputs)))
    return [node for node in program.nodes if node in later]


def with_loops_opened(program: Program) -> Program:
    """Inlines each checkpoint of the backward pass that holds a scan, so that rewrites see it.

    A barrier takes the checkpoint's place, and keeps the recomputation apart from the forward pass.
    """
    backward = backward_values(program)
    later = (node for node in program.nodes if not backward.isdisjoint(node.inputs))
    closed = {n for n in later if n.is_a(Op.CHECKPOINT) and any(x.scan for x in n.bodies[0].nodes)}
    if not closed:
        return program
    # These are all values but the arguments and mere views of them.
    made = (v for node in program.nodes if not node.is_a(Op.VIEW) for v in node.outputs)
    computed = downstream(program.nodes, made) | backward

    def apply(node: Node, operands: list[Value]) -> list[Value]:
        if node not in closed:
            return node.apply(operands)
        given = dict(zip(node.inputs, operands, strict=True))
        # Weights bypass the barrier, so that `layers` still sees that the scan reads them.
        given |= lax.optimization_barrier({v: x for v, x in given.items() if v in computed})
        with node.scope():
            return run(node.bodies[0], [given[v] for v in node.inputs])

    def step(*args: Value) -> list[Value]:
        values = Values(program, zip(program.inputs, args, strict=True))
        evaluate(program, values, apply=apply)
        return [jnp.asarray(values[v]) for v in program.outputs]

    return with_loops_opened(trace(step, *(program.avals[v] for v in program.inputs)))
