"""The places where a program can be tiled, the ways to do so at each, and the tiled program."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from jaxckpt.fallbacks import tolerate
from jaxckpt.ir import nesting, params
from jaxckpt.ir.axes.analysis import Axes, UnfitRule, has_linear_rule
from jaxckpt.ir.axes.states import SUM, Mapped
from jaxckpt.ir.derivatives import zeros_of
from jaxckpt.ir.evaluate import run
from jaxckpt.ir.identity import outline
from jaxckpt.ir.program import Node, Program, Split
from jaxckpt.ir.sharding import divided
from jaxckpt.ir.splice import Edit, spliced
from jaxckpt.rewrites.tiling.attention import Attention, attention_in, resembles_attention
from jaxckpt.rewrites.tiling.blocks import Blocks
from jaxckpt.rewrites.tiling.cuts import Obstacle, Slots, follow, input_states, require_joinable
from jaxckpt.rewrites.tiling.fused.fused import Fused
from jaxckpt.rewrites.tiling.fused.problem import Kernel
from jaxckpt.rewrites.tiling.fused.standard import Standard, standard_in
from jaxckpt.rewrites.tiling.graph import Graph
from jaxckpt.rewrites.tiling.loops import Function, Loop
from jaxckpt.rewrites.tiling.prepare import around, prepared
from jaxckpt.rewrites.tiling.regions import Region, regions_of, to_a_scalar
from jaxckpt.types import Value

# Below this many bytes, a loop costs more than a tensor does.
SMALLEST = 2**18
# The blocks that run are listed in a table, on the host and then on the device.
_MAX_BLOCKS = 2**22
MethodName = Literal["recomputed", "summed", "blocks", "cudnn", "tokamax", "splash"]
_METHODS: dict[MethodName, str] = {
    "recomputed": "recomputed in tiles",
    "summed": "loss and gradient in tiles",
    "blocks": "attention in blocks",
    "cudnn": "attention by cuDNN",
    "tokamax": "attention by Tokamax",
    "splash": "attention by Splash",
}


class TileChoice(NamedTuple):
    """How one site runs: `dim` is the axis that is cut, and `sizes` are those of a tile."""

    site: int
    form: MethodName
    dim: int
    sizes: tuple[int, ...]


Tiling = tuple[TileChoice, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class TilingMethod:
    """One form of a region: along one axis, for attention two, and for a kernel none.

    Attributes:
        build: From the sizes of a tile to the function from `operands` to the region's outputs.
        cuts: For each operand, whether each of the axes cuts it.
    """

    form: MethodName
    dim: int
    region: Region
    lengths: tuple[int, ...]
    operands: Sequence[int]
    cuts: Sequence[tuple[bool, ...]]
    build: Callable[[Sequence[int]], Function]
    source: Axes | Attention | Standard

    @property
    def method(self) -> str:
        if isinstance(self.source, Attention) and self.source.skips:
            return f"{_METHODS[self.form]}, hidden ones skipped"
        return _METHODS[self.form]

    def takes(self, sizes: Sequence[int]) -> bool:
        """Whether tiles of these sizes lie within its axes, and are not too many."""
        if len(sizes) != len(self.lengths) or any(map(operator.gt, sizes, self.lengths)):
            return False
        counts = (-(-length // size) for length, size in zip(self.lengths, sizes, strict=True))
        return self.form != "blocks" or math.prod(counts) <= _MAX_BLOCKS

    @property
    def seed_dims(self) -> Sequence[int]:
        """The dimensions that it cuts of the region's widest value."""
        if isinstance(self.source, Axes):
            return [self.dim]
        if isinstance(self.source, Standard):
            return []
        grid = self.source.scores
        states = [axes.states.get(self.region.seed) for axes in (grid.queries, grid.keys)]
        return [
            s.dim if isinstance(s, Mapped) else d
            for s, d in zip(states, self.source.dims, strict=True)
        ]


@dataclasses.dataclass(frozen=True, eq=False)
class TileableRegion:
    """A region, which lies in the loops, branches and checkpoints of `enclosing`.

    Attributes:
        obstacle: Why it has no way, if so.
        unfused: If it is attention that none of the device's kernels could run, a clause on why.
    """

    region: Region
    enclosing: tuple[Node, ...]
    ways: Sequence[TilingMethod]
    obstacle: str
    unfused: str = ""

    @functools.cached_property
    def kind(self) -> str:
        """Equal for sites that do the same work, as those of a model's layers do."""
        graph, (program, operands) = self.region.graph, self.region.excerpt()
        numbers = (program.literals.get(v) for node in program.nodes for v in node.inputs)
        scalars = [str(x) for x in numbers if x is not None and not np.ndim(x)]
        ways = [(way.form, way.dim) for way in self.ways]
        needs_grad = [v in graph.needs_grad for v in operands]
        return repr((outline(program, exact=True), scalars, ways, needs_grad))

    @functools.cached_property
    def nbytes(self) -> int:
        """Those of its widest value, on one device."""
        made = (v for node in self.region.nodes for v in node.outputs)
        return max(self.region.graph.program.sizes[v] for v in made)

    @property
    def kernel_ways(self) -> list[tuple[int, TilingMethod, Standard]]:
        """The ways that run a fused kernel, each with its place among all."""
        return [(n, x, x.source) for n, x in enumerate(self.ways) if isinstance(x.source, Standard)]

    @property
    def repeats(self) -> int:
        return math.prod(map(params.iterations, self.enclosing))

    @property
    def needs_grad(self) -> bool:
        return not self.region.graph.needs_grad.isdisjoint(self.region.outputs)

    def way(self, form: str, dim: int) -> TilingMethod:
        """Raises `KeyError` if there is none."""
        ways: dict[tuple[str, int], TilingMethod] = {(way.form, way.dim): way for way in self.ways}
        return ways[form, dim]


@dataclasses.dataclass(frozen=True, eq=False)
class _Body:
    graph: Graph
    sites: Sequence[TileableRegion]
    inner: Mapping[Node, Sequence["_Body"]]

    def walk(self) -> Iterator[TileableRegion]:
        yield from self.sites
        yield from (s for bodies in self.inner.values() for body in bodies for s in body.walk())


class TileableRegions(Sequence[TileableRegion]):
    """Those of a program, in an order that depends on nothing else, since plans store it.

    Args:
        splits: How the program's inputs are sharded. A sharded axis is not cut.
        kernels: The device's fused kernels, by form. `Vendors` says which of them work.
    """

    def __init__(
        self,
        graph: Graph,
        splits: Mapping[int, Split] | None = None,
        smallest: int = SMALLEST,
        kernels: Mapping[str, Kernel] | None = None,
    ) -> None:
        self._program, self._smallest, self.kernels = graph.program, smallest, kernels or {}
        self._root = self._survey(graph, splits or {}, ())
        self._sites = list(self._root.walk())
        self._works: dict[object, bool] = {}

    def __len__(self) -> int:
        return len(self._sites)

    def __getitem__(self, index: int) -> TileableRegion:  # type: ignore[override]
        return self._sites[index]

    def tiled(self, tiling: Tiling) -> Program:
        """A program with the same arguments and results."""
        chosen = {self[choice.site]: choice for choice in tiling}
        return self._rebuilt(self._root, chosen) if chosen else self._program

    def offers(self, tiling: Tiling) -> bool:
        """Whether there is a way for each choice, and each of its tiles lies within its axis."""

        def fits(way: TilingMethod, choice: TileChoice) -> bool:
            return (way.form, way.dim) == choice[1:3] and way.takes(choice.sizes)

        return all(
            c.site < len(self) and any(fits(w, c) for w in self[c.site].ways) for c in tiling
        )

    def works(self, choice: TileChoice) -> bool:
        """Whether JAX takes the tiles' shapes and shardings in both passes."""
        site = self[choice.site]
        key = (site.kind, *choice[1:3], *(x.problem for _, _, x in site.kernel_ways[:1]))
        if key not in self._works:
            try:
                _rehearse(site.way(choice.form, choice.dim), choice.sizes)
                self._works[key] = True
            except Exception as error:
                tolerate(error, "A region cannot run in tiles.", (Obstacle, UnfitRule))
                self._works[key] = False
        return self._works[key]

    def _survey(
        self, graph: Graph, splits: Mapping[int, Split], enclosing: tuple[Node, ...]
    ) -> _Body:
        graph = prepared(graph, self._smallest)
        graph = graph.on(divided(graph.program, splits)) if splits else graph
        units = {region: region.nodes for region in regions_of(graph, self._smallest)}
        taken = {node for nodes in units.values() for node in nodes}
        sites = [_site(region, enclosing, taken, units, self.kernels) for region in units]
        inner = {
            node: [
                self._survey(body, _input_splits(body.program), (*enclosing, node))
                for body in bodies
            ]
            for node in graph.program.nodes
            if node not in taken and (bodies := list(graph.bodies(node)))
        }
        return _Body(graph, sites, inner)

    def _rebuilt(self, body: _Body, chosen: Mapping[TileableRegion, TileChoice]) -> Program:
        edits = []
        for site in (site for site in body.sites if site in chosen):
            way = site.way(*chosen[site][1:3])
            fn = way.build(chosen[site].sizes)
            edits.append(Edit(way.region.nodes, way.operands, way.region.outputs, fn))
        for node, bodies in body.inner.items():
            if any(site in chosen for inner in bodies for site in inner.walk()):
                programs = [self._rebuilt(inner, chosen) for inner in bodies]
                fn = functools.partial(_with_bodies, node, programs)
                edits.append(Edit([node], node.inputs, node.outputs, fn))
        return spliced(body.graph.program, edits)


def _with_bodies(node: Node, programs: Sequence[Program], *args: Value) -> list[Value]:
    def body(old: Program) -> nesting.Function:
        return lambda *xs: run(programs[node.bodies.index(old)], xs)

    return around(node, body, list(args))


def _input_splits(program: Program) -> dict[int, Split]:
    return {v: program.splits[v] for v in program.inputs if v in program.splits}


def _site(
    region: Region,
    enclosing: tuple[Node, ...],
    taken: set[Node],
    units: dict[Region, Sequence[Node]],
    kernels: Mapping[str, Kernel],
) -> TileableRegion:
    """Adds the nodes that a head takes in to `taken`, and to those that its region runs as one."""
    ways, obstacles = [], []
    head = to_a_scalar(region, taken)
    is_apart = head and not region.graph.between(head.nodes, units.values())
    head = head if head and is_apart and _scales_later(head) else None
    shape = region.graph.program.shape(region.seed)
    for dim in sorted((d for d, n in enumerate(shape) if n > 1), key=lambda d: (-shape[d], d)):
        for part, form in ((head, "summed"), (region, "recomputed")):
            try:
                ways += [_along(part, form, dim)] if part else []  # type: ignore[arg-type]
            except Obstacle as obstacle:
                obstacles += [str(obstacle)] * (part is region)
    if head and any(way.form == "summed" for way in ways):
        taken.update(head.nodes)
        units[region] = head.nodes
    unfused = ""
    if found := attention_in(region):
        cuts = [(bool(q), bool(k)) for q, k in found.states]
        build = functools.partial(Blocks, found)
        ways.append(
            TilingMethod(
                "blocks", found.dims[0], region, found.lengths, found.operands, cuts, build, found
            )
        )
        try:
            ways += _on_kernels(region, found, kernels) if kernels else []
        except Obstacle as obstacle:
            unfused = str(obstacle)
    elif kernels and resembles_attention(region):
        unfused = (
            "its softmax has a sink, has where= or divides after the second matmul, or its weights "
            "have another use or gradient"
        )
    return TileableRegion(
        region, enclosing, ways, "" if ways else next(iter(obstacles), ""), unfused
    )


def _on_kernels(
    region: Region, attention: Attention, kernels: Mapping[str, Kernel]
) -> list[TilingMethod]:
    standard, operands = standard_in(attention, region.graph), attention.operands

    def way(form: Any, kernel: Kernel) -> TilingMethod:
        cuts, dim = [()] * len(operands), attention.dims[0]
        return TilingMethod(
            form, dim, region, (), operands, cuts, lambda _: Fused(standard, kernel), standard
        )

    return [way(form, kernel) for form, kernel in kernels.items()]


def _scales_later(head: Region) -> bool:
    """Whether a gradient may be taken before its scale is known. In float16 it would underflow."""
    program = head.excerpt().program
    made = (program.avals[v] for node in program.nodes for v in node.outputs)
    is_short = any(getattr(aval, "dtype", None) == np.float16 for aval in made)
    return not is_short and all(map(has_linear_rule, program.walk()))


def _along(region: Region, form: MethodName, dim: int) -> TilingMethod:
    program, sources = region.excerpt()
    axes = follow(program, region.seed, dim)
    needs_grad: Collection[int] = [
        i for i, v in enumerate(region.outputs) if v in region.graph.needs_grad
    ]
    require_joinable(axes, needs_grad)
    if form == "summed" and axes.wanted[0] != SUM:
        raise Obstacle("its loss is no sum over that axis")
    states = input_states(axes)
    slots = Slots.of(list(zip(sources, states, strict=True)))

    def build(sizes: Sequence[int]) -> Function:
        loop = Loop(axes, slots, *sizes)
        return loop.summed() if form == "summed" else loop.recomputed()

    operands, cuts = [sources[i] for i in slots.first], [(bool(states[i]),) for i in slots.first]
    return TilingMethod(form, dim, region, (axes.length,), operands, cuts, build, axes)


def _rehearse(way: TilingMethod, sizes: Sequence[int]) -> None:
    graph, fn = way.region.graph, way.build(sizes)
    moving = [i for i, v in enumerate(way.operands) if v in graph.needs_grad]
    losses = [i for i, v in enumerate(way.region.outputs) if v in graph.needs_grad]

    def both_passes(*args: Value) -> object:
        def needs_grad(given: dict[int, Value]) -> list[Value]:
            results = fn(*(given.get(i, x) for i, x in enumerate(args)))
            return [results[i] for i in losses]

        results, pullback = jax.vjp(needs_grad, {i: args[i] for i in moving})
        return pullback([zeros_of(jax.typeof(x)) for x in results])

    jax.make_jaxpr(both_passes)(*(graph.program.avals[v] for v in way.operands))
