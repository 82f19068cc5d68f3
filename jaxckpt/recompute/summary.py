"""Puts a remat schedule, which counts nodes, into the user's terms: layers, modules and bytes."""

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
from jaxckpt.ir.primitives import Op
from jaxckpt.ir.program import Program
from jaxckpt.ir.schedule import RematSchedule, RematSegment, ScanSchedule
from jaxckpt.recompute.analysis import Analysis
from jaxckpt.recompute.layers import TILED_SCOPE, LayerRange, Scope
from jaxckpt.recompute.policies import policy_name
from jaxckpt.recompute.report import RematPlan, Segment, Tensor
from jaxckpt.types import Policy

# The number of tensors that a report lists.
_LARGEST = 4


def remat_plan_of(analysis: Analysis, schedule: RematSchedule) -> RematPlan:
    """Returns the `RematPlan` that describes `schedule`, with its estimated costs."""
    cost = estimate_cost(analysis.chain(schedule), schedule)
    plain = estimate_cost(analysis.chain(), ())
    namer = _Namer(analysis.program, analysis.outline.root, analysis.layers)
    return RematPlan(
        layers=tuple(layer.path for layer in analysis.layers),
        segments=tuple(namer.segments(schedule)),
        peak_bytes=cost.peak,
        recompute_flops=round(cost.flops),
        plain_peak_bytes=plain.peak,
        extra_time=max(cost.seconds / plain.seconds - 1, 0.0) if plain.seconds else 0.0,
        largest=largest_tensors(analysis),
        _schedule=schedule,
    )


def largest_tensors(analysis: Analysis) -> tuple[Tensor, ...]:
    """Returns the few largest activations of a call, the largest first.

    Tensors of one shape from one module are listed once, as are their copies in numbered layers.
    """
    layers = {layer.path for layer in analysis.layers}
    alike: dict[object, dict[str, Tensor]] = {}
    for path, tensor in _Namer(analysis.program, analysis.outline.root, ()).stored():
        prefixes = itertools.accumulate(path.split("/"), "{}/{}".format)
        layer = next((p for p in prefixes if p in layers), "")
        key = (re.sub(r"\d+", "", layer), path.removeprefix(layer), tensor.shape, tensor.dtype)
        alike.setdefault(key, {}).setdefault(path, tensor)
    groups = ([*group.values()] for group in alike.values())
    folded = (dataclasses.replace(g[0], count=sum(x.count for x in g)) for g in groups)
    return tuple(heapq.nlargest(_LARGEST, folded, key=lambda tensor: tensor.nbytes))


class _Namer:
    """A program or the body of a scan, with the scope and the layers that give its nodes names."""

    def __init__(self, program: Program, scope: Scope, layers: Sequence[LayerRange]) -> None:
        self.program, self.scope, self.layers = program, scope, layers

    def segments(self, schedule: RematSchedule) -> Iterator[Segment]:
        """Yields the user's view of each checkpoint in `schedule`."""
        for item in schedule:
            if isinstance(item, ScanSchedule):
                yield from self._loop(item)
            else:
                yield self._segment(item)

    def stored(self) -> Iterator[tuple[str, Tensor]]:
        """Yields the results that are too costly to be fused, each with its module's path."""
        for position, node in enumerate(self.program.nodes):
            if node.scan:
                for path, tensor in self._body(position).stored():
                    yield path, dataclasses.replace(tensor, count=tensor.count * node.scan.length)
            elif node.outputs and kind_of(node, self.program) >= Fusion.COSTLY:
                yield self._path(position, ""), self._tensor(position, node.outputs[0], "")

    def _segment(self, segment: RematSegment) -> Segment:
        """Describes one checkpoint by the layers that it overlaps and the tensors that it keeps."""
        low = bisect.bisect_right(self.layers, segment.start, key=lambda layer: layer.stop)
        high = bisect.bisect_left(self.layers, segment.stop, key=lambda layer: layer.start)
        layers = self.layers[low:high]
        base = layers[0].path if len(layers) == 1 else self.scope.path
        first, last = (layers[0].start, layers[0].stop) if layers else (0, len(self.program.nodes))
        whole = len(layers) > 1 or (segment.start <= first and last <= segment.stop)
        positions = range(segment.start, segment.stop)
        made = ((i, v) for i in positions for v in self.program.nodes[i].outputs)
        return Segment(
            layers=tuple(layer.path for layer in layers),
            part="" if whole else self._part(positions, base),
            kept=tuple(self._tensor(i, v, base) for i, v in made if v in segment.keep),
            policy=_name(segment.policy),
            inner=tuple(self.segments(segment.inner)),
        )

    def _loop(self, loop: ScanSchedule) -> Iterator[Segment]:
        """Yields the segments of a scan: one for each chunk, or those of each iteration."""
        body, done = self._body(loop.start), 0

        for run in loop.runs:
            each = list(body.segments(run.body))
            size = run.chunk or run.count
            for first in range(done, done + run.count, size):
                paths = tuple(f"{body.scope.path}/{i}" for i in range(first, first + size))
                inner = tuple(dataclasses.replace(s, layers=(p,)) for p in paths for s in each)
                if run.chunk:
                    yield Segment(paths, policy=_name(run.policy), inner=inner)
                else:
                    yield from inner
            done += run.count

    def _body(self, position: int) -> "_Namer":
        """Returns the namer for the body of the scan at `position`."""
        scans = [scope for scope in self.scope.around(position) if scope.iterations]
        # The scan of a `jaxckpt.tiled` call has no scope of its own.
        tiled = Scope(f"{self.scope.path_at(position)}/tiled".lstrip("/"), kind="", start=0, stop=0)
        return _Namer(self.program.nodes[position].bodies[0], scans[0] if scans else tiled, ())

    def _part(self, positions: range, base: str) -> str:
        """Names a range of nodes by the modules of its matmuls, or else by its operations."""
        matmuls = [i for i in positions if is_matmul(self.program.nodes[i])] or positions
        first, last = (self._path(i, base) for i in (matmuls[0], matmuls[-1]))
        shared = posixpath.commonpath([first.lstrip("/"), last.lstrip("/")])
        if first == last:
            nodes = [self.program.nodes[i] for i in positions]
            nodes = [node for node in nodes if not node.is_a(Op.CONSTRAINT)] or nodes
            ends = map(params.label, (nodes[0], nodes[-1]))
            return first or " to ".join(dict.fromkeys(ends))
        return shared or f"{first or 'start'} to {last or 'end'}"

    def _path(self, position: int, base: str) -> str:
        """Returns the path of the module around the node at `position`, relative to `base`."""
        path = self.scope.path_at(position).replace(TILED_SCOPE, "tiled")
        if self.scope.iterations and not f"{path}/".startswith(f"{base}/"):
            base = posixpath.dirname(base)  # The modules that a scan calls lie beside it.
        return "" if path == base else path.removeprefix(f"{base}/")

    def _tensor(self, position: int, v: int, base: str) -> Tensor:
        """Describes value `v` of the node at `position`, with a name that is relative to `base`."""
        aval, node = self.program.avals[v], self.program.nodes[position]
        while node.is_a(Op.CONSTRAINT) and node.inputs[0] in self.program.makers:
            node = self.program.makers[node.inputs[0]]
        dtype = str(getattr(aval, "dtype", ""))
        operation = "mask" if dtype == "bool" else params.label(node)
        name = f"{self._path(position, base)} {operation}".strip()
        return Tensor(name, self.program.shape(v), dtype, self.program.sizes[v])


def _name(policy: Policy | None) -> str | None:
    return None if policy is None else policy_name(policy)
