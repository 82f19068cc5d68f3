"""Decides which step is meant, among jaxckpt's own and those of other programs."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from jaxckpt.errors import CheckpointError, ConfigError
from jaxckpt.storage.config import CheckpointConfig
from jaxckpt.storage.steps import folder, others
from jaxckpt.storage.steps.recognition import Kind
from jaxckpt.storage.stores.base import Store
from jaxckpt.storage.stores.opening import open_store

PLACE = "a checkpoint_dir, or one step's folder in it"


class Found(NamedTuple):
    """A step that was found in a folder, and is not yet opened.

    Attributes:
        name: Its file or folder.
        writer: The program that wrote it, or "" for jaxckpt.
        notes: What a warning should say about the choice.
    """

    step: int
    name: str
    writer: str = ""
    notes: Sequence[str] = ()


def listed_steps(root: Store) -> list[int]:
    """Returns the whole steps. Other programs' count only until jaxckpt has saved in the folder."""
    if folder.own_steps(root):
        return folder.whole_steps(root)
    return sorted({other.step for other in others.survey(root).steps})


def find(root: Store, step: int | str | None) -> Found:
    """Returns the step of that number or name, or the newest."""
    if isinstance(step, str):
        if (named := _named(root, step)) is None:
            raise CheckpointError(f"There is no step {step} in {root}.")
        return named
    own = folder.own_steps(root)
    if step is None and own:
        return Found(own[-1], folder.step_name(own[-1]), notes=passed_over(root, own[-1]))
    if step is not None and step in own:
        return Found(step, folder.step_name(step))
    if (chosen := others.survey(root).choose(step)) is None:
        raise no_such_step(root, step)
    other, notes = chosen
    return Found(other.step, other.name, other.kind, notes)


def passed_over(root: Store, newest: int) -> list[str]:
    """Returns a note if another program has saved beyond the `newest` of jaxckpt's steps."""
    later = others.survey(root, after=newest).steps
    if not later:
        return []
    return [
        f"{root} also holds {others.listed(later)}, and jaxckpt's own steps come first. To go on "
        f"from there instead, use restore(step={later[-1].step})."
    ]


def why_new(root: Store) -> list[str] | None:
    """Returns None if anything was saved in `root`, and otherwise notes on what lies around."""
    if folder.own_steps(root) or folder.set_aside(root, "damaged"):
        return None
    found = others.survey(root)
    if found.steps or found.unreadable:
        return None
    if not found.nearby:
        return []
    return [
        f"Starting at step 0, as {root} has no step. It holds {others.listed(found.nearby)}. If "
        "that is the run, checkpoint_dir must be the folder that holds its finished steps."
    ]


def verifiable(root: Store, step: int | str | None) -> list[int]:
    """Returns `step`, or all steps. Raises if the one, or all there are, have no checksums."""
    if step is None and (own := folder.own_steps(root)):
        return own
    if step is None and not others.survey(root).steps:
        return []
    found = find(root, step)
    if found.writer:
        raise CheckpointError(
            f"{found.writer}'s step {found.step} in {root} has no checksums, so it cannot be "
            "verified. Restore it and save it again to give it some."
        )
    return [found.step]


def no_such_step(root: Store, step: int | None) -> CheckpointError:
    """Returns the error for a missing step, which says what `root` holds instead."""
    steps = listed_steps(root)
    if steps:
        return CheckpointError(f"There is no step {step} in {root}. It holds the steps {steps}.")
    found = others.survey(root)
    around = found.unreadable + found.nearby
    return CheckpointError(
        f"There is no checkpoint in {root}{f', only {others.listed(around)}' if around else ''}. "
        "checkpoint_dir must be the folder that holds the step folders. To start afresh where "
        "nothing was saved, use resume()."
    )


def locate(text: str | os.PathLike[str], step: int | None = None) -> tuple[Store, int | str | None]:
    """Reads a path as a folder of steps, and the step in it that the path or `step` names."""
    root = open_store(str(CheckpointConfig(text).checkpoint_dir))
    above, _, name = root.location.rpartition("/")
    parent = None if above == "gs:/" else open_store(above or "/")
    named = _named(parent, name) if parent and name else None
    if named and named.writer and _holds_steps(root):
        named = None
    if parent is None or named is None:
        try:
            root.children()
        except (FileNotFoundError, NotADirectoryError):
            raise CheckpointError(f"There is no folder {root}. Give {PLACE}.") from None
        return root, step
    if step not in (None, named.step):
        raise ConfigError(
            f"{text} is the folder of step {named.step}. For step {step}, give {parent}."
        )
    return parent, name if named.writer else named.step


def _holds_steps(root: Store) -> bool:
    """Returns whether `root` is a folder of steps, and so not itself a step.

    Steps without metadata look much like the items of one step, but items have no numbers.
    """
    try:
        root.children()
    except (FileNotFoundError, NotADirectoryError):
        return False
    return bool(folder.own_steps(root) or others.survey(root).steps)


def _named(root: Store, name: str) -> Found | None:
    """Returns the step in the file or folder `name`, or None. One with no number is step 0."""
    if (step := folder.own_step_named(root, name)) is not None:
        return Found(step, name)
    other = others.describe(root, name)
    if other is None or other.kind not in (Kind.ORBAX, Kind.FLAX):
        return None
    return Found(other.step, name, other.kind)
