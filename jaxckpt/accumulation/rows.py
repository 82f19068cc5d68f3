"""Follows the batch axis through the trace of a loss, to find where its rows depend on each other.

Cheap work on the data alone may mix rows, since it can run on the whole batch before any tile.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

from jaxckpt.cost.operations import is_matmul
from jaxckpt.ir import params
from jaxckpt.ir.axes.analysis import Axes, analyse
from jaxckpt.ir.axes.blame import mixer_behind
from jaxckpt.ir.axes.states import Mapped, Mixed
from jaxckpt.ir.flow import downstream, needed
from jaxckpt.ir.program import Node, Program


@dataclasses.dataclass(frozen=True, eq=False)
class BatchAnalysis:
    """A loss on a whole batch of `length` rows, which are only ever cut in groups of `group`.

    Attributes:
        program: Its first inputs are the `trained` arrays, and its first output is the loss.
        dims: For each input, the axis that holds the rows, or None.
    """

    program: Program
    trained: int
    dims: Sequence[int | None]
    length: int
    group: int = 1

    @functools.cached_property
    def heavy(self) -> set[int]:
        """The values that depend on a trained weight or a matmul. All others are prepared data."""
        nodes = self.program.nodes
        made = (v for node in filter(is_matmul, nodes) for v in node.outputs)
        return downstream(nodes, [*self.program.inputs[: self.trained], *made])

    @functools.cached_property
    def axes(self) -> Axes:
        """How each value depends on the rows. Prepared data may mix them, as it is made whole."""
        states = [None if dim is None else Mapped(dim, self.group) for dim in self.dims]

        def is_light(node: Node) -> bool:
            return not node.has_effects and self.heavy.isdisjoint(node.outputs)

        return analyse(self.program, states, self.length // self.group, lift=is_light)

    @functools.cached_property
    def behind_loss(self) -> tuple[list[Node], set[int]]:
        """The nodes and values that the loss is computed from, through a reference too."""

        def is_needed(node: Node, found: set[int]) -> bool:
            return not (node.repeatable and found.isdisjoint(node.outputs))

        return needed(self.axes.program.nodes, self.program.outputs[:1], is_needed)

    @property
    def unknown(self) -> Node | None:
        """The first operation behind the loss that the axis analysis has no rule for, if any."""
        matches = (self.axes.matches.get(node) for node in self.behind_loss[0])
        return next((match.unknown for match in matches if match and match.unknown), None)

    @property
    def mixing(self) -> Node | None:
        """The first operation behind the loss that cannot run on some rows alone, if any."""
        state = self.axes.states.get(self.program.outputs[0])
        return state.node if isinstance(state, Mixed) else None

    @property
    def mixer(self) -> Node | None:
        """The operation to name as the one that mixes rows, if any does."""
        return self.mixing and mixer_behind(self.mixing, self.axes)

    def in_groups(self, *, of_data: bool = False) -> tuple["BatchAnalysis", Node | None]:
        """Groups the rows so that no reshape, such as `reshape(-1, 2)`, mixes two groups.

        Args:
            of_data: Whether the reshapes of prepared data count too.

        Returns:
            The analysis for those groups, and the first reshape that needs them, if any does.
        """
        behind = (s for v, s in self.axes.states.items() if v in self.behind_loss[1])
        states = itertools.chain(self.axes.lifted.values() if of_data else (), behind)
        found = next((s for s in states if isinstance(s, Mixed) and s.group > 1), None)
        group = self.group * (found.group if found else 1)
        if not found or self.length % group or group == self.length:
            return self, None
        return dataclasses.replace(self, group=group).in_groups(of_data=of_data)[0], found.node


def describe_node(node: Node) -> str:
    """Names an operation and its source line, for a message to the user."""
    return f"the {params.label(node)} at {node.source}"
