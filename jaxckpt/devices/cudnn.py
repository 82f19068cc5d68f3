"""Finds out whether cuDNN's kernels can be compiled for a GPU that is not attached.

XLA builds a cuDNN kernel while it compiles a step, and normally asks the card for its properties.
In its deviceless mode it describes the card to cuDNN instead. That takes a recent XLA, a cuDNN
that accepts the description, and the driver's library, which cuDNN loads even with no card.
"""

import functools
import importlib.metadata
import importlib.util
import pathlib
import re
from typing import Any

from jaxckpt.devices.cuda import load_library

_FIRST_PLUGIN = (0, 12, 1)  # The first known to have the mode. Its version is JAX's.
# The releases that are known to accept XLA's description of a device; 9.29 rejects it. The extra
# [cuda-deviceless] has the same range.
_FIRST_CUDNN, _CUDNN_LIMIT = (9, 23), (9, 24)
_CUDNN_LIBRARY = "libcudnn.so.9"


def why_not_deviceless() -> str:
    """Says why cuDNN cannot compile for an absent GPU here, and what to install.

    Returns an empty string if it can.
    """
    plugin = cuda_plugin()
    release = plugin.dist.version if plugin and plugin.dist else ""
    if plugin is None or tuple(map(int, re.findall(r"\d+", release))) < _FIRST_PLUGIN:
        return (
            f"cuDNN's kernels compile for an absent GPU only with JAX {_dotted(_FIRST_PLUGIN)}'s "
            f"CUDA plugin, and {release or 'none'} is installed: install jaxckpt with its "
            "[cuda-deviceless] extra on Python 3.12 or newer."
        )
    version = installed_version()
    if version is None or not _FIRST_CUDNN <= version < _CUDNN_LIMIT:
        cause = "cuDNN is not installed"
        if version is not None:
            cause = f"cuDNN {_dotted(version)} is not a release that compiles for an absent GPU"
        package = f"nvidia-cudnn-cu{12 if 'cuda12' in plugin.name else 13}"
        return (
            f"{cause}: install jaxckpt with its [cuda-deviceless] extra, or run "
            f'`pip install "{package}>={_dotted(_FIRST_CUDNN)},<{_dotted(_CUDNN_LIMIT)}"`.'
        )
    if load_library() is None:
        return (
            "cuDNN needs the driver's libcuda.so.1 even for an absent GPU, and none was found: "
            "run `micromamba create -p DIR -c conda-forge cuda-compat`, and add DIR/cuda-compat "
            "to LD_LIBRARY_PATH."
        )
    return ""


def deviceless_options() -> dict[str, Any]:
    """Returns the compiler options that build cuDNN's kernels for an absent GPU, if any can."""
    if why_not_deviceless():
        return {}
    return {"xla_gpu_cudnn_deviceless_compilation_mode": "CUDNN_DEVICELESS_COMPILATION_ALWAYS"}


@functools.cache
def cuda_plugin() -> importlib.metadata.EntryPoint | None:
    """Returns the entry point of JAX's CUDA plugin, which holds XLA's GPU compiler."""
    plugins = importlib.metadata.entry_points(group="jax_plugins")
    return next((plugin for plugin in plugins if "cuda" in plugin.name), None)


@functools.cache
def installed_version() -> tuple[int, int, int] | None:
    """Returns the version of the cuDNN that JAX loads, or None if there is none."""
    # Like JAX, prefer the library in NVIDIA's Python package to the system's.
    package = importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.cudnn")
    folders = (package.submodule_search_locations or []) if package else []
    paths = [str(pathlib.Path(folder, "lib", _CUDNN_LIBRARY)) for folder in folders]
    for path in [*paths, _CUDNN_LIBRARY]:
        if (library := load_library(path)) is not None:
            number = library.cudnnGetVersion()  # 9.23.2 is 92302.
            return number // 10_000, number // 100 % 100, number % 100
    return None


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
