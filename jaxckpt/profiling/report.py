"""`Profile`, the result of `profile`, and how it prints."""

import dataclasses
import html
import os
import pathlib
import typing
from collections.abc import Iterator
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from jaxckpt.buffers.memory import Buffer, StepMemory
from jaxckpt.buffers.names import Phase
from jaxckpt.buffers.table import PADDING, buffer_table
from jaxckpt.profiling.page import page_of
from jaxckpt.sizes import format_size
from jaxckpt.text import render, simple_table


@dataclasses.dataclass(frozen=True, repr=False)
class Profile:
    """Where a step's memory goes on one device. It prints as a table, and draws in a notebook.

    Attributes:
        name: The function's name.
        device: The kind of device that it was compiled for.
        devices: How many of those it runs on.
        device_bytes: The memory of one, or 0 if that is not known.
        memory: All its `buffers`, with the bytes that they hold at each operation as `levels`.
        before: For a planned step, the same of the step without its plan, and else None.
        budget_bytes: The plan's budget, or 0.
        minimum_bytes: The least budget that the step can meet, or None if that was not looked for.
        leanest: The buffers of the plan that meets it, if that fits the device.
        notes: What else there is to know.
    """

    name: str
    device: str
    devices: int
    device_bytes: int
    memory: StepMemory
    before: StepMemory | None = None
    budget_bytes: int = 0
    minimum_bytes: int | None = None
    leanest: StepMemory | None = None
    notes: tuple[str, ...] = ()
    _way: str = 'memory="min"'

    @property
    def peak_bytes(self) -> int:
        """The compiler's total, which is that of `at_peak` and `padding_bytes`."""
        return self.memory.peak_bytes

    @property
    def at_peak(self) -> tuple[Buffer, ...]:
        """The buffers at the peak, largest first.

        Each has `nbytes`, `shape`, `dtype`, `module`, `operation`, `phase` (its pass), an
        argument's `name`, and `source`, which has `file`, `line` and `function`.
        """
        return self.memory.at_peak

    @property
    def padding_bytes(self) -> int:
        """The gaps between the buffers at the peak, from alignment and fragmentation."""
        return self.memory.padding_bytes

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the report as one HTML file that needs no network. It quotes the source lines."""
        pathlib.Path(path).expanduser().write_text(self._page(), encoding="utf-8")

    def to_dict(self) -> dict[str, Any]:
        """Returns the figures and the buffers at the peak as plain values, for JSON."""
        facts = ("name", "device", "devices", "device_bytes", "budget_bytes", "minimum_bytes")
        data = {name: getattr(self, name) for name in facts} | _as_data(self.memory)
        others = {"before": self.before, "leanest": self.leanest}
        return data | {k: x and _as_data(x) for k, x in others.items()} | {"notes": [*self.notes]}

    def __rich__(self) -> Group:
        return Group(*self._parts())

    def __repr__(self) -> str:
        return render(self)

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles and script apart from the notebook's.
        style = "width: 100%; height: 760px; border: 0; resize: vertical"
        page = html.escape(self._page())
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'

    def _parts(self) -> Iterator[RenderableType]:
        yield Text(self._headline(), style="bold")
        yield _pass_table(self._views())
        for title, memory in self._views().items():
            if memory is self.leanest:
                continue
            if self.before:
                yield Text(f"At the peak, {title.lower()}:")
            rows = 12 if memory is self.memory else 6
            yield buffer_table(
                memory.at_peak, memory.peak_bytes, padding=memory.padding_bytes, rows=rows
            )
        yield from map(Text, self._closing())

    def _views(self) -> dict[str, StepMemory]:
        """Returns each version of the step that there is, by its title."""
        views = {"As written": self.memory}
        if self.before and self.before is not self.memory:
            views = {"Before the plan": self.before, "After the plan": self.memory}
        return views | ({"Leanest plan": self.leanest} if self.leanest else {})

    def _headline(self) -> str:
        where = self.device if self.devices == 1 else f"each of {self.devices} × {self.device}"
        text = f"The peak of {self.name} is {format_size(self.peak_bytes)} on {where}"
        if self.device_bytes:
            text += f", which has {'only ' if self.peak_bytes > self.device_bytes else ''}"
            text += format_size(self.device_bytes)
        budget = f" Its budget is {format_size(self.budget_bytes)}." if self.budget_bytes else ""
        return f"{text}.{budget}"

    def _closing(self) -> list[str]:
        """Returns the notes, and last what a budget could do."""
        if self.minimum_bytes is None:
            return [*self.notes]
        least = format_size(self.minimum_bytes)
        if self.minimum_bytes >= self.peak_bytes:
            text = "No budget brings the peak down any further."
        elif self.leanest:
            text = f"A budget could bring the peak down to {least}, with {self._way}."
        else:
            text = f"The least that a budget could bring the peak down to is {least}."
        return [*self.notes, text]

    def _page(self) -> str:
        limits = {"budget": self.budget_bytes, "device": self.device_bytes}
        return page_of(self._headline(), self._views(), limits, self._closing())


def _pass_table(views: dict[str, StepMemory]) -> Table:
    """Divides the peak by pass, with a column for each version of the step."""
    titles = list(views) if len(views) > 1 else ["Size"]
    table = simple_table("At the peak", *titles, right=range(1, len(views) + 1))
    for phase in typing.get_args(Phase):
        sizes = [sum(x.nbytes for x in v.at_peak if x.phase == phase) for v in views.values()]
        if any(sizes):
            table.add_row(phase, *map(format_size, sizes))
    table.add_row(PADDING, *(format_size(x.padding_bytes) for x in views.values()))
    table.add_row("total", *(format_size(x.peak_bytes) for x in views.values()), style="bold")
    return table


def _as_data(memory: StepMemory) -> dict[str, Any]:
    fields = ("nbytes", "shape", "dtype", "phase", "module", "operation", "name", "is_donated")
    buffers = [
        {name: getattr(x, name) for name in fields} | {"source": x.source and x.source._asdict()}
        for x in memory.at_peak
    ]
    return {
        "peak_bytes": memory.peak_bytes,
        "padding_bytes": memory.padding_bytes,
        "at_peak": buffers,
    }
