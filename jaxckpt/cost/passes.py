"""Holds one stage's forward and backward pass as plain data, and estimates checkpoints around it.

A checkpoint may keep any set of the stage's tensors and recompute the rest. The saving of one
tensor depends on which others are kept, so each set is simulated as a whole.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from jaxckpt.cost.kernels import Fusion, Operation, Usage, simulate
from jaxckpt.devices.rates import Hardware
from jaxckpt.ir.flow import downstream, needed

# With this few tensors to choose from, every subset is tried.
_EXHAUSTIVE = 6
# With more, the search stops after about this many sets.
_MAX_TRIALS = 250


class Cost(NamedTuple):
    """The estimated cost of a part of the program, over its forward and backward pass.

    Attributes:
        held: The bytes that wait from its forward pass to its backward pass.
        peak: The most bytes that it has in memory at once, the held ones included.
        seconds: The time of both passes, with any recomputation.
        flops: The FLOPs that it computes more than once.
    """

    held: int = 0
    peak: int = 0
    seconds: float = 0.0
    flops: float = 0.0

    def then(self, later: Cost) -> Cost:
        """Returns the cost of this work followed by `later`, which runs while `held` waits."""
        peak = max(self.peak, self.held + later.peak)
        seconds, flops = self.seconds + later.seconds, self.flops + later.flops
        return Cost(self.held + later.held, peak, seconds, flops)


def in_sequence(costs: Iterable[Cost]) -> Cost:
    """Returns the cost of consecutive parts of a program."""
    return functools.reduce(Cost.then, costs, Cost())


@dataclasses.dataclass(frozen=True, eq=False)
class StagePasses:
    """The operations of one stage's forward and backward pass, on numbered tensors.

    Stages that do the same work share one instance, and so are solved once.

    Attributes:
        sizes: The bytes of each tensor.
        inputs: The tensors that the forward pass takes.
        outputs: The tensors that it hands on to later stages.
        cotangents: The tensors that the backward pass takes.
        gradients: The tensors that it returns.
        free: The inputs and gradients whose memory is counted elsewhere.
        invariant: The inputs that are the same in each iteration of an enclosing scan.
        keepable: The tensors that a checkpoint can keep, by their index among the stage's values.
        together: Sets of those indices that one loop over tiles makes. The loop is spared only if
            the whole set is kept.
    """

    hardware: Hardware
    sizes: list[int]
    forward: list[Operation]
    backward: list[Operation]
    inputs: frozenset[int]
    outputs: tuple[int, ...]
    cotangents: tuple[int, ...]
    gradients: tuple[int, ...]
    free: frozenset[int]
    invariant: frozenset[int]
    keepable: dict[int, int]
    together: tuple[frozenset[int], ...]
    _estimates: dict[frozenset[int], Cost] = dataclasses.field(default_factory=dict, init=False)

    @functools.cached_property
    def plain(self) -> Cost:
        """The cost with no checkpoint: XLA fuses across both passes, and stores what it must."""
        return Cost(self._bytes(self._both.crossing), self._both.peak, self._both.seconds)

    @property
    def forward_seconds(self) -> float:
        """The time of the forward pass alone."""
        return self._both.seconds_to_mark

    @functools.cached_property
    def forward_flops(self) -> float:
        """The FLOPs of the forward operations that lead to `outputs`."""
        return sum(op.flops for op in self._needed(self.outputs, ())[0])

    @functools.cached_property
    def stacked(self) -> Cost:
        """The cost with no checkpoint in a scan, which stacks each residual that can vary."""
        varying = downstream(self.forward, self.inputs - self.invariant)
        aliases = {t for op in self.forward if op.kind == Fusion.VIEW for t in op.outputs}
        return self.saving(varying - aliases)

    def keeping(self, indices: Iterable[int]) -> Cost:
        """Returns the cost of a checkpoint that keeps the `keepable` tensors at these indices."""
        chosen = frozenset(indices)
        if chosen not in self._estimates:
            cost = self.saving({self.keepable[i] for i in chosen})
            # If recomputing is estimated to be faster than not recomputing, the estimate is wrong.
            seconds = max(cost.seconds, self.plain.seconds * 1.001)
            self._estimates[chosen] = cost._replace(seconds=seconds)
        return self._estimates[chosen]

    def saving(self, saved: Collection[int]) -> Cost:
        """Returns the cost of a checkpoint that recomputes from the inputs and `saved` tensors."""
        replay, held = self._needed(self._residuals, saved)
        forward = self._simulate(
            self.forward, results=(*self.outputs, *held), mark=len(self.forward)
        )
        backward = self._simulate(replay + self.backward, results=self.gradients)
        peak, seconds = max(forward.peak, backward.peak), forward.seconds + backward.seconds
        return Cost(self._bytes(held), peak, seconds, flops=sum(op.flops for op in replay))

    def kept_bytes(self, saved: Collection[int]) -> int:
        """Returns the bytes of the `saved` tensors that the backward pass needs, inputs aside."""
        return self._bytes(self._needed(self._residuals, saved)[1] - self.inputs)

    def bytes_of(self, indices: Iterable[int]) -> int:
        """Returns `kept_bytes` for the `keepable` tensors at these indices."""
        return self.kept_bytes({self.keepable[i] for i in indices})

    @functools.cached_property
    def choices(self) -> list[tuple[tuple[int, ...], Cost]]:
        """The sets of `keepable` indices that no other beats in memory and time, with their costs.

        This is a knapsack whose values depend on each other, as one kept tensor can spare a whole
        chain of operations or split a fused kernel. So each set is estimated by simulation, and the
        search adds or drops one tensor at a time from the best sets so far. The empty set and the
        one with the lowest peak are always included.
        """
        alone = (frozenset({i}) for i in self.keepable if not any(i in x for x in self.together))
        useful = [x for x in (*alone, *self.together) if self.bytes_of(x)]
        tried: dict[frozenset[int], Cost] = {}
        fresh = {frozenset[int]()}
        while fresh and len(tried) < _MAX_TRIALS:
            for chosen in sorted(fresh, key=sorted):
                tried[chosen] = self.keeping(chosen)
            best = list(tried) if len(useful) <= _EXHAUSTIVE else _fastest_by_size(tried)
            fresh = {chosen ^ x for chosen in best for x in useful} - tried.keys()
        leanest = min(tried, key=lambda chosen: (tried[chosen].peak, tried[chosen].held))
        sets = dict.fromkeys([frozenset[int](), leanest, *_fastest_by_size(tried)])
        return [(tuple(sorted(chosen)), tried[chosen]) for chosen in sets]

    @functools.cached_property
    def _both(self) -> Usage:
        """The simulation of both passes as one program, with no checkpoint."""
        ops, mark = self.forward + self.backward, len(self.forward)
        return self._simulate(
            ops, results=self.gradients, mark=mark, handed_on=self.outputs, late=self.cotangents
        )

    @functools.cached_property
    def _residuals(self) -> set[int]:
        """The tensors of the forward pass that the backward pass reads."""
        known = self.inputs.union(*(op.outputs for op in self.forward))
        return {t for op in self.backward for t in op.inputs if t in known}

    def _needed(
        self, wanted: Iterable[int], saved: Collection[int]
    ) -> tuple[list[Operation], set[int]]:
        """Returns the forward operations that lead to `wanted`, and the stored tensors they read.

        The stored tensors are the inputs and the `saved` ones, which are not computed again.
        """
        ops, read = needed(
            self.forward,
            wanted,
            lambda op, found: any(t in found and t not in saved for t in op.outputs),
        )
        return ops, {t for t in read if t in saved or t in self.inputs}

    def _simulate(self, ops: list[Operation], **options: Any) -> Usage:
        return simulate(ops, self.sizes, self.hardware, free=self.free, **options)

    def _bytes(self, tensors: Iterable[int]) -> int:
        """Returns the total bytes of `tensors`, without the `free` ones."""
        return sum(self.sizes[t] for t in tensors if t not in self.free)


def _fastest_by_size(costs: dict[frozenset[int], Cost]) -> list[frozenset[int]]:
    """Returns, from the fewest held bytes up, each set that is faster than all before it."""
    best: list[frozenset[int]] = []
    for chosen in sorted(costs, key=lambda c: (costs[c].held, costs[c].seconds, len(c))):
        # A gain too small to measure is not worth a choice of its own.
        if not best or costs[chosen].seconds < costs[best[-1]].seconds * 0.998:
            best.append(chosen)
    return best
