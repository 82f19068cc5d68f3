"""Runs the backward pass twice, where the update needs numbers that sum up all gradients.

The first pass keeps only those numbers, such as the squares behind a global norm. In the second,
each weight can be updated as soon as its own gradient is there.
"""

import math
from collections.abc import Collection

import jax.numpy as jnp
from jax import lax

from jaxckpt.ir.evaluate import Values, run, run_node
from jaxckpt.ir.flow import upstream
from jaxckpt.ir.order import waiting_for
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program, trace
from jaxckpt.ir.splice import leading_to
from jaxckpt.rewrites.step.marks import after_the_seed, gradients_in, seeds_in
from jaxckpt.types import Value

_SEVERAL = -1


def summaries(program: Program) -> list[int]:
    """The numbers that are reduced straight from the gradients, and that new weights wait for."""

    def is_array(v: int) -> bool:
        return math.prod(program.shape(v)) > 1

    direct = set(gradients_in(program))
    found: list[int] = []
    later: set[int] = set()
    for node in program.nodes:
        if not later.isdisjoint(node.inputs):
            later.update(node.outputs)
        elif not direct.isdisjoint(node.inputs):
            is_number = node.is_a(Op.REDUCTION, Op.MATMUL) and not any(map(is_array, node.outputs))
            (later if is_number else direct).update(node.outputs)
            found += node.outputs if is_number else ()
    awaited = upstream(
        program.nodes,
        (v for v in program.outputs if is_array(v)),
        lambda node, seen: () if seen.isdisjoint(node.outputs) else node.inputs,
    )
    return [v for v in found if v in awaited]


def meeting(program: Program, known: Collection[int] = ()) -> Node | None:
    """Where a new weight first comes to depend on other weights' gradients, but for the `known`."""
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
    """An operation that would run twice, and must not."""
    repeated = _repeated(program)
    nodes = leading_to(repeated, [*summaries(program), *gradients_in(program)])
    return next((n for n in nodes if n.has_effects), None)


def twice(program: Program) -> Program:
    """The same step, with one backward pass for its `summaries` and another for all else."""
    numbers, seeds, repeated = summaries(program), seeds_in(program), _repeated(program)
    again, first = set(repeated), set(leading_to(repeated, numbers))

    def step(*args: Value) -> list[Value]:
        values = Values(program, zip(program.inputs, args, strict=True))
        for node in program.nodes:
            if node not in again or node in first:
                run_node(node, values)
        # The compiler can neither merge the second pass with the first, nor start it early.
        kept = lax.optimization_barrier({v: values[v] for v in (*seeds, *numbers)})
        for node in repeated:
            values.update(kept)
            run_node(node, values)
        values.update(kept)
        return [jnp.asarray(values[v]) for v in program.outputs]

    return trace(step, *(program.avals[v] for v in program.inputs))


def _repeated(program: Program) -> list[Node]:
    """The second pass: all that has to wait for the seed."""
    seeds = set(seeds_in(program))
    later = waiting_for(program.nodes, (n for n in program.nodes if seeds.intersection(n.inputs)))
    return [node for node in program.nodes if node in later]


def with_loops_opened(program: Program) -> Program:
    """The same step, with no recomputation standing around a backward loop."""
    backward = after_the_seed(program)
    closed = {
        node
        for node in program.nodes
        if node.is_a(Op.CHECKPOINT)
        and not backward.isdisjoint(node.inputs)
        and any(inner.scan for inner in node.bodies[0].nodes)
    }
    if not closed:
        return program
    computed = _computed(program) | backward

    def step(*args: Value) -> list[Value]:
        values = Values(program, zip(program.inputs, args, strict=True))
        for node in program.nodes:
            if node not in closed:
                run_node(node, values)
                continue
            # Weights pass the barrier by, so that the loop is seen to read them.
            waited = lax.optimization_barrier({v: values[v] for v in node.inputs if v in computed})
            with node.scope():
                results = run(node.bodies[0], [waited.get(v, values[v]) for v in node.inputs])
            values.update(zip(node.outputs, results, strict=True))
        return [jnp.asarray(values[v]) for v in program.outputs]

    return with_loops_opened(trace(step, *(program.avals[v] for v in program.inputs)))


def _computed(program: Program) -> set[int]:
    """All values but the arguments and their views."""
    found: set[int] = set()
    for node in program.nodes:
        if not (node.is_a(Op.VIEW) and found.isdisjoint(node.inputs)):
            found.update(node.outputs)
    return found
