"""One save, from a snapshot in host memory to a committed step."""

import asyncio
import dataclasses
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxckpt.errors import CheckpointError
from jaxckpt.storage import folder, orbax_io
from jaxckpt.storage.config import CheckpointConfig
from jaxckpt.storage.manifest import Manifest
from jaxckpt.storage.snapshot import Snapshot
from jaxckpt.storage.writer import Writer


@dataclasses.dataclass(frozen=True)
class Save:
    """All that one step will hold, out of the training loop's reach."""

    config: CheckpointConfig
    trees: orbax_io.TreeWriter
    step: int
    state: Snapshot
    gradients: Snapshot | None
    metrics: Mapping[str, float]
    extra: Any

    def run(self, writer: Writer) -> None:
        """Commits the step, or raises a `CheckpointError` that names it."""
        try:
            with self.trees:
                writer.commit(self.step, self._write)
        except (Exception, asyncio.CancelledError) as error:  # Orbax raises many kinds.
            remedy = "Remove the cause, such as a full disk, and save again."
            if "interpreter shutdown" in str(error):
                remedy = "Call close(), or use the Checkpointer in a `with` block, before exiting."
            raise CheckpointError(
                f"Saving step {self.step} in {self.config.checkpoint_dir} failed: {error}. "
                f"The earlier steps are untouched. {remedy}"
            ) from error
        finally:
            # Whoever still refers to this save, the copy of the state is freed now.
            for snapshot in filter(None, (self.state, self.gradients)):
                snapshot.arrays.clear()

    def _write(self, path: Path) -> Manifest:
        state = self.trees.write(path, self.state)
        gradients = None
        if self.gradients is not None:
            gradients = self.trees.write(path / folder.GRADIENTS, self.gradients)
        return Manifest(
            self.step, time.time(), self.metrics, self.extra, state, gradients, files={}
        )
