"""Choosing a step, and reading its arrays with proof that they are the ones saved."""

import warnings
from collections.abc import Collection
from pathlib import Path

import numpy as np

from jaxckpt.errors import CheckpointError, CorruptCheckpointError
from jaxckpt.storage import dtypes, folder, foreign, orbax_io
from jaxckpt.storage.entries import Tree, TreePath, show


class OwnStep:
    """A step that jaxckpt saved. Opening it checks all but the contents of the data files."""

    def __init__(self, root: Path, step: int) -> None:
        found = folder.check(root, step, folder.metadata_files)
        self.step, self.metrics, self.extra = step, found.metrics, found.extra
        self.state, self.gradients = found.state, found.gradients
        self.label = f"step {step} in {root}"
        self._root, self._checked = root, False

    def check_all(self) -> None:
        if not self._checked:
            folder.check(self._root, self.step)
            self._checked = True

    def read_state(self, wanted: Collection[TreePath]) -> dict[TreePath, np.ndarray]:
        return self._read("", self.state, wanted)

    def read_gradients(self, tree: Tree) -> dict[TreePath, np.ndarray]:
        return self._read(folder.GRADIENTS, tree, {entry.path for entry in tree.entries})

    def _read(
        self, part: str, tree: Tree, wanted: Collection[TreePath]
    ) -> dict[TreePath, np.ndarray]:
        entries = [entry for entry in tree.entries if entry.has_bytes and entry.path in wanted]
        # A data file mixes many arrays. Their own checksums let a few be read without the rest.
        if not all(entry.crc32c for entry in entries):
            self.check_all()
        try:
            arrays = orbax_io.read(folder.step_path(self._root, self.step) / part, tree, wanted)
        except Exception as error:  # Orbax raises many kinds. The files tell whether it is damage.
            folder.check(self._root, self.step)
            raise CheckpointError(f"Orbax cannot read {self.label}: {error}") from error
        for entry in entries:
            array = arrays[entry.path]
            changed = entry.crc32c and dtypes.checksum(array) != entry.crc32c
            if (
                changed
                or array.shape != entry.shape
                or array.dtype.name not in (entry.dtype, "uint8")
            ):
                cause = f"{show(entry.path)} is not the array that was saved"
                raise folder.damaged(self._root, self.step, cause)
        return arrays


Step = OwnStep | foreign.ForeignStep


def listed_steps(root: Path) -> list[int]:
    """Returns the whole steps. Orbax's own count only until jaxckpt has saved in the folder."""
    return folder.whole_steps(root) if folder.own_steps(root) else sorted(foreign.find_steps(root))


def open_step(root: Path, step: int | None) -> Step:
    """Opens `step`, or the newest."""
    own = folder.own_steps(root)
    if step in own or (step is None and own):
        return OwnStep(root, own[-1] if step is None else step)
    others = foreign.find_steps(root)
    if step in others or (step is None and others):
        step = max(others) if step is None else step
        return foreign.ForeignStep(step, others[step])
    raise no_such_step(root, step)


def no_such_step(root: Path, step: int | None) -> CheckpointError:
    steps = listed_steps(root)
    if steps:
        return CheckpointError(f"There is no step {step} in {root}. It holds the steps {steps}.")
    return CheckpointError(
        f"There is no checkpoint in {root}. checkpoint_dir must be the folder that holds the step "
        "folders. To start afresh where nothing was saved, use resume()."
    )


def is_new(root: Path) -> bool:
    """Whether nothing was saved in `root`, not even a step that is damaged now."""
    return not (
        folder.own_steps(root) or folder.set_aside_as_damaged(root) or foreign.find_steps(root)
    )


def open_newest_sound(root: Path) -> Step:
    """Opens the newest step whose every byte is right."""
    damage: list[str] = []
    for step in reversed(folder.own_steps(root)):
        try:
            opened = OwnStep(root, step)
            opened.check_all()
        except CorruptCheckpointError as error:
            damage.append(str(error))
            continue
        if damage:
            warnings.warn(f"{' '.join(damage)} Resuming from step {step}.", stacklevel=4)
        return opened
    damage += [f"{path} was set aside as damaged." for path in folder.set_aside_as_damaged(root)]
    if damage:
        raise CorruptCheckpointError(
            f"No sound step is left to resume from. {' '.join(damage)} Put back a copy of a step, "
            "or, to start afresh, remove these folders or choose another checkpoint_dir."
        )
    return open_step(root, None)
