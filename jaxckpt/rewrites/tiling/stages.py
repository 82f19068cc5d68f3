"""Parts a region that no one loop can run into stages, each of which is a loop of its own.

A contrastive loss normalises its scores along rows and along columns, and a softmax over segments
reads sums to which every tile adds. Either way some small result must be whole before the rest can
go on. Each stage therefore makes the wide values again, along an axis of its own, and gives only
small ones. The stages are differentiable functions, so JAX's chain rule joins their gradients.
"""

import contextlib
import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp

from jaxckpt.ir.combining import combined_dims, is_extreme
from jaxckpt.ir.flow import downstream
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, is_float
from jaxckpt.rewrites.tiling import cuts
from jaxckpt.rewrites.tiling.cuts import NotTileable
from jaxckpt.rewrites.tiling.regions import Region

# Every stage repeats the wide work.
_MAX_STAGES = 8


@dataclasses.dataclass(frozen=True)
class TileStage:
    """One loop over the tiles of a region.

    Attributes:
        exits: The nodes, from wide values to small ones, whose results it gives.
        region: The nodes that it runs.
        dim: The dimension of `region.largest` that it cuts.
        counts_ties: Whether its one exit is a maximum or minimum across tiles. `region` then ends
            with the elements that this compares.
    """

    exits: Sequence[Node]
    region: Region
    dim: int
    counts_ties: bool = False


def stages_of(region: Region) -> list[TileStage]:
    """Returns the stages in order. Each exit joins the first that can take it, or starts one.

    Raises:
        NotTileable: Some exit can be computed along none of the long axes.
    """
    stages: list[TileStage] = []
    for node in region.nodes:
        if region.wide.isdisjoint(node.inputs) or region.wide.issuperset(node.outputs):
            continue
        if not region.wide.isdisjoint(node.outputs):
            raise NotTileable.at(node, "has both wide and small results")
        waits = (i for i, x in enumerate(stages) if _after(region, x.exits) & {*node.inputs})
        for i in range(max(waits, default=0), len(stages)):
            if not stages[i].counts_ties:
                with contextlib.suppress(NotTileable):
                    stages[i] = _stage(region, [*stages[i].exits, node])
                    break
        else:
            stages.append(_first_stage_for(region, node))
        if len(stages) > _MAX_STAGES:
            raise NotTileable("it would take too many passes")
    for i, stage in enumerate(stages):
        _require_no_comparison(region, stage, [node for x in stages[:i] for node in x.exits])
    return stages


def _require_no_comparison(region: Region, stage: TileStage, earlier: Sequence[Node]) -> None:
    """Refuses a stage that compares wide values with the results of `earlier` exits.

    Two passes may round differently, and then `x == x.max(0)` would hold nowhere.
    """
    avals, given = region.graph.program.avals, _after(region, earlier)
    for node in stage.region.all_nodes:
        floats = {v for v in node.inputs if is_float(avals[v])}
        if node.is_a(Op.COMPARISON) and floats & region.wide and floats & given:
            raise NotTileable.at(node, "compares values that two passes may round differently")


def _after(region: Region, exits: Sequence[Node]) -> set[int]:
    """Returns the results of `exits`, and the region's values that depend on them."""
    return downstream(region.all_nodes, (v for node in exits for v in node.outputs))


def _first_stage_for(region: Region, node: Node) -> TileStage:
    """Returns a stage with one exit, which counts ties only if no axis avoids that."""
    try:
        return _stage(region, [node])
    except NotTileable:
        program, elements = region.graph.program, node.inputs[-1]
        dtype = program.avals[elements].dtype
        has_infinity = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize > 1
        dims = [d for d in region.long_dims(elements) if d in combined_dims(node, program)]
        if not (is_extreme(node) and has_infinity and dims) or region.wide & {*node.inputs[:-1]}:
            raise
    part = _part(region, elements, [elements], set())
    cuts.require_cut(cuts.follow(part.excerpt().program, elements, dims[0]), region.wide)
    return TileStage([node], part, dims[0], counts_ties=True)


def _stage(region: Region, exits: Sequence[Node]) -> TileStage:
    """Returns the stage that gives `exits` in one ordinary loop, or raises `NotTileable`."""
    graph, outputs = region.graph, [v for node in exits for v in node.outputs]
    largest = max((v for v in exits[0].inputs if v in region.wide), key=graph.width)
    part = _part(region, largest, outputs, _after(region, exits))
    program, reasons = part.excerpt().program, []
    for dim in region.long_dims(largest):
        try:
            axes = cuts.follow(program, largest, dim)
            cuts.require_joinable(axes, graph.needing_grad(outputs))
            cuts.require_cut(axes, region.wide)
            return TileStage(exits, part, dim)
        except NotTileable as reason:
            reasons.append(reason)
    raise next(iter(reasons), NotTileable("a wide value lacks that axis"))


def _part(region: Region, largest: int, outputs: Sequence[int], small: set[int]) -> Region:
    """Returns the nodes that make `outputs`, back through wide values and those in `small`."""
    graph, nodes, waiting = region.graph, set[Node](), list(outputs)
    made_again = region.wide | graph.generated | small
    while waiting:
        if (node := graph.makers[waiting.pop()]) not in nodes:
            nodes.add(node)
            waiting += (v for v in node.inputs if v in made_again)
    return Region(graph, largest, graph.ordered(nodes), outputs)
