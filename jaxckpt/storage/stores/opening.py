"""Chooses the store for a location."""

from jaxckpt.storage.stores.base import Store
from jaxckpt.storage.stores.disk import Disk


def open_store(location: str) -> Store:
    """Returns the store for a `checkpoint_dir` that `CheckpointConfig` has resolved."""
    if location.startswith("gs://"):
        from jaxckpt.storage.stores.bucket import Bucket

        return Bucket(location)
    return Disk(location)
