"""Chooses where to cut a program into stages.

A checkpoint can start only where a stage does, and it stores whatever crosses that place. So the
cuts are at layers, around scans, and where few bytes of activations cross.
"""

import bisect
import itertools
from collections.abc import Collection

import numpy as np

from jaxckpt.cost.kernels import Fusion
from jaxckpt.cost.operations import is_matmul, kind_of
from jaxckpt.ir.program import Program

# A place is cut if at most this many times the bytes cross it as cross the best place nearby.
_TOLERANCE = 1.25


def find_cuts(program: Program, required: Collection[int], needs_grad: set[int]) -> list[int]:
    """Returns the node positions at which stages start and end, from 0 to the number of nodes.

    They include the `required` positions. Between each two matmuls there is one more candidate,
    where the fewest bytes cross. In a transformer that leaves the residual stream before attention
    and before the MLP. Only the values in `needs_grad` count as activations.
    """
    nodes = program.nodes
    cuts = {0, len(nodes), *required}
    for i, node in enumerate(nodes):
        if node.scan and any(v in needs_grad for v in node.outputs):
            cuts.update((i, i + 1))
    working = [i for i, node in enumerate(nodes) if any(v in needs_grad for v in node.outputs)]
    anchors = [i for i in working if is_matmul(nodes[i])]
    # A program without matmuls is cut between its costliest operations.
    anchors = anchors or [i for i in working if kind_of(nodes[i], program) >= Fusion.COSTLY]

    nbytes, count = _crossing(program, needs_grad)
    gaps = list(itertools.pairwise(anchors))
    # Of equally good places this takes the last: after the activation function, not before it.
    places = [after - int(np.argmin(nbytes[after:before:-1])) for before, after in gaps]
    given = sorted(cuts)
    for i, ((before, after), place) in enumerate(zip(gaps, places, strict=True)):
        # A gap that has a required cut gets no other.
        if given[bisect.bisect_right(given, before)] <= after:
            continue
        neighbours = min(nbytes[p] for p in places[max(i - 2, 0) : i + 3])
        if count[place] <= 1 or nbytes[place] <= _TOLERANCE * neighbours:
            cuts.add(place)
    return sorted(cuts)


def _crossing(program: Program, needs_grad: Collection[int]) -> tuple[np.ndarray, np.ndarray]:
    """Returns, for each position, the bytes and the number of activations that cross it."""
    changes = np.zeros((2, len(program.nodes) + 2), np.int64)
    last_read = {v: i for i, node in enumerate(program.nodes) for v in node.inputs}
    for i, node in enumerate(program.nodes):
        for v in node.outputs:
            if v in needs_grad and v in last_read:
                changes[:, i + 1] += program.sizes[v], 1
                changes[:, last_read[v] + 1] -= program.sizes[v], 1
    nbytes, count = changes.cumsum(axis=1)
    return nbytes, count
