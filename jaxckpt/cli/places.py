"""Reading a command's arguments as a folder of steps and a step in it."""

import argparse
import re
from pathlib import Path

from jaxckpt.errors import CheckpointError, ConfigError
from jaxckpt.storage import CheckpointConfig, folder

HELP = "a checkpoint_dir, or one step's folder in it"


def step_number(text: str) -> int:
    if not re.fullmatch(r"[0-9]+", text):
        raise argparse.ArgumentTypeError(f"a step is a whole number, not {text!r}")
    return int(text)


def locate(text: str, step: int | None = None) -> tuple[Path, int | None]:
    """Returns the folder of steps, and the step that `text` or `step` names, if either does."""
    path = Path(CheckpointConfig(text).checkpoint_dir)
    if not path.is_dir():
        raise CheckpointError(f"There is no folder {path}. Give {HELP}.")
    named = folder.step_named(path.parent, path.name)
    if named is None:
        return path, step
    if step not in (None, named):
        raise ConfigError(
            f"{text} is the folder of step {named}. For step {step}, give {path.parent}."
        )
    return path.parent, named
