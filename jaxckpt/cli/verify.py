"""Compare every file of every step, or of some steps, with its checksum."""

import argparse

from jaxckpt.cli.output import Report, table
from jaxckpt.cli.steps import check_step, report_on, step_number
from jaxckpt.storage.steps import finding, folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", help=finding.PLACE)
    parser.add_argument("steps", nargs="*", type=step_number, help="default: all")


def run(arguments: argparse.Namespace) -> Report:
    located = [finding.locate(arguments.folder, step) for step in arguments.steps or [None]]
    root = located[0][0]
    steps = sorted({step for _, one in located for step in finding.verifiable(root, one)})
    if not steps:
        raise finding.no_such_step(root, None)
    rows = [check_step(root, step, folder.every_file, if_passed="sound") for step in steps]
    data = [{"step": row.step, "status": row.status, "error": row.error} for row in rows]
    lines = table(["step", "status"], [[str(row.step), row.status] for row in rows], right={0})
    return report_on(rows, {"folder": str(root), "steps": data}, lines)
