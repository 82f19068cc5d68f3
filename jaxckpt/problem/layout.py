"""`MeshLayout`, the planner's choice of what to shard over which axes of a mesh."""

import dataclasses
from typing import Any, Self

from jaxckpt.devices.placement import Placement
from jaxckpt.errors import ConfigError
from jaxckpt.problem.options import require, stored_int


@dataclasses.dataclass(frozen=True)
class MeshLayout:
    """The mesh axes over which the planner shards each kind of array that the user has not.

    It decides the shardings of a step's arguments, and so comes before every `Decision`.

    Attributes:
        rows: Those for the batch axis.
        tokens: Those for another axis of the batch that the model carries, such as a sequence's.
        weights: Those for the weights and their gradients.
        state: Those for the optimizer's state, which include the weights'.
    """

    rows: tuple[str, ...] = ()
    tokens: tuple[str, ...] = ()
    weights: tuple[str, ...] = ()
    state: tuple[str, ...] = ()

    @property
    def is_active(self) -> bool:
        return self != MeshLayout()

    @property
    def of_model(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The part that says where a state lies between steps."""
        return self.weights, self.state

    def encode(self, placement: Placement) -> Any:
        """Returns the layout as JSON. It numbers the axes, as a target's have other names."""
        names = list(placement.axes)
        parts = {part: list(map(names.index, axes)) for part, axes in vars(self).items()}
        return {"mesh": list(placement.axes.values()), **parts}

    @classmethod
    def decode(cls, placement: Placement, data: Any) -> Self:
        """Reads what `encode` wrote, for a mesh of the same shape."""
        names, shape = list(placement.axes), tuple(map(stored_int, data["mesh"]))
        if shape != tuple(placement.axes.values()):
            here = f"one of {tuple(placement.axes.values())}" if names else "none"
            raise ConfigError(
                f"plan shards the step over a mesh of {shape}, and this step has {here}. Give "
                "mesh= a mesh of that shape, or leave plan= out to plan again."
            )
        parts = {
            part: tuple(names[stored_int(i, 0, len(names) - 1)] for i in data[part])
            for part in vars(cls())
        }
        distinct = (parts["rows"] + parts["tokens"], parts["weights"], parts["state"])
        require(all(len(set(axes)) == len(axes) for axes in distinct))
        return cls(**parts)
