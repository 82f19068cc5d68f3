"""Lists the regions of a program that can be tiled and the methods for each, and applies a choice.

This module decides nothing. The planner picks a method and a tile size for some of the regions, and
a stored plan names each region by its index in `TileableRegions`.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxckpt.devices.rates import CPU, Hardware
from jaxckpt.fallbacks import tolerate
from jaxckpt.ir import params
from jaxckpt.ir.axes import ragged
from jaxckpt.ir.axes.analysis import UnfitRule, has_linear_rule
from jaxckpt.ir.evaluate import run
from jaxckpt.ir.identity import outline
from jaxckpt.ir.program import Node, Program, Split
from jaxckpt.ir.sharding import with_shardings
from jaxckpt.ir.splice import Edit, spliced
from jaxckpt.rewrites.tiling.cuts import NotTileable
from jaxckpt.rewrites.tiling.enlarging import enlarged, loop_around
from jaxckpt.rewrites.tiling.fused.problem import FusedKernel
from jaxckpt.rewrites.tiling.fused.standard import StandardAttention
from jaxckpt.rewrites.tiling.graph import Graph, is_open, matmuls_in
from jaxckpt.rewrites.tiling.methods import (
    MethodName,
    TilingMethod,
    as_attention,
    in_stages,
    loop_along,
    trace_both_passes,
)
from jaxckpt.rewrites.tiling.prepare import around, prepared
from jaxckpt.rewrites.tiling.regions import Region, regions_of, to_a_scalar
from jaxckpt.types import Value

# Below this many bytes, a loop costs more than a tensor does.
SMALLEST = 2**18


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
        methods: list[object] = [(method.form, method.dim) for method in self.methods]
        methods += [
            (outline(x.region.excerpt().program, exact=True), x.dim)
            for x in self.methods
            if x.form == "enlarged"
        ]
        return repr((outline(program, exact=True), scalars, methods, graph.needing_grad(operands)))

    @functools.cached_property
    def nbytes(self) -> int:
        """The bytes of the region's largest value or `ragged_dot`'s scratch, on one device."""
        program, nodes = self.region.graph.program, self.region.nodes
        made = {self.region.largest, *(v for node in nodes for v in node.outputs)}
        return max(
            *(program.sizes[v] for v in made),
            *(ragged.dense_bytes(node, program) for node in nodes),
        )

    @property
    def kernel_methods(self) -> list[tuple[int, TilingMethod, StandardAttention]]:
        """The methods that run a fused kernel, each with its index and its analysis."""
        return [
            (n, x, x.source)
            for n, x in enumerate(self.methods)
            if isinstance(x.source, StandardAttention)
        ]

    @property
    def is_head(self) -> bool:
        """Whether it ends the loss, so that its tiles can take their gradient at once."""
        return any(method.form == "summed" for method in self.methods)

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
        enlarges: Tells whether a region may be enlarged along an axis of a given length.
    """

    def __init__(
        self,
        graph: Graph,
        splits: Mapping[int, Split] | None = None,
        smallest: int = SMALLEST,
        kernels: Mapping[str, FusedKernel] | None = None,
        hardware: Hardware = CPU,
        enlarges: Callable[[int], bool] = lambda length: False,
    ) -> None:
        self._program, self._smallest, self.kernels = graph.program, smallest, kernels or {}
        self._hardware, self._enlarges = hardware, enlarges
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

        exist = all(
            c.site < len(self) and any(fits(w, c) for w in self[c.site].methods) for c in tiling
        )
        return exist and self.covered_by(tiling).isdisjoint(c.site for c in tiling)

    def covered_by(self, tiling: Tiling) -> set[int]:
        """Returns the regions that lie in the tiling's enlarged ones, and so have no tiles."""
        covered = set()
        for choice in (choice for choice in tiling if choice.form == "enlarged"):
            site = self[choice.site]
            nodes = set(site.method(choice.form, choice.dim).region.nodes)
            for i, other in enumerate(self):
                is_beside = other is not site and other.region.graph is site.region.graph
                if is_beside and not nodes.isdisjoint(other.region.nodes):
                    covered.add(i)
        return covered

    def works(self, choice: TileChoice) -> bool:
        """Tells by a trial trace of both passes whether JAX takes the tiles and their shardings."""
        site = self[choice.site]
        key = (site.kind, *choice[1:3], *(x.problem for _, _, x in site.kernel_methods[:1]))
        if key not in self._works:
            try:
                trace_both_passes(site.method(choice.form, choice.dim), choice.sizes)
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
        if not any(map(any, splits.values())):
            sites = _with_enlarged(sites, list(units.values()), self._enlarges)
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
                edits.append(with_bodies(node, programs))
        return spliced(body.graph.program, edits)


def with_bodies(node: Node, programs: Sequence[Program]) -> Edit:
    """Returns the edit that runs `node` with `programs` in place of its bodies."""
    bodies = dict(zip(node.bodies, programs, strict=True))

    def fn(*args: Value) -> list[Value]:
        return around(node, lambda old: lambda *xs: run(bodies[old], xs), list(args))

    return Edit([node], node.inputs, node.outputs, fn)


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
                methods.append(loop_along(head, "summed", dim))
                taken.update(head.nodes)
                units[region] = head.nodes
        try:
            methods.append(loop_along(region, "recomputed", dim))
        except NotTileable as reason:
            reasons.append(str(reason))
    attention_ways, unfused = as_attention(region, kernels, hardware)
    methods += attention_ways
    if not attention_ways and {x.dim for x in methods}.isdisjoint(region.long_dims(region.largest)):
        with contextlib.suppress(NotTileable):
            methods.append(in_stages(region))
    reason_whole = "" if methods else next(iter(reasons), "")
    return TileableRegion(region, enclosing, methods, reason_whole, unfused)


def _with_enlarged(
    sites: Sequence[TileableRegion], units: list[Sequence[Node]], enlarges: Callable[[int], bool]
) -> list[TileableRegion]:
    """Gives each region a loop that takes in the work around it, where that saves memory.

    It may take in light regions, such as a norm's, but no head and no other region's matmuls.

    Args:
        units: The nodes that run as one for each of `sites`.
    """
    barred = {
        node
        for site, nodes in zip(sites, units, strict=True)
        if matmuls_in(nodes) or site.is_head
        for node in nodes
    }

    def with_loop(site: TileableRegion) -> TileableRegion:
        if site.is_head or site.region.indices or not matmuls_in(site.region.nodes):
            return site
        for method in (x for x in site.methods if x.form == "recomputed"):
            if enlarges(*method.lengths) and (region := enlarged(method, barred)):
                nodes = set(region.nodes)
                if not region.graph.between(nodes, [x for x in units if nodes.isdisjoint(x)]):
                    with contextlib.suppress(NotTileable):
                        methods = [*site.methods, loop_around(region, method.dim)]
                        barred.update(nodes)
                        units.append(region.nodes)
                        return dataclasses.replace(site, methods=methods)
        return site

    return list(map(with_loop, sites))


def _can_tile(region: Region) -> bool:
    """Tells whether a region can be cut along a long axis, in one loop or in several."""
    for dim in region.long_dims(region.largest):
        with contextlib.suppress(NotTileable):
            return bool(loop_along(region, "recomputed", dim))
    with contextlib.suppress(NotTileable):
        return bool(in_stages(region))
    return False


def _scales_later(head: Region) -> bool:
    """Tells whether a head's gradient may be taken first, and scaled by its cotangent afterwards.

    In float16 it would underflow, as it lacks the loss scale, and custom rules must be linear.
    """
    program = head.excerpt().program
    made = (program.avals[v] for node in program.nodes for v in node.outputs)
    has_float16 = any(getattr(aval, "dtype", None) == np.float16 for aval in made)
    return not has_float16 and all(map(has_linear_rule, program.walk()))
