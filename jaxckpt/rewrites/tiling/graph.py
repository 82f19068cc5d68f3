"""A program with what the search for wide regions asks about its values."""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

from jaxckpt.ir import nesting, order
from jaxckpt.ir.flow import downstream, upstream
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program, is_float
from jaxckpt.ir.splice import leading_to

# A value is spread from operands that have at most this share of its elements.
_SPREAD = 1 / 4
_LIGHT = (Op.VIEW, Op.CHEAP, Op.MOVE, Op.COSTLY, Op.POINTWISE, Op.RANDOM_BITS)


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    """The sets hold positions among the program's inputs or outputs.

    Attributes:
        weight_inputs: The model's arrays, which are there whatever is tiled.
        grad_inputs: Those that a gradient is taken for.
        loss_outputs: Those that a gradient comes from.
    """

    program: Program
    weight_inputs: Collection[int]
    grad_inputs: Collection[int]
    loss_outputs: Collection[int]

    def on(self, program: Program) -> "Graph":
        return self if program is self.program else dataclasses.replace(self, program=program)

    def width(self, v: int) -> int:
        """The number of elements, which a cast does not change."""
        return math.prod(self.program.shape(v))

    @functools.cached_property
    def makers(self) -> dict[int, Node]:
        return {v: node for node in self.program.nodes for v in node.outputs}

    @functools.cached_property
    def readers(self) -> dict[int, list[Node]]:
        found = defaultdict(list)
        for node in self.program.nodes:
            for v in dict.fromkeys(node.inputs):
                found[v].append(node)
        return found

    @functools.cached_property
    def places(self) -> dict[Node, int]:
        return {node: i for i, node in enumerate(self.program.nodes)}

    def ordered(self, nodes: Iterable[Node]) -> list[Node]:
        return sorted(nodes, key=self.places.__getitem__)

    def between(self, nodes: Collection[Node], units: Iterable[Sequence[Node]] = ()) -> set[Node]:
        """`order.between`, within the stretch where it can lie. Each unit's nodes are in order."""
        places = [self.places[node] for node in nodes]
        low, high, near = min(places), max(places), list[Sequence[Node]]()
        spans = [(self.places[unit[0]], self.places[unit[-1]], unit) for unit in units]
        while len(found := [x for x in spans if x[0] <= high and low <= x[1]]) > len(near):
            near = [unit for _, _, unit in found]
            low, high = min(low, *(x[0] for x in found)), max(high, *(x[1] for x in found))
        return order.between(self.program.nodes[low : high + 1], nodes, near)

    @functools.cached_property
    def weights(self) -> set[int]:
        """The model's arrays, and what is made from them alone and is no larger."""
        found = {*(self.program.inputs[i] for i in self.weight_inputs), *self.program.closed_over}
        for node in self.program.nodes:
            arrays = [v for v in node.inputs if self.width(v) > 1]
            if arrays and found.issuperset(arrays):
                room = sum(map(self.width, arrays))
                found.update(v for v in node.outputs if self.width(v) <= room)
        return found

    @functools.cached_property
    def needs_grad(self) -> set[int]:
        """The values that a gradient may flow through."""
        program = self.program

        def floats(node: Node) -> list[int]:
            flows = not node.is_a(Op.STOP_GRADIENT)
            return [v for v in node.outputs if flows and is_float(program.avals[v])]

        seeds = (program.inputs[i] for i in self.grad_inputs)
        return downstream(program.nodes, seeds, floats) & self.behind_loss

    @functools.cached_property
    def behind_loss(self) -> set[int]:
        def operands(node: Node, found: set[int]) -> tuple[int, ...]:
            return () if node.repeatable and found.isdisjoint(node.outputs) else node.inputs

        losses = (self.program.outputs[i] for i in self.loss_outputs)
        return upstream(self.program.nodes, losses, operands)

    @functools.cached_property
    def spread(self) -> set[int]:
        """What light work makes from far less, or from nothing: masks, biases and random bits.

        Each region that reads such a value makes its own tiles of it.
        """
        program, found = self.program, set[int]()
        places = {v for v in program.given if not is_float(program.avals[v])}
        for node in filter(is_light, program.nodes):
            most = _SPREAD * min(map(self.width, node.outputs), default=0)
            operands = (v for v in self._operands(node) if v not in found)
            small = (self.width(v) <= most or (v in places and self._is_flat(v)) for v in operands)
            if all(small) or self._repeats_a_mask(node):
                found.update(node.outputs)
        return found

    def spreading(self, values: Iterable[int]) -> list[Node]:
        """The nodes that make those of `values` which are spread."""
        nodes: set[Node] = set()
        waiting = list(values)
        while waiting:
            if (v := waiting.pop()) in self.spread and self.makers[v] not in nodes:
                nodes.add(self.makers[v])
                waiting += self.makers[v].inputs
        return self.ordered(nodes)

    def handed_on(self, nodes: Collection[Node]) -> list[int]:
        """The results of `nodes` that something else reads."""
        return [
            v
            for node in self.ordered(nodes)
            for v in node.outputs
            if v in self.program.outputs or any(n not in nodes for n in self.readers[v])
        ]

    def bodies(self, node: Node) -> Iterator["Graph"]:
        """Those of a node that can be built again around other bodies."""
        if not is_open(node):
            return
        wiring = nesting.wiring(node)
        losses = [i for i, v in enumerate(node.outputs) if v in self.behind_loss]
        for body, places in zip(node.bodies, wiring.operands, strict=True):
            operands = [(i, node.inputs[p], p in wiring.carries) for i, p in enumerate(places)]
            varies = any(v in self.needs_grad for v in node.inputs)
            yield Graph(
                body,
                [i for i, v, carried in operands if v in self.weights and not carried],
                [i for i, v, carried in operands if v in self.needs_grad or (carried and varies)],
                [*range(len(wiring.carries)), *losses],
            )

    def _repeats_a_mask(self, node: Node) -> bool:
        """Whether it copies booleans for each of a few heads, which hides that all are alike."""
        if not node.is_a(Op.BROADCAST) or self.program.avals[node.outputs[0]].dtype != bool:
            return False
        return self.width(node.outputs[0]) > self.width(node.inputs[0])

    def _is_flat(self, v: int) -> bool:
        return self.width(v) in self.program.shape(v)

    def _operands(self, node: Node) -> list[int]:
        return [v for v in node.inputs if v not in self.program.literals or self.width(v) > 1]


def is_light(node: Node) -> bool:
    return node.is_a(*_LIGHT) and not node.has_effects


def is_open(node: Node) -> bool:
    """Whether regions inside it may be tiled. A custom derivative is the user's own tiling."""
    loops = nesting.is_control_flow(node) and not node.is_a(Op.WHILE)
    return (loops or node.is_a(Op.CALL, Op.CHECKPOINT)) and node.repeatable


def matmuls_in(nodes: Iterable[Node]) -> int:
    return sum(inner.is_a(Op.MATMUL) for node in nodes for inner in node.walk())


def up_to(program: Program, v: int) -> Program:
    """The part of a program that makes `v`, with all of its inputs."""
    nodes = tuple(leading_to(program.nodes, [v]))
    return dataclasses.replace(program, outputs=(v,), nodes=nodes, calls={})
