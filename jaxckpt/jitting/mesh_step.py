"""A user's own function on a mesh, which the planner may lay out in other ways than it was given.

Every layout shares the first trace and its losses. It differs in the shardings of the arguments,
and in a last rewrite of the whole function, which puts each result where the next call wants it.
"""

import copy
import dataclasses
import functools
from collections.abc import Sequence

import jax
from jax.sharding import PartitionSpec

from jaxckpt.devices.shardings import constrain
from jaxckpt.ir.meshes import typed, untyped, without_types
from jaxckpt.ir.program import Program, trace
from jaxckpt.jitting.arguments import placed_on
from jaxckpt.jitting.gradient_handler import GradientHandler
from jaxckpt.jitting.layout import Ends, NamingHandler, ends_by_shape, traced_ends
from jaxckpt.jitting.request import Request, RunWhole
from jaxckpt.jitting.user_step import UserStep, run_edited
from jaxckpt.problem.gradient import Gradient
from jaxckpt.problem.layout import MeshLayout
from jaxckpt.problem.spreading import laid_out
from jaxckpt.problem.step import StepEdit
from jaxckpt.types import Aval, Value


class MeshStep(UserStep):
    """One call of a jitted function on a mesh, as the user has sharded it or in one layout."""

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.runs_as_given = request.traced_on is None
        self._given, self._given_arguments = self, request.given or request.flat_arguments
        self._result_specs: dict[int, PartitionSpec] = {}

    def _lay_out(self, layout: MeshLayout) -> "MeshStep":
        given, step = self._given, copy.copy(self._given)
        step._reset_caches()
        step.placement, step.runs_as_given = given.placement.automatic, True
        arguments = [placed_on(step.placement, x) for x in given._given_arguments]
        context = given.request.context
        context = dataclasses.replace(context, placement=step.placement, arrays=arguments)
        if layout.is_active:
            plain = given.laid_out(MeshLayout()).gradients
            step.gradients = [laid_out(gradient, layout) for gradient in plain]
        else:
            plain = step.gradients = [loss.on_automatic_mesh(context) for loss in given._losses]
        ends = step._ends(arguments, plain)
        step.request = dataclasses.replace(
            given.request,
            context=dataclasses.replace(context, arrays=ends.arguments),
            given=arguments,
            wanted=step.placement.outside(ends.arguments),
        )
        step._result_specs = ends.results
        return step

    def _ends(self, arguments: Sequence[jax.ShapeDtypeStruct], plain: Sequence[Gradient]) -> Ends:
        """Shards the `arguments` to suit the gradients, which are `plain` before the layout."""
        layout, program = self.layout, self._given._outline
        if not (program and self._has_gradients):
            return ends_by_shape(program, arguments, [x for g in self.gradients for x in g.inputs])
        as_state = dataclasses.replace(layout, weights=layout.state)
        of_weights, of_state = (
            [loss.in_own_order(x.inputs) for loss, x in zip(self._losses, gradients, strict=True)]
            for gradients in (self.gradients, [laid_out(x, as_state) for x in plain])
        )
        return traced_ends(program, arguments, of_weights, of_state, layout, self.placement)

    @functools.cached_property
    def _outline(self) -> Program | None:
        """The function on an automatic mesh, with stand-ins for its gradients, or None."""
        program, placement = self.request.whole_program(NamingHandler()), self.placement.automatic
        with placement.context():
            return without_types(program) if program and placement.user_mesh else program

    def _whole_program(self, handler: GradientHandler) -> Program | None:
        program = super()._whole_program(handler)
        with self.placement.context():
            return without_types(program) if program and self.placement.user_mesh else program

    def _run_whole(self, handler: GradientHandler, edit: StepEdit | None) -> RunWhole | None:
        as_given, mesh = super()._run_whole(handler, edit), self.placement.mesh
        if not (self.request.wanted and mesh):
            return as_given

        def sharded(program: Program, args: list[Value]) -> list[Value]:
            ins, outs = ([program.avals[v] for v in x] for x in (program.inputs, program.outputs))
            if self._is_evaluated and as_given:
                program = trace(functools.partial(as_given, program), ins)
            with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
                program = without_types(program) if self.placement.user_mesh else program
                results = run_edited(edit, program, list(map(untyped, args)))
                return list(map(self._in_place, range(len(results)), results, outs))

        return sharded

    def _in_place(self, i: int, x: Value, aval: Aval) -> Value:
        """Shards result `i` as the argument that it replaces, where the next call wants it."""
        spec, user_mesh = self._result_specs.get(i), self.placement.user_mesh
        if spec is not None and jax.typeof(x).memory_space != jax.memory.Space.Host:
            x = constrain(x, spec)
        if user_mesh is None:
            return x
        if spec is None:  # On an explicit mesh every result needs a sharding.
            spec = self.request.context.placed(aval, 0 if aval.shape else None).sharding.spec
        return typed(x, user_mesh.abstract_mesh, spec)
