"""The bytes that a step holds from its start to its end, by use."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Ledger:
    """All are for one device. `small` is the count of steps, the key and `aux`."""

    parameters: int
    model_state: int
    optimizer_state: int
    second_state: int
    constants: int
    batch: int
    gradients: int
    small: int
    accumulator: int

    @property
    def fixed(self) -> int:
        """The arguments, results and constants. The compiler keeps all else in one buffer."""
        return sum(dataclasses.astuple(self)) - self.accumulator

    def by_use(self) -> dict[str, int]:
        return {
            "parameters": self.parameters,
            "other model state": self.model_state,
            "optimizer state": self.optimizer_state,
            "second copy of the state": self.second_state,
            "closed-over arrays": self.constants,
            "batch": self.batch,
            "accumulator": self.accumulator,
            "gradients": self.gradients,
        }
