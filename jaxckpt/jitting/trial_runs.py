"""Runs a user's compiled step on copies of whatever it would overwrite."""

import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp

from jaxckpt.devices.shardings import is_on_host
from jaxckpt.jitting.arguments import Arguments, arrays_in, mapped
from jaxckpt.jitting.dispatch import permitting
from jaxckpt.jitting.user_step import UserStep
from jaxckpt.planning.tuning import TrialRuns, is_real, made_up
from jaxckpt.problem.executable import Executable
from jaxckpt.problem.step import Step
from jaxckpt.types import Value


def trial_runs(step: Step, arguments: Arguments) -> TrialRuns:
    """Starts each run from `arguments`. NNX objects are copied, and share what is only read."""
    request = cast(UserStep, step).request
    static, given_up = request.chosen("static"), request.chosen("donate").among(arguments)
    donated, placement = set(map(id, arrays_in([*given_up.values()]))), request.context.placement
    arrays = arrays_in(static.blanked(arguments))

    def own(x: Value) -> Value:
        if not is_real(x):
            return made_up(x)
        with jax.set_mesh(None):
            if id(x) in donated and is_on_host(x):  # No operation runs on an array there.
                return jax.device_put(x, x.sharding, may_alias=False)
            return jnp.copy(x) if id(x) in donated else x

    def prepare(executable: Executable) -> Callable[[], Any]:
        copies = static.on_others(functools.partial(mapped, own), arguments)
        copies = request.with_arrays_in_place(copies)
        copies = request.with_state_in_place(copies, executable.plan.on_host)
        jax.block_until_ready(arrays_in(static.blanked(copies)))
        return functools.partial(run, executable.call, copies)

    def run(step: Callable[..., Any], copies: Arguments) -> Any:
        with permitting():
            return step(*copies[0], **copies[1]), static.blanked(copies) if request.is_nnx else None

    read = [x for x in arrays if is_real(x) and id(x) not in donated]
    has_data = all(map(is_real, arrays))
    return TrialRuns(prepare, has_data, placement.bytes_in(read))
