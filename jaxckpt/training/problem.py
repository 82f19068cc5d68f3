"""A training step before planning: its traces at each microbatch size, and how to compile one."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxckpt.accumulation.batches import batch_length
from jaxckpt.accumulation.loop import run_microbatches
from jaxckpt.accumulation.objective import Summary, make_objective, summarize
from jaxckpt.accumulation.partition import split_model
from jaxckpt.accumulation.paths import named_leaves, nest
from jaxckpt.activations.calls import Call, trace_call
from jaxckpt.activations.describe import Gradients
from jaxckpt.activations.hardware import drops_barriers, hardware_of
from jaxckpt.activations.layers import Selector
from jaxckpt.activations.modules import marking
from jaxckpt.activations.rebuild import Runner
from jaxckpt.activations.recipe import Recipe
from jaxckpt.activations.subject import Subject
from jaxckpt.errors import ConfigError
from jaxckpt.jaxprs import byte_size, trace
from jaxckpt.numerics.compression import saved_bytes
from jaxckpt.training.arithmetic import Arithmetic
from jaxckpt.training.placement import Placement
from jaxckpt.training.state import TrainState, divide, join

_EXACT = Arithmetic()


@dataclasses.dataclass(frozen=True)
class Decision:
    """A microbatch size, and a recipe for each size that occurs: a last one may be shorter."""

    size: int
    recipes: Mapping[int, Recipe]


class Problem:
    """Works on shapes alone: it keeps none of the caller's arrays, and allocates none."""

    def __init__(
        self,
        loss_fn: Callable[..., Any],
        optimizer: optax.GradientTransformation,
        model: Any,
        batch: Any,
        *,
        wrt: Any = None,
        selectors: tuple[Selector, ...] | None = None,
        donate: bool = True,
        return_gradients: bool = False,
        arithmetic: Arithmetic = _EXACT,
    ) -> None:
        if not callable(loss_fn):
            raise ConfigError(
                f"loss_fn must be a function of (model, batch, key), not {loss_fn!r}."
            )
        self.length = batch_length(batch)
        self.layout, params, rest = split_model(model, wrt)
        self.arithmetic, self.optimizer = arithmetic, arithmetic.optimizer(optimizer)
        self.donate, self.return_gradients, self._selectors = donate, return_gradients, selectors
        self.placement = Placement.of(params, rest, batch)
        self.hardware = hardware_of(self.placement.device)
        self.params, self.rest, self.batch = self.placement.abstract((params, rest, batch))
        self.key = self.placement.abstract(jax.eval_shape(jax.random.key, 0))
        self.state = self.placement.abstract(
            jax.eval_shape(self.initial_state, self.params, self.rest, self.key)
        )

        def marked(model: Any, batch: Any, key: Any) -> Any:
            with marking(((model,), {})):
                return loss_fn(model, batch, key)

        self._objective = make_objective(marked, self.layout)
        self._calls: dict[int, Call] = {}
        self._subjects: dict[tuple[int, Gradients], Subject] = {}

    @property
    def may_gain_from_half(self) -> bool:
        """A CPU widens half-precision operands before it computes."""
        return self.hardware.platform != "cpu" and self.arithmetic.precision is None

    def in_bfloat16(self) -> "Problem":
        """The same step in bfloat16, which needs no other state."""
        other = copy.copy(self)
        other.arithmetic = dataclasses.replace(self.arithmetic, precision="bfloat16")
        other._calls, other._subjects = {}, {}
        return other

    @functools.cached_property
    def summary(self) -> Summary:
        whole = self._running({self.length: ()})
        return summarize(whole, self.params, self.rest, self.batch, self.key)

    @functools.cached_property
    def unsplittable(self) -> str:
        """Why splitting the batch would change the result, or nothing if it would not."""
        if self.summary.statistics:
            return f"the model updates statistics of the batch ({self.summary.statistics[0]})"
        if not self.summary.weighted:
            return "the loss declares no weight"
        return ""

    def subject(self, rows: int, *, accumulating: bool) -> Subject:
        held = not accumulating and self._update_waits_for_all
        gradients: Gradients = "held" if held else "consumed"
        if self.return_gradients and not accumulating:
            gradients = "results"
        if (rows, gradients) not in self._subjects:
            program = self.call(rows).program
            trained = program.inputs[: len(jax.tree.leaves(self.params))]
            subject = Subject(program, self.hardware, self._selectors, trained, gradients)
            self._subjects[rows, gradients] = subject
        return self._subjects[rows, gradients]

    def call(self, rows: int) -> Call:
        if rows not in self._calls:

            def resized(x: Any) -> Any:
                return x.update(shape=(rows, *x.shape[1:])) if x.shape else x

            args = (self.params, self.rest, jax.tree.map(resized, self.batch), self.key)
            self._calls[rows] = trace_call(self.arithmetic.objective(self._objective), args, {})
        return self._calls[rows]

    def initial_state(self, params: Any, rest: Any, key: Any) -> TrainState:
        opt_state = self.optimizer.init(self._native(params))
        # An optimizer may widen its state in the first update. A compiled step needs one type.
        _, after = jax.eval_shape(self._update, params, opt_state, params, jnp.zeros(()))
        opt_state = jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), opt_state, after)
        children = (jnp.zeros((), jnp.int32), join(self.layout, params, rest), opt_state, key)
        return TrainState.tree_unflatten(self.layout, children)

    def compile(self, decision: Decision) -> jax.stages.Compiled:
        objective, arithmetic = self._running(decision.recipes), self.arithmetic

        def train_step(state: TrainState, batch: Any) -> tuple[TrainState, dict[str, Any]]:
            params, rest = divide(self.layout, state._arrays)
            key = jax.random.fold_in(state.key, state.step)
            result = run_microbatches(
                arithmetic.scaled(objective, state.opt_state),
                params,
                rest,
                batch,
                key,
                microbatch_size=decision.size,
                summary=self.summary,
            )
            params, opt_state = self._update(result.grads, state.opt_state, params, result.value)
            metrics = {"loss": result.value} | arithmetic.metrics(opt_state)
            if self.summary.weighted:
                metrics["weight"] = result.weight
            if result.aux is not None:
                metrics["aux"] = result.aux
            if self.return_gradients:
                grads = arithmetic.unscaled(result.grads, state.opt_state)
                metrics["gradients"] = self.layout.gradients(grads)
            rest = arithmetic.model_state(rest, result.rest, opt_state)
            children = (state.step + 1, join(self.layout, params, rest), opt_state, state.key)
            return TrainState.tree_unflatten(self.layout, children), metrics

        jitted = jax.jit(train_step, donate_argnums=(0,) if self.donate else (), keep_unused=True)
        keep_barriers: dict[str, Any] = {"xla_disable_hlo_passes": "cse_barrier_expander"}
        options = keep_barriers if drops_barriers(self.placement.device) else None
        return jitted.lower(self.state, self.batch).compile(options)

    @functools.cached_property
    def resident_bytes(self) -> int:
        """The step's arguments and results, which no plan changes."""
        state = tree_bytes(self.state) * (1 if self.donate else 2)
        returned = tree_bytes(self.params) if self.return_gradients else 0
        return state + tree_bytes(self.batch) + returned + tree_bytes(self.summary.aux)

    @property
    def compressible_bytes(self) -> int:
        """What 8-bit moments would save."""
        return saved_bytes(self.optimizer, self._native(self.params)) * (1 if self.donate else 2)

    @functools.cached_property
    def accumulator_bytes(self) -> int:
        return sum(x.size * max(x.dtype.itemsize, 4) for x in jax.tree.leaves(self.params))

    def _running(self, recipes: Mapping[int, Recipe]) -> Callable[..., Any]:
        """The objective, run from its trace with a recipe."""

        def objective(params: Any, rest: Any, batch: Any, key: Any) -> Any:
            rows = batch_length(batch)
            call, arrays = self.call(rows), jax.tree.leaves((params, rest, batch, key))
            return call.finish(Runner(call.program)(arrays, recipes[rows]))

        return objective

    def _native(self, params: Any) -> Any:
        """Trained arrays in the form that the user's optax masks and labels are written for."""
        return params if self.layout.kind == "nnx" else self.layout.gradients(params)

    def _update(self, grads: Any, opt_state: Any, params: Any, value: Any) -> tuple[Any, Any]:
        native = self._native(params)
        updates, opt_state = self.optimizer.update(
            self._native(grads), opt_state, native, value=value
        )
        updated = optax.apply_updates(native, updates)
        return nest((path, leaf) for path, leaf, _ in named_leaves(updated)), opt_state

    @functools.cached_property
    def _update_waits_for_all(self) -> bool:
        """Whether one weight's update reads the gradients of others, as global clipping does."""

        def updated(grads: Any, opt_state: Any, params: Any) -> list[Any]:
            return jax.tree.leaves(self._update(grads, opt_state, params, jnp.zeros(()))[0])[-1:]

        program = trace(updated, self.params, self.state.opt_state, self.params)
        gradients = program.inputs[: len(jax.tree.leaves(self.params))]
        return sum(v in program.last_use for v in gradients) > 1


def tree_bytes(tree: Any) -> int:
    return sum(map(byte_size, jax.tree.leaves(tree)))
