"""The first two stages: traces the loss at each microbatch size, and rewrites it."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Self

import jax

from jaxckpt.accumulation.modes import WeightedMean
from jaxckpt.accumulation.objective import Extras, Objective, Summary, make_objective, summarize
from jaxckpt.accumulation.phases import TilePhases
from jaxckpt.accumulation.pinned import objection_to
from jaxckpt.accumulation.rows import BatchAnalysis
from jaxckpt.accumulation.sinks import Sink
from jaxckpt.devices.shardings import axes_of, without
from jaxckpt.errors import ConfigError, JaxckptError
from jaxckpt.fallbacks import tolerate
from jaxckpt.ir.identity import same_results
from jaxckpt.ir.program import Program, Split, trace
from jaxckpt.ir.schedule import RematSchedule
from jaxckpt.ir.sharding import divided, split_of
from jaxckpt.models.calls import Call, trace_call
from jaxckpt.models.marks import marking
from jaxckpt.recompute.rebuild import Recomputer
from jaxckpt.rewrites.rewrite import Rewrite
from jaxckpt.rewrites.tiling.fused.vendors import Vendors
from jaxckpt.rewrites.tiling.graph import Graph
from jaxckpt.rewrites.tiling.sites import TileableRegion, TileableRegions, Tiling
from jaxckpt.rewrites.widening import with_late_widening
from jaxckpt.training.reduction import Reduction
from jaxckpt.training.replicas import Replicas
from jaxckpt.training.spec import StepSpec
from jaxckpt.types import Arrays, Batch, Key, Model, PyTree


class Traces:
    """Each size is traced when it is first asked for. The rewrites are by default the caller's."""

    # Set if a part of the batch is a tile of the whole's program, and not a trace of its own.
    phases: TilePhases | None = None

    def __init__(self, spec: StepSpec, rewrites: tuple[Rewrite, ...] | None = None) -> None:
        self.spec, self.rewrites = spec, spec.arithmetic.rewrites if rewrites is None else rewrites
        self.reduction = Reduction(
            spec.placement, spec.params, spec.batch, spec.axes.dims, spec.lazy, self._obstacle
        )
        self.call = functools.cache(self._trace_share)
        self.tilings: Mapping[int, Tiling] = {}
        self.widens_late = True
        self._widened = functools.cache(self._widen)
        self.vendors = Vendors(spec.placement)
        self.sites, self._tiled = functools.cache(self._find_sites), functools.cache(self._tile)

    def untiled(self, rows: int) -> Program:
        """The loss on a microbatch of `rows`, or on a replica's share if they accumulate apart."""
        return self.call(rows).program

    def program(self, rows: int) -> Program:
        """The same, with its wide regions in tiles, and its narrow weights widened late."""
        tiling = self.tilings.get(rows)
        program = self._tiled(rows, tiling) if tiling else self.untiled(rows)
        return self._widened(rows, program) if self.widens_late else program

    def is_widened(self, rows: int) -> bool:
        return self.widens_late and self._widened(rows, self.untiled(rows)) is not self.untiled(
            rows
        )

    def can_tile(self, rows: int, tiling: Tiling) -> bool:
        """Whether a stored tiling applies to this program, on this device."""
        sites = self.sites(rows)
        return sites.offers(tiling) and not any(
            self.objections(sites[choice.site], choice.form) for choice in tiling
        )

    def objections(self, site: TileableRegion, form: str | None = None) -> list[str]:
        """Says why each kernel, or the one of that form, cannot run a site here."""
        found = (
            self.vendors.objection(self.vendors.kernels[way.form], standard.problem)
            for _, way, standard in site.kernel_ways
            if form in (None, way.form)
        )
        return list(filter(None, found))

    def has_kernel(self, site: TileableRegion) -> bool:
        """Whether some fused kernel can run a site here."""
        return any(not self.objections(site, way.form) for _, way, _ in site.kernel_ways)

    def with_tilings(self, tilings: Mapping[int, Tiling], widens_late: bool | None = None) -> Self:
        """It shares what has been traced so far."""
        other = copy.copy(self)
        other.tilings, other.summary, other.rows = tilings, self.summary, self.rows
        other.widens_late = self.widens_late if widens_late is None else widens_late
        return other

    def replicas_at(self, rows: int) -> Replicas | None:
        return self.reduction.replicas if rows < self.spec.length else None

    @contextlib.contextmanager
    def context(self, rows: int) -> Iterator[None]:
        """That in which the program for `rows` was traced, and can be rewritten."""
        replicas = self.replicas_at(rows)
        with self.spec.placement.context(), contextlib.ExitStack() as stack:
            if replicas:
                stack.enter_context(jax.sharding.use_abstract_mesh(replicas.own_mesh))
            yield

    @functools.cached_property
    def summary(self) -> Summary:
        with self.spec.placement.context():
            return summarize(self.objective({self.spec.length: ()}), *self.spec.args)

    @property
    def unit(self) -> int:
        """The number of rows that every microbatch is a multiple of."""
        return self.reduction.shards * (self.phases.rows.group if self.phases else 1)

    @functools.cached_property
    def rows(self) -> BatchAnalysis:
        return BatchAnalysis.of(self.untiled(self.spec.length), self.spec.args, self.spec.axes)

    def objection(self, size: int) -> str:
        """Says why the loss may change if it runs on each microbatch of `size` alone."""
        with self.spec.placement.context():
            return objection_to(
                self.rows,
                size,
                WeightedMean(),
                self.summary.weighted,
                lambda rows: self._trace(rows, None).program,
            )

    @property
    def unsplittable(self) -> str:
        """Says why the results of pinned microbatches cannot be averaged in any order."""
        if self.summary.statistics:
            return f"the model updates statistics of the batch ({self.summary.statistics[0]})"
        return "" if self.summary.weighted else "the loss declares no weight"

    def sharded(self, rows: int) -> Program:
        """The program, with the shardings that follow from those of the arguments."""
        program = self.program(rows)
        return divided(program, known) if (known := self._input_splits(rows)) else program

    def _input_splits(self, rows: int) -> dict[int, Split]:
        program, replicas = self.untiled(rows), self.replicas_at(rows)
        if self.spec.placement.mesh is None:
            return {}
        known: dict[int, Split] = {}
        for v, x, dim in zip(
            program.inputs, jax.tree.leaves(self.spec.args), self.rows.dims, strict=False
        ):
            spec = without(x.sharding.spec, replicas.axes if replicas else ())
            leading = () if dim is None else axes_of(x)[dim]
            known[v] = split_of(x.sharding.update(spec=spec), x.ndim, leading)
        return known

    def _find_sites(self, rows: int) -> TileableRegions:
        trained, others = (len(jax.tree.leaves(part)) for part in self.spec.args[:2])
        losses = self.phases.needs_grad if self.phases and rows < self.spec.length else [0]
        graph = Graph(self.untiled(rows), range(trained + others), range(trained), losses)
        splits = self._input_splits(rows)
        with self.context(rows):
            return TileableRegions(graph, splits, kernels=self.vendors.kernels)

    def _tile(self, rows: int, tiling: Tiling) -> Program:
        sites = self.sites(rows)
        with self.context(rows):
            return sites.tiled(tiling)

    def _widen(self, rows: int, program: Program) -> Program:
        weights = program.inputs[: len(jax.tree.leaves(self.spec.args[:2]))]
        with self.context(rows):
            return with_late_widening(program, weights)

    def stacked(self, sizes: Iterable[int]) -> list[int]:
        """The parameters whose gradients a scan can add to the accumulator a layer at a time."""
        programs = list(map(self.program, sizes))
        trees = (self.spec.params, self.reduction.accumulator)
        return [
            i
            for i, (weight, total) in enumerate(zip(*map(jax.tree.leaves, trees), strict=True))
            if all(program.inputs[i] in program.only_scanned for program in programs)
            and axes_of(total) == axes_of(weight)
            and not axes_of(weight)[0]
        ]

    def objective(self, schedules: Mapping[int, RematSchedule], replicas: int = 1) -> Objective:
        """The objective, run from its trace with a recipe."""
        stacked, eager = self.stacked(schedules), self.spec.placement.device.platform == "cpu"

        def run(
            params: Arrays, rest: Arrays, batch: Batch, key: Key, *sinks: Sink
        ) -> tuple[jax.Array, Extras]:
            rows = self.spec.axes.length(batch) * replicas
            call, arrays = self.call(rows), jax.tree.leaves((params, rest, batch, key))
            program = self.program(rows)
            attached = {program.inputs[i]: s for i, s in zip(stacked, sinks, strict=False)}
            results = Recomputer(program, eager=eager)(arrays, schedules[rows], sinks=attached)
            count = len(call.program.outputs)
            value, extras = call.finish(results[:count])
            return value, dataclasses.replace(extras, sinks=tuple(results[count:]))

        return run

    def _trace_share(self, rows: int) -> Call:
        replicas = self.replicas_at(rows)
        return self._trace(rows // replicas.count if replicas else rows, replicas)

    def _trace(self, rows: int, replicas: Replicas | None) -> Call:
        """Traces the loss on so many rows, as one of the `replicas` sees the mesh."""
        spec = self.spec

        def marked(model: Model, batch: Batch, key: Key) -> object:
            with marking(((model,), {})):
                return spec.loss_fn(model, batch, key)

        def traced(args: PyTree) -> Call:
            call = trace_call(make_objective(marked, spec.layout), args, {})
            for rewrite in self.rewrites:
                call = dataclasses.replace(call, program=rewrite(call.program))
            return call

        args = (spec.params, spec.rest, spec.axes.resized(spec.batch, rows), spec.key)
        try:
            with spec.placement.context():
                return replicas.trace(traced, args) if replicas else traced(args)
        except NameError as error:
            if "unbound axis name" not in str(error):
                raise
            raise ConfigError(
                f"The loss uses a named axis outside any map over it: {error} The step maps over "
                "no axis, as it shards under jit, where a mean covers the whole batch. Leave "
                "axis_name out of BatchNorm and the like, or call them inside jax.vmap(axis_name=)."
            ) from error

    def _obstacle(self, replicas: Replicas) -> str:
        if replicas.are_mapped_in(self.untiled(self.spec.length)):
            return "the loss has a shard_map over them"
        try:
            return self._rehearse(replicas)
        except JaxckptError:
            raise
        except Exception as error:  # JAX raises a ValueError if the meshes of two types differ.
            tolerate(error, "The replicas cannot run apart.", (ValueError,))
            return "the loss ties its arrays to the whole mesh"

    def _rehearse(self, replicas: Replicas) -> str:
        """Traces the least microbatch on the replicas apart, or says why that cannot be done."""
        if self.unsplittable:
            return self.unsplittable
        if not self.spec.axes.is_usual:
            return "batch_axis is given"
        size, summary, like = self.reduction.shards, self.summary, self.spec.args
        call = self._trace(size // replicas.count, replicas)

        def objective(*args: PyTree) -> tuple[jax.Array, Extras]:
            return call.finish(Recomputer(call.program)(jax.tree.leaves(args), ()))

        rehearse = functools.partial(replicas.run, like=like, microbatch_size=size, summary=summary)
        with self.spec.placement.context():
            jax.eval_shape(functools.partial(rehearse, objective), like)
        return ""


def same_loss(one: Traces, other: Traces) -> bool:
    """Whether both have the very same results and gradients."""

    def differentiated(traces: Traces) -> Program:
        spec = traces.spec
        fn = jax.value_and_grad(traces.objective({spec.length: ()}), has_aux=True)
        with spec.placement.context():
            return trace(lambda *args: jax.tree.leaves(fn(*args)), *spec.args, expand=True)

    return one.summary == other.summary and same_results(differentiated(one), differentiated(other))
