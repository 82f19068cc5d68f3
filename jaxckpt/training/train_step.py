"""`TrainStep`: a compiled step, and the way to its first state."""

import dataclasses
import functools
import logging
import operator
import types
from collections.abc import Callable
from typing import Any, cast

import jax
import numpy as np

from jaxckpt import checks
from jaxckpt.devices.shardings import lies_like, moved_to, taken_to
from jaxckpt.errors import ConfigError
from jaxckpt.models.partition import Layout
from jaxckpt.models.paths import named_leaves, show
from jaxckpt.planning.planner import Planned
from jaxckpt.planning.shapes import ShapeCache, shapes_of
from jaxckpt.planning.tuning import is_real
from jaxckpt.report.train_plan import TrainPlan
from jaxckpt.sizes import format_size
from jaxckpt.training.arithmetic import OverflowWatch
from jaxckpt.training.start import abstract_model, first_state, made_in_place
from jaxckpt.training.state import TrainState, assemble, take_apart
from jaxckpt.training.written_step import WrittenStep
from jaxckpt.types import Batch, Model, OptState, PyTree, Value

logger = logging.getLogger("jaxckpt.planner")


class _StaticPart:
    """The plans for one static part of the model: the `first`, and one for each batch's shape."""

    def __init__(self, first: Planned) -> None:
        self.first, self.step = first, cast(WrittenStep, first.executable.plan.step)
        # A static object may be changed in place later, which only this description then shows.
        self.description = self.step.spec.layout.description
        self.shapes = ShapeCache[Planned]()
        self.shapes.add(first, {"batch": self.step.spec.batch})


class TrainStep:
    """A compiled training step, as `make_train_step` returns it.

    The model's static part, such as the flags that `eval()` sets, is that of the model given to
    `init` or `TrainState.replace`. For each new one the step is planned again, in the same budget.
    So it is for each new shape of the batch, such as a short last one.

    Attributes:
        compiled: The executable of `plan`, which takes `(state, batch)`.
    """

    def __init__(
        self, first: Planned, plan_again: Callable[[WrittenStep, Model, Batch], Planned]
    ) -> None:
        """`plan_again` plans another step, and if it tunes, does so on a model and a batch."""
        self._use(part := _StaticPart(first))
        self._plan_again, self._known = plan_again, [(self._spec.layout, part)]
        self._watch = OverflowWatch() if self._spec.arithmetic.scales_loss else None

    @property
    def plan(self) -> TrainPlan:
        """Where the memory goes, what is recomputed, and why.

        It is for the batch that the step was made with, and the latest static part.
        """
        return self._part.first.report()

    def init(
        self,
        model: Model,
        key: jax.Array,
        *,
        donate: bool = False,
        opt_state: OptState = None,
        step: int | jax.Array = 0,
    ) -> TrainState:
        """Returns the state before the first step.

        Args:
            model: If it is abstract, so is the state: a target to restore into, with shardings.
                If it is a function of no arguments that returns the model, each device makes only
                its own shards, so the model need not fit on one.
            key: The root of the steps' random keys.
            donate: Move the model's arrays into the state, after which `model` cannot be used.
                Otherwise they are copied, and yours are not part of the planned peak. An "auto"
                budget leaves room for them if it can.
            opt_state: The optimizer's state of a run in progress, as from a linen `TrainState` or
                an `nnx.Optimizer`. It is compressed if the step's is, and donated with the model.
            step: The number of steps that this run has taken.
        """
        count = checks.whole_number("step", np.asarray(step).tolist(), minimum=0)
        checks.flag("donate", donate)
        self._require_hardware()
        make = model if isinstance(model, types.FunctionType | functools.partial) else None
        make = None if isinstance(model, jax.tree_util.Partial) else make  # That one holds arrays.
        model = abstract_model(make) if make else model
        layout, params, rest = self._spec.layout.adopt(model)
        _check_like("model", (params, rest), (self._spec.params, self._spec.rest), skip=1)
        with jax.core.eval_context():  # Planning is no part of a caller's `jit` or `eval_shape`.
            self._switch_to(layout, model, None)
        if make:
            params, rest = made_in_place(self._part.step, make)
        if any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves((params, rest))):
            return jax.tree.map(lambda x: x, self._state)
        return first_state(
            self._part.step,
            self._on_host,
            params,
            rest,
            key,
            donate=donate or (make is not None and opt_state is None),
            earlier=opt_state,
            step=count,
        )

    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, dict[str, Any]]:
        """Takes one step. With `use_memory_pool`, the state passed in cannot be used again.

        Returns:
            The new state, and metrics: "loss"; "weight" and "aux" if the loss gave them;
            "gradients" with `return_gradients`; and under float16 "loss_scale" and "overflows",
            the number of steps in a row that were skipped.
        """
        self._require_hardware()
        if not isinstance(state, TrainState):
            raise ConfigError(
                f"step takes the TrainState from step.init, not a {type(state).__name__}."
            )
        if state._layout is not self._spec.layout:
            state = self._adopted(state, batch)
        if self._unconfirmed_peak:
            self._confirm_room(state, batch)
        shapes = self._part.shapes
        planned = (shapes.guess({"batch": batch}) if shapes.varying else None) or self._part.first
        try:
            state, metrics = self._run(planned, state, batch)
        except (TypeError, ValueError, RuntimeError) as error:
            like = self._reshaped(batch)
            self._diagnose(state, batch, like, error)
            if planned is not self._part.first or like is self._spec.batch:
                raise
            logger.info(
                "The batch has the shapes %s, so the step is planned again", shapes_of(like)
            )
            with jax.core.eval_context():
                step = WrittenStep(dataclasses.replace(self._spec, batch=like))
                self._spec.axes.length(like)  # This raises if the batch's arrays disagree.
                planned = self._plan_again(step, state.model, batch)
            shapes.add(planned, {"batch": like})
            state, metrics = self._run(planned, state, batch)
        if self._watch:
            self._watch.see(metrics["overflows"])
        return state, metrics

    def _run(self, planned: Planned, state: TrainState, batch: Batch) -> PyTree:
        """Calls a plan's executable. Where the planner shards, misplaced arrays move first."""
        step = cast(WrittenStep, planned.executable.plan.step)
        if step.placement.may_shard or step.layout.is_active:
            wanted = step.arguments(planned.executable.plan.on_host)
            if _is_shaped_like((state, batch), wanted):
                state, batch = (
                    _in_place(state, wanted[0], take=step.spec.donate),
                    _in_place(batch, wanted[1]),
                )
        return _compiled(planned)(state, batch)

    def _reshaped(self, batch: Batch) -> Batch:
        """Returns the planned abstract batch, resized like `batch` if only their sizes differ."""
        planned = self._spec.batch
        alike = operator.eq(*map(jax.tree.structure, (batch, planned)))
        ranks = (list(map(len, shapes_of(x))) for x in (batch, planned))
        if not alike or shapes_of(batch) == shapes_of(planned) or operator.ne(*ranks):
            return planned
        resized = jax.tree.map(lambda x, like: like.update(shape=np.shape(x)), batch, planned)
        return self._spec.placement.abstract(resized, is_batch=True)

    def _adopted(self, state: TrainState, batch: Batch) -> TrainState:
        """Converts a state that was changed, made by hand or made by another step to this one's."""
        model, is_planned = state.model, _is_shaped_like(batch, self._spec.batch)
        with jax.core.eval_context():
            self._switch_to(self._spec.layout.adopt(model)[0], model, batch if is_planned else None)
        count, arrays, opt_state, key = take_apart(state)[0]
        # An optimizer's state is shaped like the model, and so may hold its old static part.
        planned = self._state.opt_state
        _check_like("state.opt_state", opt_state, planned)
        opt_state = jax.tree.unflatten(jax.tree.structure(planned), jax.tree.leaves(opt_state))
        return assemble(self._spec.layout, (count, arrays, opt_state, key))

    def _switch_to(self, layout: Layout, model: Model, batch: Batch) -> None:
        """Makes the plans for this static part the current ones, and plans it if it is new."""
        alike = [pair for pair in self._known if pair[1].description == layout.description]
        found = next((part for known, part in alike if known == layout), None)
        if found is None:
            step = WrittenStep(dataclasses.replace(self._spec, layout=layout))
            # Two models from one constructor often differ in a closure that changes nothing.
            found = next((part for _, part in alike if part.step.has_same_loss(step)), None)
            if found is None:
                logger.info("The model's static part has changed, so the step is planned again")
                found = _StaticPart(self._plan_again(step, model, batch))
            self._known.append((layout, found))
        self._use(found)

    def _use(self, part: _StaticPart) -> None:
        executable = part.first.executable
        self._part, self._spec, self.compiled = part, part.step.given.spec, _compiled(part.first)
        # A step that fits only once the caller's model is freed is checked before its first run.
        self._unconfirmed_peak = executable.peak if part.first.budget.needs_model_freed else 0
        self._on_host = executable.plan.on_host
        self._state = part.step.arguments(self._on_host)[0]

    def _require_hardware(self) -> None:
        placement = self._spec.placement
        if not placement.attached:
            raise ConfigError(
                f"This step was compiled for {self.plan.device} devices that are not attached, so "
                "it can only be inspected. Make the step again on that hardware, with plan= and "
                "this plan's to_json() to spare the search."
            )

    def _confirm_room(self, state: TrainState, batch: Batch) -> None:
        """Raises before the first step if it would run out of memory and use up the state."""
        if not all(map(is_real, jax.tree.leaves((state, batch)))):
            return  # The call itself fails, and says why.
        # A model that was dropped is freed only when `init` has finished reading it.
        placement, arrays = self._spec.placement, jax.block_until_ready((state, batch))
        room = placement.memory_limit() + placement.bytes_in(arrays)
        room += self._part.step.closed_over_bytes()
        if room < self._unconfirmed_peak:
            raise ConfigError(
                f"The step needs {format_size(self._unconfirmed_peak)}, and the other arrays that "
                f"you hold leave {format_size(room)}. No step fits beside a second copy of the "
                "model: drop yours, or call step.init with donate=True."
            )
        self._unconfirmed_peak = 0

    def _diagnose(self, state: TrainState, batch: Batch, like: Batch, error: Exception) -> None:
        """Raises a clearer error than the call's own `error`, if the arguments show its cause."""
        leaves = jax.tree.leaves((state, batch))
        if any(isinstance(x, jax.core.Tracer) for x in leaves):
            raise ConfigError(
                "step is compiled already. Call it outside jit, scan and grad."
            ) from error
        if any(isinstance(x, jax.ShapeDtypeStruct) for x in leaves):
            raise ConfigError(
                "step needs real arrays. An abstract state only serves as a target to restore "
                "into: where there is no checkpoint yet, call step.init on a real model."
            ) from error
        if any(isinstance(x, jax.Array) and x.is_deleted() for x in leaves):
            raise ConfigError(
                "This state was used up by an earlier step. Go on from the state that the step "
                "returned, or set MemoryConfig(use_memory_pool=False) to keep old states."
            ) from error
        _check_like("batch", batch, like)
        _check_like("state", state, self._state)
        if self._spec.placement.may_shard:  # Nothing can lie in the wrong place.
            return
        _check_shardings("batch", batch, like)
        _check_shardings("state", state, self._state)


def _compiled(planned: Planned) -> jax.stages.Compiled:
    """Returns the executable of a plan that fitted."""
    assert planned.executable.compiled is not None
    return planned.executable.compiled


def _in_place(tree: PyTree, wanted: PyTree, *, take: bool = False) -> PyTree:
    """Moves the arrays that do not lie where `wanted` says. With `take`, it frees the originals."""

    def place(x: Value, like: Value) -> Value:
        if not is_real(x) or isinstance(x, jax.core.Tracer) or lies_like(x, like):
            return x
        with jax.set_mesh(None):
            return taken_to(x, like) if take else moved_to(x, like)

    return jax.tree.map(place, tree, wanted)


def _is_shaped_like(batch: Batch, planned: Batch) -> bool:
    alike = operator.eq(*map(jax.tree.structure, (batch, planned)))
    return alike and shapes_of(batch) == shapes_of(planned)


def _check_like(name: str, given: PyTree, planned: PyTree, skip: int = 0) -> None:
    """Raises if two trees differ in a shape or type. Paths are shown without `skip` first keys."""

    def types(tree: PyTree) -> dict[str, str]:
        leaves = named_leaves(jax.eval_shape(lambda x: x, tree))
        return {show(path[skip:]): f"{x.dtype}{list(x.shape)}" for path, x, _ in leaves}

    have, want = types(given), types(planned)
    for path in want | have:
        if have.get(path) != want.get(path):
            raise ConfigError(
                f"{name} has {have.get(path, 'nothing')} at {path}, but the step was planned for "
                f"{want.get(path, 'nothing')}. Pass a matching one, or make another step."
            )


def _check_shardings(name: str, given: PyTree, planned: PyTree) -> None:
    for (path, x, _), like in zip(named_leaves(given), jax.tree.leaves(planned), strict=True):
        if getattr(x, "committed", False) and not x.sharding.is_equivalent_to(
            like.sharding, x.ndim
        ):
            raise ConfigError(
                f"{name} has {x.sharding} at {show(path)}, but the step was planned for "
                f"{like.sharding}. Move it with jax.device_put, or make another step."
            )
