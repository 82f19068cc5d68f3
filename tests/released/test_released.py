"""What a release stored opens in this one."""

import contextlib
import json
import pathlib
import shutil

import jax
import numpy as np
import pytest

import jaxckpt
from tests import zoo
from tests.released import programs

FOLDER = pathlib.Path(__file__).with_name("71a7ce1")


def has_decisions(plan, stored):
    """Tells whether a plan has the size, schedules and tiles of one in format 1 or 2."""
    own, traces = zoo.decisions_of(plan), stored["traces"]
    tiles = [x["regions"] for x in own.get("tiles", [])]
    return (
        own["batch"]["size"] == stored["microbatch_size"]
        and [x["schedule"] for x in own["remat"]] == [x["recipe"] for x in traces]
        and tiles == [x["tiling"] for x in traces if "tiling" in x]
    )


@pytest.mark.parametrize("name", programs.PLANNED)
@pytest.mark.slow_after(1)
def test_a_stored_plan_gives_its_step(name):
    path = FOLDER / "plan-{}-jax-{}.{}.json".format(name, *jax.__version_info__)
    if not path.exists():
        pytest.skip("a plan belongs to one line of JAX, and none was stored with this one")
    # Angles were rounded then, so that plan's operations are no longer the loss's.
    migrated = name == "angled"
    with pytest.warns(UserWarning, match="planned again") if migrated else contextlib.nullcontext():
        step = programs.planned(name, path)
    stored = json.loads(path.read_text())
    assert stored["traces"][0]["recipe"]
    assert step.plan.max_memory_bytes == stored["max_memory_bytes"]
    assert step.plan.settings.max_batch_size == stored["microbatch_size"]
    assert migrated or has_decisions(step.plan, stored)
    loss_fn, options, _ = programs.PLANNED[name]
    grads = jax.jit(jax.grad(lambda w: loss_fn(w, programs.BATCH, None).value))(programs.STACK)
    after = step(step.init(programs.STACK, programs.KEY), programs.BATCH)[0].model
    moved = jax.tree.map(np.subtract, programs.STACK, after)
    zoo.assert_close(moved, grads, 0.02 if options else 2e-5)


def test_a_checkpoint_opens_whole_and_trains_on(tmp_path):
    shutil.copytree(FOLDER / "run", tmp_path / "run")
    step = programs.stateful()
    with jaxckpt.Checkpointer(jaxckpt.CheckpointConfig(tmp_path / "run")) as checkpointer:
        state = checkpointer.resume(step.init(programs.WIDE, programs.KEY)).state
    leaves = jax.tree.leaves(state.replace(key=jax.random.key_data(state.key)))
    with np.load(FOLDER / "state.npz") as saved:
        for leaf, name in zip(leaves, saved.files, strict=True):
            np.testing.assert_array_equal(leaf, saved[name], strict=True)
    after = step(state, programs.ROWS)[0].model["w"]
    np.testing.assert_allclose(after, np.load(FOLDER / "next.npy"), atol=2e-3)


@pytest.mark.parametrize("name", programs.TILED)
@pytest.mark.slow_after(1)
def test_a_stored_plan_with_tiles_gives_its_step(name):
    path = stored_by_568b5b5(name)
    stored = json.loads(path.read_text())
    migrated = '"blocks"' in path.read_text()  # They ran other operations then.
    with pytest.warns(UserWarning, match="planned again") if migrated else contextlib.nullcontext():
        step = programs.tiled(name, path)
    assert step.plan.peak_bytes <= step.plan.max_memory_bytes == stored["max_memory_bytes"]
    assert migrated or has_decisions(step.plan, stored)
    grads = jax.jit(jax.grad(programs.attending))(programs.TABLE, programs.TOKENS, None)
    after = step(step.init(programs.TABLE, programs.KEY), programs.TOKENS)[0].model
    zoo.assert_close(programs.TABLE - after, grads, 0.02 if programs.TILED[name][0] else 1e-4)


def stored_by_568b5b5(name):
    path = FOLDER.with_name("568b5b5") / "plan-{}-jax-{}.{}.json".format(
        name, *jax.__version_info__
    )
    if not path.exists():
        pytest.skip("a plan belongs to one line of JAX, and none was stored with this one")
    return path


def test_microbatches_that_a_release_chose_become_tiles():
    path = stored_by_568b5b5("microbatches")
    stored = json.loads(path.read_text())
    assert stored["microbatch_size"] < stored["batch_size"] and not stored["tiled"]
    with pytest.warns(UserWarning, match="planned again, so as to give"):
        loss_fn, step = programs.microbatched(path)
    assert step.plan.peak_bytes <= step.plan.max_memory_bytes == stored["max_memory_bytes"]
    key = jax.random.fold_in(programs.KEY, 0)
    grads = jax.jit(jax.grad(lambda w: loss_fn(w, programs.BATCH, key).value))(programs.STACK)
    after = step(step.init(programs.STACK, programs.KEY), programs.BATCH)[0].model
    zoo.assert_close(jax.tree.map(np.subtract, programs.STACK, after), grads)


@pytest.mark.parametrize("name", programs.JITTED)
@pytest.mark.slow_after(1)
def test_a_stored_plan_of_jit_gives_its_step(name):
    path, args = stored_by_568b5b5(name), (programs.STACK, programs.BATCH)
    step, migrated = programs.jitted(name, path), name == "jit-twice"
    with pytest.warns(UserWarning, match="planned again") if migrated else contextlib.nullcontext():
        zoo.assert_close(step(*args), jax.jit(programs.JITTED[name])(*args))
    assert step.plan.peak_bytes <= step.plan.max_memory_bytes == 700_000
    # That release numbered a key among the loss's inputs, which a scan's body never had.
    assert migrated or has_decisions(step.plan, json.loads(path.read_text())["gradients"][0])
