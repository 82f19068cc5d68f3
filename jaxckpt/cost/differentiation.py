"""Differentiates one stage in the abstract, to learn what its backward pass really reads."""

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax

from jaxckpt.cost.kernels import Fusion
from jaxckpt.cost.operations import kind_of, lower
from jaxckpt.cost.passes import Passes
from jaxckpt.devices.rates import Hardware
from jaxckpt.fallbacks import tolerate
from jaxckpt.ir import params
from jaxckpt.ir.evaluate import Values, evaluate, naming
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program, is_ref, trace
from jaxckpt.ir.sharding import divided
from jaxckpt.ir.splice import leading_to
from jaxckpt.types import Policy, Value

_BACKWARD = "jaxckpt.backward"
_TAG = "jaxckpt.value."
_MAX_KEEPABLE = 16


@dataclasses.dataclass(frozen=True)
class Role:
    """How a stage's input is accounted for."""

    active: bool
    counted: bool
    gradient_counted: bool
    invariant: bool


@dataclasses.dataclass(frozen=True)
class Differentiated:
    """A stage's work, and the node behind each of its forward operations.

    With a `failure`, the backward pass could not be traced, and only the forward pass is priced.
    """

    passes: Passes
    sources: tuple[Node, ...]
    failure: str = ""

    def saved_by(self, policy: Policy, ways: Collection[str] = ("kept", "offloaded")) -> set[int]:
        pairs = zip(self.sources, self.passes.forward, strict=True)
        ours = (
            (node, op)
            for node, op in pairs
            if op.outputs == node.outputs and not params.given_name(node).startswith(_TAG)
        )
        return {t for node, op in ours if node.verdict(policy) in ways for t in op.outputs}

    def offloaded_bytes(self, policy: Policy) -> int:
        """The part of what a policy keeps that waits in the host's memory."""
        if self.passes.hardware.platform == "cpu":
            return 0
        saved, staying = self.saved_by(policy), self.saved_by(policy, ("kept",))
        return max(self.passes.kept_bytes(saved) - self.passes.kept_bytes(staying), 0)

    def names(self) -> set[str]:
        """The user's `checkpoint_name`s, those in custom derivative rules included."""
        names = map(params.given_name, self.sources)
        return {name for name in names if name and not name.startswith(_TAG)}


def values_of(program: Program, start: int, stop: int) -> list[int]:
    return [v for node in program.nodes[start:stop] for v in node.outputs]


def differentiate(
    program: Program,
    start: int,
    stop: int,
    roles: Sequence[Role],
    active: Collection[int],
    hardware: Hardware,
) -> Differentiated:
    crossing = program.boundary(start, stop)
    # A mutable reference is no value of the stage. It is given a new one, and hands on none.
    taken, handed_on = ([v for v in side if not is_ref(program.avals[v])] for side in crossing)
    refs = {v: program.avals[v] for v in crossing[0] if v not in taken}
    roles = [role for v, role in zip(crossing[0], roles, strict=True) if v in taken]
    differentiated = [v for v in handed_on if v in active]
    handed_on += _only_for_effects(program, start, stop, handed_on)
    values = values_of(program, start, stop)
    candidates = _worth_keeping(program, start, stop)
    names = {v: f"{_TAG}{i}" for i, v in enumerate(values) if v in candidates}

    def both_passes(wrt: list[int], of: list[int]) -> Program:
        def forward_and_back(args: list[Any], cotangents: list[Any]) -> list[Any]:
            given = dict(zip(taken, args, strict=True))

            def forward(*needs_grad: Value) -> tuple[list[Any], list[Any]]:
                env = Values(program, [*given.items(), *zip(wrt, needs_grad, strict=True)])
                env |= {v: jax.new_ref(jax.numpy.zeros(a.shape, a.dtype)) for v, a in refs.items()}
                evaluate(program, env, start, stop, apply=naming(names))
                return [env[v] for v in of], [env[v] for v in handed_on]

            _, pullback, results = jax.vjp(forward, *(given[v] for v in wrt), has_aux=True)
            with jax.named_scope(_BACKWARD):
                return [*results, *pullback(cotangents)]

        shapes = ([program.avals[v] for v in group] for group in (taken, of))
        both = trace(forward_and_back, *shapes, expand=True)
        if not program.splits:
            return both
        # A gradient is sharded as its value is.
        ends = zip(both.inputs + both.outputs, (*taken, *of, *handed_on, *wrt), strict=True)
        return divided(both, {inner: program.split(outer) for inner, outer in ends})

    wrt = [v for v, role in zip(taken, roles, strict=True) if role.active]
    failure = ""
    try:
        both = both_passes(wrt, differentiated)
    except Exception as error:  # JAX and other libraries refuse with errors of many types.
        # Every float input is presumed to be differentiated. A `while` loop or a callback that
        # only prepares data cannot be, and need not be.
        expected = ValueError, NotImplementedError
        tolerate(error, "Counting a stage as not differentiated.", expected)
        failure = "" if isinstance(error, expected) else type(error).__name__
        wrt = []
        both = program.part(start, stop, taken, handed_on) if failure else both_passes([], [])

    lowered, sizes = lower(both, hardware)
    is_forward = [all(frame.name != _BACKWARD for frame in node.frames) for node, _ in lowered]
    forward = [pair for pair, chosen in zip(lowered, is_forward, strict=True) if chosen]
    inputs, gradients = both.inputs[: len(taken)], both.outputs[len(handed_on) :]
    cotangents = both.inputs[len(taken) :]
    role_of = dict(zip(taken, roles, strict=True))
    free = {t for t, role in zip(inputs, roles, strict=True) if not role.counted}
    free.update(t for v, t in zip(wrt, gradients, strict=True) if not role_of[v].gradient_counted)
    tags = ((params.given_name(node), op) for node, op in forward)
    keepable = {int(n.removeprefix(_TAG)): op.outputs[0] for n, op in tags if n.startswith(_TAG)}
    together = (x & keepable.keys() for x in _made_together(program, start, stop, candidates))
    passes = Passes(
        hardware=hardware,
        sizes=sizes,
        forward=[op for _, op in forward],
        backward=[op for (_, op), chosen in zip(lowered, is_forward, strict=True) if not chosen],
        inputs=frozenset(inputs),
        outputs=both.outputs[: len(handed_on)],
        cotangents=cotangents,
        gradients=gradients,
        free=frozenset(free.union(both.closed_over).difference(cotangents)),
        invariant=frozenset(t for t, role in zip(inputs, roles, strict=True) if role.invariant),
        keepable=keepable,
        together=tuple(map(frozenset, together)),
    )
    return Differentiated(passes, tuple(node for node, _ in forward), failure)


def _only_for_effects(program: Program, start: int, stop: int, results: list[int]) -> list[int]:
    """What is computed just to be printed or written to a ref. It is priced as a result is."""
    nodes = program.nodes[start:stop]
    read = dict.fromkeys(v for node in nodes if node.has_effects for v in node.inputs)
    idle = {v for node in set(nodes).difference(leading_to(nodes, results)) for v in node.outputs}
    return [v for v in read if v in idle and not is_ref(program.avals[v])]


def _worth_keeping(program: Program, start: int, stop: int) -> set[int]:
    """Values that are dear to compute or that a product reads.

    The rest fuses at little cost. That includes the statistics of a norm or a softmax, which are
    small, but would split a fused kernel if they were kept.
    """
    nodes = program.nodes[start:stop]
    maker = {v: node for node in nodes for v in node.outputs}
    random: set[int] = set()
    dear: list[int] = []
    operands: list[int] = []
    for node in (node for node in nodes if node.repeatable):
        kind = kind_of(node, program)
        drawn = node.is_a(Op.RANDOM_BITS) or not random.isdisjoint(node.inputs)
        dtypes = [getattr(program.avals[v], "dtype", None) for v in node.outputs]
        if drawn and dtypes == [bool]:  # A dropout mask, at a byte an element.
            dear += node.outputs
        elif drawn and (kind < Fusion.REDUCE or node.is_a(Op.RANDOM_BITS)):
            random.update(node.outputs)
        elif kind == Fusion.HEAVY and not node.is_a(Op.RANDOM):
            dear += node.outputs
        if kind == Fusion.HEAVY and not node.is_a(Op.RANDOM):
            operands += (v for v in node.inputs if v in maker and _is_computed(v, maker, program))
    return set(list(dict.fromkeys(dear + operands))[:_MAX_KEEPABLE])


def _made_together(
    program: Program, start: int, stop: int, candidates: set[int]
) -> Iterator[frozenset[int]]:
    values = values_of(program, start, stop)
    for node in program.nodes[start:stop]:
        if params.holds_tiles(node) and len(made := candidates.intersection(node.outputs)) > 1:
            yield frozenset(map(values.index, made))


def _is_computed(v: int, maker: dict[int, Node], program: Program) -> bool:
    """Whether elementwise work, and not only a change of shape, made the value."""
    while (
        v in maker and kind_of(maker[v], program) in (Fusion.VIEW, Fusion.MOVE) and maker[v].inputs
    ):
        v = maker[v].inputs[0]
    return v in maker and kind_of(maker[v], program) < Fusion.REDUCE
