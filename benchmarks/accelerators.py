"""Plans for GPUs and TPUs with their real compilers: `python -m benchmarks.accelerators gpt2`.

With no accelerator attached the figures are compile-only. With one, it takes the targets' place,
each step also runs, and the allocator's peak stands beside the planned one.
"""

import argparse
import concurrent.futures
import dataclasses
import multiprocessing
import resource
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxckpt
from benchmarks.llama import Llama
from benchmarks.models import GPT, loss_of

ATTACHED = "attached"
BASELINES = {
    "nothing recomputed": None,
    "dots_saveable": jaxckpt.Uniform(policy="dots_saveable"),
    "dots_with_no_batch_dims_saveable": jaxckpt.Uniform(policy="dots_with_no_batch_dims_saveable"),
    "every layer": jaxckpt.Uniform(),
}


@dataclasses.dataclass(frozen=True)
class Job:
    """One step to plan. A budget of 0 is the device's memory."""

    model: Any
    shape: tuple[int, int]
    target: str
    budget: int = 0
    baseline: str | None = None
    split: bool = False
    precision: str | None = "bfloat16"


@dataclasses.dataclass(frozen=True)
class Result:
    peak: int
    estimate: int = 0
    budget: int = 0
    activations: int = 0
    flops: int = 0
    microbatches: int = 0
    compiles: int = 0
    seconds: float = 0
    host_memory: int = 0
    allocator_peak: int | None = None
    report: str = ""

    def cells(self) -> list[Any]:
        real = "not run" if self.allocator_peak is None else gib(self.allocator_peak)
        error = f"{self.estimate / self.peak - 1:+.0%}"
        return [
            gib(self.peak),
            real,
            error,
            f"{self.flops / 1e12:.3f}",
            self.microbatches,
            self.compiles,
        ]


COLUMNS = [
    "peak, GiB",
    "allocator, GiB",
    "estimate",
    "recomputed TFLOP",
    "microbatches",
    "compiles",
]


def gib(size: float) -> str:
    return f"{size / 2**30:.2f}"


def print_row(*cells: Any, header: bool = False) -> None:
    for row in (cells, ["---"] * len(cells))[: 1 + header]:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def apart(fn: Callable[..., Any], *args: Any) -> Any:
    """Calls `fn` in a new process, as a peak of memory cannot be reset."""
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        return pool.submit(fn, *args).result()


def abstract_inputs(job: Job) -> tuple[Any, Any]:
    batch = dict.fromkeys(("tokens", "targets"), jax.ShapeDtypeStruct(job.shape, jnp.int32))
    if not isinstance(job.model, Llama):
        return jax.eval_shape(job.model.init, jax.random.key(0), batch), batch
    if job.target == ATTACHED:
        mesh = jax.make_mesh((jax.device_count(),), ("data",), (AxisType.Auto,))
    else:
        mesh = jaxckpt.target_mesh(job.target)

    def fully_sharded(x: Any) -> Any:
        # The rows of each matrix, and of the batch. The stacked norms are too small to matter.
        spec = [None] * (x.ndim - 2) + ["data"] if x.ndim > 2 or x.size > 2**20 else []
        return jax.ShapeDtypeStruct(
            x.shape, x.dtype, sharding=NamedSharding(mesh, PartitionSpec(*spec))
        )

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        variables = jax.eval_shape(lambda b: job.model.init(jax.random.key(0), b), batch)
    rows = NamedSharding(mesh, PartitionSpec("data"))
    return jax.tree.map(fully_sharded, variables), jax.tree.map(
        lambda x: x.update(sharding=rows), batch
    )


def measure(job: Job) -> Result:
    """If nothing fits, the result has only the least peak."""
    start = time.perf_counter()
    attached = job.target == ATTACHED
    options: dict[str, Any] = {"microbatch_size": None if job.split else job.shape[0]}
    if job.baseline and BASELINES[job.baseline]:
        options["strategy"] = BASELINES[job.baseline]
    elif job.baseline:
        options = {"settings": jaxckpt.MemorySettings(job.shape[0], False, bool(job.precision), 1)}
    try:
        step = jaxckpt.make_train_step(
            loss_of(job.model),
            optax.adamw(3e-4, mu_dtype=jnp.bfloat16 if isinstance(job.model, Llama) else None),
            *abstract_inputs(job),
            memory=jaxckpt.MemoryConfig(job.budget or "auto"),
            precision=job.precision,
            target=None if attached else job.target,
            **options,
        )
    except jaxckpt.BudgetError as error:
        return Result(error.minimum_bytes)
    plan, count = step.plan, step.plan.settings.gradient_accumulation
    return Result(
        peak=plan.peak_bytes,
        estimate=plan.estimated_peak_bytes,
        budget=plan.max_memory_bytes,
        activations=sum(plan.breakdown[use] for use in ("activations", "gradients", "padding")),
        flops=plan.recompute_flops,
        microbatches=count,
        compiles=plan.compiles,
        seconds=time.perf_counter() - start,
        host_memory=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        allocator_peak=allocator_peak(step) if attached else None,
        report=str(plan),
    )


def allocator_peak(step: jaxckpt.TrainStep) -> int | None:
    """Runs two steps on zeros, so that no second copy of the model counts. A CPU gives None."""
    shapes, shardings = step.compiled.in_avals[0], step.compiled.input_shardings[0]
    state, batch = jax.tree.map(
        lambda x, s: jnp.zeros(x.shape, x.dtype, device=s), shapes, shardings
    )
    for _ in range(2):
        state, _ = jax.block_until_ready(step(state, batch))
    peaks = [
        (device.memory_stats() or {}).get("peak_bytes_in_use") for device in jax.local_devices()
    ]
    return max(filter(None, peaks), default=None)


def rows_of(jobs: dict[str, Job]) -> Iterator[Result]:
    for name, job in jobs.items():
        result = apart(measure, job)
        cells = result.cells() if result.compiles else [f"needs {gib(result.peak)}", *[""] * 5]
        print_row(name, *cells)
        yield result


def gpt2(job: Job) -> None:
    """The baseline policies, and our plan within each one's peak."""
    print_row("step", *COLUMNS, header=True)
    for name in BASELINES:
        (baseline,) = rows_of({f"baseline: {name}": dataclasses.replace(job, baseline=name)})
        if BASELINES[name]:
            list(rows_of({"ours, in that peak": dataclasses.replace(job, budget=baseline.peak)}))


def bfloat16(job: Job) -> None:
    """The activations with nothing recomputed, in each precision."""
    print_row("precision", *COLUMNS, header=True)
    plain = dataclasses.replace(job, baseline="nothing recomputed")
    full, half = rows_of({"float32": dataclasses.replace(plain, precision=None), "bfloat16": plain})
    if full.compiles and half.compiles:
        print(
            f"\nActivations: {gib(half.activations)} of {gib(full.activations)} GiB, "
            f"or {half.activations / full.activations:.2f}."
        )


def llama(job: Job) -> None:
    print_row("step", *COLUMNS, header=True)
    (result,) = rows_of({f"{job.shape[0]} × {job.shape[1]} tokens": job})
    if result.compiles:
        print(
            f"\n{result.report}\n\nPlanned in {result.seconds:.0f} s, with {result.compiles} "
            f"compiles and {result.host_memory / 1e9:.1f} GB of host memory."
        )


def setting() -> tuple[str, str]:
    return jax.default_backend(), jax.devices()[0].device_kind


def main() -> None:
    benchmarks = {fn.__name__: fn for fn in (gpt2, bfloat16, llama)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--target", nargs="+", help=f'targets, or "{ATTACHED}"')
    parser.add_argument("--batch", type=int, default=8, help="sequences in a batch")
    parser.add_argument("--scanned", action="store_true", help="GPT-2 with its layers in a scan")
    parser.add_argument("--tiny", action="store_true", help="a toy model, to try the script")
    arguments = parser.parse_args()
    if arguments.benchmark == "llama":
        model, length = (Llama(2, 32, 2, 64, 64), 16) if arguments.tiny else (Llama(), 2048)
        targets = ["h100-8", "v5e-8"]
    else:
        model, length = (
            (GPT(2, 32, 2, 64), 16) if arguments.tiny else (GPT(12, 768, 12, 50257), 1024)
        )
        model, targets = model.clone(scanned=arguments.scanned), ["h100", "v5e"]
    platform, kind = apart(setting)
    for target in arguments.target or (targets if platform == "cpu" else [ATTACHED]):
        label = f"run on {kind}" if target == ATTACHED else f"{target}, compile-only"
        print(f"\n{arguments.benchmark}: {label}, JAX {jax.__version__}\n", flush=True)
        job = Job(model, (arguments.batch, length), target)
        benchmarks[arguments.benchmark](dataclasses.replace(job, split=isinstance(model, Llama)))


if __name__ == "__main__":
    main()
