"""Finds out how much memory an attached device can still give.

No one figure says that. A GPU's allocator may have a limit that the card cannot back, and a
container may allow less than its host has free.
"""

import pathlib
from collections.abc import Iterator, Mapping

import jax
import psutil

from jaxckpt.devices.cuda import CardMemory, card_memory

# The bytes that a GPU will still need outside XLA's pool, for cuBLAS, cuDNN, NCCL and kernels.
OUTSIDE_POOL = 2**30
# By the controller's name, which is empty in version 2 of Linux's control groups: the file of the
# limit, the file of the use, and the statistic for the part of that use which only caches files.
_CGROUPS = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def free_bytes(device: jax.Device, sharing: int = 1) -> int | None:
    """Returns the bytes that `device` can still allocate, or None if it does not say.

    `sharing` is the number of CPU devices that divide their host's memory between them.
    """
    if device.platform == "cpu":
        return min([psutil.virtual_memory().available, *free_in_containers()]) // sharing
    stats = device.memory_stats() or {}
    is_cuda = device.platform == "gpu" and "cuda" in device.client.platform_version.lower()
    return free_in_pool(stats, card_memory(device.local_hardware_id) if is_cuda else None)


def free_in_pool(stats: Mapping[str, int], card: CardMemory | None = None) -> int | None:
    """Returns the bytes that XLA's allocator can still hand out, or None if it has no limit.

    `stats` is a device's `memory_stats()`. Its limit is only a cap on the pool's growth, and may be
    the whole card. The pool gets there only as far as the driver reports `card` to have memory
    free.
    """
    limit = stats.get("bytes_limit")
    if not limit:
        return None
    # A limit above the card's size means unified memory, which spills to the host.
    if card and "pool_bytes" in stats and limit <= card.total:
        limit = min(limit, stats["pool_bytes"] + max(card.free - OUTSIDE_POOL, 0))
    return max(limit - stats.get("bytes_in_use", 0), 0)


def free_in_containers(root: pathlib.Path = pathlib.Path("/")) -> Iterator[int]:
    """Yields the bytes left under the limit of each control group that this process is in."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, path = line.split(":", 2)
        own = pathlib.PurePath(path.lstrip("/"))
        for controller in _CGROUPS.keys() & controllers.split(","):
            limit, use, cache = _CGROUPS[controller]
            for group in (own, *own.parents):  # The limit of each enclosing group applies too.
                folder = root / "sys/fs/cgroup" / controller / group
                most = (folder / limit).read_text().strip() if (folder / limit).exists() else "max"
                if most != "max":
                    stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    used = int((folder / use).read_text()) - int(stats.get(cache, 0))
                    yield max(int(most) - used, 0)
