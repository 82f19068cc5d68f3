"""Fills `page.html` with a profile's buffers.

Names come from the user's code, so they travel as JSON, and the page only ever sets them as text.
"""

import importlib.resources
import json
import linecache
from collections.abc import Mapping, Sequence
from typing import Any

from jaxckpt.buffers.memory import StepMemory
from jaxckpt.buffers.sources import Source
from jaxckpt.buffers.table import grouped, type_of


def page_of(
    headline: str, views: Mapping[str, StepMemory], limits: Mapping[str, int], notes: Sequence[str]
) -> str:
    """Returns a page with a chart and a table for each of `views`, and a line at each limit."""
    data = {
        "headline": headline,
        "notes": notes,
        "limits": {name: size for name, size in limits.items() if size},
        "views": [_view(title, memory) for title, memory in views.items()],
    }
    # With no "<" in it, nothing in the data can end the element that holds it.
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    template = importlib.resources.files(__package__).joinpath("page.html").read_text("utf-8")
    return template.replace("{{data}}", text)


def _view(title: str, memory: StepMemory) -> dict[str, Any]:
    """Lists the buffers from the bottom of the chart up, with each string stored once."""
    strings: dict[str, int] = {}

    def numbered(*texts: str) -> list[int]:
        return [strings.setdefault(text, len(strings)) for text in texts]

    # The oldest lie lowest, so that a band never rises.
    buffers = sorted(
        memory.buffers,
        key=lambda x: (x.is_temporary, x.start, -x.stop, x.phase, x.position),
    )
    places = {id(x): i for i, x in enumerate(buffers)}
    rows = [
        [
            *(x.nbytes, x.start, x.stop),
            *numbered(x.phase, type_of(x), x.name + ", donated" * x.is_donated or x.module),
            *numbered(x.operation if x.is_temporary else "", *_line(x.source)),
        ]
        for x in buffers
    ]
    groups = [
        [
            x.nbytes,
            *numbered(x.phase, x.contents, x.name, *_line(x.source)),
            [places[id(member)] for member in x.buffers],
        ]
        for x in grouped(memory.at_peak)
    ]
    return {
        "title": title,
        "length": memory.length,
        "peak": memory.peak_bytes,
        "peakTime": memory.peak_time,
        "padding": memory.padding_bytes,
        "buffers": rows,
        "groups": groups,
        "strings": list(strings),
    }


def _line(source: Source | None) -> tuple[str, str]:
    """Returns where a line is, and its code."""
    if source is None:
        return "", ""
    return str(source), linecache.getline(source.file, source.line).strip()[:200]
