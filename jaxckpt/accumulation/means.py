"""Proves that a loss, run on each microbatch alone and averaged, gives the whole batch's result.

Independent rows are not enough: the loss must also be their mean, over the weight that it
declares. So each value gets a `Form`. A second trace, at another batch size, shows which constants
count rows. Whatever is not understood is a fault, which costs speed but is never wrong.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import numpy as np

from jaxckpt.accumulation.rows import Rows
from jaxckpt.ir import nesting, params
from jaxckpt.ir.axes.analysis import Axes, Match, analyse, has_linear_rule
from jaxckpt.ir.axes.indexing import with_batched_indexing
from jaxckpt.ir.axes.rules import linear_operands
from jaxckpt.ir.axes.states import SUM, Carried, Mixed, Reduced, State
from jaxckpt.ir.identity import operation_key
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program, is_float
from jaxckpt.types import Value


@dataclasses.dataclass(frozen=True)
class Form:
    """What a value is, as a function of the batch.

    Attributes:
        summed: It is linear in sums over the rows.
        degree: It grows as this power of the number of rows. None for zeros, which fit any.
        over: The `base` of the total that it was divided by.
        key: Equal for values that are computed alike from the data.
        base: The key of a value that it is a fixed multiple of, once both are summed.
        number: Its value, if it is a constant scalar.
        fault: The operation from which on it has no such form.
    """

    summed: bool = False
    degree: int | None = 0
    over: int | None = None
    key: int | None = None
    base: int | None = None
    number: float | None = None
    is_any: bool = False
    fault: Node | None = None

    @property
    def is_plain(self) -> bool:
        """Whether a row's value is the same in a batch of any size."""
        return not (self.summed or self.degree or self.over or self.is_any or self.fault)

    @property
    def is_total(self) -> bool:
        return self.summed and self.degree == 1 and not self.over and self.base is not None

    def is_mean_over(self, weight: "Form") -> bool:
        if self.fault or weight.fault or self.is_any or self.degree or weight.degree != 1:
            return False
        if not self.summed:
            return not self.over
        return self.over == weight.base if weight.is_total else not (self.over or weight.summed)


COUNT = Form(degree=1)
_ZERO = Form(degree=None, number=0)


class _Unalike(Exception):
    pass


def forms_of(rows: Rows, other: Program, other_length: int) -> list[Form] | None:
    """Those of the loss's outputs, or None if it runs other operations at the other size."""
    inputs = [Form() if i < rows.trained else Form(key=i, base=i) for i in range(len(rows.dims))]
    if not rows.program.nodes:
        return None
    try:
        return _Reader(other_length / rows.length).run(
            rows.axes, other, inputs, rows.program.nodes[-1]
        )
    except _Unalike:
        return None


def combines(
    form: Form, state: State, aval: jax.ShapeDtypeStruct, weight: Form, length: int
) -> bool:
    """Whether the rule for a leaf of `aux` gives what the whole batch would."""
    if state == Carried(0) and aval.shape[0] == length:
        return form.is_plain
    if isinstance(state, Carried) or form.fault:
        return False
    if is_float(aval):
        return form.is_mean_over(weight)
    # The rules leave out a microbatch of weight 0.
    if weight.summed:
        return aval.dtype != bool and form.is_total and form.base == weight.base
    return (
        form.is_any or form.is_plain if aval.dtype == bool else form.degree == 1 and not form.over
    )


@dataclasses.dataclass(frozen=True)
class _Reader:
    """`ratio` is the size of the twin's batch over that of the program's."""

    ratio: float

    def run(self, axes: Axes, twin: Program, inputs: Sequence[Form], holder: Node) -> list[Form]:
        program, twin = axes.program, with_batched_indexing(twin)
        if [operation_key(n, exact=False) for n in program.nodes] != [
            operation_key(n, exact=False) for n in twin.nodes
        ]:
            raise _Unalike
        forms = dict(zip(program.inputs, inputs, strict=True))

        def read(reader: Node, ours: Sequence[int], theirs: Sequence[int]) -> list[Form]:
            return [
                forms[v]
                if v in forms
                else self._constant(program.given[v], twin.given.get(w), reader)
                for v, w in zip(ours, theirs, strict=True)
            ]

        # These have the batch's size, but not from the batch.
        sized: set[int] = set()
        for node, other in zip(program.nodes, twin.nodes, strict=True):
            results = self._results(node, other, axes, read(node, node.inputs, other.inputs))
            for v, w, form in zip(node.outputs, other.outputs, results, strict=True):
                if v not in axes.states and program.shape(v) != twin.shape(w):
                    sized.add(v)
                is_mixed = isinstance(axes.states.get(v), Mixed) and not form.summed
                wrong = is_mixed or _tells_rows_apart(node, v, axes, sized)
                forms[v] = Form(fault=form.fault or node) if wrong else form
        outputs = read(holder, program.outputs, twin.outputs)
        whole = (
            v in sized and not want for v, want in zip(program.outputs, axes.wanted, strict=True)
        )
        return [
            Form(fault=holder) if is_whole else x
            for x, is_whole in zip(outputs, whole, strict=True)
        ]

    def _constant(self, ours: Value, theirs: Value, reader: Node) -> Form:
        traced = any(isinstance(x, jax.core.Tracer) for x in (ours, theirs))
        if traced or np.ndim(ours) or theirs is None or not _is_real(ours):
            same = ours is theirs or (not traced and np.array_equal(ours, theirs))
            return Form(key=id(ours), base=id(ours)) if same else Form(fault=reader)
        a, b = float(ours), float(theirs)
        for degree in (0, 1, -1):
            if (
                a == b
                or (math.isnan(a) and math.isnan(b))
                or (degree and math.isclose(a * self.ratio**degree, b, rel_tol=1e-6))
            ):
                return Form(degree=degree if a else None, key=hash(repr(a)), number=a)
        return Form(fault=reader)

    def _results(self, node: Node, twin: Node, axes: Axes, operands: list[Form]) -> list[Form]:
        match, count = axes.matches.get(node), len(node.outputs)
        if (
            node.is_a(*nesting.HOLDERS)
            and not (match and match.unknown is node)
            and node not in axes.lifted
        ):
            return self._nested(node, twin, match, operands, axes.length)
        if fault := next((x.fault for x in operands if x.fault), None):
            return [Form(fault=fault)] * count
        has_rows = any(isinstance(axes.states.get(v), Carried) for v in node.inputs)
        form = _applied(node, axes.program, operands, has_rows)
        verdict = axes.lifted.get(node) or (match and match.results and match.results[0])
        if has_rows and isinstance(verdict, Mixed | Reduced) and not form.fault:
            if verdict == Reduced("or") and form.is_plain:
                return [Form(is_any=True)]
            form = _summed(form) if verdict == SUM else Form(fault=node)
        keys = [x.key for x in operands]
        key = (
            None if None in keys or node.bodies or count > 1 else hash((operation_key(node), *keys))
        )
        varied = [x for x in operands if x.number is None or x.degree]
        scales = node.is_a(Op.VIEW, Op.BROADCAST, Op.SUM, Op.CAST, Op.MUL) and linear_operands(
            node, axes.program
        )
        base = form.base or (varied[0].base if scales and len(varied) == 1 else key)
        return [dataclasses.replace(form, key=key, base=base)] * count

    def _nested(
        self, node: Node, twin: Node, match: Match | None, operands: list[Form], length: int
    ) -> list[Form]:
        wiring, faulty = nesting.wiring(node), [Form(fault=node)] * len(node.outputs)
        bodies = (match and match.bodies) or [
            analyse(b, [None] * len(b.inputs), length) for b in node.bodies
        ]
        if match and not match.bodies and any(isinstance(s, Mixed) for s in match.results):
            return faulty
        if match and not has_linear_rule(node):  # A microbatch's cotangents are on another scale.
            return faulty
        along_rows, given = bool(match and not match.bodies), list(operands)
        if node.is_a(Op.COND) and not given[0].is_plain:
            return faulty
        for p in (*wiring.carries, *wiring.scanned):  # They differ from one iteration to the next.
            own = dataclasses.replace(given[p], key=None, base=None, number=None)
            given[p] = _ZERO if along_rows and p in wiring.carries else own
        while True:
            parts = zip(bodies, twin.bodies, wiring.operands, strict=True)
            found = [
                self.run(body, other, [given[p] for p in places], node)
                for body, other, places in parts
            ]
            if wiring.test is not None and not found.pop(wiring.test)[0].is_plain:
                return faulty
            results = (
                found[0]
                if len(found) == 1
                else [_added(node, forms) for forms in zip(*found, strict=True)]
            )
            before = list(given)
            for i, p in enumerate(wiring.carries):
                if along_rows:
                    results[i] = _added(node, [operands[p], _summed(results[i])])
                else:
                    given[p] = results[i] = _added(node, [given[p], results[i]])
            if given == before:
                return results


def _is_real(x: Value) -> bool:
    return (
        np.asarray(x).dtype.kind in "biufV"
        if not hasattr(x, "dtype") or isinstance(x.dtype, np.dtype)
        else False
    )


def _tells_rows_apart(node: Node, v: int, axes: Axes, sized: set[int]) -> bool:
    """Whether result `v` counts along a `sized` value, or takes in more of one than a row."""
    runs, reads = axes.schedule[0].get(node, ()), axes.schedule[1].get(v, ())
    if v not in sized:
        operands = (
            pair for match in runs for pair in zip(node.inputs, match.operands, strict=True)
        )
        return any(w in sized and not isinstance(state, Carried) for w, state in operands)
    made = {match.results[node.outputs.index(v)] for match in runs}
    cuts = (state for state in reads if isinstance(state, Carried))
    varies = any(cut not in made or cut.dim == params.counted_axis(node) for cut in cuts)
    return varies and not node.is_a(Op.RANDOM)


def _summed(form: Form) -> Form:
    return (
        form
        if form.degree is None
        else dataclasses.replace(form, summed=True, degree=form.degree + 1)
    )


def _applied(node: Node, program: Program, operands: Sequence[Form], has_rows: bool) -> Form:
    """The form of a result before any sum over rows."""
    fault, linear = Form(fault=node), linear_operands(node, program)
    special = {i for i, x in enumerate(operands) if not x.is_plain}
    if node.is_a(Op.DIV) and linear and 1 in special:
        top, bottom = operands
        if bottom.is_total and math.prod(program.shape(node.inputs[1])) == 1:
            operands = [top, Form(degree=-1, over=bottom.base)]
        elif not (bottom.summed or bottom.over or bottom.is_any):
            operands = [top, Form(degree=-(bottom.degree or 0))]
        else:
            return fault
        linear = [[0], [1]]
    if any(x.is_any for x in operands) or (has_rows and any(x.summed for x in operands)):
        return fault
    if len(linear) == 2:
        a, b = operands[:2]
        if (a.summed and b.summed) or (a.over and b.over) or special - {0, 1}:
            return fault
        return (
            _ZERO
            if a.degree is None or b.degree is None
            else Form(a.summed or b.summed, a.degree + b.degree, a.over or b.over)
        )
    if node.is_a(Op.MAX, Op.ADD):  # A count that is kept from being 0.
        total, floor = sorted(operands, key=lambda x: not x.summed)
        limit = 1 if node.is_a(Op.MAX) else 1e-6
        if (
            total.is_total
            and floor.is_plain
            and floor.number is not None
            and 0 <= floor.number <= limit
        ):
            return total
    if linear and special <= set(linear[0]):
        form = _added(node, [operands[i] for i in linear[0]])
        return dataclasses.replace(form, number=operands[0].number) if len(operands) == 1 else form
    return fault if special else Form()


def _added(node: Node, forms: Sequence[Form]) -> Form:
    def add(a: Form, b: Form) -> Form:
        if a.fault or b.fault:
            return Form(fault=a.fault or b.fault)
        if a.degree is None or b.degree is None:
            a = b = b if a.degree is None else a
        # A constant may be added to any mean.
        fits = a.over == b.over or (a.summed and b.is_plain) or (b.summed and a.is_plain)
        if a.degree != b.degree or not fits or a.is_any or b.is_any:
            return Form(fault=node)
        return Form(a.summed or b.summed, a.degree, a.over or b.over)

    return functools.reduce(add, forms, _ZERO)
