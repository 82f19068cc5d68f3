"""Writes one safetensors file, or a folder of shards, so that a failure leaves what was there.

Every file is written under a temporary name first. One rename or removal then turns a reader from
the old weights to the new, so no crash leaves a mix of the two.
"""

import contextlib
import json
import os
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from jaxckpt.errors import CheckpointError, ConfigError
from jaxckpt.sizes import parse_size
from jaxckpt.storage.weights import reading
from jaxckpt.storage.weights.reading import INDEX, SINGLE, SUFFIX

_SHARD_BYTES = 5 * 10**9


class ExportPlace:
    """The checked file or folder that an export goes to."""

    def __init__(self, given: Any, *, max_shard_size: int | str | None, overwrite: bool) -> None:
        path = self._path = reading.local_path(given)
        self._is_file = path.is_file() or (path.suffix == SUFFIX and not path.is_dir())
        self._folder = path.parent if self._is_file else path
        if not path.parent.is_dir():
            raise ConfigError(f"Cannot write {path}. Give a path in a folder that exists.")
        if self._is_file and max_shard_size is not None:
            raise ConfigError(f"{path} is one file. Give a folder, or no max_shard_size.")
        self._limit = _SHARD_BYTES
        if max_shard_size is not None:
            self._limit = parse_size(max_shard_size, "max_shard_size")
        for old in [path] if self._is_file else [path / SINGLE, path / INDEX]:
            if os.path.lexists(old) and not overwrite:
                raise ConfigError(f"{old} exists. Choose another name, or ask to overwrite it.")

    def write(
        self,
        sizes: Mapping[str, int],
        tensors: Iterator[tuple[str, np.ndarray]],
        metadata: dict[str, str],
    ) -> None:
        """Writes `tensors`, which come in about the order of their `sizes` in bytes."""
        shards = [list(sizes)] if self._is_file else _split(sizes, self._limit)
        is_new = not self._folder.exists()
        try:
            with contextlib.ExitStack() as undo:
                self._folder.mkdir(exist_ok=True)
                if is_new:
                    undo.callback(_remove_if_empty, self._folder)
                drafts = []
                held: dict[str, np.ndarray] = {}
                for shard in shards:
                    for name in shard:
                        while name not in held:
                            held.update([next(tensors)])
                    # The shard's tensors are freed with this call, before the next are read.
                    drafts.append(
                        self._draft(
                            undo, _saver({name: held.pop(name) for name in shard}, metadata)
                        )
                    )
                if self._is_file:
                    drafts[0].replace(self._path)
                    _sync(self._folder)
                else:
                    self._commit(undo, drafts, shards, sum(sizes.values()))
        except (OSError, safetensors.SafetensorError) as error:
            raise CheckpointError(
                f"Cannot write {self._path}: {error}. Remove the cause, and export again."
            ) from error

    def _draft(self, undo: contextlib.ExitStack, save: Callable[[Path], Any]) -> Path:
        """Has `save` write a file under a temporary name, which `undo` will remove."""
        draft = self._folder / f".jaxckpt-export-{uuid.uuid4().hex}"
        undo.callback(draft.unlink, missing_ok=True)
        draft.touch(exist_ok=False)
        mode = draft.stat().st_mode  # What the umask allows. The library's own file is private.
        save(draft)
        draft.chmod(mode)
        _sync(draft)
        return draft

    def _commit(
        self,
        undo: contextlib.ExitStack,
        drafts: Sequence[Path],
        shards: Sequence[list[str]],
        total: int,
    ) -> None:
        """Makes the `drafts` the folder's weights, and then removes the old ones."""
        folder, old = self._folder, self._old_shards()
        if len(drafts) == 1:
            files, head, stale, last = [folder / SINGLE], folder / SINGLE, INDEX, drafts[0]
        else:
            files, head, stale = self._shard_files(len(drafts)), folder / INDEX, SINGLE
            places = {
                name: file.name for file, shard in zip(files, shards, strict=True) for name in shard
            }
            index = {"metadata": {"total_size": total}, "weight_map": places}
            last = self._draft(undo, lambda path: path.write_text(json.dumps(index, indent=2)))
        with contextlib.ExitStack() as placed:
            if len(drafts) > 1:
                for draft, file in zip(drafts, files, strict=True):
                    placed.callback(draft.replace(file).unlink)
                _sync(folder)
            last.replace(head)
            placed.pop_all()
        _sync(folder)
        # Readers prefer a single file to an index, so an old one counts until it is removed.
        for file in [folder / stale, *old.difference(files)]:
            file.unlink(missing_ok=True)
        _sync(folder)

    def _shard_files(self, count: int) -> list[Path]:
        """Returns the usual names of shards, with a tag if an earlier export has those."""

        def named(tag: str) -> list[Path]:
            return [
                self._folder / f"model{tag}-{n:05}-of-{count:05}{SUFFIX}"
                for n in range(1, count + 1)
            ]

        return named(f"-{uuid.uuid4().hex[:8]}" if any(map(os.path.lexists, named(""))) else "")

    def _old_shards(self) -> set[Path]:
        """Returns the shards that the folder's index names, as far as they lie beside it."""
        try:
            named = reading.read_index(self._folder / INDEX).values()
        except (OSError, CheckpointError):
            return set()
        return {file for file in named if file.parent == self._folder and file.suffix == SUFFIX}


def _split(sizes: Mapping[str, int], limit: int) -> list[list[str]]:
    """Groups tensors, in order, into shards of at most `limit` bytes, or of one larger tensor."""
    shards: list[list[str]] = []
    used = 0
    for name, size in sizes.items():
        if not shards or used + size > limit:
            shards.append([])
            used = 0
        shards[-1].append(name)
        used += size
    return shards


def _saver(tensors: dict[str, np.ndarray], metadata: dict[str, str]) -> Callable[[Path], None]:
    return lambda path: safetensors.numpy.save_file(tensors, path, metadata)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # Some file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def _remove_if_empty(folder: Path) -> None:
    if not any(folder.iterdir()):
        folder.rmdir()
