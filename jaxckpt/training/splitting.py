"""Decides how a batch may be cut without changing the result, and says why."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax

from jaxckpt.accumulation.phases import TilePhases, phases_of
from jaxckpt.accumulation.rows import BatchAnalysis, named
from jaxckpt.accumulation.tiles import RunTile, TileLoop
from jaxckpt.devices.shardings import constrain_like
from jaxckpt.errors import ConfigError
from jaxckpt.fallbacks import tolerate
from jaxckpt.ir.axes.analysis import UnfitRule
from jaxckpt.ir.axes.states import Mixed, Reduced, Unknown
from jaxckpt.ir.evaluate import run
from jaxckpt.ir.program import Node, Program
from jaxckpt.training.replicas import Replicas
from jaxckpt.training.tile_replicas import TileReplicas, can_deal
from jaxckpt.training.traces import Traces
from jaxckpt.types import Value

# With fewer groups than this, single rows in two passes give the smaller tiles.
_FEW_GROUPS = 4


class Splitting(NamedTuple):
    """`traces` are those of tiles if a split is `allowed`. Otherwise the batch stays whole."""

    traces: Traces
    allowed: bool
    note: str


class TileTraces(Traces):
    """The traces of a loss whose tiles are cut from the whole batch's program."""

    phases: TilePhases

    def __init__(self, whole: Traces, phases: TilePhases) -> None:
        super().__init__(whole.spec, whole.rewrites)
        self.call, self.summary, self.rows, self.phases = (
            whole.call,
            whole.summary,
            whole.rows,
            phases,
        )
        self._of_rows, self._apart = functools.cache(self._trace_tile), functools.cache(self._deal)

    def untiled(self, rows: int) -> Program:
        return self._of_rows(rows) if rows < self.spec.length else super().untiled(rows)

    def loop(self, size: int, run_tile: RunTile, stacked: Sequence[int]) -> TileLoop:
        replicas = self.reduction.replicas
        return self._loop(size, run_tile, stacked, self._apart(replicas) if replicas else None)

    def _loop(
        self, size: int, run_tile: RunTile, stacked: Sequence[int], apart: TileReplicas | None
    ) -> TileLoop:
        like = jax.tree.leaves(self.reduction.accumulator)
        place = functools.partial(constrain_like, like=like)
        return TileLoop(self.phases, size, self.reduction.shards, run_tile, stacked, place, apart)

    def _trace_tile(self, rows: int) -> Program:
        replicas, shards = self.reduction.replicas, self.reduction.shards
        apart = replicas and self._apart(replicas)
        with self.context(rows):
            if apart:
                return apart.phases.program(rows, shards, apart.count)
            return self.phases.program(rows, shards)

    def _deal(self, replicas: Replicas) -> TileReplicas | None:
        program = self._trace(self.spec.length, replicas).program
        with self.spec.placement.context(), jax.sharding.use_abstract_mesh(replicas.own_mesh):
            own = phases_of(dataclasses.replace(self.phases.rows, program=program))
        return TileReplicas(replicas, own) if own and can_deal(own, self.phases) else None

    def _rehearse(self, replicas: Replicas) -> str:
        if (apart := self._apart(replicas)) is None:
            return "the loss joins copies of the batch"
        with self.spec.placement.context():
            with jax.sharding.use_abstract_mesh(replicas.own_mesh):
                program = apart.phases.program(self.unit, self.reduction.shards, apart.count)
            loop = self._loop(self.unit, lambda _, args, __: run(program, args), (), apart)
            jax.eval_shape(lambda args: loop(args, 1.0), jax.tree.leaves(self.spec.args))
        return ""


def choose(traces: Traces, *, independent: bool = False) -> Splitting:
    """Cuts the batch into tiles where it can, or with `independent` only where no rows meet."""
    rows = traces.rows
    with traces.spec.placement.context():  # Custom derivatives are traced as they are read.
        unknown, mixing = rows.unknown, rows.mixing
    if mixing and _steps_along(rows, mixing):
        reason = f"{named(mixing)} steps along its rows. If they are time, give batch_axis="
    elif not (independent and (mixing or unknown)) and (found := in_tiles(traces)):
        return found
    elif mixing:
        reason = f"{named(mixing)} mixes rows"
    elif unknown:
        reason = f"{named(unknown)} could not be checked"
    else:
        reason = "no part of the model can run on some rows alone"
    return Splitting(traces, False, f"The batch is not split, as {reason}.")


def tile_traces(traces: Traces) -> Traces:
    """Those that a plan of tiles was made for."""
    found = in_tiles(traces)
    if found is None:
        raise ConfigError(
            "plan runs the batch in tiles, and this loss cannot. Leave plan= out to plan again."
        )
    return found.traces


def in_tiles(traces: Traces) -> Splitting | None:
    shards, length = traces.reduction.shards, traces.spec.length
    with traces.spec.placement.context():
        plain, (grouped, reshape) = traces.rows, traces.rows.in_groups()
        options = [grouped, plain] if length // grouped.group >= _FEW_GROUPS else [plain, grouped]
        # Data that is regrouped before the model sees it leaves single rows nothing to follow.
        regrouped, first = plain.in_groups(of_data=True)
        options, reshape = [*options, regrouped], reshape or first
        for rows in dict.fromkeys(options):
            unit = rows.group * shards
            phases = phases_of(rows) if length % unit == 0 and unit < length else None
            if phases and _runs(tiled := TileTraces(traces, phases), phases, unit):
                return Splitting(tiled, True, _note(phases, reshape))
    return None


def _steps_along(rows: BatchAnalysis, node: Node) -> bool:
    match = rows.axes.matches.get(node)
    return bool(node.scan and match and not match.bodies)


def _runs(traces: Traces, phases: TilePhases, size: int) -> bool:
    """Whether JAX takes a tile's shapes and shardings in both passes."""

    def both_passes(params: list[Value], others: list[Value]) -> object:
        def needs_grad(params: list[Value]) -> list[Value]:
            results = run(program, [*params, *others])
            return [results[i] for i in phases.needs_grad]

        results, pullback = jax.vjp(needs_grad, params)
        return pullback(results)

    try:
        program, trained = traces.program(size), phases.rows.trained
        avals = [program.avals[v] for v in program.inputs]
        with traces.context(size):
            jax.make_jaxpr(both_passes)(avals[:trained], avals[trained:])
        return phases.cotangents is not None
    except Exception as error:
        tolerate(error, "The loss cannot run in tiles.", (UnfitRule,))
        return False


def _note(phases: TilePhases, reshape: Node | None) -> str:
    rows, (nodes, _) = phases.rows, phases.rows.behind_loss
    whole = f", with groups of {rows.group} kept whole" * (rows.group > 1)
    if phases.takes_two_passes and (rows.mixing or not rows.unknown):
        reducing = (
            n for n in nodes if any(isinstance(rows.axes.states.get(v), Reduced) for v in n.outputs)
        )
        node = rows.mixing or next(reducing, nodes[-1])
        return (
            f"Rows depend on each other through {named(node)}, so tiles run in two passes{whole}."
        )
    if unknown := rows.unknown:
        return f"All from {named(unknown)} on runs on the whole batch, as it could not be checked."
    if reshape and rows.group > 1:
        return f"Rows depend on each other through {named(reshape)}, so they run in tiles{whole}."
    prepared = (node for node in nodes if isinstance(rows.axes.lifted.get(node), Mixed | Unknown))
    if found := rows.mixing or next(prepared, None):
        return (
            f"Rows can meet only in {named(found)}, which no gradient flows through. It runs on "
            "the whole batch, and the rest may run in tiles."
        )
    return (
        "Rows are independent, so the batch may run in tiles, with the whole batch's random draws."
    )
