"""A user's own function, in the form that the planner takes.

In a first trace, each of jaxckpt's gradients hands over its loss. Every plan is then a new trace of
the function, in which the planned passes take the plain ones' places.
"""

import collections
import dataclasses
import functools
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import jax
from jax.sharding import PartitionSpec

from jaxckpt.devices import agreement
from jaxckpt.devices.shardings import tree_bytes
from jaxckpt.errors import ConfigError
from jaxckpt.frameworks import is_nnx
from jaxckpt.ir import versions
from jaxckpt.ir.derivatives import open_rule_in
from jaxckpt.ir.evaluate import run
from jaxckpt.ir.identity import digest, fingerprint
from jaxckpt.ir.program import Program, read
from jaxckpt.jitting import advice, tracing
from jaxckpt.jitting.arguments import flat_leaves, mapped, place_of, shown
from jaxckpt.jitting.gradient_handler import (
    GradientHandler,
    has_changed,
    is_differentiated_again,
    notes_on_plain_gradients,
    plain_gradients,
)
from jaxckpt.jitting.losses import FlatLoss
from jaxckpt.jitting.outside import Outline, PlaceholderHandler, has_large_aux
from jaxckpt.jitting.request import Request, RunWhole
from jaxckpt.jitting.roles import ArgumentRole, roles_in
from jaxckpt.jitting.tracing import TracedLoss
from jaxckpt.models.paths import is_array
from jaxckpt.problem.gradient import Gradient
from jaxckpt.problem.options import Shortfall
from jaxckpt.problem.runner import Runner
from jaxckpt.problem.step import FixedMemory, Staged, Step, StepEdit, constant_bytes
from jaxckpt.problem.uses import HeldArray, Use
from jaxckpt.rewrites.step.marks import MarkedStep, infer_aliases, optimizer_state_in
from jaxckpt.types import PyTree, Value


class UserStep(Step):
    """One call of a jitted function. Each jaxckpt gradient in it is planned, or else all of it.

    Attributes:
        key: A value that is equal for calls which can share a plan.
    """

    half_types = ("bfloat16",)

    def __init__(self, request: Request) -> None:
        super().__init__()
        request, traced, handler = _first_trace(request)
        program = read(traced.jaxpr)
        if reach := _reach(request, program, handler):
            request = dataclasses.replace(request, reach=reach)
            traced = request.trace(handler := GradientHandler())
            program = read(traced.jaxpr)
        self.is_restructured = bool(reach)
        context, losses = request.context, list(handler.losses)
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
        self._constants, self._traced = constant_bytes(program, self.placement), traced
        if not (handler.notes or reach):
            handler.notes += notes_on_plain_gradients(program, captures=request.captures)
        whole = None if losses or handler.notes else _whole_function(request, handler)
        self._is_evaluated, self.is_rewritable = bool(whole), bool(losses or whole)
        if context.precision and not self.is_rewritable:
            raise ConfigError(f"precision= cannot apply. {' '.join(self.notes)}")
        # In a loop over tiles, JAX would drop custom rules from a second derivative, and add up its
        # terms in the weights' own precision.
        self._is_second_order = self.is_rewritable and is_differentiated_again(program)
        if self._is_second_order:
            self.is_rewritable = False
            handler.decline(
                "Nothing is tiled or recomputed, since a plain derivative is taken of a planned "
                "gradient."
            )
        self._has_gradients = bool(losses)
        losses = losses or [TracedLoss(request.name, whole or program, ())]
        self._losses = [FlatLoss(loss, context, i) for i, loss in enumerate(losses)]
        self.gradients = [loss.gradient for loss in self._losses]

    def stage(
        self,
        runners: Sequence[Runner],
        edit: StepEdit | None,
        on_host: Sequence[int],
        **jit_options: Any,
    ) -> Staged:
        handler = self._handler(runners)
        return self.request.stage(handler, self._run_whole(handler, edit), on_host, jit_options)

    def identity(self) -> object:
        gradients = [gradient.identity() for gradient in self.gradients]
        return digest(read(self._traced.jaxpr)), gradients, self.request.identity(), self.notes

    def in_shardings(self, on_host: Sequence[int]) -> PyTree:
        static, usual = (
            self.request.chosen("static"),
            self.placement.as_given.sharding(PartitionSpec()),
        )
        arguments = self.request.placed_arguments(on_host)
        found = mapped(lambda x: x.sharding or usual, static.blanked(arguments))
        found = jax.tree.map(
            lambda x: usual if isinstance(x, numbers.Number) else x, found, is_leaf=is_nnx
        )
        args, kwargs = shown(found, as_none=True) if self.request.hides else found
        skipped = static.among(arguments)
        kwargs = {name: x for name, x in kwargs.items() if name not in skipped}
        return (*(x for i, x in enumerate(args) if i not in skipped), *([kwargs] if kwargs else []))

    def optimizer_state(self, gradient: Gradient) -> Mapping[int, jax.ShapeDtypeStruct]:
        return self._state(gradient)

    def held_arrays(self, on_host: Sequence[int]) -> list[HeldArray]:
        return [HeldArray(role.path, role.use, x) for role, x in self._placed(on_host)]

    def remedies(self, shortfall: Shortfall, on_host: Sequence[int]) -> list[str]:
        given = self.request, self._placed(on_host), shortfall
        outer = advice.outer_gradient(self.gradients[0]) if self._is_second_order else ""
        return [outer, advice.donation(*given), *advice.compression(*given)]

    def memory_setting(self, shortfall: Shortfall, name: str, value: str) -> str:
        return advice.memory_argument(self.request, shortfall, name, value)

    def mesh_setting(self, mesh: str) -> str:
        rival = " in place of in_shardings=" if "in_shardings" in self.request.options else ""
        return f"mesh={mesh}{rival}"

    @functools.cached_property
    def _roles(self) -> list[ArgumentRole]:
        axes = self._losses[0].in_own_order(self.gradients[0].batch_axes)
        batch = [] if self._has_gradients else [i for i, x in enumerate(axes) if x is not None]
        return roles_in(self.request, batch)

    def _placed(self, on_host: Sequence[int]) -> advice.Placed:
        """Pairs each argument in the device's memory with its role."""
        request, roles = self.request, list(enumerate(self._roles))
        if len(roles) != len(request.context.arrays):  # Those leave out Python numbers.
            leaves = flat_leaves(request.chosen("static").blanked(request.arguments))
            roles = [(i, role) for i, role in roles if is_array(leaves[i])]
        pairs = zip(roles, request.context.arrays, strict=True)
        return [
            (role, y)
            for (i, role), x in pairs
            if i not in on_host
            for y in self.placement.resident([x])
        ]

    def _reset_caches(self) -> None:
        super()._reset_caches()
        self._state = functools.cache(self._find_state)
        self._results = functools.cache(self._new_results)

    def _run_whole(self, handler: GradientHandler, edit: StepEdit | None) -> RunWhole | None:
        """Returns what runs the program of the whole function, or None if it runs as written."""

        def evaluated(program: Program, args: list[Value]) -> list[Value]:
            return handler.differentiate(self._losses[0].loss._replace(program=program), args)[0]

        return evaluated if self._is_evaluated else edit and functools.partial(run_edited, edit)

    def _whole_program(self, handler: GradientHandler) -> Program | None:
        return self.request.whole_program(handler)

    def _count_fixed_memory(self, gradient: Gradient, on_host: tuple[int, ...]) -> FixedMemory:
        arguments = tree_bytes(self.placement.resident(self.request.context.arrays))
        arguments -= tree_bytes([self._state(gradient)[i] for i in on_host])
        uses: dict[str, int] = {
            Use.OTHER_ARGUMENTS: arguments,
            Use.RESULTS: self._results(),
            Use.CONSTANTS: self._constants,
        }
        return FixedMemory(uses)

    def _trace_marked(self, gradient: Gradient) -> MarkedStep | None:
        if not gradient.trained:
            return None
        runners: list[Runner | None] = [None] * len(self.gradients)
        runners[gradient.index] = Runner.plain(gradient, marked=True)
        program = self._whole_program(self._handler(runners))
        return MarkedStep(program, infer_aliases(program)) if program else None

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

    def _new_results(self) -> int:
        """Counts the bytes of the results that find no donated argument to overwrite."""
        given = jax.tree.leaves(self._traced.args_info)
        donated, total = collections.Counter((x.shape, x.dtype) for x in given if x.donated), 0
        for aval in self._traced.jaxpr.out_avals:
            is_host = aval.memory_space == jax.memory.Space.Host and self.placement.has_host_memory
            if donated[aval.shape, aval.dtype]:
                donated[aval.shape, aval.dtype] -= 1
            elif not is_host:
                total += tree_bytes(self.request.context.placed(aval))
        return total


def run_edited(edit: StepEdit | None, program: Program, args: list[Value]) -> list[Value]:
    """Runs the program of a whole function, after the `edit` if there is one."""
    return run(edit(MarkedStep(program, infer_aliases(program))) if edit else program, args)


def _first_trace(request: Request) -> tuple[Request, jax.stages.Traced, GradientHandler]:
    """Traces a function with its losses apart, or else as written, with a note that says why."""
    traced = request.trace(handler := GradientHandler())
    if node := next(filter(None, (open_rule_in(x.program) for x in handler.losses)), None):
        reason = (
            f"the custom derivative at {node.source} closes over a traced value. Pass that value "
            "to it as an argument."
        )
    elif handler.losses and versions.closes_over_tracer(traced):
        # `jax.grad` lets out what it does not differentiate, which a trace of the loss cannot.
        reason = (
            "a loss stores a traced value outside itself, as in a closure or in a Keras "
            "StatelessScope that was opened around the gradient. Return that value as aux."
        )
    else:
        return request, traced, handler
    request = dataclasses.replace(request, is_plain=True)
    traced = request.trace(handler := GradientHandler())
    handler.decline(f"{request.name} runs unplanned, since {reason}")
    return request, traced, handler


def _reach(
    request: Request, program: Program, handler: GradientHandler
) -> Literal["", "aux", "whole"]:
    """Decides what to plan besides the losses of a first trace. See `Request.reach`."""
    in_scope = (n for n in program.nodes if any(x.name == tracing.SCOPE for x in n.frames))
    is_mapped = any("vmap(" in str(node.name_stack) for node in in_scope)
    if handler.notes or not (is_mapped or any(map(has_large_aux, handler.losses))):
        return ""
    if any(plain_gradients(program)) or is_differentiated_again(program):
        return ""
    found = request.whole_program(outlining := PlaceholderHandler())
    if found is None or tracing.open_values(found):
        return ""
    outline = Outline(found, outlining.losses)
    # Half precision has rules for a forward pass only.
    if outline.is_per_example and not request.context.precision:
        return "whole"
    return "aux" if outline.can_shed_aux else ""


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
