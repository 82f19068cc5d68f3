"""Opening the arrays of an Orbax checkpoint as TensorStores, at the places that Orbax gives."""

import collections
import contextlib
from collections.abc import Generator, Iterable, Sequence
from pathlib import PurePosixPath
from typing import Any, TypeVar

import numpy as np
import orbax.checkpoint as ocp
import tensorstore as ts
from etils import epath

from jaxckpt.errors import CheckpointError
from jaxckpt.storage.format.blocks import Shape
from jaxckpt.storage.format.names import INDEX

T = TypeVar("T")

# Several files let TensorStore write one while it syncs another.
_FILE_BYTES = 64 * 2**20
# About what TensorStore holds for an open array or a transfer, however small.
_OVERHEAD = 40_000

# On random weights this is smaller than Orbax's default, zstd, and takes less than half the time.
_COMPRESSOR = {"id": "blosc", "cname": "lz4", "clevel": 1, "shuffle": 2}


class Arrays:
    """The arrays of one tree. The options are for checkpoints that Orbax itself wrote."""

    def __init__(
        self, location: str, *, ocdbt: bool = True, zarr3: bool = False, sparse: bool = False
    ) -> None:
        # epath would take a local folder under /gs or /s3 for a bucket.
        self._location = PurePosixPath(location) if location[0] == "/" else epath.Path(location)
        self._ocdbt, self._zarr3, self._sparse = ocdbt, zarr3, sparse
        self._context = ocp.serialization.get_ts_context(use_ocdbt=ocdbt)

    def open(self, name: str) -> "ts.Future[ts.TensorStore]":
        spec = ocp.type_handlers.get_json_tspec_read(
            self._info(name), self._ocdbt, raise_array_data_missing_error=not self._sparse
        )
        return ts.open(spec, open=True, read=True, context=self._context)

    def create(
        self, name: str, shape: Shape, block: Shape, dtype: np.dtype, *, part: str, compress: bool
    ) -> "ts.Future[ts.TensorStore]":
        """Opens an array for writing, in the part of the checkpoint that one process owns."""
        spec = ocp.type_handlers.get_json_tspec_write(
            self._info(name), True, shape, block, dtype, process_index=part
        )
        spec["metadata"]["compressor"] = _COMPRESSOR if compress else None
        spec["kvstore"]["target_data_file_size"] = _FILE_BYTES
        return ts.open(spec, create=True, context=self._context)

    def merge(self, parts: Sequence[str]) -> bytes:
        """Writes one index of all that the parts hold, and returns what `INDEX` has to contain.

        Their data stays where it is.
        """
        transaction = ts.Transaction(atomic=True)
        merged = self._index(None, manifest="memory://").result().with_transaction(transaction)
        opened = [self._index(part) for part in parts]
        for copy in [part.result().experimental_copy_range_to(merged) for part in opened]:
            copy.result()
        transaction.commit_sync()
        index = ts.KvStore.open("memory://", context=self._context).result().read(INDEX).result()
        if not index.value:
            raise CheckpointError("the arrays that were written are gone")
        return index.value

    def _index(self, part: str | None, **changes: str) -> "ts.Future[ts.KvStore]":
        spec = ocp.type_handlers.get_json_tspec_write(
            self._info("any"), True, (1,), (1,), np.dtype(np.uint8), process_index=part
        )
        return ts.KvStore.open(spec["kvstore"] | {"path": ""} | changes, context=self._context)

    def _info(self, name: str) -> ocp.type_handlers.ParamInfo:
        return ocp.type_handlers.ParamInfo(
            name=name,
            parent_dir=self._location,
            path=self._location,
            use_zarr3=self._zarr3,
            ts_context=self._context,
        )


def opened(futures: Iterable["ts.Future[ts.TensorStore]"]) -> Generator[ts.TensorStore, None, None]:
    """Yields the stores in order, with a few hundred being opened ahead."""
    with contextlib.closing(finish(((f, 0, f) for f in futures), 512 * _OVERHEAD)) as done:
        for future in done:
            yield future.result()


def finish(transfers: Iterable[tuple[Any, int, T]], window: int) -> Generator[T, None, None]:
    """Yields what comes with each transfer, in order, once its future is done.

    `transfers` starts one each time it is asked, and gives its future and the memory that it
    takes. It is asked only while those under way take less than `window` bytes.
    """
    pending: collections.deque[tuple[Any, int, T]] = collections.deque()
    under_way = 0
    try:
        for transfer in transfers:
            transfer[0].force()
            pending.append(transfer)
            under_way += transfer[1] + _OVERHEAD
            while under_way >= window:
                pending[0][0].result()
                under_way -= pending[0][1] + _OVERHEAD
                yield pending.popleft()[2]
        while pending:
            pending[0][0].result()
            yield pending.popleft()[2]
    finally:
        # After a failure, nothing may still be writing when the caller clears up.
        for future, _, _ in pending:
            future.exception()
