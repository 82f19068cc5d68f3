"""Runs a float32 function's trace again, with its matmuls in half precision.

Casting every array would ruin sums, softmaxes and position angles, and casting only at matmuls
would leave the activations between them in float32. So each value is tagged with what it is made
of, and `rules` decides from the tags which other operations run in half precision too.
"""

import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxckpt.callers import warn
from jaxckpt.errors import ConfigError
from jaxckpt.ir import nesting, params
from jaxckpt.ir.derivatives import with_rule
from jaxckpt.ir.evaluate import evaluate
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program, read, trace
from jaxckpt.rewrites.half import angles, rules, scopes, softmax
from jaxckpt.rewrites.half.rules import Origin
from jaxckpt.types import Aval, PyTree, Value

# The gradients from so few uses of an activation are added in half precision, as its terms are.
_FEW_USES = 4


@dataclasses.dataclass(frozen=True)
class HalfPrecision:
    """The rewrite that runs float32 matmuls and convolutions, and what lies between, in `dtype`.

    Calling it returns a new program. Arguments, results and gradients keep their dtypes.
    """

    dtype: np.dtype

    def __call__(self, program: Program) -> Program:
        avals = (program.avals[v] for v in program.inputs)
        return trace(functools.partial(_run_given, program, self.dtype), *avals)

    def notes(self, rewritten: Program) -> list[str]:
        """Returns a note for the plan's report if matmuls are left in float32 in `rewritten`."""
        programs = [rewritten, *(body for node in rewritten.walk() for body in node.bodies)]
        castable = {node for x in programs for node in x.nodes if rules.is_castable_matmul(node, x)}
        if not castable:
            return []
        first = next(node for node in rewritten.walk() if node in castable)
        count = "1 matmul" if len(castable) == 1 else f"{len(castable)} matmuls"
        return [
            f"precision= leaves {count} in float32, the first at {first.source}. It does so with "
            "those that feed a sine or cosine, meet a constant out of range, or lie in a solver, "
            "a kernel or a shard_map."
        ]


def autocast(fn: Callable[..., PyTree], dtype: DTypeLike) -> Callable[..., PyTree]:
    """Applies `HalfPrecision` to a pure function of array pytrees, such as a derivative's rule."""
    half = half_type(dtype)

    def cast(*args: PyTree, **kwargs: PyTree) -> PyTree:
        jaxpr, form = jax.make_jaxpr(fn, return_shape=True)(*args, **kwargs)
        results = _run_given(read(jaxpr), half, *jax.tree.leaves((args, kwargs)))
        return jax.tree.unflatten(jax.tree.structure(form), results)

    return cast


def half_type(dtype: DTypeLike) -> np.dtype:
    """Returns bfloat16 or float16 for a name or dtype, and raises `ConfigError` for any other."""
    for half in (jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float16)):
        if dtype == half.name if isinstance(dtype, str) else dtype in (half, half.type):
            return half
    raise ConfigError(f"precision must be 'bfloat16' or 'float16', not {dtype!r}.")


class _Tagged(NamedTuple):
    """An array with its origin. It may be in half precision where the trace has float32."""

    array: Value
    origin: Origin


def _tagged(arrays: Sequence[Value], origins: Sequence[Origin]) -> list[_Tagged]:
    return [_Tagged(*pair) for pair in zip(arrays, origins, strict=True)]


def _as(array: Value, dtype: np.dtype) -> Any:
    return array if jax.typeof(array).dtype == dtype else lax.convert_element_type(array, dtype)


def _restored(array: Value, aval: Aval) -> Any:
    """Casts an array back to float32 if `aval`, its type in the trace, has that dtype."""
    return _as(array, jnp.float32) if rules.is_float32(aval) else array


def _jit_as(name: str, fn: Callable[..., Any]) -> Callable[..., Any]:
    fn.__name__ = name
    return jax.jit(fn)


def _run_given(program: Program, half: np.dtype, *arrays: Value) -> list[jax.Array]:
    """Runs a program in half precision on arrays that count as weights or data."""
    args, exact = [_Tagged(x, Origin.GIVEN) for x in arrays], angles.feeding_angles(program)
    return list(map(jnp.asarray, _run_whole(program, args, half, exact)))


def _run_whole(
    program: Program, args: Sequence[_Tagged], half: np.dtype, exact: Collection[int]
) -> list[Value]:
    """Runs a program in half precision, and returns its results in their traced dtypes."""
    results = _CastingRun(program, half, [False] * len(program.outputs), exact)(args)
    pairs = zip(results, program.outputs, strict=True)
    return [_restored(result.array, program.avals[v]) for result, v in pairs]


class _CastingRun:
    """One run of a program in half precision.

    Args:
        wanted: For each result, whether it leads on to a matmul outside the program.
        exact: The values that must stay in float32.
    """

    def __init__(
        self, program: Program, half: np.dtype, wanted: Sequence[bool], exact: Collection[int]
    ) -> None:
        self.program, self.half, self.exact = program, half, exact
        uses = Counter(v for node in program.nodes for v in node.inputs)
        self.shared = {v for v, count in uses.items() if count > _FEW_USES}
        leading = rules.leads_to_matmul(program, itertools.compress(program.outputs, wanted))
        ending = {v for v, leads_on in zip(program.outputs, wanted, strict=True) if not leads_on}
        self.roundable = leading - ending
        self.values = {
            v: _Tagged(x, rules.constant_origin(x, program.avals[v], half))
            for v, x in program.given.items()
        }
        self.rounded: dict[int, Any] = {}
        self.softmaxes = softmax.find_softmaxes(program)
        self.softmax_terms = {found.terms for found in self.softmaxes.values()}

    def __call__(self, args: Sequence[_Tagged]) -> list[_Tagged]:
        inputs = self.program.inputs
        self.values.update(zip(inputs, self.widen_shared(inputs, args), strict=True))
        self.run_scoped(0, len(self.program.nodes), depth=0)
        return [self.values[v] for v in self.program.outputs]

    def widen_shared(self, names: Sequence[int], values: Sequence[_Tagged]) -> list[_Tagged]:
        """Widens the activations with many uses, so that their gradients are added in float32."""

        def widened(v: int, x: _Tagged) -> _Tagged:
            is_shared = v in self.shared and x.origin != Origin.GIVEN
            return _Tagged(_restored(x.array, self.program.avals[v]), x.origin) if is_shared else x

        return list(map(widened, names, values))

    def run_scoped(self, start: int, stop: int, depth: int) -> None:
        """Runs nodes that share `depth` frames, and enters their further frames again.

        So each cast, and each rebuilt loop, belongs to the same layer as its node.
        """
        for frame, low, high in scopes.split_by_scope(self.program, start, stop, depth):
            inside = functools.partial(self.run_scoped, low, high, depth + 1)
            if frame is None:
                self.run_stretch(low, high)
            elif frame.jitted:
                self.enclose(low, high, inside, functools.partial(_jit_as, frame.name))
            else:
                with jax.named_scope(frame.name):
                    inside()

    def run_stretch(self, start: int, stop: int) -> None:
        """Runs nodes with no further frames, under a checkpoint if they are a normalization."""

        def apply(node: Node, _: object) -> list[_Tagged]:
            return self.widen_shared(node.outputs, self.step(node.unscoped()))

        run = functools.partial(evaluate, self.program, self.values, start, stop, apply=apply)
        # The backward pass of a normalization reads several float32 arrays. They are
        # cheap to make again from its input, which is half the size of one.
        taken, given = self.program.boundary(start, stop)
        if (
            scopes.normalizes(self.program, start, stop, self.softmax_terms)
            and not self.roundable.isdisjoint(given)
            and any(self.values[v].origin != Origin.GIVEN for v in self.float32s(taken))
        ):
            self.enclose(start, stop, run, jax.checkpoint)
        else:
            run()

    def enclose(
        self, start: int, stop: int, run: Callable[[], None], wrap: Callable[..., Any]
    ) -> None:
        """Calls `run`, which runs a range of nodes, under a transformation such as `jax.jit`."""
        given, rounded = self.program.boundary(start, stop)[1], dict(self.rounded)

        def enclosed() -> list[Value]:
            run()
            return [self.values[v].array for v in given]

        for v, array in zip(given, wrap(enclosed)(), strict=True):
            self.values[v] = self.values[v]._replace(array=array)
        self.rounded = rounded  # The casts made inside are tracers of the inner trace.

    def step(self, node: Node) -> list[_Tagged]:
        """Runs one node in the precision that suits it, and returns its tagged results."""
        origins = [self.values[v].origin for v in self.float32s(node.inputs)]
        exact = any(v in self.exact for v in node.outputs)
        if exact and not node.is_a(Op.CHECKPOINT) and not rules.holds_matmuls(node):
            origin = Origin.WIDE if node.is_a(Op.MATMUL) else max(origins, default=Origin.GIVEN)
            origin = origin if origin == Origin.GIVEN else max(origin, Origin.WIDE)
            return [_Tagged(x, origin) for x in node.apply(self.wide(node))]
        if rules.is_castable_matmul(node, self.program) and Origin.EXTREME not in origins:
            matmul = params.with_result_type(node, self.half)
            return _tagged(matmul.apply(self.narrow(node)), [Origin.HALF])
        if node.outputs and (found := self.softmaxes.get(node.outputs[0])):
            (result,) = node.apply(self.wide(node))
            logits = _as(self.values[found.logits].array, jnp.float32)
            for transpose in found.transposes:
                (logits,) = transpose.unscoped().apply([logits])
            return [_Tagged(softmax.rounded(logits, result, found.axes, self.half), Origin.HALF)]
        if node.is_a(Op.CHECKPOINT) or (node.is_a(Op.CALL) and rules.holds_matmuls(node)):
            return self.call(node)
        if rules.holds_matmuls(node):
            return [_Tagged(x, Origin.WIDE) for x in self.nested(node)]
        origin = rules.result_origin(node, self.program, origins, self.half)
        return [_Tagged(x, origin) for x in self.plain(node, origin)]

    def plain(self, node: Node, origin: Origin) -> list[Value]:
        """Runs a node that holds no matmul, given the `origin` of its results."""
        operands = [self.values[v] for v in self.float32s(node.inputs)]
        if origin != Origin.HALF or not self.float32s(node.outputs):
            return node.apply(self.wide(node))
        varying = (v for v in self.float32s(node.inputs) if v not in self.program.literals)
        # The gradient of an operand that is read many times is a sum, which needs float32.
        sums = any(params.repeats(node, self.program, v) for v in varying)
        is_rounded = all(jax.typeof(x.array).dtype == self.half for x in operands)
        if not (node.is_a(Op.SELECTION) and is_rounded):  # Such a selection rounds nothing more.
            if self.roundable.isdisjoint(node.outputs):
                return node.apply(self.wide(node))
            # A weight or constant is not rounded first, and its gradient is summed in float32.
            mixed = node.is_a(Op.ARITHMETIC) and any(x.origin == Origin.GIVEN for x in operands)
            if mixed or params.sets_type(node) or node.is_a(Op.CUSTOM_DERIVATIVE):
                return self.through_float32(node)
            if sums and node.is_a(Op.MUL, Op.DIV):  # Its backward pass would keep wide operands.
                return jax.checkpoint(lambda: self.through_float32(node), prevent_cse=False)()
        return self.through_float32(node) if sums else node.apply(self.narrow(node))

    def through_float32(self, node: Node) -> list[Value]:
        """Runs a node in float32, and so its backward pass too, and rounds its results."""
        results = zip(node.apply(self.wide(node)), node.outputs, strict=True)
        return [_as(x, self.half) if self.float32s([v]) else x for x, v in results]

    def float32s(self, values: Sequence[int]) -> list[int]:
        """Returns the `values` that are float32 in the trace."""
        return [v for v in values if rules.is_float32(self.program.avals[v])]

    def wide(self, node: Node) -> list[Value]:
        """Returns a node's operands in their traced dtypes."""
        return [_restored(self.values[v].array, self.program.avals[v]) for v in node.inputs]

    def narrow(self, node: Node) -> list[Value]:
        """Returns a node's operands, with the float32 ones in half precision."""
        for v in self.float32s(node.inputs):
            array, origin = self.values[v]
            # An activation is rounded once, so that one copy is kept. A shared weight is rounded
            # for each use, so that its gradients are added in float32.
            if origin == Origin.GIVEN or v in self.shared or v not in self.rounded:
                self.rounded[v] = _as(array, self.half)
        return [self.rounded.get(v, self.values[v].array) for v in node.inputs]

    def call(self, node: Node) -> list[_Tagged]:
        """Runs a checkpoint, or a `jit` that names shardings. Half precision crosses its edge."""
        (body,) = node.bodies
        arrays, origins = ([self.values[v][part] for v in node.inputs] for part in (0, 1))
        after: list[Origin] = []

        def run(*arrays: Value) -> list[Value]:
            wanted = [v in self.roundable for v in node.outputs]
            exact = angles.inside(node, body, self.exact)
            results = _CastingRun(body, self.half, wanted, exact)(_tagged(arrays, origins))
            after[:] = [result.origin for result in results]
            return [result.array for result in results]

        return _tagged(nesting.wrapped_as(node, run)(*arrays), after)

    def nested(self, node: Node) -> list[Value]:
        """Rebuilds a loop, branch or custom derivative. Its results keep their traced types."""
        args = self.wide(node)

        def runner(body: Program, operands: Sequence[int | None]) -> nesting.Function:
            origins = [Origin.WIDE if v is None else self.values[v].origin for v in operands]
            exact = angles.inside(node, body, self.exact)
            return lambda *arrays: _run_whole(body, _tagged(arrays, origins), self.half, exact)

        feeds_angle = node.is_a(Op.CUSTOM_DERIVATIVE) and any(v in self.exact for v in node.outputs)
        if feeds_angle or rules.is_solver(node):
            return node.apply(args)
        if node.is_a(Op.CUSTOM_DERIVATIVE):
            primal = runner(node.bodies[0], node.inputs)
            return with_rule(node, args, primal, lambda fn: autocast(fn, self.half))
        if node.scan is not None:
            # Scanned arrays may come in as they are. Constants may not: their gradients add up.
            fixed = node.scan.consts + node.scan.carry
            args[fixed:] = [self.values[v].array for v in node.inputs[fixed:]]
        if nesting.is_control_flow(node):
            return nesting.control_flow(node, args, runner)
        warn(
            f"The matmuls inside a {node.name} stay in float32, as precision= cannot reach into "
            "it. Cast their operands yourself to run them in half precision.",
        )
        return node.apply(args)
