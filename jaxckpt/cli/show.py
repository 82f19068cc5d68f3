"""Show a step's tree, with the shape and type of each leaf."""

import argparse
import json
import math
from typing import Any

from jaxckpt.cli.output import Report, number, path_text, table
from jaxckpt.cli.steps import step_number
from jaxckpt.storage.format.entries import ARRAYS, BASE, Entry, Tree
from jaxckpt.storage.format.metrics import flatten
from jaxckpt.storage.steps import finding, folder

_EXTRA_CHARACTERS = 500


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", help=finding.PLACE)
    parser.add_argument("step", nargs="?", type=step_number, help="default: the newest")


def run(arguments: argparse.Namespace) -> Report:
    root, named = finding.locate(arguments.folder, arguments.step)
    chosen = finding.find(root, named)
    step, notes = chosen.step, chosen.notes
    found: Any  # A `Manifest` or a `ForeignStep`, which have the fields below in common.
    if not chosen.writer:
        found = folder.check(root, step, folder.no_file)
    else:
        from jaxckpt.storage.foreign.step import ForeignStep

        found = ForeignStep(root, chosen)
        notes = found.notes

    data = {"folder": str(root), "step": step, "metrics": found.metrics, "extra": found.extra}
    lines = [f"Step {step} in {root}"]
    lines += [f"{name}: {number(value)}" for name, value in flatten(found.metrics)]
    if found.extra is not None:
        text = json.dumps(found.extra, ensure_ascii=False, default=repr)
        cut = "... (--json has all of it)" if len(text) > _EXTRA_CHARACTERS else ""
        lines.append(f"extra: {text[:_EXTRA_CHARACTERS]}{cut}")
    for name, tree in {"state": found.state, "gradients": found.gradients}.items():
        data[name] = tree and [_leaf_data(entry) for entry in _leaves(tree)]
        if tree:
            lines += ["", *_listing(name, _leaves(tree))]
    return Report(data, lines, problems=notes)


def _leaves(tree: Tree) -> list[Entry]:
    """Returns the entries to list: the stored leaves, and those that the save left out."""
    return [entry for entry in tree.entries if entry.is_leaf or entry.kind in ("omitted", BASE)]


def _leaf_data(entry: Entry) -> dict[str, Any]:
    """Returns what the JSON output says of one leaf."""
    data: dict[str, Any] = {"path": entry.path, "kind": entry.kind}
    if entry.kind in (*ARRAYS, BASE):
        data |= {"dtype": _type_name(entry), "shape": _shape(entry)}
    elif entry.kind == "literal":
        data["value"] = entry.value
    return data


def _listing(name: str, leaves: list[Entry]) -> list[str]:
    """Returns a table of `leaves` under the heading `name`, with their total of elements."""
    rows, counts = [], []
    for entry in leaves:
        if entry.kind in ARRAYS:
            counts.append(math.prod(_shape(entry)))
            cells = [_type_name(entry), str(_shape(entry)), f"{counts[-1]:,}"]
        elif entry.kind == BASE:
            cells = [entry.dtype, str(entry.shape), "in the base"]
        else:
            cells = ["not saved" if entry.kind == "omitted" else f"{entry.value!r:.40}", "", ""]
        rows.append([path_text(entry.path), *cells])
    rows.append(["total", "", "", f"{sum(counts):,}"])
    return table([name, "type", "shape", "elements"], rows, right={3})


def _type_name(entry: Entry) -> str:
    if entry.kind == "bytes":
        return "bytes"
    return f"key<{entry.impl}>" if entry.kind == "key" else entry.dtype


def _shape(entry: Entry) -> tuple[int, ...]:
    """Returns the shape that the user knows, which for a random key lacks the axis of its data."""
    return entry.shape[:-1] if entry.kind == "key" else entry.shape
