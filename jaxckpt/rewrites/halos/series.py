"""Joins sweeps that end in sums into a series, which has one copy of the layers for all of them.

Each normalisation adds a sweep that repeats the layers before it. As loops of their own, the sweeps
make code that grows with their number squared, and takes dozens of plain compiles. A series has a
level for each sweep, with only the nodes that it adds, and each pass stops at its own level.

The work between two sweeps, such as turning sums into a variance, is small, and each tile does it.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from jaxckpt.ir.axes.analysis import has_linear_rule
from jaxckpt.ir.flow import downstream, needed
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node
from jaxckpt.ir.windows import Reach
from jaxckpt.rewrites.halos.sweeps import Halos, Held, Sweep

# Fewer sweeps run apart, where the early ones have narrower halos and nothing branches.
_SHORTEST = 4


class Task(NamedTuple):
    """A node that runs on a tile's stretch, or on whole values if it has no `reach`."""

    node: Node
    reach: Reach | None

    @property
    def reads(self) -> list[Held]:
        cut = self.reach.link.operands if self.reach else {}
        return [(v, i in cut) for i, v in enumerate(self.node.inputs)]

    @property
    def makes(self) -> list[Held]:
        return [(v, self.reach is not None) for v in self.node.outputs]


class Level(NamedTuple):
    """The tasks that one sweep adds: those `shared` with later sweeps, and its `own`."""

    shared: Sequence[Task]
    own: Sequence[Task]
    ends: Sequence[int]


@dataclasses.dataclass(frozen=True, eq=False)
class Series(Sweep):
    """Several sweeps as one, whose tiles have the halos that all of them need.

    Attributes:
        sweeps: The sweeps, in order.
        between: For each sweep, the nodes that make its whole inputs from the ends before it.
    """

    sweeps: Sequence[Sweep]
    between: Sequence[Sequence[Node]]

    @functools.cached_property
    def levels(self) -> list[Level]:
        """The level of each sweep."""
        tasks = [
            [*(Task(x, None) for x in nodes), *(Task(x.node, x) for x in sweep.reaches)]
            for sweep, nodes in zip(self.sweeps, self.between, strict=True)
        ]
        levels, done = [], set[Task]()
        for i, sweep in enumerate(self.sweeps):
            new, later = [x for x in tasks[i] if x not in done], set().union(*tasks[i + 1 :])
            shared, own = [x for x in new if x in later], [x for x in new if x not in later]
            levels.append(Level(shared, own, sweep.ends))
            done.update(shared)
        return levels

    @functools.cached_property
    def tasks(self) -> list[Task]:
        """The tasks of all levels, in order."""
        return [task for level in self.levels for task in (*level.shared, *level.own)]

    @functools.cached_property
    def inputs(self) -> list[Held]:
        """Each value that it reads and does not make."""
        return [x for x in inputs_of(self.tasks) if x[0] not in self.ends]

    def passes(self, count: int) -> list[Halos]:
        joint, passes = self.halos(count), []
        for sweep in self.sweeps:
            own = {v for x in sweep.reaches for v in (*x.node.inputs, *x.node.outputs)}
            held = {v: span for v, span in joint.held.items() if v in own}
            passes.append(Halos(sweep, count, held, joint.made))
        return passes


def inputs_of(tasks: Sequence[Task]) -> list[Held]:
    """Lists what the tasks read and do not make."""
    made = {x for task in tasks for x in task.makes}
    return list(dict.fromkeys(x for task in tasks for x in task.reads if x not in made))


def with_series(sweeps: Sequence[Sweep]) -> list[Sweep]:
    """Returns the sweeps with a `Series` in place of each long run that can be one."""
    runs: list[list[tuple[Sweep, list[Node]]]] = []
    for sweep in sweeps:
        between = _between([x for x, _ in runs[-1]], sweep) if runs else None
        if between is None:
            runs.append([])
        runs[-1].append((sweep, between or []))
    joined = (
        [_series(*zip(*run, strict=True))] if len(run) >= _SHORTEST else [x for x, _ in run]
        for run in runs
    )
    return list(itertools.chain(*joined))


def _series(sweeps: Sequence[Sweep], between: Sequence[Sequence[Node]]) -> Series:
    network, used = sweeps[0].network, {x for sweep in sweeps for x in sweep.reaches}
    reaches = [x for x in network.reaches.values() if x in used]
    return Series(network, reaches, [v for x in sweeps for v in x.ends], sweeps, between)


def _between(earlier: Sequence[Sweep], sweep: Sweep) -> list[Node] | None:
    """Lists the nodes from the `earlier` ends to a sweep's inputs, if it can join their series."""
    network, graph = sweep.network, sweep.network.graph
    ends = {v for x in earlier for v in x.ends}
    if not all(map(network.is_sum, (*ends, *sweep.ends))):
        return None
    after = downstream(graph.program.nodes, ends)
    if any(is_cut and v in after for v, is_cut in sweep.inputs):
        return None
    made = after - ends

    def is_between(node: Node, found: set[int]) -> bool:
        return any(v in found and v in made for v in node.outputs)

    def fits_a_tile(node: Node) -> bool:
        # Each tile has only a part of the cotangent, so a custom rule must be linear.
        is_plain = has_linear_rule(node) if node.is_a(Op.CUSTOM_DERIVATIVE) else not node.bodies
        widths = map(graph.width, {*node.inputs, *node.outputs} - graph.weights)
        is_small = max(widths) * network.length(network.largest) <= graph.width(network.largest)
        return is_plain and is_small and not node.has_effects

    nodes, _ = needed(graph.program.nodes, (v for v, _ in sweep.inputs), is_between)
    return nodes if all(map(fits_a_tile, nodes)) else None
