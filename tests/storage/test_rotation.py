"""Which folders a writer keeps, removes and leaves alone."""

import gc
import math
import shutil

import numpy as np
import orbax.checkpoint as ocp
import pytest

from jaxckpt.errors import CheckpointError
from tests.storage.support import assert_same, checkpointer, contents, names, save_steps, state_at


@pytest.mark.parametrize(("limit", "kept"), [(0, [8, 9, 10, 11]), (1, [11]), (3, [9, 10, 11])])
def test_the_newest_are_kept(tmp_path, limit, kept):
    save_steps(tmp_path, [8, 9, 10, 11], max_checkpoints=limit)
    assert names(tmp_path) == sorted(f"step_{step}" for step in kept)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("mode", "kept"), [("min", [2, 5, 7, 8]), ("max", [3, 6, 7, 8])])
def test_the_last_n_and_the_best_m_across_restarts(tmp_path, mode, kept):
    scores = [math.nan, 0.1, 0.9, 0.5, 0.2, 0.8, 0.6, 0.2]
    settings = {"max_checkpoints": 2, "keep_best": 2, "best_metric": "score", "best_mode": mode}
    for step, score in enumerate(scores, 1):
        with checkpointer(tmp_path, **settings) as ckpt:
            ckpt.save(step, {}, metrics={"score": score, "loss": -step})
    assert ckpt.steps() == kept


def test_a_step_without_the_best_metric_is_saved_with_a_warning(tmp_path):
    with checkpointer(tmp_path, keep_best=1, max_checkpoints=1) as ckpt:
        with pytest.warns(UserWarning, match=r"'loss'.*\['los'\]"):
            ckpt.save(1, {}, metrics={"los": 0.0})
        assert ckpt.steps() == [1]
        ckpt.save(2, {}, metrics={"loss": 5.0})
        assert ckpt.steps() == [2]


@pytest.mark.slow
def test_going_back_takes_a_rewind_which_deletes_nothing(tmp_path):
    save_steps(tmp_path, [1, 50, 100])
    newest = contents(tmp_path / "step_100")
    with checkpointer(tmp_path) as ckpt:
        for step in (5, 100):
            with pytest.raises(CheckpointError, match=rf"holds step 100.*rewind\({step - 1}\)"):
                ckpt.save(step, state_at(step))
        assert ckpt.rewind(4) == [50, 100]
        ckpt.save(50, state_at(5))
        assert_same(ckpt.restore().state, state_at(5))
        assert ckpt.rewind(-1) == [1, 50]
        assert ckpt.resume({}).step == 0
    assert contents(tmp_path / "step_100.rewound") == newest
    assert {"step_50.rewound", "step_50.rewound-2"} < set(names(tmp_path))


def test_the_users_own_folders_are_never_touched(tmp_path):
    run = tmp_path / "run"
    save_steps(tmp_path / "other", [1, 2])
    for name in ("step_3", "step_007", "step_final", "500", "eval_900", "tmp", "step_900"):
        (run / name).mkdir(parents=True)
        (run / name / "notes.txt").write_text("mine")
    (run / "step_4").write_text("a file")
    (run / "step_1").symlink_to(tmp_path / "other/step_1")
    shutil.copytree(tmp_path / "other/step_2", run / "best_2")
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as plain:
        plain.save(run / "step_800", {"w": np.ones(2)})
    before = contents(tmp_path)
    with checkpointer(run, max_checkpoints=1) as ckpt:
        with pytest.raises(CheckpointError, match="not written by jaxckpt"):
            ckpt.save(3, state_at(3))
        for step in (5, 6, 7):
            ckpt.save(step, state_at(step))
        assert ckpt.steps() == [1, 7]
        with pytest.warns(UserWarning, match=r"also holds 'step_800'.*restore.step=800"):
            assert ckpt.resume(state_at(0)).step == 7
        assert ckpt.rewind(6) == [7]
    assert before.items() <= contents(tmp_path).items()


def test_one_writer_and_any_readers(tmp_path):
    with checkpointer(tmp_path, async_save=False) as first:
        first.save(1, state_at(1))
        first.save(2, state_at(2))
        (tmp_path / ".jaxckpt-tmp-in-progress").mkdir()
        before = contents(tmp_path)
        with checkpointer(tmp_path, max_checkpoints=1) as second:
            assert second.steps() == second.verify() == [1, 2]
            assert second.resume(state_at(0)).step == 2
            for call in (lambda: second.save(3, state_at(3)), lambda: second.rewind(0)):
                with pytest.raises(CheckpointError, match="Another Checkpointer"):
                    call()
        assert contents(tmp_path) == before
    save_steps(tmp_path, [3])
    assert names(tmp_path) == ["step_1", "step_2", "step_3"]


def test_a_forgotten_checkpointer_holds_no_lock(tmp_path):
    checkpointer(tmp_path, async_save=False).save(1, {})
    gc.collect()
    save_steps(tmp_path, [2])
    assert names(tmp_path) == ["step_1", "step_2"]
