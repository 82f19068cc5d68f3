"""Puts a plan's tiles into the user's terms, and says why a wide tensor is left whole."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from rich.table import Table
from rich.text import Text

from jaxckpt.planning.prices import Prices
from jaxckpt.recompute.layers import path_of
from jaxckpt.recompute.report import folded, sets_the_minimum, tiling_advice
from jaxckpt.recompute.summary import largest_tensors
from jaxckpt.rewrites.tiling.sites import SMALLEST, TileableRegion, TileChoice
from jaxckpt.sizes import format_size
from jaxckpt.text import simple_table


@dataclasses.dataclass(frozen=True)
class Tiled:
    """A region of the model that runs in tiles.

    Attributes:
        path: That of the module or scope around it.
        method: How it runs.
        shape: That of its widest tensor, which is never whole in memory.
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


def tiled_in(prices: Prices, rows: int) -> tuple[Tiled, ...]:
    traces = prices.traces
    return tuple(_described(traces.sites(rows)[c.site], c) for c in traces.tilings.get(rows, ()))


def tile_table(regions: Sequence[Tiled]) -> Table:
    table = simple_table(
        "Tiled, and how", "Widest tensor, its tile", "Saves", "Count", right=(2, 3)
    )
    alike: dict[Tiled, list[str]] = {}
    for region in regions:
        alike.setdefault(dataclasses.replace(region, path=""), []).append(region.path)
    for x, paths in alike.items():
        name = f"{folded(list(dict.fromkeys(paths)))}\n  {x.method}"
        shapes = f"{list(x.shape)}\n{list(x.tile) or 'on the chip'}"
        cells = (name, shapes, format_size(x.saved_bytes), str(x.count * len(paths)))
        table.add_row(*map(Text, cells))
    return table


def advice(prices: Prices, rows: int, activations: int, *, planned: bool) -> Iterator[str]:
    """On tensors that set the floor. Unless tiles were `planned`, no site is looked for."""
    largest = largest_tensors(prices.analysis(rows))
    sites = prices.traces.sites(rows) if planned else ()
    stuck = {
        s.kind: s for s in reversed(sites) if s.obstacle and sets_the_minimum(s.nbytes, activations)
    }
    for site in stuck.values():
        shape = list(site.region.graph.program.shape(site.region.seed))
        yield f"A tensor of shape {shape} in {path_of_site(site)} is not tiled, as {site.obstacle}."
    widest = largest[0].nbytes if largest else 0
    if widest >= SMALLEST and all(site.nbytes < widest for site in sites):
        yield from filter(None, [tiling_advice(largest, activations)])


def _described(site: TileableRegion, choice: TileChoice) -> Tiled:
    way = site.way(choice.form, choice.dim)
    shape = site.region.graph.program.shape(site.region.seed)
    cut = dict(zip(way.seed_dims, choice.sizes, strict=True))
    tile = tuple(cut.get(dim, size) for dim, size in enumerate(shape) if cut)
    saved = site.nbytes - site.nbytes * math.prod(tile) // math.prod(shape)
    return Tiled(path_of_site(site), way.method, shape, tile, saved, site.repeats)


def path_of_site(site: TileableRegion) -> str:
    """That of the module around all of the region, or else around its widest value."""
    outer = [frame for node in site.enclosing for frame in node.frames]
    nodes = site.region.nodes
    shared = [frame for frame in nodes[0].frames if all(frame in node.frames for node in nodes)]
    widest = site.region.graph.makers[site.region.seed]
    return path_of([*outer, *shared]) or path_of([*outer, *widest.frames]) or "the loss"
