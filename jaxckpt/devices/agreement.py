"""Keeps the processes of one job on one plan.

Each process plans for itself, as the compilers of several hosts must see the same programs in the
same order. So they share whatever could differ between hosts, and check what they compile.
"""

import hashlib
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxckpt.devices.placement import Placement
from jaxckpt.errors import ConfigError


def spans_processes(placement: Placement) -> bool:
    """Returns whether the step runs on the attached devices of more than one process."""
    devices = placement.mesh.devices.flat if placement.mesh and placement.attached else ()
    return len({device.process_index for device in devices}) > 1


def gather(placement: Placement, subject: str, number: int = 0) -> Sequence[int]:
    """Exchanges `number` between the processes, and returns that of each device's process.

    All processes must call this at the same point. `subject` describes what they are doing, and a
    `ConfigError` is raised if it differs between them. With one process the result is `[number]`.
    """
    if placement.mesh is None or not spans_processes(placement):
        return [number]
    devices = placement.mesh.devices.ravel()
    digest = hashlib.sha256(subject.encode()).digest()[:8]
    # As bytes, since JAX has no 64-bit integers by default.
    message = np.frombuffer(digest + number.to_bytes(8, "little"), np.uint8)[None]
    mesh = Mesh(devices, ("devices",))
    with jax.set_mesh(mesh):
        sharding = NamedSharding(mesh, PartitionSpec("devices"))
        sent = jax.make_array_from_callback((len(devices), 16), sharding, lambda _: message)
        everywhere = jax.jit(_identity, out_shardings=NamedSharding(mesh, PartitionSpec()))
        received = [row.tobytes() for row in np.asarray(everywhere(sent))]
    for device, row in zip(devices, received, strict=True):
        if row[:8] != digest:
            raise ConfigError(
                f"Processes {jax.process_index()} and {device.process_index} are planning "
                "different steps. Give each the same loss, shapes, shardings and options, and the "
                "same versions of jaxckpt, JAX and Flax."
            )
    return [int.from_bytes(row[8:], "little") for row in received]


def is_shared(placement: Placement, subject: str, text: str) -> bool:
    """Tells whether `text` is the same in every process, and not empty. All must call this."""
    number = int.from_bytes(hashlib.sha256(text.encode()).digest()[:8])
    return len(set(gather(placement, subject, number))) == 1 and bool(text)


def _identity(x: jax.Array) -> jax.Array:
    # A lambda would be a new function in each call, and so be compiled again.
    return x
