"""Plan a training step for a budget, on hardware that need not be attached.

FUNCTION returns (loss_fn, optimizer, model, batch), or a dict of make_train_step's arguments. If it
has a parameter named target, it is passed the value of --target.
"""

import argparse
import contextlib
import dataclasses
import inspect
import json
import pathlib
import runpy
import sys
import traceback
from collections.abc import Mapping
from typing import Any

import jaxckpt
from jaxckpt.cli.output import Exit, Report
from jaxckpt.errors import BudgetError, ConfigError, JaxckptError

_REQUIRED = ("loss_fn", "optimizer", "model", "batch")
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
    parser.add_argument("source", metavar="FILE.py:FUNCTION")
    parser.add_argument("--target", help="such as h100, l4, h100-8 or v5e-8; default: what is here")
    parser.add_argument(
        "--budget", help="for each device, such as 40GiB or auto; default: the target's memory"
    )


def run(arguments: argparse.Namespace) -> Report:
    from jaxckpt.devices.targets import prepare_for_absent_hardware

    path, name = _parse_source(arguments.source)
    budget = jaxckpt.MemoryConfig(arguments.budget or 0).max_memory_bytes
    if arguments.target:
        prepare_for_absent_hardware()
    sys.path.insert(0, str(path.resolve().parent))  # As `python FILE.py` would.
    try:
        with contextlib.redirect_stdout(sys.stderr):
            request = _step_arguments(path, name, arguments.target)
            memory = request.get("memory", jaxckpt.MemoryConfig())
            if arguments.budget and isinstance(memory, jaxckpt.MemoryConfig):
                request["memory"] = dataclasses.replace(memory, max_memory_bytes=budget)
            plan = jaxckpt.make_train_step(**request).plan
    except BudgetError as error:
        data = {"error": str(error), "minimum_bytes": error.minimum_bytes}
        return Report(data, [], Exit.FAILED, str(error).splitlines())
    except JaxckptError:
        raise
    except Exception as error:  # The user's own code failed, and they need to see where.
        data = {"error": f"{type(error).__name__}: {error}"}
        return Report(data, [], Exit.FAILED, traceback.format_exc().splitlines())
    finally:
        sys.path.remove(str(path.resolve().parent))
    return Report(_as_data(plan), [*str(plan).splitlines(), "", repr(plan.settings)])


def _parse_source(source: str) -> tuple[pathlib.Path, str]:
    """Splits "FILE.py:FUNCTION" into the path of an existing file and a name."""
    file, _, name = source.rpartition(":")
    if not file or not name.isidentifier():
        raise ConfigError(f"{source!r} names no function. Write it like train.py:build.")
    path = pathlib.Path(file).expanduser()
    if not path.is_file():
        raise ConfigError(f"There is no file {file}. Give the path of a Python file.")
    return path, name


def _step_arguments(path: pathlib.Path, name: str, target: str | None) -> dict[str, Any]:
    """Runs the file, calls its function `name`, and returns the arguments of `make_train_step`."""
    names = runpy.run_path(str(path), run_name=path.stem)
    function = names.get(name)
    if not callable(function):
        own = [k for k, v in names.items() if inspect.isfunction(v) and v.__module__ == path.stem]
        raise ConfigError(f"{path} has no function {name}. It has: {', '.join(own) or 'none'}.")
    options = {"target": target} if target else {}
    result = function(**options if "target" in inspect.signature(function).parameters else {})
    if isinstance(result, tuple | list) and len(result) == len(_REQUIRED):
        result = dict(zip(_REQUIRED, result, strict=True))
    if not isinstance(result, Mapping) or not set(_REQUIRED) <= result.keys():
        raise ConfigError(
            f"{name} must return ({', '.join(_REQUIRED)}), or a dict with these and any other "
            f"arguments of make_train_step. It returned a {type(result).__name__}."
        )
    return {**result, **options}


def _as_data(plan: "jaxckpt.TrainPlan") -> dict[str, Any]:
    """Returns the plan's figures, with its decisions in the form that `plan=` reads."""
    data = {name: getattr(plan, name) for name in _FIGURES}
    data["settings"] = dataclasses.asdict(plan.settings)
    with contextlib.suppress(ConfigError):  # JSON cannot hold a policy of the user's own.
        data |= json.loads(plan.to_json())
    return data
