"""Proves that a loss, run on each microbatch alone and averaged, gives the whole batch's result.

Independent rows are not enough: the loss must also be their mean, over the weight that it
declares. So each value gets a `Form`. A second trace, at another batch size, shows which constants
count rows. Whatever is not understood is a fault, which costs speed but is never wrong.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax
import numpy as np

from jaxckpt.accumulation.forms import ZERO, Form, Origin, added, applied, origin_of, summed
from jaxckpt.accumulation.rows import Rows
from jaxckpt.ir import nesting, params
from jaxckpt.ir.axes.analysis import Axes, Match, analyse, has_linear_rule
from jaxckpt.ir.axes.indexing import with_batched_indexing
from jaxckpt.ir.axes.states import SUM, Carried, Mixed, Reduced, State
from jaxckpt.ir.identity import operation_key
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, Program, is_float
from jaxckpt.types import Value


class _Unalike(Exception):
    pass


def forms_of(rows: Rows, other: Program, other_length: int) -> list[Form] | None:
    """Those of the loss's outputs, or None if it runs other operations at the other size."""
    program = rows.program
    inputs = [
        Form() if i < rows.trained else _source(i + 1, is_whole=not is_float(program.avals[v]))
        for i, v in enumerate(program.inputs)
    ]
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
        return form.is_mean_over(weight) and form.survives(weight)
    if aval.dtype == bool:
        return form.is_plain or (form.is_any and form.survives(weight))
    return form.degree == 1 and not (form.over or form.floored) and form.survives(weight)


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
                wrong = is_mixed or _tells_rows_apart(node, v, axes, sized, form)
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
        is_real = jax.dtypes.issubdtype(jax.typeof(ours).dtype, np.floating) or not is_float(
            jax.typeof(ours)
        )
        is_key = jax.dtypes.issubdtype(jax.typeof(ours).dtype, jax.dtypes.extended)
        if traced or np.ndim(ours) or theirs is None or is_key or not is_real:
            same = ours is theirs or (not traced and _equal(ours, theirs))
            return _source(id(ours), is_given=traced) if same else Form(fault=reader)
        a, b = float(ours), float(theirs)
        origin = Origin(hash(repr(a)), number=a, is_whole=a.is_integer(), is_given=False)
        if repr(a) == repr(b):
            return Form(degree=0 if a else None, origin=origin)
        for degree in (1, -1):
            if math.isclose(a * self.ratio**degree, b, rel_tol=1e-6):
                return Form(degree=degree, origin=origin)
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
        form = applied(node, axes.program, operands, has_rows)
        verdict = axes.lifted.get(node) or (match and match.results and match.results[0])
        if has_rows and isinstance(verdict, Mixed | Reduced) and not form.fault:
            if verdict == Reduced("or") and form.is_plain:
                form = Form(is_any=True)
            else:
                form = summed(form) if verdict == SUM else Form(fault=node)
        origin = origin_of(node, axes.program, operands)
        if form.is_any:
            origin = dataclasses.replace(origin, zero_if=operands[0].origin.zero_if)
        return [dataclasses.replace(form, origin=origin)] * count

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
            own = dataclasses.replace(given[p], origin=Origin(is_given=given[p].origin.is_given))
            given[p] = ZERO if along_rows and p in wiring.carries else own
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
                else [added(node, forms) for forms in zip(*found, strict=True)]
            )
            before = list(given)
            for i, p in enumerate(wiring.carries):
                if along_rows:
                    results[i] = added(node, [operands[p], summed(results[i])])
                else:
                    given[p] = results[i] = added(node, [given[p], results[i]])
            if given == before:
                return results


def _equal(a: Value, b: Value) -> bool:
    return np.shape(a) == np.shape(b) and bool(np.all(a == b))


def _source(key: int, **more: bool) -> Form:
    return Form(origin=Origin(key, key, frozenset({key}), None, **more))


def _tells_rows_apart(node: Node, v: int, axes: Axes, sized: set[int], form: Form) -> bool:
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
    # Each microbatch draws anew, unless the key is a constant.
    return bool(made and not form.origin.is_given) if node.is_a(Op.RANDOM) else varies
