"""Surveys what other programs saved in a checkpoint folder, and picks the newest step of it.

A run must not start afresh, or from an old step, without a word while a later checkpoint lies in
its folder. So what only looks like a checkpoint is reported too.
"""

import dataclasses
import math
import re
from typing import NamedTuple

from jaxckpt.errors import CheckpointError
from jaxckpt.storage.format.names import INDEX, STEP_METADATA, TREE_METADATA
from jaxckpt.storage.steps import folder, recognition
from jaxckpt.storage.steps.recognition import Kind
from jaxckpt.storage.stores.base import Store

_OURS = re.compile(r"\.jaxckpt-.*|step_\d+\.(damaged|rewound)(-\d+)?")
_MOST_NAMED = 5


class Other(NamedTuple):
    """A file or folder that looks like a checkpoint, and is not a step of jaxckpt's.

    Attributes:
        name: Its name in the folder.
        kind: What it was recognized as, a `Kind`.
        what: A description of it, for messages.
        prefix: The part of its name before the number.
        number: The number in its name, or None.
    """

    name: str
    kind: str
    what: str
    prefix: str = ""
    number: float | None = None

    @property
    def rank(self) -> float:
        """The key that sorts by age: the number, with names that have none first."""
        return -math.inf if self.number is None else self.number

    @property
    def step(self) -> int:
        """The number as a step. Flax also numbers checkpoints by a metric, such as 1.5 or -0.2."""
        return math.floor(max(self.rank, 0))


@dataclasses.dataclass(frozen=True)
class Survey:
    """All that looks like a checkpoint in `root`, apart from jaxckpt's own steps.

    Attributes:
        steps: Those that can be read, oldest first.
        unreadable: Those that cannot.
        nearby: What is no checkpoint of this run, but hints at one.
    """

    root: Store
    steps: list[Other]
    unreadable: list[Other]
    nearby: list[Other]

    def choose(self, step: int | None) -> tuple[Other, list[str]] | None:
        """Returns `step` or the newest, and what a warning should say about that choice."""
        if step is not None:
            matching = [other for other in self.steps if other.step == step]
            exact = [other for other in matching if other.number == step]
            return self._only(exact or matching) if matching else None
        if not self.steps:
            self.refuse(self.unreadable)
            return None
        chosen, notes = self._only(self.steps)
        self.refuse(
            [x for x in self.unreadable if _is_later(x, chosen) and x.prefix == chosen.prefix]
        )
        series = [other for other in self.steps if other.prefix == chosen.prefix]
        if chosen.prefix.endswith("-") and len(series) > 1:
            notes.append(
                f"{chosen.name} is taken for the newest in {self.root}. Flax reads the '-' as a "
                f"sign, and would take {series[0].name}."
            )
        rivals = {x.prefix: x for x in self.steps if x.prefix != chosen.prefix}.values()
        later = [x for x in self.unreadable + self.nearby if _is_later(x, chosen)]
        if passed := [*rivals, *later]:
            notes.append(f"Took {chosen.name} in {self.root}, and not {listed(passed)}.")
        return chosen, notes

    def refuse(self, others: list[Other]) -> None:
        """Raises an error that names `others`, which cannot be read as steps, if there are any."""
        if others:
            raise CheckpointError(
                f"{self.root} holds what looks like a checkpoint and cannot be read as a step: "
                f"{listed(others)}. jaxckpt reads its own steps, and those of Orbax and Flax whose "
                "names end in the step's number. Rename it so, or load it yourself and save the "
                "state elsewhere. To do without it, move it or choose another checkpoint_dir."
            )

    def _only(self, steps: list[Other]) -> tuple[Other, list[str]]:
        """Returns the last of `steps` with notes on its number, or raises if two share that."""
        chosen = steps[-1]
        if len(tied := [other.name for other in steps if other.number == chosen.number]) > 1:
            raise CheckpointError(
                f"{self.root} holds step {chosen.number} more than once: {', '.join(tied)}. Link "
                "or move the one that is meant into a folder of its own, and open that."
            )
        if chosen.number == chosen.step:
            return chosen, []
        where = self.root.full(chosen.name)
        return chosen, [f"{where} is not numbered by a step, and counts as step {chosen.step}."]


def survey(root: Store, *, after: int | None = None) -> Survey:
    """Looks at all that is in `root`, or only at the names with a number beyond `after`."""
    names = [name for name in folder.children(root) if not _OURS.fullmatch(name)]
    marks = [name for name in (TREE_METADATA, STEP_METADATA, INDEX) if name in names]
    if marks:
        what = "so the folder is itself one checkpoint; give the folder above it"
        return Survey(root, [], [Other(marks[0], Kind.UNREADABLE, what)], [])
    if after is not None:
        names = [name for name in names if (recognition.numbered(name) or ("", after))[1] > after]
    own = set(map(folder.step_name, folder.own_steps(root))) if names else set()
    found = [other for name in names if name not in own and (other := describe(root, name))]
    found.sort(key=lambda other: other.rank)
    steps = [other for other in found if is_step(other)]
    prefixes = {other.prefix for other in steps}
    unreadable = [
        other
        for other in found
        if other.kind != Kind.NEARBY and not is_step(other)
        if other.kind != Kind.BLANK or other.prefix in prefixes
    ]
    return Survey(root, steps, unreadable, [x for x in found if x.kind == Kind.NEARBY])


def describe(root: Store, name: str) -> Other | None:
    """Returns what the file or folder `name` is, or None if it is nothing like a checkpoint."""
    try:
        recognized = recognition.recognize(root, name)
    except OSError as error:
        raise CheckpointError(f"Cannot look at {root.full(name)}: {error}.") from error
    if recognized is None:
        return None
    return Other(name, recognized.kind, recognized.what, *(recognition.numbered(name) or ()))


def is_step(other: Other) -> bool:
    """Returns whether `other` is a step: Orbax or Flax wrote it, and its name has a number."""
    return other.kind in (Kind.ORBAX, Kind.FLAX) and other.number is not None


def listed(others: list[Other]) -> str:
    """Names the last few of `others` for a message, and counts the rest."""
    more = f" and {len(others) - _MOST_NAMED} more" if len(others) > _MOST_NAMED else ""
    return ", ".join(f"{x.name!r} ({x.what})" for x in others[-_MOST_NAMED:]) + more


def _is_later(other: Other, chosen: Other) -> bool:
    return other.rank > chosen.rank
