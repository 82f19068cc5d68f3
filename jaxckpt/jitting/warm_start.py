"""Starts a step from its cached StableHLO, with one trace of the function as under `jax.jit`.

Applying a cached plan still traces the function four times, and the rewritten loss is slower to
trace than the plain one. So the planned program is cached as well, by `jax.export`. Its key is the
function's own StableHLO and constants, which decide every result. That takes one plain trace.

A step that cannot be exported, or whose arguments the planner moves, has only its plan cached.
"""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.export
from jax.extend import core
from jax.interpreters import mlir

from jaxckpt.devices import agreement
from jaxckpt.fallbacks import tolerate
from jaxckpt.ir import versions
from jaxckpt.ir.identity import digest
from jaxckpt.ir.program import byte_size, read
from jaxckpt.jitting import dispatch
from jaxckpt.jitting.calls import JitSettings
from jaxckpt.jitting.request import Request, traced_by
from jaxckpt.jitting.tracing import Census
from jaxckpt.planning import cache
from jaxckpt.planning.budget import resolve_limits
from jaxckpt.planning.compile import peak_of
from jaxckpt.planning.planner import Planned
from jaxckpt.problem.xla_options import compiler_options
from jaxckpt.types import Value

# An export holds its constants, so a step that closes over more bytes than this is not exported.
_MAX_CONSTANTS = 2**24


class Loaded(NamedTuple):
    """A step that was compiled from its export, and the JSON of the plan that it follows."""

    call: Callable[..., Any]
    traced: jax.stages.Traced
    compiled: jax.stages.Compiled
    plan: str


class WarmStart:
    """The cached program of one call. It holds what `resolve_limits` asks of a step."""

    held_bytes = 0

    def __init__(self, request: Request, settings: JitSettings) -> None:
        self.request, census = request, Census()
        self.placement, self.given_bytes = request.context.placement, request.context.given_bytes
        # Without `keep_unused`, functions that read different arguments could lower alike.
        self._plain = functools.partial(request.plain_jit, census, keep_unused=True)
        with request.call_context():
            self._traced = traced_by(self._plain(), request.arguments)
        program = read(self._traced.jaxpr)
        self._constants = program.constants()
        self.limits = resolve_limits(self, settings.memory, tune=settings.tune)

        def identity() -> object:
            with request.call_context():
                text = self._traced.lower().as_text()
            # The text leaves out constants that have become arguments, and the digest has those.
            signature = text.partition("@main(")[2].partition("\n")[0]
            is_whole = signature.count("%arg") == len(jax.tree.leaves(self._traced.args_info))
            return "program", text, is_whole or digest(program), census.names, request.identity()

        is_small = sum(map(byte_size, self._constants)) <= _MAX_CONSTANTS
        self._entry = None
        if is_small and not self._traced.jaxpr.effects:
            self._entry = cache.entry_for(self.placement, self.limits, settings.options, identity)

    @classmethod
    def of(cls, request: Request, settings: JitSettings) -> "WarmStart | None":
        """Returns the call's warm start, or None if it can have none."""
        placement = request.context.placement
        is_fixed = not (placement.may_shard or agreement.spans_processes(placement))
        has_budget = settings.memory.max_memory_bytes or settings.tune or placement.target
        # A strategy may name modules, which the key does not see.
        if not (has_budget and placement.attached and is_fixed) or settings.options.strategy:
            return None
        with _optional("The plain step cannot be lowered, so its program is not cached"):
            return cls(request, settings)
        return None

    def closed_over_bytes(self) -> int:
        return self.placement.bytes_in(self._constants) if versions.constants_are_arguments() else 0

    def load(self) -> Loaded | None:
        """Compiles the cached program, if there is one and the compiler says that it fits."""
        found = self._entry.read() if self._entry else None
        if found and not found.program:  # An earlier run found that it cannot be exported.
            self._entry = None
        elif found:
            with _optional("The cached program cannot be loaded"):
                return self._compiled(found)
        return None

    def save(self, planned: Planned) -> None:
        """Caches a planned step's program, if its export is the same step within the same budget.

        The export is compiled once here, so that JAX's own cache holds it for the next run.
        """
        if self._entry is None:
            return
        plan, program, executable = planned.encode(), b"", planned.executable
        if (
            executable.compiled
            and not executable.host_bytes
            and self._has_form_of(executable.traced)
        ):
            with _optional("The planned step cannot be exported, so only its plan is cached"):
                found = cache.Cached(plan, self._exported(executable.traced))
                if (loaded := self._compiled(found)) and _is_alike(
                    loaded.compiled, executable.compiled
                ):
                    program = found.program
        self._entry.write(plan, program)

    def _has_form_of(self, planned: jax.stages.Traced) -> bool:
        """Tells whether the plain trace's structure can be put around the planned program."""
        one, other = (
            (x.in_tree, jax.tree.structure(x.out_info), x.jaxpr.out_avals)
            for x in (self._traced, planned)
        )
        return one == other

    def _exported(self, traced: jax.stages.Traced) -> bytes:
        """Serializes a trace as a function of flat arrays, since pytrees may hold any object."""
        with dispatch.permitting(), self.request.call_context():
            # JAX refuses to export a kernel that a later version may lack. Versions are in the key.
            kernels = set(re.findall(r'custom_call @"?([^\s("]+)', traced.lower().as_text()))
            checks = list(map(jax.export.DisabledSafetyCheck.custom_call, sorted(kernels)))
            export = jax.export.export(
                jax.jit(core.jaxpr_as_fun(traced.jaxpr)),
                disabled_checks=checks,
            )
            return bytes(export(*traced.jaxpr.in_avals).serialize())

    def _compiled(self, found: cache.Cached) -> Loaded | None:
        request, exported = self.request, jax.export.deserialize(bytearray(found.program))
        form, avals = jax.tree.structure(self._traced.out_info), self._traced.jaxpr.out_avals
        plain = self._plain()
        as_written = plain.jitted_fn if request.is_nnx else plain

        @functools.wraps(request.fn, updated=())
        def step(*args: Any, **kwargs: Any) -> Any:
            if dispatch.is_eager():  # `debug_nans` looks for the operation, which an export hides.
                return as_written(*args, **kwargs)
            arrays = jax.tree.leaves(request.chosen("static").blanked((args, kwargs)))
            results = _exported_p.bind(*arrays, call=exported.call, avals=tuple(avals))
            return jax.tree.unflatten(form, results)

        # The compiler must count an argument that the step does not read.
        options: dict[str, Any] = request.options | {"keep_unused": True}
        xla = compiler_options(self.placement.device.platform, overrides=request.compiler_options)
        if request.is_nnx:
            jitted = dispatch.with_inner(plain, step, xla, (), options)
        else:
            jitted = dispatch.guarded_jit(step, is_nnx=False, compiler_options=xla, **options)
        with dispatch.permitting(), request.call_context():
            traced = traced_by(jitted, request.arguments)
            compiled = traced.lower().compile()
        peak = peak_of(compiled) + sum(map(byte_size, self._constants))
        size = json.loads(found.plan)["max_memory_bytes"]
        if peak > self.limits.budgets[-1].met_by(size).size:
            return None
        return Loaded(request.for_user(jitted), traced, compiled, found.plan)


def _is_alike(one: jax.stages.Compiled, other: jax.stages.Compiled) -> bool:
    """Tells whether two executables put their results in the same places."""
    infos = jax.tree.leaves(one.out_info)
    ours, theirs = (jax.tree.leaves(x.output_shardings) for x in (one, other))
    triples = zip(ours, theirs, infos, strict=True)
    return all(a.is_equivalent_to(b, info.ndim) for a, b, info in triples)


@contextlib.contextmanager
def _optional(outcome: str) -> Iterator[None]:
    """Logs any error and goes on. Planning then runs as usual, and raises what is the user's."""
    try:
        yield
    except Exception as error:
        tolerate(error, outcome, expected=(NotImplementedError, ValueError))


def _call(*args: Value, call: Callable[..., list[Value]], avals: object) -> list[Value]:
    return call(*args)


# Called directly, an export would commit its results to their device and drop their weak types. The
# next call's arguments would then differ from the first's, and need a step of their own.
_exported_p = core.Primitive("jaxckpt_exported")
_exported_p.multiple_results = True
_exported_p.def_impl(_call)
_exported_p.def_abstract_eval(lambda *args, call, avals: avals)
mlir.register_lowering(_exported_p, mlir.lower_fun(_call))
