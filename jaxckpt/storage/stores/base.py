"""Defines what a place for checkpoints must offer. A folder has renames and locks, a bucket none.

Names are relative to the place, with "/" between their parts. Failures are `OSError`s,
except that a link that leads nowhere is a `BrokenLinkError`.
"""

import abc
import contextlib
from collections.abc import Sequence
from typing import NamedTuple

LOCK = ".jaxckpt-lock"
TEMPORARY = ".jaxckpt-tmp-"


class Stat(NamedTuple):
    """A file's size in bytes, and a token of its current contents."""

    size: int
    version: object  # Changes when the file is written.


class Store(abc.ABC):
    """The place that `checkpoint_dir` names. It need not exist until `lock` is called.

    Attributes:
        read_window: How many bytes to read ahead.
        write_window: How many bytes may wait, compressed, to be written.
        file_bytes: How large a file of array data gets.
        renames: Whether a folder can appear all at once.
    """

    read_window: int
    write_window: int
    file_bytes: int
    renames: bool

    def __init__(self, location: str) -> None:
        self.location = location

    def __str__(self) -> str:
        return self.location

    def full(self, name: str) -> str:
        """Returns the absolute path or the URL of `name`."""
        return f"{self.location.rstrip('/')}/{name}"

    @abc.abstractmethod
    def children(self, folder: str = "") -> list[str]:
        """Returns the names in a folder, sorted, or raises `FileNotFoundError`."""

    @abc.abstractmethod
    def exists(self, name: str) -> bool:
        """Returns whether `name` is there. A folder that is being written or removed is not."""

    def is_link(self, name: str) -> bool:
        """Returns whether `name` is a symbolic link, which only a disk can have."""
        return False

    @abc.abstractmethod
    def read(self, name: str, limit: int) -> bytes:
        """Returns a file's contents. Raises `Damage`, unread, if they are beyond `limit` bytes."""

    @abc.abstractmethod
    def head(self, name: str, count: int) -> bytes:
        """Returns the first `count` bytes of a file."""

    @abc.abstractmethod
    def stat(self, folder: str, names: Sequence[str]) -> list[Stat]:
        """Describes files in `folder`. Raises `Damage` unless each is, or links to, a file."""

    @abc.abstractmethod
    def checksums(self, folder: str, names: Sequence[str]) -> list[str]:
        """Returns the CRC-32C of each of these files in `folder`."""

    def following(self, folder: str) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which the store may checksum files as they appear in `folder`.

        A later call of `checksums` then need not read them. Each file must be written only once.
        """
        return contextlib.nullcontext()

    @abc.abstractmethod
    def files(self, folder: str) -> list[str]:
        """Returns the files at any depth in `folder`."""

    @abc.abstractmethod
    def lock(self) -> None:
        """Makes this the one writer, or raises `CheckpointError`."""

    @abc.abstractmethod
    def unlock(self) -> None:
        """Leaves the place to the next writer."""

    @abc.abstractmethod
    def begin(self, name: str) -> str:
        """Clears what dead writers left, and returns the draft: a folder that is to be `name`."""

    @abc.abstractmethod
    def write(self, name: str, data: bytes) -> None:
        """Writes a file in a draft."""

    @abc.abstractmethod
    def sync(self, folder: str, names: Sequence[str]) -> None:
        """Makes these files in `folder` durable, with the folders from it down to them."""

    @abc.abstractmethod
    def commit(self, draft: str, name: str) -> None:
        """Makes a synced draft, which has its manifest, the step `name` for good."""

    @abc.abstractmethod
    def discard(self, draft: str) -> None:
        """Clears a draft away as far as it can. It never raises."""

    @abc.abstractmethod
    def remove(self, name: str) -> None:
        """Makes a folder vanish all at once, and then deletes its files."""

    @abc.abstractmethod
    def move(self, name: str, new_name: str) -> None:
        """Renames a folder. At any moment it is whole under at least one of the names."""
