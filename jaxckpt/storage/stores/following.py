"""Checksums the files of a save as they appear, while others still wait for the disk."""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path

from jaxckpt.storage.format import checksums

_PAUSE_SECONDS = 0.01
# TensorStore writes a file under a name that ends so, and renames it once it is whole.
_UNFINISHED = ".__lock"


@contextlib.contextmanager
def follow(folder: Path, found: dict[Path, str]) -> Iterator[None]:
    """Checksums new files in `folder` into `found`, on a thread, for the length of the context.

    Files that the thread has not reached by then are left out.
    """
    ended = threading.Event()
    thread = threading.Thread(target=_read, args=(folder, found, ended), name="jaxckpt-follow")
    with contextlib.suppress(RuntimeError):  # No thread to be had, as while Python exits.
        thread.start()
    try:
        yield
    finally:
        ended.set()
        if thread.ident is not None:
            thread.join()


def _read(folder: Path, found: dict[Path, str], ended: threading.Event) -> None:
    seen: set[str] = set()
    while not ended.wait(_PAUSE_SECONDS):
        # An error that matters comes again when the file is read in the ordinary way.
        with contextlib.suppress(OSError):
            for name in set(os.listdir(folder)) - seen:
                if not name.endswith(_UNFINISHED) and not ended.is_set():
                    seen.add(name)
                    found[folder / name] = checksums.of_file(folder / name)
