"""Picks the few tilings of a loss that are worth pricing in full.

Each site is priced alone here, and roughly. A tiling is then the fastest way for each site whose
tiles stay within a cap, for caps from the narrow ends of the sites upward.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxckpt.cost.operations import kernel_seconds, measure
from jaxckpt.devices.rates import Hardware
from jaxckpt.ir.axes.analysis import Axes
from jaxckpt.ir.axes.states import Mapped
from jaxckpt.recompute.choices import evenly_spaced
from jaxckpt.rewrites.tiling.attention import Attention
from jaxckpt.rewrites.tiling.blocks import share_visited, sums_rows_apart, waits_for_host
from jaxckpt.rewrites.tiling.fused.problem import Kernel, Problem
from jaxckpt.rewrites.tiling.graph import matmuls_in
from jaxckpt.rewrites.tiling.sites import (
    MethodName,
    TileableRegion,
    TileChoice,
    Tiling,
    TilingMethod,
)
from jaxckpt.training.traces import Traces

# The time of both passes, in forward passes.
_PLAIN = 3.0
_PASSES: dict[MethodName, float] = {"summed": 3.0, "blocks": 3.6, "recomputed": 4.0}
_CAP_STEP = 4
_MAX_CAPS = 6
# A smaller tile is taken if it is at most this much slower, and a gain below it is no gain.
_SLACK = 1.03


class _Option(NamedTuple):
    """`nbytes` are those of the widest value in a tile. Without a `way`, the site stays whole."""

    seconds: float
    nbytes: int
    way: int | None = None
    sizes: tuple[int, ...] = ()


class Offer(NamedTuple):
    """`seconds` is the rough change in time, for one microbatch."""

    tiling: Tiling
    seconds: float


class Offers:
    """Lists the tilings on offer, with their cost in time, for microbatches of `rows` rows."""

    def __init__(self, traces: Traces, rows: int) -> None:
        self._sites, self._placement = traces.sites(rows), traces.spec.placement
        self._traces, self._context = traces, functools.partial(traces.context, rows)
        self._options: dict[tuple[object, ...], list[_Option]] = {}
        self.within = functools.cache(self._within)

    @functools.cached_property
    def caps(self) -> list[float]:
        """Falling caps that give different tilings. The first tiles only where that is faster."""
        if not (sizes := [site.nbytes for site in self._sites if site.ways]):
            return []
        least, widest = self._least, max(sizes)
        steps = max(math.ceil(math.log(widest / least, _CAP_STEP)), 1)
        caps = [math.inf, *(least * _CAP_STEP**i for i in reversed(range(steps)))]
        distinct = {self.within(cap).tiling: cap for cap in caps}
        found = [cap for tiling, cap in distinct.items() if tiling]
        # Without large ones among them, a roomy budget would get tiles that suit a tight one.
        found = [*found[:1], *evenly_spaced(found[1:], _MAX_CAPS - 1)]
        # Small blocks take less than a kernel's workspace, so they set the minimum memory.
        is_fused = any(x.form in self._sites.kernels for x in self.within(least).tiling)
        return [*found, least - 1] if is_fused else found

    @functools.cached_property
    def _least(self) -> int:
        return math.ceil(max(_narrow_bytes(site) for site in self._sites if site.ways) / 2)

    def _within(self, cap: float) -> Offer:
        choices, seconds = [], 0.0
        for i, site in enumerate(self._sites):
            whole, *tiles = self._options_of(i)
            # A head's tile holds its logits and their gradient, and a layer's several such arrays.
            is_head = cap > self._least and any(way.form == "summed" for way in site.ways)
            room = max(2 * cap if is_head else cap, _pointless_below(site))
            allowed = [x for x in tiles if x.nbytes <= room]
            allowed = allowed or sorted(tiles, key=lambda x: x.nbytes)[:1]
            least = min((x.seconds for x in allowed), default=math.inf)
            if allowed and (whole.nbytes > cap or least * _SLACK < whole.seconds):
                near = (x for x in allowed if x.seconds <= least * _SLACK)
                option = min(near, key=lambda x: (x.nbytes, x.seconds))
                choices.append(self._choice(i, option))
                seconds += site.repeats * (option.seconds - whole.seconds)
        return Offer(tuple(choices), seconds)

    def _choice(self, i: int, option: _Option) -> TileChoice:
        way = self._sites[i].ways[option.way or 0]
        return TileChoice(i, way.form, way.dim, option.sizes)

    def _options_of(self, i: int) -> list[_Option]:
        """The whole site first, and then each way that works, at each size."""
        site, hardware = self._sites[i], self._placement.hardware
        # Sites of one kind may still differ in a constant mask, which a kernel must know.
        kind = (site.kind, *(standard.problem for _, _, standard in site.kernel_ways[:1]))
        if kind not in self._options:
            forward = _forward_seconds(site, hardware)
            options = [
                _priced(site, n, sizes, forward, hardware)
                for n, way in enumerate(site.ways)
                if way.lengths
                for sizes in filter(way.takes, _sizes(way))
            ]
            whole = _Option(site_seconds(site, None, hardware), site.nbytes)
            self._options[kind] = [whole, *self._working(i, options + self._on_kernels(site))]
        return self._options[kind]

    def _on_kernels(self, site: TileableRegion) -> list[_Option]:
        """Prices the fused kernels. A trial takes seconds, so one that cannot win gets none."""
        priced, found = [], list[_Option]()
        for n, way, standard in site.kernel_ways:
            kernel, problem = self._sites.kernels[way.form], standard.problem
            if not kernel.refusal(problem):
                seconds = fused_seconds(site, kernel, problem, self._placement.hardware)
                nbytes = max(kernel.square_bytes(problem), self._least)
                priced.append(_Option(seconds, nbytes, n))
        for option in sorted(priced):
            could_win = all(option.nbytes < other.nbytes for other in found)
            if could_win and not self._traces.objections(site, site.ways[option.way or 0].form):
                found.append(option)
        return found

    def _working(self, i: int, options: list[_Option]) -> list[_Option]:
        """Returns the working options that no other beats in both memory and time.

        Only options on that front are tried, and it is drawn again when one of them fails.
        """
        while True:
            best: list[_Option] = []
            for option in sorted(options, key=lambda x: (x.nbytes, x.seconds)):
                best += [option] if not best or option.seconds < best[-1].seconds else []
            with self._context():
                broken = {x.way for x in best if not self._sites.works(self._choice(i, x))}
            if not broken:
                return best
            options = [x for x in options if x.way not in broken]


def repeated_flops(site: TileableRegion, choice: TileChoice, hardware: Hardware) -> float:
    """What the backward pass of its tiles computes again. A vendor's kernel is not looked into."""
    if not site.needs_grad or choice.form not in ("recomputed", "blocks"):
        return 0.0
    program, source = site.region.excerpt().program, site.way(choice.form, choice.dim).source
    share = 1.0
    if isinstance(source, Attention):
        # Of its two matmuls, blocks repeat the first, and in half precision both once more.
        share = share_visited(source, choice.sizes) * (1.5 if sums_rows_apart(source) else 0.5)
    return site.repeats * share * measure(program, hardware, program.inputs)[1]


def _narrow_bytes(site: TileableRegion) -> int:
    """The largest activation at the site's ends, which is in memory whatever its tiles are."""
    graph = site.region.graph
    ends = {*site.ways[0].operands, *site.region.outputs} - graph.weights
    made = (v for v in ends if graph.width(v) < graph.width(site.region.seed))
    return max((graph.program.sizes[v] for v in made), default=1)


def _pointless_below(site: TileableRegion) -> int:
    """Tiles far smaller than the site's own weights save next to nothing, and take long."""
    graph = site.region.graph
    weights = graph.weights.intersection(site.ways[0].operands) if site.ways else ()
    return max((graph.program.sizes[v] for v in weights), default=0) // 4


def _sizes(way: TilingMethod) -> Iterator[tuple[int, ...]]:
    for power in range(max(way.lengths).bit_length()):
        if len(way.lengths) == 1:
            yield from [(_dividing(way.lengths[0], 2**power),)] * (2**power < way.lengths[0])
        else:
            queries, keys = way.lengths
            for factor in (1, 2) if 2**power < max(way.lengths) else ():
                yield _even(queries, 2**power), _even(keys, factor * 2**power)


def _dividing(length: int, size: int) -> int:
    """A size near it that leaves no shorter last tile to compile, if there is one."""
    step = 8 if size > 16 else 1
    return next((n for n in range(size, size // 2, -step) if length % n == 0), size)


def _even(length: int, size: int) -> int:
    """The size at which as many tiles overlap least."""
    exact = math.ceil(length / math.ceil(length / size))
    return min(8 * math.ceil(exact / 8), size, length) if length % exact else exact


def site_seconds(site: TileableRegion, choice: TileChoice | None, hardware: Hardware) -> float:
    """Estimates both passes of a site that runs whole, or in tiles, without a kernel."""
    forward = _forward_seconds(site, hardware)
    if choice is None:
        return forward * (_PLAIN if site.needs_grad else 1)
    n = site.ways.index(site.way(choice.form, choice.dim))
    return _priced(site, n, choice.sizes, forward, hardware).seconds


def fused_seconds(
    site: TileableRegion, kernel: Kernel, problem: Problem, hardware: Hardware
) -> float:
    """Estimates both passes on a fused kernel, which moves no scores to memory."""
    costs = kernel.costs(problem)[: 2 if site.needs_grad else 1]
    overhead = 4 * (problem.query_bytes / hardware.bandwidth + hardware.launch)
    if problem.padding or problem.pairs:
        overhead += hardware.round_trip
    return sum(kernel_seconds(cost, hardware) + overhead for cost in costs)


def _forward_seconds(site: TileableRegion, hardware: Hardware) -> float:
    program = site.region.excerpt().program
    return measure(program, hardware, program.inputs)[0].seconds


def _gathered_bytes(way: TilingMethod) -> int:
    """Returns what each tile sends for weights that are sharded along the batch's mesh axes.

    Under FSDP, XLA gathers them in every tile, and scatters their gradient in float32.
    """
    graph = way.region.graph
    program, total = graph.program, 0
    rows = {axis.name for axes in program.split(way.region.seed) for axis in axes if axis.leading}
    for v, cuts in zip(way.operands, way.cuts, strict=True):
        shards = math.prod(x.size for axes in program.split(v) for x in axes if x.name in rows)
        if v in graph.weights and not any(cuts):
            total += program.sizes[v] * (shards - 1) * (3 if v in graph.needs_grad else 1)
    return total


def _priced(
    site: TileableRegion, n: int, sizes: Sequence[int], forward: float, hardware: Hardware
) -> _Option:
    way, graph = site.ways[n], site.region.graph
    shares = [size / length for size, length in zip(sizes, way.lengths, strict=True)]
    visited = share_visited(way.source, sizes) if isinstance(way.source, Attention) else 1.0
    count = visited * math.prod(math.ceil(1 / share) for share in shares)
    # What a tile does not cut it reads whole in each pass, and it adds to all of its gradient.
    traffic = sum(
        graph.program.sizes[v]
        * math.prod(share for share, is_cut in zip(shares, cuts, strict=True) if is_cut)
        * (9 if v in graph.needs_grad else 3)
        * (0.3 if all(cuts) else 1)
        for v, cuts in zip(way.operands, way.cuts, strict=True)
    )
    if isinstance(way.source, Axes):
        results = zip(way.region.outputs, way.source.wanted, strict=True)
        traffic += 6 * sum(graph.program.sizes[v] for v, s in results if not isinstance(s, Mapped))
    passes = _PASSES[way.form] if site.needs_grad else 1.0
    if site.needs_grad and isinstance(way.source, Attention) and sums_rows_apart(way.source):
        passes += 0.8
    kernels = passes * (4 + 2 * matmuls_in(way.region.nodes))
    seconds = passes * forward * visited
    seconds += count * (traffic / hardware.bandwidth + kernels * hardware.launch)
    seconds += count * _gathered_bytes(way) / hardware.link
    if isinstance(way.source, Attention) and waits_for_host(way.source, sizes):
        seconds += count * (2 if site.needs_grad else 1) * hardware.round_trip
    return _Option(seconds, math.ceil(site.nbytes * math.prod(shares)), n, tuple(sizes))
