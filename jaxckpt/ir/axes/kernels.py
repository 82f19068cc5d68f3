"""Finds the batch axes of kernels, whose insides the analysis cannot follow, and resizes them.

These rules are read from a call's own parameters: a Pallas kernel's grid, the layout of cuDNN's
attention, and the axes that Equinox records when one of its solvers' primitives is under `vmap`.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from jaxckpt.ir.axes.states import SUM, Link, Mapped, Shapes, State
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, read
from jaxckpt.types import Aval


def of_cudnn(node: Node, ins: Shapes, outs: Shapes) -> Iterator[Link]:
    """Links the batch axis, unless dropout, a score function, pages or packing could mix it."""
    batch, (q_offsets, _, pages, _) = ins[0][0], ins[6:10]
    is_plain = not (node.params["dropout_rate"] or node.params.get("score_mod"))
    if is_plain and q_offsets == pages == (0,):
        operands, results = ({i: 0 for i, s in enumerate(x) if s[0] == batch} for x in (ins, outs))
        yield Link(operands, results, SUM)  # The one result without a batch is a bias's gradient.


def of_vmapped(node: Node, ins: Shapes, outs: Shapes) -> Iterator[Link]:
    """Links the axis that an Equinox primitive is mapped along. Its results have that first."""
    axes = enumerate(node.params["__batch_axes"])
    yield Link({i: d for i, d in axes if d is not None}, dict.fromkeys(range(len(outs)), 0))


def of_pallas(node: Node, ins: Shapes, outs: Shapes) -> Iterator[Link]:
    """Links the dimensions that a Pallas kernel's grid takes one slice at a time."""
    yield from _grid_links(node).values()


def resized(node: Node, states: Sequence[State], shapes: Shapes) -> dict[str, Any]:
    """Returns the parameters of a kernel's call that change when it runs on a tile.

    `states` are those of its results, and `shapes` are the results' shapes in the tile.
    """
    first, state = next((i, s) for i, s in enumerate(states) if isinstance(s, Mapped))
    size = shapes[first][state.dim]
    if node.is_a(Op.VMAPPED):
        return {"__axis_size": size}
    if not node.is_a(Op.KERNEL):
        return {}
    grid = node.params["grid_mapping"]
    axis, link = next(x for x in _grid_links(node).items() if x[1].results[first] == state.dim)
    dims = [link.operands.get(grid.num_index_operands + i) for i in range(grid.num_inputs)]
    dims += link.results.values()

    def cut(aval: Aval, dim: int | None) -> Aval:
        return aval.update(shape=tuple(size if d == dim else n for d, n in enumerate(aval.shape)))

    blocks = tuple(
        dataclasses.replace(block, array_aval=cut(block.array_aval, dim))
        for block, dim in zip(grid.block_mappings, dims, strict=True)
    )
    steps = tuple(size if i == axis else n for i, n in enumerate(grid.grid))
    return {
        "grid_mapping": dataclasses.replace(grid, grid=steps, block_mappings=blocks),
        "out_avals": tuple(map(cut, node.params["out_avals"], link.results.values())),
    }


def _grid_links(node: Node) -> dict[int, Link]:
    """Finds the axes of a grid along which each step has one slice of the arrays to itself.

    The kernel must not ask where it is on that axis, as it could then carry state along it.
    """
    grid = node.params["grid_mapping"]
    if not all(isinstance(n, int) for n in grid.grid) or node.params.get("mesh") is not None:
        return {}
    own = [axis for axis in range(len(grid.grid)) if axis not in grid.vmapped_dims]
    asking = (inner for inner in node.walk() if inner.name in ("program_id", "num_programs"))
    asked = {own[inner.params["axis"]] for inner in asking}
    if grid.grid_names is not None:  # `axis_index` can ask by name.
        asked.update(own)
    links = {}
    for axis in set(range(len(grid.grid))) - asked:
        dims = [_sliced_by(block, axis, grid.grid[axis]) for block in grid.block_mappings]
        ins, outs = dims[: grid.num_inputs], dims[grid.num_inputs :]
        if all(d is not None and len(d) <= 1 for d in dims) and all(outs):
            operands = {grid.num_index_operands + i: d[0] for i, d in enumerate(ins) if d}
            links[axis] = Link(operands, {i: d[0] for i, d in enumerate(outs) if d})
    return links


def _sliced_by(block: Any, axis: int, steps: int) -> list[int] | None:
    """Lists the dimensions of which each step along a grid axis takes its own single slice.

    Returns None if the block's index map uses that axis in any other way.
    """
    index_map = read(block.index_map_jaxpr)
    index = index_map.inputs[axis]
    dims = [d for d, v in enumerate(index_map.outputs) if v == index]
    is_computed_with = any(index in node.inputs for node in index_map.nodes)
    sizes = (getattr(block.block_shape[d], "block_size", 1) for d in dims)
    is_whole = all(block.array_aval.shape[d] == steps for d in dims)
    return dims if is_whole and all(n == 1 for n in sizes) and not is_computed_with else None
