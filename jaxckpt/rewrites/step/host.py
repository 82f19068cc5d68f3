"""Keeps what a step needs only later in the host's memory, and fetches it just before its use.

That is the residuals of the forward pass, and the optimizer's state. A transfer alone saves
nothing, because the compiler may fetch everything at the start or send it all at the end. So
barriers tie each transfer to the computation beside it.
"""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

import jax
import jax.numpy as jnp
from jax import lax

from jaxckpt.ir import nesting
from jaxckpt.ir.evaluate import Values, run
from jaxckpt.ir.order import waiting_for
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program, byte_size, is_float, trace
from jaxckpt.ir.scans import split_operands
from jaxckpt.ir.splice import Edit, leading_to, spliced
from jaxckpt.rewrites.step.marks import backward_values, first_cotangents, gradients_in
from jaxckpt.types import Value

# The fewest bytes that are worth moving. A smaller transfer is all latency.
SMALLEST = 2**16


def to_host(x: Value) -> Value:
    """Copies an array into the host's memory, from inside a traced function."""
    return jax.device_put(x, jax.memory.Space.Host)


def to_device(x: Value) -> Value:
    """Copies an array into the device's memory, if it is in the host's."""
    return jax.device_put(x, jax.memory.Space.Device) if _is_on_host(jax.typeof(x)) else x


def with_residuals_on_host(program: Program, limit: int) -> Program:
    """Rewrites a marked step so that up to `limit` bytes of residuals wait on the host."""
    step = functools.partial(_offloading, program, limit)
    return trace(step, *(program.avals[v] for v in program.inputs))


def with_state_on_host(
    program: Program, positions: Collection[int], aliases: Mapping[int, int]
) -> Program:
    """Rewrites a step to take the arguments at `positions` from the host's memory.

    The results that replace them, by `aliases`, go back there.
    """

    def step(*args: Value) -> list[Value]:
        results = run(program, [to_device(x) if i in positions else x for i, x in enumerate(args)])
        return [to_host(x) if aliases.get(i) in positions else x for i, x in enumerate(results)]

    avals = [program.avals[v] for v in program.inputs]
    for i in positions:
        avals[i] = avals[i].update(memory_space=jax.memory.Space.Host)
    return trace(step, *avals)


def with_state_in_turn(program: Program, aliases: Mapping[int, int]) -> Program:
    """Rewrites a marked step to fetch each weight's state only once the previous one's is stored.

    The compiler would otherwise fetch all of the optimizer's state at once. `aliases` maps the
    position of a result to that of the argument that it replaces.
    """
    stored = {program.inputs[j]: program.outputs[i] for i, j in aliases.items()}
    transfers = (node for node in program.nodes if node.is_a(Op.TRANSFER))
    fetches = {node.inputs[0]: node for node in transfers if node.inputs[0] in stored}
    places = {v: i for i, v in enumerate(gradients_in(program))}
    # Each group waits for its own gradient, and for the results of the group before it.
    turns = []
    for group in _independent_groups(program, {v: stored[v] for v in fetches}):
        results = [stored[v] for v in group]
        made = (v for node in leading_to(program.nodes, results) for v in node.outputs)
        turns.append(([v for v in made if v in places][-1:], group, results))
    turns.sort(key=lambda turn: [places[v] for v in turn[0]])
    edits, last = [], list[int]()
    for gradient, group, results in turns:
        for node in (fetches[v] for v in group):
            edits.append(Edit([node], [*node.inputs, *gradient, *last], node.outputs, _fetch_after))
        last = results
    return spliced(program, edits)


def _independent_groups(program: Program, stored: Mapping[int, int]) -> list[list[int]]:
    """Groups the arguments in `stored`, such that no group's results depend on another group.

    `stored` maps each argument to the result that replaces it.
    """
    groups: list[set[int]] = []
    for v in stored:
        readers = (node for node in program.nodes if v in node.inputs)
        reached = {v, *(w for node in waiting_for(program.nodes, readers) for w in node.outputs)}
        group = {v, *(w for w, result in stored.items() if result in reached)}
        group = group.union(*(other for other in groups if other & group))
        groups = [*(other for other in groups if not other & group), group]
    return list(map(sorted, groups))


def _fetch_after(x: Value, *awaited: Value) -> list[Value]:
    """Fetches `x` to the device, no earlier than the `awaited` values exist."""
    return [to_device(lax.optimization_barrier((x, awaited))[0])]


def _is_on_host(aval: object) -> bool:
    return getattr(aval, "memory_space", None) == jax.memory.Space.Host


def _offloading(program: Program, limit: int, *args: Value) -> list[Value]:
    """Runs the step on `args`, and moves up to `limit` bytes of residuals to the host and back."""
    backward = backward_values(program)
    stacked, whole = _choose_residuals(program, backward, limit)
    values = Values(program, zip(program.inputs, args, strict=True))
    waiting: dict[int, Value] = {}  # The host's copies of the residuals.
    left: list[int] = []  # The residuals that were sent most recently.
    for node in program.nodes:
        if cotangents := [values[v] for v in node.inputs if v in backward]:
            for v in sorted(waiting.keys() & node.inputs):
                (values[v],) = _fetch_after(waiting.pop(v), *cotangents)
        operands = [values[v] for v in node.inputs]
        has_stacks = not stacked.isdisjoint(node.inputs + node.outputs)
        if node.scan and (has_stacks or first_cotangents(node.scan.body)):
            results = _run_scan(node, operands, stacked, limit)
        else:
            results = node.apply(operands)
        values.update(zip(node.outputs, results, strict=True))
        if leaving := [v for v in node.outputs if v in whole]:
            # The pass goes on only once the last ones have left, or the compiler may hold them all.
            pair = {v: values[v] for v in leaving}, {v: waiting[v] for v in left if v in waiting}
            made, gone = lax.optimization_barrier(pair)
            values.update(made)
            waiting |= gone | {v: to_host(x) for v, x in made.items()}
            left = leaving
    return [jnp.asarray(values[v]) for v in program.outputs]


def _run_scan(node: Node, args: list[Value], stacked: Collection[int], limit: int) -> list[Value]:
    """Runs a scan whose operands and results in `stacked` live on the host.

    A scan over layers moves one slice of each in every iteration. A scan over microbatches holds
    both passes, so its body is offloaded as a step of its own.
    """

    def iteration(body: Program, *args: Value) -> list[Value]:
        if first_cotangents(body):
            return _offloading(body, limit, *args)
        pairs = zip(node.inputs, args, strict=True)
        fetched = [to_device(x) if v in stacked else x for v, x in pairs]
        results = zip(node.outputs, run(body, fetched), strict=True)
        return [to_host(x) if v in stacked else x for v, x in results]

    with node.scope():
        return nesting.control_flow(node, args, lambda body, _: functools.partial(iteration, body))


def _choose_residuals(
    program: Program, backward: set[int], limit: int
) -> tuple[set[int], set[int]]:
    """Chooses residuals of up to `limit` bytes. Returns those that scans stack, and the others.

    Stacked ones are taken first, from the largest down. The others follow in the order in which
    they are made, since the earliest wait longest. `backward` holds the backward pass's values.
    """
    readers = defaultdict(list)
    for node in program.nodes:
        for v in node.inputs:
            readers[v].append(node)
    stacked, whole = [], []
    for node, v in _activations(program, backward):
        later = [reader for reader in readers[v] if not backward.isdisjoint(reader.inputs)]
        if later and node.scan and v in node.outputs[node.scan.carry :]:
            if all(reader in later and _only_slices(reader, v) for reader in readers[v]):
                stacked.append(v)
        elif later:
            whole.append(v)
    stacked.sort(key=lambda v: -byte_size(program.avals[v]))
    taken = set()
    for v in (*stacked, *whole):
        if SMALLEST <= (size := byte_size(program.avals[v])) <= limit:
            taken.add(v)
            limit -= size
    return taken.intersection(stacked), taken.intersection(whole)


def _activations(program: Program, backward: set[int]) -> Iterator[tuple[Node, int]]:
    """Yields each float array of the forward pass that could go to the host, with its node.

    Views of arguments and broadcasts are left out, as they take no memory of their own.
    """
    computed: set[int] = set()
    for node in program.nodes:
        is_free = node.is_a(Op.VIEW, Op.MOVE) and computed.isdisjoint(node.inputs)
        if not (is_free or node.is_a(Op.BROADCAST)) and backward.isdisjoint(node.outputs):
            computed.update(node.outputs)
            floats = (v for v in node.outputs if is_float(program.avals[v]))
            movable = (v for v in floats if not _is_on_host(program.avals[v]))
            yield from ((node, v) for v in movable if v not in program.outputs)


def _only_slices(node: Node, v: int) -> bool:
    """Returns whether `node` is a scan that takes `v` neither as a constant nor as a carry."""
    return bool(node.scan and not any(v in x for x in split_operands(node.scan, node.inputs)[:2]))
