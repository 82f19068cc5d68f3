"""Says which stretch of its operands a node needs for a stretch of its results, and runs it there.

The axis analysis follows an axis only while each position is computed apart from the others. Here
a position may also read its neighbours, as in a convolution, a pooling, a shift or an upsampling.
Every other node is left to that analysis, one node at a time.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxckpt.ir.ahead import outside_any_trace, without_mesh
from jaxckpt.ir.axes.analysis import Axes, analyse, has_linear_rule
from jaxckpt.ir.axes.links import links_of
from jaxckpt.ir.axes.loop import vjp_at
from jaxckpt.ir.axes.states import SUM, Link, Mapped
from jaxckpt.ir.axes.tiles import Tile, run_tile
from jaxckpt.ir.evaluate import run
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program, is_float, trace
from jaxckpt.ir.spans import Span, only_own
from jaxckpt.ir.splice import excerpt
from jaxckpt.types import Value

_POOLS = ("reduce_window_sum", "reduce_window_max", "reduce_window_min")
# A slice that keeps this share of an axis is a shift.
_SHIFT = 3 / 4


@dataclasses.dataclass(frozen=True, eq=False)
class Reach:
    """The way in which a node runs on a stretch of one axis.

    Attributes:
        link: The dimension along which each operand and result has the axis. Other operands are
            read whole. If no result has the axis, the node sums over it.
        length: The length of the axis in the results, or of the one that is summed.
    """

    node: Node
    link: Link
    length: int

    @property
    def mixes(self) -> bool:
        """Whether a position of the result is made from several of an operand."""
        return False

    def made(self, wanted: Span) -> Span:
        """Returns the span that the node computes in order to give `wanted`."""
        return wanted

    def read(self, made: Span, position: int) -> Span:
        """Returns the span that it reads of the operand at `position`."""
        return made

    def fill(self, args: Sequence[Value]) -> Value:
        """Returns what it reads past an operand's borders."""
        return 0

    def period(self, operands: int, program: Program) -> int:
        """Returns the period of its results, given that of its operands.

        It is 0 if the node cannot run on a span that goes on past a border.
        """
        return 0

    def run(self, args: Sequence[Value], made: Span, index: Value) -> list[Value]:
        """Runs the node in tile `index`, on operands that hold the spans which it reads."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True, eq=False)
class _Apart(Reach):
    """A node that computes each position apart from the others, or sums over them."""

    axes: Axes

    def period(self, operands: int, program: Program) -> int:
        if not self.link.operands and not self.node.is_a(Op.BROADCAST):
            return self.length if len(self.node.outputs) == 1 else 0
        return 0 if self._may_be_placed and self._reads_its_place() else operands

    def run(self, args: Sequence[Value], made: Span, index: Value) -> list[Value]:
        args = list(args)
        for i, dim in self.link.operands.items() if self.link.reduced else ():
            args[i] = only_own(args[i], dim, self.length, len(made.starts), index)

        def on(span: Span) -> list[Value]:
            start = span.start(index) if self._may_be_placed else 0
            return run_tile(self.axes, Tile(self.length, span.size, 1, start), args)

        if self.link.operands or not self._may_be_placed or made.is_within(self.length):
            return on(made)
        return [made.wound(lambda span: on(span)[0], self.length, self.link.results[0], index)]

    @property
    def _may_be_placed(self) -> bool:
        """Only positions, draws, groups of rows and custom rules depend on the tile's place."""
        is_source = not (self.link.operands or self.node.is_a(Op.BROADCAST))
        return bool(self.node.bodies) or is_source or self.node.is_a(Op.RAGGED_DOT)

    def _reads_its_place(self) -> bool:
        """Traces the node and its gradient on a tile, and tells whether they use its start."""
        program = self.axes.program
        avals = [program.avals[v] for v in program.inputs]
        for i, dim in self.link.operands.items():
            avals[i] = avals[i].update(shape=_with(avals[i].shape, dim, 1))

        def both_passes(start: Value, *args: Value) -> list[Value]:
            tile = Tile(self.length, 1, 1, start)
            floats = [i for i, v in enumerate(program.outputs) if is_float(program.avals[v])]
            wrt = [i for i, aval in enumerate(avals) if is_float(aval)]
            results, pullback = vjp_at(lambda xs: run_tile(self.axes, tile, xs), args, wrt, floats)
            return [*results, *pullback([results[i] for i in floats]).values()]

        try:
            traced = trace(both_passes, np.int32(0), *avals, expand=True)
        except Exception:  # The user's rule may refuse operands that the loss holds constant.
            return True
        return traced.inputs[0] in traced.last_use


@dataclasses.dataclass(frozen=True, eq=False)
class _Sliding(Reach):
    """A window of `extent` that moves by `stride` over the first operand.

    The operand's elements are first set `dilation` apart, behind `low` elements of padding. A
    slice and a `pad` are windows of one element. `slot` is the axis's place in the parameters.
    """

    slot: int
    extent: int
    stride: int
    low: int
    dilation: int

    @property
    def mixes(self) -> bool:
        return self.extent > 1

    def made(self, wanted: Span) -> Span:
        # All tiles share one padding, so each must start as far before an element as the others.
        period = self.dilation // math.gcd(self.stride, self.dilation)
        made = wanted.aligned(period) if np.ptp(wanted.starts % period) else wanted
        return Span(made.starts, max(made.size, period + 1)) if self.dilation > 1 else made

    def read(self, made: Span, position: int) -> Span:
        first, (low, high) = made.starts * self.stride - self.low, self._padding(made)
        size = (self._covered(made) - low - high - 1) // self.dilation + 1
        return Span((first + low) // self.dilation, size)

    def fill(self, args: Sequence[Value]) -> Value:
        name, dtype = self.node.name, args[0].dtype
        if name == "pad":
            return args[1]
        if name not in _POOLS[1:]:
            return 0
        is_max = name == "reduce_window_max"
        if jnp.issubdtype(dtype, jnp.integer):
            return np.array(np.iinfo(dtype).min if is_max else np.iinfo(dtype).max, dtype)
        return not is_max if dtype == np.bool_ else -np.inf if is_max else np.inf

    def period(self, operands: int, program: Program) -> int:
        # The first and the last window may reach into holes, but to no element past a border.
        last = (self.length - 1) * self.stride + self.extent - 1 - self.low
        length = program.shape(self.node.inputs[0])[self.link.operands[0]]
        if self.low >= self.dilation or last >= length * self.dilation:
            return 0
        return math.lcm(operands * self.dilation, self.stride) // self.stride

    def run(self, args: Sequence[Value], made: Span, index: Value) -> list[Value]:
        edits: dict[str, object] = {"padding": self._padding(made)}
        if self.node.name == "pad":
            edits = {"padding_config": (*self._padding(made), self.dilation - 1)}
        elif self.node.name == "slice":
            edits = {"start_indices": 0, "limit_indices": self._covered(made)}
        changes = {key: _with(self.node.params[key], self.slot, x) for key, x in edits.items()}
        return self.node.with_changed(**changes).apply(args)

    def _covered(self, made: Span) -> int:
        return (made.size - 1) * self.stride + self.extent

    def _padding(self, made: Span) -> tuple[int, int]:
        """Returns the holes before the first element that a tile reads, and after the last."""
        low = (self.low - int(made.starts[0]) * self.stride) % self.dilation
        return low, (self._covered(made) - low - 1) % self.dilation


@dataclasses.dataclass(frozen=True, eq=False)
class _Regrouping(Reach):
    """A reshape that makes `merged` positions of each one, or one of each `split`."""

    merged: int
    split: int

    def made(self, wanted: Span) -> Span:
        made = wanted.aligned(self.merged)
        return Span(made.starts, made.size + -made.size % self.merged)

    def read(self, made: Span, position: int) -> Span:
        return Span(made.starts // self.merged * self.split, made.size // self.merged * self.split)

    def period(self, operands: int, program: Program) -> int:
        return math.lcm(operands, self.split) // self.split * self.merged

    def run(self, args: Sequence[Value], made: Span, index: Value) -> list[Value]:
        shape = _with(self.node.params["new_sizes"], self.link.results[0], made.size)
        return self.node.with_changed(new_sizes=shape).apply(args)


@dataclasses.dataclass(frozen=True, eq=False)
class _Joining(Reach):
    """A concatenation along the axis, whose operands start at `offsets`."""

    offsets: Sequence[int]

    def read(self, made: Span, position: int) -> Span:
        return Span(made.starts - self.offsets[position], made.size)

    def run(self, args: Sequence[Value], made: Span, index: Value) -> list[Value]:
        result = args[0]
        with self.node.scope():
            places = made.positions(result.shape, self.link.results[0], index)
            for offset, x in zip(self.offsets[1:], args[1:], strict=True):
                result = lax.select(places >= offset, x, result)
        return [result]


@dataclasses.dataclass(frozen=True, eq=False)
class Wrapping(_Joining):
    """A concatenation of slices of `source` that go round it, as in a roll or periodic padding.

    It runs on operands that go on past their borders, and so any one of them holds its result.
    """

    source: int

    @property
    def slices(self) -> set[int]:
        """The operands other than `source` itself."""
        return set(self.node.inputs) - {self.source}

    def period(self, operands: int, program: Program) -> int:
        return 0 if program.shape(self.source)[self.link.results[0]] % operands else operands

    def run(self, args: Sequence[Value], made: Span, index: Value) -> list[Value]:
        return [args[0]]


@dataclasses.dataclass(frozen=True, eq=False)
class _Picking(Reach):
    """A gather of the slices at constant `places`, as in resizing to the nearest neighbour."""

    places: np.ndarray

    def read(self, made: Span, position: int) -> Span:
        picked = self.places[made.starts[:, None] + np.arange(made.size)]
        # The places come from floats, which the compiled step may round to a neighbour.
        return Span(picked.min(1) - 1, int(np.ptp(picked, axis=1).max()) + 3)

    def run(self, args: Sequence[Value], made: Span, index: Value) -> list[Value]:
        places = lax.dynamic_slice_in_dim(args[1], made.start(index), made.size)
        first = self.read(made, 0).start(index).astype(places.dtype)
        return self.node.apply([args[0], places - first])


class Overlap(NamedTuple):
    """A value of which neighbouring results read the same elements, along each of `dims`.

    Attributes:
        rows: The size of a convolution's batch, or 1 for any other window.
    """

    value: int
    dims: Sequence[int]
    rows: int = 1


def overlaps(program: Program) -> Iterator[Overlap]:
    """Yields both ends of each window that overlaps the next, and each array that is shifted."""
    shifts: dict[tuple[int, int], set[int]] = {}
    for node in program.nodes:
        if node.is_a(Op.CONVOLUTION) or node.name in _POOLS:
            found = [x for x in _sliding(node, program) if x.extent > x.stride]
            batch = node.params["dimension_numbers"][0][:1] if node.is_a(Op.CONVOLUTION) else ()
            rows = math.prod(program.shape(node.inputs[0])[d] for d in batch)
            if found and rows:
                yield Overlap(node.inputs[0], [x.link.operands[0] for x in found], rows)
                yield Overlap(node.outputs[0], [x.link.results[0] for x in found], rows)
        elif node.name == "slice" and is_float(program.avals[v := node.inputs[0]]):
            kept = zip(program.shape(node.outputs[0]), program.shape(v), strict=True)
            if all(part >= _SHIFT * whole for part, whole in kept):
                for dim, start in enumerate(node.params["start_indices"]):
                    shifts.setdefault((v, dim), set()).add(int(start))
    shifted = [key for key, starts in shifts.items() if len(starts) > 1]
    for v in dict.fromkeys(v for v, _ in shifted):
        yield Overlap(v, [dim for w, dim in shifted if w == v])


def takes_edge(reach: Reach, program: Program) -> bool:
    """Returns whether a node slices off a short stretch, as periodic or mirrored padding does."""
    if not (reach.node.name == "slice" and isinstance(reach, _Sliding) and reach.stride == 1):
        return False
    whole = program.shape(reach.node.inputs[0])[reach.link.operands[0]]
    return reach.length <= (1 - _SHIFT) * whole


def wrapping(reach: Reach, program: Program) -> Wrapping | None:
    """Returns the reach of a concatenation as a `Wrapping`, if it is one."""
    if not isinstance(reach, _Joining):
        return None
    dim, operands = reach.link.results[0], reach.node.inputs

    def origin(v: int) -> tuple[int, int]:
        """Returns the value that `v` is a plain slice of, or else `v`, and where it starts."""
        node = program.makers.get(v)
        if not node or node.name != "slice" or any(x != 1 for x in node.params["strides"] or ()):
            return v, 0
        is_plain = _with(program.shape(v), dim, 0) == _with(program.shape(node.inputs[0]), dim, 0)
        return (node.inputs[0], int(node.params["start_indices"][dim])) if is_plain else (v, 0)

    source = origin(min(operands, key=lambda v: program.shape(v)[dim]))[0]
    origins = [(v, 0) if v == source else origin(v) for v in operands]
    length = program.shape(source)[dim]
    # Of all shifts that are equal on the ring, the shortest keeps a tile's reads together.
    shift = (origins[0][1] + length // 2) % length - length // 2
    for (v, start), offset in zip(origins, reach.offsets, strict=True):
        if v != source or (start - offset - shift) % length:
            return None
    offsets = [start - shift for _, start in origins]
    return Wrapping(reach.node, reach.link, reach.length, offsets, source)


def reach_along(node: Node, program: Program, v: int, dim: int) -> Reach | None:
    """Returns how a node runs on a stretch of `dim` of its operand or result `v`, if it can."""

    def has_axis(link: Link) -> bool:
        sides = ((node.inputs, link.operands), (node.outputs, link.results))
        return any(values[i] == v and d == dim for values, dims in sides for i, d in dims.items())

    avals = [program.avals[w] for w in (*node.inputs, *node.outputs)]
    if node.has_effects or not all(getattr(x, "size", 0) for x in avals):
        return None
    if node.name == "reshape":
        return next((x for x in _regrouping(node, program) if has_axis(x.link)), None)
    if link := next(filter(has_axis, _links(node, program, v, dim)), None):
        return _apart(node, program, link, program.shape(v)[dim])
    if not isinstance(avals[0].dtype, np.dtype):  # Random keys cannot be padded.
        return None
    rules = (_sliding, _joining, _picking)
    return next((x for rule in rules for x in rule(node, program) if has_axis(x.link)), None)


def _links(node: Node, program: Program, v: int, dim: int) -> list[Link]:
    """Lists a node's exact links. For a custom derivative it guesses one, for `_apart` to check."""
    if not node.is_a(Op.CUSTOM_DERIVATIVE):
        return links_of(node, program) or []
    if not has_linear_rule(node):  # In a halo, each tile has only a part of the cotangent.
        return []

    def alike(values: Sequence[int]) -> dict[int, int]:
        shapes = enumerate(map(program.shape, values))
        return {i: dim for i, s in shapes if s[dim : dim + 1] == (program.shape(v)[dim],)}

    return [Link(operands, alike(node.outputs))] if (operands := alike(node.inputs)) else []


def _apart(node: Node, program: Program, link: Link, length: int) -> Reach | None:
    """Returns the reach of a node along a link, if the axis analysis confirms that link."""
    # A maximum's gradient is shared among its ties, which a tile cannot count.
    is_sum = link.reduced == SUM and not link.results and node.is_a(Op.SUM, Op.MATMUL)
    if not is_sum and len(link.results) < len(node.outputs):
        return None
    values = (*node.inputs, *node.outputs)
    ins, outs = (*range(len(node.inputs)),), (*range(len(node.inputs), len(values)),)
    copy = dataclasses.replace(node, inputs=ins, outputs=outs).with_bodies(node.bodies)
    alone = Program([program.avals[v] for v in values], ins, outs, {}, {}, (copy,))
    seeds = [Mapped(link.operands[i]) if i in link.operands else None for i in ins]
    wanted = [SUM if is_sum else Mapped(link.results[i]) for i in range(len(outs))]
    axes = analyse(alone, seeds, length)
    if axes.unknown or (link.operands and list(axes.wanted) != wanted):
        return None
    return _Apart(node, link, length, dataclasses.replace(axes, wanted=wanted))


def _sliding(node: Node, program: Program) -> Iterator[_Sliding]:
    """Yields the window along each dimension of a convolution, a pooling, a slice or a `pad`."""
    p, shape = node.params, program.shape(node.outputs[0])

    def window(slot: int, dims: tuple[int, int], *numbers: int) -> _Sliding:
        link = Link({0: dims[0]}, {0: dims[1]})
        return _Sliding(node, link, shape[dims[1]], slot, *map(int, numbers))

    if node.is_a(Op.CONVOLUTION):
        lhs, rhs, out = (spec[2:] for spec in p["dimension_numbers"])
        for i, dims in enumerate(zip(lhs, out, strict=True)):
            extent = (program.shape(node.inputs[1])[rhs[i]] - 1) * p["rhs_dilation"][i] + 1
            stride, low = p["window_strides"][i], p["padding"][i][0]
            yield window(i, dims, extent, stride, low, p["lhs_dilation"][i])
    for d in range(len(shape)):
        if node.name in _POOLS:
            extent = (p["window_dimensions"][d] - 1) * p["window_dilation"][d] + 1
            stride, low = p["window_strides"][d], p["padding"][d][0]
            yield window(d, (d, d), extent, stride, low, p["base_dilation"][d])
        elif node.name == "slice":
            stride = p["strides"][d] if p["strides"] else 1
            yield window(d, (d, d), 1, stride, -int(p["start_indices"][d]), 1)
        elif node.name == "pad":
            low, _, interior = p["padding_config"][d]
            yield window(d, (d, d), 1, 1, low, interior + 1)


def _regrouping(node: Node, program: Program) -> Iterator[Reach]:
    """Pairs the dimensions of a reshape that start at one offset, if one divides the other."""
    before, after = (
        {math.prod(shape[:d]): (d, n) for d, n in enumerate(shape) if n > 1}
        for shape in map(program.shape, (node.inputs[0], node.outputs[0]))
    )
    for offset in before.keys() & after.keys() if node.params["dimensions"] is None else ():
        (source, old), (dim, new) = before[offset], after[offset]
        if max(old, new) % min(old, new) == 0:
            link = Link({0: source}, {0: dim})
            yield _Regrouping(node, link, new, max(new // old, 1), max(old // new, 1))


def _joining(node: Node, program: Program) -> Iterator[Reach]:
    if node.name == "concatenate":
        dim = node.params["dimension"]
        *offsets, length = np.cumsum([0, *(program.shape(v)[dim] for v in node.inputs)]).tolist()
        link = Link(dict.fromkeys(range(len(offsets)), int(dim)), {0: dim})
        yield _Joining(node, link, length, offsets)


def _picking(node: Node, program: Program) -> Iterator[Reach]:
    """Yields the reach of a gather that takes whole slices along one axis, at constant places."""
    if not node.is_a(Op.GATHER) or program.shape(node.inputs[1])[1:] != (1,):
        return
    window, collapsed, indexed, batching, _ = node.params["dimension_numbers"]
    if batching or tuple(collapsed) != tuple(indexed):
        return
    making = excerpt(program, program.nodes, node.inputs[1:])
    used = (x for v, x in program.given.items() if v in making.program.last_use)
    is_traced = any(isinstance(x, jax.core.Tracer) for x in used)
    if making.operands or is_traced or any(n.has_effects for n in making.program.nodes):
        return
    with outside_any_trace():
        places = np.asarray(run(without_mesh(making.program), [])[0], np.int64)[:, 0]
    (dim,) = set(range(len(program.shape(node.outputs[0])))).difference(window)
    if places.min() >= 0 and places.max() < program.shape(node.inputs[0])[indexed[0]]:
        yield _Picking(node, Link({0: indexed[0]}, {0: dim}), len(places), places)


def _with(items: Sequence[object], position: int, item: object) -> tuple[object, ...]:
    return (*items[:position], item, *items[position + 1 :])
