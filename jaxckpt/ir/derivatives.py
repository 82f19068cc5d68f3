"""Transforms a function that has its own derivative rule, and the rule along with it."""

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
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

Transform = Callable[[Callable[..., Any]], Callable[..., Any]]

_rules: "weakref.WeakKeyDictionary[Node, dict[object, Rule]]" = weakref.WeakKeyDictionary()
_refusing: "weakref.WeakSet[Node]" = weakref.WeakSet()


def with_rule(
    node: Node, args: Sequence[Value], primal: Callable[..., list[Value]], transform: Transform
) -> list[Value]:
    """Calls `primal` in place of a `custom_jvp` or `custom_vjp` node.

    The derivative is `transform` of the node's own, which is reached by differentiating the node.
    Only the arguments that do vary are differentiated, as a rule may refuse the others.
    """
    count, types = len(args), [jax.typeof(x) for x in args]
    floats = [i for i, var in enumerate(node.eqn.outvars) if is_float(var.aval)]

    def varying(flags: Iterable[bool]) -> list[int]:
        own = range(node.params["num_consts"], count)
        return [i for i, flag in enumerate(flags) if flag and i in own and is_float(types[i])]

    def jvp(args: Sequence[Value], tangents: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        moving = varying(not isinstance(x, SymbolicZero) for x in tangents)

        def pushed(args: Sequence[Value], tangents: list[Value]) -> Any:
            needs_grad = [args[i] for i in moving]
            return jax.jvp(
                _varying(node, args, moving, floats), needs_grad, tangents, has_aux=True
            )[1:]

        changes, results = transform(pushed)(args, [tangents[i] for i in moving])
        zeros = [np.zeros(x.shape, jax.dtypes.float0) for x in results]
        return results, _replaced(zeros, floats, changes)

    def forward(*primals: PyTree) -> tuple[list[Value], Any]:
        moving = varying(x.perturbed for x in primals)

        def run(*args: Value) -> tuple[list[Value], Any]:
            needs_grad = (args[i] for i in moving)
            _, pullback, results = jax.vjp(
                _varying(node, args, moving, floats), *needs_grad, has_aux=True
            )
            return results, pullback

        results, pullback = transform(run)(*(x.value for x in primals))
        return results, (pullback, dict.fromkeys(moving))  # A dict's keys are not traced.

    def backward(kept: Any, cotangents: Sequence[Value]) -> tuple[Any, ...]:
        pullback, moving = kept
        pulled = transform(lambda f, x: f(x))(pullback, [_dense(cotangents[i]) for i in floats])
        return tuple(_replaced([None] * count, sorted(moving), pulled))

    primal = _credited_to(node, primal)
    if node.is_a(Op.CUSTOM_JVP):
        with_jvp = jax.custom_jvp(primal)
        with_jvp.defjvp(jvp, symbolic_zeros=True)
        return with_jvp(*args)
    with_vjp = jax.custom_vjp(primal)
    with_vjp.defvjp(forward, backward, symbolic_zeros=True)
    return with_vjp(*args)


class Rule(NamedTuple):
    """A custom derivative as a program of the node's operands, and then tangents or cotangents.

    It gives the node's results first. A `custom_jvp`'s then goes from the tangents of the `moving`
    operands to those of the `floats` among the results, and a `custom_vjp`'s the other way.
    """

    program: Program
    moving: list[int]
    floats: list[int]


def rule_of(node: Node, varies: Sequence[bool], seeded: Sequence[bool] | None = None) -> Rule:
    """Traces the rule for the operands that vary, and for the results that have a cotangent."""
    ins, outs = ([var.aval for var in side] for side in (node.eqn.invars, node.eqn.outvars))
    own = range(node.params["num_consts"], len(ins))
    moving = [i for i in own if varies[i] and is_float(ins[i])]
    floats = [i for i, x in enumerate(outs) if is_float(x) and (seeded is None or seeded[i])]

    def derivative(args: list[Value], seeds: list[Value]) -> list[Value]:
        fn, needs_grad = _varying(node, args, moving, floats), [args[i] for i in moving]
        if node.is_a(Op.CUSTOM_JVP):
            _, tangents, results = jax.jvp(fn, needs_grad, seeds, has_aux=True)
            return [*results, *tangents]
        _, pullback, results = jax.vjp(fn, *needs_grad, has_aux=True)
        return [*results, *pullback(seeds)]

    known, key = _rules.setdefault(node, {}), (tuple(moving), tuple(floats))
    if key not in known:
        seeds = [ins[i] for i in moving] if node.is_a(Op.CUSTOM_JVP) else [outs[i] for i in floats]
        known[key] = Rule(trace(derivative, ins, seeds), moving, floats)
    return known[key]


def full_rule_of(node: Node) -> Rule | None:
    """Traces the rule for all operands, or returns None if it refuses that."""
    # Equinox's solvers do refuse, and JAX's cache of their forward rule does not survive that.
    if node in _refusing or "equinox" in params.defining_file(node).parts:
        return None
    try:
        return rule_of(node, [True] * len(node.inputs))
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


def with_traced_rule(
    node: Node, primal: Callable[..., list[Value]], of_rule: Callable[..., list[Value]]
) -> Callable[..., list[Value]]:
    """Gives `primal` the node's derivative. It takes an integer, and then the node's operands.

    `of_rule(rule, outputs, integer, *inputs)` runs a rule's program for a slice of its outputs.
    """
    count = len(node.outputs)

    def jvp(args: Sequence[Value], tangents: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        rule = rule_of(node, [not isinstance(x, SymbolicZero) for x in tangents[1:]])
        found = of_rule(rule, slice(None), *args, *(tangents[i + 1] for i in rule.moving))
        changes: list[Value] = [
            SymbolicZero(jax.typeof(x).to_tangent_aval()) for x in found[:count]
        ]
        # A tangent that the rule leaves at zero must stay symbolic, as solvers refuse any other.
        reached = downstream(rule.program.nodes, rule.program.inputs[len(node.inputs) :])
        for i, v, x in zip(rule.floats, rule.program.outputs[count:], found[count:], strict=True):
            changes[i] = x if v in reached else changes[i]
        return found[:count], changes

    def forward(*primals: PyTree) -> tuple[list[Value], PyTree]:
        args, flags = [x.value for x in primals], as_residuals(perturbed(primals), len(primals))
        rule = rule_of(node, [x.perturbed for x in primals[1:]], [False] * count)
        return of_rule(rule, slice(count), *args), (args, flags)

    def backward(kept: PyTree, cotangents: Sequence[Value]) -> tuple[Value, ...]:
        args, moving = kept[0], from_residuals(kept[1])
        seeded = [not isinstance(x, SymbolicZero) for x in cotangents]
        rule = rule_of(node, [i + 1 in moving for i in range(len(node.inputs))], seeded)
        pulled = of_rule(rule, slice(count, None), *args, *(cotangents[i] for i in rule.floats))
        return None, *_replaced([None] * len(node.inputs), rule.moving, pulled)

    primal = _credited_to(node, primal)
    if node.is_a(Op.CUSTOM_JVP):
        with_jvp = jax.custom_jvp(primal)
        with_jvp.defjvp(jvp, symbolic_zeros=True)
        return with_jvp
    with_vjp = jax.custom_vjp(primal)
    with_vjp.defvjp(forward, backward, symbolic_zeros=True)
    return with_vjp


def perturbed(primals: Sequence[Any]) -> dict[int, Value]:
    """Maps each argument of a `custom_vjp` that needs a gradient to an empty array."""
    moving = (i for i, x in enumerate(primals) if x.perturbed and is_float(jax.typeof(x.value)))
    return dict.fromkeys(moving, np.zeros(0, np.float32))


def as_residuals(floats: dict[int, Value], count: int) -> list[Value]:
    """Lists an array for each of `count` arguments, with booleans for those that have none.

    JAX caches a forward rule for each set of perturbed arguments, but only the latest structure of
    its residuals. A dict could therefore come back with the keys of another gradient.
    """
    return [floats.get(i, np.zeros(0, bool)) for i in range(count)]


def from_residuals(residuals: Sequence[Value]) -> dict[int, Value]:
    return {i: x for i, x in enumerate(residuals) if x.dtype != bool}


def _credited_to(node: Node, primal: Callable[..., list[Value]]) -> Callable[..., list[Value]]:
    """Makes a trace name the file of the node's function as that of `primal`, which replaces it.

    Later passes tell by that file whether a derivative is the true one, and what is a softmax.
    """

    def original(*args: Value) -> None:
        """Never runs. JAX reads the location of a function from the one that it wraps."""

    original.__code__ = original.__code__.replace(co_filename=str(params.defining_file(node)))
    return functools.wraps(original)(lambda *args: primal(*args))


def _varying(
    node: Node, args: Sequence[Value], moving: Sequence[int], floats: Sequence[int]
) -> Callable[..., tuple[list[Value], list[Value]]]:
    """The node as a function of its `moving` operands, to its `floats` and to all its results."""

    def call(*needs_grad: Value) -> tuple[list[Value], list[Value]]:
        results = node.apply(_replaced(args, moving, needs_grad))
        return [results[i] for i in floats], results

    return call


def zeros_of(aval: Aval) -> jax.Array:
    return instantiate_zeros(Zero(aval))


def _dense(x: Value) -> Any:
    return zeros_of(x.aval) if isinstance(x, SymbolicZero) else x


def _replaced(
    values: Sequence[Value], places: Sequence[int], others: Sequence[Value]
) -> list[Value]:
    new = dict(zip(places, others, strict=True))
    return [new.get(i, value) for i, value in enumerate(values)]
