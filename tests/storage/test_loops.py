"""What a real loop needs: a new head, a data iterator's bytes, and nested metrics."""

import json
import math

import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

from jaxckpt import CheckpointError, ConfigError, CorruptCheckpointError
from jaxckpt.cli import main
from tests.storage.support import abstract, assert_same, checkpointer, rewrite_manifest


def version(folder):
    return json.loads((folder / "jaxckpt.json").read_text())["version"]


def training(seed, **heads):
    rngs = nnx.Rngs(seed)
    layers = {name: nnx.Linear(2, size, use_bias=False, rngs=rngs) for name, size in heads.items()}
    model = nnx.Dict(body=nnx.Linear(2, 2, rngs=rngs), **layers)
    return {"model": model, "opt_state": optax.trace(0.9).init(nnx.as_pure(nnx.state(model)))}


@pytest.mark.slow
@pytest.mark.parametrize("method", ["restore", "resume"])
def test_a_new_head_keeps_its_values_only_when_asked(tmp_path, method):
    old, new = training(0, head=5), training(1, head=3, value_head=1)
    with checkpointer(tmp_path) as ckpt:
        ckpt.save(1, old)
        read = getattr(ckpt, method)
        for allowed in (), "head", "model/*head":
            with pytest.raises(CheckpointError, match="allow_missing='head'"):
                read(new, allow_missing=allowed)
        found = read(new, allow_missing="*head", donate=True)
        model = found.state["model"]
        assert_same(nnx.state(model["body"]), nnx.state(old["model"]["body"]))
        assert_same(nnx.state(model["head"]), nnx.state(training(1, head=3)["model"]["head"]))
        parts = ["model", "opt_state/trace"]
        assert set(found.missing) == {
            f"{p}/{h}/kernel" for p in parts for h in ("head", "value_head")
        }
        assert set(found.unused) == {f"{part}/head/kernel" for part in parts}

        ckpt.save(2, found.state)  # From now on the head is in the run, and is never reset.
        again = read(training(2, head=3, value_head=1), allow_missing="*head")
        assert_same(nnx.state(again.state["model"]), nnx.state(model))
        assert again.missing == again.unused == ()


def test_a_missing_leaf_needs_a_value_and_a_target(tmp_path):
    with checkpointer(tmp_path) as ckpt:
        ckpt.save(1, {"w": jnp.ones(2), "old": jnp.ones(2)})
        target = {"w": jnp.zeros(2), "new": jnp.zeros(2)}
        with pytest.raises(CheckpointError, match="'new' may be missing, but is abstract"):
            ckpt.restore(abstract(target), allow_missing="new")
        with pytest.raises(CheckpointError, match="'old' was saved"):
            ckpt.resume(target, allow_missing="*")
        with pytest.raises(ConfigError, match="needs a target"):
            ckpt.restore(allow_missing="new")
        assert ckpt.restore(target, allow_missing="new").unused == ("old",)


def test_bytes_in_the_state_and_in_extra(tmp_path, capsys):
    state = {"data": bytes(range(256)), "empty": b"", "w": np.ones(2)}
    extra = {"data": [b"\xff\0", "/wA="], "empty": b""}
    with checkpointer(tmp_path) as ckpt:
        ckpt.save(1, state)
        ckpt.save(2, state | {"data": b"short"}, extra=extra)
        ckpt.save(3, {"w": np.ones(2)}, extra=b"alone")
        assert_same(ckpt.restore(step=1).state, state)
        found = ckpt.restore(state | {"data": b"", "empty": b"any"}, step=2)
        assert (found.state["data"], found.state["empty"], found.extra) == (b"short", b"", extra)
        assert ckpt.restore().extra == b"alone"
        for wrong, message in ({"data": "text"}, "saved as bytes"), ({"w": b""}, "not bytes"):
            with pytest.raises(CheckpointError, match=message):
                ckpt.restore(wrong, step=1)
    assert [version(tmp_path / f"step_{step}") for step in (1, 2, 3)] == [3, 3, 3]
    with ocp.PyTreeCheckpointer() as plain:
        assert plain.restore(tmp_path / "step_1")["data"].tobytes() == state["data"]
    assert main(["show", str(tmp_path), "2", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["extra"]["data"] == ["/wA=", "/wA="]
    assert main(["show", str(tmp_path), "2"]) == 0 and "bytes" in capsys.readouterr().out
    assert main(["diff", str(tmp_path), "1", "2"]) == 1
    for paths in [["nowhere"]], [["data"]], [3], 3:
        rewrite_manifest(tmp_path / "step_2", lambda d, paths=paths: d.update(extra_bytes=paths))
        with pytest.raises(CorruptCheckpointError, match="extra_bytes"):
            checkpointer(tmp_path).restore(step=2)


def test_nested_metrics_come_back_rank_the_steps_and_are_listed(tmp_path, capsys):
    with checkpointer(tmp_path, max_checkpoints=1, keep_best=1, best_metric="eval/loss") as ckpt:
        ckpt.save(1, {}, metrics={"eval/loss": 2.0})
        ckpt.wait()
        assert version(tmp_path / "step_1") == 1
        for step, loss in (2, 1.0), (3, math.nan), (4, math.inf):
            ckpt.save(step, {}, metrics={"eval": {"loss": jnp.float32(loss)}, "loss": -step})
        assert ckpt.steps() == [2, 4] and version(tmp_path / "step_2") == 3
        assert ckpt.restore().metrics == {"eval": {"loss": math.inf}, "loss": -4}
        for metrics, message in [
            ({"a/b": 1, "a": {"b": 2}}, "both called 'a/b'"),
            ({"a": {"b": "text"}}, r"metrics\['a'\]\['b'\]"),
        ]:
            with pytest.raises(ConfigError, match=message):
                ckpt.save(5, {}, metrics=metrics)
    assert main(["ls", str(tmp_path)]) == main(["show", str(tmp_path), "2"]) == 0
    output = capsys.readouterr().out
    assert "eval/loss=1 loss=-2" in output and "eval/loss: 1\n" in output
