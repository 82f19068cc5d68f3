"""Compares our step with a specialist's on masked attention, for GPUs that need not be attached.

python -m benchmarks.attention [--cases causal,packed] [--targets h100] [--layers 2]

Both train the Llama 1B shape, on one row for each device and with FSDP. Ours gets the untouched
model, and the specialist's peak as its budget. The specialist calls cuDNN, fuses the head, and
recomputes each layer under the best of a few policies. Nothing is run: bytes and FLOPs are read
from the compiled steps, for one device.
"""

import argparse
import dataclasses
import functools
import pathlib
import sys
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

import jaxckpt
from benchmarks import fused_kernels, hlo_work, peer
from benchmarks.accelerators import apart, gib, print_row
from benchmarks.language_models import BY_ROWS, Llama
from benchmarks.masking import LeftPadded, Masking, Packed, RightPadded, Windowed
from benchmarks.models import loss_of
from jaxckpt.devices import cudnn
from jaxckpt.devices.rates import hardware_of
from jaxckpt.devices.targets import find_target
from jaxckpt.problem.xla_options import compiler_options

CASES = {
    "causal": Masking(),
    "right-padded": RightPadded(),
    "left-padded": LeftPadded(),
    "packed": Packed(shift=1000),
    "windowed": Windowed(),
}
# What the specialist's `nn.remat` saves of each layer.
POLICIES = {
    "nothing": "nothing_saveable",
    "attention": "attention_saveable",
    "attention+dots": "attention_and_dots_saveable",
}
HEAD_TILE = 4096
PARTS = ("forward", "backward")
# Our state also holds a key and a count of steps.
EXTRA_STATE = 1024
HEADER = (
    *(
        "case",
        "target",
        "our forward",
        "our backward",
        "specialist saves",
        "its forward",
        "its backward",
        "its peak, GiB",
    ),
    *("our peak, GiB", "bytes ÷ specialist's", "FLOPs ÷ specialist's", "its TB", "its TFLOP"),
)
ASSUMPTIONS = """\
Padded rows are counted at full length. Packed documents have {document:,} tokens each, and ours
begin {shift:,} tokens off those round numbers, as real ones would.
The specialist's cuDNN, through jax.nn, cannot express three of the cases:
- left-padded: it takes the rows' lengths, as if they were padded on the right;
- packed: it makes each document a row, as a kernel for ragged batches would in effect;
- windowed: it has the window of {window:,} keys, and no soft cap."""


@dataclasses.dataclass(frozen=True)
class Job:
    """One row of the table. Each step's HLO is written to the folder `dump`, if there is one."""

    case: str
    target: str
    model: Llama
    length: int
    dump: pathlib.Path | None = None


@dataclasses.dataclass(frozen=True)
class Result:
    """A compiled step's figures. `seconds` is an estimate, only for choosing the best policy."""

    peak: int
    work: hlo_work.Work
    seconds: float
    fits: bool


def abstract_inputs(job: Job) -> tuple[Any, Any, Any]:
    """Returns the variables, the optimizer's state and the batch, sharded over the target."""
    mesh = jaxckpt.target_mesh(job.target)
    text = jax.ShapeDtypeStruct((mesh.size, job.length), jnp.int32)
    batch = {"tokens": text, "targets": text, **job.model.masking.fields(*text.shape)}
    variables = jax.eval_shape(lambda batch: job.model.init(jax.random.key(0), batch), batch)
    opt_state = jax.eval_shape(peer.OPTIMIZER.init, variables["params"])

    def placed(x: Any, spec: PartitionSpec) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec))

    def fully_sharded(x: Any) -> jax.ShapeDtypeStruct:
        if x.size < 2**17:  # The norms' scales, even stacked, are too small to matter.
            return placed(x, PartitionSpec())
        return placed(x, PartitionSpec(*[None] * (x.ndim - 2), "data"))

    state = jax.tree.map(fully_sharded, (variables, opt_state))
    return *state, jax.tree.map(lambda x: placed(x, BY_ROWS), batch)


def result_of(job: Job, name: str, compiled: Any, peak: int) -> Result:
    text, device = compiled.as_text(), jaxckpt.target_mesh(job.target).devices.flat[0]
    if job.dump:
        job.dump.mkdir(parents=True, exist_ok=True)
        (job.dump / f"{job.case}-{job.target}-{name}.hlo").write_text(text, "utf-8")
    kernel_of = functools.partial(
        fused_kernels.kernel_of, masking=job.model.masking, length=job.length
    )
    work = hlo_work.work_of(text, kernel_of, job.model.masking.course(job.length))
    rates = hardware_of(device)
    seconds = work.flops / rates.half_flops + work.bytes / rates.bandwidth
    memory = (
        getattr(device, "device_memory_bytes_limit", None) or device.memory_stats()["bytes_limit"]
    )
    return Result(peak, work, seconds, fits=peak <= memory)


def specialists(job: Job, saved: str) -> Result:
    """Compiles the hand-written step that saves this of each layer."""
    variables, opt_state, batch = abstract_inputs(job)
    mesh, state = batch["tokens"].sharding.mesh, (variables, opt_state)
    model = job.model.clone(tiles=(0, HEAD_TILE), remat=True, policy=POLICIES[saved])
    shardings = jax.tree.map(lambda x: x.sharding, state), None
    step = jax.jit(peer.step_of(model, mesh.size), donate_argnums=0, out_shardings=shardings)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        lowered = step.lower(state, batch)
    compiled = lowered.compile(compiler_options("gpu", attached=find_target(job.target).attached))
    return result_of(job, f"specialist-{saved}", compiled, peer.peak_of(compiled))


def ours(job: Job, budget: int) -> Result | int:
    """Plans and compiles our step. If nothing fits, returns the least budget that would."""
    variables, _, batch = abstract_inputs(job)
    problem = loss_of(job.model), peer.OPTIMIZER, variables, batch
    try:
        step = jaxckpt.make_train_step(
            *problem, memory=jaxckpt.MemoryConfig(budget), target=job.target
        )
    except jaxckpt.BudgetError as error:
        return error.minimum_bytes
    if job.dump:
        (job.dump / f"{job.case}-{job.target}-plan.txt").write_text(str(step.plan), "utf-8")
    return result_of(job, "ours", step.compiled, step.plan.peak_bytes)


def compare(job: Job, policies: list[str]) -> list[str]:
    """Prints the job's row, and returns remarks on what its figures leave out."""
    tried = {saved: apart(specialists, job, saved) for saved in policies}
    saved = min(tried, key=lambda name: (not tried[name].fits, tried[name].seconds))
    best = tried[saved]
    own = apart(ours, job, best.peak + EXTRA_STATE)
    totals = f"{best.work.bytes / 1e12:.3f}", f"{best.work.flops / 1e12:.0f}"
    theirs = saved, *map(best.work.kernels_in, PARTS), gib(best.peak)
    if isinstance(own, int):
        print_row(job.case, job.target, "", "", *theirs, f"needs {gib(own)}", "", "", *totals)
        return []
    star = "*" if own.work.caveats or best.work.caveats else ""
    print_row(
        *(job.case, job.target, *map(own.work.kernels_in, PARTS)),
        *(*theirs, gib(own.peak)),
        f"{own.work.bytes / best.work.bytes:.2f}{star}",
        f"{own.work.flops / best.work.flops:.2f}{star}",
        *totals,
    )
    remarks = []
    for whose, result in (("the specialist's", best), ("our", own)):
        if result.work.caveats:
            remarks.append(f"{whose} step has {'; '.join(sorted(result.work.caveats))}")
    return [f"* {job.case} on {job.target}: {remark}." for remark in remarks]


def _names(known: dict[str, Any], text: str) -> list[str]:
    names = text.split(",")
    if unknown := set(names) - known.keys():
        raise argparse.ArgumentTypeError(f"no {min(unknown)!r}; choose from {', '.join(known)}")
    return names


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    for flag, known in (("--cases", CASES), ("--saved", POLICIES)):
        parser.add_argument(
            flag, type=functools.partial(_names, known), default=list(known), help=",".join(known)
        )
    parser.add_argument("--targets", default="h100,h100-8")
    parser.add_argument("--layers", type=int, default=Llama.layers)
    parser.add_argument("--length", type=int, default=32768, help="tokens in a row")
    parser.add_argument(
        "--document", type=int, default=Packed.document, help="tokens in a packed document"
    )
    parser.add_argument(
        "--dump", type=pathlib.Path, help="a folder for each step's HLO and our plans"
    )
    args = parser.parse_args()
    if (
        min(args.layers, args.document) < 1
        or args.length % args.document
        or args.length % HEAD_TILE
    ):
        parser.error(
            f"sizes must be positive, and --length a multiple of --document and of {HEAD_TILE}"
        )
    try:
        targets = [find_target(name) for name in args.targets.split(",")]
    except jaxckpt.ConfigError as error:
        sys.exit(str(error))
    if not all(target.attached for target in targets) and (obstacle := cudnn.why_not_deviceless()):
        sys.exit(obstacle)

    cases, remarks = CASES | {"packed": Packed(args.document, CASES["packed"].shift)}, []
    print_row(*HEADER, header=True)
    for target in targets:
        for case in args.cases:
            model = Llama(layers=args.layers, masking=cases[case])
            remarks += compare(Job(case, target.name, model, args.length, args.dump), args.saved)
    print(
        "",
        ASSUMPTIONS.format(**vars(cases["packed"]), window=Windowed.window),
        "",
        *remarks,
        sep="\n",
    )


if __name__ == "__main__":
    main()
