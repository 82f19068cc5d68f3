"""A user's own function, in the form that the planner takes.

In a first trace, each of jaxckpt's gradients hands over its loss. Every plan is then a new trace of
the function, in which the planned passes take the plain ones' places.
"""

import collections
import contextlib
import copy
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec

from jaxckpt.accumulation.rows import describe_node
from jaxckpt.devices import agreement
from jaxckpt.devices.shardings import axes_in, constrain, tree_bytes
from jaxckpt.errors import ConfigError
from jaxckpt.ir.derivatives import open_rule_in
from jaxckpt.ir.evaluate import run
from jaxckpt.ir.identity import digest, fingerprint
from jaxckpt.ir.meshes import typed, untyped, without_types
from jaxckpt.ir.program import Program, read, trace
from jaxckpt.jitting import tracing
from jaxckpt.jitting.arguments import flat_leaves, mapped, place_of, placed_on
from jaxckpt.jitting.gradient_handler import (
    GradientHandler,
    has_changed,
    is_differentiated_again,
    plain_gradient,
)
from jaxckpt.jitting.layout import NamingHandler, ends_by_shape, traced_ends
from jaxckpt.jitting.losses import FlatLoss
from jaxckpt.jitting.request import Request
from jaxckpt.jitting.tracing import TracedLoss
from jaxckpt.problem.gradient import Gradient
from jaxckpt.problem.layout import MeshLayout
from jaxckpt.problem.runner import Runner
from jaxckpt.problem.spreading import laid_out
from jaxckpt.problem.step import FixedMemory, Staged, Step, StepEdit, constant_bytes
from jaxckpt.rewrites.step.marks import MarkedStep, infer_aliases, optimizer_state_in
from jaxckpt.sizes import format_size
from jaxckpt.types import Aval, PyTree, Value


class UserStep(Step):
    """One call of a jitted function. Each jaxckpt gradient in it is planned, or else all of it.

    Attributes:
        key: A value that is equal for calls which can share a plan.
    """

    def __init__(self, request: Request) -> None:
        super().__init__()
        traced = request.trace(handler := GradientHandler())
        if node := next(filter(None, (open_rule_in(x.program) for x in handler.losses)), None):
            request = dataclasses.replace(request, is_plain=True)
            traced = request.trace(handler := GradientHandler())
            handler.decline(
                f"{request.name} runs unplanned, since the custom derivative at {node.source} "
                "closes over a traced value. Pass that value to it as an argument."
            )
        context, program, losses = request.context, read(traced.jaxpr), list(handler.losses)
        self.request, self.placement, self.given_bytes = (
            request,
            context.placement,
            context.given_bytes,
        )
        self.notes, self.compiler_options = handler.notes, request.compiler_options
        # Each later trace checks the losses, and this checks what lies around them.
        if not request.traces_alike():
            raise has_changed(request.name)
        if agreement.spans_processes(self.placement):
            agreement.gather(self.placement, digest(program))
        # A Python number in the first call's state is an array in the second's.
        self.key = fingerprint(program), *(place_of(x) for x in context.arrays if x.shape)
        self._constants, self._results = (
            constant_bytes(program, self.placement),
            self._new_results(traced),
        )
        if not handler.notes and (node := plain_gradient(program)):
            handler.decline(
                f"The gradient through {describe_node(node)} is not planned, as a plain grad or "
                "value_and_grad takes it. Change that name to jaxckpt.grad or "
                "jaxckpt.value_and_grad. If an optimizer takes it, give it "
                "value_fn=jaxckpt.value_and_grad(loss).value."
            )
        whole = None if losses or handler.notes else _whole_function(request, handler)
        self._is_evaluated, self.is_rewritable = bool(whole), bool(losses or whole)
        if context.precision and not self.is_rewritable:
            raise ConfigError(f"precision= cannot apply. {' '.join(self.notes)}")
        # In a loop over tiles, JAX would drop custom rules from a second derivative, and add up its
        # terms in the weights' own precision.
        if self.is_rewritable and is_differentiated_again(program):
            self.is_rewritable = False
            handler.decline(
                "Nothing is tiled or recomputed, since a plain derivative is taken of a planned "
                "gradient. Take the outer one with jaxckpt.grad too."
            )
        self._has_gradients = bool(losses)
        losses = losses or [TracedLoss(request.name, whole or program, ())]
        self._losses = [FlatLoss(loss, context, i) for i, loss in enumerate(losses)]
        self.gradients = [loss.gradient for loss in self._losses]
        self._state, self._given = functools.cache(self._find_state), self
        self._traced, self._result_specs = traced, dict[int, PartitionSpec]()
        visible = flat_leaves(request.chosen("static").blanked(request.arguments))
        self.runs_as_given = not request.given or axes_in(list(request.given)) == axes_in(visible)

    def stage(
        self,
        runners: Sequence[Runner],
        edit: StepEdit | None,
        on_host: Sequence[int],
        **jit_options: Any,
    ) -> Staged:
        handler = self._handler(runners)

        def evaluated(program: Program, args: list[Value]) -> list[Value]:
            return handler.differentiate(self._losses[0].loss._replace(program=program), args)[0]

        def edited(program: Program, args: list[Value]) -> list[Value]:
            return run(edit(MarkedStep(program, infer_aliases(program))) if edit else program, args)

        def sharded(program: Program, args: list[Value]) -> list[Value]:
            avals = [program.avals[v] for v in program.outputs]
            if self._is_evaluated:
                types, whole = [program.avals[v] for v in program.inputs], program
                program = trace(lambda *xs: evaluated(whole, list(xs)), *types)
            with self._inside():
                results = edited(self._without_types(program), list(map(untyped, args)))
            return list(map(self._in_place, range(len(results)), results, avals))

        whole = evaluated if self._is_evaluated else edited if edit else None
        return self.request.stage(
            handler, sharded if self.request.wanted else whole, on_host, jit_options
        )

    def in_shardings(self, on_host: Sequence[int]) -> PyTree:
        static, usual = (
            self.request.chosen("static"),
            self.placement.as_given.sharding(PartitionSpec()),
        )
        arguments = self.request.placed_arguments(on_host)
        args, kwargs = mapped(lambda x: x.sharding or usual, static.blanked(arguments))
        skipped = static.among(arguments)
        kwargs = {name: x for name, x in kwargs.items() if name not in skipped}
        return (*(x for i, x in enumerate(args) if i not in skipped), *([kwargs] if kwargs else []))

    def optimizer_state(self, gradient: Gradient) -> Mapping[int, jax.ShapeDtypeStruct]:
        return self._state(gradient)

    def remedies(self, uses: Mapping[str, int], excess: int) -> list[str]:
        if not self.gradients[0].trained or uses["results"] < uses["parameters"]:
            return []
        size = format_size(uses["results"])
        return [f"donate_argnums= for the state that the step replaces: up to {size} less."]

    def _lay_out(self, layout: MeshLayout) -> "UserStep":
        given = self._given
        placement = given.placement.automatic
        arguments = [placed_on(placement, x) for x in given._flat_arguments]
        step = copy.copy(given)
        Step.__init__(step)  # Nothing that is cached of the given step holds for this one.
        step.placement, step.runs_as_given = placement, True
        step._state = functools.cache(step._find_state)
        context = dataclasses.replace(given.request.context, placement=placement, arrays=arguments)
        if layout.is_active:
            plain = given.laid_out(MeshLayout()).gradients
            step.gradients = [laid_out(gradient, layout) for gradient in plain]
        else:
            plain = step.gradients = [loss.on_automatic_mesh(context) for loss in given._losses]
        program = given._outline
        if program and given._has_gradients:
            of_state = [
                laid_out(x, dataclasses.replace(layout, weights=layout.state)) for x in plain
            ]
            inputs = (
                [
                    loss.in_own_order(x.inputs)
                    for loss, x in zip(given._losses, gradients, strict=True)
                ]
                for gradients in (step.gradients, of_state)
            )
            ends = traced_ends(program, arguments, next(inputs), next(inputs), layout, placement)
        else:
            ends = ends_by_shape(program, arguments, [x for g in step.gradients for x in g.inputs])
        context = dataclasses.replace(context, arrays=ends.arguments)
        wanted = placement.outside(ends.arguments)
        step.request = dataclasses.replace(
            given.request, context=context, given=given._flat_arguments, wanted=wanted
        )
        step._result_specs, step._results = ends.results, step._new_results(given._traced)
        return step

    @functools.cached_property
    def _flat_arguments(self) -> Sequence[jax.ShapeDtypeStruct]:
        """The flat arguments on the mesh, as the user has sharded them."""
        request, placement = self.request, self.placement
        leaves = request.given or flat_leaves(request.chosen("static").blanked(request.arguments))
        return [placed_on(placement, x) for x in leaves]

    @functools.cached_property
    def _outline(self) -> Program | None:
        """The function on an automatic mesh, with stand-ins for its gradients, or None."""
        program = self.request.whole_program(NamingHandler())
        if program is None or not self.placement.automatic.user_mesh:
            return program
        with self.placement.automatic.context():
            return without_types(program)

    def _inside(self) -> contextlib.AbstractContextManager[Any]:
        """Enters the mesh on which the planned program runs, from within a trace."""
        assert self.placement.mesh is not None
        return jax.sharding.use_abstract_mesh(self.placement.mesh.abstract_mesh)

    def _without_types(self, program: Program) -> Program:
        return without_types(program) if self.placement.user_mesh else program

    def _in_place(self, i: int, x: Value, aval: Aval) -> Value:
        """Shards result `i` as the argument that it replaces, where the next call wants it."""
        spec, user_mesh = self._result_specs.get(i), self.placement.user_mesh
        if user_mesh:
            guess = self.request.context.placed(aval, 0 if aval.shape else None).sharding.spec
            x = typed(x, user_mesh.abstract_mesh, guess if spec is None else spec)
        if spec is None or jax.typeof(x).memory_space == jax.memory.Space.Host:
            return x
        return constrain(x, spec)

    def _count_fixed_memory(self, gradient: Gradient, on_host: tuple[int, ...]) -> FixedMemory:
        others = tree_bytes(self.placement.resident(self.request.context.arrays))
        others -= tree_bytes([self._state(gradient)[i] for i in on_host])
        # A loss's inputs may be computed in the step, and then exceed its arguments.
        parameters = min(tree_bytes(gradient.params), others)
        batch = min(tree_bytes(gradient.inputs[gradient.weights :]), others - parameters)
        uses = {
            "parameters": parameters,
            "other arguments": others - parameters - batch,
            "results": self._results,
            "closed-over arrays": self._constants,
            "batch": batch,
        }
        return FixedMemory(uses)

    def _trace_marked(self, gradient: Gradient) -> MarkedStep | None:
        if not gradient.trained:
            return None
        runners: list[Runner | None] = [None] * len(self.gradients)
        runners[gradient.index] = Runner.plain(gradient, marked=True)
        program = self.request.whole_program(self._handler(runners))
        if program is None:
            return None
        with self.placement.context():
            program = self._without_types(program)
        return MarkedStep(program, infer_aliases(program))

    def _find_state(self, gradient: Gradient) -> dict[int, jax.ShapeDtypeStruct]:
        """Finds the optimizer's state among the donated arguments."""
        # The caller's own shardings name the device's memory, and would bring the state back.
        is_open = not any(map(self.request.options.get, ("in_shardings", "out_shardings")))
        if not (is_open and (marked := self.marked(gradient))):
            return {}
        replaced, donated = set(marked.aliases.values()), self.request.donated_on_device()
        # A donated buffer that no result replaces could take a like one's result. See `donation`.
        spare = {(x.shape, x.dtype) for i, x in donated.items() if i not in replaced}
        state = optimizer_state_in(marked)
        return {i: x for i, x in donated.items() if i in state and (x.shape, x.dtype) not in spare}

    def _handler(self, runners: Sequence[Runner | None]) -> GradientHandler:
        pairs = zip(self._losses, runners, strict=True)
        return GradientHandler(
            [(x.loss, runner and functools.partial(x.run, runner)) for x, runner in pairs]
        )

    def _new_results(self, traced: jax.stages.Traced) -> int:
        """Counts the bytes of the results that find no donated argument to overwrite."""
        given = jax.tree.leaves(traced.args_info)
        donated, total = collections.Counter((x.shape, x.dtype) for x in given if x.donated), 0
        for aval in traced.jaxpr.out_avals:
            is_host = aval.memory_space == jax.memory.Space.Host and self.placement.has_host_memory
            if donated[aval.shape, aval.dtype]:
                donated[aval.shape, aval.dtype] -= 1
            elif not is_host:
                total += tree_bytes(self.request.context.placed(aval))
        return total


def _whole_function(request: Request, handler: GradientHandler) -> Program | None:
    """Returns the program of a function that has no gradient, unless it must run unplanned."""
    program = request.whole_program(handler)
    if program and tracing.open_values(program):
        handler.decline(
            f"{request.name} runs unplanned, since it takes a jax.Ref and has no planned gradient. "
            "Close over the ref, or pass and return an array."
        )
        return None
    return program
