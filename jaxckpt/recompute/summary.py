"""Puts a recipe into the user's terms: layers, modules and bytes."""

import bisect
import dataclasses
import heapq
import itertools
import posixpath
import re
from collections.abc import Iterator, Sequence

from jaxckpt.cost.estimates import estimate_cost
from jaxckpt.cost.kernels import Fusion
from jaxckpt.cost.operations import is_matmul, kind_of
from jaxckpt.ir import params
from jaxckpt.ir.program import Program
from jaxckpt.ir.schedule import Policy, RematSchedule, RematSegment, ScanSchedule
from jaxckpt.recompute.analysis import Analysis
from jaxckpt.recompute.layers import TILED_SCOPE, Layer, Scope
from jaxckpt.recompute.policies import policy_name
from jaxckpt.recompute.report import RematPlan, Segment, Tensor

_LARGEST = 4


def summarize(analysis: Analysis, schedule: RematSchedule) -> RematPlan:
    cost, plain = (
        estimate_cost(analysis.chain(schedule), schedule),
        estimate_cost(analysis.chain(), ()),
    )
    place = _Place(analysis.program, analysis.outline.root, analysis.layers)
    return RematPlan(
        layers=tuple(layer.path for layer in analysis.layers),
        segments=tuple(place.segments(schedule)),
        peak_bytes=cost.peak,
        recompute_flops=round(cost.flops),
        plain_peak_bytes=plain.peak,
        extra_time=max(cost.seconds / plain.seconds - 1, 0.0) if plain.seconds else 0.0,
        largest=largest_tensors(analysis),
        _schedule=schedule,
    )


def largest_tensors(analysis: Analysis) -> tuple[Tensor, ...]:
    """Tensors of one shape from one module count once, as do those of numbered layers."""
    layers = {layer.path for layer in analysis.layers}
    alike: dict[object, dict[str, Tensor]] = {}
    for path, tensor in _Place(analysis.program, analysis.outline.root, ()).stored():
        layer = next((p for p in _prefixes(path) if p in layers), "")
        key = (re.sub(r"\d+", "", layer), path.removeprefix(layer), tensor.shape, tensor.dtype)
        alike.setdefault(key, {}).setdefault(path, tensor)
    groups = ([*group.values()] for group in alike.values())
    folded = (dataclasses.replace(g[0], count=sum(x.count for x in g)) for g in groups)
    return tuple(heapq.nlargest(_LARGEST, folded, key=lambda tensor: tensor.nbytes))


def _prefixes(path: str) -> Iterator[str]:
    return itertools.accumulate(path.split("/"), "{}/{}".format)


class _Place:
    """The whole program, or the body of a scan, with the names of what is in it."""

    def __init__(self, program: Program, scope: Scope, layers: Sequence[Layer]) -> None:
        self.program, self.scope, self.layers = program, scope, layers

    def segments(self, schedule: RematSchedule) -> Iterator[Segment]:
        for item in schedule:
            if isinstance(item, ScanSchedule):
                yield from self._loop(item)
            else:
                yield self._span(item)

    def stored(self) -> Iterator[tuple[str, Tensor]]:
        """The results that are too dear to fuse, each with its module's path."""
        for position, node in enumerate(self.program.nodes):
            if node.scan:
                for path, tensor in self._body(position).stored():
                    yield path, dataclasses.replace(tensor, count=tensor.count * node.scan.length)
            elif node.outputs and kind_of(node, self.program) >= Fusion.COSTLY:
                yield self._path(position, ""), self._tensor(position, node.outputs[0], "")

    def _span(self, span: RematSegment) -> Segment:
        low = bisect.bisect_right(self.layers, span.start, key=lambda layer: layer.stop)
        high = bisect.bisect_left(self.layers, span.stop, key=lambda layer: layer.start)
        layers = self.layers[low:high]
        base = layers[0].path if len(layers) == 1 else self.scope.path
        if layers:
            whole = len(layers) > 1 or (
                span.start <= layers[0].start and layers[0].stop <= span.stop
            )
        else:
            whole = span.stop - span.start == len(self.program.nodes)
        positions = range(span.start, span.stop)
        made = ((i, v) for i in positions for v in self.program.nodes[i].outputs)
        return Segment(
            layers=tuple(layer.path for layer in layers),
            part="" if whole else self._part(positions, base),
            kept=tuple(self._tensor(i, v, base) for i, v in made if v in span.keep),
            policy=_name(span.policy),
            inner=tuple(self.segments(span.inner)),
        )

    def _loop(self, loop: ScanSchedule) -> Iterator[Segment]:
        body, done = self._body(loop.start), 0

        def paths(first: int, count: int) -> tuple[str, ...]:
            return tuple(f"{body.scope.path}/{i}" for i in range(first, first + count))

        def iterations(first: int, count: int, each: Sequence[Segment]) -> Iterator[Segment]:
            for path in paths(first, count) if each else ():
                yield from (Segment((path,), s.part, s.kept, s.policy, s.inner) for s in each)

        for run in loop.runs:
            each = list(body.segments(run.body))
            if not run.chunk:
                yield from iterations(done, run.count, each)
            for first in range(done, done + run.count, run.chunk) if run.chunk else ():
                inner = tuple(iterations(first, run.chunk, each))
                yield Segment(paths(first, run.chunk), policy=_name(run.policy), inner=inner)
            done += run.count

    def _body(self, position: int) -> "_Place":
        around = self.scope.around(position)
        path = self.scope.path_at(position)
        scope = (
            around[-1]
            if around and around[-1].iterations
            else Scope(f"{path}/tiled".lstrip("/"), "", 0, 0)
        )
        return _Place(self.program.nodes[position].bodies[0], scope, ())

    def _part(self, positions: range, base: str) -> str:
        products = [i for i in positions if is_matmul(self.program.nodes[i])] or positions
        first, last = (self._path(i, base) for i in (products[0], products[-1]))
        shared = posixpath.commonpath([first.lstrip("/"), last.lstrip("/")])
        if first == last:
            ends = (params.label(self.program.nodes[i]) for i in (positions[0], positions[-1]))
            return first or " to ".join(dict.fromkeys(ends))
        return shared or f"{first or 'start'} to {last or 'end'}"

    def _path(self, position: int, base: str) -> str:
        path = self.scope.path_at(position).replace(TILED_SCOPE, "tiled")
        if self.scope.iterations and not f"{path}/".startswith(f"{base}/"):
            base = posixpath.dirname(base)  # The modules that a scan calls lie beside it.
        return "" if path == base else path.removeprefix(f"{base}/")

    def _tensor(self, position: int, v: int, base: str) -> Tensor:
        aval, node = self.program.avals[v], self.program.nodes[position]
        dtype = str(getattr(aval, "dtype", ""))
        operation = "mask" if dtype == "bool" else params.label(node)
        name = f"{self._path(position, base)} {operation}".strip()
        return Tensor(name, tuple(getattr(aval, "shape", ())), dtype, self.program.sizes[v])


def _name(policy: Policy | None) -> str | None:
    return None if policy is None else policy_name(policy)
