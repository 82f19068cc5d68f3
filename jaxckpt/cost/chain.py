"""Describes a program as a chain of stages, each with its work and its share of the memory.

Simulating a whole model for every remat schedule would be too slow to search. But the memory of a
backward pass is nearly a stack: each stage holds its residuals until the later stages are done. So
each stage is simulated alone, equal stages only once, and a schedule's cost follows from theirs.
"""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Literal

from jaxckpt.cost.cuts import find_cuts
from jaxckpt.cost.differentiation import (
    Role,
    Roles,
    StraightStage,
    TracedStage,
    differentiate,
    values_of,
)
from jaxckpt.cost.operations import is_unknown
from jaxckpt.devices.rates import Hardware
from jaxckpt.ir.flow import downstream
from jaxckpt.ir.identity import outline
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program, is_float
from jaxckpt.ir.scans import split_operands
from jaxckpt.ir.schedule import RematSchedule, ScanSchedule

# What becomes of the gradients of the program's inputs. As "results" they are the caller's, and are
# not counted. If "consumed", each is freed as soon as it is complete. If "held", all stay in memory
# until the backward pass ends.
Gradients = Literal["results", "consumed", "held"]

# The most recently traced stages, by a hash of their work. Equal layers are traced only once.
_MAX_CACHED = 512
_cache: OrderedDict[str, TracedStage] = OrderedDict()


@dataclasses.dataclass(frozen=True)
class ScanStage:
    """A stage that is one scan. All sizes are in bytes.

    Attributes:
        body: The scan's body, as a chain of its own.
        length: The number of iterations.
        carry: The size of the carry.
        scanned: One iteration's slices of the scanned inputs.
        stacked: One iteration's share of the stacked outputs.
        held: The inputs that wait for the backward pass.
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
    """The nodes from `start` to `stop` of a program: straight-line work, or one scan.

    Attributes:
        values: The numbers of the values that the stage makes, in order.
        pinned: The bytes of inputs that later stages read too, and that are held from here on.
        passing: The bytes that are in memory while the stage runs, but belong to none of its work.
        entering: For each activation that this stage is the first to read, the `start` of the stage
            that made it and its bytes. The start is -1 for the carry of a scan's body.
    """

    start: int
    stop: int
    content: StraightStage | ScanStage
    values: list[int]
    pinned: int
    passing: int
    entering: tuple[tuple[int, int], ...]


@dataclasses.dataclass(frozen=True)
class Chain:
    """A program that is cut into consecutive stages, with their costs on one kind of device."""

    program: Program
    hardware: Hardware
    stages: tuple[Stage, ...]

    def straight_stages(self) -> Iterator[tuple[tuple[Node, ...], StraightStage]]:
        """Yields the nodes and the content of each stage that is no scan, in scans' bodies too."""
        for stage in self.stages:
            if isinstance(stage.content, ScanStage):
                yield from stage.content.body.straight_stages()
            else:
                yield self.program.nodes[stage.start : stage.stop], stage.content


def estimate_notes(chain: Chain) -> list[str]:
    """Returns notes for the user on operations of unknown cost, or that cannot be recomputed."""
    failed = [
        next((node for node in nodes if node.bodies or is_unknown(node)), nodes[0])
        for nodes, content in chain.straight_stages()
        if content.failed
    ]
    nodes = list(chain.program.walk())
    findings = {
        "cannot be analysed, and gets no checkpoint of its own": failed,
        "has a side effect, and is never recomputed": [n for n in nodes if not n.repeatable],
        "is not known to the planner, and is estimated as attention on its operands would be": [
            node for node in nodes if is_unknown(node) and node.repeatable
        ],
    }
    notes = []
    for finding, found in findings.items():
        if found:
            others = f" So are {len(found) - 1} more operations." if len(found) > 1 else ""
            notes.append(f"The {found[0].name} at {found[0].source} {finding}.{others}")
    return notes


def build_chain(
    program: Program,
    hardware: Hardware,
    differentiated: Iterable[int],
    gradients: Gradients,
    schedule: RematSchedule,
    cuts: Iterable[int] = (),
    with_sinks: Collection[int] = (),
    *,
    carry: Collection[int] = (),
    scanned: Collection[int] = (),
) -> Chain:
    """Cuts a program into stages, and works out the memory around each.

    Args:
        differentiated: The inputs that gradients are taken for.
        schedule: The schedule that will be estimated. Stages end wherever its items do.
        cuts: More node positions at which a stage must end.
        with_sinks: Stacked weights whose scan builds no gradient, because a sink takes it.
        carry: In the body of a scan, the inputs that are its carry.
        scanned: In the body of a scan, the inputs that are slices of its scanned arrays.
    """
    # The memory of the `arguments` is counted by whoever calls the program.
    arguments = {*program.inputs, *program.closed_over}.difference(carry)
    needs_grad, items = _needing_gradients(program, differentiated), _flatten(schedule)
    ends = {*cuts, *(end for item in items for end in (item.start, item.stop))}
    ranges = list(itertools.pairwise(find_cuts(program, ends, needs_grad)))
    boundaries = [program.boundary(*bounds) for bounds in ranges]
    maker = {v: i for i, (_, made) in enumerate(boundaries) for v in made}
    readers = defaultdict(list)
    for i, (taken, _) in enumerate(boundaries):
        for v in taken:
            readers[v].append(i)

    pinned, passing = [0] * len(ranges), [0] * len(ranges)
    entering: list[tuple[tuple[int, int], ...]] = [()] * len(ranges)
    for v, users in readers.items():
        size, first, last = program.sizes[v], users[0], users[-1]
        if v in arguments:
            # Its gradient exists from the backward pass of its last reader on.
            counted = v in needs_grad and gradients != "results"
            waits = range(0 if gradients == "held" else first, last) if counted else range(0)
        else:
            entering[first] += ((ranges[maker[v]][0] if v in maker else -1, size),)
            pinned[first] += size if last > first else 0
            # The value waits for its first reader, and its cotangent from its last one back.
            waits = range(maker.get(v, -1) + 1, last if v in needs_grad else first)
        for i in waits:
            passing[i] += size

    def role(v: int) -> Role:
        builds_gradient = gradients != "results" and v not in with_sinks
        return Role(
            needs_grad=v in needs_grad,
            counted=v not in arguments and len(readers[v]) == 1,
            gradient_counted=v not in arguments or builds_gradient,
            invariant=v in arguments and v not in scanned,
        )

    stages = []
    for i, (start, stop) in enumerate(ranges):
        roles, node = {v: role(v) for v in boundaries[i][0]}, program.nodes[start]
        content: StraightStage | ScanStage
        if stop == start + 1 and node.scan:
            loops = [x for x in items if isinstance(x, ScanSchedule) and x.start == start]
            inner = tuple(item for loop in loops for run in loop.runs for item in run.body)
            content = _scan_stage(program, node, roles, hardware, inner)
        else:
            content = _differentiate_once(program, start, stop, roles, needs_grad, hardware)
        values = values_of(program, start, stop)
        stages.append(Stage(start, stop, content, values, pinned[i], passing[i], entering[i]))
    return Chain(program, hardware, tuple(stages))


def _flatten(schedule: RematSchedule) -> RematSchedule:
    """Returns the schedule's items, and those that are nested in its segments."""
    return schedule + tuple(i for item in schedule for i in _flatten(getattr(item, "inner", ())))


def _needing_gradients(program: Program, differentiated: Iterable[int]) -> set[int]:
    """Returns the float values that depend on `differentiated`, except through `stop_gradient`."""

    def floats(values: Iterable[int]) -> list[int]:
        return [v for v in values if is_float(program.avals[v])]

    nodes = [node for node in program.nodes if not node.is_a(Op.STOP_GRADIENT)]
    return downstream(nodes, floats(differentiated), lambda node: floats(node.outputs))


def _differentiate_once(
    program: Program, start: int, stop: int, roles: Roles, needs_grad: set[int], hardware: Hardware
) -> StraightStage:
    """Calls `differentiate`, unless an equal stage is in the cache, in whatever roles."""
    values = values_of(program, start, stop)
    fates = [(v in needs_grad, program.last_use.get(v, 0) >= stop) for v in values]
    wrt = [role.needs_grad for role in roles.values()]
    identity = (outline(program, start, stop, exact=True), wrt, fates, hardware)
    key = hashlib.sha256(repr(identity).encode()).hexdigest()
    found = _cache.pop(key, None)
    if found is None:
        found = differentiate(program, start, stop, needs_grad, hardware)
    _cache[key] = found
    if len(_cache) > _MAX_CACHED:
        _cache.popitem(last=False)
    return found(tuple(roles.values()))


def _scan_stage(
    program: Program, node: Node, roles: Roles, hardware: Hardware, schedule: RematSchedule
) -> ScanStage:
    """Measures a scan. `schedule` holds the items of every schedule that its body runs under."""
    scan = node.scan
    assert scan is not None
    body = scan.body
    _, carry, xs = split_operands(scan, body.inputs)
    wrt = [inner for v, inner in node.entering(body) if v in roles and roles[v].needs_grad]
    # After the first iteration, the carry depends on whatever needs a gradient.
    wrt += carry if wrt else ()
    consts, _, stacks = split_operands(scan, node.inputs)
    others = {v: roles[v] for v in consts + stacks if v in roles}
    held = sum(program.sizes[v] for v, role in others.items() if role.counted)
    if hardware.platform == "tpu":
        # It rounds stacked weights to 16 bits before the loop, and keeps them for the backward one.
        weights = [v for v in stacks if v in roles and not roles[v].counted]
        floats = [v for v in weights if is_float(program.avals[v])]
        held += sum(program.sizes[v] for v in floats if program.avals[v].dtype.itemsize == 4) // 2
    built = (v for v, role in others.items() if role.needs_grad and role.gradient_counted)
    return ScanStage(
        body=build_chain(body, hardware, wrt, "consumed", schedule, carry=carry, scanned=xs),
        length=scan.length,
        carry=sum(body.sizes[v] for v in carry),
        scanned=sum(body.sizes[v] for v in xs),
        stacked=sum(body.sizes[v] for v in body.outputs[scan.carry :]),
        held=held,
        gradients=sum(program.sizes[v] for v in built),
    )
