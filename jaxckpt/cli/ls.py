"""List the steps, with their time, size and metrics.

Files are checked for their size only. `verify` reads them.
"""

import argparse
import datetime

from jaxckpt.cli.output import Report, number, table
from jaxckpt.cli.steps import StepRow, check_step, report_on
from jaxckpt.sizes import format_size
from jaxckpt.storage.format.metrics import flatten
from jaxckpt.storage.steps import finding, folder, others


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", help=finding.PLACE)


def run(arguments: argparse.Namespace) -> Report:
    root, only = finding.locate(arguments.folder)
    if only is None:
        survey = others.survey(root)
        # Each step's number, and the program that wrote it unless that is jaxckpt.
        steps = [(other.step, other.kind) for other in survey.steps]
        steps += [(step, "") for step in folder.own_steps(root)]
        aside, unread = folder.set_aside(root), survey.unreadable + survey.nearby
    else:
        one = finding.find(root, only)
        steps, aside, unread = [(one.step, one.writer)], [], []
    checked = (
        StepRow(step, writer.lower()) if writer else check_step(root, step, folder.no_file, "whole")
        for step, writer in steps
    )
    rows = sorted((row for row in checked if row.status != "removed"), key=lambda row: row.step)

    header = ["step", "time", "size", "status", "metrics"]
    lines = table(header, list(map(_cells, rows)), {0, 2}) if rows else [f"No steps in {root}."]
    if aside:
        lines.append(f"Set aside: {', '.join(aside)}")
    if unread:
        lines.append(f"Not read as steps: {others.listed(unread)}")
    data = {"folder": str(root), "steps": list(map(vars, rows)), "set_aside": aside}
    return report_on(rows, data | {"not_read": [other.name for other in unread]}, lines)


def _cells(row: StepRow) -> list[str]:
    time = "" if row.time is None else _local_time(row.time)
    size = "" if row.bytes is None else format_size(row.bytes)
    metrics = " ".join(f"{name}={number(value)}" for name, value in flatten(row.metrics))
    return [str(row.step), time, size, row.status, metrics]


def _local_time(seconds: float) -> str:
    """Formats a Unix time in the local zone, or as a number if it is no valid date."""
    try:
        return f"{datetime.datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M:%S}"
    except (OverflowError, OSError, ValueError):
        return number(seconds)
