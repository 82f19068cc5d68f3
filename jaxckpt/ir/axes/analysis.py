"""Follows an axis from a program's inputs to all of its values, to find what can run in tiles.

Cutting a computation along an axis is right only if no operation mixes the slices. The analysis
gives each value one of the `states`, one node at a time. It enters calls, branches and loops, and
repeats a loop until the states of its carries settle. It reads custom derivative rules too, since
the backward pass must also run in tiles.
"""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxckpt.ir import nesting, params
from jaxckpt.ir.axes import rules
from jaxckpt.ir.axes.indexing import with_batched_indexing
from jaxckpt.ir.axes.states import SUM, Mapped, Mixed, Reduced, State, Unknown, is_lost, join
from jaxckpt.ir.derivatives import Rule, full_rule_of
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program, Scan
from jaxckpt.ir.scans import split_operands


class TileRun(NamedTuple):
    """One way in which a node runs on a tile.

    Attributes:
        operands: The state in which it takes each operand. An operand that does not depend on the
            axis is cut to match, or for a sum is given to the first tile alone.
        results: The state of each result.
        bodies: The analysis of each program that the node calls.
        unknown: An operation in it that has no rule. The results are then a guess from shapes.
    """

    operands: Sequence[State]
    results: Sequence[State]
    bodies: Sequence[Axes] = ()
    unknown: Node | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Axes:
    """The result of following an axis of `length` slices through a program.

    Attributes:
        states: The state of each value that depends on the axis.
        matches: How each node that depends on the axis runs on a tile.
        lifted: The nodes that were allowed to run on all slices at once, each with the state that
            says how it combines them.
        wanted: The state in which the caller needs each of the program's outputs.
    """

    program: Program
    length: int
    states: dict[int, State]
    matches: dict[Node, TileRun]
    lifted: dict[Node, State]
    wanted: Sequence[State]

    @property
    def unknown(self) -> Node | None:
        """Returns the first operation that the axis reaches and that has no rule, if any."""
        return next((match.unknown for match in self.matches.values() if match.unknown), None)

    @functools.cached_property
    def demand(self) -> tuple[dict[Node, list[TileRun]], dict[int, set[State]]]:
        """Returns the ways in which each node runs, and the states in which each value is read.

        It works back from `wanted`. A value that does not depend on the axis, such as a mask or a
        random draw, is thereby made one tile at a time where it is read in tiles.
        """
        runs: dict[Node, list[TileRun]] = defaultdict(list)
        reads: dict[int, set[State]] = defaultdict(set)
        for v, state in zip(self.program.outputs, self.wanted, strict=True):
            reads[v].add(state)
        for node in reversed(self.program.nodes):
            for i, v in enumerate(node.outputs):
                for state in sorted(reads.get(v, ()), key=repr):
                    match = self.matches.get(node) or self._making(node, i, state)
                    if match not in runs[node]:
                        runs[node].append(match)
            for match in runs.get(node, ()):
                for v, state in zip(node.inputs, match.operands, strict=True):
                    reads[v].add(state)
        return dict(runs), dict(reads)

    def _making(self, node: Node, position: int, state: State) -> TileRun:
        """Returns how a node that does not depend on the axis makes one result in `state`."""
        sides = None
        if isinstance(state, Mapped) and node not in self.lifted:
            sides = rules.backward(node, self.program, position, state, self.length)
        return TileRun(*sides or ([None] * len(node.inputs), [None] * len(node.outputs)))


def analyse(
    program: Program,
    seeds: Sequence[State],
    length: int,
    *,
    lift: Callable[[Node], bool] = lambda node: False,
    read_rules: bool = True,
    counters: Mapping[int, State] | None = None,
) -> Axes:
    """Finds the states of all values of a program, given those of its inputs.

    Args:
        seeds: The state of each input.
        length: The number of slices in the axis.
        lift: Says whether a node that reduces or mixes the slices may run on all of them at once.
            Its results then count as inputs.
        read_rules: Whether custom derivative rules must fit too, or only the forward pass.
        counters: The state of the result of each `iota` at which the axis starts.
    """
    program = with_batched_indexing(program)
    states: dict[int, State] = {v: s for v, s in zip(program.inputs, seeds, strict=True) if s}
    matches: dict[Node, TileRun] = {}
    lifted: dict[Node, State] = {}
    for v, state in (counters or {}).items():
        if state:
            states[v], matches[program.makers[v]] = state, TileRun([], [state])
    for node in program.nodes:
        given = [states.get(v) for v in node.inputs]
        # A rule that is not linear must not see one tile's part of a weight's gradient.
        if not (any(given) or (read_rules and _has_backward_rule(node))):
            continue
        match = _match(node, program, given, length, read_rules)
        results = match.results
        reason = next((s for s in results if s and not isinstance(s, Mapped)), None)
        is_cut = any(given) and all(s is None or isinstance(s, Mapped) for s in given)
        reason = Unknown(match.unknown) if match.unknown else reason
        if reason and is_cut and lift(node):
            # Whole results can be cut in any way, so a wrong guess costs a split and nothing else.
            guesses = zip(results, _guess(node, program, given, None), strict=True)
            lifted[node] = reason
            results = [None if isinstance(s, Reduced) else guess for s, guess in guesses]
        elif any(given) or any(results):
            matches[node] = match
        states |= {v: state for v, state in zip(node.outputs, results, strict=True) if state}
    return Axes(program, length, states, matches, lifted, [states.get(v) for v in program.outputs])


class UnfitRule(Exception):
    """Raised when a custom derivative's rule cannot run on the tiles that its function runs on."""

    def __init__(self, state: State) -> None:
        self.state = state


def rule_axes(node: Node, rule: Rule, match: TileRun, length: int) -> Axes:
    """Follows the axis through the derivative rule of a node that runs as `match` says.

    The result's `wanted` has the states that the node's own operands and results call for.

    Raises:
        UnfitRule: The rule cannot give its outputs in those states.
    """
    operands = [match.operands[i] for i in rule.differentiated]
    floats = [match.results[i] for i in rule.floats]
    if node.is_a(Op.CUSTOM_JVP):
        seeds, wanted = operands, floats
    else:  # Each tile gets all of a sum's cotangent, and gives a part of a weight's.
        dual: dict[State, State] = {None: SUM, SUM: None}
        seeds, wanted = ([dual.get(s, s) for s in side] for side in (floats, operands))
    found = analyse(rule.program, [*match.operands, *seeds], length, read_rules=False)
    if found.unknown:
        raise UnfitRule(Unknown(found.unknown))
    wanted = [*match.results, *wanted]
    if any(join(want, s, node) != want for s, want in zip(found.wanted, wanted, strict=True)):
        raise UnfitRule(Mixed(node))
    return dataclasses.replace(found, wanted=wanted)


def has_linear_rule(node: Node) -> bool:
    """Returns whether a node's backward pass is linear. Only a `custom_vjp`'s may not be."""
    if node.is_a(Op.CUSTOM_JVP) or not node.is_a(Op.CUSTOM_DERIVATIVE):
        return True
    if (rule := full_rule_of(node)) is None:
        return False
    pulled = dataclasses.replace(rule.program, outputs=rule.program.outputs[len(node.outputs) :])
    return is_linear(pulled, range(len(node.inputs), len(pulled.inputs)))


def is_linear(program: Program, inputs: Collection[int]) -> bool:
    """Returns whether all outputs are linear in the inputs at these positions."""
    seeds = [SUM if i in inputs else None for i in range(len(program.inputs))]
    # Linear functions are those that take a sum of slices to a sum, for any number of slices.
    found = analyse(program, seeds, 2, read_rules=False)
    return _adds_nothing(dataclasses.replace(found, wanted=[SUM] * len(program.outputs)))


def _adds_nothing(axes: Axes) -> bool:
    """Returns whether each term of a program's sums comes from the sums given to it, or is 0."""
    program = axes.program
    zeros = {v for v, x in program.literals.items() if not program.shape(v) and x == 0}
    for node in program.nodes:
        if node.is_a(Op.VIEW, Op.BROADCAST, Op.CAST) and zeros.issuperset(node.inputs):
            zeros.update(node.outputs)
    terms = (v for v, states in axes.demand[1].items() if SUM in states and v not in axes.states)
    inner = (_adds_nothing(body) for match in axes.matches.values() for body in match.bodies)
    is_mixed = any(is_lost(axes.states.get(v)) for v in program.outputs)
    return not is_mixed and zeros.issuperset(terms) and all(inner)


def _match(
    node: Node, program: Program, given: list[State], length: int, read_rules: bool
) -> TileRun:
    """Works out how a node runs on a tile, from the states that its operands are `given` in."""
    found: rules.Sides | State = Unknown(node)
    if node.is_a(*nesting.CONTROL_FLOW) and node.repeatable:
        if scan := node.scan:
            _, _, scanned = split_operands(scan, given)
            if across := [s for s in scanned if isinstance(s, Mapped) and not s.dim]:
                return _scanned_along(node, scan, given, across[0])
        if nesting.is_control_flow(node) or not node.is_a(Op.COND, Op.SCAN):
            match = _nested(node, given, length, read_rules)
            is_open = read_rules and not (match.unknown or any(map(is_lost, match.results)))
            found = _why_rule_is_unfit(node, match, length) if is_open else None
            if found is None:
                return match
    elif params.exchanges_along(node, [s.dim if isinstance(s, Mapped) else None for s in given]):
        found = Mixed(node)
    elif lost := [state for state in given if is_lost(state)]:
        found = next((state for state in lost if isinstance(state, Mixed)), lost[0])
    elif node.is_a(Op.LINEAR_SOLVE):
        return _solved(node, given, length)
    else:
        found = rules.forward(node, program, given, length)
    if isinstance(found, tuple):
        return TileRun(*found)
    if isinstance(found, Unknown):
        return TileRun(given, _guess(node, program, given, found), unknown=found.node)
    return TileRun(given, [found] * len(node.outputs))


def _guess(node: Node, program: Program, given: Sequence[State], otherwise: State) -> list[State]:
    """Guesses that each result is mapped along the dimension of an operand of the same size."""
    if mixed := next((state for state in given if isinstance(state, Mixed)), None):
        return [mixed] * len(node.outputs)
    operands = zip(node.inputs, given, strict=True)
    sizes = [(s, program.shape(v)[s.dim]) for v, s in operands if isinstance(s, Mapped)]
    return [
        next((s for s, size in sizes if program.shape(v)[s.dim : s.dim + 1] == (size,)), otherwise)
        for v in node.outputs
    ]


def _has_backward_rule(node: Node) -> bool:
    """Returns whether a node is or calls a `custom_vjp`."""
    inner = node.walk() if node.is_a(*nesting.CONTROL_FLOW) else ()
    return any(n.is_a(Op.CUSTOM_DERIVATIVE) and not n.is_a(Op.CUSTOM_JVP) for n in inner)


def _why_rule_is_unfit(node: Node, match: TileRun, length: int) -> State:
    """Returns the state that keeps a node's custom derivative from running on tiles, or None."""
    is_own = node.is_a(Op.CUSTOM_JVP) and params.is_jax_function(node)
    if is_own or not node.is_a(Op.CUSTOM_DERIVATIVE):
        return None
    # With no rows among its operands it runs whole in each tile, where a constant term would recur.
    if not any(match.operands) and not has_linear_rule(node):
        return Mixed(node)
    try:
        # A rule that refuses some operands is checked when a trial differentiates the tile.
        if rule := full_rule_of(node):
            rule_axes(node, rule, match, length)
    except UnfitRule as unfit:
        return unfit.state
    return None


def _solved(node: Node, given: list[State], length: int) -> TileRun:
    """Matches a linear solve, which keeps slices apart if its matrices and both solvers do."""
    places = nesting.solve_operands(node)
    sides = range(sum(node.params["const_lengths"]), len(given))
    while True:
        bodies = [
            analyse(body, [given[p] for p in own], length, read_rules=False)
            for body, own in zip(node.bodies, places.values(), strict=True)
        ]
        operands = list(given)
        for body in bodies:
            for p, state in zip(sides, body.wanted, strict=False):
                operands[p] = join(operands[p], state, node)
        if operands == given:
            break
        given = operands
    solution = [given[p] for p in sides]
    bodies = [dataclasses.replace(b, wanted=[*solution, *b.wanted[len(sides) :]]) for b in bodies]
    results = bodies[list(places).index("solve")].wanted
    if not all(isinstance(state, Mapped) for state in solution):
        results = [Mixed(node)] * len(results)
    return TileRun(given, results, bodies, next((b.unknown for b in bodies if b.unknown), None))


def _scanned_along(node: Node, scan: Scan, given: list[State], across: Mapped) -> TileRun:
    """Matches a scan along the axis, which keeps slices apart if it only adds to its carries."""
    rows, body = len(given) - scan.consts - scan.carry, scan.body
    operands: list[State] = [*[None] * scan.consts, *[SUM] * scan.carry, *[across] * rows]
    results: list[State] = [*[SUM] * scan.carry, *[across] * (len(node.outputs) - scan.carry)]

    def only_adds(before: int, after: int) -> bool:
        readers = [n for n in body.nodes for v in n.inputs if v == before]
        adds = [(n.is_a(Op.ADD), n.outputs) for n in readers] == [(True, (after,))]
        unread = not any(after in n.inputs for n in body.nodes) and before not in body.outputs
        return adds and unread and body.outputs.count(after) == 1

    apart = all(only_adds(*pair) for pair in scan.carries)
    if apart and all(s in (None, want) for s, want in zip(given, operands, strict=True)):
        return TileRun(operands, results)
    return TileRun(given, [Mixed(node)] * len(results))


def _nested(node: Node, given: list[State], length: int, read_rules: bool) -> TileRun:
    """Matches a call, a branch or a loop by analysing its bodies.

    It repeats until the carries' states settle, and each operand that is only read in tiles is cut.
    """
    wiring = nesting.wiring(node)
    read_rules &= not node.is_a(Op.CUSTOM_DERIVATIVE)  # Its own rule stands for those inside.

    def inside(position: int) -> State:
        return _shifted(given[position], -(position in wiring.scanned))

    while True:
        bodies = [
            analyse(body, list(map(inside, places)), length, read_rules=read_rules)
            for body, places in zip(node.bodies, wiring.operands, strict=True)
        ]
        test = None if wiring.test is None else bodies[wiring.test]
        branches = [body.wanted for body in bodies if body is not test]
        either = functools.partial(join, node=node)
        results = [functools.reduce(either, states) for states in zip(*branches, strict=True)]
        operands = list(given)
        # Under `vmap`, each row stops in its own time, and every carry has the rows first.
        stops = test.wanted[0] if test and isinstance(test.wanted[0], Mapped) else None
        for i, position in enumerate(wiring.carries):
            operands[position] = results[i] = either(either(given[position], results[i]), stops)
        bodies = [b if b is test else dataclasses.replace(b, wanted=results) for b in bodies]
        for position, state in _read_in_tiles(bodies, wiring.operands):
            if operands[position] is None:
                operands[position] = _shifted(state, position in wiring.scanned)
        if operands == given:
            break
        given = operands
    unknown = next((body.unknown for body in bodies if body.unknown), None)
    decider = test.wanted[0] if test else given[0] if node.is_a(Op.COND) else None
    if decider and not stops:
        results = [decider if is_lost(decider) else Mixed(node)] * len(results)
    if node.scan:
        results = [_shifted(s, i >= node.scan.carry) for i, s in enumerate(results)]
    # The gradient of a maximum is shared among its ties, which a tile cannot count.
    results = [Mixed(node) if isinstance(s, Reduced) and s != SUM else s for s in results]
    return TileRun(given, results, bodies, unknown)


def _read_in_tiles(
    bodies: Sequence[Axes], operands: Sequence[Sequence[int]]
) -> Iterator[tuple[int, State]]:
    """Yields the position and state of each operand that all bodies read in one mapped state."""
    reads: dict[int, set[State]] = defaultdict(set)
    for body, places in zip(bodies, operands, strict=True):
        for v, position in zip(body.program.inputs, places, strict=True):
            reads[position] |= body.demand[1].get(v, set())
    for position, states in reads.items():
        if len(states) == 1 and isinstance(state := states.pop(), Mapped):
            yield position, state


def _shifted(state: State, by: int) -> State:
    """Moves a mapped state `by` dimensions, as a scan adds or removes the first one."""
    return Mapped(state.dim + by, state.inner) if isinstance(state, Mapped) else state
