"""Works out from `rename=` which tensors of a file hold each of the model's arrays.

Importing and exporting both start from the model's names and shapes. So a mapping is only ever
applied forward, and nothing has to be inverted.
"""

import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from jaxckpt.errors import ConfigError
from jaxckpt.storage.format.blocks import Shape
from jaxckpt.storage.weights import layouts
from jaxckpt.storage.weights.layouts import TensorLayout

Destination = str | tuple[str, str] | None
Rename = Mapping[str, Destination] | Callable[[str], Destination] | None

# A wildcard, or a placeholder: {layer}, {q,k,v} or {gate:w1,w3}.
_FIELD = re.compile(r"\*|\{([A-Za-z_]\w*)\}|\{(?:([A-Za-z_]\w*):)?([^{},:]*(?:,[^{},:]*)+)\}")
_OPTIONAL = re.compile(r"^\[([^\[\]]*)\]")
_UNNAMED = "part"  # The axis of a list of choices that is given no name.

Choices = dict[str, list[str]]  # By placeholder. One that counts 0, 1, 2 and so on has none.


@dataclasses.dataclass(frozen=True)
class Counterpart:
    """The tensors that hold one of the model's arrays.

    Attributes:
        layout: How their axes relate to the array's.
        tensors: By each tensor's name, the index on every axis that only one side has.
        prefix: The start of their names that a file may lack.
        fused: The axes along which a tensor holds this array beside others.
    """

    layout: TensorLayout
    tensors: dict[str, dict[str, int]]
    prefix: str
    fused: tuple[str, ...]

    @property
    def shares(self) -> int:
        """How many of the model's arrays make up one tensor."""
        return math.prod(self.layout.sizes[axis] for axis in self.fused)

    def share_of(self, tensor: str) -> tuple[int, ...]:
        """Returns this array's index on each fused axis of `tensor`."""
        return tuple(self.tensors[tensor][axis] for axis in self.fused)

    def without_prefix(self) -> "Counterpart":
        """Returns the same tensors, under their names in a file that lacks the prefix."""
        tensors = {name.removeprefix(self.prefix): at for name, at in self.tensors.items()}
        return dataclasses.replace(self, tensors=tensors, prefix="")


class Renaming:
    """A checked `rename=`. `import_weights` describes its forms."""

    def __init__(self, rename: Rename) -> None:
        self._function = rename if callable(rename) else None
        if not (rename is None or self._function or isinstance(rename, Mapping)):
            raise ConfigError(
                "rename must be a dict from the model's names to the file's, such as "
                f"{{'*.scale': '*.weight'}}, or a function of a name, not {rename!r:.80}."
            )
        rules = rename.items() if isinstance(rename, Mapping) else ()
        self._rules = [_Rule(key, value) for key, value in rules]

    def counterpart(self, name: str, shape: Shape) -> Counterpart | None:
        """Returns where the array `name` lies in the files, or None if it is mapped to None."""
        if self._function:
            return _Rule("*", self._function(name), label=name).apply(name, shape)
        for rule in self._rules:
            if rule.matches(name):
                return rule.apply(name, shape)
        return _Rule("*", "*").apply(name, shape)


class _Rule:
    """One item of a mapping. `label` stands for its key in messages."""

    def __init__(self, key: Any, value: Any, label: str = "") -> None:
        self._label = f"The rule {label or key!r}: {value!r} of rename"
        is_pair = isinstance(value, tuple | list) and len(value) == 2
        theirs, layout = value if is_pair else (value or "", "")
        self._layout: str = layout
        self._is_dropped = value is None
        is_text = all(isinstance(part, str) for part in (key, theirs, self._layout))
        if not is_text or not (theirs or self._is_dropped):
            raise ConfigError(
                f"{self._label} must map a name to a name, to None, or to a name and a layout, as "
                "in '*.kernel': ('*.weight', 'in out -> out in')."
            )
        optional = _OPTIONAL.match(theirs)
        self._prefix, self._theirs = optional[1] if optional else "", _OPTIONAL.sub(r"\1", theirs)
        self._our_choices, self._their_choices = self._choices(key), self._choices(theirs)
        if theirs.count("*") not in (0, key.count("*")):
            raise ConfigError(f"{self._label} must have as many * in the one name as in the other.")
        for axis in self._our_choices.keys() & self._their_choices.keys():
            ours, others = self._our_choices[axis], self._their_choices[axis]
            if others and len(others) != len(ours):
                raise ConfigError(f"{self._label} must list as many choices in both names.")
        self._pattern = _compile(key)

    def matches(self, name: str) -> bool:
        return self._pattern.fullmatch(name) is not None

    def apply(self, name: str, shape: Shape) -> Counterpart | None:
        """Returns the counterpart of an array whose `name` the rule matches."""
        if self._is_dropped:
            return None
        found = self._pattern.fullmatch(name)
        assert found is not None
        ours, theirs = self._our_choices, self._their_choices
        try:
            layout = layouts.resolve(
                self._layout,
                shape,
                in_their_name={axis: len(theirs[axis]) for axis in theirs if axis not in ours},
                in_our_name={axis: len(ours[axis]) for axis in ours if axis not in theirs},
            )
        except ConfigError as reason:
            raise ConfigError(
                f"{self._label} does not fit {name!r}, of shape {shape}: {reason}."
            ) from None
        fixed = {a: ours[a].index(found[a]) if ours[a] else int(found[a]) for a in ours}
        fused = [a for group in layout.theirs for a in group if a in ours and a not in theirs]
        if beyond := [axis for axis in fused if fixed[axis] >= layout.sizes[axis]]:
            raise ConfigError(f"{self._label} makes the axis {beyond[0]!r} too short for {name!r}.")
        spread = [axis for axis in theirs if axis not in ours]
        tensors = {}
        for indices in itertools.product(*(range(layout.sizes[axis]) for axis in spread)):
            position = fixed | dict(zip(spread, indices, strict=True))
            tensors[self._spell(found, position)] = position
        return Counterpart(layout, tensors, self._prefix, tuple(fused))

    def _spell(self, found: re.Match[str], position: Mapping[str, int]) -> str:
        """Fills the wildcards and placeholders of the file's name."""
        named = self._pattern.groupindex.values()
        stars = (text for number, text in enumerate(found.groups(), 1) if number not in named)

        def fill(field: re.Match[str]) -> str:
            if field[0] == "*":
                return next(stars)
            axis, choices = _placeholder(field)
            if choices:
                return choices[position[axis]]
            return found[axis] if axis in self._our_choices else str(position[axis])

        return _FIELD.sub(fill, self._theirs)

    def _choices(self, name: str) -> Choices:
        placeholders = [_placeholder(field) for field in _FIELD.finditer(name) if field[0] != "*"]
        repeats = any(len(set(choices)) < len(choices) for _, choices in placeholders)
        if repeats or len(dict(placeholders)) < len(placeholders):
            raise ConfigError(
                f"{self._label} repeats a placeholder or a choice. Give each its own name, as in "
                "{layer} and {gate:up,down}."
            )
        return dict(placeholders)


def _placeholder(field: re.Match[str]) -> tuple[str, list[str]]:
    """Returns the axis that a placeholder stands for, and its choices."""
    return field[1] or field[2] or _UNNAMED, field[3].split(",") if field[3] else []


def _compile(key: str) -> re.Pattern[str]:
    """Translates a rule's key to a regular expression. Earlier wildcards take the least text."""
    parts, end = [], 0
    for field in _FIELD.finditer(key):
        parts += [re.escape(key[end : field.start()]), _expression(field)]
        end = field.end()
    return re.compile("".join([*parts, re.escape(key[end:])]), re.DOTALL)


def _expression(field: re.Match[str]) -> str:
    if field[0] == "*":
        return "(.*?)"
    axis, choices = _placeholder(field)
    return f"(?P<{axis}>{'|'.join(map(re.escape, choices)) or '[0-9]+'})"
