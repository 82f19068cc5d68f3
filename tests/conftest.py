import collections
import gc
import importlib.util
import os
import tempfile

import jax
import pytest

from jaxckpt.devices import cudnn


def pytest_addoption(parser):
    parser.addoption("--on-device", action="store_true", help="use JAX's default device, not CPUs")
    parser.addoption(
        "--require-cudnn", action="store_true", help="fail if cuDNN cannot compile with no GPU"
    )


def pytest_configure(config):
    os.environ["JAXCKPT_STRICT"] = "1"  # A rewrite that fails must not just go unused.
    if config.getoption("--require-cudnn") and (reason := cudnn.why_not_deviceless()):
        raise pytest.UsageError(reason)
    if config.getoption("--on-device"):
        return
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    # It spares LLVM's passes, which take a fifth of the tests' time and change no buffer.
    jax.config.update("jax_disable_most_optimizations", True)
    # JAX cannot load what it compiled for an absent device, and warns when it tries.
    if not (cudnn.cuda_plugin() or importlib.util.find_spec("libtpu")):
        compile_each_program_once(config)


def compile_each_program_once(config):
    """Turns on JAX's compilation cache, as half of the tests' time is XLA's and programs recur.

    Each process has a new folder, since JAX's writes to it are not atomic.
    """
    folder = tempfile.TemporaryDirectory(prefix="jaxckpt-compiled-")
    config.add_cleanup(folder.cleanup)
    jax.config.update("jax_compilation_cache_dir", folder.name)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    os.environ["JAXCKPT_PLAN_CACHE"] = "0"  # Each test is to run the search itself.


def pytest_collection_finish():
    # What is imported by now lives to the end, so the garbage collector need not scan it again.
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="module", autouse=True)
def compiled_code_is_freed():
    """Each CPU kernel takes three memory maps, and Linux allows a process 65,530 by default."""
    yield
    jax.clear_caches()
    gc.collect()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not importlib.util.find_spec("jax_cuda13_plugin"):
        stop = pytest.fail if item.config.getoption("--require-cudnn") else pytest.skip
        stop("needs the [cuda] extra")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    cases = collections.Counter()
    for item in items:
        if marker := item.get_closest_marker("slow_after"):
            cases[item.function] += 1
            if cases[item.function] > marker.args[0]:
                item.add_marker(pytest.mark.slow)
