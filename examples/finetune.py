"""Fine-tunes pretrained GPT-2 on padded documents, in about a third of its plain step's memory.

The step is an ordinary NNX one, with `jaxckpt.jit` and `jaxckpt.value_and_grad` in place of NNX's.
It uses AdamW with 8-bit state. Kill it and start it again, and it goes on. With --lora it trains
and saves only adapters, and with --export it writes a model that Transformers opens.
"""

import argparse
import hashlib
import math
import pathlib
import re
import resource
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import gpt2
import jax
import numpy as np
import optax
from corpus import TextError, read_text
from demo import digest, positive
from flax import nnx
from rich.console import Console

import jaxckpt

SHARE = 0.35
SHARE_WITH_ADAPTERS = 0.5  # Their plain step is smaller, and the frozen weights are more of it.
MAX_HELD_OUT = 16
PADDING = -1

Batch = dict[str, np.ndarray]


def loss_fn(model: gpt2.GPT2, batch: Batch) -> jax.Array:
    logits = model.wte.attend(model(batch["tokens"], batch["mask"]))
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
    return losses.mean(where=batch["mask"])


def trained_in(model: gpt2.GPT2) -> type[nnx.Variable]:
    """Returns the kind of variable to train: the adapters if there are any, or else all weights."""
    return nnx.LoRAParam if nnx.state(model, nnx.LoRAParam) else nnx.Param


def weights_of(model: gpt2.GPT2) -> nnx.State:
    return nnx.as_pure(nnx.state(model, trained_in(model)))


def step_with(optimizer: optax.GradientTransformation) -> Callable[..., Any]:
    def train_step(model: gpt2.GPT2, opt_state: Any, batch: Batch) -> tuple[Any, jax.Array]:
        trained = nnx.DiffState(0, trained_in(model))
        loss, grads = jaxckpt.value_and_grad(loss_fn, argnums=trained)(model, batch)
        weights = weights_of(model)
        updates, opt_state = optimizer.update(nnx.as_pure(grads), opt_state, weights)
        nnx.update(model, optax.apply_updates(weights, updates))
        return opt_state, loss

    return train_step


def padded_rows(text: str, tokenizer: Any, length: int) -> np.ndarray:
    """Gives each document a row of `length + 1` tokens, or several rows if it is longer."""
    documents = (tokenizer.encode(part).ids for part in re.split(r"\n\s*\n\s*\n", text))
    pieces = [d[i : i + length + 1] for d in documents for i in range(0, len(d) - 1, length)]
    rows = np.full((len(pieces), length + 1), PADDING, np.int32)
    for row, piece in zip(rows, pieces, strict=True):
        row[: len(piece)] = piece
    return rows


def batch_of(rows: np.ndarray) -> Batch:
    """Pairs each token with the next. The mask is true where there is one to predict."""
    tokens = np.maximum(rows, 0)
    return {"tokens": tokens[:, :-1], "targets": tokens[:, 1:], "mask": rows[:, 1:] != PADDING}


def split_rows(rows: np.ndarray, batch_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows to train on, and some from the end of the text to hold out."""
    if len(rows) <= batch_size:
        raise TextError(
            f"The text is too short: training needs {batch_size + 1} rows, and it makes "
            f"{len(rows)}. Add text, or lower --length or --batch-size."
        )
    held_out = min(math.ceil(len(rows) / 10), MAX_HELD_OUT, len(rows) - batch_size)
    return rows[:-held_out], rows[-held_out:]


def held_out_report(model: gpt2.GPT2, rows: np.ndarray) -> str:
    batches, evaluate = [batch_of(row[None]) for row in rows], nnx.jit(loss_fn)
    losses = [float(evaluate(model, batch)) for batch in batches]
    loss = statistics.fmean(losses, weights=[int(batch["mask"].sum()) for batch in batches])
    return f"held-out loss {loss:.3f}, perplexity {math.exp(loss):.1f}"


def make_step(
    args: argparse.Namespace, device: jax.Device, model: gpt2.GPT2, batch: Batch, console: Console
) -> tuple[Any, optax.GradientTransformation]:
    """Plans the step and prints the plan. Returns the step and its optimizer."""
    # Fused attention needs half precision. A CPU has no such kernel, and is faster in float32.
    precision = None if device.platform == "cpu" else "bfloat16"
    options = {"target": args.target, "precision": precision, "donate_argnums": (0, 1)}
    warmup = args.steps // 10 + 1
    rate = 1e-3 if args.lora else 1e-4
    optimizer = optax.adamw(
        optax.warmup_cosine_decay_schedule(rate / 5, rate, warmup, args.steps + 1)
    )
    step = jaxckpt.jit(step_with(optimizer), memory=0, **options)
    opt_state = jax.eval_shape(optimizer.init, weights_of(model))
    plain = step.plan_for(model, opt_state, batch).plain_peak_bytes
    console.print(f"The plain step needs {plain / 2**20:.0f} MiB, by the compiler.\n")
    if args.plain:
        return step, optimizer
    if not args.lora:  # Adapters have too little state to be worth compressing.
        optimizer = jaxckpt.compress_state(optimizer)
    budget = args.budget or int((SHARE_WITH_ADAPTERS if args.lora else SHARE) * plain)
    step = jaxckpt.jit(step_with(optimizer), memory=budget, **options)
    opt_state = jax.eval_shape(optimizer.init, weights_of(model))
    console.print(step.plan_for(model, opt_state, batch))
    return step, optimizer


def train(args: argparse.Namespace, console: Console) -> None:
    # A target is named before JAX starts, which would otherwise look for the absent card's driver.
    device = jaxckpt.target_mesh(args.target).devices.flat[0] if args.target else jax.devices()[0]
    text = read_text(args.text)
    if not text.strip():
        raise TextError(f"{args.text} is empty. Give a file with some text.")
    model, tokenizer = gpt2.load(args.model)
    if args.lora:
        gpt2.add_adapters(model, args.lora)
    longest = model.wpe.num_embeddings
    length = args.length or (min(256, longest) if device.platform == "cpu" else longest)
    if length > longest:
        raise gpt2.ModelError(f"--length can be at most {longest} for this model.")
    rows, held_out = split_rows(padded_rows(text, tokenizer, length), args.batch_size)
    padding = 1 - batch_of(rows)["mask"].mean()
    console.print(f"The text makes {len(rows)} rows of {length} tokens, {padding:.0%} padding.")
    step, optimizer = make_step(args, device, model, batch_of(rows[: args.batch_size]), console)
    if device not in jax.devices():
        console.print(f"Nothing was trained, as {args.target} is not attached.")
        return
    console.print(f"Before training: {held_out_report(model, held_out)}")
    state = {"model": model, "opt_state": jax.jit(optimizer.init)(weights_of(model))}
    del model  # So that resuming can free it.

    run = {name: getattr(args, name) for name in ("model", "steps", "batch_size", "plain")}
    if args.lora:
        run["lora"] = args.lora
    run["rows"] = f"{rows.shape} {hashlib.sha256(rows.tobytes()).hexdigest()}"
    config = jaxckpt.CheckpointConfig(args.checkpoint_dir, 2, args.every, compress=False)
    speeds = []
    # The frozen weights can be imported again, so a step with adapters leaves them out.
    base = {"model": nnx.state(state["model"], nnx.Not(nnx.LoRAParam))} if args.lora else None
    with jaxckpt.Checkpointer(config, base=base) as checkpointer:
        restored = checkpointer.resume(state, donate=True)
        state, first = restored.state, restored.step + 1
        if restored.step and restored.extra != run:
            sys.exit(f"{args.checkpoint_dir} holds another run. Pass another --checkpoint-dir.")
        if restored.step:
            console.print(f"Resumed from step {restored.step}.")
        for done in range(first, args.steps + 1):
            batch = batch_of(
                np.random.default_rng(done).choice(rows, args.batch_size, replace=False)
            )
            start = time.perf_counter()
            state["opt_state"], loss = step(state["model"], state["opt_state"], batch)
            loss = float(loss)
            speeds.append(batch["mask"].sum() / (time.perf_counter() - start))
            save = checkpointer.save if done == args.steps else checkpointer.maybe_save
            save(done, state, metrics={"loss": loss}, extra=run)
            console.print(f"step {done:4}/{args.steps}  loss {loss:.3f}")
    console.print(f"After training: {held_out_report(state['model'], held_out)}")
    console.print(f"Planned peak: {step.plan.peak_bytes / 2**20:.0f} MiB")
    console.print(f"Real peak: {real_peak()}")
    if speeds:
        console.print(f"Speed: {statistics.median(speeds):.0f} real tokens a second")
    console.print(f"Weights: sha256 {digest(state['model'])}")
    if args.export:
        gpt2.export(gpt2.merge_adapters(state["model"]), args.export, like=args.model)
        console.print(f"Exported to {args.export}, for Transformers' from_pretrained.")


def real_peak() -> str:
    if stats := jax.devices()[0].memory_stats():
        return f"{stats['peak_bytes_in_use'] / 2**20:.0f} MiB on the device"
    unit = 2**20 if sys.platform == "darwin" else 2**10
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit
    return f"{peak:.0f} MiB in the whole process, with loading, compiling and saving"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--text",
        type=pathlib.Path,
        help="documents, parted by two blank lines; default: Python's help topics",
    )
    parser.add_argument(
        "--model",
        default="openai-community/gpt2",
        help="a Hugging Face name or a folder; distilbert/distilgpt2 is quicker",
    )
    parser.add_argument("--steps", type=positive, default=20)
    parser.add_argument("--batch-size", type=positive, default=8)
    parser.add_argument(
        "--length",
        type=positive,
        help="tokens in a row; default: the model's context, or 256 on a CPU",
    )
    parser.add_argument(
        "--target", help="such as h100; if it is not attached, only the plan is printed"
    )
    how = parser.add_mutually_exclusive_group()
    how.add_argument(
        "--budget", help="such as 2GiB; default: 35%% of the plain step's, 50%% with --lora"
    )
    how.add_argument("--plain", action="store_true", help="train with the plain step, to compare")
    parser.add_argument("--lora", type=positive, metavar="RANK", help="train only adapters")
    parser.add_argument("--export", type=pathlib.Path, help="a folder for the tuned model")
    parser.add_argument("--checkpoint-dir", type=pathlib.Path, default="runs/finetune")
    parser.add_argument("--every", type=positive, default=5, help="steps between checkpoints")
    args = parser.parse_args()
    if args.plain and args.target:  # A target always brings a budget, and so a plan.
        parser.error("--plain trains on the attached device, and takes no --target")
    if args.export and not args.export.expanduser().parent.is_dir():
        parser.error(f"--export needs the folder {args.export.parent} to exist")
    try:
        train(args, Console(markup=False, highlight=False, emoji=False))
    except (TextError, gpt2.ModelError, jaxckpt.JaxckptError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
