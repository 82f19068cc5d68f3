"""Write a step's weights as safetensors.

The optimizer's state is left out, unless --only leads into it.
"""

import argparse
import json
import math
import warnings
from pathlib import Path
from typing import Any

from jaxckpt.cli.output import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("step", help="a step's folder, or a checkpoint_dir for its newest step")
    parser.add_argument("file", help="a file such as out.safetensors, or a folder for shards")
    parser.add_argument("--only", default="", metavar="PATH", help="a part, such as model/encoder")
    parser.add_argument(
        "--rename", type=_json_file, metavar="FILE", help="a JSON object of rules, as for rename="
    )
    parser.add_argument("--max-shard-size", metavar="SIZE", help="in a folder; default: 5GB")
    parser.add_argument("--dtype", help="for the floating-point arrays, such as bfloat16")
    parser.add_argument("--overwrite", action="store_true", help="replace weights that exist")


def run(arguments: argparse.Namespace) -> Report:
    from jaxckpt.storage.weights.exporting import export_weights

    names = ("only", "rename", "dtype", "max_shard_size", "overwrite")
    options = {name: getattr(arguments, name) for name in names}
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", UserWarning)
        written = export_weights(arguments.step, arguments.file, **options)
    tensors = {name: {"dtype": dtype, "shape": shape} for name, (dtype, shape) in written.items()}
    elements = sum(math.prod(shape) for _, shape in written.values())
    return Report(
        {"file": arguments.file, "tensors": tensors},
        [f"Wrote {len(tensors)} tensors of {elements:,} elements to {arguments.file}"],
        problems=[str(warning.message) for warning in said],
    )


def _json_file(path: str) -> Any:
    try:
        return json.loads(Path(path).expanduser().read_bytes())
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {path} as JSON: {error}") from None
