"""How much memory an attached device can still give."""

import pathlib
from collections.abc import Iterator, Mapping

import jax
import psutil

# For each version of Linux's control groups: the folder, the limit, the use, and the part of that
# use which is only a cache of files.
_CGROUPS = {
    "": ("", "memory.max", "memory.current", "inactive_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def free_bytes(device: jax.Device, sharing: int = 1) -> int | None:
    """None if the device does not say. `sharing` CPU devices divide their host's memory."""
    if device.platform == "cpu":
        return min([psutil.virtual_memory().available, *free_in_containers()]) // sharing
    return free_in_pool(device.memory_stats() or {})


def free_in_pool(stats: Mapping[str, int]) -> int | None:
    limit = stats.get("bytes_limit")
    return max(limit - stats.get("bytes_in_use", 0), 0) if limit else None


def free_in_containers(root: pathlib.Path = pathlib.Path("/")) -> Iterator[int]:
    """What is left under the limit of each control group that this process is in."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, path = line.split(":", 2)
        for mount, limit, use, cache in (
            _CGROUPS[c] for c in controllers.split(",") if c in _CGROUPS
        ):
            own = pathlib.PurePath(path.lstrip("/"))
            for folder in (root / "sys/fs/cgroup" / mount / group for group in (own, *own.parents)):
                if (folder / limit).exists() and (
                    most := (folder / limit).read_text().strip()
                ) != "max":
                    stats = dict(
                        row.split() for row in (folder / "memory.stat").read_text().splitlines()
                    )
                    yield max(
                        int(most) - int((folder / use).read_text()) + int(stats.get(cache, 0)), 0
                    )
