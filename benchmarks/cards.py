"""Lets the planner shard an 8B model over eight H100s, which need not be attached.

python -m benchmarks.cards [--rows batch,least,131k,1m,longest] [--tiny] [--dump FOLDER]

Our step gets the untouched model, with AdamW and nothing sharded. Its peer is the rewrite in
`sequence_parallel`. Nothing is run: every figure is for one device, from the compiled step.

batch      8 rows of 8,192 tokens in 40 GiB
least      the least budget for one row of 131,072 tokens
131k, 1m   one row of 131,072 or 1,048,576 tokens, with the specialist's peak as the budget
longest    the longest row that fits 74 GiB, with 200 GiB of host memory for each device
"""

import argparse
import dataclasses
import functools
import pathlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding, PartitionSpec

import jaxckpt
from benchmarks import fused_kernels, hlo_work, peer
from benchmarks.accelerators import apart, gib, print_row
from benchmarks.language_models import Llama
from benchmarks.sequence_parallel import BY_TOKENS, SequenceParallel, fully_sharded
from jaxckpt.devices import cudnn
from jaxckpt.devices.collectives import sent_bytes
from jaxckpt.devices.targets import find_target
from jaxckpt.problem.xla_options import compiler_options

TARGET = "h100-8"
HEADER = (
    *("tokens", "step", "budget, GiB", "peak, GiB", "host, GiB", "sent, GB", "TFLOP"),
    *("sent ÷ specialist's", "FLOPs ÷ specialist's", "compiles", "seconds"),
)


@dataclasses.dataclass(frozen=True)
class Setting:
    """The model, and each row's lengths and budgets. The defaults are the full size.

    Attributes:
        dump: A folder for each step's HLO and our plans.
    """

    model: Llama = Llama(layers=32, width=4096, hidden=16384, constrain=False)  # noqa: RUF009
    batch: tuple[int, int] = (8, 8192)
    batch_budget: str = "40GiB"
    long: int = 2**17
    longer: int = 2**20
    longest: int = 2**22
    device_budget: str = "74GiB"
    host_budget: str = "200GiB"
    dump: pathlib.Path | None = None


TINY = Setting(
    model=Llama(layers=2, width=2048, hidden=2048, vocabulary=8192, constrain=False),
    batch=(8, 512),
    batch_budget="512MiB",
    long=2**14,
    longer=2**16,
    longest=2**17,
    device_budget="1GiB",
    host_budget="2GiB",
)


class Result(NamedTuple):
    """A compiled step's figures. `seconds` is the time of planning and compiling it."""

    peak: int
    host: int
    sent: dict[str, int]
    work: hlo_work.Work
    compiles: int
    seconds: float


class Refusal(NamedTuple):
    minimum_bytes: int
    seconds: float


def step_of(loss: Callable[..., jax.Array], lib: Any) -> Callable[..., Any]:
    """Returns a step of AdamW with the gradient of `lib`, which is `jax` or `jaxckpt`."""

    def step(state: Any, batch: Any) -> Any:
        variables, opt_state = state
        value, grads = lib.value_and_grad(loss)(variables, batch)
        updates, opt_state = peer.OPTIMIZER.update(grads, opt_state, variables)
        return (optax.apply_updates(variables, updates), opt_state), value

    return step


def abstract_inputs(model: Llama, shape: tuple[int, int]) -> tuple[Any, Any]:
    """Returns the state and the batch, with no shardings."""
    batch = dict.fromkeys(("tokens", "targets"), jax.ShapeDtypeStruct(shape, jnp.int32))
    variables = jax.eval_shape(model.init, jax.random.key(0), batch)
    return (variables, jax.eval_shape(peer.OPTIMIZER.init, variables)), batch


def _work_of(setting: Setting, name: str, compiled: Any, length: int) -> hlo_work.Work:
    text, masking = compiled.as_text(), setting.model.masking
    _dump(setting, f"{name}.hlo", text)
    kernel_of = functools.partial(fused_kernels.kernel_of, masking=masking, length=length)
    return hlo_work.work_of(text, kernel_of, masking.course(length))


def _dump(setting: Setting, name: str, text: str) -> None:
    if setting.dump:
        setting.dump.mkdir(parents=True, exist_ok=True)
        (setting.dump / name).write_text(text, "utf-8")


def specialists(setting: Setting, length: int) -> Result:
    """Compiles the specialist's step for one row."""
    mesh = jaxckpt.target_mesh(TARGET)

    def placed(x: Any, spec: PartitionSpec) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec))

    state, batch = abstract_inputs(setting.model, (1, length))
    state = jax.tree.map(lambda x: placed(x, fully_sharded(x)), state)
    batch = jax.tree.map(lambda x: placed(x, BY_TOKENS), batch)
    step = jax.jit(
        step_of(SequenceParallel(setting.model, mesh), jax),
        donate_argnums=0,
        out_shardings=(jax.tree.map(lambda x: x.sharding, state), None),
    )
    options = compiler_options("gpu", attached=find_target(TARGET).attached)
    start = time.monotonic()
    compiled = step.lower(state, batch).compile(options)
    seconds = time.monotonic() - start
    work = _work_of(setting, f"specialist-1x{length}", compiled, length)
    return Result(peer.peak_of(compiled), 0, sent_bytes(compiled), work, 1, seconds)


def ours(
    setting: Setting, shape: tuple[int, int], memory: jaxckpt.MemoryConfig
) -> Result | Refusal:
    """Plans and compiles the untouched model's step."""
    step = jaxckpt.jit(
        step_of(setting.model.apply, jaxckpt), memory=memory, target=TARGET, donate_argnums=0
    )
    inputs, start = abstract_inputs(setting.model, shape), time.monotonic()
    name = f"ours-{shape[0]}x{shape[1]}-in-{memory.max_memory_bytes}"
    try:
        plan = step.plan_for(*inputs)
    except jaxckpt.BudgetError as error:
        _dump(setting, f"{name}.txt", str(error))
        return Refusal(error.minimum_bytes, time.monotonic() - start)
    seconds = time.monotonic() - start
    if setting.dump:  # Printing a plan compiles the plain step too.
        _dump(setting, f"{name}.txt", str(plan))
    work = _work_of(setting, name, step.compiled, shape[1])
    sent = dict(plan.sent_bytes)
    return Result(plan.peak_bytes, plan.host_bytes, sent, work, plan.compiles, seconds)


def lengths_between(longest: int, shortest: int) -> Iterator[int]:
    """Counts down from one power of two to another, through those and 1.5 times those."""
    while longest > shortest:
        yield from (longest, longest * 3 // 4)
        longest //= 2
    yield shortest


class Table:
    """Measures and prints the rows. Each step is compiled in a process of its own."""

    def __init__(self, setting: Setting) -> None:
        self.setting = setting
        self.remarks: list[str] = []

    def batch(self) -> None:
        self._ours(self.setting.batch, jaxckpt.MemoryConfig(self.setting.batch_budget))

    def least(self) -> None:
        self._ours((1, self.setting.long), jaxckpt.MemoryConfig(1))

    def against_specialist(self, length: int) -> None:
        theirs = apart(specialists, self.setting, length)
        self._print((1, length), "specialist", 0, theirs)
        self._ours((1, length), jaxckpt.MemoryConfig(theirs.peak), theirs)

    def longest(self) -> None:
        setting = self.setting
        memory = jaxckpt.MemoryConfig(setting.device_budget, max_host_bytes=setting.host_budget)
        for length in lengths_between(setting.longest, setting.long):
            if isinstance(self._ours((1, length), memory), Result):
                return

    def _ours(
        self, shape: tuple[int, int], memory: jaxckpt.MemoryConfig, theirs: Result | None = None
    ) -> Result | Refusal:
        result = apart(ours, self.setting, shape, memory)
        self._print(shape, "ours", int(memory.max_memory_bytes), result, theirs)
        return result

    def _print(
        self,
        shape: tuple[int, int],
        whose: str,
        budget: int,
        result: Result | Refusal,
        theirs: Result | None = None,
    ) -> None:
        tokens, seconds = f"{shape[0]} × {shape[1]:,}", f"{result.seconds:.0f}"
        first = tokens, whose, gib(budget) if budget > 1 else ""
        if isinstance(result, Refusal):
            print_row(*first, f"needs {gib(result.minimum_bytes)}", *[""] * 6, seconds)
            return
        sent, work, ratios = sum(result.sent.values()), result.work, ["", ""]
        if theirs:
            ratios[0] = f"{sent / sum(theirs.sent.values()):.3f}"
            ratios[1] = f"{work.flops / theirs.work.flops:.3f}" + "*" * bool(work.caveats)
        totals = f"{sent / 1e9:.2f}", f"{work.flops / 1e12:.1f}"
        figures = gib(result.peak), gib(result.host), *totals
        print_row(*first, *figures, *ratios, result.compiles, seconds)
        kinds = ", ".join(f"{kind} {size / 1e9:.2f}" for kind, size in result.sent.items())
        self.remarks.append(
            f"- {tokens}, {whose}. GB sent: {kinds or 'none'}. Forward kernels: "
            f"{work.kernels_in('forward')}. Backward: {work.kernels_in('backward')}."
            + "".join(f" It has {caveat}." for caveat in sorted(work.caveats))
        )


ROWS: dict[str, Callable[[Table], None]] = {
    "batch": Table.batch,
    "least": Table.least,
    "131k": lambda table: table.against_specialist(table.setting.long),
    "1m": lambda table: table.against_specialist(table.setting.longer),
    "longest": Table.longest,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--rows", default=",".join(ROWS))
    parser.add_argument("--tiny", action="store_true", help="a small model, to try the script")
    parser.add_argument("--dump", type=pathlib.Path, help="a folder for the HLO and our plans")
    args = parser.parse_args()
    if unknown := set(rows := args.rows.split(",")) - ROWS.keys():
        parser.error(f"no row {min(unknown)!r}; choose from {', '.join(ROWS)}")
    if not find_target(TARGET).attached and (obstacle := cudnn.why_not_deviceless()):
        sys.exit(obstacle)
    table = Table(dataclasses.replace(TINY if args.tiny else Setting(), dump=args.dump))
    print_row(*HEADER, header=True)
    for row in rows:
        ROWS[row](table)
    print("", *table.remarks, sep="\n")


if __name__ == "__main__":
    main()
