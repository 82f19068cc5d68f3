"""The checkpoint and the plans that 568b5b5 stored open in this release, with no warning.

`peaks.json` has the compiled peak that 568b5b5 reported for each plan, on four CPU devices.
"""

import json
import math
import pathlib
import shutil

import jax
import numpy as np
import pytest

import jaxckpt
from tests import zoo
from tests.released import programs_568b5b5 as programs
from tests.released.programs import KEY, ROWS, TABLE, TOKENS

FOLDER = pathlib.Path(__file__).with_name("568b5b5")
# The releases that compiled the stored peaks. Another may lay out its buffers otherwise.
JAX_OF_THE_PEAKS = ("0.10.2", "0.12.1")


def stored(name):
    path = FOLDER / "plan-{}-jax-{}.{}.json".format(name, *jax.__version_info__)
    if not path.exists():
        pytest.skip("a plan belongs to one minor version of JAX, and none was stored with this one")
    return path


def assert_replayed(plan, path):
    assert plan.compiles == 1 and plan.peak_bytes <= plan.max_memory_bytes
    if jax.__version__ in JAX_OF_THE_PEAKS:
        assert plan.peak_bytes == json.loads((FOLDER / "peaks.json").read_text())[path.name]


@pytest.mark.parametrize(
    ("name", "update_passes", "methods"),
    [
        ("inside", 1, set()),
        ("widening", 0, set()),
        ("regions", 0, {"recomputed in tiles", "loss and gradient in tiles"}),
    ],
)
def test_a_stored_plan_gives_its_peak_and_its_step(name, update_passes, methods):
    loss_fn, weights, batch, _ = programs.PLANNED[name]
    step = programs.planned(name, stored(name))
    assert_replayed(step.plan, stored(name))
    assert step.plan.update_passes == update_passes
    assert {region.method for region in step.plan.tiled} == methods
    grads = jax.jit(jax.grad(loss_fn, allow_int=True))(weights, batch, None)
    after = step(step.init(weights, KEY), batch)[0].model
    leaves = zip(*map(jax.tree.leaves, (weights, after, grads)), strict=True)
    moved, expected = zip(*((w - a, g) for w, a, g in leaves if w.dtype == np.float32), strict=True)
    zoo.assert_close(moved, expected, 1e-4)


def test_a_stored_plan_of_a_function_without_a_gradient_gives_its_peak_and_its_result():
    evaluate = programs.evaluated(stored("jit-forward"))
    zoo.assert_close(evaluate(TABLE, TOKENS), jax.jit(programs.evaluation)(TABLE, TOKENS))
    assert_replayed(evaluate.plan, stored("jit-forward"))
    assert len(evaluate.plan.tiled) == 2


@pytest.fixture
def checkpointer(tmp_path):
    """A fine-tune after three steps, in format 2: its base is left out, and it has gradients."""
    shutil.copytree(FOLDER / "run", tmp_path / "run")
    assert json.loads((tmp_path / "run/step_3/jaxckpt.json").read_text())["version"] == 2
    with jaxckpt.Checkpointer(jaxckpt.CheckpointConfig(tmp_path / "run")) as checkpointer:
        yield checkpointer


def test_a_fine_tune_opens_whole_and_trains_on(checkpointer):
    step, start = programs.fine_tune()
    restored = checkpointer.resume(start)
    state = restored.state
    assert restored.step == 3 and restored.extra == {"epoch": 1, "files": ["a", "b"]}
    assert restored.metrics["diverged"] == math.inf
    np.testing.assert_array_equal(state.model["frozen"], programs.PRETRAINED["frozen"], strict=True)
    parts = state.step, state.model["adapter"], state.opt_state, jax.random.key_data(state.key)
    with np.load(FOLDER / "state.npz") as saved:
        leaves = jax.tree.leaves((parts, restored.gradients))
        for leaf, name in zip(leaves, saved.files, strict=True):
            np.testing.assert_array_equal(leaf, saved[name], strict=True)
    # 568b5b5 rounded 4-bit moments by other rules, which moves the next update by a third. With
    # the moments lost, it would be off by more than half.
    before = np.array(state.model["adapter"])
    expected = np.load(FOLDER / "next.npy") - before
    moved = step(state, ROWS)[0].model["adapter"] - before
    assert np.linalg.norm(moved - expected) < 0.4 * np.linalg.norm(expected)


def test_a_fine_tune_is_refused_for_another_base(checkpointer):
    other = programs.ADAPTED | {"frozen": -programs.PRETRAINED["frozen"]}
    with pytest.raises(jaxckpt.CheckpointError, match="model/frozen"):
        checkpointer.restore({"model": other}, partial=True)
