"""Which dimensions of an operation's operands and results run over the same index."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence

from jaxckpt.ir.program import Node, Program

# Dimensions that run over one index, each as a value and an axis.
DimensionGroup = Sequence[tuple[int, int]]


def dimension_groups(node: Node, program: Program) -> Iterator[DimensionGroup]:
    """An operation that has no rule here keeps its dimensions in place, as most do."""

    shape = program.shape

    def dims(v: int, without: Collection[int | None] = ()) -> list[tuple[int, int]]:
        return [(v, d) for d in range(len(shape(v))) if d not in without]

    def at(v: int, chosen: Iterable[int]) -> list[tuple[int, int]]:
        return [(v, d) for d in chosen]

    if not (node.inputs and node.outputs):
        return
    name, params, x, out = node.name, node.params, node.inputs[0], node.outputs[0]
    if name in ("optimization_barrier", "remat2") and len(node.inputs) == len(node.outputs):
        pairs = zip(node.inputs, node.outputs, strict=True)
        if all(shape(a) == shape(b) for a, b in pairs):
            for a, b in zip(node.inputs, node.outputs, strict=True):
                yield from zip(dims(a), dims(b), strict=True)
    elif name == "dot_general":
        y, (summed, batch) = node.inputs[1], params["dimension_numbers"]
        free = dims(x, (*summed[0], *batch[0])) + dims(y, (*summed[1], *batch[1]))
        yield from zip(at(x, batch[0]), at(y, batch[1]), dims(out), strict=False)
        yield from zip(free, dims(out)[len(batch[0]) :], strict=True)
        yield from zip(at(x, summed[0]), at(y, summed[1]), strict=True)
    elif name == "conv_general_dilated":
        y, (lhs, rhs, result) = node.inputs[1], params["dimension_numbers"]
        yield [(x, lhs[0]), (out, result[0])]
        yield [(y, rhs[0]), (out, result[1])]
        yield [(x, lhs[1]), (y, rhs[1])]
    elif name == "broadcast_in_dim":
        yield from zip(dims(x), at(out, params["broadcast_dimensions"]), strict=True)
    elif name == "transpose":
        yield from zip(at(x, params["permutation"]), dims(out), strict=True)
    elif name == "reshape":
        # Dimensions that start at the same offset share their outermost part.
        starts = [
            {math.prod(shape(v)[:d]): (v, d) for d, n in enumerate(shape(v)) if n > 1}
            for v in (x, out)
        ]
        yield from (
            (starts[0][offset], dim) for offset, dim in starts[1].items() if offset in starts[0]
        )
    elif name == "gather" or name.startswith("scatter"):
        # A scatter's updates are what the same gather would return. Both list their numbers alike.
        window, collapsed, _, batching, index_batching = params["dimension_numbers"]
        indices, picked = node.inputs[1], out if name == "gather" else node.inputs[2]
        yield from zip(dims(indices), dims(picked, window), strict=False)
        yield from zip(dims(x, (*collapsed, *batching)), at(picked, window), strict=True)
        yield from zip(at(x, batching), at(indices, index_batching), strict=True)
        yield from zip(dims(x), dims(out), strict=True) if picked != out else ()
    elif not node.bodies or name == "reduce":
        values = [v for v in node.inputs + node.outputs if shape(v)]
        dropped = params.get("axes", params.get("dimensions", [params.get("axis")]))
        rank = max(map(len, map(shape, values)), default=0)
        if all(len(shape(v)) == rank for v in values) and shape(out):
            yield from zip(*map(dims, values), strict=True)
        elif isinstance(dropped, tuple | list):  # As in a reduction, a squeeze or a stack.
            kept = [dims(v, dropped if len(shape(v)) == rank else ()) for v in values]
            if len(set(map(len, kept))) == 1:
                yield from zip(*kept, strict=True)
