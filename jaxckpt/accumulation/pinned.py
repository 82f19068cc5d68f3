"""Warns if microbatches of a size that the caller pinned may change the loss or its gradient.

Independent rows are not enough, as the loss must also be their mean over the weight that it
declares. That is tried on a miniature of the loss, in which each array is one made-up number for
each half of the batch. No result rests on this: it only decides whether there is a warning.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence

from jaxckpt.accumulation.modes import GcAccumulationMode, takes_weight
from jaxckpt.accumulation.rows import BatchAnalysis, describe_node
from jaxckpt.callers import warn
from jaxckpt.ir import params
from jaxckpt.ir.axes.analysis import Axes, analyse, has_linear_rule
from jaxckpt.ir.axes.states import SUM, Mapped, Mixed, Unknown
from jaxckpt.ir.derivatives import full_rule_of
from jaxckpt.ir.flow import downstream
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program
from jaxckpt.ir.scalars import in_miniature, scalar_of
from jaxckpt.ir.splice import leading_to
from jaxckpt.rewrites.tiling.cuts import inlined, input_states

# The numbers in the two halves of the batch. A count that is made from them is at least 1.
_HALVES = (1.25, 1.75)
# The number in an array that has no rows, such as a weight.
_ANY = 1.5


def reason_for_change(
    rows: BatchAnalysis,
    size: int,
    mode: GcAccumulationMode,
    weighted: bool,
    trace_at: Callable[[int], Program],
) -> str:
    """Returns a clause on why microbatches of `size` may change the result, or "" if none is found.

    Args:
        weighted: Whether the loss declares a weight, which is then its second output.
        trace_at: Traces the loss for a number of rows.
    """
    whole = _opened(rows)
    if found := _found_in_the_trace(rows, whole):
        return found
    # JAX broadcasts a dimension of 1 with other operations, so that cannot be compared.
    size = size if size > 1 else 2 * rows.length
    try:
        program = trace_at(size)
    except Exception:  # The loss may be written for one size alone, and then fails by itself.
        return ""
    part = _opened(dataclasses.replace(rows, program=program, length=size))

    def agrees(halves: Sequence[float]) -> bool:
        results = [_miniature(part, (x, x)) for x in halves]
        if not mode._averages:
            combined = sum(x[0] for x in results) * rows.length / (2 * size)
        else:
            weights = [x[1] if weighted and takes_weight(mode) else 1.0 for x in results]
            total = sum(w * x[0] for w, x in zip(weights, results, strict=True))
            combined = total / (sum(weights) or 1)
        return math.isclose(combined, _miniature(whole, halves)[0], rel_tol=1e-5)

    is_even = mode._averages and not takes_weight(mode)  # The caller vouches for even weights.
    if agrees(_HALVES[:1] * 2) and (is_even or agrees(_HALVES)):
        return ""
    if rows.mixer:
        return f"{describe_node(rows.mixer)} mixes rows"
    if not mode._averages:
        return "the loss is not a sum over rows"
    over = "its weight" if weighted else "the rows, and declares no weight"
    return f"the loss is not a mean over {over}"


def warn_of_change(size: int, reason: str, remedy: str) -> None:
    """Warns that microbatches of `size` may change the result, for the given reason."""
    message = f"Microbatches of {size} may change the loss and its gradient, as {reason}."
    warn(f"{message} {remedy}")


def _opened(rows: BatchAnalysis) -> Axes:
    """Follows the rows through checkpoints and custom derivatives, and past each reduction."""
    states = [None if dim is None else Mapped(dim) for dim in rows.dims]
    return analyse(
        inlined(rows.program), states, rows.length, lift=lambda node: True, read_rules=False
    )


def _found_in_the_trace(rows: BatchAnalysis, axes: Axes) -> str:
    """Returns a reason that the miniature cannot show, such as rows that mix, if there is one."""
    program = axes.program
    nodes = leading_to(program.nodes, program.outputs[:1])
    for node in nodes:
        if isinstance(state := axes.lifted.get(node), Unknown):
            return f"{describe_node(state.node)} could not be checked"
        if isinstance(state, Mixed):
            return f"{describe_node(state.node)} mixes rows"
    for node in (inner for outer in rows.behind_loss[0] for inner in outer.walk()):
        if node is rows.mixing and node.is_a(Op.CUSTOM_DERIVATIVE):
            return f"{describe_node(node)} mixes rows"
        # A microbatch's cotangents are on another scale.
        if node.is_a(Op.CUSTOM_DERIVATIVE) and full_rule_of(node) and not has_linear_rule(node):
            return f"the backward pass of {describe_node(node)} is not linear"
    # Each microbatch gets the model's streams and the step's key anew, but not the batch's keys.
    sources = zip(program.inputs, rows.dims, strict=True)
    renewed = downstream(nodes, (v for v, dim in sources if dim is None and _is_key(program, v)))
    for node in nodes:
        if _tells_rows_apart(node, axes, renewed):
            return f"{describe_node(node)} depends on a row's place in the batch"
    return ""


def _is_key(program: Program, v: int) -> bool:
    dtype = str(program.avals[v].dtype)
    return dtype.startswith("key") or (dtype == "uint32" and program.shape(v)[-1:] == (2,))


def _tells_rows_apart(node: Node, axes: Axes, renewed: set[int]) -> bool:
    """Tells whether a node counts along the rows, or has numbers that each microbatch would repeat.

    Those are constants, and random draws that read none of the `renewed` values.
    """
    for match in axes.demand[0].get(node, ()):
        made = [s.dim for s in match.results if isinstance(s, Mapped)]
        draws = (
            node.is_a(Op.RANDOM) and node not in axes.matches and renewed.isdisjoint(node.inputs)
        )
        given = zip(node.inputs, match.operands, strict=True)
        reads = any(isinstance(s, Mapped) and v in axes.program.given for v, s in given)
        if reads or (made and draws) or params.counted_axis(node) in made:
            return True
    return False


def _miniature(axes: Axes, halves: Sequence[float]) -> list[float]:
    """Returns the outputs for a batch in which all arrays hold `halves[i]` in half `i`."""
    inputs = [halves if v in axes.states else [_ANY] * 2 for v in axes.program.inputs]
    return [pair[0] for pair in _run(axes, inputs)]


def _run(axes: Axes, inputs: Sequence[Sequence[float]]) -> list[Sequence[float]]:
    """Runs a program in miniature, where each value is one number for each half of the batch."""
    program = axes.program
    values = dict(zip(program.inputs, inputs, strict=True))
    for v in program.given:
        number = scalar_of(program, v)
        values[v] = [_ANY if number is None else number] * 2
    for node in program.nodes:
        reduction, per_row = axes.lifted.get(node), [v in axes.states for v in node.inputs]
        pairs = [values[v] for v in node.inputs]
        if reduction == SUM and (body := _body_of(node, axes)):  # One iteration stands for all.
            values.update(zip(node.outputs, _run(body, pairs), strict=True))
            continue
        results = [
            in_miniature(node, program, operands, per_row, adds_rows=reduction == SUM)
            for operands in zip(*pairs, strict=True)
        ] or [_ANY] * 2
        if reduction == SUM:
            results = [sum(results) / 2 * (1 if node.is_a(Op.SUM) else axes.length)] * 2
        elif reduction:
            results = [max(results)] * 2
        values.update(dict.fromkeys(node.outputs, results))
    return [values[v] for v in program.outputs]


def _body_of(node: Node, axes: Axes) -> Axes | None:
    """Follows the rows through the body of a scan, unless that steps along them."""
    if not node.scan:
        return None
    index = axes.program.nodes.index(node)
    alone = axes.program.part(index, index + 1, node.inputs, node.outputs)
    states = [axes.states.get(v) for v in node.inputs]
    for body in analyse(alone, states, axes.length, read_rules=False).matches[node].bodies:
        mapped = [s if isinstance(s, Mapped) else None for s in input_states(body)]
        return analyse(body.program, mapped, axes.length, lift=lambda node: True, read_rules=False)
    return None
