"""Runs the convolutions and stencils over one large image or volume in tiles that overlap.

A microbatch cannot be smaller than one example, and a remat schedule needs a few of its activations
whole. `rewrites/halos` cuts the example along a spatial axis, and computes the overlaps twice. Each
offer costs a trace, so there are none unless one example's activation outweighs the whole model.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax

from jaxckpt.accumulation.rows import describe_node
from jaxckpt.devices.shardings import tree_bytes
from jaxckpt.fallbacks import tolerate
from jaxckpt.ir import params
from jaxckpt.ir.axes.loop import vjp_at
from jaxckpt.ir.evaluate import run
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Program, is_float
from jaxckpt.problem.options import Options, Shortfall, StalePlan, stored_int
from jaxckpt.problem.plan import Decision, Plan
from jaxckpt.problem.row_tiles import RowTiles
from jaxckpt.recompute.analysis import Analysis
from jaxckpt.recompute.choices import evenly_spaced
from jaxckpt.recompute.layers import ScopeTree, path_of
from jaxckpt.rewrites.halos.loops import in_tiles, loss_term
from jaxckpt.rewrites.halos.network import example_bytes, networks_of
from jaxckpt.rewrites.halos.series import with_series
from jaxckpt.rewrites.halos.sweeps import Halos, Sweep, sweeps_of
from jaxckpt.rewrites.tiling.graph import Graph
from jaxckpt.rewrites.tiling.sites import SMALLEST
from jaxckpt.transforms.tiles.described import Tiled
from jaxckpt.types import Value

_MAX_OFFERS = 4
# Each sweep repeats the layers before it, so the step's time grows with their number squared.
_MAX_SWEEPS = 24
# The largest tiles on offer hold at most this share of the network.
_LARGEST_SHARE = 0.6
# Twice as many tiles are offered only if each then holds at most this share of what it did.
_SHRINK = 0.8


@dataclasses.dataclass(frozen=True)
class HaloTiles(Decision):
    """Runs the loss's convolutions and stencils in `count` tiles that overlap."""

    key, label = "halos", "Halo tiles"
    count: int = 0

    @classmethod
    def offer(cls, plan: Plan, options: Options) -> Sequence[Self]:
        # A smaller microbatch saves as much, and computes nothing twice.
        can_shrink = plan.split and plan.size > 1 and not options.microbatch_size
        if can_shrink or not (options.planner_recomputes and _has_large_examples(plan)):
            return [cls()]
        return [cls(), *map(cls, _offers(plan, plan.size).counts)]

    def guess_seconds(self, plan: Plan, seconds: float) -> float:
        offers = _offers(plan.before(self), plan.size)
        return seconds * offers.elements(self.count) / offers.whole_elements

    def settle(
        self, plan: Plan, options: Options, least_without: Callable[[], int | None]
    ) -> Self | None:
        with plan.context():
            works = _offers(plan, plan.size).tiled(self.count) is not None
            return (
                self if works and all(_offers(plan, n).has_gradient for n in plan.sizes) else None
            )

    def adjust_analysis(self, plan: Plan, rows: int, analysis: Analysis) -> Analysis:
        # The modules that the caller's `layers=` names may now lie inside tiles.
        remaining = list(filter(ScopeTree(analysis.program).has, analysis.selectors or ()))
        return dataclasses.replace(analysis, selectors=remaining or None)

    def recomputed_flops(self, plan: Plan, inner: float) -> float:
        return inner + _offers(plan.before(self), plan.size).repeated_flops(self.count)

    def rewrite_loss(self, plan: Plan, rows: int, program: Program) -> Program:
        return _offers(plan, rows).tiled(self.count) or program

    @classmethod
    def decode(cls, plan: Plan, data: Any) -> Self:
        count, offers = stored_int(data["count"], 2), _offers(plan, plan.size)
        with plan.context():
            if not (offers.sweeps and count <= offers.length and offers.tiled(count)):
                raise StalePlan("plan has overlapping tiles that do not apply here.")
        return cls(count)

    def regions(self, plan: Plan) -> list[Tiled]:
        """Describes what runs in overlapping tiles, by its largest tensor."""
        return [_offers(plan.before(self), plan.size).described(self.count)] if self.count else []

    def describe(self, plan: Plan) -> str:
        offers = _offers(plan.before(self), plan.size)
        number = len(offers.passes(self.count))
        passes = f", in {number} passes" if number > 1 else ""
        return f"{self.count} along an axis of {offers.length}{passes}"

    def obstacles(self, plan: Plan, shortfall: Shortfall) -> list[str]:
        before = plan.before(self)
        if self.count or not (shortfall.options.planner_recomputes and _has_large_examples(before)):
            return []
        reason = _offers(before, plan.size).reason
        return [reason and f"The network cannot run in overlapping tiles, as {reason}."]


class _HaloOffers:
    """The network in one program, and the numbers of tiles that are worth a full estimate.

    Attributes:
        sweeps: The network's sweeps along the first axis on which tiles pay, if there is one.
        reason: Why there are no sweeps, if there are none.
        tiled: Returns the program in so many tiles, or None if JAX refuses that.
    """

    def __init__(self, graph: Graph | None, *, is_final: bool) -> None:
        self.tiled, self._is_final = functools.cache(self._tiled), is_final
        self.sweeps, self.counts = list[Sweep](), list[int]()
        self.reason = "" if graph else "the step runs on several devices"
        for self.network in networks_of(graph) if graph else ():
            if node := self.network.obstacle:
                self.reason = f"{describe_node(node)} needs a large tensor whole"
            elif len(sweeps := sweeps_of(self.network)) > _MAX_SWEEPS:
                self.reason = f"they would take {len(sweeps)} passes"
            elif (sweeps := with_series(sweeps)) and (counts := self._useful_counts(sweeps)):
                self.sweeps, self.counts, self.reason = sweeps, counts, ""
                return
            else:
                self.reason = "their halos would cover most of the axis"

    @property
    def length(self) -> int:
        """The length of the axis in the largest tensor."""
        return self.network.length(self.network.largest)

    @property
    def whole_elements(self) -> int:
        """The elements of all tiled values, when they are whole."""
        return sum(map(self.network.graph.width, self.network.tiled))

    def passes(self, count: int) -> list[Halos]:
        """Lists all passes over `count` tiles."""
        return [halos for sweep in self.sweeps for halos in sweep.passes(count)]

    def elements(self, count: int) -> int:
        """Counts the elements that all tiles of all sweeps compute together."""
        return sum(x.count * self._elements(x) for x in self.passes(count))

    def repeated_flops(self, count: int) -> float:
        """Counts the FLOPs of matmuls and convolutions that both passes compute in addition."""
        program, total = self.network.graph.program, 0.0
        flops = {
            node: params.matmul_flops(node, program)
            for sweep in self.sweeps
            for node in (reach.node for reach in sweep.reaches)
            if node.is_a(Op.MATMUL)
        }
        for sweep in self.sweeps:
            repeats = 3 if self._is_final and loss_term(sweep) is not None else 4
            for halos in sweep.passes(count):
                for reach in (x for x in halos.sweep.reaches if x.node in flops):
                    share = halos.count * halos.made[reach.node].size / reach.length
                    total += repeats * share * flops[reach.node]
        return total - 3 * sum(flops.values())

    @functools.cached_property
    def has_gradient(self) -> bool:
        """Whether the user's own derivative rules, if there are any, work on tiles."""
        nodes = (x for s in self.sweeps for reach in s.reaches for x in reach.node.walk())
        has_rules = any(
            x.is_a(Op.CUSTOM_DERIVATIVE) and not params.is_jax_function(x) for x in nodes
        )
        program = self.tiled(self.counts[-1]) if has_rules else None
        if program is None:
            return True
        graph = self.network.graph
        losses = [i for i in graph.loss_outputs if is_float(program.avals[program.outputs[i]])]

        def gradient(args: list[Value]) -> object:
            results, pullback = vjp_at(lambda xs: run(program, xs), args, graph.grad_inputs, losses)
            return pullback([results[i] for i in losses])

        try:
            jax.make_jaxpr(gradient)([program.avals[v] for v in program.inputs])
        except Exception as error:
            tolerate(error, "The gradient cannot be taken in overlapping tiles.")
            return False
        return True

    def described(self, count: int) -> Tiled:
        """Returns the report's entry for the largest tensor."""
        network, program = self.network, self.network.graph.program
        spans = [(v, x) for s in self.sweeps for v, x in s.halos(count).held.items()]
        v, span = max(spans, key=lambda pair: (program.sizes[pair[0]], pair[1].size))
        shape, maker = program.shape(v), program.makers.get(v)
        tile = tuple(span.size if d == network.dims[v] else n for d, n in enumerate(shape))
        saved = program.sizes[v] - program.sizes[v] * math.prod(tile) // math.prod(shape)
        path = path_of(maker.frames if maker else ()) or "the loss"
        return Tiled(path, "tiles with a halo", shape, tile, saved, 1)

    def _elements(self, halos: Halos) -> int:
        return sum(map(halos.width, self.network.tiled.intersection(halos.held)))

    def _useful_counts(self, sweeps: Sequence[Sweep]) -> list[int]:
        """Lists counts near powers of two, until the halos make up most of a tile."""
        found, limit = [], _LARGEST_SHARE * self.whole_elements
        for power in range(2, self.length.bit_length()):
            near = range(2**power, 3 * 2**power // 4, -1)
            count = next((n for n in near if self.length % n == 0), 2**power)
            held = max(self._elements(sweep.halos(count)) for sweep in sweeps)
            if held <= limit:
                found.append(count)
                limit = _SHRINK * held
            elif found:
                break
        return evenly_spaced(found, _MAX_OFFERS)

    def _tiled(self, count: int) -> Program | None:
        try:
            return in_tiles(self.sweeps, count, is_final=self._is_final) if self.sweeps else None
        except Exception as error:
            tolerate(error, "The loss cannot run in overlapping tiles.")
            return None


def _has_large_examples(plan: Plan) -> bool:
    """Tells whether a window runs over an activation that, for one example, outweighs the model."""
    nbytes, gradient = example_bytes(plan.program(plan.size)), plan.gradient
    return nbytes >= SMALLEST and nbytes >= tree_bytes(gradient.inputs[: gradient.weights])


def _offers(plan: Plan, rows: int) -> _HaloOffers:
    """Returns the offers for a plan's loss, which all plans with the same program share."""
    gradient, program = plan.gradient, plan.program(rows)
    if (_HaloOffers, program) not in gradient.cache:
        losses, is_final = [0], True
        if isinstance(plan.split, RowTiles):
            losses, after = plan.split.phases.needs_grad, plan.split.phases.cotangents
            is_final = after.last_use.keys().isdisjoint(after.inputs[:-1])
        graph = Graph(program, range(gradient.weights), range(gradient.trained), losses)
        # XLA would gather a sharded axis for each tile's slice of it.
        is_alone = gradient.placement.size(gradient.placement.axes) == 1
        with plan.context():
            gradient.cache[_HaloOffers, program] = _HaloOffers(
                graph if is_alone else None, is_final=is_final
            )
    return gradient.cache[_HaloOffers, program]
