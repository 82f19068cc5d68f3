"""Roughly estimates the time of one region, whole or in tiles, from the region alone.

A full estimate needs a trace of the tiled loss, which is too costly for each of a region's many
tile sizes. These count FLOPs, the bytes that every tile reads again, and kernel launches.
"""

import math
from collections.abc import Sequence

from jaxckpt.cost.operations import kernel_seconds, measure
from jaxckpt.devices.rates import Hardware
from jaxckpt.ir.axes.analysis import Axes
from jaxckpt.ir.axes.states import Mapped
from jaxckpt.ir.primitives import Op
from jaxckpt.rewrites.tiling.attention import Attention
from jaxckpt.rewrites.tiling.blocks import share_visited, sweeps_twice, waits_for_host
from jaxckpt.rewrites.tiling.fused.problem import FusedKernel, Problem
from jaxckpt.rewrites.tiling.graph import matmuls_in
from jaxckpt.rewrites.tiling.methods import MethodName, TilingMethod
from jaxckpt.rewrites.tiling.regions import Region
from jaxckpt.rewrites.tiling.sites import TileableRegion, TileChoice

# The time of both passes, in forward passes: of a whole region, and by each method.
_WHOLE = 3.0
_PASSES: dict[MethodName, float] = {
    "summed": 3.0,
    "blocks": 3.6,
    "recomputed": 4.0,
    "enlarged": 4.0,
}


def forward_cost(region: TileableRegion, hardware: Hardware) -> tuple[float, float]:
    """Returns the seconds and the FLOPs of the region's forward pass when it runs whole."""
    return _forward_cost(region.region, hardware)


def _forward_cost(region: Region, hardware: Hardware) -> tuple[float, float]:
    program = region.excerpt().program
    usage, flops = measure(program, hardware, program.inputs)
    return usage.seconds, flops


def whole_seconds(region: TileableRegion, forward: float) -> float:
    """Estimates both passes of a region that runs whole, given the seconds of its `forward` one."""
    return forward * (_WHOLE if region.needs_grad else 1)


def tiled_seconds(
    region: TileableRegion,
    method: TilingMethod,
    sizes: Sequence[int],
    forward: float,
    hardware: Hardware,
) -> float:
    """Estimates both passes in tiles of `sizes`, given the seconds of a whole `forward` pass."""
    if method.stages:  # Each repeats nearly all of the wide work.
        return sum(
            tiled_seconds(region, stage, method.sizes_for(stage, sizes), forward, hardware)
            for stage in method.stages
        )
    graph = method.region.graph
    attention = method.source if isinstance(method.source, Attention) else None
    shares = [size / length for size, length in zip(sizes, method.lengths, strict=True)]
    visited = share_visited(attention, sizes) if attention else 1.0
    count = visited * math.prod(math.ceil(1 / share) for share in shares)
    # What a tile does not cut it reads whole in each of three passes. With a gradient it also reads
    # and writes all of a float32 sum. What it cuts along every axis it mostly reads in place.
    in_place = _indexed_ends(method) if region.region.is_indexed else set()
    traffic = sum(
        method.held_bytes(v)
        * math.prod(share for share, is_cut in zip(shares, cuts, strict=True) if is_cut)
        * (9 if v in graph.needs_grad else 3)
        * (0.3 if all(cuts) else 1)
        for v, cuts in zip(method.operands, method.cuts, strict=True)
        if v not in in_place
    )
    if isinstance(method.source, Axes):  # Each tile adds to the whole of a reduced result.
        results = zip(method.region.outputs, method.source.wanted, strict=True)
        whole = (v for v, state in results if not (isinstance(state, Mapped) or v in in_place))
        traffic += 6 * sum(graph.program.sizes[v] for v in whole)
    passes = _PASSES[method.form] if region.needs_grad else 1.0
    if region.needs_grad and attention and sweeps_twice(attention):
        passes += 0.8
    kernels = passes * (4 + 2 * matmuls_in(method.region.nodes))
    seconds = passes * forward * visited
    if method.form == "enlarged":  # Only what tiles add to the work around the region counts.
        around = _forward_cost(method.region, hardware)[0] - forward
        seconds += passes * around - whole_seconds(region, around)
    seconds += count * (traffic / hardware.bandwidth + kernels * hardware.launch)
    seconds += count * _gathered_bytes(method) / hardware.link
    if attention and waits_for_host(attention, sizes):
        seconds += count * (2 if region.needs_grad else 1) * hardware.round_trip
    return seconds


def fused_seconds(
    region: TileableRegion, kernel: FusedKernel, problem: Problem, hardware: Hardware
) -> float:
    """Estimates both passes on a fused kernel, which moves no scores to memory."""
    costs = kernel.costs(problem)[: 2 if region.needs_grad else 1]
    overhead = 4 * (problem.query_bytes / hardware.bandwidth + hardware.launch)
    if problem.padding or problem.pairs:  # The host waits for the check of each batch's mask.
        overhead += hardware.round_trip
    return sum(kernel_seconds(cost, hardware) + overhead for cost in costs)


def repeated_flops(region: TileableRegion, choice: TileChoice, hardware: Hardware) -> float:
    """Counts what the backward pass of a region's tiles computes again. A kernel counts as 0."""
    if not region.needs_grad or choice.form not in ("recomputed", "enlarged", "staged", "blocks"):
        return 0.0
    method = region.method(choice.form, choice.dim)
    # A stage after the first repeats the forward pass twice, and the backward pass too.
    source, share = method.source, 1.0 + _PASSES["recomputed"] * len(method.stages[1:])
    if isinstance(source, Attention):
        # Of its two matmuls, blocks repeat the first, and in half precision both once more.
        share = share_visited(source, choice.sizes) * (1.5 if sweeps_twice(source) else 0.5)
    return region.repeats * share * _forward_cost(method.region, hardware)[1]


def stored_bytes(region: TileableRegion, choice: TileChoice) -> int:
    """Returns the bytes of one tile's largest value if a matmul makes it. Others may be fused."""
    graph, largest = region.region.graph, region.region.largest
    if not (region.needs_grad and choice.sizes and graph.makers[largest].is_a(Op.MATMUL)):
        return 0
    lengths = region.method(choice.form, choice.dim).lengths
    return graph.program.sizes[largest] * math.prod(choice.sizes) // math.prod(lengths)


def _indexed_ends(method: TilingMethod) -> set[int]:
    """Returns the tables and the sums of which a tile touches only the rows that it indexes."""
    nodes = method.region.all_nodes
    tables = {node.inputs[0] for node in nodes if node.is_a(Op.GATHER)}
    tables -= {v for node in nodes if not node.is_a(Op.GATHER) for v in node.inputs}
    return tables | {node.outputs[0] for node in nodes if node.is_a(Op.SCATTER_ADD)}


def _gathered_bytes(method: TilingMethod) -> int:
    """Returns what each tile sends for weights that are sharded along the batch's mesh axes.

    Unless they are gathered before the loop, XLA gathers them in every tile, and scatters their
    gradient in float32.
    """
    graph = method.region.graph
    program, total = graph.program, 0
    rows = {
        axis.name for axes in program.split(method.region.largest) for axis in axes if axis.leading
    }
    for v, cuts in zip(method.operands, method.cuts, strict=True):
        names = rows.difference(method.gathers.get(v, ()))
        shards = math.prod(x.size for axes in program.split(v) for x in axes if x.name in names)
        if v in graph.weights and not any(cuts):
            total += program.sizes[v] * (shards - 1) * (3 if v in graph.needs_grad else 1)
    return total
