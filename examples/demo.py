"""Trains a byte-level GPT in a quarter of the memory that its plain step needs.

Kill it at any moment and start it again: it ends with the same weights, bit for bit.
"""

import argparse
import hashlib
import pathlib
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from corpus import Documents, TextError, read_text
from flax import nnx
from gpt import GPT, Config
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

import jaxckpt

CONFIG = Config()
BATCH_SIZE = 16


def loss_fn(model: GPT, batch: dict[str, jax.Array], key: jax.Array) -> jaxckpt.Loss:
    losses = optax.softmax_cross_entropy_with_integer_labels(
        model(batch["tokens"]), batch["targets"]
    )
    tokens = batch["mask"].sum()
    return jaxckpt.Loss(jnp.sum(losses, where=batch["mask"]) / tokens, weight=tokens)


def make_optimizer(steps: int) -> optax.GradientTransformation:
    rate = optax.warmup_cosine_decay_schedule(0.0, 6e-3, steps // 20 + 1, steps + 1, 3e-4)
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate, b2=0.99))


def train(args: argparse.Namespace, console: Console) -> GPT:
    documents = Documents(read_text(args.text), CONFIG.length, at_least=BATCH_SIZE)
    model, optimizer = GPT(CONFIG, nnx.Rngs(0)), make_optimizer(args.steps)
    problem = (loss_fn, optimizer, model, documents.batch(0, BATCH_SIZE))
    plain = jaxckpt.make_train_step(*problem).plan.peak_bytes
    console.print(f"The plain step needs {plain / 2**20:.1f} MiB, by the compiler.\n")
    step = jaxckpt.make_train_step(*problem, memory=jaxckpt.MemoryConfig(args.budget or plain // 4))
    console.print(step.plan)

    config = jaxckpt.CheckpointConfig(
        args.checkpoint_dir, max_checkpoints=3, checkpoint_frequency=args.every
    )
    run = {"text": hashlib.sha256(documents.rows.tobytes()).hexdigest(), "steps": args.steps}
    with jaxckpt.Checkpointer(config) as checkpointer:
        restored = checkpointer.resume(step.init(model, jax.random.key(0)))
        if restored.step and restored.extra != run:
            sys.exit(
                f"{args.checkpoint_dir} holds a run on another text or of another length. "
                "Delete it, or pass another --checkpoint-dir."
            )
        if restored.step:
            console.print(f"Resumed from step {restored.step} in {args.checkpoint_dir}.")
        state, losses = restored.state, []
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=console) as progress:
            bar = progress.add_task("training", total=args.steps, completed=restored.step)
            for done in range(restored.step + 1, args.steps + 1):
                state, metrics = step(state, documents.batch(done, BATCH_SIZE))
                save = checkpointer.save if done == args.steps else checkpointer.maybe_save
                save(done, state, metrics={"loss": metrics["loss"]}, extra=run)
                losses.append(float(metrics["loss"]))
                progress.update(bar, advance=1, description=f"loss {losses[-1]:.3f}")
                if done % args.every == 0 or done in (1, args.steps):
                    console.print(f"step {done:4}  loss {np.mean(losses):.3f}")
                    losses.clear()
    return state.model


def sample(model: GPT, prompt: bytes, count: int) -> str:
    model.eval()
    graphdef, state = nnx.split(model)

    @jax.jit
    def next_byte(state: Any, window: jax.Array, position: int, index: int) -> jax.Array:
        logits = nnx.merge(graphdef, state)(window[None])[0, position]
        return jax.random.categorical(jax.random.key(index), logits / 0.6)

    text = bytearray(prompt)
    for index in range(count):
        recent = text[-CONFIG.length :]
        window = np.frombuffer(recent.ljust(CONFIG.length, b"\0"), np.uint8).astype(np.int32)
        text.append(int(next_byte(state, window, len(recent) - 1, index)))
    decoded = text.decode(errors="replace").strip()
    return "".join(c if c.isprintable() or c == "\n" else " " for c in decoded)


def digest(model: GPT) -> str:
    weights = jax.tree.leaves(nnx.state(model, nnx.Param))
    return hashlib.sha256(b"".join(np.asarray(w).tobytes() for w in weights)).hexdigest()[:16]


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=pathlib.Path, help="default: Python's help topics")
    parser.add_argument("--steps", type=positive, default=400)
    parser.add_argument("--budget", help="such as 30MiB; default: a quarter of the plain step's")
    parser.add_argument("--checkpoint-dir", type=pathlib.Path, default="runs/demo")
    parser.add_argument("--every", type=positive, default=50, help="steps between checkpoints")
    args = parser.parse_args()
    console = Console(markup=False, highlight=False, emoji=False)
    try:
        model = train(args, console)
    except (TextError, jaxckpt.JaxckptError) as error:
        sys.exit(str(error))
    console.print(f"Weights: sha256 {digest(model)}\n\nA sample:\n")
    console.print(sample(model, b"\nThe ", 300))


if __name__ == "__main__":
    main()
