"""Lists the accelerators that can be named as targets, with their makers' figures.

A compiler that has no card to ask needs these figures to compile for one.
"""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Gpu:
    """A model of NVIDIA GPU.

    Attributes:
        kind: The name that the driver reports.
        keywords: The words that the name of any attached card of this model has, parted by spaces.
        capability: The CUDA compute capability.
        cores: The number of streaming multiprocessors.
        gigahertz: The clock rate.
        memory_gib: The GiB of memory that a program can use.
        bandwidth: Bytes a second to and from that memory.
        l2_mib: The MiB of L2 cache.
    """

    kind: str
    keywords: str
    capability: tuple[int, int]
    cores: int
    gigahertz: float
    memory_gib: float
    bandwidth: float
    l2_mib: int

    def description(self) -> str:
        """Returns the card as XLA's `GpuTargetConfigProto`, in text form."""
        shared_kib, threads, units = _CORES[self.capability]
        figures = {
            "threads_per_warp": 32,
            "threads_per_block_limit": 1024,
            "shared_memory_per_block": 48 * 1024,
            "registers_per_core_limit": 2**16,
            "registers_per_block_limit": 2**16,
            "block_dim_limit_x": 2**31 - 1,
            "block_dim_limit_y": 2**16 - 1,
            "block_dim_limit_z": 2**16 - 1,
            "core_count": self.cores,
            "clock_rate_ghz": self.gigahertz,
            "device_memory_size": int(self.memory_gib * 2**30),
            "memory_bandwidth": int(self.bandwidth),
            "l2_cache_size": self.l2_mib * 2**20,
            "fpus_per_core": units,
            "threads_per_core_limit": threads,
            "shared_memory_per_core": shared_kib * 1024,
            "shared_memory_per_block_optin": (shared_kib - 1) * 1024,  # CUDA reserves 1 KiB.
        }
        listed = " ".join(f"{name}: {value}" for name, value in figures.items())
        major, minor = self.capability
        return (
            f"gpu_device_info {{ {listed} "
            f"cuda_compute_capability {{ major: {major} minor: {minor} }} }} "
            f'platform_name: "CUDA" device_description_str: "{self.kind}"'
        )


# For each compute capability, a core's KiB of shared memory, its threads and its float32 units.
_CORES = {(8, 0): (164, 2048, 64), (8, 9): (100, 1536, 128), (9, 0): (228, 2048, 128)}

GPUS = {
    "a100-40gb": Gpu("NVIDIA A100-SXM4-40GB", "A100 40GB", (8, 0), 108, 1.41, 39.3, 1.55e12, 40),
    "a100-80gb": Gpu("NVIDIA A100-SXM4-80GB", "A100 80GB", (8, 0), 108, 1.41, 79.2, 2.04e12, 40),
    "h100": Gpu("NVIDIA H100 80GB HBM3", "H100", (9, 0), 132, 1.98, 79.1, 3.35e12, 50),
    "h200": Gpu("NVIDIA H200", "H200", (9, 0), 132, 1.98, 139.0, 4.8e12, 50),
    "l4": Gpu("NVIDIA L4", "L4", (8, 9), 58, 2.04, 21.9, 3.0e11, 48),
}


@dataclasses.dataclass(frozen=True)
class Tpu:
    """A generation of TPU, in which each chip is one JAX device.

    Attributes:
        kind: The name that JAX reports.
        cores: How many a chip counts for in a slice's name. "v4-8" has 4 chips, and "v5e-8" has 8.
        grids: The grid of chips of each slice that exists.
    """

    kind: str
    cores: int
    grids: tuple[tuple[int, ...], ...]


_GRIDS_2D = ((1, 1), (2, 2), (2, 4), (4, 4), (4, 8), (8, 8), (8, 16), (16, 16))
_GRIDS_3D = ((2, 2, 1), (2, 2, 2), (2, 2, 4), (2, 4, 4), (4, 4, 4), (4, 4, 8), (4, 8, 8))

TPUS = {
    "v4": Tpu("TPU v4", 2, _GRIDS_3D),
    "v5e": Tpu("TPU v5 lite", 1, _GRIDS_2D),
    "v5p": Tpu("TPU v5", 2, _GRIDS_3D),
    "v6e": Tpu("TPU v6 lite", 1, _GRIDS_2D),
}
