"""Reads the size of a step from the error with which a compiler refuses it."""

import re

_SIZE = r"(?P<number>\d+(?:\.\d+)?)(?P<unit>[KMGT]?)"
# The TPU compiler's words, and whether its figure includes the step's arguments.
_WORDINGS = (
    (rf"HLO temporaries \({_SIZE}\)", True),
    (rf"[Uu]sed {_SIZE} of \S+ hbm", True),
    (rf"Allocation \(size={_SIZE}\) would exceed memory(?!.*space=[vs]mem)", False),
)


def needed_bytes(message: str, resident_bytes: int) -> int | None:
    """The step's peak, or None if the error is not about the device's main memory."""
    for wording, is_total in _WORDINGS if "RESOURCE_EXHAUSTED" in message else ():
        if found := re.search(wording, message):
            size = int(float(found["number"]) * 1024 ** " KMGT".index(found["unit"] or " "))
            return max(size, resident_bytes) if is_total else size + resident_bytes
    return None
