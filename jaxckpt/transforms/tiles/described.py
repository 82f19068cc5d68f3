"""Puts a plan's tiles into the user's terms, and says why a large tensor is left whole."""

import dataclasses
import math
from collections.abc import Sequence

from jaxckpt.recompute.analysis import Analysis
from jaxckpt.recompute.layers import path_of
from jaxckpt.recompute.report import sets_the_minimum, tiling_advice
from jaxckpt.recompute.summary import largest_tensors
from jaxckpt.rewrites.tiling.attention import Attention
from jaxckpt.rewrites.tiling.blocks import way_for_blocks
from jaxckpt.rewrites.tiling.fused.standard import StandardAttention
from jaxckpt.rewrites.tiling.methods import TilingMethod
from jaxckpt.rewrites.tiling.sites import SMALLEST, TileableRegion, TileChoice


@dataclasses.dataclass(frozen=True)
class Tiled:
    """A region of the model that runs in tiles.

    Attributes:
        path: The path of the module or scope around it.
        method: How it runs.
        shape: The shape of its largest tensor, which is never whole in memory.
        tile: The shape of that tensor in one tile, or `()` if a kernel keeps it on the chip.
        saved_bytes: The difference between the two, on one device.
        count: How often it runs in a microbatch, as in a scan over layers.
    """

    path: str
    method: str
    shape: tuple[int, ...]
    tile: tuple[int, ...]
    saved_bytes: int
    count: int


def described(region: TileableRegion, choice: TileChoice) -> Tiled:
    """Returns the report's entry for a region that runs as `choice` says."""
    method = region.method(choice.form, choice.dim)
    shape = region.region.graph.program.shape(region.region.largest)
    cut = dict(zip(method.cut_dims, choice.sizes, strict=True))
    tile = tuple(cut.get(dim, size) for dim, size in enumerate(shape) if cut)
    saved = region.nbytes - region.nbytes * math.prod(tile) // math.prod(shape)
    description = ", ".join(filter(None, [method.description, _way_across(method)]))
    return Tiled(module_path(region), description, shape, tile, saved, region.repeats)


def _way_across(method: TilingMethod) -> str:
    """Says how attention crosses a sharded sequence, or returns "" if it has none."""
    if isinstance(method.source, StandardAttention):
        return method.source.way.description
    way = way_for_blocks(method.source) if isinstance(method.source, Attention) else None
    return way.description if way else ""


def untiled_notes(regions: Sequence[TileableRegion], activations: int) -> list[str]:
    """Names the regions that stay whole and are a large part of `activations` bytes, and why."""
    large = (x for x in reversed(regions) if sets_the_minimum(x.nbytes, activations))
    return [
        f"A tensor of shape {list(x.region.graph.program.shape(x.region.largest))} in "
        f"{module_path(x)} is not tiled, as {x.reason}."
        for x in {x.kind: x for x in large if x.reason}.values()
    ]


def advice_to_tile(analysis: Analysis, regions: Sequence[TileableRegion], activations: int) -> str:
    """Advises to tile the largest tensor by hand, if it is in no region and sets the minimum."""
    tensors = largest_tensors(analysis)
    nbytes = tensors[0].nbytes if tensors else 0
    is_missed = nbytes >= SMALLEST and all(region.nbytes < nbytes for region in regions)
    return tiling_advice(tensors, activations) if is_missed else ""


def module_path(region: TileableRegion) -> str:
    """Returns the path of the module around the whole region, or else around its largest value."""
    outer = [frame for node in region.enclosing for frame in node.frames]
    nodes = region.region.nodes
    shared = [frame for frame in nodes[0].frames if all(frame in node.frames for node in nodes)]
    largest = region.region.graph.makers[region.region.largest]
    return path_of([*outer, *shared]) or path_of([*outer, *largest.frames]) or "the loss"
