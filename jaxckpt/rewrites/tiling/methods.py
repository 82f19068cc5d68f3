"""Builds the methods by which one region can be tiled: one loop, several, blocks or a kernel."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal

import jax

from jaxckpt.devices.rates import Hardware
from jaxckpt.ir.axes.analysis import Axes
from jaxckpt.ir.axes.loop import vjp_at
from jaxckpt.ir.axes.states import SUM, Mapped
from jaxckpt.ir.combining import combined_dims
from jaxckpt.ir.derivatives import zeros_of
from jaxckpt.ir.evaluate import run
from jaxckpt.ir.splice import Edit, spliced
from jaxckpt.rewrites.tiling import cuts
from jaxckpt.rewrites.tiling.attention import Attention, attention_in, resembles_attention
from jaxckpt.rewrites.tiling.blocks import Blocks
from jaxckpt.rewrites.tiling.cuts import NotTileable, Slots
from jaxckpt.rewrites.tiling.extremes import ExtremeLoop
from jaxckpt.rewrites.tiling.fused.fused import FusedAttention
from jaxckpt.rewrites.tiling.fused.problem import FusedKernel
from jaxckpt.rewrites.tiling.fused.standard import StandardAttention, standard_in
from jaxckpt.rewrites.tiling.loops import Function, RegionLoop
from jaxckpt.rewrites.tiling.regions import Region
from jaxckpt.rewrites.tiling.sharded_loops import ShardedLoop
from jaxckpt.rewrites.tiling.shards import ShardedAxis, shards_of
from jaxckpt.rewrites.tiling.stages import TileStage, stages_of
from jaxckpt.rewrites.tiling.transposes import without_transposes
from jaxckpt.types import Value

# The blocks that run are listed in a table, on the host and then on the device.
_MAX_BLOCKS = 2**22
MethodName = Literal[
    "recomputed", "enlarged", "summed", "staged", "blocks", "cudnn", "tokamax", "splash"
]
_METHODS: dict[MethodName, str] = {
    "recomputed": "recomputed in tiles",
    "enlarged": "recomputed in tiles, with the work around it",
    "summed": "loss and gradient in tiles",
    "staged": "recomputed in tiles, in several passes",
    "blocks": "attention in blocks",
    "cudnn": "attention by cuDNN",
    "tokamax": "attention by Tokamax",
    "splash": "attention by Splash",
}


@dataclasses.dataclass(frozen=True, eq=False)
class TilingMethod:
    """One way to tile a region: along one axis, along two for attention, or on a fused kernel.

    Attributes:
        lengths: The length of each axis that it cuts. A kernel cuts none.
        operands: The values that the tiled region reads.
        cuts: For each operand, whether each of the axes cuts it.
        build: Maps the sizes of a tile to the function from `operands` to the region's outputs.
        source: The analysis that found the method.
        shards: The number of shards along its one axis. Each tile takes its share of all of them.
        gathers: For an operand, the mesh axes along which it is made whole once, before the loop.
        stages: If it runs several loops one after another, the method of each.
    """

    form: MethodName
    dim: int
    region: Region
    lengths: tuple[int, ...]
    operands: Sequence[int]
    cuts: Sequence[tuple[bool, ...]]
    build: Callable[[Sequence[int]], Function]
    source: Axes | Attention | StandardAttention
    shards: int = 1
    gathers: Mapping[int, Collection[str]] = dataclasses.field(default_factory=dict)
    stages: Sequence["TilingMethod"] = ()

    @property
    def description(self) -> str:
        """The words for this method in a plan's report."""
        if isinstance(self.source, Attention) and self.source.skips:
            return f"{_METHODS[self.form]}, hidden ones skipped"
        return _METHODS[self.form]

    def takes(self, sizes: Sequence[int]) -> bool:
        """Tells whether tiles of `sizes` fit the axes, span the shards and are not too many."""
        if len(sizes) != len(self.lengths) or any(map(operator.gt, sizes, self.lengths)):
            return False
        if any(size % self.shards for size in sizes):
            return False
        counts = (-(-length // size) for length, size in zip(self.lengths, sizes, strict=True))
        return self.form != "blocks" or math.prod(counts) <= _MAX_BLOCKS

    def sizes_for(self, stage: "TilingMethod", sizes: Sequence[int]) -> tuple[int]:
        """Returns the size of a stage's tiles that are the same share of its axis as `sizes`."""
        return (-(-sizes[0] * stage.lengths[0] // self.lengths[0]),)

    def held_bytes(self, v: int) -> int:
        """Returns an operand's bytes on one device while the tiles run, when it may be gathered."""
        program = self.region.graph.program
        mesh_axes = (axis for axes in program.split(v) for axis in axes)
        gathered = (axis.size for axis in mesh_axes if axis.name in self.gathers.get(v, ()))
        return program.sizes[v] * math.prod(gathered)

    @property
    def cut_dims(self) -> Sequence[int]:
        """The dimensions of the region's largest value that the method cuts."""
        if isinstance(self.source, Axes):
            return [self.dim]
        if isinstance(self.source, StandardAttention):
            return []
        grid = self.source.scores
        states = [axes.states.get(self.region.largest) for axes in (grid.queries, grid.keys)]
        return [
            s.dim if isinstance(s, Mapped) else d
            for s, d in zip(states, self.source.dims, strict=True)
        ]


def loop_along(
    region: Region, form: MethodName, dim: int, *, is_stage: bool = False
) -> TilingMethod:
    """Returns the method that loops along `dim` of the largest value, or raises `NotTileable`."""
    program, sources = region.excerpt()
    axes = cuts.follow(program, region.largest, dim, may_be_sharded=True)
    needs_grad = region.graph.needing_grad(region.outputs)
    cuts.require_joinable(axes, needs_grad)
    if region.indices:
        cuts.require_cut(axes, region.wide)
    if form == "summed" and axes.wanted[0] != SUM:
        raise NotTileable("its loss is no sum over that axis")
    along = ShardedAxis(axes, program.split(region.largest)[dim])
    devices, shards = shards_of(program, region.largest, dim, axes, needs_grad), along.count
    if shards > 1 and (along.common < max(2, along.padding) or (along.padding and not devices)):
        raise NotTileable(f"that axis is sharded, and its {shards} shards cannot all be cut alike")
    states = cuts.input_states(axes)
    on_devices = (cuts.input_states(axis.axes) for axis in (devices.axes if devices else ()))
    slots = Slots.of(list(zip(sources, states, *on_devices, strict=True)))

    def build(sizes: Sequence[int]) -> Function:
        tiles = axes, slots, sizes[0], shards
        make = functools.partial(ShardedLoop, devices=devices) if devices else RegionLoop
        loop = make(*tiles, is_indexed=is_stage or region.is_indexed)
        return loop.summed() if form == "summed" else loop.recomputed()

    operands, is_cut = [sources[i] for i in slots.first], [(bool(states[i]),) for i in slots.first]
    lengths, gathers = (axes.length,), devices.gathers(sources) if devices else {}
    return TilingMethod(form, dim, region, lengths, operands, is_cut, build, axes, shards, gathers)


def in_stages(region: Region) -> TilingMethod:
    """Returns the method that runs a region as several loops, or raises `NotTileable`."""
    whole, dims = region.graph.program, region.long_dims(region.largest)
    if any(whole.shards(v) > 1 for v in region.wide):
        raise NotTileable("it takes several passes, and is sharded")
    if not dims or not (stages := stages_of(region)):
        raise NotTileable("it has no long axis")
    operands = tuple(dict.fromkeys(region.excerpt().operands))
    edited, stages = without_transposes(region, stages)
    loops = [
        _across(x) if x.counts_ties else loop_along(x.region, "recomputed", x.dim, is_stage=True)
        for x in stages
    ]
    program = dataclasses.replace(
        edited.graph.program,
        inputs=operands,
        outputs=(*region.outputs,),
        nodes=(*edited.all_nodes,),
        calls={},
    )

    def build(sizes: Sequence[int]) -> Function:
        edits = [
            Edit(stage.exits, x.operands, x.region.outputs, x.build(method.sizes_for(x, sizes)))
            for stage, x in zip(stages, loops, strict=True)
        ]
        staged = spliced(program, edits)
        return lambda *args: run(staged, args)

    lengths, uncut = (whole.shape(region.largest)[dims[0]],), [(False,)] * len(operands)
    method = TilingMethod(
        "staged", dims[0], region, lengths, operands, uncut, build, loops[0].source, stages=loops
    )
    return method


def _across(stage: TileStage) -> TilingMethod:
    """Returns the method for a stage that takes a maximum or a minimum across its tiles."""
    (node,), graph = stage.exits, stage.region.graph
    program, sources = stage.region.excerpt()
    axes = cuts.follow(program, stage.region.largest, stage.dim)
    states = cuts.input_states(axes)
    slots = Slots.of(list(zip(sources, states, strict=True)))
    result, index_dim = program.avals[node.outputs[0]], combined_dims(node, program)[stage.dim]

    def build(sizes: Sequence[int]) -> Function:
        tiles = axes, slots, sizes[0], 1
        return ExtremeLoop(*tiles, node, result, index_dim, is_indexed=True).recomputed()

    operands = [*(sources[i] for i in slots.first), *node.inputs[:-1]]
    is_cut = [(bool(states[i]),) for i in slots.first] + [(False,), (True,)][: len(node.inputs) - 1]
    region = Region(graph, stage.region.largest, [*stage.region.nodes, node], node.outputs)
    source = dataclasses.replace(axes, wanted=[SUM])  # Each tile updates the whole result.
    return TilingMethod(
        "recomputed", stage.dim, region, (axes.length,), operands, is_cut, build, source
    )


def as_attention(
    region: Region, kernels: Mapping[str, FusedKernel], hardware: Hardware
) -> tuple[list[TilingMethod], str]:
    """Returns the region's methods for attention, and the reason if no kernel is among them."""
    if not (found := attention_in(region)):
        reason = (
            "its softmax has a sink, has where= or divides after the second matmul, or its weights "
            "have another use or gradient"
        )
        return [], reason if kernels and resembles_attention(region) else ""
    make = functools.partial(
        TilingMethod, dim=found.dims[0], region=region, operands=found.operands
    )
    is_cut, build = [(bool(q), bool(k)) for q, k in found.states], functools.partial(Blocks, found)
    methods = [make("blocks", lengths=found.lengths, cuts=is_cut, build=build, source=found)]
    if not kernels:
        return methods, ""
    try:
        standard = standard_in(found, region.graph, hardware)
    except NotTileable as obstacle:
        return methods, str(obstacle)

    def fused(form: Any, kernel: FusedKernel) -> TilingMethod:
        uncut, build = [()] * len(found.operands), lambda _: FusedAttention(standard, kernel)
        return make(form, lengths=(), cuts=uncut, build=build, source=standard)

    return [*methods, *map(fused, kernels, kernels.values())], ""


def trace_both_passes(method: TilingMethod, sizes: Sequence[int]) -> None:
    """Traces a method and its gradient, which raises if JAX refuses them."""
    graph, fn = method.region.graph, method.build(sizes)
    inputs, losses = graph.needing_grad(method.operands), graph.needing_grad(method.region.outputs)

    def both_passes(*args: Value) -> object:
        results, pullback = vjp_at(lambda xs: fn(*xs), args, inputs, losses)
        return pullback([zeros_of(jax.typeof(results[i])) for i in losses])

    jax.make_jaxpr(both_passes)(*(graph.program.avals[v] for v in method.operands))
