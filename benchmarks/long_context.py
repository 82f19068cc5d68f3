"""Long sequences on untouched models.

python -m benchmarks.long_context floors|budgets|longest|time [--target h100]

`time` runs on this machine. The others compile for hardware that need not be attached.
"""

import argparse
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding, PartitionSpec

import jaxckpt
from benchmarks import peer
from benchmarks.accelerators import apart, gib, print_row
from benchmarks.language_models import GPT2, LLAMA_8B, LanguageModel, Llama
from benchmarks.timing import geometric_mean, in_turn, mib, print_setting, stepping
from jaxckpt.problem.xla_options import compiler_options

OPTIMIZER = optax.adamw(1e-4)
SMALL = {
    "GPT-2": (GPT2(layers=4, width=256, vocabulary=8192, dtype=jnp.float32), 2048),
    "Llama": (Llama(layers=4, width=256, vocabulary=8192, hidden=1024, dtype=jnp.float32), 4096),
}
# The peer's tiles of queries and of tokens. Its fastest setting counts.
TILES = ((64, 256), (128, 256), (256, 512), (256, 1024))


def text(length: int) -> dict[str, jax.ShapeDtypeStruct]:
    return dict.fromkeys(("tokens", "targets"), jax.ShapeDtypeStruct((1, length), jnp.int32))


def planned(
    model: LanguageModel,
    length: int,
    memory: jaxckpt.MemoryConfig,
    optimizer: Any = OPTIMIZER,
    **options: Any,
) -> Any:
    variables = jax.eval_shape(model.init, jax.random.key(0), text(length))

    def loss_fn(variables: Any, batch: Any, key: jax.Array) -> Any:
        return model.apply(variables, batch)

    return jaxckpt.make_train_step(
        loss_fn, optimizer, variables, text(length), memory=memory, **options
    )


def plain_step(model: LanguageModel, optimizer: Any) -> Callable[[Any, Any], Any]:
    def step(state: Any, batch: Any) -> Any:
        loss, grads = jax.value_and_grad(model.apply)(state[0], batch)
        updates, opt_state = optimizer.update(grads, state[1], state[0])
        return (optax.apply_updates(state[0], updates), opt_state), loss

    return step


def baseline_peak(
    model: LanguageModel, length: int, target: str, optimizer: Any = OPTIMIZER
) -> int:
    """That of a hand-written step, with `nn.remat` on every layer."""
    sharding = NamedSharding(jaxckpt.target_mesh(target), PartitionSpec())
    model = model.clone(remat=True)
    variables = jax.eval_shape(model.init, jax.random.key(0), text(length))
    args = (variables, jax.eval_shape(optimizer.init, variables)), text(length)
    args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
    lowered = jax.jit(plain_step(model, optimizer), donate_argnums=0).lower(*args)
    options = compiler_options(sharding.mesh.devices.flat[0].platform, attached=False)
    return peer.peak_of(lowered.compile(options))


def floor(model: LanguageModel, length: int, target: str) -> int:
    try:
        return planned(model, length, jaxckpt.MemoryConfig(1), target=target).plan.peak_bytes
    except jaxckpt.BudgetError as error:
        return error.minimum_bytes


def within(
    model: LanguageModel,
    length: int,
    memory: jaxckpt.MemoryConfig,
    target: str,
    optimizer: Any = OPTIMIZER,
) -> list[str]:
    """The peak, the host's memory, the passes with the update inside, and the compiles."""
    try:
        plan = planned(model, length, memory, optimizer, target=target).plan
    except jaxckpt.BudgetError as error:
        return [f"needs {gib(error.minimum_bytes)}", "", "", ""]
    return [gib(plan.peak_bytes), gib(plan.host_bytes), str(plan.update_passes), str(plan.compiles)]


def floors(target: str) -> None:
    print_row(
        "model", "tokens", "baseline, GiB", "specialist, GiB", "our minimum, GiB", header=True
    )
    found = {}
    for model, length in [(GPT2(), 8192), *((Llama(), 2**n) for n in (13, 17, 18))]:
        baseline = gib(apart(baseline_peak, model, length, target)) if length == 8192 else "not run"
        tiled = gib(apart(baseline_peak, model.clone(tiles=(256, 1024)), length, target))
        found[length] = apart(floor, model, length, target)
        print_row(type(model).__name__, f"{length:,}", baseline, tiled, gib(found[length]))
    weights = jax.tree.leaves(jax.eval_shape(Llama().init, jax.random.key(0), text(8)))
    state = 3 * sum(4 * x.size for x in weights)
    growth = (found[2**18] - state) / (found[2**17] - state)
    print(f"\nAll but the state, at twice the length: {growth:.2f}")


def budgets(target: str) -> None:
    header = "model|tokens|bits|budget|host limit|peak, GiB|host, GiB|update passes|compiles"
    print_row(*header.split("|"), header=True)
    clipped = optax.chain(optax.clip_by_global_norm(1.0), OPTIMIZER)
    for name, length, bits, budget, host in [
        ("Llama 1B", 2**17, False, "40GiB", 0),
        ("Llama 8B", 2**13, 8, "64GiB", 0),
        ("Llama 8B", 2**13, 4, "56GiB", 0),
        ("Llama 1B", 2**19, False, "74GiB", "64GiB"),
        ("Llama 1B", 2**20, False, "74GiB", "64GiB"),
    ]:
        model, optimizer = (Llama(), OPTIMIZER) if name == "Llama 1B" else (LLAMA_8B, clipped)
        memory = jaxckpt.MemoryConfig(budget, compress_state=bits, max_host_bytes=host)
        cells = within(model, length, memory, target, optimizer)
        print_row(name, f"{length:,}", bits or 32, budget, host, *cells)
    print(f"\nLlama 8B, baseline: {gib(baseline_peak(LLAMA_8B, 2**13, target, clipped))} GiB")


def longest(target: str) -> None:
    """Doubles the Llama shape's context until it does not fit the device, with 8-bit state."""
    memory = jaxckpt.MemoryConfig("auto", compress_state=True)
    limit = planned(
        Llama(layers=1, width=256, vocabulary=256, hidden=256), 8, memory, target=target
    ).plan.max_memory_bytes

    def baseline_fits(length: int) -> bool:
        try:
            return (
                baseline_peak(Llama(), length, target, jaxckpt.compress_state(OPTIMIZER)) <= limit
            )
        except jax.errors.JaxRuntimeError:  # A TPU's compiler refuses what does not fit.
            return False

    def ours_fits(length: int) -> bool:
        return not within(Llama(), length, memory, target)[0].startswith("needs")

    print_row("step", f"longest context on one {target}", header=True)
    for name, fits in {
        "baseline: every layer recomputed": baseline_fits,
        "ours": ours_fits,
    }.items():
        length = 2048
        while fits(length):
            length *= 2
        print_row(name, f"{length // 2:,}" if length > 2048 else "under 2,048")


@dataclasses.dataclass(eq=False)
class Rival:
    name: str
    peak: int
    run: Callable[[], Any]


def by_hand(model: LanguageModel, variables: Any, batch: Any) -> Rival:
    own = jax.tree.map(jnp.copy, variables)
    state = own, OPTIMIZER.init(own)
    compiled = peer.compiled(plain_step(model, OPTIMIZER), state, batch)
    name = f"tiles of {model.tiles}" + ", remat" * model.remat
    return Rival(name, peer.peak_of(compiled), stepping(compiled, state, batch))


def timed(rounds: int) -> None:
    print_setting()
    print_row(*["model", "by hand", "MiB", "ms", "ours, MiB", "ms", "ours ÷ by hand"], header=True)
    ratios = []
    for name, (model, length) in SMALL.items():
        tokens = jax.random.randint(jax.random.key(0), (1, length + 1), 0, model.vocabulary)
        batch = {"tokens": tokens[:, :-1], "targets": tokens[:, 1:]}
        variables = jax.jit(model.init)(jax.random.key(1), batch)
        for remat in (True, False):
            peers = [by_hand(model.clone(tiles=t, remat=remat), variables, batch) for t in TILES]
            screened = in_turn({p: p.run for p in peers}, 2)
            best = min(peers, key=screened.__getitem__)
            # Our state is a key and a count larger.
            step = planned(model, length, jaxckpt.MemoryConfig(best.peak + 1024))
            ours = stepping(step, step.init(variables, jax.random.key(0)), batch)
            seconds = in_turn({"ours": ours, "peer": best.run}, rounds)
            ratios.append(seconds["ours"] / seconds["peer"])
            times = (f"{seconds[key] * 1e3:.0f}" for key in ("peer", "ours"))
            peaks = mib(best.peak), mib(step.plan.peak_bytes)
            cells = (x for pair in zip(peaks, times, strict=True) for x in pair)
            print_row(f"{name}, {length:,} tokens", best.name, *cells, f"{ratios[-1]:.2f}")
    print(f"\nOurs ÷ by hand: {geometric_mean(ratios):.2f}, and {max(ratios):.2f} at worst")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("floors", "budgets", "longest", "time"))
    parser.add_argument("--target", default="h100")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    if args.what == "time":
        timed(args.rounds)
    else:
        {"floors": floors, "budgets": budgets, "longest": longest}[args.what](args.target)


if __name__ == "__main__":
    main()
