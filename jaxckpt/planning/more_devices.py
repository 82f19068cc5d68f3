"""Estimates how many devices a step needs, for a `BudgetError`.

Fully sharded, a device holds its share of the state and of the activations. It also holds the
largest weight whole, with its gradient, while that is in use, and more devices do not change that.
"""

import itertools
import math
import re

from jaxckpt.devices.datasheets import GPUS
from jaxckpt.devices.shardings import tree_bytes
from jaxckpt.ir.program import byte_size
from jaxckpt.problem.executable import Executable
from jaxckpt.problem.gradient import Gradient
from jaxckpt.problem.spreading import token_axes
from jaxckpt.problem.step import Step
from jaxckpt.problem.uses import Use

_MOST = 4096
# Communication takes buffers of its own.
_MARGIN = 1.1


def more_devices(smallest: Executable, budget: int) -> str:
    """Says how many devices would bring the `smallest` step within `budget`, or returns ""."""
    plan, gradient = smallest.plan, smallest.plan.gradient
    if not plan.step.is_rewritable:
        return ""
    placement, weights = gradient.placement, list(gradient.inputs[: gradient.weights])
    count, fixed = placement.size(placement.axes), plan.fixed_memory
    # How many devices share each weight today.
    shards = sum(map(byte_size, weights)) / max(tree_bytes(weights), 1)
    constants, gathered = fixed.uses[Use.CONSTANTS], _gathered_bytes(gradient)
    lasting = fixed.total + plan.accumulator_bytes - constants
    if shards > 1:  # The step gathers its weights already, within its temporaries.
        gathered = min(gathered, smallest.peak - constants - lasting)
    passing = max(smallest.peak - constants - lasting - gathered, 0)

    def peak_on(devices: int) -> float:
        shared = lasting * shards / devices + passing * _share_of_data(gradient, plan.size, devices)
        return constants + gathered + _MARGIN * shared

    first = 2 * count if placement.may_shard or count == 1 else count
    counts = itertools.takewhile(lambda n: n <= _MOST, (first << i for i in itertools.count()))
    if (enough := next((n for n in counts if peak_on(n) <= budget), None)) is None:
        return ""
    return _advice(plan.step, enough)


def _advice(step: Step, devices: int) -> str:
    """Words the argument with which the caller gets a step on so many `devices`."""
    placement = step.placement
    count, target = placement.size(placement.axes), placement.target
    model = re.sub(r"-\d+$", "", target.name) if target else ""
    mesh = step.mesh_setting(f'jax.make_mesh(({devices},), ("data",))')
    if target and (model.lower() not in GPUS or not (placement.may_shard or count == 1)):
        return f"Have the planner shard the step on a target= of about {devices} devices."
    setting = f'target="{model}-{devices}"' if target else mesh
    if placement.may_shard:
        return f"Use more devices, by estimate about {devices} in place of {count}, with {setting}."
    if count > 1:  # The arrays are on a mesh of the user's own.
        mesh = step.mesh_setting("mesh")
        return (
            f"Pass your mesh as {mesh}, for the planner to shard more on about {devices} devices."
        )
    needs = f"By estimate it needs about {devices} devices."
    return f"Have the planner shard the step, with {setting}. {needs}"


def _gathered_bytes(gradient: Gradient) -> int:
    """Returns the bytes of the weights and gradients that a device holds whole at one time."""
    trained, frozen = (
        gradient.weights_in_use[: gradient.trained],
        gradient.weights_in_use[gradient.trained :],
    )
    if gradient.placement.device.platform == "cpu":
        # XLA gathers all weights at once there, and reduces all gradients at once into a copy.
        return 3 * sum(trained) + sum(frozen)
    return max([2 * size for size in trained] + frozen, default=0)


def _share_of_data(gradient: Gradient, size: int, devices: int) -> float:
    """Returns by what factor a device's part of a microbatch of `size` rows would shrink."""
    if token_axes(gradient, devices):
        return gradient.data_shards / devices
    # Only rows can be shared out, and each device needs a whole one.
    own = size / gradient.data_shards
    return min(math.ceil(gradient.length / devices) / own, 1.0)
