"""Lists how fast each kind of device is, so that a plan's time can be estimated without a run.

The figures are fixed, not measured at run time, so the same model gets the same plan in every
process. Only their ratios decide between plans.
"""

import dataclasses
import re

import jax

from jaxckpt.devices.targets import compute_capability


@dataclasses.dataclass(frozen=True)
class Hardware:
    """The sustained rates of one kind of device.

    Attributes:
        flops: Matrix FLOPs a second in float32, at JAX's default precision.
        half_flops: The same in 16 bits.
        vector_flops: Elementwise operations a second.
        bandwidth: Bytes a second to and from the device's memory.
        launch: Seconds to start one kernel.
        link: Bytes a second that it receives from the other devices of a mesh.
        half: The 16-bit type that it has matrix units for.
        network: Bytes a second that it receives from other hosts, or on a TPU from other slices.
            It is four fifths of its share of the network in the makers' own servers.
        host_link: Bytes a second to or from the host's memory. It is four fifths of what the link
            carries one way: 1.3e10 for PCIe 3, 2.5e10 for PCIe 4 and 5e10 for PCIe 5.
    """

    name: str
    platform: str
    flops: float
    half_flops: float
    vector_flops: float
    bandwidth: float
    launch: float
    link: float = 5e9
    half: str = "bfloat16"
    host_link: float = 1.3e10
    network: float = 1.2e9

    @property
    def round_trip(self) -> float:
        """The seconds for which a GPU idles while the host reads a branch's or loop's condition."""
        return 2e-5 if self.platform == "gpu" else 0.0

    @property
    def is_measured(self) -> bool:
        """Whether timings on such a device have confirmed these rates."""
        return self.platform == "cpu"

    def matmul_flops(self, operands: str, passes: int = 1) -> float:
        """Returns the FLOPs a second of a matmul or a convolution.

        Args:
            operands: What is multiplied: "half" for 16 bits or fewer, "tf32", or float32 at the
                precision "default", "high" or "highest".
            passes: The multiplications of that kind that make one, as a dot algorithm sets them.
        """
        if operands == "half":
            return self.half_flops / passes
        if self.platform == "tpu":  # It builds precision from several passes in bfloat16.
            passes *= {"high": 3, "highest": 6}.get(operands, 1)
        elif self.platform == "gpu" and operands == "highest":  # Without TF32, no tensor cores.
            return min(self.flops, self.vector_flops) / passes
        return self.flops / passes

    def is_named_in(self, kind: str) -> bool:
        """Returns whether these are the rates of a device whose `device_kind` is `kind`."""
        if self.platform == "tpu":  # One generation's name is the start of another's.
            return self.name == _TPUS.get(kind, kind)
        return self.name in re.split(r"[ -]", kind)

    def notes(self, kind: str) -> list[str]:
        """Returns a note for the report if these rates only stand in for those of `kind`."""
        if self.platform == "cpu" or self.is_named_in(kind):
            return []
        return [
            f"The rates of a {kind} are not known, so time is estimated as on a {self.name}. The "
            "peak is still its own compiler's, but another plan may be faster."
        ]

    def traffic_seconds(self, nbytes: float) -> float:
        """Returns the seconds in which one kernel reads and writes `nbytes` in all.

        On a CPU, the first megabytes are taken to be still in the caches.
        """
        if self.platform != "cpu":
            return nbytes / self.bandwidth
        return min(nbytes, _CACHE_BYTES) / _IN_CACHE + max(nbytes - _CACHE_BYTES, 0) / _PAST_CACHE

    def allocation_seconds(self, temporary_bytes: float) -> float:
        """Returns the seconds that it takes to allocate a step's buffer of temporaries.

        Only a CPU pays, as it maps a large buffer and faults its pages in anew on each call.
        """
        if self.platform != "cpu" or temporary_bytes < 32 * 2**20:
            return 0.0
        return temporary_bytes / 1.5e9


# Two cores. Server CPUs measure 70 to 250 GFLOP/s on them, and this is the geometric middle. The
# other rates are fitted to timed steps of three transformers, at several microbatch and tile sizes.
CPU = Hardware("CPU", "cpu", 1.2e11, 1.0e11, 3e10, 6e9, 3e-6)
_CACHE_BYTES, _IN_CACHE, _PAST_CACHE = 8 * 2**20, 1.7e11, 2.5e10

# About two thirds of the makers' peak FLOP rates and four fifths of their bandwidths.
# The first entry of a platform also stands for its unknown devices. The figures are, in order:
# flops, half_flops, vector_flops, bandwidth, launch and link.
_ACCELERATORS = (
    Hardware("A100", "gpu", 1.0e14, 2.1e14, 1.3e13, 1.4e12, 4e-6, 2.4e11, host_link=2.5e10),
    Hardware("H100", "gpu", 3.3e14, 6.6e14, 4.4e13, 2.7e12, 4e-6, 3.6e11, host_link=5e10),
    Hardware("H200", "gpu", 3.3e14, 6.6e14, 4.4e13, 3.8e12, 4e-6, 3.6e11, host_link=5e10),
    # NVLink-C2C carries 450 GB/s, but the host's memory only 384.
    Hardware("GH200", "gpu", 3.3e14, 6.6e14, 4.4e13, 3.2e12, 4e-6, 3.6e11, host_link=3.0e11),
    Hardware("B200", "gpu", 7.5e14, 1.5e15, 5.0e13, 6.2e12, 4e-6, 7.2e11, host_link=5e10),
    # Two GPUs share one host's NVLink-C2C.
    Hardware("GB200", "gpu", 7.5e14, 1.5e15, 5.0e13, 6.2e12, 4e-6, 7.2e11, host_link=1.8e11),
    Hardware("MI300X", "gpu", 4.4e14, 8.7e14, 1.1e14, 4.2e12, 4e-6, 3.2e11, host_link=5e10),
    Hardware("L40S", "gpu", 1.2e14, 2.4e14, 6.1e13, 6.9e11, 4e-6, 2.0e10, host_link=2.5e10),
    Hardware("T4", "gpu", 5.4e12, 4.3e13, 5.4e12, 2.4e11, 4e-6, 1.0e10, half="float16"),
    Hardware("V100", "gpu", 1.0e13, 8.3e13, 1.0e13, 7.2e11, 4e-6, 1.2e11, half="float16"),
    Hardware("L4", "gpu", 4.0e13, 8.0e13, 2.0e13, 2.4e11, 4e-6, 2.0e10, host_link=2.5e10),
    Hardware("TPU v5 lite", "tpu", 1.3e14, 1.3e14, 4.0e12, 6.5e11, 1e-6, 8.0e10),
    Hardware("TPU v6 lite", "tpu", 6.1e14, 6.1e14, 8.0e12, 1.3e12, 1e-6, 1.6e11),
    Hardware("TPU v4", "tpu", 1.8e14, 1.8e14, 4.0e12, 9.6e11, 1e-6, 1.6e11),
    Hardware("TPU v5", "tpu", 3.0e14, 3.0e14, 8.0e12, 2.2e12, 1e-6, 3.2e11),
    # A device is one of the chip's two cores.
    Hardware("TPU7x", "tpu", 7.7e14, 7.7e14, 8.0e12, 3.0e12, 1e-6, 2.4e11),
)
# The servers of these have an adapter of 200 or 400 Gb/s for each card. Others share 100 Gb/s.
_NETWORKS = {"A100": 2e10} | dict.fromkeys(
    ("H100", "H200", "GH200", "B200", "GB200", "MI300X"), 4e10
)
# Other names under which JAX reports a TPU.
_TPUS = {"TPU v5e": "TPU v5 lite", "TPU v6e": "TPU v6 lite", "TPU v5p": "TPU v5", "TPU7": "TPU7x"}


def default_device() -> jax.Device:
    """Returns the device on which JAX puts a new array, heeding `jax.default_device`."""
    chosen = jax.default_device.value
    if isinstance(chosen, str):
        return jax.local_devices(backend=chosen)[0]
    return chosen or jax.local_devices()[0]


def hardware_of(device: jax.Device) -> Hardware:
    """Returns the rates of `device`, or those of a similar device if it is not listed."""
    if device.platform == "cpu":
        return CPU
    family = [h for h in _ACCELERATORS if h.platform == device.platform] or [_ACCELERATORS[0]]
    for hardware in family:
        if hardware.is_named_in(device.device_kind):
            return dataclasses.replace(hardware, network=_NETWORKS.get(hardware.name, CPU.network))
    # NVIDIA's cards have matrix units for bfloat16 from compute capability 8 on.
    is_old = (compute_capability(device) or (8, 0)) < (8, 0)
    return next(h for h in family if h.half == "float16") if is_old else family[0]
