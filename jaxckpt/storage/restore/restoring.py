"""Builds the caller's state from an opened step, with or without a target."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import jax

from jaxckpt.callers import warn
from jaxckpt.errors import CheckpointError
from jaxckpt.storage import bases
from jaxckpt.storage.arrays.array_reader import Pieces, ReadRequest
from jaxckpt.storage.format import pytrees
from jaxckpt.storage.format.entries import BASE, Name, Tree, assemble, show, without_value
from jaxckpt.storage.patterns import NamePatterns
from jaxckpt.storage.processes import Processes
from jaxckpt.storage.restore import placement, targets
from jaxckpt.storage.restore.reader import OwnStep, Step
from jaxckpt.storage.restore.targets import Kept, Slot
from jaxckpt.types import PyTree

MayOmit = Literal["nothing", "parts", "anything"]
Read = Callable[[Sequence[ReadRequest]], Iterator[Pieces]]


class Filled(NamedTuple):
    """What was built from a step, and the names of what was not loaded. See `Restored`."""

    state: PyTree
    gradients: PyTree
    missing: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()


class RestoreTarget:
    """The tree that a step is restored into. It lets go of the arrays that are being replaced.

    `may_omit` is what the tree may lack: nothing, whole top-level parts, or anything.
    """

    def __init__(
        self,
        tree: PyTree,
        *,
        may_omit: MayOmit,
        allow_missing: NamePatterns,
        cast: bool,
        donate: bool,
    ) -> None:
        self._skeleton, self._leaves = pytrees.take_apart(tree)
        self._may_omit, self._cast, self._donate = may_omit, cast, donate
        self._allow_missing = allow_missing

    def fill(self, step: Step, processes: Processes) -> Filled:
        """Returns a new tree like the target, and the gradients if that is the whole state."""
        try:
            match = processes.each(lambda: self._match(step))
            processes.each(lambda: bases.require_same(match.in_base, step.label))
        except CheckpointError as error:
            for note in step.notes:  # They may say why this step is not the one that was meant.
                error.add_note(note)
            raise
        if match.kept_optimizer:
            step.notes.append(
                f"The optimizer state is not in {step.label}, which was saved with "
                "save_optimizer_state=False. Keeping the one that was given."
            )
        _warn(step)
        whole = processes.gather(lambda: not match.left_out, all)
        if self._donate or (whole and isinstance(step, OwnStep)):
            step.check_all(processes)
        self._let_go(match.slots)
        state, gradients = processes.each(
            lambda: (self._build(step, match), _gradients(step) if whole else None)
        )
        return Filled(state, gradients, _spelt(match.missing), _spelt(match.left_out))

    def _match(self, step: Step) -> targets.TargetMatch:
        if not isinstance(step, OwnStep):
            step.fit(dict(zip(self._skeleton.names, self._leaves, strict=True)))
        match = targets.match(
            step.state,
            self._skeleton,
            self._leaves,
            cast=self._cast,
            allow_missing=self._allow_missing,
            source=step.label,
        )
        replaced = set(map(without_value, match.missing))
        self._check_omissions(step, [n for n in match.left_out if without_value(n) not in replaced])
        return match

    def _build(self, step: Step, match: targets.TargetMatch) -> Any:
        wanted = [slot for slot in match.slots if isinstance(slot, Slot)]
        placed = _values(wanted, step.read_state, cast=self._cast)
        values = [slot.value if isinstance(slot, Kept) else next(placed) for slot in match.slots]
        return self._skeleton.fill(values)

    def _check_omissions(self, step: Step, left_out: list[Name]) -> None:
        """Refuses a smaller model than the saved one, which would otherwise load without a word."""
        if self._may_omit == "anything":
            return
        remedy = "use restore() to read a part"
        if self._may_omit == "parts":
            parts = {name[:1] for name in self._skeleton.names}
            left_out = [name for name in left_out if name[:1] in parts]
            remedy = "pass partial=True to leave it out"
        if left_out:
            lacking = f"was saved, and the target lacks it; {remedy}"
            raise targets.mismatch(step.label, [f"{show(name)} {lacking}" for name in left_out])

    def _let_go(self, slots: list[Slot | Kept]) -> None:
        """Drops the references to the arrays that will be replaced, and deletes them if donated."""
        kept = {id(slot.value) for slot in slots if isinstance(slot, Kept)}
        for index, (leaf, slot) in enumerate(zip(self._leaves, slots, strict=True)):
            if isinstance(slot, Slot) and isinstance(leaf, jax.Array):
                stand_in = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=slot.sharding)
                self._leaves[index] = stand_in
                if self._donate and id(leaf) not in kept and not leaf.is_deleted():
                    leaf.delete()


def as_saved(step: Step, processes: Processes) -> Filled:
    """Returns the state and the gradients as dicts, lists and tuples."""
    if count := sum(entry.kind == BASE for entry in step.state.entries):
        step.notes.append(
            f"{count} arrays of {step.label} are in the run's base and were not saved, so they are "
            "None. Restore into a target that holds the base to get the whole state."
        )
    _warn(step)
    if isinstance(step, OwnStep):
        step.check_all(processes)
    return processes.each(
        lambda: Filled(_plain(step.state, step.read_state, on_host=False), _gradients(step))
    )


def _spelt(names: list[Name]) -> tuple[str, ...]:
    return tuple("/".join(without_value(name)) for name in names)


def _warn(step: Step) -> None:
    """Warns of the step's notes. Call it before donating, as warnings may have been made errors."""
    for note in step.notes:
        warn(note)


def _gradients(step: Step) -> Any:
    if step.gradients is None or not isinstance(step, OwnStep):
        return None
    # They stay on the host: training does not need them, and the device may have no room.
    read = functools.partial(step.read_gradients, step.gradients)
    return _plain(step.gradients, read, on_host=True)


def _plain(tree: Tree, read: Read, *, on_host: bool) -> Any:
    """Reads `tree` into plain containers. With `on_host`, JAX arrays come back as NumPy's."""
    leaves = [entry for entry in tree.entries if entry.is_leaf]
    slots = [Slot(e, "numpy" if on_host and e.kind == "jax" else e.kind) for e in leaves]
    values = dict(zip((e.path for e in leaves), _values(slots, read, cast=False), strict=True))
    return assemble(tree.entries, lambda entry: values.get(entry.path))


def _values(slots: Sequence[Slot], read: Read, *, cast: bool) -> Iterator[Any]:
    """Yields the value for each slot. An array is on the host only until it is on its devices."""
    requests = [
        ReadRequest(s.entry, placement.regions(s) if s.entry.has_bytes else []) for s in slots
    ]
    stored = read([request for request in requests if request.regions])
    for slot, request in zip(slots, requests, strict=True):
        pieces = next(stored) if request.regions else {}
        yield placement.place(slot, pieces, cast=cast)
        pieces.clear()
