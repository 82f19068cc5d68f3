"""Each setting is checked at once, and does what it says."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

from jaxckpt import CheckpointConfig, Checkpointer
from jaxckpt.errors import CheckpointError, ConfigError
from tests.storage.support import assert_same, checkpointer, files, names, save_steps, state_at


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("checkpoint_dir", ""),
        ("checkpoint_dir", None),
        ("checkpoint_dir", b"runs"),
        ("max_checkpoints", -1),
        ("max_checkpoints", 2.5),
        ("checkpoint_frequency", 0),
        ("keep_best", -1),
        ("best_metric", ""),
        ("best_mode", "lowest"),
        ("save_optimizer_state", 0),
        ("save_gradients", None),
        ("compress", "false"),
        ("async_save", 1),
        ("save_on_sigterm", "yes"),
    ],
)
def test_a_bad_setting_is_refused_by_name(name, value):
    with pytest.raises(ConfigError, match=name):
        CheckpointConfig(**{name: value})


@pytest.mark.parametrize(
    "url",
    [Path("gs://bucket/run"), "s3://bucket/run", "file:///data/run", "gs://", "gs://Bucket/run"]
    + [f"gs://bucket/{folder}" for folder in ("a//b", "../b", "a?b", "lr=[1,2]")],
)
def test_a_url_is_not_taken_for_a_folder(url):
    with pytest.raises(ConfigError, match="URL"):
        CheckpointConfig(url)


def test_a_path_in_place_of_the_config_is_refused():
    with pytest.raises(ConfigError, match="CheckpointConfig"):
        Checkpointer("runs/a")


def test_relative_paths_and_home_are_resolved_at_construction(tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    configs = CheckpointConfig("runs/a b"), CheckpointConfig("~/run")
    monkeypatch.chdir(tmp_path / "elsewhere")
    for config in configs:
        with Checkpointer(config) as ckpt:
            ckpt.save(1, state_at(1))
    assert names(tmp_path / "runs/a b") == names(tmp_path / "home/run") == ["step_1"]
    assert names(tmp_path / "elsewhere") == []


def test_a_folder_whose_name_looks_like_a_pattern(tmp_path):
    folder = tmp_path / "é sizes=[1,2]*?%20"
    with checkpointer(folder, save_gradients=True) as ckpt:
        ckpt.save(1, state_at(1), gradients=np.ones(2))
        restored = ckpt.restore()
    assert_same([restored.state, restored.gradients], [state_at(1), np.ones(2)])


def test_one_steps_folder_is_not_taken_for_a_new_run(tmp_path):
    save_steps(tmp_path, [1])
    with pytest.raises(ConfigError, match="folder of one step"):
        checkpointer(tmp_path / "step_1")


def test_a_file_in_place_of_the_folder(tmp_path):
    (tmp_path / "file").write_text("mine")
    ckpt = checkpointer(tmp_path / "file")
    for call in (lambda: ckpt.resume({}), lambda: ckpt.save(1, {})):
        with pytest.raises(CheckpointError, match="checkpoint_dir must be"):
            call()


def test_maybe_save_follows_the_frequency(tmp_path):
    with checkpointer(tmp_path, checkpoint_frequency=3) as ckpt:
        saved = [step for step in range(1, 8) if ckpt.maybe_save(step, state_at(step))]
        assert saved == ckpt.steps() == [3, 6]


def test_a_step_that_is_not_due_looks_at_nothing(tmp_path):
    deleted = jnp.ones(3)
    deleted.delete()
    with checkpointer(tmp_path / "run") as ckpt:
        assert not ckpt.maybe_save(1, deleted, metrics={"loss": deleted}, extra=object())
    assert names(tmp_path) == []


def test_maybe_save_passes_over_the_step_it_resumed_from(tmp_path):
    save_steps(tmp_path, [2])
    with checkpointer(tmp_path, checkpoint_frequency=2) as ckpt:
        with pytest.raises(CheckpointError, match="resume"):
            ckpt.maybe_save(2, state_at(0))
        restored = ckpt.resume(state_at(0))
        assert not ckpt.maybe_save(restored.state["n"], restored.state)


def test_compress(tmp_path):
    sizes = {}
    for compress in (True, False):
        with checkpointer(tmp_path / str(compress), compress=compress) as ckpt:
            ckpt.save(1, {"w": np.ones(2**18, np.float32)})
            assert_same(ckpt.restore().state, {"w": np.ones(2**18, np.float32)})
        sizes[compress] = sum(path.stat().st_size for path in files(tmp_path / str(compress)))
    assert sizes[False] > 2**20 > 20 * sizes[True]


def test_a_blocking_save_is_on_disk_when_it_returns(tmp_path):
    with checkpointer(tmp_path, async_save=False) as ckpt:
        ckpt.save(1, state_at(1))
        assert names(tmp_path) == ["step_1"]


def test_gradients_are_saved_on_request_and_then_required(tmp_path):
    gradients = {"w": jnp.arange(3.0)}
    with checkpointer(tmp_path) as ckpt:
        ckpt.save(1, state_at(1), gradients=gradients)
        assert ckpt.restore().gradients is None
    with checkpointer(tmp_path, save_gradients=True) as ckpt:
        with pytest.raises(ConfigError, match="return_gradients"):
            ckpt.save(2, state_at(2))
        ckpt.save(2, state_at(2), gradients=gradients)
        for restored in (ckpt.restore(), ckpt.resume(state_at(0))):
            assert_same(restored.gradients, {"w": np.arange(3, dtype=np.float32)})
            assert_same(restored.state, state_at(2))


@pytest.mark.parametrize("step", [-1, 1.0, True, "1", None])
def test_a_bad_step_number(tmp_path, step):
    with pytest.raises(ConfigError, match="step"):
        checkpointer(tmp_path).maybe_save(step, {})


def test_a_closed_checkpointer_reads_but_does_not_save(tmp_path):
    with checkpointer(tmp_path) as ckpt:
        ckpt.save(1, state_at(1))
    assert ckpt.restore().step == 1
    with pytest.raises(CheckpointError, match="closed"):
        ckpt.save(2, state_at(2))
