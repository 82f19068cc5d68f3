"""Swaps Orbax's `CheckpointManager` for `Checkpointer`, and carries a run over."""

import pathlib
import tempfile

import jax.numpy as jnp
import orbax.checkpoint as ocp

import jaxckpt

fresh = {"model": {"w": jnp.zeros(3)}}

with tempfile.TemporaryDirectory() as folder:
    old, new = pathlib.Path(folder, "old"), pathlib.Path(folder, "new")

    # Before.
    options = ocp.CheckpointManagerOptions(max_to_keep=2, save_interval_steps=10)
    with ocp.CheckpointManager(old, options=options) as manager:
        state = fresh
        for step in range(1, 21):
            state = {"model": {"w": state["model"]["w"] + 1}}
            manager.save(step, args=ocp.args.StandardSave(state))

    # After. The old folder is only read.
    config = jaxckpt.CheckpointConfig(new, max_checkpoints=2, checkpoint_frequency=10)
    with jaxckpt.Checkpointer(config) as checkpointer:
        restored = checkpointer.resume(fresh)
        if restored.step == 0:
            restored = jaxckpt.Checkpointer(jaxckpt.CheckpointConfig(old)).restore(fresh)
        state = restored.state
        for step in range(restored.step + 1, 51):
            state = {"model": {"w": state["model"]["w"] + 1}}
            checkpointer.maybe_save(step, state)

    print(f"Went on from step {restored.step}, and kept steps {checkpointer.steps()}.")
    print("Weights:", checkpointer.restore(fresh).state["model"]["w"])
