"""The examples in docs/checkpoints.md and docs/weights.md run as written."""

import re

import jax
import pytest
import safetensors.numpy

from tests.storage.support import REPOSITORY, assert_same, files, names


def run_page(name):
    scope = {}
    for example in re.findall(r"```python\n(.*?)```", (REPOSITORY / name).read_text(), re.DOTALL):
        exec(example, scope)
    return scope


@pytest.mark.slow
def test_checkpoints(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, resumed = run_page("docs/checkpoints.md"), run_page("docs/checkpoints.md")
    assert_same(*jax.device_get([resumed["state"], first["state"]]))
    assert resumed["restored"].extra == {"position": 300}
    assert resumed["restored"].metrics == {"train": {"loss": float(first["loss"])}}
    assert resumed["params"]["head"].any() and not resumed["warm"].state["params"]["head"].any()
    assert f"# {resumed['warm'].missing}" in (REPOSITORY / "docs/checkpoints.md").read_text()
    assert resumed["start"].step == resumed["tuned"]["adapter"].min() == 20
    assert sum(path.stat().st_size for path in files(tmp_path / "runs/lora")) < 256 * 256
    assert names(tmp_path / "runs/a") == ["step_100", "step_200", "step_300"]


def test_weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stored = run_page("docs/weights.md")["stored"]
    exported = safetensors.numpy.load_file("tuned/model.safetensors")
    del stored["rotary.inv_freq"]
    assert_same({name: values.astype("float32") for name, values in exported.items()}, stored)
