"""The GPT-2 example goes from a folder in Transformers' form, through adapters, and back."""

import json
import runpy
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.storage.support import REPOSITORY
from tests.storage.test_importing import normal
from tests.test_examples import distilgpt2  # noqa: F401


def tiny_gpt2(width=8):
    shapes = {"wte.weight": (50257, width), "wpe.weight": (16, width)}
    matrices = {
        "attn.c_attn": (1, 3),
        "attn.c_proj": (1, 1),
        "mlp.c_fc": (1, 4),
        "mlp.c_proj": (4, 1),
    }
    for name, (rows, columns) in matrices.items():
        shapes[f"h.0.{name}.weight"] = (rows * width, columns * width)
        shapes[f"h.0.{name}.bias"] = (columns * width,)
    for norm in ("h.0.ln_1", "h.0.ln_2", "ln_f"):
        shapes |= {f"{norm}.weight": (width,), f"{norm}.bias": (width,)}
    config = {"model_type": "gpt2", "n_embd": width, "n_head": 2, "n_layer": 1, "n_positions": 16}
    tensors = {name: normal(*shape, seed=i) / 4 for i, (name, shape) in enumerate(shapes.items())}
    return config | {"vocab_size": 50257, "layer_norm_epsilon": 1e-5}, tensors


@pytest.mark.slow
def test_adapters_are_saved_alone_and_exported_merged(distilgpt2, tmp_path, monkeypatch):  # noqa: F811
    config, tensors = tiny_gpt2()
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "tokenizer.json").symlink_to(f"{distilgpt2}/tokenizer.json")
    (tmp_path / "text").write_text("One short line.\n\n\nAnd another.\n\n\nA third one.")
    save_file(tensors | {"h.0.attn.bias": normal(1, 1, 16, 16)}, tmp_path / "model.safetensors")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(REPOSITORY / "examples")
    options = "--model . --text text --lora 2 --steps 2 --batch-size 2 --budget 1GiB --export out"
    monkeypatch.setattr(sys, "argv", ["finetune", *options.split()])
    exports = []
    for _ in range(2):  # The second run resumes, and has nothing left to train.
        runpy.run_path(str(REPOSITORY / "examples/finetune.py"), run_name="__main__")
        exports.append(load_file("out/model.safetensors"))
    np.testing.assert_equal(*exports)
    assert exports[0].keys() == {f"transformer.{name}" for name in tensors}
    changes = {name: exports[0][f"transformer.{name}"] - old for name, old in tensors.items()}
    assert [name for name, change in changes.items() if change.any()] == ["h.0.attn.c_attn.weight"]
    assert np.linalg.matrix_rank(changes["h.0.attn.c_attn.weight"], tol=1e-6) in (1, 2)
    nodes = json.loads((tmp_path / "runs/finetune/step_2/jaxckpt.json").read_text())["state"]
    assert sum(node["kind"] == "base" for node in nodes["nodes"]) == len(tensors)
