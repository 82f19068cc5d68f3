"""Which device a step is compiled for, and how much memory it has."""

import dataclasses
import os
from typing import Any

import jax
from jax.sharding import AbstractMesh, make_single_device_sharding

from jaxckpt.activations.hardware import default_device
from jaxckpt.errors import ConfigError

# The share of a device's memory that "auto" leaves for the compiled code and for fragmentation.
HEADROOM = 0.05


@dataclasses.dataclass(frozen=True)
class Placement:
    device: jax.Device

    @classmethod
    def of(cls, *trees: Any) -> "Placement":
        shardings = (getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(trees))
        concrete = (
            s for s in shardings if s and not isinstance(getattr(s, "mesh", None), AbstractMesh)
        )
        devices = {device for sharding in concrete for device in sharding.device_set}
        if len(devices) > 1:
            raise ConfigError(
                "The model and the batch lie on several devices, which make_train_step does not "
                "support. Put them on one with jax.device_put."
            )
        return cls(devices.pop() if devices else default_device())

    def abstract(self, tree: Any) -> Any:
        """Stand-ins for the arrays in `tree`, with the types that JAX gives them."""
        sharding = make_single_device_sharding(self.device)
        shapes = jax.eval_shape(lambda x: x, tree)
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), shapes
        )

    def memory_limit(self) -> int:
        limit = (self.device.memory_stats() or {}).get("bytes_limit")
        if limit is None and self.device.platform == "cpu" and hasattr(os, "sysconf"):
            limit = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        if not limit:
            raise ConfigError(
                f'max_memory_bytes="auto" needs a device that reports its memory, and '
                f'{self.device} does not. Give a size such as "16GiB".'
            )
        return int(limit)
