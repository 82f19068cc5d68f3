"""Keeps a folder to one writer. The kernel holds the lock, so it ends with its process."""

import errno
import fcntl
import os
import weakref
from pathlib import Path

from jaxckpt.callers import warn
from jaxckpt.errors import CheckpointError

_held: "weakref.WeakSet[WriterLock]" = weakref.WeakSet()


class WriterLock:
    """An exclusive lock on a file, held until `release`, garbage collection or the process ends."""

    def __init__(self, path: Path) -> None:
        root = path.parent
        if path.is_symlink():  # Copied as a link, it is another folder's. Ours stands in for it.
            descriptor = os.open(root, os.O_RDONLY)
        else:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        self.release = weakref.finalize(self, os.close, descriptor)
        self.release.atexit = False
        _held.add(self)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EBADF):
                warn(
                    f"The file system of {root} has no locks, so a second writer would go "
                    "unnoticed. Make sure that only one run saves there.",
                )
                return
            self.release()
            raise CheckpointError(
                f"Another Checkpointer is saving to {root}. Close it or stop its process, "
                "or choose another checkpoint_dir."
            ) from error


def _release_in_child() -> None:
    # A forked data loader shares the lock, and would keep it after the trainer is killed.
    for lock in list(_held):
        lock.release()


os.register_at_fork(after_in_child=_release_in_child)
