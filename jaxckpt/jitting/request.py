"""One call of a user's step, as shapes: traces it with its gradients plain, or as planned."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental import checkify

from jaxckpt.errors import ConfigError
from jaxckpt.frameworks import nnx
from jaxckpt.ir import versions
from jaxckpt.ir.derivatives import zeros_of
from jaxckpt.ir.evaluate import run
from jaxckpt.ir.identity import fingerprint, is_same
from jaxckpt.ir.program import Node, Program, read
from jaxckpt.jitting import dispatch, tracing
from jaxckpt.jitting.arguments import Arguments, Chosen, hidden, replaced, shown
from jaxckpt.jitting.sites import Runner, Surroundings
from jaxckpt.jitting.tracing import Work
from jaxckpt.models.calls import Call
from jaxckpt.rewrites.step.marks import MarkedStep, infer_aliases
from jaxckpt.rewrites.tiling.graph import matmuls_in
from jaxckpt.types import Value

Edit = Callable[[Call], Sequence[Value]]


def has_changed(name: str) -> ConfigError:
    return ConfigError(
        f"{name} ran other operations, or had other constants, when it was traced again. A planned "
        "step is traced more than once, so it must not depend on Python state that it changes, "
        "such as a counter or NumPy's random numbers. Pass those in as arguments."
    )


@dataclasses.dataclass
class Tracer:
    """Notes each gradient's work. With `runners`, those take the plain gradients' places."""

    runners: Sequence[tuple[Work, Runner | None]] = ()
    works: list[Work] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)

    def differentiate(self, work: Work, args: list[Value]) -> tuple[list[Value], list[Value]]:
        if runner := self.runner_for(work):
            return runner(args)

        def loss(trained: list[Value]) -> tuple[Value, list[Value]]:
            given = dict(zip(work.trained, trained, strict=True))
            results = run(work.program, [given.get(i, x) for i, x in enumerate(args)])
            return results[0], results

        grads, results = jax.grad(loss, has_aux=True)([args[i] for i in work.trained])
        return results, grads

    def runner_for(self, work: Work) -> Runner | None:
        self.works.append(work)
        if not self.runners:
            return None
        first, runner = self.runners[min(len(self.works), len(self.runners)) - 1]
        is_expected = first.trained == work.trained and len(self.works) <= len(self.runners)
        if not (is_expected and is_same(first.program, work.program)):
            raise has_changed(work.name)
        return runner

    def decline(self, note: str) -> None:
        self.notes += [note] * (note not in self.notes)


class Sketch(Tracer):
    """Puts stand-ins in the place of each gradient, for a quick trace of the rest of the step."""

    def differentiate(self, work: Work, args: list[Value]) -> tuple[list[Value], list[Value]]:
        program = work.program
        results = [zeros_of(program.avals[v]) for v in program.outputs]
        # The barrier keeps what the step computes for the loss from counting as dead code.
        return jax.lax.optimization_barrier(((results, [args[i] for i in work.trained]), args))[0]


@dataclasses.dataclass(frozen=True, eq=False)
class Request:
    """`fn` takes the `arguments`, which are abstract or static. `options` are those of its `jit`.

    Attributes:
        hides: Whether Equinox's settings are hidden in the arguments and results.
        is_plain: Whether nothing in the function may be planned.
    """

    fn: Callable[..., Any]
    arguments: Arguments
    options: dict[str, Any]
    around: Surroundings
    is_nnx: bool
    hides: bool
    is_plain: bool = False

    @property
    def name(self) -> str:
        return tracing.name_of(self.fn)

    def chosen(self, kind: str) -> Chosen:
        """Returns the "static" arguments, or those to "donate"."""
        return Chosen(self.options[f"{kind}_argnums"], self.options[f"{kind}_argnames"])

    def trace(self, tracer: Tracer, edit: Edit | None = None) -> jax.stages.Traced:
        """Traces the function. `edit` runs its whole program."""
        jit = nnx().jit if self.is_nnx else jax.jit
        return self._traced(jit(self._step(tracer, edit), **self.options))

    def traces_alike(self) -> bool:
        """Whether two traces agree in all that lies outside the losses."""
        traces = [self.trace(Sketch()) for _ in range(2)]
        one, other = (read(traced.jaxpr) for traced in traces)
        if any(map(_is_error, jax.tree.leaves(traces[0].out_info, is_leaf=_is_error))):
            # JAX 0.10 gives checkify's errors new numbers in each trace, and those are constants.
            return fingerprint(one) == fingerprint(other)
        return is_same(one, other)

    def compile(
        self, tracer: Tracer, edit: Edit | None, compiler_options: dict[str, Any]
    ) -> tuple[Callable[..., Any], jax.stages.Compiled]:
        """Returns a function of the user's own arguments, and the executable that it will run.

        That keeps all its arguments, unless the caller gave `keep_unused`.
        """
        jit = functools.partial(
            dispatch.guarded_jit,
            self._step(tracer, edit),
            is_nnx=self.is_nnx,
            compiler_options=compiler_options,
            **self.options,
        )
        with dispatch.permitting():
            traced = self._traced(jitted := jit())
            if "keep_unused" not in self.options and versions.drops_arguments(traced):
                traced = self._traced(jitted := jit(keep_unused=True))
            with self._context():
                return self._callable(jitted), traced.lower().compile()

    def _callable(self, jitted: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if not self.around.placement.attached:
                raise dispatch.Miss
            if self.hides:
                args, kwargs = self.chosen("static").on_others(hidden, (args, kwargs))
            with self._context():
                result = jitted(*args, **kwargs)
            return shown(result) if self.hides else result

        return call if self.hides or self.around.placement.target else jitted

    def _context(self) -> contextlib.AbstractContextManager[Any]:
        """Only a target sets the mesh, as a call must find the trace under the caller's own."""
        placement = self.around.placement
        return placement.context() if placement.target else contextlib.nullcontext()

    def _traced(self, jitted: Any) -> jax.stages.Traced:
        with self._context():
            staged = jitted.trace(*self.arguments[0], **self.arguments[1])
        return getattr(staged, "traced", staged)

    def _step(self, tracer: Tracer, edit: Edit | None) -> Callable[..., Any]:
        static, mesh = self.chosen("static"), self.around.placement.mesh

        def planned(fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            tracer.works.clear()
            with tracing.handling(tracer):
                call = tracing.traced(fn, args, kwargs, tracer) if edit else None
                if call is None:
                    tracer.works.clear()
                    return fn(*args, **kwargs)
            assert edit is not None
            return call.finish(edit(call))

        @functools.wraps(self.fn, updated=())
        def step(*args: Any, **kwargs: Any) -> Any:
            statics, dynamic = static.among((args, kwargs)), static.blanked((args, kwargs))
            args, kwargs = shown(dynamic) if self.hides else dynamic

            def fn(*args: Any, **kwargs: Any) -> Any:
                args, kwargs = replaced((args, kwargs), statics)
                return self.fn(*args, **kwargs)

            fn.__name__ = self.name
            with contextlib.ExitStack() as stack:
                if self.is_plain or dispatch.is_eager():
                    result = fn(*args, **kwargs)
                else:
                    if mesh is not None:
                        stack.enter_context(jax.sharding.use_abstract_mesh(mesh.abstract_mesh))
                    result = planned(fn, args, kwargs)
            return hidden(result) if self.hides else result

        step.__name__ = self.name
        return step

    def whole(self, tracer: Tracer) -> MarkedStep | None:
        """The function's program, or None if it can only run as it is."""
        found: list[Program] = []

        def note(call: Call) -> list[Value]:
            found.append(call.program)
            return run(call.program, call.arrays)

        self.trace(tracer, note)
        return MarkedStep(found[0], infer_aliases(found[0])) if found else None


def _is_error(x: object) -> bool:
    return isinstance(x, checkify.Error)


def plain_gradient(program: Program) -> Node | None:
    """A product in a backward pass that was not planned."""
    for node in program.nodes:
        if any(frame.name == tracing.SCOPE for frame in node.frames):
            continue
        if versions.is_transposed(node.name_stack) and matmuls_in([node]):
            return node
        if found := next(filter(None, map(plain_gradient, node.bodies)), None):
            return found
    return None


def is_differentiated_again(program: Program, outer: int = 0) -> bool:
    """Whether a planned gradient lies under another derivative than its own.

    A `jit` or a loop between the two hides that while the gradient is traced.
    """
    for node in program.nodes:
        count = outer + versions.derivatives_around(node.name_stack, tracing.SCOPE)
        if any(frame.name == tracing.SCOPE for frame in node.frames):
            if count > 1:
                return True
        elif any(is_differentiated_again(body, count) for body in node.bodies):
            return True
    return False
