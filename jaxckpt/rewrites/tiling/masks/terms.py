"""Lines up the values that go into attention's scores, such as masks and biases, with the scores.

A mask reaches the scores through broadcasts, transposes and reshapes. Following each axis back
through those shows what the mask really varies along, however large its shape is.
"""

import dataclasses
import functools
import math
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxckpt.ir import params
from jaxckpt.ir.ahead import without_mesh
from jaxckpt.ir.axes.analysis import Axes, analyse
from jaxckpt.ir.axes.states import Mapped, State
from jaxckpt.ir.axes.tiles import Tile, run_tile
from jaxckpt.ir.evaluate import run
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program
from jaxckpt.rewrites.tiling.cuts import before, input_states
from jaxckpt.rewrites.tiling.graph import up_to
from jaxckpt.types import Value

LAYOUT = (Op.VIEW, Op.TRANSPOSE, Op.BROADCAST)
# Axes are numbered with the queries and the keys first. Those of the batch and the heads follow.
QUERIES, KEYS = 0, 1
# Stands for the dimensions of a value that no axis of the scores can be followed to.
UNTRACED = -1
# The inputs of the scores' program, or None for a term that depends on none of them.
Inputs = Sequence[Value] | None


@dataclasses.dataclass(frozen=True, eq=False)
class Scores:
    """The program that makes attention's scores, with the axes that terms are lined up with.

    Attributes:
        along: The program's analyses along the queries and along the keys.
        lengths: The length of each axis: the queries, the keys, and then the batch and the heads.
        needs_grad: The values that a gradient flows through.
    """

    along: tuple[Axes, Axes]
    lengths: tuple[int, ...]
    needs_grad: Collection[int]

    @property
    def program(self) -> Program:
        return self.along[QUERIES].program

    @functools.cached_property
    def makers(self) -> dict[int, Node]:
        return {v: node for node in self.program.nodes for v in node.outputs}


@dataclasses.dataclass(frozen=True, eq=False)
class Term:
    """A value `v` of the scores' program, with the place of each axis of the scores in it.

    `whole`, `vector` and `rows` take the inputs of that program, and compute the value in the shape
    `[untraced, *other axes, queries, keys]`, with length 1 along each axis that it does not vary
    along. A static term may be given None for the inputs, and is then computed on no mesh.
    """

    scores: Scores
    v: int
    states: tuple[State, ...]

    @property
    def maker(self) -> Node | None:
        return self.scores.makers.get(self.v)

    @property
    def dtype(self) -> jnp.dtype:
        return self.scores.program.avals[self.v].dtype

    @property
    def needs_grad(self) -> bool:
        return self.v in self.scores.needs_grad

    @functools.cached_property
    def is_static(self) -> bool:
        """Returns whether the term depends on no input, and so is known while planning."""
        return not self._used_inputs

    @property
    def is_pairwise(self) -> bool:
        """Returns whether the term varies along both the queries and the keys."""
        return {QUERIES, KEYS} <= self.axes

    def operand(self, position: int) -> "Term":
        """Returns an operand of the node that makes this term, with the axes followed back."""
        node, program = self.scores.makers[self.v], self.scores.program
        pairs = zip(self.states, self.scores.lengths, strict=True)
        states = tuple(before(node, program, state, position, n) for state, n in pairs)
        return Term(self.scores, node.inputs[position], states)

    @functools.cached_property
    def operands(self) -> "list[Term]":
        """Returns the maker's operands, or none unless it is elementwise or a change of layout."""
        node = self.maker
        if node is None or not node.is_a(*LAYOUT, Op.CHEAP, Op.COSTLY):
            return []
        return [self.operand(i) for i in range(len(node.inputs))]

    @functools.cached_property
    def source(self) -> "Term":
        """Returns the term with the same numbers and gradient, before any broadcast or reshape."""
        is_layout = self.maker and self.maker.is_a(*LAYOUT) and not self.maker.is_a(Op.MARK)
        return self.operands[0].source if is_layout else self

    @functools.cached_property
    def axes(self) -> frozenset[int]:
        """Returns the axes of the scores that the term varies along."""
        if self.operands:
            return frozenset().union(*(operand.axes for operand in self.operands))
        counted = params.counted_axis(self.maker) if self.maker else None
        parts = self._parts(self.scores.lengths, self.scores.program.shape(self.v))
        return frozenset(axis for dim, axis, _ in parts if counted in (None, dim))

    def whole(self, inputs: Sequence[Value]) -> Value:
        """Computes the whole term, differentiably."""
        (x,) = run(up_to(self.scores.program, self.source.v), inputs)
        return self.source._arranged(x, self.scores.lengths)

    def vector(self, inputs: Inputs) -> Value:
        """Computes a term that is not pairwise, without ever broadcasting it to the square."""
        axis = KEYS if QUERIES in self.axes else QUERIES
        return self.source._tile(axis, Tile(self.scores.lengths[axis], 1, 1, 0), inputs)

    def rows(self, tile: Tile, inputs: Inputs) -> Value:
        """Computes the term for a tile of the queries."""
        return self.source._tile(QUERIES, tile, inputs)

    @functools.cached_property
    def _used_inputs(self) -> set[int]:
        return up_to(self.scores.program, self.v).last_use.keys() & self.scores.program.inputs

    def _tile(self, axis: int, tile: Tile, inputs: Inputs) -> Value:
        """Computes the term for one tile along `axis`, and runs only the nodes that lead to it."""
        program, states = up_to(self.scores.program, self.v), input_states(self.scores.along[axis])
        if inputs is None:
            program, inputs = without_mesh(program), [None] * len(states)
        axes = analyse(program, states, tile.length, read_rules=False)
        axes = dataclasses.replace(axes, wanted=[axes.states.get(self.v) or self.states[axis]])
        parts = [
            tile.cut(x, state) if v in self._used_inputs else None
            for v, x, state in zip(program.inputs, inputs, states, strict=True)
        ]
        lengths = [tile.size if i == axis else n for i, n in enumerate(self.scores.lengths)]
        return self._arranged(run_tile(axes, tile, parts, with_rules=False)[0], lengths)

    def _parts(self, lengths: Sequence[int], shape: Sequence[int]) -> list[tuple[int, int, int]]:
        """Splits the dimensions into parts that each run along one axis, as (dim, axis, length)."""
        parts = []
        for dim, size in enumerate(shape):
            within = [
                (state.inner, axis)
                for axis, state in enumerate(self.states)
                if isinstance(state, Mapped) and state.dim == dim
            ]
            for _, axis in sorted(within, reverse=True):
                inner = self._inner(axis, lengths)
                outer = size // (inner * lengths[axis])
                parts += [(dim, UNTRACED, outer), (dim, axis, lengths[axis])]
                size = inner
            parts.append((dim, UNTRACED, size))
        return [part for part in parts if part[2] > 1]

    def _inner(self, axis: int, lengths: Sequence[int]) -> int:
        """Returns an axis's stride in its dimension, which a tile of an axis within it shrinks."""
        state = self.states[axis]
        assert isinstance(state, Mapped)
        inner = state.inner
        for other, whole, length in zip(self.states, self.scores.lengths, lengths, strict=True):
            if isinstance(other, Mapped) and other.dim == state.dim and other.inner < state.inner:
                inner = inner // whole * length
        return inner

    def _arranged(self, x: Value, lengths: Sequence[int]) -> Value:
        """Lays out the term's array `x` in the order of the axes, and undoes its broadcasts."""
        parts = self._parts(lengths, x.shape)
        order = [UNTRACED, *range(2, len(lengths)), QUERIES, KEYS]
        x = x.reshape([size for _, _, size in parts])
        x = x.transpose(sorted(range(len(parts)), key=lambda i: order.index(parts[i][1])))
        x = x.reshape([math.prod(n for _, a, n in parts if a == axis) for axis in order])
        for dim, axis in enumerate(order):
            if axis not in self.axes and x.shape[dim] > 1:
                spec = jax.typeof(x).sharding.spec
                if spec[dim]:  # An explicit mesh lets no sharded dimension be sliced.
                    x = jax.reshard(x, jax.P(*spec[:dim], None, *spec[dim + 1 :]))
                x = lax.slice_in_dim(x, 0, 1, axis=dim)
        return x
