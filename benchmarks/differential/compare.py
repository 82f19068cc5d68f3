"""Runs one random step at its least budget and a middle one, and judges it against `jax.jit`."""

import functools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxckpt
from benchmarks.differential.grammar import BATCHES, IGNORED, OPTIMIZERS, Step

# The error that counts as rounding in float32, relative to an array's norm.
ROUNDING = 1e-3


class Results(NamedTuple):
    """`moves` are the changes of the weights, and the optimizer's state."""

    value: np.ndarray
    moves: list[np.ndarray]
    aux: list[np.ndarray]

    @property
    def leaves(self) -> list[np.ndarray]:
        return [self.value, *self.moves, *self.aux]

    @property
    def health(self) -> tuple[bool, bool]:
        """Whether the loss is finite, and whether the update is."""
        return _is_finite(self.value), _is_finite(*self.moves)


class Start(NamedTuple):
    """The weights and the optimizer's state before the step with this number, counted from 0."""

    w: Any
    state: Any
    number: int


class Outcome(NamedTuple):
    """`faults` say how the step differed, and `rewrites` which ones either plan used."""

    faults: list[str]
    rewrites: set[str]


# From a batch to the results of a step on it.
Run = Callable[[Any], Results]


class Plain:
    """A step under `jax.jit`, which is compiled once and can start from any state."""

    def __init__(self, step: Step, dtype: str) -> None:
        self._step = step
        args = arguments(step, step.batch(*BATCHES[0]))
        self._compiled = jax.jit(step.function(jax, dtype)).lower(*args).compile()
        memory: Any = self._compiled.memory_analysis()
        self.peak = memory.argument_size_in_bytes + memory.temp_size_in_bytes

    def __call__(self, batch: Any, start: Start | None = None) -> Results:
        args = arguments(self._step, batch, start)
        return results_of(args[0], *self._compiled(*args))


class Judge:
    """Compares a planned step with the plain one, and in half precision with float32 too."""

    def __init__(self, step: Step) -> None:
        self._step, self._plain = step, Plain(step, step.dtype)
        self._wide = Plain(step, "float32") if step.dtype != "float32" else None
        self.plain_peak = self._plain.peak

    def faults(
        self, run: Run, batches: Sequence[tuple[str, float]], start: Start | None = None
    ) -> Iterator[str]:
        """Says how `run` differs on these paddings and fillers. By default it is the first step."""
        for padding, filler in batches:
            batch = self._step.batch(padding, filler)
            ours = run(batch)
            # A NaN that a mask hides may vanish, if all is then finite and right.
            if all(ours.health) and not all(self._plain(batch, start).health):
                batch = self._step.batch(padding, 0.5)
                ours = ours._replace(aux=run(batch).aux)
            wide = self._wide(batch, start) if self._wide else None
            found = differences(ours, self._plain(batch, start), wide)
            yield from (f"with {padding} padding of {filler}: {x}" for x in found)


def outcome_of(step: Step) -> Outcome:
    judge = Judge(step)
    try:
        least = _planned(step, 1)[1].peak_bytes
    except jaxckpt.BudgetError as error:
        least = error.minimum_bytes
    faults, rewrites = [], set()
    for budget in (least, int(np.sqrt(least * max(least, judge.plain_peak)))):
        run, plan = _planned(step, budget)
        rewrites.update(rewrites_in(plan))
        faults += [f"a peak of {plan.peak_bytes} in {budget}"] * (plan.peak_bytes > budget)
        faults += (f"in {budget}, {fault}" for fault in judge.faults(run, BATCHES))
    return Outcome(faults, rewrites)


def differences(ours: Results, plain: Results, wide: Results | None) -> Iterator[str]:
    """Compares with the plain step. In half precision, `wide` is the same in float32."""
    if ours.health != plain.health:
        yield f"a finite loss and update: {ours.health}, and under jax.jit {plain.health}"
        return
    largest = max((np.linalg.norm(x) for x in plain.moves if _is_finite(x)), default=0)
    for i, (got, want) in enumerate(zip(ours.leaves, plain.leaves, strict=True)):
        is_move = 0 < i <= len(plain.moves)
        if is_move and not _is_finite(*plain.moves):
            continue
        if not np.array_equal(np.isfinite(got), np.isfinite(want)):
            yield f"result {i} is finite in other places"
            continue
        true = wide.leaves[i] if wide else want
        got, want, true = (np.where(np.isfinite(want + true), x, 0) for x in (got, want, true))
        norm = np.linalg.norm(true)
        # A change of a weight is known only to that weight's own last digit.
        allowed = ROUNDING * norm + (1e-5 * largest + 2e-7 * np.sqrt(got.size)) * is_move + 1e-7
        if wide:  # The errors of a few numbers are down to luck, so they may have one rounding.
            allowed += 2 * np.linalg.norm(want - true) + 2**-8 * norm * (got.size < 64)
        if not (error := np.linalg.norm(got - true)) <= allowed:
            yield f"result {i} of norm {norm:.3g} is off by {error:.3g}, above {allowed:.3g}"


def _is_finite(*arrays: np.ndarray) -> bool:
    return all(np.isfinite(x).all() for x in arrays)


def arguments(step: Step, batch: Any, start: Start | None = None) -> tuple[Any, Any, Any, Any]:
    """Returns the weights, the optimizer's state, the batch and the key of a step."""
    w, state, number = start or Start(w := step.weights(), OPTIMIZERS[step.optimizer].init(w), 0)
    places: tuple[Any, Any] = (None, None)
    if step.devices > 1:
        mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,), devices=jax.devices()[:2])
        places = NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec("data"))
    w, state = jax.device_put((w, state), places[0])
    return w, state, jax.device_put(batch, places[1]), step.key(number)


def results_of(before: Any, w: Any, state: Any, value: Any, aux: Any) -> Results:
    """Fetches the results of a step that started from the weights `before`."""
    before, w, state, value, aux = jax.tree.map(
        functools.partial(np.asarray, dtype=float), (before, w, state, value, aux)
    )
    moves = jax.tree.leaves(jax.tree.map(np.subtract, w, before))
    return Results(
        value, moves + [x for x in jax.tree.leaves(state) if x.ndim], jax.tree.leaves(aux)
    )


def train_step_of(step: Step, w: Any, batch: Any, budget: int, **options: Any) -> Any:
    """Plans the step with `make_train_step`."""

    def loss_fn(w: Any, batch: Any, key: jax.Array) -> jaxckpt.Loss:
        value, aux = step.loss(w, batch, key, step.dtype, jax.grad)
        # A batch of weight 0 is left out by design, which `jax.jit` knows nothing of.
        return jaxckpt.Loss(value, jax.numpy.maximum((batch["labels"] != IGNORED).sum(), 1), aux)

    optimizer, memory = OPTIMIZERS[step.optimizer], jaxckpt.MemoryConfig(budget)
    return jaxckpt.make_train_step(loss_fn, optimizer, w, batch, memory=memory, **options)


def _planned(step: Step, budget: int) -> tuple[Run, jaxckpt.TrainPlan]:
    args, before = arguments(step, step.batch(*BATCHES[0])), step.weights()
    if step.door == "jit":
        jitted = jaxckpt.jit(
            step.function(jaxckpt, step.dtype), memory=budget, donate_argnums=(0, 1)
        )
        plan = jitted.plan_for(*args)
        return lambda batch: results_of(before, *jitted(*arguments(step, batch))), plan

    train = train_step_of(step, args[0], args[2], budget)

    def run(batch: Any) -> Results:
        w, _, batch, _ = arguments(step, batch)
        after, metrics = train(train.init(w, jax.random.key(step.seed)), batch)
        return results_of(before, after.model, after.opt_state, metrics["loss"], metrics["aux"])

    return run, train.plan


def rewrites_in(plan: jaxckpt.TrainPlan) -> Iterator[str]:
    yield from (region.method for region in plan.tiled)
    if plan.settings.gradient_accumulation > 1:
        notes = " ".join(plan.notes)
        yield "tiles of rows, in two passes" if "two passes" in notes else "tiles of rows"
        yield from ["replicas apart"] * ("once a step" in notes)
    data = json.loads(plan.to_json())
    if any(entry["schedule"] for part in data["gradients"] for entry in part["remat"]):
        yield "recomputation"
    if plan.update_passes:
        yield "update inside the backward pass"
