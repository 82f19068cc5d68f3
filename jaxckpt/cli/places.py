"""Reading a command's arguments as a folder of steps and a step in it."""

import argparse
import re

from jaxckpt.errors import CheckpointError, ConfigError
from jaxckpt.storage.config import CheckpointConfig
from jaxckpt.storage.steps import folder
from jaxckpt.storage.stores.base import Store
from jaxckpt.storage.stores.opening import open_store

HELP = "a checkpoint_dir, or one step's folder in it"


def step_number(text: str) -> int:
    if not re.fullmatch(r"[0-9]+", text):
        raise argparse.ArgumentTypeError(f"a step is a whole number, not {text!r}")
    return int(text)


def locate(text: str, step: int | None = None) -> tuple[Store, int | None]:
    """Returns the folder of steps, and the step that `text` or `step` names, if either does."""
    root = open_store(str(CheckpointConfig(text).checkpoint_dir))
    try:
        root.children()
    except (FileNotFoundError, NotADirectoryError):
        raise CheckpointError(f"There is no folder {root}. Give {HELP}.") from None
    above, _, name = root.location.rpartition("/")
    if above == "gs:/":
        return root, step
    parent = open_store(above or "/")
    named = folder.step_named(parent, name)
    if named is None:
        return root, step
    if step not in (None, named):
        raise ConfigError(f"{text} is the folder of step {named}. For step {step}, give {parent}.")
    return parent, named
