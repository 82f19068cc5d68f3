"""Makes every change to a checkpoint folder: commits steps, rotates them and sets them aside.

A step appears and vanishes all at once, so at any moment each `step_<N>` is whole.
"""

import itertools
import logging

from jaxckpt.errors import CheckpointError, CorruptCheckpointError
from jaxckpt.storage.config import CheckpointConfig
from jaxckpt.storage.format import manifest
from jaxckpt.storage.format.manifest import Manifest
from jaxckpt.storage.format.metrics import flatten
from jaxckpt.storage.steps import folder, retention
from jaxckpt.storage.stores.base import Store

logger = logging.getLogger("jaxckpt.storage")


class Writer:
    """The one writer of a folder. Constructing it creates the folder and takes the lock."""

    def __init__(self, root: Store, config: CheckpointConfig) -> None:
        self._root, self._config = root, config
        # Steps known to be sound, with their files' versions then: rotation need not reread them.
        self._sound: dict[int, object] = {}
        root.lock()

    def close(self) -> None:
        """Releases the folder's lock, for the next writer."""
        self._root.unlock()

    def distrust_all(self) -> None:
        """Makes the next rotation read every step again before counting it."""
        self._sound.clear()

    def make_room(self, step: int) -> None:
        """Refuses `step` unless it will be the newest. Damaged steps in its way are set aside."""
        for other in reversed(folder.own_steps(self._root, step)):
            self._sound.pop(other, None)
            if self._sound_manifest(other) is not None:
                raise CheckpointError(
                    f"Cannot save step {step}: {self._root} already holds step {other}. To carry "
                    f"on from there, call resume(). To go back, call rewind({step - 1}), which "
                    "sets the later steps aside. For a new run, choose another checkpoint_dir."
                )
        name = folder.step_name(step)
        # In a bucket only objects can be in the way, not a folder that was left empty.
        if name in folder.children(self._root) and (self._root.renames or self._root.files(name)):
            raise CheckpointError(
                f"Cannot save step {step}: {self._root.full(name)} exists and was not written by "
                "jaxckpt. Move it, or choose another checkpoint_dir."
            )

    def commit(self, draft: str, written: Manifest) -> None:
        """Makes a step of a draft whose files are synced. Only then do unwanted steps go."""
        root, step = self._root, written.step
        root.write(f"{draft}/{manifest.FILE_NAME}", manifest.encode(written))
        root.sync(draft, [manifest.FILE_NAME])
        root.commit(draft, folder.step_name(step))
        self._sound[step] = self._versions(folder.check(root, step, folder.no_file))
        logger.info("Saved step %d in %s.", step, root)
        try:
            self._rotate()
        except (OSError, CheckpointError) as error:
            logger.warning("Step %d is saved, but older steps were not removed: %s", step, error)

    def rewind(self, step: int) -> list[int]:
        """Sets aside the steps after `step`, newest first, and returns them."""
        later = folder.own_steps(self._root, step + 1)
        for other in reversed(later):
            self._set_aside(other, "rewound")
        return later

    def _rotate(self) -> None:
        """Removes the sound steps that are neither among the newest nor among the best."""
        if self._config.max_checkpoints == 0:
            return
        # A link is the user's, and removing what it points to would reach outside the folder.
        steps = folder.own_steps(self._root)
        steps = [step for step in steps if not self._root.is_link(folder.step_name(step))]
        if len(steps) <= self._config.max_checkpoints:
            return
        metrics = {}
        for step in steps:
            try:
                found = self._sound_manifest(step)
            except CheckpointError as error:
                logger.warning("Step %d is neither counted nor removed. %s", step, error)
                continue
            if found is not None:
                metrics[step] = dict(flatten(found.metrics))
        for step in sorted(metrics.keys() - retention.steps_to_keep(metrics, self._config)):
            self._sound.pop(step, None)
            self._root.remove(folder.step_name(step))

    def _sound_manifest(self, step: int) -> Manifest | None:
        """Returns the manifest of a sound step. A damaged one is set aside."""
        try:
            found = folder.check(self._root, step, folder.no_file)
            versions = self._versions(found)
            if self._sound.get(step) != versions:
                folder.check(self._root, step)
                self._sound[step] = versions
        except CorruptCheckpointError as error:
            logger.warning("%s It is now %s.", error, self._set_aside(step, "damaged"))
            return None
        return found

    def _versions(self, found: Manifest) -> object:
        """Returns a value that changes whenever one of the step's files is written."""
        return self._root.stat(folder.step_name(found.step), list(found.files))

    def _set_aside(self, step: int, reason: str) -> str:
        """Renames a step's folder to end in `reason`, and returns the new name."""
        old, taken = folder.step_name(step), folder.children(self._root)
        endings = itertools.chain([""], (f"-{count}" for count in itertools.count(2)))
        names = (f"{old}.{reason}{ending}" for ending in endings)
        new = next(name for name in names if name not in taken)
        self._sound.pop(step, None)
        try:
            self._root.move(old, new)
        except OSError as error:
            raise CheckpointError(
                f"Cannot set {self._root.full(old)} aside: {error}. Move it yourself."
            ) from error
        return new
