"""Reads what is done to attention's scores between the matmul and the softmax."""

import dataclasses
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


class Mask(NamedTuple):
    """One `where` on the scores, or one array that is added to them and holds 0 or a low number.

    Attributes:
        factors: The conditions under which a score is left as it is.
        fills: The numbers that it may select or add otherwise, as the softmax sees them. They are
            unknown, and so empty, for padding that arrives as a ready-made bias.
    """

    factors: list[Factor]
    fills: frozenset[float]
    adds: bool


class Bias(NamedTuple):
    """An array that is added to the scores, and what it is multiplied by on the way."""

    term: Term
    scale: float


@dataclasses.dataclass(eq=False)
class Path:
    """The logits are `cap * tanh((scale * start + biases) / cap)`, and are then masked.

    That holds only if there is no `obstacle`, and `start` is a matmul's result.

    Attributes:
        hidden: The score at or below which a key counts as hidden.
        steps: Each node from the logits back to `start`, with the operand by which it goes on.
        cap: 0 if there is none.
        hiding: Conditions that hide a key wherever they fail. They hold despite any obstacle.
        bias_is_last: Whether a bias is added after some mask.
        obstacle: What else is done to the scores.
    """

    hidden: float
    start: Term
    steps: list[tuple[Node, int]]
    scale: float = 1.0
    cap: float = 0.0
    masks: list[Mask] = dataclasses.field(default_factory=list)
    biases: list[Bias] = dataclasses.field(default_factory=list)
    hiding: list[Factor] = dataclasses.field(default_factory=list)
    bias_is_last: bool = False
    obstacle: str = ""


def path_of(along: tuple[Axes, Axes], dims: tuple[int, int], needs_grad: Collection[int]) -> Path:
    """Reads the program that `along` analyses. `dims` are the logits' queries and keys."""
    program = along[QUERIES].program
    steps = list(_steps(program))
    axes = [(Mapped(dim), program.shape(program.outputs[0])[dim]) for dim in dims]
    axes += _row_axes(program, steps, dims)
    scores = Scores(along, tuple(length for _, length in axes), needs_grad)
    logits = Term(scores, program.outputs[0], tuple(state for state, _ in axes))
    made = (program.avals[v] for node in program.nodes for v in node.outputs)
    is_short = any(aval.dtype == np.float16 for aval in made)
    reader = _Reader(Path(_HIDDEN_IN_FLOAT16 if is_short else _HIDDEN, logits, []))
    for node, position in steps:
        if not reader.read(node, position):
            reader.refuse(f"the {params.label(node)} at {node.source} changes its scores")
            break
    return reader.path


def _steps(program: Program) -> Iterator[tuple[Node, int]]:
    """Goes back from the logits for as long as one operand alone comes from a matmul."""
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


class _Reader:
    """Fills in a path, one node at a time, from the logits back."""

    def __init__(self, path: Path) -> None:
        self.path, self._program = path, path.start.scores.program
        # Whether a score that is low here is still low at the softmax.
        self._stays_low = True
        # A fill beyond this has become infinite by the softmax.
        self._largest = math.inf

    def refuse(self, obstacle: str) -> None:
        self.path.obstacle = self.path.obstacle or obstacle

    def read(self, node: Node, position: int) -> bool:
        """Takes in the node that makes `path.start`, and says whether it was understood."""
        path, here = self.path, self.path.start
        if not is_float(self._program.avals[node.inputs[position]]) or node.bodies:
            return False
        self._largest = min(self._largest, float(jnp.finfo(here.dtype).max))
        others = [v for i, v in enumerate(node.inputs) if i != position]
        number = scalar_of(self._program, others[-1]) if others else None
        if node.is_a(Op.SELECT) and len(node.inputs) == 3 and position:
            if number is None or not number * path.scale <= SOFT or path.cap:
                return False
            self._select(here.operand(0), shown=position - 1, fill=number * path.scale)
        elif node.is_a(Op.ADD) or (node.is_a(Op.SUB) and position == 0):
            self._add(here.operand(1 - position), -path.scale if node.is_a(Op.SUB) else path.scale)
        elif node.is_a(Op.MUL) or (node.is_a(Op.DIV) and position == 0):
            if number is None or not 0 < number < math.inf:
                return False
            path.scale = path.scale * number if node.is_a(Op.MUL) else path.scale / number
        elif node.is_a(Op.TANH) and not path.cap:
            if path.biases:
                self.refuse("it adds a bias after its soft cap")
            path.cap, self._stays_low = path.scale, False
        elif node.is_a(Op.MARK) or params.casts_below_16_bits(node):
            self.refuse(f"the {params.label(node)} at {node.source} changes its scores")
        elif not node.is_a(*LAYOUT, Op.CAST):
            return False
        path.steps.append((node, position))
        path.start = here.operand(position)
        return True

    def _select(self, condition: Term, shown: int, fill: float) -> None:
        if levels_of(condition) is None:
            self.refuse("its mask is not of booleans")
            self._stays_low = False
            return
        factors = factors_of(condition, [shown])
        # A milder fill also takes the place of the lower ones before it.
        self._stays_low &= fill <= self.path.hidden
        self._mask(factors, [fill], Factor(condition.source, [shown]), adds=False)

    def _add(self, term: Term, scale: float) -> None:
        path, term = self.path, term.source
        levels = None if path.cap else levels_of(term)
        fills = [number * scale for number in levels.numbers if number] if levels else []
        whole = Factor(term, floor=path.hidden, scale=scale)
        if levels and all(fill <= SOFT for fill in fills):
            self._mask(factors_of(term, [0]), fills, whole, adds=True)
        elif term.maker and term.maker.is_a(Op.ADD):
            for operand in term.operands:
                self._add(operand, scale)
        elif term.maker and term.maker.is_a(Op.CAST) and _widens(term):
            self._add(term.operands[0], scale)
        elif _may_be_padding(term) and not path.cap:
            self._mask([Factor(term, floor=SOFT, scale=scale)], [], whole, adds=True)
        else:
            path.biases.append(Bias(term, scale))
            if self._stays_low and self._holds_a_huge_number(term, scale):
                path.hiding.append(whole)

    def _mask(self, factors: list[Factor], fills: list[float], whole: Factor, adds: bool) -> None:
        """`whole` is the same mask as one condition, which holds without any assumption."""
        path = self.path
        if not factors:
            return
        seen = frozenset(-math.inf if -fill > self._largest else fill for fill in fills)
        path.masks.append(Mask(factors, seen, adds))
        path.bias_is_last |= bool(path.biases)
        if self._stays_low and fills and max(fills) <= path.hidden:
            path.hiding += [whole] if any(factor.assumed for factor in factors) else factors
        elif self._stays_low and not fills and self._holds_a_huge_number(whole.term, whole.scale):
            path.hiding.append(whole)

    def _holds_a_huge_number(self, term: Term, scale: float) -> bool:
        """Whether a bias is worth a look for blocks that it hides."""
        read = (v for node in up_to(self._program, term.v).nodes for v in node.inputs)
        numbers = (scalar_of(self._program, v) for v in read if v in self._program.literals)
        return any(abs((number or 0) * scale) >= -self.path.hidden for number in numbers)


def _widens(cast: Term) -> bool:
    (operand,) = cast.operands
    is_real = jnp.issubdtype(operand.dtype, jnp.floating)
    return is_real and jnp.promote_types(operand.dtype, cast.dtype) == cast.dtype


def _may_be_padding(term: Term) -> bool:
    """Whether a bias comes with the batch, and has one number for each key of each row."""
    is_a_row = KEYS in term.axes and QUERIES not in term.axes and len(term.axes) <= 2
    # A bias that is worked out on the spot from anything but a mask, as ALiBi is, is no padding.
    return is_a_row and not (term.needs_grad or term.is_static) and levels_of(term) is not None
