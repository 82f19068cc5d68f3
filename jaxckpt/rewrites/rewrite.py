"""What every rewrite offers."""

from typing import Protocol

from jaxckpt.ir.program import Program


class Rewrite(Protocol):
    """A frozen value, since a plan holds it and traces are cached by it."""

    def __call__(self, program: Program) -> Program:
        """A program with the same arguments, and results of the same types."""

    def notes(self, rewritten: Program) -> list[str]:
        """What the plan's report should say of it."""
