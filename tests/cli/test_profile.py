"""`jaxckpt profile`, and `jaxckpt plan` on a step of the user's own."""

import json

import pytest

from jaxckpt.cli import main

SOURCE = """\
import jax, jax.numpy as jnp, optax, jaxckpt

def loss(w, x):
    return jnp.mean(jnp.tanh(x @ w) ** 2)

def step(w, x):
    return w - jax.grad(loss)(w, x)

SHAPES = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((8, 512), (256, 8))]

def plain():
    print("chatter")
    return jax.jit(step, donate_argnums=0), *SHAPES

def ours():
    return jaxckpt.jit(lambda w, x: jaxckpt.grad(loss)(w, x), memory="1GiB"), *SHAPES

def written():
    return lambda w, x, key: jaxckpt.Loss(loss(w, x), len(x)), optax.sgd(0.1), *SHAPES
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "train.py").write_text(SOURCE)
    return tmp_path / "train.py"


def test_it_prints_a_table_and_writes_a_page(file, capsys, monkeypatch):
    monkeypatch.chdir(file.parent)
    assert main(["profile", "train.py:plain", "--html", "memory.html"]) == 0
    out = capsys.readouterr().out
    assert out.startswith("The peak of step is ") and "train.py:4" in out
    assert "jnp.tanh(x @ w)" in (file.parent / "memory.html").read_text()


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("arguments", [["written"], ["plain", "--minimum"]])
def test_its_json_adds_up(file, capsys, arguments):
    assert main(["profile", f"{file}:{arguments[0]}", "--json", *arguments[1:]]) == 0
    data = json.loads(capsys.readouterr().out)
    assert sum(x["nbytes"] for x in data["at_peak"]) + data["padding_bytes"] == data["peak_bytes"]
    assert data["at_peak"][0]["source"] == {"file": str(file), "line": 4, "function": "loss"}
    if arguments[1:]:
        assert data["leanest"]["peak_bytes"] == data["minimum_bytes"] < data["peak_bytes"] / 4


@pytest.mark.slow
@pytest.mark.parametrize("name", ["plain", "ours"])
def test_plan_takes_the_same_form(file, capsys, name):
    assert main(["plan", f"{file}:{name}", "--budget", "300KiB", "--json"]) == 0
    data = json.loads(capsys.readouterr().out)
    assert data["peak_bytes"] <= data["max_memory_bytes"] == 307200 < data["plain_peak_bytes"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["step"], "Name a function that takes none and returns (step, *its_arguments)"),
        (["plain", "--html", "absent/memory.html"], "a folder that exists"),
        (["plain", "--target", "h1000"], "Unknown target"),
    ],
)
def test_bad_input(file, capsys, arguments, message):
    assert main(["profile", f"{file}:{arguments[0]}", *arguments[1:]]) == 2
    assert message in capsys.readouterr().err
