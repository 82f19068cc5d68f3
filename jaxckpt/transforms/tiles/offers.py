"""Picks the few tilings of a loss that are worth a full estimate.

Regions times methods times tile sizes are far too many to trace. So each region is estimated alone,
and a tiling takes each region's fastest option whose tiles stay within a cap on their bytes. The
caps start at the size of the regions' own inputs and outputs, and grow by a fixed factor.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from jaxckpt.problem.plan import Plan
from jaxckpt.problem.row_tiles import RowTiles
from jaxckpt.recompute.choices import evenly_spaced
from jaxckpt.rewrites.tiling.enlarging import ends_of
from jaxckpt.rewrites.tiling.graph import Graph
from jaxckpt.rewrites.tiling.methods import TilingMethod
from jaxckpt.rewrites.tiling.sites import TileableRegion, TileableRegions, TileChoice, Tiling
from jaxckpt.transforms.tiles import estimates

_CAP_STEP = 4
_MAX_CAPS = 6
# A smaller tile is taken if it is at most this much slower, and a gain below it is no gain.
_SLACK = 1.03


class _Option(NamedTuple):
    """One way to run a region: `method` is the index of its method, or None to leave it whole.

    `nbytes` is the size of the largest value in one tile, and of ends that another method avoids.
    """

    seconds: float
    nbytes: int
    method: int | None = None
    sizes: tuple[int, ...] = ()


class TilingOffer(NamedTuple):
    """A tiling, and roughly how many seconds it adds to one microbatch."""

    tiling: Tiling
    seconds: float


class TileOffers:
    """The tileable regions of a plan's loss on a microbatch of `rows`, and their best tilings.

    Attributes:
        within: Returns the fastest tiling whose tiles stay within a cap in bytes.
        tiled: Returns the loss under a tiling. Call it in the plan's context.
    """

    def __init__(self, plan: Plan, rows: int) -> None:
        gradient, program = plan.gradient, plan.program(rows)
        self.hardware, self.vendors = gradient.placement.hardware, gradient.vendors
        losses = plan.split.phases.needs_grad if isinstance(plan.split, RowTiles) else [0]
        graph = Graph(program, range(gradient.weights), range(gradient.trained), losses)
        self._context, splits = plan.context, plan.input_splits(program)
        with self._context():
            self.regions = TileableRegions(
                graph,
                splits,
                kernels=self.vendors.kernels,
                hardware=self.hardware,
                enlarges=functools.partial(_enlarges, plan, rows),
            )
        self._options: dict[tuple[object, ...], list[_Option]] = {}
        self.within, self.tiled = functools.cache(self._within), functools.cache(self.regions.tiled)

    @functools.cached_property
    def caps(self) -> list[float]:
        """Falling caps that give different tilings. The first tiles only where that is faster."""
        if not (sizes := [region.nbytes for region in self.regions if region.methods]):
            return []
        least = self._least_cap
        steps = max(math.ceil(math.log(max(sizes) / least, _CAP_STEP)), 1)
        caps = [math.inf, *(least * _CAP_STEP**i for i in reversed(range(steps)))]
        distinct = {self.within(cap).tiling: cap for cap in caps}
        found = [cap for tiling, cap in distinct.items() if tiling]
        # Without large ones among them, a roomy budget would get tiles that suit a tight one.
        found = [*found[:1], *evenly_spaced(found[1:], _MAX_CAPS - 1)]
        # Small blocks take less than a kernel's workspace, so they set the minimum memory.
        is_fused = any(x.form in self.vendors.kernels for x in self.within(least).tiling)
        return [*found, least - 1] if is_fused else found

    def works(self, choice: TileChoice) -> bool:
        """Tells whether JAX accepts the shapes and shardings of a choice's tiles in both passes."""
        with self._context():
            return self.regions.works(choice)

    def can_apply(self, tiling: Tiling) -> bool:
        """Tells whether a stored tiling applies to this program, on this device."""
        return self.regions.offers(tiling) and not any(
            self.kernel_failures(self.regions[choice.site], choice.form) for choice in tiling
        )

    def kernel_failures(self, region: TileableRegion, name: str | None = None) -> list[str]:
        """Says why each fused kernel, or the one called `name`, cannot run a region here."""
        found = (
            self.vendors.why_unusable(self.vendors.kernels[method.form], standard.problem)
            for _, method, standard in region.kernel_methods
            if name in (None, method.form)
        )
        return list(filter(None, found))

    def has_kernel(self, region: TileableRegion) -> bool:
        """Tells whether some fused kernel can run a region here."""
        return any(
            not self.kernel_failures(region, method.form) for _, method, _ in region.kernel_methods
        )

    def declined(self, tiling: Tiling) -> list[int]:
        """Lists the regions that a fused kernel could run here, but `tiling` runs otherwise."""
        fused = {choice.site for choice in tiling if choice.form in self.vendors.kernels}
        regions = enumerate(self.regions if tiling else ())
        return [i for i, region in regions if i not in fused and self.has_kernel(region)]

    @functools.cached_property
    def _least_cap(self) -> int:
        # Around a scatter, a tile also holds the rows that it gathers, and their gradients.
        regions = (x for x in self.regions if x.methods)
        return math.ceil(max(_boundary_bytes(x) / (8 if x.region.indices else 2) for x in regions))

    def _within(self, cap: float) -> TilingOffer:
        """Picks each region's fastest option within `cap` bytes, or its smallest if none is."""
        added: dict[TileChoice, float] = {}
        for i, region in enumerate(self.regions):
            whole, *tiles = self._options_of(i)
            # A head's tile holds its logits and their gradient, and a layer's several such arrays.
            is_head = cap > self._least_cap and region.is_head
            room = max(2 * cap if is_head else cap, _pointless_below(region))
            allowed = [x for x in tiles if x.nbytes <= room]
            allowed = allowed or sorted(tiles, key=lambda x: x.nbytes)[:1]
            least = min((x.seconds for x in allowed), default=math.inf)
            if allowed and (whole.nbytes > cap or least * _SLACK < whole.seconds):
                near = (x for x in allowed if x.seconds <= least * _SLACK)
                option = min(near, key=lambda x: (x.nbytes, x.seconds))
                added[self._choice(i, option)] = region.repeats * (option.seconds - whole.seconds)
        covered = self.regions.covered_by(tuple(added))
        tiling = tuple(choice for choice in added if choice.site not in covered)
        return TilingOffer(tiling, sum(map(added.__getitem__, tiling)))

    def _choice(self, i: int, option: _Option) -> TileChoice:
        method = self.regions[i].methods[option.method or 0]
        return TileChoice(i, method.form, method.dim, option.sizes)

    def _options_of(self, i: int) -> list[_Option]:
        """Lists region `i` left whole, and then each method that works, at each useful size."""
        region = self.regions[i]
        # Regions of one kind may still differ in a constant mask, which a kernel must know.
        kind = (region.kind, *(standard.problem for _, _, standard in region.kernel_methods[:1]))
        if kind not in self._options:
            forward, _ = estimates.forward_cost(region, self.hardware)
            options = []
            for n, method in enumerate(region.methods):
                for sizes in filter(method.takes, _tile_sizes(method)):
                    seconds = estimates.tiled_seconds(region, method, sizes, forward, self.hardware)
                    share = math.prod(a / b for a, b in zip(sizes, method.lengths, strict=True))
                    options.append(_Option(seconds, math.ceil(region.nbytes * share), n, sizes))
            whole = _Option(estimates.whole_seconds(region, forward), region.nbytes)
            options = [_with_ends(region, x) for x in options + self._on_kernels(region)]
            self._options[kind] = [_with_ends(region, whole), *self._working(i, options)]
        return self._options[kind]

    def _on_kernels(self, region: TileableRegion) -> list[_Option]:
        """Lists the kernels that work. A trial takes seconds, so one that cannot win gets none."""
        options, found = [], list[_Option]()
        for n, method, standard in region.kernel_methods:
            kernel, problem = self.vendors.kernels[method.form], standard.problem
            if not kernel.refusal(problem):
                seconds = estimates.fused_seconds(region, kernel, problem, self.hardware)
                nbytes = max(kernel.square_bytes(problem), self._least_cap)
                options.append(_Option(seconds, nbytes, n))
        for option in sorted(options):
            could_win = all(option.nbytes < other.nbytes for other in found)
            if could_win and not self.kernel_failures(
                region, region.methods[option.method or 0].form
            ):
                found.append(option)
        return found

    def _working(self, i: int, options: list[_Option]) -> list[_Option]:
        """Returns the working options that no other beats in both memory and time.

        Only options on that front are tried, and it is drawn again when one of them fails.
        """
        while True:
            best: list[_Option] = []
            for option in sorted(options, key=lambda x: (x.nbytes, x.seconds)):
                if not best or option.seconds < best[-1].seconds:
                    best.append(option)
            if not (broken := {x.method for x in best if not self.works(self._choice(i, x))}):
                return best
            options = [x for x in options if x.method not in broken]


def offers_for(plan: Plan, rows: int) -> TileOffers:
    """Returns the offers for a plan's loss, which all plans with the same program share."""
    key, cache = (TileOffers, plan.program(rows)), plan.gradient.cache
    if key not in cache:
        cache[key] = TileOffers(plan, rows)
    return cache[key]


def _enlarges(plan: Plan, rows: int, length: int) -> bool:
    """Tells whether to enlarge regions along an axis. Along the batch, microbatches do better."""
    gradient = plan.gradient
    if gradient.reduction.shards > 1:
        return False
    return length != rows or (not plan.split and bool(gradient.batch.mixing))


def _with_ends(region: TileableRegion, option: _Option) -> _Option:
    """Adds to an option's bytes those of the region's ends that its enlarged method would spare."""
    larger = next((x for x in region.methods if x.form == "enlarged"), None)
    if not larger or (option.method is not None and region.methods[option.method] is larger):
        return option
    sizes = region.region.graph.program.sizes
    own, others = (sum(sizes[v] for v in ends_of(x)) for x in (region.region, larger.region))
    return option._replace(nbytes=option.nbytes + max(own - others, 0))


def _boundary_bytes(region: TileableRegion) -> int:
    """Returns the size of the largest activation that enters or leaves, and so exists whole."""
    graph = region.region.graph
    ends = {*region.methods[0].operands, *region.region.outputs} - graph.weights
    smaller = (v for v in ends if graph.width(v) < graph.width(region.region.largest))
    return max((graph.program.sizes[v] for v in smaller), default=1)


def _pointless_below(region: TileableRegion) -> int:
    """Returns the size below which a tile saves next to nothing beside the region's weights."""
    graph = region.region.graph
    weights = graph.weights.intersection(region.methods[0].operands) if region.methods else ()
    return max((region.methods[0].held_bytes(v) for v in weights), default=0) // 4


def _tile_sizes(method: TilingMethod) -> Iterator[tuple[int, ...]]:
    """Yields tile sizes near each power of two. A fused kernel has none."""
    # The last shard of a length that the mesh does not divide is short by all of the padding.
    length = max(method.lengths, default=0)
    longest = length - (method.shards - 1) * math.ceil(length / method.shards)
    for size in (2**power for power in range(longest.bit_length()) if 2**power < longest):
        if len(method.lengths) == 1:
            yield (method.shards * _dividing(longest, size),)
        else:
            queries, keys = method.lengths
            yield from ((_even(queries, size), _even(keys, factor * size)) for factor in (1, 2))


def _dividing(length: int, size: int) -> int:
    """Returns a size just below `size` that leaves no shorter last tile to compile, if any does."""
    step = 8 if size > 16 else 1
    return next((n for n in range(size, size // 2, -step) if length % n == 0), size)


def _even(length: int, size: int) -> int:
    """Shrinks `size` until the same number of blocks covers `length` with the least overlap."""
    exact = math.ceil(length / math.ceil(length / size))
    return min(8 * math.ceil(exact / 8), size, length) if length % exact else exact
