"""Describes a program as a chain of stages, each with its work and its share of the memory."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Literal

import jax

from jaxckpt.cost.cuts import find_cuts
from jaxckpt.cost.differentiation import Differentiated, Role, differentiate, values_of
from jaxckpt.cost.operations import is_unknown
from jaxckpt.devices.rates import Hardware
from jaxckpt.ir.flow import downstream
from jaxckpt.ir.identity import outline
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program, is_float
from jaxckpt.ir.schedule import RematSchedule, ScanSchedule
from jaxckpt.types import Aval

# What becomes of the gradients of the program's inputs: they are the caller's results, or each is
# used up as soon as it is whole, or all stay until the backward pass ends.
Gradients = Literal["results", "consumed", "held"]

_MAX_REMEMBERED = 512
_differentiated: OrderedDict[str, Differentiated] = OrderedDict()


@dataclasses.dataclass(frozen=True)
class ScanStage:
    """A scan, in bytes.

    Attributes:
        scanned: One iteration's slices of the scanned inputs.
        stacked: One iteration's share of the stacked outputs.
        held: Inputs that wait for the backward pass.
        gradients: The gradients that the backward loop builds.
    """

    body: Chain
    length: int
    carry: int
    scanned: int
    stacked: int
    held: int
    gradients: int


@dataclasses.dataclass(frozen=True)
class Stage:
    """Nodes `start` to `stop`: straight-line work, or one scan.

    Attributes:
        values: The program's values that the stage makes, in order.
        pinned: Bytes of inputs that later stages read too, and that are held from here on.
        passing: Bytes that are in memory while the stage runs, but belong to none of its work.
        entering: The bytes of each input that it answers for, by the stage that made it.
    """

    start: int
    stop: int
    content: Differentiated | ScanStage
    values: list[int]
    pinned: int
    passing: int
    entering: tuple[tuple[int, int], ...]


@dataclasses.dataclass(frozen=True)
class Chain:
    program: Program
    hardware: Hardware
    stages: tuple[Stage, ...]

    def names(self) -> set[str]:
        parts = (s.content for s in self.stages)
        return set().union(
            *(p.names() if isinstance(p, Differentiated) else p.body.names() for p in parts)
        )


def describe(
    program: Program,
    hardware: Hardware,
    *,
    differentiated: Iterable[int] | None = None,
    gradients: Gradients = "results",
    with_sinks: Collection[int] = (),
    cuts: Iterable[int] = (),
    schedule: RematSchedule = (),
) -> Chain:
    """Cuts the program into stages, at least at `cuts` and at the ends of `schedule`'s spans.

    `differentiated` lists the inputs that gradients are taken for. By default all are. Those in
    `with_sinks` have a sink, so their scan builds no gradient.
    """
    if differentiated is None:
        traced = (
            v for v, value in program.closed_over.items() if isinstance(value, jax.core.Tracer)
        )
        differentiated = (*program.inputs, *traced)
    given = {*program.inputs, *program.closed_over}
    return _chain(
        program, hardware, differentiated, given, given, gradients, cuts, [schedule], with_sinks
    )


def unanalysed(chain: Chain) -> list[str]:
    """Notes on the operations whose price is a guess, or that cannot be recomputed."""

    def failed(chain: Chain) -> Iterator[Node]:
        for stage in chain.stages:
            if isinstance(stage.content, ScanStage):
                yield from failed(stage.content.body)
            elif stage.content.failure:
                nodes = chain.program.nodes[stage.start : stage.stop]
                yield next((node for node in nodes if node.bodies or is_unknown(node)), nodes[0])

    nodes = list(chain.program.walk())
    findings = {
        "cannot be analysed, and is left as it is": list(failed(chain)),
        "has a side effect, and is left as it is": [n for n in nodes if not n.repeatable],
        "is not known to the planner, and is priced as attention on its operands would be": [
            node for node in nodes if is_unknown(node) and node.repeatable
        ],
    }
    return [
        f"The {found[0].name} at {found[0].source} {verdict}."
        + f" So are {len(found) - 1} more operations." * (len(found) > 1)
        for verdict, found in findings.items()
        if found
    ]


def _chain(
    program: Program,
    hardware: Hardware,
    differentiated: Iterable[int],
    arguments: Collection[int],
    invariant: Collection[int],
    gradients: Gradients,
    cuts: Iterable[int],
    schedules: list[RematSchedule],
    with_sinks: Collection[int] = (),
) -> Chain:
    """`arguments` are the inputs whose memory is someone else's: all but a scan's carry."""
    active = _active(program, differentiated)
    items = [item for schedule in schedules for item in _flatten(schedule)]
    ends = {*cuts, *(end for item in items for end in (item.start, item.stop))}
    places = find_cuts(program, ends, active)
    ranges = list(itertools.pairwise(places))
    boundaries = [program.boundary(*bounds) for bounds in ranges]
    maker = {v: i for i, (_, made) in enumerate(boundaries) for v in made}
    readers = defaultdict(list)
    for i, (taken, _) in enumerate(boundaries):
        for v in taken:
            readers[v].append(i)

    pinned, passing = [0] * len(ranges), [0] * len(ranges)
    entering: list[list[tuple[int, int]]] = [[] for _ in ranges]
    for v, (first, *others) in readers.items():
        size, last = program.sizes[v], (first, *others)[-1]
        if v in arguments:
            counted = v in active and gradients != "results"
            waits = range(0 if gradients == "held" else first, last) if counted else range(0)
        else:
            entering[first].append((maker.get(v, -1), size))
            pinned[first] += size if others else 0
            waits = range(maker.get(v, -1) + 1, last if v in active else first)
        for i in waits:
            passing[i] += size

    stages = []
    for i, ((start, stop), (taken, _)) in enumerate(zip(ranges, boundaries, strict=True)):
        roles = {
            v: Role(
                active=v in active,
                counted=v not in arguments and len(readers[v]) == 1,
                gradient_counted=v not in arguments
                or (gradients != "results" and v not in with_sinks),
                invariant=v in invariant,
            )
            for v in taken
        }
        node = program.nodes[start]
        content: Differentiated | ScanStage
        if stop == start + 1 and node.scan:
            loops = [
                item for item in items if isinstance(item, ScanSchedule) and item.start == start
            ]
            bodies = [run.body for loop in loops for run in loop.runs]
            content = _looping(program, node, roles, hardware, bodies)
        else:
            content = _remembered(program, start, stop, list(roles.values()), active, hardware)
        values = values_of(program, start, stop)
        stages.append(
            Stage(start, stop, content, values, pinned[i], passing[i], tuple(entering[i]))
        )
    return Chain(program, hardware, tuple(stages))


def _flatten(schedule: RematSchedule) -> RematSchedule:
    return schedule + tuple(i for item in schedule for i in _flatten(getattr(item, "inner", ())))


def _active(program: Program, differentiated: Iterable[int]) -> set[int]:
    """The values that gradients flow through."""

    def floats(values: Iterable[int]) -> list[int]:
        return [v for v in values if is_float(program.avals[v])]

    return downstream(
        program.nodes,
        floats(differentiated),
        lambda node: () if node.is_a(Op.STOP_GRADIENT) else floats(node.outputs),
    )


def _remembered(
    program: Program, start: int, stop: int, roles: list[Role], active: set[int], hardware: Hardware
) -> Differentiated:
    fates = [
        (v in active, program.last_use.get(v, 0) >= stop) for v in values_of(program, start, stop)
    ]
    identity = (outline(program, start, stop, exact=True), roles, fates, hardware)
    key = hashlib.sha256(repr(identity).encode()).hexdigest()
    found = _differentiated.pop(key, None) or differentiate(
        program, start, stop, roles, active, hardware
    )
    _differentiated[key] = found
    if len(_differentiated) > _MAX_REMEMBERED:
        _differentiated.popitem(last=False)
    return found


def _is_single(aval: Aval) -> bool:
    return is_float(aval) and aval.dtype.itemsize == 4


def _looping(
    program: Program,
    node: Node,
    roles: dict[int, Role],
    hardware: Hardware,
    schedules: list[RematSchedule],
) -> ScanStage:
    scan = node.scan
    assert scan is not None
    body, split = scan.body, scan.consts + scan.carry
    consts, carry, xs = (
        body.inputs[: scan.consts],
        body.inputs[scan.consts : split],
        body.inputs[split:],
    )
    needs_grad = [
        inner
        for outer, inner in zip(node.inputs, body.inputs, strict=True)
        if outer in roles and roles[outer].active
    ]
    fixed = {*consts, *body.closed_over}
    differentiated = (*needs_grad, *carry) if needs_grad else ()
    others = {v for v in node.inputs[: scan.consts] + node.inputs[split:] if v in roles}

    # A TPU rounds stacked weights to 16 bits before the loop, and keeps them for the backward one.
    weights = [v for v in node.inputs[split:] if v in roles and not roles[v].counted]
    rounded = [v for v in weights if hardware.platform == "tpu" and _is_single(program.avals[v])]

    def total(values: Iterable[int], within: Program) -> int:
        return sum(within.sizes[v] for v in values)

    return ScanStage(
        body=_chain(
            body, hardware, differentiated, fixed | set(xs), fixed, "consumed", (), schedules
        ),
        length=scan.length,
        carry=total(carry, body),
        scanned=total(xs, body),
        stacked=total(body.outputs[scan.carry :], body),
        held=total((v for v in others if roles[v].counted), program) + total(rounded, program) // 2,
        gradients=total(
            (v for v in others if roles[v].active and roles[v].gradient_counted), program
        ),
    )
