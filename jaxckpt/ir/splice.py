"""Takes nodes out of a program as a program of their own, and puts other work in their place.

Tracing the whole program again would renumber its values. Splicing traces only the new work, so all
other values keep their numbers.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from jax.extend import source_info_util

from jaxckpt.ir.flow import needed
from jaxckpt.ir.program import Node, Program, live_nodes, trace
from jaxckpt.types import Value

T = TypeVar("T")


class Excerpt(NamedTuple):
    """A part of a program. `operands` are the numbers that its inputs have in the whole program."""

    program: Program
    operands: tuple[int, ...]


class Edit(NamedTuple):
    """A function that makes `outputs` from `inputs`, in the place and the scopes of `nodes`."""

    nodes: Sequence[Node]
    inputs: Sequence[int]
    outputs: Sequence[int]
    fn: Callable[..., Sequence[Value]]


def excerpt(
    program: Program, nodes: Iterable[Node], outputs: Sequence[int], first: Sequence[int] = ()
) -> Excerpt:
    """Cuts out the part of `nodes` that computes `outputs`. Its values keep their numbers.

    The inputs are `first`, and then one for each time that a node reads any other outside value.
    So two uses of one array can be cut along different axes.
    """
    chosen = leading_to([n for n in nodes if set(first).isdisjoint(n.outputs)], outputs)
    own = {*first, *program.given, *(v for node in chosen for v in node.outputs)}
    avals, splits, sources = list(program.avals), dict(program.splits), {v: v for v in first}

    def inside(v: int) -> int:
        if v in own:
            return v
        sources[len(avals)] = v
        if v in splits:
            splits[len(avals)] = splits[v]
        avals.append(avals[v])
        return len(avals) - 1

    renamed = tuple(_reading(node, inside) for node in chosen)
    results = tuple(map(inside, outputs))
    given, operands = (program.literals, program.closed_over), tuple(sources.values())
    return Excerpt(Program(avals, tuple(sources), results, *given, renamed, splits), operands)


def leading_to(nodes: Sequence[Node], values: Iterable[int]) -> list[Node]:
    """Returns those of `nodes` that `values` are computed by, in order."""
    return needed(nodes, values, lambda node, found: not found.isdisjoint(node.outputs))[0]


def spliced(program: Program, edits: Sequence[Edit]) -> Program:
    """Returns the program with the edits made, and without the nodes that nothing reads any more.

    Raises:
        ValueError: The edits depend on each other in a circle.
    """
    if not edits:
        return program
    avals, literals, closed = list(program.avals), dict(program.literals), dict(program.closed_over)
    places = {node: i for i, node in enumerate(program.nodes)}
    replaced = {v for edit in edits for v in edit.outputs}
    placed = [(i, node) for node, i in places.items() if replaced.isdisjoint(node.outputs)]
    aliases: dict[int, int] = {}
    for edit in edits:
        new = trace(edit.fn, *(avals[v] for v in edit.inputs))
        number = dict(zip(new.inputs, edit.inputs, strict=True))
        # An edit may return one of its inputs, or one value twice.
        for inner, outer in zip(new.outputs, edit.outputs, strict=True):
            if number.setdefault(inner, outer) != outer:
                aliases[outer] = number[inner]
        for v, aval in enumerate(new.avals):
            if number.setdefault(v, len(avals)) == len(avals):
                avals.append(aval)
        literals |= {number[v]: x for v, x in new.literals.items()}
        closed |= {number[v]: x for v, x in new.closed_over.items()}
        frames = common_prefix([node.frames for node in edit.nodes])
        stack = source_info_util.NameStack(common_prefix([n.name_stack.stack for n in edit.nodes]))
        callers = (edit.nodes[0].eqn, *edit.nodes[0].callers)
        for node in new.nodes:
            ins, outs = (tuple(number[v] for v in side) for side in (node.inputs, node.outputs))
            copy = Node(node.eqn, ins, outs, frames + node.frames, stack + node.name_stack, callers)
            placed.append((max(map(places.__getitem__, edit.nodes)), copy))

    def resolved(v: int) -> int:
        return resolved(aliases[v]) if v in aliases else v

    placed.sort(key=lambda pair: pair[0])
    outputs = tuple(map(resolved, program.outputs))
    nodes = live_nodes(_in_order([_reading(node, resolved) for _, node in placed]), outputs)
    edited = Program(avals, program.inputs, outputs, literals, closed, nodes, calls=program.calls)
    # A call can still run as one only if its nodes are the same, with no other among them.
    old, ranges = program.call_ranges, edited.call_ranges.items()
    calls = {f: program.calls[f] for f, at in ranges if nodes[at] == program.nodes[old[f]]}
    return dataclasses.replace(edited, calls=calls)


def _reading(node: Node, rename: Callable[[int], int]) -> Node:
    """Returns the node with its operands renumbered, or the node itself if none changes."""
    inputs = tuple(map(rename, node.inputs))
    if inputs == node.inputs:
        return node
    return dataclasses.replace(node, inputs=inputs).with_bodies(node.bodies)


def common_prefix(stacks: Sequence[Sequence[T]]) -> tuple[T, ...]:
    """Returns the longest prefix that all `stacks` have in common, by identity."""
    columns = zip(*stacks, strict=False)
    return tuple(c[0] for c in itertools.takewhile(lambda c: all(x is c[0] for x in c), columns))


def _in_order(nodes: Sequence[Node]) -> list[Node]:
    """Holds each node back until its operands are made. Effects keep their order."""
    unmade = {v for node in nodes for v in node.outputs}
    ordered: list[Node] = []
    waiting: list[Node] = []
    for node in nodes:
        waiting.append(node)
        while ready := next((n for n in waiting if _is_ready(n, unmade, waiting)), None):
            waiting.remove(ready)
            ordered.append(ready)
            unmade.difference_update(ready.outputs)
    if waiting:
        raise ValueError("The edits depend on each other in a circle.")
    return ordered


def _is_ready(node: Node, unmade: set[int], waiting: Sequence[Node]) -> bool:
    overtakes = node.has_effects and node is not next(n for n in waiting if n.has_effects)
    return unmade.isdisjoint(node.inputs) and not overtakes
