"""Implements the `jaxckpt` command, which profiles and plans steps and inspects checkpoints.

A subcommand is a module in `_COMMANDS`. Its docstring is its help, `add_arguments(parser)` declares
its arguments, and `run(arguments)` returns a `Report`, which is printed as text or JSON. A
subcommand imports JAX only inside `run`, so that the others start at once.
"""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

from jaxckpt.cli import diff, export, ls, plan, profile, show, verify
from jaxckpt.cli.output import Exit, Report, emit
from jaxckpt.errors import CorruptCheckpointError, JaxckptError

_COMMANDS = (ls, show, verify, diff, export, plan, profile)

_EXIT_CODES = "Exit codes: 0 all is well, 1 the steps differ, 2 it could not be done, 3 damage."


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit code."""
    arguments = _parser().parse_args(argv)
    try:
        try:
            report = arguments.run(arguments)
        except (JaxckptError, OSError) as error:
            code = Exit.DAMAGED if isinstance(error, CorruptCheckpointError) else Exit.FAILED
            report = Report({"error": str(error)}, [], code, problems=str(error).splitlines())
        emit(report, as_json=arguments.json)
    except BrokenPipeError:  # As under `| head`. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return report.code


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jaxckpt", epilog=_EXIT_CODES)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in _COMMANDS:
        name, text = module.__name__.rpartition(".")[2], module.__doc__ or ""
        command = commands.add_parser(
            name, help=text.partition("\n")[0], description=text, epilog=_EXIT_CODES
        )
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print one JSON object")
        command.set_defaults(run=module.run)
    return parser
