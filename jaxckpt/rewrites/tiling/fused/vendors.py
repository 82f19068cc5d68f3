"""Decides which fused kernels may run attention on a device, and why the others may not."""

import functools
from typing import Any

from jaxckpt.devices.placement import Placement
from jaxckpt.devices.targets import compute_capability
from jaxckpt.fallbacks import tolerate
from jaxckpt.ir.ahead import outside_any_trace
from jaxckpt.rewrites.tiling.fused.cudnn import Cudnn
from jaxckpt.rewrites.tiling.fused.problem import FusedKernel, Problem
from jaxckpt.rewrites.tiling.fused.splash import Splash
from jaxckpt.rewrites.tiling.fused.tokamax import Tokamax
from jaxckpt.rewrites.tiling.fused.trial import trial_failure


def kernels_for(device: Any) -> dict[str, FusedKernel]:
    """Returns the kernels that are made for a device, under the names that plans store."""
    if device.platform == "tpu":
        return {"splash": Splash(device)}
    if (compute_capability(device) or (0, 0)) >= (8, 0):
        return {"cudnn": Cudnn(device), "tokamax": Tokamax(device)}
    return {}


class Vendors:
    """The fused kernels for the device of one placement, by the names that plans store."""

    def __init__(self, placement: Placement) -> None:
        self._attached, self.kernels = placement.attached, kernels_for(placement.device)

    def why_unusable(self, kernel: FusedKernel, problem: Problem) -> str:
        """Returns a sentence on why a kernel cannot run a problem here, or "" if it can."""
        if refusal := kernel.refusal(problem):
            return f"{kernel.name} {refusal}."
        # Microbatches differ in nothing that the trial looks at.
        problem = problem._replace(batch=min(problem.batch, 2))
        return kernel.missing(self._attached) or _tried(kernel, problem, self._attached)


@functools.cache
def _tried(kernel: FusedKernel, problem: Problem, attached: bool) -> str:
    """Runs a kernel's trial once for each problem, and returns a sentence on its failure, or ""."""
    try:
        with outside_any_trace():
            failure = trial_failure(kernel, problem, attached)
    except Exception as error:  # Drivers and compilers fail with errors of any type.
        expected = ValueError, RuntimeError, ImportError
        tolerate(error, f"{kernel.name} failed its trial.", expected)
        failure = f"failed ({str(error).strip().partition(chr(10))[0][:200]})"
    return f"In a trial, {kernel.name} {failure}." if failure else ""
