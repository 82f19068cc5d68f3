"""The step that `make_train_step` writes, in the form that the planner takes."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import jax

from jaxckpt.accumulation.objective import Extras, Objective, Summary, make_objective, summarize
from jaxckpt.accumulation.sinks import Sink
from jaxckpt.devices.shardings import tree_bytes
from jaxckpt.errors import ConfigError
from jaxckpt.fallbacks import first_that_works
from jaxckpt.ir.evaluate import run
from jaxckpt.ir.identity import digest, same_results
from jaxckpt.ir.meshes import without_types
from jaxckpt.ir.program import Program, byte_size, read, trace
from jaxckpt.models.calls import Call, trace_call
from jaxckpt.models.marks import marking
from jaxckpt.models.paths import named_leaves
from jaxckpt.numerics.compression import saved_bytes
from jaxckpt.problem.gradient import Gradient
from jaxckpt.problem.layout import MeshLayout
from jaxckpt.problem.options import Shortfall
from jaxckpt.problem.runner import Runner
from jaxckpt.problem.spreading import laid_out, sharded_weights
from jaxckpt.problem.step import FixedMemory, Staged, Step, StepEdit, constant_bytes
from jaxckpt.problem.uses import HeldArray, Use
from jaxckpt.rewrites.step.marks import MarkedStep
from jaxckpt.sizes import format_size
from jaxckpt.training.function import on_user_mesh, step_function
from jaxckpt.training.microbatches import PinnedMicrobatches
from jaxckpt.training.spec import StepSpec
from jaxckpt.training.state import TrainState
from jaxckpt.types import Arrays, Batch, Key, Model, PyTree, Value


class WrittenStep(Step):
    """A function of `(state, batch)` with one gradient, which a `StepSpec` describes.

    Attributes:
        given: The step as the user sharded it, of which this one may be another layout.
    """

    makes_state = True

    def __init__(self, spec: StepSpec, given: "WrittenStep | None" = None) -> None:
        super().__init__()
        self.given = given or self
        self.spec, self.placement, self.layers = spec, spec.placement, spec.layers
        self.given_bytes, self.held_bytes = spec.given_bytes, spec.held_bytes
        self.donates_state, self.returns_gradients = spec.donate, spec.return_gradients
        self._microbatches = functools.cache(self._pinned)
        trained, rest = (len(jax.tree.leaves(part)) for part in spec.args[:2])
        self.gradient = Gradient(
            name="the loss",
            trace=self._trace_loss,
            inputs=jax.tree.leaves(spec.args),
            trained=trained,
            weights=trained + rest,
            batch_axes=(*[None] * (trained + rest), *spec.axes.dims, None),
            placement=spec.placement,
            precision=spec.arithmetic.precision,
            lazy_reduction=spec.lazy,
        )
        self.arguments = functools.cache(self._arguments)
        self._calls: list[Call] = given._calls if given else []

    @property
    def gradients(self) -> list[Gradient]:  # type: ignore[override]
        return [self.gradient]

    @property
    def traceable(self) -> "WrittenStep":
        """The step with nothing more sharded, on an automatic mesh if the planner may shard."""
        return cast(WrittenStep, self.laid_out(MeshLayout())) if self.placement.may_shard else self

    def _arguments(self, on_host: tuple[int, ...]) -> tuple[TrainState, Batch]:
        """Returns the abstract state and batch, as the compiled step takes them."""
        return self.placement.outside((self.spec.state_with(on_host), self.spec.batch))

    def identity(self) -> object:
        step, spec = self.traceable, self.spec
        marked = cast(MarkedStep, step.marked(step.gradient))
        settings = spec.layers, spec.donate, spec.return_gradients
        return digest(marked.program), step.gradient.identity(), settings

    def in_shardings(self, on_host: Sequence[int]) -> PyTree:
        return jax.tree.map(lambda x: x.sharding, self.arguments(tuple(on_host)))

    @functools.cached_property
    def summary(self) -> Summary:
        """What the loss gives besides its value."""
        objective = self.objective(Runner.plain(self.gradient).forward)
        with self.placement.context():
            return summarize(objective, *self.spec.args)

    def objective(self, forward: Callable[..., list[Value]], replicas: int = 1) -> Objective:
        """Wraps a `Runner.forward` as a function of the model's pytrees and one replica's batch."""

        def objective(
            params: Arrays, rest: Arrays, batch: Batch, key: Key, *sinks: Sink
        ) -> tuple[jax.Array, Extras]:
            rows = self.spec.axes.length(batch) * replicas
            results = forward(rows, jax.tree.leaves((params, rest, batch, key)), sinks)
            count = len(results) - len(sinks)
            value, extras = self.unflatten(results[:count])
            return value, dataclasses.replace(extras, sinks=tuple(results[count:]))

        return objective

    def unflatten(self, outputs: Sequence[Value]) -> tuple[jax.Array, Extras]:
        """Turns the outputs of the loss's program into its value and all else that it gave."""
        return self._calls[0].finish(outputs)

    def has_same_loss(self, other: "WrittenStep") -> bool:
        """Tells whether both steps' losses have the very same results and gradients."""

        def differentiated(step: WrittenStep) -> Program:
            fn = jax.value_and_grad(
                step.objective(Runner.plain(step.gradient).forward), has_aux=True
            )
            with step.placement.context():
                return trace(lambda *args: jax.tree.leaves(fn(*args)), *step.spec.args, expand=True)

        one, two = (x.given.traceable for x in (self, other))
        return one.summary == two.summary and same_results(*map(differentiated, (one, two)))

    def stage(
        self,
        runners: Sequence[Runner],
        edit: StepEdit | None,
        on_host: Sequence[int],
        **jit_options: Any,
    ) -> Staged:
        spec, arguments = self.spec, self.arguments(tuple(on_host))
        fn: Callable[..., Any] = self._function(runners[0])
        if edit:
            with self.placement.context():
                marked, results = self._traced(fn)
                program = edit(marked)

            def fn(*args: PyTree) -> PyTree:
                return results.unflatten(run(program, jax.tree.leaves(args)))

        with self.placement.as_given.context():
            jitted = jax.jit(
                on_user_mesh(fn, spec, self.gradient) if self.placement.user_mesh else fn,
                out_shardings=(self.in_shardings(on_host)[0], None),
                donate_argnums=(0,) if spec.donate else (),
                **jit_options,
            )
            traced = _on_own_devices(jitted.trace, *arguments)

        def compile() -> jax.stages.Compiled:
            with self.placement.as_given.context():
                return _on_own_devices(traced.lower).compile()

        return Staged(jitted, traced, compile)

    def optimizer_state(self, gradient: Gradient) -> Mapping[int, jax.ShapeDtypeStruct]:
        # The state's leaves are the count of steps, the model, the optimizer's state and the key.
        return dict(enumerate(jax.tree.leaves(self.spec.state.opt_state), 1 + gradient.weights))

    def microbatches(self, gradient: Gradient) -> PinnedMicrobatches:
        return self._microbatches(gradient)

    def held_arrays(self, on_host: Sequence[int]) -> list[HeldArray]:
        spec, first = self.spec, 1 + self.gradient.weights
        parts = {
            Use.PARAMETERS: named_leaves(spec.params),
            Use.MODEL_STATE: named_leaves(spec.rest),
            Use.OPTIMIZER_STATE: [
                x
                for i, x in enumerate(named_leaves(spec.state.opt_state), first)
                if i not in on_host
            ],
            Use.BATCH: named_leaves({"batch": spec.batch}),
        }
        return [HeldArray(path, use, x) for use, leaves in parts.items() for path, x, _ in leaves]

    def remedies(self, shortfall: Shortfall, on_host: Sequence[int]) -> list[str]:
        spec, uses, remedies = self.spec, shortfall.uses, []
        if not spec.donate:
            remedies.append(
                "Let the new state overwrite the old, with use_memory_pool=True in MemoryConfig. "
                f"That saves up to {format_size(uses[Use.SECOND_COPY])}."
            )
        if spec.return_gradients:
            size = format_size(uses[Use.PARAMETERS])
            remedies.append(f"Pass return_gradients=False. That saves up to {size}.")
        for bits, option in ((8, "True"), (4, "4")):
            gain = min(self._compressible_bytes(bits), uses[Use.OPTIMIZER_STATE])
            gain *= 1 if spec.donate else 2
            if shortfall.is_helped_by(gain):
                remedies.append(
                    f"Keep the optimizer's moments in {bits} bits, with compress_state={option} in "
                    f"MemoryConfig. {shortfall.saving(gain)}"
                )
            if gain >= shortfall.excess:
                break
        return remedies

    def memory_setting(self, shortfall: Shortfall, name: str, value: str) -> str:
        return f"{name}={value} in MemoryConfig"

    def _lay_out(self, layout: MeshLayout) -> "WrittenStep":
        given = self.given
        if layout.is_active:
            plain = given.laid_out(MeshLayout()).gradients[0]
            gradient = laid_out(plain, layout)
            inputs, placement = gradient.inputs, gradient.placement
            owners = sharded_weights(plain, layout.state, further=True)[: plain.trained]
        else:
            placement = given.placement.automatic
            inputs = placement.abstract(list(given.gradient.inputs))
            owners = inputs[: given.gradient.trained]
        params, rest, batch, _ = jax.tree.unflatten(jax.tree.structure(given.spec.args), inputs)
        like = jax.tree.unflatten(jax.tree.structure(params), owners)
        changes = {"params": params, "rest": rest, "batch": batch, "state_like": like}
        step = WrittenStep(dataclasses.replace(given.spec, placement=placement, **changes), given)
        if layout.is_active:
            step.gradient = dataclasses.replace(gradient, trace=step.gradient.trace)
        return step

    def _count_fixed_memory(self, gradient: Gradient, on_host: tuple[int, ...]) -> FixedMemory:
        spec, state = self.spec, self.optimizer_state(gradient)
        moved = tree_bytes([state[i] for i in on_host])
        aux = sum(
            byte_size(x) // (gradient.reduction.shards if x.shape[:1] == (gradient.length,) else 1)
            for x in jax.tree.leaves(self.summary.aux)
        )
        arguments = tree_bytes((spec.params, spec.rest, spec.state.opt_state, spec.batch)) - moved
        uses: dict[str, int] = {
            Use.OTHER_ARGUMENTS: arguments + tree_bytes((spec.state.step, spec.key)),
            Use.SECOND_COPY: 0 if spec.donate else tree_bytes(spec.state) - moved,
            Use.CONSTANTS: constant_bytes(gradient.program, spec.placement),
            Use.GRADIENTS: tree_bytes(spec.params) if spec.return_gradients else 0,
        }
        return FixedMemory(uses, unlisted=aux)

    def _trace_marked(self, gradient: Gradient) -> MarkedStep:
        fn = self._function(Runner.plain(gradient, marked=True))
        with self.placement.context():
            return self._traced(fn)[0]

    def _update_needs_all_gradients(self, gradient: Gradient) -> bool:
        # The optimizer alone is far quicker to trace than the whole step.
        def last_weight(*args: PyTree) -> list[jax.Array]:
            return jax.tree.leaves(self.spec.updater.without_loss(*args)[0])[-1:]

        params = self.spec.params
        with self.placement.context():
            program = trace(last_weight, params, self.spec.state.opt_state, params)
        return sum(v in program.last_use for v in program.inputs[: gradient.trained]) > 1

    def _function(self, runner: Runner) -> Callable[..., Any]:
        replicas = runner.split and runner.split.replicas
        objective = self.objective(runner.forward, replicas.count if replicas else 1)
        return step_function(self.spec, runner, objective, self.summary, self.unflatten)

    def _traced(self, fn: Callable[..., Any]) -> tuple[MarkedStep, Any]:
        """Traces the step, and returns it with the structure of its results."""
        jaxpr, results = jax.make_jaxpr(fn, return_shape=True)(self.spec.state, self.spec.batch)
        aliases = {i: i for i in range(len(jax.tree.leaves(self.spec.state)))}
        return MarkedStep(read(jaxpr), aliases), jax.tree.structure(results)

    def _pinned(self, gradient: Gradient) -> PinnedMicrobatches:
        return PinnedMicrobatches(gradient, self.spec, self.summary, self.objective)

    def _trace_loss(self, inputs: Sequence[jax.ShapeDtypeStruct]) -> Program:
        """Traces the user's loss on flat abstract inputs, and keeps the form of its results."""

        if not (user_mesh := self.placement.user_mesh):
            return self._trace_as_written(inputs)

        def with_types() -> Program:
            pairs = zip(inputs, self.given.gradient.inputs, strict=True)
            with jax.sharding.use_abstract_mesh(user_mesh.abstract_mesh):
                program = self._trace_as_written([y.update(shape=x.shape) for x, y in pairs])
            return without_types(program)

        # A loss that names the mesh's explicit axes, or closes over its arrays, needs its types.
        return first_that_works([lambda: self._trace_as_written(inputs), with_types])

    def _trace_as_written(self, inputs: Sequence[jax.ShapeDtypeStruct]) -> Program:
        def marked(model: Model, batch: Batch, key: Key) -> object:
            with marking(((model,), {})):
                return self.spec.loss_fn(model, batch, key)

        args = jax.tree.unflatten(jax.tree.structure(self.spec.args), inputs)
        try:
            self._calls.append(trace_call(make_objective(marked, self.spec.layout), args, {}))
        except NameError as error:
            if "unbound axis name" not in str(error):
                raise
            raise ConfigError(
                f"The loss uses a named axis outside any map over it: {error} The step maps over "
                "no axis, as it shards under jit, where a mean covers the whole batch. Leave "
                "axis_name out of BatchNorm and the like, or call them inside jax.vmap(axis_name=)."
            ) from error
        return self._calls[-1].program

    def _compressible_bytes(self, bits: int) -> int:
        """Returns what moments of so many bits would save on a device, over the step's own."""
        spec = self.spec
        with spec.placement.context():
            native = spec.updater.native(spec.params)
            saved = saved_bytes(spec.optimizer, native, bits)
            if spec.arithmetic.bits:
                saved -= saved_bytes(spec.optimizer, native, spec.arithmetic.bits)
        whole = sum(map(byte_size, jax.tree.leaves(spec.params)))
        return saved * tree_bytes(spec.params) // max(whole, 1)


def _on_own_devices(fn: Callable[..., Any], *args: PyTree) -> Any:
    """Calls a stage of `jax.jit`, and explains its error if the loss names other devices."""
    try:
        return fn(*args)
    except ValueError as error:
        if "incompatible devices" not in str(error):
            raise
        raise ConfigError(
            "The loss names devices or holds arrays that the step is not compiled for. Give "
            "its constraints as bare PartitionSpecs, or on the mesh of the model and the batch."
        ) from error
