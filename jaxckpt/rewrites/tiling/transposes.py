"""Makes a stage's transposed table of pairs by a matmul of its own.

The second half of a contrastive loss reads `scores.T`. Its stage would make each tile as columns,
transpose it, and transpose the gradient back, which takes a CPU 40% longer than a tile of rows.
The stage repeats the matmul anyway, so it may as well swap the operands.
"""

import dataclasses
import functools
from collections.abc import Sequence

from jaxckpt.ir import params
from jaxckpt.ir.axes.states import Mapped
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program
from jaxckpt.ir.splice import Edit, leading_to, spliced
from jaxckpt.rewrites.tiling import cuts
from jaxckpt.rewrites.tiling.regions import Region
from jaxckpt.rewrites.tiling.stages import TileStage
from jaxckpt.types import Value


def without_transposes(
    region: Region, stages: Sequence[TileStage]
) -> tuple[Region, list[TileStage]]:
    """Returns the region and its stages in a program where transposed matmuls are swapped ones."""
    graph, edits = region.graph, []
    for node in region.nodes:
        is_wide = node.is_a(Op.TRANSPOSE) and node.outputs[0] in region.wide
        if is_wide and (chain := _from_matmul(region, node)):
            users = [stage.region for stage in stages if node in stage.region.nodes]
            if users and all(_may_swap(part, [*chain, node]) for part in users):
                made = {v for x in chain for v in x.outputs}
                inputs = [v for x in chain for v in x.inputs if v not in made]
                edits.append(Edit([node], inputs, node.outputs, functools.partial(_swapped, chain)))
    if not edits:
        return region, list(stages)
    edited = graph.on(spliced(graph.program, edits))
    new = set(edited.program.nodes).difference(graph.program.nodes)
    # The operands are transposed once, before the loops.
    inside = {node for node in new if not node.is_a(Op.TRANSPOSE)}

    def moved(part: Region, added: set[Node]) -> Region:
        nodes = edited.ordered(added.union(part.nodes).intersection(edited.places))
        return dataclasses.replace(part, graph=edited, nodes=leading_to(nodes, part.outputs))

    stages = [dataclasses.replace(stage, region=moved(stage.region, inside)) for stage in stages]
    return moved(region, new), stages


def _from_matmul(region: Region, transpose: Node) -> list[Node]:
    """Returns the matmul of two matrices behind a transpose, and the work with scalars between."""
    program, chain, (v,) = region.graph.program, list[Node](), transpose.inputs
    length = program.shape(transpose.outputs[0])[0]
    if cuts.before(transpose, program, Mapped(0), 0, length) != Mapped(1):
        return []
    while (node := region.graph.makers.get(v)) and node in region.nodes:
        chain.insert(0, node)
        if params.matmul_dims(node):
            return chain if _is_of_matrices(node, program) else []
        arrays = [w for w in node.inputs if program.shape(w)]
        if len(arrays) != 1 or not node.is_a(Op.CHEAP, Op.COSTLY):
            break
        (v,) = arrays
    return []


def _is_of_matrices(matmul: Node, program: Program) -> bool:
    left, right = (program.avals[v] for v in matmul.inputs)
    of_left, of_right, result = params.matmul_dims(matmul) or ((), (), ())
    is_plain = len(of_left) == len(of_right) == 2 and {*result} == {*of_left} ^ {*of_right}
    return is_plain and len(result) == 2 and left.dtype == right.dtype


def _may_swap(stage: Region, chain: Sequence[Node]) -> bool:
    """Tells whether a stage is given the operands, and reads the result only as it is transposed.

    Two matmuls may round differently, so one stage must not see both.
    """
    made = {v for node in stage.all_nodes for v in node.outputs}
    untransposed = {v for node in chain[:-1] for v in node.outputs}
    others = (v for node in stage.nodes if node not in chain for v in node.inputs)
    return made.isdisjoint(chain[0].inputs) and untransposed.isdisjoint([*others, *stage.outputs])


def _swapped(chain: Sequence[Node], left: Value, right: Value, *scalars: Value) -> list[Value]:
    """Returns the transposed result of `chain`, from the matmul's operands and the others."""
    matmul, *rest = chain
    of_left, of_right, result = params.matmul_dims(matmul) or ([], [], [])
    is_alike = of_left.index(result[0]) == of_right.index(result[1])
    (x,) = matmul.unscoped().apply([right, left] if is_alike else [right.T, left.T])
    given = iter(scalars)
    for before, node in zip(chain, rest, strict=False):
        (x,) = node.unscoped().apply(
            [x if v in before.outputs else next(given) for v in node.inputs]
        )
    return [x]
