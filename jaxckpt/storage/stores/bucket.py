"""Keeps checkpoints in a folder of Google Cloud Storage, which has no rename.

A step appears when its manifest is created, and vanishes when that is deleted. A marker, the
object `.jaxckpt-tmp-<name>`, is there from before until after, and tells such a folder from a step
that has lost its manifest.

A request of a writer that was taken for dead may still arrive late. So a step's files are never
replaced, and deleted only in the generation that was listed, and a marker hides no whole step.

The client is gcsfs, as under Orbax's own paths, but without the cached listings that would hide
what another process did.
"""

import base64
import contextlib
import errno
import json
import logging
import posixpath
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

import fsspec

from jaxckpt.errors import CheckpointError
from jaxckpt.storage import threads
from jaxckpt.storage.format import checksums
from jaxckpt.storage.format.manifest import FILE_NAME, Damage
from jaxckpt.storage.format.names import COMMITTED
from jaxckpt.storage.stores.base import LOCK, TEMPORARY, Stat, Store
from jaxckpt.storage.stores.lease import Lease

logger = logging.getLogger("jaxckpt.storage")


class BucketError(CheckpointError, OSError):
    """The error of a request that failed, which says nothing about the state of a step."""


class Bucket(Store):
    """A folder in a bucket, at a gs:// URL."""

    # A request takes long, so many are under way at once.
    read_window = 256 * 2**20
    write_window = 1024 * 2**20
    file_bytes = 64 * 2**20
    renames = False

    def __init__(self, location: str) -> None:
        super().__init__(location)
        self._lease: Lease | None = None
        with _request(self.location):
            self._fs = fsspec.filesystem("gs", use_listings_cache=False)

    def children(self, folder: str = "") -> list[str]:
        names = self._list(folder)
        return [name for name in names if TEMPORARY + name not in names or self._is_whole(name)]

    def exists(self, name: str) -> bool:
        folder, last = posixpath.split(name)
        with contextlib.suppress(FileNotFoundError):
            return last in self.children(folder)
        return False

    def read(self, name: str, limit: int) -> bytes:
        with _request(self.full(name)):
            if self._fs.size(self.full(name)) > limit:
                raise Damage(
                    f"{posixpath.basename(name)} is larger than the limit of {limit} bytes"
                )
            return self._fs.cat_file(self.full(name))

    def head(self, name: str, count: int) -> bytes:
        with _request(self.full(name)):
            count = min(count, self._fs.size(self.full(name)))
            return self._fs.cat_file(self.full(name), start=0, end=count) if count else b""

    def stat(self, folder: str, names: Sequence[str]) -> list[Stat]:
        return [Stat(info["size"], info.get("generation")) for info in self._infos(folder, names)]

    def checksums(self, folder: str, names: Sequence[str]) -> list[str]:
        """Returns the checksums that the bucket keeps, and checks its own copies against."""
        return [
            base64.b64decode(info["crc32c"]).hex()
            if info.get("crc32c")
            else self._download_checksum(f"{folder}/{name}")
            for name, info in zip(names, self._infos(folder, names), strict=True)
        ]

    def files(self, folder: str) -> list[str]:
        return sorted(self._find(folder))

    def lock(self) -> None:
        self._require_bucket()
        self._refuse_zonal()
        self._lease = Lease(_LockObject(self._fs, self.full(LOCK)), self.location)

    def unlock(self) -> None:
        if self._lease is not None:
            self._lease.release()

    def begin(self, name: str) -> str:
        for child in self._list(""):
            if child.startswith(f"{TEMPORARY}step_"):
                marked = child.removeprefix(TEMPORARY)
                files = self._find(marked)
                is_step = FILE_NAME in files
                self._clear(marked, {} if is_step else files, wholly=not is_step)
        self._mark(name)
        return name

    def write(self, name: str, data: bytes) -> None:
        self._confirm_lock()
        with _request(self.full(name)):
            try:
                self._fs.pipe_file(self.full(name), data, mode="create")
            except FileExistsError:  # As when a request is repeated because its answer was lost.
                if self._fs.cat_file(self.full(name)) != data:
                    raise

    def sync(self, folder: str, names: Sequence[str]) -> None:
        """Only confirms the lease: a written object is durable, unless a rival has cleared it."""
        if self._lease is not None:
            self._lease.confirm()

    def commit(self, draft: str, name: str) -> None:
        self._clear(name, {}, wholly=False)

    def discard(self, draft: str) -> None:
        try:
            self.remove(draft)
        except (OSError, CheckpointError) as error:
            logger.debug("%s is left for the next save to clear: %s", self.full(draft), error)

    def remove(self, name: str) -> None:
        self._mark(name)
        self._clear(name, self._find(name), wholly=True)

    def move(self, name: str, new_name: str) -> None:
        def copy(file: str) -> None:
            with _request(self.full(f"{name}/{file}")):
                self._fs.cp_file(self.full(f"{name}/{file}"), self.full(f"{new_name}/{file}"))

        self.begin(new_name)
        files = set(self.files(name))
        for group in (files - {FILE_NAME}, files & {FILE_NAME}):
            threads.map_all(copy, group)
        self.commit(new_name, new_name)
        self.remove(name)

    def _confirm_lock(self) -> None:
        assert self._lease is not None
        self._lease.confirm()

    def _mark(self, name: str) -> None:
        """Writes the marker that hides the folder `name` for as long as it has no manifest."""
        self._confirm_lock()
        with _request(self.full(TEMPORARY + name)):
            self._fs.pipe_file(self.full(TEMPORARY + name), b"Being written or removed.\n")

    def _is_whole(self, name: str) -> bool:
        return self._info(f"{name}/{FILE_NAME}") is not None

    def _clear(self, name: str, files: dict[str, dict[str, Any]], *, wholly: bool) -> None:
        """Deletes these files of a folder, first those that make it a step, then its marker."""
        marker, rest = self._info(TEMPORARY + name), dict(files)
        for info in [rest.pop(file) for file in (FILE_NAME, COMMITTED) if file in rest]:
            self._delete(info)
        threads.map_all(self._delete, rest.values())
        if wholly:
            self._delete_folders(name)
        if marker is not None:
            self._delete(marker)

    def _delete(self, info: dict[str, Any]) -> None:
        """Deletes the object that `info` lists, provided that it has not been written since."""
        self._confirm_lock()
        bucket, _, key = info["name"].partition("/")
        with contextlib.suppress(FileNotFoundError), _request(f"gs://{info['name']}"):
            self._fs.call("DELETE", "b/{}/o/{}", bucket, key, ifGenerationMatch=info["generation"])

    def _delete_folders(self, name: str) -> None:
        """Deletes the empty folders that a hierarchical namespace keeps. It refuses any other."""
        try:
            with _request(self.full(name)):
                found = self._fs.find(self.full(name), withdirs=True, detail=True)
                folders = {key.rstrip("/") for key, x in found.items() if x["type"] == "directory"}
                for key in sorted(folders | {self._key(name).rstrip("/")}, reverse=True):
                    self._fs.rmdir(key)
        except OSError as error:  # One that stays is not taken for a step.
            logger.debug("The folders of %s were not deleted: %s", self.full(name), error)

    def _info(self, name: str) -> dict[str, Any] | None:
        with contextlib.suppress(FileNotFoundError), _request(self.full(name)):
            return self._fs.info(self.full(name))
        return None

    def _list(self, folder: str) -> dict[str, None]:
        """Returns the names in a folder, marked or not, sorted."""
        inside, keys = self._key(folder), []
        with contextlib.suppress(FileNotFoundError), _request(self.full(folder)):
            keys = self._fs.ls(self.full(folder), detail=False)
        names = {key.removeprefix(inside).strip("/") for key in keys if key.startswith(inside)}
        if not names - {""}:
            if not folder:
                self._require_bucket()
            raise _missing(self.full(folder))
        return dict.fromkeys(sorted(names - {""}))

    def _require_bucket(self) -> None:
        """Raises if the bucket does not exist, or a misspelt one would pass for a new run."""
        bucket = self._key("").partition("/")[0]
        try:
            with _request(self.location):  # Who may write objects need not see the bucket itself.
                self._fs.ls(bucket, prefix=self._key("").partition("/")[2], max_results=1)
        except FileNotFoundError:
            raise BucketError(
                f"There is no bucket gs://{bucket}. Create it, or check its name."
            ) from None

    def _refuse_zonal(self) -> None:
        """Stops a writer before its first change if the bucket lies in a single zone.

        Such a bucket cannot copy objects, which setting a step aside needs. It takes uploads as
        appendable objects over gRPC, whereas the lease and TensorStore upload whole objects.
        """
        bucket, _, prefix = self._key("").partition("/")
        try:
            with _request(self.location):  # This needs only the right to list objects.
                layout = self._fs.call(
                    "GET", "b/{}/storageLayout", bucket, prefix=prefix, json_out=True
                )
        except OSError as error:  # Emulators and proxies may lack this request.
            logger.debug("The layout of gs://%s is unknown: %s", bucket, error)
            return
        if layout.get("locationType") == "zone":
            raise BucketError(
                f"gs://{bucket} is a zonal bucket, which jaxckpt cannot write to: it takes no "
                "ordinary uploads and cannot copy objects. Use a regional or multi-region bucket."
            )

    def _find(self, folder: str) -> dict[str, dict[str, Any]]:
        """Returns the metadata of each object at any depth in `folder`, by its relative name."""
        inside = self._key(folder)
        with _request(self.full(folder)):
            found = self._fs.find(self.full(folder), detail=True)
        return {key.removeprefix(inside): x for key, x in found.items() if key.startswith(inside)}

    def _infos(self, folder: str, names: Sequence[str]) -> list[dict[str, Any]]:
        found = self._find(folder) if names else {}
        for name in names:
            if name not in found:
                raise _missing(self.full(f"{folder}/{name}"))
        return [found[name] for name in names]

    def _download_checksum(self, name: str) -> str:
        with _request(self.full(name)), self._fs.open(self.full(name)) as file:
            return checksums.of_stream(file)

    def _key(self, folder: str) -> str:
        """Returns the prefix, with the bucket's name, that gcsfs lists the folder's objects by."""
        return self.full(folder).removeprefix("gs://").rstrip("/") + "/"


class _LockObject:
    """The object in a bucket that holds the lease. It implements `lease.Cell`."""

    def __init__(self, fs: Any, url: str) -> None:
        self._fs, self._url = fs, url

    def peek(self) -> tuple[bytes, int]:
        try:
            with _request(self._url):
                generation = int(self._fs.info(self._url)["generation"])
                return self._fs.cat_file(self._url), generation
        except FileNotFoundError:
            return b"", 0

    def swap(self, contents: bytes, generation: int) -> int | None:
        """Writes the object if it has `generation`, by the JSON API, as gcsfs has no such call."""
        bucket, _, name = self._url.removeprefix("gs://").partition("/")
        boundary = uuid.uuid4().hex
        parts = {"application/json": json.dumps({"name": name}), "text/plain": contents.decode()}
        body = "".join(
            f"--{boundary}\r\nContent-Type: {k}\r\n\r\n{v}\r\n" for k, v in parts.items()
        )
        with _request(self._url), contextlib.suppress(FileExistsError):  # gcsfs's "412".
            written = self._fs.call(
                "POST",
                self._fs.base.replace("/storage/v1/", f"/upload/storage/v1/b/{bucket}/o"),
                uploadType="multipart",
                ifGenerationMatch=str(generation),
                headers={"Content-Type": f"multipart/related; boundary={boundary}"},
                data=f"{body}--{boundary}--".encode(),
                json_out=True,
            )
            return int(written["generation"])
        return None


def _missing(url: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, "No such object", url)


@contextlib.contextmanager
def _request(url: str) -> Iterator[None]:
    """Turns the client's errors into `FileNotFoundError` or a `BucketError` that names `url`."""
    try:
        yield
    except Damage:
        raise
    except FileNotFoundError:
        raise _missing(url) from None
    except Exception as error:  # The client raises many kinds.
        raise BucketError(
            f"A request for {url} failed: {error}. Check the network, and that this machine's "
            "Google credentials may read and write the bucket."
        ) from error
