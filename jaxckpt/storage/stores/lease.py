"""Keeps a bucket to one writer, although it has no lock that ends with its process.

The holder rewrites one object every few seconds, each time on condition that nobody else has. A
rival watches that object: if it changes the holder is alive, and if it does not, the rival takes
over. No two clocks are ever compared.
"""

import contextlib
import logging
import os
import threading
import time
import uuid
import weakref
from typing import Protocol

from jaxckpt.errors import CheckpointError

logger = logging.getLogger("jaxckpt.storage")

RENEW_SECONDS = 5.0  # A bucket allows one write a second to an object.
EXPIRE_SECONDS = 30.0


class Cell(Protocol):
    """An object that can be written conditionally.

    Each write gives it a new generation, which is 0 while it does not exist.
    """

    def peek(self) -> tuple[bytes, int]:
        """Returns the object's contents, and its generation from just before they were read."""

    def swap(self, contents: bytes, generation: int) -> int | None:
        """Writes the object if it has `generation`. Returns the new generation, or else None."""


class Lease:
    """The right to write to a folder in a bucket.

    It is held from construction until `release`, garbage collection or exit, or until a rival takes
    it over. `confirm` raises if it has been lost.
    """

    def __init__(self, cell: Cell, location: str) -> None:
        claim = _Claim(cell, location)
        claim.acquire()
        self.confirm = claim.confirm
        self.release = weakref.finalize(self, claim.release)
        # With no thread to be had, as at exit, `confirm` still renews it before each change.
        with contextlib.suppress(RuntimeError):
            threading.Thread(target=claim.keep, name="jaxckpt-lease", daemon=True).start()


class _Claim:
    """The lease's state. The renewing thread refers to this, so that a `Lease` can be collected."""

    def __init__(self, cell: Cell, location: str) -> None:
        self._cell, self._location = cell, location
        self._token, self._pid = uuid.uuid4().hex.encode(), os.getpid()
        self._mutex, self._ended = threading.Lock(), threading.Event()
        self._generation, self._renewed = 0, 0.0

    def acquire(self) -> None:
        """Takes the lease once a silent holder's has expired. Raises if the holder is alive."""
        holder, self._generation = self._cell.peek()
        if holder:
            logger.warning(
                "%s was not closed by its last writer. Waiting up to %.0f s for a sign of life.",
                self._location,
                EXPIRE_SECONDS,
            )
        deadline = time.monotonic() + EXPIRE_SECONDS
        while holder and time.monotonic() < deadline:
            time.sleep(RENEW_SECONDS / 5)
            holder, generation = self._cell.peek()
            if holder and generation != self._generation:
                raise self._refusal()
            self._generation = generation
        if not self._replace(self._token):
            raise self._refusal()

    def confirm(self) -> None:
        """Returns only if no rival can take over for most of `EXPIRE_SECONDS` to come."""
        with self._mutex:
            if not self._ended.is_set():
                # The wall clock, as the monotonic one stands still while a machine is suspended.
                if 0 <= time.time() - self._renewed < RENEW_SECONDS or self._replace(self._token):
                    return
                self._ended.set()
        raise CheckpointError(
            f"Another Checkpointer has taken over {self._location}, as this one was silent for "
            f"{EXPIRE_SECONDS:.0f} s. Stop one of the two runs."
        )

    def keep(self) -> None:
        """Renews the lease every few seconds until it ends."""
        while not self._ended.wait(RENEW_SECONDS):
            try:
                self.confirm()
            except CheckpointError as error:
                logger.debug("The lease on %s was not renewed: %s", self._location, error)

    def release(self) -> None:
        """Empties the object, so that the next writer need not wait for the lease to expire."""
        if os.getpid() != self._pid:  # A forked data loader is exiting.
            return
        with self._mutex:
            if not self._ended.is_set():
                self._ended.set()
                with contextlib.suppress(CheckpointError):  # Then it expires.
                    self._replace(b"")

    def _replace(self, contents: bytes) -> bool:
        """Writes the object, unless a rival has since we last saw it."""
        while True:
            started = time.time()
            generation = self._cell.swap(contents, self._generation)
            if generation is not None:
                self._generation, self._renewed = generation, started
                return True
            # An earlier write of ours may have gone through although its answer was lost.
            holder, generation = self._cell.peek()
            if holder != self._token or generation == self._generation:
                return False
            self._generation = generation

    def _refusal(self) -> CheckpointError:
        return CheckpointError(
            f"Another Checkpointer is saving to {self._location}. Close it or stop its process, "
            "or choose another checkpoint_dir."
        )
