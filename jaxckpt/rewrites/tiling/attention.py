"""Recognises attention in a traced region, however the model's author wrote it.

Attention's scores grow with the square of the length, and a loop over one axis cannot cut the keys,
because the softmax mixes them. This module looks for a softmax after which the region only takes a
weighted sum over the softmax's own axis. It splits the region there into the `scores` before the
softmax and the `mix` after it, and both of those can be cut along queries and keys at once.
"""

import contextlib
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
from jaxckpt.rewrites.tiling.cuts import NotTileable, Slots, follow, input_states
from jaxckpt.rewrites.tiling.masks.score_ops import ScoreOps
from jaxckpt.rewrites.tiling.masks.terms import KEYS
from jaxckpt.rewrites.tiling.masks.visibility import Visibility
from jaxckpt.rewrites.tiling.regions import Region
from jaxckpt.rewrites.tiling.sequence import ShardedSequence
from jaxckpt.types import Value

# Takes the first query's place, a tile of keys and the block's inputs, and returns the one result.
Block = Callable[[Value, Tile, Sequence[Value]], Value]


@dataclasses.dataclass(frozen=True)
class Grid:
    """A program with its analyses along the queries and along the keys, to cut it along both."""

    queries: Axes
    keys: Axes

    @property
    def program(self) -> Program:
        return self.queries.program

    @property
    def states(self) -> list[tuple[State, State]]:
        """Returns how each input is cut along the queries and along the keys."""
        return list(zip(input_states(self.queries), input_states(self.keys), strict=True))

    def block(self, first: Tile) -> Block:
        """Returns a function that runs the program on some keys, and on queries like the `first`.

        It traces the program for a tile of queries, and analyses that trace again along the keys.
        """
        program = self.program

        def of_queries(start: Value, *parts: Value) -> list[Value]:
            return run_tile(self.queries, dataclasses.replace(first, start=start), parts)

        def cut(*whole: Value) -> list[Value]:
            return list(map(first.cut, whole, input_states(self.queries)))

        cutting = trace(cut, *(program.avals[v] for v in program.inputs))
        tiled = trace(of_queries, np.int32(0), *(cutting.avals[v] for v in cutting.outputs))
        axes = analyse(tiled, [None, *input_states(self.keys)], self.keys.length)
        if axes.unknown or list(axes.wanted) != list(self.keys.wanted):
            raise NotTileable("its queries and keys cannot be cut at once")
        return lambda start, keys, parts: run_tile(axes, keys, [start, *parts])[0]


@dataclasses.dataclass(frozen=True, eq=False)
class Attention:
    """A region that computes `mix(softmax(scores(...)), ...)`, with `mix` linear in the weights.

    Attributes:
        scores: The program before the softmax.
        mix: The program after the softmax, whose first input is the weights.
        dims: The dimensions of the scores that run along the queries and along the keys.
        rows: Maps each dimension of the scores that is longer than 1, other than the keys', to its
            dimension in the result.
        sources: The region's values behind the inputs of `scores`, followed by those behind the
            other inputs of `mix`.
        needs_grad: The values in `scores` that a gradient flows through.
        sequence: The sharding of the queries or the keys, if they have one. The shardings in both
            programs then leave its mesh axes out.
    """

    scores: Grid
    mix: Grid
    dims: tuple[int, int]
    rows: dict[int, int]
    sources: tuple[int, ...]
    needs_grad: Collection[int]
    sequence: ShardedSequence | None = None

    @functools.cached_property
    def score_ops(self) -> ScoreOps:
        """Returns the scale, soft cap, biases and masks that are applied to the scores."""
        return ScoreOps((self.scores.queries, self.scores.keys), self.dims, self.needs_grad)

    @functools.cached_property
    def visibility(self) -> Visibility:
        """Returns the conditions that are sure to hide keys, which let blocks be skipped."""
        hiding = [factor for factor in self.score_ops.hiding if KEYS in factor.term.axes]
        return Visibility.of(hiding, self.lengths)

    @property
    def skips(self) -> bool:
        """Returns whether some mask is sure to hide keys, so that blocks may be skipped."""
        return any(KEYS in factor.term.axes for factor in self.score_ops.hiding)

    def with_mix(self, mix: Program) -> "Attention":
        """Returns the same attention with another program of the same inputs after the softmax."""
        grid = Grid(*(follow(mix, mix.inputs[0], dim) for dim in self.dims))
        other = dataclasses.replace(self, mix=grid, rows=dict(_rows(mix, self.dims[1])))
        vars(other).update(score_ops=self.score_ops, visibility=self.visibility)
        return other

    @functools.cached_property
    def drops_weights(self) -> bool:
        """Returns whether the mix selects among the weights, and so may discard NaN ones."""
        return any(node.is_a(Op.SELECT) for node in _weighing(self.mix.program))

    @property
    def may_score_minus_infinity(self) -> bool:
        """Returns whether a mask or a bias could leave a query with no finite score."""
        ops = self.score_ops
        fills = (mask.fills or {-np.inf} for mask in ops.masks)
        return any(-np.inf in x for x in fills) or bool(ops.biases or ops.unsupported)

    @functools.cached_property
    def slots(self) -> Slots:
        """Groups the inputs that are one array, cut in one way, so that it is passed once."""
        return Slots.of(list(zip(self.sources, self._states, strict=True)))

    @property
    def operands(self) -> list[int]:
        """Returns the region's value for each slot."""
        return [self.sources[i] for i in self.slots.first]

    @property
    def states(self) -> list[tuple[State, State]]:
        """Returns how each operand is cut along the queries and along the keys."""
        return [self._states[i] for i in self.slots.first]

    @property
    def lengths(self) -> tuple[int, int]:
        """Returns the numbers of queries and of keys."""
        return self.scores.queries.length, self.scores.keys.length

    @property
    def result_rows(self) -> Mapped:
        """Returns where the queries' axis lies in the result."""
        return Mapped(self.rows[self.dims[0]])

    def inputs(self, slots: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        """Maps the operands to the inputs of `scores`, and to those of `mix` after the weights."""
        given, count = [slots[i] for i in self.slots.of_input], len(self.scores.states)
        return given[:count], given[count:]

    def cut(self, tile: Tile, operands: Sequence[Value], axis: int) -> list[Value]:
        """Cuts each of the operands to a tile along `axis`, which is `QUERIES` or `KEYS`."""
        return [tile.cut(x, s[axis]) for x, s in zip(operands, self.states, strict=True)]

    @functools.cached_property
    def _states(self) -> list[tuple[State, State]]:
        return [*self.scores.states, *self.mix.states[1:]]


def attention_in(region: Region) -> Attention | None:
    """Returns the region as attention around its last suitable softmax, or None if it has none."""
    whole = region.excerpt().program
    if len(region.outputs) != 1 or not all(map(has_linear_rule, whole.walk())):
        return None
    for weights, softmax in reversed(softmaxes_in(whole).items()):
        if len(softmax.axes) == 1 and not softmax.transposes:
            logits = unshifted(whole, softmax)
            if any(logits in node.outputs for node in whole.nodes):
                with contextlib.suppress(NotTileable):
                    return _split_at_softmax(region, logits, weights, *softmax.axes)
    return None


def _split_at_softmax(region: Region, logits: int, weights: int, keys: int) -> Attention:
    """Splits a region at the softmax from `logits` to `weights` over the dimension `keys`.

    Raises:
        NotTileable: The two halves cannot run in blocks.
    """
    scores, mix = region.excerpt([logits]), region.excerpt(first=[weights])
    rows = dict(_rows(mix.program, keys))
    if sequence := _sharded_sequence(region, scores.program, rows, keys):
        scores, mix = (x._replace(program=sequence.unsharded(x.program)) for x in (scores, mix))
    scores_by_key = follow(scores.program, logits, keys)
    mix_by_key = follow(mix.program, weights, keys)
    is_sum = list(mix_by_key.wanted) == [SUM] and is_linear(mix.program, [0])
    if not (is_sum and all(map(_is_plain, _weighing(mix.program)))):
        raise NotTileable("its result is no plain weighted sum over the keys")
    queries = _queries(scores.program, rows, scores_by_key)
    first = Grid(follow(scores.program, logits, queries), scores_by_key)
    second = Grid(follow(mix.program, weights, queries), mix_by_key)
    sources, outer = (*scores.operands, *mix.operands[1:]), region.graph.needs_grad
    given = zip(scores.program.inputs, scores.operands, strict=True)
    needs_grad = outer | {v for v, source in given if source in outer}
    return Attention(first, second, (queries, keys), rows, sources, needs_grad, sequence)


def _sharded_sequence(
    region: Region, scores: Program, rows: dict[int, int], keys: int
) -> ShardedSequence | None:
    """Returns how the queries and the keys are sharded, if either are."""
    if not scores.splits:
        return None
    whole, (logits,) = dataclasses.replace(scores, splits={}), scores.outputs
    queries = _queries(whole, rows, follow(whole, logits, keys))
    return ShardedSequence.of(region, logits, (queries, keys))


def resembles_attention(region: Region) -> bool:
    """Returns whether exponentials of a matmul's result are summed, and read by another matmul.

    The test is loose. It only decides whether the plan explains why no fused kernel runs a region.
    """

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
    """Returns the nodes that the weights pass through, including nested ones."""
    reached = downstream(mix.nodes, mix.inputs[:1])
    return [inner for node in mix.nodes if reached & {*node.inputs} for inner in node.walk()]


def _is_plain(node: Node) -> bool:
    """Returns whether a node has its true gradient, and treats weights of any scale alike.

    Blocks need both, as they mix the weights before dividing them by their sum.
    """
    if node.is_a(Op.CUSTOM_DERIVATIVE):
        return params.is_jax_function(node) or params.is_our_function(node)
    return not (node.is_a(Op.MARK) or params.casts_below_16_bits(node))


def _rows(mix: Program, keys: int) -> Iterator[tuple[int, int]]:
    """Yields the items of `Attention.rows`, for weights whose dimension `keys` is summed."""
    others: list[State] = [None] * (len(mix.inputs) - 1)
    for dim, length in enumerate(mix.shape(mix.inputs[0])):
        if dim != keys and length > 1:
            axes = analyse(mix, [Mapped(dim), *others], length, read_rules=False)
            (state,) = axes.wanted
            is_kept = isinstance(state, Mapped) and not axes.unknown
            if not is_kept or mix.shape(mix.outputs[0])[state.dim] != length:  # type: ignore[union-attr]
                raise NotTileable("its result does not keep the rows of the scores apart")
            yield dim, state.dim  # type: ignore[union-attr]


def _queries(scores: Program, rows: dict[int, int], keys: Axes) -> int:
    """Picks the queries' dimension: the longest that the keys lack, or else the longest of all."""
    logits = scores.outputs[0]

    def merit(dim: int) -> tuple[bool, int, int]:
        try:
            pairs = Grid(follow(scores, logits, dim), keys).states
        except NotTileable:
            return False, 0, dim
        return any(k and not q for q, k in pairs), scores.shape(logits)[dim], dim

    if not rows:
        raise NotTileable("it has one query")
    return max(rows, key=merit)
