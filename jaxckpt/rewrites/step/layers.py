"""Moves what is done with a backward loop's stacked gradients into the loop, a layer at a time.

The axis analysis says which operations of the update keep layers apart. Weights and moments become
carries that the loop overwrites, and sums over the layers become carries too.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from jax import lax

from jaxckpt.ir import params
from jaxckpt.ir.axes.analysis import Axes, analyse
from jaxckpt.ir.axes.states import Mapped, Reduced, State
from jaxckpt.ir.axes.tiles import Tile, run_tile
from jaxckpt.ir.evaluate import run
from jaxckpt.ir.flow import downstream
from jaxckpt.ir.order import waiting_for
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program, byte_size
from jaxckpt.ir.splice import Edit, excerpt, leading_to, spliced
from jaxckpt.rewrites.step.marks import after_the_seed, gradients_in, leaf_marked_by
from jaxckpt.rewrites.tiling.loops import empty_total, joined, zero_after
from jaxckpt.types import PyTree, Value

# Beside a stacked gradient, one of this share or less is left for after the loop.
_SLIGHT = 1 / 64
# Whether a leaf's gradient may be cut along a dimension.
Cuttable = Callable[[int, int], bool]


class Moved(NamedTuple):
    """What `fuse_into_scans` did.

    Attributes:
        leaves: Those that have no whole gradient any more. `obstacles` say why others still do.
        layer_bytes: The most that one iteration overwrites.
    """

    program: Program
    leaves: set[int]
    obstacles: list[str]
    layer_bytes: int


class _Part(NamedTuple):
    """Nodes as a function of one layer. Its inputs stand for the step's values in `operands`."""

    axes: Axes
    operands: Sequence[int]
    outputs: Sequence[int]

    @property
    def reads(self) -> list[tuple[int, State]]:
        states = map(self.axes.states.get, self.axes.program.inputs)
        return list(zip(self.operands, states, strict=True))


def fuse_into_scans(program: Program, aliases: Mapping[int, int], cuttable: Cuttable) -> Moved:
    """`aliases` gives, for the place of a result, that of the argument whose memory it takes."""
    backward, marks = after_the_seed(program), gradients_in(program)
    loops = (n for n in leading_to(program.nodes, marks) if n.scan)
    obstacles: list[str] = []
    layer_bytes = 0
    # Where two loops share a weight, its gradient is complete in the later one.
    for first in [n.outputs[0] for n in loops if not backward.isdisjoint(n.inputs)][::-1]:
        for node in [n for n in program.nodes if n.scan and first in n.outputs]:
            loop = _Loop(program, node, aliases, cuttable)
            obstacles += loop.obstacles
            layer_bytes = max(layer_bytes, loop.layer_bytes)
            program = spliced(program, [loop.edit()]) if loop.stacked else program
    leaves = {*marks.values()} - {*gradients_in(program).values()}
    return Moved(program, leaves, obstacles, layer_bytes)


class _Loop:
    """One backward loop. The work on its `stacked` results can move into it."""

    def __init__(
        self, program: Program, node: Node, aliases: Mapping[int, int], cuttable: Cuttable
    ) -> None:
        assert node.scan is not None
        self.program, self.node, self.scan, self._cuttable = program, node, node.scan, cuttable
        self._later = {v for later in waiting_for(program.nodes, [node]) for v in later.outputs}
        self._homes = {program.outputs[i]: program.inputs[j] for i, j in aliases.items()}
        self.obstacles: list[str] = []
        results = [v for v in node.outputs[self.scan.carry :] if v in program.last_use]
        least = _SLIGHT * max(map(self._size, results), default=0)
        self.stacked = [v for v in results if self._size(v) > least]
        while True:
            self.inside, self.states = self._following()
            self.outputs = self._handed_on()
            stuck = [v for v in self.outputs if not self._has_a_place(v, least)]
            if not stuck:
                break
            behind = {*stuck, *(v for n in leading_to(self.inside, stuck) for v in n.inputs)}
            self.obstacles += self._obstacles(stuck)
            self.stacked = [v for v in self.stacked if v not in behind]

    @property
    def layer_bytes(self) -> int:
        return sum(map(self._size, self.outputs)) // self.scan.length

    def edit(self) -> Edit:
        node, scan, program = self.node, self.scan, self.program
        split = scan.consts + scan.carry
        buffers = {self._homes[v]: self.states[v] for v in self.outputs if self._is_in_place(v)}
        update = self._update()
        # A loop that also read the weights from the arguments would need a copy of them.
        views = self._views(buffers)
        own, earlier = views.outputs, self._summaries_of(buffers)
        scanned = [v for v in node.inputs[split:] if v not in own]
        staying = [v for v in node.outputs[scan.carry :] if v not in self.stacked]
        read = (v for v in (*update.operands, *views.operands) if v not in self.stacked)
        inputs = list(dict.fromkeys([*node.inputs[:split], *scanned, *read, *buffers, *earlier]))

        def loop(*args: Value) -> list[Value]:
            given = dict(zip(inputs, args, strict=True))

            def iteration(state: PyTree, row: PyTree) -> tuple[PyTree, list[Value]]:
                (carry, totals), (index, slices) = state, row
                tile = Tile(scan.length, 1, 1, index)
                current = {
                    (self._homes[v], self.states[v]): total
                    for v, total in zip(self.outputs, totals, strict=True)
                    if self._is_in_place(v)
                }

                def through(part: _Part, made: Mapping[int, Value]) -> list[Value]:
                    operands = [
                        made[v][None] if v in made else tile.cut(current.get((v, s), given[v]), s)
                        for v, s in part.reads
                    ]
                    return run_tile(part.axes, tile, operands, with_rules=False)

                slices = [*slices, *(x[0] for x in through(views, {}))]
                xs = dict(zip([*scanned, *own], slices, strict=True))
                consts = (given[v] for v in node.inputs[: scan.consts])
                results = run(scan.body, [*consts, *carry, *map(xs.get, node.inputs[split:])])
                made = dict(zip(node.outputs, results, strict=True))
                new = (results[: scan.carry], [made[v] for v in staying], through(update, made))
                # Whatever reads a layer's old values is done before any is overwritten.
                carry, ys, parts = lax.optimization_barrier(new) if buffers else new
                states = map(self.states.__getitem__, self.outputs)
                first = scan.length - 1 if scan.reverse else 0
                totals = [joined(tile, *x, first) for x in zip(totals, parts, states, strict=True)]
                return (carry, totals), ys

            carry = [given[v] for v in node.inputs[scan.consts : split]]
            zero = zero_after(carry)
            totals = [
                given[self._homes[v]]
                if self._is_in_place(v)
                else empty_total(program.avals[v], self.states[v], zero)
                for v in self.outputs
            ]
            totals, _ = lax.optimization_barrier((totals, [given[v] for v in earlier]))
            rows = lax.iota("int32", scan.length), [given[v] for v in scanned]
            (carry, totals), ys = lax.scan(
                iteration, (carry, totals), rows, scan.length, scan.reverse, scan.unroll
            )
            types = (program.avals[v].dtype for v in self.outputs)
            return [*carry, *ys, *map(lax.convert_element_type, totals, types)]

        outputs = [*node.outputs[: scan.carry], *staying, *self.outputs]
        return Edit([node], inputs, outputs, loop)

    def _following(self) -> tuple[list[Node], dict[int, State]]:
        """The nodes that need one layer's gradients and nothing later, and what they make."""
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
        leaf, state = leaf_marked_by(node), next(iter(results), None)
        if leaf is not None and isinstance(state, Mapped):
            return self._cuttable(leaf, state.dim)
        return not node.has_effects and all(isinstance(s, Mapped | Reduced) for s in results)

    def _handed_on(self) -> list[int]:
        inside = set(self.inside)
        read = {v for node in self.program.nodes if node not in inside for v in node.inputs}
        return [v for v in self.states if v in read or v in self.program.outputs]

    def _has_a_place(self, v: int, least: float) -> bool:
        """Whether a result of the loop needs no memory of its own to speak of."""
        return v not in self.stacked and (self._is_in_place(v) or self._size(v) <= least)

    def _is_in_place(self, v: int) -> bool:
        return v in self._homes and isinstance(self.states[v], Mapped)

    def _obstacles(self, stuck: Iterable[int]) -> list[str]:
        """For those that are weights' gradients. Others belong to activations."""
        marked = downstream(self.program.nodes, gradients_in(self.program))
        inside, waiting = set(self.inside), marked.intersection(stuck)
        readers = (n for n in self.program.nodes if waiting.intersection(n.inputs))
        return [
            f"the {params.label(n)} at {n.source} needs all layers of a stacked weight at once"
            for n in readers
            if n not in inside
        ][:1]

    def _update(self) -> _Part:
        """The nodes inside, and those that prepare the old state for them a layer at a time."""
        light = (n for n in self.program.nodes if not (n.bodies or n.is_a(Op.MATMUL)))
        others = [n for n in light if n.repeatable and self._later.isdisjoint(n.outputs)]
        wanted = [self.states[v] for v in self.outputs]
        part = self._part({*self.inside, *others}, self.outputs, wanted, self.stacked)
        runs = part.axes.demand[0]
        cut = {n.outputs for n, matches in runs.items() if any(any(m.results) for m in matches)}
        nodes = {*self.inside, *(node for node in others if node.outputs in cut)}
        return self._part(nodes, self.outputs, wanted, self.stacked)

    def _summaries_of(self, buffers: Iterable[int]) -> list[int]:
        """Numbers such as the old weights' norm. They cost a copy unless the loop waits."""
        arrays, found = set(buffers), []
        for node in self.program.nodes:
            if arrays.intersection(node.inputs) and self._later.isdisjoint(node.outputs):
                arrays.update(v for v in node.outputs if self.program.shape(v))
                found += [v for v in node.outputs if v not in arrays]
        return found

    def _views(self, buffers: Iterable[int]) -> _Part:
        """The loop's scanned inputs that are these arguments, perhaps in another form."""
        found, nodes = set(buffers), set()
        for node in self.program.nodes:
            if node.is_a(Op.VIEW, Op.CAST, Op.TRANSPOSE) and found.intersection(node.inputs):
                found.update(node.outputs)
                nodes.add(node)
        scanned = dict.fromkeys(self.node.inputs[self.scan.consts + self.scan.carry :])
        outputs = [v for v in scanned if v in found]
        return self._part(nodes, outputs, [Mapped(0)] * len(outputs), ())

    def _part(
        self, nodes: set[Node], outputs: Sequence[int], wanted: Sequence[State], cut: Sequence[int]
    ) -> _Part:
        ordered = (node for node in self.program.nodes if node in nodes)
        program, operands = excerpt(self.program, ordered, outputs, cut)
        seeds = [Mapped(0) if v in cut else None for v in program.inputs]
        axes = analyse(program, seeds, self.scan.length, read_rules=False)
        axes = dataclasses.replace(axes, wanted=wanted)
        # An input that is read in one way alone is handed over as that slice.
        reads = ((v, axes.demand[1].get(v, ())) for v in program.inputs)
        slices = {
            v: s for v, ways in reads for s in ways if len(ways) == 1 and isinstance(s, Mapped)
        }
        return _Part(dataclasses.replace(axes, states=axes.states | slices), operands, outputs)

    def _size(self, v: int) -> int:
        return byte_size(self.program.avals[v])
