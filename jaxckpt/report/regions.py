"""Prints the regions that a plan runs in tiles as a table."""

import dataclasses

from rich.table import Table
from rich.text import Text

from jaxckpt.recompute.report import folded
from jaxckpt.sizes import format_size
from jaxckpt.text import render, simple_table
from jaxckpt.transforms.tiles.described import Tiled


class TiledRegions(tuple[Tiled, ...]):
    """A tuple of the regions that run in tiles, which prints with like regions in one row."""

    def __rich__(self) -> Table | Text:
        if not self:
            return Text("Nothing is tiled.")
        headers = "Tiled, and how", "Largest tensor, its tile", "Saves", "Count"
        table = simple_table(*headers, right=(2, 3))
        alike: dict[Tiled, list[str]] = {}
        for region in self:
            alike.setdefault(dataclasses.replace(region, path=""), []).append(region.path)
        for x, paths in alike.items():
            name = f"{folded(list(dict.fromkeys(paths)))}\n  {x.method}"
            shapes = f"{list(x.shape)}\n{list(x.tile) or 'on the chip'}"
            table.add_row(name, shapes, format_size(x.saved_bytes), str(x.count * len(paths)))
        return table

    def __str__(self) -> str:
        return render(self)
