"""Trains a small GPT on all devices. The planner decides what to shard, by the budget.

The same command runs on GPUs and on a TPU host. To try it on four CPU devices:

    JAX_NUM_CPU_DEVICES=4 python examples/fsdp.py --budget 16MiB

On a TPU slice or under Slurm, start it on every host with --cluster. With --checkpoint-dir, a
shared folder or a gs:// URL, it saves as it goes, and resumes on any number of devices. To plan it
for hardware that is not here:

    jaxckpt plan examples/fsdp.py:problem --target v5e-8
"""

import argparse
import contextlib
import hashlib
from typing import Any

import jax
import jax.numpy as jnp
import optax
from corpus import Documents, read_text
from flax import nnx
from gpt import GPT, Config

import jaxckpt

CONFIG = Config(length=64, width=64, layers=2)
BATCH_SIZE = 64


def loss_fn(model: GPT, batch: dict[str, jax.Array], key: jax.Array) -> jaxckpt.Loss:
    logits = model(batch["tokens"])
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
    count = batch["mask"].sum()
    return jaxckpt.Loss((losses * batch["mask"]).sum() / jnp.maximum(count, 1), weight=count)


def new_model() -> GPT:
    return GPT(CONFIG, nnx.Rngs(0))


def problem() -> tuple[Any, ...]:
    """Returns the loss, the optimizer, and the shapes of the model and the batch."""
    tokens = jax.ShapeDtypeStruct((BATCH_SIZE, CONFIG.length), jnp.int32)
    batch = {"tokens": tokens, "targets": tokens, "mask": tokens.update(dtype=bool)}
    return loss_fn, optax.adamw(3e-3), jax.eval_shape(new_model), batch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--budget", default="auto", help="for each device, such as 12GiB")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--checkpoint-dir", help="where to save, and to resume from")
    parser.add_argument("--every", type=int, default=10, help="steps between checkpoints")
    parser.add_argument("--cluster", action="store_true", help="join the hosts that JAX detects")
    parser.add_argument(
        "--join", nargs=3, metavar=("HOST:PORT", "PROCESSES", "INDEX"), help="or name them"
    )
    arguments = parser.parse_args()
    if arguments.join:
        address, processes, index = arguments.join
        jax.distributed.initialize(
            address,
            int(processes),
            int(index),
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
    elif arguments.cluster:
        jax.distributed.initialize()

    try:
        train(arguments)
    except jaxckpt.JaxckptError as error:
        parser.exit(1, f"{error}\n")


def train(arguments: argparse.Namespace) -> None:
    mesh = jax.make_mesh((jax.device_count(),), ("data",))
    memory = jaxckpt.MemoryConfig(arguments.budget)
    step = jaxckpt.make_train_step(*problem(), memory=memory, mesh=mesh)
    print(f"{step.plan}\nPlan {hashlib.sha256(step.plan.to_json().encode()).hexdigest()[:12]}")

    # Each device makes only its own shard of the weights.
    state = step.init(new_model, jax.random.key(0))
    documents = Documents(read_text(None), CONFIG.length)
    with contextlib.ExitStack() as stack:
        checkpointer, first = None, 0
        if arguments.checkpoint_dir:
            config = jaxckpt.CheckpointConfig(arguments.checkpoint_dir, 2, arguments.every)
            checkpointer = stack.enter_context(jaxckpt.Checkpointer(config))
            restored = checkpointer.resume(state, donate=True)
            state, first = restored.state, restored.step
            print(f"Starting after step {first}, on {jax.device_count()} devices.")
        for i in range(first, arguments.steps):
            # Every process draws the same batch, and the step takes its own devices' part.
            state, metrics = step(state, documents.batch(i, BATCH_SIZE))
            if checkpointer:
                checkpointer.maybe_save(i + 1, state)
            if i % 10 == 0 or i == arguments.steps - 1:
                print(f"step {i + 1:4}  loss {float(metrics['loss']):.4f}", flush=True)


if __name__ == "__main__":
    main()
