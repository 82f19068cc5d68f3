"""Takes a mask apart into the conditions that must all hold for a query to see a key.

People combine a causal mask, padding and document ids with `&`, by multiplying zeros and ones, or
with `where`. Once they are apart, the causal part can be proved while planning, and padding is seen
to be one row. Each of those operations meets only a few different numbers, its levels, so trying
all of them shows whether it is such a conjunction.
"""

import dataclasses
import functools
import itertools
import math
import weakref
from collections.abc import Collection
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxckpt.ir.primitives import Op
from jaxckpt.ir.scalars import on_numbers
from jaxckpt.rewrites.tiling.masks.terms import Term
from jaxckpt.types import Value

_MAX_LEVELS = 4
_known: "weakref.WeakKeyDictionary[Term, Levels | None]" = weakref.WeakKeyDictionary()


class Levels(NamedTuple):
    """The few numbers that a term can hold. Unless `is_certain`, run time must check that."""

    numbers: frozenset[float]
    is_certain: bool = True


@dataclasses.dataclass(frozen=True, eq=False)
class Factor:
    """One condition on a term that must hold for a query to see a key.

    Attributes:
        shown: The numbers of the term at which it holds, unless there is a `threshold`.
        assumed: The numbers that the term is only assumed to be among, if any.
        threshold: If given, the condition holds where the term times `scale` is not at or below it.
    """

    term: Term
    shown: Collection[float] = ()
    assumed: Collection[float] = ()
    threshold: float | None = None
    scale: float = 1.0

    def holds(self, x: Value) -> Value:
        """Returns where the condition holds, given the term's array `x`."""
        if self.threshold is None:
            return among(x, self.shown)
        return ~(x.astype(jnp.float32) * self.scale <= self.threshold)


def among(x: Value, numbers: Collection[float]) -> Value:
    """Returns where `x` equals one of `numbers`."""
    tests = (x == np.asarray(number).astype(x.dtype) for number in sorted(numbers))
    return functools.reduce(jnp.logical_or, tests, jnp.zeros_like(x, bool))


def factors_of(term: Term, shown: Collection[float]) -> list[Factor]:
    """Returns conditions that together say that a term with known levels is among `shown`."""
    own = levels_of(term)
    assert own is not None
    if own.is_certain and own.numbers <= set(shown):
        return []
    whole = [Factor(term.source, shown, () if own.is_certain else own.numbers)]
    # `jax.nn` starts from an array of ones, which would make a row of padding as large as itself.
    has_constant = any(not operand.axes for operand in term.operands)
    table = _table(term) if term.is_pairwise or has_constant else None
    showing = [numbers for numbers, result in (table or {}).items() if result in shown]
    sides = [set(side) for side in zip(*showing, strict=True)]
    if not showing or len(showing) != math.prod(map(len, sides)):
        return whole
    pairs = zip(term.operands, sides, strict=True)
    parts = [factor for operand, side in pairs for factor in factors_of(operand, side)]
    # An assumption is worth making only if it takes the mask apart.
    return whole if len(parts) == 1 and parts[0].assumed else parts


def levels_of(term: Term) -> Levels | None:
    """Returns the few numbers that a term can hold, or None if it may hold any."""
    if term not in _known:  # Each term is asked about once for every node above it.
        _known[term] = _find_levels(term)
    return _known[term]


def _find_levels(term: Term) -> Levels | None:
    given = term.scores.program.given
    if term.v in given and not np.ndim(given[term.v]):
        return Levels(frozenset([float(given[term.v])])) if _is_real(term) else None
    table = _table(term)
    if table is not None and len(numbers := frozenset(table.values())) <= _MAX_LEVELS:
        is_certain = all(x is not None and x.is_certain for x in map(levels_of, term.operands))
        if is_certain or term.dtype != bool:
            return Levels(numbers, is_certain)
    if term.dtype == bool:
        return Levels(frozenset([0.0, 1.0]))
    if term.needs_grad or not _is_real(term) or (term.maker and term.is_static):
        return None
    if term.v in given:
        array = np.asarray(given[term.v])
        ends = array.min(), array.max()
        return Levels(frozenset(map(float, ends))) if np.isin(array, ends).all() else None
    # Data loaders give masks as integers or floats.
    return None if term.operands else Levels(frozenset([0.0, 1.0]), is_certain=False)


def _table(term: Term) -> dict[tuple[float, ...], float] | None:
    """Maps each combination of the operands' levels to the term's number, if those are known."""
    node, found = term.maker, list(map(levels_of, term.operands))
    levels = [x for x in found if x is not None]
    if node is None or not levels or len(levels) < len(found) or term.needs_grad:
        return None
    # Positions and document ids are compared and subtracted, so those are not zeros and ones.
    joins = sum(len(x.numbers) > 1 for x in levels) > 1
    if joins and not all(x.is_certain for x in levels) and not node.is_a(Op.MUL, Op.AND):
        return None
    table = {}
    for numbers in itertools.product(*(x.numbers for x in levels)):
        result = on_numbers(node, term.scores.program, numbers)
        if result is None or math.isnan(result):
            return None
        table[numbers] = result
    return table


def _is_real(term: Term) -> bool:
    return isinstance(term.dtype, np.dtype) and term.dtype.kind != "c"
