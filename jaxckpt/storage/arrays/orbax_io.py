"""Opens the arrays of an Orbax checkpoint as TensorStores, at the places where Orbax has them.

The arrays are Zarr arrays in OCDBT, TensorStore's key-value database. Each process writes a
database of its own, and `merge` then writes one index over all of them without moving their data.
"""

import collections
import contextlib
import functools
import json
from collections.abc import Generator, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
import tensorstore as ts

from jaxckpt.errors import CheckpointError
from jaxckpt.storage.arrays import locations
from jaxckpt.storage.format.blocks import Shape
from jaxckpt.storage.format.names import DATA, INDEX, ZARR_2, ZARR_3

T = TypeVar("T")

# About what TensorStore holds for an open array or a transfer, however small.
_OVERHEAD = 40_000

# On random weights this is smaller than Orbax's default, zstd, and takes less than half the time.
_COMPRESSOR = {"id": "blosc", "cname": "lz4", "clevel": 1, "shuffle": 2}

_CONTEXT = {
    "file_io_concurrency": {"limit": 128},
    # Every file is new and has a random name, so none needs a lock, which not all systems have.
    "file_io_locking": {"mode": "none"},
    "cache_pool#index": {"total_bytes_limit": 100_000_000},
}
# Each batch of writes rewrites the nodes that it touches, so large ones take quadratic time.
_INDEX_SETTINGS = {"max_inline_value_bytes": 1024, "max_decoded_node_bytes": 2**17}


class Arrays:
    """The arrays of one saved tree, opened for reading.

    The options describe what Orbax itself may have written: plain files in place of OCDBT, Zarr 3,
    and `sparse` arrays, whose chunks of zeros are left out.
    """

    def __init__(
        self, location: str, *, ocdbt: bool = True, zarr3: bool = False, sparse: bool = False
    ) -> None:
        spec = _database(location) if ocdbt else locations.spec(location)
        self._keys = ts.KvStore.open(spec, context=ts.Context(_CONTEXT)).result()
        self._spec = {
            "driver": "zarr3" if zarr3 else "zarr",
            "recheck_cached_data": False,
            "recheck_cached_metadata": False,
            "fill_missing_data_reads": sparse,
        }

    def open(self, name: str) -> "ts.Future[ts.TensorStore]":
        """Starts to open the array `name`, and returns the future of its TensorStore."""
        return ts.open(self._spec, kvstore=self._keys / f"{name}/", open=True, read=True)

    def listing(self) -> dict[str, bool]:
        """Returns the name of each array, and whether it is in Zarr 3."""
        keys = (key.decode().rpartition("/") for key in self._keys.list().result())
        return {name: file == ZARR_3 for name, _, file in sorted(keys) if file in (ZARR_2, ZARR_3)}


class NewArrays:
    """The arrays that one process writes, in a folder of its own.

    The head of their index stays in memory until `merge`, so no file is ever written twice.
    """

    def __init__(self, location: str, *, compress: bool, file_bytes: int) -> None:
        self._context, self._compress = ts.Context(_CONTEXT), compress
        self._keys = _open_new(location, "head", self._context, target_data_file_size=file_bytes)

    def create(
        self, name: str, shape: Shape, block: Shape, dtype: np.dtype
    ) -> tuple[ts.TensorStore, Any]:
        """Returns an array to write into, and the future of its description being stored."""
        spec, description = _zarr(shape, block, dtype, self._compress)
        place = self._keys / f"{name}/"
        # Creating it in the usual way would first read the index, and then wait for a write.
        options: dict[str, Any] = {"open": True, "assume_metadata": True, "context": self._context}
        return ts.open(spec, kvstore=place, **options).result(), place.write(ZARR_2, description)

    def head(self) -> bytes:
        """Returns the head of the index, which is empty if nothing was written."""
        return _memory(self._context).read(f"head/{INDEX}").result().value


def merge(location: str, heads: Mapping[str, bytes], *, nodes: str = DATA) -> bytes:
    """Indexes all that `NewArrays` wrote in folders below `location`, which `heads` has by path.

    Their data stays where it is, and the index goes into the folder `nodes`. Returns what `INDEX`
    has to contain.
    """
    context, transaction = ts.Context(_CONTEXT), ts.Transaction(atomic=True)
    prefixes = dict.fromkeys(
        ["btree_node_data_prefix", "version_tree_node_data_prefix", "value_data_prefix"],
        f"{nodes}/",
    )
    merged = _open_new(location, "merged", context, **prefixes).with_transaction(transaction)
    copies = []
    for number, (folder, head) in enumerate(heads.items()):
        _memory(context)[f"{number}/{INDEX}"] = head
        part = _open_new(f"{location}/{folder}", str(number), context)
        copies.append(part.experimental_copy_range_to(merged))
    for copy in copies:
        copy.result()
    transaction.commit_sync()
    index = _memory(context).read(f"merged/{INDEX}").result().value
    if not index:
        raise CheckpointError("the arrays that were written are gone")
    return index


def _database(location: str) -> dict[str, Any]:
    """Returns the spec of the OCDBT database in `location`."""
    spec: dict[str, Any] = {"driver": "ocdbt", "base": locations.spec(location)}
    spec["cache_pool"] = "cache_pool#index"
    if location.startswith("gs://"):  # Many small reads become a few large requests.
        spec |= {
            "experimental_read_coalescing_threshold_bytes": 10**6,
            "experimental_read_coalescing_merged_bytes": 2**39,
            "experimental_read_coalescing_interval": "1ms",
        }
    return spec


def _open_new(location: str, head: str, context: ts.Context, **more: Any) -> ts.KvStore:
    """Opens a database in `location` whose index has its head in memory, in the folder `head`."""
    settings = {"config": _INDEX_SETTINGS | {"manifest_kind": "single"}, "assume_config": True}
    spec = _database(location) | settings | {"manifest": f"memory://{head}/"} | more
    return ts.KvStore.open(spec, context=context).result()


def _memory(context: ts.Context) -> ts.KvStore:
    return ts.KvStore.open("memory://", context=context).result()


@functools.lru_cache(maxsize=1024)
def _zarr(shape: Shape, block: Shape, dtype: np.dtype, compress: bool) -> tuple[ts.Spec, bytes]:
    """Returns the spec of such an array, and the description that TensorStore gives it."""
    metadata = {"shape": shape, "chunks": block, "compressor": _COMPRESSOR if compress else None}
    spec = {"driver": "zarr", "metadata": metadata, "store_data_equal_to_fill_value": True}
    sample = ts.open(spec | {"kvstore": "memory://"}, dtype=dtype, create=True).result()
    assert sample.kvstore is not None
    description = sample.kvstore[ZARR_2]
    return ts.Spec(spec | {"metadata": json.loads(description)}), description


def opened(futures: Iterable["ts.Future[ts.TensorStore]"]) -> Generator[ts.TensorStore, None, None]:
    """Yields the result of each future in order, with a few hundred being opened ahead."""
    with contextlib.closing(finish(((f, 0, f) for f in futures), 512 * _OVERHEAD)) as done:
        for future in done:
            yield future.result()


def finish(transfers: Iterable[tuple[Any, int, T]], window: int) -> Generator[T, None, None]:
    """Runs transfers with a bound on their memory, and yields each one's value once it is done.

    Advancing `transfers` starts one, and gives its future, the bytes that it holds and the value to
    yield. It is advanced only while those under way hold less than `window` bytes.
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
