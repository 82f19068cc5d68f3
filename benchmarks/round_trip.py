"""Takes a GPT-2 from Transformers' files through a fine-tune and back, and compares the losses.

    python -m benchmarks.round_trip --python VENV/bin/python

That Python needs `torch` and `transformers`, which this project does not depend on. Our loss is
that of the weights in the run's checkpoint, and theirs is that of the exported folder.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import jaxckpt

EXAMPLES = Path(__file__).parents[1] / "examples"
TOLERANCE = 1e-4
TEXT = (
    "Assignment statements are used to bind names to values and to modify attributes or items of "
    "mutable objects. An assignment statement evaluates the expression list."
)
IN_TRANSFORMERS = """
import json, sys, torch, transformers
tokens, found = torch.tensor([json.loads(sys.argv[1])]), []
for folder in sys.argv[2:]:
    load = transformers.AutoModelForCausalLM.from_pretrained
    model, info = load(folder, output_loading_info=True)
    counts = {kind: len(info[f"{kind}_keys"]) for kind in ("missing", "unexpected", "mismatched")}
    found.append(counts | {"loss": model.eval()(tokens, labels=tokens).loss.item()})
print(json.dumps([transformers.__version__, found]))
"""


def fine_tune(options: argparse.Namespace, folder: Path, *flags: str) -> None:
    """Runs the example, with its checkpoints in `folder`/run and its export in `folder`/export."""
    folder.mkdir()
    command = [sys.executable, EXAMPLES / "finetune.py", "--model", options.model, *flags]
    command += ["--steps", str(options.steps), "--length", "64", "--batch-size", "2"]
    command += ["--budget", "2GiB", "--checkpoint-dir", folder / "run"]
    subprocess.run([*command, "--export", folder / "export"], check=True, stdout=subprocess.DEVNULL)


def restore(model: Any, folder: Path) -> Any:
    checkpointer = jaxckpt.Checkpointer(jaxckpt.CheckpointConfig(folder / "run"))
    return checkpointer.restore({"model": model}).state["model"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--python", default=sys.executable, help="one that has Transformers")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()
    sys.path.insert(0, str(EXAMPLES))
    import finetune
    import gpt2

    model, tokenizer = gpt2.load(options.model)
    tokens = list(tokenizer.encode(TEXT).ids)
    batch = finetune.batch_of(np.array([tokens]))
    with tempfile.TemporaryDirectory() as scratch:
        plain, full, shards, lora = (Path(scratch, name) for name in "abcd")
        gpt2.export(model, plain, like=options.model)
        rows = [("untrained", plain, finetune.loss_fn(model, batch))]

        fine_tune(options, full)
        loss = finetune.loss_fn(restore(model, full), batch)
        settings = {"only": "model", "rename": gpt2.RENAME, "max_shard_size": "100MB"}
        jaxckpt.export_weights(full / "run", shards, **settings)
        shutil.copy(plain / "config.json", shards)
        count = len(list(shards.glob("*.safetensors")))
        rows += [("trained", full / "export", loss), (f"its step, in {count} shards", shards, loss)]

        fine_tune(options, lora, "--lora", "8")
        gpt2.add_adapters(model, 8)
        rows += [
            ("adapters, merged", lora / "export", finetune.loss_fn(restore(model, lora), batch))
        ]
        for run in (full, lora):
            files = (run / f"run/step_{options.steps}").rglob("*")
            size = sum(file.stat().st_size for file in files if file.is_file())
            print(f"A step {'with' if run == lora else 'without'} adapters: {size / 1e6:.1f} MB")

        command = [options.python, "-c", IN_TRANSFORMERS, json.dumps(tokens)]
        output = subprocess.check_output([*command, *(folder for _, folder, _ in rows)], text=True)
    version, found = json.loads(output.splitlines()[-1])
    print(f"{options.model}, opened by Transformers {version}")
    failed = False
    for (label, _, ours), theirs in zip(rows, found, strict=True):
        loss = theirs.pop("loss")
        gap = abs(float(ours) - loss)
        print(f"{label:24} ours {ours:.6f}  theirs {loss:.6f}  gap {gap:.1e}  {theirs}")
        failed = failed or not gap <= TOLERANCE or any(theirs.values())
    sys.exit("The round trip changed the model." if failed else 0)


if __name__ == "__main__":
    main()
