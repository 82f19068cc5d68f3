"""Lists the ways to spread a step over its mesh, and ranks them by estimate.

Each layout is a step of its own, whose candidates need their own traces. So layouts are weighed in
order, from the one that sends least to the one that needs least memory, and only while a later one
could still be faster.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

from jaxckpt.devices.shardings import axes_in, tree_bytes
from jaxckpt.planning.candidates import Candidates
from jaxckpt.planning.search import GAPS, Candidate, fastest_of, smallest_of
from jaxckpt.problem.gradient import Gradient
from jaxckpt.problem.layout import MeshLayout
from jaxckpt.problem.options import Options
from jaxckpt.problem.spreading import sharded_weights, token_axes
from jaxckpt.problem.step import Step

Names = tuple[str, ...]
# A layout that sends more is taken only if it is estimated to be this much faster.
_WORTH_SHARDING = 0.03


class Layouts:
    """The layouts of one step. There is only the user's own, unless the planner may shard.

    Args:
        candidates_for: Returns the search space of the step in one layout.
    """

    def __init__(
        self, step: Step, options: Options, candidates_for: Callable[[Step], Candidates]
    ) -> None:
        self._step, self._options = step, options
        self._groups = [[MeshLayout()]]
        if step.placement.may_shard:
            self._groups = _on_offer(step.laid_out(MeshLayout()), options)
        self._candidates = functools.cache(lambda layout: candidates_for(self._in(layout)))

    @property
    def first(self) -> Step:
        """The step in the layout to take if there is no budget."""
        return self._in(self._groups[0][0])

    def ranked(self, budget: int) -> Iterator[Candidates]:
        """Yields the layouts that are worth a search, best first. The last is always the leanest.

        That one does not depend on the budget, so its minimum memory is a budget that works.
        """
        for group in self._groups if sum(map(len, self._groups)) > 1 else ():
            remaining = [layout for layout in group if self._could_fit(layout, budget)]
            while best := self._fastest(remaining, budget):
                yield self._candidates(best)
                # The compiler has refused it, so only leaner ones are left.
                remaining = remaining[remaining.index(best) + 1 :]
        yield self._candidates(self._leanest)

    @functools.cached_property
    def _leanest(self) -> MeshLayout:
        ends = [group[-1] for group in self._groups]
        if len(ends) == 1:
            return ends[0]
        return min(ends, key=lambda layout: smallest_of(self._candidates(layout)).estimate)

    def _in(self, layout: MeshLayout) -> Step:
        is_as_given = not layout.is_active and self._step.runs_as_given
        return self._step if is_as_given else self._step.laid_out(layout)

    def _could_fit(self, layout: MeshLayout, budget: int) -> bool:
        """Tells without a trace whether the arguments fit, with all that may go to the host."""
        step = self._in(layout)
        fixed = step.fixed_memory(step.gradients[0], ()).total
        if fixed > budget and self._options.host_bytes:
            state = tree_bytes(list(step.optimizer_state(step.gradients[0]).values()))
            fixed -= min(state, self._options.host_bytes)
        return fixed <= budget

    def _fastest(self, layouts: Sequence[MeshLayout], budget: int) -> MeshLayout | None:
        """Returns the layout whose best candidate within the budget is fastest, if any has one."""

        def fits(c: Candidate) -> bool:
            return c.fixed + GAPS * c.temporaries <= budget

        best, seconds, bound = None, math.inf, 0.0
        for layout in layouts:
            if seconds * (1 - _WORTH_SHARDING) <= bound:
                break
            candidates = self._candidates(layout)
            found = fastest_of(candidates, fits)
            if found and found.seconds < seconds * (1 - _WORTH_SHARDING):
                best, seconds = layout, found.seconds
            # With all the memory it wants, no later layout is faster than this one.
            if best and (unbounded := fastest_of(candidates, lambda c: True)):
                bound = unbounded.seconds
        return best


def _on_offer(step: Step, options: Options) -> list[list[MeshLayout]]:
    """Lists a group of layouts for each way to shard the batch, from least to most sharded."""
    gradient = max(step.gradients, key=lambda x: tree_bytes(list(x.inputs)))
    of_model = [options.model_layout] if options.model_layout else _of_model(step, gradient)
    return [
        [MeshLayout(*of_batch, *x) for x in of_model] for of_batch in _of_batch(gradient, options)
    ]


def _of_batch(gradient: Gradient, options: Options) -> list[tuple[Names, Names]]:
    """Lists the mesh axes for the rows and for the tokens, with as many for rows as fit first."""
    placement, batch = gradient.placement, gradient.inputs[gradient.weights :]
    if axes_in(list(batch)) or all(axis is None for axis in gradient.batch_axes):
        return [((), ())]
    every = tuple(name for name, size in placement.axes.items() if size > 1)
    # An axis on which the user has sharded weights is for tensor parallelism, unless all are.
    taken = axes_in(list(gradient.inputs[: gradient.weights]))
    names = tuple(name for name in every if name not in taken) or every
    length = math.gcd(gradient.length, options.microbatch_size or 0)
    # Either end of the mesh may suit the rows, as with 4 rows on a mesh of (2, 4).
    parts = {part for i in range(len(names) + 1) for part in (names[:i], names[i:])}
    even = sorted(
        (rows for rows in parts if length % placement.size(rows) == 0),
        key=lambda rows: (-placement.size(rows), [*map(names.index, rows)]),
    )
    found: list[tuple[Names, Names]] = []
    for rows in dict.fromkeys([even[0], ()]):
        tokens = tuple(name for name in names if name not in rows)
        if not tokens or token_axes(gradient, placement.size(tokens)):
            found.append((rows, tokens))
    if found:
        return found
    # Rows that the mesh does not divide are padded, if each device gets some.
    return [(names if gradient.length >= placement.size(names) else even[0], ())]


def _of_model(step: Step, gradient: Gradient) -> list[tuple[Names, Names]]:
    """Lists the mesh axes for the weights and for the state, leaving out what changes nothing."""
    placement = step.placement
    every = tuple(name for name, size in placement.axes.items() if size > 1)
    near = tuple(name for name in every if not placement.spans_hosts([name]))
    found: list[tuple[Names, Names]] = [((), ())]

    def shrinks(names: Names, *, further: bool = False) -> bool:
        inputs = sharded_weights(gradient, names, further=further)
        return tree_bytes(inputs) < tree_bytes(list(gradient.inputs))

    if gradient.trained and shrinks(every, further=step.makes_state):
        found.append(((), every))
    found += [(names, names) for names in dict.fromkeys([near, every]) if shrinks(names)]
    return found
