"""Asks NVIDIA's driver how full a card is, which JAX's own statistics cannot tell.

JAX's statistics cover XLA's pool alone. The CUDA context, NCCL and other processes lie outside it.
"""

import ctypes
from typing import NamedTuple


class CardMemory(NamedTuple):
    """The free and the total bytes of one GPU, as its driver reports them."""

    free: int
    total: int


def load_library(path: str = "libcuda.so.1") -> ctypes.CDLL | None:
    """Loads a shared library, by default NVIDIA's driver. Returns None if it cannot be loaded."""
    try:
        return ctypes.CDLL(path)
    except OSError:
        return None


def card_memory(ordinal: int) -> CardMemory | None:
    """Returns the memory of a card that JAX has started, or None if the driver does not answer."""
    driver = load_library()
    device, context = ctypes.c_int(), ctypes.c_void_p()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    # Each call returns 0 on success. XLA uses the primary context too, so no new one is made.
    if driver is None or driver.cuDeviceGet(ctypes.byref(device), ordinal):
        return None
    if driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device):
        return None
    try:
        if driver.cuCtxPushCurrent_v2(context):
            return None
        failed = driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
        driver.cuCtxPopCurrent_v2(ctypes.byref(context))
    finally:
        driver.cuDevicePrimaryCtxRelease_v2(device)
    return None if failed else CardMemory(free.value, total.value)
