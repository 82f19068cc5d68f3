"""Reads what is done to attention's scores between the first matmul and the softmax.

A fused kernel must be told the scale, the soft cap, the biases and the masks, and blocks can only
be skipped where a mask is sure to hide them. A trace holds only multiplications, additions and
selects, so this module walks back through those from the softmax. A mask's fill is the low number
that it gives to hidden scores.
"""

import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxckpt.ir import params
from jaxckpt.ir.axes import rules
from jaxckpt.ir.axes.analysis import Axes
from jaxckpt.ir.axes.states import Mapped, State
from jaxckpt.ir.flow import downstream
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program, is_float
from jaxckpt.ir.scalars import scalar_of
from jaxckpt.rewrites.tiling.graph import matmuls_in, up_to
from jaxckpt.rewrites.tiling.masks.factors import Factor, factors_of, levels_of
from jaxckpt.rewrites.tiling.masks.terms import KEYS, LAYOUT, QUERIES, Scores, Term

# A score this low hides its key, whatever the other scores are.
_HIDDEN, _HIDDEN_IN_FLOAT16 = -1e7, -3e4
# A fill this low, such as -1e4, is meant as a mask. It hides a key only while the scores are small.
SOFT = -5e3


class ScoreMask(NamedTuple):
    """One `where` on the scores, or one array of zeros and low numbers that is added to them.

    Attributes:
        factors: The conditions under which a score is left as it is.
        fills: The numbers that the mask may select or add otherwise, as the softmax sees them. They
            are unknown, and so empty, for padding that arrives as a ready-made bias.
        adds: Whether the fill is added to a score rather than put in its place.
    """

    factors: list[Factor]
    fills: frozenset[float]
    adds: bool


class ScoreBias(NamedTuple):
    """An array that is added to the scores, with the factor by which it is scaled on the way."""

    term: Term
    scale: float


def _steps(program: Program) -> Iterator[tuple[Node, int]]:
    """Yields the nodes from the logits back, while exactly one operand comes from a matmul.

    Each comes with the position of that operand.
    """
    made = (v for node in program.nodes if matmuls_in([node]) for v in node.outputs)
    scored = downstream(program.nodes, made)
    makers = {v: node for node in program.nodes for v in node.outputs}
    v = program.outputs[0]
    while (node := makers.get(v)) and not node.is_a(Op.MATMUL):
        following = [i for i, operand in enumerate(node.inputs) if operand in scored]
        if len(following) != 1:
            return
        yield node, following[0]
        v = node.inputs[following[0]]


def _row_axes(
    program: Program, steps: list[tuple[Node, int]], dims: tuple[int, int]
) -> Iterator[tuple[Mapped, int]]:
    """Follows the matmul's other dimensions to the logits, where heads and groups may be one."""
    start = steps[-1][0].inputs[steps[-1][1]] if steps else program.outputs[0]
    for dim, length in enumerate(program.shape(start)):
        state: State = Mapped(dim) if length > 1 else None
        for node, position in reversed(steps):
            given = [state if i == position else None for i in range(len(node.inputs))]
            sides = rules.forward(node, program, given, length) if state else None
            state = sides[1][0] if isinstance(sides, tuple) else None
        if isinstance(state, Mapped) and state.dim not in dims:
            yield state, length


class ScoreOps:
    """What one attention does to its scores, read one node at a time from the logits back.

    The logits are `cap * tanh((scale * start + biases) / cap)`, and are then masked. That holds
    only if nothing is `unsupported`, and `start` is a matmul's result.

    Args:
        along: The analyses of the scores' program along the queries and along the keys.
        dims: The dimensions of the logits that run along those two.

    Attributes:
        hidden: The score at or below which a key counts as hidden.
        steps: Each node from the logits back to `start`, with the position of the scores among
            its operands.
        cap: The soft cap, or 0 if there is none.
        hiding: Conditions that hide a key wherever they fail, even if something is unsupported.
        bias_is_last: Whether a bias is added after some mask.
        unsupported: A clause on what else is done to the scores, or an empty string.
    """

    def __init__(
        self, along: tuple[Axes, Axes], dims: tuple[int, int], needs_grad: Collection[int]
    ) -> None:
        self._program = program = along[QUERIES].program
        steps = list(_steps(program))
        axes = [(Mapped(dim), program.shape(program.outputs[0])[dim]) for dim in dims]
        states, lengths = zip(*axes, *_row_axes(program, steps, dims), strict=True)
        self.start = Term(Scores(along, lengths, needs_grad), program.outputs[0], states)
        self.hidden = _HIDDEN_IN_FLOAT16 if computes_in_float16(program) else _HIDDEN
        self.scale, self.cap, self.bias_is_last, self.unsupported = 1.0, 0.0, False, ""
        self.steps: list[tuple[Node, int]] = []
        self.masks: list[ScoreMask] = []
        self.biases: list[ScoreBias] = []
        self.hiding: list[Factor] = []
        self._stays_low = True  # Whether a score that is low here is still low at the softmax.
        self._largest = math.inf  # A fill beyond this has become infinite by the softmax.
        for node, position in steps:
            if not self._read(node, position):
                self._refuse_node(node)
                break
            self.steps.append((node, position))
            self.start = self.start.operand(position)

    def _refuse(self, reason: str) -> None:
        self.unsupported = self.unsupported or reason

    def _refuse_node(self, node: Node) -> None:
        self._refuse(f"the {params.label(node)} at {node.source} changes its scores")

    def _read(self, node: Node, position: int) -> bool:
        """Records the node that makes `start`, and returns whether reading can go on past it."""
        here = self.start
        if not is_float(self._program.avals[node.inputs[position]]) or node.bodies:
            return False
        self._largest = min(self._largest, float(jnp.finfo(here.dtype).max))
        others = [v for i, v in enumerate(node.inputs) if i != position]
        number = scalar_of(self._program, others[-1]) if others else None
        if node.is_a(Op.SELECT) and len(node.inputs) == 3 and position:
            if number is None or not number * self.scale <= SOFT or self.cap:
                return False
            self._select(here.operand(0), shown=position - 1, fill=number * self.scale)
        elif node.is_a(Op.ADD) or (node.is_a(Op.SUB) and position == 0):
            self._add(here.operand(1 - position), -self.scale if node.is_a(Op.SUB) else self.scale)
        elif node.is_a(Op.MUL) or (node.is_a(Op.DIV) and position == 0):
            if number is None or not 0 < number < math.inf:
                return False
            self.scale = self.scale * number if node.is_a(Op.MUL) else self.scale / number
        elif node.is_a(Op.TANH) and not self.cap:
            if self.biases:
                self._refuse("it adds a bias after its soft cap")
            self.cap, self._stays_low = self.scale, False
        elif node.is_a(Op.MARK) or params.casts_below_16_bits(node):
            self._refuse_node(node)  # No kernel does this, but the masks before it still hide keys.
        else:
            return node.is_a(*LAYOUT, Op.CAST)
        return True

    def _select(self, condition: Term, shown: int, fill: float) -> None:
        """Records a `where` that keeps the scores where `condition` equals `shown`."""
        if levels_of(condition) is None:
            self._refuse("its mask is not of booleans")
            self._stays_low = False
            return
        factors = factors_of(condition, [shown])
        # A milder fill also takes the place of the lower ones before it.
        self._stays_low &= fill <= self.hidden
        self._mask(factors, [fill], Factor(condition.source, [shown]), adds=False)

    def _add(self, term: Term, scale: float) -> None:
        """Records an array that is added to the scores, as masks or biases or both."""
        term = term.source
        levels = None if self.cap else levels_of(term)
        fills = [number * scale for number in levels.numbers if number] if levels else []
        whole = Factor(term, threshold=self.hidden, scale=scale)
        if levels and all(fill <= SOFT for fill in fills):
            self._mask(factors_of(term, [0]), fills, whole, adds=True)
        elif term.maker and (term.maker.is_a(Op.ADD) or _widens(term.maker, self._program)):
            for operand in term.operands:
                self._add(operand, scale)
        elif _may_be_padding(term) and not self.cap:
            self._mask([Factor(term, threshold=SOFT, scale=scale)], [], whole, adds=True)
        else:
            self.biases.append(ScoreBias(term, scale))
            self._hide_if_huge(whole)

    def _mask(self, factors: list[Factor], fills: list[float], whole: Factor, adds: bool) -> None:
        """Records a mask. `whole` is the same mask as one condition that assumes nothing."""
        if not factors:
            return
        seen = frozenset(-math.inf if -fill > self._largest else fill for fill in fills)
        self.masks.append(ScoreMask(factors, seen, adds))
        self.bias_is_last |= bool(self.biases)
        if not fills:
            self._hide_if_huge(whole)
        elif self._stays_low and max(fills) <= self.hidden:
            self.hiding += [whole] if any(factor.assumed for factor in factors) else factors

    def _hide_if_huge(self, bias: Factor) -> None:
        """Lets a bias hide blocks, if a literal in it is large enough to make that worth a look."""
        read = (v for node in up_to(self._program, bias.term.v).nodes for v in node.inputs)
        numbers = (scalar_of(self._program, v) for v in read if v in self._program.literals)
        if self._stays_low and any(abs((x or 0) * bias.scale) >= -self.hidden for x in numbers):
            self.hiding.append(bias)


def computes_in_float16(program: Program) -> bool:
    """Returns whether any of a program's own nodes has a float16 result."""
    return any(program.avals[v].dtype == np.float16 for n in program.nodes for v in n.outputs)


def _widens(node: Node, program: Program) -> bool:
    """Returns whether a node casts a float to a dtype that holds all of its numbers."""
    if not node.is_a(Op.CAST):
        return False
    old, new = (program.avals[v].dtype for v in (*node.inputs, *node.outputs))
    return jnp.issubdtype(old, jnp.floating) and jnp.promote_types(old, new) == new


def _may_be_padding(term: Term) -> bool:
    """Returns whether a bias comes with the batch, and has one number for each key of each row."""
    is_a_row = KEYS in term.axes and QUERIES not in term.axes and len(term.axes) <= 2
    # A bias that is worked out on the spot from anything but a mask, as ALiBi is, is no padding.
    return is_a_row and not (term.needs_grad or term.is_static) and levels_of(term) is not None
