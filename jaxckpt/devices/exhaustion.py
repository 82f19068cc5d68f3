"""Recognizes the errors with which XLA runs out of memory, and reads a size from them."""

import re

# JAX raises a failed run as a `ValueError` once a compiled function has been called before.
XLA_ERRORS = (RuntimeError, ValueError)

_SIZE = r"(\d+(?:\.\d+)?) ?([KMGT]?)"
# A TPU's compiler gives the whole step's size in these, as the sum of their figures.
_TOTALS = (
    rf"HLO temporaries \({_SIZE}\)",
    rf"[Uu]sed {_SIZE} of \S+ hbm",
    rf"TensorCore Hbm usage: {_SIZE}, SparseCore Hbm usage:? {_SIZE}",
    rf"enough memory\. Requires {_SIZE}",
)
# These give the size of the one buffer that did not fit: on a TPU, on a GPU and on a CPU.
_BUFFERS = (
    rf"Allocation \(size={_SIZE}\) would exceed memory(?!.*space=[vs]mem)",
    rf"Attempting to (?:allocate|reserve) {_SIZE}",
    rf"Out of (?:\w+ )?memory while trying to allocate {_SIZE}",
    rf"Failed to allocate (?:request for |a )?{_SIZE}",
    rf"Out of memory allocating {_SIZE}",
)
_UNSIZED = "CUDA_ERROR_OUT_OF_MEMORY|hipErrorOutOfMemory|backend ran out of memory"


def needed_bytes(message: str, resident_bytes: int) -> int | None:
    """Reads from an XLA error how many bytes the step needs at least.

    Returns None if `message` is not about running out of memory. `resident_bytes` is what the step
    is known to hold already, to which a buffer that did not fit is added.

    A kernel that overflows a core's own small memories does not count, as no plan would help it.
    The message is read and not the status code, since an autotuner reports a failed allocation
    under its own code.
    """
    for wording in _TOTALS:
        if found := re.search(wording, message):
            return max(_bytes_in(found), resident_bytes)
    for wording in _BUFFERS:
        if found := re.search(wording, message):
            return _bytes_in(found) + resident_bytes
    return resident_bytes if re.search(_UNSIZED, message) else None


def is_out_of_memory(error: Exception) -> bool:
    """Returns whether XLA raised `error` because a device's main memory ran out."""
    return needed_bytes(str(error), 0) is not None


def _bytes_in(found: re.Match[str]) -> int:
    """Adds up the sizes in a match, whose groups are pairs of a number and a unit."""
    sizes = zip(found.groups()[::2], found.groups()[1::2], strict=True)
    return sum(int(float(number) * 1024 ** " KMGT".index(unit or " ")) for number, unit in sizes)
