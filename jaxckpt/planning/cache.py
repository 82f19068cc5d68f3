"""Keeps plans on disk, beside JAX's persistent compilation cache, while that is on.

JAX's cache spares compiles, but a search still traces and estimates many candidates. An entry here
holds the winner. Its name is a hash of all that the search depends on, and it carries a checksum,
so a stale or damaged entry is never read. No lock is needed: processes that write one entry write
equally good ones, each by an atomic rename.
"""

import contextlib
import dataclasses
import enum
import functools
import hashlib
import importlib.metadata
import json
import logging
import os
import pathlib
import re
import uuid
from collections.abc import Callable
from typing import NamedTuple

import jax
from etils import epath

from jaxckpt.devices.placement import Placement
from jaxckpt.planning.budget import Limits
from jaxckpt.problem.options import Options

FOLDER = "jaxckpt-plans"
SWITCH = "JAXCKPT_PLAN_CACHE"
NOTE = "The plan is from the cache, so nothing was searched."
# Free memory varies a little from run to run. A plan is kept for a budget this near to its own.
_NEAR = 0.05
_LIBRARIES = ("jax", "jaxlib", "tokamax", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13", "libtpu")
_VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS")
# JAX's settings with these words in their names change no compiled program.
_UNRELATED = re.compile("cache|_log|dump|traceback|visible_devices|process_id|coordinator")

logger = logging.getLogger("jaxckpt.planner")


class Cached(NamedTuple):
    """A plan's JSON, and the planned step as `jax.export` serialized it, if that was kept too."""

    plan: str
    program: bytes


@dataclasses.dataclass(frozen=True)
class CacheEntry:
    """The place of one step's plan under these `limits`. The file need not exist."""

    path: epath.Path
    limits: Limits

    def read(self) -> Cached | None:
        """Returns what the file holds, or None if it is missing, damaged or for another budget."""
        try:
            checksum, _, body = self.path.read_bytes().partition(b"\n")
        except OSError:
            return None
        if checksum != self._checksum(body):
            logger.info("The cached plan %s is damaged, and will be replaced", self.path)
            return None
        plan, _, program = body.partition(b"\n")
        size = json.loads(plan)["max_memory_bytes"]
        is_near = any(abs(x.met_by(size).size - size) <= _NEAR * size for x in self.limits.budgets)
        return Cached(plan.decode(), program) if is_near else None

    def write(self, plan: str, program: bytes = b"") -> None:
        """Stores a plan. A folder that cannot be written to costs a warning in the log."""
        body = b"\n".join([plan.encode(), program])
        draft = self.path.with_name(f"{self.path.name}.{uuid.uuid4().hex}.tmp")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(b"\n".join([self._checksum(body), body]))
            draft.replace(self.path)
        except OSError as error:
            logger.warning("The plan could not be cached in %s: %s", self.path.parent, error)
            with contextlib.suppress(OSError):
                draft.unlink()

    def _checksum(self, body: bytes) -> bytes:
        # With the name in it, an entry that was copied over another counts as damaged.
        return hashlib.sha256(self.path.name.encode() + body).hexdigest().encode()


def folder() -> epath.Path | None:
    """Returns the folder of cached plans, or None if caching is off."""
    flags = jax.config.values
    is_on = flags["jax_enable_compilation_cache"] and os.environ.get(SWITCH) != "0"
    root = flags["jax_compilation_cache_dir"]
    return epath.Path(root) / FOLDER if root and is_on else None


def entry_for(
    placement: Placement, limits: Limits, options: Options, identity: Callable[[], object]
) -> CacheEntry | None:
    """Returns the entry of the step that `identity` describes, or None if it cannot have one."""
    if (root := folder()) is None:
        return None
    budgets = [x.word or x.size for x in limits.budgets]
    asked = budgets, limits.tune, limits.host_bytes, options
    text = repr((identity(), asked, _devices(placement), _settings(), _software()))
    if " at 0x" in text:  # An address, as of a policy of the user's, says nothing of what it does.
        return None
    return CacheEntry(root / hashlib.sha256(text.encode()).hexdigest(), limits)


def _devices(placement: Placement) -> object:
    device, mesh = placement.device, placement.mesh
    order = mesh and (mesh.abstract_mesh, [(x.id, x.process_index) for x in mesh.devices.flat])
    kind = device.id, device.platform, device.device_kind, placement.hardware
    runtime = device.client.platform_version if placement.attached else "absent"
    return kind, runtime, order, placement.may_shard


def _settings() -> object:
    flags = [
        (name, value)
        for name, value in sorted(jax.config.values.items())
        if isinstance(value, int | float | str | enum.Enum) and not _UNRELATED.search(name)
    ]
    return flags, list(map(os.environ.get, _VARIABLES))


@functools.cache
def _software() -> object:
    """Returns the libraries' versions, and a hash of this package, which a checkout may change."""
    versions = {}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    sources = sorted(pathlib.Path(__file__).parents[1].rglob("*.py"))
    return versions, hashlib.sha256(b"".join(x.read_bytes() for x in sources)).hexdigest()
