"""A training step before planning: its traces at each microbatch size, and how to compile one."""

import copy
import dataclasses
import functools
import logging
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxckpt import checks
from jaxckpt.accumulation.batches import batch_length
from jaxckpt.accumulation.loop import BatchResult, run_microbatches
from jaxckpt.accumulation.objective import Summary, make_objective, summarize
from jaxckpt.cost.chain import Gradients
from jaxckpt.devices import agreement
from jaxckpt.devices.placement import Placement
from jaxckpt.devices.rates import hardware_of
from jaxckpt.devices.shardings import axes_of, constrain_like, following, tree_bytes, without
from jaxckpt.devices.targets import find_target
from jaxckpt.errors import ConfigError, JaxckptError
from jaxckpt.ir.program import Program, Split, byte_size, read, trace
from jaxckpt.ir.recipe import Recipe
from jaxckpt.ir.sharding import divided, split_of
from jaxckpt.models.calls import Call, trace_call
from jaxckpt.models.marks import marking
from jaxckpt.models.partition import Layout, refuse_optimizer_state, split_model
from jaxckpt.numerics.compression import saved_bytes
from jaxckpt.numerics.scaling import with_loss_scaling
from jaxckpt.recompute.analysis import Subject
from jaxckpt.recompute.layers import Selector
from jaxckpt.recompute.rebuild import Runner
from jaxckpt.rewrites.half.rewrite import left_in_single
from jaxckpt.training.arithmetic import Arithmetic
from jaxckpt.training.constants import compiler_counts_constants, constant_bytes
from jaxckpt.training.reduction import Reduction
from jaxckpt.training.replicas import Replicas
from jaxckpt.training.state import TrainState, assemble, divide, join
from jaxckpt.training.update import Updater

_EXACT = Arithmetic()

logger = logging.getLogger(__name__)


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
        target: Any = None,
        lazy: bool = True,
    ) -> None:
        checks.loss_function(loss_fn)
        self.length = batch_length(batch)
        layout, params, rest = split_model(model, wrt)
        refuse_optimizer_state(model, layout, wrt)
        self.arithmetic, self.optimizer = arithmetic, arithmetic.optimizer(optimizer)
        self.donate, self.return_gradients, self._selectors = donate, return_gradients, selectors
        target = None if target is None else find_target(target)
        self.placement = Placement.of(params, rest, batch, target=target)
        self.hardware = hardware_of(self.placement.device)
        self.params, self.rest = self.placement.abstract((params, rest))
        self.batch = self.placement.abstract(batch, is_batch=True)
        self.key = self.placement.abstract(jax.eval_shape(jax.random.key, 0))
        self._loss_fn, self._lazy = loss_fn, lazy
        self._given_bytes = self.placement.bytes_in((params, rest, batch))
        self._bind(layout)

    def _bind(self, layout: Layout) -> None:
        self.layout, self.description = layout, layout.description
        self.updater = Updater(self.optimizer, layout)
        self.state = self._abstract_state()
        self.reduction = Reduction(
            self.placement, self.params, self.batch, self._lazy, self._obstacle
        )

        def marked(model: Any, batch: Any, key: Any) -> Any:
            with marking(((model,), {})):
                return self._loss_fn(model, batch, key)

        self._objective = make_objective(marked, layout)
        self._calls: dict[int, Call] = {}
        self._subjects: dict[tuple[int, bool], Subject] = {}

    def with_layout(self, layout: Layout) -> "Problem":
        """The same step for a model with another static part."""
        other = copy.copy(self)
        for name in ("summary", "unsplittable", "resident_bytes", "_update_waits_for_all"):
            vars(other).pop(name, None)
        other._bind(layout)
        return other

    def same_as(self, other: "Problem") -> bool:
        """Whether both losses have the very same results and gradients."""

        def differentiated(problem: Problem) -> Program:
            fn = jax.value_and_grad(problem._running({self.length: ()}), has_aux=True)
            with self.placement.context():
                return trace(lambda *args: jax.tree.leaves(fn(*args)), *self._args, expand=True)

        return self.summary == other.summary and differentiated(self).same_as(differentiated(other))

    @property
    def given_bytes(self) -> int:
        """The caller's arrays that are on the device already, and are part of the step's peak."""
        constants = self.call(self.length).program.constants()
        return self._given_bytes + self.placement.bytes_in(constants) * compiler_counts_constants()

    def fixed_bytes(self, rows: int) -> int:
        return self.resident_bytes + constant_bytes(self.call(rows).program)

    def notes(self, rows: int) -> list[str]:
        return left_in_single(self.call(rows).program) if self.arithmetic.precision else []

    @property
    def may_gain_from_half(self) -> bool:
        """A CPU widens half-precision operands before it computes."""
        return self.hardware.platform != "cpu" and self.arithmetic.precision is None

    def in_half(self) -> "Problem":
        """The same step in the half precision that the device is quick in."""
        other = copy.copy(self)
        other.arithmetic = dataclasses.replace(self.arithmetic, precision=self.hardware.half)
        if other.arithmetic.scales_loss:
            other.optimizer = with_loss_scaling(self.optimizer)
            return other.with_layout(self.layout)
        other._calls, other._subjects = {}, {}
        return other

    @functools.cached_property
    def summary(self) -> Summary:
        whole = self._running({self.length: ()})
        with self.placement.context():
            return summarize(whole, *self._args)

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
        key = (rows, accumulating)
        if key not in self._subjects:
            program = self._divided(rows)
            trained = program.inputs[: len(jax.tree.leaves(self.params))]
            tapped = [trained[i] for i in self._stacked([rows])] if accumulating else []
            subject = Subject(program, self.hardware, self._selectors, trained, gradients, tapped)
            self._subjects[key] = subject
        return self._subjects[key]

    def call(self, rows: int) -> Call:
        """The loss on a microbatch of `rows`, or on a replica's share if they accumulate apart."""
        if rows not in self._calls:
            self._calls[rows] = self._trace(rows, self._replicas_at(rows))
        return self._calls[rows]

    def initial_state(self, params: Any, rest: Any, key: Any) -> TrainState:
        opt_state = self.updater.init(params)
        children = (jnp.zeros((), jnp.int32), join(self.layout, params, rest), opt_state, key)
        return assemble(self.layout, children)

    def lower(
        self, decision: Decision, *, to_run: bool
    ) -> tuple[Callable[[], jax.stages.Compiled], int]:
        """What compiles the step, and the bytes of the arrays that it closes over."""
        arithmetic, differentiate = self.arithmetic, self._differentiator(decision)

        def train_step(state: TrainState, batch: Any) -> tuple[TrainState, dict[str, Any]]:
            params, rest = divide(self.layout, state._arrays)
            key = jax.random.fold_in(state.key, state.step)

            def evaluate(params: Any) -> tuple[jax.Array, Any]:
                result = differentiate((params, rest, batch, key), state.opt_state)
                return result.value, arithmetic.unscaled(result.grads, state.opt_state)

            result = differentiate((params, rest, batch, key), state.opt_state)
            grads = arithmetic.unscaled(result.grads, state.opt_state)
            params, opt_state = self.updater(
                result.grads, state.opt_state, params, result.value, result.weight, grads, evaluate
            )
            metrics = {"loss": result.value} | arithmetic.metrics(opt_state)
            if self.summary.weighted:
                metrics["weight"] = result.weight
            if result.aux is not None:
                metrics["aux"] = result.aux
            if self.return_gradients:
                metrics["gradients"] = self.layout.gradients(grads)
            rest = arithmetic.model_state(rest, result.rest, opt_state)
            children = (state.step + 1, join(self.layout, params, rest), opt_state, state.key)
            return assemble(self.layout, children), metrics

        jitted = jax.jit(
            train_step,
            out_shardings=(jax.tree.map(lambda x: x.sharding, self.state), None),
            donate_argnums=(0,) if self.donate else (),
            keep_unused=True,
        )
        if to_run:
            agreement.gather(self.placement, self._identity(decision))
        try:
            with self.placement.context():
                traced = jitted.trace(self.state, self.batch)
                lowered = traced.lower()
        except ValueError as error:
            if "incompatible devices" not in str(error):
                raise
            raise ConfigError(
                "The loss names devices or holds arrays that the step is not compiled for. Give "
                "its constraints as bare PartitionSpecs, or on the mesh of the model and the batch."
            ) from error
        program = read(traced.jaxpr)
        options = self.placement.compiler_options(to_run=to_run)
        return functools.partial(lowered.compile, options), constant_bytes(program)

    @functools.cached_property
    def resident_bytes(self) -> int:
        """The step's arguments and results on one device, which no plan changes."""
        state = tree_bytes(self.state) * (1 if self.donate else 2)
        returned = tree_bytes(self.params) if self.return_gradients else 0
        aux = sum(
            byte_size(x) // (self.reduction.shards if x.shape[:1] == (self.length,) else 1)
            for x in jax.tree.leaves(self.summary.aux)
        )
        return state + tree_bytes(self.batch) + returned + aux

    @property
    def compressible_bytes(self) -> int:
        """What 8-bit moments would save."""
        with self.placement.context():
            saved = saved_bytes(self.optimizer, self.updater.native(self.params))
        whole = sum(map(byte_size, jax.tree.leaves(self.params)))
        return saved * tree_bytes(self.params) // max(whole, 1) * (1 if self.donate else 2)

    @functools.cached_property
    def accumulator_bytes(self) -> int:
        return tree_bytes(self.reduction.accumulator)

    @property
    def _args(self) -> tuple[Any, ...]:
        return self.params, self.rest, self.batch, self.key

    def _abstract_state(self) -> TrainState:
        with self.placement.context():
            state = jax.eval_shape(self.initial_state, self.params, self.rest, self.key)
            _, opt_state = jax.eval_shape(
                self.updater.rehearse, self.params, state.opt_state, self.params
            )
        count = self.placement.abstract(jax.ShapeDtypeStruct((), jnp.int32))
        model = join(self.layout, self.params, self.rest)
        children = (count, model, following(opt_state, self.params), self.key)
        return assemble(self.layout, children)

    def _replicas_at(self, rows: int) -> Replicas | None:
        return self.reduction.replicas if rows < self.length else None

    def _divided(self, rows: int) -> Program:
        """The trace, with the shardings that follow from those of the arguments."""
        program, replicas = self.call(rows).program, self._replicas_at(rows)
        if self.placement.mesh is None:
            return program
        known: dict[int, Split] = {}
        for position, part in enumerate(self._args):
            for x in jax.tree.leaves(part):
                spec = without(x.sharding.spec, replicas.axes if replicas else ())
                leading = axes_of(x)[0] if position == 2 and x.shape else ()
                known[program.inputs[len(known)]] = split_of(
                    x.sharding.update(spec=spec), x.ndim, leading
                )
        return divided(program, known)

    def _trace(self, rows: int, replicas: Replicas | None) -> Call:
        def resized(x: Any) -> Any:
            share = rows // replicas.count if replicas else rows
            return x.update(shape=(share, *x.shape[1:])) if x.shape else x

        objective = self.arithmetic.objective(self._objective)
        args = (self.params, self.rest, jax.tree.map(resized, self.batch), self.key)
        try:
            with self.placement.context():
                return (
                    replicas.trace(objective, args) if replicas else trace_call(objective, args, {})
                )
        except NameError as error:
            if "unbound axis name" not in str(error):
                raise
            raise ConfigError(
                f"The loss uses a named axis outside any map over it: {error} The step maps over "
                "no axis, as it shards under jit, where a mean covers the whole batch. Leave "
                "axis_name out of BatchNorm and the like, or call them inside jax.vmap(axis_name=)."
            ) from error

    def _obstacle(self, replicas: Replicas) -> str:
        if self.unsplittable:
            return self.unsplittable
        if replicas.are_mapped_in(self.call(self.length).program):
            return "the loss has a shard_map over them"
        size, summary = self.reduction.shards, self.summary

        def rehearse(*args: Any) -> Any:
            def objective(*args: Any) -> Any:
                return call.finish(Runner(call.program)(jax.tree.leaves(args), ()))

            return replicas.run(objective, args, self._args, microbatch_size=size, summary=summary)

        try:
            call = self._trace(size, replicas)
            with self.placement.context():
                jax.eval_shape(rehearse, *self._args)
        except JaxckptError:
            raise
        except Exception:  # JAX refuses with errors of many types, some of them private.
            logger.debug("The replicas cannot run the loss apart.", exc_info=True)
            return "the loss ties its arrays to the whole mesh"
        return ""

    def _differentiator(self, decision: Decision) -> Callable[[Any, Any], BatchResult]:
        """A function of `(params, rest, batch, key)` and the optimizer's state."""
        replicas = self._replicas_at(decision.size)
        running = self._running(decision.recipes, replicas.count if replicas else 1)
        options: dict[str, Any] = {"microbatch_size": decision.size, "summary": self.summary}
        options["stacked"] = self._stacked(decision.recipes)
        place = functools.partial(constrain_like, like=self.reduction.accumulator)

        def spanning(params: Any, rest: Any, batch: Any, *others: Any) -> Any:
            # The constraint on the parameters also holds their gradients.
            params, batch = constrain_like((params, batch), (self.params, self.batch))
            return running(params, rest, batch, *others)

        def differentiate(args: Any, opt_state: Any) -> BatchResult:
            objective = self.arithmetic.scaled(running if replicas else spanning, opt_state)
            if replicas:
                return replicas.run(objective, args, self._args, **options)
            result = run_microbatches(objective, *args, place=place, **options)
            return result._replace(grads=constrain_like(result.grads, self.params))

        return differentiate

    def _identity(self, decision: Decision) -> str:
        """Text that is equal in processes which are about to compile the same step."""
        traces = [self.call(rows).program.fingerprint for rows in decision.recipes]
        arrays = [(x.shape, x.dtype, axes_of(x)) for x in jax.tree.leaves((self.state, self.batch))]
        options = (self.arithmetic, self.donate, self.return_gradients, self.reduction.lazy)
        return re.sub(r" at 0x\w+", "", repr((decision, traces, arrays, options)))

    def _running(self, recipes: Mapping[int, Recipe], replicas: int = 1) -> Callable[..., Any]:
        """The objective, run from its trace with a recipe."""
        calls = {rows: self.call(rows) for rows in recipes}
        stacked = self._stacked(recipes)

        def objective(params: Any, rest: Any, batch: Any, key: Any, *sinks: Any) -> Any:
            rows = batch_length(batch) * replicas
            call, arrays = calls[rows], jax.tree.leaves((params, rest, batch, key))
            runner = Runner(call.program, eager=self.placement.device.platform == "cpu")
            tapped = {call.program.inputs[i]: sink for i, sink in zip(stacked, sinks, strict=False)}
            results, count = runner(arrays, recipes[rows], sinks=tapped), len(call.program.outputs)
            value, extras = call.finish(results[:count])
            return value, dataclasses.replace(extras, sinks=tuple(results[count:]))

        return objective

    def _stacked(self, sizes: Iterable[int]) -> list[int]:
        """The parameters whose gradients a scan can add to the accumulator a layer at a time."""
        programs = [self.call(rows).program for rows in sizes]
        pairs = zip(*map(jax.tree.leaves, (self.params, self.reduction.accumulator)), strict=True)
        return [
            i
            for i, (weight, total) in enumerate(pairs)
            if all(program.inputs[i] in program.only_scanned for program in programs)
            and axes_of(total) == axes_of(weight)
            and not axes_of(weight)[0]
        ]

    @functools.cached_property
    def _update_waits_for_all(self) -> bool:
        """Whether one weight's update reads the gradients of others, as global clipping does."""

        def updated(grads: Any, opt_state: Any, params: Any) -> list[Any]:
            return jax.tree.leaves(self.updater.rehearse(grads, opt_state, params)[0])[-1:]

        with self.placement.context():
            program = trace(updated, self.params, self.state.opt_state, self.params)
        gradients = program.inputs[: len(jax.tree.leaves(self.params))]
        return sum(v in program.last_use for v in gradients) > 1
