"""Tells whether attention is two matmuls around a softmax, with nothing that a kernel lacks."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence

import jax.numpy as jnp
import numpy as np

from jaxckpt.ir import params
from jaxckpt.ir.axes.states import Mapped, State
from jaxckpt.ir.evaluate import run
from jaxckpt.ir.flow import downstream
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import MeshAxis, Node, Program, is_float
from jaxckpt.ir.splice import Excerpt, excerpt
from jaxckpt.rewrites.tiling.attention import Attention
from jaxckpt.rewrites.tiling.cuts import Obstacle, before
from jaxckpt.rewrites.tiling.fused.layout import Array, Labels
from jaxckpt.rewrites.tiling.fused.problem import BiasType, Operands, Problem
from jaxckpt.rewrites.tiling.graph import Graph, matmuls_in, up_to
from jaxckpt.rewrites.tiling.masks.terms import KEYS, LAYOUT, QUERIES, UNTRACED, Term
from jaxckpt.rewrites.tiling.masks.visibility import Visibility
from jaxckpt.types import Value

# A longer axis is no model's heads, and goes into the batch, which can be run in parts.
_MAX_HEADS = 1024
_UNUSUAL_LAYOUT = "its matmuls have other dimensions than a batch, heads, queries and keys"


@dataclasses.dataclass(frozen=True, eq=False)
class Standard:
    """`q` and `k` lie in the attention's scores, and `v` and `mixed` in its mix.

    Attributes:
        square: The layout of the arrays that a `Term` returns, as `[batch, heads, queries, keys]`.
        after: What follows `mixed`.
        dtype: The type that the operands' numbers have.
    """

    attention: Attention
    q: Array
    k: Array
    v: Array
    mixed: Array
    square: Array
    after: Excerpt
    dtype: np.dtype

    @functools.cached_property
    def core(self) -> Attention:
        """The same attention, up to `mixed`."""
        return self.attention.with_mix(up_to(self.attention.mix.queries.program, self.mixed.v))

    @functools.cached_property
    def visibility(self) -> Visibility:
        factors = [factor for mask in self.attention.path.masks for factor in mask.factors]
        if factors == self.attention.path.hiding and all(x.term.is_pairwise for x in factors):
            return self.attention.visibility
        return Visibility.of(factors, self.attention.lengths)

    @functools.cached_property
    def mesh_axes(self) -> tuple[list[MeshAxis], list[MeshAxis], list[MeshAxis]]:
        """The mesh axes that divide the batch, the queries' heads and the keys' heads."""
        program, start = self.attention.scores.queries.program, self.attention.path.start.v
        split = program.split(start)

        def dividing(labels: Labels) -> list[MeshAxis]:
            # The shards of a later label would not be slices of the joined dimension.
            return list(split[labels[0]]) if labels else []  # type: ignore[call-overload]

        batch, _, heads = map(dividing, self.q.groups[:3])
        return batch, heads, dividing(self.k.groups[2])

    @functools.cached_property
    def problem(self) -> Problem:
        """Describes one device's share."""
        path, others = self.attention.path, [x.term for x in self.visibility.others]
        (batch, queries, all_heads, depth), (_, keys, heads, width) = self.q.grouped, self.v.grouped
        shards = [math.prod(axis.size for axis in axes) for axes in self.mesh_axes]
        batch, all_heads, heads = (
            n // m for n, m in zip((batch, all_heads, heads), shards, strict=True)
        )
        problem = Problem(
            self.dtype,
            batch,
            queries,
            keys,
            heads,
            all_heads // heads,
            depth,
            width,
            scale=path.scale,
            cap=path.cap,
            band=self.visibility.band,
            bias=self._bias_type,
        )
        if any(QUERIES not in term.axes for term in others):
            problem = problem._replace(padding="any")
        if any(term.is_pairwise for term in others):
            problem = problem._replace(pairs="any" if self.visibility.has_holes else "ranges")
        return problem

    def operands(self, slots: Sequence[Value]) -> Operands:
        """Makes a kernel's operands from the attention's."""
        scores, mix = self.attention.scores.queries.program, self.attention.mix.queries.program
        for_scores, for_mix = self.attention.inputs(slots)
        q, k = (x.packed(run(up_to(scores, x.v), for_scores)[0]) for x in (self.q, self.k))
        v = self.v.packed(run(up_to(mix, self.v.v), [None, *for_mix])[0])
        x = Operands(*(array.astype(self.dtype) for array in (q, k, v)))
        if self._bias_type is None:
            return x
        terms = (
            term.whole(for_scores).astype(self._bias_type.dtype) * scale
            for term, scale in self.attention.path.biases
        )
        bias = self.square.packed_sparingly(functools.reduce(jnp.add, terms))
        return x._replace(bias=jnp.broadcast_to(bias, (*bias.shape[:3], k.shape[1])))

    def finish(self, mixed: Value, slots: Sequence[Value]) -> list[Value]:
        """Runs what the user does to the second matmul's result within the region."""
        mix, (_, for_mix) = self.attention.mix.queries.program, self.attention.inputs(slots)
        known = {self.mixed.v: mixed, **dict(zip(mix.inputs[1:], for_mix, strict=True))}
        return run(self.after.program, [known[v] for v in self.after.operands])

    @functools.cached_property
    def _bias_type(self) -> BiasType | None:
        biases = self.attention.path.biases
        if not biases:
            return None
        (term, scale), *others = biases
        is_exact = not others and math.frexp(abs(scale))[0] == 0.5 and term.dtype == self.dtype
        labels = {label for term, _ in biases for label in _labels_of(term, self.square)}
        batch, heads, queries, _ = (not labels.isdisjoint(group) for group in self.square.groups)
        return BiasType(self.dtype if is_exact else np.dtype(np.float32), (batch, heads, queries))


def standard_in(attention: Attention, graph: Graph) -> Standard:
    """Finds the matmuls and their layout in attention that lies in `graph`.

    Raises:
        Obstacle: No kernel could run it. The message is a clause about the attention.
    """
    scores, mix = attention.scores.queries.program, attention.mix.queries.program
    path = attention.path
    first, relayed = path.start.maker, _relayed(mix)
    if path.obstacle:
        raise Obstacle(path.obstacle)
    if first is None or matmuls_in(scores.nodes) != 1 or matmuls_in(mix.nodes) != 1:
        raise Obstacle("its scores or its result come from more than one matmul")
    second, side = relayed[-1]
    after = excerpt(mix, mix.nodes, mix.outputs, second.outputs)
    if not (params.matmul_dims(first) and params.matmul_dims(second)):
        raise Obstacle(_UNUSUAL_LAYOUT)
    dtype = _dtype(attention, graph, first, (second, 1 - side))
    if dtype.itemsize >= 4 and any(map(params.asks_for_precision, (first, second))):
        raise Obstacle("its matmuls ask for a higher precision than a kernel's")
    labels = [_label(state) for state in path.start.states]
    weights = _weight_labels(attention, relayed)
    long = [d for d, n in enumerate(scores.shape(path.start.v)) if n > 1]
    if sorted(labels) != long or sorted(weights.values()) != long:
        raise Obstacle(_UNUSUAL_LAYOUT)
    # The layout that a `Term` returns, before its labels are grouped.
    lengths = path.start.scores.lengths
    shape, names = (1, *lengths[2:], *lengths[:2]), [None, *labels[2:], *labels[:2]]
    square = Array(path.start.v, shape, names, [])
    terms = [factor.term for mask in path.masks for factor in mask.factors]
    if any(UNTRACED in term.axes for term in (*terms, *(bias.term for bias in path.biases))):
        raise Obstacle("its mask or bias cannot be lined up with its heads")
    masked = {label for term in terms for label in _labels_of(term, square)}
    arrays = _arrays(scores, first, mix, (second, side), weights, (labels[0], labels[1]), masked)
    batch, queries, heads, _ = arrays[0].groups
    square = square._replace(groups=[batch, heads, queries, [labels[KEYS]]])
    return Standard(attention, *arrays, square, after, dtype)


def _label(state: State) -> int:
    if not isinstance(state, Mapped) or state.inner != 1:
        raise Obstacle(_UNUSUAL_LAYOUT)
    return state.dim


def _labels_of(term: Term, square: Array) -> list[Hashable]:
    """Returns the labels that a term varies along."""
    by_axis = [*square.labels[-2:], *square.labels[1:-2]]
    return [by_axis[axis] for axis in term.axes]


def _dtype(attention: Attention, graph: Graph, first: Node, values: tuple[Node, int]) -> np.dtype:
    """Returns the operands' type. Queries and keys may have been widened just for their matmul."""
    scores, mix = attention.scores.queries.program, attention.mix.queries.program
    dtype = mix.avals[values[0].inputs[values[1]]].dtype
    outer = dict(zip(scores.inputs, attention.sources, strict=False))
    for v in first.inputs:
        program, makers = scores, attention.path.start.scores.makers
        while program.avals[v].dtype != dtype:
            if program is scores and v in outer:
                program, makers, v = graph.program, graph.makers, outer[v]
            node = makers.get(v)
            is_wider = program.avals[v].dtype.itemsize > dtype.itemsize
            if node is None or not (is_wider and node.is_a(*LAYOUT, Op.CAST)):
                raise Obstacle("its queries, keys and values have different types")
            v = node.inputs[0]
    if not jnp.issubdtype(dtype, jnp.floating) or dtype.itemsize not in (2, 4):
        raise Obstacle(f"it is in {dtype.name}")
    return dtype


def _relayed(mix: Program) -> list[tuple[Node, int]]:
    """Lists the nodes from the weights to their matmul, each with the operand that they are."""
    weighted = downstream(mix.nodes, mix.inputs[:1])
    steps, v = [], mix.inputs[0]
    while len(readers := [node for node in mix.nodes if v in node.inputs]) == 1:
        (node,) = readers
        if sum(operand in weighted for operand in node.inputs) != 1:
            break
        steps.append((node, node.inputs.index(v)))
        if node.is_a(Op.MATMUL):
            return steps
        v = node.outputs[0]
        if not (node.is_a(*LAYOUT, Op.CAST) and is_float(mix.avals[v])):
            if any(inner.is_a(Op.RANDOM_BITS) for inner in mix.walk()):
                raise Obstacle("it has dropout on its weights, which a kernel would draw otherwise")
            raise Obstacle(f"the {params.label(node)} at {node.source} changes its weights")
    raise Obstacle("it uses its weights more than once")


def _weight_labels(attention: Attention, relayed: Sequence[tuple[Node, int]]) -> dict[int, int]:
    """Follows each long dimension of the second matmul's weights back to the first's result."""
    scores, mix = attention.scores.queries.program, attention.mix.queries.program
    second, side = relayed[-1]
    found = {}
    for dim, length in enumerate(mix.shape(second.inputs[side])):
        if length > 1:
            state: State = Mapped(dim)
            for program, steps in ((mix, relayed[-2::-1]), (scores, attention.path.steps)):
                for node, position in steps:
                    state = before(node, program, state, position, length)
            found[dim] = _label(state)
    return found


def _arrays(
    scores: Program,
    first: Node,
    mix: Program,
    mixing: tuple[Node, int],
    weights: dict[int, int],
    axes: tuple[int, int],
    masked: set[Hashable],
) -> tuple[Array, Array, Array, Array]:
    """Lays out the queries, keys, values and result. The mask varies along the `masked` labels."""
    (second, side), (queries, keys) = mixing, axes
    shape, split = scores.shape(first.outputs[0]), scores.split(first.outputs[0])
    sides = _labels(first, range(len(shape)), "depth")
    of_keys = int(keys in sides[1])
    long = [d for d in sides[1 - of_keys] if isinstance(d, int) and shape[d] > 1 and d != queries]
    batch = [d for d in long if d in sides[of_keys]]
    groups = [d for d in long if d not in batch]
    if masked.intersection(groups):
        raise Obstacle("its mask differs between heads that share their keys")
    # Kernels take one mask a row. Otherwise the heads stay where they are, which spares a copy.
    heads = [d for d in batch[-1:] if d not in masked and shape[d] <= _MAX_HEADS]
    if len(batch) == 1 and sides[1 - of_keys].index(batch[0]) < sides[1 - of_keys].index(queries):
        heads = []
    batch = sorted((d for d in batch if d not in heads), key=lambda d: not split[d])

    names = params.matmul_dims(second)
    assert names is not None
    renamed = {names[side][d]: label for d, label in weights.items()}
    of_values, of_result = ([renamed.get(n, ("width", n)) for n in names[i]] for i in (1 - side, 2))

    def array(program: Program, v: int, labels: Labels, *leading: Labels) -> Array:
        named = zip(labels, program.shape(v), strict=True)
        rest = sorted(label for label, n in named if isinstance(label, tuple) and n > 1)
        return Array(v, program.shape(v), labels, [*leading, rest])

    for_queries, for_keys = (batch, [queries], heads + groups), (batch, [keys], heads)
    found = (
        array(scores, first.inputs[1 - of_keys], sides[1 - of_keys], *for_queries),
        array(scores, first.inputs[of_keys], sides[of_keys], *for_keys),
        array(mix, second.inputs[1 - side], of_values, *for_keys),
        array(mix, second.outputs[0], of_result, *for_queries),
    )
    if not all(x.is_complete for x in found):
        raise Obstacle(_UNUSUAL_LAYOUT)
    return found


def _labels(product: Node, of_result: Labels, summed: str) -> list[Labels]:
    """Returns the labels of both operands of a matmul."""
    names = params.matmul_dims(product)
    assert names is not None
    renamed = dict(zip(names[2], of_result, strict=True))
    return [[renamed.get(n, (summed, n)) for n in side] for side in names[:2]]
