"""Keeps checkpoints in a local or mounted folder. A step enters and leaves it by one rename."""

import contextlib
import errno
import os
import shutil
import stat
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxckpt.errors import CheckpointError
from jaxckpt.storage import threads
from jaxckpt.storage.format import checksums
from jaxckpt.storage.format.manifest import Damage
from jaxckpt.storage.stores import following, links
from jaxckpt.storage.stores.base import LOCK, TEMPORARY, Stat, Store
from jaxckpt.storage.stores.lock import WriterLock

# gcsfuse answers EMFILE for a folder with more files than it may rename, by default any.
_CANNOT_RENAME = (errno.EMFILE, errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM, errno.EXDEV)


class Disk(Store):
    """A folder on a local or mounted file system."""

    read_window = 32 * 2**20
    write_window = 96 * 2**20
    file_bytes = 8 * 2**20  # One is synced while the next is written.
    renames = True

    def __init__(self, location: str) -> None:
        super().__init__(location)
        self._root = Path(location)
        self._lock: WriterLock | None = None
        self._followed: dict[Path, str] = {}

    def children(self, folder: str = "") -> list[str]:
        with _through_links(self._root / folder):
            return sorted(os.listdir(self._root / folder))

    def exists(self, name: str) -> bool:
        return os.path.lexists(self._root / name)

    def is_link(self, name: str) -> bool:
        return os.path.islink(self._root / name)

    def read(self, name: str, limit: int) -> bytes:
        path = self._root / name
        if _plain_file(path, path.name).size > limit:
            raise Damage(f"{path.name} is larger than the limit of {limit} bytes")
        return path.read_bytes()

    def head(self, name: str, count: int) -> bytes:
        path = self._root / name
        _plain_file(path, path.name)
        with path.open("rb") as file:
            return file.read(count)

    def stat(self, folder: str, names: Sequence[str]) -> list[Stat]:
        return [_plain_file(self._root / folder / name, name) for name in names]

    def checksums(self, folder: str, names: Sequence[str]) -> list[str]:
        return threads.map_all(
            lambda path: self._followed.pop(path, None) or checksums.of_file(path),
            [self._root / folder / name for name in names],
        )

    def following(self, folder: str) -> contextlib.AbstractContextManager[None]:
        self._followed = {}
        return following.follow(self._root / folder, self._followed)

    def files(self, folder: str) -> list[str]:
        top = self._root / folder
        return sorted(path.relative_to(top).as_posix() for path in top.rglob("*") if path.is_file())

    def lock(self) -> None:
        links.require_unbroken(self._root)
        try:
            created = [path for path in (self._root, *self._root.parents) if not path.exists()]
            self._root.mkdir(parents=True, exist_ok=True)
            for path in created:
                _sync(path.parent)
            self._lock = WriterLock(self._root / LOCK)
        except OSError as error:
            raise CheckpointError(
                f"Cannot write to {self}: {error}. checkpoint_dir must be a writable folder."
            ) from error
        try:
            self._try_renaming()
        except BaseException:
            self.unlock()
            raise

    def unlock(self) -> None:
        if self._lock is not None:
            self._lock.release()

    def begin(self, name: str) -> str:
        for child in self.children():
            if child.startswith(TEMPORARY):
                self.discard(child)
        draft = _temporary()
        (self._root / draft).mkdir()
        return draft

    def write(self, name: str, data: bytes) -> None:
        (self._root / name).parent.mkdir(exist_ok=True)
        (self._root / name).write_bytes(data)

    def sync(self, folder: str, names: Sequence[str]) -> None:
        paths = {path for name in names for path in (Path(name), *Path(name).parents)}
        threads.map_all(_sync, [self._root / folder / path for path in paths])

    def commit(self, draft: str, name: str) -> None:
        self.move(draft, name)

    def discard(self, draft: str) -> None:
        shutil.rmtree(self._root / draft, ignore_errors=True)

    def remove(self, name: str) -> None:
        doomed = _temporary()
        self.move(name, doomed)
        shutil.rmtree(self._root / doomed)

    def move(self, name: str, new_name: str) -> None:
        (self._root / name).rename(self._root / new_name)
        _sync(self._root)

    def _try_renaming(self) -> None:
        """Finds out before a step is written whether it could be committed."""
        before, after = _temporary(), _temporary()
        try:
            # A disk that is full or read-only is for the save to report, once it has made room.
            with contextlib.suppress(OSError):
                (self._root / before).mkdir()
                (self._root / before / "file").touch()
                try:
                    (self._root / before).rename(self._root / after)
                except OSError as error:
                    if error.errno in _CANNOT_RENAME:
                        raise CheckpointError(
                            f"The file system of {self} cannot rename a folder ({error.strerror}), "
                            "which is how a step is committed. If it is a mounted bucket, give "
                            "checkpoint_dir as 'gs://bucket/folder'; otherwise choose another."
                        ) from error
        finally:
            self.discard(before)
            self.discard(after)


@contextlib.contextmanager
def _through_links(path: Path) -> Iterator[None]:
    """Reports a missing `path` as a `BrokenLinkError` if a link that leads nowhere is why."""
    try:
        yield
    except FileNotFoundError:
        links.require_unbroken(path)
        raise


def _plain_file(path: Path, name: str) -> Stat:
    """Returns the size and version of a file, or raises `Damage` unless it is a regular one."""
    with _through_links(path):
        status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise Damage(f"{name} is not a regular file")
    return Stat(status.st_size, status.st_ctime_ns)


def _temporary() -> str:
    return TEMPORARY + uuid.uuid4().hex


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
