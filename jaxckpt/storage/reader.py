"""Choosing a step, and reading its arrays with proof that they are the ones saved."""

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxckpt.errors import CheckpointError, CorruptCheckpointError
from jaxckpt.storage import array_reader, folder, foreign, layout, orbax_io
from jaxckpt.storage.array_reader import Pieces, Request
from jaxckpt.storage.entries import Tree
from jaxckpt.storage.manifest import Damage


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

    def read_state(self, requests: Sequence[Request]) -> Iterator[Pieces]:
        return self._read("", self.state, requests)

    def read_gradients(self, tree: Tree, requests: Sequence[Request]) -> Iterator[Pieces]:
        return self._read(folder.GRADIENTS, tree, requests)

    def _read(self, part: str, tree: Tree, requests: Sequence[Request]) -> Iterator[Pieces]:
        # A data file mixes many arrays. Their own checksums let a few be read without the rest.
        if not all(request.entry.crc32c for request in requests):
            self.check_all()
        try:
            arrays = orbax_io.Arrays(str(folder.step_path(self._root, self.step) / part))
            sources = [(arrays, layout.array_name(tree, request.entry)) for request in requests]
            yield from array_reader.read(sources, requests, orbax_io.READ_WINDOW)
        except Exception as error:  # TensorStore raises many kinds. The files tell if it is damage.
            folder.check(self._root, self.step)
            if isinstance(error, Damage):
                raise folder.damaged(self._root, self.step, error) from None
            raise CheckpointError(f"Cannot read {self.label}: {error}") from error


Step = OwnStep | foreign.ForeignStep


def open_step(root: Path, step: int | None) -> Step:
    """Opens `step`, or the newest."""
    step, orbax_folder = folder.find(root, step)
    return OwnStep(root, step) if orbax_folder is None else foreign.ForeignStep(step, orbax_folder)


def is_new(root: Path) -> bool:
    """Whether nothing was saved in `root`, not even a step that is damaged now."""
    return not (
        folder.own_steps(root) or folder.set_aside(root, "damaged") or folder.orbax_steps(root)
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
    damage += [f"{root / name} was set aside." for name in folder.set_aside(root, "damaged")]
    if damage:
        raise CorruptCheckpointError(
            f"No sound step is left to resume from. {' '.join(damage)} Put back a copy of a step, "
            "or, to start afresh, remove these folders or choose another checkpoint_dir."
        )
    return open_step(root, None)
