"""Moves the optimizer's update of stacked weights into the backward scan, a layer at a time.

The backward pass of a scan stacks the gradients of all layers before the update reads any, which
takes as much memory as the weights do. The axis analysis says which operations of the update treat
each layer separately, and those move into the scan. Weights and moments become carries that the
loop overwrites, and sums over the layers become carries too.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from jax import lax

from jaxckpt.ir import params
from jaxckpt.ir.axes.analysis import Axes, analyse
from jaxckpt.ir.axes.loop import empty_total, joined, zero_after
from jaxckpt.ir.axes.states import Mapped, Reduced, State
from jaxckpt.ir.axes.tiles import Tile, run_tile
from jaxckpt.ir.evaluate import run
from jaxckpt.ir.flow import downstream
from jaxckpt.ir.order import waiting_for
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program, byte_size
from jaxckpt.ir.scans import Iteration, rescan, split_operands
from jaxckpt.ir.splice import Edit, excerpt, leading_to, spliced
from jaxckpt.rewrites.step.marks import backward_values, gradients_in, leaf_marked_by
from jaxckpt.types import Value

# An array of at most this share of the largest stacked gradient is small enough to exist whole.
_NEGLIGIBLE = 1 / 64
# Takes the position of a weight among the leaves, and a dimension. Returns whether its gradient
# may be sliced along that dimension.
Cuttable = Callable[[int, int], bool]


class FusedScans(NamedTuple):
    """The outcome of `fuse_into_scans`.

    Attributes:
        program: The rewritten step.
        leaves: The positions of the weights whose whole gradient never exists in it.
        reasons: The reasons why other stacked gradients are still whole, worded for the user.
        layer_bytes: The most bytes that one iteration overwrites.
    """

    program: Program
    leaves: set[int]
    reasons: list[str]
    layer_bytes: int


class _PerLayer(NamedTuple):
    """Some of the step's nodes, as a function that can run on one layer's slices.

    Attributes:
        axes: The nodes as a program, analysed along the layer axis.
        operands: The values of the step that feed the program's inputs.
        outputs: The values of the step that it computes.
    """

    axes: Axes
    operands: Sequence[int]
    outputs: Sequence[int]

    @property
    def reads(self) -> list[tuple[int, State]]:
        """Each operand, with the way in which it is sliced along the layer axis."""
        states = map(self.axes.states.get, self.axes.program.inputs)
        return list(zip(self.operands, states, strict=True))


def fuse_into_scans(program: Program, aliases: Mapping[int, int], cuttable: Cuttable) -> FusedScans:
    """Moves as much of the update as possible into each backward scan of a marked step.

    `aliases` maps the position of a result to that of the argument whose memory it takes.
    """
    backward, marks = backward_values(program), gradients_in(program)
    loops = (n for n in leading_to(program.nodes, marks) if n.scan)
    reasons: list[str] = []
    layer_bytes = 0
    # Where two loops share a weight, its gradient is complete in the later one. Each edit makes new
    # nodes, so a loop is found again by its first output.
    for first in [n.outputs[0] for n in loops if not backward.isdisjoint(n.inputs)][::-1]:
        for node in [n for n in program.nodes if n.scan and first in n.outputs]:
            loop = _BackwardScan(program, node, aliases, cuttable)
            reasons += loop.reasons
            layer_bytes = max(layer_bytes, loop.layer_bytes)
            program = spliced(program, [loop.edit()]) if loop.stacked else program
    leaves = {*marks.values()} - {*gradients_in(program).values()}
    return FusedScans(program, leaves, reasons, layer_bytes)


class _BackwardScan:
    """One scan of the backward pass, with the part of the update that can move into it.

    Attributes:
        stacked: The scan's stacked outputs that will not be built whole.
        inside: The nodes that move into the scan.
        states: How each value that those nodes read from the scan or make relates to the layer
            axis.
        outputs: The values among these that the rest of the step needs.
        reasons: Why other stacked gradients stay whole.
    """

    def __init__(
        self, program: Program, node: Node, aliases: Mapping[int, int], cuttable: Cuttable
    ) -> None:
        assert node.scan is not None
        self.program, self.node, self.scan, self._cuttable = program, node, node.scan, cuttable
        self._later = {v for later in waiting_for(program.nodes, [node]) for v in later.outputs}
        self._aliases = {program.outputs[i]: program.inputs[j] for i, j in aliases.items()}
        self.reasons: list[str] = []
        results = [v for v in node.outputs[self.scan.carry :] if v in program.last_use]
        least = _NEGLIGIBLE * max(map(self._size, results), default=0)
        self.stacked = [v for v in results if self._size(v) > least]
        # Give up on each gradient that leads to a large new array, until none does.
        while True:
            self.inside, self.states = self._movable()
            self.outputs = self._handed_on()
            large = {v for v in self.outputs if self._size(v) > least and not self._is_in_place(v)}
            stuck = large.union(v for v in self.outputs if v in self.stacked)
            if not stuck:
                break
            behind = {*stuck, *(v for n in leading_to(self.inside, stuck) for v in n.inputs)}
            self.reasons += self._reasons(stuck)
            self.stacked = [v for v in self.stacked if v not in behind]

    @property
    def layer_bytes(self) -> int:
        """The bytes of `outputs` that one iteration writes."""
        return sum(map(self._size, self.outputs)) // self.scan.length

    def edit(self) -> Edit:
        """Returns the edit that replaces the scan by one that also runs the update."""
        node, scan, program = self.node, self.scan, self.program
        consts, carry, xs = split_operands(scan, node.inputs)
        # The arguments that the scan overwrites a layer at a time.
        buffers = {self._aliases[v]: self.states[v] for v in self.outputs if self._is_in_place(v)}
        update = self._update()
        # A loop that also read the weights from the arguments would need a copy of them.
        views = self._views(buffers, xs)
        earlier = self._summaries_of(buffers)
        scanned = [v for v in xs if v not in views.outputs]
        staying = [v for v in node.outputs[scan.carry :] if v not in self.stacked]
        read = (v for v in (*update.operands, *views.operands) if v not in self.stacked)
        inputs = list(dict.fromkeys([*consts, *carry, *scanned, *read, *buffers, *earlier]))

        def loop(*args: Value) -> list[Value]:
            given = dict(zip(inputs, args, strict=True))

            def iteration(it: Iteration) -> tuple[list[Value], list[Value]]:
                tile = Tile(scan.length, size=1, shards=1, start=it.index)
                current = {
                    (self._aliases[v], self.states[v]): total
                    for v, total in zip(self.outputs, it.extra, strict=True)
                    if self._is_in_place(v)
                }

                def run_layer(part: _PerLayer, made: Mapping[int, Value]) -> list[Value]:
                    operands = [
                        made[v][None] if v in made else tile.cut(current.get((v, s), given[v]), s)
                        for v, s in part.reads
                    ]
                    return run_tile(part.axes, tile, operands, with_rules=False)

                slices = [*it.xs, *(x[0] for x in run_layer(views, {}))]
                sliced = dict(zip([*scanned, *views.outputs], slices, strict=True))
                results = run(scan.body, [*it.consts_and_carry, *(sliced[v] for v in xs)])
                made = dict(zip(node.outputs, results, strict=True))
                new = [*results[: scan.carry], *(made[v] for v in staying)], run_layer(update, made)
                # Whatever reads a layer's old values is done before any is overwritten.
                results, parts = lax.optimization_barrier(new) if buffers else new
                triples = zip(it.extra, parts, (self.states[v] for v in self.outputs), strict=True)
                first = scan.length - 1 if scan.reverse else 0
                return results, [joined(tile, *triple, first) for triple in triples]

            fixed, init, rows = ([given[v] for v in group] for group in (consts, carry, scanned))
            zero = zero_after(init)
            totals = [
                given[self._aliases[v]]
                if self._is_in_place(v)
                else empty_total(program.avals[v], self.states[v], zero)
                for v in self.outputs
            ]
            totals, _ = lax.optimization_barrier((totals, [given[v] for v in earlier]))
            end, ys, totals = rescan(scan, iteration, fixed, init, rows, extra=totals, indexed=True)
            types = (program.avals[v].dtype for v in self.outputs)
            return [*end, *ys, *map(lax.convert_element_type, totals, types)]

        return Edit([node], inputs, [*node.outputs[: scan.carry], *staying, *self.outputs], loop)

    def _movable(self) -> tuple[list[Node], dict[int, State]]:
        """Returns the nodes that can run on one layer's gradients, and the states of their values.

        A node cannot if it needs anything else that exists only after the scan.
        """
        reached = downstream(self.program.nodes, self.stacked)
        nodes = tuple(n for n in self.program.nodes if not reached.isdisjoint(n.inputs))
        part = dataclasses.replace(self.program, inputs=tuple(self.stacked), nodes=nodes)
        axes = analyse(part, [Mapped(0)] * len(self.stacked), self.scan.length, read_rules=False)
        states: dict[int, State] = dict.fromkeys(self.stacked, Mapped(0))
        inside = []
        for node, analysed in zip(nodes, axes.program.nodes, strict=True):
            match = axes.matches.get(analysed)
            ready = (isinstance(states.get(v), Mapped) for v in node.inputs if v in self._later)
            if match and all(ready) and not match.unknown and self._may_move(node, match.results):
                inside.append(node)
                states.update(zip(node.outputs, match.results, strict=True))
        return inside, states

    def _may_move(self, node: Node, results: Sequence[State]) -> bool:
        """Returns whether a node, whose results have these states, is safe to run once a layer."""
        leaf, state = leaf_marked_by(node), next(iter(results), None)
        if leaf is not None and isinstance(state, Mapped):
            return self._cuttable(leaf, state.dim)
        return not node.has_effects and all(isinstance(s, Mapped | Reduced) for s in results)

    def _handed_on(self) -> list[int]:
        """Returns the values of the moved part that other nodes read, or that the step returns."""
        inside = set(self.inside)
        read = {v for node in self.program.nodes if node not in inside for v in node.inputs}
        return [v for v in self.states if v in read or v in self.program.outputs]

    def _is_in_place(self, v: int) -> bool:
        """Returns whether each iteration can write its slice of `v` over an argument."""
        return v in self._aliases and isinstance(self.states[v], Mapped)

    def _reasons(self, stuck: Iterable[int]) -> list[str]:
        """Names the first operation that needs one of the `stuck` values whole, if there is one.

        Only values that follow from a weight's gradient count. Others belong to activations.
        """
        marked = downstream(self.program.nodes, gradients_in(self.program))
        inside, waiting = set(self.inside), marked.intersection(stuck)
        readers = (n for n in self.program.nodes if waiting.intersection(n.inputs))
        places = [f"the {params.label(n)} at {n.source}" for n in readers if n not in inside]
        return [f"{place} needs all layers of a stacked weight at once" for place in places[:1]]

    def _update(self) -> _PerLayer:
        """Returns the moved nodes, with those that prepare a layer's old state for them."""
        light = (n for n in self.program.nodes if not (n.bodies or n.is_a(Op.MATMUL)))
        others = [n for n in light if n.repeatable and self._later.isdisjoint(n.outputs)]
        wanted = [self.states[v] for v in self.outputs]
        part = self._part({*self.inside, *others}, self.outputs, wanted, self.stacked)
        runs = part.axes.demand[0]
        cut = {n.outputs for n, matches in runs.items() if any(any(m.results) for m in matches)}
        nodes = {*self.inside, *(node for node in others if node.outputs in cut)}
        return self._part(nodes, self.outputs, wanted, self.stacked)

    def _summaries_of(self, buffers: Iterable[int]) -> list[int]:
        """Returns the scalars that are computed from the old `buffers`, such as the weights' norm.

        Unless the scan waits for them, XLA copies the buffers before the scan overwrites them.
        """
        early = [n for n in self.program.nodes if self._later.isdisjoint(n.outputs)]
        arrays = downstream(early, buffers, lambda n: filter(self.program.shape, n.outputs))
        readers = (n for n in early if arrays.intersection(n.inputs))
        return [v for n in readers for v in n.outputs if v not in arrays]

    def _views(self, buffers: Iterable[int], xs: Sequence[int]) -> _PerLayer:
        """Returns those of `xs` that are `buffers`, or views, casts or transposes of them."""
        views = [n for n in self.program.nodes if n.is_a(Op.VIEW, Op.CAST, Op.TRANSPOSE)]
        found = downstream(views, buffers)
        nodes = {n for n in views if found.intersection(n.inputs)}
        outputs = [v for v in dict.fromkeys(xs) if v in found]
        return self._part(nodes, outputs, [Mapped(0)] * len(outputs), ())

    def _part(
        self, nodes: set[Node], outputs: Sequence[int], wanted: Sequence[State], cut: Sequence[int]
    ) -> _PerLayer:
        """Returns the function that computes one layer's share of `outputs` from `nodes`.

        `wanted` gives the state of each output, and `cut` lists the inputs that arrive as one
        layer.
        """
        ordered = (node for node in self.program.nodes if node in nodes)
        program, operands = excerpt(self.program, ordered, outputs, cut)
        states = [Mapped(0) if v in cut else None for v in program.inputs]
        axes = analyse(program, states, self.scan.length, read_rules=False)
        axes = dataclasses.replace(axes, wanted=wanted)
        # An input that is read in one way alone is handed over as that slice.
        needs = axes.demand[1]
        reads = ((v, needs[v]) for v in program.inputs if len(needs.get(v, ())) == 1)
        slices = {v: s for v, ways in reads for s in ways if isinstance(s, Mapped)}
        return _PerLayer(dataclasses.replace(axes, states=axes.states | slices), operands, outputs)

    def _size(self, v: int) -> int:
        return byte_size(self.program.avals[v])
