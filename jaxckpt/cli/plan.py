"""Plan a training step for a budget, on hardware that need not be attached.

FUNCTION returns your step and its arguments, as (fn, *args). The step may be under jaxckpt.jit,
under another jit or plain. Or it returns (loss_fn, optimizer, model, batch), or a dict of
make_train_step's arguments. If it has a parameter named target, it is passed the value of
--target.
"""

import argparse
import contextlib
import dataclasses
import json
from typing import Any

import jaxckpt
from jaxckpt.cli.loading import LoadedStep, StepCall, add_source, with_step
from jaxckpt.cli.output import Report
from jaxckpt.errors import ConfigError

_FIGURES = (
    "peak_bytes",
    "estimated_peak_bytes",
    "plain_peak_bytes",
    "max_memory_bytes",
    "host_bytes",
    "device",
    "mesh",
    "sent_bytes",
    "extra_time",
    "recompute_flops",
    "breakdown",
    "compiles",
    "notes",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    parser.add_argument(
        "--budget", help="for each device, such as 40GiB or auto; default: the target's memory"
    )


def run(arguments: argparse.Namespace) -> Report:
    budget = jaxckpt.MemoryConfig(arguments.budget or 0).max_memory_bytes
    changes: dict[str, Any] = {"max_memory_bytes": budget} if arguments.budget else {}

    def work(step: LoadedStep) -> Report:
        from jaxckpt.profiling.functions import plan_of

        if isinstance(step, StepCall):
            plan = plan_of(step.fn, (step.args, {}), arguments.target, **changes)
        else:
            memory = step.get("memory", jaxckpt.MemoryConfig())
            if changes and isinstance(memory, jaxckpt.MemoryConfig):
                step["memory"] = dataclasses.replace(memory, **changes)
            plan = jaxckpt.make_train_step(**step).plan
        return Report(_as_data(plan), [*str(plan).splitlines(), "", repr(plan.settings)])

    return with_step(arguments, work)


def _as_data(plan: "jaxckpt.TrainPlan") -> dict[str, Any]:
    """Returns the plan's figures, with its decisions in the form that `plan=` reads."""
    data = {name: getattr(plan, name) for name in _FIGURES}
    data["settings"] = dataclasses.asdict(plan.settings)
    with contextlib.suppress(ConfigError):  # JSON cannot hold a policy of the user's own.
        data |= json.loads(plan.to_json())
    return data
