"""Keeps what a step needs only later in the host's memory, and fetches it just before its use."""

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxckpt.ir import nesting
from jaxckpt.ir.evaluate import Values, run
from jaxckpt.ir.order import waiting_for
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program, byte_size, is_float, trace
from jaxckpt.ir.splice import Edit, leading_to, spliced
from jaxckpt.rewrites.step.marks import after_the_seed, gradients_in, seeds_in
from jaxckpt.types import Value

# A smaller transfer is all latency.
SMALLEST = 2**16


def to_host(x: Value) -> Value:
    return jax.device_put(x, jax.memory.Space.Host)


def to_device(x: Value) -> Value:
    return jax.device_put(x, jax.memory.Space.Device) if _is_on_host(jax.typeof(x)) else x


def with_residuals_on_host(program: Program, limit: int) -> Program:
    """The same step. Up to `limit` bytes wait for the backward pass on the host."""
    step = functools.partial(_offloading, program, limit)
    return trace(step, *(program.avals[v] for v in program.inputs))


def with_state_in_turn(program: Program, aliases: Mapping[int, int]) -> Program:
    """The same step, which fetches one weight's state only after it has stored the last one's.

    The compiler would fetch all of it at once.
    """
    stored = {program.inputs[j]: program.outputs[i] for i, j in aliases.items()}
    fetches = {
        node.inputs[0]: node
        for node in program.nodes
        if node.is_a(Op.TRANSFER) and node.inputs[0] in stored
    }
    marks, edits = gradients_in(program), []
    places = {v: i for i, v in enumerate(marks)}
    turns = []
    for group in _together(program, {v: stored[v] for v in fetches}):
        results = [stored[v] for v in group]
        made = (v for node in leading_to(program.nodes, results) for v in node.outputs)
        turns.append(([v for v in made if v in marks][-1:], group, results))
    turns.sort(key=lambda turn: [places[v] for v in turn[0]])
    last: list[int] = []
    for gradient, group, results in turns:
        for node in map(fetches.__getitem__, group):
            edits.append(Edit([node], [*node.inputs, *gradient, *last], node.outputs, _fetch_after))
        last = results
    return spliced(program, edits)


def _together(program: Program, stored: Mapping[int, int]) -> list[list[int]]:
    """The arguments in groups, such that no group's results depend on another's arguments."""
    groups: list[set[int]] = []
    for v in stored:
        readers = (node for node in program.nodes if v in node.inputs)
        reached = {v, *(w for node in waiting_for(program.nodes, readers) for w in node.outputs)}
        group = {v, *(w for w, result in stored.items() if result in reached)}
        group = group.union(*(other for other in groups if other & group))
        groups = [*(other for other in groups if not other & group), group]
    return list(map(sorted, groups))


def _fetch_after(x: Value, *awaited: Value) -> list[Value]:
    return [to_device(lax.optimization_barrier((x, awaited))[0])]


def _is_on_host(aval: object) -> bool:
    return getattr(aval, "memory_space", None) == jax.memory.Space.Host


def _offloading(program: Program, limit: int, *args: Value) -> list[Value]:
    backward = after_the_seed(program)
    stacked, whole = _chosen(program, backward, limit)
    values = Values(program, zip(program.inputs, args, strict=True))
    waiting: dict[int, Value] = {}
    left: list[int] = []
    for node in program.nodes:
        if cotangents := [values[v] for v in node.inputs if v in backward]:
            for v in sorted(waiting.keys() & node.inputs):
                (values[v],) = _fetch_after(waiting.pop(v), *cotangents)
        operands = [values[v] for v in node.inputs]
        if node.scan and (seeds_in(node.scan.body) or stacked & {*node.inputs, *node.outputs}):
            results = _looped(node, operands, stacked, limit)
        else:
            results = node.apply(operands)
        values.update(zip(node.outputs, results, strict=True))
        if leaving := [v for v in node.outputs if v in whole]:
            # The pass goes on only once the last ones have left, or the compiler may hold them all.
            pair = {v: values[v] for v in leaving}, {v: waiting[v] for v in left if v in waiting}
            made, gone = lax.optimization_barrier(pair)
            values.update(made)
            waiting |= gone | {v: to_host(x) for v, x in made.items()}
            left = leaving
    return [jnp.asarray(values[v]) for v in program.outputs]


def _looped(node: Node, operands: list[Value], stacked: Collection[int], limit: int) -> list[Value]:
    """A loop over layers moves one slice in each iteration. One over microbatches is entered."""

    def iteration(body: Program, *args: Value) -> list[Value]:
        if seeds_in(body):
            return _offloading(body, limit, *args)
        pairs = zip(node.inputs, args, strict=True)
        results = run(body, [to_device(x) if v in stacked else x for v, x in pairs])
        return [
            to_host(x) if v in stacked else x for v, x in zip(node.outputs, results, strict=True)
        ]

    with node.scope():
        return nesting.control_flow(
            node, operands, lambda body, _: functools.partial(iteration, body)
        )


def _chosen(program: Program, backward: set[int], limit: int) -> tuple[set[int], set[int]]:
    """Those that loops stack, the largest first, and then the others, which wait longest first."""
    readers: dict[int, list[Node]] = {}
    for node in program.nodes:
        for v in node.inputs:
            readers.setdefault(v, []).append(node)
    stacked, whole = [], []
    for node, v in _activations(program, backward):
        later = [reader for reader in readers.get(v, ()) if not backward.isdisjoint(reader.inputs)]
        if later and node.scan and v in node.outputs[node.scan.carry :]:
            stacked += [v] * all(reader in later and _slices(reader, v) for reader in readers[v])
        elif later:
            whole.append(v)
    stacked.sort(key=lambda v: -byte_size(program.avals[v]))
    taken = set()
    for v in (*stacked, *whole):
        if SMALLEST <= (size := byte_size(program.avals[v])) <= limit:
            taken.add(v)
            limit -= size
    return taken.intersection(stacked), taken.intersection(whole)


def _activations(program: Program, backward: set[int]) -> Iterator[tuple[Node, int]]:
    """What the forward pass computes, other than views of its arguments and broadcasts."""
    computed: set[int] = set()
    for node in program.nodes:
        is_free = node.is_a(Op.VIEW, Op.MOVE) and computed.isdisjoint(node.inputs)
        if not (is_free or node.is_a(Op.BROADCAST)) and backward.isdisjoint(node.outputs):
            computed.update(node.outputs)
            movable = (v for v in node.outputs if is_float(program.avals[v]))
            yield from ((node, v) for v in movable if not _stays(program, v))


def _stays(program: Program, v: int) -> bool:
    return v in program.outputs or _is_on_host(program.avals[v])


def _slices(node: Node, v: int) -> bool:
    whole: Sequence[int] = node.inputs[: node.scan.consts + node.scan.carry] if node.scan else [v]
    return v not in whole
