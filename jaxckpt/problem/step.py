"""`Step`: the planner's input, which is a traced function with its gradients and its aliases.

`jaxckpt.jit` makes one from a function of the user's, and `make_train_step` writes the function
first. The planner asks a step for a new trace with each plan that it wants to compile.
"""

import abc
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jaxckpt.devices.placement import Placement
from jaxckpt.devices.shardings import tree_bytes
from jaxckpt.ir.program import Program, byte_size
from jaxckpt.ir.versions import constants_are_arguments
from jaxckpt.problem.gradient import Gradient
from jaxckpt.problem.layout import MeshLayout
from jaxckpt.problem.options import Shortfall
from jaxckpt.problem.runner import Runner
from jaxckpt.problem.splits import BatchSplit
from jaxckpt.problem.uses import HeldArray
from jaxckpt.recompute.layers import Selector
from jaxckpt.rewrites.step.marks import MarkedStep
from jaxckpt.rewrites.step.passes import where_gradients_meet
from jaxckpt.types import PyTree

# Takes the program of a whole step to one with the same arguments and results.
StepEdit = Callable[[MarkedStep], Program]


class FixedMemory(NamedTuple):
    """The bytes that a step holds on each device from start to end, whatever it recomputes.

    Attributes:
        uses: The bytes by `Use`. All arguments are "other arguments" until a report asks the step
            for its `held_arrays`.
        unlisted: The bytes of small results, such as `aux`.
    """

    uses: Mapping[str, int]
    unlisted: int = 0

    @property
    def total(self) -> int:
        return sum(self.uses.values()) + self.unlisted


class Staged(NamedTuple):
    """A step under `jax.jit`: the function to call, its trace, and a function that compiles it."""

    call: Callable[..., Any]
    traced: jax.stages.Traced
    compile: Callable[[], jax.stages.Compiled]


class Step(abc.ABC):
    """A function of abstract arguments, which can be traced with any plan for its gradients.

    Attributes:
        given_bytes: What the caller's own arguments take of the device already.
        held_bytes: What the caller may keep there beside the arguments, such as a second model.
        layers: The caller's `layers=`, if they named any.
        donates_state: Whether the new optimizer state overwrites the old one.
        returns_gradients: Whether the gradients are among the results, and so exist whole.
        is_rewritable: False if its gradients must run as they are written.
        notes: What every report and every `BudgetError` should say about it.
        half_types: The values that its `precision=` takes.
        compiler_options: The caller's own options for XLA.
        makes_state: Whether the optimizer's state is the step's own, and not the user's to shard.
        is_restructured: Whether its gradients are other than the ones that the user wrote.
        runs_as_given: False if it must be `laid_out`, even where that shards nothing more.
    """

    placement: Placement
    gradients: Sequence[Gradient]
    given_bytes: int
    held_bytes: int = 0
    layers: Sequence[Selector] | None = None
    donates_state: bool = True
    returns_gradients: bool = False
    is_rewritable: bool = True
    notes: Sequence[str] = ()
    half_types: Sequence[str] = ("bfloat16", "float16")
    compiler_options: Mapping[str, Any] | None = None
    makes_state: bool = False
    is_restructured: bool = False
    runs_as_given: bool = True

    def __init__(self) -> None:
        self._reset_caches()

    def _reset_caches(self) -> None:
        self.laid_out = functools.cache(self._lay_out)
        self.fixed_memory = functools.cache(self._count_fixed_memory)
        self.marked = functools.cache(self._trace_marked)
        self.update_needs_all_gradients = functools.cache(self._update_needs_all_gradients)

    @property
    def layout(self) -> MeshLayout:
        """What the planner has sharded of its arguments."""
        return self.gradients[0].layout

    @abc.abstractmethod
    def identity(self) -> object:
        """Returns plain values whose `repr` is equal only for steps that would be planned alike."""

    @abc.abstractmethod
    def in_shardings(self, on_host: Sequence[int]) -> PyTree:
        """Returns the sharding of each array among the arguments, in the arguments' structure."""

    @abc.abstractmethod
    def stage(
        self,
        runners: Sequence[Runner],
        edit: StepEdit | None,
        on_host: Sequence[int],
        **jit_options: Any,
    ) -> Staged:
        """Traces the step under `jax.jit`, with each gradient computed by its runner.

        Args:
            runners: One for each gradient. If `edit` looks for marks, one of them is marked.
            edit: A rewrite to apply to the program of the whole step.
            on_host: The positions of the `optimizer_state` that arrives in the host's memory.
            **jit_options: More arguments for `jax.jit`. The caller's own take precedence.
        """

    @abc.abstractmethod
    def optimizer_state(self, gradient: Gradient) -> Mapping[int, jax.ShapeDtypeStruct]:
        """Returns the arrays that only the update reads and replaces, by position in `marked`."""

    def microbatches(self, gradient: Gradient) -> BatchSplit | None:
        """Returns the split that runs the loss on smaller batches, if the step can do that."""
        return None

    @abc.abstractmethod
    def held_arrays(self, on_host: Sequence[int]) -> list[HeldArray]:
        """Lists the arguments on the device, with their names and uses. It may trace the step."""

    @abc.abstractmethod
    def remedies(self, shortfall: Shortfall, on_host: Sequence[int]) -> list[str]:
        """Lists what only the caller of this kind of step can change to save memory."""

    @abc.abstractmethod
    def memory_setting(self, shortfall: Shortfall, name: str, value: str) -> str:
        """Spells how the caller sets the field `name` of `MemoryConfig` to the code `value`."""

    def mesh_setting(self, mesh: str) -> str:
        """Spells how the caller lets the planner shard the step on the code `mesh`."""
        return f"mesh={mesh}"

    def closed_over_bytes(self) -> int:
        """Counts the closed-over arrays that are on the device already and are part of the peak."""
        arrays = self.gradients[0].program.constants() if constants_are_arguments() else ()
        return self.placement.bytes_in(arrays)

    def _lay_out(self, layout: MeshLayout) -> "Step":
        """Returns the step with its arguments sharded by `layout`, on an automatic mesh inside.

        A step on one device has only itself to offer.
        """
        return self

    @abc.abstractmethod
    def _count_fixed_memory(self, gradient: Gradient, on_host: tuple[int, ...]) -> FixedMemory:
        """Counts arguments, results and constants, with `gradient`'s own inputs told apart."""

    @abc.abstractmethod
    def _trace_marked(self, gradient: Gradient) -> MarkedStep | None:
        """Traces the unplanned step with marks on one gradient, unless it cannot be rewritten."""

    def _update_needs_all_gradients(self, gradient: Gradient) -> bool:
        """Tells whether a weight's update reads other weights' gradients, as clipping does."""
        marked = self.marked(gradient)
        return marked is None or where_gradients_meet(marked.program) is not None


def constant_bytes(program: Program, placement: Placement) -> int:
    """Counts what a program's closed-over arrays, such as a teacher's weights, take of a device."""
    arrays = program.constants()
    if constants_are_arguments():
        return tree_bytes(placement.resident(arrays))
    return sum(map(byte_size, arrays))  # They are built into the executable, and so not sharded.
