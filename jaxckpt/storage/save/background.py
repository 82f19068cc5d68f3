"""Runs a save on a thread, so that its failure cannot go unseen even if the program ends."""

import atexit
import logging
import os
import threading
from collections.abc import Callable

from jaxckpt.errors import CheckpointError

logger = logging.getLogger("jaxckpt.storage")

# Saves that are running, or whose failure nobody has been told of.
_unreported: set["BackgroundSave"] = set()


class BackgroundSave:
    """A save that is under way on a thread. `work` reports any failure as a `CheckpointError`.

    Python waits for the thread at exit. By then it may refuse new threads and has shut down its
    thread pools, so `work` must need neither.
    """

    def __init__(self, work: Callable[[], None]) -> None:
        self._failure: str | None = None
        self._done = threading.Event()
        _unreported.add(self)
        try:
            threading.Thread(target=self._run, args=(work,), name="jaxckpt-save").start()
        except RuntimeError:  # No thread to be had, as while the interpreter exits.
            self._run(work)

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
            _unreported.discard(self)
        except BaseException as error:
            # Only the text is kept, as the traceback holds the copy of the state.
            self._failure = str(error) or repr(error)
            logger.error("%s", self._failure)
            logger.debug("The failure in full:", exc_info=True)
        finally:
            self._done.set()

    def done(self) -> bool:
        """Returns whether the save has ended, well or not, without waiting for it."""
        return self._done.is_set()

    def wait(self) -> str | None:
        """Waits for the end, and returns the failure's message, which the caller must report."""
        self._done.wait()
        _unreported.discard(self)
        return self._failure


def _report_at_exit() -> None:
    # Python writes an exit hook's exception to standard error, however logging is set up.
    failures = [failure for save in list(_unreported) if (failure := save.wait())]
    if failures:
        raise CheckpointError("\n".join(failures))


atexit.register(_report_at_exit)
os.register_at_fork(after_in_child=_unreported.clear)
