"""Lists the regions of a program that can be tiled and the methods for each, and applies a choice.

This module decides nothing. The planner picks a method and a tile size for some of the regions, and
a stored plan names each region by its index in `TileableRegions`.
"""

import contextlib
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from jaxckpt.devices.rates import CPU, Hardware
from jaxckpt.fallbacks import tolerate
from jaxckpt.ir import params
from jaxckpt.ir.axes import ragged
from jaxckpt.ir.axes.analysis import Axes, UnfitRule, has_linear_rule
from jaxckpt.ir.axes.loop import vjp_at
from jaxckpt.ir.axes.states import SUM, Mapped
from jaxckpt.ir.combining import combined_dims
from jaxckpt.ir.derivatives import zeros_of
from jaxckpt.ir.evaluate import run
from jaxckpt.ir.identity import outline
from jaxckpt.ir.program import Node, Program, Split
from jaxckpt.ir.sharding import with_shardings
from jaxckpt.ir.splice import Edit, spliced
from jaxckpt.rewrites.tiling import cuts
from jaxckpt.rewrites.tiling.attention import Attention, attention_in, resembles_attention
from jaxckpt.rewrites.tiling.blocks import Blocks
from jaxckpt.rewrites.tiling.cuts import NotTileable, Slots
from jaxckpt.rewrites.tiling.extremes import ExtremeLoop
from jaxckpt.rewrites.tiling.fused.fused import FusedAttention
from jaxckpt.rewrites.tiling.fused.problem import FusedKernel
from jaxckpt.rewrites.tiling.fused.standard import StandardAttention, standard_in
from jaxckpt.rewrites.tiling.graph import Graph, is_open
from jaxckpt.rewrites.tiling.loops import Function, RegionLoop
from jaxckpt.rewrites.tiling.prepare import around, prepared
from jaxckpt.rewrites.tiling.regions import Region, regions_of, to_a_scalar
from jaxckpt.rewrites.tiling.sharded_loops import ShardedLoop
from jaxckpt.rewrites.tiling.shards import ShardedAxis, shards_of
from jaxckpt.rewrites.tiling.stages import TileStage, stages_of
from jaxckpt.types import Value

# Below this many bytes, a loop costs more than a tensor does.
SMALLEST = 2**18
# The blocks that run are listed in a table, on the host and then on the device.
_MAX_BLOCKS = 2**22
MethodName = Literal["recomputed", "summed", "staged", "blocks", "cudnn", "tokamax", "splash"]
_METHODS: dict[MethodName, str] = {
    "recomputed": "recomputed in tiles",
    "summed": "loss and gradient in tiles",
    "staged": "recomputed in tiles, in several passes",
    "blocks": "attention in blocks",
    "cudnn": "attention by cuDNN",
    "tokamax": "attention by Tokamax",
    "splash": "attention by Splash",
}


class TileChoice(NamedTuple):
    """The planner's choice for one region.

    Attributes:
        site: The region's index in `TileableRegions`.
        form: The name of the method.
        dim: The dimension that is cut, of the region's largest value.
        sizes: A tile's size along each of the method's axes, over all shards.
    """

    site: int
    form: MethodName
    dim: int
    sizes: tuple[int, ...]


Tiling = tuple[TileChoice, ...]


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


@dataclasses.dataclass(frozen=True, eq=False)
class TileableRegion:
    """A region, with all the methods by which it can be tiled.

    Attributes:
        enclosing: The loops, branches and checkpoints around it, outermost first.
        methods: The methods.
        reason: If there is no method, a clause that gives the reason.
        unfused: If it is attention that none of the device's kernels could run, the reason.
    """

    region: Region
    enclosing: tuple[Node, ...]
    methods: Sequence[TilingMethod]
    reason: str
    unfused: str = ""

    @functools.cached_property
    def kind(self) -> str:
        """A key that is equal for regions that do the same work, as a model's layers do."""
        graph, (program, operands) = self.region.graph, self.region.excerpt()
        numbers = (program.literals.get(v) for node in program.nodes for v in node.inputs)
        scalars = [str(x) for x in numbers if x is not None and not np.ndim(x)]
        methods = [(method.form, method.dim) for method in self.methods]
        return repr((outline(program, exact=True), scalars, methods, graph.needing_grad(operands)))

    @functools.cached_property
    def nbytes(self) -> int:
        """The bytes of the region's largest value or `ragged_dot`'s scratch, on one device."""
        program, nodes = self.region.graph.program, self.region.nodes
        made = (program.sizes[v] for node in nodes for v in node.outputs)
        return max(*made, *(ragged.dense_bytes(node, program) for node in nodes))

    @property
    def kernel_methods(self) -> list[tuple[int, TilingMethod, StandardAttention]]:
        """The methods that run a fused kernel, each with its index and its analysis."""
        return [
            (n, x, x.source)
            for n, x in enumerate(self.methods)
            if isinstance(x.source, StandardAttention)
        ]

    @property
    def repeats(self) -> int:
        """How often the enclosing loops run the region."""
        return math.prod(map(params.iterations, self.enclosing))

    @property
    def needs_grad(self) -> bool:
        """Whether a gradient flows through any of the region's outputs."""
        return not self.region.graph.needs_grad.isdisjoint(self.region.outputs)

    def method(self, form: MethodName, dim: int) -> TilingMethod:
        """Returns the method of this name along `dim`, or raises `KeyError`."""
        return {(method.form, method.dim): method for method in self.methods}[form, dim]


@dataclasses.dataclass(frozen=True, eq=False)
class _Body:
    """A program's own regions, and the bodies of each node that may hold further ones."""

    graph: Graph
    sites: Sequence[TileableRegion]
    inner: Mapping[Node, Sequence["_Body"]]

    def walk(self) -> Iterator[TileableRegion]:
        yield from self.sites
        yield from (s for bodies in self.inner.values() for body in bodies for s in body.walk())


class TileableRegions(Sequence[TileableRegion]):
    """All regions of a program, in an order that depends on nothing else, since plans store it.

    Args:
        splits: How the program's inputs are sharded.
        smallest: The bytes below which a value is not worth tiling.
        kernels: The device's fused kernels, by method name. `Vendors` says which of them work.
        hardware: The rates by which attention chooses how to cross a sharded sequence.
    """

    def __init__(
        self,
        graph: Graph,
        splits: Mapping[int, Split] | None = None,
        smallest: int = SMALLEST,
        kernels: Mapping[str, FusedKernel] | None = None,
        hardware: Hardware = CPU,
    ) -> None:
        self._program, self._smallest, self.kernels = graph.program, smallest, kernels or {}
        self._hardware = hardware
        self._root = self._survey(graph, splits or {}, ())
        self._sites = list(self._root.walk())
        self._works: dict[object, bool] = {}

    def __len__(self) -> int:
        return len(self._sites)

    def __getitem__(self, index: int) -> TileableRegion:  # type: ignore[override]
        return self._sites[index]

    def tiled(self, tiling: Tiling) -> Program:
        """Returns the program with the chosen regions in tiles. It takes and gives the same."""
        chosen = {self[choice.site]: choice for choice in tiling}
        return self._rebuilt(self._root, chosen) if chosen else self._program

    def offers(self, tiling: Tiling) -> bool:
        """Tells whether each choice names a method that exists here and takes its sizes."""

        def fits(method: TilingMethod, choice: TileChoice) -> bool:
            return (method.form, method.dim) == choice[1:3] and method.takes(choice.sizes)

        return all(
            c.site < len(self) and any(fits(w, c) for w in self[c.site].methods) for c in tiling
        )

    def works(self, choice: TileChoice) -> bool:
        """Tells by a trial trace of both passes whether JAX takes the tiles and their shardings."""
        site = self[choice.site]
        key = (site.kind, *choice[1:3], *(x.problem for _, _, x in site.kernel_methods[:1]))
        if key not in self._works:
            try:
                _trace_both_passes(site.method(choice.form, choice.dim), choice.sizes)
                self._works[key] = True
            except Exception as error:
                tolerate(error, "A region cannot run in tiles.", (NotTileable, UnfitRule))
                self._works[key] = False
        return self._works[key]

    def _survey(
        self, graph: Graph, splits: Mapping[int, Split], enclosing: tuple[Node, ...]
    ) -> _Body:
        graph = prepared(graph, self._smallest, is_sharded=any(map(any, splits.values())))
        graph = graph.on(with_shardings(graph.program, splits)) if splits else graph
        units = {region: region.nodes for region in regions_of(graph, self._smallest, _can_tile)}
        taken = {node for nodes in units.values() for node in nodes}
        sites = [
            _site(region, enclosing, taken, units, self.kernels, self._hardware) for region in units
        ]
        inner = {
            node: [self._survey(x, _input_splits(x.program), (*enclosing, node)) for x in bodies]
            for node in graph.program.nodes
            if node not in taken and (bodies := list(graph.bodies(node)))
        }
        return _Body(graph, sites, inner)

    def _rebuilt(self, body: _Body, chosen: Mapping[TileableRegion, TileChoice]) -> Program:
        edits = []
        for site in (site for site in body.sites if site in chosen):
            method = site.method(*chosen[site][1:3])
            fn = method.build(chosen[site].sizes)
            edits.append(Edit(method.region.nodes, method.operands, method.region.outputs, fn))
        for node, bodies in body.inner.items():
            if any(site in chosen for inner in bodies for site in inner.walk()):
                programs = [self._rebuilt(inner, chosen) for inner in bodies]
                fn = functools.partial(_with_bodies, node, programs)
                edits.append(Edit([node], node.inputs, node.outputs, fn))
        return spliced(body.graph.program, edits)


def _with_bodies(node: Node, programs: Sequence[Program], *args: Value) -> list[Value]:
    """Runs `node` with `programs` in place of its bodies."""
    bodies = dict(zip(node.bodies, programs, strict=True))
    return around(node, lambda old: lambda *xs: run(bodies[old], xs), list(args))


def _input_splits(program: Program) -> dict[int, Split]:
    return {v: program.splits[v] for v in program.inputs if v in program.splits}


def _site(
    region: Region,
    enclosing: tuple[Node, ...],
    taken: set[Node],
    units: dict[Region, Sequence[Node]],
    kernels: Mapping[str, FusedKernel],
    hardware: Hardware,
) -> TileableRegion:
    """Finds a region's methods, those along its longest axes first.

    Args:
        taken: The nodes of all regions. A loss head adds the nodes that it is extended by.
        units: The nodes that run as one for each region, which a loss head extends likewise.
    """
    graph, methods, reasons = region.graph, [], []
    head = to_a_scalar(region, taken)
    if head and (graph.between(head.nodes, units.values()) or not _scales_later(head)):
        head = None
    # Regions in the bodies that a head takes in are not listed. Stored plans hold indices, and
    # may be from a release that cut no sharded axis, so such an axis must not cause that.
    hides_regions = head and any(map(is_open, {*head.nodes} - {*region.nodes}))
    shape, split = graph.program.shape(region.largest), graph.program.split(region.largest)
    dims = sorted((d for d, n in enumerate(shape) if n > 1), key=lambda d: (-shape[d], d))
    # Along another axis than that of the indices, each tile would gather whole rows.
    for dim in region.long_dims(region.largest) if region.indices else dims:
        if head and not (split[dim] and hides_regions):
            with contextlib.suppress(NotTileable):
                methods.append(_along(head, "summed", dim))
                taken.update(head.nodes)
                units[region] = head.nodes
        try:
            methods.append(_along(region, "recomputed", dim))
        except NotTileable as reason:
            reasons.append(str(reason))
    attention_ways, unfused = _as_attention(region, kernels, hardware)
    methods += attention_ways
    if not attention_ways and {x.dim for x in methods}.isdisjoint(region.long_dims(region.largest)):
        with contextlib.suppress(NotTileable):
            methods.append(_in_stages(region))
    reason_whole = "" if methods else next(iter(reasons), "")
    return TileableRegion(region, enclosing, methods, reason_whole, unfused)


def _can_tile(region: Region) -> bool:
    """Tells whether a region can be cut along a long axis, in one loop or in several."""
    for dim in region.long_dims(region.largest):
        with contextlib.suppress(NotTileable):
            return bool(_along(region, "recomputed", dim))
    with contextlib.suppress(NotTileable):
        return bool(_in_stages(region))
    return False


def _as_attention(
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


def _scales_later(head: Region) -> bool:
    """Tells whether a head's gradient may be taken first, and scaled by its cotangent afterwards.

    In float16 it would underflow, as it lacks the loss scale, and custom rules must be linear.
    """
    program = head.excerpt().program
    made = (program.avals[v] for node in program.nodes for v in node.outputs)
    has_float16 = any(getattr(aval, "dtype", None) == np.float16 for aval in made)
    return not has_float16 and all(map(has_linear_rule, program.walk()))


def _along(region: Region, form: MethodName, dim: int, *, is_stage: bool = False) -> TilingMethod:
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


def _in_stages(region: Region) -> TilingMethod:
    """Returns the method that runs a region as several loops, or raises `NotTileable`."""
    whole, dims = region.graph.program, region.long_dims(region.largest)
    if any(whole.shards(v) > 1 for v in region.wide):
        raise NotTileable("it takes several passes, and is sharded")
    if not dims or not (stages := stages_of(region)):
        raise NotTileable("it has no long axis")
    loops = [
        _across(x) if x.counts_ties else _along(x.region, "recomputed", x.dim, is_stage=True)
        for x in stages
    ]
    operands = tuple(dict.fromkeys(region.excerpt().operands))
    program = dataclasses.replace(
        whole, inputs=operands, outputs=(*region.outputs,), nodes=(*region.all_nodes,), calls={}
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


def _trace_both_passes(method: TilingMethod, sizes: Sequence[int]) -> None:
    graph, fn = method.region.graph, method.build(sizes)
    inputs, losses = graph.needing_grad(method.operands), graph.needing_grad(method.region.outputs)

    def both_passes(*args: Value) -> object:
        results, pullback = vjp_at(lambda xs: fn(*xs), args, inputs, losses)
        return pullback([zeros_of(jax.typeof(results[i])) for i in losses])

    jax.make_jaxpr(both_passes)(*(graph.program.avals[v] for v in method.operands))
