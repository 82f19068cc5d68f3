"""Says for each primitive which dimensions of its operands and results run over the same index.

Two analyses ask, and a mistake costs them differently. A false link would make a tiled program
wrong, so the axis analysis takes only exact links, along which each position is computed apart from
the others, and treats a primitive without a rule as unknown. Sharding propagation only estimates
costs, so it also takes loose links, such as one along a sliced dimension, and guesses from the
shapes where there is no rule. One table holds both rules of each primitive.
"""

import itertools
import math
import numbers
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

import jax

from jaxckpt.ir.axes import kernels, ragged, sparse
from jaxckpt.ir.axes.states import SUM, Link, Reduced, Shapes
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program
from jaxckpt.ir.versions import draws_by_position

# A rule takes a node, the shapes of its operands and the shapes of its results.
LinkRule = Callable[[Node, Shapes, Shapes], Iterable[Link]]
# Dimensions that run over one index, each as a value's number and an axis of that value.
DimensionGroup = list[tuple[int, int]]
_REDUCERS = {
    "reduce_sum": SUM,
    "psum": SUM,
    "reduce_max": Reduced("max"),
    "reduce_min": Reduced("min"),
    "reduce_or": Reduced("or"),
    "reduce_and": Reduced("and"),
}


def links_of(node: Node, program: Program) -> list[Link] | None:
    """Returns a node's exact links, or None if it has no rule. Unlinked dimensions are mixed."""
    rule = _RULES.get(node.name, _Rules()).exact
    if rule is None and node.is_a(Op.CHEAP, Op.COSTLY, Op.VIEW, Op.POINTWISE):
        rule = _pointwise
    named = any(not isinstance(axis, numbers.Integral) for axis in node.params.get("axes", ()))
    if rule is None or named or not node.repeatable:
        return None
    # Sharded tiles run under a `vmap`, which `ragged_dot` takes only with mapped matrices.
    if node.is_a(Op.RAGGED_DOT) and any(program.shards(v) > 1 for v in node.inputs):
        return None
    return list(_apply(rule, node, program))


def dimension_groups(node: Node, program: Program) -> Iterator[DimensionGroup]:
    """Yields a node's loose links, which are the groups of dimensions that a sharding spreads in.

    The order counts: where two groups offer a value the same mesh axis, the first one wins.
    """
    if node.inputs and node.outputs:
        for link in _apply(_RULES.get(node.name, _Rules()).loose, node, program):
            operands = [(node.inputs[i], d) for i, d in link.operands.items()]
            yield operands + [(node.outputs[i], d) for i, d in link.results.items()]


def regrouped_dimensions(node: Node, program: Program) -> Iterator[DimensionGroup]:
    """Yields each pair of dimensions of a reshape of which one holds a part of the other.

    A mesh axis can pass between those too, though data may then have to change places.
    """

    def spans(v: int) -> list[tuple[int, int, int]]:
        shape = program.shape(v)
        return [(d, math.prod(shape[:d]), math.prod(shape[: d + 1])) for d in range(len(shape))]

    if node.name == "reshape":
        before, after = node.inputs[0], node.outputs[0]
        for (a, start, stop), (b, low, high) in itertools.product(spans(before), spans(after)):
            if max(start, low) < min(stop, high):
                yield [(before, a), (after, b)]


def _apply(rule: LinkRule, node: Node, program: Program) -> Iterable[Link]:
    return rule(node, [*map(program.shape, node.inputs)], [*map(program.shape, node.outputs)])


def _by_shapes(node: Node, ins: Shapes, outs: Shapes) -> Iterator[Link]:
    """Guesses that the dimensions stay in their order, as they do in most primitives.

    If the ranks differ, as in a reduction, a squeeze or a stack, the arrays of the highest rank
    have the dimensions that the parameters name in addition.
    """
    if node.bodies and node.name != "reduce":
        return
    arrays = {i: len(shape) for i, shape in enumerate((*ins, *outs)) if shape}
    rank = max(arrays.values(), default=0)
    extra = node.params.get("axes", node.params.get("dimensions", [node.params.get("axis")]))
    if outs[0] and set(arrays.values()) == {rank}:
        extra = ()
    if not isinstance(extra, tuple | list):
        return
    kept = [[d for d in range(n) if n < rank or d not in extra] for n in arrays.values()]
    for dims in zip(*kept, strict=True) if len(set(map(len, kept))) == 1 else ():
        placed = list(zip(arrays, dims, strict=True))
        results = {i - len(ins): d for i, d in placed if i >= len(ins)}
        yield Link({i: d for i, d in placed if i < len(ins)}, results)


class _Rules(NamedTuple):
    """One primitive's entry in the table. By default nothing is exact, and the rest is guessed."""

    exact: LinkRule | None = None
    loose: LinkRule = _by_shapes


def _in_place(ins: Shapes, outs: Shapes, dims: Iterable[int]) -> Iterator[Link]:
    """Links each of `dims` in all results, and in the operands that are not broadcast along it."""
    for d in dims:
        sizes = {shape[d] if d < len(shape) else None for shape in outs}
        if len(sizes) == 1 and None not in sizes:
            same = {i: d for i, shape in enumerate(ins) if d < len(shape) and shape[d] in sizes}
            yield Link(same, dict.fromkeys(range(len(outs)), d))


def _pointwise(node: Node, ins: Shapes, outs: Shapes) -> Iterable[Link]:
    # A key's data and a bitcast have one more dimension on one side. An iota has no operand.
    return _in_place(ins, outs, range(max(map(len, ins or outs))))


def _along(touched: Callable[[Node, int], Collection[int]]) -> _Rules:
    """Returns the rules of a primitive that works along some dimensions and keeps the others.

    `touched` takes the node and its rank, and lists the former.
    """

    def rule(node: Node, ins: Shapes, outs: Shapes) -> Iterable[Link]:
        rank = len(ins[0])
        kept = (d for d in range(rank) if d not in touched(node, rank))
        whole = (d for d in kept if all(s[d] == ins[0][d] for s in (*ins, *outs) if len(s) > d))
        return _in_place(ins, outs, whole)

    return _Rules(rule)


def _param(key: str) -> Callable[[Node, int], Collection[int]]:
    """Returns a function that reads dimensions from a parameter. The default is the last one."""
    return lambda node, rank: [d % rank for d in jax.tree.leaves(node.params.get(key, -1))]


def _windowed(node: Node, rank: int) -> list[int]:
    """Lists the dimensions along which a window is more than a single element in place."""
    keys = ("window_dimensions", "window_strides", "base_dilation", "window_dilation")
    sizes = [node.params[key] for key in keys if key in node.params]
    return [
        d for d in range(rank) if any(s[d] != 1 for s in sizes) or any(node.params["padding"][d])
    ]


def _dropping(key: str) -> _Rules:
    """Returns the rules of a primitive whose results lack the dimensions in the parameter `key`."""

    def rule(node: Node, ins: Shapes, outs: Shapes) -> Iterator[Link]:
        if node.name.startswith("p") and len(ins) > 1:  # A collective of unrelated arrays.
            return
        dropped, arrays = jax.tree.leaves(node.params[key]), [i for i, s in enumerate(ins) if s]
        kept = [d for d in range(len(ins[0])) if d not in dropped]
        for place, d in enumerate(kept):
            yield Link(dict.fromkeys(arrays, d), dict.fromkeys(range(len(outs)), place))
        if node.name in _REDUCERS:
            yield from (Link({0: d}, {}, _REDUCERS[node.name]) for d in dropped)

    return _Rules(rule)


def _stack(node: Node, ins: Shapes, outs: Shapes) -> Iterator[Link]:
    for d in range(len(ins[0])):
        yield Link(dict.fromkeys(range(len(ins)), d), {0: d + (d >= node.params["axis"])})


def _broadcast(node: Node, ins: Shapes, outs: Shapes) -> Iterator[Link]:
    sources = {out: d for d, out in enumerate(node.params["broadcast_dimensions"])}
    for d, size in enumerate(outs[0]):
        yield Link({0: sources[d]} if d in sources and ins[0][sources[d]] == size else {}, {0: d})


def _loose_broadcast(node: Node, ins: Shapes, outs: Shapes) -> Iterable[Link]:
    return (Link({0: d}, {0: out}) for d, out in enumerate(node.params["broadcast_dimensions"]))


def _loose_reshape(node: Node, ins: Shapes, outs: Shapes) -> Iterable[Link]:
    """Links the dimensions that start at the same offset, which share their outermost part."""
    before = {math.prod(ins[0][:d]): d for d, n in enumerate(ins[0]) if n > 1}
    after = {math.prod(outs[0][:d]): d for d, n in enumerate(outs[0]) if n > 1}
    return (Link({0: before[at]}, {0: d}) for at, d in after.items() if at in before)


def _random(node: Node, ins: Shapes, outs: Shapes) -> Iterable[Link]:
    """Links dimensions for Threefry only, in which no key or position depends on the others."""
    if str(node.eqn.invars[0].aval.dtype) != "key<fry>":  # type: ignore[attr-defined]
        return ()
    by_position = node.is_a(Op.RANDOM_BITS) and draws_by_position()
    alone = by_position and node.params["bit_width"] <= 32
    return _in_place(ins, outs, range(len(outs[0]) if alone else max(map(len, ins))))


def _transpose(node: Node, ins: Shapes, outs: Shapes) -> Iterable[Link]:
    return (Link({0: d}, {0: out}) for out, d in enumerate(node.params["permutation"]))


def _dot(node: Node, ins: Shapes, outs: Shapes) -> Iterator[Link]:
    """Links the batch dimensions, the free ones and the contracted ones, in that order."""
    summed, batch = node.params["dimension_numbers"]
    kept = [{0: a, 1: b} for a, b in zip(*batch, strict=True)]
    for i in (0, 1):
        kept += ({i: d} for d in range(len(ins[i])) if d not in (*summed[i], *batch[i]))
    yield from (Link(operands, {0: out}) for out, operands in enumerate(kept))
    yield from (Link({0: a, 1: b}, {}, SUM) for a, b in zip(*summed, strict=True))


def _loose_convolution(node: Node, ins: Shapes, outs: Shapes) -> list[Link]:
    """Links the batch, the result's features and the summed features, in that order."""
    lhs, rhs, out = node.params["dimension_numbers"]
    kept = Link({0: lhs[0]}, {0: out[0]}), Link({1: rhs[0]}, {0: out[1]})
    return [*kept, Link({0: lhs[1], 1: rhs[1]}, {}, SUM)]


def _convolution(node: Node, ins: Shapes, outs: Shapes) -> list[Link]:
    """Keeps the links that still hold when the batch or the features are in groups."""
    links = _loose_convolution(node, ins, outs) if node.params["batch_group_count"] == 1 else []
    return links if node.params["feature_group_count"] == 1 else links[:1]


def _indexing(node: Node, ins: Shapes, outs: Shapes) -> Iterator[Link]:
    """Links the indices' dimensions of a gather or scatter, and those that it takes whole.

    A scatter's updates have the shape that the same gather would return, and both list their
    dimension numbers in the same order.
    """
    window, collapsed, indexed, batching, index_batching = node.params["dimension_numbers"]
    gathers = node.name == "gather"
    picked = outs[0] if gathers else ins[2]

    def link(operands: dict[int, int], place: int) -> Link:
        if gathers:
            return Link(operands, {0: place})
        if 0 in operands:
            return Link(operands | {2: place}, {0: operands[0]})
        return Link(operands | {2: place}, {}, SUM if node.is_a(Op.SCATTER_ADD) else None)

    sliced = [d for d in range(len(ins[0])) if d not in (*collapsed, *batching)]
    for d, place in zip(sliced, window, strict=True):
        if d not in indexed and picked[place] == ins[0][d]:
            yield link({0: d}, place)
    paired = dict(zip(index_batching, batching, strict=True))
    for d, place in enumerate(p for p in range(len(picked)) if p not in window):
        found = link({1: d} | ({0: paired[d]} if d in paired else {}), place)
        if found.results or found.reduced:
            yield found


def _loose_indexing(node: Node, ins: Shapes, outs: Shapes) -> Iterator[Link]:
    """Links a gather's or scatter's arrays two at a time, whether or not the windows are whole."""
    window, collapsed, _, batching, index_batching = node.params["dimension_numbers"]
    gathers = node.name == "gather"
    picks = [p for p in range(len(outs[0] if gathers else ins[2])) if p not in window]
    sliced = [d for d in range(len(ins[0])) if d not in (*collapsed, *batching)]
    for i, dims, places in ((1, range(len(picks)), picks), (0, sliced, window)):
        for d, place in zip(dims, places, strict=True):
            yield Link({i: d}, {0: place}) if gathers else Link({i: d, 2: place}, {})
    yield from (Link({0: a, 1: b}, {}) for a, b in zip(batching, index_batching, strict=True))
    if not gathers:
        yield from _pairwise(node, ins[:1], outs)


def _pairwise(node: Node, ins: Shapes, outs: Shapes) -> Iterable[Link]:
    """Links each operand to the result in the same position, if all such pairs have one shape."""
    shapes = ins if ins == outs else ()
    return (Link({i: d}, {i: d}) for i, shape in enumerate(shapes) for d in range(len(shape)))


_INDEXING = "gather scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max"
_RULES: dict[str, _Rules] = {
    name: rules
    for names, rules in {
        "broadcast_in_dim": _Rules(_broadcast, _loose_broadcast),
        "reshape": _Rules(loose=_loose_reshape),  # `rules` follows an axis through it by strides.
        "transpose": _Rules(_transpose, _transpose),
        "dot_general": _Rules(_dot, _dot),
        "ragged_dot_general": _Rules(ragged.links),
        "jaxckpt_sparse": _Rules(sparse.links, sparse.links),
        "conv_general_dilated": _Rules(_convolution, _loose_convolution),
        _INDEXING: _Rules(_indexing, _loose_indexing),
        "optimization_barrier": _Rules(_pairwise, _pairwise),
        "remat2": _Rules(loose=_pairwise),  # In an expanded program it stands for a barrier.
        "device_put": _Rules(_pairwise),
        "iota empty": _Rules(_pointwise),
        "random_bits random_split random_fold_in": _Rules(_random),
        "stack": _Rules(_stack),
        "unstack": _dropping("axis"),
        "squeeze reduce": _dropping("dimensions"),
        "argmax argmin reduce_prod reduce_xor pmax pmin " + " ".join(_REDUCERS): _dropping("axes"),
        "slice dynamic_slice dynamic_update_slice tile": _along(lambda node, rank: ()),
        "pad": _along(lambda n, _: [d for d, c in enumerate(n.params["padding_config"]) if any(c)]),
        "rev": _along(_param("dimensions")),
        "concatenate sort": _along(_param("dimension")),
        "split top_k cumsum cumprod cummax cummin cumlogsumexp": _along(_param("axis")),
        "reduce_window reduce_window_sum reduce_window_max reduce_window_min": _along(_windowed),
        "select_and_scatter_add select_and_gather_add": _along(_windowed),
        "fft": _along(lambda node, rank: range(rank - len(node.params["fft_lengths"]), rank)),
        "cholesky triangular_solve lu qr eigh eig svd schur householder_product": _along(
            lambda _, rank: (rank - 2, rank - 1)
        ),
        "lu_pivots_to_permutation tridiagonal_solve": _along(lambda _, rank: (rank - 1,)),
        "dot_product_attention_fwd_wrapper": _Rules(kernels.of_cudnn),
        "dot_product_attention_bwd_wrapper": _Rules(kernels.of_cudnn),
        "pallas_call": _Rules(kernels.of_pallas),
        "vprim": _Rules(kernels.of_vmapped),
    }.items()
    for name in names.split()
}
