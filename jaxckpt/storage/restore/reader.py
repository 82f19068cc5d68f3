"""Chooses a step and reads its arrays, with proof that they are the ones that were saved."""

import functools
import zlib
from collections.abc import Iterator, Sequence

from jaxckpt.errors import CheckpointError, CorruptCheckpointError
from jaxckpt.storage.arrays import array_reader, locations, orbax_io
from jaxckpt.storage.arrays.array_reader import Pieces, ReadRequest
from jaxckpt.storage.foreign.step import ForeignStep
from jaxckpt.storage.format import layout
from jaxckpt.storage.format.entries import Tree
from jaxckpt.storage.format.manifest import Damage
from jaxckpt.storage.format.names import GRADIENTS
from jaxckpt.storage.processes import Processes
from jaxckpt.storage.steps import finding, folder
from jaxckpt.storage.stores.base import LOCK, Store


class OwnStep:
    """A step that jaxckpt saved. Opening it checks all but the contents of the data files."""

    def __init__(self, root: Store, step: int, notes: Sequence[str] = ()) -> None:
        found = folder.check(root, step, folder.metadata_files)
        self.step, self.metrics, self.extra = step, found.metrics, found.extra
        self.state, self.gradients = found.state, found.gradients
        self.label = f"step {step} in {root}"
        self.notes = list(notes)
        self._root, self._checked = root, False

    def check_all(self, processes: Processes) -> None:
        """Checks every file, each on one of the processes."""

        def is_mine(name: str) -> bool:
            return zlib.crc32(name.encode()) % processes.size == processes.index

        if not self._checked:
            processes.each(lambda: folder.check(self._root, self.step, is_mine))
            self._checked = True

    def read_state(self, requests: Sequence[ReadRequest]) -> Iterator[Pieces]:
        """Yields the regions of the state that each request asks for, checked and in order."""
        return self._read("", self.state, requests)

    def read_gradients(self, tree: Tree, requests: Sequence[ReadRequest]) -> Iterator[Pieces]:
        """Yields the regions of the gradients' `tree` that each request asks for."""
        return self._read(GRADIENTS, tree, requests)

    def _read(self, part: str, tree: Tree, requests: Sequence[ReadRequest]) -> Iterator[Pieces]:
        root = self._root
        # A data file mixes many arrays. Their own checksums let a few be read without the rest.
        if not self._checked and not all(request.entry.crc32c for request in requests):
            folder.check(root, self.step)
        try:
            arrays = orbax_io.Arrays(root.full(f"{folder.step_name(self.step)}/{part}"))
            sources = [(arrays, layout.array_name(tree, request.entry)) for request in requests]
            yield from array_reader.read(sources, requests, root.read_window)
        except Exception as error:  # TensorStore raises many kinds. The files tell if it is damage.
            folder.check(root, self.step)
            if isinstance(error, Damage):
                raise folder.damaged(root, self.step, error) from None
            locations.require_access(root.location, LOCK)
            raise CheckpointError(f"Cannot read {self.label}: {error}") from error


Step = OwnStep | ForeignStep


def open_step(root: Store, step: int | str | None, processes: Processes) -> Step:
    """Opens the step of that number or name, or the newest."""
    found = finding.Found(*processes.first(lambda: finding.find(root, step)))
    if found.writer:
        return processes.each(lambda: ForeignStep(root, found))
    return processes.each(lambda: OwnStep(root, found.step, found.notes))


def open_newest_sound(root: Store, processes: Processes) -> Step:
    """Opens the newest step whose every byte is right."""
    damage: list[str] = []
    for step in reversed(processes.first(lambda: folder.own_steps(root))):
        try:
            opened = processes.each(functools.partial(OwnStep, root, step))
            opened.check_all(processes)
        except CorruptCheckpointError as error:
            damage.append(str(error))
            continue
        if damage:
            opened.notes.append(f"{' '.join(damage)} Resuming from step {step}.")
        opened.notes += processes.first(functools.partial(finding.passed_over, root, step))
        return opened
    aside = processes.first(lambda: folder.set_aside(root, "damaged"))
    damage += [f"{root.full(name)} was set aside." for name in aside]
    if damage:
        raise CorruptCheckpointError(
            f"No sound step is left to resume from. {' '.join(damage)} Put back a copy of a step, "
            "or, to start afresh, remove these folders or choose another checkpoint_dir."
        )
    return open_step(root, None, processes)
