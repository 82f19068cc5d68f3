"""The `jaxckpt` command."""

import json
import os
import subprocess
import sys
import time
import tomllib

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx

from jaxckpt.cli import main
from tests.storage.support import REPOSITORY, checkpointer, contents, data_file, files, flip


def weights(step):
    rng = np.random.default_rng(step)
    dense = {"kernel": rng.standard_normal((600, 500), np.float32), "bias": np.full(4, 1.0 * step)}
    return {"dense": dense, "frozen": {"scale": jnp.ones(3, jnp.bfloat16)}}


@pytest.fixture
def run(tmp_path):
    with checkpointer(tmp_path / "run") as ckpt:
        for step, loss in (9, 0.5), (10, float("nan")):
            state = {"model": weights(step), "step": step, "name": "a"}
            ckpt.save(step, state, metrics={"loss": loss}, extra={"epoch": 2})
    return tmp_path / "run"


@pytest.fixture
def command(capsys):
    """Runs a command as text and as JSON, and returns the JSON and both streams of the text."""

    def call(*arguments, expect=0):
        assert main([*map(str, arguments), "--json"]) == expect
        data = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
        assert main(list(map(str, arguments))) == expect
        return data, *capsys.readouterr()

    return call


def test_ls(run, command):
    data, text, _ = command("ls", run)
    assert [(row["step"], row["status"], row["metrics"]) for row in data["steps"]] == [
        (9, "whole", {"loss": 0.5}),
        (10, "whole", {"loss": "nan"}),
    ]
    on_disk = sum(p.stat().st_size for p in files(run / "step_9") if p.name != "jaxckpt.json")
    assert data["steps"][0]["bytes"] == on_disk
    assert 0 < time.time() - data["steps"][0]["time"] < 600
    assert text.splitlines()[1].split()[-3:] == ["MiB", "whole", "loss=0.5"]
    assert [row["step"] for row in command("ls", run / "step_9")[0]["steps"]] == [9]


def test_show(run, command):
    data, text, _ = command("show", run)
    assert (data["step"], data["extra"], data["gradients"]) == (10, {"epoch": 2}, None)
    kernel = {"path": ["model", "dense", "kernel"], "dtype": "float32", "shape": [600, 500]}
    assert kernel | {"kind": "numpy"} in data["state"]
    assert ["model/frozen/scale", "bfloat16", "(3,)", "3"] in map(str.split, text.splitlines())
    assert text.split()[-2:] == ["total", "300,008"]
    assert command("show", run, 9)[0] == command("show", f"{run}/step_9/")[0] != data


def test_show_names_keys_gradients_and_what_was_left_out(tmp_path, command):
    state = {"key": nnx.Rngs(0)(), "opt_state": jnp.ones(2)}
    with checkpointer(tmp_path, save_gradients=True, save_optimizer_state=False) as ckpt:
        ckpt.save(1, state, gradients=jnp.ones(5))
    rows = [line.split() for line in command("show", tmp_path)[1].splitlines()]
    assert ["key", "key<threefry2x32>", "()", "1"] in rows
    assert ["opt_state", "not", "saved"] in rows
    assert [".", "float32", "(5,)", "5"] in rows


def test_damage_has_its_own_exit_code_and_nothing_is_moved(run, command):
    assert [row["status"] for row in command("verify", run)[0]["steps"]] == ["sound"] * 2
    flip(data_file(run / "step_9"))
    before = contents(run)
    data, _, errors = command("verify", run, expect=3)
    assert [row["status"] for row in data["steps"]] == ["damaged", "sound"]
    assert "Step 9 " in errors and "checksum" in errors
    command("verify", run, 10)
    assert "Step 9 " in command("diff", run, 9, 10, expect=3)[0]["error"]
    assert contents(run) == before
    data_file(run / "step_9").unlink()
    assert command("ls", run, expect=3)[0]["steps"][0]["status"] == "damaged"
    command("show", run, 9, expect=3)


def test_a_newer_format_is_not_called_damage(run, command):
    (run / "step_9/jaxckpt.json").write_text('{"version": 4}')
    for name in ("ls", "verify"):
        data, _, errors = command(name, run, expect=2)
        assert [row["step"] for row in data["steps"]] == [9, 10] and "Upgrade" in errors


def test_diff_agrees_with_numpy(run, command):
    data, text, _ = command("diff", run, 9, 10, expect=1)
    old, new = (np.concatenate([x.ravel() for x in weights(s)["dense"].values()]) for s in (9, 10))
    layers = {"/".join(layer.pop("path")): layer for layer in data["layers"]}
    assert layers["model/dense"] == pytest.approx(
        {
            "l2": np.linalg.norm(new - old),
            "relative": np.linalg.norm(new - old) / np.linalg.norm(old),
            "largest": np.abs(new - old).max(),
            "changed": old.size,
        }
    )
    assert list(layers) == ["model/dense", "model/frozen", "step"]
    assert text.splitlines()[-2].split() == ["model/frozen", "0", "0", "0"]
    assert command("diff", run / "step_9", run, expect=1)[0]["steps"] == [9, 10]
    assert command("diff", run, 9, 10, "--only", "model/frozen")[0]["same"]
    grouped = command("diff", run, 9, 10, "--depth", 1, expect=1)[0]
    assert [layer["path"] for layer in grouped["layers"]] == [["model"], ["step"]]


def test_diff_of_unlike_trees_and_odd_numbers(tmp_path, command):
    same = {"nan": np.array([np.nan, np.inf]), "empty": np.zeros(0), "bit": np.array([True])}
    with checkpointer(tmp_path) as ckpt:
        ckpt.save(1, same | {"a": np.ones(2), "b": 1, "big": 2**62, "text": "x", "w": jnp.ones(1)})
        narrow = jnp.full(1, 3, jnp.bfloat16)
        ckpt.save(2, same | {"a": np.ones(3), "c": 1, "big": 2**62 + 1, "text": "y", "w": narrow})
    data = command("diff", tmp_path, 1, 2, expect=1)[0]
    assert {item["path"][0]: item["how"] for item in data["mismatches"]} == {
        "a": "float64(2,) became float64(3,)",
        "b": "only in the first",
        "c": "only in the second",
        "text": "'x' became 'y'",
        "w": "float32(1,) became bfloat16(1,)",
    }
    changed = {layer["path"][0]: layer["changed"] for layer in data["layers"]}
    assert changed == {"big": 1, "bit": 0, "nan": 0, "w": 1}
    command("diff", tmp_path, 1, 1)


def test_a_folder_that_orbax_wrote(tmp_path, command):
    model = nnx.Sequential(nnx.Linear(2, 3, rngs=nnx.Rngs(0)))
    with ocp.CheckpointManager(tmp_path / "its") as manager:
        manager.save(4, args=ocp.args.StandardSave(nnx.to_pure_dict(nnx.state(model))))
    with checkpointer(tmp_path / "ours") as ckpt:
        ckpt.save(1, model)
    assert command("ls", tmp_path / "its")[0]["steps"][0]["status"] == "orbax"
    assert "layers/0/kernel" in command("show", tmp_path / "its/4")[1]
    assert "no checksums" in command("verify", tmp_path / "its", expect=2)[2]
    layers = command("diff", tmp_path / "its", tmp_path / "ours")[0]["layers"]
    assert [layer["path"] for layer in layers] == [["layers", "0"]]


def test_a_checkpoints_text_is_never_markup_or_a_terminal_escape(tmp_path, command):
    text = "[/bold]\x1b[2J\x9b\n\u202e\ud800é"
    folder = tmp_path / "[red]\x1b[0m"
    with checkpointer(folder) as ckpt:
        ckpt.save(1, {text: 1, "note": text}, metrics={text: 1}, extra=text)
    for arguments in (["ls"], ["show"], ["diff", 1, 1]):
        output = command(arguments[0], folder, *arguments[1:])[1]
        assert r"[/bold]\x1b[2J\x9b\n\u202e\ud800é" in output
        assert output.replace("\n", "").isprintable()
    assert command("show", folder)[0]["extra"] == text
    assert r"[red]\x1b[0m" in command("show", folder, 2, expect=2)[2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("ls {run}/nowhere", "There is no folder"),
        ("ls s3://bucket/run", "URL"),
        ("verify {run}/..", "There is no checkpoint"),
        ("verify {run} 9 11", "no step 11"),
        ("show {run}/step_9 10", "the folder of step 9"),
        ("diff {run} {run} 9", "two step numbers"),
        ("diff {run} 9 10 --only mode", "holds: model, name, step"),
        ("diff {run} 9 10 --depth -1", "--depth"),
    ],
)
def test_what_cannot_be_done_says_why(run, command, arguments, message):
    data, text, errors = command(*(word.format(run=run) for word in arguments.split()), expect=2)
    assert message in data["error"] and message in errors and not text


def python(*arguments, **options):
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY), "PYTHONIOENCODING": "ascii"}
    return subprocess.run(
        [sys.executable, *map(str, arguments)], env=environment, stderr=subprocess.PIPE, **options
    )


@pytest.mark.parametrize("name", ["ls", "show", "verify"])
def test_it_starts_without_jax(tmp_path, name):
    with checkpointer(tmp_path) as ckpt:
        ckpt.save(1, {"é": 1}, metrics={"é": 1})
    child = python("-X", "importtime", "-m", "jaxckpt", name, tmp_path, stdout=subprocess.PIPE)
    imported = {line.split()[-1].split(b".")[0] for line in child.stderr.splitlines()}
    assert child.returncode == 0 and b"jaxckpt" in imported
    assert not imported & {b"jax", b"numpy", b"orbax", b"flax", b"tensorstore"}


def test_the_installed_script_a_wrong_argument_and_a_closed_pipe(run):
    scripts = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["scripts"]
    assert scripts["jaxckpt"] == f"{main.__module__}:{main.__name__}"
    wrong = python("-m", "jaxckpt", "show", run, "last")
    assert wrong.returncode == 2 and b"a step is a whole number" in wrong.stderr
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing) as pipe:
        cut_off = python("-m", "jaxckpt", "show", run, stdout=pipe)
    assert (cut_off.returncode, cut_off.stderr) == (141, b"")
