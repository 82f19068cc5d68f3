"""Runs all passes of a series over overlapping tiles as one loop, and their gradient as another.

A tile runs level after level, and a `cond` at each stops it if the pass is that level's. For the
gradient the passes run last to first, so a sum has all of its cotangent when its own pass comes.
The `cond`s nest, and each level takes its gradient around the one below. Its residuals therefore
never leave a branch, where the other branch would have to fill them with zeros.
"""

import dataclasses
from collections.abc import Callable, Collection, Sequence

import jax
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxckpt.ir.axes import loop
from jaxckpt.ir.axes.states import SUM
from jaxckpt.ir.derivatives import as_residuals, from_residuals, perturbed, zeros_of
from jaxckpt.ir.flow import downstream, upstream
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Node, is_float
from jaxckpt.rewrites.halos.series import Series, Task, inputs_of
from jaxckpt.rewrites.halos.sweeps import Halos, Held
from jaxckpt.types import PyTree, Value

_Values = dict[Held, Value]


@dataclasses.dataclass(frozen=True)
class SeriesLoop:
    """A function from a series' inputs to its ends."""

    series: Series
    halos: Halos

    def __call__(self, *args: Value) -> list[Value]:
        inputs, ends = self.series.inputs, [(v, False) for v in self.series.ends]

        def fwd(*primals: PyTree) -> tuple[list[Value], PyTree]:
            args = [x.value for x in primals]
            sums = self._sums(*args)
            return sums, ([*args, *sums], as_residuals(perturbed(primals), len(args)))

        def bwd(residuals: PyTree, given: Sequence[Value]) -> tuple[Value, ...]:
            whole = dict(zip((*inputs, *ends), residuals[0], strict=True))
            cotangents = {
                key: g
                for key, g in zip(ends, given, strict=True)
                if not isinstance(g, SymbolicZero) and is_float(jax.typeof(g))
            }
            active = self._active([inputs[i] for i in from_residuals(residuals[1])], cotangents)
            grads = self._gradients(whole, cotangents, active) if active else {}
            return tuple(self._narrow(key, grads[key]) if key in grads else None for key in inputs)

        fn = jax.custom_vjp(lambda *args: self._sums(*args))
        fn.defvjp(fwd, bwd, symbolic_zeros=True)
        return fn(*args)

    def _sums(self, *args: Value) -> list[Value]:
        """Runs all passes, and returns the ends."""
        series, zero = self.series, loop.zero_after(args)
        avals = series.network.graph.program.avals

        def step(number: Value, totals: _Values) -> _Values:
            turn, index = self._turn_and_tile(number)
            whole = dict(zip(series.inputs, args, strict=True))
            whole |= {key: self._narrow(key, x) for key, x in totals.items()}
            return self._added(0, turn, index, self._cut(whole, index), totals)

        empty = {(v, False): loop.empty_total(avals[v], SUM, zero) for v in series.ends}
        totals = loop.repeat(len(series.levels) * self.halos.count, step, empty)
        return [self._narrow(key, totals[key]) for key in empty]

    def _added(
        self, depth: int, turn: Value, index: Value, values: _Values, totals: _Values
    ) -> _Values:
        """Runs a tile from level `depth` down to `turn`, and adds that level's sums to `totals`."""
        level = self.series.levels[depth]
        values = self._run(level.shared, values, index)

        def stop() -> _Values:
            made = self._run(level.own, values, index)
            return totals | {(v, False): _plus(totals[v, False], made[v, True]) for v in level.ends}

        if depth + 1 == len(self.series.levels):
            return stop()
        return lax.cond(
            turn == depth, stop, lambda: self._added(depth + 1, turn, index, values, totals)
        )

    def _gradients(self, whole: _Values, cotangents: _Values, active: set[int]) -> _Values:
        """Runs all passes backward, and returns the cotangents of the active `whole` values."""
        turns, zero = len(self.series.levels), loop.zero_after([*cotangents.values(), whole])

        def step(number: Value, totals: _Values) -> _Values:
            turn, index = self._turn_and_tile(number)
            values = self._cut(whole, index)
            found = self._pulled(0, turns - 1 - turn, index, values, totals, active)
            totals = dict(totals)
            for (v, is_cut), part in found.items():
                total = totals[v, is_cut]
                if is_cut:
                    totals[v, True] = self.halos.added(v, total, part, index)
                else:
                    totals[v, False] = _plus(total, part)
            return totals

        totals = {
            key: loop.empty_total(jax.typeof(x), SUM, zero)
            for key, x in whole.items()
            if key[0] in active
        }
        totals |= {key: _plus(totals[key], g) for key, g in cotangents.items() if key in totals}
        return loop.repeat(turns * self.halos.count, step, totals)

    def _pulled(
        self,
        depth: int,
        turn: Value,
        index: Value,
        values: _Values,
        totals: _Values,
        active: set[int],
    ) -> _Values:
        """Pulls the cotangents of the sums of level `turn` back to what level `depth` is given."""
        level, *below = self.series.levels[depth:]
        rest = [*level.own, *(task for x in below for task in (*x.shared, *x.own))]
        wanted = [key for key in inputs_of(rest) if key[0] in active]
        passed = [key for key in wanted if key not in values]
        values, pullback = self._vjp(level.shared, values, index, passed, active)

        def filled(found: _Values) -> _Values:
            return {k: found[k] if k in found else zeros_of(jax.typeof(values[k])) for k in wanted}

        def stop() -> _Values:
            ends = [(v, True) for v in level.ends if v in active]
            _, pullback = self._vjp(level.own, values, index, ends, active)
            return filled(pullback([self._narrow(key, totals[key[0], False]) for key in ends]))

        def go_on() -> _Values:
            return filled(self._pulled(depth + 1, turn, index, values, totals, active))

        found = lax.cond(turn == depth, stop, go_on) if below else stop()
        for key, part in pullback([found.pop(key) for key in passed]).items():
            found[key] = found[key] + part if key in found else part
        return found

    def _vjp(
        self,
        tasks: Sequence[Task],
        values: _Values,
        index: Value,
        outputs: Sequence[Held],
        active: set[int],
    ) -> tuple[_Values, Callable[[list[Value]], _Values]]:
        """Runs `tasks`, and returns all values with a pullback from `outputs` to active inputs."""

        def fn(given: _Values) -> tuple[list[Value], _Values]:
            made = self._run(tasks, values | given, index)
            return [made[key] for key in outputs], {k: made[k] for x in tasks for k in x.makes}

        given = {key: values[key] for key in inputs_of(tasks) if key[0] in active}
        _, pullback, made = jax.vjp(fn, given, has_aux=True)
        return values | made, lambda cotangents: pullback(cotangents)[0]

    def _active(self, wrt: Collection[Held], ends: Collection[Held]) -> set[int]:
        """Returns the values on a differentiable path from `wrt` to `ends`.

        A cotangent of zero for any other could meet an infinite derivative, and give a NaN.
        """
        nodes = [task.node for task in self.series.tasks]
        avals = self.series.network.graph.program.avals

        def floats(node: Node) -> list[int]:
            return [
                v for v in node.outputs if is_float(avals[v]) and not node.is_a(Op.STOP_GRADIENT)
            ]

        moved = downstream(nodes, (v for v, _ in wrt), floats)
        return upstream(
            nodes,
            moved.intersection(v for v, _ in ends),
            lambda node, found: moved.intersection(node.inputs) if found & {*node.outputs} else (),
        )

    def _run(self, tasks: Sequence[Task], values: _Values, index: Value) -> _Values:
        """Returns `values` with the results of `tasks` in tile `index`."""
        values = dict(values)
        for task in tasks:
            if task.reach:
                values |= self.halos.run(task.reach, values, index)
            else:
                results = task.node.apply([values[key] for key in task.reads])
                values |= zip(task.makes, results, strict=True)
        return values

    def _cut(self, whole: _Values, index: Value) -> _Values:
        """Returns what tile `index` holds of each value."""
        return whole | {key: self.halos.cut(key[0], x, index) for key, x in whole.items() if key[1]}

    def _turn_and_tile(self, number: Value) -> tuple[Value, Value]:
        count = np.int32(self.halos.count)
        return lax.div(number, count), lax.rem(number, count)

    def _narrow(self, key: Held, total: Value) -> Value:
        """Casts a running total to the dtype of its value."""
        return total.astype(self.series.network.graph.program.avals[key[0]].dtype)


def _plus(total: Value, part: Value) -> Value:
    return total + lax.convert_element_type(part, total.dtype)
