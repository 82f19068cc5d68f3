"""Decides whether attention has the standard form that fused kernels run, and finds its operands.

The standard form is two matmuls around a softmax, with only a scale, a soft cap, biases and masks
between them. Its dimensions may come in any order, and be split or joined in any way.
"""

import dataclasses
import functools
import math
from collections.abc import Hashable, Iterator, Sequence

import jax.numpy as jnp
import numpy as np

from jaxckpt.devices.rates import CPU, Hardware
from jaxckpt.ir import params
from jaxckpt.ir.axes.states import Mapped, State
from jaxckpt.ir.evaluate import run
from jaxckpt.ir.flow import downstream
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import MeshAxis, Node, Program, is_float
from jaxckpt.ir.splice import Excerpt, excerpt
from jaxckpt.rewrites.tiling.attention import Attention
from jaxckpt.rewrites.tiling.cuts import NotTileable, before
from jaxckpt.rewrites.tiling.fused.layout import KernelLayout, Labels
from jaxckpt.rewrites.tiling.fused.problem import BiasType, Operands, Problem
from jaxckpt.rewrites.tiling.fused.ways import Gathered, KernelWay, Regrouped, Traded
from jaxckpt.rewrites.tiling.graph import Graph, matmuls_in, up_to
from jaxckpt.rewrites.tiling.masks.terms import KEYS, LAYOUT, QUERIES, UNTRACED, Term
from jaxckpt.rewrites.tiling.masks.visibility import Visibility
from jaxckpt.rewrites.tiling.trade import Trade
from jaxckpt.types import Value

# A longer axis is no model's heads, and goes into the batch, which can be run in parts.
_MAX_HEADS = 1024
_UNUSUAL_LAYOUT = "its matmuls have other dimensions than a batch, heads, queries and keys"
# A node, and the position of the attention's weights among its operands.
_Use = tuple[Node, int]


@dataclasses.dataclass(frozen=True, eq=False)
class StandardAttention:
    """Attention in the standard form, with the place and layout of each of a kernel's arrays.

    Attributes:
        q: The queries, which lie in the attention's scores, as the keys `k` do.
        v: The values, which lie in its mix.
        mixed: The result of the second matmul, which lies there too.
        square: The layout of the arrays that a `Term` returns, as `[batch, heads, queries, keys]`.
        after: The part of the mix that follows `mixed`.
        dtype: The dtype in which a kernel takes the queries, keys and values.
        hardware: The rates by which a way across a sharded sequence is chosen.
    """

    attention: Attention
    q: KernelLayout
    k: KernelLayout
    v: KernelLayout
    mixed: KernelLayout
    square: KernelLayout
    after: Excerpt
    dtype: np.dtype
    hardware: Hardware

    @functools.cached_property
    def core(self) -> Attention:
        """Returns the attention without what follows the second matmul."""
        return self.attention.with_mix(up_to(self.attention.mix.program, self.mixed.v))

    @functools.cached_property
    def visibility(self) -> Visibility:
        """Returns the whole mask, including the parts that are not sure to hide a key."""
        factors = [factor for mask in self.attention.score_ops.masks for factor in mask.factors]
        if factors == self.attention.score_ops.hiding and all(x.term.is_pairwise for x in factors):
            return self.attention.visibility
        return Visibility.of(factors, self.attention.lengths)

    @functools.cached_property
    def way(self) -> KernelWay:
        """Returns how the devices divide the work, which is the way of least estimated time."""
        program, start = self.attention.scores.program, self.attention.score_ops.start.v
        split = program.split(start)

        def dividing(labels: Labels) -> tuple[MeshAxis, ...]:
            # The shards of a later label would not be slices of the joined dimension.
            return split[labels[0]] if labels else ()  # type: ignore[call-overload]

        batch, _, heads = map(dividing, self.q.groups[:3])
        plain = KernelWay(self.whole, batch, heads, dividing(self.k.groups[2]))
        return min(self._ways_across(plain), key=lambda x: x.seconds(self.hardware), default=plain)

    def _ways_across(self, plain: KernelWay) -> Iterator[KernelWay]:
        """Yields the ways across a sharded sequence, given the division along all other axes."""
        if not (sequence := self.attention.sequence):
            return
        batch, _, heads = (labels[:1] for labels in self.q.groups[:3])
        for label in (*heads, *batch):
            if trade := Trade.along(self.attention, label):  # type: ignore[arg-type]
                yield Traded.of(plain, trade, label in batch, label in self.k.groups[2])
        yield from Regrouped.all_of(plain, sequence)
        yield from Gathered.all_of(plain, sequence)

    @functools.cached_property
    def problem(self) -> Problem:
        """Describes what a kernel is called with on one device."""
        return self.way.called

    @functools.cached_property
    def whole(self) -> Problem:
        """Describes the attention as a single device would run it."""
        ops, others = self.attention.score_ops, [x.term for x in self.visibility.others]
        (batch, queries, all_heads, depth), (_, keys, heads, width) = self.q.grouped, self.v.grouped
        has_pairs = any(term.is_pairwise for term in others)
        return Problem(
            dtype=self.dtype,
            batch=batch,
            queries=queries,
            keys=keys,
            heads=heads,
            groups=all_heads // heads,
            depth=depth,
            width=width,
            scale=ops.scale,
            cap=ops.cap,
            band=self.visibility.band,
            padding="any" if any(QUERIES not in term.axes for term in others) else "",
            pairs=("any" if self.visibility.has_holes else "ranges") if has_pairs else "",
            bias=self._bias_type,
        )

    def operands(self, slots: Sequence[Value]) -> Operands:
        """Computes a kernel's operands from `slots`, which are the attention's operands."""
        scores, mix = self.attention.scores.program, self.attention.mix.program
        for_scores, for_mix = self.attention.inputs(slots)
        q, k = (x.packed(run(up_to(scores, x.v), for_scores)[0]) for x in (self.q, self.k))
        v = self.v.packed(run(up_to(mix, self.v.v), [None, *for_mix])[0])
        x = Operands(*(array.astype(self.dtype) for array in (q, k, v)))
        if self._bias_type is None:
            return x
        dtype, biases = self._bias_type.dtype, self.attention.score_ops.biases
        terms = (term.whole(for_scores).astype(dtype) * scale for term, scale in biases)
        bias = self.square.packed_sparingly(functools.reduce(jnp.add, terms))
        return x._replace(bias=jnp.broadcast_to(bias, (*bias.shape[:3], k.shape[1])))

    def finish(self, mixed: Value, slots: Sequence[Value]) -> list[Value]:
        """Runs what the user does to the second matmul's result within the region."""
        mix, (_, for_mix) = self.attention.mix.program, self.attention.inputs(slots)
        known = {self.mixed.v: mixed, **dict(zip(mix.inputs[1:], for_mix, strict=True))}
        return run(self.after.program, [known[v] for v in self.after.operands])

    @functools.cached_property
    def _bias_type(self) -> BiasType | None:
        biases = self.attention.score_ops.biases
        if not biases:
            return None
        (term, scale), *others = biases
        # One bias that is scaled by a power of two is not rounded, so it can keep a narrow dtype.
        is_exact = not others and math.frexp(abs(scale))[0] == 0.5 and term.dtype == self.dtype
        labels = {label for term, _ in biases for label in _labels_of(term, self.square)}
        batch, heads, queries, _ = (not labels.isdisjoint(group) for group in self.square.groups)
        return BiasType(self.dtype if is_exact else np.dtype(np.float32), (batch, heads, queries))


def standard_in(attention: Attention, graph: Graph, hardware: Hardware = CPU) -> StandardAttention:
    """Finds the matmuls and their layout in attention that lies in `graph`.

    Raises:
        NotTileable: No kernel could run it. The message is a clause about the attention.
    """
    scores, mix = attention.scores.program, attention.mix.program
    ops = attention.score_ops
    first, relayed = ops.start.maker, _relayed(mix)
    if ops.unsupported:
        raise NotTileable(ops.unsupported)
    if first is None or matmuls_in(scores.nodes) != 1 or matmuls_in(mix.nodes) != 1:
        raise NotTileable("its scores or its result come from more than one matmul")
    second, side = relayed[-1]
    after = excerpt(mix, mix.nodes, mix.outputs, second.outputs)
    if not (params.matmul_dims(first) and params.matmul_dims(second)):
        raise NotTileable(_UNUSUAL_LAYOUT)
    dtype = _dtype(attention, graph, first, mix.avals[second.inputs[1 - side]].dtype)
    if dtype.itemsize >= 4 and any(map(params.asks_for_precision, (first, second))):
        raise NotTileable("its matmuls ask for a higher precision than a kernel's")
    labels = [_label(state) for state in ops.start.states]
    weights = _weight_labels(attention, relayed)
    long = [d for d, n in enumerate(scores.shape(ops.start.v)) if n > 1]
    if sorted(labels) != long or sorted(weights.values()) != long:
        raise NotTileable(_UNUSUAL_LAYOUT)
    # The layout that a `Term` returns, before its labels are grouped.
    lengths = ops.start.scores.lengths
    shape, names = (1, *lengths[2:], *lengths[:2]), [None, *labels[2:], *labels[:2]]
    square = KernelLayout(ops.start.v, shape, names, [])
    terms = [factor.term for mask in ops.masks for factor in mask.factors]
    if any(UNTRACED in term.axes for term in (*terms, *(bias.term for bias in ops.biases))):
        raise NotTileable("its mask or bias cannot be lined up with its heads")
    masked = {label for term in terms for label in _labels_of(term, square)}
    arrays = _layouts(attention, first, relayed[-1], weights, masked)
    batch, queries, heads, _ = arrays[0].groups
    square = square._replace(groups=[batch, heads, queries, [labels[KEYS]]])
    return StandardAttention(attention, *arrays, square, after, dtype, hardware)


def _label(state: State) -> int:
    """Returns the dimension that an axis fills, or raises if it is only a part of one."""
    if not isinstance(state, Mapped) or state.inner != 1:
        raise NotTileable(_UNUSUAL_LAYOUT)
    return state.dim


def _labels_of(term: Term, square: KernelLayout) -> list[Hashable]:
    """Returns the labels that a term varies along."""
    by_axis = [*square.labels[-2:], *square.labels[1:-2]]
    return [by_axis[axis] for axis in term.axes]


def _dtype(attention: Attention, graph: Graph, first: Node, dtype: np.dtype) -> np.dtype:
    """Returns `dtype`, which the values have, if a kernel can take queries and keys in it too.

    The operands of the matmul `first` may be wider, if they were only cast up from `dtype`.
    """
    scores = attention.scores.program
    outer = dict(zip(scores.inputs, attention.sources, strict=False))
    for v in first.inputs:
        program, makers = scores, attention.score_ops.start.scores.makers
        while program.avals[v].dtype != dtype:
            if program is scores and v in outer:
                program, makers, v = graph.program, graph.makers, outer[v]
            node = makers.get(v)
            is_wider = program.avals[v].dtype.itemsize > dtype.itemsize
            if node is None or not (is_wider and node.is_a(*LAYOUT, Op.CAST)):
                raise NotTileable("its queries, keys and values have different types")
            v = node.inputs[0]
    if not jnp.issubdtype(dtype, jnp.floating) or dtype.itemsize not in (2, 4):
        raise NotTileable(f"it is in {dtype.name}")
    return dtype


def _relayed(mix: Program) -> list[_Use]:
    """Lists the nodes from the weights to their matmul, and raises if one changes them."""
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
                raise NotTileable(
                    "it has dropout on its weights, which a kernel would draw otherwise"
                )
            raise NotTileable.at(node, "changes its weights")
    raise NotTileable("it uses its weights more than once")


def _weight_labels(attention: Attention, relayed: Sequence[_Use]) -> dict[int, int]:
    """Follows each long dimension of the second matmul's weights back to the first's result."""
    scores, mix = attention.scores.program, attention.mix.program
    second, side = relayed[-1]
    found = {}
    for dim, length in enumerate(mix.shape(second.inputs[side])):
        if length > 1:
            state: State = Mapped(dim)
            for program, steps in ((mix, relayed[-2::-1]), (scores, attention.score_ops.steps)):
                for node, position in steps:
                    state = before(node, program, state, position, length)
            found[dim] = _label(state)
    return found


def _layouts(
    attention: Attention, first: Node, mixing: _Use, weights: dict[int, int], masked: set[Hashable]
) -> tuple[KernelLayout, KernelLayout, KernelLayout, KernelLayout]:
    """Lays out the queries, the keys, the values and the result.

    Args:
        first: The matmul of queries and keys.
        mixing: The matmul of weights and values.
        weights: The label of each dimension of the weights in that matmul.
        masked: The labels that the mask varies along.
    """
    scores, mix, (second, side) = attention.scores.program, attention.mix.program, mixing
    queries, keys = map(_label, attention.score_ops.start.states[:2])
    shape, split = scores.shape(first.outputs[0]), scores.split(first.outputs[0])
    first_names, names = params.matmul_dims(first), params.matmul_dims(second)
    assert first_names and names
    dims: dict[int, Hashable] = {name: dim for dim, name in enumerate(first_names[2])}
    sides = [[dims.get(n, ("depth", n)) for n in operand] for operand in first_names[:2]]
    of_keys = int(keys in sides[1])
    long = [d for d in sides[1 - of_keys] if isinstance(d, int) and shape[d] > 1 and d != queries]
    batch = [d for d in long if d in sides[of_keys]]
    groups = [d for d in long if d not in batch]
    if masked.intersection(groups):
        raise NotTileable("its mask differs between heads that share their keys")
    # Kernels take one mask a row. Otherwise the heads stay where they are, which spares a copy.
    heads = [d for d in batch[-1:] if d not in masked and shape[d] <= _MAX_HEADS]
    if len(batch) == 1 and sides[1 - of_keys].index(batch[0]) < sides[1 - of_keys].index(queries):
        heads = heads if attention.sequence else []
    batch = sorted((d for d in batch if d not in heads), key=lambda d: not split[d])

    renamed = {names[side][d]: label for d, label in weights.items()}
    of_values, of_result = ([renamed.get(n, ("width", n)) for n in names[i]] for i in (1 - side, 2))

    def array(program: Program, v: int, labels: Labels, *leading: Labels) -> KernelLayout:
        named = zip(labels, program.shape(v), strict=True)
        rest = sorted(label for label, n in named if isinstance(label, tuple) and n > 1)
        return KernelLayout(v, program.shape(v), labels, [*leading, rest])

    for_queries, for_keys = (batch, [queries], heads + groups), (batch, [keys], heads)
    found = (
        array(scores, first.inputs[1 - of_keys], sides[1 - of_keys], *for_queries),
        array(scores, first.inputs[of_keys], sides[of_keys], *for_keys),
        array(mix, second.inputs[1 - side], of_values, *for_keys),
        array(mix, second.outputs[0], of_result, *for_queries),
    )
    if not all(x.is_complete for x in found):
        raise NotTileable(_UNUSUAL_LAYOUT)
    return found
