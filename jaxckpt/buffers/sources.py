"""Picks the user's line from the Python stack that XLA keeps for each operation."""

import contextlib
import enum
import os
import re
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from jaxckpt.callers import LIBRARIES, OURS
from jaxckpt.models import marks

_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\]")
# These count as libraries wherever they lie, as when they are installed from a clone.
_FRAMEWORKS = re.compile(r"[/\\](?:(jax|optax)[/\\]_src|flax[/\\](linen|nnx|core))[/\\]")
_JAX = jax.__path__[0] + os.sep
# Steps are traced from these. A line beyond them asks for a plan or a profile, and is in no step.
_EDGES = tuple(os.path.join(OURS, *x.split("/")) for x in ("jitting/request.py", "training/"))
# JAX keeps 10 frames by default, and three nested linen modules take more than that.
_FRAMES = 64
_lock = threading.RLock()


class Source(NamedTuple):
    """A line of Python. It prints as `file:line`, with the file's path as short as is clear."""

    file: str
    line: int
    function: str

    def __str__(self) -> str:
        file = _INSTALLED.sub("", self.file).replace(OURS, f"jaxckpt{os.sep}")
        return f"{file.removeprefix(os.getcwd() + os.sep)}:{self.line}"


class Author(enum.IntEnum):
    """Who wrote a line. A higher one tells the user more."""

    NOBODY = 0
    JAXCKPT = 1
    LIBRARY = 2
    USER = 3


class StackTable:
    """The Python stacks of one module."""

    def __init__(self, stacks: Any) -> None:
        authors = [author_of(file) for file in stacks.files]
        is_edge = [file.startswith(_EDGES) for file in stacks.files]
        # Ids count from 1, and a frame's parent, which is its caller, comes before it.
        self._best: list[tuple[Author, Source | None]] = [(Author.NOBODY, None)]
        self._innermost = [Author.NOBODY]
        for frame in stacks.frames:
            place = stacks.places[frame.place_id - 1]
            parent = frame.parent_id if frame.parent_id < len(self._best) else 0
            author, best = authors[place.file_id - 1], self._best[parent]
            if is_edge[place.file_id - 1] or (author and author >= best[0]):
                names = stacks.files[place.file_id - 1], stacks.functions[place.function_id - 1]
                best = author, Source(names[0], place.line, names[1])
            self._best.append(best)
            self._innermost.append(author or self._innermost[parent])

    def line_of(self, frame_id: int) -> tuple[Author, Source | None]:
        """Returns a stack's innermost line of the user's, or else of a library's, or else ours.

        The author of an operation that a rewrite has added is jaxckpt, whoever's line called that.
        """
        known = frame_id if frame_id < len(self._best) else 0
        author, source = self._best[known]
        return (Author.JAXCKPT if self._innermost[known] == Author.JAXCKPT else author), source


def author_of(file: str) -> Author:
    """Tells whose file this is. JAX's own and Python's say nothing about a model."""
    if file.startswith(OURS):
        return Author.NOBODY if file == marks.__file__ else Author.JAXCKPT
    if _INSTALLED.match(file) or _FRAMEWORKS.search(file):
        return Author.NOBODY if file.startswith(_JAX) else Author.LIBRARY
    return Author.NOBODY if file.startswith(LIBRARIES) else Author.USER


@contextlib.contextmanager
def keeping_sources(*, in_cache_key: bool = False) -> Iterator[None]:
    """Has the steps that are lowered and compiled in this context keep the user's lines.

    JAX's persistent cache leaves names and lines out of its keys, so it may return an executable
    with those of another version of the code. `in_cache_key` prevents that, at the price of a miss.
    """
    wanted: dict[str, Any] = {"jax_include_full_tracebacks_in_locations": True}
    if in_cache_key:
        wanted["jax_compilation_cache_include_metadata_in_key"] = True
    # JAX has no public way to set these for one thread. They change no result in the others.
    with _lock:
        if 0 <= jax.config.values["jax_traceback_in_locations_limit"] < _FRAMES:
            wanted["jax_traceback_in_locations_limit"] = _FRAMES
        before = {k: jax.config.values[k] for k, x in wanted.items() if jax.config.values[k] != x}
        for name in before:
            jax.config.update(name, wanted[name])
    try:
        yield
    finally:
        with _lock:
            for name, value in before.items():
                jax.config.update(name, value)


def may_be_stale() -> bool:
    """Tells whether a compile may return an executable with another run's names and lines."""
    flags = jax.config.values
    is_cached = flags["jax_enable_compilation_cache"] and flags["jax_compilation_cache_dir"]
    return bool(is_cached) and not flags["jax_compilation_cache_include_metadata_in_key"]
