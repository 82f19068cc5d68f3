"""Works out which devices a step is compiled for, and how much memory each has.

The user may give arrays on one device or on a mesh, abstract arrays, or only the name of hardware
that is not attached. A `Placement` hides these differences from the planner.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Collection, Iterable
from typing import Any

import jax
import jax.extend.backend
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, make_single_device_sharding

from jaxckpt.devices.free_memory import free_bytes
from jaxckpt.devices.host_pool import HostPool
from jaxckpt.devices.links import collective_rate, on_one_host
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
        may_shard: Whether the planner shards what the user has not.
        user_mesh: The user's mesh, if that has explicit axes and `mesh` has automatic ones instead.
        gathered_over: The mesh axes over which the planner has sharded the weights.
    """

    device: Any
    mesh: Mesh | None = None
    target: Target | None = None
    may_shard: bool = False
    user_mesh: Mesh | None = None
    gathered_over: tuple[str, ...] = ()

    @classmethod
    def of(cls, *trees: PyTree, target: Target | None = None, mesh: Any = None) -> "Placement":
        """Returns the placement of the arrays in `trees`, or the one that the caller names.

        The planner may shard on the caller's `mesh`, and on a `target` of several devices.
        """
        shardings = [getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(trees)]
        found = cls._on(_one_mesh(shardings) if mesh is None else mesh, target, shardings)
        may_shard = (mesh is not None or target is not None) and found.size(found.axes) > 1
        return dataclasses.replace(found, may_shard=may_shard)

    @classmethod
    def _on(cls, mesh: Any, target: Target | None, shardings: list[Any]) -> "Placement":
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
        """Places a step on `target`, with the axes of the arrays' `mesh` or else with one axis."""
        count = len(target.devices)
        local = (d for d in target.devices if d.process_index == jax.process_index())
        device = next(local, target.devices[0])
        if mesh is None and count == 1:
            return cls(device, target=target)
        if mesh is None:
            return cls(device, target_mesh(target.name), target)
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

    def size(self, names: Iterable[str]) -> int:
        """Counts the devices along the mesh axes `names`."""
        return math.prod(self.axes[name] for name in names)

    def spans_hosts(self, names: Collection[str]) -> bool:
        """Tells whether devices along these mesh axes reach each other over a network."""
        return self._near(names) < self.size(names)

    def link(self, names: Collection[str]) -> float:
        """Returns the bytes a second that a device receives in a collective over these axes."""
        return collective_rate(hardware_of(self.device), self.size(names), self._near(names))

    def _near(self, names: Collection[str]) -> int:
        return on_one_host(self.mesh, names, attached=self.attached) if self.mesh else 1

    @property
    def automatic(self) -> "Placement":
        """A placement of these devices on a mesh with only automatic axes."""
        if self.mesh is None or not self.mesh.explicit_axes:
            return self
        return dataclasses.replace(self, mesh=_automatic(self.mesh), user_mesh=self.mesh)

    @property
    def as_given(self) -> "Placement":
        """The placement on the user's own mesh, which undoes `automatic`."""
        return dataclasses.replace(self, mesh=self.user_mesh or self.mesh, user_mesh=None)

    def outside(self, tree: PyTree) -> Any:
        """Moves abstract arrays to the user's own mesh, on which a step takes and returns them."""
        if self.user_mesh is None:
            return tree
        given = self.as_given

        def moved(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            on_device = x.update(sharding=given.sharding(x.sharding.spec))
            return given.on_host(on_device) if is_on_host(x) else on_device

        return jax.tree.map(moved, tree)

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

    def abstract(self, tree: PyTree, *, is_batch: bool = False) -> PyTree:
        """Returns a `ShapeDtypeStruct` on these devices for each array in `tree`.

        An array on a mesh of this shape keeps its `PartitionSpec`, and any other is replicated.
        """

        def bare(x: Value) -> Any:
            return jax.ShapeDtypeStruct(x.shape, x.dtype) if hasattr(x, "sharding") else x

        def placed(given: PyTree, x: Value) -> Any:
            spec = self.spec_of(given)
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

    def spec_of(self, x: Value) -> PartitionSpec:
        """Returns how the user has sharded `x`, unless it lies on a mesh of another shape."""
        sharding: Any = getattr(x, "sharding", None)
        is_ours = _is_on_mesh(sharding) and dict(sharding.mesh.shape) == self.axes
        return sharding.spec if is_ours else PartitionSpec()

    @functools.cached_property
    def hardware(self) -> Hardware:
        """The rates from which time is estimated, with those of the link that weights cross."""
        link = self.link(self.gathered_over or self.axes)
        return dataclasses.replace(hardware_of(self.device), link=link)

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
                f'A budget of "auto" or a percentage needs a device that reports its memory, and '
                f'{self.device} does not. Give a size such as "16GiB".'
            )
        return min(free)


def checked_mesh(mesh: object, target: object) -> Any:
    """Returns the user's `mesh=`, or raises if the planner cannot shard on it."""
    is_abstract = isinstance(mesh, jax.sharding.AbstractMesh)
    if mesh is None or isinstance(mesh, Mesh) or (is_abstract and target is not None):
        return mesh
    remedy = " An abstract mesh needs a target= too." if is_abstract else ""
    raise ConfigError(
        f'mesh must be a Mesh, as from jax.make_mesh((8,), ("data",)), not {mesh!r}.{remedy}'
    )


def meshes_to_try(mesh: Any, arrays: Iterable[Value]) -> list[Any]:
    """Lists the meshes on which a step could take and return its arrays, for the user's `mesh=`.

    `jax.make_mesh` gives explicit axes by default. Results on those would put the planner's choice
    into their types, and break the user's other code. So they are on automatic axes, unless the
    user has set the mesh or sharded on it, or their function cannot do without it.
    """
    if not (isinstance(mesh, Mesh) and mesh.explicit_axes):
        return [mesh]
    typed = (x.sharding for x in arrays if _is_on_mesh(getattr(x, "sharding", None)))
    is_in_use = any(s.mesh.explicit_axes and any(s.spec) for s in typed)
    return [mesh] if is_in_use or not jax.sharding.get_mesh().empty else [_automatic(mesh), mesh]


def _automatic(mesh: Mesh) -> Mesh:
    return Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))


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
