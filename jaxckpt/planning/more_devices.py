"""Estimates how many devices a step needs, for a `BudgetError`.

Fully sharded, a device holds its share of the state and of the activations. It also holds the
largest weight whole, with its gradient, while that is in use, and more devices do not change that.
"""

import itertools
import math

from jaxckpt.devices.shardings import tree_bytes
from jaxckpt.ir.program import byte_size
from jaxckpt.ir.sharding import scanned_dims
from jaxckpt.problem.executable import Executable
from jaxckpt.problem.gradient import Gradient
from jaxckpt.problem.spreading import token_axes

_MOST = 4096
# Communication takes buffers of its own.
_MARGIN = 1.1


def more_devices(smallest: Executable, budget: int) -> str:
    """Says how many devices would bring the `smallest` step within `budget`, or returns ""."""
    plan, gradient = smallest.plan, smallest.plan.gradient
    placement, weights = gradient.placement, list(gradient.inputs[: gradient.weights])
    count, fixed = placement.size(placement.axes), plan.fixed_memory
    # How many devices share each weight today.
    shards = sum(map(byte_size, weights)) / max(tree_bytes(weights), 1)
    constants, gathered = fixed.uses["closed-over arrays"], _largest_weight(gradient)
    lasting = fixed.total + plan.accumulator_bytes - constants
    passing = max(smallest.peak - constants - lasting - gathered, 0)

    def peak_on(devices: int) -> float:
        shared = lasting * shards / devices + passing * _share_of_data(gradient, plan.size, devices)
        return constants + gathered + _MARGIN * shared

    first = 2 * count if placement.may_shard or count == 1 else count
    counts = itertools.takewhile(lambda n: n <= _MOST, (first << i for i in itertools.count()))
    if (enough := next((n for n in counts if peak_on(n) <= budget), None)) is None:
        return ""
    if placement.may_shard:
        return f"More devices: about {enough} in place of {count}, by estimate."
    return f"mesh=, for the planner to shard the step: about {enough} devices, by estimate."


def _largest_weight(gradient: Gradient) -> int:
    """Returns the bytes of the largest weight that is used at once, with its gradient."""
    scanned = scanned_dims(gradient.program)
    sizes = (
        byte_size(x)
        // max(math.prod(x.shape[dim] for dim in scanned[i]), 1)
        * (2 if i < gradient.trained else 1)
        for i, x in enumerate(gradient.inputs[: gradient.weights])
    )
    return max(sizes, default=0)


def _share_of_data(gradient: Gradient, size: int, devices: int) -> float:
    """Returns by what factor a device's part of a microbatch of `size` rows would shrink."""
    if token_axes(gradient, devices):
        return gradient.data_shards / devices
    # Only rows can be shared out, and each device needs a whole one.
    own = size / gradient.data_shards
    return min(math.ceil(gradient.length / devices) / own, 1.0)
