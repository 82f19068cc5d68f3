"""Divides a compiled step's peak among its uses, from its arguments and the compiler's buffers."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from rich.table import Table

from jaxckpt.buffers.memory import Buffer
from jaxckpt.buffers.reading import read_buffers
from jaxckpt.buffers.sources import may_be_stale
from jaxckpt.buffers.table import buffer_table, grouped
from jaxckpt.devices.shardings import tree_bytes
from jaxckpt.ir.sharding import scanned_dims
from jaxckpt.models.paths import show
from jaxckpt.problem.executable import Executable
from jaxckpt.problem.gradient import Gradient
from jaxckpt.problem.uses import HeldArray, Use
from jaxckpt.sizes import format_size

# A smaller share of the peak would print as 0%, and is left out.
_VISIBLE = 0.005
_REFUSED = (
    "The compiler ran out of memory on this step, so the peak may be higher still. It gave no "
    "buffers, and all temporaries are counted as activations."
)
_UNLISTED = "This compiler lists no buffers, so all temporaries are counted as activations."
_STALE = "JAX's compilation cache is on, so the lines may be from before your last edit."


@dataclasses.dataclass(frozen=True)
class PeakMemory:
    """What one device holds at a step's `peak`.

    Attributes:
        uses: The bytes for each `Use`, which add up to `peak`.
        lasting: The part of `uses` that is held from start to end.
        arguments: A buffer for each argument, under the name of its use.
        others: The compiler's other buffers at the peak, or none if it does not list them.
        caveat: What the reader must know about these figures, if anything.
    """

    peak: int
    uses: dict[str, int]
    lasting: dict[str, int]
    arguments: Sequence[Buffer]
    others: Sequence[Buffer]
    caveat: str

    def by_use(self) -> str:
        """Lists the uses that matter with their sizes, largest first."""
        uses = sorted(self.uses.items(), key=lambda item: -item[1])
        return ", ".join(f"{use} {format_size(n)}" for use, n in uses if n >= _VISIBLE * self.peak)

    def table(self, rows: int, *, temporaries_only: bool) -> Table | None:
        """Draws the largest groups of buffers, or returns None if all are negligible."""
        buffers = [
            x for x in (*self.arguments, *self.others) if x.is_temporary or not temporaries_only
        ]
        groups, least = grouped(buffers), _VISIBLE * self.peak
        shown = [group for group in groups[:rows] if group.nbytes >= least]
        if sum(group.nbytes for group in groups[len(shown) :]) < least:
            buffers = [x for group in shown for x in group.buffers]
        return buffer_table(buffers, self.peak, rows=len(shown)) if shown else None


def memory_at_peak(executable: Executable) -> PeakMemory:
    """Reads the memory at a compiled step's peak. That is too slow to do for each candidate."""
    plan, peak = executable.plan, executable.peak
    held = plan.step.held_arrays(plan.on_host)
    lasting = dict.fromkeys(Use, 0) | {Use(use): n for use, n in executable.lasting.items()}
    lasting[Use.RESULTS] += plan.fixed_memory.unlisted
    for x in held:
        lasting[Use.OTHER_ARGUMENTS] -= tree_bytes(x.array)
        lasting[x.use] += tree_bytes(x.array)
    memory = executable.compiled and read_buffers(executable.compiled)
    buffers = [x for x in memory.at_peak if x.phase != "argument"] if memory else []
    # The sizes of arguments and results are known from their shapes, and the rest is divided.
    accumulator, lasting[Use.ACCUMULATOR] = lasting[Use.ACCUMULATOR], 0
    room, uses = peak - sum(lasting.values()), dict(lasting)
    found = (
        (*_divided(buffers, executable, accumulator), room) if memory else (accumulator, 0, room, 0)
    )
    passing = Use.ACCUMULATOR, Use.GRADIENTS, Use.ACTIVATIONS, Use.PADDING
    for use, size in zip(passing, found, strict=True):
        uses[use] += (taken := min(size, room))
        room -= taken
    lasting[Use.ACCUMULATOR] = uses[Use.ACCUMULATOR]
    caveat = _STALE if may_be_stale() else ""
    return PeakMemory(
        peak=peak,
        uses={use.value: n for use, n in uses.items()},
        lasting={use.value: n for use, n in lasting.items()},
        arguments=list(_as_buffers(held)),
        others=buffers,
        caveat=caveat if memory else _UNLISTED if executable.compiled else _REFUSED,
    )


def _divided(
    buffers: Sequence[Buffer], executable: Executable, accumulator: int
) -> tuple[int, int, int]:
    """Returns the bytes of temporaries in the accumulator, in other gradients and in activations.

    The compiler does not say which is which. A weight's gradient has that weight's shape and is
    filled in the backward pass. The `accumulator` has those shapes too, but is filled before it.
    """
    weights = {x for plan in executable.plans for x in _weight_shapes(plan.gradient)}
    gradients = early = activations = 0
    for x in (x for x in buffers if x.is_temporary):
        is_like_weight = _in_any_order(x.shape) in weights
        if x.phase == "update" or (is_like_weight and x.phase == "backward"):
            gradients += x.nbytes
        elif is_like_weight:
            early += x.nbytes
        else:
            activations += x.nbytes
    found = min(accumulator, early + gradients)
    return found, gradients - max(found - early, 0), activations + max(early - found, 0)


def _weight_shapes(gradient: Gradient) -> Iterator[tuple[int, ...]]:
    """Yields the shapes in which a weight's gradient appears: whole or a shard, and one layer's."""
    scanned = scanned_dims(gradient.program)
    for i, x in enumerate(gradient.params):
        for shape in (x.shape, x.sharding.shard_shape(x.shape)):
            yield _in_any_order(shape)
            yield _in_any_order([n for dim, n in enumerate(shape) if dim not in scanned[i]])


def _in_any_order(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(n for n in shape if n != 1))


def _as_buffers(held: Sequence[HeldArray]) -> Iterator[Buffer]:
    """Describes the arguments as buffers, each named by its use and the path that those share."""
    groups: dict[object, list[HeldArray]] = {}
    for x in held:
        groups.setdefault((x.use, x.path[:1] if x.use == Use.OTHER_ARGUMENTS else ()), []).append(x)
    for group in groups.values():
        levels = zip(*(x.path for x in group), strict=False)
        shared = tuple(x[0] for x in itertools.takewhile(lambda x: len(set(x)) == 1, levels))
        while shared and isinstance(shared[-1], int):
            shared = shared[:-1]
        for _, use, array in group:
            yield Buffer(
                nbytes=tree_bytes(array),
                shape=array.sharding.shard_shape(array.shape) if array.sharding else array.shape,
                dtype=str(array.dtype),
                phase="argument",
                source=None,
                module="",
                operation="",
                name=f"{use} ({show(shared)})" if shared and show(shared) != use else use,
                start=0,
                stop=0,
                allocation=-1,
                offset=0,
            )
