"""Cuts a batch into tiles of rows without changing the result, or says why that cannot be done.

Running a loss on smaller batches changes its random draws, its normalisation and anything else that
looks across rows. So the whole batch's program is traced once, and the part of it that keeps rows
apart runs on slices. `accumulation/phases` finds that part.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax

from jaxckpt.accumulation.phases import TilePhases, phases_of
from jaxckpt.accumulation.rows import describe_node
from jaxckpt.accumulation.tiles import RunTile, TileLoop
from jaxckpt.devices.shardings import constrain_like
from jaxckpt.fallbacks import tolerate
from jaxckpt.ir.axes.analysis import UnfitRule
from jaxckpt.ir.axes.states import Mixed, Reduced, Unknown
from jaxckpt.ir.evaluate import run
from jaxckpt.ir.program import Node, Program
from jaxckpt.ir.scans import split_operands
from jaxckpt.problem.gradient import Gradient, per_gradient
from jaxckpt.problem.replicas import Replicas
from jaxckpt.problem.splits import BatchSplit
from jaxckpt.problem.tile_replicas import TileReplicas, can_shard_tiles
from jaxckpt.types import Value

# With fewer groups than this, single rows in two passes give the smaller tiles.
_FEW_GROUPS = 4


class RowTiles(BatchSplit):
    """Runs a gradient in tiles that are cut from the whole batch's program.

    Attributes:
        phases: The parts of the loss that run before, in and after the loop over tiles.
        reshape: The first reshape that puts rows into groups, which tiles then keep whole.
    """

    def __init__(self, gradient: Gradient, phases: TilePhases, reshape: Node | None) -> None:
        super().__init__(gradient, phases.rows.group)
        self.phases, self.reshape = phases, reshape

    def loop(self, size: int, run_tile: RunTile, stacked: Sequence[int]) -> TileLoop:
        """Returns the loop over tiles of `size` rows. See `TileLoop` for the other arguments."""
        return self._loop(size, run_tile, stacked, self._on_replicas if self.replicas else None)

    def traces_both_passes(self) -> bool:
        """Tells whether JAX accepts the shapes and shardings of the smallest tile's gradient."""

        def both_passes(params: list[Value], others: list[Value]) -> object:
            def forward(params: list[Value]) -> list[Value]:
                results = run(program, [*params, *others])
                return [results[i] for i in self.phases.needs_grad]

            results, pullback = jax.vjp(forward, params)
            return pullback(results)

        try:
            program, trained = self.program(self.unit), self.gradient.trained
            avals = [program.avals[v] for v in program.inputs]
            with self.context():
                jax.make_jaxpr(both_passes)(avals[:trained], avals[trained:])
            return self.phases.cotangents is not None
        except Exception as error:
            tolerate(error, "The loss cannot run in microbatches.", (UnfitRule,))
            return False

    def note(self, size: int) -> str:
        rows, (nodes, _) = self.phases.rows, self.phases.rows.behind_loss
        states = rows.axes.states
        groups = f", with groups of {rows.group} kept whole" if rows.group > 1 else ""
        if self.phases.takes_two_passes and (rows.mixing or not rows.unknown):
            sums = (n for n in nodes if any(isinstance(states.get(v), Reduced) for v in n.outputs))
            cause = describe_node(rows.mixer or next(sums, nodes[-1]))
            return (
                f"Rows depend on each other through {cause}, so microbatches run in two "
                f"passes{groups}."
            )
        if rows.unknown:
            return (
                f"The planner could not check {describe_node(rows.unknown)}, so that and all that "
                "follows from it run on the whole batch."
            )
        if self.reshape and groups:
            cause = describe_node(self.reshape)
            return f"Rows depend on each other through {cause}, so the batch is split{groups}."
        before = (n for n in nodes if isinstance(rows.axes.lifted.get(n), Mixed | Unknown))
        if found := rows.mixer or next(before, None):
            return (
                f"Rows can meet only in {describe_node(found)}, which no gradient flows through. "
                "It runs on the whole batch, and the rest may run in microbatches."
            )
        return "Rows are independent, so microbatches give the whole batch's result."

    def _loop(
        self, size: int, run_tile: RunTile, stacked: Sequence[int], apart: TileReplicas | None
    ) -> TileLoop:
        reduction = self.gradient.reduction
        place = functools.partial(constrain_like, like=reduction.accumulator)
        return TileLoop(self.phases, size, reduction.shards, run_tile, stacked, place, apart)

    def _trace(self, rows: int) -> Program:
        shards = self.gradient.reduction.shards
        with self.context():
            if apart := self.replicas and self._on_replicas:
                return apart.phases.program(rows, shards, apart.count)
            return self.phases.program(rows, shards)

    @functools.cached_property
    def _on_replicas(self) -> TileReplicas | None:
        """The phases as one replica sees the mesh, or None if they do not fit the whole batch's."""
        gradient, replicas = self.gradient, self.gradient.reduction.replicas
        assert replicas is not None
        program = gradient.traced(gradient.length, replicas)
        with gradient.placement.context(), jax.sharding.use_abstract_mesh(replicas.own_mesh):
            own = phases_of(dataclasses.replace(self.phases.rows, program=program))
        return TileReplicas(replicas, own) if own and can_shard_tiles(own, self.phases) else None

    def _try_on(self, replicas: Replicas) -> str:
        if (apart := self._on_replicas) is None:
            return "the loss joins copies of the batch"
        with self.gradient.placement.context():
            with jax.sharding.use_abstract_mesh(replicas.own_mesh):
                shards = self.gradient.reduction.shards
                program = apart.phases.program(self.unit, shards, apart.count)
            loop = self._loop(self.unit, lambda _, args, __: run(program, args), (), apart)
            jax.eval_shape(lambda args: loop(args, 1.0), list(self.gradient.inputs))
        return ""


@per_gradient
def row_tiles(gradient: Gradient) -> RowTiles | None:
    """Returns the first way to tile the batch that JAX accepts, or None if there is none."""
    length, single = gradient.length, gradient.batch
    with gradient.placement.context():
        grouped, reshape = single.in_groups()
        ordered = [grouped, single] if length // grouped.group >= _FEW_GROUPS else [single, grouped]
        # Data that is regrouped before the model sees it leaves single rows nothing to follow.
        regrouped, first_reshape = single.in_groups(of_data=True)
        for rows in dict.fromkeys([*ordered, regrouped]):
            unit = rows.group * gradient.reduction.shards
            if length % unit == 0 and unit < length and (phases := phases_of(rows)):
                tiles = RowTiles(gradient, phases, reshape or first_reshape)
                if tiles.traces_both_passes():
                    return tiles
    return None


def why_not_tiled(gradient: Gradient, *, independent: bool) -> str:
    """Says why the batch cannot run in tiles, or returns "" if it can.

    With `independent`, tiles count only if no rows depend on each other.
    """
    with gradient.placement.context():  # Custom derivatives are traced as they are read.
        unknown, mixer = gradient.batch.unknown, gradient.batch.mixer
    if loop := recurrence_over_rows(gradient):
        axis = next((axis for _, axis in gradient.batched), 0)
        return f"{describe_node(loop)} steps along axis {axis}, which was taken for the batch axis"
    if not (independent and (mixer or unknown)) and row_tiles(gradient):
        return ""
    if mixer:
        return f"{describe_node(mixer)} mixes rows"
    if unknown:
        return f"{describe_node(unknown)} could not be checked"
    return "no part of the model can run on some rows alone"


def recurrence_over_rows(gradient: Gradient) -> Node | None:
    """Returns the scan that carries a state along the batch axis, which is then likely time."""
    if gradient.length == 1 and gradient.batched:
        return None
    if not gradient.batched:  # What is only scanned over is not taken for the batch.
        return next(
            (node for node in gradient.program.nodes if _is_time_major(node, gradient)), None
        )
    with gradient.placement.context():
        mixing = gradient.batch.mixing
    match = gradient.batch.axes.matches.get(mixing) if mixing and mixing.scan else None
    return mixing if match and not match.bodies else None


def batch_axis_advice(gradient: Gradient) -> str:
    """Says which `batch_axis=` to pass if the batch axis turns out to be time, or returns ""."""
    if not recurrence_over_rows(gradient):
        return ""
    # The last axis holds features, unless the data are tokens.
    inner = (x.ndim > (1 if x.dtype.kind in "iu" else 2) for x, _ in gradient.batched)
    if gradient.batched and not any(inner):
        return ""
    others = {(int(not axis), x.shape[int(not axis) :][:1]) for x, axis in gradient.batched}
    if len(others) > 1:
        return (
            "If that axis is time, pass batch_axis= with the axis of the examples for each part of "
            "the batch, and None for a part that has none."
        )
    return f"If that axis is time, pass batch_axis={others.pop()[0] if others else 1}."


def _is_time_major(node: Node, gradient: Gradient) -> bool:
    """Tells whether a node scans over data whose second axis is the first of its carry."""
    if not node.scan:
        return False
    program, (_, carries, scanned) = gradient.program, split_operands(node.scan, node.inputs)
    rows = {program.shape(v)[0] for v in carries if len(program.shape(v)) > 1} - {1}
    data = {x.shape[:2] for x in gradient.inputs[gradient.trained :]}
    is_over_layers = not set(scanned).isdisjoint(program.inputs[: gradient.trained])
    return not is_over_layers and any((node.scan.length, n) in data for n in rows)
