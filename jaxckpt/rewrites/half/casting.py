"""Runs a float32 function's trace again, with its products in half precision."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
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
from jaxckpt.rewrites.half import angles, regions, rules, softmax
from jaxckpt.rewrites.half.rules import Origin
from jaxckpt.types import Aval, PyTree, Value

# The gradients from so few uses of an activation are added in half precision, as its terms are.
_FEW_USES = 4


@dataclasses.dataclass(frozen=True)
class HalfPrecision:
    """The rewrite that runs float32 products and convolutions, and what lies between, in `dtype`.

    Arguments, results and gradients keep their types.
    """

    dtype: np.dtype

    def __call__(self, program: Program) -> Program:
        avals = (program.avals[v] for v in program.inputs)
        return trace(functools.partial(_run_given, program, self.dtype), *avals)

    def notes(self, rewritten: Program) -> list[str]:
        def products(program: Program) -> Iterator[Node]:
            for node in program.nodes:
                yield from [node] if rules.is_matmul(node, program) else ()
                yield from (inner for body in node.bodies for inner in products(body))

        left = list(products(rewritten))
        return [
            f"precision= leaves {len(left)} product{'s' * (len(left) > 1)} in float32, the first "
            f"at {node.source}. It does so with those that feed a sine or cosine, meet a constant "
            "out of range, or lie in a solver, a kernel or a shard_map."
            for node in left[:1]
        ]


def autocast(fn: Callable[..., PyTree], dtype: DTypeLike) -> Callable[..., PyTree]:
    """`HalfPrecision` for a pure function of array pytrees, such as a derivative's rule."""
    half = half_type(dtype)

    def cast(*args: PyTree, **kwargs: PyTree) -> PyTree:
        jaxpr, form = jax.make_jaxpr(fn, return_shape=True)(*args, **kwargs)
        results = _run_given(read(jaxpr), half, *jax.tree.leaves((args, kwargs)))
        return jax.tree.unflatten(jax.tree.structure(form), results)

    return cast


def half_type(dtype: DTypeLike) -> np.dtype:
    for half in (jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float16)):
        if dtype == half.name if isinstance(dtype, str) else dtype in (half, half.type):
            return half
    raise ConfigError(f"precision must be 'bfloat16' or 'float16', not {dtype!r}.")


class _Value(NamedTuple):
    """An array, which may be in half precision where the trace has float32."""

    array: Value
    kind: Origin


def _values(arrays: Sequence[Value], kinds: Sequence[Origin]) -> list[_Value]:
    return [_Value(*pair) for pair in zip(arrays, kinds, strict=True)]


def _as(array: Value, dtype: np.dtype) -> Any:
    return array if jax.typeof(array).dtype == dtype else lax.convert_element_type(array, dtype)


def _restored(array: Value, aval: Aval) -> Any:
    return _as(array, jnp.float32) if rules.is_single(aval) else array


def _jit_as(name: str, fn: Callable[..., Any]) -> Callable[..., Any]:
    fn.__name__ = name
    return jax.jit(fn)


def _run_given(program: Program, half: np.dtype, *arrays: Value) -> list[jax.Array]:
    results = _run_whole(program, [_Value(x, Origin.GIVEN) for x in arrays], half)
    return list(map(jnp.asarray, results))


def _run_whole(
    program: Program, args: Sequence[_Value], half: np.dtype, exact: Collection[int] | None = None
) -> list[Value]:
    """The program's results, in the types that it was traced with."""
    exact = angles.feeding_angles(program) if exact is None else exact
    results = _Run(program, half, [False] * len(program.outputs), exact)(args)
    pairs = zip(results, program.outputs, strict=True)
    return [_restored(result.array, program.avals[v]) for result, v in pairs]


class _Run:
    """One pass through a program.

    `wanted` says which of its results lead on to a product. The values in `exact` stay in float32.
    """

    def __init__(
        self, program: Program, half: np.dtype, wanted: Sequence[bool], exact: Collection[int]
    ) -> None:
        self.program, self.half, self.exact = program, half, exact
        uses = Counter(v for node in program.nodes for v in node.inputs)
        self.shared = {v for v, count in uses.items() if count > _FEW_USES}
        leading = rules.leads_to_matmul(program, rules.chosen(program.outputs, wanted))
        self.roundable = leading - set(rules.chosen(program.outputs, [not w for w in wanted]))
        self.values = {
            v: _Value(x, rules.constant_kind(x, program.avals[v], half))
            for v, x in program.given.items()
        }
        self.rounded: dict[int, Any] = {}
        self.softmaxes = softmax.find_softmaxes(program)
        self.softmax_terms = {found.terms for found in self.softmaxes.values()}

    def __call__(self, args: Sequence[_Value]) -> list[_Value]:
        self.values.update(
            zip(self.program.inputs, self.kept(self.program.inputs, args), strict=True)
        )
        self.span(0, len(self.program.nodes), depth=0)
        return [self.values[v] for v in self.program.outputs]

    def kept(self, names: Sequence[int], values: Sequence[_Value]) -> list[_Value]:
        """An activation with many uses is widened, so that their gradients are added in float32."""
        return [
            x._replace(array=_restored(x.array, self.program.avals[v]))
            if v in self.shared and x.kind != Origin.GIVEN
            else x
            for v, x in zip(names, values, strict=True)
        ]

    def span(self, start: int, stop: int, depth: int) -> None:
        """Runs nodes that share `depth` frames, and enters their further frames again.

        So each cast, and each rebuilt loop, belongs to the same layer as its node.
        """
        for frame, low, high in regions.divide(self.program, start, stop, depth):
            inside = functools.partial(self.span, low, high, depth + 1)
            if frame is None:
                self.stretch(low, high)
            elif frame.jitted:
                self.enclose(low, high, inside, functools.partial(_jit_as, frame.name))
            else:
                with jax.named_scope(frame.name):
                    inside()

    def stretch(self, start: int, stop: int) -> None:
        def apply(node: Node, _: object) -> list[_Value]:
            return self.kept(node.outputs, self.step(node.unscoped()))

        run = functools.partial(evaluate, self.program, self.values, start, stop, apply=apply)
        # The backward pass of a normalization reads several float32 arrays. They are
        # cheap to make again from its input, which is half the size of one.
        taken, given = self.program.boundary(start, stop)
        if (
            regions.normalizes(self.program, start, stop, self.softmax_terms)
            and not self.roundable.isdisjoint(given)
            and any(self.values[v].kind != Origin.GIVEN for v in self.singles(taken))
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
        self.rounded = rounded

    def step(self, node: Node) -> list[_Value]:
        kinds = [self.values[v].kind for v in self.singles(node.inputs)]
        exact = any(v in self.exact for v in node.outputs)
        if exact and not node.is_a(Op.CHECKPOINT) and not rules.holds_matmuls(node):
            kind = Origin.WIDE if node.is_a(Op.MATMUL) else max(kinds, default=Origin.GIVEN)
            return [_Value(x, kind and max(kind, Origin.WIDE)) for x in node.apply(self.wide(node))]
        if rules.is_matmul(node, self.program) and Origin.EXTREME not in kinds:
            product = params.with_result_type(node, self.half)
            return _values(product.apply(self.narrow(node)), [Origin.HALF])
        if node.outputs and (found := self.softmaxes.get(node.outputs[0])):
            (result,) = node.apply(self.wide(node))
            logits = _as(self.values[found.logits].array, jnp.float32)
            for transpose in found.transposes:
                (logits,) = transpose.unscoped().apply([logits])
            return [_Value(softmax.rounded(logits, result, found.axes, self.half), Origin.HALF)]
        if node.is_a(Op.CHECKPOINT) or (node.is_a(Op.CALL) and rules.holds_matmuls(node)):
            return self.call(node)
        if rules.holds_matmuls(node):
            return [_Value(x, Origin.WIDE) for x in self.nested(node)]
        harmless = rules.is_harmless(node, self.program)
        kind = rules.result_kind(node, kinds, harmless=harmless, dtype=self.half)
        return [_Value(x, kind) for x in self.plain(node, kind)]

    def plain(self, node: Node, kind: Origin) -> list[Value]:
        """Runs a node that holds no product."""
        operands = [self.values[v] for v in self.singles(node.inputs)]
        if kind != Origin.HALF or not self.singles(node.outputs):
            return node.apply(self.wide(node))
        varying = (v for v in self.singles(node.inputs) if v not in self.program.literals)
        sums = any(params.repeats(node, self.program, v) for v in varying)
        if node.is_a(Op.SELECTION) and all(
            jax.typeof(x.array).dtype == self.half for x in operands
        ):
            return self.through_single(node) if sums else node.apply(self.narrow(node))
        if self.roundable.isdisjoint(node.outputs):
            return node.apply(self.wide(node))
        # A weight or constant is not rounded first, and its gradient is summed in float32.
        mixed = node.is_a(Op.ARITHMETIC) and any(x.kind == Origin.GIVEN for x in operands)
        if mixed or params.sets_type(node) or node.is_a(Op.CUSTOM_DERIVATIVE):
            return self.through_single(node)
        if sums and node.is_a(Op.MUL, Op.DIV):  # Its backward pass would keep widened operands.
            return jax.checkpoint(lambda: self.through_single(node), prevent_cse=False)()
        return self.through_single(node) if sums else node.apply(self.narrow(node))

    def through_single(self, node: Node) -> list[Value]:
        """Runs a node in float32, and so its backward pass too, and rounds its results."""
        results = zip(node.apply(self.wide(node)), node.outputs, strict=True)
        return [_as(x, self.half) if self.singles([v]) else x for x, v in results]

    def singles(self, values: Sequence[int]) -> list[int]:
        return [v for v in values if rules.is_single(self.program.avals[v])]

    def wide(self, node: Node) -> list[Value]:
        return [_restored(self.values[v].array, self.program.avals[v]) for v in node.inputs]

    def narrow(self, node: Node) -> list[Value]:
        for v in self.singles(node.inputs):
            array, kind = self.values[v]
            # An activation is rounded once, so that one copy is kept. A shared weight is rounded
            # for each use, so that its gradients are added in float32.
            if kind == Origin.GIVEN or v in self.shared or v not in self.rounded:
                self.rounded[v] = _as(array, self.half)
        return [self.rounded.get(v, self.values[v].array) for v in node.inputs]

    def call(self, node: Node) -> list[_Value]:
        """Runs a checkpoint, or a `jit` that names shardings. Half precision crosses its edge."""
        (body,) = node.bodies
        arrays, kinds = ([self.values[v][part] for v in node.inputs] for part in (0, 1))
        after: list[Origin] = []

        def run(*arrays: Value) -> list[Value]:
            wanted = [v in self.roundable for v in node.outputs]
            results = _Run(body, self.half, wanted, angles.inside(node, body, self.exact))(
                _values(arrays, kinds)
            )
            after[:] = [result.kind for result in results]
            return [result.array for result in results]

        return _values(nesting.wrapped_as(node, run)(*arrays), after)

    def nested(self, node: Node) -> list[Value]:
        """Rebuilds a loop, branch or custom derivative. Its results keep their traced types."""
        args = self.wide(node)

        def runner(body: Program, operands: Sequence[int | None]) -> nesting.Function:
            kinds = [Origin.WIDE if v is None else self.values[v].kind for v in operands]
            exact = angles.inside(node, body, self.exact)
            return lambda *arrays: _run_whole(body, _values(arrays, kinds), self.half, exact)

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
            f"The matrix products inside a {node.name} stay in float32, as precision= cannot "
            "reach into it. Cast their operands yourself to run them in half precision.",
        )
        return node.apply(args)
