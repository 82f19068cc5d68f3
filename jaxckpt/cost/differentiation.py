"""Differentiates one stage on shapes alone, to learn what its backward pass really reads.

The residuals of an operation depend on JAX's rule for it, and on any custom rule of the user's.
Rather than keep a table of those, this module asks `jax.vjp` and reads the trace.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax

from jaxckpt.cost.kernels import Fusion
from jaxckpt.cost.operations import kind_of, lower
from jaxckpt.cost.passes import StagePasses
from jaxckpt.devices.rates import Hardware
from jaxckpt.fallbacks import tolerate
from jaxckpt.ir import params
from jaxckpt.ir.evaluate import Values, evaluate, naming
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program, is_ref, trace
from jaxckpt.ir.sharding import with_shardings
from jaxckpt.ir.splice import leading_to
from jaxckpt.types import Policy, Value

_BACKWARD = "jaxckpt.backward"
# Starts the `checkpoint_name` by which a value of the stage is found again in the new trace.
_TAG = "jaxckpt.value."
# The search over sets of values to keep grows quickly with their number.
_MAX_KEEPABLE = 16


@dataclasses.dataclass(frozen=True)
class Role:
    """The way in which one input of a stage is accounted for.

    Attributes:
        needs_grad: Whether a gradient flows back through it.
        counted: Whether its bytes count towards this stage. They do not for an argument of the
            program, or if other stages read it too.
        gradient_counted: Whether the bytes of its gradient count towards this stage.
        invariant: Whether it is the same in each iteration of an enclosing scan.
    """

    needs_grad: bool
    counted: bool
    gradient_counted: bool
    invariant: bool


# The role of each input of a stage, by its number in the program.
Roles = Mapping[int, Role]


@dataclasses.dataclass(frozen=True)
class StraightStage:
    """A stage of straight-line work, with both of its passes traced.

    Attributes:
        sources: The node behind each of the forward operations in `passes`.
        failed: Whether tracing the backward pass raised an unexpected error. Only the forward pass
            is then estimated, and the solver gives the stage no checkpoint of its own.
    """

    passes: StagePasses
    sources: tuple[Node, ...]
    failed: bool

    def saved_by(self, policy: Policy, ways: Collection[str] = ("kept", "offloaded")) -> set[int]:
        """Returns the tensors that a checkpoint policy treats in one of these `ways`."""
        pairs = zip(self.sources, self.passes.forward, strict=True)
        # A policy sees neither the simulation's layout copies nor this module's tags.
        real = (node for node, op in pairs if op.outputs == node.outputs and _tag_of(node) is None)
        return {t for node in real if node.policy_decision(policy) in ways for t in node.outputs}

    def names(self) -> set[str]:
        """Returns the user's `checkpoint_name`s, including those in custom derivative rules."""
        return {params.given_name(node) for node in self.sources if _tag_of(node) is None} - {""}

    def offloaded_bytes(self, policy: Policy) -> int:
        """Returns how many of the bytes that a policy saves wait in the host's memory."""
        if self.passes.hardware.platform == "cpu":
            return 0
        saved, staying = self.saved_by(policy), self.saved_by(policy, ("kept",))
        return max(self.passes.kept_bytes(saved) - self.passes.kept_bytes(staying), 0)


# Maps the roles of a traced stage's inputs, in the order of its boundary, to the stage.
TracedStage = Callable[[tuple[Role, ...]], StraightStage]


def values_of(program: Program, start: int, stop: int) -> list[int]:
    """Returns the values that the nodes from `start` to `stop` make, in order."""
    return [v for node in program.nodes[start:stop] for v in node.outputs]


def differentiate(
    program: Program, start: int, stop: int, needs_grad: set[int], hardware: Hardware
) -> TracedStage:
    """Traces both passes of the nodes from `start` to `stop`, and lowers them for simulation.

    `needs_grad` holds the program's values that gradients flow through.
    """
    nodes, crossing = program.nodes[start:stop], program.boundary(start, stop)
    # A mutable reference is no value of the stage. It is given a new one, and hands on none.
    taken, handed_on = ([v for v in side if not is_ref(program.avals[v])] for side in crossing)
    refs = {v: program.avals[v] for v in crossing[0] if v not in taken}
    differentiated = [v for v in handed_on if v in needs_grad]
    handed_on += _only_for_effects(program, nodes, handed_on)
    candidates = _worth_keeping(program, nodes)
    index = {v: i for i, v in enumerate(values_of(program, start, stop)) if v in candidates}
    names = {v: f"{_TAG}{i}" for v, i in index.items()}

    def both_passes(wrt: list[int], of: list[int]) -> Program:
        def forward_and_back(args: list[Any], cotangents: list[Any]) -> list[Any]:
            given = dict(zip(taken, args, strict=True))

            def forward(*primals: Value) -> tuple[list[Any], list[Any]]:
                env = Values(program, [*given.items(), *zip(wrt, primals, strict=True)])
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
        return with_shardings(both, {inner: program.split(outer) for inner, outer in ends})

    wrt, failed = [v for v in taken if v in needs_grad], False
    try:
        both = both_passes(wrt, differentiated)
    except Exception as error:  # JAX and other libraries refuse with errors of many types.
        # Every float input is presumed to be differentiated. A `while` loop or a callback that
        # only prepares data cannot be, and need not be.
        expected = ValueError, NotImplementedError
        tolerate(error, "Counting a stage as not differentiated.", expected)
        wrt, failed = [], not isinstance(error, expected)
        both = program.part(start, stop, taken, handed_on) if failed else both_passes([], [])

    lowered, sizes = lower(both, hardware)
    backward = {node for node, _ in lowered if any(f.name == _BACKWARD for f in node.frames)}
    forward = [(node, op) for node, op in lowered if node not in backward]
    inputs = {t: crossing[0].index(v) for t, v in zip(both.inputs, taken, strict=False)}
    cotangents, gradients = both.inputs[len(taken) :], both.outputs[len(handed_on) :]
    keepable = {i: op.outputs[0] for node, op in forward if (i := _tag_of(node)) is not None}
    tiled = (candidates.intersection(node.outputs) for node in nodes if params.holds_tiles(node))
    together = ({index[v] for v in made} & keepable.keys() for made in tiled if len(made) > 1)
    passes = StagePasses(
        hardware=hardware,
        sizes=sizes,
        forward=[op for _, op in forward],
        backward=[op for node, op in lowered if node in backward],
        inputs=frozenset(inputs),
        outputs=both.outputs[: len(handed_on)],
        cotangents=cotangents,
        gradients=gradients,
        free=frozenset(both.closed_over),
        invariant=frozenset(),
        keepable=keepable,
        together=tuple(map(frozenset, together)),
    )
    stage = StraightStage(passes, tuple(node for node, _ in forward), failed)
    places = [crossing[0].index(v) for v in wrt]
    return functools.cache(functools.partial(_with_roles, stage, inputs, places))


def _with_roles(
    stage: StraightStage, inputs: Mapping[int, int], wrt: Sequence[int], roles: tuple[Role, ...]
) -> StraightStage:
    """Returns the stage with its inputs and their gradients accounted for as `roles` say.

    Args:
        inputs: The position among `roles` of each input tensor.
        wrt: The same for the input of each gradient.
    """
    passes = stage.passes
    free = {t for t, i in inputs.items() if not roles[i].counted}
    gradients = zip(passes.gradients, wrt, strict=True)
    free.update(t for t, i in gradients if not roles[i].gradient_counted)
    passes = dataclasses.replace(
        passes,
        free=passes.free.union(free).difference(passes.cotangents),
        invariant=frozenset(t for t, i in inputs.items() if roles[i].invariant),
    )
    return dataclasses.replace(stage, passes=passes)


def _tag_of(node: Node) -> int | None:
    """Returns the index among the stage's values that `node` tags, if it is one of our tags."""
    name = params.given_name(node)
    return int(name.removeprefix(_TAG)) if name.startswith(_TAG) else None


def _only_for_effects(program: Program, nodes: Sequence[Node], results: list[int]) -> list[int]:
    """Returns the values that are computed only to be printed, or written to a ref.

    They lead to none of the `results`, so the simulation would otherwise drop their work.
    """
    read = dict.fromkeys(v for node in nodes if node.has_effects for v in node.inputs)
    idle = {v for node in set(nodes).difference(leading_to(nodes, results)) for v in node.outputs}
    return [v for v in read if v in idle and not is_ref(program.avals[v])]


def _worth_keeping(program: Program, nodes: Sequence[Node]) -> set[int]:
    """Returns the values that a checkpoint might keep: costly results, and operands of matmuls.

    The rest fuses at little cost. That includes the statistics of a norm or a softmax, which are
    small, but would split a fused kernel if they were kept.
    """
    maker = {v: node for node in nodes for v in node.outputs}
    random: set[int] = set()
    costly: list[int] = []
    operands: list[int] = []
    for node in (node for node in nodes if node.repeatable):
        kind = kind_of(node, program)
        is_heavy = kind == Fusion.HEAVY and not node.is_a(Op.RANDOM)
        drawn = node.is_a(Op.RANDOM_BITS) or not random.isdisjoint(node.inputs)
        dtypes = [getattr(program.avals[v], "dtype", None) for v in node.outputs]
        if drawn and dtypes == [bool]:  # A dropout mask, at a byte an element.
            costly += node.outputs
        elif drawn and (kind < Fusion.REDUCE or node.is_a(Op.RANDOM_BITS)):
            random.update(node.outputs)
        elif is_heavy:
            costly += node.outputs
        if is_heavy:
            operands += (v for v in node.inputs if _is_computed(v, maker, program))
    return set(list(dict.fromkeys(costly + operands))[:_MAX_KEEPABLE])


def _is_computed(v: int, maker: Mapping[int, Node], program: Program) -> bool:
    """Returns whether elementwise work in the stage, and not only a change of shape, made `v`."""
    while node := maker.get(v):
        kind = kind_of(node, program)
        if kind not in (Fusion.VIEW, Fusion.MOVE) or not node.inputs:
            return kind < Fusion.REDUCE
        v = node.inputs[0]
    return False
