"""Says which of the model's modules the weights and the activations at the peak belong to."""

import bisect
import collections
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from jaxckpt.cost.chain import Chain, Stage
from jaxckpt.cost.estimates import parts_of
from jaxckpt.cost.operations import is_matmul
from jaxckpt.devices.shardings import tree_bytes
from jaxckpt.ir.schedule import RematSchedule
from jaxckpt.models.paths import named_leaves, show
from jaxckpt.recompute.analysis import Analysis
from jaxckpt.recompute.layers import TILED_SCOPE
from jaxckpt.recompute.report import folded
from jaxckpt.types import Arrays

_MAX_OWNERS = 3


class Owner(NamedTuple):
    """A module, or a group of like modules, and its `share` of one use of memory, from 0 to 1."""

    name: str
    share: float


def weight_owners(params: Arrays) -> list[Owner]:
    """Divides the weights among the outermost modules, leaving out those named only by numbers."""
    leaves = named_leaves(params)
    levels = zip(*(path[:-1] for path, _, _ in leaves), strict=False)
    shared = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
    sizes: collections.Counter[tuple[str, ...]] = collections.Counter()
    for path, leaf, _ in leaves:
        first, *others = map(str, path[shared:] or [""])
        sizes[(show((first, *itertools.takewhile(str.isdecimal, others))),)] += tree_bytes(leaf)
    total = sum(sizes.values())
    found = (Owner(name, size / total) for name, size in _grouped(sizes.items()) if size)
    return _largest(owner for owner in found if re.search(r"[^\W\d]", owner.name))


def activation_owners(analysis: Analysis, chain: Chain, schedule: RematSchedule) -> list[Owner]:
    """Divides the activations at the estimated peak among the layers that keep or compute them."""
    parts = list(parts_of(chain, schedule))
    below = [0, *itertools.accumulate(cost.held for _, cost in parts)]
    levels = [level + cost.peak for level, (_, cost) in zip(below, parts, strict=False)]
    if not any(levels):
        return []
    peak = max(levels)
    *waiting, (stages, cost) = parts[: levels.index(peak) + 1]
    held = [
        (_names(analysis, part), estimate_cost.held)
        for part, estimate_cost in [*waiting, (stages, cost)]
    ]
    found = [Owner(f"kept by {name}", size / peak) for name, size in _grouped(held)]
    working = Owner(f"at work in {folded(held[-1][0])}", (cost.peak - cost.held) / peak)
    return _largest([*found, working])


def _names(analysis: Analysis, stages: Sequence[Stage]) -> tuple[str, ...]:
    """Names the layers that the stages overlap, or else the module of their last matmul."""
    start, stop, layers = stages[0].start, stages[-1].stop, analysis.layers
    low = bisect.bisect_right(layers, start, key=lambda layer: layer.stop)
    high = bisect.bisect_left(layers, stop, key=lambda layer: layer.start)
    if low < high:
        return tuple(layer.path for layer in layers[low:high])
    nodes, root = analysis.program.nodes, analysis.outline.root
    positions = [i for i in range(start, stop) if is_matmul(nodes[i])][-1:] or range(start, stop)
    path = next(filter(None, map(root.path_at, positions)), "the loss")
    return (path.replace(TILED_SCOPE, "tiled"),)


def _grouped(sizes: Iterable[tuple[tuple[str, ...], int]]) -> Iterator[tuple[str, int]]:
    """Adds up the sizes of names that differ only in their numbers."""
    groups = collections.defaultdict(list)
    for names, size in sizes:
        groups[re.sub(r"\d+", "", names[0])].append((names, size))
    for group in groups.values():
        members = sorted({name for names, _ in group for name in names}, key=_in_order)
        yield folded(members), sum(size for _, size in group)


def _in_order(name: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", name)))


def _largest(owners: Iterable[Owner]) -> list[Owner]:
    return sorted(owners, key=lambda owner: -owner.share)[:_MAX_OWNERS]
