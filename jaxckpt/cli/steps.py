"""Holds what the subcommands that inspect steps share: their numbers, and their status."""

import argparse
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxckpt.cli.output import Exit, Report
from jaxckpt.errors import CheckpointError, CorruptCheckpointError
from jaxckpt.storage.steps import folder
from jaxckpt.storage.stores.base import Store


@dataclasses.dataclass(frozen=True)
class StepRow:
    """What a listing says of one step. The fields are the keys in the JSON of `ls`."""

    step: int
    status: str
    time: float | None = None
    bytes: int | None = None
    metrics: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    error: str | None = None


def step_number(text: str) -> int:
    """Parses a step's number for argparse. Unlike `int`, it takes only the digits 0 to 9."""
    if not (text.isascii() and text.isdecimal()):
        raise argparse.ArgumentTypeError(f"a step is a whole number, not {text!r}")
    return int(text)


def check_step(root: Store, step: int, read: Callable[[str], bool], if_passed: str) -> StepRow:
    """Checks the sizes of a step's files, and the checksums of those that `read` chooses.

    The row's status is `if_passed`, "damaged", "unreadable", or "removed" if a writer has just
    removed the step.
    """
    try:
        found = folder.check(root, step, read)
    except folder.StepGoneError:
        return StepRow(step, "removed")
    except CheckpointError as error:
        status = "damaged" if isinstance(error, CorruptCheckpointError) else "unreadable"
        return StepRow(step, status, error=str(error))
    size = sum(file.size for file in found.files.values())
    return StepRow(step, if_passed, time=found.time, bytes=size, metrics=found.metrics)


def report_on(rows: Sequence[StepRow], data: dict[str, Any], lines: Sequence[str]) -> Report:
    """Returns a report with the errors of `rows`, and the exit code of the worst of them."""
    codes = {"damaged": Exit.DAMAGED, "unreadable": Exit.FAILED}
    code = max((codes.get(row.status, Exit.OK) for row in rows), default=Exit.OK)
    return Report(data, lines, code, [row.error for row in rows if row.error])
