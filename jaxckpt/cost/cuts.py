"""Chooses where to cut a program into stages: at layers, around scans, and where it is narrow."""

import bisect
import itertools
from collections.abc import Collection

import numpy as np

from jaxckpt.cost.kernels import Fusion
from jaxckpt.cost.operations import is_matmul, kind_of
from jaxckpt.ir.program import Program

# A place counts as narrow if it is at most this much wider than the places next to it.
_TOLERANCE = 1.25


def find_cuts(program: Program, required: Collection[int], active: Collection[int]) -> list[int]:
    """Node positions, from 0 to the end, that part the program into stages.

    Between each two matrix products there is one candidate, where the fewest bytes cross. In a
    transformer that leaves the residual stream before attention and before the MLP.
    """
    nodes = program.nodes
    cuts = {0, len(nodes), *required}
    for i, node in enumerate(nodes):
        if node.scan and any(v in active for v in node.outputs):
            cuts.update((i, i + 1))
    working = [i for i, node in enumerate(nodes) if any(v in active for v in node.outputs)]
    anchors = [i for i in working if is_matmul(nodes[i])]
    anchors = anchors or [i for i in working if kind_of(nodes[i], program) >= Fusion.COSTLY]

    width, count = _crossing(program, active)
    gaps = list(itertools.pairwise(anchors))
    # The last of equally narrow places: after the activation function, not before it.
    places = [after - int(np.argmin(width[after:before:-1])) for before, after in gaps]
    given = sorted(cuts)
    for i, ((before, after), place) in enumerate(zip(gaps, places, strict=True)):
        if given[bisect.bisect_right(given, before)] <= after:
            continue
        neighbours = min(width[p] for p in places[max(i - 2, 0) : i + 3])
        if count[place] <= 1 or width[place] <= _TOLERANCE * neighbours:
            cuts.add(place)
    return sorted(cuts)


def _crossing(program: Program, active: Collection[int]) -> tuple[np.ndarray, np.ndarray]:
    """The bytes and the number of activations that cross each position."""
    changes = np.zeros((2, len(program.nodes) + 2), np.int64)
    last_read = {v: i for i, node in enumerate(program.nodes) for v in node.inputs}
    for i, node in enumerate(program.nodes):
        for v in node.outputs:
            if v in active and v in last_read:
                changes[:, i + 1] += program.sizes[v], 1
                changes[:, last_read[v] + 1] -= program.sizes[v], 1
    width, count = changes.cumsum(axis=1)
    return width, count
