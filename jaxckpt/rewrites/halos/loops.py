"""Runs one sweep over overlapping tiles, in both passes.

As in `tiling/loops`, the sweep is a `custom_vjp` that takes each tile's gradient while that tile's
activations exist. Each tile answers for its own share of the ends, so the gradients of
neighbouring tiles add up where their halos overlap.
"""

import dataclasses
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jaxckpt.ir.axes import loop
from jaxckpt.ir.axes.loop import ByPosition
from jaxckpt.ir.axes.states import SUM, Mapped
from jaxckpt.ir.axes.tiles import Tile
from jaxckpt.ir.derivatives import as_residuals, from_residuals, perturbed
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Program, is_float
from jaxckpt.ir.scalars import scalar_of
from jaxckpt.ir.spans import Span, only_own
from jaxckpt.ir.splice import Edit, spliced
from jaxckpt.rewrites.halos.series import Series
from jaxckpt.rewrites.halos.series_loop import SeriesLoop
from jaxckpt.rewrites.halos.sweeps import Halos, Sweep
from jaxckpt.types import PyTree, Value

# A sweep's ends, and the gradients of its inputs.
_Totals = tuple[ByPosition, ByPosition]


def in_tiles(sweeps: Sequence[Sweep], count: int, *, is_final: bool = True) -> Program:
    """Returns the sweeps' program with each of them as a loop over `count` tiles.

    `is_final` says that the cotangent of the program's loss does not depend on the data.
    """

    def loop_of(sweep: Sweep) -> "SeriesLoop | _SweepLoop":
        if isinstance(sweep, Series):
            return SeriesLoop(sweep, sweep.halos(count))
        return _SweepLoop(sweep.halos(count), loss_term(sweep) if is_final else None)

    edits = [
        Edit(
            [reach.node for reach in sweep.reaches],
            [v for v, _ in sweep.inputs],
            sweep.ends,
            loop_of(sweep).__call__,
        )
        for sweep in sweeps
    ]
    return spliced(sweeps[0].network.graph.program, edits)


def loss_term(sweep: Sweep) -> int | None:
    """Returns the position of the end that is a term of the loss, if no other has a gradient.

    Such a sweep takes its gradient in the forward pass, and recomputes nothing. The term's factor
    must be a constant: that of a mean over an empty mask is infinite, and cannot be applied late.
    """
    graph, program = sweep.network.graph, sweep.network.graph.program
    places = graph.needing_grad(sweep.ends)
    if isinstance(sweep, Series) or len(places) != 1:
        return None
    # Without its factor, a gradient could overflow float16.
    if any(program.avals[v].dtype == np.float16 for v, _ in sweep.inputs):
        return None
    v, losses = sweep.ends[places[0]], [program.outputs[i] for i in graph.loss_outputs]
    while [v] != losses:
        readers = [n for n in graph.readers[v] if graph.needs_grad.intersection(n.outputs)]
        if len(readers) != 1 or v in losses:
            return None
        (node,) = readers
        factor = node.inputs[-1] if node.inputs[0] == v else node.inputs[0]
        scales = node.is_a(Op.MUL) or (node.is_a(Op.DIV) and node.inputs[0] == v)
        if not (node.is_a(Op.ADD, Op.SUB, Op.CAST) or (scales and scalar_of(program, factor))):
            return None
        v = node.outputs[0]
    return None if program.shape(sweep.ends[places[0]]) else places[0]


@dataclasses.dataclass(frozen=True)
class _SweepLoop:
    """A function from a sweep's inputs to its ends. `term` is its `loss_term`, if it has one."""

    halos: Halos
    term: int | None

    def __call__(self, *args: Value) -> list[Value]:
        sweep, term = self.halos.sweep, self.term

        def fwd(*primals: PyTree) -> tuple[list[Value], PyTree]:
            args, kept = [x.value for x in primals], perturbed(primals)
            if term is None:
                return self._results(*args), (args, as_residuals(kept, len(args)))
            one = jnp.ones((), sweep.network.graph.program.avals[sweep.ends[term]].dtype)
            results, grads = self._run(args, kept, {term: one}, with_results=True)
            return list(results.values()), ([], as_residuals(grads, len(args)))

        def bwd(residuals: PyTree, given: Sequence[Value]) -> tuple[Value, ...]:
            args, grads = residuals[0], from_residuals(residuals[1])
            cotangents = {
                i: g
                for i, g in enumerate(given)
                if not isinstance(g, SymbolicZero) and is_float(jax.typeof(g))
            }
            if not cotangents or (term is not None and term not in cotangents):
                grads = {}
            elif term is None:
                grads = self._run(args, grads, cotangents, with_results=False)[1]
            else:
                grads = {i: x * cotangents[term].astype(x.dtype) for i, x in grads.items()}
            return tuple(grads[i].astype(t) if i in grads else None for i, t in enumerate(dtypes))

        dtypes = [jax.typeof(x).dtype for x in args]
        fn = jax.custom_vjp(lambda *args: self._results(*args))
        fn.defvjp(fwd, bwd, symbolic_zeros=True)
        return fn(*args)

    def _results(self, *args: Value) -> list[Value]:
        return list(self._run(list(args), (), {}, with_results=True)[0].values())

    def _run(
        self, args: list[Value], wrt: Collection[int], cotangents: ByPosition, *, with_results: bool
    ) -> _Totals:
        """Runs all tiles, and returns the ends and the gradients of the inputs in `wrt`."""
        network, ends = self.halos.sweep.network, self.halos.sweep.ends if with_results else ()
        avals = [network.graph.program.avals[v] for v in ends]
        states = [SUM if network.is_sum(v) else Mapped(network.dims[v]) for v in ends]
        zero = loop.zero_after([*cotangents.values(), *args])
        empty = (
            {i: loop.empty_total(aval, states[i], zero) for i, aval in enumerate(avals)},
            {i: loop.empty_total(jax.typeof(args[i]), SUM, zero) for i in wrt},
        )
        first = Tile(self.halos.count, 1, 1, start=0)  # Its `start` counts the tiles.
        totals, grads = loop.over_tiles(first, self._step, empty, args, cotangents, in_loss=True)
        return {i: totals[i].astype(aval.dtype) for i, aval in enumerate(avals)}, grads

    def _step(
        self, tile: Tile, totals: _Totals, args: list[Value], cotangents: ByPosition
    ) -> _Totals:
        """Adds one tile to the totals."""
        sweep, count, index = self.halos.sweep, self.halos.count, tile.start
        network = sweep.network
        cuts = {i: v for i, (v, cut) in enumerate(sweep.inputs) if cut}

        def placed(v: int, span: Span) -> tuple[Tile, Mapped]:
            return Tile(network.length(v), span.size, 1, span.start(index)), Mapped(network.dims[v])

        shares = {
            i: placed(v, Span.shares(network.length(v), count))
            for i, v in enumerate(sweep.ends)
            if not network.is_sum(v)
        }

        def own(i: int, cotangent: Value) -> Value:
            share, state = shares[i]
            return only_own(share.cut(cotangent, state), state.dim, share.length, count, index)

        parts = [self.halos.cut(cuts[i], x, index) if i in cuts else x for i, x in enumerate(args)]
        grads = {}
        if totals[1]:
            results, pullback = loop.vjp_at(
                lambda parts: self._on_tile(parts, index), parts, totals[1], cotangents
            )
            found = pullback([own(i, g) if i in shares else g for i, g in cotangents.items()])
            for i, total in totals[1].items():
                if i in cuts:
                    grads[i] = self.halos.added(cuts[i], total, found[i], index)
                else:
                    grads[i] = total + found[i].astype(total.dtype)
        else:
            results = self._on_tile(parts, index)
        ends = {}
        for i, total in totals[0].items():
            place, state = shares.get(i, (tile, SUM))
            ends[i] = loop.joined(place, total, results[i], state)
        return ends, grads

    def _on_tile(self, parts: Sequence[Value], index: Value) -> list[Value]:
        """Runs the sweep's nodes on one tile of its inputs, and returns its part of each end."""
        sweep, held = self.halos.sweep, self.halos.held
        network, values = sweep.network, dict(zip(sweep.inputs, parts, strict=True))
        for reach in sweep.reaches:
            values |= self.halos.run(reach, values, index)

        def share(v: int) -> Value:
            wanted = Span.shares(network.length(v), self.halos.count)
            return held[v].take(values[v, True], network.dims[v], wanted, index)

        return [values[v, True] if network.is_sum(v) else share(v) for v in sweep.ends]
