"""Print the distance between two steps, layer by layer.

Give a folder and two step numbers, or two folders. A checkpoint_dir stands for its newest step.
"""

import argparse
import dataclasses

from jaxckpt import checks
from jaxckpt.cli.output import Exit, Report, number, path_text, table
from jaxckpt.cli.steps import step_number
from jaxckpt.errors import ConfigError
from jaxckpt.storage.steps import finding


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", help=finding.PLACE)
    parser.add_argument("first", help="a step in it, or the folder to compare it with")
    parser.add_argument("second", nargs="?", type=step_number, help="another step in it")
    parser.add_argument("--only", default="", metavar="PATH", help="a part, such as model/encoder")
    parser.add_argument(
        "--depth", type=int, metavar="N", help="take the first N keys of a path as its layer"
    )


def run(arguments: argparse.Namespace) -> Report:
    if arguments.depth is not None:
        checks.whole_number("--depth", arguments.depth, minimum=0)
    if arguments.second is None:
        located = [finding.locate(arguments.folder), finding.locate(arguments.first)]
    elif arguments.first.isdecimal():
        steps = int(arguments.first), arguments.second
        located = [finding.locate(arguments.folder, step) for step in steps]
    else:
        raise ConfigError("Give a folder and two step numbers, or two folders.")

    from jaxckpt.storage import processes
    from jaxckpt.storage.restore import distances, reader

    first, second = (reader.open_step(root, step, processes.Processes()) for root, step in located)
    found = distances.compare(first, second, only=arguments.only, depth=arguments.depth)
    rows = [
        [path_text(layer.path), *map(number, (layer.l2, layer.relative, layer.largest))]
        for layer in found.layers
    ]
    lines = [f"From {first.label} to {second.label}"]
    lines += table(["layer", "l2", "relative", "largest"], rows, right={1, 2, 3})
    lines += [f"{path_text(path)}: {how}" for path, how in found.mismatches.items()]
    data = {
        "steps": [first.step, second.step],
        "same": found.same,
        "layers": [dataclasses.asdict(layer) for layer in found.layers],
        "mismatches": [{"path": path, "how": how} for path, how in found.mismatches.items()],
    }
    code = Exit.OK if found.same else Exit.DIFFERENT
    return Report(data, lines, code, [*first.notes, *second.notes])
