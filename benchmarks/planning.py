"""What calling and planning cost, beside a hand-written step.

python -m benchmarks.planning calls|start|solver
"""

import argparse
import itertools
import time
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jaxckpt
from benchmarks import peer
from benchmarks.demo_model import demo, documents
from benchmarks.models import GPT, loss_of
from benchmarks.timing import in_turn, print_setting, print_table, stepping
from jaxckpt.problem.plan import Plan
from jaxckpt.recompute.choices import front_of
from jaxckpt.training.spec import specify
from jaxckpt.training.written_step import WrittenStep

OPTIMIZER = optax.adamw(1e-3)


def solver_row(layers: int) -> list[Any]:
    model = GPT(layers=layers)
    batch = dict.fromkeys(("tokens", "targets"), jax.ShapeDtypeStruct((8, 256), jnp.int32))
    variables = jax.eval_shape(model.init, jax.random.key(0), batch)
    times = [time.perf_counter()]
    step = WrittenStep(specify(loss_of(model), optax.sgd(0.1), variables, batch))
    analysis = Plan.empty(step, step.gradient).analysis()
    times.append(time.perf_counter())
    chain = analysis.chain()
    times.append(time.perf_counter())
    front_of(chain)
    times.append(time.perf_counter())
    return [layers, len(chain.stages), *(b - a for a, b in itertools.pairwise(times))]


def start_row(layers: int) -> list[Any]:
    """From the loss to a compiled step, with no budget. Each side has a model of its own."""
    batch = dict.fromkeys(("tokens", "targets"), jax.ShapeDtypeStruct((8, 256), jnp.int32))
    variables = jax.eval_shape(GPT(layers=layers).init, jax.random.key(0), batch)
    state = variables, jax.eval_shape(peer.OPTIMIZER.init, variables["params"])
    rivals = [
        lambda model: peer.compiled(peer.step_of(model, 8), state, batch),
        lambda model: jaxckpt.make_train_step(loss_of(model), peer.OPTIMIZER, variables, batch),
    ]
    seconds = []
    for build in rivals:
        jax.clear_caches()
        start = time.perf_counter()
        build(GPT(layers=layers))
        seconds.append(time.perf_counter() - start)
    return [layers, *seconds, seconds[1] / seconds[0]]


def call_row(name: str, loss_fn: Any, model: Any, batch: Any, steps: int) -> list[Any]:
    """The peer splits an NNX model once and carries flat lists, which is the fastest way."""
    is_nnx = isinstance(model, nnx.Module)
    graphdef, params, rest = nnx.split(model, nnx.Param, ...) if is_nnx else (None, model, ())
    first, structure = jax.tree.flatten((params, rest, OPTIMIZER.init(params)))

    def differentiated(params: Any, rest: Any, batch: Any) -> Any:
        if not is_nnx:
            return loss_fn(params, batch, None).value, rest
        merged = nnx.merge(graphdef, params, rest, copy=True)
        return loss_fn(merged, batch, None).value, nnx.split(merged, nnx.Param, ...)[2]

    def by_hand(leaves: list[Any], batch: Any) -> Any:
        params, rest, opt_state = structure.unflatten(leaves)
        (loss, rest), grads = jax.value_and_grad(differentiated, has_aux=True)(params, rest, batch)
        updates, opt_state = OPTIMIZER.update(grads, opt_state, params)
        return jax.tree.leaves((optax.apply_updates(params, updates), rest, opt_state)), loss

    step = jaxckpt.make_train_step(loss_fn, OPTIMIZER, model, batch)
    rivals = {
        "ours": stepping(step, step.init(model, jax.random.key(0)), batch, steps),
        "peer": stepping(
            jax.jit(by_hand, donate_argnums=0), [x.copy() for x in first], batch, steps
        ),
    }
    ours, theirs = (seconds / steps * 1e3 for seconds in in_turn(rivals, 40).values())
    return [name, ours, theirs, ours / theirs]


def calls() -> None:
    linen, tokens = GPT(layers=4, width=96), jnp.ones((8, 128), jnp.int32)
    rows = []
    for size, length, steps in ((8, 128, 2), (1, 8, 30)):
        shape = f"{size} × {length} tokens"
        batch = dict.fromkeys(("tokens", "targets"), tokens[:size, :length])
        variables = {"params": jax.jit(linen.init)(jax.random.key(0), batch)["params"]}
        rows.append(call_row(f"linen, {shape}", loss_of(linen), variables, batch, steps))
        batch = {k: jnp.asarray(x[:, :length]) for k, x in documents.batch(0, size).items()}
        model = demo.GPT(demo.CONFIG, nnx.Rngs(0))
        rows.append(call_row(f"NNX, {shape}", demo.loss_fn, model, batch, steps))
    print_table(["step", "ours, ms", "by hand, ms", "ratio"], rows)


def solver() -> None:
    header = ["layers", "stages", "tracing, s", "describing, s", "solving, s"]
    print_table(header, [solver_row(100), solver_row(1000)])


def start() -> None:
    print_table(["layers", "jax.jit, s", "make_train_step, s", "ratio"], [start_row(120)])


def main() -> None:
    parts = {fn.__name__: fn for fn in (calls, start, solver)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=parts)
    what = parser.parse_args().what
    print_setting()
    parts[what]()


if __name__ == "__main__":
    main()
