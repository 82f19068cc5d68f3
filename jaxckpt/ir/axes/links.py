"""For each primitive, the dimensions whose positions it keeps apart.

Whatever is not listed counts as mixed, so a rule may leave things out but must add nothing false.
"""

import numbers
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

import jax

from jaxckpt.ir.axes import kernels
from jaxckpt.ir.axes.states import SUM, Link, Reduced
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program
from jaxckpt.ir.versions import draws_by_position

Shape = tuple[int, ...]
Rule = Callable[[Node, Sequence[Shape], Sequence[Shape]], Iterable[Link]]
_REDUCERS = {
    "reduce_sum": SUM,
    "psum": SUM,
    "reduce_max": Reduced("max"),
    "reduce_min": Reduced("min"),
    "reduce_or": Reduced("or"),
    "reduce_and": Reduced("and"),
}


def links_of(node: Node, program: Program) -> list[Link] | None:
    """None if there is no rule."""
    rule = _RULES.get(node.name)
    if rule is None and node.is_a(Op.CHEAP, Op.COSTLY, Op.VIEW, Op.POINTWISE):
        rule = _pointwise
    named = any(not isinstance(axis, numbers.Integral) for axis in node.params.get("axes", ()))
    if rule is None or named or not node.repeatable:
        return None
    shapes = ([program.shape(v) for v in side] for side in (node.inputs, node.outputs))
    return list(rule(node, *shapes))


def _in_place(ins: Sequence[Shape], outs: Sequence[Shape], dims: Iterable[int]) -> Iterator[Link]:
    """Links each of `dims` in all results, and in the operands that are not broadcast along it."""
    for d in dims:
        sizes = {shape[d] if d < len(shape) else None for shape in outs}
        if len(sizes) == 1 and None not in sizes:
            same = {i: d for i, shape in enumerate(ins) if d < len(shape) and shape[d] in sizes}
            yield Link(same, dict.fromkeys(range(len(outs)), d))


def _pointwise(node: Node, ins: Sequence[Shape], outs: Sequence[Shape]) -> Iterable[Link]:
    # A key's data and a bitcast have one more dimension on one side.
    return _in_place(ins, outs, range(min(len(outs[0]), max(map(len, ins)))))


def _along(touched: Callable[[Node, int], Collection[int]]) -> Rule:
    """The rule of a primitive that works along some dimensions, and keeps the others in place."""

    def rule(node: Node, ins: Sequence[Shape], outs: Sequence[Shape]) -> Iterable[Link]:
        rank = len(ins[0])
        kept = (d for d in range(rank) if d not in touched(node, rank))
        whole = (d for d in kept if all(s[d] == ins[0][d] for s in (*ins, *outs) if len(s) > d))
        return _in_place(ins, outs, whole)

    return rule


def _param(key: str) -> Callable[[Node, int], Collection[int]]:
    return lambda node, rank: [d % rank for d in jax.tree.leaves(node.params.get(key, -1))]


def _windowed(node: Node, rank: int) -> list[int]:
    keys = ("window_dimensions", "window_strides", "base_dilation", "window_dilation")
    sizes = [node.params[key] for key in keys if key in node.params]
    return [
        d for d in range(rank) if any(s[d] != 1 for s in sizes) or any(node.params["padding"][d])
    ]


def _dropping(key: str) -> Rule:
    """The rule of a reduction, or of another primitive whose results lack some dimensions."""

    def rule(node: Node, ins: Sequence[Shape], outs: Sequence[Shape]) -> Iterator[Link]:
        if node.name.startswith("p") and len(ins) > 1:
            return
        dropped, arrays = jax.tree.leaves(node.params[key]), [i for i, s in enumerate(ins) if s]
        kept = [d for d in range(len(ins[0])) if d not in dropped]
        for place, d in enumerate(kept):
            yield Link(dict.fromkeys(arrays, d), dict.fromkeys(range(len(outs)), place))
        if node.name in _REDUCERS:
            yield from (Link({0: d}, {}, _REDUCERS[node.name]) for d in dropped)

    return rule


def _stack(node: Node, ins: Sequence[Shape], outs: Sequence[Shape]) -> Iterator[Link]:
    for d in range(len(ins[0])):
        yield Link(dict.fromkeys(range(len(ins)), d), {0: d + (d >= node.params["axis"])})


def _broadcast(node: Node, ins: Sequence[Shape], outs: Sequence[Shape]) -> Iterator[Link]:
    sources = {out: d for d, out in enumerate(node.params["broadcast_dimensions"])}
    for d, size in enumerate(outs[0]):
        yield Link({0: sources[d]} if d in sources and ins[0][sources[d]] == size else {}, {0: d})


def _iota(node: Node, ins: Sequence[Shape], outs: Sequence[Shape]) -> Iterable[Link]:
    return _in_place((), outs, range(len(outs[0])))


def _random(node: Node, ins: Sequence[Shape], outs: Sequence[Shape]) -> Iterable[Link]:
    """Only Threefry gives each key, and each position, numbers that do not depend on the rest."""
    if str(node.eqn.invars[0].aval.dtype) != "key<fry>":  # type: ignore[attr-defined]
        return ()
    by_position = node.is_a(Op.RANDOM_BITS) and draws_by_position()
    alone = by_position and node.params["bit_width"] <= 32
    return _in_place(ins, outs, range(len(outs[0]) if alone else max(map(len, ins))))


def _transpose(node: Node, ins: Sequence[Shape], outs: Sequence[Shape]) -> Iterable[Link]:
    return (Link({0: d}, {0: out}) for out, d in enumerate(node.params["permutation"]))


def _dot(node: Node, ins: Sequence[Shape], outs: Sequence[Shape]) -> Iterator[Link]:
    summed, batch = node.params["dimension_numbers"]
    kept = [{0: a, 1: b} for a, b in zip(*batch, strict=True)]
    for i in (0, 1):
        kept += ({i: d} for d in range(len(ins[i])) if d not in (*summed[i], *batch[i]))
    yield from (Link(operands, {0: out}) for out, operands in enumerate(kept))
    yield from (Link({0: a, 1: b}, {}, SUM) for a, b in zip(*summed, strict=True))


def _convolution(node: Node, ins: Sequence[Shape], outs: Sequence[Shape]) -> Iterator[Link]:
    lhs, rhs, out = node.params["dimension_numbers"]
    if node.params["batch_group_count"] == 1:
        yield Link({0: lhs[0]}, {0: out[0]})
        if node.params["feature_group_count"] == 1:
            yield Link({1: rhs[0]}, {0: out[1]})
            yield Link({0: lhs[1], 1: rhs[1]}, {}, SUM)


def _indexing(node: Node, ins: Sequence[Shape], outs: Sequence[Shape]) -> Iterator[Link]:
    """A scatter's updates are what the same gather would return. Both list their numbers alike."""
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
        yield from [found] if found.results or found.reduced else ()


def _pairwise(node: Node, ins: Sequence[Shape], outs: Sequence[Shape]) -> Iterable[Link]:
    return (Link({i: d}, {i: d}) for i, shape in enumerate(ins) for d in range(len(shape)))


_RULES: dict[str, Rule] = {
    name: rule
    for names, rule in {
        "broadcast_in_dim": _broadcast,
        "iota empty": _iota,
        "random_bits random_split random_fold_in": _random,
        "transpose": _transpose,
        "dot_general": _dot,
        "conv_general_dilated": _convolution,
        "gather scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max": _indexing,
        "optimization_barrier device_put": _pairwise,
        "stack": _stack,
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
        "dot_product_attention_fwd_wrapper dot_product_attention_bwd_wrapper": kernels.of_cudnn,
        "pallas_call": kernels.of_pallas,
        "vprim": kernels.of_vmapped,
    }.items()
    for name in names.split()
}
