"""Lets a rewrite transform a function with a custom derivative, and its rule along with it.

Running the body of a `custom_jvp` or `custom_vjp` in another way would lose its rule, and JAX has
no public way to read that rule. So it is reached by differentiating the original node, and the
transformed function gets a new rule that is made from the result.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.interpreters.ad import Zero, instantiate_zeros

from jaxckpt.ir import params
from jaxckpt.ir.flow import downstream
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program, is_float, trace
from jaxckpt.types import Aval, PyTree, Value

Function = Callable[..., list[Value]]
Transform = Callable[[Callable[..., Any]], Callable[..., Any]]

_rules: "weakref.WeakKeyDictionary[Node, dict[object, Rule]]" = weakref.WeakKeyDictionary()
# The nodes whose rules refuse to be traced for all operands.
_refusing: "weakref.WeakSet[Node]" = weakref.WeakSet()


def with_rule(node: Node, args: list[Value], primal: Function, transform: Transform) -> list[Value]:
    """Calls `primal` on `args` in place of a `custom_jvp` or `custom_vjp` node.

    Its derivative is `transform` applied to the node's own. Only the arguments that need a gradient
    are differentiated, as a rule may refuse the others.
    """
    floats = [i for i, var in enumerate(node.eqn.outvars) if is_float(var.aval)]

    def jvp(args: Sequence[Value], tangents: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        places = _differentiated(node, [not isinstance(x, SymbolicZero) for x in tangents])

        def pushed(args: Sequence[Value], tangents: list[Value]) -> Any:
            fn = _function_of(node, args, places, floats)
            return jax.jvp(fn, [args[i] for i in places], tangents, has_aux=True)[1:]

        changes, results = transform(pushed)(args, [tangents[i] for i in places])
        zeros = [np.zeros(x.shape, jax.dtypes.float0) for x in results]
        return results, _replaced(zeros, floats, changes)

    def forward(*primals: PyTree) -> tuple[list[Value], Any]:
        places = _differentiated(node, [x.perturbed for x in primals])

        def run(*args: Value) -> tuple[list[Value], Any]:
            fn = _function_of(node, args, places, floats)
            _, pullback, results = jax.vjp(fn, *(args[i] for i in places), has_aux=True)
            return results, pullback

        results, pullback = transform(run)(*(x.value for x in primals))
        return results, (pullback, dict.fromkeys(places))  # A dict's keys are not traced.

    def backward(kept: Any, cotangents: Sequence[Value]) -> tuple[Any, ...]:
        pullback, places = kept
        given = (cotangents[i] for i in floats)
        dense = [zeros_of(x.aval) if isinstance(x, SymbolicZero) else x for x in given]
        pulled = transform(lambda f, x: f(x))(pullback, dense)
        return tuple(_replaced([None] * len(node.inputs), sorted(places), pulled))

    return _with_derivative(node, primal, jvp, (forward, backward))(*args)


class Rule(NamedTuple):
    """A custom derivative rule, traced to a program.

    Attributes:
        program: Takes the node's operands and gives its results first. A `custom_jvp`'s also takes
            the tangents of `differentiated` and gives those of `floats`. A `custom_vjp`'s takes the
            cotangents of `floats` and gives those of `differentiated`.
        differentiated: The positions of the operands that need a gradient.
        floats: The positions of the float results that take part in the derivative.
    """

    program: Program
    differentiated: list[int]
    floats: list[int]


def _rule_of(node: Node, needs_grad: Sequence[bool], has_cotangent: Sequence[bool] = ()) -> Rule:
    """Traces a node's rule for these operands and results. By default all results count."""
    ins, outs = ([var.aval for var in side] for side in (node.eqn.invars, node.eqn.outvars))
    places, counts = _differentiated(node, needs_grad), has_cotangent or [True] * len(outs)
    floats = [i for i, x in enumerate(outs) if is_float(x) and counts[i]]

    def derivative(args: list[Value], linear: list[Value]) -> list[Value]:
        fn, primals = _function_of(node, args, places, floats), [args[i] for i in places]
        if node.is_a(Op.CUSTOM_JVP):
            _, tangents, results = jax.jvp(fn, primals, linear, has_aux=True)
            return [*results, *tangents]
        _, pullback, results = jax.vjp(fn, *primals, has_aux=True)
        return [*results, *pullback(linear)]

    known, key = _rules.setdefault(node, {}), (tuple(places), tuple(floats))
    if key not in known:
        linear = [ins[i] for i in places] if node.is_a(Op.CUSTOM_JVP) else [outs[i] for i in floats]
        with jax.sharding.use_abstract_mesh(node.mesh):
            known[key] = Rule(trace(derivative, ins, linear), places, floats)
    return known[key]


def full_rule_of(node: Node) -> Rule | None:
    """Traces a node's rule for all operands, or returns None if the rule refuses that."""
    # Equinox's solvers do refuse, and JAX's cache of their forward rule does not survive that.
    if node in _refusing or "equinox" in params.defining_file(node).parts:
        return None
    try:
        return _rule_of(node, [True] * len(node.inputs))
    except jax.errors.UnexpectedTracerError:
        raise
    except Exception:  # It may refuse, in any way, an argument that is never differentiated.
        _refusing.add(node)
        return None


def open_rule_in(program: Program) -> Node | None:
    """Finds a custom derivative whose rule closes over a tracer, and so belongs to one trace."""
    customs = (node for node in program.walk() if node.is_a(Op.CUSTOM_DERIVATIVE))
    for node in {(x.source, params.defining_file(x)): x for x in customs}.values():
        if params.is_jax_function(node) or params.is_our_function(node):
            continue
        try:
            rule = full_rule_of(node)
        except jax.errors.UnexpectedTracerError:
            return node
        if rule and any(isinstance(x, jax.core.Tracer) for x in rule.program.closed_over.values()):
            return node
    return None


def with_traced_rule(node: Node, primal: Function, of_rule: Function) -> Function:
    """Returns `primal` with the node's derivative rule, which `of_rule` runs in its own way.

    `primal` takes an integer, such as a tile's start, and then the node's operands. `of_rule(rule,
    outputs, integer, *inputs)` runs a rule's program for a slice of its outputs.
    """
    count = len(node.outputs)

    def jvp(args: Sequence[Value], tangents: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        rule = _rule_of(node, [not isinstance(x, SymbolicZero) for x in tangents[1:]])
        found = of_rule(rule, slice(None), *args, *(tangents[i + 1] for i in rule.differentiated))
        changes: Any = [SymbolicZero(jax.typeof(x).to_tangent_aval()) for x in found[:count]]
        # A tangent that the rule leaves at zero must stay symbolic, as solvers refuse any other.
        reached = downstream(rule.program.nodes, rule.program.inputs[len(node.inputs) :])
        for i, v, x in zip(rule.floats, rule.program.outputs[count:], found[count:], strict=True):
            changes[i] = x if v in reached else changes[i]
        return found[:count], changes

    def forward(*primals: PyTree) -> tuple[list[Value], PyTree]:
        args, flags = [x.value for x in primals], as_residuals(perturbed(primals), len(primals))
        rule = _rule_of(node, [x.perturbed for x in primals[1:]], [False] * count)
        return of_rule(rule, slice(count), *args), (args, flags)

    def backward(kept: PyTree, cotangents: Sequence[Value]) -> tuple[Value, ...]:
        args, places = kept[0], from_residuals(kept[1])
        has_cotangent = [not isinstance(x, SymbolicZero) for x in cotangents]
        rule = _rule_of(node, [i + 1 in places for i in range(len(node.inputs))], has_cotangent)
        pulled = of_rule(rule, slice(count, None), *args, *(cotangents[i] for i in rule.floats))
        return None, *_replaced([None] * len(node.inputs), rule.differentiated, pulled)

    return _with_derivative(node, primal, jvp, (forward, backward))


def perturbed(primals: Sequence[Any]) -> dict[int, Value]:
    """Maps each argument of a `custom_vjp` that needs a gradient to an empty array."""
    places = (i for i, x in enumerate(primals) if x.perturbed and is_float(jax.typeof(x.value)))
    return dict.fromkeys(places, np.zeros(0, np.float32))


def as_residuals(floats: dict[int, Value], count: int) -> list[Value]:
    """Lists an array for each of `count` arguments, with booleans for those that have none.

    JAX caches a forward rule for each set of perturbed arguments, but only the latest structure of
    its residuals. A dict could therefore come back with the keys of another gradient.
    """
    return [floats.get(i, np.zeros(0, bool)) for i in range(count)]


def from_residuals(residuals: Sequence[Value]) -> dict[int, Value]:
    """Undoes `as_residuals`, and returns the float arrays by the position of their argument."""
    return {i: x for i, x in enumerate(residuals) if x.dtype != bool}


def _with_derivative(node: Node, primal: Function, jvp: Any, vjp: tuple[Any, Any]) -> Function:
    """Gives `primal` the rule `jvp` or the passes `vjp`, whichever is the node's kind of rule.

    A trace then names the file of the node's function as that of `primal`, which replaces it.
    Later passes tell by that file whether a derivative is the true one, and what is a softmax.
    """

    def original(*args: Value) -> None:
        """Never runs. JAX reads the location of a function from the one that it wraps."""

    original.__code__ = original.__code__.replace(co_filename=str(params.defining_file(node)))
    credited = functools.wraps(original)(lambda *args: primal(*args))
    if node.is_a(Op.CUSTOM_JVP):
        with_jvp = jax.custom_jvp(credited)
        with_jvp.defjvp(jvp, symbolic_zeros=True)
        return with_jvp
    with_vjp = jax.custom_vjp(credited)
    with_vjp.defvjp(*vjp, symbolic_zeros=True)
    return with_vjp


def _differentiated(node: Node, needs_grad: Sequence[bool]) -> list[int]:
    """Lists the positions of the float operands that need a gradient, less the constants."""
    own = range(node.params["num_consts"], len(node.inputs))
    return [i for i in own if needs_grad[i] and is_float(node.eqn.invars[i].aval)]


def _function_of(node: Node, args: Sequence[Value], places: list[int], floats: list[int]) -> Any:
    """Returns the node as a function of its operands at `places`, with the others from `args`.

    The function gives the results at `floats`, and then all results as auxiliary data.
    """

    def call(*operands: Value) -> tuple[list[Value], list[Value]]:
        results = node.apply(_replaced(args, places, operands))
        return [results[i] for i in floats], results

    return call


def zeros_of(aval: Aval) -> jax.Array:
    """Returns an array of zeros with the whole type of `aval`, including its sharding."""
    if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key):  # A key's tangent has another type.
        return jax.numpy.zeros(aval.shape, aval.dtype)
    return instantiate_zeros(Zero(aval))


def _replaced(values: Sequence[Value], places: list[int], others: Sequence[Value]) -> list[Value]:
    """Returns `values` with `others` put in at `places`."""
    new = dict(zip(places, others, strict=True))
    return [new.get(i, value) for i, value in enumerate(values)]
