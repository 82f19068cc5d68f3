"""Holds one call of a user's function as shapes, and traces it with any handler of gradients."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal

import jax
from jax.experimental import checkify
from jax.sharding import PartitionSpec

from jaxckpt.devices.placement import Placement
from jaxckpt.devices.shardings import axes_in, is_on_host
from jaxckpt.frameworks import nnx
from jaxckpt.ir.evaluate import run
from jaxckpt.ir.identity import fingerprint, is_same
from jaxckpt.ir.meshes import typed
from jaxckpt.ir.program import Program, read
from jaxckpt.jitting import capture, dispatch, tracing
from jaxckpt.jitting.arguments import (
    Arguments,
    ArgumentSet,
    arrays_in,
    flat_leaves,
    hidden,
    mapped,
    place_of,
    replace_leaves,
    replaced,
    shown,
    stand_in,
)
from jaxckpt.jitting.donation import donation_order
from jaxckpt.jitting.gradient_handler import GradientHandler, StandInHandler, has_changed
from jaxckpt.jitting.losses import StepContext
from jaxckpt.jitting.moving import Mover
from jaxckpt.jitting.outside import Outline, PlaceholderHandler
from jaxckpt.problem.step import Staged
from jaxckpt.rewrites.step.host import to_device, to_host
from jaxckpt.types import Value

# Runs the program of the whole function on its flat arguments, in some other way than as written.
RunWhole = Callable[[Program, list[Value]], Sequence[Value]]


@dataclasses.dataclass(frozen=True, eq=False)
class Request:
    """A function and the `arguments` of one call, which are abstract or static.

    Attributes:
        options: The caller's arguments for `jax.jit`, other than `compiler_options`.
        hides: Whether Equinox's settings are hidden in the arguments and results.
        captures: Whether the function's plain gradients are planned too.
        is_plain: Whether nothing in the function may be planned.
        reach: What is planned besides the losses: the work that reads their "aux", or the "whole"
            function with its gradients as they are written.
        given: The flat arguments as the user has sharded them, which `arguments` may not show.
        wanted: The flat arguments as the planner has sharded them, if it has.
        traced_on: The devices as the function sees them, if not on the mesh that the user gave.
    """

    fn: Callable[..., Any]
    arguments: Arguments
    options: dict[str, Any]
    compiler_options: dict[str, Any]
    context: StepContext
    is_nnx: bool
    hides: bool
    captures: bool
    is_plain: bool = False
    reach: Literal["", "aux", "whole"] = ""
    given: Sequence[jax.ShapeDtypeStruct] = ()
    wanted: Sequence[jax.ShapeDtypeStruct] = ()
    traced_on: Placement | None = None

    @property
    def name(self) -> str:
        return tracing.name_of(self.fn)

    def chosen(self, kind: str) -> ArgumentSet:
        """Returns the "static" arguments, or those to "donate"."""
        return ArgumentSet(self.options[f"{kind}_argnums"], self.options[f"{kind}_argnames"])

    @property
    def flat_arguments(self) -> list[jax.ShapeDtypeStruct]:
        """An abstract array for each of the `flat_leaves`, Python numbers too."""
        leaves = flat_leaves(self.chosen("static").blanked(self.arguments))
        return [x if isinstance(x, jax.ShapeDtypeStruct) else stand_in(x) for x in leaves]

    def identity(self) -> object:
        """Returns what decides the call's plan besides its program, as `Step.identity` does."""
        context, options = self.context, sorted((self.options | self.compiler_options).items())
        # A Python number in the first call's state is an array in the second's.
        places = [(place_of(x), x) for x in context.arrays if x.shape]
        return places, options, context.precision, context.lazy_reduction, context.batch_axis

    def plain_jit(self, census: tracing.Census, **options: Any) -> Any:
        """Returns the function under JAX's or NNX's `jit`, with its gradients as written."""
        step = dataclasses.replace(self, is_plain=True)._step(GradientHandler(), None)

        @functools.wraps(step, updated=())
        def counted(*args: Any, **kwargs: Any) -> Any:
            with capture.handling(census, captures=self.captures):
                return step(*args, **kwargs)

        return (nnx().jit if self.is_nnx else jax.jit)(counted, **self.options | options)

    def trace(self, handler: GradientHandler, whole: RunWhole | None = None) -> jax.stages.Traced:
        """Traces the function, with its gradients handed to `handler`."""
        jit = nnx().jit if self.is_nnx else jax.jit
        with self.traced_on.context() if self.traced_on else self.call_context():
            return traced_by(jit(self._step(handler, whole), **self.options), self.arguments)

    def whole_program(self, handler: GradientHandler) -> Program | None:
        """Returns the function's program, or None if it can only run unplanned."""
        found: list[Program] = []

        def record(program: Program, args: list[Value]) -> list[Value]:
            found.append(program)
            return run(program, args)

        self.trace(handler, record)
        return found[0] if found else None

    def traces_alike(self) -> bool:
        """Tells whether two traces agree in all that lies outside the losses."""
        traces = [self.trace(StandInHandler()) for _ in range(2)]
        one, other = (read(traced.jaxpr) for traced in traces)
        if any(map(_is_error, jax.tree.leaves(traces[0].out_info, is_leaf=_is_error))):
            # JAX 0.10 gives checkify's errors new numbers in each trace, and those are constants.
            return fingerprint(one) == fingerprint(other)
        return is_same(one, other)

    def stage(
        self,
        handler: GradientHandler,
        whole: RunWhole | None,
        on_host: Collection[int],
        options: dict[str, Any],
    ) -> Staged:
        """Traces the function under a `jax.jit` that will refuse all other kinds of argument."""
        step = self._step(handler, whole, on_host, is_staged=True)
        arguments = self.placed_arguments(on_host)
        jit = functools.partial(
            dispatch.guarded_jit, step, is_nnx=self.is_nnx, **options | self.options
        )
        with dispatch.permitting(), self.call_context():
            traced = traced_by(jitted := jit(), arguments)
            if on_host:
                traced = traced_by(jitted := jit(order=donation_order(traced)), arguments)

        def compile() -> jax.stages.Compiled:
            with dispatch.permitting(), self.call_context():
                return traced.lower().compile()

        return Staged(self.for_user(jitted), traced, compile)

    def placed_arguments(self, on_host: Collection[int]) -> Arguments:
        """Returns the abstract arguments as the compiled step takes them."""
        if not (on_host or self.wanted):
            return self.arguments
        static, placement = self.chosen("static"), self.context.placement.as_given
        dynamic = mapped(lambda x: x, static.blanked(self.arguments))  # A copy.
        leaves = self.wanted or flat_leaves(dynamic)
        new = dict(enumerate(self.wanted)) | {i: placement.on_host(leaves[i]) for i in on_host}
        return replaced(replace_leaves(dynamic, new), static.among(self.arguments))

    @functools.cached_property
    def mover(self) -> Mover | None:
        """What moves a call's arrays into place, if the planner has sharded them."""
        if not self.wanted:
            return None
        own = {i for i, x in enumerate(self.given) if axes_in(x)}
        return Mover(self.context.placement, self.wanted, own, self.donated_on_device())

    def with_arrays_in_place(self, arguments: Arguments, *, on_trial: bool = False) -> Arguments:
        """Moves the arrays of a real call to the planned shardings. NNX objects change in place.

        A call `on_trial` may be another plan's. It raises `UnplannedCall` before it would undo the
        user's sharding of an array, or use up a donated one.
        """
        if (mover := self.mover) is None:
            return arguments

        def move(dynamic: Arguments) -> Arguments:
            visible = hidden(dynamic) if self.hides else dynamic
            positions = mover.misplaced(leaves := flat_leaves(visible))
            if positions is None or (on_trial and not mover.is_harmless(leaves, positions)):
                raise dispatch.UnplannedCall
            visible = replace_leaves(visible, mover.moved(leaves, positions))
            return shown(visible) if self.hides else visible

        return self.chosen("static").on_others(move, arguments)

    def donated_on_device(self) -> dict[int, jax.ShapeDtypeStruct]:
        """Returns the donated arrays in the device's memory, by position in `flat_leaves`."""
        donated = set(map(id, arrays_in([*self.chosen("donate").among(self.arguments).values()])))
        leaves = enumerate(flat_leaves(self.chosen("static").blanked(self.arguments)))
        found = {i: x for i, x in leaves if id(x) in donated and not is_on_host(x)}
        return {i: self.wanted[i] for i in found} if self.wanted else found

    def with_state_in_place(self, arguments: Arguments, on_host: Collection[int]) -> Arguments:
        """Moves the donated arrays of a real call to the host or back, as a plan's `on_host` says.

        An NNX object is changed in place. What is moved is deleted, as the call would use it up.
        """

        def move(dynamic: Arguments) -> Arguments:
            dynamic = hidden(dynamic) if self.hides else dynamic
            leaves, new = flat_leaves(dynamic), {}
            for i in self.donated_on_device():
                if is_on_host(leaves[i]) != (i in on_host):
                    x = leaves[i]
                    if not getattr(x, "committed", False):  # The plan has it on every device.
                        x = jax.device_put(
                            x, self.context.placement.as_given.sharding(PartitionSpec())
                        )
                    # Outside `jit`, a CPU cannot copy a step's result back from the host.
                    new[i] = jax.jit(to_host if i in on_host else to_device)(x).block_until_ready()
                    if isinstance(leaves[i], jax.Array):
                        leaves[i].delete()
            dynamic = replace_leaves(dynamic, new)
            return shown(dynamic) if self.hides else dynamic

        return self.chosen("static").on_others(move, arguments)

    def for_user(self, jitted: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a jitted step so that it takes and returns the user's own values."""

        def call(*args: Any, **kwargs: Any) -> Any:
            if not self.context.placement.attached:
                raise dispatch.UnplannedCall
            args, kwargs = self.with_arrays_in_place((args, kwargs), on_trial=True)
            if self.hides:
                args, kwargs = self.chosen("static").on_others(hidden, (args, kwargs))
            with self.call_context():
                result = jitted(*args, **kwargs)
            return shown(result) if self.hides else result

        return call if self.hides or self._names_devices else jitted

    @property
    def _names_devices(self) -> bool:
        placement = self.context.placement
        return bool(placement.target or placement.may_shard or self.wanted)

    def call_context(self) -> contextlib.AbstractContextManager[Any]:
        """Enters the mesh that the caller named. Otherwise a call must stay under its own."""
        placement = self.context.placement.as_given
        return placement.context() if self._names_devices else contextlib.nullcontext()

    def _on_user_mesh(
        self, result: Any, dynamic: Arguments, copies: dict[int, Value], originals: dict[int, Value]
    ) -> Any:
        """Types what a step hands back for the user's mesh, where the planned program has not.

        That is the NNX variables that did not change, and all results of an unplanned function.
        """
        mesh = self.context.placement.user_mesh
        assert mesh is not None

        def cast(x: Value, spec: PartitionSpec) -> Value:
            is_inside = (
                isinstance(x, jax.core.Tracer) and jax.typeof(x).sharding.mesh != mesh.abstract_mesh
            )
            return typed(x, mesh.abstract_mesh, spec) if is_inside else x

        if self.is_nnx:
            variables = flat_leaves(dynamic)
            if len(variables) != len(originals):  # The function has added some of its own.
                variables = []
            new = {
                i: originals[i] if x is copies[i] else cast(x, self.wanted[i].sharding.spec)
                for i, x in enumerate(variables)
            }
            replace_leaves(dynamic, new)
        return jax.tree.map(lambda x: cast(x, PartitionSpec()), result)

    def _step(
        self,
        handler: GradientHandler,
        whole: RunWhole | None,
        on_host: Collection[int] = (),
        *,
        is_staged: bool = False,
    ) -> Callable[..., Any]:
        """Returns the function to jit, which calls the user's with `handler` in place."""
        static, mesh = (
            self.chosen("static"),
            (self.traced_on or self.context.placement.as_given).mesh,
        )
        is_retyped = is_staged and self.context.placement.user_mesh is not None
        types = self.flat_arguments if is_retyped else []

        def planned(
            fn: Callable[..., Any], args: Any, kwargs: Any, originals: dict[int, Value]
        ) -> Any:
            handler.losses.clear()
            inner = {"": handler, "aux": (outlining := PlaceholderHandler()), "whole": None}[
                self.reach
            ]
            with capture.handling(inner, captures=self.captures):
                call = tracing.traced(fn, args, kwargs, handler) if whole or self.reach else None
                if call is None and self.reach:  # Placeholders must never run.
                    raise has_changed(self.name)
                if call is None:
                    handler.losses.clear()
                    return fn(*args, **kwargs)
            program = call.program
            if self.reach == "aux":
                program = Outline(program, outlining.losses).expanded(handler)
            arrays = [originals.get(i, x) for i, x in enumerate(call.arrays)]
            return call.finish(whole(program, arrays) if whole else run(program, call.arrays))

        @functools.wraps(self.fn, updated=())
        def step(*args: Any, **kwargs: Any) -> Any:
            statics, dynamic = static.among((args, kwargs)), static.blanked((args, kwargs))
            # The user's function is traced on copies on the device, with the user's own types. The
            # planned program then takes the originals, and the copies are dead code.
            leaves = flat_leaves(dynamic) if on_host or is_retyped else []
            copies = {i: to_device(leaves[i]) for i in on_host}
            for i, like in enumerate(types):
                assert mesh is not None
                spec = self.context.placement.spec_of(like)
                copies[i] = typed(copies.get(i, leaves[i]), mesh.abstract_mesh, spec)
            originals = {i: leaves[i] for i in copies}
            dynamic = replace_leaves(dynamic, copies)
            args, kwargs = shown(dynamic) if self.hides else dynamic

            def fn(*args: Any, **kwargs: Any) -> Any:
                args, kwargs = replaced((args, kwargs), statics)
                return self.fn(*args, **kwargs)

            fn.__name__ = self.name
            is_planned = not (self.is_plain or dispatch.is_eager())
            with contextlib.ExitStack() as stack:
                if mesh is not None and (is_planned or is_retyped):
                    stack.enter_context(jax.sharding.use_abstract_mesh(mesh.abstract_mesh))
                result = planned(fn, args, kwargs, originals) if is_planned else fn(*args, **kwargs)
            if is_retyped:
                result = self._on_user_mesh(result, dynamic, copies, originals)
            return hidden(result) if self.hides else result

        step.__name__ = self.name
        return step


def traced_by(jitted: Any, arguments: Arguments) -> jax.stages.Traced:
    """Returns JAX's own trace of a function under `jax.jit` or `nnx.jit`."""
    staged = jitted.trace(*arguments[0], **arguments[1])
    return getattr(staged, "traced", staged)


def _is_error(x: object) -> bool:
    return isinstance(x, checkify.Error)
