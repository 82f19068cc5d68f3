"""Parts a network into sweeps over its tiles, and finds the halo that each value needs.

A normalisation cannot go on until its statistics are summed over all tiles. So each end of the
network belongs to the first sweep after all those that it depends on. A sweep starts again from
what is whole, and so no large value is stored between two.

A tile at a border moves inward, and holds only positions that exist. Each window pads its own
operand there. So every layer sees its true padding, and no tile computes a value that the whole
program does not, such as the logarithm of a padded zero. Only in the network's ring does a tile go
on past a border, to the positions at the other one.
"""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence

from jax import lax

from jaxckpt.ir.combining import is_extreme
from jaxckpt.ir.flow import upstream
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, is_float
from jaxckpt.ir.spans import Span
from jaxckpt.ir.windows import Reach
from jaxckpt.rewrites.halos.network import Network
from jaxckpt.types import Value

# A value's number, and whether a tile holds a stretch of it rather than all of it.
Held = tuple[int, bool]


@dataclasses.dataclass(frozen=True, eq=False)
class Sweep:
    """The nodes that one loop over the tiles runs, in order, to make the whole values `ends`."""

    network: Network
    reaches: Sequence[Reach]
    ends: Sequence[int]

    @functools.cached_property
    def inputs(self) -> list[Held]:
        """Each whole value that it reads, and whether it reads a stretch of that or all of it."""
        made = {v for reach in self.reaches for v in reach.node.outputs}
        reads = (
            (v, i in reach.link.operands)
            for reach in self.reaches
            for i, v in enumerate(reach.node.inputs)
        )
        return [(v, is_cut) for v, is_cut in dict.fromkeys(reads) if not (is_cut and v in made)]

    def passes(self, count: int) -> list["Halos"]:
        """Lists its passes over `count` tiles, of which a plain sweep has one."""
        return [self.halos(count)]

    def halos(self, count: int) -> "Halos":
        """Works back from the ends to what each of `count` tiles must hold of every value."""
        network, reads = self.network, defaultdict[int, list[Span]](list)
        if self.ends[0] in network.edges:  # It is short already, and a loop has two tiles at least.
            count = 2
        for v in self.ends:
            if not network.is_sum(v):
                reads[v].append(Span.shares(network.length(v), count))
        held, made = dict[int, Span](), dict[Node, Span]()
        ring_reads = defaultdict[int, list[Span]](list)

        def to_hold(values: Sequence[int]) -> Span:
            inside = [x for v in values for x in reads[v]]
            spans = [Span.covering(inside, network.length(values[0]))] if inside else []
            return Span.around([*spans, *(x for v in values for x in ring_reads[v])])

        for reach in reversed(self.reaches):
            node = reach.node
            if reach.link.reduced:
                made[node] = Span.shares(reach.length, count)
            else:
                span = to_hold(node.outputs)
                held |= dict.fromkeys(node.outputs, span)
                made[node] = reach.made(span)
            own_reads = ring_reads if node in network.ring.reaches else reads
            for i in reach.link.operands:
                own_reads[node.inputs[i]].append(reach.read(made[node], i))
        held |= {v: to_hold([v]) for v, cut in self.inputs if cut}
        return Halos(self, count, held, made)


@dataclasses.dataclass(frozen=True, eq=False)
class Halos:
    """A sweep in `count` tiles.

    Attributes:
        held: What the tiles hold of each value. It lies past a border only in the ring.
        made: What each node computes or sums over, which a transposed convolution may round up.
    """

    sweep: Sweep
    count: int
    held: dict[int, Span]
    made: dict[Node, Span]

    def width(self, v: int) -> int:
        """Returns the elements of a value in one tile."""
        network = self.sweep.network
        return network.graph.width(v) // network.length(v) * self.held[v].size

    def cut(self, v: int, whole: Value, index: Value) -> Value:
        """Returns the stretch of a whole value that tile `index` holds."""
        dim = self.sweep.network.dims[v]

        def piece(span: Span) -> Value:
            return lax.dynamic_slice_in_dim(whole, span.start(index), span.size, dim)

        return self.held[v].wound(piece, self._period(v), dim, index)

    def added(self, v: int, total: Value, part: Value, index: Value) -> Value:
        """Adds the cotangent of the stretch that tile `index` holds to that of the whole value."""
        dim, held, part = self.sweep.network.dims[v], self.held[v], part.astype(total.dtype)
        for span, unwound in held.laps(self._period(v)):
            start = span.start(index)
            old = lax.dynamic_slice_in_dim(total, start, span.size, dim)
            new = old + held.take(part, dim, unwound, index)
            total = lax.dynamic_update_slice_in_dim(total, new, start, dim)
        return total

    def run(self, reach: Reach, values: Mapping[Held, Value], index: Value) -> dict[Held, Value]:
        """Runs one node on the `values` of tile `index`, and returns its results."""
        node, link, network = reach.node, reach.link, self.sweep.network
        made, dims = self.made[node], network.dims
        args = [values[v, i in link.operands] for i, v in enumerate(node.inputs)]
        with node.scope():
            for i, dim in link.operands.items():
                held, wanted = self.held[node.inputs[i]], reach.read(made, i)
                length = network.length(node.inputs[i])
                if node not in network.ring.reaches and not held.is_within(length):
                    # This node must see its own padding, and not the other border.
                    inside = Span.covering([wanted], length)
                    args[i], held = held.take(args[i], dim, inside, index), inside
                args[i] = held.take(args[i], dim, wanted, index, reach.fill(args))
        return {
            (v, True): x if link.reduced else made.take(x, dims[v], self.held[v], index)
            for v, x in zip(node.outputs, reach.run(args, made, index), strict=True)
        }

    def _period(self, v: int) -> int:
        network = self.sweep.network
        return network.ring.periods.get(v, network.length(v))


def sweeps_of(network: Network) -> list[Sweep]:
    """Returns the sweeps that make all of a network's ends, in the order in which they run."""
    ends, waits = set(network.ends), defaultdict[int, int](int)
    # No tile can go on from its own part of one of these.
    apart = network.edges.union(x.outputs[0] for x, r in network.reaches.items() if r.link.reduced)
    # A value waits for so many sweeps. An end is whole one sweep later than it is in a tile.
    for node in network.graph.program.nodes:
        cut = network.reaches[node].link.operands if node in network.reaches else {}
        after = (
            waits[v] + (v in ends and (i not in cut or v in apart))
            for i, v in enumerate(node.inputs)
        )
        waits.update(dict.fromkeys(node.outputs, max(after, default=0)))
    # Each edge has a sweep to itself, or its tiles would span the whole axis.
    groups = defaultdict[tuple[int, int], list[int]](list)
    for v in network.ends:
        groups[waits[v], v if v in network.edges else -1].append(v)
    sweeps, reusable = [], ends - _compared(network)
    for (turn, _), own in sorted(groups.items()):
        whole = {v for v in reusable if waits[v] < turn} | apart.difference(own)
        wanted, reaches = set(own), []
        for node, reach in reversed(network.reaches.items()):
            if wanted.intersection(node.outputs) and not whole.issuperset(node.outputs):
                reaches.append(reach)
                wanted.update(node.inputs[i] for i in reach.link.operands)
        sweeps.append(Sweep(network, reaches[::-1], own))
    return sweeps


def _compared(network: Network) -> set[int]:
    """Returns the values whose very elements are compared, as a pool's are in an unpooling.

    Two sweeps may round differently, so the one that compares such a value makes it again.
    """

    def operands(node: Node, found: set[int]) -> list[int]:
        copies = node.is_a(Op.SELECTION, Op.CAST) or is_extreme(node)
        if node.is_a(Op.COMPARISON) or (copies and found.intersection(node.outputs)):
            return [v for v in node.inputs if is_float(network.graph.program.avals[v])]
        return []

    return upstream(list(network.reaches), (), operands)
