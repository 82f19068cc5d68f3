"""One workload on the attached device: our step beside the best baseline and a specialist's.

It needs a process of its own, as the allocator's peak only ever rises.
"""

import concurrent.futures
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxckpt
from benchmarks import peer
from benchmarks.models import loss_of
from benchmarks.workloads import ResNet, Workload
from jaxckpt.devices.rates import hardware_of
from jaxckpt.sizes import format_size

HEADER = (
    *("model", "budget", "ours, ms", "best baseline", "ours ÷ baseline"),
    *("specialist", "ours ÷ specialist", "planned peak", "allocator's", "allocator's ÷ planned"),
)
# Budgets, as shares of what the device has besides the state. They rise, for the allocator's peak.
SHARES = (0.125, 0.35, 1.0)
POLICIES = {
    "nothing recomputed": None,
    "dots": "dots_saveable",
    "dots, no batch": "dots_with_no_batch_dims_saveable",
    "every layer": "nothing_saveable",
}
# The specialist saves cuDNN's results too, so that its forward kernel runs once.
CUDNN_POLICIES = {
    "nothing recomputed": None,
    "attention and dots": "attention_and_dots_saveable",
    "attention": "attention_saveable",
    "every layer": "nothing_saveable",
}
ROUNDS, STEPS = 3, 2


class Peer(NamedTuple):
    name: str
    is_specialist: bool
    compiled: concurrent.futures.Future[Any]


def peers_of(workload: Workload, state: Any, pool: concurrent.futures.Executor) -> Iterator[Peer]:
    """They compile in the background. Each takes the whole batch, or a quarter at a time."""
    model, rows = workload.model, len(jax.tree.leaves(workload.batch)[0])
    sizes = [rows] if "batch_stats" in state[0] or rows % 4 else [rows, rows // 4]
    tiles = (0 if jax.default_backend() == "gpu" else 256, 4096)
    for is_specialist in (False, True)[: 1 if isinstance(model, ResNet) else 2]:
        policies = CUDNN_POLICIES if is_specialist and tiles[0] == 0 else POLICIES
        for name, policy in policies.items():
            if is_specialist and policy == "dots_saveable":  # It keeps no more than the next here.
                continue
            switches = {"remat": True, "policy": policy} if policy else {}
            own = model.clone(tiles=tiles if is_specialist else None, **switches)
            for size in sizes:
                future = pool.submit(_compiler(peer.step_of(own, size), state, workload.batch))
                yield Peer(f"{name} ×{size}", is_specialist, future)


def _compiler(step: Any, state: Any, batch: Any) -> Callable[[], Any]:
    try:
        return peer.compiler_of(step, state, batch)
    except (NotImplementedError, RuntimeError, ValueError) as error:  # cuDNN refuses some cards.
        return functools.partial(_raise, error)


def _raise(error: Exception) -> None:
    raise error


@functools.partial(jax.jit, static_argnums=(0, 1))
def _array(shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """Varied values, as a chip that multiplies zeros draws less power and runs faster."""
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return jax.random.key(0)
    pattern = (jnp.arange(np.prod(shape, dtype=int)) % 997).reshape(shape)
    return (pattern / 5e4 if jnp.issubdtype(dtype, jnp.floating) else pattern).astype(dtype)


def seconds_of(compiled: Any, given: dict[str, Any]) -> float:
    """Times a step on a new state, as the device may have no room for two.

    The real arrays in the batch `given` are used as they are, and the others are made up.
    """
    state, batch = jax.tree.map(lambda x: _array(x.shape, x.dtype), compiled.args_info[0])
    batch |= {name: jnp.asarray(x) for name, x in given.items() if isinstance(x, np.ndarray)}
    state, _ = jax.block_until_ready(compiled(state, batch))
    start = time.perf_counter()
    for _ in range(STEPS):
        state, _ = compiled(state, batch)
    jax.block_until_ready(state)
    return (time.perf_counter() - start) / STEPS


def allocator(figure: str) -> int:
    return (jax.local_devices()[0].memory_stats() or {}).get(figure, 0)


def row_of(step: jaxckpt.TrainStep, peers: list[Peer], batch: dict[str, Any]) -> list[str]:
    before, plan = allocator("peak_bytes_in_use"), step.plan
    ready = [p for p in peers if not p.compiled.exception()]
    seconds_of(step.compiled, batch)
    real = allocator("peak_bytes_in_use")
    peaks = ["under an earlier peak" if real else "not reported", ""]
    peaks = [format_size(real), f"{real / plan.peak_bytes:.3f}"] if real > before else peaks

    fitting = [p for p in ready if peer.peak_of(p.compiled.result()) <= plan.max_memory_bytes]
    screened = sorted(fitting, key=lambda p: seconds_of(p.compiled.result(), batch))
    best = [next((p for p in screened if p.is_specialist == kind), None) for kind in (False, True)]
    steps = [step.compiled, *(p and p.compiled.result() for p in best)]
    rounds = [[seconds_of(s, batch) if s else np.nan for s in steps] for _ in range(ROUNDS)]
    ours, *others = np.median(rounds, axis=0)
    cells = [f"{ours * 1e3:.1f}"]
    for kind, found, seconds in zip((False, True), best, others, strict=True):
        missing = "none fits" if any(p.is_specialist == kind for p in ready) else "none"
        cells += [found.name, f"{ours / seconds:.2f}"] if found else [missing, ""]
    return [*cells, format_size(plan.peak_bytes), *peaks]


def rows_of(name: str, workload: Workload, tune: float) -> Iterator[list[str] | str]:
    """The table's rows, and remarks."""
    variables = jax.eval_shape(workload.model.init, jax.random.key(0), workload.batch)
    state = variables, jax.eval_shape(peer.OPTIMIZER.init, variables["params"])
    resident = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state))
    memory = workload.memory or 0.95 * allocator("bytes_limit")
    problem = loss_of(workload.model), peer.OPTIMIZER, variables, workload.batch
    with concurrent.futures.ThreadPoolExecutor() as pool:
        peers = list(peers_of(workload, state, pool))
        for budget in (int(min(resident + s * (memory - resident), memory)) for s in SHARES):
            try:
                config = jaxckpt.MemoryConfig(budget)
                step = jaxckpt.make_train_step(*problem, memory=config, tune=tune)
            except jaxckpt.BudgetError as error:
                yield [name, format_size(budget), f"needs {format_size(error.minimum_bytes)}"]
            else:
                yield [name, format_size(budget), *row_of(step, peers, workload.batch)]
    for p in peers:
        if error := p.compiled.exception():
            who = "the specialist's" if p.is_specialist else "baseline"
            yield f"{name}: {who} {p.name} did not compile: {str(error).strip()[:120]!r}"


def description(side: int) -> Iterator[str]:
    """The device, and its rates beside those in `jaxckpt/devices/rates.py`."""
    device = jax.local_devices()[0]
    assumed = hardware_of(device)
    yield f"{device.device_kind}, JAX {jax.__version__}. Rates, measured ÷ assumed:"

    def rate(fn: Callable[[jax.Array], jax.Array], dtype: Any, work: float) -> float:
        x, run, times = _array((side, side), dtype), jax.jit(fn), []
        for _ in range(4):
            start = time.perf_counter()
            for _ in range(10):
                result = run(x)
            jax.block_until_ready(result)
            times.append(time.perf_counter() - start)
        return 10 * work / min(times)

    for field, found in {
        "flops": rate(lambda x: x @ x, jnp.float32, 2 * side**3),
        "half_flops": rate(lambda x: x @ x, assumed.half, 2 * side**3),
        "bandwidth": rate(lambda x: x + 1, jnp.float32, 8 * side**2),
    }.items():
        yield f"- {field}: {found:.2g} ÷ {getattr(assumed, field):.2g}"
