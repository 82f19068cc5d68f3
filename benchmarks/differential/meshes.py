"""Lets the planner shard a random step over a random mesh, and judges it against one device."""

import contextlib
import dataclasses
import random
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import jaxckpt
from benchmarks.differential import compare
from benchmarks.differential.compare import Judge, Outcome, Results, Start
from benchmarks.differential.grammar import BATCHES, OPTIMIZERS, Step

# These are drawn apart from the step's own choices, and the first two replace those.
CHOICES: dict[str, list[Any]] = {
    "rows": [1, 1, 1, 2, 2, 3, 4, 6, 8, 12],
    "length": [136, 136, 192, 192, 150],
    "mesh": ["one axis", "one axis", "2 by the rest", "the rest by 2"],
    "axis_types": ["Auto", "Auto", "Explicit"],
    "set_mesh": [False, False, True],
    "by_hand": ["nothing"] * 5 + ["rows", "tokens", "head", "weights"],
    "given": ["on one device", "as NumPy arrays", "where the plan wants them"],
    # In even shares of the plain step's peak. Where nothing fits, the least budget is taken.
    "budget": [0, 0.4, 0.4, 0.7, 1.2, 32],
}


def step_of(seed: int, **fixed: Any) -> Step:
    """Returns the seed's step, with one of each of this module's `CHOICES` too."""
    draw = random.Random(f"mesh {seed}")
    chosen = {name: draw.choice(options) for name, options in CHOICES.items()}
    return Step.of(seed, **chosen | fixed | {"devices": 1})


def mesh_of(step: Step) -> Mesh:
    count = jax.device_count()
    shapes = {"2 by the rest": (2, count // 2), "the rest by 2": (count // 2, 2)}
    shape = shapes.get(step.mesh, (count,))
    return jax.make_mesh(shape, ("x", "y")[: len(shape)], (AxisType[step.axis_types],) * len(shape))


def outcome_of(step: Step) -> Outcome:
    """Runs a step from `step_of`, at one budget only, since planning for a mesh is slow."""
    judge = Judge(step)
    try:
        sharded = _Sharded(step, max(1, int(step.budget * judge.plain_peak / jax.device_count())))
    except jaxckpt.BudgetError as error:
        sharded = _Sharded(step, error.minimum_bytes)
    rewrites = {*compare.rewrites_in(sharded.plan), *sharded.plan.sent_bytes}
    return Outcome(list(sharded.faults(judge)), rewrites)


@dataclasses.dataclass(frozen=True)
class _After:
    """What a call returns. `carried` is the state in the form in which the next call takes it."""

    carried: Any
    w: Any
    state: Any
    value: Any
    aux: Any

    def results(self, before: Any) -> Results:
        return compare.results_of(before, self.w, self.state, self.value, self.aux)

    def shardings(self) -> list[tuple[jax.sharding.Sharding, int]]:
        return [(x.sharding, x.ndim) for x in jax.tree.leaves((self.w, self.state))]


class _Sharded:
    """A step that is planned with `mesh=`, through `jit` or `make_train_step`."""

    def __init__(self, step: Step, budget: int) -> None:
        self._step, self._budget, self._mesh = step, budget, mesh_of(step)
        self._wanted: Any = None
        (w, state), batch = self._state(), self._batch(step.batch(*BATCHES[0]))
        with self._context():
            if step.door == "jit":
                function = step.function(jaxckpt, step.dtype)
                options = {"memory": budget, "mesh": self._mesh, "donate_argnums": (0, 1)}
                self._planned = jaxckpt.jit(function, **options)
                self.plan = self._planned.plan_for(w, state, batch, step.key(0))
                if step.given == "where the plan wants them":
                    self._wanted = self.plan.in_shardings
            else:
                self._planned = compare.train_step_of(step, w, batch, budget, mesh=self._mesh)
                self.plan = self._planned.plan

    def faults(self, judge: Judge) -> Iterator[str]:
        """Says how a first call differs, and a second that goes on from a first's results."""
        if self.plan.peak_bytes > self._budget:
            yield f"a peak of {self.plan.peak_bytes} in {self._budget}"
        before, usual = self._step.weights(), self._step.batch(*BATCHES[0])
        yield from judge.faults(lambda batch: self._call(batch).results(before), BATCHES)

        # The plain second step starts from our first's results, so that rounding does not compound.
        first = self._call(usual)
        start, places = Start(*jax.tree.map(np.array, (first.w, first.state)), 1), first.shardings()

        def second(batch: Any) -> Results:
            return self._call(batch, self._call(usual)).results(start.w)

        if all(first.results(before).health):
            yield from (f"second call, {x}" for x in judge.faults(second, BATCHES[:2], start))
        pairs = zip(places, self._call(usual, first).shardings(), strict=True)
        if not all(one.is_equivalent_to(other, ndim) for (one, ndim), (other, _) in pairs):
            yield "the second call leaves the state elsewhere than the first"
        if self._planned.plan is not self.plan:
            yield "a call was planned again"

    def _call(self, batch: Any, first: _After | None = None) -> _After:
        step, batch = self._step, self._batch(batch)
        carried = first.carried if first else self._state()
        with self._context():
            if step.door == "jit":
                w, state, value, aux = self._planned(*carried, batch, step.key(int(bool(first))))
                return _After((w, state), w, state, value, aux)
            if not first:
                carried = self._planned.init(carried[0], jax.random.key(step.seed))
            after, metrics = self._planned(carried, batch)
            return _After(after, after.model, after.opt_state, metrics["loss"], metrics["aux"])

    def _context(self) -> contextlib.AbstractContextManager[Any]:
        return jax.set_mesh(self._mesh) if self._step.set_mesh else contextlib.nullcontext()

    def _state(self) -> tuple[Any, Any]:
        """Returns new weights and optimizer state, placed as the user would give them."""
        w, by_hand = self._step.weights(), self._step.by_hand
        if by_hand == "head":
            w["out"] = self._sharded(w["out"], 0, self._mesh.axis_names[-1:])
        elif by_hand == "weights":
            w = jax.tree.map(lambda x: self._sharded(x, x.ndim - 2, self._mesh.axis_names), w)
        state = w, OPTIMIZERS[self._step.optimizer].init(w)
        return jax.device_put(state, self._wanted[:2]) if self._wanted else self._given(state)

    def _batch(self, batch: Any) -> Any:
        if (dim := {"rows": 0, "tokens": 1}.get(self._step.by_hand)) is not None:
            batch = jax.tree.map(lambda x: self._sharded(x, dim, self._mesh.axis_names[:1]), batch)
        return jax.device_put(batch, self._wanted[2]) if self._wanted else self._given(batch)

    def _sharded(self, x: np.ndarray, dim: int, names: tuple[str, ...]) -> Any:
        """Shards one dimension of an array by hand, if those mesh axes divide it."""
        if x.shape[dim] % np.prod([self._mesh.shape[name] for name in names]):
            return x
        return jax.device_put(x, NamedSharding(self._mesh, PartitionSpec(*[None] * dim, names)))

    def _given(self, tree: Any) -> Any:
        return tree if self._step.given == "as NumPy arrays" else jax.device_put(tree)
