"""Every change to a checkpoint folder: committing, rotating and setting aside.

A step enters and leaves by one rename, so at any moment each `step_<N>` is whole.
"""

import dataclasses
import itertools
import logging
import os
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path

from jaxckpt.errors import CheckpointError, CorruptCheckpointError
from jaxckpt.storage import checksums, folder, manifest, retention, threads
from jaxckpt.storage.config import CheckpointConfig
from jaxckpt.storage.lock import WriterLock
from jaxckpt.storage.manifest import FileRecord, Manifest

logger = logging.getLogger("jaxckpt.storage")

_TEMPORARY = ".jaxckpt-tmp-"


class Writer:
    """The one writer of a folder. Constructing it creates the folder and takes the lock."""

    def __init__(self, config: CheckpointConfig) -> None:
        self._config = config
        self._root = Path(config.checkpoint_dir)
        # Steps known to be sound, with their files' times then: rotation need not reread them.
        self._sound: dict[int, object] = {}
        try:
            created = [path for path in (self._root, *self._root.parents) if not path.exists()]
            self._root.mkdir(parents=True, exist_ok=True)
            for path in created:
                _sync(path.parent)
            self._lock = WriterLock(self._root)
        except OSError as error:
            raise CheckpointError(
                f"Cannot write to {self._root}: {error}. checkpoint_dir must be a writable folder."
            ) from error

    def close(self) -> None:
        self._lock.release()

    def distrust_all(self) -> None:
        """Makes the next rotation read every step again before counting it."""
        self._sound.clear()

    def make_room(self, step: int) -> None:
        """Refuses `step` unless it will be the newest. Damaged steps in its way are set aside."""
        in_the_way = [other for other in folder.own_steps(self._root) if other >= step]
        for other in reversed(in_the_way):
            self._sound.pop(other, None)
            if self._sound_manifest(other) is not None:
                raise CheckpointError(
                    f"Cannot save step {step}: {self._root} already holds step {other}. To carry "
                    f"on from there, call resume(). To go back, call rewind({step - 1}), which "
                    "sets the later steps aside. For a new run, choose another checkpoint_dir."
                )
        path = folder.step_path(self._root, step)
        if os.path.lexists(path):
            raise CheckpointError(
                f"Cannot save step {step}: {path} exists and was not written by jaxckpt. "
                "Move it, or choose another checkpoint_dir."
            )

    def commit(self, step: int, write: Callable[[Path], Manifest]) -> None:
        """Makes a step durable, and only then removes the steps that are no longer wanted.

        Args:
            step: Its number.
            write: Creates the given folder with the arrays in it, and returns their manifest,
                whose `files` are filled in here.
        """
        for path in folder.children(self._root):
            if path.name.startswith(_TEMPORARY):
                shutil.rmtree(path, ignore_errors=True)
        scratch = self._temporary()
        draft = scratch / "step"
        try:
            scratch.mkdir()
            written = write(draft)
            data = manifest.encode(dataclasses.replace(written, files=_record_files(draft)))
            (draft / manifest.FILE_NAME).write_bytes(data)
            threads.map_all(_sync, [*draft.rglob("*"), draft])
            draft.rename(folder.step_path(self._root, step))
            _sync(self._root)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        self._sound[step] = self._times(step, folder.check(self._root, step, folder.no_file))
        logger.info("Saved step %d in %s.", step, self._root)
        try:
            self._rotate()
        except (OSError, CheckpointError) as error:
            logger.warning("Step %d is saved, but older steps were not removed: %s", step, error)

    def rewind(self, step: int) -> list[int]:
        """Sets aside the steps after `step`, newest first, and returns them."""
        later = [other for other in folder.own_steps(self._root) if other > step]
        for other in reversed(later):
            self._set_aside(other, "rewound")
        return later

    def _rotate(self) -> None:
        # A link is the user's, and removing what it points to would reach outside the folder.
        steps = folder.own_steps(self._root)
        steps = [step for step in steps if not folder.step_path(self._root, step).is_symlink()]
        if not 0 < self._config.max_checkpoints < len(steps):
            return
        metrics = {}
        for step in steps:
            try:
                found = self._sound_manifest(step)
            except CheckpointError as error:
                logger.warning("Step %d is neither counted nor removed. %s", step, error)
                continue
            if found is not None:
                metrics[step] = found.metrics
        for step in sorted(metrics.keys() - retention.steps_to_keep(metrics, self._config)):
            doomed = self._temporary()
            folder.step_path(self._root, step).rename(doomed)
            self._sound.pop(step, None)
            _sync(self._root)
            shutil.rmtree(doomed)

    def _sound_manifest(self, step: int) -> Manifest | None:
        """Returns the manifest of a sound step. A damaged one is set aside."""
        try:
            found = folder.check(self._root, step, folder.no_file)
            times = self._times(step, found)
            if self._sound.get(step) != times:
                folder.check(self._root, step)
                self._sound[step] = times
        except CorruptCheckpointError as error:
            logger.warning("%s It is now %s.", error, self._set_aside(step, "damaged"))
            return None
        return found

    def _times(self, step: int, found: Manifest) -> object:
        path = folder.step_path(self._root, step)
        return [(path / name).stat().st_ctime_ns for name in found.files]

    def _set_aside(self, step: int, reason: str) -> str:
        path = folder.step_path(self._root, step)
        endings = itertools.chain([""], (f"-{count}" for count in itertools.count(2)))
        names = (f"{path.name}.{reason}{ending}" for ending in endings)
        name = next(name for name in names if not os.path.lexists(self._root / name))
        self._sound.pop(step, None)
        try:
            path.rename(self._root / name)
            _sync(self._root)
        except OSError as error:
            raise CheckpointError(f"Cannot set {path} aside: {error}. Move it yourself.") from error
        return name

    def _temporary(self) -> Path:
        return self._root / f"{_TEMPORARY}{uuid.uuid4().hex}"


def _record_files(draft: Path) -> dict[str, FileRecord]:
    paths = sorted(path for path in draft.rglob("*") if path.is_file())
    sums = threads.map_all(checksums.of_file, paths)
    return {
        path.relative_to(draft).as_posix(): FileRecord(path.stat().st_size, checksum)
        for path, checksum in zip(paths, sums, strict=True)
    }


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
