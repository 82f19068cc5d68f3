"""Show which arrays and lines hold a step's memory, without running it.

FUNCTION returns the step and its arguments, as (fn, *args). The step may be plain or under any jit,
and the arguments may be abstract. The forms that `jaxckpt plan` takes work too. If FUNCTION has a
parameter named target, it is passed the value of --target.
"""

import argparse
import pathlib

import jaxckpt
from jaxckpt.cli.loading import LoadedStep, StepCall, add_source, with_step
from jaxckpt.cli.output import Report
from jaxckpt.errors import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    parser.add_argument("--html", metavar="FILE", help="also write a chart, as one web page")
    parser.add_argument(
        "--minimum", action="store_true", help="also find the least budget, which takes a search"
    )


def run(arguments: argparse.Namespace) -> Report:
    page = pathlib.Path(arguments.html).expanduser() if arguments.html else None
    if page and (page.is_dir() or not page.parent.is_dir()):
        raise ConfigError(f"--html {page} cannot be written. Name a file in a folder that exists.")

    def work(step: LoadedStep) -> Report:
        fn, args = step if isinstance(step, StepCall) else (jaxckpt.make_train_step(**step), ())
        report = jaxckpt.profile(fn, *args, target=arguments.target, minimum=arguments.minimum)
        if page:
            report.save(page)
        return Report(report.to_dict(), str(report).splitlines())

    return with_step(arguments, work)
