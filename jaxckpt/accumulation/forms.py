"""What a value is as a function of the batch, and what each operation makes of that."""

import dataclasses
import functools
import math
from collections.abc import Sequence

from jaxckpt.ir.axes.rules import linear_operands
from jaxckpt.ir.identity import operation_key
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program, is_float

# What is added to a count to keep it from 0. Up to the first, that is only rounding.
_TINY, _SMALL = 1e-6, 1e-4
_NOT_FINITE = -1


@dataclasses.dataclass(frozen=True)
class Origin:
    """What a value is computed from.

    Attributes:
        key: Equal for values that are computed alike from the data.
        base: The key of a value that it is a fixed multiple of, once both are summed.
        zero_if: The bases of the masks that it is zero with, if one is zero throughout.
        number: Its value, if it is a constant scalar.
        is_whole: It holds whole numbers.
        is_given: It depends on an argument, such as the step's random key.
    """

    key: int | None = None
    base: int | None = None
    zero_if: frozenset[int] = frozenset()
    number: float | None = None
    is_whole: bool = False
    is_given: bool = True


@dataclasses.dataclass(frozen=True)
class Form:
    """A value's form.

    Attributes:
        summed: It is linear in sums over the rows.
        degree: It grows as this power of the number of rows. None for zeros, which fit any.
        over: The base of the total that it was divided by.
        floored: It is a total that was kept from being 0.
        inexact: It has this form only if counts are not small.
        is_any: It says whether anything holds in any row.
        tests: It says whether the total of this base is 0, or whether a mean is finite.
        fault: The operation from which on it has no such form.
    """

    summed: bool = False
    degree: int | None = 0
    over: int | None = None
    floored: bool = False
    inexact: bool = False
    is_any: bool = False
    tests: int | None = None
    fault: Node | None = None
    origin: Origin = dataclasses.field(default_factory=Origin)

    @property
    def is_plain(self) -> bool:
        """Whether a row's value is the same in a batch of any size."""
        return not (self.summed or self.degree or self.over or self.is_any or self.fault)

    @property
    def is_total(self) -> bool:
        return self.summed and self.degree == 1 and not self.over and self.origin.base is not None

    def is_mean_over(self, weight: "Form") -> bool:
        if self.fault or self.is_any or self.tests or self.degree:
            return False
        if weight.fault or weight.floored or weight.degree != 1:
            return False
        if not self.summed:
            return not self.over
        return (
            self.over == weight.origin.base if weight.is_total else not (self.over or weight.summed)
        )

    def survives(self, weight: "Form") -> bool:
        """Whether leaving out a microbatch of weight 0 is sure to leave out nothing."""
        masked = not weight.summed or self.is_plain or weight.origin.base in self.origin.zero_if
        return masked and not (self.inexact or weight.inexact)


COUNT = Form(degree=1)
ZERO = Form(degree=None, origin=Origin(number=0, is_whole=True, is_given=False))


def summed(form: Form) -> Form:
    if form.degree is None:
        return form
    return dataclasses.replace(form, summed=True, degree=form.degree + 1)


def added(node: Node, forms: Sequence[Form]) -> Form:
    def add(a: Form, b: Form) -> Form:
        if a.fault or b.fault:
            return Form(fault=a.fault or b.fault)
        if a.degree is None or b.degree is None:
            a = b = b if a.degree is None else a
        # A constant may be added to any mean.
        fits = a.over == b.over or (a.summed and b.is_plain) or (b.summed and a.is_plain)
        if a.degree != b.degree or not fits or a.is_any or b.is_any or a.tests != b.tests:
            return Form(fault=node)
        flags = (a.floored or b.floored, a.inexact or b.inexact)
        return Form(a.summed or b.summed, a.degree, a.over or b.over, *flags, tests=a.tests)

    return functools.reduce(add, forms, ZERO)


def applied(node: Node, program: Program, operands: Sequence[Form], has_rows: bool) -> Form:
    """The form of a node's result, before any sum over rows."""
    linear, special = (
        linear_operands(node, program),
        {i for i, x in enumerate(operands) if not x.is_plain},
    )
    if guarded := _guarded(node, operands):
        return guarded
    if node.is_a(Op.DIV) and linear and 1 in special:
        top, bottom = operands
        if bottom.is_total and math.prod(program.shape(node.inputs[1])) == 1:
            operands = [top, Form(degree=-1, over=bottom.origin.base, inexact=bottom.inexact)]
        elif not (bottom.summed or bottom.over or bottom.is_any):
            operands = [top, Form(degree=-(bottom.degree or 0))]
        else:
            return Form(fault=node)
        linear = [[0], [1]]
    is_flag = any(x.is_any or (x.tests and len(operands) > 1) for x in operands)
    if is_flag or (has_rows and any(x.summed for x in operands)):
        return Form(fault=node)
    if len(linear) == 2:
        a, b = operands[:2]
        if (a.summed and b.summed) or (a.over and b.over) or special - {0, 1}:
            return Form(fault=node)
        if a.degree is None or b.degree is None:
            return ZERO
        flags = (a.floored or b.floored, a.inexact or b.inexact)
        return Form(a.summed or b.summed, a.degree + b.degree, a.over or b.over, *flags)
    if linear and special <= set(linear[0]):
        return added(node, [operands[i] for i in linear[0]])
    return Form(fault=node) if special else Form()


def origin_of(node: Node, program: Program, operands: Sequence[Form]) -> Origin:
    if (guarded := _guarded(node, operands)) and not guarded.tests:
        return guarded.origin
    parts, linear = [x.origin for x in operands], linear_operands(node, program)
    keys = [x.key for x in parts]
    is_keyed = None not in keys and not node.bodies and len(node.outputs) == 1
    key = hash((operation_key(node), *keys)) if is_keyed else None
    varied = [x.origin for x in operands if x.origin.number is None or x.degree]
    scales = linear and node.is_a(Op.VIEW, Op.BROADCAST, Op.SUM, Op.CAST, Op.MUL)
    base = varied[0].base if scales and len(varied) == 1 else key
    whole = linear and not node.is_a(Op.DIV) and all(x.is_whole for x in parts)
    return Origin(
        key,
        base,
        _zero_if(node, operands, linear) | ({base} if base is not None else set()),
        parts[0].number if node.is_a(Op.VIEW, Op.BROADCAST, Op.CAST) and linear else None,
        bool(whole) or not any(is_float(program.avals[v]) for v in node.outputs),
        any(x.is_given for x in parts),
    )


def _zero_if(
    node: Node, operands: Sequence[Form], linear: Sequence[Sequence[int]]
) -> frozenset[int]:
    sets = [x.origin.zero_if for x in operands]
    if len(linear) == 2 or node.is_a(Op.AND):
        return sets[0] | sets[1]
    if node.is_a(Op.ZERO_AT_ZERO):
        return sets[0]
    terms = [operands[i] for i in linear[0]] if linear else []
    is_mean = any(x.summed for x in terms)
    varied = [x for x in terms if x.degree is not None and not (is_mean and x.is_plain)]
    found = frozenset.intersection(*(x.origin.zero_if for x in varied)) if varied else frozenset()
    return found | sets[0] if node.is_a(Op.SELECT) and operands[1].degree is None else found


def _guarded(node: Node, operands: Sequence[Form]) -> Form | None:
    """The usual ways to keep from dividing by a count of 0, which change no other mean."""
    varied = [x for x in operands[node.is_a(Op.SELECT) :] if x.origin.number is None or x.degree]
    if not varied or not varied[0].summed or any(x != varied[0] for x in varied):
        return None
    form, numbers = varied[0], [x.origin.number for x in operands if x.is_plain]
    if node.is_a(Op.SELECT):
        fits = operands[0].tests and operands[0].tests in (_NOT_FINITE, form.over, form.origin.base)
        return dataclasses.replace(form, floored=form.is_total) if fits else None
    if node.is_a(Op.COMPARISON) and form.is_total and numbers == [0]:
        return Form(summed=True, tests=form.origin.base)
    if node.is_a(Op.COMPARISON):
        is_itself = len(set(node.inputs)) == 1
        is_test = is_itself or numbers in ([math.inf], [-math.inf])
        return Form(summed=True, tests=_NOT_FINITE) if is_test else None
    if not (node.is_a(Op.MAX, Op.ADD) and form.is_total and len(numbers) == 1):
        return None
    floor, is_max = numbers[0] or 0, node.is_a(Op.MAX)
    if not 0 <= floor <= (1 if is_max else _SMALL):
        return None
    exact = floor <= _TINY or (is_max and form.origin.is_whole)
    return dataclasses.replace(form, floored=floor > _TINY, inexact=form.inexact or not exact)
