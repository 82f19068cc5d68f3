"""Carries out one save, from a snapshot in host memory to a committed step."""

import dataclasses
import posixpath
import time
import uuid
from collections.abc import Mapping
from typing import Any

from jaxckpt.errors import CheckpointError
from jaxckpt.storage.config import CheckpointConfig
from jaxckpt.storage.format.manifest import FileRecord, Manifest
from jaxckpt.storage.format.names import DEFAULT_ITEM, GRADIENTS, PART
from jaxckpt.storage.processes import Processes
from jaxckpt.storage.save import parts
from jaxckpt.storage.save.snapshot import Snapshot
from jaxckpt.storage.steps import folder
from jaxckpt.storage.steps.writer import Writer
from jaxckpt.storage.stores.base import Store

STATE = ""  # The state lies in the step's own folder, and the gradients in one below it.


@dataclasses.dataclass(frozen=True)
class Save:
    """All that one step will hold, out of the training loop's reach.

    Attributes:
        trees: The state and maybe the gradients, by their folders in the step.
    """

    config: CheckpointConfig
    root: Store
    step: int
    trees: dict[str, Snapshot]
    metrics: Mapping[str, Any]
    extra: Any

    def run(self, processes: Processes, writer: Writer | None) -> None:
        """Commits the step, or raises a `CheckpointError` that names it.

        Only the first process has a `writer`.
        """
        draft = None
        try:
            draft = place = processes.first(lambda: self.root.begin(folder.step_name(self.step)))
            processes.gather(
                lambda: self._write(place, processes.index),
                lambda written: self._commit(writer, place, written),
            )
        except Exception as error:  # TensorStore raises many kinds.
            if writer is not None and draft is not None:
                self.root.discard(draft)
            raise CheckpointError(
                f"Saving step {self.step} in {self.root} failed: {str(error).rstrip('.')}. "
                "The earlier steps are untouched. Remove the cause, and save again."
            ) from error
        finally:
            # Whoever still refers to this save, the copy of the state is freed now.
            for snapshot in self.trees.values():
                snapshot.shards.clear()

    def _write(self, draft: str, process: int) -> dict[str, parts.WrittenPart]:
        """Writes this process's part of each tree into the draft, and returns their records."""
        root, name = self.root, f"{PART}{process}"
        if not root.renames:
            # Here a draft has the step's own name, so a writer that was taken for dead may wake up
            # and write into its successor's.
            name += f"x{uuid.uuid4().hex[:8]}"
        elif not root.exists(draft):
            raise CheckpointError("checkpoint_dir must be a folder that all processes share")
        options: dict[str, Any] = {"is_first": process == 0, "compress": self.config.compress}
        folders = {STATE: f"{DEFAULT_ITEM}/{name}", GRADIENTS: name}
        return {
            tree: parts.write(root, _inside(draft, tree), snapshot, folder=folders[tree], **options)
            for tree, snapshot in self.trees.items()
        }

    def _commit(
        self, writer: Writer | None, draft: str, written: list[dict[str, parts.WrittenPart]]
    ) -> None:
        """Joins the parts that all processes have `written`, and makes the draft a step."""
        assert writer is not None
        trees = {}
        files: dict[str, FileRecord] = {}
        for tree, snapshot in self.trees.items():
            of_tree = [of_process[tree] for of_process in written]
            place = _inside(draft, tree)
            items = [name or DEFAULT_ITEM for name in self.trees] if tree == STATE else []
            trees[tree], found = parts.join(self.root, place, snapshot, of_tree, items=items)
            files |= {posixpath.join(tree, name): record for name, record in found.items()}
        state, gradients = trees[STATE], trees.get(GRADIENTS)
        saved = Manifest(self.step, time.time(), self.metrics, self.extra, state, gradients, files)
        writer.commit(draft, saved)


def _inside(draft: str, tree: str) -> str:
    return f"{draft}/{tree}" if tree else draft
