"""Works out which devices a step is compiled for, and how much memory each has.

The user may give arrays on one device or on a mesh, abstract arrays, or only the name of hardware
that is not attached. A `Placement` hides these differences from the planner.
"""

import contextlib
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.extend.backend
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, make_single_device_sharding

from jaxckpt.devices.free_memory import free_bytes
from jaxckpt.devices.host_pool import HostPool
from jaxckpt.devices.rates import Hardware, default_device, hardware_of
from jaxckpt.devices.shardings import is_on_host, tree_bytes
from jaxckpt.devices.targets import Target, target_mesh
from jaxckpt.errors import ConfigError
from jaxckpt.types import PyTree, Value

_PINNED = "pinned_host"


@dataclasses.dataclass(frozen=True)
class Placement:
    """The devices that a step is compiled for.

    Attributes:
        device: The only device, or one of the mesh's that stands for all of them.
        mesh: The mesh, or None for a single device.
        target: The hardware that the user named, by `target=` or through `target_mesh`, if any.
        batch_mesh_axis: The mesh axis over which to shard a batch that has no sharding of its own.
    """

    device: Any
    mesh: Mesh | None = None
    target: Target | None = None
    batch_mesh_axis: str | None = None

    @classmethod
    def of(cls, *trees: PyTree, target: Target | None = None) -> "Placement":
        """Returns the placement of the arrays in `trees`, moved to `target` if there is one."""
        shardings = [getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(trees)]
        mesh = _one_mesh(shardings)
        if target is not None:
            return cls._on_target(target, mesh)
        if mesh is None:
            return cls(_one_device(shardings))
        if not isinstance(mesh, Mesh):
            raise ConfigError(
                "The model and the batch are sharded on an abstract mesh, which has no devices. "
                "Name a target=, or make the step under jax.set_mesh."
            )
        device = (mesh.local_devices or [mesh.devices.flat[0]])[0]
        if device.platform != "cpu" and not _is_attached(device):
            # The mesh came from `target_mesh`, and so says all that the target's name would.
            target = Target(device.device_kind, tuple(mesh.devices.flat), attached=False)
        return cls(device, mesh, target)

    @classmethod
    def _on_target(cls, target: Target, mesh: Any) -> "Placement":
        """Places a step on `target`, with the axes of the arrays' `mesh` or else data-parallel."""
        count = len(target.devices)
        local = (d for d in target.devices if d.process_index == jax.process_index())
        device = next(local, target.devices[0])
        if mesh is None and count == 1:
            return cls(device, target=target)
        if mesh is None:
            return cls(device, target_mesh(target.name), target, batch_mesh_axis="data")
        if mesh.size != count:
            raise ConfigError(
                f"The model and the batch are on a mesh of {mesh.size}, and target={target.name!r} "
                f"has {count} device{'s' if count > 1 else ''}. Shard them on jaxckpt.target_mesh, "
                'or name a target of that size, as "h100-8" is of 8.'
            )
        if not isinstance(mesh, Mesh) or set(mesh.devices.flat) != set(target.devices):
            mesh = target_mesh(target.name, mesh.axis_sizes, mesh.axis_names, mesh.axis_types)
        return cls(device, mesh, target)

    @property
    def attached(self) -> bool:
        """Whether the devices are real, so that a step can run on them and not only compile."""
        return self.target is None or self.target.attached

    @property
    def axes(self) -> dict[str, int]:
        """The size of each mesh axis, by name. It is empty for a single device."""
        return {} if self.mesh is None else dict(self.mesh.shape)

    def context(self) -> contextlib.AbstractContextManager[Any]:
        """Returns a context in which a bare `PartitionSpec` refers to the step's mesh."""
        return jax.set_mesh(self.mesh)

    def sharding(self, spec: PartitionSpec) -> Any:
        """Returns the sharding that `spec` names on the mesh, or that of the single device."""
        if self.mesh is None:
            return make_single_device_sharding(self.device)
        return NamedSharding(self.mesh, spec)

    @property
    def has_host_memory(self) -> bool:
        """Whether the device can keep arrays in pinned memory that is not its own."""
        kinds = (memory.kind for memory in self.device.addressable_memories())
        return self.device.platform != "cpu" and (not self.attached or _PINNED in kinds)

    @property
    def host_pool(self) -> HostPool | None:
        """The pool from which a GPU takes pinned host memory. Other devices have None."""
        return HostPool.from_environment() if self.device.platform == "gpu" else None

    def on_host(self, x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        """Returns the abstract array `x`, placed in the host's pinned memory.

        JAX reads the kind of memory into an abstract array's type only from a `NamedSharding`, and
        drops it from one of absent devices.
        """
        mesh = self.mesh or Mesh(np.array([self.device]), ("device",), (AxisType.Auto,))
        spec = getattr(x.sharding, "spec", PartitionSpec())
        sharding = NamedSharding(
            mesh if self.attached else mesh.abstract_mesh, spec, memory_kind=_PINNED
        )
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding, weak_type=x.weak_type)

    def abstract(self, tree: PyTree, *, batch_dims: Sequence[int | None] = ()) -> PyTree:
        """Returns a `ShapeDtypeStruct` on these devices for each array in `tree`.

        An array on a mesh keeps its `PartitionSpec`, and any other is replicated. If `tree` is a
        batch, `batch_dims` gives each leaf's batch axis, or None if it has none. That axis is
        then sharded over `batch_mesh_axis`, if there is one.
        """
        dims, is_batch = iter(batch_dims), bool(batch_dims)

        def bare(x: Value) -> Any:
            return jax.ShapeDtypeStruct(x.shape, x.dtype) if hasattr(x, "sharding") else x

        def placed(given: PyTree, x: Value) -> Any:
            dim, spec = next(dims, None), PartitionSpec()
            if _is_on_mesh(getattr(given, "sharding", None)):
                spec = given.sharding.spec
            elif self.batch_mesh_axis and dim is not None:
                spec = PartitionSpec(*[None] * dim, self.batch_mesh_axis)
            sharding = self.sharding(spec)
            try:
                sharding.shard_shape(x.shape)
            except ValueError:
                raise ConfigError(
                    f"An array of shape {x.shape} in the {'batch' if is_batch else 'model'} cannot "
                    f"be divided as {spec} over {self.axes}. Pad it, or shard it another way."
                ) from None
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

        # `eval_shape` gives Python numbers and 64-bit arrays the types that they have in a trace.
        return jax.tree.map(placed, tree, jax.eval_shape(lambda x: x, jax.tree.map(bare, tree)))

    @property
    def hardware(self) -> Hardware:
        """The rates from which time on this kind of device is estimated."""
        return hardware_of(self.device)

    def bytes_in(self, tree: PyTree) -> int:
        """Returns the bytes that the concrete arrays in `tree` take of the device's own memory."""
        concrete = (x for x in jax.tree.leaves(tree) if not isinstance(x, jax.core.Tracer))
        arrays = {id(x): x for x in concrete if isinstance(x, jax.Array)}.values()
        return tree_bytes(self.resident(x for x in arrays if self.device in x.sharding.device_set))

    def resident(self, arrays: Iterable[Value]) -> list[Value]:
        """Leaves out the arrays that are in the host's memory, unless that is the device's too."""
        return [x for x in arrays if not (is_on_host(x) and self.has_host_memory)]

    def memory_limit(self) -> int:
        """Returns the bytes free on the fullest attached device, or all of an absent one's."""
        if not self.attached:
            return int(self.device.device_memory_bytes_limit)
        devices = [self.device] if self.mesh is None else self.mesh.local_devices
        free = [n for device in devices if (n := free_bytes(device, len(devices))) is not None]
        if not free:
            raise ConfigError(
                f'max_memory_bytes="auto" needs a device that reports its memory, and '
                f'{self.device} does not. Give a size such as "16GiB".'
            )
        return min(free)


def _is_on_mesh(sharding: Any) -> bool:
    return isinstance(sharding, NamedSharding) and not sharding.mesh.empty


def _one_mesh(shardings: list[Any]) -> Any:
    """Returns the mesh of `shardings`, else that of `jax.set_mesh`, else None. It may be abstract.

    Raises a `ConfigError` if the shardings name different meshes.
    """
    meshes = list(dict.fromkeys(s.mesh for s in shardings if _is_on_mesh(s)))
    concrete = [mesh for mesh in meshes if isinstance(mesh, Mesh)]
    shapes = list(dict.fromkeys(mesh.abstract_mesh for mesh in meshes))
    if len(concrete) > 1 or len({(m.shape_tuple, m.axis_types) for m in shapes}) > 1:
        first, second, *_ = concrete if len(concrete) > 1 else shapes
        raise ConfigError(
            f"The model and the batch lie on different meshes: {first} and {second}. Put all "
            "arrays on one with jax.device_put."
        )
    if concrete:
        return concrete[0]
    current = jax.sharding.get_mesh()
    if not current.empty and (not shapes or shapes[0].shape_tuple == current.shape_tuple):
        return current
    return shapes[0] if shapes else None


def _one_device(shardings: list[Any]) -> Any:
    """Returns the single device that `shardings` name, or the default one if they name none."""
    placed = (s for s in shardings if s is not None and not isinstance(s, NamedSharding))
    devices = {device for sharding in placed for device in sharding.device_set}
    if len(devices) > 1:
        raise ConfigError(
            "The model and the batch lie on several devices, but on no mesh. Put them on one "
            "device, or give them NamedShardings, with jax.device_put."
        )
    return devices.pop() if devices else default_device()


def _is_attached(device: Any) -> bool:
    return any(device in backend.devices() for backend in jax.extend.backend.backends().values())
