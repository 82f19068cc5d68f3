"""One save, from a snapshot in host memory to a committed step."""

import dataclasses
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxckpt.errors import CheckpointError
from jaxckpt.storage import array_reader, array_writer, blocks, folder, layout, orbax_io
from jaxckpt.storage.config import CheckpointConfig
from jaxckpt.storage.entries import Tree
from jaxckpt.storage.manifest import Manifest
from jaxckpt.storage.snapshot import Snapshot
from jaxckpt.storage.writer import Writer


@dataclasses.dataclass(frozen=True)
class Save:
    """All that one step will hold, out of the training loop's reach."""

    config: CheckpointConfig
    step: int
    state: Snapshot
    gradients: Snapshot | None
    metrics: Mapping[str, float]
    extra: Any

    def run(self, writer: Writer) -> None:
        """Commits the step, or raises a `CheckpointError` that names it."""
        try:
            writer.commit(self.step, self._write)
        except Exception as error:  # TensorStore raises many kinds.
            raise CheckpointError(
                f"Saving step {self.step} in {self.config.checkpoint_dir} failed: {error}. "
                "The earlier steps are untouched. Remove the cause, such as a full disk, and save "
                "again."
            ) from error
        finally:
            # Whoever still refers to this save, the copy of the state is freed now.
            for snapshot in filter(None, (self.state, self.gradients)):
                snapshot.shards.clear()

    def _write(self, path: Path) -> Manifest:
        state = self._write_tree(path, self.state)
        gradients = None
        if self.gradients is not None:
            gradients = self._write_tree(path / folder.GRADIENTS, self.gradients)
        return Manifest(
            self.step, time.time(), self.metrics, self.extra, state, gradients, files={}
        )

    def _write_tree(self, path: Path, snapshot: Snapshot) -> Tree:
        path.mkdir()
        tree = Tree(tuple(snapshot.entries), layout.needs_escaping(snapshot.entries))
        if not snapshot.shards:
            return tree
        arrays = orbax_io.Arrays(str(path))
        found = array_writer.write(
            arrays,
            tree,
            snapshot,
            part="0",
            compress=self.config.compress,
            window=orbax_io.WRITE_WINDOW,
        )
        arrays.merge(["0"])
        entries = tuple(
            dataclasses.replace(entry, crc32c="".join(crc for _, crc in sorted(sums.items())))
            if (sums := found.get(entry.path))
            else entry
            for entry in tree.entries
        )
        tree = Tree(entries, tree.escaped)
        for name, data in layout.description(tree).items():
            (path / name).write_bytes(data)
        _read_one_block(str(path), tree)
        return tree


def _read_one_block(location: str, tree: Tree) -> None:
    """The files' checksums would pass a checkpoint that was left without its index, so try it."""
    entry = next(entry for entry in reversed(tree.entries) if entry.has_bytes)
    source = orbax_io.Arrays(location), layout.array_name(tree, entry)
    corner = blocks.whole((1,) * len(entry.shape))
    list(array_reader.read([source], [array_reader.Request(entry, [corner])], orbax_io.READ_WINDOW))
