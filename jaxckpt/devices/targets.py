"""Turns a target's name, such as "h100-8", into devices to compile for.

If such hardware is not attached, XLA's compiler is given a description of it. A step can then be
planned and its peak memory read on a machine with no accelerator.
"""

import dataclasses
import functools
import glob
import importlib.util
import math
import os
import pathlib
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh

from jaxckpt.devices import cudnn
from jaxckpt.devices.cuda import load_library
from jaxckpt.devices.datasheets import GPUS, TPUS, Gpu
from jaxckpt.errors import ConfigError

_GPUS_IN_A_HOST = 8
_DESCRIPTION_SUFFIXES = (".txtpb", ".pbtxt", ".textproto")


@dataclasses.dataclass(frozen=True)
class Target:
    """The devices of a named target. Unless `attached`, they only compile and hold no arrays."""

    name: str
    devices: tuple[Any, ...]
    attached: bool


def target_mesh(
    target: str,
    axis_shapes: Sequence[int] | None = None,
    axis_names: Sequence[str] = ("data",),
    axis_types: Sequence[AxisType] | None = None,
) -> Mesh:
    """Returns a mesh of a target's devices, on which to shard an abstract model and batch.

    Where that hardware is attached, they are the real devices. The arguments after `target` are
    those of `jax.make_mesh`.

    Args:
        target: As for `make_train_step`, such as "v5e-8" or "h100-8".
        axis_shapes: The size of each axis. By default there is one axis, of all devices.
        axis_names: The name of each axis.
        axis_types: The type of each axis. By default all are `AxisType.Auto`.
    """
    devices = find_target(target).devices
    shape = (len(devices),) if axis_shapes is None else tuple(axis_shapes)
    names = (axis_names,) if isinstance(axis_names, str) else tuple(axis_names)
    if math.prod(shape) != len(devices) or len(shape) != len(names):
        raise ConfigError(
            f"axis_shapes must give a size for each of {names}, and their product must be the "
            f"{len(devices)} of target={target!r}, but it is {shape}."
        )
    types = (AxisType.Auto,) * len(names) if axis_types is None else tuple(axis_types)
    return jax.make_mesh(shape, names, types, devices=devices)


def compute_capability(device: Any) -> tuple[int, int] | None:
    """Returns an attached or absent NVIDIA GPU's compute capability, and None for other devices."""
    # An AMD GPU has the attribute too, but holds an architecture in it, such as "gfx942".
    found = re.fullmatch(r"(\d+)\.(\d+)[a-z]?", str(getattr(device, "compute_capability", "")))
    return (int(found[1]), int(found[2])) if found and device.platform == "gpu" else None


def find_target(target: object) -> Target:
    """Returns the devices that the user's `target=` names, attached ones if there are enough.

    `target` is a GPU, a TPU generation or the path of a GPU's description, with an optional count
    after a hyphen. Anything else raises a `ConfigError`.
    """
    text = os.fspath(target) if isinstance(target, os.PathLike) else target
    if not isinstance(text, str):
        raise ConfigError(f'target must be a name such as "h100" or "v5e-8", not {target!r}.')
    name = text.strip()
    counted = re.fullmatch(r"(.+)-([1-9]\d{0,4})", name)
    model, count = (counted[1], int(counted[2])) if counted else (name, None)
    if model.lower() in TPUS:
        return _tpu_target(name, model.lower(), count)
    if model.lower() in GPUS:
        return _gpu_target(name, GPUS[model.lower()], count or 1)
    if model.endswith(_DESCRIPTION_SUFFIXES):
        try:
            description = pathlib.Path(model).expanduser().read_text(errors="replace")
        except OSError as error:
            raise ConfigError(f"target={name!r} cannot be read: {error.strerror}.") from None
        prepare_for_absent_hardware()
        return Target(name, _absent_gpus(name, description, count or 1), attached=False)
    raise ConfigError(
        f"Unknown target {name!r}. Name one of {', '.join([*GPUS, *TPUS])}, with a count if there "
        'are several, as in "h100-8" or "v5e-8". For another GPU, give the path of its XLA target '
        "description, a .txtpb file."
    )


def _gpu_target(name: str, gpu: Gpu, count: int) -> Target:
    found = _attached(lambda kind: set(gpu.keywords.split()) <= set(re.split(r"[ -]", kind)), count)
    return Target(name, found or _absent_gpus(name, gpu.description(), count), bool(found))


def _tpu_target(name: str, generation: str, size: int | None) -> Target:
    tpu = TPUS[generation]
    sizes = {tpu.cores * math.prod(grid): grid for grid in tpu.grids}
    grid = sizes.get(size or min(sizes))
    if grid is None:
        listed = ", ".join(f"{generation}-{n}" for n in sizes)
        raise ConfigError(f"target={name!r} is no known slice. Choose from {listed}.")
    found = _attached(lambda kind: kind == tpu.kind, math.prod(grid))
    return Target(name, found or _absent_tpus(name, generation, grid), bool(found))


def _attached(is_kind: Callable[[str], bool], count: int) -> tuple[Any, ...]:
    """Returns `count` attached devices of a kind, local ones if possible, or else none."""
    prepare_for_absent_hardware()
    for devices in (jax.local_devices(), jax.devices()):
        matching = [device for device in devices if is_kind(device.device_kind)]
        if len(matching) >= count:
            return tuple(matching[:count])
    return ()


def prepare_for_absent_hardware() -> None:
    """Keeps the compilers from looking for a driver, or asking a cloud's metadata server."""
    settings: dict[str, str] = {}
    has_tpu = bool(glob.glob("/dev/accel*") or glob.glob("/dev/vfio/[0-9]*"))
    if not has_tpu:
        settings |= {
            "TPU_SKIP_MDS_QUERY": "1",
            "TPU_ACCELERATOR_TYPE": "v5litepod-4",  # Any valid type. The topology overrides it.
            "TPU_WORKER_HOSTNAMES": "localhost",
            "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
        }
    if not (glob.glob("/dev/nvidia[0-9]*") or glob.glob("/dev/dxg")):
        settings["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
        # Run as root, libcuda creates this file even with no card. JAX takes it for a card, and
        # then raises because its CUDA backend does not start.
        is_left_over = os.path.exists("/dev/nvidiactl") and cudnn.cuda_plugin()
        if is_left_over and not jax.config.values["jax_platforms"] and not _driver_finds_a_card():
            jax.config.update("jax_platforms", "tpu,cpu" if has_tpu else "cpu")
    for variable, value in settings.items():
        os.environ.setdefault(variable, value)


def _driver_finds_a_card() -> bool:
    """Asks NVIDIA's driver for a card, as a container may have one without its device file."""
    return (driver := load_library()) is not None and driver.cuInit(0) == 0


@functools.cache
def _absent_tpus(name: str, generation: str, grid: tuple[int, ...]) -> tuple[Any, ...]:
    """Returns compile-only devices for a slice of TPUs with this `grid` of chips."""
    if importlib.util.find_spec("libtpu") is None:
        raise _missing_compiler(name, "TPU", "tpu", "tpu")
    # With "megacore", the two cores of a chip are one device, as on an attached TPU.
    options = {"chip_config_name": "megacore"} if TPUS[generation].cores > 1 else {}
    topology = topologies.get_topology_desc(
        f"{generation}:{'x'.join(map(str, grid))}",
        "tpu",
        chips_per_host_bounds=(min(grid[0], 2), min(grid[1], 2), 1),
        num_slices=1,
        **options,
    )
    return tuple(topology.devices)


@functools.cache
def _absent_gpus(name: str, description: str, count: int) -> tuple[Any, ...]:
    """Returns `count` compile-only GPUs, each as the `GpuTargetConfigProto` text describes it."""
    plugin = cudnn.cuda_plugin()
    if plugin is None:
        raise _missing_compiler(name, "GPU", "cuda", "cuda13")
    per_host = count if count <= _GPUS_IN_A_HOST else math.gcd(count, _GPUS_IN_A_HOST)
    describe = functools.partial(
        topologies.get_topology_desc,
        platform="cuda",
        target_config=with_cudnn_version(description),
        topology=f"1x{count // per_host}x{per_host}",
    )
    try:
        try:
            return tuple(describe().devices)
        except NotImplementedError:  # JAX started before us, found no driver, and left it out.
            plugin.load().initialize()
            return tuple(describe().devices)
    except jax.errors.JaxRuntimeError as error:
        raise ConfigError(
            f"The GPU compiler cannot use target={name!r}. A file must hold XLA's "
            f"GpuTargetConfigProto in text form. It says: {error}"
        ) from None


def with_cudnn_version(description: str) -> str:
    """Adds the installed cuDNN's version to a GPU's description, where that names none.

    XLA's passes read `dnn_version_info`, and its deviceless mode reads `dnn_version`.
    """
    version = cudnn.installed_version()
    if version is None:
        return description
    major, minor, patch = version
    # Comments are dropped, as they may name the fields too. A "#" in a string begins none.
    text = re.sub(r"""("[^"\n]*"|'[^'\n]*')|#.*""", lambda m: m[1] or "", description)
    if not re.search(r"\bdnn_version\b", text):
        field = f' dnn_version: "{major}.{minor}.{patch}" '
        text = re.sub(r"\bgpu_device_info\s*:?\s*[{<]", lambda m: m[0] + field, text, count=1)
    if not re.search(r"\bdnn_version_info\b", text):
        text += f"\ndnn_version_info {{ major: {major} minor: {minor} patch: {patch} }}"
    return text


def _missing_compiler(name: str, hardware: str, extra: str, jax_extra: str) -> ConfigError:
    return ConfigError(
        f"target={name!r} needs the {hardware} compiler, which is not installed. Install jaxckpt "
        f'with its [{extra}] extra, or run: pip install "jax[{jax_extra}]=={jax.__version__}"'
    )
