"""Defines the errors that jaxckpt raises."""

from typing import Any


class JaxckptError(Exception):
    """The base class of all of the library's own errors."""


class ConfigError(JaxckptError, ValueError):
    """An argument or setting cannot work. The message names it and the remedy."""


class BudgetError(JaxckptError, ValueError):
    """Nothing fits the memory budget.

    Attributes:
        minimum_bytes: A budget that does work, with everything else unchanged.
    """

    def __init__(self, message: str, minimum_bytes: int) -> None:
        super().__init__(message)
        self.minimum_bytes = minimum_bytes

    def __reduce__(self) -> tuple[Any, ...]:
        # By default an error is unpickled from its message alone.
        return type(self), (str(self), self.minimum_bytes)


class CheckpointError(JaxckptError):
    """A checkpoint could not be saved or restored."""


class CorruptCheckpointError(CheckpointError):
    """A checkpoint's files are not the ones that were saved."""
