"""Parts a region at a softmax, where all that follows it is a sum over the softmax's own axis."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

from jaxckpt.ir import params
from jaxckpt.ir.axes.analysis import Axes, analyse, has_linear_rule, is_linear
from jaxckpt.ir.axes.states import SUM, Mapped, State
from jaxckpt.ir.axes.tiles import Tile, run_tile
from jaxckpt.ir.flow import downstream
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program, trace
from jaxckpt.rewrites.half.softmax import softmaxes_in, unshifted
from jaxckpt.rewrites.tiling.cuts import Obstacle, Slots, follow, input_states
from jaxckpt.rewrites.tiling.masks.path import Path, path_of
from jaxckpt.rewrites.tiling.masks.terms import KEYS
from jaxckpt.rewrites.tiling.masks.visibility import Visibility
from jaxckpt.rewrites.tiling.regions import Region
from jaxckpt.types import Value

# From a tile of queries, one of keys and the inputs, cut to both, to the one result.
Block = Callable[[Tile, Tile, Sequence[Value]], Value]


@dataclasses.dataclass(frozen=True)
class Grid:
    """A program that can be cut along the queries and along the keys."""

    queries: Axes
    keys: Axes

    @property
    def states(self) -> list[tuple[State, State]]:
        return list(zip(input_states(self.queries), input_states(self.keys), strict=True))

    def block(self, size: int) -> Block:
        """For tiles of `size` queries. Their program is cut again, along the keys."""
        program, length = self.queries.program, self.queries.length

        def of_queries(start: Value, *parts: Value) -> list[Value]:
            return run_tile(self.queries, Tile(length, size, 1, start), parts)

        def cut(*whole: Value) -> list[Value]:
            return list(map(Tile(length, size, 1, 0).cut, whole, input_states(self.queries)))

        cutting = trace(cut, *(program.avals[v] for v in program.inputs))
        tiled = trace(of_queries, np.int32(0), *(cutting.avals[v] for v in cutting.outputs))
        axes = analyse(tiled, [None, *input_states(self.keys)], self.keys.length)
        if axes.unknown or list(axes.wanted) != list(self.keys.wanted):
            raise Obstacle("its queries and keys cannot be cut at once")
        return lambda queries, keys, parts: run_tile(axes, keys, [queries.start, *parts])[0]


@dataclasses.dataclass(frozen=True, eq=False)
class Attention:
    """The region is `mix(softmax(scores(...)), ...)`, and `mix` is linear in its first input.

    Attributes:
        dims: Those of the queries and of the keys, in the scores.
        rows: For each other long dimension of the scores, its place in the result.
        sources: The values behind the inputs of `scores`, and then the other inputs of `mix`.
        needs_grad: The values in `scores` that a gradient flows through.
    """

    scores: Grid
    mix: Grid
    dims: tuple[int, int]
    rows: dict[int, int]
    sources: tuple[int, ...]
    needs_grad: Collection[int]

    @functools.cached_property
    def path(self) -> Path:
        return path_of((self.scores.queries, self.scores.keys), self.dims, self.needs_grad)

    @functools.cached_property
    def visibility(self) -> Visibility:
        """What is sure to hide keys, so that blocks can be skipped."""
        return Visibility.of([x for x in self.path.hiding if KEYS in x.term.axes], self.lengths)

    @property
    def skips(self) -> bool:
        return any(KEYS in factor.term.axes for factor in self.path.hiding)

    def with_mix(self, mix: Program) -> "Attention":
        """Returns the same attention with another program of the same inputs after the softmax."""
        grid = Grid(*(follow(mix, mix.inputs[0], dim) for dim in self.dims))
        other = dataclasses.replace(self, mix=grid, rows=dict(_rows(mix, self.dims[1])))
        vars(other).update(path=self.path, visibility=self.visibility)
        return other

    @functools.cached_property
    def drops_weights(self) -> bool:
        """Whether it may discard the NaN of a row that sees no key."""
        return any(node.is_a(Op.SELECT) for node in _weighing(self.mix.queries.program))

    @property
    def may_score_minus_infinity(self) -> bool:
        """Whether a mask or a bias could leave a query with no finite score."""
        fills = (mask.fills or {-np.inf} for mask in self.path.masks)
        return any(-np.inf in x for x in fills) or bool(self.path.biases or self.path.obstacle)

    @functools.cached_property
    def slots(self) -> Slots:
        return Slots.of(list(zip(self.sources, self._states, strict=True)))

    @property
    def operands(self) -> list[int]:
        return [self.sources[i] for i in self.slots.first]

    @property
    def states(self) -> list[tuple[State, State]]:
        """How each slot is cut along the queries, and along the keys."""
        return [self._states[i] for i in self.slots.first]

    @property
    def lengths(self) -> tuple[int, int]:
        return self.scores.queries.length, self.scores.keys.length

    @property
    def result_rows(self) -> Mapped:
        """How the result carries the queries."""
        return Mapped(self.rows[self.dims[0]])

    def inputs(self, slots: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        """Those of `scores`, and those of `mix` but its first."""
        given, count = [slots[i] for i in self.slots.of_input], len(self.scores.states)
        return given[:count], given[count:]

    @functools.cached_property
    def _states(self) -> list[tuple[State, State]]:
        return [*self.scores.states, *self.mix.states[1:]]


def attention_in(region: Region) -> Attention | None:
    whole = region.excerpt().program
    if len(region.outputs) != 1 or not all(map(has_linear_rule, whole.walk())):
        return None
    for logits, weights, keys in _softmaxes(whole):
        scores, mix = region.excerpt([logits]), region.excerpt(first=[weights])
        try:
            rows = dict(_rows(mix.program, keys))
            over_keys = follow(scores.program, logits, keys), follow(mix.program, weights, keys)
            if list(over_keys[1].wanted) != [SUM] or not is_linear(mix.program, [0]):
                continue
            if not all(map(_is_plain, _weighing(mix.program))):
                continue
            queries = _queries(scores.program, rows, over_keys[0])
            first, second = (
                Grid(follow(axes.program, v, queries), axes)
                for axes, v in zip(over_keys, (logits, weights), strict=True)
            )
            sources = (*scores.operands, *mix.operands[1:])
            given = zip(scores.program.inputs, scores.operands, strict=True)
            needs_grad = region.graph.needs_grad | {
                v for v, outer in given if outer in region.graph.needs_grad
            }
            return Attention(first, second, (queries, keys), rows, sources, needs_grad)
        except Obstacle:
            continue
    return None


def resembles_attention(region: Region) -> bool:
    """Whether exponentials of a matmul's result are summed and read by another, in whatever way."""

    def doing(op: Op, nodes: Sequence[Node]) -> list[Node]:
        return [node for node in nodes if any(inner.is_a(op) for inner in node.walk())]

    nodes = region.all_nodes
    for op in (Op.MATMUL, Op.EXP):
        found = doing(op, nodes)
        reached = downstream(nodes, (v for node in found for v in node.outputs))
        # One node may hold several of the steps, as `jax.nn.softmax` does.
        nodes = [n for n in nodes if reached & {*n.inputs} or (n in found and n.bodies)]
    return bool(doing(Op.SUM, nodes) and doing(Op.MATMUL, nodes))


def _weighing(mix: Program) -> list[Node]:
    """The nodes that the weights pass through, with those that they hold."""
    reached = downstream(mix.nodes, mix.inputs[:1])
    return [inner for node in mix.nodes if reached & {*node.inputs} for inner in node.walk()]


def _is_plain(node: Node) -> bool:
    """Whether its gradient is its true one, and it does the same to weights of any scale."""
    if node.is_a(Op.CUSTOM_DERIVATIVE):
        return params.is_jax_function(node) or params.is_our_function(node)
    return not (node.is_a(Op.MARK) or params.casts_below_16_bits(node))


def _softmaxes(program: Program) -> Iterator[tuple[int, int, int]]:
    """Yields the logits, the result and the axis of each softmax over one axis."""
    for result, softmax in reversed(softmaxes_in(program).items()):
        if len(softmax.axes) == 1 and not softmax.transposes:
            logits = unshifted(program, softmax)
            if any(logits in node.outputs for node in program.nodes):
                yield logits, result, softmax.axes[0]


def _rows(mix: Program, keys: int) -> Iterator[tuple[int, int]]:
    others: list[State] = [None] * (len(mix.inputs) - 1)
    for dim, length in enumerate(mix.shape(mix.inputs[0])):
        if dim != keys and length > 1:
            axes = analyse(mix, [Mapped(dim), *others], length, read_rules=False)
            (state,) = axes.wanted
            is_kept = isinstance(state, Mapped) and not axes.unknown
            if not is_kept or mix.shape(mix.outputs[0])[state.dim] != length:  # type: ignore[union-attr]
                raise Obstacle("its result does not keep the rows of the scores apart")
            yield dim, state.dim  # type: ignore[union-attr]


def _queries(scores: Program, rows: dict[int, int], keys: Axes) -> int:
    """The longest axis that the keys lack, or else the longest of all."""
    logits = scores.outputs[0]

    def merit(dim: int) -> tuple[bool, int, int]:
        try:
            pairs = Grid(follow(scores, logits, dim), keys).states
        except Obstacle:
            return False, 0, dim
        return any(k and not q for q, k in pairs), scores.shape(logits)[dim], dim

    if not rows:
        raise Obstacle("it has one query")
    return max(rows, key=merit)
