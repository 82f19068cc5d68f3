"""Parses the text of a compiled HLO module into computations of instructions.

XLA does not promise to keep this format, so lines that are not understood are passed over.
"""

import dataclasses
import functools
import math
import re
from typing import NamedTuple

_COMPUTATION = re.compile(r"(ENTRY )?%([\w.-]+) \(.*\{")
# A result's type holds no word that is followed by a parenthesis after a space.
_INSTRUCTION = re.compile(r"\s+(ROOT )?%([\w.-]+) = (.*?) ([a-z][a-z0-9-]*)\(([^)]*)\)(.*)")
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_NAME = re.compile(r"%([\w.-]+)")


class Array(NamedTuple):
    """The type of one array, on one device. `bits` is the width of an element."""

    dtype: str
    bits: int
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def bytes_in(self, elements: int | None = None) -> int:
        """Returns the bytes that this many of its elements take, by default all."""
        return -(-self.bits * (self.size if elements is None else elements) // 8)


@dataclasses.dataclass(frozen=True, eq=False)
class Instruction:
    """One operation. `results` are its arrays, with tuples flattened, and `attributes` is text."""

    name: str
    opcode: str
    results: tuple[Array, ...]
    operands: tuple["Instruction", ...]
    attributes: str

    @property
    def size(self) -> int:
        return sum(array.size for array in self.results)

    @property
    def target(self) -> str:
        """Returns a custom call's target, and an empty string for any other instruction."""
        return self.find(r'custom_call_target="([^"]*)"')

    @property
    def trips(self) -> int | None:
        """Returns how often a loop's body runs, if the compiler knows."""
        count = self.find(r'"known_trip_count":\s*\{\s*"n":\s*"(\d+)"')
        return int(count) if count else None

    @property
    def branches(self) -> list[str]:
        """Returns the names of a conditional's computations, in `lax.switch`'s order."""
        return self.callees("false_computation", "true_computation", "branch_computations")

    def find(self, pattern: str) -> str:
        """Returns the pattern's first group in the attributes, or an empty string."""
        found = re.search(pattern, self.attributes)
        return found[1] if found else ""

    def callees(self, *keys: str) -> list[str]:
        """Returns the names of the computations under these attributes."""
        values = (self.find(rf", {key}=(\{{[^}}]*\}}|%[\w.-]+)") for key in keys)
        return [name for value in values for name in _NAME.findall(value)]


class Computation(NamedTuple):
    """A function of the module, with each instruction after its operands."""

    instructions: list[Instruction]
    root: Instruction


def parse(text: str) -> tuple[dict[str, Computation], str]:
    """Returns the computations in `Compiled.as_text()` by name, and the entry's name.

    The name is empty if the text has no entry computation.
    """
    computations: dict[str, Computation] = {}
    entry = current = root = ""
    known: dict[str, Instruction] = {}
    for line in text.split("\n"):
        if header := _COMPUTATION.fullmatch(line):
            current, known = header[2], {}
            entry = current if header[1] else entry
        elif current and (found := _INSTRUCTION.fullmatch(line)):
            is_root, name, types, opcode, arguments, attributes = found.groups()
            operands = tuple(known[x] for x in _NAME.findall(arguments) if x in known)
            known[name] = Instruction(name, opcode, _arrays(types), operands, attributes)
            root = name if is_root else root
        elif current and line == "}" and root in known:
            computations[current], current = Computation(list(known.values()), known[root]), ""
    return computations, entry if entry in computations else ""


@functools.lru_cache(maxsize=1024)  # A module has few distinct types.
def _arrays(types: str) -> tuple[Array, ...]:
    return tuple(
        Array(dtype, int(bits or 8), tuple(int(n) for n in sizes.split(",") if n))
        for dtype, bits, sizes in _ARRAY.findall(types)
    )
