"""Answers what the search for regions asks about a program's values.

That is which node makes and reads each, and which are weights, need a gradient or are masks that
any tile can generate for itself. Each answer is worked out once.
"""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

from jaxckpt.ir import nesting, order
from jaxckpt.ir.flow import downstream, upstream
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program, byte_size, is_float
from jaxckpt.ir.splice import leading_to

# A generated value comes from operands that have at most this share of its elements.
_SOURCE_SHARE = 1 / 4
_LIGHT = (Op.VIEW, Op.CHEAP, Op.MOVE, Op.COSTLY, Op.POINTWISE, Op.RANDOM_BITS)


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    """A program, with the roles of its inputs and outputs, each given by its position.

    Attributes:
        weight_inputs: The model's arrays, which are in memory whatever is tiled.
        grad_inputs: The inputs that a gradient is taken for.
        loss_outputs: The outputs that a gradient comes from.
    """

    program: Program
    weight_inputs: Collection[int]
    grad_inputs: Collection[int]
    loss_outputs: Collection[int]

    def on(self, program: Program) -> "Graph":
        """Returns the graph of another program that has the same inputs and outputs."""
        return self if program is self.program else dataclasses.replace(self, program=program)

    def width(self, v: int) -> int:
        """Returns the number of elements in a value, which a cast does not change."""
        return math.prod(self.program.shape(v))

    def nbytes(self, v: int) -> int:
        """Returns the bytes of a whole value, however it is sharded."""
        return byte_size(self.program.avals[v])

    @functools.cached_property
    def makers(self) -> dict[int, Node]:
        """The node that makes each value."""
        return {v: node for node in self.program.nodes for v in node.outputs}

    @functools.cached_property
    def readers(self) -> dict[int, list[Node]]:
        """The nodes that read each value."""
        found = defaultdict(list)
        for node in self.program.nodes:
            for v in dict.fromkeys(node.inputs):
                found[v].append(node)
        return found

    @functools.cached_property
    def places(self) -> dict[Node, int]:
        """The position of each node in the program."""
        return {node: i for i, node in enumerate(self.program.nodes)}

    def ordered(self, nodes: Iterable[Node]) -> list[Node]:
        """Sorts `nodes` into the program's order."""
        return sorted(nodes, key=self.places.__getitem__)

    def between(self, nodes: Collection[Node], units: Iterable[Sequence[Node]] = ()) -> set[Node]:
        """Returns the other nodes that must run after one of `nodes` and before another.

        Each of `units` lists, in order, nodes that run as one. For speed, `order.between` gets only
        the stretch of the program that `nodes` and the units which overlap them cover.
        """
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

        sources = (program.inputs[i] for i in self.grad_inputs)
        return downstream(program.nodes, sources, floats) & self.behind_loss

    def needing_grad(self, values: Iterable[int]) -> list[int]:
        """Returns the positions in `values` at which a gradient may flow."""
        return [i for i, v in enumerate(values) if v in self.needs_grad]

    @functools.cached_property
    def behind_loss(self) -> set[int]:
        """The values that the loss is computed from, perhaps through an effect."""

        def operands(node: Node, found: set[int]) -> tuple[int, ...]:
            return () if node.repeatable and found.isdisjoint(node.outputs) else node.inputs

        losses = (self.program.outputs[i] for i in self.loss_outputs)
        return upstream(self.program.nodes, losses, operands)

    @functools.cached_property
    def generated(self) -> set[int]:
        """The values that light work makes from far less: masks, biases and random bits.

        Each region that reads such a value makes its own tiles of it.
        """
        program, found = self.program, set[int]()
        # A constant vector of integers holds positions, so it counts as small at any length.
        vectors = (v for v in program.given if self.width(v) in program.shape(v))
        free = {v for v in vectors if not is_float(program.avals[v])}
        free.update(v for v in program.literals if self.width(v) <= 1)
        for node in filter(is_light, program.nodes):
            most = _SOURCE_SHARE * min(map(self.width, node.outputs), default=0)
            small = (v in found or v in free or self.width(v) <= most for v in node.inputs)
            if all(small) or self._repeats_a_mask(node):
                found.update(node.outputs)
        return found

    def generators(self, values: Iterable[int]) -> list[Node]:
        """Returns the nodes that make the generated ones among `values`, in order."""
        nodes: set[Node] = set()
        waiting = list(values)
        while waiting:
            if (v := waiting.pop()) in self.generated and self.makers[v] not in nodes:
                nodes.add(self.makers[v])
                waiting += self.makers[v].inputs
        return self.ordered(nodes)

    def handed_on(self, nodes: Collection[Node]) -> list[int]:
        """Returns the results of `nodes` that another node reads, or that are outputs."""
        return [
            v
            for node in self.ordered(nodes)
            for v in node.outputs
            if v in self.program.outputs or any(n not in nodes for n in self.readers[v])
        ]

    def bodies(self, node: Node) -> Iterator["Graph"]:
        """Yields a graph for each of the node's bodies, if regions inside it may be tiled."""
        if not is_open(node):
            return
        wiring = nesting.wiring(node)
        losses = [i for i, v in enumerate(node.outputs) if v in self.behind_loss]
        for body, places in zip(node.bodies, wiring.operands, strict=True):
            operands = [(i, node.inputs[p], p in wiring.carries) for i, p in enumerate(places)]
            # A carry changes, so it is no weight, and it may pick up any operand's gradient.
            any_grad = not self.needs_grad.isdisjoint(node.inputs)
            yield Graph(
                body,
                [i for i, v, is_carry in operands if v in self.weights and not is_carry],
                [
                    i
                    for i, v, is_carry in operands
                    if v in self.needs_grad or (is_carry and any_grad)
                ],
                [*range(len(wiring.carries)), *losses],
            )

    def _repeats_a_mask(self, node: Node) -> bool:
        """Tells whether a node copies booleans for a few heads, which hides that all are alike."""
        if not node.is_a(Op.BROADCAST) or self.program.avals[node.outputs[0]].dtype != bool:
            return False
        return self.width(node.outputs[0]) > self.width(node.inputs[0])


def is_light(node: Node) -> bool:
    """Tells whether a node is elementwise or only moves data, so that repeating it is cheap."""
    return node.is_a(*_LIGHT) and not node.has_effects


def is_open(node: Node) -> bool:
    """Tells whether regions inside a node may be tiled. A custom derivative is left as written."""
    loops = nesting.is_control_flow(node) and not node.is_a(Op.WHILE)
    return (loops or node.is_a(Op.CALL, Op.CHECKPOINT)) and node.repeatable


def matmuls_in(nodes: Iterable[Node]) -> int:
    """Counts the matmuls among `nodes` and in the programs that they call."""
    return sum(inner.is_a(Op.MATMUL) for node in nodes for inner in node.walk())


def up_to(program: Program, v: int) -> Program:
    """Returns the part of a program that makes `v`. It keeps all of the program's inputs."""
    nodes = tuple(leading_to(program.nodes, [v]))
    return dataclasses.replace(program, outputs=(v,), nodes=nodes, calls={})
