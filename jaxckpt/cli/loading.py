"""Loads the step that `jaxckpt plan` and `jaxckpt profile` work on from the user's file."""

import argparse
import contextlib
import inspect
import pathlib
import runpy
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxckpt.cli.output import Exit, Report
from jaxckpt.errors import BudgetError, ConfigError, JaxckptError

_REQUIRED = ("loss_fn", "optimizer", "model", "batch")


class StepCall(NamedTuple):
    """A step of the user's own, and its arguments."""

    fn: Callable[..., Any]
    args: tuple[Any, ...]


# The other form is the arguments of `make_train_step`.
LoadedStep = StepCall | dict[str, Any]


def add_source(parser: argparse.ArgumentParser) -> None:
    """Declares the arguments that `with_step` reads."""
    parser.add_argument("source", metavar="FILE.py:FUNCTION")
    parser.add_argument("--target", help="such as h100, l4, h100-8 or v5e-8; default: what is here")


def with_step(arguments: argparse.Namespace, work: Callable[[LoadedStep], Report]) -> Report:
    """Runs the user's file and then `work`, with whatever they print sent to standard error."""
    from jaxckpt.devices.targets import prepare_for_absent_hardware

    path, name = _parse_source(arguments.source)
    if arguments.target:
        prepare_for_absent_hardware()
    sys.path.insert(0, str(path.resolve().parent))  # As `python FILE.py` would.
    try:
        with contextlib.redirect_stdout(sys.stderr):
            return work(_load(path, name, arguments.target))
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


def _parse_source(source: str) -> tuple[pathlib.Path, str]:
    """Splits "FILE.py:FUNCTION" into the path of an existing file and a name."""
    file, _, name = source.rpartition(":")
    if not file or not name.isidentifier():
        raise ConfigError(f"{source!r} names no function. Write it like train.py:build.")
    path = pathlib.Path(file).expanduser()
    if not path.is_file():
        raise ConfigError(f"There is no file {file}. Give the path of a Python file.")
    return path, name


def _load(path: pathlib.Path, name: str, target: str | None) -> LoadedStep:
    """Runs the file, calls its function `name`, and returns the step that it describes."""
    names = runpy.run_path(str(path), run_name=path.stem)
    function = names.get(name)
    if not callable(function):
        own = [k for k, v in names.items() if inspect.isfunction(v) and v.__module__ == path.stem]
        raise ConfigError(f"{path} has no function {name}. It has: {', '.join(own) or 'none'}.")
    signature, options = inspect.signature(function), {"target": target} if target else {}
    passed = {}
    if (parameter := signature.parameters.get("target")) is not None:
        passed = {"target": target} if target or parameter.default is parameter.empty else {}
    try:
        signature.bind(**passed)
    except TypeError:
        raise ConfigError(
            f"{name} takes arguments, and the command has none to give. Name a function that takes "
            f"none and returns ({name}, *its_arguments). They may be jax.ShapeDtypeStructs."
        ) from None
    result = function(**passed)
    if isinstance(result, tuple | list) and result:
        if len(result) == len(_REQUIRED) and _is_optimizer(result[1]):
            result = dict(zip(_REQUIRED, result, strict=True))
        elif callable(result[0]):
            return StepCall(result[0], tuple(result[1:]))
    if not isinstance(result, Mapping) or not set(_REQUIRED) <= result.keys():
        raise ConfigError(
            f"{name} must return ({', '.join(_REQUIRED)}), a dict with these and any other "
            "arguments of make_train_step, or your own step and its arguments, as (fn, *args). "
            f"It returned a {type(result).__name__}."
        )
    return {**result, **options}


def _is_optimizer(x: object) -> bool:
    """Tells an optax optimizer from a step's first argument, such as an `nnx.Optimizer`."""
    return all(callable(getattr(x, name, None)) for name in ("init", "update"))
